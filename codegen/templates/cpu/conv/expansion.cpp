#include "codegen/templates/cpu/conv/expansion.h"

namespace smalti::internal::codegen::cpu {
namespace {

/// What an activation and the store cost for each register of sums.
constexpr double cyclesPerResult = 6;

/// Narrow panels make more tasks, and a task that has whole planes computes no line twice.
RegisterTile tileFor(const Problem& problem, const Expr& rows, bool evenRows) {
  return chooseTile(problem, rows, std::get<Conv>(problem.stage.anchor).groups,
                    {.evenRows = evenRows, .narrowsLastPanel = true, .vectors = 2});
}

}  // namespace

bool Expansion::suits(const Stage& producer) {
  const auto& contract = std::get<Contract>(producer.anchor);
  const auto isSingle = [&](int buffer) {
    return producer.buffers[buffer].type == ElementType::Float32;
  };
  const std::optional<View> left = asView(contract.left, {contract.m, contract.k});
  return producer.operandType == ElementType::Float32 && varying(contract.batch).empty() &&
         isPackable(producer, contract.right) && left && left->strides[1] == 1 &&
         isSingle(left->buffer) && isSingle(producer.outputs[0].buffer);
}

Expansion::Expansion(const Problem& problem, const Stage& producer)
    : problem_(problem),
      conv_(std::get<Conv>(problem.stage.anchor)),
      producer_(producer),
      contract_(std::get<Contract>(producer.anchor)),
      depth_(countOf(contract_.k)),
      tile_(tileFor(problem, conv_.windows[1].input.extent(), true)) {
  const Expr width = conv_.windows[1].input.extent();
  const int64_t pixels = width.integer().value_or(0);
  byLines_ = pixels == 0 || (roundUp(pixels, tile_.rows) * 12 <= pixels * 13 && tile_.rows >= 5);
  if (!byLines_) tile_ = tileFor(problem, conv_.windows[0].input.extent() * width, false);
}

double Expansion::cyclesPerLine() const {
  const double results = 1.0 * tile_.columns / tile_.lanes;
  return sizeOf({conv_.windows[1].input}, problem_.sizes) *
         (*depth_.integer() * tile_.cyclesPerStep / tile_.rows + results * cyclesPerResult);
}

double Expansion::cyclesPerPanel() const {
  return *depth_.integer() * tile_.columns * bytesOf(producer_.result.type()) * cyclesPerFarByte;
}

double Expansion::cyclesPerFetchedLine() const {
  return cyclesPerPanel() / tile_.columns * sizeOf({conv_.windows[1].input}, problem_.sizes);
}

void Expansion::fill(Builder& b, Patch& patch, const Expr& image, const Share& lines,
                     const Share& panels) const {
  const ElementType type = producer_.result.type();
  const Window& down = conv_.windows[0];
  const Window& across = conv_.windows[1];
  const Expr height = down.input.extent(), width = across.input.extent();
  const Expr top = lines.first * down.stride - down.padding;
  const Expr firstLine = maximum(top, 0);
  const Expr lineCount = maximum(minimum(top + spanOf(down, lines.count), height) - firstLine, 0);
  const Expr runs = byLines_ ? lineCount : 1, pixels = byLines_ ? width : lineCount * width;
  const Expr rowTiles = ceilDivide(pixels, tile_.rows);
  patch.clearPadding(b, lines);

  const Exprs axes = b.newAxes({divideUp(conv_.groups, tile_.columns), depth_, tile_.columns});
  const Point weight = Point().at(contract_.n, axes[0] * tile_.columns + axes[2]);
  const int weights =
      b.pack(type, axes, orZero(weight.within(contract_.k, axes[1]), contract_.right));

  // The matmul's one output goes to the patch, at an offset that each tile supplies.
  const Expr place = b.newAxis(patch.bytes());
  Stage intoPatch = producer_;
  intoPatch.outputs = {{patch.buffer(), place, intoPatch.outputs[0].value}};

  const int64_t passes = mostOf(runs * rowTiles, problem_.sizes);
  const auto multiply = [&](const PanelTile& tile, const Expr& line, const Expr& rowTile,
                            const Lookahead& lookahead) {
    const auto& [i, j, panel, inside] = tile;
    const Expr pixel = rowOf(rowTile, i, pixels);
    const Expr inPatch = (line - top + (byLines_ ? 0 : pixel / width)) * patch.stride(0) +
                         ((byLines_ ? pixel : pixel % width) + across.padding) * patch.stride(1) +
                         (panel - panels.first) * tile_.columns + j;
    const Point row = Point().within(contract_.m, (image * height + line) * width + pixel);
    const Point point =
        row.within(contract_.n, panel * tile_.columns + j).with(place, inPatch).onlyIf(inside);
    const Expr sums = b.tile({i, j}, type);
    b.assign(sums, point(contract_.bias));
    accumulate(
        b, sums, depth_, [&](const Expr& k) { return row.within(contract_.k, k)(contract_.left); },
        [&](const Expr& k) { return b.load(weights, (panel * depth_ + k) * tile_.columns + j); },
        lookahead);
    storeTile(b, intoPatch, point, sums);
  };
  b.loop(panels.count, [&](const Expr& localPanel) {
    const Expr panel = panels.first + localPanel;
    b.loop(runs, [&](const Expr& run) {
      b.loop(rowTiles, [&](const Expr& rowTile) {
        const Lookahead lookahead(b, weights, (panel + 1) * depth_ * tile_.columns, depth_,
                                  tile_.columns, passes, run * rowTiles + rowTile);
        forPanel(b, tile_, conv_.groups, panel, [&](const PanelTile& tile) {
          multiply(tile, firstLine + run, rowTile, lookahead);
        });
      });
    });
  });
}

}  // namespace smalti::internal::codegen::cpu
