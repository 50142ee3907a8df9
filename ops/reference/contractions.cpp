// Contract, Conv and Attention: tabulate the operands as matrices, multiply, and arrange the
// result.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "ops/expr/expr_queries.h"
#include "ops/expr/float8.h"
#include "ops/reference/primitives.h"

namespace smalti::internal::inline ops {
namespace {

/// A value's operands, and the temporaries that are computed from them.
class Workspace {
 public:
  Workspace(const Value& value, const TensorSource& source, const SymbolValues& symbols)
      : type_(isFloat(value.type) ? computeType(value.type) : ElementType::Int64),
        source_(source),
        symbols_(symbols) {}

  Tensor tabulate(ElementType type, const Exprs& axes, const Expr& body) const {
    const auto source = [this](int id) {
      return id >= firstTemporary ? temporaries_[id - firstTemporary] : source_(id);
    };
    return ops::tabulate(type, axes, body, source, symbols_);
  }

  /// `body` as a tensor of rank three, each dimension of which runs over a list of axes.
  Tensor matrices(const Exprs& batch, const Exprs& rows, const Exprs& columns,
                  const Expr& body) const {
    const Tensor tensor =
        tabulate(type_, joined({batch, rows, columns}), widenedOperand(body, type_));
    return {type_,
            {count(batch), count(rows), count(columns)},
            std::shared_ptr<std::byte>(std::make_shared<Tensor>(tensor), tensor.data())};
  }

  /// The element at `indices` of `tensor`, seen as an array of `shape`.
  Expr read(const Tensor& tensor, const Exprs& indices, const Shape& shape,
            const Expr& mask = boolean(true)) {
    temporaries_.push_back(tensor);
    const int id = firstTemporary + static_cast<int>(temporaries_.size()) - 1;
    return load(id, tensor.type(), {flatten(indices, shape)}, mask);
  }
  Expr read(const Tensor& tensor, const Exprs& axes) { return read(tensor, axes, extentsOf(axes)); }

  /// The value, from its products and its bias.
  Tensor finish(const Value& value, const Expr& sum, const Expr& bias) const {
    return tabulate(value.type, axesOf(value.shape), cast(sum, bias.type()) + bias);
  }

  int64_t count(const Exprs& axes) const { return evaluate(countOf(axes), symbols_); }
  ElementType type() const { return type_; }

 private:
  static constexpr int firstTemporary = 1 << 30;

  ElementType type_;
  const TensorSource& source_;
  const SymbolValues& symbols_;
  std::vector<Tensor> temporaries_;
};

void softmaxRows(Tensor& scores, bool zeroUndefinedRows, const Tensor& hidden) {
  std::vector<double> row(scores.shape()[2]);
  for (int64_t first = 0; first < scores.elements(); first += std::ssize(row)) {
    for (size_t i = 0; i < row.size(); ++i) row[i] = scores.realAt(first + i);
    const double peak = *std::max_element(row.begin(), row.end());
    for (double& score : row) score = std::exp(score - peak);
    const double total = std::accumulate(row.begin(), row.end(), 0.0);
    const bool isZeroed =
        (zeroUndefinedRows && std::isnan(total)) || hidden.integerAt(first / std::ssize(row)) != 0;
    for (size_t i = 0; i < row.size(); ++i) scores.set(first + i, isZeroed ? 0 : row[i] / total);
  }
}

}  // namespace

Tensor compute(const Value& value, const Contract& it, const TensorSource& source,
               const SymbolValues& symbols) {
  Workspace space(value, source, symbols);
  const Tensor sums = multiplyMatrices(space.matrices(it.batch, it.m, it.k, it.left),
                                       space.matrices(it.batch, it.n, it.k, it.right));
  return space.finish(value, space.read(sums, joined({it.batch, it.m, it.n})), it.bias);
}

Tensor compute(const Value& value, const Conv& conv, const TensorSource& source,
               const SymbolValues& symbols) {
  Workspace space(value, source, symbols);
  const Exprs inputs = mapped(conv.windows, &Window::input);
  const Exprs outputs = mapped(conv.windows, &Window::output);
  const Exprs positions = mapped(conv.windows, [](const Window& it) {
    return it.output * it.stride + it.tap * it.dilation - it.padding;
  });
  const Expr inside = isInside(positions, extentsOf(inputs));
  const Exprs inputAxes = joined({{conv.batch, conv.channel}, inputs});
  const Exprs depth = conv.depth();
  const Tensor input =
      space.tabulate(space.type(), inputAxes, widenedOperand(conv.input, space.type()));

  int freeId = 0;
  for (const Expr& used : joined({inputAxes, depth, outputs}))
    freeId = std::max(freeId, used.id() + 1);
  const Expr group = axis(freeId, conv.groups);
  const Expr member = axis(freeId + 1, conv.feature.extent() / conv.groups);
  const Tensor weights =
      space.matrices({group}, {member}, depth,
                     substitute(conv.weight, {conv.feature}, {group * member.extent() + member}));

  // An image at a time, since its patches are many times its size.
  const Tensor sums(space.type(), evaluate(value.shape, symbols));
  const Expr channel = group * conv.groupChannel.extent() + conv.groupChannel;
  for (int64_t image = 0; image < sums.shape()[0]; ++image) {
    const Expr patch =
        space.read(input, joined({{image, channel}, positions}), extentsOf(inputAxes), inside);
    const Tensor part = multiplyMatrices(weights, space.matrices({group}, outputs, depth, patch));
    std::memcpy(sums.data() + image * part.bytes(), part.data(), part.bytes());
  }
  return space.finish(value, space.read(sums, axesOf(value.shape)), conv.bias);
}

Tensor compute(const Value& value, const Attention& it, const TensorSource& source,
               const SymbolValues& symbols) {
  Workspace space(value, source, symbols);
  const Tensor products =
      multiplyMatrices(space.matrices(it.batch, {it.query}, {it.depth}, it.queries),
                       space.matrices(it.batch, {it.key}, {it.depth}, it.keys));
  const Expr score = substitute(it.score, {it.product},
                                {space.read(products, joined({it.batch, {it.query, it.key}}))});
  Tensor weights = space.matrices(it.batch, {it.query}, {it.key}, score);
  softmaxRows(weights, it.zeroUndefinedRows,
              space.tabulate(ElementType::Bool, joined({it.batch, {it.query}}), it.hidden));
  const Tensor sums =
      multiplyMatrices(weights, space.matrices(it.batch, {it.feature}, {it.key}, it.values));
  return space.tabulate(value.type, axesOf(value.shape),
                        space.read(sums, joined({it.batch, {it.query, it.feature}})));
}

}  // namespace smalti::internal::inline ops
