#pragma once

// Builds a graph a value at a time, and works out at once what sizes and small constants decide.
//
//   Array sizes = shapeOf(x);                      // Map i0 < 1 ? int64(batch) : int64(length)
//   Array length = gather(sizes, one, 0);          // Map int64(length)
//   Array positions = range(zero, length, one);    // [length] Map int64(i0)
//   gather(table, positions, 0);                   // [length,64] Map %table[i0,i1]
//
// A Map without Loads is a formula. Reading an integer formula gives the formula, not a Load, so
// chains like this one leave nothing behind.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ops/expr/expr_queries.h"
#include "ops/graph/graph.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {

class GraphBuilder;
struct SmallFormat;

/// A value of a graph under construction, or an absent optional operand.
struct Array {
  GraphBuilder* builder = nullptr;
  ValueId id = -1;
  ElementType type = ElementType::Float32;
  Shape shape;
  /// The format whose values `type` carries, if any. Operators leave it to their caller to set.
  const SmallFormat* format = nullptr;

  explicit operator bool() const { return builder != nullptr; }
  int rank() const { return static_cast<int>(shape.size()); }
  /// One element.
  Expr operator()(const Exprs& indices) const;
};

using Arrays = std::vector<Array>;
using Integers = std::vector<int64_t>;

class GraphBuilder {
 public:
  static constexpr int rankLimit = 32;
  /// Tensors up to this size may hold sizes, and are followed element by element.
  static constexpr int64_t symbolicLimit = 64;

  using MapBody = std::function<Expr(const Exprs& axes)>;
  using ReduceBody = std::function<Expr(const Exprs& axes, const Exprs& inner)>;

  /// Names the model's node that the values and requirements from now on stand for.
  void setOrigin(std::string origin) { origin_ = std::move(origin); }

  Array input(const std::string& name, ElementType type, const Shape& shape);
  Array constant(const Tensor& tensor);
  /// The tensor whose row-major elements are expressions over symbols, cast to `type`.
  Array literal(ElementType type, const Shape& shape, const Exprs& elements);
  /// Bodies are cast to the computeType() of `type`, and are not called for an empty value.
  Array map(ElementType type, const Shape& shape, const MapBody& body);
  Array reduce(ElementType type, const Shape& shape, Combiner combiner, const Shape& inner,
               const ReduceBody& body);
  /// Any primitive. Small values computed from constants become Constants.
  Array add(ElementType type, const Shape& shape, Definition definition);
  /// Marks a matmul as one that an operator uses inside: see Numerics::wide.
  void keepWide(const Array& product) { graph_[product.id].numerics.wide = true; }
  /// See Numerics::roundsToBytes.
  void permitBytes(const Array& product) { graph_[product.id].numerics.roundsToBytes = true; }
  void output(const std::string& name, const Array& array);

  /// An InvalidInput error if `condition` is false, and a Requirement if that depends on symbols.
  template <class... Args>
  void require(const Expr& condition, fmt::format_string<Args...> format, Args&&... args) {
    if (!isTrue(condition))
      addRequirement(condition, fmt::format(format, std::forward<Args>(args)...));
  }

  /// The same, for a size on which a rank depends: see Graph::assumesRank.
  void assumeNotOne(const Expr& size);

  Expr at(const Array& array, const Exprs& indices) const;
  /// The elements, if they depend on neither inputs nor symbols.
  std::optional<Tensor> constantOf(const Array& array) const;
  /// The elements of a small integer or Bool array as Index expressions over symbols, if they are
  /// such. `obstacle` is given the first that is not.
  std::optional<Exprs> knownSizesOf(const Array& array, Expr* obstacle = nullptr);
  /// The same, or an Unsupported error that calls them `role`.
  Exprs sizesOf(const Array& array, std::string_view role);
  /// `integer` as an Index, if it is made of sizes and positions.
  std::optional<Expr> asIndex(const Expr& integer);

  const Graph& graph() const { return graph_; }
  /// The graph, without the values that no output needs.
  Graph finish();

 private:
  Array append(ElementType type, const Shape& shape, Definition definition);
  void addRequirement(const Expr& condition, const std::string& message);
  /// Moves integer arithmetic on sizes and positions into the index algebra.
  Expr liftIntegers(const Expr& body);
  std::optional<Exprs> symbolicElements(const Shape& shape, const Expr& body);

  Graph graph_;
  /// By value: the expression over its axes that reading it gives, if not a Load.
  Exprs formulas_;
  std::string origin_;
};

/// The sizes, if all are constants.
std::optional<Integers> staticSizes(const Shape& shape);

}  // namespace smalti::internal::inline ops
