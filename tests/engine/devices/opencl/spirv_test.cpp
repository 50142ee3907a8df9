// The main templates' SPIR-V, through Khronos's validator and Intel's compiler for its GPUs.

#include <gtest/gtest.h>

#include <set>

#include "codegen/backends/compile.h"
#include "codegen/llvm/run_tool.h"
#include "codegen/templates/generate.h"
#include "engine/compiler/fusion/lower_graph.h"
#include "ops/support/parallel.h"
#include "tests/codegen/kernels/cases.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

using namespace codegen;

/// What a Tiger Lake's driver grants: no float64, in particular.
Target tigerLake() {
  Target target = spirvTarget(96);
  target.sharedBytes = 64 << 10;
  target.shuffles = target.float16 = true;
  return target;
}

/// Runs `command` on the SPIR-V of each kernel, as "$1", with "$3" as a folder for its output.
void check(const Graph& graph, const SymbolValues& sizes, const Target& target,
           ElementType precision, const std::string& command) {
  const std::string tool = command.substr(0, command.find(' '));
  if (!runTool({tool, "--version"}, "", "")) GTEST_SKIP() << tool << " is not installed";
  std::set<std::string> checked;
  for (const Kernel& kernel : engine::lowerGraph(graph, target, precision).kernels) {
    const Program program = candidates(kernel, target, sizes).front()();
    if (!checked.insert(identityOf(program)).second) continue;
    EXPECT_LE(geometryOf(program, target).threads, target.largestBlock) << program.name;
    const auto result = runTool({"sh", "-c", command, "sh"}, compile(program, target), ".spv");
    EXPECT_TRUE(result->succeeded) << program.name << ": " << result->log;
  }
}

/// The second also refuses what only an extension allows, such as Float16.
constexpr const char* validate = R"(spirv-val --target-env spv1.2 "$1")";
constexpr const char* validateAsCore = R"(spirv-val --target-env opencl2.2 "$1")";
constexpr const char* compileForIntel =
    R"(ocloc compile -spirv_input -device tgllp -file "$1" -out_dir "$3.d")";

TEST(Spirv, EveryCaseIsValid) {
  for (const Case& tested : smallCases()) {
    SCOPED_TRACE(tested.name);
    check(tested.graph(), tested.sizes.front(), tigerLake(), ElementType::Float16, validate);
  }
}

TEST(Spirv, TheMainTemplatesAreValidForTheLeastDevice) {
  for (const Case& tested : largeCases()) {
    check(tested.graph(), tested.sizes.front(), namedTarget("spirv"), ElementType::Float32,
          validateAsCore);
  }
}

TEST(Spirv, IntegersKeepTheirWidths) {
  const Graph graph = modelOf(R"((int64[9] x, int32[9] w) => (int32[] y, int64[] z) {
    a = Cast<to = 2>(x)  y = Cast<to = 6>(a)  b = Cast<to = 5>(w)  z = Cast<to = 7>(b)
  })");
  check(graph, {}, tigerLake(), ElementType::Float32, validate);
}

TEST(Spirv, AModuleOwesNothingToThoseBeforeOrBesideIt) {
  const Target target = tigerLake();
  const Graph graph =
      modelOf("(float[5,70] x) => (float[] y, float[] z) { y = Softmax(x)  z = Transpose(x) }");
  std::vector<Program> programs;
  for (const Kernel& kernel : engine::lowerGraph(graph, target, ElementType::Float32).kernels)
    programs.push_back(candidates(kernel, target, {}).front()());
  std::vector<std::string> modules(12 * programs.size());
  ops::parallelFor(modules.size(),
                   [&](size_t i) { modules[i] = compile(programs[i % programs.size()], target); });
  for (size_t i = 0; i < modules.size(); ++i)
    EXPECT_TRUE(modules[i] == modules[i % programs.size()]) << i;
}

TEST(Spirv, IntelCompilesTheMainTemplates) {
  const Graph graph = modelOf(R"(
    (float[1,32,28,28] x, float[64,32,3,3] W, float[64,1,3,3] D, float[784,64] P, float[64] Scale)
        => (float[] y) {
      c = Conv<pads = [1,1,1,1]>(x, W)  d = Conv<pads = [1,1,1,1], group = 64>(c, D)
      f = Flatten<axis = 2>(d)  p = MatMul(f, P)  n = LayerNormalization(p, Scale)
      t = Transpose(n)  s = MatMul(n, t)  w = Softmax(s)  a = MatMul(w, n)  g = Sin(a)  y = Pow(n, g)
    })");
  check(graph, {}, tigerLake(), ElementType::Float16, compileForIntel);
}

}  // namespace
}  // namespace smalti::internal::tests
