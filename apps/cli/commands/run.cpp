#include <smalti/session.h>

#include <algorithm>
#include <cmath>

#include "cli/arguments/options.h"
#include "cli/commands/commands.h"
#include "cli/inputs/inputs.h"
#include "cli/outputs/outputs.h"
#include "cli/outputs/text.h"

namespace smalti::cli {
namespace {

/// A few elements in full, and more by their statistics.
std::string summarise(const Tensor& tensor) {
  const int64_t elements = tensor.elements();
  if (tensor.type() == ElementType::String && elements > 0) {
    const auto shown = tensor.strings().first(std::min<int64_t>(elements, 8));
    return fmt::format("\"{}\"{}", fmt::join(shown, "\" \""), elements > 8 ? " ..." : "");
  }
  if (elements <= 8) {
    std::vector<double> values;
    for (int64_t i = 0; i < elements; ++i) values.push_back(tensor.at(i));
    return elements == 0 ? "empty" : fmt::format("{:.7g}", fmt::join(values, " "));
  }
  double least = NAN, most = NAN, sum = 0;
  int64_t undefined = 0;
  for (int64_t i = 0; i < elements; ++i) {
    const double value = tensor.at(i);
    least = std::fmin(least, value);
    most = std::fmax(most, value);
    sum += std::isnan(value) ? 0 : value;
    undefined += std::isnan(value) ? 1 : 0;
  }
  return fmt::format("min {:.6g}, mean {:.6g}, max {:.6g}{}", least, sum / (elements - undefined),
                     most, undefined > 0 ? fmt::format(", {} NaN", undefined) : "");
}

}  // namespace

Exit run(const Arguments& arguments) {
  const auto labels =
      arguments.labels.empty() ? std::vector<std::string>() : readLabels(arguments.labels);
  const Model model = Model::load(arguments.model, optionsOf(arguments));
  const std::vector<Value> inputs = valuesOf(arguments, model.inputs(), IfMissing::Refuse);
  const OutputFolder folder(arguments.output, model.outputs());
  const std::vector<Value> outputs = Session(model).runValues(inputs);
  folder.write(outputs);

  const auto isLabelled = [&](const Value& output) {
    const auto* tensor = std::get_if<Tensor>(&output);
    return !labels.empty() && tensor != nullptr && holdsScores(*tensor, labels.size());
  };
  if (!labels.empty() && std::none_of(outputs.begin(), outputs.end(), isLabelled)) {
    std::vector<std::string> shapes;
    for (const Value& output : outputs) shapes.push_back(describe(output));
    invalidInput("{} has {} lines, and no output has that many classes: {}", arguments.labels,
                 labels.size(), fmt::join(shapes, ", "));
  }
  announceDevice(arguments, model);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool isTensor = std::holds_alternative<Tensor>(outputs[i]);
    if (!isTensor) printLine("{} {}", model.outputs()[i].name, describe(outputs[i]));
    for (const Tensor& tensor : tensorsIn(outputs[i]))
      printLine("{} {}: {}", isTensor ? model.outputs()[i].name : " ", describe(tensor),
                summarise(tensor));
    if (isLabelled(outputs[i])) printTopClasses(std::get<Tensor>(outputs[i]), labels);
  }
  return Exit::Done;
}

}  // namespace smalti::cli
