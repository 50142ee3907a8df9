#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "codegen/target/target.h"
#include "codegen/tile/program.h"

namespace smalti::internal::codegen {

enum class CodeForm {
  LlvmIr,    ///< Optimised, as text
  Assembly,  ///< PTX, or the CPU's assembly language
  Loadable,  ///< What the device takes: PTX, or an object file for HostCode
};

/// Lowers a program to one function called `program.name`. Safe to call from several threads.
std::string compile(const Program& program, const Target& target,
                    CodeForm form = CodeForm::Loadable);

/// A descriptor that a launch passes by value, for TMA. The device encodes it from the
/// buffer's address and the symbols' values; what lies outside the view reads as zero.
struct TensorMap {
  View view;
  ElementType type;
  int swizzleBytes;  ///< 32, 64 or 128
  /// Tiled mode: the size of one copy along each dimension. Im2col mode: {pixels, channels}.
  std::vector<int> box;
  /// Im2col mode only, per spatial dimension, outermost first: the corners of the box in which
  /// the filter's first tap moves, and its stride.
  Exprs lowerCorner;
  Exprs upperCorner;
  std::vector<int> windowStrides;
  bool rounds = false;  ///< Whether a copy rounds Float32s to tf32
};

/// How to launch a program. Finding it takes no compilation.
struct Geometry {
  Expr blocks;  ///< A GPU's grid, in one dimension, or a CPU's tasks; zero means no launch
  int threads = 1;
  int cluster = 1;
  int64_t localBytes = 0;  ///< Dynamic shared memory for a block, or scratch for a CPU thread
  std::vector<TensorMap> tensorMaps;
};

Geometry geometryOf(const Program& program, const Target& target);

/// A CPU program, loaded into this process.
class HostCode {
 public:
  /// Runs the tasks [begin, end). `arguments` has a word for each entry of the Signature, and
  /// `scratch` is this thread's Geometry::localBytes, aligned to 64.
  using Entry = void (*)(const uint64_t* arguments, int64_t begin, int64_t end, void* scratch);

  HostCode(std::string_view object, const std::string& name);
  Entry entry() const { return entry_; }

 private:
  std::shared_ptr<void> memory_;
  Entry entry_ = nullptr;
};

}  // namespace smalti::internal::codegen
