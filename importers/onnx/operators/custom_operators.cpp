#include "importers/onnx/operators/custom_operators.h"

#include "importers/onnx/operators/operator_table.h"
#include "ops/support/fork.h"

#include <mutex>

namespace smalti::internal::importers {
namespace {

struct Registry {
  ops::ForkSafeMutex mutex;
  std::map<std::pair<std::string, std::string>, CustomRule> rules;
};

/// Never destroyed, since a rule's code is a plugin's.
Registry& registry() {
  static Registry& shared = *new Registry;
  return shared;
}

}  // namespace

void addCustomOperator(const std::string& domain, const std::string& name, const CustomRule& rule) {
  if (domain.empty() || domain == "ai.onnx" || domain.starts_with("ai.onnx."))
    invalidInput("cannot register \"{}\": the domain \"{}\" is ONNX's own", name, domain);
  const std::scoped_lock lock(registry().mutex);
  if (!registry().rules.try_emplace({domain, name}, rule).second)
    invalidInput("\"{}\" of the domain \"{}\" is already registered", name, domain);
}

bool hasRegisteredOperators() {
  const std::scoped_lock lock(registry().mutex);
  return !registry().rules.empty();
}

const CustomRule* findCustomOperator(const std::string& domain, const std::string& name) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().rules.find({domain, name});
  return found == registry().rules.end() ? nullptr : &found->second;
}

}  // namespace smalti::internal::importers
