// Finding NVIDIA's GPUs, passing over those that cannot be used, and forks.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "engine/devices/common/gpus.h"
#include "engine/devices/cuda/nvml.h"
#include "engine/devices/open_device.h"
#include "engine/tools/tools.h"
#include "fake_driver.h"
#include "ops/support/error.h"
#include "tests/support/child_process.h"
#include "tests/support/graph_runner.h"
#include "tests/support/models.h"

namespace smalti::internal::engine {
namespace {

using namespace tests;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

constexpr std::string_view negation = "(float[64] x) => (float[] y) { y = Neg(x) }";

class CudaListing : public testing::Test {
 protected:
  void SetUp() override {
    setenv("SMALTI_CACHE_DIR", "/dev/null", 1);
    unsetenv("CUDA_VISIBLE_DEVICES");
    unsetenv("CUDA_DEVICE_ORDER");
    driver_ = {};
  }
  void TearDown() override { EXPECT_EQ(driver_.liveHandles, 0); }

  /// The device that "auto" takes for a model, and why.
  static std::string choice() {
    const std::string heading = R"(<ir_version: 10, opset_import: ["" : 20]> model )";
    Source source{importers::OnnxModel::fromText(heading + std::string(negation)),
                  {},
                  {},
                  openDevice("auto", 1)};
    const std::string reason = settleDevice(source, 1);
    return source.device->name() + ": " + reason;
  }

  /// For each ordinal, the names of the cards that it may be.
  static std::vector<std::string> namesUnder(const char* visible) {
    setenv("CUDA_VISIBLE_DEVICES", visible, 1);
    const auto ordinals = cuda::visibleCards();
    std::vector<std::string> names;
    for (const std::vector<cuda::Card>& cards : ordinals.value()) {
      std::string& name = names.emplace_back();
      for (const cuda::Card& card : cards) name += card.name;
    }
    return names;
  }

  FakeDriver& driver_ = fakeDriver();
};

TEST_F(CudaListing, LeavesCudaToChildren) {
  inNewProcess([&] {
    const auto listed = listGpus(false);
    ASSERT_EQ(listed.at(0).first, "cuda:0");
    EXPECT_EQ(listed[0].second.description, "H100, sm_90, CUDA 13.0");
    EXPECT_EQ(listed[0].second.obstacle, "");
    EXPECT_FALSE(fakeDriverHasStarted());
    inForkedChild([] { EXPECT_EQ(openDevice("auto", 1)->name(), "cuda:0"); });

    cuInit(0);  // As another library might
    EXPECT_THAT(listGpus(false).at(0).second.description, HasSubstr("132 SMs"));
  });
}

TEST_F(CudaListing, NvmlNumbersCardsAsCudaDoes) {
  driver_.cards = {
      {"A", "GPU-aa1", 86}, {"X", "GPU-ff", 86, false}, {"B", "GPU-bb", 61}, {"A", "GPU-aa2", 86}};
  EXPECT_EQ(cuda::visibleCards().value().size(), 3);
  EXPECT_THAT(namesUnder("2,0"), ElementsAre("AB", "AB"));
  EXPECT_THAT(namesUnder("GPU-b,GPU-aa2"), ElementsAre("B", "A"));
  EXPECT_THAT(namesUnder("MIG-1234"), ElementsAre("AB"));
  for (const char* none : {"", "-1", "3", "none", "GPU-aa"})
    EXPECT_THAT(namesUnder(none), IsEmpty()) << none;
  setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", 1);
  EXPECT_THAT(namesUnder("1, 2,-1,0"), ElementsAre("B", "A"));
}

TEST_F(CudaListing, AutoPassesOverAnOldCard) {
  inNewProcess([&] {
    driver_.cards[0].capability = 61;
    for (const bool mayStartCuda : {false, true})
      EXPECT_THAT(listGpus(mayStartCuda).at(0).second.obstacle, HasSubstr("6.1 is too old"));
    EXPECT_THAT(choice(), HasSubstr("cpu: cuda:0 cannot be used: NVIDIA compute capability 6.1"));
    EXPECT_THAT([] { openDevice("cuda", 1); }, ThrowsMessage<Error>(HasSubstr("6.1 is too old")));
    driver_.cards.push_back({"A100", "GPU-2", 80});
    EXPECT_EQ(openDevice("auto", 1)->name(), "cuda:1");
  });
}

TEST_F(CudaListing, AutoPassesOverADriverThatFails) {
  inNewProcess([&] {
    driver_.startResult = CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
    EXPECT_THAT(choice(), HasSubstr("cpu: cuda:0 cannot be used: the NVIDIA driver did not start"));
    for (const bool mayStartCuda : {false, true})
      EXPECT_THAT(listGpus(mayStartCuda).at(0).second.obstacle, HasSubstr("error 803"));
    EXPECT_THAT([] { openDevice("cuda", 1); }, ThrowsMessage<Error>(HasSubstr("error 803")));
  });
}

TEST_F(CudaListing, AutoPassesOverACardWithNoRoomForAContext) {
  driver_.memoryIsFull = true;
  EXPECT_THAT(choice(), HasSubstr("cpu: cuda:0 cannot be used: cuDevicePrimaryCtxRetain"));
}

TEST_F(CudaListing, AChildIsToldThatAnotherLibraryStartedCuda) {
  inNewProcess([] {
    cuInit(0);
    inForkedChild(
        [] { EXPECT_THAT(choice(), HasSubstr("forked from one that had started CUDA")); });
  });
}

TEST_F(CudaListing, AChildRefusesItsParentsSessionAndLeavesItsHandlesAlone) {
  auto runner = std::make_unique<Runner>(loadModel(modelOf(negation), openCuda(0)));
  const Tensor x(ElementType::Float32, {64}), y(ElementType::Float32, {64});
  const auto run = [&] {
    runner->run(std::array{TensorView{x.type(), x.shape(), x.data()}},
                std::array{TensorView{y.type(), y.shape(), y.data()}});
  };
  run();
  inForkedChild([&] {
    const int handles = driver_.liveHandles;
    const auto refusal = ThrowsMessage<Error>(HasSubstr("before this process was forked"));
    EXPECT_THAT(run, refusal);
    EXPECT_THAT([] { openCuda(0); }, refusal);
    EXPECT_THAT(choice(), HasSubstr("cpu: cuda:0 cannot be used: CUDA was started before"));
    runner.reset();
    EXPECT_EQ(driver_.liveHandles, handles);
  });
  run();
}

}  // namespace
}  // namespace smalti::internal::engine
