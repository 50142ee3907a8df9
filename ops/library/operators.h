#pragma once

// The operator library: NumPy-like functions that add primitives to their operands' graph.
//
// Operators have the semantics of their ONNX namesakes. Axes may be negative, and an absent Array
// is an omitted optional operand. They check shapes, and leave element types to the caller.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ops/expr/small_formats.h"
#include "ops/library/common/graph_builder.h"

namespace smalti::internal::inline ops {

// elementwise.cpp

/// Broadcasts the operands together. The result has the type of the first operand that computes in
/// the type of `function`, or else that type itself.
Array elementwise(const Arrays& operands, const std::function<Expr(const Exprs&)>& function);
/// Absent terms after the first are left out.
Array sumOf(const Arrays& terms);
Array convert(const Array& input, ElementType type);
Array convert(const Array& input, const SmallFormat& format, SmallRounding rounding = {});
Array reinterpret(const Array& input, ElementType type);

// generators.cpp

Array shapeOf(const Array& input, int64_t begin, int64_t end);
Array filled(const Shape& shape, const Array& element);
Array range(const Array& start, const Array& limit, const Array& step);
Array eyeLike(const Array& input, ElementType type, int64_t diagonal);
Array oneHot(const Array& indices, const Expr& depth, const Array& values, int64_t axis);
Array melWeights(GraphBuilder& builder, ElementType type, int64_t bands, int64_t length,
                 int64_t rate, double lowHertz, double highHertz);
enum class Taper { Hann, Hamming, Blackman };
Array cosineWindow(GraphBuilder& builder, ElementType type, Taper taper, const Expr& size,
                   bool periodic);
/// `size` is that of the images: [batch, channel, spatial...].
Array affineGrid(const Array& theta, const Shape& size, bool alignCorners);

// views.cpp

/// One size may be -1. Unless `allowZero`, a size of 0 copies the input's.
Array reshape(const Array& input, Exprs sizes, bool allowZero = true);
Array flattenAt(const Array& input, int64_t axis);
/// Without `axes`, every dimension of size 1.
Array squeeze(const Array& input, const std::optional<Integers>& axes);
Array unsqueeze(const Array& input, const Integers& axes);
/// An empty permutation reverses the dimensions.
Array transpose(const Array& input, Integers permutation);
Array expand(const Array& input, const Shape& shape);
Array tile(const Array& input, const Exprs& repeats);
Array depthToSpace(const Array& input, int64_t block, bool channelsFirst);
Array spaceToDepth(const Array& input, int64_t block, bool channelsFirst);

// slicing.cpp

/// Empty `axes` count from 0, and empty `steps` are 1.
Array slice(const Array& input, const Exprs& starts, const Exprs& ends, const Integers& axes,
            Integers steps);
Arrays split(const Array& input, int64_t axis, const Exprs& sizes);
/// The last part is the smaller, if they cannot be equal.
Arrays splitEvenly(const Array& input, int64_t axis, int64_t parts);
Array concat(const Arrays& inputs, int64_t axis);
enum class PadMode { Constant, Reflect, Edge, Wrap };
/// `pads` holds the amounts before each of `axes` (by default all) and then those after.
Array pad(const Array& input, const Exprs& pads, const Integers& axes, PadMode mode,
          const Array& value);
/// Crops or pads each of `axes`, by default all, round its centre.
Array centreCropOrPad(const Array& input, const Exprs& sizes, const Integers& axes);
Array triangle(const Array& input, const Array& diagonal, bool upper);

// indexing.cpp

Array gather(const Array& data, const Array& indices, int64_t axis);
Array gatherElements(const Array& data, const Array& indices, int64_t axis);
Array gatherNd(const Array& data, const Array& indices, int64_t batchRank);
/// Without a combiner the last update wins.
Array scatterElements(const Array& data, const Array& indices, const Array& updates, int64_t axis,
                      std::optional<Combiner> combiner);
Array scatterNd(const Array& data, const Array& indices, const Array& updates,
                std::optional<Combiner> combiner);
struct WindowOptions;
/// An empty `shape` is the one that the pooling implies.
Array maxUnpool(const Array& input, const Array& offsets, const WindowOptions& options,
                const Shape& shape);
Array reverseSequence(const Array& input, const Array& lengths, int64_t batchAxis,
                      int64_t timeAxis);
Array updateCache(const Array& cache, const Array& update, const Array& starts, int64_t axis,
                  bool circular);

// reductions.cpp

enum class Reduction { Sum, Product, Minimum, Maximum, Mean, L1, L2, SumSquare, LogSum, LogSumExp };
Array reduce(const Array& input, Reduction reduction, const Integers& axes, bool keepDimensions);
/// `combiner` is Minimum or Maximum.
Array argExtreme(const Array& input, Combiner combiner, int64_t axis, bool keepDimension,
                 bool last);
Array hardmax(const Array& input, int64_t axis);

// normalisation.cpp. Statistics are Float32 even for 16-bit floats.

Array softmax(const Array& input, int64_t axis);
Array logSoftmax(const Array& input, int64_t axis);
/// The result, the mean and the inverse standard deviation.
Arrays layerNorm(const Array& input, const Array& scale, const Array& bias, int64_t axis,
                 double epsilon);
Array rmsNorm(const Array& input, const Array& scale, int64_t axis, double epsilon);
Array groupNorm(const Array& input, const Array& scale, const Array& bias, const Expr& groups,
                double epsilon);
struct BatchNormParameters {
  Array scale, bias, mean, variance;
  double epsilon;
};
Array batchNorm(const Array& input, const BatchNormParameters& parameters);
/// With the batch's own statistics: the result, the running mean and the running variance.
Arrays trainingBatchNorm(const Array& input, const BatchNormParameters& parameters,
                         double momentum);
Array meanVarianceNorm(const Array& input, const Integers& axes);
Array lpNormalise(const Array& input, int64_t axis, int64_t order);
Array localResponseNorm(const Array& input, int64_t size, double alpha, double beta, double bias);

// losses.cpp. Sums are Float32 even for 16-bit floats.

struct LossOptions {
  Array weights;  ///< One for each class
  std::optional<int64_t> ignoredClass;
  /// Sum or Mean; without one, each target has its own loss.
  std::optional<Reduction> reduction;
};
Array negativeLogLikelihood(const Array& logProbabilities, const Array& targets,
                            const LossOptions& options);

// matmul.cpp

/// By default the result has the type of `left`.
Array matmul(const Array& left, const Array& right, std::optional<ElementType> type = {});
/// alpha * left * right + beta * addend
Array gemm(const Array& left, const Array& right, const Array& addend, double alpha, double beta,
           bool transposeLeft, bool transposeRight);
Array einsum(std::string equation, const Arrays& operands);
Array determinant(const Array& input);

// convolution.cpp and pooling.cpp, over [batch, channel, spatial...]

enum class AutoPad { Explicit, Valid, SameUpper, SameLower };
/// Empty lists stand for strides and dilations of 1, no padding, and the weight's size.
struct WindowOptions {
  Integers kernel, strides, dilations, pads;
  AutoPad autoPad = AutoPad::Explicit;
  bool roundUp = false;
};
Array conv(const Array& input, const Array& weight, const Array& bias, const WindowOptions& options,
           int64_t groups);
Array convTranspose(const Array& input, const Array& weight, const Array& bias,
                    const WindowOptions& options, int64_t groups, Integers outputPadding,
                    const Integers& outputSizes);
/// A depthwise convolution over [batch, channel, time] that continues from `past`, or from zeros.
/// The result, and the past of the next call.
Arrays causalConv(const Array& input, const Array& weight, const Array& bias, const Array& past);
/// The maxima, and their offsets in the input.
Arrays maxPool(const Array& input, const WindowOptions& options, bool columnMajorOffsets);
Array averagePool(const Array& input, const WindowOptions& options, bool countPadding);
Array lpPool(const Array& input, const WindowOptions& options, int64_t order);
Array columnsToImage(const Array& input, const Shape& image, const WindowOptions& options);

// resize.cpp

enum class Interpolation { Nearest, Linear, Cubic };
struct ResizeOptions {
  enum class Coordinates {
    HalfPixel,
    HalfPixelSymmetric,
    PyTorchHalfPixel,
    AlignCorners,
    Asymmetric,
    HalfPixelForNearest,
    Crop
  };
  /// The last is ONNX's before opset 11: down when enlarging, up when shrinking.
  enum class Rounding { HalfDown, HalfUp, Down, Up, ByDirection };
  enum class Aspect { Stretch, NotLarger, NotSmaller };

  /// Exactly one of `scales` and `sizes` has an entry for each of `axes`, by default all.
  std::vector<double> scales;
  Exprs sizes;
  Integers axes;
  Interpolation interpolation = Interpolation::Nearest;
  Coordinates coordinates = Coordinates::HalfPixel;
  Rounding rounding = Rounding::HalfDown;
  Aspect aspect = Aspect::Stretch;
  std::vector<double> region;  ///< For Crop: the starts and then the ends, as fractions
  double outsideValue = 0;
  double cubicCoefficient = -0.75;
  bool excludeOutside = false;
  bool antialias = false;
};
Array resize(const Array& input, const ResizeOptions& options);

// sampling.cpp

/// `padding` is Constant, for zeros, Edge or Reflect.
Array gridSample(const Array& input, const Array& grid, Interpolation interpolation,
                 PadMode padding, bool alignCorners);

struct RegionOptions {
  int64_t height, width;
  double scale;
  int64_t samples = 0;  ///< In each direction of each bin; zero for about one a pixel
  bool halfPixel = false;
  bool takesMaximum = false;  ///< Of the weighted pixels round the samples, instead of the average
};
Array regionAlign(const Array& input, const Array& regions, const Array& images,
                  const RegionOptions& options);
/// MaxRoiPool, which uses the first three options.
Array maxRegionPool(const Array& input, const Array& regions, const RegionOptions& options);
struct Deformation {
  Array offsets, mask;
  int64_t groups;
};
Array deformedConv(const Array& input, const Array& weight, const Array& bias,
                   const Deformation& deformation, const WindowOptions& options, int64_t groups);

// fourier.cpp. An undefined `length` is the default one.

Array fourierTransform(const Array& input, int64_t axis, Expr length, bool inverse, bool oneSided);
Array shortTimeFourierTransform(const Array& signal, const Expr& step, const Array& window,
                                Expr length, bool oneSided);

// quantisation.cpp

/// One scale for the tensor, for each position on `axis`, or for each `block` positions on it.
struct Quantisation {
  Array scale, zeroPoint;
  int64_t axis = 1;
  int64_t block = 0;
  /// Of the quantised values, if they have one.
  const SmallFormat* format = nullptr;
  bool saturate = true;
};
/// The division rounds to `precision`.
Array quantise(const Array& input, const Quantisation& quantisation, ElementType type,
               ElementType precision);
/// To UInt8, over a range that holds the input and zero: the codes, the scale and the zero point.
Arrays quantiseDynamically(const Array& input);
Array dequantise(const Array& input, const Quantisation& quantisation, ElementType type);
/// The Int32 or Float32 differences from a zero point, which has one entry or one per position on
/// `axis`.
Array centred(const Array& input, const Array& zeroPoint, int64_t axis);
/// The Int32 matmul of two quantised matrices, scaled, plus an optional bias.
Array dequantisedProduct(const Array& sums, const Array& leftScale, const Array& rightScale,
                         const Array& bias);
/// Operands and result with their quantisations.
Array quantisedMatmul(const Array& left, const Quantisation& ofLeft, const Array& right,
                      const Quantisation& ofRight, const Quantisation& ofResult);
Array quantisedConv(const Array& input, const Quantisation& ofInput, const Array& weight,
                    const Quantisation& ofWeight, const Array& bias, const Quantisation& ofResult,
                    const WindowOptions& options, int64_t groups);

// linear_attention.cpp

/// Each is [batch, position, head * feature]; `decays` and `rates` are there if the rule has them.
struct LinearAttention {
  Array queries, keys, values, decays, rates;
  int64_t queryHeads, keyHeads;
  std::optional<double> scale;
};
/// Checks the operands. The Float32 state [batch, head, key feature, value feature] to begin with,
/// and the result for no positions.
Arrays startLinearAttention(const LinearAttention& layer, const Array& past);
/// The state after the token at `position`, and that token's result.
Arrays stepLinearAttention(const LinearAttention& layer, const Array& state, const Array& position);

// attention.cpp

/// From [batch, position, head * feature] to [batch, head, position, feature], unless it is so
/// already.
Array splitHeads(const Array& input, const Expr& heads);
Array mergeHeads(const Array& input);
/// A rotary embedding of split heads: turns pairs of the first 2 * `pairs` features by the angles
/// of the row that `position` gives for an element.
Array rotated(const Array& input, const GraphBuilder::MapBody& position, const Array& cosines,
              const Array& sines, const Expr& pairs, bool interleaved);
/// Each of the input's heads serves several neighbouring query heads.
Array repeatHeads(const Array& input, const Expr& heads);
/// Checks that split operands fit each other, and gives the scaled products of queries and keys.
Array scaledScores(const Array& q, const Array& k, const Array& v, std::optional<double> scale);

struct AttentionOptions {
  Array mask, pastKeys, pastValues, keyLengths;
  int64_t queryHeads = 0, keyHeads = 0;  ///< For operands of rank 3
  std::optional<double> scale;
  double softcap = 0;
  bool causal = false;
  int64_t leftWindow = -1, rightWindow = -1;
  /// The fourth result: 0 the scaled products, 1 after the cap, 2 after the masks, 3 the weights.
  int64_t exposedStage = 0;
  bool softmaxInFloat64 = false;
  /// Whether a hidden key counts for nothing even if its score is NaN. ONNX adds its mask instead.
  bool skipsHiddenKeys = false;
  /// For each query head, the score of one more key, whose value is zero. Every query sees it, and
  /// the exposed stage ends with it.
  Array sinks;
};
/// The result, all keys, all values and the exposed stage.
Arrays attention(const Array& queries, const Array& keys, const Array& values,
                 const AttentionOptions& options);

// Operators that depend on the order of elements are written with Scan, Sort, Scatter and
// RoutineCall.

// sorting.cpp

Array cumulative(const Array& input, Combiner combiner, int64_t axis, bool exclusive, bool reverse);
/// An unsigned integer of 32 or 64 bits that sorts as `x` does.
Expr sortKey(const Expr& x);
/// The Int32 positions of the first `count` elements of each row along the last axis, in sorted
/// order. NaN is the largest, the two zeros are equal, and ties keep their order.
Array sortedPositions(const Array& input, const Expr& count, bool descending);
/// The values, sorted, and their positions.
Arrays topK(const Array& input, const Expr& count, int64_t axis, bool largest);

// selection.cpp

/// Results whose length along one axis depends on data. They have the greatest length possible,
/// and the entries from `count`, an Int64 scalar, on have no meaning.
struct Padded {
  Arrays results;
  Array count;
};
/// The Int32 positions at which a vector of Bool is true.
Padded truePositions(const Array& flags);
/// [rank, count]
Padded nonZero(const Array& input);
/// Along `axis`; without one, of the flattened input.
Padded compress(const Array& input, const Array& condition, std::optional<int64_t> axis);
/// The distinct slices along `axis` (without one, elements), their first positions, the slice that
/// each position holds, and how often each occurs. The third is not padded.
Padded unique(const Array& input, std::optional<int64_t> axis, bool sorted);

// suppression.cpp

/// [count, 3]. The three scalars may be absent.
Padded nonMaxSuppression(const Array& boxes, const Array& scores, const Array& mostPerClass,
                         const Array& overlapThreshold, const Array& scoreThreshold, bool centred);

// recurrent.cpp

enum class Cell { Plain, Gru, Lstm };
struct RecurrentOptions {
  enum class Direction { Forward, Reverse, Both };
  Array bias, lengths, initialHidden, initialCell, peepholes;
  Direction direction = Direction::Forward;
  bool batchFirst = false;
  /// One, two or three for each direction, by the kind of cell.
  std::vector<std::function<Expr(const Expr&)>> activations;
  std::optional<double> clip;
  bool coupleInputAndForget = false;
  bool linearBeforeReset = false;
};
/// Every hidden state, the last one and, of an LSTM, the last cell state.
Arrays recurrent(Cell cell, const Array& input, const Array& weight, const Array& recurrence,
                 const RecurrentOptions& options);

}  // namespace smalti::internal::inline ops
