#include "engine/tools/error_growth.h"

#include <algorithm>

#include "engine/tensors/tensors.h"
#include "importers/onnx_writer/shared_values.h"

namespace smalti::internal::engine {
namespace {

using importers::DataValue;
using Tensors = std::map<std::string, Tensor>;  ///< By the names of values
using Errors = std::map<std::string, double>;

Tensors byName(const std::vector<DataValue>& values, const std::vector<Tensor>& outputs) {
  Tensors tensors;
  for (const DataValue& value : values) {
    if (value.isShared) tensors.emplace(value.name, outputs.at(tensors.size()));
  }
  return tensors;
}

/// A value of another shape is taken for another value, and left out.
Errors errorsOf(const Tensors& actual, const Tensors& expected) {
  Errors errors;
  for (const auto& [name, tensor] : expected) {
    if (actual.at(name).shape() == tensor.shape())
      errors[name] = relativeError(actual.at(name), tensor);
  }
  return errors;
}

}  // namespace

std::vector<ErrorGrowth> findErrorGrowth(const importers::OnnxModel& original,
                                         const RunVariant& runOriginal,
                                         const importers::OnnxModel& changed,
                                         const RunVariant& runChanged) {
  const std::vector<DataValue> values = importers::dataValuesOf(original, changed);
  const Tensors expected = byName(values, runOriginal(exposing(original, values), {}));
  const Errors whole =
      errorsOf(byName(values, runChanged(exposing(changed, values), {})), expected);

  // A value that is right needs no replacing, which spares the integers that float32 would round.
  Tensors given = expected;
  std::erase_if(given, [&](const auto& entry) {
    return !whole.contains(entry.first) || whole.at(entry.first) == 0;
  });
  if (given.empty()) return {};
  std::vector<Tensor> further;
  for (const auto& [name, tensor] : given) further.push_back(tensor);
  const Errors own =
      errorsOf(byName(values, runChanged(exposing(changed, values, given), further)), given);

  std::vector<double> errors;  // A value that was not measured errs as its worst source does
  std::vector<ErrorGrowth> growths;
  for (const DataValue& value : values) {
    double before = 0;
    for (const size_t source : value.sources) before = std::max(before, errors[source]);
    errors.push_back(whole.contains(value.name) ? whole.at(value.name) : before);
    if (!own.contains(value.name) || own.at(value.name) == 0) continue;
    const ErrorGrowth growth{value.node, own.at(value.name), before, errors.back()};
    if (growths.empty() || growths.back().node != value.node) {
      growths.push_back(growth);
    } else if (growth.added > growths.back().added) {  // Another of its outputs
      growths.back() = growth;
    }
  }
  std::ranges::stable_sort(growths, std::greater(), &ErrorGrowth::added);
  return growths;
}

}  // namespace smalti::internal::engine
