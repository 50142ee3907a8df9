#pragma once

// Looking inside a model and measuring it: what `smalti inspect`, `bench` and `compare` are made
// of. The reports tell what this version does: their text and numbers change as it improves.

#include <optional>

#include "smalti/session.h"

namespace smalti {

struct DeviceInfo {
  std::string name;  ///< For Options::device
  std::string description;
  /// Also for a CPU that an OpenCL driver offers, which "auto" never takes.
  bool isCpu = false;
  std::string obstacle;  ///< Why it cannot be used; empty if it can
};

/// "cpu", and then every device that a driver offers, in the order that "auto" prefers them.
///
/// A process cannot use CUDA if it is forked from one that has started it. So until something has,
/// and unless `mayStartCuda`, NVIDIA's GPUs are described more briefly, and OpenCL's devices are
/// left out if one of those can be used.
SMALTI_API std::vector<DeviceInfo> listDevices(bool mayStartCuda = false);

/// Why a model is on its device, for people: what "auto" weighed.
SMALTI_API std::string deviceReason(const Model& model);

struct ModelInfo {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  /// Every node that this version cannot run, with the reason.
  std::vector<std::string> unsupported;
  /// Whether its kernels depend on its inputs' values, so that `planOf` serves it and `planModel`
  /// and `printModel` do not.
  bool plannedByRuns = false;
  Metadata metadata;
};

/// Reads a model without compiling it. Of `options`, only the shapes matter.
SMALTI_API ModelInfo readModelInfo(const std::filesystem::path& path, const Options& options = {});

/// ModelInfo::plannedByRuns, of a model that is loaded.
SMALTI_API bool isPlannedByRuns(const Model& model);

/// The names of the inputs whose values decide which way an If goes, or how often a Loop runs. It
/// reads the model without compiling it.
SMALTI_API std::vector<std::string> inputsThatSteer(const std::filesystem::path& path);

struct KernelReport {
  std::string program;             ///< The template and its schedule
  std::string summary;             ///< Its kind and sizes
  std::vector<std::string> nodes;  ///< The model's nodes that it computes
  int64_t blocks = 0;              ///< A GPU's blocks, or a CPU's tasks
  int stream = 0;
  std::vector<int> after;  ///< The kernels on other streams that it waits for
  /// The host's steps divide a model with control flow into segments, which count from zero.
  int segment = 0;
  std::vector<int> reads;  ///< The earlier kernels of its segment whose results it reads
  int64_t operations = 0;
  int64_t bytes = 0;  ///< That it must read and write
  // Only `profile` sets these.
  double seconds = 0;
  double rooflineSeconds = 0;  ///< At the device's peak rates; zero if those are not known
};

/// An intermediate tensor's place in the arena.
struct BufferReport {
  int64_t offset = 0;
  int64_t bytes = 0;
  int firstKernel = 0;
  int lastKernel = 0;
};

/// How a model runs at one set of sizes.
struct PlanReport {
  std::string target;
  std::map<std::string, int64_t> sizes;  ///< By the names of dimensions
  std::vector<KernelReport> kernels;
  std::vector<BufferReport> buffers;
  std::vector<std::string> refusals;  ///< Why nodes were not fused
  int streams = 1;
  int64_t arenaBytes = 0;
  int64_t peakLiveBytes = 0;  ///< No arena could be smaller
  int64_t weightBytes = 0;
};

/// What to compile for, without running.
struct DryRun {
  /// "sm_90a", "sm_80", "x86-64-v3" and so on, which need no such device; empty for
  /// Options::device.
  std::string target;
  /// A size for every named dimension of the inputs. One that the model cannot take is clamped.
  std::map<std::string, int64_t> sizes;
};

SMALTI_API PlanReport planModel(const std::filesystem::path& path, const Options& options,
                                const DryRun& dryRun);

/// The forms that a model passes through, in order. Their text is for people, and may change.
enum class Stage { Imported, Graph, Kernels, Tile, Llvm, Assembly, Plan };

SMALTI_API std::string printModel(const std::filesystem::path& path, const Options& options,
                                  const DryRun& dryRun, Stage stage);

/// The plan that a session uses for `inputs`.
SMALTI_API PlanReport planOf(Session& session, const std::vector<Tensor>& inputs);

/// The same, with each kernel timed alone on the values that it meets in a run.
SMALTI_API PlanReport profile(Session& session, const std::vector<Tensor>& inputs,
                              const std::vector<Tensor>& outputs);

/// The seconds that `runs` runs take back to back, by the device's clock. The tensors must be in
/// the device's memory. Like `profile`, it leaves the session's states as they were.
SMALTI_API double timeRuns(Session& session, const std::vector<Tensor>& inputs,
                           const std::vector<Tensor>& outputs, int runs);

/// How much more of a GPU's memory is in use, by anyone, than just before the model was compiled.
SMALTI_API std::optional<int64_t> deviceBytesUsed(const Model& model);

struct Comparison {
  std::vector<double> errors;  ///< Relative L2, for each output
  /// If any is over the tolerance: the model's nodes at which results first part, and the error
  /// there.
  std::vector<std::string> divergingNodes;
  double divergence = 0;
};

/// Runs a model both on a device and in the reference interpreter, for host tensors.
SMALTI_API Comparison compareWithReference(const std::filesystem::path& path,
                                           const Options& options,
                                           const std::vector<Tensor>& inputs, double tolerance);

}  // namespace smalti
