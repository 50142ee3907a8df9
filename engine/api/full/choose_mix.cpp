#include "engine/api/full/choose_mix.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "codegen/target/mma_instruction.h"
#include "engine/tools/error_tally.h"
#include "engine/tools/search_cut.h"

namespace smalti::detail {
namespace {

using Nodes = std::set<std::string>;

/// Timings vary by about this much, and a mix that is tried later is the less accurate.
constexpr double leastSpeedup = 1.03;
constexpr int float16Digits = 11;

/// A narrower precision, and the mixes that give it to some of the nodes that can have it.
struct Narrowing {
  std::string name;
  std::vector<std::string> nodes;
  std::function<Mix(const Nodes& spared)> mixOf;
  std::function<importers::SwitchedModel()> switched;
  const Trial* all = nullptr;                                  ///< Of the mix that spares none
  std::optional<std::map<std::string, double>> sensitivities;  ///< Once they are measured
};

class Search {
 public:
  Search(Trials& trials, double maxError, bool timed)
      : trials_(trials), maxError_(maxError), timed_(timed) {}

  /// With the bound that all the mixes of its type so far give it.
  MixReport reportOf(const Trial& trial) const {
    MixReport report = trial.report;
    report.bound = engine::boundAmong({trial.typicalError, report.bound},
                                      errorsOfMixesIn(narrowestTypeOf(trial.mix)));
    return report;
  }

  bool passes(const Trial& trial) const { return reportOf(trial).bound <= maxError_; }

  const Trial& measure(const Mix& mix) { return tried_.emplace_back(trials_.measure(mix, timed_)); }

  /// The mix that every other is narrower than. Throws unless it passes.
  const Trial& start(const Mix& mix) {
    const Trial& trial = measure(mix);
    if (!passes(trial)) refuse(trial);
    return trial;
  }

  void noteFailure(const std::string& name, const std::string& failure) {
    tried_.push_back({.report = {name, INFINITY, INFINITY, 0, failure}});
  }

  /// The mix that passes with the most nodes narrow. `none` passes, and has none.
  const Trial& narrowest(const Trial& none, Narrowing& narrowing) {
    const Trial& all = *narrowing.all;
    if (passes(all)) return all;
    std::vector<engine::Roundable> ranked;
    for (const std::string& node : narrowing.nodes) {
      const auto seconds = none.secondsOf.find(node);
      ranked.push_back({node, sensitivitiesOf(narrowing)[node],
                        seconds == none.secondsOf.end() ? 0 : seconds->second});
    }
    engine::rankNodes(ranked, maxError_);
    std::map<size_t, const Trial*> byCount{{0, &none}, {ranked.size(), &all}};
    const auto boundOf = [&](size_t count) {
      if (const double jump = engine::largestJump(errorsOfMixesIn(narrowing.name));
          count > 0 && jump > maxError_)
        return jump;
      Nodes spared;
      for (size_t k = count; k < ranked.size(); ++k) spared.insert(ranked[k].node);
      if (!byCount.contains(count)) byCount[count] = &measure(narrowing.mixOf(spared));
      return reportOf(*byCount[count]).bound;
    };
    // A later cut can widen the margin of the one that passed, and then those below it are tried.
    size_t count = ranked.size();
    for (int round = 0; round < 2 && count > 0 && !passes(*byCount[count]); ++round) {
      count = engine::searchCut(std::span(ranked).first(count), maxError_, boundOf(0),
                                boundOf(count), boundOf);
    }
    const Trial* best = &none;
    for (const auto& [nodes, trial] : byCount) {
      if (passes(*trial)) best = trial;
    }
    return *best;
  }

  const Trial& fastest() const {
    const Trial* best = &tried_.front();
    for (const Trial& trial : tried_) {
      if (passes(trial) && trial.report.seconds * leastSpeedup < best->report.seconds)
        best = &trial;
    }
    return *best;
  }

  /// Whether it could pay to narrow some of the nodes that are all narrow in `all`.
  bool isPromising(const Trial& all) const {
    return all.report.seconds * leastSpeedup < fastest().report.seconds;
  }

  /// Of the mixes after the first.
  const Trial& mostAccurate() const {
    return *std::ranges::min_element(tried_.begin() + 1, tried_.end(), {},
                                     [&](const Trial& trial) { return reportOf(trial).bound; });
  }

  [[noreturn]] void refuse(const Trial& trial) const {
    const MixReport report = reportOf(trial);
    ops::unsupported("an error within {:g} cannot be met on {}: the nearest mix, {}, {}", maxError_,
                     trials_.source().device->name(), report.summary,
                     report.failure.empty()
                         ? fmt::format("gives {:.2e}, or {:.2e} with a margin for other inputs",
                                       report.error, report.bound)
                         : "fails: " + report.failure);
  }

  /// The report has the sensitivities to `narrowing`, unless that is null.
  Choice choose(const Trial& trial, Narrowing* narrowing) {
    BudgetReport report{.device = trials_.source().device->name(),
                        .samplesSearched = static_cast<int>(trials_.options().samples.size()),
                        .samplesSetAside = trials_.samplesSetAside(),
                        .chosen = reportOf(trial),
                        .errors = trial.errors,
                        .nodes = trial.nodes};
    if (narrowing != nullptr) {
      report.sensitivityTo = narrowing->name;
      for (NodeReport& node : report.nodes)
        node.sensitivity = sensitivitiesOf(*narrowing)[node.node];
      std::ranges::stable_sort(report.nodes, std::greater(), &NodeReport::sensitivity);
    }
    for (const Trial& other : tried_) report.tried.push_back(reportOf(other));
    return {trial.mix, std::move(report)};
  }

 private:
  std::vector<engine::MixErrors> errorsOfMixesIn(const std::string& type) const {
    std::vector<engine::MixErrors> errors;
    for (const Trial& trial : tried_) {
      if (narrowestTypeOf(trial.mix) == type && trial.report.failure.empty())
        errors.push_back({trial.typicalError, trial.report.bound});
    }
    return errors;
  }

  std::map<std::string, double>& sensitivitiesOf(Narrowing& narrowing) {
    if (narrowing.sensitivities) return *narrowing.sensitivities;
    importers::SwitchedModel switched;
    const std::string failure = failureOf([&] { switched = narrowing.switched(); });
    if (!failure.empty()) noteFailure("sensitivities to " + narrowing.name, failure);
    if (switched.nodes.empty()) return narrowing.sensitivities.emplace();
    return narrowing.sensitivities.emplace(
        trials_.sensitivitiesOf(switched, narrowing.name, *narrowing.all));
  }

  Trials& trials_;
  double maxError_;
  bool timed_;
  std::deque<Trial> tried_;  ///< Whose addresses last
};

/// Every node in `precision` but the `wide` ones, and any that the samples overflow.
/// `warning` gets the list of the latter.
Mix uniformMix(const Trials& trials, Precision precision, const Nodes& wide, std::string& warning) {
  engine::Source source = trials.sourceFor({precision});
  source.settings.wide.whole = wide;
  source.settings.warn = [&](const std::string& message) { warning = message; };
  widen(source, trials.options());
  return {precision, source.settings.wide};
}

/// `all` has every layer in fp16.
Narrowing toFloat16(const Trials& trials, const Trial& all) {
  Narrowing narrowing{.name = flagFor(Precision::Float16), .all = &all};
  for (const importers::Layer& layer : trials.layers()) {
    if (!all.mix.wide.whole.contains(layer.node)) narrowing.nodes.push_back(layer.node);
  }
  narrowing.mixOf = [&](const Nodes& spared) {
    Mix mix = all.mix;
    for (const auto& [node, members] : trials.layers()) {
      if (spared.contains(node)) mix.wide.whole.insert(members.begin(), members.end());
    }
    return mix;
  };
  narrowing.switched = [&] {
    return importers::withRoundedOperands(trials.source().model, float16Digits);
  };
  return narrowing;
}

/// Tries the mix that quantises every node. Those that a mix spares are as in `rest`.
Narrowing toQuantized(Search& search, importers::Quantiser calibrated, QuantizedType type,
                      const Mix& rest) {
  const auto all = std::make_shared<const importers::Quantiser>(std::move(calibrated));
  const auto mixOf = [=](const Nodes& spared) {
    return Mix{rest.precision, rest.wide,
               std::make_shared<const importers::Quantiser>(all->sparing(spared)), type};
  };
  return {flagFor(type), all->quantisedNodes(), mixOf, [all] { return all->switched(); },
          &search.measure(mixOf({}))};
}

/// Fixed scales would clip the inputs that are larger than any sample, by an amount that the
/// samples cannot show.
importers::Quantiser perRowQuantiser(const Trials& trials, QuantizedType type) {
  return quantiserOf(trials.source().model, type, importers::ActivationScales::PerRow,
                     trials.namedNodes());
}

void calibrateOnSearched(const Trials& trials, std::vector<importers::Quantiser*> quantisers) {
  ops::inContext("of the samples that are not set aside",
                 [&] { calibrate(std::move(quantisers), trials.options()); });
}

/// Lookups in tables only shrink the file.
importers::Quantiser withoutLookups(const importers::Quantiser& all, const Trials& trials) {
  Nodes lookups(all.quantisedNodes().begin(), all.quantisedNodes().end());
  for (const importers::Layer& layer : trials.layers()) lookups.erase(layer.node);
  return all.sparing(lookups);
}

std::vector<QuantizedType> quantizedTypesOf(const codegen::Target& target) {
  std::vector<QuantizedType> types;
  if (!target.isGpu() || codegen::usesMma(target, ops::ElementType::Int8))
    types.push_back(QuantizedType::Int8);
  if (target.hasFloat8Mma()) types.push_back(QuantizedType::Float8);
  return types;
}

/// One for each type that the device and the model allow. The search notes why any other has none.
std::map<QuantizedType, importers::Quantiser> calibratedQuantisers(Search& search,
                                                                   const Trials& trials) {
  std::map<QuantizedType, importers::Quantiser> quantisers;
  std::vector<importers::Quantiser*> made;
  for (const QuantizedType type : quantizedTypesOf(trials.source().device->target())) {
    const std::string failure = failureOf([&] {
      made.push_back(&quantisers.emplace(type, perRowQuantiser(trials, type)).first->second);
    });
    if (!failure.empty()) search.noteFailure(flagFor(type), failure);
  }
  const std::string failure = failureOf([&] { calibrateOnSearched(trials, made); });
  if (failure.empty()) return quantisers;
  for (const auto& [type, quantiser] : quantisers) search.noteFailure(flagFor(type), failure);
  return {};
}

/// 8-bit operands have hundreds of times the squared error of 11-bit ones. So where the latter take
/// half the budget, too few nodes could be quantised to repay a search.
bool leavesRoomForBytes(const Trial& floats, double maxError) {
  const Precision precision = floats.mix.precision;
  const bool has11Bits = precision == Precision::Float16 || precision == Precision::TensorFloat32;
  return !has11Bits || 2 * floats.report.bound <= maxError;
}

bool hasTensorFloat32(codegen::Target target) {
  target.tensorFloat32 = true;
  const codegen::MmaInstruction* mma = codegen::mmaInstructionOf(target, ops::ElementType::Float32);
  return target.hasWarpgroupTf32() || (mma != nullptr && mma->rounds);
}

/// Tries a GPU's narrow floats, after `float32`.
Narrowing tryFloats(Search& search, const Trials& trials, const Trial& float32,
                    std::string& overflows) {
  const Nodes& named = trials.namedNodes();
  const Trial& all = search.measure(uniformMix(trials, Precision::Float16, named, overflows));
  // It has the range that fp16 lacks, and is otherwise no faster and less accurate.
  if (!overflows.empty() || !all.report.failure.empty())
    search.measure(uniformMix(trials, Precision::BFloat16, named, overflows));
  Narrowing narrowing = toFloat16(trials, all);
  if (search.passes(all)) return narrowing;
  // tf32 spares no node.
  if (named.empty() && hasTensorFloat32(trials.source().device->target()))
    search.measure({Precision::TensorFloat32});
  if (search.isPromising(all)) search.narrowest(float32, narrowing);
  return narrowing;
}

void warnOfOverflows(const std::string& overflows, const Mix& mix, const Options& options) {
  if (!overflows.empty() && mix.precision == Precision::Float16)
    settingsOf(options).warn(overflows);
}

}  // namespace

Choice chooseFastestMix(Trials& trials, double maxError) {
  const codegen::Target& target = trials.source().device->target();
  Search search(trials, maxError, /*timed=*/true);
  std::string overflows;
  const Trial& float32 =
      search.start(uniformMix(trials, Precision::Float32, trials.namedNodes(), overflows));
  std::vector<Narrowing> narrowings;
  if (target.isGpu()) narrowings.push_back(tryFloats(search, trials, float32, overflows));

  const Trial& floats = search.fastest();
  if (leavesRoomForBytes(floats, maxError)) {
    for (const auto& [type, quantiser] : calibratedQuantisers(search, trials)) {
      Narrowing& narrowing = narrowings.emplace_back(
          toQuantized(search, withoutLookups(quantiser, trials), type, floats.mix));
      if (search.isPromising(*narrowing.all)) search.narrowest(floats, narrowing);
    }
  }

  const Trial& best = search.fastest();
  warnOfOverflows(overflows, best.mix, trials.options());
  const auto narrowest =
      best.mix.quantiser ? std::ranges::find(narrowings, flagFor(best.mix.type), &Narrowing::name)
                         : narrowings.begin();
  return search.choose(best, narrowest == narrowings.end() ? nullptr : &*narrowest);
}

Choice chooseQuantizedMix(Trials& trials, QuantizedType type, double maxError) {
  const Options& options = trials.options();
  Search search(trials, maxError, /*timed=*/false);
  std::string overflows;
  // The file cannot say which nodes are wide, so those that are named only stay unquantised.
  const Trial& floats = search.start(uniformMix(trials, options.precision, {}, overflows));
  importers::Quantiser quantiser = perRowQuantiser(trials, type);
  calibrateOnSearched(trials, {&quantiser});
  Narrowing narrowing = toQuantized(search, std::move(quantiser), type, floats.mix);
  const Trial& best = search.narrowest(floats, narrowing);
  if (!best.mix.quantiser || best.mix.quantiser->quantisedNodes().empty())
    search.refuse(search.mostAccurate());
  warnOfOverflows(overflows, best.mix, options);
  return search.choose(best, &narrowing);
}

}  // namespace smalti::detail
