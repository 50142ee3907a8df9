#pragma once

// Generates tokens from a language model, for many requests at once.
//
//   smalti::Generator generator = smalti::Generator::load("model.onnx");
//   generator.submit({.prompt = {1, 5, 7}, .maxTokens = 20});
//   for (bool done = false; !done;) {
//     for (const smalti::TokenEvent& event : generator.wait()) done = event.finish.has_value();
//   }

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "smalti/error.h"
#include "smalti/model.h"

namespace smalti {

struct GeneratorOptions {
  /// The most tokens in one sequence, prompt included. Zero takes the length of the model's table
  /// of positions, or 2,048 if it has none. More than that table holds is refused.
  int64_t contextLength = 0;
  /// The tokens that the KV cache holds for all sequences together, at least `contextLength`. Zero
  /// takes the larger of that and 16,384.
  int64_t cacheTokens = 0;
  /// The tokens in one page of the KV cache: a power of two, up to 256.
  int pageTokens = 16;
  /// The most sequences that run at once. The rest wait.
  int maxSequences = 64;
  /// The most tokens in one step. A longer prompt is prefilled in chunks.
  int maxStepTokens = 512;
  /// The most requests beyond `maxSequences` that may be unfinished before `submit` refuses more.
  int maxWaiting = 1024;
  /// Whether prompts that start alike share the pages of the KV cache that hold that start.
  bool prefixCaching = true;
  /// Whether the KV cache holds 8-bit floats, float8e4m3fn, which round each key and value by up to
  /// 6% and saturate at 448.
  bool fp8Cache = false;
};

/// How a token is chosen from the logits. The steps apply in this order: the mask, the penalties,
/// the temperature, top-k, top-p, min-p.
struct Sampling {
  /// Zero takes the likeliest token, and the lowest of equals.
  float temperature = 1;
  /// Keeps this many of the likeliest tokens. Zero keeps all.
  int topK = 0;
  /// Keeps the fewest likeliest tokens whose probabilities add up to this. Above 0, and at most 1.
  float topP = 1;
  /// Drops tokens whose probability is under this fraction of the likeliest one's.
  float minP = 0;
  /// Divides the positive logits, and multiplies the negative ones, of the tokens that are in the
  /// prompt or have been generated.
  float repetitionPenalty = 1;
  /// Subtracted from a token's logit if it has been generated, and for each time that it has.
  float presencePenalty = 0;
  float frequencyPenalty = 0;
  /// The same seed and logits give the same tokens. Without one, each request gets its own.
  std::optional<uint64_t> seed;
};

struct GenerationRequest {
  std::vector<int32_t> prompt;
  Sampling sampling;
  /// The most tokens to generate. A sequence also ends when it fills the context.
  int64_t maxTokens = Range::unlimited;
  /// Generating one of these ends the sequence. That token is reported too.
  std::vector<int32_t> stopTokens;
  /// If set, each event has its token's log-probability and this many of the likeliest tokens, up
  /// to 20.
  std::optional<int> logprobs;
  /// Each of its tokens, the first included, waits for a call of Generator::setMask. The other
  /// requests go on meanwhile.
  bool masked = false;
};

enum class RequestId : uint64_t {};

enum class FinishReason { Stop, Length, Cancelled, Error };

struct TokenLogprob {
  int32_t token;
  float logprob;
};

/// A request's events come in order, and exactly its last one has `finish`.
struct TokenEvent {
  RequestId request;
  /// Absent only if the request was cancelled or failed.
  std::optional<int32_t> token;
  /// Of the model's own distribution, before any step of Sampling.
  std::optional<float> logprob;
  /// The likeliest first.
  std::vector<TokenLogprob> topLogprobs;
  std::optional<FinishReason> finish;
  /// For FinishReason::Error.
  std::string error;
};

struct GeneratorStatistics {
  int64_t running = 0;
  int64_t waiting = 0;
  /// Those that running sequences hold. A page that is only kept for its prefix counts as free.
  int64_t pagesUsed = 0;
  int64_t pagesTotal = 0;

  // Totals since loading.
  int64_t steps = 0;
  int64_t promptTokens = 0;     ///< Of the requests that have started to run
  int64_t prefixHitTokens = 0;  ///< Those of `promptTokens` that were already in the KV cache
  int64_t generatedTokens = 0;
  int64_t preemptions = 0;
};

/// The prompt leaves no room in the context for a token.
class SMALTI_API PromptTooLong : public Error {
 public:
  explicit PromptTooLong(const std::string& message) : Error(ErrorKind::InvalidInput, message) {}
};

/// Too many requests are waiting. The same one may be accepted later.
class SMALTI_API Overloaded : public Error {
 public:
  explicit Overloaded(const std::string& message) : Error(ErrorKind::Unsupported, message) {}
};

/// A decoder, its KV cache, and a thread that runs it. Any number of threads may use it at once.
class SMALTI_API Generator {
 public:
  /// `path` is an ONNX decoder with past keys and values among its inputs. All its code is compiled
  /// now. The device "auto" is the first GPU if there is one. Of `options`, those about a session's
  /// inputs are refused: `shapes`, `state`, `samples`, `tune` and `mostRunBytes`.
  static Generator load(const std::filesystem::path& path, const Options& options = {},
                        const GeneratorOptions& limits = {});
  Generator(Generator&&) noexcept;
  Generator& operator=(Generator&&) noexcept;
  /// Closes it.
  ~Generator();

  int64_t contextLength() const;
  /// The number of logits, which may be more than the tokenizer has tokens.
  int64_t vocabularySize() const;
  /// Such as "cpu" or "cuda:0".
  std::string device() const;
  /// Why the GPU can run nothing more in this process; empty while it can.
  std::string deviceFailure() const;
  GeneratorStatistics statistics() const;

  /// Returns at once. Throws PromptTooLong, Overloaded, or Error for any other fault in `request`.
  RequestId submit(GenerationRequest request);

  /// Takes the events of all requests, once there are any. Returns none if `timeout` passes first,
  /// or if the generator is closed and has no more.
  std::vector<TokenEvent> wait(std::optional<std::chrono::nanoseconds> timeout = std::nullopt);

  /// Ends a request and frees its pages. Does nothing to one that has finished.
  void cancel(RequestId request);

  /// Gives a masked request the tokens that its next one may be: token t is allowed if bit t % 32
  /// of word t / 32 is set. Tokens beyond the last word are not. Call it after `submit`, and after
  /// each event without `finish`. Does nothing to a request that has finished.
  void setMask(RequestId request, std::span<const uint32_t> mask);

  /// Cancels every request, wakes `wait`, and frees the weights and the pages. After it, `submit`
  /// throws.
  void close();

 private:
  struct State;
  explicit Generator(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace smalti
