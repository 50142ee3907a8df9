#pragma once

#include <string>

#include "codegen/backends/cpu/host_code.h"
#include "codegen/llvm/module.h"
#include "codegen/tile/geometry.h"

namespace smalti::internal::codegen {

/// Lowers a program to one function called `program.name`. Safe to call from several threads.
std::string compile(const Program& program, const Target& target,
                    CodeForm form = CodeForm::Loadable);

struct Assembled {
  std::string code;
  std::string log;
};

/// Loadable code with the driver's part of compiling it done too, if the vendor has an assembler
/// for that and it is installed; otherwise as it is.
Assembled assembleAhead(std::string loadable, const Target& target);

/// Takes no compilation.
Geometry geometryOf(const Program& program, const Target& target);

}  // namespace smalti::internal::codegen
