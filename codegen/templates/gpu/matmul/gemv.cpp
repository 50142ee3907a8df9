// A block takes a few columns, and its warps take turns along the depth. It fetches as many weights
// as its registers hold before it waits for the kernel ahead, so that memory stays busy from one
// kernel to the next, and then replaces each as soon as it is used.

#include "codegen/templates/gpu/matmul/gemv.h"

#include <algorithm>
#include <bit>

#include "codegen/templates/common/access.h"
#include "codegen/templates/gpu/matmul/word_matrix.h"
#include "ops/expr/expr_walk.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

constexpr ElementType real = ElementType::Float32;
/// Beyond these an MMA unit is faster, even if it must have the weights unpacked first.
constexpr int64_t mostRows = 4;
constexpr int64_t mostQuantisedRows = 8;
/// Smaller matmuls cost only their launch, and may be chained.
constexpr int64_t fewestWeights = 1 << 17;
constexpr int64_t threadsPerSlice = 32;

struct Schedule {
  int64_t columns;
  int64_t slices;  ///< Of the depth, each with threads of its own
  int64_t ahead;   ///< The steps whose weights are in registers
};

int64_t lengthOf(const Exprs& axes) { return *countOf(axes).integer(); }

class Writer {
 public:
  Writer(const Problem& problem, const Gemv& form, const Schedule& schedule)
      : problem_(problem),
        kernel_(problem.kernel),
        form_(form),
        schedule_(schedule),
        threads_(schedule.slices * threadsPerSlice),
        b_(kernel_,
           fmt::format("gemv_{}x{}_a{}", schedule.columns, schedule.slices, schedule.ahead),
           {.warps = static_cast<int>(threads_ / problem.target.warpThreads)}),
        task_(b_.tasks({ceilDivide(countOf(form.columns), schedule.columns)})[0]),
        tile_(b_.arange({schedule.slices, schedule.columns, WordMatrix::chunkWords})),
        column_(task_ * schedule.columns + tile_[1]) {
    for (const Expr& weights : form.weights)
      matrices_.emplace_back(b_, kernel_, weights, form.columns, form.depth);
    steps_ = divideUp(matrices_[0].chunks(), schedule.slices);
    for (int64_t row = 0; row < lengthOf(form.rows); ++row)
      rows_.push_back({Point().within(form.rows, row)});
  }

  Program write() {
    std::vector<Fetched> held;
    for (int64_t step = 0; step < schedule_.ahead; ++step) {
      held.push_back(fetch(step));
      for (Expr& part : held.back()) part = b_.keep(part);
    }
    hint();
    stageRows();

    Exprs values;
    for (const Output& output : kernel_.outputs) values.push_back(output.value);
    for (Row& row : rows_) {
      row.result = keepLoads(b_, kernel_, values, row.point.at(form_.columns, column_));
      for (size_t n = 0; n < matrices_.size(); ++n)
        row.sums.push_back(b_.tile(tile_, realConstant(real, 0)));
    }
    const int64_t rounds = divideUp(steps_, schedule_.ahead);
    b_.loop(rounds - 1, [&](const Expr& round) {
      for (int64_t slot = 0; slot < schedule_.ahead; ++slot) {
        const Expr step = round * schedule_.ahead + slot;
        multiply(held[slot], step);
        const Fetched next = fetch(step + schedule_.ahead);
        for (size_t part = 0; part < next.size(); ++part) {
          if (held[slot][part].op() == Op::Variable) b_.assign(held[slot][part], next[part]);
        }
      }
    });
    for (int64_t step = (rounds - 1) * schedule_.ahead; step < steps_; ++step)
      multiply(held[step % schedule_.ahead], step);

    for (Row& row : rows_) {
      for (size_t n = 0; n < matrices_.size(); ++n) {
        row.result = row.result.with(form_.results[n],
                                     b_.reduce(Combiner::Sum, row.sums[n], {tile_[0], tile_[2]}));
      }
      for (const Output& output : kernel_.outputs) storeOutput(b_, output, row.result);
    }
    return b_.finish(problem_.sizes);
  }

 private:
  /// What WordMatrix::load gives, for each matrix in turn.
  using Fetched = Exprs;
  struct Row {
    Point point;      ///< With the statistics, once they are known
    int staged = -1;  ///< The scratch buffer that holds its left operand, if there is room
    Point result;
    Exprs sums;
  };

  Expr chunkAt(const Expr& step) const { return step * schedule_.slices + tile_[0]; }

  Fetched fetch(const Expr& step) const {
    Fetched parts;
    for (const WordMatrix& matrix : matrices_) {
      for (const Expr& part : matrix.load(b_, column_, chunkAt(step), tile_[2]))
        parts.push_back(part);
    }
    return parts;
  }

  /// Asks the cache for the left operand's constants, such as a norm's gains.
  void hint() {
    const Expr thread = b_.arange(threads_);
    const Expr& depth = form_.depth.extent();
    const Point spread = rows_[0].point.within({form_.depth}, thread * depth / threads_);
    for (const Expr& read : collect(form_.left, Op::Load)) {
      if (isPackable(kernel_, read)) b_.prefetch(read.id(), spread(read.operand(0)));
    }
  }

  /// A gap after every 32 elements keeps a warp's reads in different banks.
  static Expr stagedOffset(const Expr& position) { return position + position / 32 * 4; }

  void stageRows() {
    const int64_t length = steps_ * schedule_.slices * matrices_[0].chunkLength();
    const int64_t width = roundUp(length, threads_ * 4);
    const int64_t elements = *stagedOffset(width).integer();
    const bool fits =
        std::ssize(rows_) * elements * bytesOf(real) <= problem_.target.sharedBytes / 2;
    if (!fits && form_.statistics.empty()) return;

    const Expr position = b_.arange(width);
    Exprs roots{form_.left};
    for (const auto& step : form_.statistics) roots.push_back(step.body);
    for (Row& row : rows_) {
      Point along = row.point.at({form_.depth}, position);
      for (const bool constant : {false, true}) {
        forEachNode(roots, [&](const Expr& node) {
          if (node.op() == Op::Load && kernel_.buffers[node.id()].constant == constant &&
              collect(node, Op::Variable).empty()) {
            along = along.with(node, b_.keep(along(node)));
          }
        });
      }
      for (const auto& step : form_.statistics) {
        const Expr term =
            where(along.valid, along(step.body), identityOf(step.combiner, step.body.type()));
        const Expr total = b_.reduce(step.combiner, term, {position});
        along = along.with(step.result, total);
        row.point = row.point.with(step.result, total);
      }
      if (!fits) continue;
      row.staged = b_.scratch(real, elements);
      b_.store(row.staged, stagedOffset(position), along.orZero(form_.left));
    }
  }

  Expr leftAt(const Row& row, const Expr& position) const {
    if (row.staged >= 0) return b_.load(row.staged, stagedOffset(position));
    return row.point.at({form_.depth}, position).orZero(form_.left);
  }

  void multiply(const Fetched& fetched, const Expr& step) {
    const int perWord = matrices_[0].perWord();
    const Expr first = (chunkAt(step) * WordMatrix::chunkWords + tile_[2]) * perWord;
    for (const Row& row : rows_) {
      Exprs left;
      for (int element = 0; element < perWord; ++element)
        left.push_back(leftAt(row, first + element));
      for (size_t n = 0; n < matrices_.size(); ++n) {
        const auto parts = std::span(fetched).subspan(n * WordMatrix::parts, WordMatrix::parts);
        b_.assign(row.sums[n], matrices_[n].addProducts(row.sums[n], parts, left));
      }
    }
  }

  const Problem& problem_;
  const Kernel& kernel_;
  const Gemv& form_;
  const Schedule& schedule_;
  int64_t threads_;
  Builder b_;
  Expr task_;
  Exprs tile_;  ///< A slice, a column and a word
  Expr column_;
  std::vector<WordMatrix> matrices_;
  int64_t steps_;
  std::vector<Row> rows_;
};

/// The first was measured on an H100, over whole steps of a decoder.
std::vector<Schedule> schedulesOf(const Problem& problem, const Gemv& form) {
  const Target& target = problem.target;
  const int perWord = WordMatrix::perWordOf(problem.kernel, form.weights[0], form.depth);
  const int64_t chunks = divideUp(lengthOf({form.depth}), perWord * WordMatrix::chunkWords);
  const int64_t columns = lengthOf(form.columns), products = std::ssize(form.weights);

  std::vector<Schedule> found;
  const auto add = [&](int64_t width, int64_t mostSlices, int64_t vectors) {
    const int64_t slices = std::clamp<int64_t>(
        std::bit_floor<uint64_t>(chunks), divideUp(target.warpThreads, threadsPerSlice),
        std::min<int64_t>(mostSlices, target.largestBlock / threadsPerSlice));
    const int64_t steps = divideUp(chunks, slices);
    const int64_t perStep = products * width / WordMatrix::groupColumns;
    const int64_t ahead = std::clamp<int64_t>(vectors / perStep, 1, steps);
    found.push_back({width, slices, ahead});
  };
  // Every block reads the whole left operand, so it takes more columns where they are few bytes.
  int64_t width = WordMatrix::groupColumns;
  while (width < WordMatrix::mostColumns && width * products < int64_t{4} * perWord &&
         columns / width >= int64_t{2} * target.processors) {
    width *= 2;
  }
  // A thread stages about 32 elements of a row.
  const auto slicesOfRow = std::bit_floor<uint64_t>(lengthOf({form.depth}) / threadsPerSlice / 32);
  add(width, std::clamp<int64_t>(slicesOfRow, 4, 16), 8);
  for (const int64_t other : {WordMatrix::groupColumns, 2 * WordMatrix::groupColumns}) {
    for (const int64_t slices : {4, 16}) add(other, slices, 4);
  }
  return found;
}

}  // namespace

bool isGemvShaped(const Exprs& rows, const Exprs& columns, const Exprs& depth,
                  const Expr& weights) {
  const auto count = countOf(rows).integer(), size = (countOf(columns) * countOf(depth)).integer();
  if (!count || !size || *count == 0 || depth.size() != 1 || weights.type() != real) return false;
  if (staysPacked(weights, depth)) return *count <= mostQuantisedRows && *size > 0;
  return *count <= mostRows && *size >= fewestWeights;
}

std::optional<Gemv> asGemv(const Kernel& kernel) {
  const auto* anchor = std::get_if<Reductions>(&kernel.anchor);
  if (!anchor || anchor->inner.size() != 1) return std::nullopt;
  Gemv form{.depth = anchor->inner[0]};
  for (const Reductions::Step& step : anchor->steps) {
    const auto isWeights = [&](const Expr& factor) {
      return isPackable(kernel, factor) && containsAny(factor, kernel.axes);
    };
    const Exprs& factors = step.body.operands();
    if (step.combiner != Combiner::Sum || step.body.op() != Op::Multiply ||
        std::ranges::count_if(factors, isWeights) != 1) {
      if (!form.weights.empty()) return std::nullopt;
      form.statistics.push_back(step);
      continue;
    }
    const int side = isWeights(factors[0]) ? 0 : 1;
    if (form.left.defined() && form.left != factors[1 - side]) return std::nullopt;
    form.left = factors[1 - side];
    form.weights.push_back(factors[side]);
    form.results.push_back(step.result);
  }
  if (form.weights.empty()) return std::nullopt;
  for (const Expr& position : kernel.axes) {
    const auto hasIt = [&](const Expr& weights) { return contains(weights, position); };
    (std::ranges::any_of(form.weights, hasIt) ? form.columns : form.rows).push_back(position);
  }

  bool fits = !containsAny(form.left, form.columns);
  for (const auto& step : form.statistics) fits &= !containsAny(step.body, form.columns);
  for (const Output& output : kernel.outputs) {
    fits &= !contains(output.offset, form.depth);
    for (const Expr& column : form.columns) fits &= contains(output.offset, column);
  }
  for (const Expr& weights : form.weights) {
    fits = fits && isGemvShaped(form.rows, form.columns, anchor->inner, weights) &&
           WordMatrix::perWordOf(kernel, weights, form.depth) ==
               WordMatrix::perWordOf(kernel, form.weights[0], form.depth);
  }
  // A thread holds its part of a row while it takes the statistics.
  constexpr int64_t longestNormalisedRow = 16384;
  fits = fits && (form.statistics.empty() || lengthOf({form.depth}) <= longestNormalisedRow);
  return fits ? std::optional(form) : std::nullopt;
}

Candidates gemvCandidates(const Problem& problem) {
  const std::optional<Gemv> form = asGemv(problem.kernel);
  SMALTI_CHECK(form.has_value());
  Candidates found;
  for (const Schedule& schedule : schedulesOf(problem, *form))
    found.push_back([=] { return Writer(problem, *form, schedule).write(); });
  return found;
}

}  // namespace smalti::internal::codegen
