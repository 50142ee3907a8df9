#pragma once

// Operators that depend on the order of elements: they are written with Scan, Sort, Scatter and
// RoutineCall.

#include "ops/library/operators.h"

namespace smalti::internal::inline ops {

// sorting.cpp

Array cumulative(const Array& input, Combiner combiner, int64_t axis, bool exclusive, bool reverse);
/// An unsigned integer of 32 or 64 bits that sorts as `x` does.
Expr sortKey(const Expr& x);
/// The Int32 positions of the first `count` elements of each row along the last axis, in sorted
/// order. NaN is the largest, the two zeros are equal, and ties keep their order.
Array sortedPositions(const Array& input, const Expr& count, bool descending);
/// The values, sorted, and their positions.
Arrays topK(const Array& input, const Expr& count, int64_t axis, bool largest);

// selection.cpp

/// Results whose length along one axis depends on data. They have the greatest length possible,
/// and the entries from `count`, an Int64 scalar, on have no meaning.
struct Padded {
  Arrays results;
  Array count;
};
/// The Int32 positions at which a vector of Bool is true.
Padded truePositions(const Array& flags);
/// [rank, count]
Padded nonZero(const Array& input);
/// Along `axis`; without one, of the flattened input.
Padded compress(const Array& input, const Array& condition, std::optional<int64_t> axis);
/// The distinct slices along `axis` (without one, elements), their first positions, the slice that
/// each position holds, and how often each occurs. The third is not padded.
Padded unique(const Array& input, std::optional<int64_t> axis, bool sorted);

// suppression.cpp

/// [count, 3]. The three scalars may be absent.
Padded nonMaxSuppression(const Array& boxes, const Array& scores, const Array& mostPerClass,
                         const Array& overlapThreshold, const Array& scoreThreshold, bool centred);

// recurrent.cpp

enum class Cell { Plain, Gru, Lstm };
struct RecurrentOptions {
  enum class Direction { Forward, Reverse, Both };
  Array bias, lengths, initialHidden, initialCell, peepholes;
  Direction direction = Direction::Forward;
  bool batchFirst = false;
  /// One, two or three for each direction, by the kind of cell.
  std::vector<std::function<Expr(const Expr&)>> activations;
  std::optional<double> clip;
  bool coupleInputAndForget = false;
  bool linearBeforeReset = false;
};
/// Every hidden state, the last one and, of an LSTM, the last cell state.
Arrays recurrent(Cell cell, const Array& input, const Array& weight, const Array& recurrence,
                 const RecurrentOptions& options);

}  // namespace smalti::internal::inline ops
