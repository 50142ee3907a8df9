#pragma once

// Kernels with an anchor and a small epilogue, written directly so that a test controls layouts.

#include <functional>

#include "codegen/kernel/kernel.h"
#include "ops/expr/index_algebra.h"

namespace smalti::internal::codegen::tests {

struct MatmulLayer {
  Expr rows;
  Expr columns;
  Expr depth;
  Expr batch = 1;
  bool constantRight = true;
  bool transposed = false;  ///< Both operands
  ElementType type = ElementType::Float32;
};

struct ConvLayer {
  Shape image;
  int64_t channels;
  int64_t features;
  int64_t taps = 3;
  int64_t stride = 1;
  int64_t padding = taps / 2;
  int64_t dilation = 1;
  int64_t groups = 1;
  Expr batch = 1;
  bool channelsLast = true;
  bool constantWeights = true;
  ElementType type = ElementType::Float32;
};

struct AttentionLayer {
  Expr queries;
  Expr keys;
  int64_t depth;
  Expr heads = 2;
  /// Added to the scores of the first third of the keys, and to all those of every fifth query.
  double hidden = 0;
  bool zeroUndefinedRows = false;
  ElementType type = ElementType::Float32;
};

/// Over planes, with a window along each dimension of `image`.
struct PoolingLayer {
  Combiner combiner;
  Shape image;
  std::vector<int64_t> taps;
  int64_t stride = 1;
  bool padded = true;
  Expr planes = 5;
  ElementType type = ElementType::Float32;
};

/// Gives each element of `shape` the one of `source` that `indices` names.
struct MovingLayer {
  Shape shape;
  Shape source;
  std::function<Exprs(const Exprs&)> indices;
  ElementType type = ElementType::Float32;
};

/// The last buffer is the only output.
Stage stageOf(const MatmulLayer& layer);
Stage stageOf(const ConvLayer& layer);
Stage stageOf(const AttentionLayer& layer);
Stage stageOf(const PoolingLayer& layer);
Stage stageOf(const MovingLayer& layer);

/// An Int32 product with its operands made bytes of these types, less these zero points. A zero
/// point of no value is read from a buffer: one in all on the left, and one for each column on the
/// right.
struct Quantisation {
  ElementType left = ElementType::UInt8;
  std::optional<int> leftZero;
  ElementType right = ElementType::Int8;
  std::optional<int> rightZero = 0;
  std::optional<int> rightLimit;  ///< Clamps the weights to plus or minus this
};
Stage quantised(Stage stage, const Quantisation& quantisation);

/// Seeded inputs, and an output of NaNs.
std::vector<Tensor> buffersFor(const Stage& stage, const SymbolValues& sizes);

/// What the interpreter makes of the output buffer.
std::vector<double> expectedOutput(const Stage& stage, const std::vector<Tensor>& buffers,
                                   const SymbolValues& sizes);

}  // namespace smalti::internal::codegen::tests
