#pragma once

// A Routine of tile steps as a program. The routine leaves open where its tiles live and how
// operands reach a Dot; a writer for each kind of machine decides that, on top of this shared part.

#include <unordered_map>

#include "codegen/templates/common/access.h"
#include "codegen/templates/common/templates.h"
#include "ops/graph/routine.h"

namespace smalti::internal::codegen {

/// A Refusal if the routine's tiles do not fit the GPU.
std::variant<Program, Refusal> writeForGpu(const Problem& problem, const Routine& routine);
Program writeForCpu(const Problem& problem, const Routine& routine);

class RoutineWriter {
 public:
  RoutineWriter(const Problem& problem, const Routine& routine, std::string_view schedule,
                BlockConfig config);
  RoutineWriter(const RoutineWriter&) = delete;
  virtual ~RoutineWriter() = default;

  Program finish();

 protected:
  /// What stands for one of the routine's tiles, given its indices in the program's terms.
  virtual Expr read(const Expr& element) = 0;
  virtual void write(const Routine::Assign& assign) = 0;
  virtual void write(const Routine::Fold& fold) = 0;
  virtual void write(const Routine::Dot& dot) = 0;
  /// These have the tile axes bound already.
  virtual void write(const Routine::Store& store);
  virtual void write(const Routine::Loop& loop);
  virtual void write(const Routine::When& when);
  void write(const Routine::Steps& steps);

  /// An expression of the routine's, in the program's terms.
  Expr here(const Expr& expr);
  /// The tile axes that occur in `roots`, by locality.
  Exprs axesOf(const Exprs& roots) const { return axesIn(roots, axes_); }

  const Problem& problem_;
  const RoutineCall& call_;
  const Routine& routine_;
  const Exprs axes_;
  Builder b_;
  /// For each of the routine's axes that is in scope.
  std::unordered_map<Expr, Expr> bindings_;
};

}  // namespace smalti::internal::codegen
