#include "ops/reference/interpreter.h"

#include <gtest/gtest.h>

#include <cmath>

#include "ops/expr/expr_walk.h"
#include "ops/graph/routine_builder.h"
#include "ops/support/error.h"
#include "ops/types/float16.h"

namespace smalti::internal::inline ops {
namespace {

using enum ElementType;
using Reals = std::vector<double>;

Tensor tensorOf(ElementType type, std::vector<int64_t> shape, const Reals& values) {
  Tensor tensor(type, std::move(shape));
  for (size_t i = 0; i < values.size(); ++i) tensor.set(i, values[i]);
  return tensor;
}

Tensor counting(std::vector<int64_t> shape) {
  Tensor tensor(Float32, std::move(shape));
  for (int64_t i = 0; i < tensor.elements(); ++i) tensor.set(i, i);
  return tensor;
}

Reals valuesOf(const Tensor& tensor) {
  Reals values;
  for (int64_t i = 0; i < tensor.elements(); ++i) values.push_back(tensor.realAt(i));
  return values;
}

TensorSource from(std::vector<Tensor> tensors) {
  return [tensors = std::move(tensors)](int id) { return tensors.at(id); };
}

/// `function` of each of `values`, which are data to the interpreter.
Reals mapped(ElementType type, const Reals& values,
             const std::function<Expr(const Expr&)>& function) {
  const Expr i = axis(0, values.size()), body = function(load(0, type, {i}));
  return valuesOf(
      tabulate(body.type(), {i}, body, from({tensorOf(type, {std::ssize(values)}, values)})));
}

std::optional<ErrorKind> failureOf(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.kind();
  }
  return std::nullopt;
}

TEST(Float16, EveryValueSurvivesAndEveryTieRoundsToEven) {
  for (uint16_t bits = 0; bits < 0x7c00; ++bits) {
    const int exponent = bits >> 10, mantissa = bits & 0x3ff;
    const float unit = std::ldexp(1.0f, std::max(exponent, 1) - 25);
    const float value = unit * (exponent == 0 ? mantissa : mantissa + 1024), tie = value + unit / 2;
    ASSERT_EQ(static_cast<float>(ops::Float16{bits}), value);
    ASSERT_EQ(ops::Float16::from(-value).bits, bits | 0x8000);
    ASSERT_EQ(ops::Float16::from(std::nextafter(tie, 0.0f)).bits, bits);
    ASSERT_EQ(ops::Float16::from(tie).bits, bits + (bits & 1));
    ASSERT_EQ(ops::Float16::from(std::nextafter(tie, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(static_cast<float>(ops::Float16::from(1e9f)), INFINITY);
  EXPECT_TRUE(std::isnan(static_cast<float>(ops::Float16::from(NAN))));
  EXPECT_EQ(static_cast<float>(ops::BFloat16::from(257)), 256);
  EXPECT_EQ(static_cast<float>(ops::BFloat16::from(259)), 260);
}

TEST(Tensor, RefusesImpossibleShapes) {
  EXPECT_EQ(failureOf([] { Tensor(Float32, {2, -1}); }), ErrorKind::InvalidInput);
  EXPECT_EQ(failureOf([] { Tensor(Float32, {1LL << 40, 1LL << 40}); }), ErrorKind::InvalidInput);
}

TEST(Tabulate, TransposesAcrossPartialBoxesAndThreads) {
  constexpr int rows = 1009, columns = 613;
  const Exprs i = axesOf({columns, rows});
  const Tensor result =
      tabulate(Float32, i, load(0, Float32, {i[1], i[0]}) * 2.0, from({counting({rows, columns})}));
  for (int k = 0; k < rows * columns; ++k)
    ASSERT_EQ(result.realAt(k), 2 * (k % rows * columns + k / rows));
}

TEST(Tabulate, PacksPaddedPanelsOfAConcatenation) {
  const Exprs i = axesOf({5, 35, 24});
  const Expr column = i[0] * 24 + i[2], row = i[1] % 7 * 5 + i[1] / 7;
  const Expr body = guardedWhere(column < 50, load(0, Float32, {row, column}),
                                 load(0, Float32, {row * 50 + 99 - column}, column < 100));
  const Tensor result = tabulate(ElementType::Float16, i, body, from({counting({35, 50})}));
  for (int k = 0; k < result.elements(); ++k) {
    const int c = k / (35 * 24) * 24 + k % 24, digits = k / 24 % 35,
              r = digits % 7 * 5 + digits / 7;
    ASSERT_EQ(result.realAt(k), c >= 100 ? 0 : r * 50 + (c < 50 ? c : 99 - c)) << k;
  }
}

TEST(Tabulate, IntegersWrapTruncateAndSaturate) {
  EXPECT_EQ(mapped(Int8, {127, -128}, [](const Expr& x) { return x + 1 < 0; }), (Reals{1, 1}));
  EXPECT_EQ(mapped(Int32, {7, -7}, [](const Expr& x) { return x / 2; }), (Reals{3, -3}));
  EXPECT_EQ(mapped(Int64, {-0x1p63}, [](const Expr& x) { return x / -1; }), Reals{-0x1p63});
  EXPECT_EQ(
      mapped(Int16, {1, 16, -1}, [](const Expr& x) { return apply(Op::ShiftRight, {-8, x}); }),
      (Reals{-4, -1, -1}));
  EXPECT_EQ(mapped(UInt64, {0x1p63, 1}, [](const Expr& x) { return x > 2; }), (Reals{1, 0}));
  EXPECT_EQ(mapped(Float32, {300, -3, NAN, 2.9}, [](const Expr& x) { return cast(x, UInt8); }),
            (Reals{255, 0, 0, 2}));
  EXPECT_EQ(mapped(Float32, {-2}, [](const Expr& x) { return bitcast(x, Int32); }),
            Reals{-0x40000000});
}

TEST(Tabulate, ReportsFaultsOnlyWhereTheyAreNotMasked) {
  const auto lookUp = [](const Expr& x) { return checkedIndex(x, 3); };
  const auto divide = [](const Expr& x) { return 6 / x; };
  EXPECT_EQ(failureOf([&] { mapped(Int64, {0, 3}, lookUp); }), ErrorKind::InvalidInput);
  EXPECT_EQ(failureOf([&] { mapped(Int64, {1, 0}, divide); }), ErrorKind::InvalidInput);
  EXPECT_EQ(mapped(Int64, {2, 3}, [&](const Expr& x) { return guard(lookUp(x), x < 3); }),
            (Reals{2, 0}));
  EXPECT_EQ(mapped(Int64, {2, 0}, [&](const Expr& x) { return guardedWhere(x > 0, divide(x), x); }),
            (Reals{3, 0}));
  const Expr i = axis(0, 4);
  EXPECT_EQ(
      failureOf([&] { tabulate(Float32, {i}, load(0, Float32, {i + 1}), from({counting({4})})); }),
      ErrorKind::Internal);
}

TEST(Compute, ReducesLongAndEmptyAxes) {
  const Expr i = axis(0, 2), k = axis(1, symbol("n", {0, 9999}));
  const Value sums{Float32, {2}, Reduce{Combiner::Sum, {k}, load(0, Float32, {k, i})}};
  EXPECT_EQ(valuesOf(compute(sums, from({counting({3001, 2})}), {{"n", 3001}})),
            (Reals{3000 * 3001, 3001 * 3001}));
  const Value peaks{Float32, {2}, Reduce{Combiner::Maximum, {k}, load(0, Float32, {k, i})}};
  EXPECT_EQ(valuesOf(compute(peaks, from({counting({0, 2})}), {{"n", 0}})), Reals(2, -INFINITY));
}

TEST(Compute, AttendsAndZeroesUndefinedRows) {
  const Exprs i = axesOf({2, 1});
  const Expr key = axis(2, 2), depth = axis(3, 1), product = variable(0, Float32);
  const Attention attention{.query = i[0],
                            .feature = i[1],
                            .key = key,
                            .depth = depth,
                            .queries = realConstant(Float32, std::log(3.0)),
                            .keys = load(0, Float32, {key}),
                            .values = load(0, Float32, {key}) * 8.0,
                            .product = product,
                            .score = where(i[0] < 1, product, -INFINITY),
                            .zeroUndefinedRows = true};
  const Tensor result = compute({Float32, {2, 1}, attention}, from({counting({2})}));
  EXPECT_NEAR(result.realAt(0), 6, 1e-6);  // The weights are 1/4 and 3/4.
  EXPECT_EQ(result.realAt(1), 0);
}

Graph doubling() {
  Graph graph;
  const Shape shape{symbol("n")};
  graph.inputs = {{"x", graph.add({Float32, shape, Input{}})}};
  graph.outputs = {{"y", graph.add({Float32, shape, Map{graph.at(0, axesOf(shape)) * 2.0}})}};
  return graph;
}

TEST(Graph, TidyOrdersALongChainAndDropsWhatIsUnused) {
  constexpr int length = 50000;
  Graph graph = doubling();
  const Shape shape = graph[0].shape;
  graph.outputs[0].value = 2;
  for (int k = 0; k < length; ++k) {
    graph.add(
        {Float32, shape, Map{load(k + 1 < length ? k + 3 : 0, Float32, axesOf(shape)) + 1.0}});
  }
  EXPECT_EQ(failureOf([&] { verify(graph); }), ErrorKind::Internal);
  tidy(graph);
  verify(graph);
  EXPECT_EQ(graph.values.size(), length + 1);
  EXPECT_EQ(valuesOf(interpret(graph, {counting({2})})[0]), (Reals{length, length + 1}));
}

TEST(Graph, TidyRenumbersALoadOnceEvenIfItsReaderSimplifiesToIt) {
  Graph graph;
  graph.add({Float32, {}, Map{realConstant(Float32, 0)}});  // Unused, so the others move down
  for (const char* name : {"a", "b"})
    graph.inputs.push_back({name, graph.add({Float32, {}, Input{}})});
  const Expr a = graph.at(1, {}), b = graph.at(2, {});
  graph.outputs = {{"y", graph.add({Float32, {}, Map{where(a < b, where(a < b, b, a), b)}})}};
  tidy(graph);
  const Tensor y = interpret(graph, {tensorOf(Float32, {}, {1}), tensorOf(Float32, {}, {2})})[0];
  EXPECT_EQ(valuesOf(y), Reals{2});
}

TEST(Graph, VerifyRefusesMalformedBodies) {
  const Expr i = axis(0, symbol("n"));
  for (const Expr& body : {load(0, Float32, {i, i}), load(0, Int32, {i}), load(1, Float32, {i}),
                           load(0, Float32, {axis(1, 4)}), cast(symbol("other"), Float32)}) {
    Graph graph = doubling();
    graph[1].definition = Map{body};
    EXPECT_EQ(failureOf([&] { verify(graph); }), ErrorKind::Internal) << toString(body);
  }
}

/// Two elements of %0, which change places as many times as the third says.
RoutineCall swaps() {
  RoutineBuilder r(Float32, {});
  r.phase(2, [&](const Expr& k) { r.write(r.result()[k], load(0, Float32, {k})); });
  r.loop({checkedIndex(cast(load(0, Float32, {2}), Int32), 10), 9}, [&](const Expr&) {
    r.once([&] {
      r.write(r.result()[0], r.result()[1]);
      r.write(r.result()[1], r.result()[0]);
    });
  });
  return r.finish();
}

TEST(Routine, ReadsBeforeItStoresInAPhase) {
  const Value value{Float32, {2}, swaps()};
  EXPECT_EQ(valuesOf(compute(value, from({tensorOf(Float32, {3}, {5, 7, 3})}))), (Reals{7, 5}));
  EXPECT_EQ(valuesOf(compute(value, from({tensorOf(Float32, {3}, {5, 7, 0})}))), (Reals{5, 7}));
}

TEST(Routine, IsRewrittenInOneCopyOfAGraphAlone) {
  const Definition original = swaps();
  Definition copy = original;
  forEachBody(copy, [](Expr& body) {
    body = substitute(body, {load(0, Float32, {2})}, {load(1, Float32, {2})});
  });
  EXPECT_EQ(operandsOf(copy), (std::vector{0, 1}));
  EXPECT_EQ(operandsOf(original), std::vector{0});
}

TEST(Routine, IsVerified) {
  const auto failure = [](const std::function<void(RoutineBuilder&, const Expr& k)>& body) {
    Graph graph = doubling();
    RoutineBuilder r(Float32, {});
    r.phase(symbol("n"), [&](const Expr& k) { body(r, k); });
    graph[1].definition = r.finish();
    return failureOf([&] { verify(graph); });
  };
  const auto sum = [](RoutineBuilder& r, const Expr& count) {
    return r.total(Combiner::Sum, {count, symbol("n")},
                   [](const Expr& term) { return load(0, Float32, {term}); });
  };
  EXPECT_EQ(failure([&](auto& r, auto& k) { r.write(r.result()[k], sum(r, 1)); }), std::nullopt);
  // A count that varies, totals of two counts, an array that does not exist, and no store at all.
  EXPECT_EQ(failure([&](auto& r, auto& k) { r.write(r.result()[k], sum(r, k)); }),
            ErrorKind::Internal);
  EXPECT_EQ(failure([&](auto& r, auto& k) { r.write(r.result()[k], sum(r, 1) + sum(r, 2)); }),
            ErrorKind::Internal);
  EXPECT_EQ(failure([](auto& r, auto& k) { r.write(FlatArray{1, Float32}[k], 0); }),
            ErrorKind::Internal);
  EXPECT_EQ(failure([](auto&, auto&) {}), ErrorKind::Internal);
}

TEST(Graph, InlinesALoadUnderItsMask) {
  Graph graph = doubling();
  const Expr i = axis(0, 3);
  graph[1].definition = Map{graph.at(0, axesOf(graph[0].shape)) + 5.0};
  const Expr body = inlineLoad(graph, load(1, Float32, {i - 1}, i > 0));
  EXPECT_EQ(valuesOf(tabulate(Float32, {i}, body, from({counting({2})}))), (Reals{0, 5, 6}));
}

}  // namespace
}  // namespace smalti::internal::inline ops
