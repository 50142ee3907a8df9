#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <cfenv>
#include <fstream>
#include <latch>

#include "engine/devices/cpu/cpu_device.h"
#include "engine/devices/cpu/shared_pools.h"
#include "engine/support/stop.h"
#include "engine/tools/tools.h"
#include "tests/support/graph_runner.h"
#include "tests/support/models.h"

namespace smalti::internal::engine {
namespace {

namespace fs = std::filesystem;
using namespace tests;

std::optional<int> quotaOf(const std::map<std::string, std::string>& files) {
  const fs::path root = testing::TempDir() + "smalti-groups-" + std::to_string(getpid());
  for (const auto& [name, text] : files) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << "\n";
  }
  const std::optional<int> quota = quotaInCores(root);
  fs::remove_all(root);
  return quota;
}

TEST(Quota, IsTheTightestOfAGroupAndItsAncestors) {
  EXPECT_EQ(quotaOf({{"proc/self/cgroup", "0::/pods/a:b/c"},
                     {"sys/fs/cgroup/pods/cpu.max", "800000 100000"},
                     {"sys/fs/cgroup/pods/a:b/cpu.max", "350000 100000"},
                     {"sys/fs/cgroup/pods/a:b/c/cpu.max", "max 100000"}}),
            3);
}

TEST(Quota, IsReadAtTheTopOfAnOlderContainersHierarchy) {
  EXPECT_EQ(quotaOf({{"proc/self/cgroup", "5:cpuset:/docker/f\n4:cpu,cpuacct:/docker/f\n0::/"},
                     {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000"},
                     {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"}}),
            1);
}

TEST(Quota, MayBeAbsent) {
  EXPECT_EQ(quotaOf({}), std::nullopt);
  EXPECT_EQ(quotaOf({{"proc/self/cgroup", "1:cpu:/"},
                     {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1"},
                     {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"}}),
            std::nullopt);
}

TEST(SharedPools, WorkSideBySideWhileThereAreCores) {
  SharedPools pools(allowedProcessors(), 4);
  SharedPools::Turn first(pools, 2), second(pools, 2);
  EXPECT_NE(&first.shared(), &second.shared());
}

TEST(SharedPools, LetAStoppedRunLeaveTheLine) {
  SharedPools pools(allowedProcessors(), 2);
  {
    const SharedPools::Turn first(pools, 2);
    const std::stop_token never;
    const std::function<bool()> always = [] { return true; };
    const StopCheck check(never, StopCheck::Time::max(), always);
    EXPECT_THROW(SharedPools::Turn(pools, 2), Stopped);
  }
  EXPECT_EQ(SharedPools::Turn(pools, 2).shared().threads, 2);
}

TEST(SharedPools, NeverOutnumberTheCoresButForOneThatIsLargerThanAll) {
  constexpr int cores = 5;
  SharedPools pools(allowedProcessors(), cores);
  std::atomic<int> busy = 0;
  std::vector<std::jthread> sessions;
  for (const int threads : {2, 2, 3, 4, 7}) {
    sessions.emplace_back([&, threads] {
      for (int run = 0; run < 20; ++run) {
        SharedPools::Turn turn(pools, threads);
        EXPECT_LE(busy += threads, std::max(cores, threads));
        EXPECT_EQ(turn.shared().threads, threads);
        std::this_thread::yield();
        busy -= threads;
      }
    });
  }
}

TEST(SharedPools, AreSharedByThreadsOfOneAffinityAndStayWithinIt) {
  const std::shared_ptr<SharedPools> ours = SharedPools::ofThisThread();
  EXPECT_EQ(ours, SharedPools::ofThisThread());

  const Processors last{allowedProcessors().back()};
  std::shared_ptr<SharedPools> theirs;
  std::latch confined(1);
  std::thread loader([&] {
    confined.wait();
    EXPECT_EQ(availableCores(), 1);
    theirs = SharedPools::ofThisThread();
  });
  confine(loader, last);
  confined.count_down();
  loader.join();

  // The caller's task ends only once the worker has done the other.
  struct Meeting {
    std::latch both{2};
    Processors workers;
  } meeting;
  const ThreadPool::Body meet = [](const void* context, int thread, int64_t, int64_t) {
    auto& shared = *static_cast<Meeting*>(const_cast<void*>(context));
    if (thread > 0) shared.workers = allowedProcessors();
    shared.both.arrive_and_wait();
  };
  SharedPools::Turn(*theirs, 2).shared().pool.run(2, meet, &meeting);
  EXPECT_EQ(meeting.workers, last);
}

int threadsOfThisProcess() {
  return std::distance(fs::directory_iterator("/proc/self/task"), fs::directory_iterator());
}

TEST(CpuDevice, StartsThreadsOnlyForWorkThatRepaysThem) {
  const Graph graph =
      modelOf("(float[n,64] x, float[64,64] W) => (float[] y) { y = MatMul(x, W) }");
  const auto device = openCpu(11);
  runGraph(graph, device, inputsFor(graph, {{"n", 64}}));
  EXPECT_LT(threadsOfThisProcess(), 11);
  runGraph(graph, device, inputsFor(graph, {{"n", 2048}}));
  EXPECT_GE(threadsOfThisProcess(), 11);
}

TEST(CpuDevice, KeepsSubnormalsOnEveryThread) {
  const Graph graph = modelOf("(float[n] a, float[n] b) => (float[] y) { y = Add(a, b) }");
  const Tensor tiny(ElementType::Float32, {1 << 20});
  std::ranges::fill(tiny.as<float>(), 1e-40F);
  const Tensor y = runGraph(graph, openCpu(3), {tiny, tiny})[0];
  EXPECT_EQ(std::ranges::count(y.as<float>(), 2 * 1e-40F), 1 << 20);
}

TEST(CpuDevice, NeitherUsesNorChangesTheCallersFloatingPointMode) {
  const Graph graph = modelOf("(float[n] x) => (float[] y) { e = Exp(x)  y = Div(x, e) }");
  const std::vector<Tensor> inputs = inputsFor(graph, {{"n", 1 << 20}});
  const auto device = openCpu(3);
  Runner runner = runnerOf(graph, device);
  const Tensor nearest(ElementType::Float32, inputs[0].shape());
  const Tensor upward(ElementType::Float32, inputs[0].shape());
  const auto runInto = [&](const Tensor& output) {
    runner.run(std::array{viewOf(inputs[0])}, std::array{viewOf(output)});
  };
  runInto(nearest);
  std::feclearexcept(FE_ALL_EXCEPT);
  std::fesetround(FE_UPWARD);
  runInto(upward);
  const int raised = std::fetestexcept(FE_ALL_EXCEPT);
  volatile float one = 1;
  const volatile float sum = one + 1e-20F;
  std::fesetround(FE_TONEAREST);
  EXPECT_GT(sum, 1);
  EXPECT_EQ(raised, 0);
  EXPECT_EQ(difference(upward, nearest, 0), "");
}

}  // namespace
}  // namespace smalti::internal::engine
