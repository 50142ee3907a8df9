#include "engine/compiler/fusion/stages/kernel_buffers.h"

#include <algorithm>
#include <set>

#include "engine/compiler/passes/analysis/queries.h"

namespace smalti::internal::engine {
namespace {

using codegen::Buffer;
using codegen::Kernel;
using codegen::Output;

std::set<int> loadedBy(Kernel& kernel) {
  std::set<int> loaded;
  forEachExpression(kernel, [&](Expr& expr) {
    for (const Expr& read : collect(expr, Op::Load)) loaded.insert(read.id());
  });
  return loaded;
}

/// Makes `kernel` refer to its buffers by their positions in `owner`.
void renumber(Kernel& kernel, Kernel& owner) {
  forEachExpression(kernel, [&](Expr& expr) {
    expr = replaceLoads(expr, [&](const Expr& read) {
      return load(positionOf(owner, kernel.buffers[read.id()]), read.type(), indicesOf(read),
                  read.mask());
    });
  });
  for (Output& output : kernel.outputs)
    output.buffer = positionOf(owner, kernel.buffers[output.buffer]);
  if (auto& prequel = kernel.prequel)
    prequel->output.buffer = positionOf(owner, kernel.buffers[prequel->output.buffer]);
  kernel.buffers = owner.buffers;
}

}  // namespace

int positionOf(Kernel& kernel, const Buffer& buffer) {
  const auto found = std::find_if(kernel.buffers.begin(), kernel.buffers.end(),
                                  [&](const Buffer& held) { return held.value == buffer.value; });
  const auto position = static_cast<int>(found - kernel.buffers.begin());
  if (found == kernel.buffers.end()) kernel.buffers.push_back(buffer);
  return position;
}

void adoptBuffers(Kernel& kernel, Kernel& other) { renumber(other, kernel); }

bool readsWhatItStores(Kernel& kernel) {
  const std::set<int> loaded = loadedBy(kernel);
  return std::any_of(kernel.outputs.begin(), kernel.outputs.end(),
                     [&](const Output& output) { return loaded.contains(output.buffer); });
}

void dropUnusedBuffers(FusedModel& model) {
  std::vector<bool> needed(model.graph.values.size());
  for (const Port& port : model.graph.outputs) needed[port.value] = true;
  for (auto kernel = model.kernels.rbegin(); kernel != model.kernels.rend(); ++kernel) {
    std::erase_if(kernel->outputs, [&](const Output& output) {
      return !needed[kernel->buffers[output.buffer].value];
    });
    if (kernel->outputs.empty()) continue;
    Kernel compact;
    renumber(*kernel, compact);
    for (const Buffer& buffer : kernel->buffers) needed[buffer.value] = true;
    codegen::verify(*kernel);
  }
  std::erase_if(model.kernels, [](const Kernel& kernel) { return kernel.outputs.empty(); });
}

std::vector<int> countUsers(const FusedModel& model) {
  std::vector<int> users(model.graph.values.size());
  for (const Port& port : model.graph.outputs) ++users[port.value];
  for (const Kernel& kernel : model.kernels) {
    for (const Buffer& buffer : kernel.buffers) ++users[buffer.value];
  }
  return users;
}

void joinNeighbours(FusedModel& model, const Joiner& join) {
  std::vector<Kernel> kernels;
  for (Kernel& next : model.kernels) {
    if (auto joined = kernels.empty() ? std::nullopt : join(kernels.back(), next)) {
      kernels.back() = std::move(*joined);
    } else {
      kernels.push_back(std::move(next));
    }
  }
  model.kernels = std::move(kernels);
  dropUnusedBuffers(model);
}

}  // namespace smalti::internal::engine
