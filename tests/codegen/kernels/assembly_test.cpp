// Assembles the main templates with ptxas, which reports ruinous code only in its verbose log, and
// links them for AMD.

#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "codegen/backends/compile.h"
#include "codegen/llvm/run_tool.h"
#include "codegen/templates/generate.h"
#include "engine/compiler/fusion/lower_graph.h"
#include "ops/support/error.h"
#include "tests/codegen/kernels/cases.h"
#include "tests/codegen/kernels/sampling.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

using namespace codegen;

ToolResult assemble(const std::string& ptx, const Target& target) {
  // CUDA 13 has no sm_70, whose PTX any later model takes.
  const std::string processor = target.processor == "sm_70" ? "sm_75" : target.processor;
  const auto result = runTool({SMALTI_PTXAS, "-v", "-arch", processor}, ptx, ".ptx");
  if (!result) internalError("cannot run {}", SMALTI_PTXAS);
  return *result;
}

/// The C75xx notes say that wgmma was serialised, that a wait or a fence was injected, or that
/// setmaxnreg was ignored.
bool isClean(const ToolResult& assembly) {
  const auto says = [&](const char* text) { return assembly.log.find(text) != std::string::npos; };
  return assembly.succeeded && says(" 0 bytes spill stores, 0 bytes spill loads") &&
         !says("(C75") && !says("serialized");
}

struct Build {
  std::string name;
  const char* target;
  ElementType precision;
  size_t candidates;
  /// If given, the code must have this, and of the large cases only two are built.
  const char* instruction = nullptr;
};

class AssemblyTest : public testing::Test {
 public:
  AssemblyTest(Build build, const Case& tested) : build_(std::move(build)), case_(tested) {}

  void TestBody() override {
    Target target = namedTarget(build_.target);
    target.tensorFloat32 = build_.name.ends_with("tf32");
    target.tma |= build_.name.ends_with("tma");
    const engine::FusedModel fused = engine::lowerGraph(case_.graph(), target, build_.precision);
    ASSERT_FALSE(fused.kernels.empty());
    for (const Kernel& kernel : fused.kernels) {
      const Candidates choices = candidates(kernel, target, case_.sizes.front());
      check(choices.front()(), kernel, target);
      for (const size_t choice :
           furtherCandidates(toString(kernel), choices.size(), build_.candidates)) {
        check(choices[choice](), kernel, target);
      }
    }
    if (build_.instruction) {
      EXPECT_TRUE(code_.find(build_.instruction) != code_.npos);
    }
  }

 private:
  void check(const Program& program, const Kernel& kernel, const Target& target) {
    if (!checked_.insert(identityOf(program)).second) return;
    SCOPED_TRACE(program.name + " of " + kernel.origins.front());
    const std::string text = compile(program, target, CodeForm::Assembly);
    code_ += text;
    if (target.architecture == Architecture::Nvidia) {
      const ToolResult assembly = assemble(text, target);
      EXPECT_TRUE(isClean(assembly)) << assembly.log;
      return;
    }
    EXPECT_TRUE(text.find(".private_segment_fixed_size: 0\n") != text.npos) << "it spills";
    EXPECT_TRUE(text.find("hidden_") == text.npos) << "it has hidden arguments";
    // A shared object (type 3) for HSA (64), with version 5's ABI (3).
    const std::string object = compile(program, target);
    EXPECT_EQ(object.substr(0, 9), "\177ELF\2\1\1\100\3");
    EXPECT_EQ(object.at(16), 3);
    EXPECT_TRUE(object.find(program.name + ".kd") != object.npos);
  }

  Build build_;
  const Case& case_;
  std::set<std::string> checked_;
  std::string code_;
};

TEST(AssemblerFaults, NoMinimumHasANegatedOperand) {
  const Target target = namedTarget("sm_90a");
  for (const int bits : {16, 32}) {
    const Graph graph =
        modelOf(fmt::format(R"((int{0}[64] a, int{0}[64] b, int{0}[64] c) => (int{0}[] y)
        {{ p = Neg(a) q = Neg(b) y = Min(p, q, c) }})",
                            bits));
    const Kernel kernel = engine::lowerGraph(graph, target, ElementType::Float32).kernels.at(0);
    const std::string ptx =
        compile(candidates(kernel, target, {}).front()(), target, CodeForm::Assembly);
    EXPECT_THAT(ptx, testing::HasSubstr(fmt::format("min.s{}", bits)));
    EXPECT_THAT(ptx, testing::Not(testing::HasSubstr("neg.s")));
    EXPECT_TRUE(isClean(assemble(ptx, target)));
  }
}

void add(const Build& build, const Case& tested) {
  testing::RegisterTest(build.name.c_str(), tested.name.c_str(), nullptr, nullptr, __FILE__,
                        __LINE__, [build, &tested] { return new AssemblyTest(build, tested); });
}

const bool registered = [] {
  using enum ElementType;
  const Build builds[] = {
      {"ptxas_sm90a_fp16", "sm_90a", Float16, 2},
      {"ptxas_sm80_fp16", "sm_80", Float16, 1},
      {"ptxas_sm80_fp32", "sm_80", Float32, 1},
      {"ptxas_sm70_fp16", "sm_70", Float16, 1, "fma.rn"},
      {"ptxas_sm75_fp16", "sm_75", Float16, 1, "m16n8k8"},
      {"ptxas_sm86_bf16", "sm_86", BFloat16, 1, "m16n8k16"},
      {"ptxas_sm87_fp16", "sm_87", Float16, 1, "m16n8k16"},
      {"ptxas_sm89_fp16", "sm_89", Float16, 1, "m16n8k16"},
      {"ptxas_sm100_fp16", "sm_100", Float16, 1, "m16n8k16"},
      {"ptxas_sm120_fp16", "sm_120", Float16, 1, "m16n8k16"},
      {"ptxas_sm120_tma", "sm_120", Float16, 1, "cp.async.bulk.tensor"},
      {"link_gfx90a_fp32", "gfx90a", Float32, 1, "v_mfma_f32_16x16x"},
      {"link_gfx942_fp16", "gfx942", Float16, 1, "v_mfma_f32_16x16x16"},
      {"link_gfx950_bf16", "gfx950", BFloat16, 1, "v_mfma_f32_16x16x16"},
      {"link_gfx1100_fp16", "gfx1100", Float16, 1, "v_wmma_f32_16x16x16"},
      {"link_gfx1151_bf16", "gfx1151", BFloat16, 1, "v_wmma_f32_16x16x16"},
      {"link_gfx1201_fp16", "gfx1201", Float16, 1, "v_wmma_f32_16x16x16"},
  };
  for (const Build& build : builds) {
    for (const Case& tested : largeCases()) {
      if (build.instruction && tested.name != "matmul" && tested.name != "causal_attention")
        continue;
      add(build, tested);
    }
  }
  // The rows of the table of matrix instructions that those leave out.
  const std::pair<Build, std::string_view> rows[] = {
      {{"ptxas_sm75", "sm_75", Float32, 1, "m8n8k16.row.col.s32.u8"}, "int8_zero_points"},
      {{"ptxas_sm80", "sm_80", Float32, 1, "m16n8k32.row.col.s32.u8"}, "int8_zero_points"},
      {{"link_gfx90a", "gfx90a", Float32, 1, "v_mfma_i32_16x16x16i8"}, "int8_zero_points"},
      {{"link_gfx942", "gfx942", Float32, 1, "v_mfma_i32_16x16x32_i8"}, "int8_zero_points"},
      {{"link_gfx1100", "gfx1100", Float32, 1, "v_wmma_i32_16x16x16_iu8"}, "int8_zero_points"},
      {{"link_gfx1201", "gfx1201", Float32, 1, "v_wmma_i32_16x16x16_iu8"}, "int8_zero_points"},
      {{"ptxas_sm80", "sm_80", Float32, 1, "m8n8k4.row.col.f64"}, "matmul_float64"},
      {{"ptxas_sm90a", "sm_90a", Float32, 1, "m16n8k8.row.col.f64"}, "matmul_float64"},
      {{"ptxas_sm90a_tf32", "sm_90a", Float32, 1, "k8.f32.tf32.tf32"}, "matmul_gelu"},
      {{"link_gfx942", "gfx942", Float32, 1, "v_mfma_f64_16x16x4"}, "matmul_float64"},
      {{"link_gfx942", "gfx942", Float32, 1, "v_mfma_f32_16x16x4"}, "matmul_odd"},
  };
  for (const auto& [build, name] : rows) {
    add(build, *std::ranges::find(smallCases(), name, &Case::name));
  }
  return true;
}();

// Its results are checked only where the tests run on AVX-512.
TEST(Avx512, StoresALoneByteAsAByte) {
  const Target target = namedTarget("sapphirerapids");
  const Case& tested = *std::ranges::find(smallCases(), "int8_lone_channel", &Case::name);
  const engine::FusedModel fused = engine::lowerGraph(tested.graph(), target, ElementType::Float32);
  const Kernel& first = *std::ranges::find_if(fused.kernels, [](const Kernel& kernel) {
    return std::holds_alternative<Conv>(kernel.mainStage().anchor);
  });
  const std::string code = compile(candidates(first, target, {})[0](), target, CodeForm::Assembly);
  EXPECT_THAT(code, testing::ContainsRegex("vpmovdb\t%zmm[0-9]+, [^{\n]*\\) [{]%k"));
  EXPECT_THAT(code,
              testing::Not(testing::ContainsRegex("vmov(ss|d)\t%xmm[0-9]+, [-0-9]*\\(%r[^s]")));
}

TEST(Ptxas, TouchingAnAccumulatorInFlightIsCaught) {
  const auto kernelWith = [](std::string_view inFlight) {
    return fmt::format(R"(.version 8.0
      .target sm_90a
      .address_size 64
      .entry product(.param .u64 output, .param .u64 descriptor) {{
        .reg .f32 d<4>;
        .reg .u64 a, b;
        ld.param.u64 a, [output];
        ld.param.u64 b, [descriptor];
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{d0, d1, d2, d3}}, b, b, 0, 1, 1, 0, 0;
        {}
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{d0, d1, d2, d3}}, b, b, 1, 1, 1, 0, 0;
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;
        st.global.v4.f32 [a], {{d0, d1, d2, d3}};
      }})",
                       inFlight);
  };
  const Target target = namedTarget("sm_90a");
  EXPECT_TRUE(isClean(assemble(kernelWith(""), target)));
  const ToolResult touched = assemble(kernelWith("add.f32 d0, d0, d1;"), target);
  EXPECT_TRUE(touched.succeeded && !isClean(touched)) << touched.log;
}

}  // namespace
}  // namespace smalti::internal::tests
