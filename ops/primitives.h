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
// Expressions have the computeType() of what they define.

#include <cstdint>
#include <vector>

#include "ops/expr.h"

namespace smalti::ops {

/// Elementwise operators, views, gathers, padding and concatenation.
struct Map {
  Expr body;
};

enum class Combiner : uint8_t { Sum, Product, Minimum, Maximum };

/// What a reduction over no elements gives.
Expr identityOf(Combiner combiner, ElementType type);
Expr combine(Combiner combiner, const Expr& left, const Expr& right);

/// Pooling, means and the statistics of norms. An arg-max is a Maximum and then a Minimum over
/// the positions that hold it; such chains become one kernel.
struct Reduce {
  Combiner combiner;
  Exprs inner;
  Expr body;
};

/// bias + the sum over `depth` of left * right. Each of the value's axes is in exactly one of the
/// first three lists, in increasing order.
struct Contract {
  Exprs batch;
  Exprs rows;
  Exprs columns;
  Exprs depth;
  Expr left;   ///< Over batch, rows and depth
  Expr right;  ///< Over batch, columns and depth
  Expr bias;   ///< Over columns; may be the constant zero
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
};

}  // namespace smalti::ops
