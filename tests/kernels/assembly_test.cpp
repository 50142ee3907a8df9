// Assembles the main templates with ptxas, which reports ruinous code only in its verbose log.

#include <fcntl.h>
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "codegen/compile.h"
#include "codegen/generate.h"
#include "engine/fusion/lower_graph.h"
#include "ops/error.h"
#include "tests/kernels/cases.h"
#include "tests/kernels/sampling.h"
#include "tests/support/models.h"

namespace smalti::tests {
namespace {

using namespace codegen;

struct Assembly {
  bool succeeded;
  std::string log;
};

Assembly assemble(const std::string& ptx, const Target& target) {
  const std::string stem = fmt::format("{}smalti-ptxas-{}", testing::TempDir(), getpid());
  const std::string source = stem + ".ptx";
  const std::string log = stem + ".log";
  std::ofstream(source) << ptx;

  const char* arguments[] = {SMALTI_PTXAS, "-v",        "-arch",        target.processor.c_str(),
                             "-o",         "/dev/null", source.c_str(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(),
                                   O_WRONLY | O_CREAT | O_TRUNC, 0600);
  pid_t child = 0;
  const int error =
      posix_spawn(&child, arguments[0], &actions, nullptr, const_cast<char**>(arguments), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  if (error != 0 || waitpid(child, &status, 0) != child)
    internalError("cannot run {}", arguments[0]);

  std::ostringstream text;
  text << std::ifstream(log).rdbuf();
  std::filesystem::remove(source);
  std::filesystem::remove(log);
  return {status == 0, text.str()};
}

/// The C75xx notes say that wgmma was serialised, that a wait or a fence was injected, or that
/// setmaxnreg was ignored.
bool isClean(const Assembly& assembly) {
  const auto says = [&](const char* text) { return assembly.log.find(text) != std::string::npos; };
  return assembly.succeeded && says(" 0 bytes spill stores, 0 bytes spill loads") &&
         !says("(C75") && !says("serialized");
}

struct Build {
  std::string name;
  const char* target;
  ElementType precision;
  size_t candidates;
};

class AssemblyTest : public testing::Test {
 public:
  AssemblyTest(Build build, const Case& tested) : build_(std::move(build)), case_(tested) {}

  void TestBody() override {
    const Target target = namedTarget(build_.target);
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
  }

 private:
  void check(const Program& program, const Kernel& kernel, const Target& target) {
    if (!checked_.insert(toString(program)).second) return;
    const Assembly assembly = assemble(compile(program, target, CodeForm::Assembly), target);
    EXPECT_TRUE(isClean(assembly)) << program.name << " of " << kernel.origins.front() << ":\n"
                                   << assembly.log;
  }

  Build build_;
  const Case& case_;
  std::set<std::string> checked_;
};

const bool registered = [] {
  for (const Build& build : {Build{"ptxas_sm90a_fp16", "sm_90a", ElementType::Float16, 2},
                             Build{"ptxas_sm80_fp32", "sm_80", ElementType::Float32, 1}}) {
    for (const Case& tested : largeCases()) {
      testing::RegisterTest(build.name.c_str(), tested.name.c_str(), nullptr, nullptr, __FILE__,
                            __LINE__, [build, &tested] { return new AssemblyTest(build, tested); });
    }
  }
  return true;
}();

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
  const Assembly touched = assemble(kernelWith("add.f32 d0, d0, d1;"), target);
  EXPECT_TRUE(touched.succeeded && !isClean(touched)) << touched.log;
}

}  // namespace
}  // namespace smalti::tests
