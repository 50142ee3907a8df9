#include "engine/compiler/fusion/stages/chain_on_cpu.h"

#include "codegen/templates/common/access.h"
#include "codegen/templates/cpu/templates.h"
#include "engine/compiler/fusion/stages/join_kernels.h"
#include "engine/compiler/fusion/stages/kernel_buffers.h"
#include "engine/compiler/passes/analysis/queries.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

/// A Conv after the matmul that makes its input.
std::optional<Kernel> afterProduct(Kernel product, Kernel kernel) {
  adoptBuffers(kernel, product);
  const Contract& contract = std::get<Contract>(product.anchor);
  const Conv& conv = std::get<Conv>(kernel.anchor);
  if (!varying(contract.batch).empty() || !isPackable(product, contract.right) ||
      countOf(imageOf(conv)) != product.buffers[product.outputs[0].buffer].elements) {
    return std::nullopt;
  }
  return withPrequel(product, contract.rows, contract.columns, kernel,
                     imageLoadOf(conv, countOf(contract.columns)));
}

std::optional<Kernel> beforePooling(Kernel kernel, Kernel pooling) {
  adoptBuffers(kernel, pooling);
  return withPooling(std::move(kernel), pooling);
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
      both = beforePooling(first, second);
    } else if (hasAnchor<Contract>(first) && hasAnchor<Conv>(second) && handsOver) {
      both = afterProduct(first, second);
    }
    return both && cpuGainsByNeighbours(*both, target) ? both : std::nullopt;
  });
}

}  // namespace smalti::internal::engine
