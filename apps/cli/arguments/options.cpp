#include "cli/arguments/options.h"

#include <smalti/tools.h>

#include <fstream>

#include "cli/inputs/inputs.h"
#include "cli/outputs/text.h"
#include "common/files.h"
#include "common/flags.h"
#include "common/progress.h"

namespace smalti::cli {
namespace {

void addState(std::map<std::string, std::string>& states, const std::string& flag) {
  const size_t equals = flag.find('=');
  if (equals == 0 || equals >= flag.size() - 1)
    invalidInput("--state {}: write INPUT=OUTPUT, such as 'past.*=present.*'", flag);
  if (!states.emplace(flag.substr(0, equals), flag.substr(equals + 1)).second)
    invalidInput("--state is given twice for \"{}\"", flag.substr(0, equals));
}

}  // namespace

std::map<std::string, std::vector<Range>> shapesOf(const Arguments& arguments) {
  std::map<std::string, std::vector<Range>> shapes;
  for (const std::string& shape : arguments.shapes) addShape(shapes, shape);
  return shapes;
}

Options optionsOf(const Arguments& arguments) {
  Options options = arguments.options;
  options.precision = precisionOf(arguments.precision);
  options.onProgress = Progress::report;
  options.onWarning = [](const std::string& message) { printNotice("warning: " + message); };
  options.shapes = shapesOf(arguments);
  for (const std::string& state : arguments.states) addState(options.state, state);
  options.samples = samplesIn(arguments.samples, arguments);
  if (!arguments.target.empty() && arguments.command != "inspect")
    options.device += "@" + arguments.target;
  if (!arguments.tuneLog.empty()) {
    options.tune = true;
    writeFile(arguments.tuneLog, "");
    // A line at a time, so that the log outlives a kernel that hangs.
    options.onTuningLine = [path = arguments.tuneLog](const std::string& line) {
      std::ofstream(path, std::ios::app) << line << '\n';
    };
  }
  return options;
}

void announceDevice(const Arguments& arguments, const Model& model) {
  if (arguments.options.device == "auto")
    printNotice("using " + model.device() + ": " + deviceReason(model));
}

}  // namespace smalti::cli
