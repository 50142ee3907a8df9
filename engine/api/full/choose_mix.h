#pragma once

// Which mixes of precisions are tried for a budget, and which of them is taken.

#include "engine/api/full/trials.h"

namespace smalti::detail {

struct Choice {
  Mix mix;
  BudgetReport report;
};

/// Goes down from float32 to 16 bits and then to 8, as far as the device has them, and takes the
/// mix within `maxError` that ran fastest.
Choice chooseFastestMix(Trials& trials, double maxError);

/// Takes the mix within `maxError` that has the most in `type`, and the rest in Options::precision.
Choice chooseQuantizedMix(Trials& trials, QuantizedType type, double maxError);

}  // namespace smalti::detail
