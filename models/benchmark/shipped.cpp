// An application that runs a saved engine. It is linked three times: with libsmalti, and with
// libsmalti-runtime shared and static.
//
//     build/bin/smalti_shipped_runtime ENGINE DEVICE THREADS FOLDER...
//
// Each folder is one request of a session, with NAME.npy for each input, and gets NAME.out.npy for
// each output. It prints the monotonic clock's seconds at the first answer, and its peak memory in
// bytes. An ENGINE of "-" is read from the standard input, into memory.

#include <smalti/smalti.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <sstream>

namespace {

int64_t peakBytes() {
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kibibytes;
  }
  return kibibytes * 1024;
}

std::filesystem::path fileOf(const std::filesystem::path& folder, const smalti::Port& port,
                             const char* ending) {
  std::string name = port.name + ending;
  std::ranges::replace(name, '/', '_');
  return folder / name;
}

smalti::Model load(const std::string& engine, const smalti::Options& options) {
  if (engine != "-") return smalti::Model::load(engine, options);
  std::ostringstream bytes;
  bytes << std::cin.rdbuf();
  return smalti::Model::fromBytes(std::as_bytes(std::span(bytes.view())), options);
}

}  // namespace

int main(int count, char** words) try {
  if (count < 5)
    throw std::runtime_error("the usage is at the top of models/benchmark/shipped.cpp");
  const auto warn = [](const std::string& text) { std::cerr << "warning: " << text << '\n'; };
  const smalti::Model model =
      load(words[1], {.device = words[2], .threads = std::stoi(words[3]), .onWarning = warn});
  smalti::Session session(model);
  std::chrono::duration<double> firstAnswer{};
  for (const std::filesystem::path folder : std::span(words + 4, words + count)) {
    std::vector<smalti::Tensor> inputs;
    for (const smalti::Port& port : model.inputs())
      inputs.push_back(smalti::Tensor::read(fileOf(folder, port, ".npy")));
    const std::vector<smalti::Tensor> outputs = session.run(inputs);
    if (firstAnswer.count() == 0) firstAnswer = std::chrono::steady_clock::now().time_since_epoch();
    for (size_t i = 0; i < outputs.size(); ++i)
      outputs[i].write(fileOf(folder, model.outputs()[i], ".out.npy"));
  }
  std::cout << std::fixed << firstAnswer.count() << ' ' << peakBytes() << ' ' << model.device()
            << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
