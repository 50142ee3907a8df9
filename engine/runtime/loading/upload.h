#pragma once

#include "engine/devices/common/device.h"
#include "engine/runtime/loading/store.h"

namespace smalti::internal::engine {

struct Upload {
  Store::Unread source;
  std::byte* destination;  ///< On the device
};

/// Copies them to a GPU on every core, and says of each whether what arrived is right.
std::vector<bool> upload(std::span<const Upload> uploads, const Device& device);

}  // namespace smalti::internal::engine
