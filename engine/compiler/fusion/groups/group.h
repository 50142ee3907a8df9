#pragma once

// A Group is a kernel in the making: values that are computed together, each as a function of the
// kernel's axes. `join` says what may legally join one; `planGroups` decides what does.

#include <string>
#include <variant>
#include <vector>

#include "codegen/kernel/kernel.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {

/// At each point of its group's axes, one element of a value.
struct Member {
  ValueId value;
  Exprs position;
  /// Its Loads read values from outside the group.
  Expr element;
  /// Whether it varies along the group's inner axes too.
  bool alongRow = false;
  /// Whether `position` covers only a part of the value, whose other parts other groups store.
  bool partial = false;
};

struct Group {
  Exprs axes;
  /// Defined if the first member is a Contract, Conv, Attention or RoutineCall.
  Expr result;
  /// Without steps unless the group has a Reduce.
  codegen::Reductions reductions;
  std::vector<Member> members;

  /// The member that is the whole of a value, or null.
  const Member* find(ValueId id) const;
};

/// A box within a Map.
struct Piece {
  Exprs axes;
  Exprs position;
  Expr body;
};

/// Why something cannot join a group.
struct Obstacle {
  std::string reason;
};

using Joined = std::variant<Group, Obstacle>;

/// The group of one value.
Group startGroup(const Graph& graph, ValueId id);

/// `group` with the Map or Reduce `id` added. The caller sees to it that whatever else the value
/// reads is ready.
Joined join(const Graph& graph, const Readers& readers, const Group& group, ValueId id);

/// `group` with one piece of the Map `id` added.
Joined join(const Graph& graph, const Readers& readers, const Group& group, ValueId id,
            const Piece& piece);

/// Puts every computed value in a group, and returns the groups in an order in which they can run.
/// With `cheapLaunches`, as on a CPU, a large concatenation may take a group for each part, and a
/// transposition one of its own.
std::vector<Group> planGroups(const Graph& graph, bool cheapLaunches, Refusals& refusals);

/// One Kernel for each group, which stores the members that are read outside it.
std::vector<codegen::Kernel> emitKernels(const Graph& graph, const std::vector<Group>& groups,
                                         const Arithmetic& arithmetic);

}  // namespace smalti::internal::engine
