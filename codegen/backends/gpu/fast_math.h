#pragma once

#include "codegen/target/target.h"
#include "codegen/tile/program.h"

namespace smalti::internal::codegen {

/// How exact a program's Float32 functions must be.
enum class Accuracy : uint8_t {
  /// Also for any program with a function under Op::Exact.
  Full,
  /// The same, but a division is an estimate and a correction, which call no routine.
  Refined,
  /// Results are rounded to 16 bits, or come from tf32s: the hardware's exponential and reciprocal
  /// will do.
  Narrow,
  /// So were the operands that they came from: the hardware's tanh, good to 2^-11, will too.
  NarrowOperands,
};

Accuracy accuracyOf(const Program& program, const Target& target);

/// Rewrites functions into arithmetic and the nodes that `hardwareFunctionOf` names. OpenCL's own
/// library keeps those that would need Float64, which its device may lack.
Expr lowerFunctions(const Expr& root, Accuracy accuracy, const Target& target);

/// From an `estimate` that is off by a few units in the last place, a result that is exact wherever
/// the true one is a float.
Expr refinedQuotient(const Expr& dividend, const Expr& divisor, const Expr& estimate);
Expr refinedRoot(const Expr& square, const Expr& estimate);

enum class Approximation : uint8_t { Exp2, Reciprocal, ReciprocalRoot, Tanh };

struct HardwareFunction {
  Approximation kind;
  Expr operand;
};

std::optional<HardwareFunction> hardwareFunctionOf(const Expr& node, Accuracy accuracy);

enum class ByteKind : uint8_t { Signed, Unsigned, Float8 };

/// A Float32 that is rounded to the nearest byte of a kind, saturating.
struct ByteRounding {
  ByteKind kind;
  Expr real;
};

std::optional<ByteRounding> byteRoundingOf(const Expr& node);

}  // namespace smalti::internal::codegen
