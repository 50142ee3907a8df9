#include "codegen/backends/gpu/left_operand.h"

#include <cmath>

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/llvm/storage.h"
#include "codegen/tile/analysis.h"
#include "codegen/tile/packed_codes.h"

namespace smalti::internal::codegen {
namespace {

using ir::Value;
using ir::Values;

/// Quantised weights as pairs of 16-bit floats, for about three instructions a pair. Nothing unless
/// the two codes of each pair have the same place in the halves of a word.
Values unpackPairs(Thread& thread, const Dot& dot, ElementType type) {
  const bool isHalf = type == ElementType::Float16;
  const int mantissaBits = isHalf ? 10 : 7, bias = isHalf ? 15 : 127;
  const auto weight = asNarrowWeight(dot.left, type);
  if (!weight || weight->bits > mantissaBits) return {};
  const auto elementsOf = [&](const Expr& it) { return thread.atElements(it, {dot.m(), dot.k}); };
  const Exprs shifts = elementsOf(weight->shift), words = elementsOf(weight->word);
  const Exprs zeros = elementsOf(weight->zero), scales = elementsOf(weight->scale);
  Exprs parts;
  for (size_t low = 0; low < shifts.size(); low += 2) {
    const auto shift = shifts[low].integer();
    const Exprs own{words[low], zeros[low], scales[low]};
    if (!shift || shifts[low + 1].integer() != *shift + 16 ||
        own != Exprs{words[low + 1], zeros[low + 1], scales[low + 1]}) {
      return {};
    }
    parts.insert(parts.end(), own.begin(), own.end());
  }

  ir::Function& f = thread.f;
  const ir::Type real = ir::storageTypeOf(f.module(), type);
  const Values values = evaluate(thread, parts);
  Values pairs;
  for (size_t pair = 0; pair < shifts.size() / 2; ++pair) {
    const Value zero = ir::toStorage(f, values[3 * pair + 1], type);
    const Value scale = ir::toStorage(f, values[3 * pair + 2], type);
    // As many codes as the mantissa holds share a shift.
    const int64_t shift = shifts[2 * pair].integer().value();
    const int place = static_cast<int>(shift % (mantissaBits / weight->bits * weight->bits));
    const int exponent = mantissaBits - place;
    constexpr int64_t bothHalves = 0x10001;
    const Value bits =
        thread.vendor->maskAndSet(f.shiftRight(values[3 * pair], thread.word(shift - place)),
                                  thread.word((((1 << weight->bits) - 1) << place) * bothHalves),
                                  thread.word(((bias + exponent) << mantissaBits) * bothHalves));
    const Value raised = f.bitcast(bits, real.withLanes(2));
    const Value power = ir::floatConstant(real, std::ldexp(1, exponent));
    // A BFloat16 may not hold the sum of those two.
    const Value centred = isHalf || weight->zero.real() <= 128
                              ? f.subtract(raised, f.splat(f.add(power, zero), 2))
                              : f.subtract(f.subtract(raised, f.splat(power, 2)), f.splat(zero, 2));
    pairs.push_back(f.multiply(centred, f.splat(scale, 2)));
  }
  return pairs;
}

}  // namespace

ir::Values packLeftOperand(Thread& thread, const Dot& dot, int run) {
  ir::Function& f = thread.f;
  const ElementType type = operandTypeOf(thread.program, dot);
  Values values;
  for (const Value pair : unpackPairs(thread, dot, type))
    std::ranges::copy(f.lanesOf(pair), std::back_inserter(values));
  const bool isRounded = !values.empty();
  if (!isRounded) {
    values = evaluate(thread, thread.atElements(dot.left, {dot.m(), dot.k}));
    if (thread.program.checksOperands && type == ElementType::Float16)
      thread.report(Fault::Overflow, overflowsFloat16(f, values));
  }
  Values vectors;
  for (auto next = values.begin(); next != values.end(); next += run) {
    const Value vector = f.gather({next, next + run});
    vectors.push_back(isRounded ? vector : ir::toStorage(f, vector, type));
  }
  return vectors;
}

}  // namespace smalti::internal::codegen
