#pragma once

// Writing models, for a smalti._budget.Request. The results are the fields of a BudgetReport, or
// None if the request has no budget.

#include <nanobind/nanobind.h>

#include <map>
#include <string>

namespace smalti::python {

namespace nb = nanobind;

/// `generator` is None, or its sizes.
nb::object buildFor(nb::handle request, const std::string& target, bool compact,
                    const std::map<std::string, std::string>& state, const nb::dict& pinned,
                    nb::handle generator);
nb::object quantizeWithin(nb::handle request, const std::string& type);

}  // namespace smalti::python
