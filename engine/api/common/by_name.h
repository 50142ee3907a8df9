#pragma once

#include "smalti/model.h"
#include "smalti/named_tensors.h"

namespace smalti::detail {

/// Sets `arranged` to the tensors in the order of `ports`, which are the model's inputs or outputs,
/// and throws unless each port has exactly one. It allocates only if `arranged` must grow.
void arrange(const NamedTensors& given, const Model& model, const std::vector<Port>& ports,
             std::vector<Tensor>& arranged);

/// The same for the time of one call, after which `room` lets go of the tensors.
class InOrder {
 public:
  InOrder(const NamedTensors& given, const Model& model, const std::vector<Port>& ports,
          std::vector<Tensor>& room)
      : room_(room) {
    arrange(given, model, ports, room);
  }
  ~InOrder() { room_.clear(); }
  InOrder(const InOrder&) = delete;

  operator const std::vector<Tensor>&() const { return room_; }

 private:
  std::vector<Tensor>& room_;
};

NamedTensors withNames(const std::vector<Tensor>& tensors, const std::vector<Port>& ports);

}  // namespace smalti::detail
