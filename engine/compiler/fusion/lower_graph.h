#pragma once

#include <string>
#include <vector>

#include "codegen/kernel/kernel.h"
#include "codegen/target/target.h"
#include "engine/compiler/passes/analysis/regime.h"
#include "engine/support/settings.h"
#include "ops/graph/graph.h"

namespace smalti::internal::engine {

/// A model as kernels. It holds for every bucket that its regime includes.
struct FusedModel {
  /// Kernels' buffers name its values, with their types as stored. The values that they load are
  /// inputs, Constants, or stored by an earlier kernel. Each output port has a row-major value of
  /// its own, of the model's declared type, which a kernel stores; inputs keep their types too.
  Graph graph;
  /// In an order in which they can run.
  std::vector<codegen::Kernel> kernels;
  /// Why each fusion that was considered did not happen.
  std::vector<std::string> refusals;
  Regime regime;
};

/// Simplifies a graph, chooses its layouts and fuses it. `precision` is Float32 to compute in the
/// model's own types, or the 16-bit float to which Float32 operands of matmuls may round.
/// `limits` are those of the bucket that it is to suit.
FusedModel lowerGraph(Graph graph, const codegen::Target& target, ElementType precision,
                      const WideNodes& wide = {}, const SymbolValues& limits = {});

}  // namespace smalti::internal::engine
