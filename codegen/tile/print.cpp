#include <unordered_map>

#include "codegen/tile/analysis.h"
#include "codegen/tile/split_products.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::codegen {
namespace {

struct Speller {
  std::function<std::string(const Expr&)> one;

  std::string operator()(const Expr& expr) const { return one(expr); }
  std::string operator()(const Exprs& all) const { return "[" + listed(all, ",", one) + "]"; }
  std::string range(const Expr& position) const {
    return fmt::format("{} < {}", one(position), one(position.extent()));
  }
};

std::string lineOf(const Statement& statement, const Speller& spell) {
  constexpr const char* combiners[] = {"sum", "product", "minimum", "maximum"};
  return std::visit(
      Overloaded{
          [&](const Assign& s) { return fmt::format("{} = {}", spell(s.tile), spell(s.value)); },
          [&](const Store& s) {
            return fmt::format("{}store %{}[{}]{} = {}", s.joinsRun ? "and " : "", s.buffer,
                               spell(s.offset), isTrue(s.mask) ? "" : " if " + spell(s.mask),
                               spell(s.value));
          },
          [&](const ReduceTile& s) {
            return fmt::format("{} = {} over {} of {}", spell(s.tile),
                               combiners[static_cast<int>(s.combiner)], spell(s.over),
                               spell(s.value));
          },
          [&](const Loop& s) { return fmt::format("for {}:", spell.range(s.counter)); },
          [&](const When& s) { return fmt::format("when {}:", spell(s.condition)); },
          [&](const Prefetch& s) {
            return fmt::format("prefetch %{}[{}]", s.buffer, spell(s.offset));
          },
          [&](const Advance& s) { return fmt::format("advance pipeline {}", s.pipeline); },
          [&](const Release& s) { return fmt::format("release pipeline {}", s.pipeline); },
          [&](const Dot& s) {
            return fmt::format("{} = dot over {} of {} and {}, accumulating if {}{}", spell(s.tile),
                               spell(s.k), spell(s.left), spell(s.right), spell(s.accumulate),
                               s.selection.defined() ? ", selecting " + spell(s.selection) : "");
          },
          [&](const WaitForDots& s) { return fmt::format("wait for all dots but {}", s.pending); },
          [&](const SumAcrossCluster& s) {
            return fmt::format("{} = share of the cluster's {}, adding up {}", spell(s.share),
                               spell(s.whole), spell(s.totals));
          },
          [&](const GatherAcrossCluster& s) {
            return fmt::format("gather {} of each block at %{}[{}]", s.elements, s.buffer,
                               spell(s.first));
          },
          [&](const PingPong&) { return std::string("ping-pong:"); }},
      statement.kind());
}

void print(const Statements& statements, int depth, const Speller& spell, std::string& text) {
  for (const Statement& statement : statements) {
    text += std::string(size_t{2} * depth, ' ') + lineOf(statement, spell) + "\n";
    if (const Statements* body = bodyOf(statement)) print(*body, depth + 1, spell, text);
  }
}

/// Names each distinct node by a number, and records once all that it is.
class Numbering {
 public:
  int numberOf(const Expr& node) {
    if (!node.defined()) return -1;
    if (const auto found = numbers_.find(&node.node()); found != numbers_.end())
      return found->second;
    std::vector<int64_t> words{static_cast<int64_t>(node.op()), static_cast<int64_t>(node.type()),
                               static_cast<int64_t>(node.hash()), std::ssize(node.operands())};
    for (const Expr& operand : node.operands()) words.push_back(numberOf(operand));
    words.push_back(node.id());
    records.append(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
    if (node.operands().empty()) records += toString(node);
    // The node is held, since some are made only to be printed.
    held_.push_back(node);
    return numbers_[&node.node()] = static_cast<int>(held_.size());
  }

  std::string records;

 private:
  std::unordered_map<const ExprNode*, int> numbers_;
  Exprs held_;
};

std::string textOf(const Program& program, const Speller& spell) {
  const BlockConfig& config = program.config;
  std::string text = fmt::format(
      "program {}: task {}, {} warps, {} consumers, cluster of {}{}{}{}{}{}{}{}{}\n", program.name,
      spell.range(program.task), config.warps, config.consumers, config.cluster,
      std::string(config.persistent ? ", persistent" : "") +
          (config.residents > 1 ? fmt::format(", {} residents", config.residents) : ""),
      config.split == Split::None ? "" : fmt::format(", {}", formatOf(config.split).name),
      config.tensorFloatGroups ? ", warpgroups" : "", config.staggered ? ", staggered" : "",
      program.wideIndices ? ", wide indices" : "", program.narrowResults ? ", narrow results" : "",
      program.wideOperands ? ", wide operands" : "", program.checksStores ? ", checked range" : "");
  for (int position = 0; position < program.buffers.size(); ++position) {
    const ProgramBuffer& buffer = program.buffers[position];
    const auto* scratch = std::get_if<Scratch>(&buffer.kind);
    text += fmt::format("  %{}: {}{} {}\n", position, nameOf(buffer.type),
                        buffer.mayOverflow ? " unchecked" : "",
                        scratch && scratch->start.defined() ? "scratch at " + spell(scratch->start)
                        : scratch           ? fmt::format("scratch[{}]", scratch->elements)
                        : buffer.constant   ? "constant"
                        : buffer.storedOnce ? "ordered buffer, stored once"
                        : buffer.ordered    ? "ordered buffer"
                                            : "buffer");
  }
  if (!isTrue(program.works)) text += fmt::format("  if {}\n", spell(program.works));
  for (const auto& [position, value] : program.taskValues)
    text += fmt::format("  {} = {}\n", spell(position), spell(value));
  for (const Exprs& shape : program.tileShapes) {
    text += "  arange";
    for (const Expr& position : shape) text += fmt::format(" ({})", spell.range(position));
    text += "\n";
  }
  for (int position = 0; position < program.pipelines.size(); ++position) {
    const Pipeline& pipeline = program.pipelines[position];
    constexpr const char* sources[] = {"computed", "box", "patches"};
    text +=
        fmt::format("  pipeline {}: {} {} for {}, {} deep, {} {}\n", position,
                    nameOf(pipeline.type), spell(pipeline.tile), spell.range(pipeline.step),
                    pipeline.stages, sources[pipeline.source.index()], spell(elementOf(pipeline)));
  }
  print(program.body, 1, spell, text);
  return text;
}

}  // namespace

std::string toString(const Program& program) {
  return textOf(program, {[](const Expr& it) { return toString(it); }});
}

std::string identityOf(const Program& program) {
  Numbering numbering;
  const std::string text =
      textOf(program, {[&](const Expr& it) { return std::to_string(numbering.numberOf(it)); }});
  // Among them are those of the pipelines' sources, which the text leaves out.
  for (const Expr& root : expressionsOf(program))
    numbering.records += std::to_string(numbering.numberOf(root)) + " ";
  return text + numbering.records;
}

}  // namespace smalti::internal::codegen
