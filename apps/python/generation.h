#pragma once

#include <nanobind/nanobind.h>
#include <smalti/generation.h>

namespace smalti::python {

/// Adds the class Generator: smalti/generation.h, for smalti._generation.
/// From a smalti._generation.GeneratorSizes.
GeneratorOptions generatorSizesOf(const nanobind::dict& given);

void defineGenerator(nanobind::module_& module);

}  // namespace smalti::python
