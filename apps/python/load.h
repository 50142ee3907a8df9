#pragma once

#include <optional>

#include "arrays.h"

namespace smalti::python {

using Ranges = std::vector<std::pair<int64_t, int64_t>>;

/// `source` is a path or bytes. `overrides` is None, or a smalti._options.Overrides.
Model load(nb::handle source, const std::string& device, std::optional<Precision> precision,
           int threads, const std::map<std::string, Ranges>& shapes,
           const std::map<std::string, std::string>& state, bool tune, nb::handle overrides);

}  // namespace smalti::python
