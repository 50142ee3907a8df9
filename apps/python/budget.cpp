#include "budget.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <smalti/budget.h>
#include <smalti/tools.h>

#include "../common/flags.h"
#include "arguments.h"
#include "arrays.h"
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

/// Calls `search` without the GIL, and so that Ctrl-C stops it.
template <class Search>
nb::dict carryOut(nb::handle request, const Search& search) {
  const auto model = nb::cast<fs::path>(request.attr("model"));
  const auto output = nb::cast<fs::path>(request.attr("output"));
  Options options =
      optionsOf(nb::cast<std::string>(request.attr("device")),
                nb::cast<std::string>(request.attr("precision")),
                nb::cast<int>(request.attr("threads")), nb::cast<Shapes>(request.attr("shapes")));
  options.wideNodes = nb::cast<std::vector<std::string>>(request.attr("wide"));

  const Ports ports = readModelInfo(model, options).inputs;
  const Device host("cpu");
  Borrower borrower(host);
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
  const ErrorBudget budget{nb::cast<double>(request.attr("max_error")),
                           samplesIn(request.attr("check")), interruption.options().shouldStop};

  BudgetReport report;
  try {
    const WithoutGil release;
    report = search(model, output, options, budget);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::Stopped) interruption.raise();
    throw;
  }
  return describe(report);
}

}  // namespace

nb::dict buildWithin(nb::handle request, const std::string& target, bool compact) {
  return carryOut(request, [&](const fs::path& model, const fs::path& engine,
                               const Options& options, const ErrorBudget& budget) {
    return buildEngine(model, engine, options, {{target}, !compact}, budget);
  });
}

nb::dict quantizeWithin(nb::handle request, const std::string& type) {
  return carryOut(request, [&](const fs::path& model, const fs::path& output,
                               const Options& options, const ErrorBudget& budget) {
    return quantizeModel(model, output, quantizedTypeOf(type), options, budget);
  });
}

}  // namespace smalti::python
