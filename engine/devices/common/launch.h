#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ops/types/element_type.h"

namespace smalti::internal::engine {

/// What a device must know of a program to load its code.
struct Linkage {
  struct Buffer {
    bool isConstant;
    bool isStored;
  };

  std::string name;
  // As in its Signature.
  std::vector<Buffer> buffers;
  bool faults = false;
  size_t symbols = 0;

  int64_t localBytes = 0;    ///< As in its Geometry
  bool usesFloat64 = false;  ///< Found only for SPIR-V, whose devices may lack it
};

/// A program that a device has loaded. Each device has its own kind.
class Function {
 public:
  virtual ~Function() = default;
  /// What loading found that will make it slow; usually nothing.
  virtual std::string warning() const { return {}; }
};

/// A codegen::TensorMap in plain numbers, outermost dimension first.
struct BoundTensorMap {
  ops::ElementType type;
  int word;                      ///< The entry of Launch::words that holds its buffer's address
  int64_t offset;                ///< Of the view in that buffer, in elements
  std::vector<int64_t> extents;  ///< In elements
  std::vector<int64_t> strides;  ///< In elements
  int swizzleBytes;
  std::vector<int> box;
  std::vector<int64_t> lowerCorner;
  std::vector<int64_t> upperCorner;
  std::vector<int> windowStrides;
  bool rounds = false;

  bool isIm2col() const { return !windowStrides.empty(); }
};

/// One call of a function, with everything evaluated.
struct Launch {
  std::shared_ptr<const Function> function;
  std::string label;  ///< For messages: the program's name and the model's nodes
  int64_t blocks;     ///< Positive
  int threads;
  int cluster;
  int64_t localBytes;
  /// One for each entry of the program's Signature, in its order.
  std::vector<uint64_t> words;
  std::vector<int64_t> bufferBytes;  ///< For each of the Signature's buffers
  std::vector<BoundTensorMap> tensorMaps;
  /// Roughly, its operations plus its bytes: whether it is worth waking other threads for.
  int64_t work = 0;

  /// In a list of launches, each follows the earlier ones on its stream and those in `after`. To
  /// run the list in order is always right.
  int stream = 0;
  std::vector<int> after;
  bool startsEarly = true;  ///< As in its Geometry

  /// The address of the first element of one of `tensorMaps`.
  uint64_t addressOf(const BoundTensorMap& map) const {
    return words[map.word] + map.offset * ops::bytesOf(map.type);
  }
};

}  // namespace smalti::internal::engine
