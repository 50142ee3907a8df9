// Attention with a running softmax. A task has a block of queries of one head and goes through the
// keys in blocks that fit the cache. For each tile of queries it computes a strip of scores, turns
// them into weights relative to the largest score so far, and adds the weighted values to the
// queries' totals, which it first rescales if that largest score has grown.

#include "codegen/templates/cpu/attention/attention.h"

#include <cmath>

#include "codegen/llvm/expand_math.h"
#include "codegen/templates/common/online_softmax.h"
#include "codegen/templates/common/traversal.h"
#include "codegen/templates/cpu/common/parts.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace cpu {
namespace {

constexpr int64_t mostKeysInBlock = 256;
/// For more queries, to transpose a key takes less time than to sum the lanes of their products.
constexpr int64_t mostQueriesInPlace = 4;
/// An exponential and the passes round it, for one vector of scores.
constexpr double cyclesPerSoftmaxVector = 8;

/// Two vectors divide the usual head sizes.
RegisterTile tileFor(const Problem& problem) {
  return chooseTile(problem, std::get<Attention>(problem.stage.anchor).query.extent(),
                    2 * lanesOf(problem.target, problem.stage.result.type()), {.evenRows = true});
}

class BlockedAttention {
 public:
  BlockedAttention(Builder& b, const Problem& problem)
      : problem_(problem),
        attention_(std::get<Attention>(problem.stage.anchor)),
        type_(problem.stage.result.type()),
        lanes_(lanesOf(problem.target, type_)),
        queries_(attention_.query.extent()),
        keys_(attention_.key.extent()),
        depth_(attention_.depth.extent()),
        features_(attention_.feature.extent()),
        tile_(tileFor(problem)),
        keyBlock_(keys_.integer()
                      ? roundUp(divideUp(size(keys_), divideUp(size(keys_), mostKeysInBlock)),
                                tile_.columns)
                      : mostKeysInBlock),
        queryPitch_(pitchFor(problem.target, type_, size(depth_))),
        scorePitch_(pitchFor(problem.target, type_, keyBlock_)),
        totalPitch_(roundUp(size(features_), tile_.columns)),
        keysAdjacent_(runsAlong(problem, attention_.keys, {attention_.key}, {attention_.depth})),
        // A copy pays only if it is read several times, which in a decode step it is not.
        stagesKeys_(size(queries_) > mostQueriesInPlace || keysAdjacent_),
        stagesValues_(size(queries_) > tile_.rows),
        b_(b) {}

  void writeTasks() {
    const int64_t block = queriesInBlock();
    const Cut down(b_, problem_, ceilDivide(queries_, tile_.rows), block / tile_.rows);
    const Exprs task = b_.tasks({countOf(attention_.batch), down.blocks});
    head_ = Point().within(attention_.batch, task[0]);
    attend(Share(queries_, down.size * tile_.rows, task[1]), block);
  }

  void writeWhole() { attend(Share(0, queries_), roundUp(size(queries_), tile_.rows)); }

 private:
  /// The keys that a mask leaves to some rows.
  struct Reach {
    Expr first, end;
  };

  /// `block` is the most rows that the tiles of `queries` have.
  void attend(const Share& queries, int64_t block) {
    const Expr rowTiles = ceilDivide(queries.count, tile_.rows);
    firstQuery_ = queries.first;
    stagedQueries_ = b_.scratch(type_, block * queryPitch_);
    stagedKeys_ = b_.scratch(type_, keyBlock_ * size(depth_));
    stagedValues_ = b_.scratch(type_, keyBlock_ * totalPitch_);
    scores_ = b_.scratch(type_, tile_.rows * scorePitch_);
    rescales_ = b_.scratch(type_, tile_.rows);
    newSums_ = b_.scratch(type_, tile_.rows);
    units_ = b_.scratch(type_, tile_.rows);
    peaks_ = b_.scratch(type_, block);
    weightSums_ = b_.scratch(type_, block);
    totals_ = b_.scratch(type_, block * totalPitch_);

    start(rowTiles * tile_.rows);
    const Reach reach = reachOfAll(rowTiles);
    const bool isOneBlock = isTrue(keys_ <= keyBlock_);
    b_.loop(isOneBlock ? 1 : ceilDivide(keys_, keyBlock_), [&](const Expr& step) {
      const Share keys = isOneBlock ? Share(0, keys_) : Share(keys_, keyBlock_, step);
      whereSeen(keys, reach, [&](const Share& staged) {
        if (stagesKeys_) stageKeys(staged);
        if (stagesValues_) stageValues(staged);
        b_.loop(rowTiles, [&](const Expr& rowTile) {
          const Expr row = rowTile * tile_.rows;
          whereSeen(staged, reachOf(row), [&](const Share& seen) {
            score(row, seen);
            weigh(row, seen);
            addValues(row, seen);
          });
        });
      });
    });
    b_.loop(queries.count, [&](const Expr& row) { finishRow(row); });
  }

  int64_t size(const Expr& extent) const { return mostOf(extent, problem_.sizes); }
  Expr number(double value) const { return realConstant(type_, value); }

  /// The rows that fill up the last tile repeat the last query.
  Point queryAt(const Expr& row) const {
    const Expr query = firstQuery_ + row;
    const bool whole = isTrue(equal(queries_ % tile_.rows, 0));
    return head_.with(attention_.query, whole ? query : minimum(query, queries_ - 1));
  }

  /// Of the row tile from `firstRow`.
  Reach reachOf(const Expr& firstRow) {
    if (!attention_.ranges) return {};
    const KeyRanges seen =
        softmax::rangesOfTile(attention_, head_, firstQuery_ + firstRow, tile_.rows);
    const auto index = [&](const Expr& bound) { return b_.keep(cast(bound, ElementType::Index)); };
    return {index(seen.first), index(seen.end)};
  }

  Reach reachOfAll(const Expr& rowTiles) {
    if (!attention_.ranges) return {};
    Reach all{b_.tile({}, keys_), b_.tile({}, Expr(0))};
    b_.loop(rowTiles, [&](const Expr& rowTile) {
      const Reach own = reachOf(rowTile * tile_.rows);
      b_.assign(all.first, minimum(all.first, own.first));
      b_.assign(all.end, maximum(all.end, own.end));
    });
    return all;
  }

  /// Runs `body` on the panels of `keys` up to the last that is `seen`, if any is.
  void whereSeen(const Share& keys, const Reach& seen,
                 const std::function<void(const Share&)>& body) {
    if (!attention_.ranges) return body(keys);
    const Expr reach = maximum(seen.end - keys.first, 0);
    b_.when((reach > 0) & (seen.first < keys.first + keys.count), [&] {
      body({keys.first,
            minimum(keys.count, ceilDivide(minimum(reach, keys_), tile_.columns) * tile_.columns)});
    });
  }

  int64_t queriesInBlock() const {
    const int64_t rowElements = size(depth_) + size(features_);
    const Side rows{divideUp(size(queries_), tile_.rows),
                    roomFor(problem_.target, 2 * tile_.rows * rowElements * bytesOf(type_)), 0};
    const Side staging{1, 1, size(keys_) * (size(depth_) + size(features_) / 4.0)};
    const double cyclesPerKey = rowElements * tile_.cyclesPerStep / tile_.columns +
                                cyclesPerSoftmaxVector * tile_.rows / lanes_;
    const int64_t heads = sizeOf(attention_.batch, problem_.sizes);
    return chooseBlock(problem_.target, heads, rows, staging, size(keys_) * cyclesPerKey).rows *
           tile_.rows;
  }

  void start(const Expr& rows) {
    copyToScratch(
        b_, problem_.target, stagedQueries_, rows, depth_, false,
        [&](const Expr& row, const Expr& d) { return row * queryPitch_ + d; },
        [&](const Expr& row, const Expr& d) {
          return queryAt(row).with(attention_.depth, d)(attention_.queries);
        });
    const Expr lane = b_.arange(lanes_);
    b_.loop(rows, [&](const Expr& row) {
      b_.store(peaks_, row, number(-INFINITY));
      b_.store(weightSums_, row, number(0));
      b_.loop(totalPitch_ / lanes_, [&](const Expr& vector) {
        b_.store(totals_, row * totalPitch_ + vector * lanes_ + lane, number(0));
      });
    });
  }

  Point keyAt(const Point& point, const Share& keys, const Expr& key) const {
    return inTiles(point, {attention_.key}, keys.first + key, tile_.columns);
  }

  Expr valueAt(const Expr& key, const Expr& feature) const {
    const Point point = head_.with(attention_.key, key);
    return orZero(inTiles(point, {attention_.feature}, feature, tile_.columns), attention_.values);
  }

  /// As panels of [depth][tile columns].
  void stageKeys(const Share& keys) {
    b_.loop(ceilDivide(keys.count, tile_.columns), [&](const Expr& panel) {
      copyToScratch(
          b_, problem_.target, stagedKeys_, depth_, tile_.columns, !keysAdjacent_,
          [&](const Expr& d, const Expr& j) { return (panel * depth_ + d) * tile_.columns + j; },
          [&](const Expr& d, const Expr& j) {
            const Point point = keyAt(head_, keys, panel * tile_.columns + j);
            return orZero(point.with(attention_.depth, d), attention_.keys);
          });
    });
  }

  /// As panels of [key][tile columns].
  void stageValues(const Share& keys) {
    const int64_t width = tile_.columns;
    b_.loop(ceilDivide(features_, width), [&](const Expr& panel) {
      copyToScratch(
          b_, problem_.target, stagedValues_, keys.count, width,
          runsAlong(problem_, attention_.values, {attention_.key}, {attention_.feature}),
          [&](const Expr& key, const Expr& j) { return (panel * keyBlock_ + key) * width + j; },
          [&](const Expr& key, const Expr& j) {
            return valueAt(keys.first + key, panel * width + j);
          });
    });
  }

  /// Puts a tile's products in their rows of scores, with vectors along the depth.
  void multiplyInPlace(const Expr& firstRow, const Share& keys) {
    const auto [i, lane] = b_.arange(tile_.rows, tile_.columns);
    b_.loop(keys.count, [&](const Expr& key) {
      const Expr sums = b_.tile({i, lane}, number(0));
      sweep(b_, depth_, lane, [&](const Expr& d, const Expr& inside) {
        const Point point = head_.with(attention_.key, keys.first + key).with(attention_.depth, d);
        b_.assign(sums,
                  multiplyAdd(b_.load(stagedQueries_, (firstRow + i) * queryPitch_ + d, inside),
                              orZero(point.onlyIf(inside), attention_.keys), sums));
      });
      b_.store(scores_, i * scorePitch_ + key, b_.reduce(Combiner::Sum, sums, {lane}));
    });
  }

  void score(const Expr& firstRow, const Share& keys) {
    if (!stagesKeys_) multiplyInPlace(firstRow, keys);
    const auto [i, j] = b_.arange(tile_.rows, tile_.columns);
    b_.loop(ceilDivide(keys.count, tile_.columns), [&](const Expr& panel) {
      const Expr key = panel * tile_.columns + j;
      const Expr products = b_.tile({i, j}, type_);
      b_.assign(products, stagesKeys_ ? 0 : b_.load(scores_, i * scorePitch_ + key));
      accumulate(
          b_, products, stagesKeys_ ? depth_ : 0,
          [&](const Expr& d) { return b_.load(stagedQueries_, (firstRow + i) * queryPitch_ + d); },
          [&](const Expr& d) {
            return b_.load(stagedKeys_, (panel * depth_ + d) * tile_.columns + j);
          });
      const Point point =
          keyAt(queryAt(firstRow + i), keys, key).with(attention_.product, products);
      const auto storeScores = [&](const Expr& valid) {
        const Point masked{point.from, point.to, valid};
        b_.store(scores_, i * scorePitch_ + key,
                 where(valid, masked(attention_.score), number(-INFINITY)));
      };
      const Expr whole =
          isTrue(point.valid) ? point.valid : (panel + 1) * tile_.columns <= keys.count;
      b_.when(whole, [&] { storeScores(boolean(true)); });
      b_.when(!whole, [&] { storeScores(point.valid); });
    });
  }

  void weigh(const Expr& firstRow, const Share& keys) {
    const auto [i, lane] = b_.arange(tile_.rows, lanes_);
    const Expr row = firstRow + i;

    // The peak may ignore a NaN, which reaches the sum anyway.
    const Expr before = b_.keep(b_.load(peaks_, row));
    const Expr peaks = b_.tile({i, lane}, before);
    b_.loop(ceilDivide(keys.count, lanes_), [&](const Expr& vector) {
      const Expr score = b_.load(scores_, i * scorePitch_ + vector * lanes_ + lane);
      b_.assign(peaks, where(score > peaks, score, peaks));
    });
    const Expr peak = b_.reduce(Combiner::Maximum, peaks, {lane});
    b_.store(peaks_, row, peak);

    // While a row has only minus infinity, its weights are zero.
    const auto shiftFor = [&](const Expr& top) {
      return where(equal(top, -INFINITY), number(0), top);
    };
    b_.store(rescales_, i, before - shiftFor(peak));
    const Expr across = b_.arange(tile_.rows);
    b_.store(rescales_, across, apply(Op::Exp, {b_.load(rescales_, across)}));

    const auto forEachVector = [&](const Expr& r, const std::function<void(const Expr&)>& body) {
      b_.loop(ceilDivide(keys.count, tile_.columns), [&](const Expr& panel) {
        for (int64_t first = 0; first < tile_.columns; first += lanes_)
          body(r * scorePitch_ + panel * tile_.columns + first + lane);
      });
    };
    // A row at a time leaves registers for the exponential's constants.
    b_.loop(tile_.rows, [&](const Expr& r) {
      const Expr shift = b_.keep(shiftFor(b_.load(peaks_, firstRow + r)));
      const Expr sums = b_.tile({lane}, number(0));
      forEachVector(r, [&](const Expr& place) {
        const Expr weights = b_.keep(ir::softmaxWeight(b_.load(scores_, place) - shift));
        b_.store(scores_, place, weights);
        b_.assign(sums, sums + weights);
      });
      b_.store(newSums_, r, b_.reduce(Combiner::Sum, sums, {lane}));
    });

    // The rows' totals are updated together, so that no row waits for the sum of its own lanes.
    const Expr earlier = b_.keep(b_.load(weightSums_, firstRow + across));
    const Expr shrink = b_.keep(b_.load(rescales_, across));
    const Expr total = b_.keep(multiplyAdd(earlier, shrink, b_.load(newSums_, across)));
    b_.store(weightSums_, firstRow + across, total);
    b_.store(rescales_, across,
             softmax::ofValues(attention_, softmax::rescaleOf(shrink, earlier, total)));
    b_.store(units_, across, softmax::unitOf(total));
    b_.loop(tile_.rows, [&](const Expr& r) {
      const Expr unit = b_.keep(b_.load(units_, r));
      forEachVector(r, [&](const Expr& place) {
        b_.store(scores_, place, softmax::ofValues(attention_, b_.load(scores_, place) * unit));
      });
    });
  }

  void addValues(const Expr& firstRow, const Share& keys) {
    const auto addPanel = [&](const PanelTile& tile) {
      const auto& [i, j, panel, inside] = tile;
      const Expr place = (firstRow + i) * totalPitch_ + panel * tile_.columns + j;
      const Expr totals = b_.tile({i, j}, b_.load(totals_, place) * b_.load(rescales_, i));
      accumulate(
          b_, totals, keys.count,
          [&](const Expr& key) { return b_.load(scores_, i * scorePitch_ + key); },
          [&](const Expr& key) {
            if (!stagesValues_) return valueAt(keys.first + key, panel * tile_.columns + j);
            return b_.load(stagedValues_, (panel * keyBlock_ + key) * tile_.columns + j);
          });
      b_.store(totals_, place, totals);
    };
    b_.loop(ceilDivide(features_, tile_.columns),
            [&](const Expr& panel) { forPanel(b_, tile_, features_, panel, addPanel); });
  }

  void finishRow(const Expr& row) {
    const Expr lane = b_.arange(lanes_);
    const Point query = head_.with(attention_.query, firstQuery_ + row);
    const Expr sum = b_.keep(b_.load(weightSums_, row));
    const Expr scale = b_.keep(query(softmax::finalFactorOf(attention_, sum)));
    sweep(b_, features_, lane, [&](const Expr& feature, const Expr& inside) {
      const Point point = query.with(attention_.feature, feature).onlyIf(inside);
      const Expr total = b_.load(totals_, row * totalPitch_ + feature);
      storeOutputs(b_, problem_.stage, point, total * scale);
    });
  }

  const Problem& problem_;
  const Attention& attention_;
  ElementType type_;
  int64_t lanes_;
  Expr queries_;
  Expr keys_;
  Expr depth_;
  Expr features_;
  RegisterTile tile_;
  int64_t keyBlock_;
  int64_t queryPitch_;
  int64_t scorePitch_;
  int64_t totalPitch_;
  bool keysAdjacent_;
  bool stagesKeys_;
  bool stagesValues_;
  Builder& b_;

  Point head_;
  Expr firstQuery_;
  // Scratch buffers
  int stagedQueries_ = 0;
  int stagedKeys_ = 0;
  int stagedValues_ = 0;
  int scores_ = 0;      ///< Of one row tile; they become its weights
  int rescales_ = 0;    ///< What the new peaks multiply that tile's earlier sums by
  int newSums_ = 0;     ///< Of its new weights
  int units_ = 0;       ///< What scales those
  int peaks_ = 0;       ///< The largest score of each query so far
  int weightSums_ = 0;  ///< The sum of each query's weights so far
  int totals_ = 0;
};

}  // namespace

void attendInTiles(Builder& b, const Problem& problem) {
  BlockedAttention(b, problem).writeWhole();
}

}  // namespace cpu

Candidates cpuAttentionCandidates(const Problem& problem) {
  return {[=] {
    const cpu::RegisterTile tile = cpu::tileFor(problem);
    Builder b(problem.stage, fmt::format("attention_{}x{}", tile.rows, tile.columns));
    cpu::BlockedAttention(b, problem).writeTasks();
    return b.finish(problem.sizes);
  }};
}

}  // namespace smalti::internal::codegen
