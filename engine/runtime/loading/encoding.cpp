#include "engine/runtime/loading/encoding.h"

#include <algorithm>

#include "importers/script/formats.h"
#include "ops/expr/expr_node.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {

std::string_view Coder::take(size_t count) {
  SMALTI_CHECK(count <= rest_->size());
  return std::exchange(*rest_, rest_->substr(count)).substr(0, count);
}

/// Seven bits to a byte, with the sign lowest, as Protocol Buffers has an sint64.
void Coder::code(int64_t& number) {
  if (!rest_) {
    uint64_t bits = static_cast<uint64_t>(number) << 1 ^ static_cast<uint64_t>(number >> 63);
    for (; bits >= 128; bits >>= 7) written += static_cast<char>(bits | 128);
    written += static_cast<char>(bits);
    return;
  }
  uint64_t bits = 0;
  for (uint64_t shift = 0, byte = 128; byte >= 128; shift += 7) {
    byte = static_cast<uint8_t>(take(1)[0]);
    bits |= (byte & 127) << shift;
  }
  number = static_cast<int64_t>(bits >> 1 ^ -(bits & 1));
}

void Coder::code(std::string& text) {
  size_t size = text.size();
  code(size);
  if (rest_) {
    text = take(size);
  } else {
    written += text;
  }
}

void Coder::code(Expr& expr) {
  enum : uint8_t { Undefined, New, FirstKnown };
  size_t tag = Undefined;
  if (!rest_ && expr.defined()) {
    const auto known = positions_.find(expr);
    tag = known != positions_.end() ? FirstKnown + known->second : size_t{New};
  }
  code(tag);
  if (rest_ && tag >= FirstKnown) expr = known_.at(tag - FirstKnown);
  if (tag != New) return;
  ExprFields fields = rest_ ? ExprFields() : static_cast<const ExprFields&>(expr.node());
  code(fields);
  if (rest_) {
    expr = known_.emplace_back(intern(std::move(fields)));
  } else {
    positions_.emplace(expr, positions_.size());
  }
}

void Coder::code(Tensor& tensor) {
  std::pair form(tensor.type(), tensor.shape());
  code(form);
  if (rest_) {
    tensor = Tensor(form.first, std::move(form.second));
    std::ranges::copy(take(tensor.bytes()), reinterpret_cast<char*>(tensor.data()));
  } else {
    written.append(reinterpret_cast<const char*>(tensor.data()), tensor.bytes());
  }
}

void Coder::code(const SmallFormat*& format) {
  std::string name(format != nullptr ? format->name : "");
  code(name);
  if (rest_) format = importers::formatNamed(name);
}

/// As far as a runner reads it: what comes back cannot be traced.
void Coder::code(importers::Script& script) {
  code(script.instructions);
  code(script.slots);
  code(script.outputs);
  std::vector<std::string> texts(script.strings.texts().begin(), script.strings.texts().end());
  code(texts);
  for (size_t i = 0; rest_ && i < texts.size(); ++i) script.strings.numberOf(texts[i]);
}

}  // namespace smalti::internal::engine
