// Smalti's side of the CPU benchmark, which cpu_engines.py drives:
//
//     build/bin/smalti_timer MODEL THREADS PRECISION FOLDER [NAME FILE]...
//
// Loads the model with its shapes pinned to the inputs', runs it once and prints "ready". It writes
// the outputs to FOLDER. Then, for each number of seconds that it reads, it runs the model for that
// long and prints the median seconds of a run.

#include <fmt/core.h>
#include <smalti/smalti.h>

#include <algorithm>
#include <chrono>
#include <iostream>

namespace {

using Clock = std::chrono::steady_clock;

double secondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double medianRun(smalti::Session& session, const std::vector<smalti::Tensor>& inputs,
                 double seconds) {
  std::vector<double> runs;
  for (const auto first = Clock::now(); runs.empty() || secondsSince(first) < seconds;) {
    const auto start = Clock::now();
    session.run(inputs);
    runs.push_back(secondsSince(start));
  }
  std::sort(runs.begin(), runs.end());
  return runs[(runs.size() - 1) / 2];
}

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  smalti::Options options{.device = "cpu", .threads = std::stoi(arguments.at(1))};
  if (arguments.at(2) == "bf16") options.precision = smalti::Precision::BFloat16;
  std::map<std::string, smalti::Tensor> given;
  for (size_t i = 4; i + 1 < arguments.size(); i += 2) {
    const smalti::Tensor tensor = smalti::Tensor::read(arguments[i + 1]);
    options.shapes[arguments[i]].assign(tensor.shape().begin(), tensor.shape().end());
    given.emplace(arguments[i], tensor);
  }
  const smalti::Model model = smalti::Model::load(arguments[0], options);
  std::vector<smalti::Tensor> inputs;
  for (const smalti::Port& port : model.inputs()) inputs.push_back(given.at(port.name));
  smalti::Session session(model);
  {
    const std::vector<smalti::Tensor> outputs = session.run(inputs);
    std::cout << "ready\n" << std::flush;
    for (size_t i = 0; i < outputs.size(); ++i) {
      outputs[i].write(fmt::format("{}/{}.npy", arguments.at(3), i));
    }
  }
  for (double seconds = 0; std::cin >> seconds;) {
    std::cout << medianRun(session, inputs, seconds) << "\n" << std::flush;
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
