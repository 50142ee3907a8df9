#include "codegen/target/mma_instruction.h"

namespace smalti::internal::codegen {
namespace {

using ops::ElementType;
using enum ElementType;
using enum MmaUnit;

constexpr MmaInstruction mma(MmaUnit unit, ElementType operand, const char* name, int rows, int k,
                             int kRun) {
  return {unit, operand, name, rows, 8, 4, k, kRun, true, operand == Float32};
}

constexpr MmaInstruction mfma(ElementType operand, const char* name, int k,
                              const char* processor = nullptr) {
  MmaInstruction instruction{Cdna, operand, name, 16, 16, 4, k, k / 4};
  instruction.stridesSums = operand == Float64;
  instruction.signedOnly = operand == Int8;
  instruction.processor = processor;
  return instruction;
}

constexpr MmaInstruction wmma(MmaUnit unit, ElementType operand, const char* name) {
  const bool third = unit == Rdna3;
  return {unit, operand, name, 16, 16, 2, 16, third ? 16 : 8, false, false, third, third};
}

constexpr MmaInstruction instructions[] = {
    mma(Turing, Float16, "m16n8k8.row.col.f32.f16.f16.f32", 16, 8, 2),
    mma(Turing, Int8, "m8n8k16.row.col.s32.s8.s8.s32", 8, 16, 4),
    mma(Hopper, Float64, "m16n8k8.row.col.f64.f64.f64.f64", 16, 8, 1),
    mma(Ampere, Int8, "m16n8k32.row.col.s32.s8.s8.s32", 16, 32, 4),
    mma(Ampere, Float16, "m16n8k16.row.col.f32.f16.f16.f32", 16, 16, 2),
    mma(Ampere, BFloat16, "m16n8k16.row.col.f32.bf16.bf16.f32", 16, 16, 2),
    mma(Ampere, Float32, "m16n8k8.row.col.f32.tf32.tf32.f32", 16, 8, 1),
    mma(Ampere, Float64, "m8n8k4.row.col.f64.f64.f64.f64", 8, 4, 1),
    mfma(Int8, "mfma.i32.16x16x16i8", 16, "gfx90a"),
    mfma(Int8, "mfma.i32.16x16x32.i8", 32),
    mfma(Float16, "mfma.f32.16x16x16f16", 16),
    mfma(BFloat16, "mfma.f32.16x16x16bf16.1k", 16),
    mfma(Float32, "mfma.f32.16x16x4f32", 4),
    mfma(Float64, "mfma.f64.16x16x4f64", 4),
    wmma(Rdna3, Int8, "wmma.i32.16x16x16.iu8"),
    wmma(Rdna3, Float16, "wmma.f32.16x16x16.f16"),
    wmma(Rdna3, BFloat16, "wmma.f32.16x16x16.bf16"),
    wmma(Rdna4, Int8, "wmma.i32.16x16x16.iu8"),
    wmma(Rdna4, Float16, "wmma.f32.16x16x16.f16"),
    wmma(Rdna4, BFloat16, "wmma.f32.16x16x16.bf16"),
};

/// A 16-bit float or a byte.
bool isNarrow(ElementType type) {
  return type != computeType(type) || type == Int8 || type == UInt8;
}

}  // namespace

bool usesWarpgroupMma(const Target& target, ElementType type) {
  return target.warpgroupMma && isNarrow(type);
}

const MmaInstruction* mmaInstructionOf(const Target& target, ElementType type) {
  if (usesWarpgroupMma(target, type)) return nullptr;
  for (const MmaInstruction& instruction : instructions) {
    const bool inherited = instruction.unit == Ampere && target.mmaUnit == Hopper;
    if ((instruction.unit == target.mmaUnit || inherited) &&
        instruction.operand == (type == UInt8 ? Int8 : type) &&
        (!instruction.processor || target.processor == instruction.processor) &&
        (!instruction.rounds || target.tensorFloat32)) {
      return &instruction;
    }
  }
  return nullptr;
}

bool usesMma(const Target& target, ElementType type) {
  return usesWarpgroupMma(target, type) || mmaInstructionOf(target, type) != nullptr;
}

bool usesTma(const Target& target, ElementType type) {
  return target.tma && isNarrow(type) && usesMma(target, type);
}

std::optional<AccumulatorLayout> accumulatorLayoutOf(const Target& target, ElementType type) {
  if (usesWarpgroupMma(target, type)) return {{4, 2}};
  const MmaInstruction* instruction = mmaInstructionOf(target, type);
  if (!instruction) return std::nullopt;
  return {{instruction->parts, instruction->columnRun()}};
}

int columnWarpsOf(const MmaInstruction& instruction, int64_t m, int64_t n, int warps) {
  int best = 1;
  int64_t least = INT64_MAX;
  for (int across = 1; warps % across == 0; across *= 2) {
    const int down = warps / across;
    if (m % (down * instruction.rows) != 0 || n % (across * instruction.lines) != 0) continue;
    // With whole groups of 32 columns, a thread stores 16 bytes at a time.
    const int64_t cost = m / down + n / across + (n / across % 32 == 0 ? 0 : 32);
    if (cost < least) {
      best = across;
      least = cost;
    }
  }
  return best;
}

}  // namespace smalti::internal::codegen
