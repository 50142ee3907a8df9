#pragma once

// ONNX's operators, one row each. To add one, write its function in ops/library, a row and a
// test. ONNX's function bodies are not used: they cancel, overflow and refuse valid types and
// sizes.

#include <functional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "importers/onnx/operators/node.h"
#include "importers/script/script.h"

namespace smalti::internal::importers {

/// One element of the result from the inputs' elements, after broadcasting.
using ScalarRule = Expr (*)(const Node&, const Exprs&);
using UnaryRule = Expr (*)(const Expr&);
using ArrayRule = Array (*)(const Node&);
using ArraysRule = Arrays (*)(const Node&);
/// The operator steers the run or needs the host, and becomes instructions of a Script.
struct BySegments {
  /// If the host does the whole operator as one instruction.
  std::optional<Opcode> hostStep;
};
using Flow = Instruction::Flow;

struct Row {
  std::string_view name;
  /// An Op is applied to the inputs from left to right.
  std::variant<Op, UnaryRule, ScalarRule, ArrayRule, ArraysRule, BySegments> rule;
  /// The inputs, by their names in the schema, that must be known when the model is compiled.
  std::vector<std::string_view> knownInputs;
  Flow flow = Flow::Data;
};

/// One of ONNX Runtime's own operators, of the domain com.microsoft. ONNX has no schemas for them,
/// so each row brings a signature from which one is made.
struct ContribRow {
  Row row;
  /// "name:T" for each input, with "?" after an optional one. Inputs with one letter have one type:
  /// F and G floats, A, B and Y bytes, I int32, J int32 or int64, Q and Z anything. An input with
  /// the letter X is valid, and not supported.
  std::string_view inputs;
  /// The integer attributes that are supported only if they are zero or less.
  std::vector<std::string_view> refusedFlags;
};

std::span<const Row> elementwiseRows();
std::span<const Row> tensorRows();
std::span<const Row> networkRows();
std::span<const Row> attentionRows();
std::span<const Row> recurrentRows();
std::span<const ContribRow> contribRows();
std::span<const ContribRow> contribAttentionRows();

/// The row of an operator of the default domain, or null.
const Row* findRow(std::string_view name);

/// The outputs of `node`, by any rule but the last.
Arrays applyRow(const Row& row, const Node& node);

// The operators that users have registered in this process: custom_operators.cpp.

/// Node::version is that of the operator's domain, and nothing has been checked.
using CustomRule = std::function<Arrays(const Node&)>;

/// An InvalidInput error if the operator is already registered, or the domain is ONNX's.
void addCustomOperator(const std::string& domain, const std::string& name, const CustomRule& rule);

/// Null if there is none. A rule lives as long as the process.
const CustomRule* findCustomOperator(const std::string& domain, const std::string& name);

}  // namespace smalti::internal::importers
