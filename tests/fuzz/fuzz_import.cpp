// Any bytes become a graph or a script, or are refused.

#include <algorithm>

#include "importers/onnx/onnx_import.h"
#include "tests/fuzz/refusal.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace smalti::internal::importers;
  using smalti::internal::fuzz::mayRefuse;
  const auto bytes = std::make_shared<std::vector<std::byte>>(size);
  std::copy_n(reinterpret_cast<const std::byte*>(data), size, bytes->data());
  mayRefuse([&] {
    const OnnxModel model = OnnxModel::fromFiles({{"", {{bytes, bytes->data()}, size}}}, "");
    mayRefuse([&] { model.inputs(); });
    mayRefuse([&] { model.outputs(); });
    mayRefuse([&] { model.unsupportedNodes(); });
    mayRefuse([&] { model.toGraph(); });
  });
  return 0;
}
