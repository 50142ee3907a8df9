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

/// A segment assumes that sizes stay as they were, and that equal ones stay equal, until a run
/// shows otherwise. So these are typical sizes, halved along the odd axes and then along the even
/// ones: 128x64 and 64x128 for an image. Then come the ends of any ranges.
std::vector<Sizes> sizesToTry(const std::vector<Port>& ports) {
  const Sizes typical = typicalSizes(ports);
  std::vector<Sizes> all(4);
  for (const Port& port : ports) {
    for (size_t axis = 0; axis < port.shape.size(); ++axis) {
      const auto& [range, name] = port.shape[axis];
      if (name.empty()) continue;
      const int64_t size = typical.at(name), half = std::max(range.low, (size + 1) / 2);
      const int64_t first = all[0].emplace(name, axis % 2 == 1 ? half : size).first->second;
      all[1].emplace(name, axis % 2 == 0 ? half : size);
      all[2].emplace(name, range.high == Range::unlimited ? first : range.high);
      all[3].emplace(name, range.high == Range::unlimited ? first : range.low);
    }
  }
  std::vector<Sizes> distinct;
  for (const Sizes& sizes : all) {
    if (std::ranges::count(distinct, sizes) == 0) distinct.push_back(sizes);
  }
  return distinct;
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
  const std::vector<std::string> samples = findSamples(folder, model.inputs());
  for (int round = 0; round < rounds; ++round) {
    for (const std::string& sample : samples) {
      const std::vector<Tensor> inputs = readSample(sample, model.inputs(), {});
      try {
        runInTime(session, inputs, limits);
      } catch (const Error& error) {
        throw Error(error.kind(), fmt::format("{}: {}", sample, error.what()));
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
  return failure;
}

}  // namespace smalti::server
