#include "codegen/backends/cpu/registers.h"

#include <algorithm>
#include <limits>

#include "codegen/llvm/storage.h"
#include "codegen/tile/analysis.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::cpu {
namespace {

constexpr int laneAxisId = std::numeric_limits<int>::max();

}  // namespace

Expr Piece::of(const Expr& expr) const { return substitute(expr, axes, positions); }

Registers::Registers(ir::Function& f, const Program& program)
    : f_(f), program_(program), width_(f.module().target().vectorBytes / 4) {
  const auto declare = [&](const Expr& tile) {
    for (int dimension = 0; dimension < tile.indices().size(); ++dimension) {
      const Expr& index = tile.indices()[dimension];
      if (runsAlongRegisters(index)) along_[tile.id()] = {dimension, *index.extent().integer()};
    }
  };
  forEachStatement(program.body, [&](const Statement& statement) {
    if (const auto* assign = std::get_if<Assign>(&statement.kind())) declare(assign->tile);
    if (const auto* reduce = std::get_if<ReduceTile>(&statement.kind())) declare(reduce->tile);
  });
}

bool Registers::runsAlongRegisters(const Expr& axis) const {
  return axis.op() == Op::Axis &&
         std::any_of(program_.tileShapes.begin(), program_.tileShapes.end(),
                     [&](const Exprs& shape) { return !shape.empty() && shape.back() == axis; });
}

std::vector<Piece> Registers::piecesOf(const Exprs& roots) const {
  const Exprs axes = tileAxesOf(program_, roots);
  SMALTI_CHECK(std::count_if(axes.begin(), axes.end(),
                             [&](const Expr& axis) { return runsAlongRegisters(axis); }) <= 1);
  std::vector<Piece> pieces{{.axes = axes}};
  for (const Expr& tileAxis : axes) {
    const int64_t extent = *tileAxis.extent().integer();
    const int64_t step = runsAlongRegisters(tileAxis) ? width_ : 1;
    std::vector<Piece> finer;
    for (const Piece& whole : pieces) {
      for (int64_t first = 0; first < extent; first += step) {
        Piece& piece = finer.emplace_back(whole);
        const int lanes = std::min(step, extent - first);
        if (lanes > 1) {
          piece.lanes = lanes;
          piece.lane = axis(laneAxisId, lanes);
        }
        piece.positions.push_back(lanes > 1 ? piece.lane + first : Expr(first));
      }
    }
    pieces = std::move(finer);
  }
  return pieces;
}

Registers::Place Registers::placeOf(const Expr& variable, const Exprs& indices) {
  std::vector<int64_t> key{variable.id()};
  for (const Expr& index : indices) {
    if (!index.integer()) internalError("{} is not in a known register", toString(variable));
    key.push_back(*index.integer());
  }
  Place place{.lane = 0, .lanes = 1};
  if (const auto along = along_.find(variable.id()); along != along_.end()) {
    int64_t& position = key.at(1 + along->second.dimension);
    SMALTI_CHECK(position >= 0 && position < along->second.extent);
    place.lane = position % width_;
    position -= place.lane;
    place.lanes = std::min<int64_t>(width_, along->second.extent - position);
  }
  ir::Value& slot = slots_[key];
  if (!slot.defined()) {
    slot = f_.allocate(computeTypeOf(f_.module(), variable.type()).withLanes(place.lanes));
  }
  place.slot = slot;
  return place;
}

ir::Value Registers::read(const Expr& variable, const Piece& piece) {
  const int lanes = piece.lanes > 1 && contains(variable, piece.lane) ? piece.lanes : 1;
  std::vector<Place> places;
  bool wholeRegister = true;
  for (int lane = 0; lane < lanes; ++lane) {
    Exprs indices = variable.operands();
    if (lanes > 1) {
      for (Expr& index : indices) index = substitute(index, {piece.lane}, {lane});
    }
    const Place& place = places.emplace_back(placeOf(variable, indices));
    wholeRegister &= place.slot == places[0].slot && place.lane == lane && place.lanes == lanes;
  }
  if (wholeRegister) return f_.read(places[0].slot);
  ir::Values elements;
  for (const Place& place : places) elements.push_back(f_.extract(f_.read(place.slot), place.lane));
  return f_.gather(elements);
}

void Registers::write(const Expr& variable, ir::Value value) {
  Exprs firstElement;
  for (const Expr& index : variable.indices()) firstElement.emplace_back(constantTerm(index));
  const Place place = placeOf(variable, firstElement);
  SMALTI_CHECK(place.lane == 0);
  f_.write(place.slot, f_.splat(value, place.lanes));
}

}  // namespace smalti::internal::codegen::cpu
