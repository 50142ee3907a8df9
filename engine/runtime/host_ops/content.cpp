#include "engine/runtime/host_ops/content.h"

#include <utility>

namespace smalti::internal::engine {
namespace {

[[noreturn]] void refuse(std::string_view wanted, const Content& content) {
  constexpr std::string_view kinds[] = {"an empty optional", "a tensor", "a sequence"};
  invalidInput("{} is needed, and {} is given", wanted, kinds[content.index()]);
}

}  // namespace

const Datum& datumOf(const Content& content) {
  if (!std::holds_alternative<Datum>(content)) refuse("a tensor", content);
  return std::get<Datum>(content);
}

const Sequence& sequenceOf(const Content& content) {
  if (!std::holds_alternative<Sequence>(content)) refuse("a sequence", content);
  return std::get<Sequence>(content);
}

Sequence& sequenceOf(Content& content) {
  sequenceOf(std::as_const(content));
  return std::get<Sequence>(content);
}

Datum scalarOf(ElementType type, int64_t value) {
  Datum scalar{Tensor(type, {})};
  scalar.tensor.set(0, static_cast<double>(value));
  return scalar;
}

}  // namespace smalti::internal::engine
