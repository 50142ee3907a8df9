// A budget for the error, through the public API.

#include <gmock/gmock.h>
#include <smalti/budget.h>

#include <cmath>
#include <random>
#include <sstream>

#include "small_models.h"

namespace smalti {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using Samples = std::vector<std::vector<Tensor>>;

constexpr int width = 32;

/// Four matmuls in a row. "b" puts large equal terms in both halves of its result and "c" subtracts
/// the halves, so the rounding of either is magnified.
class Budget : public testing::Test {
 protected:
  Budget() {
    const Floats common = normal(width * width, 4), half = normal(width * width, 0.2F);
    Floats b = normal(width * width, 0.2F), c(b.size());
    for (size_t i = 0; i < b.size(); ++i) {
      b[i] += common[i / width * width + i % (width / 2)];
      c[i] = i < b.size() / 2 ? half[i] : -half[i - b.size() / 2];
    }
    file_.write("(float[n,32] x) => (float[n,32] y) <" + weight("A", normal(b.size(), 0.2F)) + "," +
                weight("B", b) + "," + weight("C", c) + "," + weight("D", normal(b.size(), 0.2F)) +
                "> { a = MatMul(x, A)  b = MatMul(a, B)  c = MatMul(b, C)  y = MatMul(c, D) }");
    options_.samples = samples(8);
  }

  ~Budget() override {
    fs::remove(quantized_);
    fs::remove(engine_);
  }

  Floats normal(size_t count, float deviation) {
    Floats values(count);
    for (float& value : values) value = std::normal_distribution(0.0F, deviation)(random_);
    return values;
  }

  static std::string weight(const char* name, const Floats& values) {
    std::ostringstream text;
    text << std::fixed << "float[32,32] " << name << " = {" << values[0];
    for (size_t i = 1; i < values.size(); ++i) text << ',' << values[i];
    return text.str() + "}";
  }

  Samples samples(int count, float deviation = 1) {
    Samples made(count);
    for (auto& sample : made)
      sample = {tensorOf({16, width}, normal(size_t{16} * width, deviation))};
    return made;
  }

  BudgetReport quantize(const ErrorBudget& budget) const {
    return quantizeModel(file_.path(), quantized_, QuantizedType::Int8, options_, budget);
  }

  BudgetReport build(const ErrorBudget& budget, const BuildOptions& build = {}) const {
    return buildEngine(file_.path(), engine_, options_, build, budget);
  }

  double errorOn(const Samples& inputs, const fs::path& changed) const {
    return compareModels(file_.path(), changed,
                         {.device = "cpu", .threads = 1, .samples = inputs})[0]
        .relativeError;
  }

  static std::map<std::string, std::string> precisionsIn(const BudgetReport& report) {
    std::map<std::string, std::string> precisions;
    for (const NodeReport& node : report.nodes) precisions[node.node.substr(8, 1)] = node.precision;
    return precisions;
  }

  std::mt19937 random_{7};
  ModelFile file_;
  const fs::path quantized_ = file_.path() + ".onnx", engine_ = file_.path() + ".smalti";
  Options options_{.device = "cpu", .threads = 1};
};

using Precisions = std::map<std::string, std::string>;

TEST_F(Budget, TheSensitiveNodesStayFloats) {
  const BudgetReport report = quantize({0.03});
  EXPECT_EQ(precisionsIn(report),
            (Precisions{{"a", "int8"}, {"b", "fp32"}, {"c", "fp32"}, {"y", "int8"}}));
  EXPECT_EQ(report.chosen.summary, "2 nodes in int8, 2 in fp32");
  EXPECT_EQ(report.sensitivityTo, "int8");
  EXPECT_GT(report.nodes[1].sensitivity, 5 * report.nodes[2].sensitivity);
  EXPECT_NEAR(std::hypot(report.nodes[2].sensitivity, report.nodes[3].sensitivity),
              report.chosen.error, 0.2 * report.chosen.error);
  EXPECT_GT(report.chosen.bound, report.chosen.error);
  EXPECT_LE(report.chosen.bound, 0.03);

  const Samples& all = options_.samples;
  EXPECT_DOUBLE_EQ(errorOn({all[1], all[3], all[5], all[7]}, quantized_), report.chosen.error);
  EXPECT_DOUBLE_EQ(report.errors.at(0).relativeError, report.chosen.error);
  EXPECT_LE(errorOn(samples(16), quantized_), report.chosen.bound);
}

TEST_F(Budget, InputsLargerThanAnySampleAreNotClipped) {
  const BudgetReport report = quantize({0.03});
  EXPECT_NEAR(errorOn(samples(8, 50), quantized_), report.chosen.error, 0.2 * report.chosen.error);
}

TEST_F(Budget, ChecksJudgeAndEverySampleIsSearchedOn) {
  const Samples checks = samples(5);
  const BudgetReport report = quantize({1, checks});
  EXPECT_EQ(report.chosen.summary, "4 nodes in int8");
  EXPECT_EQ(std::pair(report.samplesSearched, report.samplesSetAside), std::pair(8, 5));
  EXPECT_DOUBLE_EQ(errorOn(checks, quantized_), report.chosen.error);
}

TEST_F(Budget, ANamedNodeStaysWide) {
  options_.wideNodes = {"a"};
  EXPECT_EQ(precisionsIn(quantize({0.03})),
            (Precisions{{"a", "fp32"}, {"b", "fp32"}, {"c", "fp32"}, {"y", "int8"}}));
}

TEST_F(Budget, AnEngineKeepsTheFastestMixThatPasses) {
  options_.shapes["x"] = {16, width};
  const BudgetReport report = build({0.03});
  EXPECT_GE(report.tried.size(), 2);
  for (const MixReport& mix : report.tried) {
    EXPECT_GT(mix.seconds, 0);
    EXPECT_TRUE(mix.bound > 0.03 || report.chosen.seconds <= 1.03 * mix.seconds) << mix.summary;
  }
  const Samples& all = options_.samples;
  EXPECT_NEAR(errorOn({all[1], all[3], all[5], all[7]}, engine_), report.chosen.error, 1e-5);
  EXPECT_LE(report.chosen.bound, 0.03);
}

TEST_F(Budget, ATightBudgetLeavesAnEngineInFloat32) {
  EXPECT_EQ(build({1e-4}).chosen.summary, "4 nodes in fp32");
  EXPECT_EQ(errorOn(samples(4), engine_), 0);
}

TEST_F(Budget, OneThatCannotBeMetLeavesTheEarlierFile) {
  std::ofstream(quantized_) << "earlier";
  EXPECT_THAT(errorOf([&] { quantize({1e-4}); }, ErrorKind::Unsupported),
              HasSubstr("within 0.0001 cannot be met on cpu: the nearest mix, 1 node in int8"));
  EXPECT_EQ(fs::file_size(quantized_), 7);
  EXPECT_THAT(errorOf([&] { build({1e-9}); }, ErrorKind::Unsupported), HasSubstr("cannot be met"));
  EXPECT_FALSE(fs::exists(engine_));
}

TEST_F(Budget, NoPromiseIsMadeForARandomModel) {
  file_.write("(float[n,32] x) => (float[n,32] y) { r = RandomNormalLike(x)  y = Add(x, r) }");
  EXPECT_THAT(errorOf([&] { build({0.1}); }, ErrorKind::Unsupported),
              HasSubstr("cannot be met on cpu: the nearest mix, everything in fp32"));
}

TEST_F(Budget, WrongRequestsAreRefusedByName) {
  for (const double bad : {0.0, -1.0, static_cast<double>(NAN), static_cast<double>(INFINITY)})
    EXPECT_THAT(errorOf([&] { quantize({bad}); }), HasSubstr("ErrorBudget::maxError"));
  EXPECT_THAT(errorOf([&] { quantize({0.1, samples(3)}); }), HasSubstr("there are 8 and 3"));
  EXPECT_THAT(errorOf([&] { quantize({0.1, options_.samples}); }), HasSubstr("there are 8 and 0"));
  EXPECT_THAT(errorOf([&] { build({0.1}, {{"native", "x86-64"}}); }), HasSubstr("one --target"));
  EXPECT_THAT(errorOf([&] { build({0.1}, {{"sm_90a"}}); }, ErrorKind::Unsupported),
              HasSubstr("not sm_90a"));

  const Options usual = options_;
  const auto refusalAfter = [&](const auto& change, ErrorKind kind = ErrorKind::InvalidInput) {
    options_ = usual;
    change(options_);
    return errorOf([&] { build({0.1}); }, kind);
  };
  EXPECT_THAT(refusalAfter([](Options& it) { it.samples.clear(); }), HasSubstr("Options::samples"));
  EXPECT_THAT(refusalAfter([](Options& it) { it.samples[7] = it.samples[0]; }),
              HasSubstr("at least 8 different samples"));
  EXPECT_THAT(refusalAfter([](Options& it) { it.samples[5] = {tensorOf({1}, Floats{1})}; }),
              HasSubstr("sample 6 of 8"));
  const Tensor nans = tensorOf({1, width}, Floats(width, NAN));
  EXPECT_THAT(refusalAfter([&](Options& it) { it.samples[3] = {nans}; }),
              HasSubstr("sample 4 of 8: float32 gives nothing but NaN"));
  EXPECT_THAT(refusalAfter([](Options& it) { it.precision = Precision::Float32; }),
              HasSubstr("Options::precision"));
  EXPECT_THAT(refusalAfter([](Options& it) { it.tune = true; }), HasSubstr("Options::tune"));
  EXPECT_THAT(refusalAfter([](Options& it) { it.state["x"] = "y"; }, ErrorKind::Unsupported),
              HasSubstr("Options::state"));
  EXPECT_FALSE(fs::exists(engine_) || fs::exists(quantized_));
}

TEST_F(Budget, ItReportsProgressAndCanBeStopped) {
  std::string activity;
  options_.onProgress = [&](const std::string& now, int, int) { activity = now; };
  const auto shouldStop = [&] { return activity.starts_with("finding the nodes"); };
  EXPECT_THAT(errorOf([&] { quantize({0.03, {}, shouldStop}); }, ErrorKind::Stopped),
              HasSubstr("interrupted"));
  EXPECT_FALSE(fs::exists(quantized_));
  const auto isWriting = [&] { return activity == "quantizing"; };
  EXPECT_THAT(errorOf([&] { quantize({0.03, {}, isWriting}); }, ErrorKind::Stopped),
              HasSubstr("interrupted"));
  EXPECT_FALSE(fs::exists(quantized_));
}

}  // namespace
}  // namespace smalti
