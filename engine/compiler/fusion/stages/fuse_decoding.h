#pragma once

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// Joins the kernels of a decode step, whose matmuls have few rows and whose attention has one
/// query. A layer of a Llama becomes
///
///   norm, Q, K and V | rotation, append and attention | its shares combined | output and residual
///   | norm, gate, up and SwiGLU | down and residual
void fuseDecoding(FusedModel& model, const codegen::Target& target);

}  // namespace smalti::internal::engine
