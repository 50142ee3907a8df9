#include "engine/fusion/chain_on_cpu.h"

#include <algorithm>

#include "codegen/cpu/templates.h"
#include "codegen/templates/access.h"
#include "engine/fusion/dense.h"
#include "engine/fusion/kernel_buffers.h"
#include "engine/passes/queries.h"

namespace smalti::engine {
namespace {

using namespace codegen;

/// Apart from the ids that either kernel uses.
constexpr int sequelId = 800;

/// `kernel` after a product whose one output, which no other kernel reads, is its input.
std::optional<Kernel> withPrequel(Kernel product, Kernel kernel) {
  adoptBuffers(kernel, product);
  const Contract& contract = std::get<Contract>(product.anchor);
  const Conv& conv = std::get<Conv>(kernel.anchor);
  const Output& output = product.outputs[0];
  Exprs image{conv.batch};
  for (const Window& window : conv.windows) image.push_back(window.input);
  image.push_back(conv.channel);
  int reads = 0;
  forEachExpression(kernel, [&](Expr& expr) {
    reads += std::ranges::count(collect(expr, Op::Load), output.buffer, &Expr::id);
  });
  if (reads != 1 || !varying(contract.batch).empty() || !isPackable(product, contract.right) ||
      countOf(contract.columns) != conv.channel.extent() ||
      countOf(image) != product.buffers[output.buffer].elements ||
      output.offset != flat(joined({contract.rows, contract.columns})) ||
      conv.input != load(output.buffer, conv.input.type(), {flat(image)})) {
    return std::nullopt;
  }
  kernel.prequel = {product.axes, product.anchor, product.result, output};
  kernel.operandType = product.operandType;
  kernel.origins.insert(kernel.origins.begin(), product.origins.begin(), product.origins.end());
  return kernel;
}

/// `kernel` followed by the sum of each plane of one of its outputs.
std::optional<Kernel> withPooling(Kernel kernel, Kernel pooling) {
  adoptBuffers(kernel, pooling);
  const Conv& conv = std::get<Conv>(kernel.anchor);
  const auto& [inner, steps] = std::get<Reductions>(pooling.anchor);
  const Exprs planes{conv.batch, conv.feature};
  Exprs pixels;
  for (const Window& window : conv.windows) pixels.push_back(window.output);
  const ElementType type = kernel.result.type();
  if (steps.size() != 1 || steps[0].combiner != Combiner::Sum || steps[0].body.type() != type ||
      countOf(planes) != countOf(pooling.axes) || countOf(pixels) != countOf(inner)) {
    return std::nullopt;
  }
  const Expr total = variable(sequelId, type);
  const Point place = Point()
                          .within(pooling.axes, flat(planes))
                          .within(inner, flat(pixels))
                          .with(steps[0].result, total);
  const auto source = std::ranges::find_if(kernel.outputs, [&](const Output& output) {
    return place(steps[0].body) == load(output.buffer, type, {output.offset});
  });
  if (source == kernel.outputs.end()) return std::nullopt;

  kernel.sequel = {source->value, pixels, axis(sequelId, 1), cast(1, type), zeroOf(type), total};
  for (const Output& output : pooling.outputs) {
    if (!contains(output.value, steps[0].result) || containsAny(output.offset, inner)) {
      return std::nullopt;
    }
    kernel.outputs.push_back({output.buffer, place(output.offset), place(output.value)});
  }
  kernel.origins.insert(kernel.origins.end(), pooling.origins.begin(), pooling.origins.end());
  return readsWhatItStores(kernel) ? std::nullopt : std::optional(std::move(kernel));
}

template <class Primitive>
bool hasAnchor(const Kernel& kernel) {
  return std::holds_alternative<Primitive>(kernel.anchor);
}

}  // namespace

void chainOnCpu(FusedModel& model, const Target& target) {
  if (target.isGpu()) return;
  const std::vector<int> users = countUsers(model);
  joinNeighbours(model, [&](const Kernel& first, const Kernel& second) {
    // The pooling reads back what is stored, so another kernel must need that too.
    const bool handsOver = users[first.buffers[first.outputs[0].buffer].value] == 2;
    std::optional<Kernel> both;
    if (first.outputs.size() != 1) return both;
    if (hasAnchor<Conv>(first) && hasAnchor<Reductions>(second) && !handsOver) {
      both = withPooling(first, second);
    } else if (hasAnchor<Contract>(first) && hasAnchor<Conv>(second) && handsOver) {
      both = withPrequel(first, second);
    }
    return both && cpuGainsByNeighbours(*both, target) ? both : std::nullopt;
  });
}

}  // namespace smalti::engine
