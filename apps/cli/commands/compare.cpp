#include <smalti/tools.h>

#include "cli/arguments/options.h"
#include "cli/commands/commands.h"
#include "cli/inputs/inputs.h"
#include "cli/outputs/text.h"

namespace smalti::cli {
namespace {

double toleranceOf(const Arguments& arguments, const std::vector<Port>& outputs) {
  if (arguments.tolerance > 0) return arguments.tolerance;
  bool half = arguments.precision == "fp16" || arguments.precision == "tf32";
  bool brainFloat = arguments.precision == "bf16";
  for (const Port& output : outputs) {
    half |= output.type == ElementType::Float16;
    brainFloat |= output.type == ElementType::BFloat16;
  }
  return brainFloat ? 8e-2 : half ? 1e-2 : 1e-4;
}

/// What "auto" means where no speed is weighed.
std::string firstUsableDevice() {
  for (const DeviceInfo& device : listDevices()) {
    if (!device.isCpu && device.obstacle.empty()) return device.name;
  }
  return "cpu";
}

}  // namespace

Exit compare(const Arguments& arguments) {
  const Options options = optionsOf(arguments);
  const ModelInfo model = readModelInfo(arguments.model, options);
  const std::vector<Tensor> inputs = inputsOf(arguments, model.inputs);
  const double tolerance = toleranceOf(arguments, model.outputs);
  const Comparison comparison = compareWithReference(arguments.model, options, inputs, tolerance);

  if (options.device == "auto") printNotice("using " + firstUsableDevice());
  for (size_t i = 0; i < comparison.errors.size(); ++i) {
    printLine("{}: relative L2 error {:.2e}", model.outputs[i].name, comparison.errors[i]);
  }
  if (comparison.divergence <= tolerance) {
    printLine("agrees with the reference within {:g}", tolerance);
    return Exit::Done;
  }
  printLine("first diverges, by {:.2e}, at {}", comparison.divergence,
            fmt::join(comparison.divergingNodes, ", "));
  return Exit::Failed;
}

}  // namespace smalti::cli
