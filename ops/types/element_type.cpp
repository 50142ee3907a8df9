#include "ops/types/element_type.h"

namespace smalti::internal::inline ops {
namespace {

struct Description {
  std::string_view name;
  int bytes;
};

constexpr Description descriptions[] = {
    {"bool", 1},     {"int8", 1},    {"int16", 2},   {"int32", 4},  {"int64", 8},
    {"uint8", 1},    {"uint16", 2},  {"uint32", 4},  {"uint64", 8}, {"float16", 2},
    {"bfloat16", 2}, {"float32", 4}, {"float64", 8}, {"index", 8},
};

}  // namespace

int bytesOf(ElementType type) { return descriptions[static_cast<int>(type)].bytes; }

std::string_view nameOf(ElementType type) { return descriptions[static_cast<int>(type)].name; }

}  // namespace smalti::internal::inline ops
