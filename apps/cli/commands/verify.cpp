#include <smalti/session.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <set>

#include "cli/arguments/options.h"
#include "cli/commands/commands.h"
#include "cli/inputs/inputs.h"
#include "cli/outputs/text.h"

namespace smalti::cli {
namespace {

namespace fs = std::filesystem;

/// Follows links to folders, once each.
void findTests(const fs::path& folder, std::set<fs::path>& visited, std::vector<fs::path>& tests) {
  if (!visited.insert(fs::canonical(folder)).second) return;
  if (fs::exists(folder / "model.onnx")) tests.push_back(folder);
  std::set<fs::path> below;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.is_directory()) below.insert(entry.path());
  }
  for (const fs::path& next : below) findTests(next, visited, tests);
}

std::set<fs::path> dataSetsOf(const fs::path& test) {
  std::set<fs::path> sets;
  for (const fs::directory_entry& entry : fs::directory_iterator(test)) {
    if (entry.path().filename().string().starts_with("test_data_set_")) sets.insert(entry.path());
  }
  if (sets.empty()) invalidInput("there is no test_data_set_* beside model.onnx");
  return sets;
}

std::vector<Value> readNumbered(const fs::path& set, std::string_view role,
                                const std::vector<Port>& ports) {
  const size_t count = ports.size();
  const auto file = [&](size_t i) { return set / fmt::format("{}_{}.pb", role, i); };
  if (fs::exists(file(count))) {
    invalidInput("{} is one too many: the model has {} {}s", file(count).string(), count, role);
  }
  std::vector<Value> values;
  for (size_t i = 0; i < count; ++i) values.push_back(readValue(file(i), ports[i]));
  return values;
}

struct Agreement {
  double error = 0;      ///< Relative L2
  std::string mismatch;  ///< Empty if every element is within the tolerances
};

Agreement agreementOf(const Tensor& actual, const Tensor& expected, const Arguments& arguments) {
  if (actual.type() != expected.type() || actual.shape() != expected.shape()) {
    return {INFINITY, fmt::format("is {}, not {}", describe(actual), describe(expected))};
  }
  if (actual.type() == ElementType::String) {
    const std::span<std::string> strings = actual.strings();
    const auto [got, wanted] =
        std::mismatch(strings.begin(), strings.end(), expected.strings().begin());
    if (got == strings.end()) return {};
    return {INFINITY, fmt::format("differs first at {}: \"{}\", not \"{}\"", got - strings.begin(),
                                  *got, *wanted)};
  }
  const bool exact = !isFloat(actual.type());
  const int64_t elements = actual.elements();
  const auto sameBits = [&](int64_t i) {
    const int64_t size = actual.bytes() / elements;
    return std::memcmp(static_cast<const char*>(actual.data()) + i * size,
                       static_cast<const char*>(expected.data()) + i * size, size) == 0;
  };
  // ONNX's own runner allows bfloat16 two units in the last place.
  const double relativeTolerance =
      std::max(arguments.relativeTolerance, actual.type() == ElementType::BFloat16 ? 0x1p-6 : 0);
  double differences = 0, sizes = 0;
  int64_t wrong = 0, first = 0;
  for (int64_t i = 0; i < elements; ++i) {
    const double got = actual.at(i);
    const double wanted = expected.at(i);
    if (std::isfinite(wanted)) sizes += wanted * wanted;
    if (exact ? sameBits(i) : got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
    differences += (got - wanted) * (got - wanted);
    const double allowed = arguments.absoluteTolerance + relativeTolerance * std::abs(wanted);
    const bool close = !exact && std::isfinite(wanted) && std::abs(got - wanted) <= allowed;
    if (!close && wrong++ == 0) first = i;
  }
  const double error = differences == 0 ? 0 : std::sqrt(differences / sizes);
  if (wrong == 0) return {error};
  return {error, fmt::format("differs in {} of {} elements, first at {}: {:.9g}, not {:.9g}", wrong,
                             elements, first, actual.at(first), expected.at(first))};
}

Agreement agreementOf(const Value& actual, const Value& expected, const Arguments& arguments) {
  const std::vector<Tensor> got = tensorsIn(actual), wanted = tensorsIn(expected);
  if (actual.index() != expected.index() || got.size() != wanted.size())
    return {INFINITY, fmt::format("is {}, not {}", describe(actual), describe(expected))};
  Agreement worst;
  for (size_t i = 0; i < got.size() && worst.mismatch.empty(); ++i) {
    const auto [error, mismatch] = agreementOf(got[i], wanted[i], arguments);
    worst = {std::max(error, worst.error), mismatch};
  }
  return worst;
}

/// The first mismatch, or else the largest error.
Agreement runTest(const Model& model, const fs::path& test, const Arguments& arguments) {
  Session session(model);
  Agreement worst;
  for (const fs::path& set : dataSetsOf(test)) {
    const std::vector<Value> expected = readNumbered(set, "output", model.outputs());
    const std::vector<Value> actual = session.runValues(readNumbered(set, "input", model.inputs()));
    for (size_t i = 0; i < actual.size(); ++i) {
      const Agreement agreement = agreementOf(actual[i], expected[i], arguments);
      if (!agreement.mismatch.empty()) {
        return {agreement.error, fmt::format("{}: output \"{}\" {}", set.filename().string(),
                                             model.outputs()[i].name, agreement.mismatch)};
      }
      worst.error = std::max(worst.error, agreement.error);
    }
  }
  return worst;
}

}  // namespace

Exit verify(const Arguments& arguments) {
  std::set<fs::path> visited;
  std::vector<fs::path> tests;
  for (const std::string& folder : arguments.folders) findTests(folder, visited, tests);
  if (tests.empty())
    invalidInput("there is no model.onnx in or below {}", fmt::join(arguments.folders, ", "));

  const Options options = optionsOf(arguments);
  std::optional<Model> model;  // Outlives its test, which keeps the GPU's context for the next
  std::multiset<Exit> failures;
  for (const fs::path& test : tests) {
    try {
      const std::string before = model ? model->device() : "";
      model = Model::load(test / "model.onnx", options);
      if (model->device() != before) announceDevice(arguments, *model);
      const auto [error, mismatch] = runTest(*model, test, arguments);
      if (!mismatch.empty()) failures.insert(Exit::Failed);
      printLine("{} {}: {}relative L2 error {:.1e}", mismatch.empty() ? "ok  " : "FAIL",
                test.string(), mismatch.empty() ? "" : mismatch + "; ", error);
    } catch (const Error& error) {
      failures.insert(exitFor(error.kind()));
      printLine("FAIL {}: {}", test.string(), error.what());
    }
    std::fflush(stdout);
  }
  printLine("{} passed, {} failed", tests.size() - failures.size(), failures.size());
  return failures.empty() ? Exit::Done : *failures.begin();
}

}  // namespace smalti::cli
