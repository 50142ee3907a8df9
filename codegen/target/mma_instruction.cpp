#include "codegen/target/mma_instruction.h"

namespace smalti::internal::codegen {
namespace {

using ops::ElementType;
using enum ElementType;
using enum MmaUnit;

constexpr MmaInstruction mma(MmaUnit unit, ElementType operand, const char* name, int rows,
                             int depth, int depthRun) {
  return {unit, operand, name, rows, 8, 4, depth, depthRun, true, operand == Float32};
}

constexpr MmaInstruction mfma(ElementType operand, const char* name, int depth,
                              const char* processor = nullptr) {
  MmaInstruction instruction{Cdna, operand, name, 16, 16, 4, depth, depth / 4};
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
    mma(Ampere, Int8, "m16n8k32.row.col.s32.s8.s8.s32", 16, 32, 4),
    mma(Ampere, Float16, "m16n8k16.row.col.f32.f16.f16.f32", 16, 16, 2),
    mma(Ampere, BFloat16, "m16n8k16.row.col.f32.bf16.bf16.f32", 16, 16, 2),
    mma(Ampere, Float32, "m16n8k8.row.col.f32.tf32.tf32.f32", 16, 8, 1),
    mma(Ampere, Float64, "m8n8k4.row.col.f64.f64.f64.f64", 8, 4, 1),
    mma(Warpgroup, Float32, "m16n8k8.row.col.f32.tf32.tf32.f32", 16, 8, 1),
    mma(Warpgroup, Float64, "m16n8k8.row.col.f64.f64.f64.f64", 16, 8, 1),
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

}  // namespace

bool usesWarpgroups(const Target& target, ElementType type) {
  return target.mmaUnit == Warpgroup &&
         (type != computeType(type) || type == Int8 || type == UInt8);
}

bool hasTensorFloatGroups(const Target& target) {
  return target.mmaUnit == Warpgroup && target.tensorFloat32;
}

const MmaInstruction* mmaInstructionOf(const Target& target, ElementType type) {
  for (const MmaInstruction& instruction : instructions) {
    if (instruction.unit == target.mmaUnit &&
        instruction.operand == (type == UInt8 ? Int8 : type) &&
        (!instruction.processor || target.processor == instruction.processor) &&
        (!instruction.rounds || target.tensorFloat32)) {
      return &instruction;
    }
  }
  return nullptr;
}

bool usesMma(const Target& target, ElementType type) {
  return usesWarpgroups(target, type) || mmaInstructionOf(target, type) != nullptr;
}

}  // namespace smalti::internal::codegen
