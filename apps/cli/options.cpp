#include "options.h"

#include <smalti/tools.h>

#include <fstream>

#include "../common/flags.h"
#include "samples.h"
#include "text.h"

namespace smalti::cli {

std::map<std::string, std::vector<Range>> shapesOf(const Arguments& arguments) {
  std::map<std::string, std::vector<Range>> shapes;
  for (const std::string& shape : arguments.shapes) addShape(shapes, shape);
  return shapes;
}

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
  options.shapes = shapesOf(arguments);
  options.wideNodes = arguments.wideNodes;
  options.samples = samplesIn(arguments.samples, arguments);
  if (!arguments.target.empty() && arguments.command != "inspect")
    options.device += "@" + arguments.target;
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
