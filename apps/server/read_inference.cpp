#include <fmt/ranges.h>

#include <charconv>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "datatypes.h"
#include "inference.h"

namespace smalti::server {
namespace {

using Json = nlohmann::json;

/// For a message, which a large value must not make large.
std::string glimpseOf(const Json& value) {
  if (value.is_structured()) return value.is_array() ? "an array" : "an object";
  return value.is_string() ? fmt::format("\"{:.80}\"", value.get_ref<const std::string&>())
                           : value.dump();
}

/// Null if it is absent or null.
const Json* memberOf(const Json* object, const char* key, Json::value_t type) {
  if (object == nullptr) return nullptr;
  if (!object->is_object()) badRequest("{} stands where an object must", glimpseOf(*object));
  const auto found = object->find(key);
  if (found == object->end() || found->is_null()) return nullptr;
  if (found->type() == type) return &*found;
  badRequest("\"{}\" is {}, where a JSON {} is needed", key, glimpseOf(*found),
             type == Json::value_t::number_unsigned ? "whole number" : Json(type).type_name());
}

const Json& required(const Json& object, const char* key, Json::value_t type) {
  const Json* member = memberOf(&object, key, type);
  if (member == nullptr) badRequest("\"{}\" is missing", key);
  return *member;
}

const Json* parameterOf(const Json& object, const char* key, Json::value_t type) {
  return memberOf(memberOf(&object, "parameters", Json::value_t::object), key, type);
}

bool flagOf(const Json& object, const char* key, bool otherwise) {
  const Json* flag = parameterOf(object, key, Json::value_t::boolean);
  return flag != nullptr ? flag->get<bool>() : otherwise;
}

/// To ignore one of these would give a wrong answer.
void refuseExtensions(const Json& object) {
  const Json* parameters = memberOf(&object, "parameters", Json::value_t::object);
  if (parameters == nullptr) return;
  if (parameters->contains("shared_memory_region")) badRequest("shared memory is not supported");
  const auto sequence = parameters->find("sequence_id");
  if (sequence != parameters->end() && *sequence != 0 && *sequence != "")  // NOLINT: not a string
    badRequest("sequences of requests are not supported");
}

size_t positionOf(const Json& tensor, const std::vector<Port>& ports, std::string_view role) {
  refuseExtensions(tensor);
  const Json& name = required(tensor, "name", Json::value_t::string);
  const auto found = std::ranges::find(ports, name.get_ref<const std::string&>(), &Port::name);
  if (found != ports.end()) return found - ports.begin();
  std::vector<std::string> names;
  for (const Port& port : ports) names.push_back('"' + port.name + '"');
  badRequest("the model has no {} {}; it has {}", role, glimpseOf(name), fmt::join(names, ", "));
}

template <class Integer>
Integer integerOf(const Json& value) {
  const auto take = [&](auto number) {
    if (!std::in_range<Integer>(number)) badRequest("{} is out of range", number);
    return static_cast<Integer>(number);
  };
  if (value.is_number_unsigned()) return take(value.get<uint64_t>());
  if (value.is_number_integer()) return take(value.get<int64_t>());
  const double real = value.is_number() ? value.get<double>() : NAN;
  if (real != std::trunc(real)) badRequest("{} is not a whole number", glimpseOf(value));
  if (std::abs(real) > 0x1p53) badRequest("{} is out of range", real);
  return take(static_cast<int64_t>(real));
}

double realOf(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (value == "NaN") return NAN;
  if (value == "Infinity") return INFINITY;
  if (value == "-Infinity") return -INFINITY;
  badRequest("{} is not a number", glimpseOf(value));
}

/// The elements of arrays that nest as `shape` says.
void flatten(const Json& data, std::span<const int64_t> shape, std::vector<const Json*>& elements) {
  if (shape.empty()) return elements.push_back(&data);
  if (!data.is_array() || std::ssize(data) != shape[0])
    badRequest("\"data\" nests, and not as the shape says");
  for (const Json& part : data) flatten(part, shape.subspan(1), elements);
}

void fill(Tensor& tensor, const std::vector<const Json*>& elements) {
  const auto fillWith = [&](auto into, const auto& convert) {
    for (size_t i = 0; i < elements.size(); ++i) into[i] = convert(*elements[i]);
  };
  const auto fillIntegers = [&]<class Integer>(std::span<Integer> into) {
    fillWith(into, integerOf<Integer>);
  };
  if (visitIntegers(tensor, fillIntegers)) return;
  if (tensor.type() == ElementType::Bool) {
    return fillWith(tensor.as<bool>(), [](const Json& value) {
      if (!value.is_boolean() && value != 0 && value != 1)
        badRequest("{} is neither true nor false", glimpseOf(value));
      return value.is_boolean() ? value.get<bool>() : value == 1;
    });
  }
  if (tensor.type() == ElementType::String) {
    return fillWith(tensor.strings(), [](const Json& value) {
      if (!value.is_string()) badRequest("{} is not a string", glimpseOf(value));
      return value.get<std::string>();
    });
  }
  for (int64_t i = 0; i < std::ssize(elements); ++i) {
    const double real = realOf(*elements[i]);
    tensor.set(i, real);
    if (std::abs(real) > 65504 && std::isfinite(real) && !std::isfinite(tensor.at(i)))
      badRequest("{} is out of range", real);
  }
}

/// Makes tensors of one request's JSON, and of the bytes that follow it.
class TensorReader {
 public:
  TensorReader(std::string_view bytes, MemoryBudget::Share& memory, const Limits& limits)
      : rest_(bytes), memory_(memory), limits_(limits) {}

  size_t bytesLeft() const { return rest_.size(); }

  Tensor read(const Json& input, const Port& port) {
    const Json& datatype = required(input, "datatype", Json::value_t::string);
    if (datatype.get_ref<const std::string&>() != datatypeOf(port.type))
      badRequest("its datatype is {}, not {}", datatypeOf(port.type), glimpseOf(datatype));
    const Shape shape = shapeOf(required(input, "shape", Json::value_t::array), port);
    int64_t elements = 1;
    for (const int64_t size : shape) elements *= size;

    const Json* data = memberOf(&input, "data", Json::value_t::array);
    const Json* size = parameterOf(input, "binary_data_size", Json::value_t::number_unsigned);
    if ((data == nullptr) == (size == nullptr))
      badRequest(R"(it needs either "data" or the parameter "binary_data_size")");
    if (size != nullptr) {
      std::string_view bytes = take(rest_, size->get<uint64_t>());
      return fromBytes(port.type, shape, elements, bytes);
    }

    const bool nests = !data->empty() && data->front().is_array();
    if (!nests && std::ssize(*data) != elements)
      badRequest("shape {} has {} elements, and \"data\" has {}", shape, elements, data->size());
    if (nests && shape.empty()) badRequest("a scalar's \"data\" is an array of one element");
    std::vector<const Json*> flat;
    flatten(*data, nests ? shape : Shape{elements}, flat);
    Tensor tensor = allocate(port.type, shape, elements);
    fill(tensor, flat);
    return tensor;
  }

 private:
  static std::string_view take(std::string_view& from, uint64_t bytes) {
    if (bytes > from.size()) badRequest("it needs {} bytes, and {} are left", bytes, from.size());
    return std::exchange(from, from.substr(bytes)).substr(0, bytes);
  }

  /// The model checks shapes too, but only after the queue, and perhaps by trying to compile them.
  void checkFits(const Shape& shape, const Port& port) {
    if (!port.ranked) return;
    if (shape.size() != port.shape.size())
      badRequest("it has {} dimensions, and {} are given", port.shape.size(), shape.size());
    for (size_t i = 0; i < shape.size(); ++i) {
      const auto& [sizes, name] = port.shape[i];
      if (sizes.high != Range::unlimited && (shape[i] < sizes.low || shape[i] > sizes.high)) {
        badRequest("dimension {} is {}, and must be {}", i, shape[i],
                   sizes.low == sizes.high ? std::to_string(sizes.low)
                                           : fmt::format("from {} to {}", sizes.low, sizes.high));
      }
    }
  }

  Shape shapeOf(const Json& sizes, const Port& port) {
    if (sizes.size() > Limits::rank) badRequest("it has over {} dimensions", Limits::rank);
    Shape shape;
    // An empty tensor's other dimensions count too, since a model computes with them.
    auto bytes = static_cast<double>(bytesOf(port.type));
    for (const Json& size : sizes) {
      shape.push_back(integerOf<int64_t>(size));
      if (shape.back() < 0) badRequest("a dimension is {}", shape.back());
      bytes *= static_cast<double>(std::max<int64_t>(shape.back(), 1));
    }
    if (bytes > static_cast<double>(limits_.tensorBytes))
      throw Refusal(Status::TooLarge, "shape {} is over {} bytes", shape, limits_.tensorBytes);
    checkFits(shape, port);
    return shape;
  }

  Tensor allocate(ElementType type, const Shape& shape, int64_t elements) {
    memory_.hold(elements * bytesOf(type));
    return {type, shape};
  }

  Tensor fromBytes(ElementType type, const Shape& shape, int64_t elements, std::string_view bytes) {
    const bool isText = type == ElementType::String;
    const int64_t least = elements * (isText ? 4 : bytesOf(type));
    if (isText ? std::ssize(bytes) < least : std::ssize(bytes) != least)
      badRequest("shape {} takes {} bytes, and {} are given", shape, least, bytes.size());
    Tensor tensor = allocate(type, shape, elements);
    if (isText) {
      memory_.hold(std::ssize(bytes));
      for (std::string& text : tensor.strings()) {
        uint32_t length = 0;
        std::memcpy(&length, take(bytes, sizeof length).data(), sizeof length);
        text = take(bytes, length);
      }
      if (!bytes.empty()) badRequest("{} bytes follow its last string", bytes.size());
    } else if (type == ElementType::Bool) {
      std::ranges::transform(bytes, tensor.as<bool>().begin(), [](char byte) { return byte != 0; });
    } else {
      std::ranges::copy(bytes, static_cast<char*>(tensor.data()));
    }
    return tensor;
  }

  std::string_view rest_;
  MemoryBudget::Share& memory_;
  const Limits& limits_;
};

std::vector<Tensor> readInputs(const Json& document, const std::vector<Port>& ports,
                               TensorReader reader) {
  std::vector<std::optional<Tensor>> given(ports.size());
  for (const Json& input : required(document, "inputs", Json::value_t::array)) {
    const size_t position = positionOf(input, ports, "input");
    try {
      if (given[position]) badRequest("it is given twice");
      given[position] = reader.read(input, ports[position]);
    } catch (const Refusal& refusal) {
      throw Refusal(refusal.status, "input \"{}\": {}", ports[position].name, refusal.what());
    }
  }
  if (reader.bytesLeft() > 0) badRequest("{} bytes follow the last input", reader.bytesLeft());
  std::vector<Tensor> inputs;
  for (std::optional<Tensor>& input : given) {
    if (!input) badRequest("input \"{}\" is missing", ports[inputs.size()].name);
    inputs.push_back(std::move(*input));
  }
  return inputs;
}

Wishes readWishes(const Json& document, const std::vector<Port>& ports) {
  Wishes wishes;
  if (const Json* id = memberOf(&document, "id", Json::value_t::string))
    wishes.id = id->get<std::string>();
  const bool binary = flagOf(document, "binary_data_output", false);
  const Json* outputs = memberOf(&document, "outputs", Json::value_t::array);
  if (outputs == nullptr || outputs->empty()) {
    for (size_t i = 0; i < ports.size(); ++i) wishes.outputs.push_back({i, binary});
    return wishes;
  }
  for (const Json& output : *outputs) {
    Wishes::Output wish{positionOf(output, ports, "output"), flagOf(output, "binary_data", binary)};
    const Port& port = ports[wish.position];
    if (std::ranges::count(wishes.outputs, wish.position, &Wishes::Output::position) > 0)
      badRequest("output \"{}\" is asked for twice", port.name);
    if (const Json* classes = parameterOf(output, "classification", Json::value_t::number_unsigned))
      wish.classes = integerOf<int64_t>(*classes);
    if (wish.classes > 0 && port.type == ElementType::String)
      badRequest("output \"{}\" has strings, not scores", port.name);
    wishes.outputs.push_back(wish);
  }
  return wishes;
}

/// The parameter is in microseconds, and can only shorten the server's limit. Zero leaves that.
Clock::duration timeoutOf(const Json& document, const Limits& limits) {
  const Json* timeout = parameterOf(document, "timeout", Json::value_t::number_unsigned);
  const double asked = timeout != nullptr ? timeout->get<double>() / 1e6 : 0;
  return seconds(asked > 0 ? std::min(asked, limits.requestSeconds) : limits.requestSeconds);
}

size_t jsonLengthOf(const std::string& header, size_t bodyBytes) {
  if (header.empty()) return bodyBytes;
  size_t length = 0;
  const auto [end, error] = std::from_chars(header.data(), header.data() + header.size(), length);
  if (error != std::errc() || end != header.data() + header.size() || length > bodyBytes)
    badRequest("{} must be a number up to the body's {}", jsonLengthHeader, bodyBytes);
  return length;
}

Json parse(std::string_view text) try {
  return Json::parse(text);
} catch (const Json::exception& error) {
  const std::string_view message = error.what();
  badRequest("the body is not JSON: {:.300}", message.substr(message.find(' ') + 1));
}

/// The JSON that a raw request, whose body is only the elements of one input, goes without.
Json describeRaw(const ServedModel& model, int64_t bytes) {
  const std::vector<Port>& ports = model.inputs();
  if (ports.size() != 1 || !ports[0].ranked || ports[0].type == ElementType::String)
    badRequest("a body without JSON needs a model with one input, of numbers and of a known rank");
  Shape shape;
  for (const Dimension& dimension : ports[0].shape)
    shape.push_back(dimension.sizes.low == dimension.sizes.high ? dimension.sizes.low : -1);
  if (model.mostBatchRows() > 0 && std::ranges::count(shape, -1) > 1) shape[0] = 1;
  if (std::ranges::count(shape, -1) > 1)
    badRequest("a body without JSON cannot give the sizes of several free dimensions");
  int64_t size = bytes / bytesOf(ports[0].type);
  for (const int64_t other : shape) size /= std::max<int64_t>(other, 1);
  std::ranges::replace(shape, -1, size);
  const Json input = {{"name", ports[0].name},
                      {"datatype", datatypeOf(ports[0].type)},
                      {"shape", shape},
                      {"parameters", {{"binary_data_size", static_cast<uint64_t>(bytes)}}}};
  return {{"inputs", Json::array({input})}, {"parameters", {{"binary_data_output", true}}}};
}

}  // namespace

Inference readInference(Request& request, const ServedModel& model, const Limits& limits) {
  decompress(request, limits.bodyBytes);
  const std::string body = std::move(request.body);
  const std::string_view text =
      std::string_view(body).substr(0, jsonLengthOf(request.jsonLength, body.size()));
  const JsonSurvey survey = surveyJson(text);
  request.memory.hold(survey.treeBytes);
  const bool isRaw = text.empty() && !request.jsonLength.empty();
  const Json document = isRaw ? describeRaw(model, std::ssize(body))
                              : parse(survey.repaired ? std::string_view(*survey.repaired) : text);
  refuseExtensions(document);
  const TensorReader reader(std::string_view(body).substr(text.size()), request.memory, limits);
  Inference inference{.wishes = readWishes(document, model.outputs()),
                      .timeout = timeoutOf(document, limits)};
  inference.inputs = readInputs(document, model.inputs(), reader);
  request.memory.release(survey.treeBytes + std::ssize(body));
  return inference;
}

}  // namespace smalti::server
