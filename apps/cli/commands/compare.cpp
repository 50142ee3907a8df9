#include <smalti/tools.h>

#include <algorithm>

#include "cli/arguments/options.h"
#include "cli/commands/commands.h"
#include "cli/inputs/inputs.h"
#include "cli/inputs/sample_stream.h"
#include "cli/outputs/text.h"
#include "cli/reports/comparison.h"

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

Exit compareTwoModels(Arguments arguments) {
  if (std::filesystem::is_directory(arguments.otherModel)) {
    invalidInput("{} is a folder, where a second model is needed: samples are for comparing two",
                 arguments.otherModel);
  }
  ModelComparison comparison(arguments.model, arguments.otherModel, optionsOf(arguments));
  announceDevice(arguments, comparison.changed());
  const std::vector<Port> ports = comparison.original().inputs();
  const auto add = [&](const std::string& name, const std::vector<Value>& inputs) {
    comparison.add(name, tensorsFor(ports, inputs));
  };
  if (!arguments.samples.empty() && arguments.inputs.empty() && arguments.sampleSources.empty())
    arguments.sampleSources = {arguments.samples};

  Exit status = Exit::Done;
  if (hasSamples(arguments, ports)) {
    SampleStream samples(arguments, ports, /*ahead=*/1);
    while (std::optional<Sample> sample = samples.next()) {
      if (!sample->error) attempt(*sample, [&] { add(sample->name, sample->inputs); });
      samples.finish(*sample);
    }
    status = samples.conclude();
  } else if (arguments.inputs.empty() && !ports.empty()) {
    invalidInput("two models are compared on samples: give files, folders or \"-\" after them");
  } else {
    add(fmt::to_string(fmt::join(arguments.inputs, " ")),
        valuesOf(arguments, ports, IfMissing::Refuse));
  }

  const ComparisonReport report = std::move(comparison).finish();
  if (report.samples.empty()) return status;
  printLine("{} against {}, on {}:", arguments.otherModel, arguments.model,
            countOf(report.samples.size(), "sample"));
  printComparison(report);
  if (arguments.tolerance == 0) return status;
  const bool agrees = std::ranges::all_of(report.outputs, [&](const OutputComparison& output) {
    return output.error ? output.error->relativeError <= arguments.tolerance
                        : output.agreement.same == output.agreement.total;
  });
  printLine("{} within {:g}", agrees ? "agrees" : "does not agree", arguments.tolerance);
  return agrees ? status : Exit::Failed;
}

Exit compareWithInterpreter(const Arguments& arguments) {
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

}  // namespace

Exit compare(const Arguments& arguments) {
  return arguments.otherModel.empty() ? compareWithInterpreter(arguments)
                                      : compareTwoModels(arguments);
}

}  // namespace smalti::cli
