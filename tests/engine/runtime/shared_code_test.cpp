// Kernels that differ only in numbers, within a graph or between its buckets, share their code.

#include <gmock/gmock.h>

#include <set>

#include "codegen/target/target.h"
#include "engine/compiler/fusion/lower_graph.h"
#include "engine/compiler/service/write_bucket.h"
#include "engine/devices/cpu/cpu_device.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/support/checked_run.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

std::set<std::string> programsOf(const Graph& graph, const SymbolValues& limits) {
  const codegen::Target target = codegen::hostTarget(2);
  const engine::FusedModel model = engine::lowerGraph(graph, target, ElementType::Float32);
  std::set<std::string> digests;
  for (const engine::CompiledKernel& it : engine::writeBucket(model, target, limits, {}).kernels)
    digests.insert(it.digest);
  return digests;
}

void check(const Graph& graph, const SymbolValues& sizes) {
  const std::vector<Tensor> inputs = inputsFor(graph, sizes);
  EXPECT_EQ(runAndCompare(graph, engine::openCpu(2), inputs, interpret(graph, inputs)).failure, "");
}

TEST(SharedCode, LargeBucketsOfACpuDifferOnlyInArguments) {
  const Graph graph = modelOf(R"(
      (float[1,3,h,w] x, float[32,3,3,3] First, float[32,32,3,3] Second, float[32,1,3,3] Third,
       float[16,32,1,1] Fourth) => (float[] y) {
        a = Conv<pads = [1,1,1,1], strides = [2,2]>(x, First)  b = Relu(a)
        c = Conv<pads = [1,1,1,1]>(b, Second)  d = Conv<pads = [1,1,1,1], group = 32>(c, Third)
        y = Conv(d, Fourth)
      })");
  const std::set<std::string> first = programsOf(graph, {{"h", 256}, {"w", 256}});
  EXPECT_EQ(programsOf(graph, {{"h", 512}, {"w", 256}}), first);
  EXPECT_EQ(programsOf(graph, {{"h", 1024}, {"w", 256}}), first);
  for (const int64_t height : {33, 64, 65}) check(graph, {{"h", height}, {"w", 41}});
}

TEST(SharedCode, TheStepsOfAnUnrolledLoopDifferOnlyInOffsets) {
  constexpr int steps = 24;
  std::string body = "s0 = Neg(start)";
  for (int step = 0; step < steps; ++step) {
    body += fmt::format(
        " i{0} = Constant<value = int64[1] {{{2}}}>()  r{0} = Gather(x, i{0})"
        " p{0} = MatMul(s{0}, W)  a{0} = Add(p{0}, r{0})  s{1} = Tanh(a{0})",
        step, step + 1, steps - 1 - step);
  }
  for (const char* rows : {"n", "24"}) {
    const Graph graph = modelOf(
        fmt::format("(float[{},16] x, float[1,16] start, float[16,16] W) => (float[] s{}) {{ {} }}",
                    rows, steps, body));
    EXPECT_LE(programsOf(graph, {{"n", 32}}).size(), 4) << rows;
    check(graph, {{"n", steps}});
  }
}

}  // namespace
}  // namespace smalti::internal::tests
