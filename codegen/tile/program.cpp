#include "codegen/tile/program.h"

#include <algorithm>
#include <set>

#include "codegen/tile/analysis.h"
#include "ops/expr/expr_walk.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::codegen {

void forEachStatement(const Statements& statements,
                      const std::function<void(const Statement&)>& visitor) {
  for (const Statement& statement : statements) {
    visitor(statement);
    if (const Statements* body = bodyOf(statement)) forEachStatement(*body, visitor);
  }
}

Exprs expressionsOf(const Statement& statement) {
  return std::visit(Overloaded{
                        [](const Assign& s) { return Exprs{s.tile, s.value}; },
                        [](const Store& s) { return Exprs{s.offset, s.value, s.mask}; },
                        [](const ReduceTile& s) { return Exprs{s.tile, s.value}; },
                        [](const Loop& s) { return Exprs{s.counter, s.counter.extent()}; },
                        [](const When& s) { return Exprs{s.condition}; },
                        [](const Prefetch& s) { return Exprs{s.offset}; },
                        [](const Dot& s) {
                          Exprs all{s.tile, s.left, s.right, s.accumulate};
                          if (s.selection.defined()) all.push_back(s.selection);
                          return all;
                        },
                        [](const SumAcrossCluster& s) { return Exprs{s.share, s.whole}; },
                        [](const GatherAcrossCluster& s) { return Exprs{s.first}; },
                        [](const auto&) { return Exprs(); },
                    },
                    statement.kind());
}

Signature signatureOf(const Program& program) {
  Signature signature{.faults = program.checksStores};
  std::set<int> used;
  forEachNode(expressionsOf(program), [&](const Expr& node) {
    if (node.op() == Op::Symbol) signature.symbols.push_back(node);
    if (node.op() == Op::Load) used.insert(node.id());
    const bool divides = node.op() == Op::Divide || node.op() == Op::Remainder;
    signature.faults |= node.op() == Op::CheckedIndex || (divides && isInteger(node.type()));
  });
  for (const ProgramBuffer& buffer : program.buffers) {
    const auto* scratch = std::get_if<Scratch>(&buffer.kind);
    if (scratch && scratch->start.defined()) signature.symbols.push_back(scratch->start);
  }
  for (const Expr& it : signature.symbols) signature.values.push_back(withParameters(program, it));
  for (const Store* store : statementsOf<Store>(program)) used.insert(store->buffer);
  for (const Prefetch* hint : statementsOf<Prefetch>(program)) used.insert(hint->buffer);
  for (const Pipeline& pipeline : program.pipelines) {
    if (const View* view = viewOf(pipeline)) used.insert(view->buffer);
  }
  std::copy_if(used.begin(), used.end(), std::back_inserter(signature.buffers), [&](int buffer) {
    return !std::holds_alternative<Scratch>(program.buffers[buffer].kind);
  });
  return signature;
}

Expr withParameters(const Program& program, const Expr& size) {
  return substitute(size, mapped(program.parameters, &Parameter::symbol),
                    mapped(program.parameters, &Parameter::value));
}

std::vector<int64_t> scratchOffsetsOf(const Program& program) {
  std::vector<int64_t> offsets{0};
  for (const ProgramBuffer& buffer : program.buffers) {
    const auto* scratch = std::get_if<Scratch>(&buffer.kind);
    const int64_t bytes = scratch ? scratch->elements * bytesOf(buffer.type) : 0;
    offsets.push_back(offsets.back() + roundUp(bytes, scratchAlignment));
  }
  return offsets;
}

namespace {

class Verifier {
 public:
  explicit Verifier(const Program& program) : program_(program) {
    scope_ = {program.task, program.rank};
    for (const TaskValue& each : program.taskValues) scope_.push_back(each.axis);
    for (const Exprs& shape : program.tileShapes) {
      scope_.insert(scope_.end(), shape.begin(), shape.end());
    }
  }

  void check(const Statements& statements) {
    for (const Statement& statement : statements) {
      const auto* loop = std::get_if<Loop>(&statement.kind());
      if (loop) scope_.push_back(loop->counter);
      forEachNode(expressionsOf(statement), [&](const Expr& node) { checkNode(node); });
      std::visit([&](const auto& kind) { checkRules(kind); }, statement.kind());
      if (const Statements* body = bodyOf(statement)) check(*body);
      if (loop) scope_.pop_back();
    }
  }

 private:
  void require(bool holds, const char* rule, const Expr& subject) const {
    if (!holds) internalError("{}: {}, in\n{}", rule, toString(subject), toString(program_));
  }

  void checkNode(const Expr& node) const {
    if (node.op() == Op::Load) {
      require(node.id() < program_.buffers.size() && node.indices().size() == 1,
              "a load is not at a buffer offset", node);
    }
    if (node.op() == Op::Axis) {
      const auto ofPipeline = [&](const Pipeline& pipeline) {
        return contains(pipeline.tile, node);
      };
      require(std::find(scope_.begin(), scope_.end(), node) != scope_.end() ||
                  std::any_of(program_.pipelines.begin(), program_.pipelines.end(), ofPipeline),
              "an axis is out of scope", node);
    }
  }

  void checkRules(const Assign& assign) const {
    require(assign.tile.op() == Op::Variable && assign.tile.type() == assign.value.type(),
            "not a tile of the assigned type", assign.tile);
    for (const Expr& position : tileAxesOf(program_, {assign.value})) {
      require(contains(assign.tile, position), "a tile lacks an axis of its value", assign.tile);
    }
  }

  void checkRules(const Store& store) const {
    const ProgramBuffer& buffer = program_.buffers.at(store.buffer);
    require(!buffer.constant && computeType(buffer.type) == store.value.type(),
            "a buffer cannot take a value", store.value);
  }

  void checkRules(const When& when) const {
    if (tileAxesOf(program_, {when.condition}).empty()) return;
    forEachStatement(when.body, [&](const Statement& statement) {
      require(std::holds_alternative<Assign>(statement.kind()) ||
                  std::holds_alternative<Loop>(statement.kind()),
              "threads that part ways do more than assign", when.condition);
    });
  }

  void checkRules(const auto&) const {}

  const Program& program_;
  Exprs scope_;
};

}  // namespace

void verify(const Program& program) { Verifier(program).check(program.body); }

}  // namespace smalti::internal::codegen
