// The matrix instructions of one warp: mma.sync and ldmatrix, after the PTX manual's "Matrix
// Fragments for mma", and MFMA and WMMA, after AMD's matrix instruction calculator. Each lane puts
// its elements of A and B in their places, and once all have, works out its elements of D.

#include <bit>
#include <cmath>
#include <cstring>

#include "tests/codegen/emulator/machine.h"

namespace smalti::internal::emulator {
namespace {

enum class Format { Signed, Unsigned, Half, Bfloat, TensorFloat, Float, Double };

template <Format Operands>
using SumOf = std::conditional_t<Operands <= Format::Unsigned, int32_t,
                                 std::conditional_t<Operands == Format::Double, double, float>>;

template <class Type>
Type elementOf(const void* data, int index) {
  Type value;
  std::memcpy(&value, static_cast<const std::byte*>(data) + index * sizeof(Type), sizeof(Type));
  return value;
}

double decode(Format format, const void* data, int index) {
  switch (format) {
    case Format::Signed: return elementOf<int8_t>(data, index);
    case Format::Unsigned: return elementOf<uint8_t>(data, index);
    case Format::Half:
    case Format::Bfloat: return widen(elementOf<uint16_t>(data, index), format == Format::Bfloat);
    case Format::TensorFloat:
      return std::bit_cast<float>(elementOf<uint32_t>(data, index) & ~0x1fffU);
    case Format::Float: return elementOf<float>(data, index);
    case Format::Double: return elementOf<double>(data, index);
  }
  internalError("unknown format");
}

Factors& factorsOf(const Call& call) {
  Warp& warp = *call.thread.warp;
  if (std::popcount(warp.live) != std::ssize(warp.threads))
    internalError("a matrix instruction needs every lane");
  return warp.factors[warp.meetings % 2];
}

/// A chain of multiply-adds. How the hardware rounds the sums of narrow operands is not modelled.
template <class Sum>
Sum accumulate(Sum sum, const Factors& factors, int i, int j, int shapeK) {
  for (int k = 0; k < shapeK; ++k) sum = static_cast<Sum>(sum + factors.a[i][k] * factors.b[j][k]);
  return sum;
}

template <Format Operands, int K, Format Left = Operands>
void mma(const Call& call) {
  constexpr int inRegister = Operands <= Format::Unsigned ? 4 : Operands <= Format::Bfloat ? 2 : 1;
  const int group = call.thread.lane() / 4, member = call.thread.lane() % 4;
  const int halves = std::ssize(call[0].parts) / 2;  // Of the rows
  SMALTI_CHECK(call[2].parts.size() == K / 4 / inRegister &&
               call[1].parts.size() == halves * call[2].parts.size());
  Factors& factors = factorsOf(call);
  for (int element = 0; element < inRegister; ++element) {
    const auto kOf = [&](int turn) { return (turn * 4 + member) * inRegister + element; };
    for (int index = 0; index < call[1].parts.size(); ++index) {
      factors.a[group + index % halves * 8][kOf(index / halves)] =
          decode(Left, call.bytes(call[1][index]), element);
    }
    for (int index = 0; index < call[2].parts.size(); ++index) {
      factors.b[group][kOf(index)] = decode(Operands, call.bytes(call[2][index]), element);
    }
  }
  meetWarp(call);
  using Sum = SumOf<Operands>;
  for (int index = 0; index < 2 * halves; ++index) {
    const Sum sum = accumulate(elementOf<Sum>(call.bytes(call[3][index]), 0), factors,
                               group + index / 2 * 8, member * 2 + index % 2, K);
    std::memcpy(call.bytes(call[0][index]), &sum, sizeof sum);
  }
}

void loadMatrices(const Call& call) {
  Thread& thread = call.thread;
  Warp& warp = *thread.warp;
  const int lane = thread.lane();
  auto& rows = warp.exchanged[warp.meetings % 2];
  rows[lane] = call.integer(call[1][0]);
  meetWarp(call);
  const bool transposed = call.instruction().has(".trans");
  for (int matrix = 0; matrix < call[0].parts.size(); ++matrix) {
    const auto at = [&](int row, int column) -> uint32_t {
      if (transposed) std::swap(row, column);
      const uint32_t address = ownAddress(thread, rows[matrix * 8 + row], 16);
      return elementOf<uint16_t>(thread.block->shared.read(address, 16), column);
    };
    call.set(call[0][matrix], at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16);
  }
}

void roundToTensorFloat(const Call& call) {
  const uint32_t bits = call.integer(call[1]);
  call.set(call[0],
           std::isnan(std::bit_cast<float>(bits)) ? 0x7fffe000 : (bits + 0x1000) & ~0x1fffU);
}

/// A 16x16 instruction of AMD's. A's i, B's j and D's j are all `lane % 16`; `kOf` gives the k
/// of an element of A or B, and `rowOf` the i of one of D, from its index and `lane / 16`.
template <Format Operands>
void multiplyInWave(const Call& call, int lanes, int shapeK, int elements, int (*kOf)(int, int),
                    int (*rowOf)(int, int)) {
  if (std::ssize(call.thread.warp->threads) != lanes) internalError("needs waves of {}", lanes);
  // A WMMA of bytes says before each operand whether it is signed.
  const bool flagged = Operands == Format::Signed && lanes == 32;
  if (flagged && call.integer(call[6]) != 0) internalError("saturation is not modelled");
  const auto element = [&](int operand, int index) {
    const bool isUnsigned = flagged && call.integer(call[2 * operand - 1]) == 0;
    const double value = decode(isUnsigned ? Format::Unsigned : Operands,
                                call.bytes(call[flagged ? 2 * operand : operand]), index);
    const bool flushes = call.thread.cluster().launch.flushesSubnormalOperands;
    return Operands == Format::Half && flushes && std::abs(value) < 0x1p-14 ? 0 : value;
  };
  const int line = call.thread.lane() % 16, part = call.thread.lane() / 16;
  const bool repeats = elements == shapeK;
  Factors& factors = factorsOf(call);
  for (int index = 0; index < elements && !(repeats && part > 0); ++index) {
    factors.a[line][kOf(index, part)] = element(1, index);
    factors.b[line][kOf(index, part)] = element(2, index);
  }
  meetWarp(call);
  for (int index = 0; index < elements && repeats; ++index) {
    const auto differs = [&](double first, int operand) {
      return std::bit_cast<uint64_t>(first) != std::bit_cast<uint64_t>(element(operand, index));
    };
    if (differs(factors.a[line][index], 1) || differs(factors.b[line][index], 2))
      internalError("lanes 16 to 31 must repeat the operands of lanes 0 to 15");
  }
  using Sum = SumOf<Operands>;
  for (int index = 0; index < 256 / lanes; ++index) {
    const Sum sum = accumulate(elementOf<Sum>(call.bytes(call[flagged ? 5 : 3]), index), factors,
                               rowOf(index, part), line, shapeK);
    std::memcpy(call.bytes(call[0]) + index * sizeof sum, &sum, sizeof sum);
  }
}

template <Format Operands, int K>
void mfma(const Call& call) {
  for (int position = 4; position < 7; ++position) {
    if (call.integer(call[position]) != 0) internalError("broadcasting is not modelled");
  }
  multiplyInWave<Operands>(
      call, 64, K, K / 4, [](int index, int part) { return K / 4 * part + index; },
      [](int index, int part) {
        return Operands == Format::Double ? 4 * index + part : 4 * part + index;
      });
}

template <Format Operands>
void wmmaOfGfx11(const Call& call) {
  multiplyInWave<Operands>(
      call, 32, 16, 16, [](int index, int) { return index; },
      [](int index, int part) { return 2 * index + part; });
}

template <Format Operands>
void wmmaOfGfx12(const Call& call) {
  multiplyInWave<Operands>(
      call, 32, 16, 8,
      [](int index, int part) {
        return Operands == Format::Signed ? part * 8 + index : index / 4 * 8 + part * 4 + index % 4;
      },
      [](int index, int part) { return 8 * part + index; });
}

using enum Format;

constexpr Model models[] = {
    {"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32", mma<Half, 8>},
    {"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", mma<Half, 16>},
    {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", mma<Bfloat, 16>},
    {"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", mma<TensorFloat, 8>},
    {"mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64", mma<Double, 4>},
    {"mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64", mma<Double, 8>},
    {"mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32", mma<Signed, 16>},
    {"mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32", mma<Signed, 16, Unsigned>},
    {"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32", mma<Signed, 32>},
    {"mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32", mma<Signed, 32, Unsigned>},
    {"amdgcn.mfma.i32.16x16x16i8", mfma<Signed, 16>},
    {"amdgcn.mfma.i32.16x16x32.i8", mfma<Signed, 32>},
    {"amdgcn.wmma.i32.16x16x16.iu8.v8i32.v4i32", wmmaOfGfx11<Signed>},
    {"amdgcn.wmma.i32.16x16x16.iu8.v8i32.v2i32", wmmaOfGfx12<Signed>},
    {"ldmatrix.sync.aligned.m8n8", loadMatrices},
    {"cvt.rna.tf32.f32", roundToTensorFloat},
    {"amdgcn.mfma.f32.16x16x16f16", mfma<Half, 16>},
    {"amdgcn.mfma.f32.16x16x16bf16.1k", mfma<Bfloat, 16>},
    {"amdgcn.mfma.f32.16x16x4f32", mfma<Float, 4>},
    {"amdgcn.mfma.f64.16x16x4f64", mfma<Double, 4>},
    {"amdgcn.wmma.f32.16x16x16.f16.v8f32.v16f16", wmmaOfGfx11<Half>},
    {"amdgcn.wmma.f32.16x16x16.bf16.v8f32.v16i16", wmmaOfGfx11<Bfloat>},
    {"amdgcn.wmma.f32.16x16x16.f16.v8f32.v8f16", wmmaOfGfx12<Half>},
    {"amdgcn.wmma.f32.16x16x16.bf16.v8f32.v8i16", wmmaOfGfx12<Bfloat>},
};

}  // namespace

std::span<const Model> warpMatrixModels() { return models; }

}  // namespace smalti::internal::emulator
