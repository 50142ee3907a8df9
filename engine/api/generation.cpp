#include "smalti/generation.h"

#include "engine/api/bridge.h"
#include "engine/generation/checks.h"
#include "engine/generation/generation_loop.h"

namespace smalti {

using namespace detail;

namespace {

void checkSuitsGenerator(const Options& options) {
  const std::pair<const char*, bool> unused[] = {
      {"shapes", !options.shapes.empty()},
      {"state", !options.state.empty()},
      {"tune", options.tune},
      {"samples", !options.samples.empty()},
      {"mostRunBytes", options.mostRunBytes != Range::unlimited}};
  for (const auto& [name, given] : unused) {
    if (given) ops::unsupported("a generator does not take Options::{}", name);
  }
}

engine::DecoderRunner runnerFor(const std::filesystem::path& path, const Options& options,
                                std::shared_ptr<const engine::Device> device,
                                const GeneratorOptions& limits) try {
  if (engine::hasEnding(path.native(), ".smalti"))
    ops::unsupported("a generator takes an ONNX model, and not a saved engine");
  engine::Source source = sourceOf(path, options, std::move(device));
  widen(source, options);
  return {std::move(source.model), source.device, source.settings, limits};
} catch (...) {
  rethrowPublicly(path);
}

/// Gives what `work` does, or its error as the API's.
template <class Work>
auto publicly(const Work& work) try {
  return work();
} catch (...) {
  rethrowPublicly();
}

}  // namespace

struct __attribute__((visibility("hidden"))) Generator::State {
  struct Leaver {
    void operator()(engine::GenerationLoop* loop) const {
      if (loop->isInItsProcess()) delete loop;
    }
  };
  std::unique_ptr<engine::GenerationLoop, Leaver> loop;
};

Generator::Generator(std::unique_ptr<State> state) : state_(std::move(state)) {}
Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

Generator Generator::load(const std::filesystem::path& path, const Options& options,
                          const GeneratorOptions& limits) try {
  const ops::ForkDelay delay;
  // The options first: what is wrong with them is not the file's fault.
  checkSuitsGenerator(options);
  engine::checkLimits(limits);
  auto device = deviceOf(options);
  engine::checkSettings(settingsOf(options), device->target());
  auto state = std::make_unique<State>();
  state->loop.reset(
      new engine::GenerationLoop(runnerFor(path, options, std::move(device), limits)));
  return Generator(std::move(state));
} catch (...) {
  rethrowPublicly();
}

int64_t Generator::contextLength() const { return state_->loop->runner().limits().contextLength; }
int64_t Generator::vocabularySize() const { return state_->loop->runner().vocabularySize(); }
std::string Generator::device() const { return state_->loop->runner().device().name(); }
std::string Generator::deviceFailure() const { return state_->loop->runner().device().failure(); }

GeneratorStatistics Generator::statistics() const {
  return publicly([&] { return state_->loop->statistics(); });
}

RequestId Generator::submit(GenerationRequest request) {
  return publicly([&] { return state_->loop->submit(std::move(request)); });
}

std::vector<TokenEvent> Generator::wait(std::optional<std::chrono::nanoseconds> timeout) {
  return publicly([&] { return state_->loop->wait(timeout); });
}

void Generator::cancel(RequestId request) {
  publicly([&] { state_->loop->cancel(request); });
}

void Generator::setMask(RequestId request, std::span<const uint32_t> mask) {
  publicly([&] { state_->loop->setMask(request, mask); });
}

void Generator::close() {
  publicly([&] { state_->loop->close(); });
}

}  // namespace smalti
