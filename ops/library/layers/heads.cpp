// What the attention operators do to their operands before any matmul.

#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {

Array splitHeads(const Array& input, const Expr& heads) {
  if (input.rank() == 5) unsupported("packed operands of rank 5 are not supported");
  checkRank(input, "an operand", 3, 4);
  if (input.rank() == 4) return input;
  return transpose(reshape(input, {input.shape[0], input.shape[1], heads, input.shape[2] / heads}),
                   {0, 2, 1, 3});
}

Array mergeHeads(const Array& input) {
  return reshape(transpose(input, {0, 2, 1, 3}),
                 {input.shape[0], input.shape[2], input.shape[1] * input.shape[3]});
}

Array rotated(const Array& input, const GraphBuilder::MapBody& position, const Array& cosines,
              const Array& sines, const Expr& pairs, bool interleaved) {
  checkRank(cosines, "cos_cache", 2, 2);
  requireShape(sines, "sin_cache", cosines.shape);
  if (product(input.shape) == 0) return input;
  input.builder->require((pairs > 0) & (pairs <= cosines.shape[1]) & (pairs * 2 <= input.shape[3]) &
                             (cosines.shape[0] > 0),
                         "cos_cache {} does not fit heads {}", toString(cosines.shape),
                         toString(input.shape));
  return input.builder->map(input.type, input.shape, [&](const Exprs& i) {
    const Expr pair = interleaved ? i[3] / 2 : i[3] % pairs,
               side = interleaved ? i[3] % 2 : i[3] / pairs;
    const Expr partner =
        input(replaced(i, 3, interleaved ? pair * 2 + 1 - side : pair + (1 - side) * pairs));
    const Exprs angle{checkedIndex(position(i), cosines.shape[0]), pair};
    const Expr turned =
        input(i) * cosines(angle) + where(side < 1, -partner, partner) * sines(angle);
    return guardedWhere(i[3] < pairs * 2, turned, input(i));
  });
}

}  // namespace smalti::internal::inline ops
