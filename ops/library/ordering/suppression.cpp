// Non-maximum suppression. Each image and class is a task, which takes its boxes in the order of
// their scores, 32 at a time. It tests those against all that it has kept and against each other in
// parallel; only settling which of the 32 survive is sequential, and that is a few operations on
// words of 32 bits.

#include <array>

#include "ops/graph/routine_builder.h"
#include "ops/library/common/support.h"
#include "ops/library/operators.h"

namespace smalti::internal::inline ops {
namespace {

using enum ElementType;

constexpr int group = 32;
/// The two low coordinates, then the two high ones.
using Corners = std::array<Expr, 4>;

Expr overlaps(const Corners& a, const Corners& b, const Expr& threshold) {
  const auto area = [](const Corners& box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  const auto side = [&](int k) {
    // Cheaper than minimum() and maximum(), which must also look for NaN.
    const Expr length =
        where(a[k + 2] < b[k + 2], a[k + 2], b[k + 2]) - where(a[k] < b[k], b[k], a[k]);
    return where(length > 0, length, 0);
  };
  const Expr common = side(0) * side(1);
  return common / (area(a) + area(b) - common) > threshold;
}

Expr bit(const Expr& position) {
  return apply(Op::ShiftLeft, {integerConstant(UInt32, 1), cast(position, UInt32)});
}

Corners cornersOf(const Array& boxes, const Expr& image, const Expr& box, bool centred) {
  Corners corners;
  for (int k = 0; k < 2; ++k) {
    const Expr first = boxes({image, box, k}), second = boxes({image, box, k + 2});
    corners[k] = centred ? first - second / 2 : minimum(first, second);
    corners[k + 2] = centred ? first + second / 2 : maximum(first, second);
  }
  return corners;
}

/// For each image and class: the number of boxes kept, then `capacity` places for their positions
/// in `order`, then as many for the bits of each of their coordinates.
Array keepBoxes(const Array& boxes, bool centred, const Array& order, const Array& candidates,
                const Expr& capacity, const Expr& limit, const Expr& threshold) {
  const Expr& length = order.shape[2];
  const Shape shape = join(candidates.shape, {capacity * 5 + 1});
  RoutineBuilder r(Int32, candidates.shape);
  const auto result = [&](const Expr& k) {
    return r.result()[flatten(join(r.tasks(), {k}), shape)];
  };
  const auto field = [&](int which, const Expr& slot) {
    return result(which * capacity + slot + 1);
  };
  const Expr kept = r.local(Int32, 1)[0], survivors = r.local(UInt32, 1)[0];
  const Expr keptNext = r.local(Int32, 1)[0];
  const FlatArray beaten = r.local(Int32, group), rivals = r.local(UInt32, group);
  const FlatArray corners = r.local(Float32, 4 * group);
  const Expr count = checkedIndex(candidates(r.tasks()), length + 1);

  const auto takeGroup = [&](const Expr& first) {
    const auto candidate = [&](const Expr& k) {
      return Corners{corners[k], corners[k + group], corners[k + 2 * group],
                     corners[k + 3 * group]};
    };
    r.phase(group, [&](const Expr& k) {
      const Expr box = checkedIndex(order(join(r.tasks(), {first + k})), length);
      const Corners read = cornersOf(boxes, r.task(0), box, centred);
      for (int side = 0; side < 4; ++side)
        r.write(candidate(k)[side], guard(read[side], first + k < length));
    });
    r.phase(group, [&](const Expr& k) {
      const auto byKept = [&](const Expr& slot) {
        Corners box;
        for (int side = 0; side < 4; ++side) box[side] = bitcast(field(side + 1, slot), Float32);
        return cast(overlaps(candidate(k), box, threshold), Int32);
      };
      r.write(beaten[k],
              r.total(Combiner::Sum, {checkedIndex(kept, capacity + 1), capacity}, byKept));
    });
    // A bit for each earlier candidate that would suppress this one, and its own if it is out.
    r.phase(group, [&](const Expr& k) {
      const Expr earlier = r.total(Combiner::Sum, group, [&](const Expr& other) {
        return where((other < k) & overlaps(candidate(k), candidate(other), threshold), bit(other),
                     0);
      });
      r.write(rivals[k], earlier | where((beaten[k] > 0) | (first + k >= count), bit(k), 0));
    });
    r.once([&] {
      Expr chosen = integerConstant(UInt32, 0);
      for (int k = 0; k < group; ++k) {
        const Expr with = chosen | (int64_t{1} << k);
        chosen = where(equal(rivals[k] & with, 0), with, chosen);
      }
      r.write(survivors, chosen);
    });
    r.phase(group, [&](const Expr& k) {
      const auto survives = [&](const Expr& which) { return (survivors & bit(which)) > 0; };
      const Expr place = kept + r.total(Combiner::Sum, group, [&](const Expr& other) {
        return cast((other < k) & survives(other), Int32);
      });
      const Expr stays = survives(k) & (place < limit);
      const Expr slot = checkedIndex(place, capacity, stays);
      r.write(field(0, slot), first + k, stays);
      for (int side = 0; side < 4; ++side)
        r.write(field(side + 1, slot), bitcast(candidate(k)[side], Int32), stays);
      r.write(keptNext, minimum(place + cast(stays, Int32), limit), equal(k, group - 1));
    });
    r.once([&] { r.write(kept, keptNext); });
  };
  r.once([&] { r.write(kept, 0); });
  r.loop({ceilDivide(count, group), ceilDivide(length, group)},
         [&](const Expr& step) { r.when(kept < limit, [&] { takeGroup(step * group); }); });
  r.once([&] { r.write(result(0), kept); });
  return boxes.builder->add(Int32, shape, r.finish());
}

/// The triples (image, class, box). A task writes only its own, so the work does not grow with a
/// capacity that goes unused.
Padded listKept(const Array& kept, const Array& order, const Expr& capacity) {
  GraphBuilder& builder = *kept.builder;
  const Shape tasks = part(kept.shape, 0, 2);
  const Expr lists = product(tasks), bound = lists * capacity;
  requireCountable(builder, bound);
  const Array counts = builder.map(
      Int32, {lists}, [&](const Exprs& i) { return kept(join(unflatten(i[0], tasks), {0})); });
  const Array ends = cumulative(counts, Combiner::Sum, 0, false, false);

  RoutineBuilder r(Int64, tasks);
  const Exprs list{flatten(r.tasks(), tasks)};
  r.phase({checkedIndex(counts(list), capacity + 1), capacity}, [&](const Expr& k) {
    const Expr place = checkedIndex(ends(list) - counts(list) + cast(k, Int32), bound);
    const Expr rank = checkedIndex(kept(join(r.tasks(), {k + 1})), order.shape[2]);
    const Exprs triple = join(r.tasks(), {order(join(r.tasks(), {rank}))});
    for (int field = 0; field < 3; ++field) r.write(r.result()[place * 3 + field], triple[field]);
  });
  return {{builder.add(Int64, {bound, 3}, r.finish())}, builder.map(Int64, {}, [&](const Exprs&) {
            return guardedWhere(lists > 0, ends({lists - 1}), integerConstant(Int32, 0));
          })};
}

}  // namespace

Padded nonMaxSuppression(const Array& boxes, const Array& scores, const Array& mostPerClass,
                         const Array& overlapThreshold, const Array& scoreThreshold, bool centred) {
  GraphBuilder& builder = *boxes.builder;
  checkRank(scores, "scores", 3, 3);
  const Expr& length = scores.shape[2];
  requireShape(boxes, "boxes", {scores.shape[0], length, 4});
  const Shape tasks = part(scores.shape, 0, 2);
  const Expr most = mostPerClass ? onlyElement(mostPerClass, "max_output_boxes_per_class")
                                 : integerConstant(Int64, 0);
  const Expr capacity =
      most.integer() ? minimum(length, std::clamp<int64_t>(*most.integer(), 0, INT32_MAX)) : length;
  const Expr bound = product(tasks) * capacity;
  if (bound == 0) return {{builder.literal(Int64, {0, 3}, {})}, builder.literal(Int64, {}, {0})};

  const auto isCandidate = [&](const Exprs& i) {
    return scoreThreshold ? scores(i) > onlyElement(scoreThreshold, "score_threshold")
                          : boolean(true);
  };
  const Array candidates =
      builder.reduce(Int32, tasks, Combiner::Sum, {length},
                     [&](const Exprs& i, const Exprs& k) { return isCandidate(join(i, k)); });
  const Array keys = builder.map(UInt32, scores.shape, [&](const Exprs& i) {
    return where(isCandidate(i), !sortKey(scores(i)), UINT32_MAX);
  });
  const Array order = sortedPositions(keys, length, false);
  const Array kept =
      keepBoxes(boxes, centred, order, candidates, capacity,
                cast(clamp(most, 0, cast(capacity, Int64)), Int32),
                overlapThreshold ? onlyElement(overlapThreshold, "iou_threshold") : Expr(0));

  return listKept(kept, order, capacity);
}

}  // namespace smalti::internal::inline ops
