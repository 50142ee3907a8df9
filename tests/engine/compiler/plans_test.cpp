// What small models become. Every model is also run, on a CPU's plan and on a GPU's in 16 bits.

#include <fmt/core.h>
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <ranges>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "importers/onnx/onnx_import.h"
#include "tests/engine/compiler/checks.h"

namespace smalti::internal::engine {
namespace {

using codegen::Kernel;
using enum ElementType;

/// Imports a graph in ONNX's text syntax. Inputs whose names start with "w" become random weights.
Graph parse(const std::string& text) {
  Graph graph =
      importers::OnnxModel::fromText("<ir_version: 10, opset_import: [\"\" : 23]>\n" + text)
          .toGraph();
  std::erase_if(graph.inputs, [&](const Port& port) {
    if (!port.name.starts_with("w")) return false;
    Value& value = graph[port.value];
    value.definition =
        Constant{randomTensor(value.type, evaluate(value.shape, {}), 100 + port.value)};
    return true;
  });
  return graph;
}

FusedModel checked(const std::string& text, const char* target, ElementType precision) {
  const Graph graph = parse(text);
  FusedModel model = lowerGraph(graph, codegen::namedTarget(target), precision);
  for (const SymbolValues& symbols : {SymbolValues{{"B", 1}, {"S", 1}}, {{"B", 3}, {"S", 5}}}) {
    expectSameResults(graph, model, symbols, precision == Float32 ? 1e-5 : 1e-2);
  }
  // Those that look for keys to skip run only at long lengths.
  std::erase_if(model.kernels, [](const Kernel& it) {
    return !it.origins.empty() && it.origins.back().starts_with("mask of");
  });
  return model;
}

FusedModel onCpu(const std::string& text) { return checked(text, "x86-64-v3", Float32); }
FusedModel onGpu(const std::string& text) { return checked(text, "sm_90a", Float16); }

bool refuses(const FusedModel& model, const std::string& reason) {
  return std::any_of(model.refusals.begin(), model.refusals.end(),
                     [&](const std::string& it) { return it.find(reason) != std::string::npos; });
}

ElementType storedType(const Kernel& kernel, int output = 0) {
  return kernel.buffers()[kernel.mainStage().outputs[output].buffer].type;
}

const std::string encoderLayer = R"(
  g (float[B,S,16] x, int64[B,S] mask, float[16,16] wq, float[16,16] wk, float[16,16] wv,
     float[16] wb, float[16,16] wo, float[16,32] w1, float[32,16] w2, float[16] wg)
     => (float[B,S,16] y)
  <int64[4] heads = {0,0,2,8}, int64[3] flat = {0,0,16}, int64[2] middle = {1,2},
  float root = {0.25},
   float zero = {0}, float lowest = {-3.4e38}> {
    h = LayerNormalization(x, wg, wb)
    m0 = Cast<to=9>(mask)  m1 = Unsqueeze(m0, middle)  m = Where(m1, zero, lowest)
    q0 = MatMul(h, wq)  q1 = Add(q0, wb)  q2 = Reshape(q1, heads)
    q3 = Transpose<perm=[0,2,1,3]>(q2)
    k0 = MatMul(h, wk)  k2 = Reshape(k0, heads)  k3 = Transpose<perm=[0,2,3,1]>(k2)
    v0 = MatMul(h, wv)  v1 = Add(wb, v0)  v2 = Reshape(v1, heads)  v = Transpose<perm=[0,2,1,3]>(v2)
    q = Mul(q3, root)  k = Mul(k3, root)
    s0 = MatMul(q, k)  s = Add(s0, m)  p0 = Softmax(s)  nan = IsNaN(p0)  p = Where(nan, zero, p0)
    a0 = MatMul(p, v)  a1 = Transpose<perm=[0,2,1,3]>(a0)  a = Reshape(a1, flat)
    o = MatMul(a, wo)  r = Add(o, h)  n = LayerNormalization(r, wg, wb)
    f0 = MatMul(n, w1)  f1 = Gelu(f0)  f2 = MatMul(f1, w2)  r2 = Add(f2, n)
    y = LayerNormalization(r2, wg, wb)
  })";

std::string attention(const std::string& depth, const std::string& moreOutputs = "") {
  return "g (float[B,S," + depth + "] q, float[B,S," + depth +
         R"(] k, float[B,S,8] v, bool[B,1,S] mask)
    => (float[B,S,8] y)" +
         moreOutputs + R"() <float lowest = {-3.4e38}> {
    t = Transpose<perm=[0,2,1]>(k)  s0 = MatMul(q, t)  s = Where(mask, s0, lowest)
    p = Softmax(s)  y = MatMul(p, v) })";
}

struct Case {
  const char* name;
  std::string text;
  const char* anchors;  ///< On a CPU
};

const Case cases[] = {
    {"EncoderLayer", encoderLayer,
     "reductions pointwise contract attention contract reductions contract contract reductions"},
    {"EpilogueThroughReshape", R"(
      g (float[B,8] x, float[8,12] w, float[12] wb, float[B,4,3] skip) => (float[B,4,3] y)
      <int64[3] shape = {0,3,4}> {
        a = Gemm(x, w, wb)  b = Reshape(a, shape)  c = Transpose<perm=[0,2,1]>(b)
        d = Add(c, skip)  y = Gelu(d) })",
     "contract"},
    {"EpilogueThroughRolledWindows", R"(
      g (float[B,6,4,8] x, float[8,8] w, float[B,4,6,8] skip) => (float[B,4,6,8] y)
      <int64[6] grid = {0,2,3,2,2,8}, int64[4] image = {0,4,6,8}, int64[1] zero = {0},
       int64[1] one = {1}, int64[1] end = {99}> {
        a = MatMul(x, w)  b = Reshape(a, grid)  c = Transpose<perm=[0,1,3,2,4,5]>(b)
        d = Reshape(c, image)  e = Slice(d, one, end, one)  f = Slice(d, zero, one, one)
        r = Concat<axis=1>(e, f)  y = Add(r, skip) })",
     "contract"},
    {"NormSpelledOut", R"(
      g (float[B,S,7] x, float[7] w) => (float[B,S,7] y, float[B,S,1] mean)
      <int64[1] last = {-1}, float epsilon = {0.001}> {
        mean = ReduceMean(x, last)  xx = Mul(x, x)  squares = ReduceMean(xx, last)
        mm = Mul(mean, mean)  variance = Sub(squares, mm)  v = Add(variance, epsilon)  d = Sqrt(v)
        c = Sub(x, mean)  n = Div(c, d)  y = Mul(n, w) })",
     "reductions"},
    {"GroupNorm", R"(
      g (float[B,6,3,5] x, float[2] ws, float[2] wb) => (float[B,6,3,5] y)
      <int64[3] groups = {0,2,45}, int64[4] image = {0,6,3,5}> {
        a = Reshape(x, groups)  n = InstanceNormalization(a, ws, wb)  b = Reshape(n, image)
        y = Relu(b) })",
     "reductions"},
    {"EmbeddingsAndNorm", R"(
      g (int64[B,S] ids, int64[B,S] kinds, float[9,6] w, float[2,6] wk, float[6] wg)
      => (float[B,S,6] y) {
        a = Gather(w, ids)  b = Gather(wk, kinds)  c = Add(a, b)  y = LayerNormalization(c, wg) })",
     "reductions"},
    {"SoftmaxAndArgMax", R"(
      g (float[B,5,3] x) => (float[B,5,3] p, int64[B,1,3] best) {
        p = Softmax<axis=1>(x)  best = ArgMax<axis=1>(p) })",
     "reductions"},
    {"Bottleneck", R"(
      g (float[B,3,9,9] x, float[8,3,3,3] w0, float[8,8,1,1] w1, float[8,8,3,3] w2,
      float[8,8,1,1] w3)
        => (float[B,8,1,1] y) {
        a = Conv<pads=[1,1,1,1]>(x, w0)  b = Relu(a)
        c = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(b)
        d = Conv(c, w1)  e = Relu(d)  f = Conv<pads=[1,1,1,1]>(e, w2)  skip = Conv(c, w3)
        h = Add(f, skip)  i = Relu(h)  y = GlobalAveragePool(i) })",
     "conv reductions contract conv contract reductions"},
    {"SqueezeAndExcite", R"(
      g (float[B,8,5,5] x, float[8,1,3,3] wd, float[8,8,1,1] ws, float[8,8,1,1] wp)
      => (float[B,8,3,3] y) {
        a = Conv<group=8>(x, wd)  s = Sigmoid(a)  b = Mul(a, s)  m = GlobalAveragePool(b)
        e = Conv(m, ws)  gate = Sigmoid(e)  c = Mul(gate, b)  y = Conv(c, wp) })",
     "conv reductions contract contract"},
    {"ConcatStoredByItsParts", R"(
      g (float[B,3,6,6] x, float[8,3,3,3] w0, float[8,8,3,3] w1, float[8,16,3,3] w2)
      => (float[B,8,2,2] y) {
        a = Conv(x, w0)  b = Relu(a)  c = Conv<pads=[1,1,1,1]>(b, w1)  d = Tanh(c)
        e = Concat<axis=1>(b, d)  y = Conv(e, w2) })",
     "conv conv conv"},
    {"PatchEmbedding", R"(
      g (float[B,3,9,8] x, float[8,3,4,4] w)
      => (float[B,8,2,2] y) { y = Conv<strides=[4,4]>(x, w) })",
     "pointwise contract"},
    {"PatchesThatLeaveAMargin", R"(
      g (float[B,3,7] x, float[8,3,3] w0, float[8,8,2] w1) => (float[B,8,2] y) {
        a = Conv(x, w0)  y = Conv<strides=[2]>(a, w1) })",
     "conv conv"},
    {"RightOperandEitherWay", R"(
      g (float[B,8] a, float[8,8] b) => (float[B,8] y, float[B,8] z) {
        y = MatMul(a, b)  z = Gemm<transB=1>(a, b) })",
     "contract contract"},
    {"ReadsTwoElements", R"(
      g (float[4,8] x, float[8,4] w) => (float[4,4] y) { a = MatMul(x, w)  t = Transpose(a)
      y = Add(a, t) })",
     "contract pointwise"},
    {"EqualValues", R"(
      g (float[B,8] x, float[8,4] w) => (float[B,4] y, float[B,4] z) {
        y = MatMul(x, w)  c = Cast<to=1>(x)  z = MatMul(c, w) })",
     "contract"},
    {"EmptyOperand", R"(
      g (float[B,0] e, float[B,3] x) => (float[B,3] y, float[B,0] z) { y = Concat<axis=1>(e, x)
      z = Relu(e) })",
     "pointwise pointwise"},
    {"BooleanMask", attention("8"), "attention"},
    {"ScaleAfterTheScores", R"(
      g (float[B,2,S,8] q, float[B,2,8,S] k, float[B,1,S,8] v, float[S,S] bias)
      => (float[B,2,S,8] y)
      <float root = {2.83}, int64[1] last = {-1}> {
        s0 = MatMul(q, k)  s1 = Div(s0, root)  s2 = Tanh(s1)  s = Add(bias, s2)
        peak = ReduceMax(s, last)  d = Sub(s, peak)  e = Exp(d)  total = ReduceSum(e, last)
        r = Reciprocal(total)  p = Mul(e, r)  y = MatMul(p, v) })",
     "pointwise attention"},
    {"MaskedRows", R"(
      g (float[B,S,8] q, float[B,S,8] k, float[B,S,8] v, bool[B,S,1] hidden) => (float[B,S,8] y)
      <float zero = {0}> {
        t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  p0 = Softmax(s)
        p = Where(hidden, zero, p0)  y = MatMul(p, v) })",
     "attention"},
    {"WideHeads", attention("264"), "contract reductions contract"},
};

class Plans : public testing::TestWithParam<Case> {};

TEST_P(Plans, HaveTheExpectedKernelsAndResults) {
  const FusedModel model = onCpu(GetParam().text);
  EXPECT_EQ(anchorsOf(model), GetParam().anchors) << toString(model);
  onGpu(GetParam().text);
  expectSameResultsOnCpu(parse(GetParam().text), {{"B", 3}, {"S", 5}}, 1e-5);
}

INSTANTIATE_TEST_SUITE_P(Fusion, Plans, testing::ValuesIn(cases),
                         [](const auto& info) { return info.param.name; });

TEST(Attention, ReadsSlicesOfOneProjectionAndOneSmallMask) {
  const FusedModel model = onGpu(encoderLayer);
  ASSERT_EQ(model.kernels.size(), 9) << toString(model);
  const Kernel& kernel = model.kernels[3];
  const auto& it = std::get<Attention>(kernel.mainStage().anchor);
  EXPECT_TRUE(it.zeroUndefinedRows);
  EXPECT_EQ(kernel.mainStage().operandType,
            Float32);  // Its heads are too shallow for a matrix instruction
  for (const Expr& operand : {it.queries, it.keys, it.values}) {
    ASSERT_TRUE(isPlainLoad(operand));
    EXPECT_EQ(operand.id(), it.queries.id());
    EXPECT_EQ(kernel.buffers()[operand.id()].type, Float16);
  }
  const Expr mask = collect(it.score, Op::Load).at(0);
  EXPECT_EQ(it.score, multiplyAdd(it.product, 0.0625, mask));
  EXPECT_EQ(kernel.buffers()[mask.id()].type, Float32);
  EXPECT_EQ(evaluate(kernel.buffers()[mask.id()].elements, {{"B", 3}, {"S", 5}}), 15);
  ASSERT_EQ(kernel.mainStage().outputs.size(), 1);
  EXPECT_EQ(strideOf(kernel.mainStage().outputs[0].offset, it.query), Expr(16));
  EXPECT_EQ(storedType(model.kernels.back()), Float32);
}

TEST(Attention, OfHalfFloatsKeepsTheirTypeOnAGpu) {
  const Graph graph = parse(R"(
    g (float16[B,4,S,16] q, float16[B,4,S,16] k, float16[B,4,S,16] v) => (float16[B,4,S,16] y) {
      y = Attention<is_causal=1>(q, k, v) })");
  for (const char* name : {"sm_90a", "x86-64-v3"}) {
    const codegen::Target target = codegen::namedTarget(name);
    const FusedModel model = lowerGraph(graph, target, Float32);
    ASSERT_TRUE(anchorsOf(model).ends_with("attention")) << toString(model);
    EXPECT_EQ(model.kernels.back().mainStage().operandType, target.isGpu() ? Float16 : Float32);
    expectSameResults(graph, model, {{"B", 2}, {"S", 5}}, 2e-3);
  }
}

TEST(Attention, SaysWhyItIsRefused) {
  EXPECT_TRUE(refuses(onCpu(attention("264")), "a head is 264 wide"));
  const FusedModel model = onGpu(attention("8", ", float[B,S,S] p"));
  EXPECT_TRUE(refuses(model, "is also used elsewhere")) << toString(model);
  // The masked scores would overflow 16 bits.
  for (const Kernel& kernel : model.kernels) {
    if (!std::holds_alternative<Contract>(kernel.mainStage().anchor)) continue;
    EXPECT_EQ(storedType(kernel), Float32) << toString(model);
  }
}

TEST(Attention, DividesManyKeysOfFewQueriesIntoShares) {
  // One kernel transposes the keys.
  for (const auto& [queries, kernels] : {std::pair(64, 3), std::pair(4200, 2)}) {
    const Graph graph = parse(fmt::format(R"(
      g (float16[1,1,{0},16] q, float16[1,1,16,4200] k, float16[1,1,4200,16] v)
      => (float16[1,1,{0},16] y) {{ s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }})",
                                          queries));
    const FusedModel model = lowerGraph(graph, codegen::namedTarget("sm_90a"), Float32);
    EXPECT_EQ(model.kernels.size(), kernels) << toString(model);
  }
}

TEST(Gemms, ThatAreAddedBecomeOneIfTheirResultsAreMany) {
  const Graph graph = parse(R"(
    g (float[B,16,9,9] x, float[8,16,3,3] w, float[32,8,1,1] wu, float[32,16,1,1] wd, float[32] wb)
    => (float[B,32,5,5] y) { c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)  r = Relu(c)
      a = Conv(r, wu, wb)  d = Conv<strides=[2,2]>(x, wd, wb)  s = Add(a, d)  y = Relu(s) })");
  for (const auto& [batch, gemms] : {std::pair(8, 3), std::pair(8192, 2)}) {
    const FusedModel model =
        lowerGraph(graph, codegen::namedTarget("sm_80"), Float16, {}, {{"B", batch}});
    const auto multiplies = [](const Kernel& it) {
      return !it.mainStage().is<codegen::Pointwise>();
    };
    EXPECT_EQ(std::ranges::count_if(model.kernels, multiplies), gemms) << toString(model);
    expectSameResults(graph, model, {{"B", 2}}, 2e-3);
  }
}

TEST(Gemms, PeelOffRowsThatWouldTakeAWaveOfTheirOwn) {
  codegen::Target target = codegen::namedTarget("sm_90a");
  target.processors = 4;
  for (const char* text :
       {"g (float16[2,257,4096] x, float16[4096,256] w, float16[2,257,256] z) => "
        "(float16[2,257,256] y)"
        "{ p = MatMul(x, w)  y = Add(p, z) }",
        "g (float16[1,27,19,512] x, float16[256,512,3,3] w) => (float16[1,256,27,19] y) {"
        "t = Transpose<perm=[0,3,1,2]>(x)  y = Conv<pads=[9,9,9,9], dilations=[9,9]>(t, w) }"}) {
    const Graph graph = parse(text);
    const FusedModel model = lowerGraph(graph, target, Float32);
    const auto multiplies = [](const Kernel& it) {
      return !it.mainStage().is<codegen::Pointwise>();
    };
    EXPECT_EQ(std::ranges::count_if(model.kernels, multiplies), 2) << toString(model);
    expectSameResults(graph, model, {}, 2e-3);
  }
}

TEST(Gathers, ReadManyConstantIndicesInSixteenBitsIfTheyFit) {
  for (const int last : {-30000, -1}) {
    const Graph graph = parse(fmt::format(R"(g (float[B,40000] x) => (float[B,4500] y)
      <int64[4500] i = {{{}, {}}}> {{ y = Gather<axis=1>(x, i) }})",
                                          fmt::join(std::views::iota(0, 4499), ","), last));
    const FusedModel model = lowerGraph(graph, codegen::namedTarget("sm_80"), Float32);
    EXPECT_EQ(std::ranges::count(model.kernels.at(0).buffers(), Int16, &codegen::Buffer::type),
              last + 40000 <= INT16_MAX ? 1 : 0);
    expectSameResults(graph, model, {{"B", 2}}, 0);
  }
}

TEST(Weights, TakeBatchNormAndAreNotCopied) {
  const FusedModel model = onCpu(R"(
    g (float[B,3,5,5] x, float[4,3,3,3] w, float[4] ws, float[4] wb, float[4] wm, float[4] wv)
    => (float[B,4,3,3] y) {
      t = Transpose<perm=[0,1,3,2]>(w)  n = Neg(t)  a = Conv(x, n)  v = Abs(wv)
      y = BatchNormalization(a, ws, wb, wm, v) })");
  ASSERT_EQ(anchorsOf(model), "conv");
  const Kernel& kernel = model.kernels[0];
  EXPECT_EQ(kernel.mainStage().outputs[0].value, kernel.mainStage().result);
  EXPECT_TRUE(isPlainLoad(std::get<Conv>(kernel.mainStage().anchor).bias));
  EXPECT_TRUE(has(std::get<Conv>(kernel.mainStage().anchor).weight, Op::Negate));
}

TEST(Weights, DoNotTakeAScaleThatWouldUnderflow) {
  const FusedModel model = onGpu(R"(
    g (float[B,8] x, float[8,8] w) => (float[B,8] y) <float tiny = {1e-8}> { a = MatMul(x, w)
    y = Mul(a, tiny) })");
  EXPECT_TRUE(isPlainLoad(std::get<Contract>(model.kernels.back().mainStage().anchor).right));
}

TEST(Convolutions, WithFewFeaturesSumTheirTapsLastOnACpu) {
  const auto text = [](const char* weights) {
    return fmt::format(R"(
      g (float[B,80,7,6] x, float[2,80,3,3] w, float[2] wb) => (float[B,2,7,5] y) {{ f = {}(w)
        y = Conv<pads=[1,0,3,1], dilations=[2,1]>(x, f, wb) }})",
                       weights);
  };
  EXPECT_EQ(anchorsOf(onCpu(text("Neg"))), "contract reductions");
  // The padding's zeros times a NaN are NaN too.
  const FusedModel spoiled =
      lowerGraph(parse(text("Log")), codegen::namedTarget("x86-64-v3"), Float32);
  EXPECT_EQ(anchorsOf(spoiled), "pointwise conv");
}

TEST(Convolutions, OfOneInputShareAGemmOnACpu) {
  const auto anchors = [](const char* source) {
    return anchorsOf(onCpu(fmt::format(R"(
      g (float[B,40,5,S] x, float[40,3,3,3] w, float[3] wb) => (float[] y) {{ s = {}(x)
        y = ConvTranspose<strides=[2,2], pads=[1,0,1,1]>(s, w, wb) }})",
                                       source)));
  };
  EXPECT_EQ(anchors("Identity"), "contract reductions reductions reductions pointwise");
  EXPECT_EQ(anchors("Exp"), "pointwise contract reductions reductions reductions pointwise");
}

TEST(Convolutions, SumTheirTapsLastOnAGpuIfTheyHaveFarMoreChannels) {
  const auto anchors = [](int features) {
    return anchorsOf(onGpu(fmt::format(R"(
      g (float16[B,7,6,128] x, float16[{},128,3,3] w) => (float16[] y) {{
        t = Transpose<perm=[0,3,1,2]>(x) y = Conv<pads=[1,0,3,1], dilations=[2,1]>(t, w) }})",
                                       features)));
  };
  EXPECT_EQ(anchors(2), "contract pointwise");
  EXPECT_EQ(anchors(3), "conv");
}

TEST(Convolutions, ReadThePlanesOfAnInputInPlaceOnHopper) {
  const std::string text =
      "g (float16[B,32,8,8] x, float16[16,32,1,1] w) => (float16[] y) { y = Conv(x, w) }";
  EXPECT_EQ(anchorsOf(onGpu(text)), "contract");
  EXPECT_EQ(anchorsOf(checked(text, "sm_80", Float16)), "pointwise contract");
}

TEST(Layouts, AreChannelsLastBetweenConvolutions) {
  const FusedModel model = onGpu(R"(
    g (float[B,8,9,9] x, float[8,8,3,3] w) => (float[B,8,3,3] y) {
      a = Conv(x, w)  b = Sigmoid(a)  c = MaxPool<kernel_shape=[3,3]>(b)  y = Conv(c, w) })");
  ASSERT_EQ(anchorsOf(model), "pointwise conv reductions conv");
  for (const int position : {1, 3}) {
    const Kernel& kernel = model.kernels[position];
    const auto& conv = std::get<Conv>(kernel.mainStage().anchor);
    EXPECT_EQ(strideOf(conv.input.indices()[0], conv.channel), Expr(1));
    EXPECT_EQ(kernel.buffers()[conv.input.id()].type, Float16);
  }
  const Kernel& pooling = model.kernels[2];
  EXPECT_EQ(strideOf(pooling.mainStage().outputs[0].offset, pooling.mainStage().axes.back()),
            Expr(1));
  EXPECT_FALSE(
      has(std::get<codegen::Reductions>(pooling.mainStage().anchor).steps[0].body, Op::Exp));
}

/// `x` is offset by `mean`, and its first row is the same throughout.
std::string normBetweenProducts(const std::string& rows, double mean,
                                const std::string& more = "") {
  return fmt::format(R"(
    g (float[{0},128] x, float[128,128] w1, float[128,200] w2, float[200,128] w3, float[128] wg,
       float[128] wb) => (float[{0},128] y{2})
    <float mean = {{{1:.1f}}}, float zero = {{0}}, float one = {{1}}, float rows = {{{0}}},
     int64[1] last = {{1}}> {{
      i = Range(zero, rows, one)  k = Min(i, one)  g = Unsqueeze(k, last)  c = Mul(x, g)
      p = MatMul(c, w1)  s = Add(p, mean)
      n = LayerNormalization<epsilon=1e-12>(s, wg, wb)
      u = MatMul(n, w2)  r = Relu(u)  d = MatMul(r, w3)  y = Add(d, n) }})",
                     rows, mean, more);
}

TEST(Norms, FoldIntoTheProductsBesideThem) {
  const FusedModel few = onGpu(normBetweenProducts("6", 30));
  EXPECT_TRUE(anchorsOf(few).ends_with("contract reductions+contract contract")) << toString(few);

  const FusedModel many = onGpu(normBetweenProducts("600", 0));
  ASSERT_TRUE(anchorsOf(many).ends_with("contract reductions contract contract")) << toString(many);
  for (const auto& output : many.kernels.end()[-3].mainStage().outputs) {
    EXPECT_EQ(many.kernels.end()[-3].buffers()[output.buffer].elements, Expr(600));
  }
}

TEST(Norms, ScaleASquareProductBeforeItIsStored) {
  // Its shape would let the scale join the sums' kernel, and the unscaled product might overflow.
  const FusedModel model = onGpu(R"(
    g (float[600,128] x, float[128,128] w1, float[128] wg, float[128,128] w2) => (float[600,128] y) {
      p = MatMul(x, w1)  n = LayerNormalization(p, wg)  y = MatMul(n, w2) })");
  EXPECT_TRUE(anchorsOf(model).ends_with("contract reductions contract")) << toString(model);
}

TEST(Norms, StayWholeIfTheyAreStoredAnyway) {
  const FusedModel model = onGpu(normBetweenProducts("6", 0, ", float[6,128] n"));
  EXPECT_TRUE(anchorsOf(model).ends_with("contract reductions contract contract"))
      << toString(model);
}

TEST(Merger, KeepsOnChipAGemmThatOnlyWindowsRead) {
  const auto block = [](const char* more) {
    return onGpu(fmt::format(R"(
      g (float[B,8,9,9] x, float[40,8,1,1] w1, float[40,1,3,3] w2) => (float[B,40,7,7] y{}) {{
        a = Conv(x, w1)  r = Relu(a)  y = Conv<group=40>(r, w2) }})",
                             more));
  };
  const FusedModel alone = block("");
  ASSERT_EQ(anchorsOf(alone), "pointwise contract+conv");
  EXPECT_EQ(std::ranges::count(alone.kernels[1].buffers(), true, &codegen::Buffer::onChip), 1);
  const FusedModel shared = block(", float[B,40,9,9] r");
  EXPECT_EQ(anchorsOf(shared), "pointwise contract conv");
  EXPECT_TRUE(refuses(shared, "not read only by windows")) << toString(shared);
  EXPECT_TRUE(refuses(shared, "no template takes the stages Pointwise, Contract"));
}

TEST(Merger, JoinsTheGateAndUpProjectionsAtAnyM) {
  const auto layer = [](std::string_view rows, std::string_view more = "") {
    return fmt::format(R"(
      g (float16[{0},256] x, float16[256,512] wg, float16[256,512] wu) => (float16[{0},512] y{1}) {{
        g = MatMul(x, wg)  s = Sigmoid(g)  a = Mul(g, s)  u = MatMul(x, wu)  y = Mul(a, u) }})",
                       rows, more);
  };
  for (const char* target : {"sm_90a", "sm_80", "gfx942"}) {
    for (const char* rows : {"1", "5", "B"})
      EXPECT_EQ(anchorsOf(checked(layer(rows), target, Float16)), "contract+contract") << rows;
  }
  EXPECT_EQ(anchorsOf(onGpu(layer("B", ", float16[B,512] a"))), "contract+contract");
  const FusedModel scalar = checked(layer("B"), "sm_70", Float16);
  EXPECT_EQ(anchorsOf(scalar), "contract contract");
  EXPECT_TRUE(refuses(scalar, "gated GEMM: only an MMA unit")) << toString(scalar);
}

TEST(Merger, LeavesRowSumsThatAGemmCouldNotGive) {
  // The second bias is needed before the main loop, and the sum is ready only after it.
  EXPECT_EQ(anchorsOf(onGpu(R"(
    g (float16[1,64] x, float16[64,96] wg, float16[64,96] wu) => (float16[1,96] y) {
      t = ReduceSum(x)  g = MatMul(x, wg)  s = Sigmoid(g)  u = Gemm(x, wu, t)  y = Mul(s, u) })")),
            "reductions contract+contract");
  const FusedModel empty = onGpu(R"(
    g (float16[64,256] x, float16[B,256] k) => (float16[64,1] z, float16[] y)
      <int64[1] one = {1}, int64[1] end = {9999999999}> {
      z = ReduceSum(x, one)  rest = Slice(k, one, end)  y = Gemm<transB = 1>(x, rest) })");
  EXPECT_TRUE(refuses(empty, "N may be zero")) << toString(empty);
}

/// `late` reads what the gate stores, and the up projection reads `late`.
TEST(Merger, KeepsApartWhatAnotherKernelMustRunBetween) {
  const FusedModel model = onGpu(R"(
    g (float16[9,64] x, float16[64,96] wg, float16[64,96] wu) => (float16[9,96] y) {
      g = MatMul(x, wg)  late = ReduceMax(g)  u = MatMul(x, wu)  p = Mul(g, u)  y = Add(p, late) })");
  EXPECT_EQ(anchorsOf(model), "contract reductions contract");
  EXPECT_TRUE(refuses(model, "another kernel must run between them")) << toString(model);
}

TEST(Passes, CanStopEarly) {
  const Graph original = parse(encoderLayer);
  for (int limit = 0; limit < 10; ++limit) {
    Graph graph = original;
    Refusals refusals;
    Regime regime;
    const std::vector<std::string> ran = runPasses(graph, {}, regime, refusals, limit);
    EXPECT_EQ(ran.size(), limit);
    EXPECT_EQ(std::count_if(graph.values.begin(), graph.values.end(), is<Attention>),
              std::count(ran.begin(), ran.end(), "recogniseAttention"));
  }
}

/// All the products are live at once, which also takes the memory planner's quick path.
TEST(WideOperators, BecomeKernelsOfFewOperands) {
  std::string nodes;
  std::string names;
  for (int level = 1; level <= 700; ++level) {
    nodes += fmt::format("v{} = MatMul(v{}, turn)\n", level, level - 1);
    names += fmt::format("{}v{}", level == 1 ? "" : ", ", level);
  }
  const Graph graph = parse(fmt::format(
      "g (float[B,2] v0) => (float[] y, float[] z) <float[2,2] turn = {{0.6,0.8,-0.8,0.6}}> {{"
      "{0} y = Concat<axis=0>({1})  z = Max({1}) }}",
      nodes, names));
  for (const Kernel& kernel : lowerGraph(graph, codegen::namedTarget("sm_90a"), Float32).kernels) {
    ASSERT_LE(kernel.buffers().size(), 256);
  }
  expectSameResultsOnCpu(graph, {{"B", 3}}, 1e-4);
}

}  // namespace
}  // namespace smalti::internal::engine
