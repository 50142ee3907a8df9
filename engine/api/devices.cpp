#include "engine/api/bridge.h"

namespace smalti {

using namespace detail;

void waitForDevice(const Model& model) try {
  Access::stateOf(model).compiled.device()->finish();
} catch (...) {
  rethrowPublicly();
}

void waitForStream(const Model& model, void* stream) try {
  Access::stateOf(model).compiled.device()->await(stream);
} catch (...) {
  rethrowPublicly();
}

}  // namespace smalti
