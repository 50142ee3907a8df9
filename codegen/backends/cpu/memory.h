#pragma once

// Loads and stores of one vector's worth of elements.
//
// LLVM miscompiles masked accesses that it splits, widens or simplifies. It has loaded the
// all-false half of a split one without its mask, and stored a lone true lane at twice its width.
// So it gets a masked access only where the target has that instruction, for exactly one register,
// and never sees what the mask holds. Any other access is made of plain loads and stores.

#include "codegen/llvm/function.h"

namespace smalti::internal::codegen::cpu {

/// 0, 1, 2 and so on, as a vector of `type`.
ir::Value laneNumbers(ir::Type type, int lanes);

/// Where each lane's element is.
struct Access {
  ElementType type;
  int lanes = 1;
  ir::Value pointer;
  /// Lane i is at `pointer` + i * `stride`, in bytes; or, if there is no stride, at `pointer` plus
  /// lane i of `offsets`.
  ir::Value stride;
  ir::Value offsets;
  /// The same in elements, where they are constants.
  std::vector<int64_t> pattern;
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
  /// Loads adjacent elements if the scalar `condition` is true, and else gives zeros.
  ir::Value loadIf(ir::Value condition, Access access);

  /// Stores 2, 4, 8 or 16 vectors, of which the first goes to `access` and each of the others one
  /// element further. They are transposed in registers, so that each lane takes one store.
  void storeTransposed(const Access& access, ir::Values values);
  /// The same for any number of vectors that leave no gap between the lanes. Each has its own mask.
  void storeInterleaved(const Access& access, ir::Values values, ir::Values masks);

  /// Copies `bytes` with the processor's string instruction where that is faster than vectors, and
  /// else calls `otherwise`. `total` is the bytes that the whole program copies so.
  void copy(ir::Value to, ir::Value from, ir::Value bytes, ir::Value total,
            const std::function<void()>& otherwise);

  /// Whether any lane of a mask is true.
  ir::Value any(ir::Value mask);

 private:
  ir::Value all(ir::Value mask) { return f_.bitNot(any(f_.bitNot(mask))); }
  ir::Value loadOrZero(const Access& access, ir::Type type, ir::Value pointer, ir::Value mask);
  ir::Value wordsOf(ir::Value mask, int lanes);
  Access runOf(const Access& access, int64_t first, int width);
  ir::Value loadWhole(const Access& access);
  ir::Value loadByLane(const Access& access);
  ir::Value loadByRegister(const Access& access);
  ir::Value loadRegister(const Access& part);
  void storeByLane(const Access& access, ir::Value stored, ir::Value mask);
  void storeByRegister(const Access& access, ir::Value stored);

  bool hasMaskRegisters() const;
  int widestMasked() const;  ///< In bytes
  bool hasMaskedInstruction(const Access& access) const;
  /// `access` as one or two that each fill a register. The lanes that this adds are masked off.
  std::vector<Access> registersOf(const Access& access);
  ir::Value opaqueMask(const Access& part);

  ir::Type storedType(const Access& access) const;
  ir::Value pointerOfLane(const Access& access, int lane);
  /// What a masked instruction takes: the first lane's pointer if they are adjacent, else them all.
  ir::Value pointersOf(const Access& access);
  ir::Value toStorage(const Access& access, ir::Value value);

  ir::Function& f_;
  // What a load under a false mask reads instead, and what a store writes. Each saves a branch.
  ir::Value zeros_;
  ir::Value sink_;
};

}  // namespace smalti::internal::codegen::cpu
