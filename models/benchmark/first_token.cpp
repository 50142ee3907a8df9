// How long a new process waits for a decoder's first token, beside the time to read its weights:
//
//     build/bin/smalti_first_token build MODEL.onnx ENGINE.smalti TARGET
//     build/bin/smalti_first_token start MODEL_OR_ENGINE DEVICE
//     build/bin/smalti_first_token read WEIGHTS DEVICE
//
// `start` also prints the greedy tokens, which must be the same from a model and from its engine.
// `read` puts a file on the device through pinned memory, on every core, and checks nothing. Both
// times include opening the device, which `read` also gives alone.

#include <fcntl.h>
#include <fmt/ranges.h>
#include <smalti/generation.h>
#include <smalti/saved.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <numeric>

namespace {

using smalti::ElementType;
using smalti::Location;
using smalti::Tensor;

double secondsSince(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void start(const std::string& path, const std::string& device) {
  const auto began = std::chrono::steady_clock::now();
  const auto warn = [](const std::string& text) { fmt::print("warning: {}\n", text); };
  auto generator = smalti::Generator::load(path, {.device = device, .onWarning = warn});
  const double loaded = secondsSince(began);
  std::vector<int32_t> prompt(128), tokens;
  std::iota(prompt.begin(), prompt.end(), 100);
  generator.submit({.prompt = prompt, .sampling = {.temperature = 0}, .maxTokens = 32});
  double first = 0;
  for (bool done = false; !done;) {
    for (const smalti::TokenEvent& event : generator.wait()) {
      if (!event.token) throw std::runtime_error(event.error);
      if (tokens.empty()) first = secondsSince(began);
      tokens.push_back(*event.token);
      done = event.finish.has_value();
    }
  }
  const double step = (secondsSince(began) - first) / static_cast<double>(tokens.size() - 1);
  fmt::print("loaded in {:.3f} s, first token at {:.3f} s, then {:.2f} ms each: {}\n", loaded,
             first, step * 1e3, fmt::join(tokens, " "));
}

void readOnto(const std::string& path, const std::string& name) {
  constexpr int64_t piece = 2 << 20;
  const auto began = std::chrono::steady_clock::now();
  const smalti::Device device(name);
  const double opened = secondsSince(began);
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(path));
  const Tensor whole = device.allocate(ElementType::UInt8, {bytes});
  const int file = open(path.c_str(), O_RDONLY);
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    const Tensor pinned = device.allocate(ElementType::UInt8, {piece}, Location::Pinned);
    for (int64_t at = next.fetch_add(piece); at < bytes; at = next.fetch_add(piece)) {
      const int64_t size = std::min(piece, bytes - at);
      if (pread(file, pinned.data(), size, at) != size) throw std::runtime_error("cannot read");
      device.copy(Tensor::borrow(ElementType::UInt8, {size}, pinned.data(), pinned.location()),
                  Tensor::borrow(ElementType::UInt8, {size}, static_cast<char*>(whole.data()) + at,
                                 whole.location()));
    }
  };
  std::vector<std::future<void>> threads(std::thread::hardware_concurrency());
  for (auto& thread : threads) thread = std::async(std::launch::async, work);
  for (auto& thread : threads) thread.get();
  fmt::print("opened in {:.3f} s, {:.1f} GB on it at {:.3f} s\n", opened, bytes / 1e9,
             secondsSince(began));
}

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> given(words + 1, words + count);
  if (given.size() == 4 && given[0] == "build") {
    smalti::buildEngine(given[1], given[2], {},
                        {.targets = {given[3]}, .generator = smalti::GeneratorOptions()});
  } else if (given.size() == 3 && (given[0] == "start" || given[0] == "read")) {
    (given[0] == "start" ? start : readOnto)(given[1], given[2]);
  } else {
    throw std::runtime_error("the usage is at the top of models/benchmark/first_token.cpp");
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
