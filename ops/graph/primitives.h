#pragma once

// The primitives in which every operator is written. Each defines one element of a value, as
// expressions over the value's axes, `axesOf(shape)`, and over inner axes of its own, whose ids
// follow on from those. A Load names another value of the graph.
//
//   softmax over the columns of %0 [rows,n], with i = axis(0, rows), j = axis(1, n):
//     %1 [rows]   = Reduce Maximum over j of %0[i,j]
//     %2 [rows,n] = Map exp(%0[i,j] - %1[i])
//     %3 [rows]   = Reduce Sum over j of %2[i,j]
//     %4 [rows,n] = Map %2[i,j] / %3[i]
//
// Expressions have the computeType() of what they define, but for byte factors: see float8.h.

#include <cstdint>
#include <optional>
#include <vector>

#include "ops/expr/expr.h"

namespace smalti::internal::inline ops {

/// Elementwise operators, views, gathers, padding and concatenation.
struct Map {
  Expr body;
};

enum class Combiner : uint8_t { Sum, Product, Minimum, Maximum };

/// What a reduction over no elements gives.
Expr identityOf(Combiner combiner, ElementType type);
/// A sum takes a `right` that is a product of floats in one multiply-add.
Expr combine(Combiner combiner, const Expr& left, const Expr& right);

/// Pooling, means and the statistics of norms. An arg-max is a Maximum and then a Minimum over
/// the positions that hold it; such chains become one kernel.
struct Reduce {
  Combiner combiner;
  Exprs inner;
  Expr body;
};

/// A matmul: bias + the sum over `k` of left * right. Each dimension of a GEMM may be several axes.
/// Each of the value's axes is in exactly one of the first three lists, in increasing order.
struct Contract {
  Exprs batch;
  Exprs m;     ///< The rows
  Exprs n;     ///< The columns
  Exprs k;     ///< Inner axes
  Expr left;   ///< Over batch, m and k
  Expr right;  ///< Over batch, n and k
  Expr bias;   ///< Over n; may be the constant zero
  bool operator==(const Contract&) const = default;
};

/// How a filter slides along one spatial dimension: output position p and tap t read the input at
/// p * stride + t * dilation - padding, and zero outside it.
struct Window {
  Expr output;  ///< The value's axis
  Expr input;   ///< An inner axis, whose extent is the input's size
  Expr tap;     ///< An inner axis, whose extent is the filter's size
  int64_t stride = 1;
  int64_t dilation = 1;
  Expr padding;  ///< Before the first element; over symbols alone
  bool operator==(const Window&) const = default;
};

/// A convolution, whose value has the axes [batch, feature, windows...]. Feature f belongs to
/// group g = f / (features / groups) and reads the channels from g * groupChannel.extent() on.
struct Conv {
  Expr batch;
  Expr feature;
  std::vector<Window> windows;
  int64_t groups = 1;
  Expr channel;       ///< An inner axis over all the input's channels
  Expr groupChannel;  ///< An inner axis over one group's channels
  Expr input;         ///< Over batch, channel and each window's input
  Expr weight;        ///< Over feature, groupChannel and each window's tap
  Expr bias;          ///< Over feature; may be the constant zero

  /// The axes that it sums over: groupChannel, and each window's tap.
  Exprs depth() const;
  bool operator==(const Conv&) const = default;
};

/// What a mask leaves of an Attention's keys. It is a hint: the result is the same without it.
///
/// Each bound is an Int32 from zero to the number of keys, over batch and query. For queries that
/// are at most `span` apart, its values at the two enclose those at the queries between them.
struct KeyRanges {
  static constexpr int64_t span = 64;

  /// The other keys have weights of zero, and finite values.
  Expr first, end;
  /// These keys are not masked, so their score is `plainScore`, which is over the product alone.
  Expr plainFirst, plainEnd, plainScore;
  bool operator==(const KeyRanges&) const = default;
};

/// The sum over `key` of softmax(score) * values. The value's axes are `batch`, `query` and
/// `feature`, in any order.
struct Attention {
  Exprs batch;
  Expr query;
  Expr feature;
  Expr key;      ///< An inner axis
  Expr depth;    ///< An inner axis
  Expr queries;  ///< Over batch, query and depth
  Expr keys;     ///< Over batch, key and depth
  Expr values;   ///< Over batch, key and feature
  Expr product;  ///< A Variable that stands for the sum over depth of queries * keys
  Expr score;    ///< Over batch, query, key and product: the scale, masks and biases
  /// A row whose softmax is NaN, as when every score is minus infinity, has weights of zero.
  bool zeroUndefinedRows = false;
  /// So has a row where this is true, over batch and query. Zero times a NaN is still NaN.
  Expr hidden = boolean(false);
  std::optional<KeyRanges> ranges;

  bool mayZeroRows() const { return zeroUndefinedRows || !isTrue(!hidden); }
  /// Whether a row's weights are zero, given their sum before they were normalised.
  Expr isZeroed(const Expr& total) const;
  bool operator==(const Attention&) const = default;
};

/// The combination of `body` at every position up to and including this one along an axis.
struct Scan {
  Combiner combiner;
  Expr along;  ///< One of the value's axes
  Expr body;
};

/// Along the value's last axis, the first Int32 positions of `candidate` in the order of their
/// keys. Equal keys keep their order.
struct Sort {
  Expr candidate;  ///< An inner axis, no shorter than the last
  Expr key;        ///< A UInt32, over the value's other axes and `candidate`
  int bits = 32;   ///< A promise that a key has no more
};

/// `initial`, with each update in turn combined with the slice at its place, or replacing it. The
/// value's axes are `batch`, then those that `place` counts in row-major order, then `slice`.
struct Scatter {
  Exprs batch;
  Exprs slice;
  Expr update;   ///< An inner axis
  Expr initial;  ///< Over the value's axes
  Expr place;    ///< An Index that is in range, over batch and update
  Expr element;  ///< Over batch, update and slice
  std::optional<Combiner> combiner;
  bool ordered = false;  ///< A promise that no update's place is below that of the one before
};

struct Callee;
struct Routine;

/// One output of a small program, which says how it is computed: see routine.h. A callee's other
/// outputs are values with the same callee and operands.
struct RoutineCall {
  std::shared_ptr<const Callee> callee;
  int output = 0;
  /// An element of each of the callee's operands, over the axesOf() that operand's shape.
  Exprs operands;

  /// The callee's preferred one.
  const Routine& routine() const;
  /// Whether the callee is the engine's own, rather than a user's operator.
  bool isBuiltIn() const;
  bool operator==(const RoutineCall&) const = default;
};

}  // namespace smalti::internal::inline ops
