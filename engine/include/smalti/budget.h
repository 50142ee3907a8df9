#pragma once

// Letting a budget for the error choose each node's precision.

#include "smalti/quantize.h"
#include "smalti/saved.h"

namespace smalti {

struct ErrorBudget {
  /// The most that any output may differ from the float32 model's: relative L2, over inputs like
  /// the samples.
  double maxError = 0;
  /// Inputs that only judge the result. If there are none, every second one of Options::samples is
  /// set aside for that. Each of the two sets needs four, and repeats do not count.
  std::vector<std::vector<Tensor>> checks;
  /// Asked between runs, on the calling thread. True ends the call with ErrorKind::Stopped.
  std::function<bool()> shouldStop;
};

/// One mix of precisions, as it was measured.
struct MixReport {
  std::string summary;  ///< For people: "30 nodes in int8, 24 in fp16"
  double error = 0;     ///< The worst output's, on the samples set aside
  /// With a margin for other inputs. The mix is within the budget if this is.
  double bound = 0;
  double seconds = 0;   ///< Of a run on the largest sample; zero if it was not timed
  std::string failure;  ///< Why it could not be made or run, if so. Its errors are then infinite.
};

struct NodeReport {
  std::string node;
  std::string precision;  ///< "fp32", "tf32", "fp16", "bf16", "int8", "fp8" or "int4"
  /// The worst output's error if only this node had BudgetReport::sensitivityTo; zero if it cannot.
  double sensitivity = 0;
};

struct BudgetReport {
  std::string device;  ///< On which everything was measured
  int samplesSearched = 0;
  int samplesSetAside = 0;
  MixReport chosen;
  std::vector<OutputError> errors;  ///< On the samples set aside
  /// The matmuls, convolutions and quantised lookups, the most sensitive first.
  std::vector<NodeReport> nodes;
  std::string sensitivityTo;  ///< A precision; empty if the model has no narrower one on the device
  std::vector<MixReport> tried;
};

// Both functions measure on Options::device, keep Options::wideNodes as they are, and refuse
// Options::state and Options::tune. If the budget cannot be met, they throw ErrorKind::Unsupported
// and write nothing.

/// Writes an engine with the fastest mix that it finds within the budget: of int8, fp8, fp16, bf16,
/// tf32 and float32 on a GPU, and of int8 and float32 on a CPU. `model` is ONNX, Options::precision
/// is left at its default, and there is one target, which this machine can run.
SMALTI_API BudgetReport buildEngine(const std::filesystem::path& model,
                                    const std::filesystem::path& engine, const Options& options,
                                    const BuildOptions& build, const ErrorBudget& budget);

/// Quantises the nodes that should save the most time within the budget, which holds when the
/// result runs with Options::precision.
SMALTI_API BudgetReport quantizeModel(const std::filesystem::path& model,
                                      const std::filesystem::path& output, QuantizedType type,
                                      const Options& options, const ErrorBudget& budget);

}  // namespace smalti
