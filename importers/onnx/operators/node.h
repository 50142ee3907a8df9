#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "ops/library/common/graph_builder.h"

namespace smalti::internal::importers {

using Reals = std::vector<double>;
using Texts = std::vector<std::string>;
/// Adds a graph's nodes to the one being built, and gives its outputs.
using Subgraph = std::function<Arrays(const Arrays& inputs)>;
using Attribute =
    std::variant<int64_t, double, std::string, Integers, Reals, Texts, Tensor, Subgraph>;

/// One use of an ONNX operator, checked against its schema, without ONNX's types.
///
/// It notes what the operator's rule asks for. The importer then refuses any other optional input,
/// and any other attribute that is not at its default, so no rule can drop one by oversight.
struct Node {
  GraphBuilder& builder;
  /// The opset in which the operator last changed.
  int version;
  /// An omitted optional input is absent.
  Arrays inputs;
  /// As the schema names them.
  std::vector<std::string> inputNames;
  int outputCount;
  /// With the schema's defaults.
  std::map<std::string, Attribute, std::less<>> attributes;
  /// Which a random operator advances: see ops/library/tensors/random.h.
  Array* generator = nullptr;
  mutable std::set<std::string, std::less<>> attributesRead;
  mutable std::set<int> inputsRead;

  /// Absent past the end.
  const Array& operator[](int position) const;

  /// Accepts attributes and inputs that cannot change this node's results.
  void ignore(std::initializer_list<std::string_view> names) const;
  /// Accepts an attribute at the one value that the rule implements.
  template <class Kind>
  void assume(std::string_view name, const Kind& value) const {
    const auto found = attributes.find(name);
    const Kind* given = found == attributes.end() ? nullptr : std::get_if<Kind>(&found->second);
    if (given && *given == value) ignore({name});
  }

  bool has(std::string_view name) const;
  int64_t integer(std::string_view name) const;
  double real(std::string_view name) const;
  const std::string& text(std::string_view name) const;
  const Tensor& tensor(std::string_view name) const;
  const Subgraph& subgraph(std::string_view name) const;
  /// These give `fallback`, false or an empty list for an attribute that is not there.
  int64_t integer(std::string_view name, int64_t fallback) const;
  double real(std::string_view name, double fallback) const;
  bool flag(std::string_view name) const { return integer(name, 0) != 0; }
  Texts texts(std::string_view name) const;
  ElementType type(std::string_view name, ElementType fallback) const;

  /// A list that is an attribute in some opsets and an input in others, under one name. An input
  /// must be known when the model is compiled; only `sizes` may depend on symbols.
  Exprs sizes(std::string_view name) const;
  Integers integers(std::string_view name) const;
  Reals reals(std::string_view name) const;
  /// The same, for exactly one element.
  Expr size(std::string_view name) const;
  int64_t axis() const;

  /// The meaning of a text attribute; the first choice if it is not there.
  template <class Meaning>
  Meaning choice(std::string_view name,
                 std::initializer_list<std::pair<std::string_view, Meaning>> choices) const {
    for (const auto& [spelling, meaning] : choices) {
      if (!has(name) || text(name) == spelling) return meaning;
    }
    invalidInput("{} cannot be \"{}\"", name, text(name));
  }
};

/// The type that ONNX numbers `code`, or its carrier. An Unsupported error for the types that we
/// lack.
ElementType elementTypeOf(int64_t code);
/// Null, unless elementTypeOf() gives a carrier.
const SmallFormat* formatOf(int64_t code);

}  // namespace smalti::internal::importers
