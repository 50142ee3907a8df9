#pragma once

// Loads and stores of one vector's worth of elements.

#include "codegen/llvm/function.h"

namespace smalti::codegen::cpu {

/// Where each lane's element is.
struct Access {
  ElementType type;
  int lanes = 1;
  ir::Value pointer;
  /// Lane i is at `pointer` + i * `stride`, in bytes; or, if there is no stride, at `pointer` plus
  /// lane i of `offsets`.
  ir::Value stride;
  ir::Value offsets;
  ir::Value mask;          ///< A scalar or a vector
  bool invariant = false;  ///< The program never stores to this buffer
  bool isScratch = false;  ///< So a store may flush subnormals, as arithmetic on them would
};

class Memory {
 public:
  /// Emits its set-up where `f` now is, which must come before every access.
  explicit Memory(ir::Function& f);

  /// These two convert from and to the storage type.
  ir::Value load(const Access& access);
  void store(const Access& access, ir::Value value);

  /// Whether any, or every, lane of a mask is true.
  ir::Value any(ir::Value mask);
  ir::Value all(ir::Value mask);

 private:
  ir::Value loadOrZero(const Access& access, ir::Type type, ir::Value pointer, ir::Value mask);
  ir::Value pointerOfLane(const Access& access, int lane);
  ir::Value pointersOfLanes(const Access& access);
  ir::Value toStorage(const Access& access, ir::Value value);
  bool gathersInHardware(const Access& access) const;

  ir::Function& f_;
  ir::Value zeros_;  ///< What a load under a false mask reads instead, which saves a branch
};

}  // namespace smalti::codegen::cpu
