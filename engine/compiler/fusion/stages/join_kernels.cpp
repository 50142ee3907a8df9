#include "engine/compiler/fusion/stages/join_kernels.h"

#include <algorithm>

#include "codegen/templates/common/access.h"
#include "engine/compiler/fusion/stages/dense.h"
#include "engine/compiler/fusion/stages/kernel_buffers.h"
#include "engine/compiler/passes/analysis/queries.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

/// Apart from the ids that either kernel uses.
constexpr int sequelId = 800;

/// A kernel's axes as a matrix, and the other kernel's reading of one of its outputs.
struct Handover {
  Exprs kept;
  Exprs summed;
  Exprs theirKept;
  Exprs theirSummed;
  Expr load;
};

/// `result` stands for the sum in the outputs of `second`.
std::optional<Kernel> withSequel(Kernel first, const Kernel& second, const Handover& handover,
                                 const Exprs& columns, const Expr& weight, const Expr& bias,
                                 const Expr& result) {
  if (handover.load.op() != Op::Load || !isTrue(handover.load.mask()) ||
      countOf(handover.kept) != countOf(handover.theirKept) ||
      countOf(handover.summed) != countOf(handover.theirSummed)) {
    return std::nullopt;
  }
  const Expr column = axis(sequelId, countOf(columns));
  const Expr total = variable(sequelId, result.type());
  const Point place = Point()
                          .within(handover.theirKept, flat(handover.kept))
                          .within(handover.theirSummed, flat(handover.summed))
                          .within(columns, column)
                          .with(result, total);
  const auto source =
      std::find_if(first.outputs.begin(), first.outputs.end(), [&](const Output& output) {
        return output.buffer == handover.load.id() &&
               output.offset == place(handover.load.operand(0));
      });
  if (source == first.outputs.end()) return std::nullopt;

  first.sequel = {source->value, handover.summed, column, place(weight), place(bias), total};
  for (const Output& output : second.outputs) {
    if (!contains(output.value, result) || containsAny(output.offset, handover.theirSummed)) {
      return std::nullopt;
    }
    first.outputs.push_back({output.buffer, place(output.offset), place(output.value)});
  }
  first.origins.insert(first.origins.end(), second.origins.begin(), second.origins.end());
  return readsWhatItStores(first) ? std::nullopt : std::optional(std::move(first));
}

}  // namespace

std::optional<Kernel> withProductAfter(Kernel first, const Exprs& rows, const Exprs& columns,
                                       const Kernel& product) {
  const auto& contract = std::get<Contract>(product.anchor);
  return withSequel(std::move(first), product,
                    {rows, columns, contract.rows, contract.depth, contract.left}, contract.columns,
                    contract.right, contract.bias, product.result);
}

std::optional<Kernel> withPooling(Kernel conv, const Kernel& pooling) {
  const auto& [inner, steps] = std::get<Reductions>(pooling.anchor);
  const ElementType type = conv.result.type();
  if (steps.size() != 1 || steps[0].combiner != Combiner::Sum || steps[0].body.type() != type)
    return std::nullopt;
  const Conv& anchor = std::get<Conv>(conv.anchor);
  const Handover handover{
      {anchor.batch, anchor.feature}, pixelsOf(anchor), pooling.axes, inner, steps[0].body};
  return withSequel(std::move(conv), pooling, handover, {}, cast(1, type), zeroOf(type),
                    steps[0].result);
}

std::optional<Kernel> withPrequel(const Kernel& product, const Exprs& rows, const Exprs& columns,
                                  Kernel kernel, const Expr& read) {
  const Output& output = product.outputs[0];
  int reads = 0;
  forEachExpression(kernel, [&](Expr& expr) {
    reads += std::ranges::count(collect(expr, Op::Load), output.buffer, &Expr::id);
  });
  if (reads != 1 || !read.defined() || read.id() != output.buffer ||
      output.offset != flat(joined({rows, columns}))) {
    return std::nullopt;
  }
  kernel.prequel = {product.axes, product.anchor, product.result, output};
  kernel.operandType = product.operandType;
  kernel.origins.insert(kernel.origins.begin(), product.origins.begin(), product.origins.end());
  return kernel;
}

Exprs pixelsOf(const Conv& conv) {
  Exprs pixels;
  for (const Window& window : conv.windows) pixels.push_back(window.output);
  return pixels;
}

Exprs imageOf(const Conv& conv) {
  Exprs image{conv.batch};
  for (const Window& window : conv.windows) image.push_back(window.input);
  image.push_back(conv.channel);
  return image;
}

Expr imageLoadOf(const Conv& conv, const Expr& channels) {
  const bool plain = conv.channel.extent() == channels && isPlainLoad(conv.input) &&
                     conv.input.operand(0) == flat(imageOf(conv));
  return plain ? conv.input : Expr();
}

}  // namespace smalti::internal::engine
