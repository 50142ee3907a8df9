// A user's routine on a CPU. Tiles that suit a GPU are far larger than the registers, so each lives
// in the thread's scratch memory, and each step is a nest of loops round a few vectors. A Dot
// packs its operands, and runs a register tile over them.

#include <algorithm>

#include "codegen/templates/common/tiled_routine.h"

namespace smalti::internal::codegen {
namespace {

constexpr int64_t dotRows = 4;

class CpuWriter : public RoutineWriter {
 public:
  CpuWriter(const Problem& problem, const Routine& routine)
      : RoutineWriter(problem, routine, "", {}),
        // With a Dot's four rows, half of the registers.
        width_(problem.target.vectorBytes / 4 * problem.target.vectorRegisters / 8) {}

 private:
  struct Storage {
    int buffer;
    Exprs strides;  ///< For each of the tile's own axes
  };
  /// The tile axis of the program that one of the routine's is cut into.
  struct Lanes {
    Expr along, lane;
  };

  Lanes lanesFor(const Exprs& axes) {
    if (axes.empty()) return {};
    return {axes.back(), b_.arange(std::min(lengthOf(axes.back()), width_))};
  }

  /// Binds `axes` to each of their positions, `lanes` at a time.
  void sweep(std::span<const Expr> axes, const Lanes& lanes, const std::function<void()>& body) {
    if (axes.empty()) return body();
    const Expr lane = axes[0] == lanes.along ? lanes.lane : Expr(0);
    const int64_t step = axes[0] == lanes.along ? lengthOf(lane) : 1;
    b_.loop(lengthOf(axes[0]) / step, [&](const Expr& counter) {
      bindings_[axes[0]] = counter * step + lane;
      sweep(axes.subspan(1), lanes, body);
    });
  }

  void sweep(const Exprs& roots, const std::function<void()>& body) {
    const Exprs axes = axesOf(roots);
    sweep(axes, lanesFor(axes), body);
  }

  const Storage& storageOf(const Expr& tile) {
    const auto [entry, isNew] = tiles_.try_emplace(tile.id());
    if (isNew) {
      const Exprs order = axesOf({tile});
      entry->second.buffer = b_.scratch(tile.type(), *countOf(order).integer());
      for (const Expr& position : tile.operands()) {
        entry->second.strides.push_back(
            countOf({std::find(order.begin(), order.end(), position) + 1, order.end()}));
      }
    }
    return entry->second;
  }

  static Expr offsetOf(const Storage& storage, const Exprs& indices) {
    Expr offset = 0;
    for (size_t k = 0; k < indices.size(); ++k) offset = offset + indices[k] * storage.strides[k];
    return offset;
  }

  Expr read(const Expr& element) override {
    const Storage& storage = tiles_.at(element.id());
    return b_.load(storage.buffer, offsetOf(storage, element.operands()));
  }

  void put(const Expr& tile, const Expr& value) {
    const Storage& storage = storageOf(tile);
    b_.store(storage.buffer, here(offsetOf(storage, tile.operands())), value);
  }

  void write(const Routine::Assign& it) override {
    sweep({it.tile}, [&] { put(it.tile, here(it.value)); });
  }

  void write(const Routine::Store& it) override {
    sweep(readsOf(it), [&] { RoutineWriter::write(it); });
  }

  void write(const Routine::Fold& it) override {
    const Lanes lanes = lanesFor(axesOf({it.tile, it.range.axis}));
    sweep(axesOf({it.tile}), lanes, [&] {
      const Expr partial = b_.tile({lanes.lane}, identityOf(it.combiner, it.tile.type()));
      sweep(Exprs{it.range.axis}, lanes,
            [&] { b_.assign(partial, combine(it.combiner, partial, here(it.value))); });
      put(it.tile,
          lanes.along == it.range.axis ? b_.reduce(it.combiner, partial, {lanes.lane}) : partial);
    });
  }

  void write(const Routine::Dot& it) override {
    const ElementType type = it.tile.type();
    const int64_t height = std::min(lengthOf(it.m), dotRows);
    const int64_t width = std::min(lengthOf(it.n), width_), lengthK = lengthOf(it.k);
    // The right operand is in panels, each of which is one run of memory.
    const Expr leftOffset = it.m * lengthK + it.k;
    const Expr rightOffset = (it.n / width * lengthK + it.k) * width + it.n % width;
    const int left = b_.scratch(type, lengthOf(it.m) * lengthK);
    const int right = b_.scratch(type, lengthOf(it.n) * lengthK);
    sweep({leftOffset}, [&] { b_.store(left, here(leftOffset), here(it.left)); });
    sweep({rightOffset}, [&] { b_.store(right, here(rightOffset), here(it.right)); });

    const Exprs lanes = b_.arange(std::vector{height, width});
    b_.loop(lengthOf(it.n) / width, [&](const Expr& panel) {
      b_.loop(lengthOf(it.m) / height, [&](const Expr& band) {
        bindings_[it.m] = band * height + lanes[0];
        bindings_[it.n] = panel * width + lanes[1];
        const Expr sums = b_.tile(lanes, it.accumulates ? here(it.tile) : realConstant(type, 0));
        sweep(Exprs{it.k}, {}, [&] {
          b_.assign(sums, multiplyAdd(b_.load(left, here(leftOffset)),
                                      b_.load(right, here(rightOffset)), sums));
        });
        put(it.tile, sums);
      });
    });
  }

  int64_t width_;
  std::unordered_map<int, Storage> tiles_;
};

}  // namespace

Program writeForCpu(const Problem& problem, const Routine& routine) {
  return CpuWriter(problem, routine).finish();
}

}  // namespace smalti::internal::codegen
