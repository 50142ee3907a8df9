#pragma once

// The arithmetic of a convolution of small groups on a GPU. Each thread takes a few features of a
// strip of pixels, and reuses every input across the strip's windows.

#include "codegen/templates/common/handover.h"

namespace smalti::internal::codegen {

struct Strip {
  int64_t channels;  ///< Of one thread
  int64_t pixels;    ///< Along the last dimension
};

/// The longest strip that registers hold, or one pixel less if that wastes less of a line.
inline int64_t longestStripFor(int64_t width) {
  return roundUp(width, 7) <= roundUp(width, 8) ? 7 : 8;
}

/// The columns of a filter whose weights, and the inputs under them, registers hold at once.
inline int64_t columnsAtOnce(int64_t width) { return width <= 16 ? width : 8; }

/// Gives the input under one `column` of the filter for one `pixel` of a strip. `tap` is the
/// strip's place, with a position for the taps of the other windows and in the group's channels.
using InputReader = std::function<Expr(const Point& tap, const Expr& pixel, const Expr& column)>;

/// Reads the Conv's own input.
InputReader readerOf(const Conv& conv);

/// The axes that count the strips of one image; the last is along a line.
Exprs stripAxes(Builder& b, const Conv& conv, int64_t pixels);

/// Convolves the strip that `along` counts at `place`, and gives the point of each of its pixels,
/// with its result.
std::vector<Point> convolveStrip(Builder& b, const Stage& stage, const Strip& strip,
                                 const Point& place, const Expr& along, const Exprs& lanes,
                                 const InputReader& read);

/// Stores a depthwise Conv's results, and adds up its planes if a pooling follows.
class PlaneWriter {
 public:
  /// The tile axes of strips and of channels.
  PlaneWriter(Builder& b, const Stage& stage, const std::optional<TrailingSum>& pooling,
              const Expr& strips, const Expr& channels);

  void write(const std::vector<Point>& pixels);
  /// Once all the pixels of `plane` have been written.
  void finish(const Point& plane);

 private:
  Builder& b_;
  const Stage& stage_;
  const std::optional<TrailingSum>& pooling_;
  Exprs lanes_;
  Expr partial_;
};

}  // namespace smalti::internal::codegen
