#include "codegen/gpu/range_check.h"

#include <cmath>

namespace smalti::codegen {
namespace {

/// Half way from the largest Float16 to the next power of two.
constexpr double firstOverflow = 65520;

}  // namespace

void RangeCheck::add(const ir::Values& values, ir::Value mask) {
  if (values.empty()) return;
  ir::Function& f = thread_.f;
  const ir::Type type = values[0].type();
  const ir::Value before = largest_.defined() ? largest_ : ir::zero(type);
  largest_ = before;
  for (const ir::Value value : values)
    largest_ =
        f.intrinsic("llvm.maxnum", {largest_, f.intrinsic("llvm.fabs", {value}, {type})}, {type});
  if (mask.defined()) largest_ = f.select(mask, largest_, before);
}

void RangeCheck::report() {
  if (!largest_.defined()) return;
  ir::Function& f = thread_.f;
  const auto number = [&](double value) { return ir::floatConstant(largest_.type(), value); };
  thread_.report(Fault::Overflow, f.bitAnd(f.lessEqual(number(firstOverflow), largest_),
                                           f.less(largest_, number(INFINITY))));
}

}  // namespace smalti::codegen
