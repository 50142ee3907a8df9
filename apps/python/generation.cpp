#include "generation.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <smalti/generation.h>

#include <algorithm>
#include <cmath>

#include "arguments.h"
#include "call_progress.h"
#include "gil.h"

namespace smalti::python {
namespace {

template <class Number>
Number numberOf(nb::handle object, const std::string& role) {
  Number number{};
  if (nb::try_cast(object, number)) return number;
  const std::string kind = std::is_integral_v<Number>
                               ? "an integer of " + std::to_string(8 * sizeof(Number)) + " bits"
                               : "a number";
  throw Error(ErrorKind::InvalidInput,
              role + " is " + nb::repr(object).c_str() + ", and must be " + kind);
}

/// Reads the entry of a dict that has its name.
template <class Number>
void take(Number& number, const nb::dict& given, const char* name) {
  number = numberOf<Number>(given[name], name);
}

template <class Number>
void take(std::optional<Number>& number, const nb::dict& given, const char* name) {
  if (!given[name].is_none()) take(number.emplace(), given, name);
}

std::vector<int32_t> tokensOf(nb::handle tokens, const std::string& role) {
  std::vector<int32_t> numbers;
  for (const nb::handle token : tokens) numbers.push_back(numberOf<int32_t>(token, role));
  return numbers;
}

Generator load(const std::filesystem::path& path, const std::string& device,
               const std::string& precision, int threads, const nb::dict& given, bool prefixCaching,
               bool showsProgress) {
  GeneratorOptions limits = generatorSizesOf(given);
  take(limits.maxWaiting, given, "max_waiting");
  limits.prefixCaching = prefixCaching;
  Options options = optionsOf(device, precision, threads, {});
  const CallProgress progress(options, showsProgress);
  const WithoutGil release;
  return Generator::load(path, options, limits);
}

uint64_t submit(Generator& generator, nb::handle prompt, nb::handle stopTokens,
                const nb::dict& given, bool masked) {
  GenerationRequest request{.prompt = tokensOf(prompt, "a token of the prompt"),
                            .stopTokens = tokensOf(stopTokens, "a stop token"),
                            .masked = masked};
  if (!given["max_tokens"].is_none()) take(request.maxTokens, given, "max_tokens");
  take(request.logprobs, given, "logprobs");
  Sampling& sampling = request.sampling;
  take(sampling.temperature, given, "temperature");
  take(sampling.topK, given, "top_k");
  take(sampling.topP, given, "top_p");
  take(sampling.minP, given, "min_p");
  take(sampling.repetitionPenalty, given, "repetition_penalty");
  take(sampling.presencePenalty, given, "presence_penalty");
  take(sampling.frequencyPenalty, given, "frequency_penalty");
  take(sampling.seed, given, "seed");
  return static_cast<uint64_t>(generator.submit(std::move(request)));
}

nb::tuple describe(const TokenEvent& event) {
  constexpr const char* reasons[] = {"stop", "length", "cancelled", "error"};
  nb::list top;
  for (const auto& [token, logprob] : event.topLogprobs) top.append(nb::make_tuple(token, logprob));
  return nb::make_tuple(
      static_cast<uint64_t>(event.request), event.token, event.logprob, top,
      event.finish ? textOf(reasons[static_cast<int>(*event.finish)]) : nb::none(),
      event.finish == FinishReason::Error ? textOf(event.error) : nb::none());
}

/// In short waits, between which Python handles its signals, such as Ctrl-C's.
nb::list wait(Generator& generator, std::optional<double> timeout) {
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  constexpr Seconds longestWait(0.05);
  if (std::isnan(timeout.value_or(0))) throw Error(ErrorKind::InvalidInput, "the timeout is NaN");
  const auto end = Clock::now() + Seconds(std::max(timeout.value_or(INFINITY), 0.0));
  std::vector<TokenEvent> events;
  for (bool isOver = false; !isOver;) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    const WithoutGil release;
    const auto start = Clock::now();
    const auto wait =
        std::chrono::ceil<Clock::duration>(std::min<Seconds>(end - start, longestWait));
    events = generator.wait(wait);
    // Only a generator that is closed returns early with nothing.
    isOver = !events.empty() || Clock::now() < start + wait || Clock::now() >= end;
  }
  nb::list described;
  for (const TokenEvent& event : events) described.append(describe(event));
  return described;
}

void setMask(Generator& generator, uint64_t request, const nb::bytes& bytes) {
  if (bytes.size() % sizeof(uint32_t) != 0)
    throw Error(ErrorKind::InvalidInput, "a token mask is not a whole number of 32-bit words");
  std::vector<uint32_t> words(bytes.size() / sizeof(uint32_t));
  std::copy_n(bytes.c_str(), bytes.size(), reinterpret_cast<char*>(words.data()));
  generator.setMask(RequestId{request}, words);
}

nb::tuple statisticsOf(const Generator& generator) {
  const GeneratorStatistics it = generator.statistics();
  return nb::make_tuple(it.running, it.waiting, it.pagesUsed, it.pagesTotal, it.steps,
                        it.promptTokens, it.prefixHitTokens, it.generatedTokens, it.preemptions);
}

}  // namespace

GeneratorOptions generatorSizesOf(const nb::dict& given) {
  GeneratorOptions sizes;
  const auto takeIfGiven = [&](auto& size, const char* name) {
    if (given.contains(name)) take(size, given, name);
  };
  takeIfGiven(sizes.contextLength, "context_length");
  takeIfGiven(sizes.cacheTokens, "cache_tokens");
  takeIfGiven(sizes.pageTokens, "page_tokens");
  takeIfGiven(sizes.maxSequences, "max_sequences");
  takeIfGiven(sizes.maxStepTokens, "max_step_tokens");
  if (given.contains("fp8_cache"))
    sizes.fp8Cache = static_cast<bool>(nb::bool_(given["fp8_cache"]));
  return sizes;
}

void defineGenerator(nb::module_& module) {
  nb::class_<Generator>(module, "Generator")
      .def_static("load", load)
      .def("context_length", &Generator::contextLength)
      .def("vocabulary_size", &Generator::vocabularySize)
      .def("device", &Generator::device)
      .def("device_failure", &Generator::deviceFailure, nb::call_guard<WithoutGil>())
      .def("statistics", statisticsOf)
      .def("submit", submit)
      .def("wait", wait, nb::arg().none())
      .def("cancel", [](Generator& it, uint64_t request) { it.cancel(RequestId{request}); })
      .def("set_mask", setMask)
      .def("close", &Generator::close, nb::call_guard<WithoutGil>());
}

}  // namespace smalti::python
