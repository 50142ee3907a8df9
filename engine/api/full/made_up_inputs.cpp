#include "engine/api/full/made_up_inputs.h"

#include <algorithm>
#include <random>

#include "engine/support/stop.h"

namespace smalti::detail {

using Sample = std::vector<Tensor>;

bool isLimited(const Port& port) {
  return port.ranked && !port.sequence && !port.optional &&
         std::ranges::none_of(port.shape,
                              [](auto& it) { return it.sizes.high == Range::unlimited; });
}

void requireValue(const engine::LoadedModel& model, engine::SlotId input) {
  ops::invalidInput(
      "no code can be saved, since the value of input \"{}\" decides a shape or a branch: give it "
      "with --pin, or give --samples",
      model.outline().inputs[input].name);
}

std::vector<Sample> madeUpSamples(const std::vector<Port>& ports) {
  std::vector<Sample> samples;
  for (const int64_t spacing : {1, 0, -1}) {
    for (const bool isZero : {false, true}) {
      std::map<std::string, int64_t> sizes;
      const auto sizeOf = [&](const Dimension& it) {
        const auto [low, high] = it.sizes;
        const int64_t size = spacing < 0 ? low : std::max(low, high - spacing * std::ssize(sizes));
        return it.name.empty() ? low : sizes.emplace(it.name, size).first->second;
      };
      Sample& sample = samples.emplace_back();
      for (const Port& port : ports) {
        Tensor& tensor = sample.emplace_back(port.type, ops::mapped(port.shape, sizeOf));
        if (isZero || port.type == ElementType::String) continue;
        std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): a build is repeatable
        const bool isReal = ops::isFloat(toEngine(port.type));
        for (int64_t i = 0; i < tensor.elements(); ++i)
          tensor.set(i, isReal ? std::generate_canonical<float, 24>(random) : 1);
      }
    }
  }
  return samples;
}

void MadeUpTrials::attempt(const std::function<void()>& work) try {
  work();
  hasSucceeded_ = true;
} catch (const ops::Error& error) {
  if (error.kind() == ops::ErrorKind::Internal) throw;
  failure_ = error.what();
} catch (const engine::Stopped& stop) {
  failure_ = stop.what();
}

void MadeUpTrials::report(const Options& options) const {
  if (failure_.empty()) return;
  const std::string text =
      fmt::format("give --samples, since {} be saved from made-up inputs: {}",
                  hasSucceeded_ ? "some code could not" : "no code can", failure_);
  if (!hasSucceeded_) ops::invalidInput("{}", text);
  settingsOf(options).warn(text);
}

}  // namespace smalti::detail
