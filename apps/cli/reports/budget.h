#pragma once

// What `build` and `quantize` share under --max-error.

#include <smalti/budget.h>

#include "cli/arguments/arguments.h"

namespace smalti::cli {

/// Reads the inputs of --check.
ErrorBudget budgetOf(const Arguments& arguments, double maxError);

void printReport(const BudgetReport& report, double maxError);

}  // namespace smalti::cli
