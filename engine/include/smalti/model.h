#pragma once

#include <filesystem>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "smalti/device.h"

namespace smalti {

/// The sizes that a dimension may have.
struct Range {
  static constexpr int64_t unlimited = std::numeric_limits<int64_t>::max();

  Range(int64_t size) : low(size), high(size) {}
  Range(int64_t low, int64_t high) : low(low), high(high) {}
  bool operator==(const Range&) const = default;

  int64_t low;
  int64_t high;
};

struct Dimension {
  Range sizes;
  /// Empty for a fixed size. Dimensions with the same name have the same size.
  std::string name;
};

/// An input or an output of a model.
struct Port {
  std::string name;
  ElementType type;
  std::vector<Dimension> shape;
  /// Whether it is a sequence of such tensors, and whether it may be absent: see smalti/value.h.
  bool sequence = false;
  bool optional = false;
  /// False if the number of its dimensions is not known before a run. `shape` is then empty.
  bool ranked = true;
};

/// What the Float32 operands of matmuls may round to, so that a GPU can use its tensor cores.
/// Default is the precision that a saved engine was built with, and otherwise Float32.
enum class Precision { Float32, TensorFloat32, Float16, BFloat16, Default };

struct Options {
  /// "cpu", "cuda[:N]", "hip[:N]", "opencl[:N]", or "auto" for the faster of the CPU and first GPU.
  /// "cuda@sm_80" runs an earlier card's code.
  std::string device = "auto";
  Precision precision = Precision::Default;
  /// The most that work on one call: to load, to compile, to run on the CPU or to copy for a GPU.
  /// Zero takes one for each core that the process may use.
  int threads = 0;
  /// The most that a GPU run spreads its kernels over.
  int streams = 4;
  /// Limits on inputs' dimensions, by input name. When every dimension has one, all the code is
  /// compiled at load; otherwise the first run at a much different size compiles more.
  std::map<std::string, std::vector<Range>> shapes;
  /// By input name, the output from which that input takes its value in the next run. Each session
  /// then keeps it on the device as a state, and the two leave the model's inputs and outputs. A
  /// `*` in both names stands for the same text: {"past_key_values.*", "present.*"}. If it is
  /// empty, a saved engine has the states that it was built with.
  std::map<std::string, std::string> state;
  /// Measures several schedules for each kernel, in the first run at such sizes, and remembers the
  /// fastest in the disk cache.
  bool tune = false;
  /// For debugging: waits for each kernel in turn, so that an error names the one that failed.
  bool stepByStep = false;
  /// Inputs whose outputs and intermediate tensors would take more memory are refused as invalid.
  int64_t mostRunBytes = Range::unlimited;
  /// Asked before anything is compiled, on the thread that loads or runs the model, so perhaps on
  /// several at once. False fails that call as unsupported.
  std::function<bool()> mayCompile;
  /// The nodes that compute and store float32 in spite of a 16-bit precision, by name or else by
  /// first output. `*` and `?` are wildcards.
  std::vector<std::string> wideNodes;
  /// Typical values of all the file's inputs, in host memory. With Precision::Float16, the tensors
  /// that these take near the end of its range stay float32, and `onWarning` lists them. A saved
  /// engine gets the code that they need.
  std::vector<std::vector<Tensor>> samples;

  // These are called one at a time, from any thread, and may not use the model.
  std::function<void(const std::string& activity, int done, int total)> onProgress;
  /// Gets this model's warnings, as the logger of smalti/host.h gets every model's.
  std::function<void(const std::string& message)> onWarning;
  /// Gets the tuner's measurements. With it, remembered choices are measured afresh.
  std::function<void(const std::string& line)> onTuningLine;

  /// A run at a new size takes code that was compiled for larger sizes, while its own is compiled
  /// on another thread. It then seldom waits, but rounding may differ between runs on the same
  /// inputs. `tune` turns this off.
  bool compileInBackground = false;
};

/// What a model's file says about itself.
struct Metadata {
  std::string producer;
  std::string graphName;
  std::string domain;
  std::string description;
  int64_t version = 0;
  std::map<std::string, std::string> properties;
};

/// A model compiled for a device. It is immutable: copies share it, and any number of threads may
/// use it at once. Its memory is returned when the last copy, session and device tensor has gone.
class SMALTI_API Model {
 public:
  /// `path` is an .onnx or an .onnxtxt file, or a saved engine (see smalti/saved.h) of any name.
  /// The model keeps its answers if its files are then overwritten, truncated or deleted; but
  /// libsmalti-runtime then throws for a run whose code it has not yet read.
  static Model load(const std::filesystem::path& path, const Options& options = {});
  /// The same for the contents of a saved engine, or of an .onnx file that has no external data.
  static Model fromBytes(std::span<const std::byte> bytes, const Options& options = {});
  /// The same without a copy of an engine's bytes, which must stay as they are while the model
  /// lives. If they are aligned to 64, a CPU reads its weights where they are.
  static Model borrow(std::span<const std::byte> bytes, const Options& options = {});

  const std::vector<Port>& inputs() const;
  const std::vector<Port>& outputs() const;
  /// The inputs that Options::state binds.
  const std::vector<Port>& states() const;
  /// Such as "cpu" or "cuda:0": what "auto" chose.
  std::string device() const;
  const Metadata& metadata() const;
  /// A saved engine's BuildOptions::notes.
  const std::map<std::string, std::string>& notes() const;

  /// Whether the graph proves that inputs may be joined along their first dimension, run as one,
  /// and the outputs split along theirs, with no change beyond rounding. It reads the whole graph.
  bool rowsAreIndependent() const;

  /// Waits for the code that Options::compileInBackground has been asked for so far.
  void awaitCompilation() const;

  // As its Device has them.
  Tensor allocate(ElementType type, Shape shape, Location location = Location::Device) const;
  void copy(const Tensor& from, const Tensor& to) const;

 private:
  friend detail::Access;
  struct State;
  explicit Model(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

}  // namespace smalti
