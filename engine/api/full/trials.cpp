#include "engine/api/full/trials.h"
#include "engine/api/common/session_state.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <thread>

#include "engine/support/digest.h"
#include "engine/tools/error_tally.h"
#include "engine/tools/search_cut.h"
#include "importers/onnx/model/inline_functions.h"
#include "ops/support/fork.h"

namespace smalti::detail {
namespace {

using Role = SampleRole;
using Sample = std::vector<Tensor>;
using Tallies = std::vector<engine::ErrorTally>;  ///< By output

/// With fewer, their spread says too little about that of other inputs.
constexpr int fewestSamples = 4;

// Sensitivities only rank the nodes, so they take as few samples as give this many elements of
// every output.
constexpr int64_t sensitivityElements = 4096;
constexpr int64_t fewestSensitivitySamples = 2, mostSensitivitySamples = 8;

std::string digestOf(const Sample& sample) {
  std::string digests;
  for (const Tensor& tensor : sample) {
    const ops::Tensor& host = hostTensorOf(tensor);
    const std::string_view bytes(reinterpret_cast<const char*>(host.data()), host.bytes());
    digests += engine::digestOf({engine::listOf(host.shape()), bytes});
  }
  return digests;
}

/// Of each sample, of which the last `checks` are ErrorBudget::checks. Throws if they are too few.
std::vector<Role> rolesOf(const std::vector<Sample>& samples, size_t checks) {
  std::set<std::string> seen;
  std::vector<Role> roles;
  for (const Sample& sample : samples) {
    // Alternately, since a folder is often sorted by class or by length.
    const bool isAside =
        checks > 0 ? roles.size() + checks >= samples.size() : seen.size() % 2 == 1;
    const bool isNew = seen.insert(digestOf(sample)).second;
    roles.push_back(!isNew ? Role::Repeated : isAside ? Role::SetAside : Role::Searched);
  }
  const auto searched = std::ranges::count(roles, Role::Searched);
  const auto setAside = std::ranges::count(roles, Role::SetAside);
  if (std::min(searched, setAside) >= fewestSamples) return roles;
  if (checks > 0) {
    ops::invalidInput(
        "--max-error needs at least {0} different samples, and {0} other inputs to check; "
        "there are {1} and {2}",
        fewestSamples, searched, setAside);
  }
  ops::invalidInput(
      "--max-error needs at least {} different samples, since half are set aside to check the "
      "result; there are {}",
      2 * fewestSamples, seen.size());
}

/// The caller's callback, which also ends the search when the budget says to.
auto progressOf(const Options& options, const ErrorBudget& budget) {
  return [report = options.onProgress, shouldStop = budget.shouldStop,
          caller = std::this_thread::get_id()](const std::string& activity, int done, int total) {
    if (shouldStop && std::this_thread::get_id() == caller && shouldStop())
      throw engine::Stopped("the search was interrupted");
    if (report) report(activity, done, total);
  };
}

/// Any mix would seem to have no error on such a sample.
bool isOnlyNan(const Sample& outputs) {
  bool hasNan = false;
  for (const Tensor& output : outputs) {
    const ops::Tensor& host = hostTensorOf(output);
    for (int64_t i = 0; i < host.elements(); ++i) {
      if (!std::isnan(host.realAt(i))) return false;
      hasNan = true;
    }
  }
  return hasNan;
}

void add(Tallies& tallies, const Sample& actual, const Sample& expected) {
  tallies.resize(expected.size());
  for (size_t k = 0; k < expected.size(); ++k)
    tallies[k].add(hostTensorOf(actual[k]), hostTensorOf(expected[k]));
}

double worstOf(const Tallies& tallies, double (engine::ErrorTally::*figure)() const) {
  double worst = 0;
  for (const engine::ErrorTally& tally : tallies) worst = std::max(worst, (tally.*figure)());
  return worst;
}

/// Of one run with its data on the device: the best of a few short rounds, since noise only adds.
double secondsOfRun(const Model& model, Session& session, const Sample& sample) {
  constexpr double roundSeconds = 0.02;
  constexpr int rounds = 7;
  Sample inputs, outputs;
  for (const Tensor& input : sample)
    model.copy(input, inputs.emplace_back(model.allocate(input.type(), input.shape())));
  for (const Shape& shape : session.outputShapes(sample))
    outputs.push_back(model.allocate(model.outputs()[outputs.size()].type, shape));
  double least = timeRuns(session, inputs, outputs, 1);
  for (int round = 0; round < rounds; ++round) {
    const int runs = static_cast<int>(std::clamp(roundSeconds / least, 1.0, 200.0));
    least = std::min(least, timeRuns(session, inputs, outputs, runs) / runs);
  }
  return least;
}

std::string summaryOf(const std::vector<NodeReport>& nodes, Precision precision) {
  std::vector<std::string> parts;
  for (const char* name : {"int4", "int8", "fp8", "fp16", "bf16", "tf32", "fp32"}) {
    const auto count = std::ranges::count(nodes, name, &NodeReport::precision);
    const char* noun = !parts.empty() ? "" : count == 1 ? " node" : " nodes";
    if (count > 0) parts.push_back(fmt::format("{}{} in {}", count, noun, name));
  }
  const std::string rest = flagFor(precision);
  if (parts.empty()) return "everything in " + rest;
  if (rest != flagFor(Precision::Float32) &&
      std::ranges::count(nodes, rest, &NodeReport::precision) == 0)
    parts.push_back("the rest in " + rest);
  return engine::join(parts);
}

}  // namespace

std::string flagFor(Precision precision) {
  switch (precision) {
    case Precision::TensorFloat32: return "tf32";
    case Precision::Float16: return "fp16";
    case Precision::BFloat16: return "bf16";
    default: return "fp32";
  }
}

std::string flagFor(QuantizedType type) {
  return type == QuantizedType::Int8 ? "int8" : type == QuantizedType::Float8 ? "fp8" : "int4";
}

std::string narrowestTypeOf(const Mix& mix) {
  return mix.quantiser ? flagFor(mix.type) : flagFor(mix.precision);
}

Model compileForSamples(engine::Source source) {
  const ops::ForkDelay delay;
  source.settings.progress = nullptr;
  source.state.clear();  // A sample has all the file's inputs
  const Options options{.device = source.device->name()};
  return compile(std::move(source), options, /*mayCompileAhead=*/false);
}

std::string failureOf(const std::function<void()>& attempt) try {
  attempt();
  return {};
} catch (const ops::Error& error) {
  if (error.kind() == ops::ErrorKind::Internal) throw;
  return error.what();
} catch (const Error& error) {
  if (error.kind() != ErrorKind::InvalidInput && error.kind() != ErrorKind::Unsupported) throw;
  return error.what();
}

Trials::Trials(engine::Source source, const Options& options, const ErrorBudget& budget)
    : source_(std::move(source)), all_(options) {
  for (const auto& declarations : {source_.model.inputs(), source_.model.outputs()}) {
    for (const Port& port : toPublic(declarations)) {
      if (port.type == ElementType::String || port.sequence || port.optional) {
        ops::unsupported("a budget for the error needs tensors of numbers, and \"{}\" is not one",
                         port.name);
      }
    }
  }
  auto [inlined, named] = importers::inlineFunctions(source_.model, options.wideNodes);
  source_.model = std::move(inlined);
  namedNodes_ = std::move(named);
  layers_ = importers::layersOf(source_.model);

  all_.wideNodes.clear();
  all_.samples.insert(all_.samples.end(), budget.checks.begin(), budget.checks.end());
  all_.onProgress = progressOf(options, budget);
  roles_ = rolesOf(all_.samples, budget.checks.size());
  searched_ = all_;
  searched_.samples.clear();
  Session session(compileForSamples(sourceFor({})));
  forEachSample(all_, "running in float32", [&](const Sample& sample) {
    const Role role = roles_[expected_.size()];
    if (role == Role::Searched) searched_.samples.push_back(sample);
    if (isOnlyNan(expected_.emplace_back(role == Role::Repeated ? Sample() : session.run(sample))))
      ops::invalidInput("float32 gives nothing but NaN for it, so it can show no error");
  });
}

int Trials::samplesSetAside() const {
  return static_cast<int>(std::ranges::count(roles_, Role::SetAside));
}

engine::Source Trials::sourceFor(const Mix& mix) const {
  engine::Source source = source_;
  source.model.digest.clear();  // Few mixes will ever be loaded again
  if (mix.quantiser) source.model = mix.quantiser->model();
  source.settings.precision = settingsOf({.precision = mix.precision}).precision;
  source.settings.wide = mix.wide;
  source.tensorFloat32 = mix.precision == Precision::TensorFloat32;
  if (source.tensorFloat32)
    source.device = deviceOf({.device = options().device, .precision = mix.precision});
  return source;
}

const Sample& Trials::largestSample() const {
  return *std::ranges::max_element(options().samples, {}, [](const Sample& sample) {
    int64_t bytes = 0;
    for (const Tensor& tensor : sample) bytes += tensor.bytes();
    return bytes;
  });
}

/// From the kernels, since nodes that share one, as attention's matmuls do, share its precision.
void Trials::describeNodes(Session& session, Trial& trial) const {
  const Mix& mix = trial.mix;
  std::map<std::string, std::string> precisions;
  for (const importers::Layer& layer : layers_) {
    const bool isWide = mix.wide.whole.contains(layer.node);
    precisions[layer.node] = flagFor(isWide ? Precision::Float32 : mix.precision);
  }
  const auto observe = [&](const engine::Segment&, engine::Executor& executor, engine::TensorViews,
                           engine::TensorViews) {
    const engine::Plan plan = executor.plan();
    for (const engine::KernelOutline& kernel : executor.bucket().fusion->kernels) {
      std::vector<std::string> nodes = kernel.origins;
      std::erase_if(nodes, [&](const std::string& node) { return !precisions.contains(node); });
      const double seconds = engine::secondsOfWork(engine::costOf(kernel, plan.symbols),
                                                   kernel.operandType, *source_.device);
      const bool staysWide = kernel.operandType == ops::ElementType::Float32 &&
                             mix.precision != Precision::TensorFloat32;
      for (const std::string& node : nodes) {
        trial.secondsOf[node] += seconds / static_cast<double>(nodes.size());
        if (kernel.multiplies && staysWide) precisions[node] = flagFor(Precision::Float32);
      }
    }
  };
  Access::stateOf(session).runForNew(largestSample(), observe);
  if (mix.quantiser) {
    for (const std::string& node : mix.quantiser->quantisedNodes())
      precisions[node] = flagFor(mix.type);
  }
  for (const auto& [node, precision] : precisions) trial.nodes.push_back({node, precision});
}

Trial Trials::measure(const Mix& mix, bool timed) {
  const std::string activity =
      fmt::format("trying mix {}, with {}", ++measured_, narrowestTypeOf(mix));
  options().onProgress(activity, 0, 1);
  Trial trial{.mix = mix};
  for (size_t place = 0; place < roles_.size(); ++place) {
    if (roles_[place] == Role::Searched) trial.hardest.push_back(place);
  }
  if (const std::string failure = failureOf([&] { run(trial, activity, timed); }); !failure.empty())
    trial.report = {narrowestTypeOf(mix), INFINITY, INFINITY, 0, failure};
  return trial;
}

void Trials::run(Trial& trial, const std::string& activity, bool timed) const {
  const Model model = compileForSamples(sourceFor(trial.mix));
  Session session(model);
  Tallies searched, setAside;
  size_t next = 0;
  forEachSample(all_, activity, [&](const Sample& sample) {
    const size_t place = next++;
    if (roles_[place] == Role::Repeated) return;
    add(roles_[place] == Role::Searched ? searched : setAside, session.run(sample),
        expected_[place]);
  });

  std::vector<double> shares(roles_.size());
  for (size_t k = 0; k < trial.hardest.size(); ++k) {
    double& share = shares[trial.hardest[k]];
    for (const engine::ErrorTally& tally : searched) share = std::max(share, tally.shareOf(k));
  }
  std::ranges::stable_sort(trial.hardest, std::greater(),
                           [&](size_t place) { return shares[place]; });
  describeNodes(session, trial);
  MixReport& report = trial.report;
  report.summary = summaryOf(trial.nodes, trial.mix.precision);
  report.error = worstOf(setAside, &engine::ErrorTally::relativeError);
  report.bound = std::max(worstOf(searched, &engine::ErrorTally::bound),
                          worstOf(setAside, &engine::ErrorTally::bound));
  trial.typicalError = std::midpoint(worstOf(searched, &engine::ErrorTally::medianError),
                                     worstOf(setAside, &engine::ErrorTally::medianError));
  if (timed) report.seconds = secondsOfRun(model, session, largestSample());
  for (const engine::ErrorTally& tally : setAside) {
    trial.errors.push_back(
        {model.outputs()[trial.errors.size()].name, tally.relativeError(), tally.lowestCosine()});
  }
}

std::map<std::string, double> Trials::sensitivitiesOf(const importers::SwitchedModel& switched,
                                                      const std::string& rounding,
                                                      const Trial& all) const {
  const std::string activity = "finding the nodes that are sensitive to " + rounding;
  const size_t nodes = switched.nodes.size();
  const int runs = static_cast<int>(std::min<size_t>(nodes, engine::mostSensitivityRuns));
  options().onProgress(activity, 0, runs);
  engine::Source source = sourceFor({});
  source.model = switched.model;
  Session session(compileForSamples(std::move(source)));

  int64_t smallest = sensitivityElements;
  for (const Tensor& output : expected_[0])
    smallest = std::clamp<int64_t>(output.elements(), 1, smallest);
  const auto samples =
      all.hardest | std::views::take(std::clamp(sensitivityElements / smallest,
                                                fewestSensitivitySamples, mostSensitivitySamples));
  int done = 0;
  const auto errorOf = [&](size_t first, size_t last) -> double {
    Sample switches;
    for (size_t k = 0; k < nodes; ++k)
      switches.emplace_back(ElementType::Bool, Shape()).set(0, first <= k && k < last ? 1 : 0);
    Tallies tallies;
    const std::string failure = failureOf([&] {
      for (const size_t position : samples) {
        Sample inputs = all_.samples[position];
        inputs.insert(inputs.end(), switches.begin(), switches.end());
        add(tallies, session.run(inputs), expected_[position]);
      }
    });
    options().onProgress(activity, ++done, runs);
    return failure.empty() ? worstOf(tallies, &engine::ErrorTally::relativeError) : INFINITY;
  };
  std::map<std::string, double> byNode;
  for (const double sensitivity : engine::findSensitivities(nodes, errorOf))
    byNode.emplace(switched.nodes[byNode.size()], sensitivity);
  if (done < runs) options().onProgress(activity, runs, runs);
  return byNode;
}

}  // namespace smalti::detail
