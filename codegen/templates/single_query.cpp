// A task takes one share of the keys, for a group of heads. Its lanes take the keys in turn, each
// with a running softmax of its own, and meet only at the end. The new keys, which cost more to
// compute, are a share to themselves.

#include "codegen/templates/single_query.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <unordered_map>

#include "codegen/templates/access.h"
#include "ops/error.h"
#include "ops/expr_walk.h"

namespace smalti::codegen {
namespace {

struct Schedule {
  int warps;
  int64_t lanes;
  int64_t unrolled;  ///< The keys that a lane takes at once
};

int64_t widthOf(const Attention& anchor) {
  const int64_t widest =
      std::max({*anchor.depth.extent().integer(), *anchor.feature.extent().integer(), int64_t{8}});
  return std::bit_ceil<uint64_t>(widest);
}

class Writer {
 public:
  Writer(const Problem& problem, const Schedule& schedule)
      : problem_(problem),
        kernel_(problem.kernel),
        anchor_(std::get<Attention>(kernel_.anchor)),
        schedule_(schedule),
        type_(kernel_.result.type()),
        width_(widthOf(anchor_)),
        group_(groupAxesOf(anchor_)),
        members_(*countOf(group_).integer()),
        b_(kernel_, fmt::format("single_query_{}x{}", schedule.lanes, schedule.unrolled),
           {.warps = schedule.warps}),
        tile_(b_.arange(schedule.lanes, width_)),
        results_(b_.arange(members_, width_)) {
    Exprs outer = anchor_.batch;
    for (const Expr& position : group_) std::erase(outer, position);
    const bool shared = kernel_.axes.size() > anchor_.batch.size() + 2;
    const Exprs shareAxes = shared ? Exprs{kernel_.axes.back()} : Exprs();
    shares_ = *countOf(shareAxes).integer();
    const Exprs task = b_.tasks({shares_, countOf(outer)});
    share_ = task[0];
    task_ = Point().within(outer, task[1]).within({anchor_.query}, 0).within(shareAxes, share_);
  }

  Program write() {
    const Expr &length = anchor_.key.extent(), cached = cachedKeysOf(anchor_);
    const int64_t ofCache = shares_ > 1 && cached != length ? shares_ - 1 : shares_;
    const Expr each = ceilDivide(cached, ofCache * schedule_.lanes) * schedule_.lanes;
    const Expr first = share_ * each, end = minimum(first + each, cached);
    const int64_t stride = schedule_.lanes * schedule_.unrolled;
    // Over a shorter axis, the operands lose their choice between old and new.
    const Expr old = b_.newAxis(cached);
    const Source cache{substitute(anchor_.keys, {anchor_.key}, {old}),
                       substitute(anchor_.values, {anchor_.key}, {old}), old, end};

    hint(cache, first);
    const Expr queries = b_.tile(
        {results_[0], results_[1]},
        task_.within(group_, results_[0]).at({anchor_.depth}, results_[1]).orZero(anchor_.queries));
    std::vector<Turn> turns(schedule_.unrolled);
    fetch(turns, cache, first);
    start(queries);
    b_.loop(maximum(ceilDivide(end - first, stride), 0), [&](const Expr& round) {
      const Expr from = first + round * stride;
      b_.when(from + stride < end, [&] { hint(cache, from + stride); });
      attend(turns, cache, from);
      b_.when(from + stride < end, [&] { fetch(turns, cache, from + stride); });
    });
    b_.when(equal(share_, shares_ - 1), [&] {
      const Source all{anchor_.keys, anchor_.values, anchor_.key, length};
      b_.loop(ceilDivide(length - cached, schedule_.lanes), [&](const Expr& round) {
        std::vector<Turn> turn(1);
        fetch(turn, all, cached + round * schedule_.lanes);
        attend(turn, all, cached + round * schedule_.lanes);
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

  /// Keys and values over the axis `key`, up to `end`.
  struct Source {
    Expr keys, values, key, end;
  };
  /// What the lanes have read for one key each.
  struct Turn {
    Expr keys, values;
    std::unordered_map<Expr, Expr> ofScore;  ///< By a Load of the score, placed at a member
  };

  /// Asks the cache for the keys and values of one round. Earlier runs wrote them, so this need not
  /// wait for the kernel ahead.
  void hint(const Source& source, const Expr& first) {
    if (!problem_.target.isGpu()) return;
    const Expr position = first + b_.arange(schedule_.lanes * schedule_.unrolled);
    const Point point = task_.within({source.key}, maximum(minimum(position, source.end - 1), 0))
                            .within({anchor_.depth, anchor_.feature}, 0);
    for (const Expr& operand : {source.keys, source.values}) {
      if (operand.op() == Op::Load && collect(operand, Op::Load).size() == 1)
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

  Point placeOf(const Source& source, const Expr& first, int64_t turn) const {
    const Expr position = first + turn * schedule_.lanes + tile_[0];
    Point point = task_.within({anchor_.key}, position).with(source.key, position);
    point.valid = position < source.end;
    return point;
  }

  Expr scoreOf(int64_t member) const { return Point().within(group_, member)(anchor_.score); }

  void fetch(std::vector<Turn>& turns, const Source& source, const Expr& first) {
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
      forEachNode(scores, [&](const Expr& node) {
        if (node.op() == Op::Load && !contains(node, anchor_.product))
          read(it.ofScore[node], {tile_[0]}, point(node));
      });
    }
  }

  void attend(const std::vector<Turn>& turns, const Source& source, const Expr& first) {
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
      const Expr shrink = b_.keep(ShareOfKeys::weightOf(it.largest, grown));
      Expr total = it.total * shrink, mixed = it.mixed * shrink;
      for (int64_t turn = 0; turn < count; ++turn) {
        const Expr weight = b_.keep(ShareOfKeys::weightOf(scores[turn], grown));
        total = total + weight;
        mixed = multiplyAdd(weight, turns[turn].values, mixed);
      }
      b_.assign(it.total, total);
      b_.assign(it.mixed, mixed);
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
    Expr largest = b_.load(largests, member * lanes);
    for (int64_t lane = 1; lane < lanes; ++lane)
      largest = maximum(largest, b_.load(largests, member * lanes + lane));
    largest = b_.keep(largest);
    const Expr zero = realConstant(type_, 0);
    const Expr total = b_.tile({member}, zero), mixed = b_.tile({member, element}, zero);
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const Expr slot = member * lanes + lane;
      const Expr weight = b_.keep(ShareOfKeys::weightOf(b_.load(largests, slot), largest));
      b_.assign(total, multiplyAdd(weight, b_.load(totals, slot), total));
      b_.assign(mixed, multiplyAdd(weight, b_.load(mixeds, slot * width_ + element), mixed));
    }

    const ShareOfKeys share(type_);
    const Point point = task_.within(group_, member)
                            .with(kernel_.result, ShareOfKeys::resultOf(anchor_, mixed, total))
                            .with(share.largest, largest)
                            .with(share.total, total)
                            .with(share.mixed, mixed);
    for (const Output& output : kernel_.outputs) {
      const bool alongFeatures = contains(output.offset, anchor_.feature) ||
                                 contains(output.value, kernel_.result) ||
                                 contains(output.value, share.mixed);
      const Point place = alongFeatures ? point.at({anchor_.feature}, element) : point;
      const bool inEveryShare = shares_ == 1 || contains(output.offset, kernel_.axes.back());
      b_.when(boolean(inEveryShare) | equal(share_, shares_ - 1),
              [&] { storeOutput(b_, output, place); });
    }
  }

  const Problem& problem_;
  const Kernel& kernel_;
  const Attention& anchor_;
  const Schedule& schedule_;
  ElementType type_;
  int64_t width_;
  Exprs group_;
  int64_t members_;
  Builder b_;
  std::array<Expr, 2> tile_;     ///< A lane, and an element of its key or value
  std::array<Expr, 2> results_;  ///< A member of the group, and an element of its query or result
  int64_t shares_;
  Expr share_;
  Point task_;
  std::vector<Member> held_;
};

}  // namespace

Expr ShareOfKeys::weightOf(const Expr& score, const Expr& largest) {
  // A mask may be the lowest float, which would overflow if it were scaled before the shift.
  const Expr shift = where(equal(largest, -INFINITY), 0, largest);
  return apply(Op::Exp2, {(score - shift) * std::numbers::log2e});
}

Expr ShareOfKeys::resultOf(const Attention& attention, const Expr& mixed, const Expr& total) {
  const Expr result = mixed * (1.0 / total);
  const bool zeroes = attention.zeroUndefinedRows || attention.key.extent().integer() == 0;
  return zeroes ? where(total > 0, result, 0) : result;
}

Exprs groupAxesOf(const Attention& attention) {
  Exprs group;
  int64_t members = 1;
  for (const Expr& position : attention.batch) {
    const int64_t extent = position.extent().integer().value_or(0);
    if (extent < 1 || members * extent > largestHeadGroup || contains(attention.keys, position) ||
        contains(attention.values, position)) {
      continue;
    }
    group.push_back(position);
    members *= extent;
  }
  return group;
}

Expr cachedKeysOf(const Attention& attention) {
  for (const Expr& test : collect(attention.keys, Op::Less)) {
    const Expr& bound = test.operand(1);
    if (test.operand(0) != attention.key || !collect(bound, Op::Axis).empty() ||
        !collect(bound, Op::Load).empty() || !isTrue(bound > 0)) {
      continue;
    }
    const Expr old = substitute(attention.keys, {attention.key}, {axis(-1, bound)});
    if (old.op() != Op::Load) continue;
    return isTrue(bound <= attention.key.extent()) ? bound : minimum(bound, attention.key.extent());
  }
  return attention.key.extent();
}

Candidates singleQueryCandidates(const Problem& problem) {
  const Target& target = problem.target;
  const auto& anchor = std::get<Attention>(problem.kernel.anchor);
  std::vector<Schedule> schedules;
  if (!target.isGpu()) schedules.push_back({1, 1, 4});
  for (const int threads : {128, 64}) {
    if (!target.isGpu()) break;
    // A thread holds 8 elements of a key, and a key has at least 4 threads.
    const int64_t lanes = threads / std::max<int64_t>(widthOf(anchor) / 8, 4);
    const int warps = std::max(threads / target.warpThreads, 1);
    const int first = getenv("SQ_UNROLL") ? atoi(getenv("SQ_UNROLL")) : 4;
    for (const int unrolled : {first, 2}) schedules.push_back({warps, lanes, unrolled});
  }
  Candidates found;
  for (const Schedule& schedule : schedules)
    found.push_back([=] { return Writer(problem, schedule).write(); });
  return found;
}

}  // namespace smalti::codegen
