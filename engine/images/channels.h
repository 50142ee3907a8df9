#pragma once

#include "ops/types/tensor.h"

namespace smalti::internal::engine {

/// An Image's pixels as grey (1 channel), RGB (3) or RGB and alpha (4). Alpha is dropped, not
/// blended, or is added as opaque. Grey is by ITU-R BT.601's weights.
ops::Tensor withChannels(const ops::Tensor& pixels, int channels);

}  // namespace smalti::internal::engine
