#include <smalti/session.h>

#include <algorithm>
#include <cmath>

#include "cli/arguments/options.h"
#include "cli/commands/commands.h"
#include "cli/inputs/batches.h"
#include "cli/inputs/inputs.h"
#include "cli/outputs/outputs.h"
#include "cli/outputs/results.h"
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

void printTopClasses(const Labels& labels, const Value& output) {
  constexpr int64_t rowsShown = 8;
  const int64_t rows = labels.rowsIn(output);
  for (int64_t row = 0; row < std::min(rows, rowsShown); ++row) {
    if (rows > 1) printLine("  row {}", row);
    const std::vector<LikelyClass> classes = labels.likeliest(std::get<Tensor>(output), row);
    if (classes.empty()) printLine("  no class: a score is NaN");
    for (const auto& [index, probability] : classes)
      printLine("  {:5.1f}%  {}", 100 * probability, labels[index]);
  }
  if (rows > rowsShown) printLine("  and {} more rows", rows - rowsShown);
}

Exit runOnce(const Arguments& arguments, const Model& model, const Labels& labels) {
  if (arguments.batch > 0 || isJsonLines(arguments.output)) {
    invalidInput("{} is for samples: give files or folders after the model, without -i",
                 arguments.batch > 0 ? "--batch" : "-o " + arguments.output);
  }
  const std::vector<Value> inputs = valuesOf(arguments, model.inputs(), IfMissing::Refuse);
  const OutputFolder folder(arguments.output, model.outputs());
  const std::vector<Value> outputs = Session(model).runValues(inputs);
  folder.write(outputs);
  labels.check(outputs);
  announceDevice(arguments, model);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool isTensor = std::holds_alternative<Tensor>(outputs[i]);
    if (!isTensor) printLine("{} {}", model.outputs()[i].name, describe(outputs[i]));
    for (const Tensor& tensor : tensorsIn(outputs[i]))
      printLine("{} {}: {}", isTensor ? model.outputs()[i].name : " ", describe(tensor),
                summarise(tensor));
    printTopClasses(labels, outputs[i]);
  }
  return Exit::Done;
}

Exit runSamples(const Arguments& arguments, const Model& model, const Labels& labels) {
  const int64_t rows = batchRowsOf(arguments, model);
  SampleStream samples(arguments, model.inputs(), rows);
  Results results(arguments, model.outputs(), labels);
  announceDevice(arguments, model);
  Batcher batcher(model, rows, [&](Sample& sample, const std::vector<Value>& outputs) {
    results.add(sample, outputs);
    samples.finish(sample);
  });
  while (std::optional<Sample> sample = samples.next()) batcher.add(std::move(*sample));
  batcher.flush();
  results.publish();
  return samples.conclude();
}

}  // namespace

Exit run(const Arguments& arguments) {
  const Labels labels(arguments);
  const Model model = Model::load(arguments.model, optionsOf(arguments));
  return hasSamples(arguments, model.inputs()) ? runSamples(arguments, model, labels)
                                               : runOnce(arguments, model, labels);
}

}  // namespace smalti::cli
