// Seeded random graphs over odd, unit and symbolic dimensions: whatever the planner makes of them
// must compute the same, and store each element once.

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "engine/compiler/passes/analysis/queries.h"
#include "tests/engine/compiler/checks.h"

namespace smalti::internal::engine {
namespace {

constexpr ElementType real = ElementType::Float32;

class RandomGraph {
 public:
  explicit RandomGraph(unsigned seed) : random_(seed) {
    Shape shape(1 + below(4));
    for (Expr& extent : shape) extent = someExtent();
    if (below(2)) shape[below(shape.size())] = symbol("n");
    pool_.push_back(input(shape));
    for (int steps = 3 + below(14); steps > 0; --steps) {
      const ValueId id = step(below(3) ? pool_.back() : anyValue());
      if (typicalSize(elementsOf(graph_[id])) < 50000) pool_.push_back(id);
    }
    graph_.outputs.push_back({"last", pool_.back()});
    for (int extra = below(3); extra > 0; --extra) graph_.outputs.push_back({"extra", anyValue()});
  }

  const Graph& graph() const { return graph_; }

 private:
  int below(size_t limit) { return random_() % limit; }
  int someExtent() { return std::array{1, 1, 2, 3, 4, 5, 6, 8}[below(8)]; }
  ValueId anyValue() { return pool_[below(pool_.size())]; }
  ValueId map(const Shape& shape, const Expr& body) { return graph_.add({real, shape, Map{body}}); }

  ValueId input(const Shape& shape) {
    const ValueId id = graph_.add({real, shape, Input{}});
    graph_.inputs.push_back({"input", id});
    return id;
  }

  /// A constant, or now and then an input, over `axes`. It is one where a size is not a bare
  /// symbol.
  Expr leaf(const Exprs& axes) {
    const Shape shape = extentsOf(axes);
    const auto all = [&](auto test) { return std::all_of(shape.begin(), shape.end(), test); };
    if (all(isStatic) && below(4)) {
      return graph_.at(
          graph_.add({real, shape, Constant{randomTensor(real, evaluate(shape, {}), random_())}}),
          axes);
    }
    const bool bare = all([](const Expr& extent) { return extent.operands().empty(); });
    return bare ? graph_.at(input(shape), axes) : realConstant(real, 1);
  }

  /// Some value with as many elements as `shape`, reshaped to it.
  Expr partner(ValueId fallback, const Shape& shape) {
    ValueId other = fallback;
    for (int tries = 0; tries < 4; ++tries) {
      if (const ValueId id = anyValue(); elementsOf(graph_[id]) == product(shape)) other = id;
    }
    return graph_.at(other, unflatten(flatten(axesOf(shape), shape), graph_[other].shape));
  }

  ValueId step(ValueId id) {
    const Shape shape = graph_[id].shape;
    const Exprs axes = axesOf(shape);
    const Expr x = graph_.at(id, axes);
    const int which = below(shape.size());
    switch (below(15)) {
      case 0: return map(shape, below(2) ? apply(Op::Tanh, {x}) : maximum(x, 0.0));
      case 1: return map(shape, x * 0.5 + partner(id, shape));
      case 2: return map(shape, below(2) ? x * leaf({axes[which]}) : x + leaf({axes[which]}));
      case 3: return map(shape, x * leaf(axes));
      case 4: return transpose(id);
      case 5: return reshape(id);
      case 6: return slice(id, which);
      case 7: return concatenate(id, which);
      case 8: return reduce(id, which);
      case 9: return map(shape, x - reducedAt(reduce(id, which), axes));
      case 10: return contract(id, which);
      case 11: return convolve(id);
      case 12: return broadcast(id, which);
      case 13: {
        Exprs indices = axes;
        indices[which] = (axes[which] + 1) % shape[which];
        return map(shape, below(2) ? graph_.at(id, indices) : x + graph_.at(id, indices));
      }
      default: return map(shape, apply(Op::Tanh, {x * partner(id, shape)}));
    }
  }

  ValueId transpose(ValueId id) {
    Exprs order = axesOf(graph_[id].shape);
    for (size_t count = order.size(); count > 1; --count)
      std::swap(order[count - 1], order[below(count)]);
    const Shape shape = extentsOf(order);
    return map(shape, substitute(graph_.at(id, axesOf(graph_[id].shape)), order, axesOf(shape)));
  }

  /// Deals the factors of the size out to new dimensions.
  ValueId reshape(ValueId id) {
    Shape shape(1 + below(4), 1);
    const auto deal = [&](const Expr& factor) {
      Expr& extent = shape[below(shape.size())];
      extent = extent * factor;
    };
    for (Expr extent : graph_[id].shape) {
      for (const int prime : {2, 3}) {
        for (; knownMultiple(extent) % prime == 0; extent = extent / prime) deal(prime);
      }
      deal(extent);
    }
    return map(shape, graph_.at(id, unflatten(flatten(axesOf(shape), shape), graph_[id].shape)));
  }

  ValueId slice(ValueId id, int which) {
    Shape shape = graph_[id].shape;
    const int stride = 1 + below(2);
    const int start = isTrue(shape[which] > 1) ? below(2) : 0;
    shape[which] = ceilDivide(shape[which] - start, stride);
    Exprs indices = axesOf(shape);
    indices[which] = indices[which] * stride + start;
    return map(shape, graph_.at(id, indices));
  }

  /// With another value, or with zeros.
  ValueId concatenate(ValueId id, int which) {
    const Shape half = graph_[id].shape;
    const ValueId other = map(half, partner(id, half));
    Shape shape = half;
    shape[which] = half[which] * 2;
    const Exprs axes = axesOf(shape);
    Exprs shifted = axes;
    shifted[which] = axes[which] - half[which];
    const Expr second = below(3) ? graph_.at(other, shifted) : zeroOf(real);
    return map(shape, guardedWhere(axes[which] < half[which], graph_.at(id, axes), second));
  }

  ValueId broadcast(ValueId id, int which) {
    Shape shape = graph_[id].shape;
    shape.insert(shape.begin() + which, someExtent());
    Exprs indices = axesOf(shape);
    indices.erase(indices.begin() + which);
    return map(shape, graph_.at(id, indices));
  }

  /// Over dimension `which`, and perhaps all that follow, keeping them with extent one.
  ValueId reduce(ValueId id, int which) {
    Shape shape = graph_[id].shape;
    Exprs indices = axesOf(shape);
    Exprs inner;
    for (int end = below(3) ? which + 1 : shape.size(); which < end; ++which) {
      inner.push_back(indices[which] = axis(shape.size() + inner.size(), shape[which]));
      shape[which] = 1;
    }
    const Combiner combiner = below(2) ? Combiner::Sum : Combiner::Maximum;
    return graph_.add({real, shape, Reduce{combiner, inner, graph_.at(id, indices)}});
  }

  Expr reducedAt(ValueId id, Exprs indices) const {
    for (size_t which = 0; which < indices.size(); ++which) {
      if (graph_[id].shape[which].integer() == 1) indices[which] = 0;
    }
    return graph_.at(id, indices);
  }

  ValueId contract(ValueId id, int which) {
    Shape shape = graph_[id].shape;
    Exprs indices = axesOf(shape);
    const Expr depth = indices[which] = axis(shape.size(), shape[which]);
    shape[which] = someExtent();
    Exprs rows = axesOf(shape);
    const Expr column = rows[which];
    rows.erase(rows.begin() + which);
    const Expr right = leaf({depth, column});
    return graph_.add(
        {real, shape,
         Contract{{}, rows, {column}, {depth}, graph_.at(id, indices), right, zeroOf(real)}});
  }

  ValueId convolve(ValueId id) {
    const Shape from = graph_[id].shape;
    if (from.size() < 3 || !isStatic(from[1])) return id;
    Shape shape{from[0], someExtent()};
    int nextId = from.size();
    Conv conv{.batch = axis(0, shape[0]), .feature = axis(1, shape[1]), .bias = zeroOf(real)};
    conv.channel = axis(nextId++, from[1]);
    conv.groupChannel = axis(nextId++, from[1]);
    Exprs inputs{conv.batch, conv.channel};
    Exprs taps{conv.feature, conv.groupChannel};
    const int wanted = 1 + below(3);
    for (size_t which = 2; which < from.size(); ++which) {
      const int size = wanted == 2 && !isTrue(from[which] > 1) ? 1 : wanted;
      const int stride = size == 2 ? 2 : 1;
      const int padding = size == 3 ? 1 : 0;
      shape.push_back((from[which] + 2 * padding - size) / stride + 1);
      inputs.push_back(axis(nextId++, from[which]));
      taps.push_back(axis(nextId++, size));
      conv.windows.push_back(
          {axis(which, shape.back()), inputs.back(), taps.back(), stride, 1, padding});
    }
    conv.input = graph_.at(id, inputs);
    conv.weight = leaf(taps);
    return graph_.add({real, shape, conv});
  }

  std::mt19937 random_;
  Graph graph_;
  std::vector<ValueId> pool_;
};

TEST(RandomGraphs, FuseToKernelsThatComputeTheSame) {
  for (unsigned seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    const Graph graph = RandomGraph(seed).graph();
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + toString(graph));
    verify(graph);
    const FusedModel model =
        lowerGraph(graph, codegen::namedTarget(seed % 2 ? "sm_90a" : "x86-64-v3"), real);
    expectSameResults(graph, model, {{"n", 1 + seed % 5}}, 1e-4);
  }
}

TEST(RandomGraphs, RunOnTheCpu) {
  for (unsigned seed = 0; seed < 100 && !HasFailure(); ++seed) {
    const Graph graph = RandomGraph(seed).graph();
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + toString(graph));
    expectSameResultsOnCpu(graph, {{"n", 1 + seed % 5}}, 1e-4);
  }
}

/// A recursion over the depth would overflow the stack, and unbounded inlining would never end.
TEST(DeepGraphs, AreCutIntoKernelsOfBoundedSize) {
  constexpr int depth = 10000;
  Graph graph;
  const Shape shape{3, 4};
  const Exprs axes = axesOf(shape);
  ValueId last = graph.add({real, shape, Input{}});
  graph.inputs.push_back({"x", last});
  for (int level = 0; level < depth; ++level) {
    const Expr x = graph.at(last, axes);
    const Expr shuffled = graph.at(last, unflatten(axes[1] * 3 + axes[0], shape));
    const Expr body =
        level < depth - 500 ? apply(Op::Sin, {level < 500 ? (x + x) * 0.5 : x}) : shuffled;
    last = graph.add({real, shape, Map{body}});
  }
  graph.outputs.push_back({"y", last});
  const FusedModel model = lowerGraph(graph, codegen::namedTarget("x86-64-v3"), real);
  EXPECT_LT(model.kernels.size(), depth / 20);
  for (const codegen::Kernel& kernel : model.kernels) {
    for (const codegen::Output& output : kernel.mainStage().outputs)
      ASSERT_LT(treeSize(output.value), 1e5);
  }
  expectSameResults(graph, model, {}, 1e-4);
}

}  // namespace
}  // namespace smalti::internal::engine
