#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "smalti/tensor.h"

namespace smalti {

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

/// A run's inputs or outputs, in any order: `{{"input_ids", ids}, {"attention_mask", mask}}`.
class SMALTI_API NamedTensors {
 public:
  NamedTensors() = default;
  NamedTensors(std::initializer_list<NamedTensor> tensors) : tensors_(tensors) {}

  void add(std::string name, Tensor tensor) {
    tensors_.push_back({std::move(name), std::move(tensor)});
  }

  /// Throws unless it has that name.
  const Tensor& at(std::string_view name) const;
  Tensor& at(std::string_view name) { return const_cast<Tensor&>(std::as_const(*this).at(name)); }

  size_t size() const { return tensors_.size(); }
  auto begin() const { return tensors_.begin(); }
  auto end() const { return tensors_.end(); }

 private:
  std::vector<NamedTensor> tensors_;
};

}  // namespace smalti
