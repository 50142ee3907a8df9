#include "engine/devices/cuda/nvml.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <sstream>

namespace smalti::internal::engine::cuda {
namespace {

using Cards = std::vector<Card>;

/// nvml.h is in none of the packages that we build with, so each call gives its exact types.
template <class... Arguments>
bool call(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);  // Open for good
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  return function != nullptr &&
         reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

std::optional<Card> cardOf(void* handle) {
  constexpr unsigned longest = 96;
  std::array<char, longest + 1> name{}, uuid{};
  int major = 0, minor = 0;
  if (!call("nvmlDeviceGetName", handle, name.data(), longest) ||
      !call("nvmlDeviceGetUUID", handle, uuid.data(), longest) ||
      !call("nvmlDeviceGetCudaComputeCapability", handle, &major, &minor)) {
    return std::nullopt;
  }
  return Card{name.data(), uuid.data(), {major, minor}};
}

/// In the order of the PCI bus.
std::optional<Cards> allCards() {
  if (!call("nvmlInit_v2")) return std::nullopt;
  unsigned count = 0;
  bool complete = call("nvmlDeviceGetCount_v2", &count);
  Cards cards;
  for (unsigned index = 0; complete && index < count; ++index) {
    void* handle = nullptr;
    // The count includes those that this process may not open, which CUDA does not see.
    if (!call("nvmlDeviceGetHandleByIndex_v2", index, &handle)) continue;
    std::optional<Card> card = cardOf(handle);
    if (card) cards.push_back(std::move(*card));
    complete = card.has_value();
  }
  call("nvmlShutdown");
  return complete ? std::optional(cards) : std::nullopt;
}

Cards oneOfEachModel(const Cards& cards) {
  Cards models;
  for (const Card& card : cards) {
    if (std::ranges::count(models, card.name, &Card::name) == 0) models.push_back(card);
  }
  return models;
}

Cards cardsNumbered(size_t index, const Cards& cards) {
  if (index >= cards.size()) return {};
  const char* order = std::getenv("CUDA_DEVICE_ORDER");
  const bool byBus = order != nullptr && std::string_view(order) == "PCI_BUS_ID";
  return byBus ? Cards{cards[index]} : oneOfEachModel(cards);
}

/// What an entry of CUDA_VISIBLE_DEVICES may be; none if it is invalid.
Cards cardsNamed(const std::string& entry, const Cards& cards) {
  if (entry.starts_with("MIG-")) return oneOfEachModel(cards);
  if (entry.starts_with("GPU-")) {
    Cards named = cards;
    std::erase_if(named, [&](const Card& card) { return !card.uuid.starts_with(entry); });
    return named.size() == 1 ? named : Cards();
  }
  size_t index = cards.size();
  std::from_chars(entry.data(), entry.data() + entry.size(), index);
  return cardsNumbered(index, cards);
}

}  // namespace

std::optional<std::vector<Cards>> visibleCards() {
  const std::optional<Cards> cards = allCards();
  if (!cards) return std::nullopt;
  std::vector<Cards> visible;
  if (const char* list = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream entries(list);
    for (std::string entry; std::getline(entries >> std::ws, entry, ',');) {
      Cards named = cardsNamed(entry, *cards);
      if (named.empty()) break;  // CUDA ignores the rest too
      visible.push_back(std::move(named));
    }
  } else {
    for (size_t index = 0; index < cards->size(); ++index)
      visible.push_back(cardsNumbered(index, *cards));
  }
  return visible;
}

}  // namespace smalti::internal::engine::cuda
