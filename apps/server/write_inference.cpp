#include <algorithm>
#include <charconv>
#include <cmath>

#include "datatypes.h"
#include "documents.h"
#include "inference.h"

namespace smalti::server {
namespace {

/// The most that a number and its comma take in JSON.
constexpr int64_t numberBytes = 25;

/// With the fewest digits that read back as the same value. JSON has no words for the rest.
void appendReal(std::string& text, double value, ElementType type) {
  if (!std::isfinite(value)) {
    text += std::isnan(value) ? "\"NaN\"" : value > 0 ? "\"Infinity\"" : "\"-Infinity\"";
    return;
  }
  char digits[numberBytes];
  const auto end = type == ElementType::Float64
                       ? std::to_chars(digits, std::end(digits), value)
                       : std::to_chars(digits, std::end(digits), static_cast<float>(value));
  text.append(digits, end.ptr);
  if (value == 0 && std::signbit(value)) text += ".0";  // Or parsers would read an integer
}

void appendData(std::string& text, const Tensor& tensor) {
  const auto appendEach = [&](const auto& appendOne) {
    for (int64_t i = 0, count = tensor.elements(); i < count; ++i) {
      if (i > 0) text += ',';
      appendOne(i);
    }
  };
  const auto appendIntegers = [&](auto elements) {
    appendEach([&](int64_t i) { text += fmt::format_int(+elements[i]).c_str(); });
  };
  if (visitIntegers(tensor, appendIntegers)) return;
  const ElementType type = tensor.type();
  appendEach([&](int64_t i) {
    if (type == ElementType::Bool) {
      text += tensor.at(i) != 0 ? "true" : "false";
    } else if (type == ElementType::String) {
      if (!isUtf8(tensor.strings()[i])) badRequest("a string is not UTF-8: ask for binary data");
      text += jsonString(tensor.strings()[i]);
    } else {
      appendReal(text, tensor.at(i), type);
    }
  });
}

/// Whether the first dimension counts examples. One that is declared as 1 holds a single example,
/// whose classes Triton's clients expect as a flat list from a model that is not batched.
bool hasRows(const ServedModel& model, const Port& port, const Tensor& scores) {
  if (model.mostBatchRows() > 0) return true;
  return scores.shape().size() > 1 && (port.shape.empty() || port.shape[0].sizes != Range(1));
}

/// "SCORE:INDEX" for the highest scores of each row, or of the whole tensor.
Tensor classify(const Tensor& scores, int64_t count, bool byRow) {
  const int64_t rows = byRow ? scores.shape()[0] : 1;
  const int64_t classes = rows > 0 ? scores.elements() / rows : 0;
  count = std::min(count, classes);
  const Tensor result(ElementType::String, byRow ? Shape{rows, count} : Shape{count});
  std::vector<std::pair<double, int64_t>> ranked(classes);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < classes; ++i) {
      const double score = scores.at(row * classes + i);
      ranked[i] = {std::isnan(score) ? INFINITY : -score, i};
    }
    std::ranges::partial_sort(ranked, ranked.begin() + count);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t index = ranked[i].second;
      result.strings()[row * count + i] =
          fmt::format("{:f}:{}", scores.at(row * classes + index), index);
    }
  }
  return result;
}

/// Each string after its length, as a tensor of bytes.
Tensor pack(const Tensor& strings) {
  int64_t bytes = 0;
  for (const std::string& text : strings.strings()) bytes += 4 + std::ssize(text);
  const Tensor packed(ElementType::UInt8, {bytes});
  auto* end = static_cast<char*>(packed.data());
  for (const std::string& text : strings.strings()) {
    const auto length = static_cast<uint32_t>(text.size());
    end = std::copy_n(reinterpret_cast<const char*>(&length), sizeof length, end);
    end = std::ranges::copy(text, end).out;
  }
  return packed;
}

}  // namespace

Response writeInference(const ServedModel& model, const Wishes& wishes, const Outcome& outcome,
                        MemoryBudget::Share& memory) {
  if (outcome.failure) std::rethrow_exception(outcome.failure);
  const auto attached = std::make_shared<Outcome>(Outcome{{}, outcome.owner});
  Response response{.owner = attached};
  std::string& text = response.text;
  text = fmt::format(R"({{"model_name":{},"model_version":"{}",)", jsonString(model.name()),
                     model.version());
  if (wishes.id) text += fmt::format(R"("id":{},)", jsonString(*wishes.id));
  text += R"("outputs":[)";

  for (const Wishes::Output& wish : wishes.outputs) {
    const Port& port = model.outputs()[wish.position];
    Tensor tensor = outcome.outputs[wish.position];
    if (wish.classes > 0) {
      memory.hold(tensor.elements() * 2 * bytesOf(ElementType::String));
      tensor = classify(tensor, wish.classes, hasRows(model, port, tensor));
    }
    if (&wish != wishes.outputs.data()) text += ',';
    text += fmt::format(R"({{"name":{},"datatype":"{}","shape":[{}],)", jsonString(port.name),
                        datatypeOf(tensor.type()), fmt::join(tensor.shape(), ","));
    if (wish.binary) {
      if (tensor.type() == ElementType::String) tensor = pack(tensor);
      text += fmt::format(R"("parameters":{{"binary_data_size":{}}}}})", tensor.bytes());
      response.attachments.emplace_back(static_cast<const char*>(tensor.data()), tensor.bytes());
      attached->outputs.push_back(std::move(tensor));
    } else {
      memory.hold(tensor.elements() * numberBytes);
      text += R"("data":[)";
      appendData(text, tensor);
      text += "]}";
    }
  }
  text += "]}";
  if (!response.attachments.empty()) {
    response.contentType = "application/octet-stream";
    response.headers = fmt::format("{}: {}\r\n", jsonLengthHeader, text.size());
  }
  return response;
}

}  // namespace smalti::server
