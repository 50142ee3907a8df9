#pragma once

// What makes an input a KV cache, for sessions and the generator alike: an output is that input
// with some new positions along one dimension. With a past of p positions and n new ones, these are
// the forms that an export may compute, whichever operators spell them:
//
//   at the end      past[0..p)      new                     Concat, Attention
//   at a start      past[0..start)  new  zeros to p+n       GroupQueryAttention
//   in a fixed size past[0..start)  new  past[start+n..p)   GroupQueryAttention, TensorScatter
//
// The start comes from data, and each sequence of a padded batch has its own.

#include <optional>

#include "ops/graph/graph.h"

namespace smalti::internal::engine {

struct Append {
  ValueId past;
  ValueId present;
  int dimension;  ///< Along which positions lie
  /// Of the new part: the present's, but for the number of positions.
  Shape shape;
  /// An element of the new part, over axesOf(shape).
  Expr element;
  /// A CheckedIndex over the other dimensions' axes. Undefined if the new part follows the past.
  Expr start;
  /// With a start, a cache that is not of a fixed size has the form above only if the graph's
  /// symbols make the present p+n long.
  bool hasFixedSize = false;

  const Expr& count() const { return shape[dimension]; }
};

/// Proves from the expressions that `present` has one of those forms.
std::optional<Append> findAppend(const Graph& graph, ValueId past, ValueId present, int dimension);

/// `root` with the views, casts and other Maps inlined through which it reads any of `sources`.
Expr readingDirectly(const Graph& graph, Expr root, const std::vector<ValueId>& sources);

/// Replaces each of `starts`, under whatever masks it occurs, by the same entry of `known`.
Expr withStarts(const Expr& root, const Exprs& starts, const Exprs& known);

}  // namespace smalti::internal::engine
