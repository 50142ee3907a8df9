// Fits the cost model's rates to what `smalti bench --tune-log` measured on an H100:
//
//   build/bin/fit_cost_model tests/codegen/cost_model/h100.log [MORE_LOGS...]
//
// It prints the rates, and fails unless codegen/target/cost_model.cpp has them. The model only has
// to rank, so the fit minimises the time that its choices lose to the fastest schedules. Two small
// terms keep its times near the measured ones, and its rates near the hardware's nominal figures.

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <fstream>
#include <sstream>
#include <valarray>
#include <vector>

#include "codegen/target/cost_model.h"

namespace smalti::internal::codegen {
namespace {

constexpr int sms = 132;
constexpr double cyclesPerMicrosecond = 1700;

/// In the order of GpuRates.
constexpr std::pair<const char*, double> nominal[] = {
    {"warpgroupMma", 8192}, {"warpMma", 4000},
    {"instructions", 4},    {"sharedBytes", 128},
    {"fetchedBytes", 64},   {"epilogueBytes", 24},
    {"exchangedBytes", 16}, {"fetchedBytesOfAll", 48},
    {"memoryBytes", 20},    {"exponential", 0.15},
    {"copiedByte", 0.008},  {"gather", 0.3},
    {"warpOfStep", 5},      {"warpOfTask", 20},
    {"tmaLine", 0.5},       {"launch", 2000},
    {"block", 300},         {"task", 100},
    {"exchange", 300},      {"clusterSync", 100},
    {"step", 150},          {"tmaStep", 150},
    {"fetch", 600},         {"stalls", 1},
    {"crowding", 0.1},      {"serial", 0.3}};
constexpr size_t rateCount = std::size(nominal);
using Rates = std::array<double, rateCount>;
using Vector = std::valarray<double>;

/// The schedules of one kernel.
struct Contest {
  double repeats = 1;  ///< In its network
  double weight = 0;   ///< In the fit
  std::vector<Work> works;
  std::vector<double> logCycles;
};

/// A line that starts with '#' begins another network, as another file does.
void read(const char* path, std::vector<std::vector<Contest>>& networks) {
  std::ifstream file(path);
  networks.emplace_back();
  for (std::string line; std::getline(file, line);) {
    const auto after = [&](std::string_view key) {
      return line.substr(line.find(key) + key.size());
    };
    if (line.starts_with('#')) networks.emplace_back();
    if (line.starts_with("kernel ")) networks.back().push_back({std::stod(after(" x"))});
    if (line.find(" work=") == line.npos || networks.back().empty()) continue;
    std::array<double, sizeof(Work) / sizeof(double)> fields{};
    std::istringstream numbers(after(" work="));
    for (double& field : fields) (numbers >> field).ignore();
    Contest& contest = networks.back().back();
    contest.works.push_back(std::bit_cast<Work>(fields));
    contest.logCycles.push_back(std::log(std::stod(after(" us=")) * cyclesPerMicrosecond));
  }
}

/// A kernel counts by the root of its share of its network's time.
std::vector<Contest> weighted(std::vector<std::vector<Contest>> networks) {
  std::vector<Contest> all;
  double sum = 0;
  for (std::vector<Contest>& network : networks) {
    std::erase_if(network, [](const Contest& it) { return it.works.size() < 2; });
    const auto timeOf = [](const Contest& it) {
      return it.repeats * std::exp(std::ranges::min(it.logCycles));
    };
    double time = 0;
    for (const Contest& contest : network) time += timeOf(contest);
    for (Contest& contest : network) {
      sum += contest.weight = std::sqrt(timeOf(contest) / time);
      all.push_back(contest);
    }
  }
  for (Contest& contest : all) contest.weight /= sum;
  return all;
}

struct Loss {
  double regret = 0;  ///< The log of the chosen schedule's time over the fastest one's
  double error = 0;   ///< The square of the log of the model's time over the measured one
};

/// A schedule is chosen with a chance that falls by e for each `blur` that it is rated slower.
Loss lossOf(const std::vector<Contest>& contests, const Vector& logRates, double blur) {
  Rates fields{};
  for (size_t n = 0; n < rateCount; ++n) fields[n] = std::exp(logRates[n]);
  const auto rates = std::bit_cast<GpuRates>(fields);
  Loss loss;
  for (const Contest& contest : contests) {
    const Vector measured(contest.logCycles.data(), contest.logCycles.size());
    Vector rated(measured.size());
    for (size_t n = 0; n < rated.size(); ++n)
      rated[n] = std::log(cyclesOf(contest.works[n], sms, rates));
    const Vector chances = std::exp((rated.min() - rated) / blur), errors = rated - measured;
    loss.regret += contest.weight * ((chances * measured).sum() / chances.sum() - measured.min());
    loss.error += contest.weight * (errors * errors).sum() / errors.size();
  }
  return loss;
}

/// By Adam, over the rates' logarithms.
Vector fit(const std::vector<Contest>& contests) {
  constexpr int steps = 120;
  constexpr double nudge = 1e-5;
  Vector start(rateCount), mean(rateCount), square(rateCount), slope(rateCount);
  for (size_t n = 0; n < rateCount; ++n) start[n] = std::log(nominal[n].second);
  const auto objective = [&](const Vector& at) {
    const Loss loss = lossOf(contests, at, 0.02);
    return loss.regret + 0.1 * loss.error + 2e-4 * ((at - start) * (at - start)).sum();
  };
  Vector at = start;
  for (int step = 1; step <= steps; ++step) {
    const double here = objective(at);
    for (size_t n = 0; n < rateCount; ++n) {
      Vector beside = at;
      beside[n] += nudge;
      slope[n] = (objective(beside) - here) / nudge;
    }
    mean = 0.8 * mean + 0.2 * slope;
    square = 0.98 * square + 0.02 * slope * slope;
    at -= 0.12 * (1 - step / (steps + 1.0)) / (1 - std::pow(0.8, step)) * mean /
          std::sqrt(square / (1 - std::pow(0.98, step)) + 1e-14);
  }
  return at;
}

int run(const std::vector<const char*>& paths) {
  std::vector<std::vector<Contest>> networks;
  for (const char* path : paths) read(path, networks);
  const std::vector<Contest> contests = weighted(std::move(networks));
  if (contests.empty()) {
    fmt::print(stderr, "fit_cost_model needs logs that --tune-log wrote on a GPU\n");
    return 2;
  }
  const Vector fitted = fit(contests);
  bool same = true;
  for (size_t n = 0; n < rateCount; ++n) {
    const double rate = std::exp(fitted[n]);
    fmt::print("    .{} = {:.4g},\n", nominal[n].first, rate);
    same &= std::abs(rate / std::bit_cast<Rates>(h100Rates)[n] - 1) < 0.01;
  }
  const Loss loss = lossOf(contests, fitted, 1e-9);
  fmt::print(
      "Over {} kernels the first choice is {:.1f}% slower than the fastest, and times err by "
      "{:.0f}%.\n",
      contests.size(), 100 * std::expm1(loss.regret), 100 * std::expm1(std::sqrt(loss.error)));
  if (!same) fmt::print("These are not the rates in cost_model.cpp.\n");
  return same ? 0 : 1;
}

}  // namespace
}  // namespace smalti::internal::codegen

int main(int count, char** words) {
  return smalti::internal::codegen::run({words + 1, words + count});
}
