#pragma once

// What a measurement was made on.

#include "cli/arguments/arguments.h"

namespace smalti::cli {

struct InputReport {
  std::string name;
  ElementType type;
  Shape shape;
  std::string source;  ///< Its file or literal, or what kind of values were made up
  bool isMadeUp = false;
  /// The dynamic dimensions whose sizes were made up too: "batch=1".
  std::vector<std::string> madeUpSizes;
};

/// `inputs` are those that the arguments gave for `ports`.
std::vector<InputReport> reportInputs(const Arguments& arguments, const std::vector<Port>& ports,
                                      const std::vector<Tensor>& inputs);

/// "x float32[1,128], made up: normally distributed, with batch=1"
std::string describeInput(const InputReport& input);

}  // namespace smalti::cli
