// The kernels' cases on a real OpenCL driver, and the device as other drivers would describe it.
// Only one case in 24 runs, unless SMALTI_TEST_CANDIDATES is set.

#include "engine/devices/common/gpus.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>

#include "engine/devices/open_device.h"
#include "engine/devices/opencl/loader.h"
#include "engine/tools/tools.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/codegen/kernels/cases.h"
#include "tests/support/checked_run.h"
#include "tests/support/models.h"

namespace smalti::internal::engine {
namespace {

using namespace tests;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Stands between the engine and the driver, to answer for it and to count copies.
class OpenCl : public testing::Test {
 protected:
  void SetUp() override {
    const std::vector<FoundGpu> found = listOpenClDevices();
    if (found.empty() || !found[0].obstacle.empty())
      GTEST_SKIP() << "no OpenCL device takes SPIR-V";
    answers.clear();
    copies = 0;
    hooked().clGetDeviceInfo = [](cl_device_id device, cl_device_info property, size_t size,
                                  void* value, size_t* needed) {
      if (!answers.contains(property))
        return real().clGetDeviceInfo(device, property, size, value, needed);
      if (needed != nullptr) *needed = answers[property].size();
      if (value != nullptr) answers[property].copy(static_cast<char*>(value), size);
      return CL_SUCCESS;
    };
    hooked().clEnqueueWriteBuffer = [](auto... arguments) {
      ++copies;
      return real().clEnqueueWriteBuffer(arguments...);
    };
    hooked().clEnqueueReadBuffer = [](auto... arguments) {
      ++copies;
      return real().clEnqueueReadBuffer(arguments...);
    };
  }
  void TearDown() override { hooked() = real(); }

  template <class Number>
  static void answer(cl_device_info property, Number number) {
    answers[property].assign(reinterpret_cast<const char*>(&number), sizeof number);
  }

  static void check(const Graph& graph, const SymbolValues& sizes = {},
                    const char* device = "opencl", ElementType precision = ElementType::Float32) {
    const std::vector<Tensor> inputs = inputsFor(graph, sizes);
    const CheckedRun run = runAndCompare(graph, openDevice(device, 1), inputs,
                                         interpret(graph, inputs), {.precision = precision});
    EXPECT_EQ(run.failure, "") << run.programs;
  }

  /// Each machine takes other cases.
  static void checkCases(const char* device, ElementType precision, size_t first) {
    const bool all = std::getenv("SMALTI_TEST_CANDIDATES") != nullptr;
    for (size_t position = all ? 0 : first; position < smallCases().size();
         position += all ? 1 : 24) {
      const Case& tested = smallCases()[position];
      SCOPED_TRACE(tested.name);
      for (const SymbolValues& sizes : tested.sizes)
        check(tested.graph(), sizes, device, precision);
    }
  }

  static inline std::map<cl_device_info, std::string> answers;
  static inline std::atomic<int> copies;

 private:
  static const opencl::Loader& real() {
    static const opencl::Loader original = opencl::loader();
    return original;
  }
  static opencl::Loader& hooked() {
    real();
    return const_cast<opencl::Loader&>(opencl::loader());
  }
};

TEST_F(OpenCl, CasesInFloat32) { checkCases("opencl", ElementType::Float32, 0); }
TEST_F(OpenCl, CasesInFloat16AsSaved) { checkCases("opencl@spirv", ElementType::Float16, 4); }

TEST_F(OpenCl, CopiesOnlyIfItHasMemoryOfItsOwn) {
  const Graph graph = modelOf("(float[n,8] x, int64[5] at) => (float[] y) { y = Gather(x, at) }");
  for (const cl_bool shared : {CL_TRUE, CL_FALSE}) {
    answer(CL_DEVICE_HOST_UNIFIED_MEMORY, shared);
    std::vector<Tensor> inputs = inputsFor(graph, {{"n", 20'000}});
    copies = 0;
    EXPECT_EQ(difference(runGraph(graph, openOpenCl(0), inputs)[0], interpret(graph, inputs)[0], 0),
              "");
    EXPECT_EQ(copies == 0, shared == CL_TRUE);
    inputs[1].set(3, 20'000);
    EXPECT_THAT([&] { runGraph(graph, openOpenCl(0), inputs); },
                ThrowsMessage<Error>(HasSubstr("out of range")));
  }
}

TEST_F(OpenCl, KeepsToTheLargestAllocation) {
  const Graph graph = modelOf(
      "(float[n,64] x, float[64,64] A, float[64,64] B) => (float[] y) { a = MatMul(x, A)  y = "
      "MatMul(a, B) }");
  answer(CL_DEVICE_MAX_MEM_ALLOC_SIZE, cl_ulong{20'000});
  check(graph, {{"n", 3}});
  EXPECT_THAT([&] { runGraph(graph, openOpenCl(0), inputsFor(graph, {{"n", 100}})); },
              ThrowsMessage<Error>(HasSubstr("in one piece, and opencl:0 allows 20000")));
}

TEST_F(OpenCl, RefusesFloat64OnlyWhereTheModelHasIt) {
  answer(CL_DEVICE_DOUBLE_FP_CONFIG, cl_device_fp_config{0});
  check(modelOf("(float[99] x) => (float[] y) { s = Sin(x)  e = Exp(s)  y = Pow(e, x) }"));
  const Graph graph = modelOf("(double[9] x) => (double[] y) { y = Neg(x) }");
  EXPECT_THAT([&] { runGraph(graph, openOpenCl(0), inputsFor(graph)); },
              ThrowsMessage<Error>(HasSubstr("float64, which opencl:0 lacks")));
}

TEST_F(OpenCl, AutoTakesOnlyAGpuThatTakesSpirv) {
  if (listGpus(true)[0].first != "opencl:0") GTEST_SKIP() << "auto prefers another GPU";
  answer(CL_DEVICE_TYPE, cl_device_type{CL_DEVICE_TYPE_CPU});
  EXPECT_EQ(openDevice("auto", 1)->name(), "cpu");
  answer(CL_DEVICE_TYPE, cl_device_type{CL_DEVICE_TYPE_GPU});
  EXPECT_EQ(openDevice("auto", 1)->name(), "opencl:0");
  answers[CL_DEVICE_IL_VERSION] = "";
  EXPECT_EQ(openDevice("auto", 1)->name(), "cpu");
  EXPECT_THAT([] { openOpenCl(0); }, ThrowsMessage<Error>(HasSubstr("takes no SPIR-V")));
}

}  // namespace
}  // namespace smalti::internal::engine
