// Smalti's side of the sweep, for many draws in one process, since starting CUDA takes longer than
// timing a draw:
//
//     build/bin/smalti_sweep_timer DEVICE THREADS FOLDER...
//
// Each folder has model.onnx, and NAME.npy for each input. The models are compiled side by side,
// and write their outputs as y.npy. Then each is timed alone, and gets a line of JSON.

#include <smalti/smalti.h>
#include <smalti/tools.h>

#include <algorithm>
#include <future>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>

namespace {

using namespace smalti;

class Draw {
 public:
  Draw(const std::filesystem::path& folder, const Options& options)
      : model_(Model::load(folder / "model.onnx", options)), session_(model_) {
    std::vector<Tensor> given;
    for (const Port& port : model_.inputs()) {
      const Tensor& input = given.emplace_back(Tensor::read(folder / (port.name + ".npy")));
      model_.copy(input, inputs_.emplace_back(model_.allocate(input.type(), input.shape())));
    }
    const Tensor result = session_.run(given).at(0);
    result.write(folder / "y.npy");
    outputs_ = {model_.allocate(result.type(), result.shape())};
  }

  nlohmann::json measure() {
    constexpr double seconds = 0.05;
    const double estimate = std::min(secondsOf(1), secondsOf(1));
    const int runs = static_cast<int>(std::clamp(seconds / 5 / estimate, 1.0, 20.0));
    std::vector<double> rounds(static_cast<size_t>(std::clamp(seconds / runs / estimate, 5., 99.)));
    for (double& round : rounds) round = secondsOf(runs) / runs;
    std::ranges::sort(rounds);

    nlohmann::json figures{{"ms", rounds[rounds.size() / 2] * 1e3}};
    for (const KernelReport& kernel : profile(session_, inputs_, outputs_).kernels) {
      figures["kernels"].push_back({{"program", kernel.program},
                                    {"us", kernel.seconds * 1e6},
                                    {"roofline_us", kernel.rooflineSeconds * 1e6}});
    }
    return figures;
  }

 private:
  double secondsOf(int runs) { return timeRuns(session_, inputs_, outputs_, runs); }

  Model model_;
  Session session_;
  std::vector<Tensor> inputs_, outputs_;
};

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  const Options options{.device = arguments.at(0), .threads = std::stoi(arguments.at(1))};
  std::vector<std::future<std::unique_ptr<Draw>>> draws;
  for (size_t i = 2; i < arguments.size(); ++i) {
    draws.push_back(std::async(std::launch::async,
                               [&, i] { return std::make_unique<Draw>(arguments[i], options); }));
  }
  for (const auto& draw : draws) draw.wait();
  for (auto& draw : draws) {
    nlohmann::json line;
    try {
      line = draw.get()->measure();
    } catch (const Error& error) {
      line = {{"failure", error.what()}};
    }
    std::cout << line << "\n" << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
