// Patterns that ptxas 13.0 miscompiles for sm_90. They are rewritten in the text, since LLVM would
// undo the change, and only its output shows which instructions meet.

#include <re2/re2.h>

#include <functional>
#include <set>

#include "codegen/backends/nvidia/ptx.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

using Registers = std::set<std::string>;
using Text = const std::string&;

/// Those in the lists that `pattern` captures.
Registers registersIn(Text ptx, const RE2& pattern) {
  static const RE2 name(R"((%r\d+))");
  Registers found;
  std::string each;
  for (re2::StringPiece rest = ptx, list; RE2::FindAndConsume(&rest, pattern, &list);) {
    while (RE2::FindAndConsume(&list, name, &each)) found.insert(each);
  }
  return found;
}

/// `pattern` captures an opcode, a result and an operand. `rule` gives other text for those, or
/// none.
std::string replaced(Text ptx, const RE2& pattern,
                     const std::function<std::string(Text, Text, Text)>& rule) {
  std::string text, result, operand;
  const char* copied = ptx.data();
  for (re2::StringPiece rest = ptx, opcode;
       RE2::FindAndConsume(&rest, pattern, &opcode, &result, &operand);) {
    const std::string other = rule(std::string(opcode), result, operand);
    if (other.empty()) continue;
    text.append(copied, opcode.data()).append(other);
    copied = rest.data();
  }
  return text.append(copied);
}

/// It pairs up scalar conversions to 16 bits where their operands are defined, even in a wgmma that
/// has not been waited for. It then serialises the MMAs, or fails to notice and reads unfinished
/// sums. An addition of -0 stays after the wait.
std::string anchorConversions(Text ptx) {
  static const RE2 sums(R"(wgmma\.mma_async\S* \{([^}]*))"),
      move(R"(mov\.b32\s+(%r\d+), (%r\d+);)");
  static const RE2 conversion(R"((cvt\.rn\.b?f16\.f32)\s+(%rs\d+), (%r\d+);)");
  Registers accumulators = registersIn(ptx, sums);
  for (size_t known = 0; known < accumulators.size();) {
    known = accumulators.size();
    std::string to, from;
    for (re2::StringPiece rest = ptx; RE2::FindAndConsume(&rest, move, &to, &from);) {
      if (accumulators.contains(from)) accumulators.insert(to);
    }
  }
  return replaced(ptx, conversion, [&](Text opcode, Text result, Text operand) {
    if (!accumulators.contains(operand)) return std::string();
    return fmt::format("{{ .reg .b32 sum; add.rn.f32 sum, {}, 0f80000000; {} {}, sum; }}", operand,
                       opcode, result);
  });
}

/// It drops a negation when it joins two signed minima or maxima into one of three operands. It
/// works in 32 bits, so narrower ones count too, and so do those that pass through a conversion.
std::string spellOutNegations(Text ptx) {
  static const RE2 extreme(R"((?:min|max)\.s(?:16|32))"),
      negation(R"((neg\.s(?:16|32))\s+(%rs?\d+), (%rs?\d+);)");
  if (!RE2::PartialMatch(ptx, extreme)) return ptx;
  return replaced(ptx, negation, [](Text opcode, Text result, Text operand) {
    return fmt::format("not.b{0} {1}, {2}; add.s{0} {1}, {1}, 1;", opcode.substr(5), result,
                       operand);
  });
}

}  // namespace

std::string avoidAssemblerFaults(const std::string& ptx) {
  return spellOutNegations(anchorConversions(ptx));
}

}  // namespace smalti::internal::codegen
