#include "engine/devices/common/device.h"

#include <algorithm>

#include "codegen/tile/analysis.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {

void Device::await(ForeignStream) const {
  ops::unsupported("{} cannot wait for a stream of the caller's; only cuda and hip can", name());
}

Linkage linkageOf(const codegen::Program& program, const codegen::Target& target,
                  int64_t localBytes) {
  const codegen::Signature signature = codegen::signatureOf(program);
  const bool isPortable = target.architecture == codegen::Architecture::Spirv;
  Linkage linkage{.name = program.name,
                  .faults = signature.faults,
                  .symbols = signature.symbols.size(),
                  .localBytes = localBytes,
                  .usesFloat64 = isPortable && codegen::usesFloat64(program)};
  const auto stores = codegen::statementsOf<codegen::Store>(program);
  for (const int buffer : signature.buffers) {
    linkage.buffers.push_back({program.buffers[buffer].constant,
                               std::ranges::count(stores, buffer, &codegen::Store::buffer) > 0});
  }
  return linkage;
}

void checkDriversProcess(std::string_view driver, ops::Process starter) {
  if (starter.isCurrent()) return;
  ops::unsupported(
      "{} was started before this process was forked, and does not work in a child: load GPU "
      "models only after the fork, or start the process afresh (multiprocessing's \"spawn\")",
      driver);
}

}  // namespace smalti::internal::engine
