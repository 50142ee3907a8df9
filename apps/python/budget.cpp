#include "budget.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <smalti/budget.h>
#include <smalti/tools.h>
#include <algorithm>

#include "../common/flags.h"
#include "arguments.h"
#include "arrays.h"
#include "call_progress.h"
#include "generation.h"
#include "interruption.h"

namespace smalti::python {
namespace {

namespace fs = std::filesystem;

nb::tuple describe(const MixReport& mix) {
  return nb::make_tuple(textOf(mix.summary), mix.error, mix.bound, mix.seconds,
                        textOf(mix.failure));
}

nb::dict describe(const BudgetReport& report) {
  nb::list errors, nodes, tried;
  for (const auto& [name, error, cosine] : report.errors)
    errors.append(nb::make_tuple(textOf(name), error, cosine));
  for (const auto& [node, precision, sensitivity] : report.nodes)
    nodes.append(nb::make_tuple(textOf(node), precision, sensitivity));
  for (const MixReport& mix : report.tried) tried.append(describe(mix));
  nb::dict fields;
  fields["device"] = report.device;
  fields["samples_searched"] = report.samplesSearched;
  fields["samples_set_aside"] = report.samplesSetAside;
  fields["chosen"] = describe(report.chosen);
  fields["errors"] = errors;
  fields["nodes"] = nodes;
  fields["sensitivity_to"] = report.sensitivityTo;
  fields["tried"] = tried;
  return fields;
}

using Pins = std::map<std::string, Tensor>;

/// Calls `search` without the GIL, and with any budget, by which Ctrl-C stops it. It is given the
/// tensors of `pinned`, which the samples then lack.
template <class Search>
nb::object carryOut(nb::handle request, const nb::dict& pinned, const Search& search) {
  const auto model = nb::cast<fs::path>(request.attr("model"));
  const auto output = nb::cast<fs::path>(request.attr("output"));
  Options options =
      optionsOf(nb::cast<std::string>(request.attr("device")),
                nb::cast<std::string>(request.attr("precision")),
                nb::cast<int>(request.attr("threads")), nb::cast<Shapes>(request.attr("shapes")));
  options.wideNodes = nb::cast<std::vector<std::string>>(request.attr("wide"));

  const CallProgress progress(options, nb::cast<bool>(request.attr("shows_progress")));
  Ports ports;
  if (nb::list(request.attr("samples")).size() + nb::list(request.attr("check")).size() +
          pinned.size() >
      0) {
    const WithoutGil release;
    ports = readModelInfo(model, options).inputs;
  }
  const Device host("cpu");
  Borrower borrower(host);
  Pins pins;
  for (const auto& [key, value] : pinned) {
    const auto name = nb::cast<std::string>(key);
    const auto port = std::ranges::find(ports, name, &Port::name);
    if (port == ports.end())
      throw Error(ErrorKind::InvalidInput, "the model has no input \"" + name + "\" to pin");
    pins.emplace(name, borrower.readTensor(value, *port));
    ports.erase(port);
  }
  const auto samplesIn = [&](nb::handle feeds) {
    std::vector<std::vector<Tensor>> samples;
    for (const nb::handle feed : feeds) {
      samples.push_back(
          inOrder(nb::cast<nb::dict>(feed), ports,
                  [&](nb::handle it, const Port& port) { return borrower.readTensor(it, port); }));
    }
    return samples;
  };
  options.samples = samplesIn(request.attr("samples"));
  Interruption interruption(Py_None);
  std::optional<ErrorBudget> budget;
  if (!request.attr("max_error").is_none()) {
    budget = {nb::cast<double>(request.attr("max_error")), samplesIn(request.attr("check")),
              interruption.options().shouldStop};
  }

  std::optional<BudgetReport> report;
  try {
    const WithoutGil release;
    report = search(model, output, options, budget, pins);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::Stopped) interruption.raise();
    throw;
  }
  if (!report) return nb::none();
  return describe(*report);
}

}  // namespace

nb::object buildFor(nb::handle request, const std::string& target, bool compact,
                    const std::map<std::string, std::string>& state, const nb::dict& pinned,
                    nb::handle generator) {
  BuildOptions build{{target}, !compact};
  if (!generator.is_none()) build.generator = generatorSizesOf(nb::cast<nb::dict>(generator));
  return carryOut(request, pinned,
                  [&](const fs::path& model, const fs::path& engine, Options options,
                      const std::optional<ErrorBudget>& budget,
                      const Pins& pins) -> std::optional<BudgetReport> {
                    build.pins = pins;
                    options.state = state;
                    if (budget) return buildEngine(model, engine, options, build, *budget);
                    buildEngine(model, engine, options, build);
                    return std::nullopt;
                  });
}

nb::object quantizeWithin(nb::handle request, const std::string& type) {
  return carryOut(request, nb::dict(),
                  [&](const fs::path& model, const fs::path& output, const Options& options,
                      const std::optional<ErrorBudget>& budget, const Pins&) {
                    return quantizeModel(model, output, quantizedTypeOf(type), options,
                                         budget.value());
                  });
}

}  // namespace smalti::python
