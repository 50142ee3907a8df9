#pragma once

namespace smalti::internal::codegen {

enum class CodeForm {
  LlvmIr,    ///< Optimised, as text
  Assembly,  ///< The target's assembly language
  Loadable,  ///< What a GPU's driver takes, or an object file for HostCode
};

}  // namespace smalti::internal::codegen
