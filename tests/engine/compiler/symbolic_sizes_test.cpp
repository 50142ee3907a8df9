// Which sizes need a segment of their own.

#include <gmock/gmock.h>

#include "engine/compiler/service/specialiser.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

using enum ElementType;
using engine::SlotId;

/// The slots of a run that is never computed: every tensor has the right shape, and no more.
class Slots final : public engine::Operands {
 public:
  std::optional<engine::TensorView> viewOf(SlotId slot) const override {
    return engine::viewOf(data.at(slot).tensor);
  }
  engine::SlotTensor elementsOf(SlotId slot) override { return data.at(slot).tensor; }
  engine::Provenance provenanceOf(SlotId slot) const override { return data.at(slot).provenance; }

  std::map<SlotId, engine::Datum> data;
};

/// A model that keeps some rows of `x`, as `kept`, and goes on with `rest`.
class Counting {
 public:
  explicit Counting(const std::string& rest)
      : specialiser_(importers::OnnxModel::fromText(fmt::format(
                         R"(<ir_version: 10, opset_import: ["": 20]>
                         model (float[n,4] x, bool[n] flags) => (float[] y) <int64 zero = {{0}}> {{
                           kept = Compress<axis = 0>(x, flags)  {} }})",
                         rest)),
                     {}) {
    Slots inputs;
    inputs.data = {{0, {Tensor(Float32, {rows, 4})}}, {1, {Tensor(Bool, {rows})}}};
    engine::Experience experience;
    first_ = specialiser_.specialise(inputs, {.experience = &experience});
    first_.admits(inputs, symbols_);
  }

  /// The counts that the second segment admits, once it has been traced for `first`.
  std::vector<int64_t> admitted(int64_t first) {
    Slots slots = after(first);
    engine::Experience experience;
    const engine::Segment second =
        specialiser_.specialise(slots, {.position = first_.next, .experience = &experience});
    std::vector<int64_t> counts;
    for (int64_t count = 0; count <= rows; ++count) {
      SymbolValues symbols;
      slots = after(count);
      if (second.admits(slots, symbols)) counts.push_back(count);
    }
    return counts;
  }

 private:
  static constexpr int64_t rows = 3;

  Slots after(int64_t count) const {
    Slots slots;
    slots.data[0] = {Tensor(Float32, {rows, 4})};
    for (const engine::Result& result : first_.results) {
      const engine::Leftover& piece = result.pieces.at(0);
      const Tensor tensor(piece.type, evaluate(piece.shape, symbols_));
      if (piece.type == Int64) tensor.as<int64_t>()[0] = count;
      slots.data[result.slot] = {tensor, false, piece.provenance};
    }
    return slots;
  }

  engine::Specialiser specialiser_;
  engine::Segment first_;
  SymbolValues symbols_;
};

using testing::ElementsAre;

TEST(SymbolicSizes, OneSegmentServesEveryCount) {
  for (const char* rest :
       {"y = Relu(kept)", "y = ReduceMax(kept)", "y = Concat<axis = 0>(kept, x)",
        "y = Gemm<transA = 1>(kept, kept)", "i = ArgMax<axis = 1>(kept)  y = Gather(kept, i)"}) {
    for (const int64_t first : {0, 1, 2, 3})
      EXPECT_THAT(Counting(rest).admitted(first), ElementsAre(0, 1, 2, 3)) << rest << ' ' << first;
  }
}

TEST(SymbolicSizes, AGuardExcludesTheCountsThatMeanSomethingElse) {
  EXPECT_THAT(Counting("y = Gather(kept, zero)").admitted(2), ElementsAre(1, 2, 3));
  EXPECT_THAT(Counting("y = Squeeze(kept)").admitted(2), ElementsAre(0, 2, 3));
  EXPECT_THAT(Counting("y = Squeeze(kept)").admitted(1), ElementsAre(1));
  EXPECT_THAT(Counting("y = Add(kept, x)").admitted(3), ElementsAre(3));
  EXPECT_THAT(Counting("y = Add(kept, x)").admitted(1), ElementsAre(1));
}

TEST(SymbolicSizes, NoSegmentSamplesAnEmptyTensor) {
  Counting resized("s = Shape(x)  y = Resize<mode = \"linear\">(kept, , , s)");
  EXPECT_THAT(resized.admitted(2), ElementsAre(1, 2, 3));
}

TEST(SymbolicSizes, SizesAreFollowedThroughTheGreatestOfFloats) {
  const Graph graph =
      modelOf(R"((float[n] x) => (float[] y) <float unit = {32}, int64[1] no = {0}> {
      size = Shape(x)  real = Cast<to = 1>(size)  most = ReduceMax(real)
      parts = Div(most, unit)  whole = Ceil(parts)  rounded = Mul(whole, unit)
      wanted = Cast<to = 7>(rounded)  extra = Sub(wanted, size)
      pads = Concat<axis = 0>(no, extra)  y = Pad(x, pads) })");
  const Expr& length = graph[graph.outputs[0].value].shape[0];
  EXPECT_EQ(knownMultiple(length), 32);
  EXPECT_EQ(evaluate(length, {{"n", 64}}), 64);
  EXPECT_EQ(evaluate(length, {{"n", 65}}), 96);
}

}  // namespace
}  // namespace smalti::internal::tests
