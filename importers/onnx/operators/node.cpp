#include "importers/onnx/operators/node.h"

#include <algorithm>

namespace smalti::internal::importers {
namespace {

template <class Kind>
const Kind& attribute(const Node& node, std::string_view name) {
  if (!node.has(name)) invalidInput("attribute {} is missing", name);
  const auto found = node.attributes.find(name);
  if (!std::holds_alternative<Kind>(found->second))
    invalidInput("attribute {} has the wrong type", name);
  return std::get<Kind>(found->second);
}

const Array& inputNamed(const Node& node, std::string_view name) {
  const auto found = std::find(node.inputNames.begin(), node.inputNames.end(), name);
  return node[found == node.inputNames.end() ? INT32_MAX : found - node.inputNames.begin()];
}

}  // namespace

const Array& Node::operator[](int position) const {
  static const Array absent;
  inputsRead.insert(position);
  return position < inputs.size() ? inputs[position] : absent;
}

void Node::ignore(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) {
    attributesRead.emplace(name);
    inputNamed(*this, name);
  }
}

bool Node::has(std::string_view name) const {
  attributesRead.emplace(name);
  return attributes.contains(name);
}

int64_t Node::integer(std::string_view name) const { return attribute<int64_t>(*this, name); }
double Node::real(std::string_view name) const { return attribute<double>(*this, name); }
const std::string& Node::text(std::string_view name) const {
  return attribute<std::string>(*this, name);
}
const Tensor& Node::tensor(std::string_view name) const { return attribute<Tensor>(*this, name); }
const Subgraph& Node::subgraph(std::string_view name) const {
  return attribute<Subgraph>(*this, name);
}

double Node::real(std::string_view name, double fallback) const {
  return has(name) ? real(name) : fallback;
}

int64_t Node::integer(std::string_view name, int64_t fallback) const {
  return has(name) ? integer(name) : fallback;
}

ElementType Node::type(std::string_view name, ElementType fallback) const {
  return flag(name) ? elementTypeOf(integer(name)) : fallback;
}

Texts Node::texts(std::string_view name) const {
  return has(name) ? attribute<Texts>(*this, name) : Texts();
}

Exprs Node::sizes(std::string_view name) const {
  if (has(name)) {
    const auto& values = attribute<Integers>(*this, name);
    return {values.begin(), values.end()};
  }
  const Array& input = inputNamed(*this, name);
  return input ? builder.sizesOf(input, name) : Exprs{};
}

Integers Node::integers(std::string_view name) const {
  const Exprs values = sizes(name);
  const auto constants = staticSizes(values);
  if (!constants)
    unsupported("{} is {}, which needs the inputs' shapes to be pinned", name, toString(values));
  return *constants;
}

Reals Node::reals(std::string_view name) const {
  if (has(name)) return attribute<Reals>(*this, name);
  const Array& input = inputNamed(*this, name);
  if (!input) return {};
  const auto tensor = builder.constantOf(input);
  if (!tensor) unsupported("{} depends on sizes or data that are known only at run time", name);
  Reals values;
  for (int64_t i = 0; i < tensor->elements(); ++i) values.push_back(tensor->realAt(i));
  return values;
}

Expr Node::size(std::string_view name) const {
  const Exprs values = sizes(name);
  if (values.size() != 1) invalidInput("{} has {} elements, but needs one", name, values.size());
  return values[0];
}

int64_t Node::axis() const {
  if (has("axis")) return integer("axis");
  size("axis");
  return integers("axis")[0];
}

}  // namespace smalti::internal::importers
