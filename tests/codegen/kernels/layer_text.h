#pragma once

// The layers that networks are made of, at any size, as modelOf takes them.

#include <string>
#include <string_view>

namespace smalti::internal::tests {

using Text = std::string_view;

/// A model with one float output, y.
std::string model(Text inputs, Text body, Text constants = {});

std::string dense(Text rows, int depth, int columns, Text activation = "Identity");
std::string denseResidual(Text rows, int depth, int columns);

/// Of every four weights along the depth, only the two largest are left, and those only if large.
std::string sparse(Text rows, int depth, int columns);

std::string product(Text left, Text right);
std::string conv(Text input, int features, Text filter, Text attributes = "group = 1");

/// The same between two pointwise convolutions, so that it meets the layouts of a network's inside.
std::string innerConv(Text images, Text pixels, int channels, int features, Text filter,
                      Text attributes);

/// `masking` makes `masked` from `scores`; `after` makes `weights` from `softmax`.
std::string attention(Text batch, Text queries, Text keys, int depth, Text moreInputs = "",
                      Text masking = "masked = Identity(scores)",
                      Text after = "weights = Identity(softmax)");

std::string causalAttention(Text batch, int length, int depth);
std::string layerNorm(Text rows, int width);
std::string bertLayer(Text batch, Text length, int heads, int depth);

/// A stem, a bottleneck with a strided shortcut, and a classifier.
std::string resnet(Text images, int side, int width);

/// Two products, with a residual and an activation between them. `keepsMiddle` makes a third
/// kernel read what the first hands to the second.
std::string backToBack(Text rows, int depth, int middle, int columns, bool keepsMiddle);

std::string squeezeAndExcite(Text images, Text pixels, int channels, int filter, int stride);

/// An inverted residual block: a product widens the channels for a depthwise convolution.
std::string invertedResidual(Text images, Text pixels, int channels, int filter, Text attributes,
                             bool squeezes);

/// A norm between two products, whose result is also the residual of a third.
std::string normBetween(Text rows, int width, int columns, Text norm);

}  // namespace smalti::internal::tests
