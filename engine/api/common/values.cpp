// Sequences, optionals and strings.

#include <algorithm>

#include "engine/api/common/bridge.h"

namespace smalti {

using namespace detail;

Tensor detail::textOf(const Shape& shape, std::vector<std::string> strings) {
  Tensor text(ElementType::String, shape);
  std::move(strings.begin(), strings.end(), text.strings().begin());
  return text;
}

engine::Content detail::contentOf(const Value& value, const Port& port,
                                  engine::Workspace& workspace) {
  const auto datumOf = [&](const Tensor& tensor) -> engine::Datum {
    checkType(tensor, port);
    if (port.type == ElementType::String)
      return {importers::numberStrings(tensor.shape(), tensor.strings(), workspace.strings())};
    return {Access::unwrap(tensor), viewOf(tensor, workspace.device()).onDevice};
  };
  if (const auto* tensor = std::get_if<Tensor>(&value)) return datumOf(*tensor);
  if (std::holds_alternative<std::monostate>(value)) return {};
  engine::Sequence sequence;
  for (const Tensor& tensor : std::get<Sequence>(value)) sequence.push_back(datumOf(tensor));
  return sequence;
}

Value detail::valueOf(const engine::Content& content, const Port& port,
                      engine::Workspace& workspace) {
  const auto tensorOf = [&](const engine::Datum& datum) {
    if (port.type == ElementType::String)
      return textOf(ops::Tensor(datum.tensor).shape(), workspace.stringsOf(datum));
    const ops::Tensor elements = workspace.onHost(datum);
    if (datum.onDevice) return Access::wrap(elements);
    Tensor copy(port.type, elements.shape());
    std::copy_n(elements.data(), copy.bytes(), static_cast<std::byte*>(copy.data()));
    return copy;
  };
  if (const auto* datum = std::get_if<engine::Datum>(&content)) return tensorOf(*datum);
  if (std::holds_alternative<std::monostate>(content)) return {};
  Sequence sequence;
  double bytes = 0;  // The run may have held one tensor for all of them
  for (const engine::Datum& datum : std::get<engine::Sequence>(content)) {
    workspace.admitTotal(bytes += static_cast<double>(datum.tensor.bytes()));
    sequence.push_back(tensorOf(datum));
  }
  return sequence;
}

Value readValue(const std::filesystem::path& path, const Port& port) try {
  if (!engine::hasEnding(path.native(), ".pb")) return Tensor::read(path);
  return readProto(path, port.sequence, port.optional);
} catch (...) {
  rethrowPublicly(path);
}

}  // namespace smalti
