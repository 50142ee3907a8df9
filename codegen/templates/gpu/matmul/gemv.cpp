// A block takes a few columns, and its warps take turns along the depth. It fetches as many weights
// as its registers hold before it waits for the kernel ahead, so that memory stays busy from one
// kernel to the next, and then replaces each as soon as it is used.

#include "codegen/templates/gpu/matmul/gemv.h"

#include <algorithm>
#include <bit>

#include "codegen/templates/common/handover.h"
#include "codegen/templates/gpu/matmul/row_sums.h"
#include "codegen/templates/gpu/matmul/word_matrix.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

constexpr ElementType real = ElementType::Float32;
/// Beyond these an MMA unit is faster.
constexpr int64_t mostRows = 4;
/// Smaller matmuls cost only their launch, and may be chained.
constexpr int64_t fewestWeights = 1 << 17;
constexpr int64_t threadsPerSlice = 32;

/// A thread holds its part of a row while it takes a norm's statistics.
constexpr int64_t longestNormalisedRow = 16384;

struct Schedule {
  int64_t columns;
  int64_t slices;  ///< Of the depth, each with threads of its own
  int64_t ahead;   ///< The steps whose weights are in registers
};

class Writer {
 public:
  /// The rows' sums of `form` may be any statistics, which its left operand may use too.
  Writer(const Problem& problem, const Gemm& form, const Schedule& schedule)
      : problem_(problem),
        stage_(problem.stage),
        form_(form),
        schedule_(schedule),
        threads_(schedule.slices * threadsPerSlice),
        b_(stage_, fmt::format("gemv_{}x{}_a{}", schedule.columns, schedule.slices, schedule.ahead),
           {.warps = static_cast<int>(threads_ / problem.target.warpThreads)}),
        tile_(b_.arange({schedule.slices / chunksTogether(), schedule.columns,
                         WordMatrix::chunkWords * chunksTogether()})),
        outputs_(form.outputs) {
    std::vector<Twin> matmuls = form.twins;
    matmuls.insert(matmuls.begin(), {form.right, form.bias, stage_.result});
    for (const auto& [weights, bias, result] : matmuls) {
      matrices_.emplace_back(b_, problem, form, weights);
      results_.push_back(result);
      if (bias == zeroOf(real)) continue;
      for (Output& it : outputs_) it.value = substitute(it.value, {result}, {result + bias});
    }
    steps_ = divideUp(matrices_[0].chunks(), schedule.slices);
    const int64_t rows = std::clamp<int64_t>(sizeOf(form.m, problem.sizes), 1, mostRows);
    task_ = b_.tasks(
        {ceilDivide(countOf(form.m), rows), ceilDivide(matrices_[0].places(), schedule.columns)});
    place_ = task_[1] * schedule.columns + tile_[1];
    for (int64_t row = 0; row < rows; ++row)
      rows_.push_back({Point().within(form.batch, 0).at(form.m, task_[0] * rows + row)});
  }

  Program write() {
    std::vector<Fetched> held;
    for (int64_t step = 0; step < schedule_.ahead; ++step) {
      held.push_back(fetch(step));
      for (Expr& part : held.back()) part = b_.keep(part);
    }
    hint();
    stageRows();

    const Exprs values = mapped(outputs_, &Output::value);
    for (Row& row : rows_) {
      row.result =
          keepLoads(b_, stage_, values, row.point.at(form_.n, matrices_[0].columnAt(place_)));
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
        row.result = row.result.with(results_[n],
                                     b_.reduce(Combiner::Sum, row.sums[n], {tile_[0], tile_[2]}));
      }
      for (const Output& output : outputs_) storeOutput(b_, output, row.result);
      for (const Output& output : form_.rowOutputs)
        storeOutput(b_, output, row.point.onlyIf(equal(task_[1], 0)));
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

  /// A line of the cache holds two chunks of a column's floats, which one load should take.
  int64_t chunksTogether() const {
    return schedule_.slices % 2 == 0 && !asQuantised(form_.right, form_.k[0]) ? 2 : 1;
  }

  Expr wordAt(const Expr& step) const {
    return step * schedule_.slices * WordMatrix::chunkWords + tile_[0] * tile_[2].extent() +
           tile_[2];
  }

  Fetched fetch(const Expr& step) const {
    Fetched parts;
    for (const WordMatrix& matrix : matrices_) {
      for (const Expr& part : matrix.load(b_, place_, wordAt(step))) parts.push_back(part);
    }
    return parts;
  }

  /// Asks the cache for the left operand's constants, such as a norm's gains.
  void hint() {
    const Expr thread = b_.arange(threads_);
    const Expr depth = countOf(form_.k);
    const Point spread = rows_[0].point.within(form_.k, thread * depth / threads_);
    for (const Expr& read : collect(form_.left, Op::Load)) {
      if (isPackable(stage_, read)) b_.prefetch(read.id(), spread(read.operand(0)));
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
    if (!fits && form_.rowSums.empty()) return;

    const Expr k = b_.arange(width);
    Exprs roots{form_.left};
    for (const auto& step : form_.rowSums) roots.push_back(step.body);
    for (Row& row : rows_) {
      Point along = row.point.at(form_.k, k);
      for (const bool constant : {false, true}) {
        for (const Expr& read : nodesOf(roots, Op::Load)) {
          if (stage_.buffers[read.id()].constant == constant && !has(read, Op::Variable))
            along = along.with(read, b_.keep(along(read)));
        }
      }
      for (const auto& step : form_.rowSums) {
        const Expr term =
            where(along.valid, along(step.body), identityOf(step.combiner, step.body.type()));
        const Expr total = b_.reduce(step.combiner, term, {k});
        along = along.with(step.result, total);
        row.point = row.point.with(step.result, total);
      }
      if (!fits) continue;
      row.staged = b_.scratch(real, elements);
      b_.store(row.staged, stagedOffset(matrices_[0].positionOf(k)), along.orZero(form_.left));
    }
  }

  Expr leftAt(const Row& row, const Expr& position) const {
    if (row.staged >= 0) return b_.load(row.staged, stagedOffset(position));
    return row.point.at(form_.k, matrices_[0].kAt(position)).orZero(form_.left);
  }

  void multiply(const Fetched& fetched, const Expr& step) {
    const int perWord = matrices_[0].perWord();
    const Expr word = wordAt(step);
    for (const Row& row : rows_) {
      Exprs left;
      for (int element = 0; element < perWord; ++element)
        left.push_back(leftAt(row, word * perWord + element));
      for (size_t n = 0; n < matrices_.size(); ++n) {
        const auto parts = std::span(fetched).subspan(n * WordMatrix::parts, WordMatrix::parts);
        b_.assign(row.sums[n], matrices_[n].addProducts(row.sums[n], place_, word, parts, left));
      }
    }
  }

  const Problem& problem_;
  const Stage& stage_;
  const Gemm& form_;
  const Schedule& schedule_;
  int64_t threads_;
  Builder b_;
  Exprs tile_;                   ///< A slice, a column and a word
  std::vector<Output> outputs_;  ///< With the biases
  Exprs task_;                   ///< Its rows and its columns
  Expr place_;
  std::vector<WordMatrix> matrices_;
  Exprs results_;  ///< Of each matrix
  int64_t steps_;
  std::vector<Row> rows_;
};

/// The first was measured on an H100, over whole steps of a decoder.
std::vector<Schedule> schedulesOf(const Problem& problem, const Gemm& form) {
  const Target& target = problem.target;
  const int perWord = WordMatrix::perWordOf(problem.stage, form.right, form.k[0]);
  const int64_t chunks = divideUp(lengthOf(form.k[0]), perWord * WordMatrix::chunkWords);
  const int64_t columns = sizeOf(form.n, {}), products = 1 + std::ssize(form.twins);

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
  const bool hasCodes = perWord > 2;
  const double fewestBlocks = target.processors * (hasCodes ? 0.7 : 1);
  while (width * products < int64_t{hasCodes ? 8 : 4} * perWord &&
         columns >= 2 * width * fewestBlocks) {
    width *= 2;
  }
  // A thread stages about 32 elements of a row.
  const auto slicesOfRow = std::bit_floor<uint64_t>(lengthOf(form.k[0]) / threadsPerSlice / 32);
  add(width, std::clamp<int64_t>(slicesOfRow, 4, 16), 8);
  for (const int64_t other : {WordMatrix::groupColumns, 2 * WordMatrix::groupColumns}) {
    for (const int64_t slices : {4, 16}) add(other, slices, 4);
  }
  return found;
}

/// `form` with the norm that gives its left operand, if that has no other use.
std::optional<Gemm> withNorm(Gemm form, const Stage& norm) {
  const auto& [inner, steps] = std::get<Reductions>(norm.anchor);
  const Output& normed = norm.outputs[0];
  if (norm.outputs.size() != 1 || !norm.buffers[normed.buffer].onChip ||
      countOf(norm.axes) != countOf(form.m) || countOf(inner) != countOf(form.k) ||
      feeds(norm, {}, form.outputs)) {
    return std::nullopt;
  }
  Point place = Point().within(norm.axes, flat(form.m)).within(inner, form.k[0]);
  if (load(normed.buffer, normed.value.type(), {place(normed.offset)}) != form.left)
    return std::nullopt;
  for (const auto& [combiner, body, result] : steps) {
    const Expr total = variable(firstJoinedId + 1 + std::ssize(form.rowSums), result.type());
    form.rowSums.push_back({combiner, place(body), total});
    place = place.with(result, total);
  }
  form.left = place(normed.value);
  return form;
}

bool isGemvWith(const Stage& stage, const Exprs& rows) {
  const auto* it = std::get_if<Contract>(&stage.anchor);
  return it && varying(it->batch).empty() && isGemvShaped(rows, it->n, it->k, it->right) &&
         isPackable(stage, it->right) && containsAny(it->right, it->n);
}

}  // namespace

bool isGemvShaped(const Exprs& rows, const Exprs& columns, const Exprs& depth,
                  const Expr& weights) {
  const auto count = countOf(rows).integer(), size = (countOf(columns) * countOf(depth)).integer();
  if (!count || !size || *count == 0 || depth.size() != 1 || weights.type() != real) return false;
  return *count <= mostRows && *size >= (staysPacked(weights, depth) ? 1 : fewestWeights);
}

bool isGemv(const Stage& stage) {
  const auto* it = std::get_if<Contract>(&stage.anchor);
  return it && isGemvWith(stage, it->m);
}

std::optional<Refusal> refuseGemv(const Stage& stage, const Gemm& gemm) {
  const Expr& k = gemm.k[0];
  const auto formatOf = [&](const Expr& weights) {
    const auto quantised = asQuantised(weights, k);
    return quantised ? std::pair(quantised->bits, quantised->block) : std::pair(0, int64_t{0});
  };
  for (const Twin& twin : gemm.twins) {
    if (formatOf(twin.right) != formatOf(gemm.right) || !isPackable(stage, twin.right))
      return Refusal{"the weights have different formats"};
  }
  if (!gemm.rowSums.empty() && lengthOf(k) > longestNormalisedRow)
    return Refusal{"the norm's rows are too long for registers"};
  return std::nullopt;
}

Candidates gemvCandidates(const Problem& problem, const Gemm& form) {
  Candidates found;
  for (const Schedule& schedule : schedulesOf(problem, form))
    found.push_back([=] { return Writer(problem, form, schedule).write(); });
  return found;
}

Candidates withGemvForOneRow(const Problem& problem, const Gemm& gemm, Candidates others) {
  const Stage& stage = problem.stage;
  // In other types the GEMM packs its weights otherwise.
  if (bytesOf(stage.operandType) != 2 || !usesMma(problem.target, stage.operandType) ||
      !isGemvWith(stage, {}) || sizeOf(gemm.m, problem.sizes) != 1 || gemm.columnSums ||
      refuseGemv(stage, gemm)) {
    return others;
  }
  others.insert(others.begin(), gemvCandidates(problem, gemm).front());
  return others;
}

Verdict acceptGemv(const Kernel& kernel, const Target& target) {
  if (!isGemv(kernel.mainStage()) || !isGemv(kernel.stages.back())) return {};
  const auto matched = matmulStagesOf(kernel);
  if (const auto* refusal = std::get_if<Refusal>(&matched)) return *refusal;
  const auto& [norm, stage, twins] = std::get<MatmulStages>(matched);
  Gemm plain = gemmOf({stage, target});
  plain.twins = twins;
  auto form = norm ? withRowSums(plain, *norm) : plain;
  if (!form) form = withNorm(plain, *norm);
  if (!form) return Refusal{"the reductions give more than this left operand, or its rows' sums"};
  if (const auto refusal = refuseGemv(stage, *form)) return *refusal;
  return accepted(stage, target,
                  [form](const Problem& problem) { return gemvCandidates(problem, *form); });
}

}  // namespace smalti::internal::codegen
