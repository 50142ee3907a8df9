// The GEMM's algorithm. Its operands are in band.h, its tiles in tiling.h, and its stores in
// epilogue.h.

#include <algorithm>

#include "codegen/templates/common/handover.h"
#include "codegen/templates/gpu/common/splitting.h"
#include "codegen/templates/gpu/matmul/epilogue.h"
#include "codegen/templates/gpu/matmul/row_sums.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {

void mainLoop(Builder& b, GemmBand& band, const Exprs& accumulators, const Expr& first,
              const Expr& count, const std::function<void()>& meanwhile) {
  // A step's MMAs run while the next step's tiles are awaited, unless they hold registers.
  const Split split = band.split();
  const bool promotes = band.promotesSums(), splits = split != Split::None;
  const int inFlight = band.scalesLeft() || promotes ? 0 : 1;
  Exprs sums = accumulators;
  if (promotes) sums = {b.tile(sums[0].operands(), sums[0].type())};

  band.splitRight(count > 0);
  b.pingPong([&] {
    b.loop(count / band.slides(), [&](const Expr& round) {
      for (int64_t slide = 0; slide < band.slides(); ++slide) {
        const Expr step = round * band.slides() + slide;
        band.advance(slide);
        const Expr left = band.leftAt(first + step);
        const Exprs& rights = band.rights();
        if (splits) {
          dotPieces(b, split, sums[0], keepPieces(b, split, left), rights, band.k());
          band.splitRight(step + 1 < count);
        } else {
          for (size_t n = 0; n < sums.size(); ++n)
            b.dot(sums[n], left, rights[n], band.k(), boolean(!promotes));
        }
        if (meanwhile) meanwhile();
        b.waitForDots(inFlight);
        b.when(step >= inFlight, [&] { band.release(slide - inFlight); });
        const Expr& total = accumulators[0];
        if (promotes) {
          b.assign(total, splits ? multiplyAdd(sums[0], formatOf(split).inverseScale(), total)
                                 : total + sums[0]);
        }
      }
    });
  });
  b.waitForDots();
  b.when((count > 0) & boolean(inFlight > 0), [&] { band.release(-1); });
}

namespace {

std::string nameOf(const Problem& problem, const Gemm& gemm, const Tiling& tiling) {
  const auto option = [](const char* word, int value) {
    return value > 1 ? fmt::format("_{}{}", word, value) : "";
  };
  return fmt::format("{}_{}x{}x{}_w{}_s{}{}{}{}{}{}{}{}",
                     gemm.halo > 0           ? "halo_conv"
                     : !gemm.windows.empty() ? "conv"
                     : gemm.twins.empty()    ? "matmul"
                                             : "gated_matmul",
                     tiling.m, tiling.n, tileKOf(problem, gemm), tiling.warps, tiling.stages,
                     option("consumers", tiling.consumers), option("split", tiling.splitK),
                     option("multicast", tiling.multicast),
                     tiling.pipelinesEpilogue ? "_pipelined" : "",
                     tiling.persistent ? "_persistent" : "",
                     tiling.tensorFloatGroups ? "_groups" : "", suffixOf(gemm.split));
}

Program write(const Problem& problem, const Gemm& gemm, const Tiling& tiling) {
  Builder b(problem.stage, nameOf(problem, gemm, tiling),
            {.warps = tiling.warps,
             .consumers = tiling.consumers,
             .cluster = tiling.splitK * tiling.multicast,
             .persistent = tiling.persistent,
             .tensorFloatGroups = tiling.tensorFloatGroups,
             .split = gemm.split});
  std::vector<Twin> matmuls = {{gemm.right, gemm.bias, problem.stage.result}};
  matmuls.insert(matmuls.end(), gemm.twins.begin(), gemm.twins.end());

  // A task is one tile of M by N. With split-K, each block of a cluster takes one part of its sum.
  const int64_t width = tiling.n / std::ssize(matmuls);
  const Expr tiles = ceilDivide(GemmBand::placesOf(problem, gemm), width);
  const int64_t panels =
      tiles.integer() > 0 ? panelsOf(problem, sizesOf(problem, gemm), tiling, *tiles.integer()) : 1;
  const Expr inPanel = ceilDivide(tiles, panels);
  const Exprs task = b.tasks({countOf(gemm.batch), panels,
                              ceilDivide(countOf(gemm.m), tiling.m * tiling.multicast), inPanel});
  const Expr tile = task[1] * inPanel + task[3];
  const Expr part = tiling.splitK > 1 ? b.rank() : 0;
  const Expr firstRow =
      (task[2] * tiling.multicast + (tiling.multicast > 1 ? b.rank() : 0)) * tiling.m;
  const Expr firstPlace = tile * width;
  const auto [i, j] = b.arange(tiling.m, width);

  GemmBand band(b, problem, gemm, task[0], firstRow, i);
  // The first parts take the steps that are left over.
  const Expr all = GemmBand::stepsOf(problem, gemm), spare = all % tiling.splitK;
  const Expr firstStep = part * (all / tiling.splitK) + minimum(part, spare);
  const Expr steps = all / tiling.splitK + where(part < spare, 1, 0);
  const Expr step = b.newAxis(steps);
  band.pipelineOperands(step, firstStep + step, firstPlace, j, tiling.stages);

  const Point biased =
      band.atColumn(firstPlace + j).onlyIf(equal(part, 0) & boolean(gemm.split == Split::None));
  Exprs sums;
  for (const Twin& matmul : matmuls) sums.push_back(b.tile({i, j}, biased.orZero(matmul.bias)));
  // After split-K, each block finishes its own share of the columns.
  const Expr share = tiling.splitK > 1 ? b.arange(width / tiling.splitK) : j;
  const Exprs results = tiling.splitK > 1 ? Exprs{b.tile({i, share}, sums[0].type())} : sums;
  const Expr firstResult = firstPlace + part * share.extent();
  Epilogue epilogue(b, problem, gemm, tiling, band, firstResult, share);
  RowSums rowSums(b, problem, gemm, i);

  mainLoop(b, band, sums, firstStep, steps, [&] { rowSums.add(band); });
  const Exprs totals = rowSums.totals();
  if (tiling.splitK > 1) b.sumAcrossCluster(results[0], sums[0], totals);
  if (gemm.split != Split::None) band.finishSplitProducts(results[0], firstResult + share);
  if (gemm.overrunsGroups)
    repairGroups(b, problem.stage, gemm, band.atResult(firstResult + share), results[0]);

  // Every task of a band has its rows' sums, and the first stores what follows from them.
  rowSums.store(totals, firstRow + i, equal(tile, 0) & equal(part, 0));
  for (size_t n = 0; n < totals.size(); ++n) epilogue.define(gemm.rowSums[n].result, totals[n]);
  for (size_t n = 0; n < results.size(); ++n) epilogue.define(matmuls[n].result, results[n]);
  epilogue.store(firstRow, i);
  Program program = b.finish(problem.sizes);
  program.narrowResults = hasNarrowResults(problem.stage, gemm.outputs);
  return program;
}

}  // namespace

Candidates gemmCandidates(const Problem& problem, const std::vector<Gemm>& forms) {
  using Schedule = std::pair<size_t, Tiling>;
  std::vector<Rated<Schedule>> all;
  for (size_t form = 0; form < forms.size(); ++form) {
    for (const auto& [tiling, work] : tilingsOf(problem, forms[form]))
      all.push_back({{form, tiling}, work});
  }
  Candidates found = fastestOf(
      problem, all, [=](const Schedule& it) { return write(problem, forms[it.first], it.second); });
  const Gemm& gemm = forms[0];
  if (sparsityOf(problem.stage, gemm.right) == Sparsity::TwoInFour && gemm.rowSums.empty() &&
      !gemm.columnSums && !gemm.overrunsGroups) {
    const Candidates sparse = sparseCandidates(problem, gemm);
    while (found.size() + sparse.size() > shortList) found.pop_back();
    found.insert(isSparseFaster(problem, gemm) ? found.begin() : found.end(), sparse.begin(),
                 sparse.end());
    return found;
  }
  return withGemvForOneRow(problem, gemm, std::move(found));
}

Candidates matmulCandidates(const Problem& problem) {
  Candidates plain = gemmCandidates(problem, formsOf(problem));
  const auto allowed = forSplitProducts(problem);
  if (!allowed) return plain;
  std::vector<Gemm> forms = formsOf(*allowed);
  // Merged groups add only zeros.
  const auto* conv = std::get_if<Conv>(&problem.stage.anchor);
  const Expr terms = countOf(conv ? conv->depth() : forms[0].k);
  // A shorter sum waits for memory: at K = 16 on an H100, pieces took 1.4 times as long.
  constexpr int64_t fewestTerms = 48;
  if (!isTrue(terms >= fewestTerms)) return plain;
  for (Gemm& form : forms) form.split = splitFor(terms);
  Candidates others = gemmCandidates(*allowed, forms);
  // The pieces are larger than the weights.
  const Gemm& gemm = forms[0];
  const double weights = sizeOf(joined({gemm.batch, gemm.n, gemm.taps, gemm.k}), problem.sizes);
  const double extra = sizesOf(*allowed, gemm).rightSize - 1;
  for (Candidate& each : others) each.work.value().kernelBytes += weights * sizeof(float) * extra;
  return fastestOfBoth(problem.target, std::move(plain), std::move(others));
}

}  // namespace smalti::internal::codegen
