// Attention of one query on a GPU. A task's lanes take its keys in turn, each with a running
// softmax of its own, and meet only at the end.

#include <algorithm>
#include <bit>
#include <cmath>
#include <unordered_map>

#include "codegen/templates/common/decode_attention.h"
#include "codegen/templates/gpu/attention/paged.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

struct Schedule {
  int warps;
  int64_t lanes;
  int64_t unrolled;  ///< The keys that a lane takes at once
};

int64_t widthOf(const Attention& anchor) {
  const int64_t widest = std::max({lengthOf(anchor.depth), lengthOf(anchor.feature), int64_t{8}});
  return std::bit_ceil<uint64_t>(widest);
}

class Writer {
 public:
  Writer(const Problem& problem, const Schedule& schedule)
      : problem_(problem),
        stage_(problem.stage),
        anchor_(std::get<Attention>(stage_.anchor)),
        schedule_(schedule),
        type_(stage_.result.type()),
        width_(widthOf(anchor_)),
        b_(stage_, fmt::format("decode_attention_{}x{}", schedule.lanes, schedule.unrolled),
           {.warps = schedule.warps}),
        task_(b_, stage_, schedule.lanes),
        members_(task_.members),
        tile_(b_.arange(schedule.lanes, width_)),
        results_(b_.arange(members_, width_)) {}

  Program write() {
    const KeyRange &old = task_.old, &fresh = task_.fresh;
    const int64_t stride = schedule_.lanes * schedule_.unrolled;
    hint(old, old.first);
    const Point query = task_.point.within(task_.group, results_[0]);
    const Expr queries = b_.tile({results_[0], results_[1]},
                                 query.at({anchor_.depth}, results_[1]).orZero(anchor_.queries));
    std::vector<Turn> turns(schedule_.unrolled);
    fetch(turns, old, old.first);
    start(queries);
    b_.loop(maximum(ceilDivide(old.end - old.first, stride), 0), [&](const Expr& round) {
      const Expr from = old.first + round * stride;
      b_.when(from + stride < old.end, [&] { hint(old, from + stride); });
      attend(turns, old, from);
      b_.when(from + stride < old.end, [&] { fetch(turns, old, from + stride); });
    });
    b_.when(task_.isLast, [&] {
      b_.loop(ceilDivide(fresh.end - fresh.first, schedule_.lanes), [&](const Expr& round) {
        std::vector<Turn> turn(1);
        fetch(turn, fresh, fresh.first + round * schedule_.lanes);
        attend(turn, fresh, fresh.first + round * schedule_.lanes);
      });
    });
    finish();
    return b_.finish(problem_.sizes);
  }

 private:
  /// Tiles over the lanes, and for `query` and `mixed` the width.
  struct Member {
    Expr query, largest, total, mixed;
  };

  /// What the lanes have read for one key each.
  struct Turn {
    Expr keys, values;
    std::unordered_map<Expr, Expr> ofScore;  ///< By a Load of the score, placed at a member
  };

  /// Asks the cache for the keys and values of one round. Earlier runs wrote them, so this need not
  /// wait for the kernel ahead.
  void hint(const KeyRange& source, const Expr& first) {
    const Expr position = first + b_.arange(schedule_.lanes * schedule_.unrolled);
    const Point point = source.at(task_.point, maximum(minimum(position, source.end - 1), 0))
                            .within({anchor_.depth, anchor_.feature}, 0);
    for (const Expr& operand : {source.keys, source.values}) {
      if (operand.op() == Op::Load && !has(operand.operand(0), Op::Load))
        b_.prefetch(operand.id(), point(operand.operand(0)));
    }
  }

  /// Hands each query to every lane.
  void start(const Expr& computed) {
    const auto& [lane, element] = tile_;
    const int queries = b_.scratch(type_, members_ * width_);
    b_.store(queries, results_[0] * width_ + results_[1], computed);
    const Expr zero = realConstant(type_, 0);
    for (int64_t member = 0; member < members_; ++member) {
      held_.push_back({b_.keep(b_.load(queries, member * width_ + element)),
                       b_.tile({lane}, realConstant(type_, -INFINITY)), b_.tile({lane}, zero),
                       b_.tile({lane, element}, zero)});
    }
  }

  Point placeOf(const KeyRange& source, const Expr& first, int64_t turn) const {
    const Expr position = first + turn * schedule_.lanes + tile_[0];
    return source.at(task_.point, position).onlyIf(position < source.end);
  }

  Expr scoreOf(int64_t member) const { return Point().within(task_.group, member)(anchor_.score); }

  void fetch(std::vector<Turn>& turns, const KeyRange& source, const Expr& first) {
    const auto read = [&](Expr& tile, const Exprs& axes, const Expr& value) {
      if (!tile.defined()) tile = b_.tile(axes, value.type());
      b_.assign(tile, value);
    };
    const auto& [lane, element] = tile_;
    Exprs scores;
    for (int64_t member = 0; member < members_; ++member) scores.push_back(scoreOf(member));
    for (int64_t turn = 0; turn < std::ssize(turns); ++turn) {
      const Point point = placeOf(source, first, turn);
      Turn& it = turns[turn];
      read(it.keys, {lane, element}, point.at({anchor_.depth}, element).orZero(source.keys));
      read(it.values, {lane, element}, point.at({anchor_.feature}, element).orZero(source.values));
      for (const Expr& load : nodesOf(scores, Op::Load)) {
        if (!contains(load, anchor_.product)) read(it.ofScore[load], {lane}, point(load));
      }
    }
  }

  void attend(const std::vector<Turn>& turns, const KeyRange& source, const Expr& first) {
    const auto& [lane, element] = tile_;
    const int64_t count = std::ssize(turns);
    for (int64_t member = 0; member < members_; ++member) {
      const Member& it = held_[member];
      Exprs scores;
      Expr grown = it.largest;
      for (int64_t turn = 0; turn < count; ++turn) {
        Point place = placeOf(source, first, turn);
        for (const auto& [load, tile] : turns[turn].ofScore) place = place.with(load, tile);
        const Expr product = b_.reduce(Combiner::Sum, it.query * turns[turn].keys, {element});
        const Expr score = place.with(anchor_.product, product)(scoreOf(member));
        scores.push_back(b_.tile({lane}, where(place.valid, score, -INFINITY)));
        grown = maximum(grown, scores.back());
      }
      grown = b_.keep(grown);
      const Expr shrink = b_.keep(softmax::weightOf(it.largest, grown));
      Exprs weights;
      Expr total = it.total * shrink;
      for (const Expr& score : scores) {
        weights.push_back(b_.keep(softmax::weightOf(score, grown)));
        total = total + weights.back();
      }
      total = b_.keep(total);
      Expr mixed =
          it.mixed * softmax::ofValues(anchor_, softmax::rescaleOf(shrink, it.total, total));
      for (int64_t turn = 0; turn < count; ++turn) {
        mixed = multiplyAdd(softmax::ofValues(anchor_, weights[turn] * softmax::unitOf(total)),
                            turns[turn].values, mixed);
      }
      b_.assign(it.mixed, mixed);
      b_.assign(it.total, total);
      b_.assign(it.largest, grown);
    }
  }

  /// Combines the lanes, and stores the outputs.
  void finish() {
    const int64_t lanes = schedule_.lanes;
    const int largests = b_.scratch(type_, members_ * lanes);
    const int totals = b_.scratch(type_, members_ * lanes);
    const int mixeds = b_.scratch(type_, members_ * lanes * width_);
    for (int64_t member = 0; member < members_; ++member) {
      const Expr slot = member * lanes + tile_[0];
      b_.store(largests, slot, held_[member].largest);
      b_.store(totals, slot, held_[member].total);
      b_.store(mixeds, slot * width_ + tile_[1], held_[member].mixed);
    }
    const auto& [member, element] = results_;
    std::vector<softmax::Sums> parts;
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const Expr slot = member * lanes + lane;
      parts.push_back({b_.load(largests, slot), b_.load(totals, slot),
                       b_.load(mixeds, slot * width_ + element)});
    }
    const softmax::Sums all = softmax::merge(anchor_, parts);
    task_.storeOutputs(b_, member, element,
                       {b_.keep(all.largest), b_.keep(all.total), b_.keep(all.mixed)});
  }

  const Problem& problem_;
  const Stage& stage_;
  const Attention& anchor_;
  const Schedule& schedule_;
  ElementType type_;
  int64_t width_;
  Builder b_;
  DecodeAttentionTask task_;
  int64_t members_;
  std::array<Expr, 2> tile_;     ///< A lane, and an element of its key or value
  std::array<Expr, 2> results_;  ///< A member of the group, and an element of its query or result
  std::vector<Member> held_;
};

}  // namespace

Candidates decodeAttentionCandidates(const Problem& problem) {
  const Target& target = problem.target;
  const auto& anchor = std::get<Attention>(problem.stage.anchor);
  Candidates found = pagedAttentionCandidates(problem);
  for (const int threads : {128, 64}) {
    // A thread holds 8 elements of a key, and a key has at least 4 threads.
    const int64_t lanes = threads / std::max<int64_t>(widthOf(anchor) / 8, 4);
    const int warps = std::max(threads / target.warpThreads, 1);
    for (const int unrolled : {4, 2})
      found.push_back([=] { return Writer(problem, {warps, lanes, unrolled}).write(); });
  }
  return found;
}

}  // namespace smalti::internal::codegen
