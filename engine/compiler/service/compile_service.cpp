#include "engine/compiler/service/compile_service.h"

#include "ops/support/error.h"

namespace smalti::internal::engine {

void checkSettings(const Settings& settings, const codegen::Target& target) {
  const bool hasIt =
      settings.precision == ElementType::Float32 || target.isGpu() ||
      (settings.precision == ElementType::BFloat16 && target.bfloatDots != codegen::DotUnit::None);
  if (!hasIt) {
    unsupported("precision {} needs a GPU{}; this CPU computes in the model's own types",
                nameOf(settings.precision),
                settings.precision == ElementType::BFloat16
                    ? ", or a CPU with AMX or other bfloat16 instructions"
                    : "");
  }
  constexpr int mostStreams = 16;
  if (settings.streams < 1 || settings.streams > mostStreams) {
    invalidInput("{} streams: the number must be from 1 to {}", settings.streams, mostStreams);
  }
}

CompileService::CompileService(std::shared_ptr<const Device> device, Settings settings)
    : device(std::move(device)),
      settings(std::move(settings)),
      loader(*this->device, this->settings),
      weights(*this->device, this->settings.archive.get()) {
  checkSettings(this->settings, this->device->target());
}

}  // namespace smalti::internal::engine
