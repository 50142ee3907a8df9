#include "tests/engine/decoders/model_text.h"

#include <unistd.h>

#include <cmath>
#include <fstream>

#include "engine/devices/common/gpus.h"
#include "engine/devices/cpu/cpu_device.h"
#include "engine/support/text.h"
#include "ops/support/error.h"
#include "tests/codegen/emulator/emulated_device.h"

namespace smalti::internal::tests {

uint64_t ModelText::next() {
  seed_ = seed_ * 6364136223846793005U + 1442695040888963407U;
  return seed_ >> 32;
}

std::string ModelText::add(std::string_view type, const std::vector<int64_t>& shape,
                           std::string_view bytes) {
  std::string name = fmt::format("w{}", names_++);
  initializers_ +=
      fmt::format(R"({}{}{} {} = ["location": "data", "offset": "{}", "length": "{}"])",
                  initializers_.empty() ? "" : ",\n", type, engine::listOf(shape), name,
                  data_.size(), bytes.size());
  data_ += bytes;
  data_.resize(engine::alignUp(std::ssize(data_)));
  return name;
}

std::string ModelText::floats(const std::vector<int64_t>& shape, double centre, double radius,
                              ElementType type) {
  Tensor tensor(type, shape);
  for (int64_t position = 0, end = tensor.elements(); position < end; ++position)
    tensor.set(position, centre + radius * (static_cast<double>(next()) * 0x1p-31 - 1));
  return add(type == ElementType::Float32 ? "float" : nameOf(type), shape,
             {reinterpret_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.bytes())});
}

std::string ModelText::codes(std::string_view type, const std::vector<int64_t>& shape) {
  const int64_t count = Tensor(ElementType::UInt8, shape, nullptr).elements();
  std::string bytes(type.ends_with('4') ? (count + 1) / 2 : count, 0);
  for (char& byte : bytes) byte = static_cast<char>(next());
  return add(type, shape, bytes);
}

std::string ModelText::product(std::string_view x, int64_t depth, int64_t columns, int bits) {
  const double radius = std::sqrt(3.0 / static_cast<double>(depth));
  if (bits == 0) return node(fmt::format("MatMul({}, {})", x, floats({depth, columns}, 0, radius)));
  constexpr int64_t block = 32;
  const int64_t blocks = (depth + block - 1) / block;
  const std::string words = codes("uint8", {columns, blocks, block * bits / 8});
  const std::string scales = floats({columns * blocks}, 0, 2 * radius / (1 << (bits - 1)));
  return node(fmt::format(
      "com.microsoft.MatMulNBits<K = {}, N = {}, bits = {}, block_size = {}>({}, {}, {})", depth,
      columns, bits, block, x, words, scales));
}

std::string ModelText::node(std::string_view call) {
  std::string name = fmt::format("v{}", names_++);
  line(fmt::format("{} = {}", name, call));
  return name;
}

importers::OnnxModel ModelText::finish(std::string_view ports) const {
  namespace fs = std::filesystem;
  const fs::path folder = fs::temp_directory_path() / fmt::format("smalti-decoder-{}", getpid());
  fs::create_directories(folder);
  const std::shared_ptr<void> removal(nullptr, [&](void*) { fs::remove_all(folder); });
  std::ofstream(folder / "data", std::ios::binary) << data_;
  std::ofstream(folder / "model.onnxtxt") << fmt::format(
      R"(<ir_version: 11, opset_import: ["": 23, "com.microsoft": 1]> model {} <{}> {{ {} }})",
      ports, initializers_, body_);
  importers::OnnxModel model = importers::OnnxModel::fromFile(folder / "model.onnxtxt");
  model.toGraph();  // Maps the data while it is there
  return model;
}

const std::vector<Machine>& machines() {
  static const std::vector<Machine> all = [] {
    const auto emulated = [](int capability, int smCount) {
      return emulator::openEmulatedGpu(codegen::nvidiaTarget(capability, smCount));
    };
    // Many SMs make attention divide its keys.
    std::vector<Machine> found{{"cpu", engine::openCpu(3), ElementType::Float32},
                               {"sm90a_fp16", emulated(90, 12), ElementType::Float16},
                               {"sm80_fp32", emulated(80, 2), ElementType::Float32}};
    if (!engine::listCudaDevices().empty()) {
      found.push_back({"cuda_fp16", engine::openCuda(0), ElementType::Float16});
      found.push_back({"cuda_fp32", found.back().device, ElementType::Float32});
    }
    return found;
  }();
  return all;
}

}  // namespace smalti::internal::tests
