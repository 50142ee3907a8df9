#include "cli/inputs/literals.h"

#include <algorithm>
#include <boost/algorithm/string.hpp>
#include <charconv>
#include <cstring>
#include <optional>
#include <utility>

#include "common/describe.h"
#include "common/errors.h"
#include "common/inputs.h"

namespace smalti::cli {
namespace {

template <class Number>
std::optional<Tensor> parseAs(std::string_view word) {
  const Tensor scalar(elementTypeOf<Number>(), {});
  const auto [end, error] = std::from_chars(word.begin(), word.end(), scalar.as<Number>()[0]);
  return error == std::errc() && end == word.end() ? std::optional(scalar) : std::nullopt;
}

/// In a type that holds it exactly, if it is an integer and `mayRound` is false.
std::optional<Tensor> parseNumber(std::string_view word, bool mayRound) {
  if (boost::iequals(word, "true")) word = "1";
  if (boost::iequals(word, "false")) word = "0";
  std::optional<Tensor> number;
  if (!mayRound) number = parseAs<int64_t>(word);
  if (!mayRound && !number) number = parseAs<uint64_t>(word);
  return number ? number : parseAs<double>(word);
}

std::vector<std::string> wordsOf(const std::string& text) {
  std::vector<std::string> words;
  return boost::split(words, text, boost::is_any_of(","));
}

/// The numbers lie along the last dimension that can hold so many, and all others have size 1.
Shape shapeFor(int64_t count, const Port& port) {
  Shape shape(port.ranked ? port.shape.size() : count > 1, 1);
  if (!port.ranked && count > 1) return {count};
  const auto admits = [](const Dimension& dimension, int64_t size) {
    return dimension.sizes.low <= size && size <= dimension.sizes.high;
  };
  int64_t left = count;
  for (size_t i = shape.size(); i-- > 0;) {
    if (admits(port.shape[i], left)) shape[i] = std::exchange(left, 1);
  }
  if (left != 1 || port.sequence || port.type == ElementType::String ||
      !std::ranges::equal(port.shape, shape, admits)) {
    invalidInput("it is {}, and {} given", describe(port),
                 count == 1 ? "one number is" : fmt::format("{} numbers are", count));
  }
  return shape;
}

}  // namespace

bool isLiteral(const std::string& text) {
  const auto isNumber = [](const std::string& word) { return parseNumber(word, true).has_value(); };
  std::error_code ignored;
  return std::ranges::all_of(wordsOf(text), isNumber) &&
         !std::filesystem::is_regular_file(text, ignored);
}

Tensor readLiteral(const std::string& text, const Port& port) try {
  const std::vector<std::string> words = wordsOf(text);
  Tensor tensor(port.type, shapeFor(std::ssize(words), port));
  auto* next = static_cast<std::byte*>(tensor.data());
  for (const std::string& word : words) {
    const Tensor number = convertInput(*parseNumber(word, isFloat(port.type)), port.type);
    std::memcpy(next, number.data(), number.bytes());
    next += number.bytes();
  }
  return tensor;
} catch (const Error& error) {
  throw Error(error.kind(),
              fmt::format("input \"{}\" cannot be {}: {}", port.name, text, error.what()));
}

}  // namespace smalti::cli
