#include <algorithm>
#include <set>

#include "codegen/backends/gpu/lowerings.h"
#include "codegen/tile/analysis.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// The ordered buffers that other threads may still be using.
struct Pending {
  std::set<int> loaded, stored;

  void add(const Pending& more) {
    loaded.insert(more.loaded.begin(), more.loaded.end());
    stored.insert(more.stored.begin(), more.stored.end());
  }
};

Pending accessesOf(const Program& program, const Statement& statement) {
  Pending own;
  const auto* advance = std::get_if<Advance>(&statement.kind());
  const Exprs roots =
      advance ? Exprs{elementOf(program.pipelines[advance->pipeline])} : expressionsOf(statement);
  for (const Expr& read : nodesOf(roots, Op::Load)) {
    if (program.buffers[read.id()].ordered) own.loaded.insert(read.id());
  }
  if (const auto* gather = std::get_if<GatherAcrossCluster>(&statement.kind()))
    own.loaded.insert(gather->buffer);
  const auto* store = std::get_if<Store>(&statement.kind());
  if (store && program.buffers[store->buffer].ordered) own.stored.insert(store->buffer);
  if (store && own.loaded.contains(store->buffer))
    internalError("{}: a store loads from its own buffer", program.name);
  return own;
}

Pending place(const Program& program, const Statements& statements, Pending pending,
              Barriers& barriers) {
  const auto joinsRun = [](const Statement& it) {
    const auto* store = std::get_if<Store>(&it.kind());
    return store != nullptr && store->joinsRun;
  };
  for (auto next = statements.begin(); next != statements.end();) {
    const Statement& statement = *next;
    Pending own = accessesOf(program, statement);
    for (++next; next != statements.end() && joinsRun(*next); ++next)
      own.add(accessesOf(program, *next));
    // One wait before a loop is cheaper than one in it.
    Pending all = own;
    if (const auto* loop = std::get_if<Loop>(&statement.kind()))
      forEachStatement(loop->body, [&](const Statement& it) { all.add(accessesOf(program, it)); });
    for (const int buffer : all.loaded) {
      if (pending.stored.contains(buffer)) barriers.insert(&statement);
    }
    for (const int buffer : all.stored) {
      const bool inUse = pending.stored.contains(buffer) || pending.loaded.contains(buffer);
      if (inUse && !program.buffers[buffer].storedOnce) barriers.insert(&statement);
    }
    if (barriers.contains(&statement)) pending = {};
    pending.add(own);
    if (const Statements* body = bodyOf(statement)) {
      // A body may be skipped, and a loop's also follows itself.
      pending.add(place(program, *body, pending, barriers));
      if (std::holds_alternative<Loop>(statement.kind())) place(program, *body, pending, barriers);
    }
  }
  return pending;
}

}  // namespace

Barriers placeBarriers(const Program& program) {
  Barriers barriers;
  if (std::ranges::none_of(program.buffers, &ProgramBuffer::ordered)) return barriers;
  SMALTI_CHECK(program.config.consumers == 1 && !program.config.persistent);
  place(program, program.body, {}, barriers);
  return barriers;
}

}  // namespace smalti::internal::codegen
