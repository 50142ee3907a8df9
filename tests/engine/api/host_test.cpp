// The host's allocator, threads and logger, and what it can make Smalti give back.

#include <gmock/gmock.h>
#include <smalti/saved.h>

#include <cstring>
#include <mutex>
#include <thread>

#include "../../support/temporary_folder.h"
#include "host_models.h"

namespace smalti {
namespace {

namespace fs = std::filesystem;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Key;
using testing::Pair;

constexpr int64_t width = 1024, weightBytes = 4 * width * width;

/// Each test starts with an empty disk cache, and ends with the defaults restored.
class Host : public internal::tests::InTemporaryFolder {
 protected:
  void SetUp() override {
    InTemporaryFolder::SetUp();
    if (const char* cache = getenv("SMALTI_CACHE_DIR")) cache_ = cache;
    setenv("SMALTI_CACHE_DIR", (folder / "cache").c_str(), 1);
  }
  void TearDown() override {
    setAllocator({});
    setThreadStarter({});
    setLogger({});
    cache_ ? setenv("SMALTI_CACHE_DIR", cache_->c_str(), 1) : unsetenv("SMALTI_CACHE_DIR");
    InTemporaryFolder::TearDown();
  }

  /// Two products with a matrix of ones, which is in a file beside it. The state adds up the
  /// inputs.
  fs::path writeModel() const {
    const Tensor ones = filled({width, width}, 1);
    write("w.bin", {static_cast<const char*>(ones.data()), weightBytes});
    return write("model.onnxtxt", R"(<ir_version: 9, opset_import: ["" : 20]>
      model (float[n,1024] x, float[1,1] total) => (float[n,1024] y, float[1,1] next)
      <float[1024,1024] w = ["location": "w.bin"]> {
        a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, w)  y = Add(c, total)
        top = ReduceMax(x)  next = Add(total, top) })");
  }
  static Options optionsFor(int threads, const std::string& device = "cpu") {
    return {.device = device, .threads = threads, .state = {{"total", "next"}}};
  }
  /// What the state was, if the products are right.
  static double runOnOnes(Session& session, int64_t rows) {
    return session.run({filled({rows, width}, 1)})[0].at(rows * width - 1) - width * width;
  }

 private:
  std::optional<std::string> cache_;
};

/// It gives dirty memory, and checks that each block comes back as it went.
class Ledger {
 public:
  Ledger() { setAllocator(allocator()); }

  int64_t bytes() const {
    const std::scoped_lock lock(books_->mutex);
    int64_t total = 0;
    for (const auto& [memory, request] : books_->blocks) total += request.first;
    return total;
  }
  bool gave(const Tensor& tensor) const {
    const std::scoped_lock lock(books_->mutex);
    return books_->blocks.contains(tensor.data());
  }
  /// After so many more, it returns null.
  void allow(int64_t count) const { books_->allowed = count; }

 private:
  struct Books {
    std::mutex mutex;
    std::map<void*, std::pair<size_t, size_t>> blocks;
    std::atomic<int64_t> allowed = INT64_MAX;
  };

  Allocator allocator() const {
    return {[books = books_](size_t bytes, size_t alignment) -> void* {
              if (books->allowed-- <= 0) return nullptr;
              void* memory = operator new(bytes, std::align_val_t{alignment});
              const std::scoped_lock lock(books->mutex);
              books->blocks[memory] = {bytes, alignment};
              return std::memset(memory, 0xFF, bytes);
            },
            [books = books_](void* memory, size_t bytes, size_t alignment) {
              const std::scoped_lock lock(books->mutex);
              const auto block = books->blocks.extract(memory);
              EXPECT_TRUE(block && block.mapped() == std::pair(bytes, alignment));
              operator delete(memory, std::align_val_t{alignment});
            }};
  }

  std::shared_ptr<Books> books_ = std::make_shared<Books>();
};

TEST_F(Host, ItsAllocatorHoldsWeightsArenasAndTensorsAndGetsThemAllBack) {
  const fs::path engine = folder / "model.smalti", onnx = writeModel();
  Options options = optionsFor(2);
  options.shapes = {{"x", {256, width}}};
  buildEngine(onnx, engine, options);
  for (const fs::path& path : {engine, onnx}) {
    SCOPED_TRACE(path);
    fs::remove_all(folder / "cache");
    const Ledger ledger;
    {
      const Model model = Model::load(path, options);
      const int64_t loaded = ledger.bytes();
      EXPECT_GE(loaded, weightBytes);
      Session session(model);
      EXPECT_EQ(runOnOnes(session, 256), 0);
      EXPECT_GE(ledger.bytes() - loaded, 2 * 256 * width * 4) << "the arena and a result";
      const Tensor zeros(ElementType::Float32, {3});
      EXPECT_TRUE(ledger.gave(zeros));
      EXPECT_EQ(floatsOf(zeros), Floats(3, 0));
      EXPECT_TRUE(ledger.gave(model.allocate(ElementType::Int8, {0})));
    }
    EXPECT_EQ(ledger.bytes(), 0);
  }
}

TEST_F(Host, MemoryGoesBackToTheAllocatorThatGaveIt) {
  std::vector<Tensor> tensors{filled({1}, 0)};
  const Ledger first;
  tensors.push_back(filled({10}, 0));
  const Ledger second;
  tensors.push_back(filled({100}, 0));
  setAllocator({});
  tensors.push_back(filled({1000}, 0));
  EXPECT_EQ(std::pair(first.bytes(), second.bytes()), (std::pair<int64_t, int64_t>(40, 400)));
  tensors.clear();
  EXPECT_EQ(first.bytes() + second.bytes(), 0);
}

TEST_F(Host, AnAllocatorThatMisbehavesGetsAnError) {
  const auto refusal = [](const Allocator& allocator, ErrorKind kind) {
    return errorOf(
        [&] {
          setAllocator(allocator);
          filled({2}, 0);
        },
        kind);
  };
  alignas(64) static char room[128];
  const auto none = [](size_t, size_t) { return nullptr; };
  const auto throws = [](size_t, size_t) -> void* { throw std::runtime_error("over budget"); };
  const auto crooked = [](size_t, size_t) { return room + 4; };
  const auto complains = [](void*, size_t, size_t) { throw std::runtime_error("not mine"); };
  EXPECT_EQ(refusal({none, complains}, ErrorKind::Internal),
            "out of memory: cannot allocate 8 bytes");
  EXPECT_EQ(refusal({throws, complains}, ErrorKind::Internal),
            "the host's allocator refused 8 bytes: over budget");
  EXPECT_THAT(refusal({crooked, complains}, ErrorKind::InvalidInput),
              HasSubstr("not aligned to 64"));
  EXPECT_EQ(refusal({none, nullptr}, ErrorKind::InvalidInput),
            "an allocator needs both allocate and deallocate");
}

TEST_F(Host, ARunMayRunOutOfMemoryAtAnyPoint) {
  const Model model = tripCounterOn("cpu");
  const std::vector<Tensor> trips{countOf(20)}, y{filled({1}, 0)};
  Session session(model);
  session.run(trips, y);
  const Ledger ledger;
  int refusals = 0;
  for (;; ++refusals) {
    session.releaseMemory();
    ledger.allow(refusals);
    const std::string error = errorOf([&] { session.run(trips, y); }, ErrorKind::Internal);
    if (error == "no error") break;
    ASSERT_THAT(error, HasSubstr("out of memory"));
  }
  EXPECT_GT(refusals, 3);
  EXPECT_EQ(floatsOf(y[0]), Floats{-40});
}

TEST_F(Host, ReleasingLeavesTheStatesAndLittleElse) {
  const fs::path path = writeModel();
  for (const int threads : {1, 2}) {
    SCOPED_TRACE(threads);
    const Ledger ledger;
    const Model model = Model::load(path, optionsFor(threads));
    Session session(model);
    for (const int64_t rows : {300, 5}) session.outputShapes({filled({rows, width}, 1)});
    const int64_t compiled = ledger.bytes();
    for (int round = 0; round < 2; ++round) {
      EXPECT_EQ(runOnOnes(session, 300), 2 * round);
      session.submit({filled({5, width}, 1)}, {filled({5, width}, 0)});
      session.finish();
      EXPECT_GT(ledger.bytes(), compiled + 2 * 300 * width * 4);
      session.releaseMemory();
      EXPECT_LE(ledger.bytes(), compiled + 256) << "the state";
    }
  }
}

TEST_F(Host, ReleasingKeepsWhatTheCallerHoldsAndWhatIsYetToBeReported) {
  for (const std::string& device : cpuAndGpu()) {
    SCOPED_TRACE(device);
    Session counter(tripCounterOn(device));
    const Tensor kept = counter.run({countOf(30)})[0], y = filled({1}, 0);
    counter.submit({countOf(10)}, {y});
    counter.releaseMemory();
    EXPECT_EQ(floatsOf(y), Floats{-40});
    EXPECT_EQ(floatsOf(counter.run({countOf(20)})[0]), Floats{-60});
    EXPECT_EQ(floatsOf(kept), Floats{-30});

    Session cache(modelOn(device,
                          R"((float[1,n] x, float[1,p] past) => (float[1,t] present, float y) {
        present = Concat<axis = 1>(past, x)  y = ReduceSum<keepdims = 0>(present) })",
                          {.state = {{"past", "present"}}}));
    for (int step = 1; step <= 4; ++step) {
      EXPECT_EQ(cache.run({filled({1, 1}, 2)})[0].at(0), 2 * step);
      cache.releaseMemory();
    }

    Session lookUp(modelOn(device, "(int64 i, float[2] x) => (float y) { y = Gather(x, i) }"));
    lookUp.submit({countOf(5), filled({2}, 0)}, {filled({}, 0)});
    lookUp.releaseMemory();
    EXPECT_THAT(errorOf([&] { lookUp.finish(); }), HasSubstr("out of range"));
  }
}

/// It provides every thread, and counts them.
class HostThreads : public Host {
 protected:
  void SetUp() override {
    Host::SetUp();
    setThreadStarter([this](std::string_view name, std::function<void()> work) {
      const std::scoped_lock lock(mutex_);
      ++started_[std::string(name)];
      threads_.emplace_back([work = std::move(work)] {
        pthread_setname_np(pthread_self(), "the host's");
        work();
      });
    });
  }

  /// Since the last call, by name.
  std::map<std::string, int> started() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(started_, {});
  }
  static bool hasCoresToShare() {
    cpu_set_t mask;
    return sched_getaffinity(0, sizeof mask, &mask) == 0 && CPU_COUNT(&mask) > 1 &&
           listDevices(false)[0].description.find(", 1 cores") == std::string::npos;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, int> started_;
  std::vector<std::jthread> threads_;
};

TEST_F(HostThreads, DoAllTheWork) {
  Options options = optionsFor(2);
  options.compileInBackground = true;
  const Model model = Model::load(writeModel(), options);
  Session session(model);
  const Tensor y = filled({200, width}, 0);
  session.wait(session.submit({filled({200, width}, 1)}, {y}));
  EXPECT_EQ(y.at(0), width * width);
  model.awaitCompilation();

  const std::map<std::string, int> threads = started();
  EXPECT_THAT(threads, testing::IsSupersetOf({Pair("smalti-run", 1), Pair("smalti-submit", 1),
                                              Pair("smalti-compile", 1)}));
  if (hasCoresToShare()) {
    EXPECT_THAT(threads, Contains(Key("smalti-helper")));
  }
  for (const fs::directory_entry& task : fs::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    EXPECT_FALSE(name.starts_with("smalti-")) << name;
  }
}

TEST_F(HostThreads, AreNotWantedWithOneThread) {
  const fs::path path = writeModel(), engine = folder / "model.smalti";
  for (const std::string& device : cpuAndGpu()) {
    SCOPED_TRACE(device);
    const Options options = optionsFor(1, device);
    Options bounded = options;
    bounded.shapes = {{"x", {2000, width}}};
    buildEngine(path, engine, bounded);
    fs::remove_all(folder / "cache");
    for (const fs::path& file : {path, path, engine}) {  // Compiled, cached and saved
      Session session(Model::load(file, options));
      EXPECT_EQ(runOnOnes(session, 2000), 0);
      session.writeState("total", session.readState("total"));
    }
    bounded.state.clear();
    planModel(path, bounded, {});
    EXPECT_THAT(started(), IsEmpty());
  }
}

TEST_F(HostThreads, WorkAloneWhereOneThreadIsAskedToWorkApart) {
  Options options = optionsFor(1);
  options.compileInBackground = true;
  const Model model = Model::load(writeModel(), options);
  Session session(model);
  const Tensor y = filled({200, width}, 0);
  session.wait(session.submit({filled({200, width}, 1)}, {y}));
  model.awaitCompilation();
  EXPECT_EQ(y.at(0), width * width);
  EXPECT_THAT(started(), testing::ElementsAre(Pair("smalti-compile", 1), Pair("smalti-submit", 1)));
}

TEST_F(HostThreads, ThatDoNotComeFailOnlyTheCallThatNeededThem) {
  Session session(Model::load(writeModel(), optionsFor(2)));
  const std::vector<Tensor> x{filled({200, width}, 1)}, y{filled({200, width}, 0)};
  session.outputShapes(x);
  std::jthread late;
  const std::pair<ThreadStarter, std::string> starters[] = {
      {[](auto, const auto&) { throw std::runtime_error("no more"); }, "no more"},
      {[](auto, const auto&) { throw 7; }, ""},
      {[](auto, const auto&) {}, "did not give the work to another thread"},
      {[](auto, const auto& work) { work(); }, "did not give the work to another thread"},
      {[&](auto, const auto& work) {
         late = std::jthread(work);
         throw std::runtime_error("second thoughts");
       },
       "second thoughts"}};
  for (const auto& [starter, reason] : starters) {
    setThreadStarter(starter);
    EXPECT_THAT(errorOf([&] { session.run(x, y); }, ErrorKind::Internal),
                AllOf(HasSubstr("cannot start thread smalti-run"), HasSubstr(reason)));
    EXPECT_THAT(errorOf([&] { session.submit(x, y); }, ErrorKind::Internal),
                AllOf(HasSubstr("cannot start thread smalti-submit"), HasSubstr(reason)));
  }
  setThreadStarter({});
  session.wait(session.submit(x, y));
  EXPECT_EQ(y[0].at(0), width * width);
}

TEST_F(HostThreads, ThatAreSlowToComeAreNotWaitedFor) {
  std::vector<std::function<void()>> queued;
  setThreadStarter([&](auto, const auto& work) { queued.push_back(work); });
  {
    Session session(Model::load(writeModel(), optionsFor(2)));
    EXPECT_EQ(runOnOnes(session, 200), 0);
  }
  EXPECT_FALSE(queued.empty());
  for (const auto& work : queued) work();  // There is none left, so it returns
}

class HostLog : public Host {
 protected:
  void listen(LogLevel least) {
    setLogger(
        [this](LogLevel level, const std::string& message) {
          const std::scoped_lock lock(mutex_);
          lines.emplace_back(level, message);
        },
        least);
  }
  /// It warns, and starts a thread.
  void work(Options options = {}) {
    const ModelFile file;
    const fs::path path = file.write("(float[1] x) => (float[1] y) { y = Neg(x) }");
    Session session(Model::load(path));
    session.wait(session.submit({filled({1}, 1)}, {filled({1}, 0)}, {}, [](const Error*) {}));
    options.precision = Precision::Float16;
    buildEngine(path, folder / "model.smalti", options, {.targets = {"x86-64-v3"}});
  }

  std::vector<std::pair<LogLevel, std::string>> lines;

 private:
  std::mutex mutex_;
};

TEST_F(HostLog, GetsTheLevelsThatItAsksFor) {
  const auto warning = Contains(Pair(LogLevel::Warning, HasSubstr("no target is a GPU")));
  const auto info = AllOf(Contains(Pair(LogLevel::Info, HasSubstr("the model runs on "))),
                          Contains(Pair(LogLevel::Info, HasSubstr(" kernels for "))));
  const auto debug = Contains(Pair(LogLevel::Debug, "starting thread smalti-submit"));
  listen(LogLevel::Debug);
  work();
  EXPECT_THAT(std::exchange(lines, {}), AllOf(warning, info, debug));
  listen(LogLevel::Info);
  work();
  EXPECT_THAT(std::exchange(lines, {}), AllOf(warning, info, testing::Not(debug)));
  setLogger({});
  work();
  EXPECT_THAT(lines, IsEmpty());
}

TEST_F(HostLog, AndOnWarningBothGetAWarningOnce) {
  listen(LogLevel::Warning);
  std::vector<std::string> warnings;
  work({.onWarning = [&](const std::string& message) { warnings.push_back(message); }});
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_THAT(lines, testing::ElementsAre(Pair(LogLevel::Warning, warnings[0])));
}

TEST_F(HostLog, MayThrow) {
  std::atomic<int> calls = 0;
  setLogger([&](LogLevel, const std::string&) { throw ++calls; }, LogLevel::Debug);
  work();
  EXPECT_GE(calls, 3);
}

}  // namespace
}  // namespace smalti
