#include "warm_up.h"

#include <smalti/session.h>

#include <algorithm>
#include <utility>

#include "../common/inputs.h"
#include "../common/samples.h"

namespace smalti::server {
namespace {

/// A later run may replace an earlier one's segment with a more general one, which then lacks the
/// earlier one's code.
constexpr int rounds = 2;

void runInTime(Session& session, const std::vector<Tensor>& inputs, const Limits& limits) try {
  session.run(inputs, {.deadline = Clock::now() + seconds(limits.warmUpSeconds)});
} catch (const Error& error) {
  if (error.kind() != ErrorKind::Stopped) throw;
  throw Error(error.kind(),
              fmt::format("it ran for over the {} s of --warm-up-timeout", limits.warmUpSeconds));
}

/// Typical sizes; half of those, so that no segment stays specialised to one size; and the bottoms
/// of the ranges.
std::vector<Sizes> sizesToTry(const std::vector<Port>& ports) {
  const Sizes typical = typicalSizes(ports);
  Sizes half = typical, least = typical;
  for (const Port& port : ports) {
    for (const auto& [range, name] : port.shape) {
      if (name.empty()) continue;
      half[name] = std::max({range.low, typical.at(name) / 2, int64_t{1}});
      least[name] = range.high == Range::unlimited ? half[name] : range.low;
    }
  }
  std::vector<Sizes> all{typical, half, least};
  all.erase(std::ranges::unique(all).begin(), all.end());
  return all;
}

std::vector<Tensor> madeUpInputs(const std::vector<Port>& ports, const Sizes& sizes,
                                 const Limits& limits) {
  std::vector<Tensor> inputs;
  for (const Port& port : ports) {
    auto bytes = static_cast<double>(std::max<int64_t>(Tensor(port.type, Shape{1}).bytes(), 1));
    for (const int64_t size : shapeAt(port, sizes)) bytes *= static_cast<double>(size);
    if (bytes > static_cast<double>(limits.tensorBytes))
      invalidInput("input \"{}\" would be over --max-tensor", port.name);
    inputs.push_back(makeUp(port, sizes, inputs.size()));
  }
  return inputs;
}

}  // namespace

void warmUpOnSamples(const Model& model, const std::filesystem::path& folder,
                     const Limits& limits) {
  Session session(model);
  const std::vector<std::filesystem::path> samples = findSamples(folder, model.inputs());
  for (int round = 0; round < rounds; ++round) {
    for (const std::filesystem::path& sample : samples) {
      const std::vector<Tensor> inputs = readSample(sample, model.inputs(), {});
      try {
        runInTime(session, inputs, limits);
      } catch (const Error& error) {
        throw Error(error.kind(), fmt::format("{}: {}", sample.string(), error.what()));
      }
    }
  }
  model.awaitCompilation();
}

std::string warmUpOnMadeUpInputs(const Model& model, const Limits& limits) {
  std::string failure;
  std::vector<Sizes> remaining = sizesToTry(model.inputs());
  for (int round = 0; round < rounds; ++round) {
    for (const Sizes& sizes : std::exchange(remaining, {})) {
      try {
        Session session(model);
        runInTime(session, madeUpInputs(model.inputs(), sizes, limits), limits);
        remaining.push_back(sizes);
      } catch (const Error& error) {
        if (failure.empty()) failure = error.what();
        if (error.kind() == ErrorKind::Stopped) break;
      }
    }
  }
  model.awaitCompilation();
  return failure;
}

}  // namespace smalti::server
