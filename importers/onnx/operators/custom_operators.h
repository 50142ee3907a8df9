#pragma once

namespace smalti::internal::importers {

/// Whether this process has registered any operator of its own.
bool hasRegisteredOperators();

}  // namespace smalti::internal::importers
