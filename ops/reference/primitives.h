#pragma once

// How the interpreter computes each primitive but Map, which is `tabulate`.

#include "ops/reference/interpreter.h"

namespace smalti::internal::inline ops {

Tensor compute(const Value& value, const Reduce& reduce, const TensorSource& source,
               const SymbolValues& symbols);
Tensor compute(const Value& value, const Contract& contract, const TensorSource& source,
               const SymbolValues& symbols);
Tensor compute(const Value& value, const Conv& conv, const TensorSource& source,
               const SymbolValues& symbols);
Tensor compute(const Value& value, const Attention& attention, const TensorSource& source,
               const SymbolValues& symbols);
Tensor compute(const Value& value, const Scan& scan, const TensorSource& source,
               const SymbolValues& symbols);
Tensor compute(const Value& value, const Sort& sort, const TensorSource& source,
               const SymbolValues& symbols);
Tensor compute(const Value& value, const Scatter& it, const TensorSource& source,
               const SymbolValues& symbols);
Tensor compute(const Value& value, const RoutineCall& call, const TensorSource& source,
               const SymbolValues& symbols);

template <class Number>
Number combined(Combiner combiner, Number a, Number b) {
  // Integers wrap.
  using Ring = std::conditional_t<std::integral<Number>, uint64_t, Number>;
  if (combiner == Combiner::Sum) return static_cast<Ring>(a) + static_cast<Ring>(b);
  if (combiner == Combiner::Product) return static_cast<Ring>(a) * static_cast<Ring>(b);
  return (combiner == Combiner::Minimum ? a < b : a > b) || a != a ? a : b;
}

/// [batch,rows,depth] times [batch,columns,depth], of Float32, Float64 or Int64.
Tensor multiplyMatrices(const Tensor& left, const Tensor& right);

}  // namespace smalti::internal::inline ops
