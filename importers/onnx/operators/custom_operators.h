#pragma once

// The operators that users have registered in this process.

#include <functional>
#include <string>

#include "importers/onnx/operators/node.h"

namespace smalti::internal::importers {

/// Node::version is that of the operator's domain, and nothing has been checked.
using CustomRule = std::function<Arrays(const Node&)>;

/// An InvalidInput error if the operator is already registered, or the domain is ONNX's.
void addCustomOperator(const std::string& domain, const std::string& name, const CustomRule& rule);

/// Null if there is none. A rule lives as long as the process.
const CustomRule* findCustomOperator(const std::string& domain, const std::string& name);

}  // namespace smalti::internal::importers
