// Map and Reduce: cuts the axes into boxes and walks them.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/reference/box_evaluator.h"
#include "ops/reference/lanes.h"
#include "ops/reference/primitives.h"
#include "ops/support/parallel.h"

namespace smalti::internal::inline ops {
namespace {

/// A box's registers stay in the nearest caches, and it spans whole cache lines of both the
/// result and the largest operand, even in a transpose.
constexpr int64_t boxLanes = 2048;
constexpr int64_t contiguousResults = 32;

/// At most `limit`. A divisor of `extent` is preferred: boxes of one size share their tables.
int64_t fit(int64_t extent, int64_t limit) {
  if (extent <= limit) return extent;
  for (int64_t size = limit; size * 2 >= limit && size > 1; --size) {
    if (extent % size == 0) return size;
  }
  return limit;
}

Sizes chooseTile(const Sizes& extents, const Sizes& readStrides) {
  Sizes tile(extents.size(), 1);
  int64_t lanes = 1;
  const auto grow = [&](const std::vector<int>& order, int64_t limit) {
    for (int axis : order) {
      lanes /= tile[axis];
      tile[axis] = std::max(tile[axis], fit(extents[axis], limit / lanes));
      lanes *= tile[axis];
    }
  };
  std::vector<int> written(extents.size()), read;
  std::iota(written.rbegin(), written.rend(), 0);
  for (int axis : written) {
    if (!readStrides.empty() && readStrides[axis] != 0) read.push_back(axis);
  }
  std::sort(read.begin(), read.end(),
            [&](int a, int b) { return std::abs(readStrides[a]) < std::abs(readStrides[b]); });
  grow(written, contiguousResults);
  grow(read, boxLanes);
  grow(written, boxLanes);
  return tile;
}

/// The boxes that cover the axes [begin, end).
class Grid {
 public:
  /// They come in row-major order, except that axes with no `readStrides` move fastest, so that
  /// what one box has read serves the next.
  Grid(const Sizes& extents, const Sizes& tile, size_t begin, size_t end,
       const Sizes& readStrides = {})
      : extents_(extents), tile_(tile), fastestFirst_(end - begin) {
    std::iota(fastestFirst_.rbegin(), fastestFirst_.rend(), begin);
    if (readStrides.empty()) return;
    std::ranges::stable_partition(fastestFirst_,
                                  [&](size_t axis) { return readStrides[axis] == 0; });
  }

  int64_t boxes() const {
    int64_t count = 1;
    for (const size_t axis : fastestFirst_) count *= along(axis);
    return count;
  }

  /// Moves those axes of `box`, and returns how many positions they span.
  int place(int64_t number, Box& box) const {
    int64_t positions = 1;
    for (const size_t axis : fastestFirst_) {
      box.origin[axis] = number % along(axis) * tile_[axis];
      box.size[axis] = std::min(tile_[axis], extents_[axis] - box.origin[axis]);
      positions *= box.size[axis];
      number /= along(axis);
    }
    return static_cast<int>(positions);
  }

 private:
  int64_t along(size_t axis) const { return (extents_[axis] + tile_[axis] - 1) / tile_[axis]; }

  const Sizes& extents_;
  const Sizes& tile_;
  std::vector<size_t> fastestFirst_;
};

/// Stores lanes at the positions that the leading axes of a box span.
class BoxWriter {
 public:
  explicit BoxWriter(const Tensor& result) : result_(result) {
    const Sizes& shape = result.shape();
    offset_.strides.assign(shape.size(), 1);
    for (size_t axis = shape.size(); axis-- > 1;) {
      offset_.strides[axis - 1] = offset_.strides[axis] * shape[axis];
    }
  }

  void store(const Box& box, const void* lanes) {
    const auto sizeEnd = box.size.begin() + offset_.strides.size();
    if (offset_.table.empty() || !std::equal(box.size.begin(), sizeEnd, sized_.size.begin())) {
      sized_.size.assign(box.size.begin(), sizeEnd);
      offset_.resize(sized_);
    }
    const int count = static_cast<int>(offset_.table.size());
    if (!lanesAreElements(result_.type())) {
      elements_.resize(count);
      lanesToElements(result_.type(), elements_.data(), lanes, count);
      lanes = elements_.data();
    }
    scatter(bytesOf(result_.type()), result_.data(), lanes,
            {offset_.firstIn(box), offset_.table.data(), count, offset_.run, offset_.order.data()});
  }

 private:
  const Tensor& result_;
  LinearIndex offset_;
  Box sized_;
  Sizes elements_;
};

template <class Total, class Lane>
void accumulate(Combiner combiner, std::vector<Total>& totals, const Lane* lanes, int inner) {
  const auto add = [=](Total total, Total lane) { return combined(combiner, total, lane); };
  for (Total& total : totals) {
    total = std::accumulate(lanes, lanes + inner, total, add);
    lanes += inner;
  }
}

template <class Total, class Lane>
void reduceBoxes(Combiner combiner, Total identity, const BoxEvaluator& prototype,
                 const Sizes& extents, const Tensor& result) {
  const Sizes tile = chooseTile(extents, prototype.dominantStrides());
  const size_t rank = result.shape().size();
  const Grid outer{extents, tile, 0, rank}, inner{extents, tile, rank, extents.size()};
  const double cost = std::accumulate(extents.begin(), extents.end(), 1.0, std::multiplies());
  inParallel(outer.boxes(), cost, [&](int64_t begin, int64_t end) {
    BoxEvaluator evaluator = prototype;
    BoxWriter writer(result);
    Box box{tile, tile};
    std::vector<Total> totals;
    for (int64_t number = begin; number < end; ++number) {
      totals.assign(outer.place(number, box), identity);
      for (int64_t part = 0, parts = inner.boxes(); part < parts; ++part) {
        const int length = inner.place(part, box);
        accumulate(combiner, totals, static_cast<const Lane*>(evaluator.evaluate(box)), length);
      }
      writer.store(box, std::vector<Lane>(totals.begin(), totals.end()).data());
    }
  });
}

}  // namespace

Tensor tabulate(ElementType type, const Exprs& axes, const Expr& body, const TensorSource& source,
                const SymbolValues& symbols) {
  Tensor result(type, evaluate(extentsOf(axes), symbols));
  tabulateInto(result, axes, body, source, symbols);
  return result;
}

void tabulateInto(const Tensor& result, const Exprs& axes, const Expr& body,
                  const TensorSource& source, const SymbolValues& symbols) {
  if (result.elements() == 0) return;
  const Sizes& extents = result.shape();
  const ElementType type = result.type();
  const bool storeRoundsAlike = body.op() == Op::Narrow && body.narrowType() == type;
  const Expr stored = storeRoundsAlike ? body.operand(0) : cast(body, computeType(type));
  const BoxEvaluator prototype(axes, stored, source, symbols);
  const Sizes tile = chooseTile(extents, prototype.dominantStrides());
  const Grid grid{extents, tile, 0, extents.size(), prototype.dominantStrides()};
  inParallel(grid.boxes(), 2.0 * result.elements(), [&](int64_t begin, int64_t end) {
    BoxEvaluator evaluator = prototype;
    BoxWriter writer(result);
    Box box{tile, tile};
    for (int64_t number = begin; number < end; ++number) {
      grid.place(number, box);
      writer.store(box, evaluator.evaluate(box));
    }
  });
}

Tensor compute(const Value& value, const Reduce& reduce, const TensorSource& source,
               const SymbolValues& symbols) {
  Exprs axes = axesOf(value.shape);
  const Expr identity = identityOf(reduce.combiner, value.type);
  const Sizes innerExtents = evaluate(extentsOf(reduce.inner), symbols);
  if (std::count(innerExtents.begin(), innerExtents.end(), 0) > 0) {
    return tabulate(value.type, axes, identity, source, symbols);
  }
  Tensor result(value.type, evaluate(value.shape, symbols));
  if (result.elements() == 0) return result;

  axes.insert(axes.end(), reduce.inner.begin(), reduce.inner.end());
  const Sizes extents = evaluate(extentsOf(axes), symbols);
  const BoxEvaluator evaluator(axes, reduce.body, source, symbols);
  const bool isAny = value.type == ElementType::Bool && reduce.combiner == Combiner::Sum;
  const Combiner combiner = isAny ? Combiner::Maximum : reduce.combiner;
  if (value.type == ElementType::Float64) {
    reduceBoxes<double, double>(combiner, *identity.real(), evaluator, extents, result);
  } else if (isFloat(value.type)) {
    reduceBoxes<double, float>(combiner, *identity.real(), evaluator, extents, result);
  } else if (value.type == ElementType::UInt64) {
    reduceBoxes<uint64_t, uint64_t>(combiner, *identity.integer(), evaluator, extents, result);
  } else {
    reduceBoxes<int64_t, int64_t>(combiner, *identity.integer(), evaluator, extents, result);
  }
  return result;
}

}  // namespace smalti::internal::inline ops
