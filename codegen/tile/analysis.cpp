#include "codegen/tile/analysis.h"

#include "ops/support/error.h"

namespace smalti::internal::codegen {

const Statements* bodyOf(const Statement& statement) {
  if (const auto* loop = std::get_if<Loop>(&statement.kind())) return &loop->body;
  if (const auto* when = std::get_if<When>(&statement.kind())) return &when->body;
  if (const auto* pingPong = std::get_if<PingPong>(&statement.kind())) return &pingPong->body;
  return nullptr;
}

Expr tileDefinedBy(const Statement& statement) {
  if (const auto* assign = std::get_if<Assign>(&statement.kind())) return assign->tile;
  if (const auto* reduce = std::get_if<ReduceTile>(&statement.kind())) return reduce->tile;
  if (const auto* dot = std::get_if<Dot>(&statement.kind())) return dot->tile;
  if (const auto* sum = std::get_if<SumAcrossCluster>(&statement.kind())) return sum->share;
  return {};
}

const Pipeline* pipelineOf(const Program& program, const Expr& expr) {
  for (const Pipeline& pipeline : program.pipelines) {
    if (expr.op() == Op::Variable && expr.id() == pipeline.tile.id()) return &pipeline;
  }
  return nullptr;
}

int pipelineIndexOf(const Program& program, const Expr& expr) {
  const Pipeline* pipeline = pipelineOf(program, expr);
  SMALTI_CHECK(pipeline != nullptr);
  return static_cast<int>(pipeline - program.pipelines.data());
}

ElementType operandTypeOf(const Program& program, const Dot& dot) {
  return program.pipelines[pipelineIndexOf(program, dot.right)].type;
}

Coordinates coordinatesOf(const Pipeline& pipeline, const Expr& row, const Expr& column) {
  if (const auto* box = std::get_if<Box>(&pipeline.source)) {
    Exprs origin = box->origin;
    for (Expr& coordinate : origin) {
      if (box->partRows > 0) coordinate = substitute(coordinate, {pipeline.tile.operand(0)}, {row});
    }
    origin[box->rowDimension] =
        origin[box->rowDimension] + (box->partRows > 0 ? row % box->partRows : row);
    origin.back() = origin.back() + column;
    return {origin};
  }
  const auto& patches = std::get<Patches>(pipeline.source);
  Shape pixels = {patches.view.extents[0]};
  for (const Window& window : patches.windows) pixels.push_back(window.output.extent());
  Coordinates found{unflatten(patches.firstPixel + row, pixels)};
  for (int index = 0; index < patches.windows.size(); ++index) {
    const Window& window = patches.windows[index];
    found.origin[index + 1] = found.origin[index + 1] * window.stride - window.padding;
    found.offsets.push_back(patches.taps[index] * window.dilation);
  }
  found.origin.push_back(patches.firstChannel + column);
  return found;
}

const View* viewOf(const Pipeline& pipeline) {
  if (const auto* box = std::get_if<Box>(&pipeline.source)) return &box->view;
  if (const auto* patches = std::get_if<Patches>(&pipeline.source)) return &patches->view;
  return nullptr;
}

Exprs expressionsOf(const Program& program) {
  Exprs roots = {program.task.extent(), program.works};
  const auto add = [&](const Exprs& more) { roots.insert(roots.end(), more.begin(), more.end()); };
  for (const TaskValue& each : program.taskValues) roots.push_back(each.value);
  for (const Pipeline& pipeline : program.pipelines) {
    add({pipeline.tile, pipeline.step.extent(), elementOf(pipeline)});
    if (const auto* box = std::get_if<Box>(&pipeline.source)) add(box->origin);
    if (const auto* patches = std::get_if<Patches>(&pipeline.source)) {
      add(patches->taps);
      add({patches->firstPixel, patches->firstChannel});
      for (const Window& window : patches->windows) add({window.output.extent(), window.padding});
    }
  }
  forEachStatement(program.body,
                   [&](const Statement& statement) { add(expressionsOf(statement)); });
  return roots;
}

bool usesFloat64(const Program& program) {
  bool uses = false;
  forEachNode(expressionsOf(program),
              [&](const Expr& node) { uses |= node.type() == ElementType::Float64; });
  return uses;
}

Exprs tileAxesOf(const Program& program, const Exprs& roots) {
  Exprs axes;
  for (const Exprs& shape : program.tileShapes) axes.insert(axes.end(), shape.begin(), shape.end());
  return axesIn(roots, axes);
}

Expr elementOf(const Pipeline& pipeline) {
  const View* view = viewOf(pipeline);
  if (!view) return std::get<Expr>(pipeline.source);
  auto [position, taps] =
      coordinatesOf(pipeline, pipeline.tile.operand(0), pipeline.tile.operand(1));
  for (int index = 0; index < taps.size(); ++index)
    position[index + 1] = position[index + 1] + taps[index];
  Expr offset = view->offset;
  for (int dimension = 0; dimension < position.size(); ++dimension)
    offset = offset + position[dimension] * view->strides[dimension];
  return load(view->buffer, pipeline.type, {offset}, isInside(position, view->extents));
}

}  // namespace smalti::internal::codegen
