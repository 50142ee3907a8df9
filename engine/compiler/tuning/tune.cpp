#include "engine/compiler/tuning/tune.h"

#include <limits>

#include "codegen/templates/generate.h"
#include "engine/compiler/cache/disk_cache.h"
#include "engine/compiler/service/outline_kernel.h"
#include "engine/compiler/tuning/output_checker.h"
#include "engine/support/text.h"
#include "ops/support/error.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine {
namespace {

/// The choice of a program for a set of equal kernels.
struct Contest {
  std::string key;  ///< In the disk cache
  size_t step;      ///< The first that runs one of them
  std::vector<int> kernels;
  codegen::Candidates candidates;        ///< For the first kernel
  std::vector<CompiledKernel> entrants;  ///< One for each candidate; none if there is no need
  size_t winner = 0;
};

class Tuner {
 public:
  Tuner(const Workbench& bench, const WrittenBucket& bucket, const ConstantDigests& digests,
        Loader& loader)
      : bench_(bench), model_(*bucket.model), bucket_(bucket), digests_(digests), loader_(loader) {}

  std::vector<CompiledKernel> run() {
    findContests();
    compileEntrants();
    // Steps without a contest run too: they make the inputs of later ones.
    size_t next = 0;
    for (size_t step = 0; next < contests_.size(); ++step) {
      const bool opens = contests_[next].step == step;
      if (opens && !contests_[next].entrants.empty()) {
        hold(contests_[next]);
      } else {
        bench_.run(bench_.launches[step]);
      }
      if (opens) ++next;
      if (opens && settings_.progress) {
        settings_.progress("Tuning", static_cast<int>(next), static_cast<int>(contests_.size()));
      }
    }
    return winners();
  }

 private:
  void log(const std::string& line) const {
    if (settings_.tuneLog) settings_.tuneLog(line);
  }

  void alarm(const std::string& line) const {
    log("  " + line);
    if (settings_.warn) settings_.warn("tuning: " + line);
  }

  void findContests() {
    std::map<std::string, size_t> byKey;
    for (size_t step = 0; step < plan_.steps.size(); ++step) {
      const int position = plan_.steps[step].kernel;
      const codegen::Kernel& kernel = model_.kernels[position];
      codegen::Candidates candidates = codegen::candidates(kernel, target_, bucket_.limits);
      const std::string key = choiceKeyOf(kernel, target_, bucket_.limits,
                                          bucket_.kernels[position], candidates.size());
      const auto [entry, isNew] = byKey.emplace(key, contests_.size());
      if (isNew) contests_.push_back({key, step, {}, std::move(candidates)});
      contests_[entry->second].kernels.push_back(position);
    }
  }

  /// Whether the contest is decided without measuring.
  bool recall(Contest& contest) const {
    if (settings_.tuneLog) return false;
    if (contest.candidates.size() == 1) return true;
    const auto stored = parseChoice(cache_.read(contest.key), contest.candidates.size());
    contest.winner = stored.value_or(0);
    return stored.has_value();
  }

  /// All at once, which keeps every core busy.
  void compileEntrants() {
    std::vector<std::pair<Contest*, size_t>> jobs;
    for (Contest& contest : contests_) {
      if (recall(contest)) continue;
      contest.entrants.resize(contest.candidates.size());
      for (size_t i = 0; i < contest.entrants.size(); ++i) jobs.emplace_back(&contest, i);
    }
    std::vector<std::string> failures(jobs.size());
    parallelFor(jobs.size(), [&](size_t job) {
      const auto [contest, i] = jobs[job];
      try {
        contest->entrants[i] =
            describeProgram(model_, contest->kernels[0], contest->candidates[i](), target_);
      } catch (const Error& error) {
        failures[job] = fmt::format("FAILED writing candidate {} of kernel {}: {}", i,
                                    contest->kernels[0], error.what());
      }
    });
    std::vector<CompiledKernel*> written;
    for (size_t job = 0; job < jobs.size(); ++job) {
      if (failures[job].empty()) {
        written.push_back(&jobs[job].first->entrants[jobs[job].second]);
      } else {
        alarm(failures[job]);
      }
    }
    loadPrograms(loader_, written,
                 {.onFailure = [&](const std::string& failure) { alarm("FAILED " + failure); }});
  }

  /// Infinite for an entrant that is out of the contest.
  double measure(const CompiledKernel& entrant, size_t position, const Step& step,
                 const std::optional<codegen::Work>& work, const OutputChecker& checker) const {
    try {
      const Launch launch =
          makeLaunch(entrant, step, plan_.symbols, bench_.addresses, bench_.spareFault);
      const std::string mismatch = checker.check(launch);
      if (mismatch.empty()) {
        const double seconds = bench_.time(launch);
        log(fmt::format("  {} {} blocks={} us={:.2f}{}", position, entrant.program.name,
                        launch.blocks, seconds * 1e6, work ? " work=" + toString(*work) : ""));
        return seconds;
      }
      alarm(fmt::format("MISMATCH {}: {}", launch.label, mismatch));
    } catch (const Error& error) {
      alarm(fmt::format("FAILED {}", error.what()));
      bench_.queue.finish();  // Throws if the failure took the device with it
    }
    return std::numeric_limits<double>::infinity();
  }

  void hold(Contest& contest) {
    const codegen::Kernel& kernel = model_.kernels[contest.kernels[0]];
    std::vector<CompiledKernel*> loaded;
    std::vector<std::string> names;
    for (CompiledKernel& entrant : contest.entrants) {
      if (!entrant.function) continue;
      loaded.push_back(&entrant);
      names.push_back(entrant.program.name);
    }
    const KernelOutline outline = outlineOf(kernel);
    const KernelCost cost = costOf(outline, plan_.symbols);
    log(fmt::format("kernel {} x{} {} operations={} bytes={}", contest.kernels[0],
                    contest.kernels.size(), summaryOf(outline, plan_.symbols), cost.operations,
                    cost.bytes));
    log("  # " + join(names, " "));  // If one never returns, this tells which
    WeightPacker packer;
    packer.name(loaded, digests_);
    loader_.placeWeights(std::vector<KernelCode*>(loaded.begin(), loaded.end()), &packer, false);

    // The cost model's order stands unless the gain is more than the clock's noise.
    constexpr double margin = 0.99;
    const OutputChecker checker(bench_, kernel, contest.step);
    double best = std::numeric_limits<double>::infinity();
    for (CompiledKernel* entrant : loaded) {
      const size_t position = entrant - contest.entrants.data();
      const double seconds = measure(*entrant, position, plan_.steps[contest.step],
                                     contest.candidates[position].work, checker);
      if (seconds < best * margin) {
        best = seconds;
        contest.winner = position;
      }
    }
    checker.restore();
    for (CompiledKernel* entrant : loaded) entrant->arguments.clear();  // And so their weights
    log(fmt::format("  chose {} {}", contest.winner,
                    contest.entrants[contest.winner].program.name));
    cache_.write(contest.key, std::to_string(contest.winner));
  }

  std::vector<CompiledKernel> winners() const {
    std::vector<CompiledKernel> kernels = bucket_.kernels;
    parallelFor(contests_.size(), [&](size_t i) {
      const Contest& contest = contests_[i];
      for (const int position : contest.kernels) {
        const codegen::Candidates candidates =
            codegen::candidates(model_.kernels[position], target_, bucket_.limits);
        kernels[position] =
            describeProgram(model_, position, candidates[contest.winner](), target_);
        // Holding the function spares loading it again.
        if (!contest.entrants.empty()) {
          kernels[position].function = contest.entrants[contest.winner].function;
        }
      }
    });
    return kernels;
  }

  const Workbench& bench_;
  const FusedModel& model_;
  const WrittenBucket& bucket_;
  const ConstantDigests& digests_;
  Loader& loader_;
  const Settings& settings_ = loader_.settings;
  const codegen::Target& target_ = loader_.target;
  const DiskCache cache_ = DiskCache::ofKernels();
  const Plan& plan_ = bench_.plan;
  std::vector<Contest> contests_;  ///< In the order of their steps
};

}  // namespace

std::vector<CompiledKernel> fastestKernels(const Workbench& bench, const WrittenBucket& bucket,
                                           const ConstantDigests& digests, Loader& loader) {
  return Tuner(bench, bucket, digests, loader).run();
}

}  // namespace smalti::internal::engine
