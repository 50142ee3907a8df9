#pragma once

#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {

/// Turns the elements of an integer array into positions, of which negative ones count from the
/// end. One that is out of range fails the run, and is checked only if that cannot be ruled out.
class Positions {
 public:
  explicit Positions(const Array& indices);

  /// The element at `place`, as a position on an axis of `size`.
  Expr at(const Exprs& place, const Expr& size) const;

 private:
  const Array& indices_;
  Bounds range_;
};

}  // namespace smalti::internal::inline ops
