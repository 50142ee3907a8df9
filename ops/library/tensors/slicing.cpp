// Operators that cut, join and pad.

#include <numeric>

#include "ops/library/common/scalar_functions.h"
#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {
namespace {

/// Exporters spell an open end as 10^9, the largest int32 or the largest int64.
constexpr int64_t openEnd = 1'000'000'000;
constexpr int64_t beyondAnySize = int64_t{1} << 46;

std::vector<int> axesOrFirst(const Integers& axes, size_t count, int rank) {
  return checkedAxes(axes.empty() ? axesFrom(0, static_cast<int>(count)) : axes, rank);
}

/// The positions start, start + step, ... of one axis.
struct Cut {
  Expr start;
  Expr count;
};

/// A constant bound is clamped to the axis as ONNX says. One that is computed from sizes is
/// required to lie within it, so that `table[:length]` has the extent `length`, not min(length,
/// 512).
Cut cut(GraphBuilder& builder, const Expr& size, const Expr& start, const Expr& end, int64_t step) {
  const auto assume = [&](const Expr& condition) {
    builder.require(condition, "the slice {}:{} does not lie within an axis of size {}",
                    toString(start), toString(end), toString(size));
  };
  const auto position = [&](const Expr& bound) {
    const int64_t value = std::clamp(bound.integer().value_or(0), -beyondAnySize, beyondAnySize);
    if (!bound.integer()) return where(bound < 0, bound + size, bound);
    if (std::abs(value) < openEnd || size.integer()) return value < 0 ? size + value : Expr(value);
    if (std::abs(value) < beyondAnySize) assume(size < std::abs(value));
    return value < 0 ? Expr(-1) : size;
  };
  const auto atMost = [&](const Expr& value, const Expr& limit, bool exactly) {
    if (exactly || isTrue(value >= limit)) return minimum(value, limit);
    assume(value <= limit);
    return value;
  };
  const auto atLeast = [&](const Expr& value, const Expr& limit, bool exactly) {
    return -atMost(-value, -limit, exactly);
  };
  const bool fixedStart = start.integer().has_value(), fixedEnd = end.integer().has_value();
  Expr first = fixedStart ? maximum(position(start), 0) : atLeast(position(start), 0, false);
  Expr distance;
  if (step > 0) {
    distance = atMost(position(end), size, fixedEnd) - first;
  } else {
    first = atMost(first, size - 1, fixedStart);
    distance = first - atLeast(position(end), -1, fixedEnd);
  }
  distance = fixedStart && fixedEnd ? maximum(distance, 0) : atLeast(distance, 0, false);
  return {first, ceilDivide(distance, std::abs(step))};
}

Expr joined(const Arrays& pieces, const Exprs& starts, size_t begin, size_t end, const Exprs& i,
            int axis) {
  if (end - begin == 1) return pieces[begin](replaced(i, axis, i[axis] - starts[begin]));
  const size_t middle = std::midpoint(begin, end);
  return guardedWhere(i[axis] < starts[middle], joined(pieces, starts, begin, middle, i, axis),
                      joined(pieces, starts, middle, end, i, axis));
}

/// The position in [0, size) whose element `position` repeats.
Expr folded(const Expr& position, const Expr& size, PadMode mode) {
  if (mode == PadMode::Edge) return clamp(position, 0, size - 1);
  if (mode == PadMode::Wrap) return position % size;
  const Expr last = size - 1;
  const bool reflectsOnce = isTrue((position >= -last) & (position <= last * 2));
  const Expr forward = reflectsOnce ? abs(position) : position % maximum(last * 2, 1);
  return minimum(forward, last * 2 - forward);
}

}  // namespace

Array slice(const Array& input, const Exprs& starts, const Exprs& ends, const Integers& axes,
            Integers steps) {
  if (steps.empty()) steps.assign(starts.size(), 1);
  const std::vector<int> positions = axesOrFirst(axes, starts.size(), input.rank());
  if (ends.size() != starts.size() || steps.size() != starts.size() ||
      positions.size() != starts.size()) {
    invalidInput("there are {} starts, {} ends, {} axes and {} steps", starts.size(), ends.size(),
                 positions.size(), steps.size());
  }
  Shape shape = input.shape;
  Exprs firsts;
  for (size_t k = 0; k < starts.size(); ++k) {
    if (steps[k] == 0) invalidInput("a step is zero");
    steps[k] = std::clamp(steps[k], -beyondAnySize, beyondAnySize);
    const Cut taken = cut(*input.builder, shape[positions[k]], starts[k], ends[k], steps[k]);
    shape[positions[k]] = taken.count;
    firsts.push_back(taken.start);
  }
  return input.builder->map(input.type, shape, [&](Exprs i) {
    for (size_t k = 0; k < starts.size(); ++k)
      i[positions[k]] = firsts[k] + i[positions[k]] * steps[k];
    return input(i);
  });
}

Arrays split(const Array& input, int64_t axis, const Exprs& sizes) {
  const int position = checkedAxis(axis, input.rank());
  const std::string complaint = fmt::format("cannot split axis {} of {} into {}", position,
                                            toString(input.shape), toString(sizes));
  input.builder->require(
      equal(std::accumulate(sizes.begin(), sizes.end(), Expr(0)), input.shape[position]), "{}",
      complaint);
  for (const Expr& size : sizes) input.builder->require(size >= 0, "{}", complaint);
  Arrays parts;
  Expr start = 0;
  for (const Expr& size : sizes) {
    parts.push_back(input.builder->map(
        input.type, replaced(input.shape, position, size),
        [&](const Exprs& i) { return input(replaced(i, position, i[position] + start)); }));
    start = start + size;
  }
  return parts;
}

Arrays splitEvenly(const Array& input, int64_t axis, int64_t parts) {
  const Expr& size = input.shape[checkedAxis(axis, input.rank())];
  Exprs sizes(parts, ceilDivide(size, parts));
  sizes.back() = size - sizes.front() * (parts - 1);
  return split(input, axis, sizes);
}

Array concat(const Arrays& inputs, int64_t axis) {
  const Array& first = inputs.front();
  const int position = checkedAxis(axis, first.rank());
  Shape shape = replaced(first.shape, position, 0);
  Arrays pieces;
  Exprs starts;
  for (const Array& input : inputs) {
    const auto complaint = [&] {
      return fmt::format("cannot join {} and {} along axis {}", toString(first.shape),
                         toString(input.shape), position);
    };
    if (input.rank() != first.rank()) invalidInput("{}", complaint());
    if (input.shape[position] == 0) continue;
    pieces.push_back(input);
    starts.push_back(shape[position]);
    for (int k = 0; k < first.rank(); ++k) {
      shape[k] = k == position ? shape[k] + input.shape[k]
                               : sameSize(*first.builder, shape[k], input.shape[k], complaint);
    }
  }
  if (pieces.size() == 1) return pieces.front();
  return first.builder->map(first.type, shape, [&](const Exprs& i) {
    return joined(pieces, starts, 0, pieces.size(), i, position);
  });
}

Array pad(const Array& input, const Exprs& pads, const Integers& axes, PadMode mode,
          const Array& value) {
  GraphBuilder& builder = *input.builder;
  const std::vector<int> positions = axesOrFirst(axes, input.rank(), input.rank());
  const std::string complaint =
      fmt::format("cannot pad {} by {}", toString(input.shape), toString(pads));
  if (pads.size() != 2 * positions.size()) invalidInput("{}", complaint);
  Shape shape = input.shape;
  for (size_t k = 0; k < positions.size(); ++k) {
    Expr& size = shape[positions[k]];
    size = size + pads[k] + pads[k + positions.size()];
    builder.require(size >= 0, "{}", complaint);
  }
  return builder.map(input.type, shape, [&](Exprs i) {
    Expr inside = boolean(true);
    for (size_t k = 0; k < positions.size(); ++k) {
      Expr& index = i[positions[k]];
      const Expr& size = input.shape[positions[k]];
      index = index - pads[k];
      if (isTrue(within(index, size))) continue;
      if (mode == PadMode::Constant) {
        inside = inside & within(index, size);
        continue;
      }
      // Negative amounts crop first.
      const Expr cropped = maximum(-pads[k], 0);
      const Expr kept = size - cropped + minimum(pads[k + positions.size()], 0);
      builder.require(kept > 0, "{}", complaint);
      index = cropped + folded(index - cropped, kept, mode);
    }
    return guardedWhere(inside, input(i),
                        value ? onlyElement(value, "the value") : integerConstant(input.type, 0));
  });
}

Array centreCropOrPad(const Array& input, const Exprs& sizes, const Integers& axes) {
  const std::vector<int> positions = axesOrFirst(axes, input.rank(), input.rank());
  if (sizes.size() != positions.size())
    invalidInput("shape {} needs {} entries", toString(sizes), positions.size());
  Exprs before, after;
  for (size_t k = 0; k < sizes.size(); ++k) {
    // Of an odd amount, the larger part is at the end.
    const Expr growth = sizes[k] - input.shape[positions[k]];
    before.push_back(maximum(growth, 0) / 2 - maximum(-growth, 0) / 2);
    after.push_back(growth - before.back());
  }
  return pad(input, join(before, after), axes, PadMode::Constant, {});
}

Array triangle(const Array& input, const Array& diagonal, bool upper) {
  checkRank(input, "input", 2);
  const Expr shift = diagonal ? onlyElement(diagonal, "k") : integerConstant(ElementType::Int64, 0);
  return input.builder->map(input.type, input.shape, [&](const Exprs& i) {
    const Expr distance = cast(i.back() - i[i.size() - 2], ElementType::Int64);
    return where(upper ? distance >= shift : distance <= shift, input(i),
                 integerConstant(input.type, 0));
  });
}

}  // namespace smalti::internal::inline ops
