#pragma once

#include <smalti/error.h>

#include "arguments.h"

namespace smalti::cli {

enum class Status { Done = 0, Failed = 1, InvalidInput = 2, Unsupported = 3 };

constexpr Status statusOf(ErrorKind kind) {
  return kind == ErrorKind::InvalidInput  ? Status::InvalidInput
         : kind == ErrorKind::Unsupported ? Status::Unsupported
                                          : Status::Failed;
}

Status run(const Arguments& arguments);
Status bench(const Arguments& arguments);
Status verify(const Arguments& arguments);
Status inspect(const Arguments& arguments);
Status build(const Arguments& arguments);
Status quantize(const Arguments& arguments);
Status compare(const Arguments& arguments);

}  // namespace smalti::cli
