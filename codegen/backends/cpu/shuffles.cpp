#include "codegen/backends/cpu/shuffles.h"

#include <algorithm>

namespace smalti::internal::codegen::cpu {
namespace {

using ir::Value;
using ir::Values;

/// Every target shuffles cheaply within blocks of this many bytes, and by whole blocks.
constexpr int blockBytes = 16;

/// Transposes squares of `side` by `side` elements, which are `unit` lanes wide, between the
/// vectors that are `unit` apart. Each round takes the even and the odd elements of pairs:
///
///   a0 a1 a2 a3      a0 a2 b0 b2      a0 b0 c0 d0
///   b0 b1 b2 b3  ->  c0 c2 d0 d2  ->  a1 b1 c1 d1
///   c0 c1 c2 c3      a1 a3 b1 b3      a2 b2 c2 d2
///   d0 d1 d2 d3      c1 c3 d1 d3      a3 b3 c3 d3
Values transposedInUnits(ir::Function& f, Values vectors, int side, int unit) {
  const int lanes = vectors[0].lanes(), half = side / 2;
  for (int round = 1; round < side; round *= 2) {
    Values next;
    for (int number = 0; number < std::ssize(vectors); ++number) {
      const int row = number / unit % side, first = number + (row % half * 2 - row) * unit;
      std::vector<int> picks;
      for (int lane = 0; lane < lanes; ++lane) {
        const int column = lane / unit % side, picked = column % half * 2 + row / half;
        picks.push_back(column / half * lanes + lane + (picked - column) * unit);
      }
      next.push_back(f.shuffle(vectors[first], vectors[first + unit], picks));
    }
    vectors = std::move(next);
  }
  return vectors;
}

}  // namespace

Value lanesOf(ir::Function& f, Value vector, int first, int count) {
  if (first == 0 && count == vector.lanes()) return vector;
  std::vector<int> picks;
  for (int lane = 0; lane < count; ++lane) picks.push_back(std::min(first + lane, vector.lanes()));
  return f.shuffle(vector, ir::zero(vector.type()), picks);
}

Values interleaved(ir::Function& f, const Values& vectors) {
  const int count = std::ssize(vectors), lanes = vectors[0].lanes();
  Values results;
  for (int first = 0; first < count * lanes; first += lanes) {
    Value picked = vectors[0];
    for (int source = 1; source < count; ++source) {
      std::vector<int> picks;
      for (int lane = 0; lane < lanes; ++lane) {
        const int element = (first + lane) / count;
        const bool isNew = (first + lane) % count == source;
        picks.push_back(isNew ? lanes + element : source == 1 ? element : lane);
      }
      picked = f.shuffle(picked, vectors[source], picks);
    }
    results.push_back(picked);
  }
  return results;
}

Values transposed(ir::Function& f, Values vectors, int bytes) {
  const int side = std::ssize(vectors), inBlock = std::min(side, blockBytes / bytes);
  return transposedInUnits(f, transposedInUnits(f, std::move(vectors), inBlock, 1), side / inBlock,
                           inBlock);
}

}  // namespace smalti::internal::codegen::cpu
