// What keeps a CPU from compiling again in a small bucket, and from compiling more than it needs.

#include <gmock/gmock.h>

#include <set>

#include "codegen/target/target.h"
#include "codegen/tile/analysis.h"
#include "engine/compiler/service/write_bucket.h"
#include "engine/devices/cpu/cpu_device.h"
#include "ops/reference/interpreter.h"
#include "tests/support/checked_run.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

const codegen::Target& twoThreads() {
  static const codegen::Target target = codegen::hostTarget(2);
  return target;
}

std::vector<codegen::Program> programsOf(const Graph& graph, const SymbolValues& limits) {
  const engine::FusedModel model = engine::lowerGraph(graph, twoThreads(), ElementType::Float32);
  return mapped(engine::writeBucket(model, twoThreads(), limits, {}).kernels,
                &engine::CompiledKernel::program);
}

/// Of all the buckets with these limits of `n`.
size_t distinctPrograms(const Graph& graph, const std::vector<int64_t>& limits) {
  std::set<std::string> identities;
  for (const int64_t n : limits) {
    for (const codegen::Program& it : programsOf(graph, {{"n", n}}))
      identities.insert(identityOf(it));
  }
  return identities.size();
}

/// How many vectors the first kernel's code computes.
int64_t vectorsOfCode(const Graph& graph, int64_t n) {
  const codegen::Program program = programsOf(graph, {{"n", n}}).at(0);
  int64_t vectors = 0;
  for (const Exprs& shape : program.tileShapes)
    vectors += codegen::divideUp(*countOf(shape).integer(), twoThreads().vectorBytes / 4);
  return vectors;
}

void check(const Graph& graph, const std::vector<int64_t>& sizes) {
  for (const int64_t n : sizes) {
    const std::vector<Tensor> inputs = inputsFor(graph, {{"n", n}});
    EXPECT_EQ(runAndCompare(graph, engine::openCpu(2), inputs, interpret(graph, inputs)).failure,
              "")
        << n;
  }
}

TEST(SmallBuckets, PointwiseWorkOfAnyLengthIsOneProgram) {
  const Graph flat = modelOf("(float[n] x) => (float[] y) { y = Relu(x) }");
  EXPECT_EQ(distinctPrograms(flat, {1, 4, 16, 32, 1024, 65536}), 1);
  check(flat, {1, 17, 8193});
  const Graph rows = modelOf("(float[200,n] x, float[200,1] b) => (float[] y) { y = Add(x, b) }");
  EXPECT_EQ(distinctPrograms(rows, {16, 32, 1024, 16384}), 1);
  EXPECT_FALSE(programsOf(rows, {{"n", 16384}}).at(0).wideIndices);
  check(rows, {1, 5, 47, 100, 8193});
}

TEST(SmallBuckets, ALongChainIsUnrolledOnlyForManyElements) {
  const Graph graph = modelOf(R"((float[n] x) => (float[] y) {
      a = Tanh(x)  b = Erf(a)  c = Sin(b)  y = Exp(c) })");
  EXPECT_EQ(vectorsOfCode(graph, 256), 1);
  EXPECT_GT(vectorsOfCode(graph, 512), 2);
  EXPECT_EQ(distinctPrograms(graph, {1, 16, 256, 512, 65536}), 2);
  check(graph, {1, 33, 256, 257});
}

TEST(SmallBuckets, GathersAreNotUnrolled) {
  const Graph graph = modelOf("(float[8] x, int64[n] i) => (float[] y) { y = Gather(x, i) }");
  EXPECT_EQ(vectorsOfCode(graph, 4096), 2);  // A whole one, and the last
  check(graph, {3, 100});
}

TEST(SmallBuckets, ARoutinesScratchDoesNotFollowTheBucket) {
  const Graph graph = modelOf(R"((float[n] x) => (float[] y, int64[] i) {
      k = Shape(x)  y, i = TopK(x, k) })");
  EXPECT_EQ(distinctPrograms(graph, {512, 1024, 2048}), distinctPrograms(graph, {2048}));
  check(graph, {300, 2048});
}

TEST(SmallBuckets, ATileOfPixelsKeepsItsHeightUnlessAnotherIsMuchFaster) {
  const Graph graph = modelOf(R"((float[1,64,1,n] x, float[256,64,1,1] W) => (float[] y) {
      a = MaxPool<kernel_shape = [1,1], strides = [1,2]>(x)  b = Conv(a, W)
      y = Transpose<perm = [0,2,3,1]>(b) })");
  const auto tileAt = [&](int64_t n) { return programsOf(graph, {{"n", n}}).back().name; };
  EXPECT_THAT(tileAt(1024), testing::StartsWith("matmul"));
  EXPECT_EQ(tileAt(64), tileAt(1024));
  EXPECT_NE(tileAt(1), tileAt(1024));
  check(graph, {1, 32, 33, 64});
}

}  // namespace
}  // namespace smalti::internal::tests
