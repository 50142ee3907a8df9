// What an engine keeps of its options, and what a loaded model owes to its files.

#include <gmock/gmock.h>
#include <smalti/quantize.h>
#include <smalti/saved.h>
#include <smalti/tools.h>
#include <sys/mman.h>

#include <sstream>

#include "../../support/temporary_folder.h"
#include "small_models.h"

namespace smalti {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

/// The weights are large enough to be used where they lie.
constexpr int64_t width = 512;

class SavedFiles : public internal::tests::InTemporaryFolder {
 protected:
  static std::string read(const fs::path& path) {
    return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
  }

  fs::path writeModel(const std::string& graph) const {
    return write("model.onnxtxt", R"(<ir_version: 10, opset_import: ["" : 20]> model )" + graph);
  }
  void writeWeights(float value) const {
    const Floats weights(width * width, value);
    write("w.bin", {reinterpret_cast<const char*>(weights.data()), weights.size() * sizeof value});
  }
  /// Each element of its result is `width` times a weight, for an input of ones.
  fs::path writeProduct(float weight) const {
    writeWeights(weight);
    return writeModel(R"((float[n,512] x) => (float[n,512] y)
      <float[512,512] w = ["location": "w.bin"]> { y = MatMul(x, w) })");
  }
  fs::path build(const fs::path& model, Options options = {}, const BuildOptions& how = {}) const {
    options.device = "cpu";
    buildEngine(model, folder / "engine.smalti", options, how);
    return folder / "engine.smalti";
  }

  static Tensor ones(int64_t rows) { return tensorOf({rows, width}, Floats(rows * width, 1)); }
  static void expectWeight(const Model& model, int64_t rows, float weight) {
    EXPECT_EQ(floatsOf(Session(model).run({ones(rows)})[0]), Floats(rows * width, width * weight));
  }
  const Options onCpu{.device = "cpu"};
  const Options upToFour{.shapes = {{"x", {{1, 4}, width}}}};
};

TEST_F(SavedFiles, AnEngineLoadsFromMemory) {
  std::string bytes = read(build(writeProduct(3), upToFour, {.notes = {{"labels", "a"}}}));
  const Model copied = Model::fromBytes(std::as_bytes(std::span(bytes)), onCpu);
  Options wider = onCpu;
  wider.shapes["x"] = {{1, 100}, width};
  // Nothing may be written to borrowed bytes, however they are aligned, even to compile.
  for (const size_t offset : {0, 1}) {
    const size_t size = offset + bytes.size();
    auto* pages = static_cast<char*>(
        mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    bytes.copy(pages + offset, bytes.size());
    ASSERT_EQ(mprotect(pages, size, PROT_READ), 0);
    const auto borrowed = std::as_bytes(std::span(pages + offset, bytes.size()));
    expectWeight(Model::borrow(borrowed, onCpu), 2, 3);
    expectWeight(Model::borrow(borrowed, wider), 100, 3);
    munmap(pages, size);
  }
  std::ranges::fill(bytes, 0);
  expectWeight(copied, 4, 3);
  EXPECT_EQ(copied.notes().at("labels"), "a");
}

TEST_F(SavedFiles, AModelOutlivesItsExternalData) {
  const Model model = Model::load(writeProduct(1), onCpu);
  writeWeights(2);
  expectWeight(model, 1, 1);
  write("w.bin", "");
  expectWeight(model, 100, 1);
}

TEST_F(SavedFiles, SoDoesOneThatReadsItOnlyInSomeRuns) {
  writeWeights(1);
  const std::string weights = R"(float[512,512] w = ["location": "w.bin"])";
  const Model branch = Model::load(
      writeModel("(int64[1] i, bool c) => (float[1,512] y) { y = If(c) <then_branch = a () => "
                 "(float[1,512] t) <" +
                 weights +
                 "> { t = Gather(w, i) }, else_branch = b () => (float[1,512] e) <int64[2] s = "
                 "{1, 512}> { e = ConstantOfShape(s) }> }"),
      onCpu);
  const Model constant =
      Model::load(writeModel("(int64[2] s) => (float[a,b] y) { c = Constant<value = " + weights +
                             ">() y = Reshape(c, s) }"),
                  onCpu);
  writeWeights(2);
  const Tensor yes = tensorOf<uint8_t>({}, {1}).convert(ElementType::Bool);
  EXPECT_EQ(floatsOf(Session(branch).run({tensorOf<int64_t>({1}, {300}), yes})[0]),
            Floats(width, 1));
  EXPECT_EQ(floatsOf(Session(constant).run({tensorOf<int64_t>({2}, {2, -1})})[0]),
            Floats(width * width, 1));
}

TEST_F(SavedFiles, TensorsMayOverlapInExternalData) {
  const Floats numbers{1, 2, 3, 4};
  write("w.bin", {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(float)});
  const fs::path model = writeModel(R"(() => (float[2] y)
      <float[2] a = ["location": "w.bin"], float[2] b = ["location": "w.bin", "offset": "4"],
       float[2] c = ["location": "w.bin", "offset": "8"]> { y = Sum(a, b, c) })");
  EXPECT_EQ(floatsOf(Session(Model::load(model, onCpu)).run({})[0]), (Floats{6, 9}));
  EXPECT_EQ(readModelInfo(model).outputs.size(), 1);
}

TEST_F(SavedFiles, AModelOutlivesItsEngine) {
  for (const Options& options : {upToFour, Options()}) {
    for (const bool packWeights : {true, false}) {
      const std::string other = read(build(writeProduct(2), options, {{"native"}, packWeights}));
      const Model model =
          Model::load(build(writeProduct(1), options, {{"native"}, packWeights}), onCpu);
      write("engine.smalti", other);
      expectWeight(model, 1, 1);
      write("engine.smalti", "");
      expectWeight(model, 4, 1);
    }
  }
}

TEST_F(SavedFiles, WhatALaterRunWouldHaveTakenFromTheEngineIsMadeAfresh) {
  const std::string other = read(build(writeProduct(2), upToFour));
  const Options anyRows{.device = "cpu", .shapes = {{"x", {{1, Range::unlimited}, width}}}};
  const Model model = Model::load(build(writeProduct(1), upToFour), anyRows);
  write("engine.smalti", other);
  expectWeight(model, 4, 1);
  write("engine.smalti", "");
  expectWeight(model, 1, 1);
}

TEST_F(SavedFiles, LoadingFindsDamageInWhatItUsesAndALookFindsAny) {
  for (const auto& targets : {std::vector<std::string>{"native"}, {"native", "aarch64"}}) {
    const fs::path engine = build(writeProduct(1), upToFour, {targets});
    const std::string whole = read(engine);
    // Each blob starts a page, and the manifest follows the last without a gap.
    for (size_t at = 4096; at < whole.size(); at += at < (1 << 20) ? 1 << 20 : 1 << 18) {
      std::string damaged = whole;
      damaged[at] ^= 1;
      write("engine.smalti", damaged);
      EXPECT_THAT(errorOf([&] { readModelInfo(engine); }), HasSubstr("is damaged")) << at;
      if (targets.size() > 1) continue;
      EXPECT_THAT(errorOf([&] { Model::load(engine, onCpu); }), HasSubstr("is damaged")) << at;
    }
  }
}

TEST_F(SavedFiles, AnEngineKeepsItsStates) {
  const fs::path model = writeModel(
      "(float[1] x, float[1] sum) => (float[1] y, float[1] next) "
      "{ next = Add(sum, x) y = Neg(next) }");
  const fs::path engine = build(model, {.state = {{"sum", "next"}}});
  Session session(Model::load(
      engine, {.device = "cpu", .onWarning = [](const auto& text) { ADD_FAILURE() << text; }}));
  session.run({tensorOf({1}, {2})});
  EXPECT_EQ(floatsOf(session.run({tensorOf({1}, {3})})[0]), Floats{-5});

  EXPECT_EQ(Model::load(engine, {.device = "cpu", .state = {{"x", "y"}}}).states().at(0).name, "x");
  EXPECT_EQ(Model::load(build(engine), onCpu).states().at(0).name, "sum");
  EXPECT_THAT(errorOf([&] { build(model, {.state = {{"sum", "absent"}}}); }), HasSubstr("absent"));
}

TEST_F(SavedFiles, APrecisionThatNoTargetTakesIsWarnedOf) {
  std::string warning;
  build(writeProduct(1),
        {.precision = Precision::Float16,
         .onWarning = [&](const std::string& text) { warning += text; }},
        {{"x86-64"}});
  EXPECT_THAT(warning, testing::HasSubstr("the saved code is float32"));
}

TEST_F(SavedFiles, AnyPrecisionThatIsGivenReplacesTheEngines) {
  const fs::path model = writeModel("(float[64,64] x) => (float[64,64] y) { y = MatMul(x, x) }");
  const auto codeOf = [](const fs::path& path, Precision precision) {
    return printModel(path, {.precision = precision}, {"sm_80"}, Stage::Llvm);
  };
  for (const Precision saved : {Precision::Float16, Precision::TensorFloat32}) {
    const fs::path engine = build(model, {.precision = saved}, {{"sm_80"}});
    EXPECT_EQ(codeOf(engine, Precision::Default), codeOf(model, saved));
    EXPECT_EQ(codeOf(engine, Precision::Float32), codeOf(model, Precision::Default));
    EXPECT_NE(codeOf(engine, Precision::Float32), codeOf(engine, Precision::Default));
  }
}

TEST_F(SavedFiles, ThreadsApplyToNamedCpus) {
  const fs::path model = writeProduct(1);
  Options options = upToFour;
  const std::string usual = read(build(model, options, {{"x86-64"}}));
  options.threads = 3;
  EXPECT_TRUE(read(build(model, options, {{"x86-64"}})).find("x86-64:3") != std::string::npos);
  EXPECT_TRUE(usual.find("x86-64:3") == std::string::npos);
  EXPECT_NE(planModel(model, {.threads = 1}, {"x86-64", {{"n", 256}}}).kernels.at(0).blocks,
            planModel(model, {.threads = 64}, {"x86-64", {{"n", 256}}}).kernels.at(0).blocks);
}

TEST_F(SavedFiles, OptionsThatWouldBeDroppedAreRefusedByName) {
  const fs::path model = writeProduct(1);
  const auto refusal = [](const std::function<void()>& work) {
    return errorOf(work, ErrorKind::Unsupported);
  };
  const std::pair<Options, const char*> unsaved[] = {{{.streams = 2}, "streams"},
                                                     {{.stepByStep = true}, "stepByStep"},
                                                     {{.mostRunBytes = 1 << 30}, "mostRunBytes"}};
  for (const auto& each : unsaved)
    EXPECT_THAT(refusal([&] { build(model, each.first, {{"x86-64"}}); }), HasSubstr(each.second));

  const Options stateful{.device = "cpu", .state = {{"x", "y"}}};
  const DryRun dryRun{"x86-64", {{"n", 1}}};
  EXPECT_THAT(refusal([&] { planModel(model, stateful, dryRun); }), HasSubstr("state"));
  EXPECT_THAT(refusal([&] { compareWithReference(model, stateful, {ones(1)}, 1); }),
              HasSubstr("state"));
  EXPECT_THAT(
      refusal([&] { quantizeModel(model, folder / "q.onnx", QuantizedType::Int4, stateful); }),
      HasSubstr("state"));
  EXPECT_THAT(refusal([&] { planModel(model, {.precision = Precision::TensorFloat32}, dryRun); }),
              HasSubstr("tf32"));
}

TEST_F(SavedFiles, AnEngineKeepsItsNotes) {
  const fs::path model = writeProduct(1);
  const std::map<std::string, std::string> notes{{"a", "1"}, {"b", "\xFF"}};
  EXPECT_TRUE(readEngineNotes(model).empty());
  const fs::path first = build(model, {}, {.notes = {{"a", "1"}, {"b", "2"}}});
  EXPECT_EQ(readEngineNotes(build(first, {}, {.notes = {{"b", "\xFF"}}})), notes);
}

}  // namespace
}  // namespace smalti
