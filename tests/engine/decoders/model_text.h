#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/devices/common/device.h"
#include "importers/onnx/onnx_import.h"

namespace smalti::internal::tests {

/// A model in ONNX's text syntax whose weights are real initializers, too large to spell out.
class ModelText {
 public:
  /// Each gives the name of a new initializer, of seeded values.
  std::string floats(const std::vector<int64_t>& shape, double centre, double radius,
                     ops::ElementType type = ops::ElementType::Float32);
  /// `type` is uint8, int8, uint4 or int4, and every code is as likely.
  std::string codes(std::string_view type, const std::vector<int64_t>& shape);

  /// A product of `x` with new weights that keep it near unit size: a MatMul, or with `bits` a
  /// MatMulNBits.
  std::string product(std::string_view x, int64_t depth, int64_t columns, int bits = 0);

  /// Appends `NAME = call` and gives the new name.
  std::string node(std::string_view call);
  void line(std::string_view text) { body_ += std::string(text) + "\n"; }

  /// `ports` is "(inputs) => (outputs)".
  importers::OnnxModel finish(std::string_view ports) const;

 private:
  std::string add(std::string_view type, const std::vector<int64_t>& shape, std::string_view bytes);
  uint64_t next();

  std::string initializers_;
  std::string body_;
  std::string data_;
  int names_ = 0;
  uint64_t seed_ = 1;
};

struct Machine {
  std::string name;
  std::shared_ptr<const engine::Device> device;
  ops::ElementType precision;
};

/// The CPU, emulated GPUs, and the first NVIDIA GPU if there is one.
const std::vector<Machine>& machines();

}  // namespace smalti::internal::tests
