#pragma once

// KServe's names for element types.

#include <smalti/tensor.h>

#include <array>

namespace smalti::server {

struct Datatype {
  std::string_view name;
  int64_t bytes;
};

/// In the order of ElementType.
constexpr auto datatypes = std::to_array<Datatype>({{"BOOL", 1},
                                                    {"INT8", 1},
                                                    {"INT16", 2},
                                                    {"INT32", 4},
                                                    {"INT64", 8},
                                                    {"UINT8", 1},
                                                    {"UINT16", 2},
                                                    {"UINT32", 4},
                                                    {"UINT64", 8},
                                                    {"FP16", 2},
                                                    {"BF16", 2},
                                                    {"FP32", 4},
                                                    {"FP64", 8},
                                                    {"BYTES", sizeof(std::string)}});
static_assert(datatypes.size() == static_cast<size_t>(ElementType::String) + 1);

inline std::string_view datatypeOf(ElementType type) {
  return datatypes[static_cast<size_t>(type)].name;
}

/// Of one element in memory; for a string, without its text.
inline int64_t bytesOf(ElementType type) { return datatypes[static_cast<size_t>(type)].bytes; }

/// Calls `visitor` with the span of a tensor of integers, and returns whether it is one.
template <class Visitor>
bool visitIntegers(const Tensor& tensor, const Visitor& visitor) {
  const auto tryEach = [&]<class... Integers>(Integers...) {
    return (
        (tensor.type() == elementTypeOf<Integers>() && (visitor(tensor.as<Integers>()), true)) ||
        ...);
  };
  return tryEach(int8_t{}, int16_t{}, int32_t{}, int64_t{}, uint8_t{}, uint16_t{}, uint32_t{},
                 uint64_t{});
}

}  // namespace smalti::server
