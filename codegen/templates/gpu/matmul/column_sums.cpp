#include "codegen/templates/gpu/matmul/column_sums.h"

#include <algorithm>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/common/handover.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// For each SM. Fewer take one wave of tiles, whose epilogue nothing would hide.
constexpr double fewestResults = 128 * 128;
/// The tallest tile must not touch more than two images.
constexpr int64_t fewestImageRows = 512;

/// The rows of an image, with those that a halo adds.
Expr rowsOfImage(const Gemm& gemm, const ColumnSums& sums) {
  return countOf(gemm.m) / sums.image.extent();
}

/// `reading` as sums over the rows of each image, if it sums pieces of those from a matrix that
/// `producer` stores, and any other pieces would do as well.
std::optional<ColumnSums> asColumnSums(const Stage& producer, const Dense& matrix,
                                       const Stage& reading) {
  const auto& [inner, steps] = std::get<Reductions>(reading.anchor);
  const Exprs loads = nodesOf(mapped(steps, &Reductions::Step::body), Op::Load);
  if (inner.size() != 1 || loads.size() != 1) return std::nullopt;
  const Expr &read = loads[0], &offset = read.operand(0), width = countOf(matrix.columns);
  const auto source = std::ranges::find(producer.outputs, read.id(), &Output::buffer);
  if (source == producer.outputs.end() ||
      source->offset != flat(joined({matrix.rows, matrix.columns})))
    return std::nullopt;

  // In memory order, its axes are those of the images, that of the pieces, and those of a row.
  Exprs axes = varying(reading.axes);
  std::ranges::stable_sort(axes, std::greater(), [&](const Expr& it) {
    return typicalSize(strideOf(offset, it).value_or(0));
  });
  const auto piece = std::ranges::find_if(
      axes, [&](const Expr& it) { return strideOf(offset, it) == inner[0].extent() * width; });
  if (piece == axes.end()) return std::nullopt;
  const Exprs images(axes.begin(), piece), columns(piece + 1, axes.end());
  const Expr pixels = countOf(matrix.rows) / countOf(images), pixel = flat({*piece, inner[0]});
  if (!pixels.integer() || pixels * countOf(images) != countOf(matrix.rows) ||
      countOf(columns) != width ||
      offset != (flat(images) * pixels + pixel) * width + flat(columns))
    return std::nullopt;

  ColumnSums sums{static_cast<size_t>(source - producer.outputs.begin()),
                  variable(firstJoinedId, read.type()), axis(firstJoinedId + 1, countOf(images)),
                  axis(firstJoinedId + 2, width), *piece};
  const Point place = Point().within(images, sums.image).within(columns, sums.column);
  for (const Output& output : reading.outputs) {
    const auto step = std::ranges::find(steps, output.value, &Reductions::Step::result);
    if (step == steps.end() || step->combiner != Combiner::Sum ||
        !reading.buffers[output.buffer].partial) {
      return std::nullopt;
    }
    const Expr inside = pixel < pixels;
    const Expr term = substitute(step->body, {read, inside}, {sums.element, boolean(true)});
    if (has(term, Op::Axis) || collect(term, Op::Variable) != Exprs{sums.element})
      return std::nullopt;
    sums.outputs.push_back({output.buffer, place(output.offset), term});
  }
  return sums;
}

}  // namespace

Verdict acceptGemmWithColumnSums(const Kernel& kernel, const Target& target) {
  const std::vector<Stage>& stages = kernel.stages;
  if (stages.size() != 2 || !stages[1].is<Reductions>() || !feeds(stages[0], stages[1])) return {};
  const Stage& stage = stages[0];
  const auto matrix = asDense(stage);
  const auto sums = matrix ? asColumnSums(stage, *matrix, stages[1]) : std::nullopt;
  if (!sums) return {};
  const auto* conv = std::get_if<Conv>(&stage.anchor);
  if (conv && !hasFixedWindows(*conv))
    return Refusal{"whether TMA can fetch its patches depends on the sizes of a run"};
  const Gemm plain = gemmOf({stage, target});
  if (!usesWarpgroupMma(target, stage.operandType) || !target.tma ||
      promotesSums({stage, target}, plain) || sums->element.type() != ElementType::Float32 ||
      feedOf(stage, plain) != Feed::Copied) {
    return Refusal{"it needs warpgroup MMA of 16-bit or int8 operands that TMA can fetch"};
  }
  if (typicalCount(joined({matrix->rows, matrix->columns})) < fewestResults * target.processors)
    return Refusal{"with so few results the sums are faster in a kernel of their own"};
  const auto hasRoom = [sums](const Gemm& form) {
    const Expr rows = rowsOfImage(form, *sums);
    // A halo's rows end each line, so an image must be whole lines.
    return (form.halo == 0 || rows % form.m.back().extent() == 0) &&
           isTrue(rows >= fewestImageRows) &&
           isTrue(ceilDivide(rows, fewestSummedRows) < sums->piece.extent());
  };
  if (!hasRoom(plain)) return Refusal{"an image has too few pixels or pieces"};
  return accepted(stage, target, [=](const Problem& problem) {
    std::vector<Gemm> forms = formsOf(problem);
    std::erase_if(forms, std::not_fn(hasRoom));
    for (Gemm& form : forms) form.columnSums = sums;
    return gemmCandidates(problem, forms);
  });
}

void storeColumnSums(Builder& b, const Gemm& gemm, const Expr& elements, const Expr& firstRow,
                     const Point& result, const Point& column) {
  SMALTI_CHECK(lengthOf(elements.operand(0)) >= fewestSummedRows);
  const ColumnSums& sums = gemm.columnSums.value();
  const Expr &i = elements.operand(0), &height = i.extent(), &images = sums.image.extent();
  const Expr rows = rowsOfImage(gemm, sums), &pieces = sums.piece.extent();
  // A tile is one piece of each image that it touches, and clears its share of the spare pieces.
  const bool straddles = images != 1 && rows % height != 0;
  b.loop(straddles ? 2 : 1, [&](const Expr& turn) {
    const Expr image = firstRow / rows + turn, first = image * rows;
    const Expr tiles = (first + rows - 1) / height - first / height + 1;
    const Expr own = firstRow / height - first / height;
    const Expr inside =
        straddles ? (firstRow + i >= first) & (firstRow + i < first + rows) : boolean(true);
    const Point place = column.with(sums.image, image).with(sums.column, column(flat(gemm.n)));
    b.when((image < images) & (first < firstRow + height), [&] {
      for (const Output& output : sums.outputs) {
        const Expr term = substitute(output.value, {sums.element}, {elements});
        const Expr total = b.reduce(Combiner::Sum, where(result.valid & inside, term, 0), {i});
        b.loop(ceilDivide(pieces, rows / height), [&](const Expr& round) {
          const Expr piece = own + round * tiles;
          b.store(output.buffer, place.with(sums.piece, piece)(output.offset),
                  where(round < 1, total, 0), column.valid & (piece < pieces));
        });
      }
    });
  });
}

}  // namespace smalti::internal::codegen
