#pragma once

// One PTX instruction, as an inline-assembly string of the IR spells it:
//
//   @$4 ld.global.v2.b32 {$0, $1}, [$2+16];
//
// has the guard $4, and two operands: a list of two registers, and a list of one sum. At run time
// register $N is element N of an array of 64-bit words.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace smalti::internal::emulator {

struct Operand {
  /// A scalar is the sum of its registers and its literal. The sink `_` has neither.
  std::vector<int> registers;
  int64_t literal = 0;
  /// What braces or brackets enclose, or `|` joins.
  std::vector<Operand> parts;

  bool isList() const { return !parts.empty(); }
  const Operand& operator[](int position) const { return parts.at(position); }
};

struct Instruction {
  std::optional<int> guard;
  bool guardNegated = false;
  std::string opcode;  ///< With its qualifiers; empty for an empty string
  std::vector<Operand> operands;

  bool has(std::string_view qualifier) const { return opcode.find(qualifier) != opcode.npos; }
};

Instruction parseInstruction(std::string_view text);

}  // namespace smalti::internal::emulator
