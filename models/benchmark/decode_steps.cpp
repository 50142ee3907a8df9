// What a token of a decoder costs:
//
//     build/bin/smalti_decode_steps MODEL DEVICE FOLDER [THREADS]
//
// FOLDER has NAME.npy for each input of one step, its caches among them, and gets the step's
// logits. Prints JSON: that step replayed by the device's clock, each kernel's time alone, and the
// steps of a greedy loop from there by the host's clock.

#include <fmt/core.h>
#include <smalti/smalti.h>
#include <smalti/tools.h>

#include <algorithm>
#include <chrono>
#include <numeric>

namespace {

using smalti::Tensor;

constexpr int rounds = 15;
constexpr int runsInRound = 20;
constexpr int greedySteps = 64;

double secondsOf(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double medianOf(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

/// Where the largest is, of logits that are Float32s or Float16s and not all negative: as integers,
/// positive floats keep their order.
int64_t largestOf(const Tensor& logits) {
  const auto search = [&](const auto* bits) {
    return std::max_element(bits, bits + logits.elements()) - bits;
  };
  return logits.type() == smalti::ElementType::Float32
             ? search(static_cast<int32_t*>(logits.data()))
             : search(static_cast<int16_t*>(logits.data()));
}

/// The inputs of the step that follows.
void advance(const smalti::Model& model, std::vector<Tensor>& inputs, int64_t token) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::string& name = model.inputs()[i].name;
    if (name == "input_ids") inputs[i].set(0, static_cast<double>(token));
    if (name == "position_ids") inputs[i].set(0, inputs[i].at(0) + 1);
    if (name != "attention_mask") continue;
    inputs[i] = Tensor(inputs[i].type(), {1, inputs[i].elements() + 1});
    std::ranges::fill(inputs[i].as<int64_t>(), 1);
  }
}

std::string kernelsOf(const smalti::PlanReport& plan) {
  std::string text;
  for (const smalti::KernelReport& kernel : plan.kernels) {
    text +=
        fmt::format(R"({}["{}", "{}", {}, {}, {:.2f}])", text.empty() ? "" : ", ", kernel.program,
                    kernel.summary, kernel.blocks, kernel.stream, kernel.seconds * 1e6);
  }
  return text;
}

void measure(const std::filesystem::path& path, smalti::Options options,
             const std::filesystem::path& folder) {
  const bool optimum = std::filesystem::exists(folder / "past_key_values.0.key.npy");
  options.state = {{optimum ? "past_key_values.*" : "past.*", "present.*"}};
  const smalti::Model model = smalti::Model::load(path, options);
  smalti::Session session(model);
  const auto read = [&](const smalti::Port& port) {
    return Tensor::read(folder / (port.name + ".npy"));
  };
  for (const smalti::Port& port : model.states()) session.writeState(port.name, read(port));
  std::vector<Tensor> inputs, onDevice;
  for (const smalti::Port& port : model.inputs()) {
    const Tensor& input = inputs.emplace_back(read(port));
    model.copy(input, onDevice.emplace_back(model.allocate(input.type(), input.shape())));
  }

  smalti::Shape shape;
  const double compiling = secondsOf([&] { shape = session.outputShapes(inputs)[0]; });
  const smalti::ElementType type = model.outputs()[0].type;
  const std::vector<Tensor> left{model.allocate(type, shape)};
  const std::vector<Tensor> fetched{model.allocate(type, shape, smalti::Location::Pinned)};
  std::vector<double> replays(rounds);
  for (double& seconds : replays)
    seconds = smalti::timeRuns(session, onDevice, left, runsInRound) / runsInRound;
  model.copy(left[0], fetched[0]);
  fetched[0].write(folder / "logits.npy");
  const smalti::PlanReport plan = smalti::profile(session, onDevice, left);

  std::vector<double> steps(greedySteps);
  for (double& seconds : steps) {
    seconds = secondsOf([&] { session.run(inputs, fetched); });
    advance(model, inputs, largestOf(fetched[0]));
  }
  fmt::print(R"({{"device_ms": {:.4f}, "loop_ms": {:.4f}, "compile_s": {:.1f}, )"
             R"("weight_bytes": {}, "kernels": [{}]}})"
             "\n",
             medianOf(replays) * 1e3, medianOf(steps) * 1e3, compiling, plan.weightBytes,
             kernelsOf(plan));
}

}  // namespace

int main(int count, char** words) try {
  if (count != 4 && count != 5) {
    fmt::print(stderr, "usage: {} MODEL DEVICE FOLDER [THREADS]\n", words[0]);
    return 2;
  }
  measure(words[1], {.device = words[2], .threads = count == 5 ? std::stoi(words[4]) : 0},
          words[3]);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
