#include "importers/script/script.h"

#include <algorithm>

namespace smalti::internal::importers {

StringTable::StringTable(const StringTable* base) : base_(base) { numberOf(""); }

int64_t StringTable::numberOf(std::string_view text) {
  for (const StringTable* table = this; table != nullptr; table = table->base_) {
    const auto found = table->numbers_.find(text);
    if (found != table->numbers_.end()) return found->second;
  }
  const int64_t number = std::ssize(texts_) + (base_ != nullptr ? std::ssize(base_->texts_) : 0);
  numbers_.emplace(texts_.emplace_back(text), number);
  return number;
}

const std::string& StringTable::operator[](int64_t number) const {
  const int64_t first = base_ != nullptr ? std::ssize(base_->texts_) : 0;
  if (number < 0 || number >= first + std::ssize(texts_))
    ops::invalidInput("the model uses a number as a string");
  return number < first ? base_->texts_[number] : texts_[number - first];
}

void StringTable::clear() {
  if (texts_.empty()) return;
  numbers_.clear();
  texts_.clear();
  numberOf("");
}

ops::Tensor numberStrings(const ops::Integers& shape, std::span<const std::string> strings,
                          StringTable& table) {
  const int64_t count = ops::Tensor(ops::ElementType::Int64, shape, nullptr).elements();
  if (count != std::ssize(strings))
    ops::invalidInput("a tensor needs {} strings, but has {}", count, strings.size());
  ops::Tensor numbers(ops::ElementType::Int64, shape);
  std::transform(strings.begin(), strings.end(), numbers.as<int64_t>().begin(),
                 [&](const std::string& text) { return table.numberOf(text); });
  return numbers;
}

std::vector<std::string> stringsOf(const ops::Tensor& numbers, const StringTable& table) {
  if (numbers.type() != ops::ElementType::Int64)
    ops::invalidInput("the model uses a number as a string");
  return mapped(numbers.as<int64_t>(), [&](const int64_t number) { return table[number]; });
}

const Parameter& Instruction::operator[](std::string_view name) const {
  static const Parameter absent;
  const auto found = parameters.find(name);
  return found == parameters.end() ? absent : found->second;
}

int64_t Instruction::integer(std::string_view name, int64_t fallback) const {
  const ops::Integers& integers = (*this)[name].integers;
  return integers.empty() ? fallback : integers[0];
}

std::string Instruction::text(std::string_view name) const {
  const std::vector<std::string>& texts = (*this)[name].texts;
  return texts.empty() ? "" : texts[0];
}

std::shared_ptr<const Script> scriptOfOneGraph() {
  const auto script = std::make_shared<Script>();
  script->instructions.push_back({Opcode::Compute});
  script->isOneGraph = true;
  return script;
}

int64_t placeOf(int64_t position, int64_t size, int64_t count) {
  const int64_t place = position < 0 ? position + size : position;
  if (place < 0 || place >= count)
    invalidInput("a sequence of {} tensors has no position {}", size, position);
  return place;
}

Integers partsOf(int64_t extent, const std::optional<Tensor>& split) {
  constexpr int64_t partLimit = 1 << 24;
  Integers parts;
  if (split && (isFloat(split->type()) || split->shape().size() > 1))
    invalidInput("split is {}{}", nameOf(split->type()),
                 toString(Shape(split->shape().begin(), split->shape().end())));
  if (!split || split->shape().empty()) {
    const int64_t size = split ? split->integerAt(0) : 1;
    if (size < 1) invalidInput("parts cannot have size {}", size);
    if (extent / size > partLimit) unsupported("a sequence holds at most {} tensors", partLimit);
    parts.assign(extent / size, size);
    if (extent % size != 0) parts.push_back(extent % size);
    return parts;
  }
  int64_t left = extent;
  for (int64_t i = 0; i < split->elements(); ++i) {
    const int64_t size = parts.emplace_back(split->integerAt(i));
    left = size < 0 || size > left ? -1 : left - size;
  }
  if (left != 0)
    invalidInput("parts {} do not make an axis of size {}",
                 toString(Shape(parts.begin(), parts.end())), extent);
  return parts;
}

}  // namespace smalti::internal::importers
