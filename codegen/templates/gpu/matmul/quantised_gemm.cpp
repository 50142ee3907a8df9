// A GEMM by 4- or 8-bit weights, which are unpacked in registers on their way into tensor cores.
// Only an MMA's left operand can come from registers, so a task computes its tile transposed: rows
// of weights by rows of inputs. A few inputs then need no padding to 64 rows either.

#include <algorithm>
#include <utility>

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
  const Expr step = b.newAxis(steps), chunk = b.newAxis(steps * chunks);
  const Point matrix = Point().within(contract.batch, 0);
  const Expr inputs =
      pipelineTiles(b, stage, {contract.left, contract.batch, contract.m, contract.k},
                    {matrix, firstRow, (part * chunk.extent() + chunk) * CodeMatrix::chunkK}, i, k,
                    chunk, schedule.inputStages);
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
  b.loop(steps, [&, f = f](const Expr& position) {
    for (const Expr& tile : codes) b.advance(tile);
    for (int64_t next = 0; next < chunks; ++next) {
      b.advance(inputs);
      for (size_t n = 0; n < sums.size(); ++n) {
        b.dot(sums[n], matrices[n].weightIn(codes[n], f, next, k), inputs, k, boolean(true));
        b.waitForDots(1);
        if (n == 0) b.when(position + next > 0, [&] { b.release(inputs); });
      }
    }
    for (const Expr& tile : codes) b.release(tile);
  });
  b.waitForDots();
  b.release(inputs);

  // After split-K, each block finishes its own share of the inputs.
  const Expr share = splitK > 1 ? b.arange(schedule.inputs / splitK) : i;
  if (splitK > 1) {
    const Expr whole = std::exchange(sums[0], b.tile({f, share}, sums[0].type()));
    b.sumAcrossCluster(sums[0], whole);
  }
  Point result = column.at(contract.m, firstRow + part * share.extent() + share);
  for (size_t n = 0; n < sums.size(); ++n) result = result.with(matmuls[n].result, sums[n]);
  for (const Output& output : stage.outputs) storeOutput(b, output, result);
  return b.finish(problem.sizes);
}

/// Gives a schedule its stages, and counts its work. Nothing if it does not suit the problem.
std::optional<Rated<Schedule>> rated(const Problem& problem, const std::vector<Twin>& matmuls,
                                     Schedule it) {
  const Target& target = problem.target;
  const auto& contract = std::get<Contract>(problem.stage.anchor);
  const MmaInstruction* instruction = mmaInstructionOf(target, problem.stage.operandType);
  const int64_t rows = sizeOf(contract.m, problem.sizes), columns = sizeOf(contract.n, {});
  const int64_t allSteps = divideUp(lengthOf(contract.k[0]), CodeMatrix::stepK);
  const int64_t fewestInputs = (instruction ? instruction->lines : 8) * int64_t{it.splitK};
  const int64_t features = it.features * std::ssize(matmuls);
  const int64_t threads = int64_t{it.warps} * target.warpThreads;
  const int64_t sums = features * it.inputs / threads;
  const int64_t tasks = divideUp(rows, it.inputs) * divideUp(columns, it.features) * it.splitK;
  const bool hasClusters = it.splitK <= target.largestCluster;
  if (it.inputs < fewestInputs || (it.inputs > fewestInputs && it.inputs >= 2 * rows) ||
      sums > (it.warps > 8  ? 32
              : instruction ? 64
                            : 128) ||
      it.features >= columns + CodeMatrix::groupFeatures ||
      threads * (hasClusters ? 1 : it.splitK) > target.largestBlock) {
    return std::nullopt;
  }
  if (it.splitK > 1 &&
      (matmuls.size() > 1 || allSteps < 2 * it.splitK || tasks > int64_t{4} * target.processors)) {
    return std::nullopt;
  }

  int64_t weightBytes = 0;
  for (const Twin& matmul : matmuls)
    weightBytes += CodeMatrix(problem, matmul.right).stageBytes(it.features);
  const int64_t inputBytes = it.inputs * CodeMatrix::chunkK * bytesOf(problem.stage.operandType);
  const int64_t inbox = it.splitK > 1 ? it.features * it.inputs * 4 : 0;
  const int64_t steps = divideUp(allSteps, it.splitK);
  it.persistent = target.tma && it.splitK == 1 && sums > 64 && tasks > target.processors;
  // The blocks that share an SM hide each other's waits. Where registers allow, they also leave
  // room for the next kernel to fetch its weights.
  const int64_t together = sums > 64 ? 1
                                     : std::clamp<int64_t>(divideUp(tasks, target.processors), 1,
                                                           (sums > 32 ? 12 : 16) / it.warps);
  const int64_t blocks = (hasClusters ? 1 : it.splitK) * (sums > 32 ? together : together + 1);
  int64_t room = target.sharedBytes / blocks - inbox - 2048;
  it.inputStages = static_cast<int>(std::clamp<int64_t>(
      room * chunks / (weightBytes + chunks * inputBytes), target.tma ? 3 : 2, 6));
  it.weightStages = static_cast<int>(
      std::clamp<int64_t>((room - it.inputStages * inputBytes) / weightBytes, 2, 16));
  if (!it.persistent)
    it.weightStages = static_cast<int>(std::min<int64_t>(it.weightStages, steps + 1));
  const int64_t bytes = it.weightStages * weightBytes + it.inputStages * inputBytes + inbox + 2048;
  if (bytes * (hasClusters ? 1 : it.splitK) > target.sharedBytes) return std::nullopt;

  const double products = 2.0 * features * it.inputs * CodeMatrix::stepK;
  const double results = 1.0 * it.features * it.inputs / it.splitK;
  return {{it,
           {.tasks = 1.0 * tasks,
            .warps = threads / 32.0,
            .concurrency = 1.0 * std::min(together, target.sharedBytes / bytes),
            .cluster = 1.0 * it.splitK,
            .persistent = 1.0 * it.persistent,
            .steps = 1.0 * steps,
            .ahead = aheadOf(it.weightStages, steps, it.persistent),
            // A warpgroup's MMA takes as long for 8 inputs as for 32.
            .warpgroupMma = instruction ? 0 : products * std::max(32.0 / it.inputs, 1.0),
            .warpMma = instruction ? products : 0,
            .instructions = 2.5 * features * CodeMatrix::stepK / 32,
            .sharedBytes = weightBytes + 1.0 * chunks * inputBytes * features / warpgroupM,
            .fetchedBytes = 1.0 * weightBytes + 1.0 * chunks * inputBytes,
            .tmaLines = target.tma ? weightBytes / 128.0 + 1.0 * chunks * it.inputs : 0,
            .epilogueInstructions = results * 4 / 32,
            .epilogueBytes = results * 4,
            .exchangedBytes = results * (it.splitK - 1) * 4}}};
}

Candidates candidatesOf(const Problem& problem, const std::vector<Twin>& matmuls) {
  std::vector<Rated<Schedule>> all;
  for (const auto& [features, warps] : {std::pair{64, 4}, {128, 8}, {256, 8}, {256, 16}}) {
    for (const int64_t inputs : {8, 16, 32, 64, 128, 256}) {
      for (const int splitK : {1, 2, 4, 8}) {
        if (const auto it = rated(problem, matmuls, {features, inputs, warps, splitK}))
          all.push_back(*it);
      }
    }
  }
  return fastestOf(problem, all, [=](const Schedule& it) { return write(problem, matmuls, it); });
}

}  // namespace

bool hasPackedWeights(const Stage& stage) {
  const auto* it = std::get_if<Contract>(&stage.anchor);
  return it && varying(it->batch).empty() && countOf(it->n).integer() > 0 &&
         isPackable(stage, it->right) && staysPacked(it->right, it->k) && lengthOf(it->k[0]) > 0;
}

Verdict acceptQuantisedGemm(const Kernel& kernel, const Target& target) {
  const ElementType type = kernel.mainStage().operandType;
  if (!std::ranges::all_of(kernel.stages, hasPackedWeights) || bytesOf(type) != 2 ||
      !usesMma(target, type)) {
    return {};
  }
  if (kernel.stages.size() == 2 && !feeds(kernel.stages[0], kernel.stages[1])) return {};
  const auto matched = matmulStagesOf(kernel);
  if (const auto* refusal = std::get_if<Refusal>(&matched)) return *refusal;
  auto [norm, stage, matmuls] = std::get<MatmulStages>(matched);
  const auto& contract = std::get<Contract>(stage.anchor);
  matmuls.insert(matmuls.begin(), {contract.right, contract.bias, stage.result});
  return accepted(stage, target, [matmuls = matmuls](const Problem& problem) {
    return candidatesOf(problem, matmuls);
  });
}

}  // namespace smalti::internal::codegen
