// Symbols, specialisation and refusals.

#include <gtest/gtest.h>

#include "importers/script/script.h"
#include "ops/reference/interpreter.h"
#include "tests/importers/support.h"

namespace smalti::internal::importers {
namespace {

using Names = std::vector<std::string>;

std::string outputShape(const Graph& graph) {
  return toString(graph[graph.outputs[0].value].shape);
}

TEST(Symbols, APositionTableLeavesOneLoadAndBoundsTheLength) {
  const Graph graph = modelOf(R"((int64[batch,length] ids, float[4,8] table) => (float y)
      <int64[1,4] positions = {0, 1, 2, 3}, int64[1] zero = {0}, int64[1] one = {1}> {
    length = Shape <start = 1> (ids)
    used = Slice(positions, zero, length, one)
    shape = Shape(ids)
    all = Expand(used, shape)
    y = Gather(table, all) })")
                          .toGraph();
  ASSERT_EQ(graph.values.size(), 3);
  EXPECT_EQ(toString(std::get<Map>(graph[2].definition).body), "%1[i1, i2]");
  EXPECT_EQ(outputShape(graph), "[batch,length,8]");
  EXPECT_EQ(
      errorOf([&] { bindSymbols(graph, {{1, 5}, {4, 8}}); }),
      R"(invalid: input "ids" has shape [1,5], but the model takes [batch,length] with length at most 4)");
}

TEST(Symbols, UnnamedDimensionsAreUnifiedAndPinningIsExact) {
  const OnnxModel model = modelOf("(float[?,3] a, float[n,3] b) => (float y) { y = Add(a, b) }");
  const Graph graph = model.toGraph();
  EXPECT_EQ(outputShape(graph), "[n,3]");
  EXPECT_EQ(
      errorOf([&] { bindSymbols(graph, {{1, 3}, {2, 3}}); }),
      R"(invalid: input "b" has shape [2,3], but the model takes [n,3], and n is 1 in input "a")");
  EXPECT_EQ(outputShape(model.toGraph({{{"a", {{1, 1}, {3, 3}}}}})), "[n,3]");
  EXPECT_EQ(errorOf([&] { model.toGraph({{{"b", {{1, 8}, {4, 4}}}}}); }),
            R"(invalid: input "b" has shape [1..8,4], but the model takes [n,3])");
}

TEST(Symbols, OtherAssumptionsAreRequirements) {
  const Graph graph =
      modelOf("(float[n] x) => (float y) <int64[2] s = {-1, 2}> { y = Reshape(x, s) }").toGraph();
  EXPECT_EQ(bindSymbols(graph, {{6}}).at("n"), 6);
  EXPECT_EQ(errorOf([&] { bindSymbols(graph, {{7}}); }),
            R"(invalid: Reshape "y": cannot reshape [n] to [-1,2]; n is 7 in input "x")");
}

TEST(Import, LeavesLargeConstantsUnfoldedAndGivesWeightsNoBatchAxis) {
  const Graph graph =
      modelOf(
          R"((float[b,s,100] x) => (float y) <float[2] v = {1, 2}, int64[3] e = {100, 50, 2}, int64[2] r = {100, 100}> {
    big = Expand(v, e)  w = Reshape(big, r)  y = MatMul(x, w) })")
          .toGraph();
  const auto& product = std::get<Contract>(graph.values.back().definition);
  EXPECT_EQ(toString(product.m), "[i0,i1]");
  EXPECT_TRUE(std::holds_alternative<Map>(graph[product.right.id()].definition));
}

TEST(Import, AsksForTheInputsThatDecideShapes) {
  const OnnxModel model = modelOf(
      R"((float[6] x, float[2] like, int64[1] rows, int64[1] given) => (float y) <int64[1] given = {1}> {
      columns = Shape(like)  s = Concat <axis = 0> (rows, columns, given)  y = local.View(x, s) }
      <domain: "local", opset_import: ["": 23]> View (a, b) => (c) { c = Reshape(a, b) })");
  EXPECT_EQ(model.inputs().size(), 3);
  EXPECT_EQ(model.toScript()->inputsByValue, std::vector<SlotId>{2});
  EXPECT_EQ(
      errorOf([&] { model.toGraph(); }),
      R"(unsupported: View "y": Reshape "c": shape depends on data that is known only at run time)");
  Tensor rows(ElementType::Int64, {1});
  rows.set(0, 3);
  const Graph graph = model.toGraph({.values = {{"rows", rows}}});
  EXPECT_EQ(outputShape(graph), "[3,2,1]");
  EXPECT_EQ(graph.inputs.size(), 3);
}

TEST(Import, ToleratesWhatExportersWrite) {
  // A dimension of -1, an unused input, stale shapes, and outputs that are not computed or repeat.
  const Graph graph =
      modelOf(R"((float[-1] x, int64[2] unused) => (float[7] y, float x, float[1] c, float[7] y)
      <float[1] c = {5}, int64[9,9] t> { t = Neg(x)  y = Add(t, c) })")
          .toGraph();
  Tensor x(ElementType::Float32, {2});
  x.set(1, 3);
  std::vector<double> lasts;
  for (const Tensor& output : interpret(graph, {x, Tensor(ElementType::Int64, {2})}))
    lasts.push_back(output.realAt(output.elements() - 1));
  EXPECT_EQ(lasts, (std::vector<double>{2, 3, 5, 2}));
}

TEST(Import, RefusesABadBranchOnlyIfItMayBeTaken) {
  const auto modelWith = [](std::string_view condition) {
    return modelOf(fmt::format(R"((float[2] x) => (float y) <float zero = {{0}}> {{
      total = ReduceSum(x)  c = {}
      y = If(c) <then_branch = a () => (float u) {{ u = Neg(x) }},
                 else_branch = b () => (float v) {{ v = Unheard(x) }}> }})",
                               condition));
  };
  const char* refusal = R"(unsupported: If "y": Unheard "v": the operator is not supported)";
  EXPECT_EQ(errorOf([&] { modelWith("Equal(zero, zero)").toGraph(); }), "no error");
  EXPECT_EQ(errorOf([&] { modelWith("Less(zero, zero)").toGraph(); }), refusal);
  EXPECT_EQ(errorOf([&] { modelWith("Less(zero, total)").toScript(); }), refusal);
}

TEST(Import, AnOperatorsSubgraphReadsFromOutside) {
  const Graph graph = OnnxModel::fromText(R"(
      <ir_version: 10, opset_import: ["" : 23, "ai.onnx.preview" : 1]>
      model (float[1,1,2,1] v, float[2] bias) => (float y) {
        zeros = Sub(v, v)
        shift = Log(bias)
        y = ai.onnx.preview.FlexAttention(zeros, zeros, v)
            <score_mod = g (float[] s) => (float[] t) { t = Add(s, shift) }> })")
                          .toGraph();
  Tensor values(ElementType::Float32, {1, 1, 2, 1}), bias(ElementType::Float32, {2});
  values.set(1, 8);
  bias.set(0, 3);
  bias.set(1, 1);
  EXPECT_NEAR(interpret(graph, {values, bias})[0].realAt(0), 2, 1e-6);
}

TEST(Import, FollowsABranchInAnOperatorsSubgraph) {
  const Graph graph = OnnxModel::fromText(R"(
      <ir_version: 10, opset_import: ["" : 23, "ai.onnx.preview" : 1]>
      model (float[1,1,1,1] v) => (float y) <bool no = {0}> {
        twice = Add(v, v)
        y = ai.onnx.preview.FlexAttention(v, v, twice)
            <prob_mod = g (float[] p) => (float[] q) {
               q = If(no) <then_branch = a () => (float[] r) { r = Neg(p) },
                           else_branch = b () => (float[] r) { r = Add(p, p) }> }> })")
                          .toGraph();
  Tensor values(ElementType::Float32, {1, 1, 1, 1});
  values.set(0, 3);
  EXPECT_EQ(interpret(graph, {values})[0].realAt(0), 12);
}

TEST(Import, ListsEveryUnsupportedNode) {
  const OnnxModel model = modelOf(
      "(float[2] x) => (float y) { a = Unheard(x)  b = other.Thing(x)  c = Cast <to = 14> (x) "
      " y = "
      "Relu(x) }");
  EXPECT_EQ(model.unsupportedNodes(),
            (Names{R"(Unheard "a": the operator is not supported)",
                   R"(Thing "b": no plugin has registered this operator of the domain other)",
                   R"(Cast "c": element type complex64 is not supported)"}));
}

TEST(Import, RefusesWithTheNodeAndTheShapes) {
  // clang-format off
  const std::pair<const char*, const char*> cases[] = {
    {"(float[1,3,224,224] x, float[8,4,3,3] w) => (float y) { [stem] y = Conv(x, w) }",
     R"(invalid: Conv "stem": weight has 4 input channels, input [1,3,224,224] has 3)"},
    {"(float[1,3,h,w] x, float[n,5] r) => (float y) { y = MaxRoiPool <pooled_shape = [2, -2]> (x, r) }",
     R"(invalid: MaxRoiPool "y": a region cannot have 2 by -2 bins)"},
    {"(float[2,3] x) => (float y) { y = MatMul(x, x) }",
     R"(invalid: MatMul "y": cannot multiply [2,3] by [2,3])"},
    {"(float[2] x, float[3] z) => (float y) { y = Add(x, z) }",
     R"(invalid: Add "y": shapes [2] and [3] do not broadcast)"},
    {"(float[2] x, int64[2] z) => (float y) { y = Add(x, z) }",
     R"(invalid: Add "y": inputs "x" and "z" need one type, but are float32 and int64)"},
    {"(int32[2] x) => (int32 y) { y = Sqrt(x) }", R"(invalid: Sqrt "y": input X cannot be int32)"},
    {"(float[2] x) => (float y) { y = Softmax <axis = 1> (x) }",
     R"(invalid: Softmax "y": axis 1 is out of range for rank 1)"},
    {"(float[2] x) => (float y) <int64 i = {2}> { y = Gather(x, i) }",
     R"(invalid: Gather "y": index 2 is out of range for a dimension of 2)"},
    {"(float[2] x) => (float y) { y = Relu(z) }",
     R"(invalid: Relu "y": "z" is not an input, an initializer or the output of an earlier node)"},
    {R"((int4[3] "") => () {})", "invalid: an input of the graph has no name"},
    {"(float[2] x) => (int64 y) { y = Relu(x) }",
     R"(invalid: output "y" is declared as int64, but is float32)"},
    {"(float[2] x) => (float y) <float[2] w = {1}> { y = Add(x, w) }",
     R"(invalid: Add "y": initializer "w": float32[2] needs 2 elements, but has data for 1)"},
    {"(float[] x) => (float y) { y = Relu(x) }",
     R"(unsupported: input "x" declares no rank, so its shape must be given)"},
    {"(float[3000000000] x) => (float y) <int64[1] k = {1}> { y, i = TopK(x, k) }",
     R"(unsupported: TopK "y": it has 3000000000 positions, and the limit is 2^31 - 2)"},
    {R"((float[2] x) => (float y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a) })",
     R"(unsupported: F "y": F "b": F "b": F "b": functions and subgraphs nest more than 64 deep)"},
  };
  // clang-format on
  for (const auto& test : cases)
    EXPECT_EQ(errorOf([&] { modelOf(test.first).toGraph(); }), test.second);
}

TEST(Import, SaysWhenNodesAreInACycleOrOutOfOrder) {
  // clang-format off
  const std::string bodies[] = {
    "{ y = Relu(t)  t = Neg(y) }",
    R"(<bool c = {1}> { y = If(c) <then_branch = a () => (float u) { u = Relu(t) },
                                   else_branch = b () => (float v) { v = Relu(t) }>  t = Neg(x) })",
    R"({ y = local.F(x) }
       <domain: "local", opset_import: ["": 23]> F (a) => (b) { b = Relu(t)  t = Neg(a) })"};
  // clang-format on
  const char* expected =
      R"("t" is read before Neg "t" produces it: the graph has a cycle, or its nodes are out of order)";
  for (const std::string& body : bodies) {
    const OnnxModel graph = modelOf("(float[2] x) => (float y) " + body);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, expected, errorOf([&] { graph.toGraph(); }));
    const OnnxModel script = modelOf("(float[2] x, string[1] s) => (float y) " + body);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, expected, errorOf([&] { script.toScript(); }));
  }
}

TEST(Import, RefusesOpsetsThatItDoesNotKnow) {
  constexpr std::string_view graph = "(float[2] x) => (float y) { y = Add(x, x) }";
  EXPECT_EQ(errorOf([&] { modelOf(graph, 99).toGraph(); }),
            R"(unsupported: Add "y": opset 99 is not supported; the newest is 29)");
}

}  // namespace
}  // namespace smalti::internal::importers
