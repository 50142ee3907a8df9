// Fourier transforms as matmuls with the transform's matrix. A signal's last dimension holds its
// real part and, if it has size 2, its imaginary part.

#include <cmath>
#include <numbers>

#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {
namespace {

constexpr int64_t lengthLimit = 8192;

/// [input position, input part, output position, output part]
Array fourierMatrix(GraphBuilder& builder, ElementType real, const Shape& shape, const Expr& length,
                    bool inverse, bool oneSided) {
  return builder.map(real, shape, [&](const Exprs& i) {
    // The angle in quarter turns times `length`. Each imaginary unit is one quarter turn, and the
    // imaginary part is the real part a quarter turn earlier.
    const Expr quarters =
        (i[0] * i[2] * (inverse ? 4 : -4) + (i[1] - i[3]) * length) % (length * 4);
    const Expr folded = minimum(quarters, length * 4 - quarters);
    Expr cosine =
        apply(Op::Sin, {cast(length - folded, real) / cast(length, real) * (std::numbers::pi / 2)});
    // The Nyquist bin keeps the rounding error of sin(pi), as it does in ONNX Runtime. Its real
    // part often cancels to zero, and PyTorch exports a phase as Atan(imaginary / real): with two
    // exact zeros, one quiet frame would make a vocoder's whole output NaN.
    const Expr isResidue = equal(i[2] * 2, length) & equal(i[0] % 2, 1) & (i[1] < i[3]);
    if (!inverse) return where(isResidue, -std::sin(std::numbers::pi), cosine);
    // A one-sided spectrum leaves out the mirror image of all but its end points.
    const Expr isMirrored = boolean(oneSided) & (i[0] > 0) & (i[0] * 2 < length);
    return where(isMirrored, cosine * 2.0, cosine) / cast(length, real);
  });
}

}  // namespace

Array fourierTransform(const Array& input, int64_t axis, Expr length, bool inverse, bool oneSided) {
  GraphBuilder& builder = *input.builder;
  checkRank(input, "input", 2);
  const int position = checkedAxis(axis, input.rank()), last = input.rank() - 1;
  const Expr &size = input.shape[position], &parts = input.shape.back();
  if (position == last) invalidInput("the last axis holds the real and imaginary parts");
  builder.require((parts >= 1) & (parts <= 2), "the last dimension of {} is not 1 or 2",
                  toString(input.shape));
  if (!length.defined()) length = inverse && oneSided ? (size - 1) * 2 : size;
  builder.require(length > 0, "the length is {}", toString(length));
  if (isTrue(length > lengthLimit))
    unsupported("the length is {}, and the limit is {}", toString(length), lengthLimit);
  builder.require(length <= lengthLimit, "the length is more than {}", lengthLimit);

  const Expr bins = oneSided ? length / 2 + 1 : length;
  const Expr inputs = minimum(size, inverse ? bins : length), outputs = inverse ? length : bins;
  const Expr outputParts = inverse && oneSided ? 1 : 2;
  const ElementType real = computeType(input.type);
  const Array matrix = fourierMatrix(builder, real, {inputs, parts, outputs, outputParts}, length,
                                     inverse, oneSided);
  const Array used = builder.map(real, replaced(input.shape, position, inputs), input);
  const Shape before = part(input.shape, 0, position),
              after = part(input.shape, position + 1, last);
  const Array sums = einsum(
      "anbp,npkq->akbq", {reshape(used, {product(before), inputs, product(after), parts}), matrix});
  builder.keepWide(sums);
  return convert(
      reshape(sums, replaced(replaced(input.shape, position, outputs), last, outputParts)),
      input.type);
}

Array shortTimeFourierTransform(const Array& signal, const Expr& step, const Array& window,
                                Expr length, bool oneSided) {
  checkRank(signal, "signal", 2, 3);
  if (signal.rank() == 2) {  // PyTorch leaves out a real signal's last dimension
    const Array real = reshape(signal, {signal.shape[0], signal.shape[1], 1});
    return shortTimeFourierTransform(real, step, window, length, oneSided);
  }
  if (window) checkRank(window, "window", 1, 1);
  if (!length.defined()) length = window ? window.shape[0] : signal.shape[1];
  if (window) requireShape(window, "window", {length});
  signal.builder->require(step > 0, "the step is {}", toString(step));
  signal.builder->require(length <= signal.shape[1], "a frame of {} does not fit in {}",
                          toString(length), toString(signal.shape));
  const Shape shape{signal.shape[0], (signal.shape[1] - length) / step + 1, length,
                    signal.shape[2]};
  const Array frames = signal.builder->map(signal.type, shape, [&](const Exprs& i) {
    const Expr sample = signal({i[0], i[1] * step + i[2], i[3]});
    return window ? sample * window({i[2]}) : sample;
  });
  return fourierTransform(frames, 2, length, false, oneSided);
}

}  // namespace smalti::internal::inline ops
