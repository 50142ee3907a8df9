#include "codegen/tile/analysis.h"

#include <unordered_set>

#include "ops/expr/expr_walk.h"
#include "ops/expr/index_algebra.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::codegen {
namespace {

Expr loadInside(const View& view, ElementType type, const Exprs& position) {
  Expr offset = view.offset;
  Expr inside = boolean(true);
  for (int dimension = 0; dimension < position.size(); ++dimension) {
    const Expr& index = position[dimension];
    offset = offset + index * view.strides[dimension];
    inside = inside & (index >= 0) & (index < view.extents[dimension]);
  }
  return load(view.buffer, type, {offset}, inside);
}

}  // namespace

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

Exprs windowOrigin(const Patches& patches, const Expr& row) {
  Shape pixels = {patches.view.extents[0]};
  for (const Window& window : patches.windows) pixels.push_back(window.output.extent());
  Exprs position = unflatten(patches.firstPixel + row, pixels);
  for (int index = 0; index < patches.windows.size(); ++index) {
    const Window& window = patches.windows[index];
    position[index + 1] = position[index + 1] * window.stride - window.padding;
  }
  return position;
}

const View* viewOf(const Pipeline& pipeline) {
  if (const auto* box = std::get_if<Box>(&pipeline.source)) return &box->view;
  if (const auto* patches = std::get_if<Patches>(&pipeline.source)) return &patches->view;
  return nullptr;
}

Expr firstColumnOf(const Pipeline& pipeline) {
  const auto* box = std::get_if<Box>(&pipeline.source);
  return box ? box->origin.back() : std::get<Patches>(pipeline.source).firstChannel;
}

Exprs expressionsOf(const Pipeline& pipeline) {
  Exprs roots = {pipeline.tile, pipeline.step.extent(), elementOf(pipeline)};
  const auto add = [&](const Exprs& more) { roots.insert(roots.end(), more.begin(), more.end()); };
  if (const auto* box = std::get_if<Box>(&pipeline.source)) add(box->origin);
  if (const auto* patches = std::get_if<Patches>(&pipeline.source)) {
    add(patches->taps);
    add({patches->firstPixel, patches->firstChannel});
    for (const Window& window : patches->windows) add({window.output.extent(), window.padding});
  }
  return roots;
}

Exprs expressionsOf(const Program& program) {
  Exprs roots = {program.task.extent()};
  const auto add = [&](const Exprs& more) { roots.insert(roots.end(), more.begin(), more.end()); };
  for (const Pipeline& pipeline : program.pipelines) add(expressionsOf(pipeline));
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
  std::unordered_set<Expr> present;
  forEachNode(roots, [&](const Expr& node) {
    if (node.op() == Op::Axis) present.insert(node);
  });
  Exprs axes;
  for (const Exprs& shape : program.tileShapes) {
    for (const Expr& position : shape) {
      if (present.contains(position)) axes.push_back(position);
    }
  }
  return axes;
}

Expr elementOf(const Pipeline& pipeline) {
  const Expr& row = pipeline.tile.operand(0);
  const Expr& column = pipeline.tile.operand(1);
  const auto ofBox = [&](const Box& box) {
    Exprs position = box.origin;
    position[box.rowDimension] = position[box.rowDimension] + row;
    position.back() = position.back() + column;
    return loadInside(box.view, pipeline.type, position);
  };
  const auto ofPatches = [&](const Patches& patches) {
    Exprs position = windowOrigin(patches, row);
    for (int index = 0; index < patches.windows.size(); ++index) {
      position[index + 1] =
          position[index + 1] + patches.taps[index] * patches.windows[index].dilation;
    }
    position.push_back(patches.firstChannel + column);
    return loadInside(patches.view, pipeline.type, position);
  };
  return std::visit(Overloaded{[](const Expr& element) { return element; }, ofBox, ofPatches},
                    pipeline.source);
}

}  // namespace smalti::internal::codegen
