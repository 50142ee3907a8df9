// A GEMM by 4- or 8-bit weights, which are unpacked in registers on their way into tensor cores.
// Only an MMA's left operand can come from registers, so a task computes its tile transposed: rows
// of weights by rows of inputs. A few inputs then need no padding to 64 rows either.

#include <algorithm>

#include "codegen/templates/common/handover.h"
#include "codegen/templates/gpu/common/ranking.h"
#include "codegen/templates/gpu/matmul/code_matrix.h"
#include "codegen/templates/gpu/matmul/gemm.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

constexpr int64_t chunks = CodeMatrix::stepK / CodeMatrix::chunkK;

struct Schedule {
  int64_t features, inputs;  ///< Of a tile
  int warps;
  int splitK = 1;
  bool persistent = false;
  int weightStages = 2, inputStages = 2;
  int64_t inputChunks = 1;  ///< In a tile of the inputs
  /// Whether the blocks of split-K share out the inputs. With too few, the first finishes them all.
  bool sharesInputs = false;
};

Program write(const Problem& problem, const std::vector<Twin>& matmuls, const Schedule& schedule) {
  const Stage& stage = problem.stage;
  const auto& contract = std::get<Contract>(stage.anchor);
  const int splitK = schedule.splitK;
  Builder b(stage,
            fmt::format("{}quantised_matmul_{}x{}_w{}_s{}{}{}", matmuls.size() > 1 ? "gated_" : "",
                        schedule.inputs, schedule.features, schedule.warps, schedule.weightStages,
                        splitK > 1 ? fmt::format("_split{}", splitK) : "",
                        schedule.persistent ? "_persistent" : ""),
            {.warps = schedule.warps, .cluster = splitK, .persistent = schedule.persistent});
  // The weights are the smaller operand, so the tasks that run together share few inputs.
  const Exprs task = b.tasks({ceilDivide(countOf(contract.m), schedule.inputs),
                              ceilDivide(countOf(contract.n), schedule.features)});
  const Expr firstRow = task[0] * schedule.inputs, firstPlace = task[1] * schedule.features;
  const auto [f, i] = b.arange(schedule.features, schedule.inputs);
  const Expr k = b.arange(CodeMatrix::chunkK);

  // Every part takes as many steps, and TMA gives zeros past the last.
  const Expr steps = ceilDivide(ceilDivide(countOf(contract.k), CodeMatrix::stepK), splitK);
  const Expr part = splitK > 1 ? b.rank() : 0;
  const int64_t inputChunks = schedule.inputChunks;
  const Expr step = b.newAxis(steps), inputStep = b.newAxis(steps * (chunks / inputChunks));
  const Expr along = inputChunks > 1 ? b.newAxis(inputChunks * CodeMatrix::chunkK) : k;
  const Point matrix = Point().within(contract.batch, 0);
  const Expr inputs =
      pipelineTiles(b, stage, {contract.left, contract.batch, contract.m, contract.k},
                    {matrix, firstRow, (part * inputStep.extent() + inputStep) * along.extent()}, i,
                    along, inputStep, schedule.inputStages);
  const Point column = matrix.at(contract.n, firstPlace + CodeMatrix::featureAt(f));
  std::vector<CodeMatrix> matrices;
  Exprs codes, sums;
  for (const Twin& matmul : matmuls) {
    codes.push_back(
        matrices.emplace_back(problem, matmul.right)
            .pipeline(b, firstPlace, f, step, part * steps + step, schedule.weightStages));
    sums.push_back(b.tile({f, i}, column.onlyIf(equal(part, 0)).orZero(matmul.bias)));
  }

  // Each chunk is unpacked while the MMAs of the last one run.
  b.loop(steps, [&, f = f, i = i](const Expr& position) {
    for (const Expr& tile : codes) b.advance(tile);
    for (int64_t next = 0; next < chunks; ++next) {
      const int64_t within = next % inputChunks;
      if (within == 0) b.advance(inputs);
      const Expr right = withOperands(inputs, {i, k + within * CodeMatrix::chunkK});
      for (size_t n = 0; n < sums.size(); ++n) {
        b.dot(sums[n], matrices[n].weightIn(codes[n], f, next, k), right, k, boolean(true));
        b.waitForDots(1);
        if (n == 0 && within == 0) b.when(position + next > 0, [&] { b.release(inputs); });
      }
    }
    for (const Expr& tile : codes) b.release(tile);
  });
  b.waitForDots();
  b.release(inputs);

  Point result = column.at(contract.m, firstRow + i).onlyIf(equal(part, 0));
  const Expr whole = sums[0];
  if (schedule.sharesInputs) {
    const Expr share = b.arange(schedule.inputs / splitK);
    sums[0] = b.tile({f, share}, whole.type());
    result = column.at(contract.m, firstRow + part * share.extent() + share);
  }
  if (splitK > 1) b.sumAcrossCluster(sums[0], whole, {sums.begin() + 1, sums.end()});
  for (size_t n = 0; n < sums.size(); ++n) result = result.with(matmuls[n].result, sums[n]);
  for (const Output& output : stage.outputs) storeOutput(b, output, result);
  return b.finish(problem.sizes);
}

/// Lists the schedules of one problem.
class Planner {
 public:
  Planner(const Problem& problem, const std::vector<Twin>& matmuls)
      : target_(problem.target),
        instruction_(mmaInstructionOf(target_, problem.stage.operandType)),
        matrices_(mapped(matmuls, [&](const Twin& it) { return CodeMatrix(problem, it.right); })) {
    const auto& contract = std::get<Contract>(problem.stage.anchor);
    rows_ = sizeOf(contract.m, problem.sizes);
    columns_ = sizeOf(contract.n, problem.sizes);
    steps_ = divideUp(lengthOf(contract.k[0]), CodeMatrix::stepK);
  }

  std::vector<Rated<Schedule>> all() const {
    std::vector<Rated<Schedule>> found;
    for (const auto& [features, warps] : {std::pair{64, 4}, {128, 8}, {256, 8}}) {
      for (const int64_t inputs : {8, 16, 32, 64, 128, 256}) {
        for (const int splitK : {1, 2, 4, 8}) {
          Schedule it{features, inputs, warps, splitK};
          it.sharesInputs =
              splitK > 1 && matrices_.size() == 1 && inputs >= fewestInputs() * splitK;
          if (suits(it) && fitStages(it)) found.push_back({it, workOf(it)});
        }
      }
    }
    return found;
  }

 private:
  int64_t fewestInputs() const { return instruction_ ? instruction_->lines : 8; }
  int64_t featuresOf(const Schedule& it) const { return it.features * std::ssize(matrices_); }
  int64_t threadsOf(const Schedule& it) const { return int64_t{it.warps} * target_.warpThreads; }
  int64_t sumsOf(const Schedule& it) const { return featuresOf(it) * it.inputs / threadsOf(it); }
  /// Without clusters, the parts of split-K share a block.
  int ranksOf(const Schedule& it) const {
    return it.splitK > target_.largestCluster ? it.splitK : 1;
  }
  int64_t tasksOf(const Schedule& it) const {
    return divideUp(rows_, it.inputs) * divideUp(columns_, it.features) * it.splitK;
  }
  /// Those that share an SM, and hide each other's waits, as far as their registers allow.
  int64_t residentsOf(const Schedule& it) const {
    const int64_t warps = sumsOf(it) > 64 ? 0 : sumsOf(it) > 16 ? 12 : 16;
    return std::max<int64_t>(std::min(divideUp(tasksOf(it), target_.processors), warps / it.warps),
                             1);
  }
  int64_t weightBytesOf(const Schedule& it) const {
    int64_t bytes = 0;
    for (const CodeMatrix& matrix : matrices_) bytes += matrix.stageBytes(it.features);
    return bytes;
  }
  static int64_t inputBytesOf(const Schedule& it) { return it.inputs * CodeMatrix::stepK * 2; }
  int64_t inboxBytesOf(const Schedule& it) const {
    const int64_t whole = featuresOf(it) * it.inputs * 4;
    return it.sharesInputs ? whole : whole * (it.splitK - 1);
  }

  bool suits(const Schedule& it) const {
    const bool isFilled = it.inputs == fewestInputs() * ranksOf(it) || it.inputs < 2 * rows_;
    if (it.inputs < fewestInputs() || !isFilled || sumsOf(it) > (instruction_ ? 64 : 128) ||
        it.features >= columns_ + CodeMatrix::groupFeatures ||
        threadsOf(it) * ranksOf(it) > target_.largestBlock) {
      return false;
    }
    // Blocks that share an SM would lack the registers to unpack so many features ahead.
    if (it.features > 128 && residentsOf(it) > 1) return false;
    return it.splitK == 1 ||
           (steps_ >= int64_t{2} * it.splitK && tasksOf(it) <= int64_t{4} * target_.processors &&
            (it.sharesInputs || (ranksOf(it) == 1 && inboxBytesOf(it) <= mostInboxBytes)));
  }

  /// Both pipelines get as far ahead. False if too few stages fit.
  bool fitStages(Schedule& it) const {
    it.persistent =
        target_.tma && it.splitK == 1 && sumsOf(it) > 64 && tasksOf(it) > target_.processors;
    // Only a warpgroup can multiply a part of a tile, and the assembler serialises more than two
    // Dots with no wait for a tile between them.
    it.inputChunks = !instruction_ && matrices_.size() == 1 && it.inputs <= 64 ? chunks : 1;
    // Small tiles leave room for a block of the next kernel to fetch its weights.
    const int64_t blocks = ranksOf(it) * (residentsOf(it) + (sumsOf(it) > 16 ? 0 : 1));
    const int64_t fixed = inboxBytesOf(it) + 2048;
    int64_t room = target_.sharedBytes / blocks - fixed;
    const int64_t weights = weightBytesOf(it), tilesInStep = chunks / it.inputChunks;
    const int64_t inputs = inputBytesOf(it) / tilesInStep;
    const int64_t useful =
        it.persistent ? mostStages : std::min(divideUp(steps_, it.splitK) + 1, mostStages);
    it.inputStages = static_cast<int>(std::max<int64_t>(
        std::min(room * tilesInStep / (weights + inputBytesOf(it)), useful * tilesInStep),
        target_.tma ? 3 : 2));
    it.weightStages = static_cast<int>(
        std::clamp<int64_t>((room - it.inputStages * inputs) / weights, 2, useful));
    return (it.weightStages * weights + it.inputStages * inputs + fixed) * ranksOf(it) <=
           target_.sharedBytes;
  }

  /// Each Dot is a step, since a warp waits for it.
  Work workOf(const Schedule& it) const {
    const double dots = 1.0 * chunks * std::ssize(matrices_);
    const int64_t steps = divideUp(steps_, it.splitK);
    const double weights = 1.0 * it.features * CodeMatrix::chunkK;
    const double bytes = weightBytesOf(it) / dots, inputBytes = inputBytesOf(it) / dots;
    const double results = 1.0 * it.features * it.inputs / (it.sharesInputs ? it.splitK : 1);
    const double warps = static_cast<double>(threadsOf(it) * residentsOf(it)) / 32;
    return {.tasks = 1.0 * tasksOf(it),
            .warps = threadsOf(it) / 32.0,
            .concurrency = 1.0 * residentsOf(it),
            // Blocks so small that several share an SM leave none unused, whatever their clusters.
            .cluster = 1.0 * (residentsOf(it) > 1 && sumsOf(it) <= 16 ? std::min(it.splitK, 2)
                                                                      : it.splitK),
            .persistent = 1.0 * it.persistent,
            .steps = dots * steps,
            .ahead = dots * aheadOf(it.weightStages, steps, it.persistent),
            // A warpgroup's MMA takes as long for 8 inputs as for 32.
            .warpgroupMma = instruction_ ? 0 : 2 * weights * std::max<int64_t>(it.inputs, 32),
            .warpMma = instruction_ ? 2 * weights * it.inputs : 0,
            .instructions = instructionsOfWeight * (1 + warpsForHalfRate / warps) * weights / 32,
            .sharedBytes = bytes + 2 * weights * it.inputs / warpgroupM,
            .fetchedBytes = bytes + inputBytes,
            .tmaLines = target_.tma ? (bytes + inputBytes) / 128 : 0,
            .epilogueInstructions = results * 4 / 32,
            .epilogueBytes = results * 2,
            .exchangedBytes = results * (it.splitK - 1) * 4};
  }

  static constexpr int64_t mostStages = 12, mostInboxBytes = 16 << 10;
  /// Each instruction of the unpacking waits for the last. On an H200, an SM with 4, 8 and 16 warps
  /// took 3, 2 and 1.5 times as long as it needs to issue them.
  static constexpr double instructionsOfWeight = 3.3, warpsForHalfRate = 8;

  const Target& target_;
  const MmaInstruction* instruction_;
  std::vector<CodeMatrix> matrices_;
  int64_t rows_, columns_, steps_;
};

Candidates candidatesOf(const Problem& problem, const std::vector<Twin>& matmuls) {
  return fastestOf(problem, Planner(problem, matmuls).all(),
                   [=](const Schedule& it) { return write(problem, matmuls, it); });
}

}  // namespace

bool hasPackedWeights(const Stage& stage) {
  const auto* it = std::get_if<Contract>(&stage.anchor);
  return it && varying(it->batch).empty() && countOf(it->n).integer() > 0 &&
         isPackable(stage, it->right) && staysPacked(it->right, it->k) && lengthOf(it->k[0]) > 0;
}

Verdict acceptQuantisedGemm(const Kernel& kernel, const Target& target) {
  if (!std::ranges::all_of(kernel.stages, hasPackedWeights)) return {};
  if (kernel.stages.size() == 2 && !feeds(kernel.stages[0], kernel.stages[1])) return {};
  const auto matched = matmulStagesOf(kernel);
  if (const auto* refusal = std::get_if<Refusal>(&matched)) return *refusal;
  const auto& [norm, stage, twins] = std::get<MatmulStages>(matched);
  Gemm gemm = gemmOf({stage, target});
  gemm.twins = twins;
  // Without such tensor cores, only a matmul of few rows keeps its weights packed.
  if (bytesOf(stage.operandType) != 2 || !usesMma(target, stage.operandType)) {
    if (const auto refusal = refuseGemv(stage, gemm)) return *refusal;
    return accepted(stage, target,
                    [gemm](const Problem& problem) { return gemvCandidates(problem, gemm); });
  }
  std::vector<Twin> matmuls = twins;
  matmuls.insert(matmuls.begin(), {gemm.right, gemm.bias, stage.result});
  return accepted(stage, target,
                  [matmuls](const Problem& problem) { return candidatesOf(problem, matmuls); });
}

}  // namespace smalti::internal::codegen
