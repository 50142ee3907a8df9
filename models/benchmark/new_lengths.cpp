// What it costs a text model to meet 200 different sequence lengths on the CPU:
//
//     build/bin/smalti_new_lengths MODEL
//
// Prints JSON: the rounds of compilation, the heap in use after 100 lengths and after all, and the
// median of how much longer the first run at a length takes than the second.

#include <fmt/core.h>
#include <malloc.h>
#include <smalti/smalti.h>

#include <algorithm>
#include <chrono>

namespace {

constexpr int longest = 200;

/// The first half has both the shortest and the longest, so the second needs no new code or arena.
std::vector<int> lengthsInOrder() {
  std::vector<int> lengths(longest);
  constexpr int stride = 77;  // Coprime with `longest`, so that each length comes once
  for (int i = 0; i < longest; ++i) lengths[i] = i * stride % longest + 1;
  std::stable_partition(lengths.begin(), lengths.end(),
                        [](int length) { return length <= 16 || length == longest; });
  return lengths;
}

size_t heapBytes() {
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

/// Ones are valid as tokens, as a mask and as token types.
std::vector<smalti::Tensor> onesFor(const smalti::Model& model, int length) {
  std::vector<smalti::Tensor> inputs;
  for (const smalti::Port& port : model.inputs()) {
    smalti::Tensor& input = inputs.emplace_back(port.type, smalti::Shape{1, length});
    for (int i = 0; i < length; ++i) input.set(i, 1);
  }
  return inputs;
}

double millisecondsOf(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

void measure(const char* path) {
  int rounds = 0;
  smalti::Options options;
  options.device = "cpu";
  options.threads = 1;
  options.onProgress = [&](const std::string&, int done, int total) { rounds += done == total; };
  const smalti::Model model = smalti::Model::load(path, options);
  smalti::Session session(model);

  std::vector<double> added;
  added.reserve(longest);
  size_t halfwayBytes = 0;
  for (const int length : lengthsInOrder()) {
    const std::vector<smalti::Tensor> inputs = onesFor(model, length);
    std::vector<smalti::Shape> shapes;
    const double planning = millisecondsOf([&] { shapes = session.outputShapes(inputs); });
    std::vector<smalti::Tensor> outputs;
    outputs.reserve(shapes.size());
    for (size_t i = 0; i < shapes.size(); ++i) {
      outputs.emplace_back(model.outputs()[i].type, shapes[i]);
    }
    const auto run = [&] { session.run(inputs, outputs); };
    const double first = millisecondsOf(run);
    added.push_back(planning + first - millisecondsOf(run));
    outputs.clear();
    if (added.size() == longest / 2) halfwayBytes = heapBytes();
  }
  std::sort(added.begin(), added.end());
  fmt::print(R"({{"rounds": {}, "halfway_bytes": {}, "final_bytes": {}, "added_ms": {:.3f}}}{})",
             rounds, halfwayBytes, heapBytes(), added[longest / 2], '\n');
}

}  // namespace

int main(int count, char** arguments) {
  try {
    if (count != 2) throw std::invalid_argument("usage: smalti_new_lengths MODEL");
    measure(arguments[1]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
