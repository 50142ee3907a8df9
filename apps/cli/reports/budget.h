#pragma once

// What `build` and `quantize` share under --max-error.

#include <smalti/budget.h>

#include "cli/arguments/arguments.h"

namespace smalti::cli {

/// Reads the inputs of --check.
ErrorBudget budgetOf(const Arguments& arguments, double maxError);

/// A line for each output.
void printErrors(const std::vector<OutputError>& errors);
void printReport(const BudgetReport& report, double maxError);

}  // namespace smalti::cli
