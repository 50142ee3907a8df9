#pragma once

// Scalar expressions: the one language of dimensions, indices, operator bodies and tile programs.
//
//   Expr length = symbol("length");
//   Expr row = axis(0, length), column = axis(1, 64);
//   Expr offset = row * 64 + column;
//   offset / 64 == row;                 // true: constructors simplify, using the axes' extents
//   Expr relu = maximum(load(7, ElementType::Float32, {row, column}), 0.0);
//
// Expressions are immutable, hash-consed and safe to share between threads: `==` compares two
// pointers. Those of type Index are kept as canonical polynomials (see index_algebra.h). The rest
// are rewritten only in ways that keep every result.

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/support/lists.h"
#include "ops/types/element_type.h"

namespace smalti::internal::inline ops {

enum class Op : uint8_t {
  Constant,      ///< integer() or real()
  Symbol,        ///< A size known at run time: name(), bounds()
  Axis,          ///< A position in [0, extent()): id()
  Variable,      ///< A value that the enclosing IR defines: id(); the operands index into it
  Load,          ///< An element of tensor id() at indices(); zero, unread, where mask() is false
  CheckedIndex,  ///< (integer, extent, mask): see checkedIndex()

  Add,          ///< For Index, two or more operands; a constant comes last
  Subtract,     ///< Never of type Index
  Multiply,     ///< For Index, two or more operands; a constant comes last
  Divide,       ///< Integers round toward zero. Never of type Index
  Remainder,    ///< Has the dividend's sign, as in C. Never of type Index
  FloorDivide,  ///< Index only; the divisor is positive
  Modulo,       ///< Index only; the divisor is positive and the result is not negative
  Minimum,      ///< NaN if either operand is
  Maximum,      ///< NaN if either operand is
  Power,        ///< Floats only
  MultiplyAdd,  ///< a * b + c, floats only, fused where the target can

  Less,
  LessEqual,
  Equal,
  And,  ///< These four are logical on Bool and bitwise on integers
  Or,
  Xor,
  Not,
  ShiftLeft,   ///< A count of the type's width or more shifts every bit out
  ShiftRight,  ///< Arithmetic for signed types
  Select,      ///< (condition, if true, if false); both sides are evaluated

  Cast,     ///< Floats truncate and saturate to integers (NaN gives 0); integers wrap
  Narrow,   ///< Rounds a Float32 to the 16-bit float narrowType(), and stays a Float32
  Bitcast,  ///< Between types of one width

  /// Its operand, a float whose own operation is neither approximated nor fused with another
  Exact,
  Negate,
  Abs,
  Floor,
  Ceil,
  RoundEven,
  Sqrt,
  Exp,
  Exp2,
  Log,
  Sin,
  Cos,
  Tanh,
  Erf,
};

/// Inclusive limits of an Index. Plus or minus `unbounded` stands for no limit.
struct Bounds {
  static constexpr int64_t unbounded = int64_t{1} << 62;
  int64_t low = -unbounded;
  int64_t high = unbounded;
  bool operator==(const Bounds&) const = default;
};

struct ExprNode;

class Expr {
 public:
  /// No expression; see defined().
  Expr() = default;
  /// Literals: an Index and a Float64. Beside an operand of another type they take that type.
  template <std::integral Integer>
    requires(!std::same_as<Integer, bool>)
  Expr(Integer value) : Expr(indexLiteral(static_cast<int64_t>(value))) {}
  template <std::floating_point Real>
  Expr(Real value) : Expr(realLiteral(value)) {}
  explicit Expr(std::shared_ptr<const ExprNode> node) : node_(std::move(node)) {}
  // Out of line, since inlined reference counting would be most of the project's object code.
  Expr(const Expr&);
  Expr(Expr&&) noexcept = default;
  Expr& operator=(const Expr&);
  Expr& operator=(Expr&&) noexcept;
  ~Expr();

  bool defined() const { return node_ != nullptr; }
  bool operator==(const Expr& other) const { return node_ == other.node_; }

  Op op() const;
  /// Never a 16-bit float: see computeType().
  ElementType type() const;
  const std::vector<Expr>& operands() const;
  const Expr& operand(int position) const { return operands()[position]; }
  /// Depends on the structure alone, so it is the same in every process.
  uint64_t hash() const;
  Bounds bounds() const;

  /// The value, if this is a Bool, integer or Index constant. UInt64 gives its bits.
  std::optional<int64_t> integer() const;
  /// The value, if this is a float constant.
  std::optional<double> real() const;
  int id() const;                         ///< Axis, Variable, Load
  const std::string& name() const;        ///< Symbol
  const Expr& extent() const;             ///< Axis
  std::span<const Expr> indices() const;  ///< Load, Variable
  const Expr& mask() const;               ///< Load, CheckedIndex
  ElementType narrowType() const;         ///< Narrow

  const ExprNode& node() const { return *node_; }

 private:
  static Expr indexLiteral(int64_t value);
  static Expr realLiteral(double value);

  std::shared_ptr<const ExprNode> node_;
};

using Exprs = std::vector<Expr>;
/// One Index per dimension, over symbols only.
using Shape = std::vector<Expr>;

// Leaves. A 16-bit float `type` gives an expression of its computeType().

Expr integerConstant(ElementType type, int64_t value);
Expr realConstant(ElementType type, double value);
Expr boolean(bool value);
/// Sizes are positive unless `bounds` says otherwise: a model with an empty input is specialised.
Expr symbol(std::string name, Bounds bounds = {1, Bounds::unbounded});
Expr axis(int id, Expr extent);
Expr variable(int id, ElementType type, Exprs indices = {});
Expr load(int tensor, ElementType type, Exprs indices, Expr mask = boolean(true));
/// An integer that came from data, as an Index in [0, extent). Out of range it gives 0 and, where
/// `mask` is true, makes the run fail.
Expr checkedIndex(Expr integer, Expr extent, Expr mask = boolean(true));

/// Any operation whose type follows from its operands: Add to Select, and Exact onward.
Expr apply(Op op, Exprs operands);
/// To a 16-bit float, this rounds: the result is a Narrow, of type Float32.
Expr cast(const Expr& value, ElementType type);
Expr bitcast(const Expr& value, ElementType type);
/// The same kind of node over other operands, simplified afresh.
Expr withOperands(const Expr& expr, Exprs operands);

Expr operator+(const Expr& left, const Expr& right);
Expr operator-(const Expr& left, const Expr& right);
Expr operator*(const Expr& left, const Expr& right);
/// FloorDivide for Index, else Divide.
Expr operator/(const Expr& left, const Expr& right);
/// Modulo for Index, else Remainder.
Expr operator%(const Expr& left, const Expr& right);
Expr operator-(const Expr& value);
Expr operator<(const Expr& left, const Expr& right);
Expr operator<=(const Expr& left, const Expr& right);
Expr operator>(const Expr& left, const Expr& right);
Expr operator>=(const Expr& left, const Expr& right);
Expr operator&(const Expr& left, const Expr& right);
Expr operator|(const Expr& left, const Expr& right);
Expr operator!(const Expr& value);
Expr equal(const Expr& left, const Expr& right);
Expr minimum(const Expr& left, const Expr& right);
Expr maximum(const Expr& left, const Expr& right);
Expr multiplyAdd(const Expr& left, const Expr& right, const Expr& addend);
Expr exact(const Expr& value);
Expr where(const Expr& condition, const Expr& ifTrue, const Expr& ifFalse);
Expr ceilDivide(const Expr& dividend, const Expr& divisor);

/// Whether a Bool has simplified to true, that is, was proved.
bool isTrue(const Expr& condition);

/// `nameOfTensor` spells the tensor of a Load; by default it is "%" and the id.
std::string toString(const Expr& expr, const std::function<std::string(int)>& nameOfTensor = {});
/// "[batch,3,224,224]"
std::string toString(const Exprs& shape);

}  // namespace smalti::internal::inline ops

template <>
struct std::hash<smalti::internal::ops::Expr> {
  size_t operator()(const smalti::internal::ops::Expr& expr) const { return expr.hash(); }
};
