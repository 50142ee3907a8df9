#include "tests/codegen/emulator/ptx.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "ops/support/error.h"

namespace smalti::internal::emulator {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Instruction instruction() {
    Instruction result;
    if (accept('@')) {
      result.guardNegated = accept('!');
      expect('$');
      result.guard = integer();
    }
    skipSpace();
    const size_t end = std::min(text_.find_first_of(" \t\n;", position_), text_.size());
    result.opcode = text_.substr(position_, end - position_);
    position_ = end;
    if (!accept(';') && !atEnd()) {
      result.operands = list();
      accept(';');
    }
    if (!atEnd()) fail("the end of the instruction");
    return result;
  }

 private:
  std::vector<Operand> list() {
    std::vector<Operand> operands{operand()};
    while (accept(',')) operands.push_back(operand());
    return operands;
  }

  Operand operand() {
    if (accept('{')) return listUntil('}');
    if (accept('[')) return listUntil(']');
    const Operand first = scalar();
    return accept('|') ? Operand{.parts = {first, scalar()}} : first;
  }

  Operand listUntil(char closing) {
    Operand result{.parts = list()};
    expect(closing);
    return result;
  }

  Operand scalar() {
    Operand result;
    if (accept('_')) return result;
    do {
      if (accept('$')) {
        result.registers.push_back(integer());
      } else {
        result.literal += integer();
      }
    } while (accept('+'));
    return result;
  }

  int64_t integer() {
    const char* start = text_.c_str() + position_;
    char* end = nullptr;
    const int64_t value = std::strtoll(start, &end, 0);
    if (end == start) fail("a number");
    position_ += end - start;
    return value;
  }

  void skipSpace() {
    while (std::isspace(static_cast<unsigned char>(text_[position_]))) ++position_;
  }

  bool atEnd() {
    skipSpace();
    return position_ == text_.size();
  }

  bool accept(char symbol) {
    if (atEnd() || text_[position_] != symbol) return false;
    ++position_;
    return true;
  }

  void expect(char symbol) {
    if (!accept(symbol)) fail(fmt::format("'{}'", symbol));
  }

  [[noreturn]] void fail(std::string_view expected) const {
    ops::internalError("expected {} at column {} of \"{}\"", expected, position_ + 1, text_);
  }

  std::string text_;
  size_t position_ = 0;
};

}  // namespace

Instruction parseInstruction(std::string_view text) { return Parser(text).instruction(); }

}  // namespace smalti::internal::emulator
