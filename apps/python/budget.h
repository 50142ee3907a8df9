#pragma once

// smalti/budget.h, for a smalti._budget.Request. The results are the fields of a BudgetReport.

#include <nanobind/nanobind.h>

#include <string>

namespace smalti::python {

namespace nb = nanobind;

nb::dict buildWithin(nb::handle request, const std::string& target, bool compact);
nb::dict quantizeWithin(nb::handle request, const std::string& type);

}  // namespace smalti::python
