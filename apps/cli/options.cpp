#include "options.h"

#include <smalti/tools.h>

#include <charconv>
#include <fstream>
#include <optional>

#include "text.h"

namespace smalti::cli {
namespace {

/// "1..64x3x224x224"; no text at all is a scalar's shape.
std::optional<std::vector<Range>> parseSizes(std::string_view rest) {
  const auto accept = [&](std::string_view token) {
    const bool found = rest.starts_with(token);
    if (found) rest.remove_prefix(token.size());
    return found;
  };
  const auto number = [&](int64_t& value) {
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), value);
    rest.remove_prefix(end - rest.data());
    return error == std::errc();
  };
  std::vector<Range> ranges;
  while (!rest.empty()) {
    Range range = 0;
    if ((!ranges.empty() && !accept("x")) || !number(range.low)) return std::nullopt;
    range.high = range.low;
    if (accept("..") && !number(range.high)) return std::nullopt;
    ranges.push_back(range);
  }
  return ranges;
}

void addShape(Options& options, const std::string& flag) {
  const size_t equals = flag.rfind('=');
  const auto ranges =
      equals == std::string::npos ? std::nullopt : parseSizes(flag.substr(equals + 1));
  if (!ranges) {
    invalidInput("--shape {}: write NAME=1x3x224x224, or with ranges, NAME=1..64x1..512", flag);
  }
  if (!options.shapes.emplace(flag.substr(0, equals), *ranges).second) {
    invalidInput("--shape is given twice for \"{}\"", flag.substr(0, equals));
  }
}

Precision precisionOf(const std::string& name) {
  return name == "fp16"   ? Precision::Float16
         : name == "bf16" ? Precision::BFloat16
         : name == "tf32" ? Precision::TensorFloat32
                          : Precision::Float32;
}

}  // namespace

Options optionsOf(const Arguments& arguments) {
  Options options{
      .device = arguments.device,
      .precision = precisionOf(arguments.precision),
      .threads = arguments.threads,
      .streams = arguments.streams,
      .tune = arguments.tune || !arguments.tuneLog.empty(),
      .stepByStep = arguments.stepByStep,
      .onProgress = drawProgress,
      .onWarning = [](const std::string& message) { printNotice("warning: " + message); }};
  for (const std::string& shape : arguments.shapes) addShape(options, shape);
  if (!arguments.tuneLog.empty()) {
    writeFile(arguments.tuneLog, "");
    // A line at a time, so that the log outlives a kernel that hangs.
    options.onTuningLine = [path = arguments.tuneLog](const std::string& line) {
      std::ofstream(path, std::ios::app) << line << '\n';
    };
  }
  return options;
}

void announceDevice(const Arguments& arguments, const Model& model) {
  if (arguments.device == "auto")
    printNotice("using " + model.device() + ": " + deviceReason(model));
}

}  // namespace smalti::cli
