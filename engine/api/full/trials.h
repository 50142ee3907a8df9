#pragma once

// Measures mixes of precisions on a device, against the float32 model on the same device.

#include "engine/api/full/quantize.h"

#include "smalti/budget.h"

namespace smalti::detail {

/// A precision for every node.
struct Mix {
  Precision precision = Precision::Float32;
  engine::WideNodes wide;
  /// Null if no node is quantised.
  std::shared_ptr<const importers::Quantiser> quantiser;
  QuantizedType type = QuantizedType::Int8;
};

/// That of its quantised nodes, or else its precision, as the flags spell them.
std::string narrowestTypeOf(const Mix& mix);

struct Trial {
  Mix mix;
  MixReport report;         ///< Whose bound is from this mix's samples alone
  double typicalError = 0;  ///< The median sample's
  std::vector<OutputError> errors;
  std::vector<NodeReport> nodes;            ///< Without sensitivities
  std::map<std::string, double> secondsOf;  ///< An estimate for each layer's node
  /// The places among all the samples of those that are searched on, by their errors, downwards.
  std::vector<size_t> hardest;
};

enum class SampleRole { Searched, SetAside, Repeated };

/// As the flags spell them.
std::string flagFor(Precision precision);
std::string flagFor(QuantizedType type);

/// For only the sizes that it then meets, and without a progress bar of its own.
Model compileForSamples(engine::Source source);

/// Why `attempt` could not make or run a mix, whose rounding takes an index out of range, say;
/// empty if it could. An internal error says nothing about the mix, and ends the search.
std::string failureOf(const std::function<void()>& attempt);

class Trials {
 public:
  /// Divides the samples, and runs the source's model on them, on the source's device.
  Trials(engine::Source source, const Options& options, const ErrorBudget& budget);

  /// With its functions inlined, since each call has its own precision.
  const engine::Source& source() const { return source_; }
  /// Those that Options::wideNodes names.
  const std::set<std::string>& namedNodes() const { return namedNodes_; }
  const std::vector<importers::Layer>& layers() const { return layers_; }
  /// The caller's, without wide nodes, and with only the samples that are not set aside.
  const Options& options() const { return searched_; }
  int samplesSetAside() const;

  /// What would be compiled or saved for a mix.
  engine::Source sourceFor(const Mix& mix) const;
  /// Compiles it and runs every sample.
  Trial measure(const Mix& mix, bool timed);
  /// By node, the worst output's error if that node alone is rounded. It is measured on the samples
  /// that were hardest for `all`, which rounds every node, since those decide the margin.
  std::map<std::string, double> sensitivitiesOf(const importers::SwitchedModel& switched,
                                                const std::string& rounding,
                                                const Trial& all) const;

 private:
  /// Fills in the rest of a trial that has only its mix.
  void run(Trial& trial, const std::string& activity, bool timed) const;
  const std::vector<Tensor>& largestSample() const;
  void describeNodes(Session& session, Trial& trial) const;

  engine::Source source_;
  std::vector<importers::Layer> layers_;
  std::set<std::string> namedNodes_;
  Options all_;  ///< With every sample, and then the checks
  Options searched_;
  // For each of all_'s samples:
  std::vector<SampleRole> roles_;
  std::vector<std::vector<Tensor>> expected_;
  int measured_ = 0;
};

}  // namespace smalti::detail
