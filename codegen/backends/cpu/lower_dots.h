#pragma once

#include <set>

#include "codegen/backends/cpu/registers.h"

namespace smalti::internal::codegen::cpu {

/// Lowers a program's Dots, and the other statements on tiles that live in AMX.
class DotLowering {
 public:
  using AddressOf = std::function<ir::Value(int buffer, const Expr& offset)>;

  /// Emits its set-up where `f` now is, which must come before every statement.
  DotLowering(ir::Function& f, const Program& program, Registers& registers, AddressOf addressOf);
  void finish();

  bool isInMatrix(const Expr& tile) const;

  void lower(const Dot& dot);
  /// To, and of, such a tile.
  void lower(const Assign& assign);
  void lower(const Store& store);

 private:
  void lowerCodes(const Dot& dot);
  ElementType typeOf(const Expr& read) const { return program_.buffers[read.id()].type; }

  ir::Function& f_;
  const Program& program_;
  Registers& registers_;
  AddressOf addressOf_;
  std::set<int> matrixSums_;  ///< The ids of the tiles that live in AMX
};

}  // namespace smalti::internal::codegen::cpu
