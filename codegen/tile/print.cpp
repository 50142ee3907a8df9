#include "codegen/tile/analysis.h"
#include "codegen/tile/split_products.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::codegen {
namespace {

std::string rangeOf(const Expr& position) {
  return fmt::format("{} < {}", toString(position), toString(position.extent()));
}

std::string lineOf(const Statement& statement) {
  constexpr const char* combiners[] = {"sum", "product", "minimum", "maximum"};
  return std::visit(
      Overloaded{
          [](const Assign& s) {
            return fmt::format("{} = {}", toString(s.tile), toString(s.value));
          },
          [](const Store& s) {
            return fmt::format("{}store %{}[{}]{} = {}", s.joinsRun ? "and " : "", s.buffer,
                               toString(s.offset), isTrue(s.mask) ? "" : " if " + toString(s.mask),
                               toString(s.value));
          },
          [&](const ReduceTile& s) {
            return fmt::format("{} = {} over {} of {}", toString(s.tile),
                               combiners[static_cast<int>(s.combiner)], toString(s.over),
                               toString(s.value));
          },
          [](const Loop& s) { return fmt::format("for {}:", rangeOf(s.counter)); },
          [](const When& s) { return fmt::format("when {}:", toString(s.condition)); },
          [](const Prefetch& s) {
            return fmt::format("prefetch %{}[{}]", s.buffer, toString(s.offset));
          },
          [](const Advance& s) { return fmt::format("advance pipeline {}", s.pipeline); },
          [](const Release& s) { return fmt::format("release pipeline {}", s.pipeline); },
          [](const Dot& s) {
            return fmt::format("{} = dot over {} of {} and {}, accumulating if {}{}",
                               toString(s.tile), toString(s.k), toString(s.left), toString(s.right),
                               toString(s.accumulate),
                               s.selection.defined() ? ", selecting " + toString(s.selection) : "");
          },
          [](const WaitForDots& s) { return fmt::format("wait for all dots but {}", s.pending); },
          [](const SumAcrossCluster& s) {
            return fmt::format("{} = share of the cluster's {}, adding up {}", toString(s.share),
                               toString(s.whole), toString(s.totals));
          },
          [](const GatherAcrossCluster& s) {
            return fmt::format("gather {} of each block at %{}[{}]", s.elements, s.buffer,
                               toString(s.first));
          },
          [](const PingPong&) { return std::string("ping-pong:"); }},
      statement.kind());
}

void print(const Statements& statements, int depth, std::string& text) {
  for (const Statement& statement : statements) {
    text += std::string(size_t{2} * depth, ' ') + lineOf(statement) + "\n";
    if (const Statements* body = bodyOf(statement)) print(*body, depth + 1, text);
  }
}

/// Covers what printed expressions leave out: the types of loads and the bounds of symbols.
uint64_t fingerprintOf(const Program& program) {
  uint64_t fingerprint = 0;
  for (const Expr& root : expressionsOf(program)) fingerprint = fingerprint * 1000003 + root.hash();
  return fingerprint;
}

}  // namespace

std::string toString(const Program& program) {
  const BlockConfig& config = program.config;
  std::string text = fmt::format(
      "program {}: task {}, {} warps, {} consumers, cluster of {}{}{}{}{}{}{}{}{}, expressions "
      "{:016x}\n",
      program.name, rangeOf(program.task), config.warps, config.consumers, config.cluster,
      std::string(config.persistent ? ", persistent" : "") +
          (config.residents > 1 ? fmt::format(", {} residents", config.residents) : ""),
      config.split == Split::None ? "" : fmt::format(", {}", formatOf(config.split).name),
      config.tensorFloatGroups ? ", warpgroups" : "", config.staggered ? ", staggered" : "",
      program.wideIndices ? ", wide indices" : "", program.narrowResults ? ", narrow results" : "",
      program.wideOperands ? ", wide operands" : "", program.checksStores ? ", checked range" : "",
      fingerprintOf(program));
  for (int position = 0; position < program.buffers.size(); ++position) {
    const ProgramBuffer& buffer = program.buffers[position];
    const auto* scratch = std::get_if<Scratch>(&buffer.kind);
    text += fmt::format("  %{}: {}{} {}\n", position, nameOf(buffer.type),
                        buffer.mayOverflow ? " unchecked" : "",
                        scratch             ? fmt::format("scratch[{}]", scratch->elements)
                        : buffer.constant   ? "constant"
                        : buffer.storedOnce ? "ordered buffer, stored once"
                        : buffer.ordered    ? "ordered buffer"
                                            : "buffer");
  }
  if (!isTrue(program.works)) text += fmt::format("  if {}\n", toString(program.works));
  for (const auto& [position, value] : program.taskValues)
    text += fmt::format("  {} = {}\n", toString(position), toString(value));
  for (const Exprs& shape : program.tileShapes) {
    text += "  arange";
    for (const Expr& position : shape) text += fmt::format(" ({})", rangeOf(position));
    text += "\n";
  }
  for (int position = 0; position < program.pipelines.size(); ++position) {
    const Pipeline& pipeline = program.pipelines[position];
    constexpr const char* sources[] = {"computed", "box", "patches"};
    text += fmt::format("  pipeline {}: {} {} for {}, {} deep, {} {}\n", position,
                        nameOf(pipeline.type), toString(pipeline.tile), rangeOf(pipeline.step),
                        pipeline.stages, sources[pipeline.source.index()],
                        toString(elementOf(pipeline)));
  }
  print(program.body, 1, text);
  return text;
}

}  // namespace smalti::internal::codegen
