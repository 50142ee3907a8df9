#pragma once

#include "engine/runtime/loading/loaded_graph.h"

namespace smalti::internal::engine {

struct LoweredGraph {
  GraphRecord record;
  std::shared_ptr<GraphCompiler> compiler;
};

/// Lowers a graph for typical sizes, which settles what it can be used for.
LoweredGraph lowerForLoading(Graph graph, GraphUse use, std::shared_ptr<Loader> loader);

/// For a graph whose record is known. It lowers nothing until it has to.
std::shared_ptr<GraphCompiler> compilerOf(Graph graph, const GraphRecord& record,
                                          std::shared_ptr<Loader> loader);

/// A graph that belongs to no model, of which no record is kept.
std::shared_ptr<const LoadedGraph> loadGraph(Graph graph, GraphUse use,
                                             const std::shared_ptr<Loader>& loader);

}  // namespace smalti::internal::engine
