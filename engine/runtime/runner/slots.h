#pragma once

#include "engine/runtime/code/model_code.h"

namespace smalti::internal::engine {

/// What the script's slots hold during a run. An input stays the caller's tensor, and costs
/// nothing, until a graph or the host wants it.
class Slots final : public Operands {
 public:
  Slots(const ModelCode& model, Flights& flights, Workspace& workspace);

  /// `others` are the inputs that are sequences or optionals, in order.
  void begin(TensorViews inputs, const Contents& others);
  void clear() { contents_.clear(); }

  std::optional<TensorView> viewOf(SlotId slot) const override {
    if (isCallers(slot)) return inputs_[slot];
    const Datum* datum = contents_.empty() ? nullptr : std::get_if<Datum>(&contents_[slot]);
    if (datum == nullptr) return std::nullopt;
    return engine::viewOf(datum->tensor, datum->onDevice);
  }
  SlotTensor elementsOf(SlotId slot) override;
  Provenance provenanceOf(SlotId slot) const override;

  const Content& read(SlotId slot);
  Content take(SlotId slot);
  void write(SlotId slot, Content content);
  /// The one integer or condition in a slot.
  int64_t integerOf(SlotId slot);
  /// Where kernels can read a tensor. `held` keeps any copy that was made for that.
  std::byte* placeOf(SlotId slot, Sequence& held);

 private:
  bool isCallers(SlotId slot) const {
    return slot >= 0 && slot < std::ssize(inputs_) && outline_.inputs[slot].isTensor() &&
           (contents_.empty() || std::holds_alternative<std::monostate>(contents_[slot]));
  }
  /// Whether the host may read it at once, since no queued work can be writing it.
  bool isSettled(const TensorView& input) const;
  std::byte* placeOfInput(SlotId slot);

  const ModelCode& model_;
  const ModelOutline& outline_;
  Flights& flights_;
  Workspace& workspace_;
  TensorViews inputs_;
  std::vector<std::byte*> places_;  ///< Of the inputs, once they are on their way to the device
  bool hasPlaces_ = false;
  Contents contents_;  ///< Empty until a slot is written
};

/// Throws unless `content` is what the port declares, its shape aside.
void checkKind(const Declaration& declared, const Content& content);

/// Runs `action`, and names the port in any Error. `role` is "input" or "output".
template <class Action>
void atPort(std::string_view role, const Declaration& port, const Action& action) try {
  action();
} catch (const Error&) {
  inContext(fmt::format("{} \"{}\"", role, port.name), [] { throw; });
}

}  // namespace smalti::internal::engine
