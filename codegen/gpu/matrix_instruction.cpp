#include "codegen/gpu/matrix_instruction.h"

namespace smalti::codegen {
namespace {

using ops::ElementType;
using enum ElementType;
using enum MatrixUnit;

constexpr MatrixInstruction mma(MatrixUnit unit, ElementType operand, const char* name, int rows,
                                int depth, int depthRun) {
  return {unit, operand, name, rows, 8, 4, depth, depthRun, true, operand == Float32};
}

constexpr MatrixInstruction mfma(ElementType operand, const char* name, int depth) {
  return {Cdna, operand, name, 16, 16, 4, depth, depth / 4, false, false, operand == Float64};
}

constexpr MatrixInstruction wmma(MatrixUnit unit, ElementType operand, const char* name) {
  const bool third = unit == Rdna3;
  return {unit, operand, name, 16, 16, 2, 16, third ? 16 : 8, false, false, third, third};
}

constexpr MatrixInstruction instructions[] = {
    mma(Turing, Float16, "m16n8k8.row.col.f32.f16.f16.f32", 16, 8, 2),
    mma(Ampere, Float16, "m16n8k16.row.col.f32.f16.f16.f32", 16, 16, 2),
    mma(Ampere, BFloat16, "m16n8k16.row.col.f32.bf16.bf16.f32", 16, 16, 2),
    mma(Ampere, Float32, "m16n8k8.row.col.f32.tf32.tf32.f32", 16, 8, 1),
    mma(Ampere, Float64, "m8n8k4.row.col.f64.f64.f64.f64", 8, 4, 1),
    mma(Warpgroup, Float32, "m16n8k8.row.col.f32.tf32.tf32.f32", 16, 8, 1),
    mma(Warpgroup, Float64, "m16n8k8.row.col.f64.f64.f64.f64", 16, 8, 1),
    mfma(Float16, "mfma.f32.16x16x16f16", 16),
    mfma(BFloat16, "mfma.f32.16x16x16bf16.1k", 16),
    mfma(Float32, "mfma.f32.16x16x4f32", 4),
    mfma(Float64, "mfma.f64.16x16x4f64", 4),
    wmma(Rdna3, Float16, "wmma.f32.16x16x16.f16"),
    wmma(Rdna3, BFloat16, "wmma.f32.16x16x16.bf16"),
    wmma(Rdna4, Float16, "wmma.f32.16x16x16.f16"),
    wmma(Rdna4, BFloat16, "wmma.f32.16x16x16.bf16"),
};

}  // namespace

bool usesWarpgroups(const Target& target, ElementType type) {
  return target.matrixUnit == Warpgroup &&
         (type != computeType(type) || type == Int8 || type == UInt8);
}

const MatrixInstruction* matrixInstructionOf(const Target& target, ElementType type) {
  for (const MatrixInstruction& instruction : instructions) {
    if (instruction.unit == target.matrixUnit && instruction.operand == type &&
        (!instruction.rounds || target.tensorFloat32)) {
      return &instruction;
    }
  }
  return nullptr;
}

bool usesMatrixUnit(const Target& target, ElementType type) {
  return usesWarpgroups(target, type) || matrixInstructionOf(target, type) != nullptr;
}

}  // namespace smalti::codegen
