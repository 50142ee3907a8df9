#include "smalti/generation.h"

#include <charconv>

#include "engine/api/full/compiling.h"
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

/// Calls `visit(name, member)` for each size that an engine keeps.
void forEachSaved(const auto& visit) {
  visit("contextLength", &GeneratorOptions::contextLength);
  visit("cacheTokens", &GeneratorOptions::cacheTokens);
  visit("pageTokens", &GeneratorOptions::pageTokens);
  visit("maxSequences", &GeneratorOptions::maxSequences);
  visit("maxStepTokens", &GeneratorOptions::maxStepTokens);
  visit("fp8Cache", &GeneratorOptions::fp8Cache);
}

/// Those that the caller left at their defaults become a saved engine's.
GeneratorOptions withSaved(GeneratorOptions limits, const engine::Source& source) {
  forEachSaved([&]<class Number>(const char* name, Number GeneratorOptions::* member) {
    const auto saved = source.generator.find(name);
    if (saved == source.generator.end() || limits.*member != GeneratorOptions().*member) return;
    const std::string& text = saved->second;
    int64_t number = 0;
    if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc())
      ops::invalidInput("the saved engine's {} is not a number", name);
    limits.*member = static_cast<Number>(number);
  });
  return limits;
}

engine::DecoderRunner runnerFor(const std::filesystem::path& path, const Options& options,
                                std::shared_ptr<const engine::Device> device,
                                const GeneratorOptions& limits) try {
  engine::Source source = sourceOf(path, options, std::move(device));
  widen(source, options);
  engine::warnOfMissingCode(source);
  engine::DecoderRunner runner(std::exchange(source.model, {}), source.device, source.settings,
                               withSaved(limits, source));
  engine::finishReading(source);
  return runner;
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

std::map<std::string, std::string> detail::textsOf(const GeneratorOptions& limits) {
  engine::checkLimits(limits);
  std::map<std::string, std::string> texts;
  forEachSaved([&](const char* name, auto member) {
    texts[name] = std::to_string(static_cast<int64_t>(limits.*member));
  });
  return texts;
}

void detail::compileGeneratorForEngine(engine::Source source, const Options& options) {
  checkSuitsGenerator(options);
  const engine::DecoderRunner runner(std::exchange(source.model, {}), source.device,
                                     source.settings, withSaved({}, source));
}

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
  const ops::ThreadLimit limit(options.threads);
  // The options first: what is wrong with them is not the file's fault.
  checkSuitsGenerator(options);
  engine::checkLimits(limits);
  auto device = checkedSetupOf(options).device;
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
