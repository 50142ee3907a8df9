#pragma once

#include <nanobind/nanobind.h>

namespace smalti::python {

/// Adds the class Generator: smalti/generation.h, for smalti._generation.
void defineGenerator(nanobind::module_& module);

}  // namespace smalti::python
