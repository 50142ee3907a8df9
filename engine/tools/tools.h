#pragma once

// What the API's tools work out about a model.

#include <map>

#include "engine/compiler/saved/source.h"
#include "engine/runtime/plan/fusion.h"
#include "engine/support/settings.h"
#include "ops/graph/graph.h"

namespace smalti::internal::engine {

/// ops::interpret's counterpart: fuses and compiles `graph` for `device`, and runs it once. To run
/// it again without compiling, keep a Runner of a LoadedModel.
std::vector<ops::Tensor> runGraph(ops::Graph graph, std::shared_ptr<const Device> device,
                                  const std::vector<ops::Tensor>& inputs,
                                  const Settings& settings = {});

struct Divergence {
  std::vector<double> errors;  ///< Relative L2, for each of the graph's outputs
  /// If any is over the tolerance: the value at which results first part, and the error there.
  std::vector<std::string> origins;
  double error = 0;
};

/// Runs `graph` on `device` and in the interpreter. If they disagree, it bisects: it cuts the graph
/// after some value, makes outputs of all that crosses the cut, and compares those.
Divergence findDivergence(const ops::Graph& graph, const std::shared_ptr<const Device>& device,
                          const std::vector<ops::Tensor>& inputs, const Settings& settings,
                          double tolerance);

struct Overflows {
  WideNodes nodes;
  std::map<std::string, double> peaks;  ///< The largest magnitude met, for each of those
};

/// Finds what would not fit if a graph ran with Float16 as its precision. It looks at the values
/// that the passes would narrow, after they have folded scales and merged nodes, and computes them
/// in Float32 with the interpreter; so it needs no device, and a mask raises no alarm.
class OverflowFinder {
 public:
  /// A quarter of Float16's largest number, since samples are not the worst that inputs can do.
  static constexpr double limit = 0x1p14;

  explicit OverflowFinder(ops::Graph graph);

  /// Adds the nodes that these inputs take beyond the limit.
  void observe(const std::vector<ops::Tensor>& inputs, Overflows& found);

 private:
  void runPassesSparing(const std::set<std::string>& results);
  Overflows measure(const std::vector<ops::Tensor>& inputs);

  ops::Graph imported_;
  ops::Graph graph_;  ///< After the passes
  std::set<std::string> spared_;
  std::vector<bool> narrowed_;            ///< By value. Here they have their Float32 type back.
  std::set<std::string> narrowByDesign_;  ///< The nodes that the model itself makes Float16
  bool hasSeenWeights_ = false;
};

/// Roughly how long a kernel's arithmetic and memory traffic take, apart from starting it.
double secondsOfWork(const KernelCost& cost, ops::ElementType operandType, const Device& device);

/// What `--device auto` decides once it has a model and the best of the machine's devices.
struct DeviceChoice {
  bool takesCpu;
  std::string reason;
};

/// Between `gpu` and a CPU with the target `cpu`, by estimates of one run from host memory to host
/// memory. A dimension counts at its limit or, without one, as 1 if it is an input's first and else
/// as 128.
DeviceChoice chooseDevice(const Source& source, const codegen::Target& cpu, const Device& gpu);

/// If the source's device is a GPU on which its model would fail or be slower, puts a CPU of
/// `threads` in its place. Says why it has the device that it then has.
std::string settleDevice(Source& source, int threads);

}  // namespace smalti::internal::engine
