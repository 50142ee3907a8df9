// Users' operators on every kind of machine, against the same sums in standard ONNX.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "engine/api/common/namespaces.h"
#include "engine/devices/common/gpus.h"
#include "engine/devices/cpu/cpu_device.h"
#include "ops/graph/routine.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "smalti/kernel.h"
#include "tests/codegen/emulator/emulated_device.h"
#include "tests/support/checked_run.h"
#include "tests/support/models.h"

namespace smalti {
namespace {

using namespace tile;
using namespace internal::tests;
namespace emulator = internal::emulator;
using testing::HasSubstr;

/// Rows of a table, and zeros for an index outside it.
void lookUp(Kernel& k) {
  Array table = k.input(0), ids = k.input(1);
  Array y = k.output(table.type(), {ids.size(0), table.size(1)});
  Tile j = k.arange(32);
  Tile row = k.task(ceilDivide(ids.size(0), 4)) * 4 + k.arange(4);
  y.store({row, j}, table(ids(row) - 2, j));
}

/// The largest of each column, and where it first is.
void columnPeaks(Kernel& k) {
  Array x = k.input(0);
  Array peaks = k.output(x.type(), {x.size(1)}), places = k.output(ElementType::Int64, {x.size(1)});
  Tile i = k.arange(16), j = k.arange(8);
  Tile column = k.task(ceilDivide(x.size(1), 8)) * 8 + j;
  Variable peak({j}, -INFINITY), place({j}, 0);
  k.loop(ceilDivide(x.size(0), 16), [&](const Tile& step) {
    Tile row = step * 16 + i, before = peak;
    Tile value = where(row < x.size(0), x(row, column), -INFINITY);
    peak = maximum(peak, reduceMax(value, i));
    place = where(peak > before, reduceMin(where(value == peak, row, x.size(0)), i), place);
  });
  peaks.store({column}, peak);
  places.store({column}, place);
}

/// x * x * x, for square matrices in a batch: both operands of the second product are computed.
void cube(Kernel& k) {
  Array x = k.input(0);
  Array y = k.output(x.type(), x.shape());
  Tile matrix = k.task(x.size(0)), i = k.arange(8), j = k.arange(8), d = k.arange(8),
       e = k.arange(8);
  Variable left = x(matrix, i, d);
  y.store({matrix, i, j}, dot(left, dot(x(matrix, d, e), x(matrix, e, j), e), d));
}

/// x plus 1, 2, 3, 5, 8, with each value read after the variable that held it has changed.
void fibonacci(Kernel& k) {
  Array x = k.input(0);
  Array y = k.output(x.type(), x.shape());
  Tile j = k.task(x.size(0)) + k.arange(1);
  Variable low = 0.0, high = 1.0, total = x(j);
  Tile start = high;
  k.loop(k.integer("steps") + k.version(), [&](const Tile&) {
    Tile next = low + high;
    low = high;
    high = next;
    k.when(x(j) > 0, [&] { total += high * start; });
  });
  y.store({j}, total);
}

void integers(Kernel& k) {
  Array x = k.input(0), y = k.input(1);
  Tile j = k.arange(64);
  k.output(ElementType::Int32, x.shape()).store({j}, (x(j) * 300 / y(j) + (x(j) << 2)) ^ !y(j));
}

/// Stores only the positive elements, and in a second output only every other one.
void gaps(Kernel& k) {
  Array x = k.input(0);
  Tile j = k.task(ceilDivide(x.size(0), 32)) * 32 + k.arange(32);
  k.output(x.type(), x.shape()).store({j}, x(j), x(j) > 0);
  if (k.integer("both", 0) != 0) k.output(x.type(), {x.size(0), 2}).store({j, 0}, x(j));
}

/// x times x, with its left operand in scratch memory, which a tile of 256 overfills on a GPU.
void square(Kernel& k) {
  Array x = k.input(0);
  const int64_t size = k.choose(k.integers("sizes"));
  Tile i = k.arange(size), j = k.arange(8), d = k.arange(size);
  Variable left = x(i, d);
  k.output(x.type(), x.shape()).store({i, j}, dot(left, x(d, j), d));
}

const bool registered = [] {
  smaltiRegisterOperators();
  registerOperator("example", "LookUp", lookUp);
  registerOperator("example", "ColumnPeaks", columnPeaks);
  registerOperator("example", "Cube", cube);
  registerOperator("example", "Fibonacci", fibonacci);
  registerOperator("example", "Integers", integers);
  registerOperator("example", "Gaps", gaps);
  registerOperator("example", "Square", square);
  return true;
}();

struct Case {
  std::string name, signature, custom, standard;
  std::vector<ops::SymbolValues> sizes = {{}};
  /// Part of the names of the programs that Hopper runs.
  std::string programs;
  /// Whether it stores every element, without which the interpreter refuses it.
  bool isComplete = true;
};

const Case cases[] = {
    {"snake",
     "(float[n,3,7] x) => (float[] y)",
     "t = Transpose(x)  y = example.Snake<alpha = 2.0>(t)",
     "t = Transpose(x)  two = Constant<value_float = 2.0>()  a = Mul(t, two)  s = Sin(a)"
     "  q = Mul(s, s)  h = Div(q, two)  y = Add(t, h)",
     {{{"n", 1}}, {{"n", 60}}}},
    {"softmax",
     "(float[n,2,100] x) => (float[] y)",
     "y = example.Softmax(x)",
     "y = Softmax(x)",
     {{{"n", 3}}}},
    {"matmul_with_epilogue",
     "(float16[n,136] x, float16[136,264] W, float16[264] B) => (float16[] y)",
     "p = example.MatMul(x, W)  s = Add(p, B)  y = Relu(s)",
     "p = MatMul(x, W)  s = Add(p, B)  y = Relu(s)",
     {{{"n", 130}}},
     "custom_MatMul_256_64_w8_s4_persistent"},
    {"matmul_of_views", "(float[21,9] x, float[5,21] w) => (float[] y)",
     "a = Transpose(x)  b = Transpose(w)  y = example.MatMul(a, b)",
     "a = Transpose(x)  b = Transpose(w)  y = MatMul(a, b)"},
    {"attention",
     "(float16[2,100,32] q, float16[2,100,32] k, float16[2,100,32] v) => (float16[] y)",
     "y = example.CausalAttention(q, k, v)",
     "t = Transpose<perm = [0,2,1]>(k)  h = MatMul(q, t)  p = Cast<to = 1>(h)"
     "  c = Constant<value_float = 0.17677669>()  s = Mul(p, c)  z = Shape(s)"
     "  o = ConstantOfShape<value = float[1] {-1e30}>(z)  d = Constant<value_int = 1>()"
     "  m = Trilu(o, d)  a = Add(s, m)  w = Softmax(a)  r = Cast<to = 10>(w)  y = MatMul(r, v)",
     {{}},
     "custom_CausalAttention_w4_s4"},
    {"look_up", "(float[4,20] table, int32[9] ids) => (float[] y)",
     "y = example.LookUp(table, ids)",
     "p = Constant<value_ints = [2,0,2,0]>()  t = Pad(table, p)  y = Gather(t, ids)"},
    {"two_outputs",
     "(float[n,11] x) => (float[] y, int64[] at)",
     "p, at = example.ColumnPeaks(x)  y = Neg(p)",
     "a = Constant<value_ints = [0]>()  p = ReduceMax<keepdims = 0>(x, a)  y = Neg(p)"
     "  at = ArgMax<keepdims = 0>(x)",
     {{{"n", 37}}}},
    {"second_output_alone", "(float[5,3] x) => (int64[] at)", "p, at = example.ColumnPeaks(x)",
     "at = ArgMax<keepdims = 0>(x)"},
    {"computed_operands", "(double[3,6,6] x) => (double[] y)", "y = example.Cube(x)",
     "s = MatMul(x, x)  y = MatMul(x, s)"},
    {"variables", "(float[9] x) => (float[] y)", "y = example.Fibonacci<steps = 2>(x)",
     "z = Constant<value_float = 0.0>()  c = Constant<value_float = 19.0>()  g = Greater(x, z)"
     "  s = Add(x, c)  y = Where(g, s, x)"},
    {"integers", "(int8[50] x, int32[50] w) => (int32[] y)", "y = example.Integers(x, w)",
     "a = Cast<to = 6>(x)  c = Constant<value = int32 {300}>()  m = Mul(a, c)"
     "  b = Cast<to = 9>(w)  n = Not(b)  z = Cast<to = 6>(n)  d = Add(w, z)  q = Div(m, d)"
     "  i = Cast<to = 6>(b)  r = Mul(q, i)  f = Constant<value = int32 {4}>()  s = Mul(a, f)"
     "  t = Add(r, s)  y = BitwiseXor(t, z)"},
    {.name = "unstored_with_epilogue",
     .signature = "(float[n] x) => (float[] y)",
     .custom = "g = example.Gaps(x)  e = Exp(g)  y = Add(e, x)",
     .standard = "g = Relu(x)  e = Exp(g)  y = Add(e, x)",
     .sizes = {{{"n", 70}}},
     .isComplete = false},
    {.name = "unstored_in_two_outputs",
     .signature = "(float[70] x) => (float[] y, float[] z)",
     .custom = "g, z = example.Gaps<both = 1>(x)  y = Softmax(g)",
     .standard = "g = Relu(x)  y = Softmax(g)  a = Constant<value_ints = [1]>()"
                 "  c = Unsqueeze(x, a)  p = Constant<value_ints = [0,0,0,1]>()  z = Pad(c, p)",
     .isComplete = false},
};

class Custom : public testing::TestWithParam<Case> {
 protected:
  /// Gives the names of the programs that ran.
  std::string check(
      const std::function<CheckedRun(const ops::Graph&, const std::vector<ops::Tensor>&,
                                     const std::vector<ops::Tensor>&)>& run) {
    const Case& it = GetParam();
    const ops::Graph standard = modelOf(it.signature + "{" + it.standard + "}");
    const ops::Graph custom = modelOf(it.signature + "{" + it.custom + "}");
    std::string programs;
    for (const ops::SymbolValues& sizes : it.sizes) {
      const std::vector<ops::Tensor> inputs = inputsFor(standard, sizes);
      const CheckedRun result = run(custom, inputs, ops::interpret(standard, inputs));
      EXPECT_EQ(result.failure, "") << result.programs;
      programs = result.programs;
    }
    return programs;
  }

  std::string checkOn(const std::shared_ptr<const engine::Device>& device) {
    return check([&](const auto& graph, const auto& inputs, const auto& expected) {
      return runAndCompare(graph, device, inputs, expected);
    });
  }
};

TEST_P(Custom, Reference) {
  if (!GetParam().isComplete) GTEST_SKIP() << "the interpreter reports the unstored elements";
  check([](const auto& graph, const auto& inputs, const auto& expected) {
    CheckedRun run;
    const std::vector<ops::Tensor> actual = ops::interpret(graph, inputs);
    for (size_t port = 0; port < actual.size(); ++port)
      run.failure += difference(actual[port], expected[port], toleranceOf(actual[port].type()));
    return run;
  });
}

TEST_P(Custom, IsClearedOnlyIfItLeavesGaps) {
  for (const ops::Value& value :
       modelOf(GetParam().signature + "{" + GetParam().custom + "}").values) {
    if (const auto* call = std::get_if<ops::RoutineCall>(&value.definition)) {
      EXPECT_EQ(call->callee->leavesGaps, !GetParam().isComplete);
    }
  }
}

TEST_P(Custom, Cpu) { checkOn(engine::openCpu(2)); }

TEST_P(Custom, Hopper) {
  const std::string programs = checkOn(emulator::openEmulatedGpu(codegen::nvidiaTarget(90, 3)));
  if (!GetParam().programs.empty()) {
    EXPECT_EQ(programs, GetParam().programs);
  }
}

TEST_P(Custom, Ampere) { checkOn(emulator::openEmulatedGpu(codegen::nvidiaTarget(80, 3))); }

TEST_P(Custom, Cdna) { checkOn(emulator::openEmulatedGpu(codegen::amdTarget("gfx942", 3))); }
TEST_P(Custom, Rdna) { checkOn(emulator::openEmulatedGpu(codegen::amdTarget("gfx1100", 3))); }

TEST_P(Custom, OpenCl) {
  const std::vector<engine::FoundGpu> found = engine::listOpenClDevices();
  if (found.empty() || !found[0].obstacle.empty()) GTEST_SKIP() << "no OpenCL device takes SPIR-V";
  checkOn(engine::openOpenCl(0));
}

TEST_P(Custom, Cuda) {
  if (engine::listCudaDevices().empty()) GTEST_SKIP() << "there is no NVIDIA GPU";
  checkOn(engine::openCuda(0));
}

INSTANTIATE_TEST_SUITE_P(, Custom, testing::ValuesIn(cases),
                         [](const auto& info) { return info.param.name; });

TEST(CustomChoices, AreThoseThatFit) {
  const auto run = [](const std::string& sizes) {
    const ops::Graph graph =
        modelOf("(double[8,8] x) => (double[] y) { y = example.Square<sizes = " + sizes + ">(x) }");
    const std::vector<ops::Tensor> inputs = inputsFor(graph);
    return runAndCompare(graph, emulator::openEmulatedGpu(codegen::nvidiaTarget(90, 3)), inputs,
                         ops::interpret(graph, inputs));
  };
  const CheckedRun second = run("[256, 8]");
  EXPECT_EQ(second.failure, "");
  EXPECT_EQ(second.programs, "custom_Square_8_w1");
  EXPECT_THAT(run("[256]").failure, testing::AllOf(HasSubstr("its tiles are too large"),
                                                   HasSubstr("bytes of shared memory")));
}

/// The message with which an operator that starts with `body` is refused.
std::string complaintOf(const std::function<void(Kernel&, Array x, Array y, Tile j)>& body) {
  static int count = 0;
  const std::string name = "Faulty" + std::to_string(count++);
  registerOperator("example", name, [body](Kernel& k) {
    body(k, k.input(0), k.output(ElementType::Float32, {4}), k.arange(4));
  });
  try {
    const ops::Graph graph = modelOf("(float[4] x) => (float[] y) { y = example." + name + "(x) }");
    ops::interpret(graph, inputsFor(graph));
  } catch (const ops::Error& error) {
    EXPECT_EQ(error.kind(), ops::ErrorKind::InvalidInput) << error.what();
    EXPECT_THAT(error.what(), HasSubstr(name + " \"y\": "));
    return error.what();
  }
  return "accepted";
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define EXPECT_COMPLAINT(text, ...)                                                       \
  EXPECT_THAT(complaintOf([]([[maybe_unused]] Kernel& k, [[maybe_unused]] const Array& x, \
                             [[maybe_unused]] const Array& y,                             \
                             [[maybe_unused]] const Tile& j) { __VA_ARGS__; }),           \
              HasSubstr(text))
// NOLINTEND(bugprone-macro-parentheses)

TEST(CustomFaults, AreNamed) {
  EXPECT_COMPLAINT("outside the loop", Tile sum = 0.0;
                   k.loop(3, [&](const Tile&) { sum = sum + 1; }); y.store({j}, sum));
  EXPECT_COMPLAINT("never stores to output 0");
  EXPECT_COMPLAINT("element [3] of output 0 is never stored", y.store({j}, x(j), j < 3));
  EXPECT_COMPLAINT("element [0] of output 0 is stored twice", y.store({j / 2}, x(j)));
  EXPECT_COMPLAINT("an axis that its indices lack", y.store({0}, x(j)));
  EXPECT_COMPLAINT("is given 2 indices", x(j, j));
  EXPECT_COMPLAINT("an index is float32", x(x(j)));
  EXPECT_COMPLAINT("output 0 is loaded from", y(j));
  EXPECT_COMPLAINT("an input is stored to", x.store({j}, 0));
  EXPECT_COMPLAINT("input 1 is missing", k.input(1));
  EXPECT_COMPLAINT("has no dimension 1", x.size(1));
  EXPECT_COMPLAINT("cannot be reshaped to [3,1]", x.reshape({3, -1}));
  EXPECT_COMPLAINT("attribute alpha is missing", k.real("alpha"));
  EXPECT_COMPLAINT("too short", k.require(x.size(0) > 4, "too short"));
  EXPECT_COMPLAINT("a requirement must be made of", k.require(x(0) > 4, ""));
  EXPECT_COMPLAINT("a power of two", k.arange(48));
  EXPECT_COMPLAINT("more than 65536 elements", Variable(j + k.arange(32768)));
  EXPECT_COMPLAINT("that arange gave", reduceSum(x(j), j + 1));
  EXPECT_COMPLAINT("Variable of int64 is assigned float32", Variable sum({j}, 0); sum += x(j));
  EXPECT_COMPLAINT("was not made with", Variable sum = 0.0; sum += x(j));
  EXPECT_COMPLAINT("a loop's count", k.loop(cast(x(0), ElementType::Int64), [](const Tile&) {}));
  EXPECT_COMPLAINT("has an axis; use `where`", k.when(j < 2, [] {}));
  EXPECT_COMPLAINT("may not be positive", 8 / j);
  EXPECT_COMPLAINT("on bits is given float32", x(j) & 1);
  EXPECT_COMPLAINT("more than 64 combinations", y.store({j}, 0);
                   for (int i = 0; i < 7; ++i) k.choose({1, 2}));
  EXPECT_COMPLAINT("my own", throw std::runtime_error("my own"));
  EXPECT_THROW(Tile(1) + 1, Error);
  EXPECT_THROW(registerOperator("", "Relu", cube), Error);
  EXPECT_THROW(registerOperator("example", "Cube", cube), Error);
}

TEST(CustomFaults, IncludeAMisspeltAttribute) {
  registerOperator("example", "Fill", [](Kernel& k) {
    k.output(ElementType::Float32, {}).store({}, k.real("value", 0.0) + k.reals("more").size());
  });
  const auto fill = [](const std::string& attributes) {
    return modelOf("(float[4] x) => (float y) { y = example.Fill<" + attributes + ">(x) }");
  };
  const ops::Graph graph = fill("value = 3.0, more = [1.0], __note = 1");
  EXPECT_EQ(ops::interpret(graph, inputsFor(graph))[0].realAt(0), 4);
  EXPECT_THAT([&] { fill("valeu = 3.0"); },
              testing::ThrowsMessage<ops::Error>(
                  HasSubstr("attribute valeu is unknown: the operator reads [more, value]")));
  EXPECT_THAT([&] { fill("body = g () => (float z) { z = Identity(x) }"); },
              testing::ThrowsMessage<ops::Error>(HasSubstr("attribute body is unknown")));
}

TEST(CustomFaults, IncludeAnInputThatIsNotAskedFor) {
  EXPECT_THAT([] { modelOf("(float[4] x) => (float[] y) { y = example.Snake(x, x) }"); },
              testing::ThrowsMessage<ops::Error>(HasSubstr("input 1 is given, but")));
}

TEST(CustomGaps, AreAssumedUnlessEveryElementIsProvedStored) {
  const auto leavesGaps = [](const std::function<void(Kernel&, const Array& y)>& body) {
    static int count = 0;
    const std::string name = "Gappy" + std::to_string(count++);
    registerOperator("example", name, [body](Kernel& k) {
      body(k, k.output(ElementType::Float32, k.input(0).shape()));
    });
    const ops::Graph graph =
        modelOf("(float[n,8] x) => (float[] y) { y = example." + name + "(x) }");
    return std::get<ops::RoutineCall>(graph[graph.outputs[0].value].definition).callee->leavesGaps;
  };
  // NOLINTNEXTLINE(bugprone-macro-parentheses)
#define GAPS(...)                            \
  leavesGaps([](Kernel& k, const Array& y) { \
    Tile row = k.task(y.size(0));            \
    __VA_ARGS__;                             \
  })
  EXPECT_FALSE(GAPS(Tile j = k.arange(16); y.store({row, j}, 1, j < y.size(1))));
  EXPECT_FALSE(GAPS(k.loop(4, [&](const Tile& s) { y.store({row, s * 2 + k.arange(2)}, 1); })));
  EXPECT_TRUE(GAPS(y.store({row, k.arange(4)}, 1)));
  EXPECT_TRUE(GAPS(y.store({row, k.arange(8) * 2}, 1)));
  EXPECT_TRUE(GAPS(y.store({row + 1, k.arange(8)}, 1)));
  EXPECT_TRUE(GAPS(y.store({row, row}, 1)));
  EXPECT_TRUE(GAPS(Tile j = k.arange(8); y.store({row, j}, 1, j < 7)));
  EXPECT_TRUE(GAPS(k.when(row > 0, [&] { y.store({row, k.arange(8)}, 1); })));
  EXPECT_TRUE(GAPS(k.loop(row, [&](const Tile&) { y.store({row, k.arange(8)}, 1); })));
  EXPECT_TRUE(GAPS(k.task(y.size(0) / 2); y.store({row, k.arange(8)}, 1)));
}

}  // namespace
}  // namespace smalti
