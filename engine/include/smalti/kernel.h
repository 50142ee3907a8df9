#pragma once

// Operators of your own, in the tile language; docs/guide/write-an-operator.md is the tutorial. One
// function gives an operator's shapes and its kernel, for every device. This adds up each row of a
// matrix:
//
//   void rowSums(Kernel& k) {
//     Array x = k.input(0);
//     Array y = k.output(x.type(), {x.size(0)});
//     Tile row = k.task(x.size(0));
//     Tile j = k.arange(256);
//     Variable sums({j}, 0.0);
//     k.loop(ceilDivide(x.size(1), 256), [&](Tile step) { sums += x(row, step * 256 + j); });
//     y.store({row}, reduceSum(sums, j));
//   }
//   smalti::registerOperator("example", "RowSums", rowSums);
//
// The function runs when a model is loaded, and only records what the kernel is to do. Nothing that
// it is given may be kept after it returns.

#include <concepts>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "smalti/error.h"
#include "smalti/tensor.h"

namespace smalti::tile {

/// The library's side of these classes.
class Tracer;
struct TileState;
struct ArrayState;

/// A value at each point of some axes, or of none: a number, a size, a position, or what is
/// computed from them. Tiles broadcast along the axes that they lack. One that was made inside a
/// loop or a `when` ends with it.
class SMALTI_API Tile {
 public:
  /// A number takes the type of the tile that it meets.
  Tile(bool value);
  Tile(int64_t value);
  Tile(double value);
  template <std::integral Integer>
  Tile(Integer value) : Tile(static_cast<int64_t>(value)) {}

 private:
  friend Tracer;
  explicit Tile(std::shared_ptr<const TileState> state) : state_(std::move(state)) {}

  std::shared_ptr<const TileState> state_;
};

// Operands are brought to the wider of their types. The 16-bit floats compute as Float32.
// `/` and `%` of sizes and positions round down, and need a positive divisor. Those of other
// integers round toward zero, and give zero for a divisor of zero.

SMALTI_API Tile operator+(const Tile& left, const Tile& right);
SMALTI_API Tile operator-(const Tile& left, const Tile& right);
SMALTI_API Tile operator*(const Tile& left, const Tile& right);
SMALTI_API Tile operator/(const Tile& left, const Tile& right);
SMALTI_API Tile operator%(const Tile& left, const Tile& right);
SMALTI_API Tile operator-(const Tile& value);
SMALTI_API Tile operator==(const Tile& left, const Tile& right);
SMALTI_API Tile operator!=(const Tile& left, const Tile& right);
SMALTI_API Tile operator<(const Tile& left, const Tile& right);
SMALTI_API Tile operator<=(const Tile& left, const Tile& right);
SMALTI_API Tile operator>(const Tile& left, const Tile& right);
SMALTI_API Tile operator>=(const Tile& left, const Tile& right);
/// Logical on Bool, and bitwise on integers.
SMALTI_API Tile operator&(const Tile& left, const Tile& right);
SMALTI_API Tile operator|(const Tile& left, const Tile& right);
SMALTI_API Tile operator^(const Tile& left, const Tile& right);
SMALTI_API Tile operator<<(const Tile& value, const Tile& bits);
SMALTI_API Tile operator>>(const Tile& value, const Tile& bits);
/// Whether `value` is zero.
SMALTI_API Tile operator!(const Tile& value);

SMALTI_API Tile where(const Tile& condition, const Tile& ifTrue, const Tile& ifFalse);
/// These two give NaN if either operand is.
SMALTI_API Tile minimum(const Tile& left, const Tile& right);
SMALTI_API Tile maximum(const Tile& left, const Tile& right);
SMALTI_API Tile ceilDivide(const Tile& dividend, const Tile& divisor);
/// To a 16-bit float this rounds. From a float to an integer it truncates, and saturates.
SMALTI_API Tile cast(const Tile& value, ElementType type);
SMALTI_API Tile abs(const Tile& value);

// These give floats.
SMALTI_API Tile floor(const Tile& value);
SMALTI_API Tile ceil(const Tile& value);
SMALTI_API Tile roundEven(const Tile& value);
SMALTI_API Tile sqrt(const Tile& value);
SMALTI_API Tile exp(const Tile& value);
SMALTI_API Tile log(const Tile& value);
SMALTI_API Tile sin(const Tile& value);
SMALTI_API Tile cos(const Tile& value);
SMALTI_API Tile tanh(const Tile& value);
SMALTI_API Tile erf(const Tile& value);
SMALTI_API Tile pow(const Tile& base, const Tile& exponent);

// `axis` is what Kernel::arange gave. The order of combination is fixed for a device.
SMALTI_API Tile reduceSum(const Tile& value, const Tile& axis);
SMALTI_API Tile reduceProduct(const Tile& value, const Tile& axis);
SMALTI_API Tile reduceMin(const Tile& value, const Tile& axis);
SMALTI_API Tile reduceMax(const Tile& value, const Tile& axis);
/// reduceSum(left * right, axis), as a product of matrices. Operands that are both loaded from, or
/// cast to, one 16-bit float run on tensor cores; so do others under Options::precision.
SMALTI_API Tile dot(const Tile& left, const Tile& right, const Tile& axis);

/// The number that a size is. The model is then compiled once for each value that it takes.
SMALTI_API int64_t fixed(const Tile& size);

/// A tile that can change, and so carry a value round a loop or out of a `when`. It also holds a
/// value that would otherwise be computed again at each use.
class SMALTI_API Variable {
 public:
  /// It keeps the axes and the type of `initial`, which `axes` add to. 0.0 is a Float32, and 0 an
  /// Int64.
  Variable(const Tile& initial);
  Variable(const std::vector<Tile>& axes, const Tile& initial);
  Variable(const Variable& other) : Variable(Tile(other)) {}
  template <std::convertible_to<double> Number>
  Variable(Number initial) : Variable(Tile(initial)) {}

  Variable& operator=(const Tile& value);
  Variable& operator=(const Variable& other) { return *this = Tile(other); }
  template <std::convertible_to<double> Number>
  Variable& operator=(Number value) {
    return *this = Tile(value);
  }
  Variable& operator+=(const Tile& value) { return *this = *this + value; }
  Variable& operator-=(const Tile& value) { return *this = *this - value; }
  Variable& operator*=(const Tile& value) { return *this = *this * value; }
  Variable& operator/=(const Tile& value) { return *this = *this / value; }

  /// Its value now, which later assignments leave alone.
  operator Tile() const;

 private:
  Tile storage_;
};

/// An input, which is loaded from, or an output, which is stored to. No index can reach memory
/// outside it.
class SMALTI_API Array {
 public:
  ElementType type() const;
  int rank() const;
  /// -1 is the last dimension.
  Tile size(int dimension) const;
  std::vector<Tile> shape() const;
  /// The same elements, in row-major order. One size may be -1, for what the others leave.
  Array reshape(const std::vector<Tile>& shape) const;

  /// Zero where an index is out of range, or `mask` is false.
  Tile load(const std::vector<Tile>& indices, const Tile& mask = true) const;
  template <std::convertible_to<Tile>... Indices>
  Tile operator()(const Indices&... indices) const {
    return load(std::vector<Tile>{Tile(indices)...});
  }
  /// Converts `value` to this type. Does nothing where an index is out of range, or `mask` is
  /// false. The kernel must store each element exactly once, which `smalti compare` checks.
  void store(const std::vector<Tile>& indices, const Tile& value, const Tile& mask = true) const;

 private:
  friend Tracer;
  explicit Array(std::shared_ptr<const ArrayState> state) : state_(std::move(state)) {}

  std::shared_ptr<const ArrayState> state_;
};

/// One node that uses an operator, and the kernel that is being written for it.
class SMALTI_API Kernel {
 public:
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;

  /// Counts those that are omitted before the last.
  int inputCount() const;
  bool hasInput(int position) const;
  Array input(int position) const;
  /// Declares the operator's next output. The node need not name them all.
  Array output(ElementType type, const std::vector<Tile>& shape);
  /// Refuses, with `message`, the model or the run in which a condition on sizes is false.
  void require(const Tile& condition, const std::string& message);

  /// The version of the operator's domain that the model imports.
  int version() const;
  // The node's attributes. One that is missing, and has no fallback, is an error.
  int64_t integer(const std::string& name, std::optional<int64_t> fallback = {}) const;
  double real(const std::string& name, std::optional<double> fallback = {}) const;
  std::string text(const std::string& name, const std::optional<std::string>& fallback = {}) const;
  // These are empty if they are missing.
  std::vector<int64_t> integers(const std::string& name) const;
  std::vector<double> reals(const std::string& name) const;

  /// One of `options`, such as a tile's size: the function runs once for each combination, of at
  /// most 64. A device takes the first that fits it, and Options::tune the fastest.
  int64_t choose(const std::vector<int64_t>& options);

  /// Adds a dimension to the grid of independent tasks, and gives this task's position along it.
  /// Tasks that differ in the last dimension run close together.
  Tile task(const Tile& count);
  /// A new axis, as the tile 0, 1, ..., length - 1. The length is a power of two, and no tile may
  /// have over 65,536 elements.
  Tile arange(int64_t length);

  /// Runs `body` for 0, 1, ..., count - 1, where `count` is made of sizes and positions.
  void loop(const Tile& count, const std::function<void(Tile counter)>& body);
  /// `condition` has no axes, and may depend on data.
  void when(const Tile& condition, const std::function<void()>& body);

 private:
  friend Tracer;
  Kernel() = default;
};

}  // namespace smalti::tile

namespace smalti {

/// Makes `define` the meaning of an operator in the models that this process loads from now on,
/// even in one that has a function of that name. It cannot be changed afterwards, and ONNX's own
/// domains are refused. `define` may be called several times for a node, and from several threads.
SMALTI_API void registerOperator(const std::string& domain, const std::string& name,
                                 std::function<void(tile::Kernel&)> define);

/// Opens a shared library for good and, the first time, calls its smaltiRegisterOperators.
SMALTI_API void loadPlugin(const std::filesystem::path& library);

}  // namespace smalti

/// What a plugin defines.
extern "C" __attribute__((visibility("default"))) void smaltiRegisterOperators();
