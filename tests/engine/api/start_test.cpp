// What a later start, a saved engine and the background spare a run from compiling.

#include <gmock/gmock.h>
#include <smalti/overrides.h>
#include <smalti/saved.h>
#include <smalti/tools.h>

#include <numeric>
#include <thread>

#include "../../support/temporary_folder.h"
#include "small_models.h"

namespace smalti {
namespace {

namespace fs = std::filesystem;
using Inputs = std::vector<Tensor>;
using testing::HasSubstr;

constexpr int64_t width = 512;

Tensor counting(const Shape& shape, float first = 1) {
  const Tensor tensor(ElementType::Float32, shape);
  std::iota(tensor.as<float>().begin(), tensor.as<float>().end(), first);
  return tensor;
}

Tensor ones(const Shape& shape) {
  const Tensor tensor(ElementType::Float32, shape);
  std::ranges::fill(tensor.as<float>(), 1);
  return tensor;
}

/// A model, and the runs of one conversation with it at a size. All its numbers are whole.
struct Kind {
  const char* name;
  const char* text;
  std::function<std::vector<Inputs>(int64_t size)> runs;
  Options options;
  /// Limits with which an engine needs no samples.
  decltype(Options::shapes) shapes;
  int opset = 20;
};

std::ostream& operator<<(std::ostream& stream, const Kind& kind) { return stream << kind.name; }

const Kind kinds[] = {
    {"Plain",
     R"((float[n,512] x) => (float[n,512] y) <float[512,512] w = ["location": "w.bin"]> {
       y = MatMul(x, w) })",
     [](int64_t size) { return std::vector<Inputs>{{ones({size, width})}}; },
     {},
     {{"x", {{1, 300}, width}}}},
    {"ThreeDimensions",
     "(float[a,b,c] x) => (float[1,1,1] y) { y = ReduceMax(x) }",
     [](int64_t size) { return std::vector<Inputs>{{counting({2, size, 3})}}; },
     {},
     {{"x", {{1, 600}, {1, 600}, {1, 600}}}}},
    {"ShapeByValue",
     "(float[n,6] x, int64[2] s) => (float[a,b] y) { r = Reshape(x, s) y = Transpose(r) }",
     [](int64_t size) {
       return std::vector<Inputs>{{counting({size, 6}), tensorOf<int64_t>({2}, {-1, 3})}};
     }},
    {"EmptyInput", "(float[p] past, float[n] x) => (float[t] y) { y = Concat<axis = 0>(past, x) }",
     [](int64_t size) { return std::vector<Inputs>{{counting({0}), counting({size})}}; }},
    {"CountFromData", R"((float[n] x) => (float[m] y) <float three = {3}, int64[1] zero = {0}> {
       big = Greater(x, three)  where = NonZero(big)  places = Squeeze(where, zero)
       picked = Gather(x, places)  y = Mul(picked, three) })",
     [](int64_t size) { return std::vector<Inputs>{{counting({size})}}; }},
    {"SearchInThreeDimensions",
     "(float[a,b,c] x) => (float[3,m] y) { w = NonZero(x)  y = Cast<to = 1>(w) }",
     [](int64_t size) { return std::vector<Inputs>{{counting({4, size, 3})}}; },
     {},
     {{"x", {{2, 300}, {1, 300}, {2, 8}}}}},
    {"ScratchOfEveryDimension", R"((float[n,c,h,w] x) => (float[n,k] y) <int64[1] count = {100}> {
       flat = Flatten(x)  y, where = TopK(flat, count) })",
     [](int64_t size) { return std::vector<Inputs>{{counting({1, 3, 20, size})}}; }},
    {"Loop", R"((float[n] x, int64 trips) => (float[n] y) <float two = {2}> {
       y = Loop(trips, "", x) <body = g (int64 i, bool go, float[n] u) => (bool go, float[n] v) {
         v = Add(u, two) }> })",
     [](int64_t size) {
       return std::vector<Inputs>{{counting({size}), tensorOf<int64_t>({}, {3})}};
     }},
    {"Sequence", R"((float[n] x) => (float[m] y) {
       minus = Neg(x)  both = SequenceConstruct(x, minus)  y = ConcatFromSequence<axis = 0>(both)
       words = Cast<to = 8>(x) })",
     [](int64_t size) { return std::vector<Inputs>{{counting({size})}}; }},
    {"LimitedLoop",
     R"((float[n] x) => (float[n] y) <float most = {1000}, float one = {1}, bool yes = {1}> {
       y = Loop("", yes, x) <body = g (int64 i, bool go, float[n] u) => (bool more, float[n] v) {
         v = Add(u, one)  top = ReduceMax<keepdims = 0>(v)  more = Less(top, most) }> })",
     [](int64_t size) { return std::vector<Inputs>{{counting({size})}}; },
     {},
     {{"x", {{1, 300}}}}},
    {"KvCache",
     R"((float[b,n] x, float[b,p] past) => (float[b] y, float[b,t] present)
       <int64[1] last = {1}> {
       present = Concat<axis = 1>(past, x)  y = ReduceSum<keepdims = 0>(present, last) })",
     [](int64_t size) {
       return std::vector<Inputs>{
           {counting({1, size})}, {ones({1, 1})}, {ones({1, 1})}, {ones({1, 3})}};
     },
     {.state = {{"past", "present"}}},
     {{"x", {{1, 4}, {1, 300}}}, {"past", {{1, 4}, {1, 1000}}}}},
    {"PlacedKvCache",
     R"((float[1,n,2] x, int64[1] start, float[1,400,2] past)
       => (float[1,1,1] y, float[1,400,2] present) {
       present = TensorScatter(past, x, start)  y = ReduceSum(present) })",
     [](int64_t size) {
       return std::vector<Inputs>{{counting({1, size, 2}), tensorOf<int64_t>({1}, {0})},
                                  {ones({1, 1, 2}), tensorOf<int64_t>({1}, {size})},
                                  {ones({1, 1, 2}), tensorOf<int64_t>({1}, {1})}};
     },
     {.state = {{"past", "present"}}},
     {{"x", {1, {1, 300}, 2}}},
     24},
};

/// Each test has an empty cache.
class Start : public internal::tests::InTemporaryFolder {
 protected:
  void SetUp() override {
    InTemporaryFolder::SetUp();
    if (const char* given = getenv("SMALTI_CACHE_DIR")) usualCache_ = given;
    setenv("SMALTI_CACHE_DIR", (folder / "cache").c_str(), 1);
    writeWeights(1);
  }
  void TearDown() override {
    setenv("SMALTI_CACHE_DIR", usualCache_.c_str(), 1);
    unsetenv("SMALTI_WEIGHT_CACHE_MB");
    InTemporaryFolder::TearDown();
  }

  void writeWeights(float value) const {
    const Floats weights(width * width, value);
    write("w.bin", {reinterpret_cast<const char*>(weights.data()), weights.size() * sizeof value});
  }
  fs::path writeModel(const Kind& kind) const {
    return write("model.onnxtxt", R"(<ir_version: 10, opset_import: ["" : )" +
                                      std::to_string(kind.opset) + "]> model " + kind.text);
  }
  /// It counts what it is asked to compile, and keeps its warnings.
  Options optionsOf(const Kind& kind) {
    Options options = kind.options;
    options.device = "cpu";
    options.threads = 2;
    options.mayCompile = [this] { return ++compilations > 0; };
    options.onWarning = [this](const std::string& text) { warnings += text; };
    return options;
  }
  static std::vector<Floats> answersOf(const Model& model, const Kind& kind, int64_t size) {
    Session session(model);
    std::vector<Floats> answers;
    for (const Inputs& inputs : kind.runs(size))
      answers.push_back(floatsOf(session.run(inputs)[0]));
    return answers;
  }
  /// From a model that owes nothing to any cache.
  std::vector<Floats> expectedOf(const Kind& kind, int64_t size) const {
    setenv("SMALTI_CACHE_DIR", "/dev/null", 1);
    Options options = kind.options;
    options.device = "cpu";
    const Model model = Model::load(writeModel(kind), options);
    setenv("SMALTI_CACHE_DIR", (folder / "cache").c_str(), 1);
    return answersOf(model, kind, size);
  }
  std::vector<fs::path> entriesOf(const char* part) const {
    const fs::path cache = folder / "cache" / part;
    if (!fs::exists(cache)) return {};
    return {fs::directory_iterator(cache), fs::directory_iterator()};
  }

  std::atomic<int> compilations = 0;
  std::string warnings;

 private:
  std::string usualCache_;
};

class StartOf : public Start, public testing::WithParamInterface<Kind> {
 protected:
  const Kind& kind = GetParam();
};

INSTANTIATE_TEST_SUITE_P(Each, StartOf, testing::ValuesIn(kinds),
                         testing::PrintToStringParamName());

TEST_P(StartOf, ASecondLoadCompilesOnlyForNewSizes) {
  const fs::path path = writeModel(kind);
  const auto first = answersOf(Model::load(path, optionsOf(kind)), kind, 10);
  EXPECT_GT(compilations.exchange(0), 0);
  const Model again = Model::load(path, optionsOf(kind));
  EXPECT_EQ(answersOf(again, kind, 10), first);
  EXPECT_EQ(compilations, 0);

  // It traces what it has not had to so far, though its files have gone.
  const auto expected = expectedOf(kind, 200);
  write("model.onnxtxt", "");
  write("w.bin", "");
  fs::remove_all(folder / "cache");
  EXPECT_EQ(answersOf(again, kind, 200), expected);
  EXPECT_GT(compilations, 0);
}

TEST_P(StartOf, AnEngineFromSamplesCompilesNothingAtAnySize) {
  Options options = optionsOf(kind);
  options.samples = {kind.runs(10)[0]};
  if (kind.name == std::string("KvCache")) options.samples[0].push_back(ones({1, 0}));
  if (kind.name == std::string("PlacedKvCache")) options.samples[0].push_back(ones({1, 400, 2}));
  buildEngine(writeModel(kind), folder / "model.smalti", options);
  fs::remove_all(folder / "cache");
  compilations = 0;
  const Model model = Model::load(folder / "model.smalti", optionsOf(kind));
  for (const int64_t size : {10, 7, 200})
    EXPECT_EQ(answersOf(model, kind, size), expectedOf(kind, size));
  EXPECT_EQ(compilations, 0);
  EXPECT_EQ(warnings, "");
}

using StartWithinRangesOf = StartOf;

std::vector<Kind> kindsWithRanges() {
  std::vector<Kind> some(std::begin(kinds), std::end(kinds));
  std::erase_if(some, [](const Kind& kind) { return kind.shapes.empty(); });
  return some;
}

INSTANTIATE_TEST_SUITE_P(Each, StartWithinRangesOf, testing::ValuesIn(kindsWithRanges()),
                         testing::PrintToStringParamName());

TEST_P(StartWithinRangesOf, AnEngineCompilesNothing) {
  Options options = optionsOf(kind);
  options.shapes = kind.shapes;
  buildEngine(writeModel(kind), folder / "model.smalti", options);
  fs::remove_all(folder / "cache");
  compilations = 0;
  const Model model = Model::load(folder / "model.smalti", optionsOf(kind));
  for (const int64_t size : {2, 1, 40, 300})
    EXPECT_EQ(answersOf(model, kind, size), expectedOf(kind, size));
  EXPECT_EQ(compilations, 0);
  EXPECT_EQ(warnings, "");
}

TEST_P(StartOf, LargerCodeStandsInForWhatIsRefused) {
  Options options = optionsOf(kind);
  options.compileInBackground = true;
  bool allowed = true;
  options.mayCompile = [&] { return allowed; };
  const Model model = Model::load(writeModel(kind), options);
  answersOf(model, kind, 70);
  model.awaitCompilation();
  allowed = false;
  for (const int64_t size : {6, 20, 250})
    EXPECT_EQ(answersOf(model, kind, size), expectedOf(kind, size));
}

TEST_P(StartOf, ThreadsGetRightAnswersWhileTheirCodeIsReplaced) {
  Options options = optionsOf(kind);
  options.compileInBackground = true;
  const Model model = Model::load(writeModel(kind), options);
  std::vector<std::jthread> threads;
  for (const int64_t size : {5, 20, 100}) {
    threads.emplace_back([&, size, expected = expectedOf(kind, size)] {
      for (int round = 0; round < 20; ++round) {
        EXPECT_EQ(answersOf(model, kind, size), expected);
        if (round == 10) model.awaitCompilation();
      }
    });
  }
  threads.clear();
  EXPECT_EQ(warnings, "");
}

const Kind& plain = kinds[0];

TEST_F(Start, ASessionMovesToTheCodeThatTheBackgroundHasCompiled) {
  const Kind softmax{"", "(float[2,n] x) => (float[2,n] y) { y = Softmax(x) }"};
  const Inputs inputs{ones({2, 8})};
  const auto programsOf = [&](Session& session) {
    EXPECT_EQ(floatsOf(session.run(inputs)[0]), Floats(16, 0.125));
    std::string programs;
    for (const KernelReport& kernel : planOf(session, inputs).kernels) programs += kernel.program;
    return programs;
  };
  Options options = optionsOf(softmax);
  options.compileInBackground = true;
  const Model model = Model::load(writeModel(softmax), options);
  Session session(model);
  session.run(inputs);
  model.awaitCompilation();
  const std::string later = programsOf(session);

  compilations = 0;
  Session usual(Model::load(writeModel(softmax), optionsOf(softmax)));
  EXPECT_EQ(later, programsOf(usual));
  EXPECT_EQ(compilations, 0) << "what the background compiles should be cached";
}

TEST_F(Start, AModelMayEndWhileItsCodeIsCompiled) {
  Options options = optionsOf(plain);
  options.compileInBackground = true;
  const Model model = Model::load(writeModel(plain), options);
  for (const int64_t size : {1, 3, 10, 30, 60})
    EXPECT_EQ(answersOf(model, plain, size)[0], Floats(size * width, width));
}

/// After a warm start, the background is the first to make ONNX's and LLVM's static objects.
TEST_F(Start, SoMayAProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // Each child runs this test from its start
  Options options = optionsOf(plain);
  options.compileInBackground = true;
  if (getenv("SMALTI_TEST_PARENT") == nullptr) {
    setenv("SMALTI_TEST_PARENT", folder.c_str(), 1);
    Model::load(writeModel(plain), options);
  }
  const fs::path parents = getenv("SMALTI_TEST_PARENT");
  const auto exitAfter = [&](int milliseconds) {
    fs::remove_all(folder);
    fs::remove_all(parents / "copy");
    fs::copy(parents / "cache", parents / "copy", fs::copy_options::recursive);
    setenv("SMALTI_CACHE_DIR", (parents / "copy").c_str(), 1);
    const Model model = Model::load(parents / "model.onnxtxt", options);
    answersOf(model, plain, 3);
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
    std::exit(0);
  };
  for (int milliseconds = 0; milliseconds < 40; milliseconds += 4)
    EXPECT_EXIT(exitAfter(milliseconds), testing::ExitedWithCode(0), "^$");
  unsetenv("SMALTI_TEST_PARENT");
}

TEST_F(Start, FollowsTheContentsOfTheFilesAndNotTheirNames) {
  const fs::path path = writeModel(plain);
  const auto when = fs::last_write_time(folder / "w.bin");
  for (const float weight : {1, 2, 1}) {
    writeWeights(weight);
    fs::last_write_time(folder / "w.bin", when);
    EXPECT_EQ(answersOf(Model::load(path, optionsOf(plain)), plain, 4)[0],
              Floats(4 * width, weight * width));
  }
  EXPECT_EQ(entriesOf("weights").size(), 2);
}

TEST_F(Start, RemakesAnyEntryThatIsDamagedOrHasGone) {
  const fs::path path = writeModel(plain);
  const auto expected = answersOf(Model::load(path, optionsOf(plain)), plain, 4);
  for (const char* part : {"weights", "kernels"}) {
    for (const fs::path& entry : entriesOf(part)) {
      fs::permissions(entry, fs::perms::owner_all);
      std::fstream(entry, std::ios::binary | std::ios::in | std::ios::out).seekp(2) << "damage";
      EXPECT_EQ(answersOf(Model::load(path, optionsOf(plain)), plain, 4), expected);
      fs::remove(entry);
      EXPECT_EQ(answersOf(Model::load(path, optionsOf(plain)), plain, 4), expected);
    }
  }
  compilations = 0;
  answersOf(Model::load(path, optionsOf(plain)), plain, 4);
  EXPECT_EQ(compilations, 0);
}

TEST_F(Start, KeepsWeightsWithinTheCachesSize) {
  const fs::path path = writeModel(plain);
  const auto loadWith = [&](float weight) {
    writeWeights(weight);
    EXPECT_EQ(answersOf(Model::load(path, optionsOf(plain)), plain, 4)[0].at(0), weight * width);
  };
  for (const char* megabytes : {"0", "1"}) {
    setenv("SMALTI_WEIGHT_CACHE_MB", megabytes, 1);
    loadWith(1);
    EXPECT_THAT(entriesOf("weights"), testing::IsEmpty());
    EXPECT_EQ(entriesOf("kernels").size() == 1, *megabytes == '0') << "no record without weights";
  }
  setenv("SMALTI_WEIGHT_CACHE_MB", "3", 1);
  for (const float weight : {1, 2, 3, 4, 5}) loadWith(weight);
  EXPECT_EQ(entriesOf("weights").size(), 2);

  setenv("SMALTI_WEIGHT_CACHE_MB", "3G", 1);
  EXPECT_THAT(errorOf([&] { loadWith(1); }), HasSubstr("SMALTI_WEIGHT_CACHE_MB"));
}

TEST_F(Start, WritesNoWeightThatCameFromMemory) {
  const Overrides overrides{.initializers = {{"w", ones({width, width})}}};
  answersOf(loadWithOverrides(writeModel(plain), overrides, optionsOf(plain)), plain, 4);
  EXPECT_THAT(entriesOf("weights"), testing::IsEmpty());
  EXPECT_THAT(entriesOf("kernels"), testing::SizeIs(1));  // The program
}

TEST_F(Start, AnEngineKeepsEverySegmentWhateverTheCacheHolds) {
  const Kind reshape{"", "(float[n] x, int64[2] s) => (float[a,b] y) { y = Reshape(x, s) }"};
  const auto inputsFor = [](int64_t rows) {
    return Inputs{counting({rows * 2}), tensorOf<int64_t>({2}, {rows, 2})};
  };
  Options options = optionsOf(reshape);
  for (int64_t rows = 1; rows <= 20; ++rows) options.samples.push_back(inputsFor(rows));
  buildEngine(writeModel(reshape), folder / "model.smalti", options);
  for (const int64_t first : {21, 1}) {
    Session session(Model::load(folder / "model.smalti", optionsOf(reshape)));
    compilations = 0;
    for (int64_t rows = first; rows < first + 20; ++rows)
      EXPECT_EQ(session.run(inputsFor(rows))[0].shape(), (Shape{rows, 2}));
  }
  EXPECT_EQ(compilations, 0);
}

TEST_F(Start, ACompactEngineNeedsNoLeaveToPackItsWeights) {
  Options options = optionsOf(plain);
  options.shapes = plain.shapes;
  buildEngine(writeModel(plain), folder / "model.smalti", options, {.packWeights = false});
  compilations = 0;
  const Model model = Model::load(folder / "model.smalti", optionsOf(plain));
  EXPECT_EQ(answersOf(model, plain, 3)[0], Floats(3 * width, width));
  EXPECT_EQ(compilations, 0);
}

TEST_F(Start, AnEngineOfAGraphNeedsNeitherShapesNorSamples) {
  buildEngine(writeModel(plain), folder / "model.smalti", optionsOf(plain));
  compilations = 0;
  const Model model = Model::load(folder / "model.smalti", optionsOf(plain));
  for (const int64_t size : {1, 100, 4096})
    EXPECT_EQ(answersOf(model, plain, size)[0], Floats(size * width, width));
  EXPECT_TRUE(model.rowsAreIndependent());
  EXPECT_EQ(compilations, 0);
}

TEST_F(Start, AnEngineWarnsOnceOfCodeThatItLacks) {
  const Kind& empty = *std::ranges::find(kinds, std::string_view("EmptyInput"), &Kind::name);
  buildEngine(writeModel(empty), folder / "model.smalti", optionsOf(empty));
  const Model model = Model::load(folder / "model.smalti", optionsOf(empty));
  for (const int64_t size : {1, 100}) answersOf(model, empty, size);
  EXPECT_EQ(warnings, "compiling afresh: the engine has no code for these inputs");
}

}  // namespace
}  // namespace smalti
