#include "engine/api/full/tracer.h"

#include <algorithm>
#include <utility>

namespace smalti::tile {
namespace {

using ops::Expr;
using ops::Exprs;
using ops::invalidInput;
using ops::Op;
using ops::Routine;

constexpr size_t mostRoutines = 64;
/// Keeps a kernel's arguments within what every driver accepts.
constexpr size_t mostArrays = 100;

thread_local Tracer* running = nullptr;

void checkStores(const Tracer& tracer) {
  std::vector<bool> stored(tracer.outputs.size());
  forEachStep(tracer.routine.body, [&](const Routine::Step& step) {
    if (const auto* store = std::get_if<Routine::Store>(&step.kind()))
      stored[store->element.id()] = true;
  });
  for (size_t output = 0; output < stored.size(); ++output) {
    if (!stored[output] && ops::product(tracer.outputs[output].shape).integer() != 0)
      invalidInput("the kernel never stores to output {}", output);
  }
}

}  // namespace

ops::Arrays Tracer::import(const std::string& name, const std::function<void(Kernel&)>& define,
                           const importers::Node& node) {
  const auto made = std::make_shared<ops::Callee>(ops::Callee{.name = name});
  Call call{node};
  std::vector<Choice> choices;
  do {
    if (made->routines.size() == mostRoutines)
      invalidInput("the kernel's choices have more than {} combinations", mostRoutines);
    Tracer tracer(call, choices);
    tracer.run(define);
    if (!made->routines.empty() && tracer.outputs != made->outputs)
      invalidInput("the kernel's outputs depend on its choices");
    made->outputs = std::move(tracer.outputs);
    for (int output = 0; output < std::ssize(made->outputs); ++output)
      made->leavesGaps |= !isTrue(tracer.hasTasks) || !tracer.filledOutputs.contains(output);
    made->routines.push_back(std::move(tracer.routine));
    while (!choices.empty() && choices.back().taken + 1 == choices.back().count) choices.pop_back();
    if (!choices.empty()) ++choices.back().taken;
  } while (!choices.empty());

  if (std::ssize(made->outputs) < node.outputCount) {
    invalidInput("the node has {} outputs, and the kernel {}", node.outputCount,
                 made->outputs.size());
  }
  if (call.operands.size() + made->outputs.size() > mostArrays)
    invalidInput("the kernel has more than {} inputs and outputs", mostArrays);
  Exprs elements;
  for (const ops::Array& operand : call.operands) {
    made->operands.push_back({operand.type, operand.shape});
    elements.push_back(operand(ops::axesOf(operand.shape)));
  }
  ops::Arrays results;
  for (int output = 0; output < node.outputCount; ++output) {
    const auto& [type, shape] = made->outputs[output];
    results.push_back(node.builder.add(type, shape, ops::RoutineCall{made, output, elements}));
  }
  return results;
}

void Tracer::run(const std::function<void(Kernel&)>& define) {
  const std::unique_ptr<Tracer, std::function<void(Tracer*)>> restore(
      this, [outer = std::exchange(running, this)](Tracer*) { running = outer; });
  Kernel kernel;
  routine.body = record([&] { define(kernel); }, true);
  if (!isTrue(hasTasks)) routine.body = {Routine::When{hasTasks, std::move(routine.body)}};
  checkStores(*this);
  simplify(routine);
}

Tracer& Tracer::current() {
  if (running == nullptr) invalidInput("tiles exist only while an operator's function runs");
  return *running;
}

bool Tracer::isOpen(const std::shared_ptr<const Block>& block) const {
  return std::find(blocks_.begin(), blocks_.end(), block) != blocks_.end();
}

const TileState& Tracer::open(const Tile& tile) const {
  if (!tile.state_) invalidInput("a tile is used after it was moved from");
  if (tile.state_->block && !isOpen(tile.state_->block)) {
    invalidInput(
        "a tile is used outside the loop, `when` or kernel that made it; assign it to a Variable "
        "that was made before");
  }
  return *tile.state_;
}

const ArrayState& Tracer::open(const Array& array) const {
  if (!array.state_ || !isOpen(array.state_->block))
    invalidInput("an array is used outside the kernel that made it");
  return *array.state_;
}

Tile Tracer::number(Expr value) {
  const ops::ElementType type = value.type();
  return Tile(std::make_shared<const TileState>(TileState{std::move(value), nullptr, type}));
}

Tile Tracer::wrap(Expr expr, std::optional<ops::ElementType> held, bool isAxis) const {
  const ops::ElementType type = held.value_or(expr.type());
  // A size or an axis means the same everywhere, but to let a tile out for that reason alone would
  // hide a loop that carries it without a Variable.
  return Tile(
      std::make_shared<const TileState>(TileState{std::move(expr), blocks_.back(), type, isAxis}));
}

Array Tracer::wrap(ArrayState state) const {
  state.block = blocks_.front();
  return Array(std::make_shared<const ArrayState>(std::move(state)));
}

Expr Tracer::conditionOf(const Tile& tile) const {
  const Expr& value = open(tile).expr;
  return value.type() == ops::ElementType::Bool ? value : !equal(value, 0);
}

Expr Tracer::sizeOf(const Tile& tile, std::string_view role) const {
  const Expr& size = open(tile).expr;
  if (size.type() != ops::ElementType::Index || has(size, Op::Axis) || has(size, Op::Load) ||
      has(size, Op::Variable))
    invalidInput("{} must be made of whole numbers and the inputs' sizes", role);
  return size;
}

Exprs Tracer::axisOf(const Tile& tile) const {
  const TileState& state = open(tile);
  if (!state.isAxis) invalidInput("an axis must be a tile that arange gave, as it gave it");
  return axesOf({state.expr});
}

Expr Tracer::newAxis(Expr extent) { return ops::axis(nextId_++, std::move(extent)); }

Expr Tracer::newTile(const Exprs& over, ops::ElementType type) {
  return ops::variable(nextId_++, type, over);
}

Exprs Tracer::axesOf(const Exprs& roots) const {
  Exprs axes = ops::axesIn(roots, routine.axes);
  int64_t elements = 1;
  for (const Expr& position : axes) {
    elements *= *position.extent().integer();
    if (elements <= largestTile) continue;
    invalidInput("a tile of {} has more than {} elements", toString(ops::extentsOf(axes)),
                 largestTile);
  }
  return axes;
}

bool Tracer::fills(const Exprs& indices, const ops::Shape& shape, const Expr& mask) const {
  const auto isRectangular = [](const auto& block) { return block->runsAtEveryPoint; };
  return std::ranges::all_of(blocks_, isRectangular) && reachesEveryElement(indices, shape, mask);
}

Routine::Steps Tracer::record(const std::function<void()>& body, bool runsAtEveryPoint) {
  blocks_.push_back(std::make_shared<Block>(Block{.runsAtEveryPoint = runsAtEveryPoint}));
  const std::unique_ptr<Block, std::function<void(Block*)>> block(
      blocks_.back().get(), [this](Block*) { blocks_.pop_back(); });
  body();
  return std::move(block->steps);
}

void Tracer::requireOutermost(std::string_view what) const {
  if (blocks_.size() > 1) invalidInput("{} cannot be called inside a loop or a `when`", what);
}

int64_t Tracer::choose(const std::vector<int64_t>& options) {
  const size_t position = routine.choices.size();
  if (options.empty()) invalidInput("there is nothing to choose from");
  if (position == choices_.size()) choices_.push_back({0, options.size()});
  if (choices_[position].count != options.size())
    invalidInput("the kernel offers other options each time that it runs");
  return routine.choices.emplace_back(options[choices_[position].taken]);
}

}  // namespace smalti::tile
