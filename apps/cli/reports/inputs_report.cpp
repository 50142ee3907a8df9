#include "cli/reports/inputs_report.h"

#include <set>

#include "cli/inputs/inputs.h"
#include "cli/outputs/text.h"

namespace smalti::cli {

std::vector<InputReport> reportInputs(const Arguments& arguments, const std::vector<Port>& ports,
                                      const std::vector<Tensor>& inputs) {
  const Assignment given = assignInputs(arguments.inputs, ports);
  std::set<std::string> known{""};
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!given[i]) continue;
    for (const Dimension& dimension : ports[i].shape) known.insert(dimension.name);
  }
  std::vector<InputReport> reports;
  for (size_t i = 0; i < ports.size(); ++i) {
    const Port& port = ports[i];
    InputReport& report =
        reports.emplace_back(InputReport{port.name, port.type, inputs[i].shape(),
                                         given[i].value_or(describeMadeUp(port)), !given[i]});
    for (size_t k = 0; k < port.shape.size(); ++k) {
      if (!known.contains(port.shape[k].name))
        report.madeUpSizes.push_back(fmt::format("{}={}", port.shape[k].name, report.shape[k]));
    }
  }
  return reports;
}

std::string describeInput(const InputReport& input) {
  return fmt::format("{} {}[{}], {} {}{}{}", input.name, nameOf(input.type),
                     fmt::join(input.shape, ","), input.isMadeUp ? "made up:" : "given as",
                     input.source, input.madeUpSizes.empty() ? "" : ", with ",
                     fmt::join(input.madeUpSizes, ", "));
}

}  // namespace smalti::cli
