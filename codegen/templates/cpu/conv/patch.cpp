#include "codegen/templates/cpu/conv/patch.h"

#include <algorithm>
#include <utility>

#include "codegen/templates/common/traversal.h"

namespace smalti::internal::codegen::cpu {

Patch::Patch(const Problem& problem, int64_t lines, int64_t channels, bool planar, bool wholeLines)
    : problem_(problem),
      conv_(std::get<Conv>(problem.stage.anchor)),
      planar_(planar),
      strides_(conv_.windows.size()),
      elements_(planar ? 1 : channels) {
  for (size_t d = strides_.size(); d-- > 0;) {
    const Window& window = conv_.windows[d];
    strides_[d] = elements_;
    Expr span = spanOf(window, d == 0 ? lines : window.output.extent());
    if (d > 0 && wholeLines) span = maximum(span, window.padding + window.input.extent());
    elements_ *= mostOf(span, problem.sizes);
  }
  channelStride_ = planar ? elements_ : 1;
  if (planar) elements_ *= channels;
}

int64_t Patch::bytes() const { return elements_ * bytesOf(problem_.stage.result.type()); }

int64_t Patch::tapStride(int window) const {
  return strides_[window] * conv_.windows[window].dilation;
}

Expr Patch::offsetOf(const Exprs& pixel) const {
  Expr offset = 0;
  for (size_t d = 0; d < pixel.size(); ++d) {
    offset = offset + pixel[d] * (conv_.windows[d].stride * strides_[d]);
  }
  return offset;
}

void Patch::clearPadding(Builder& b, const Share& lines) {
  const ElementType type = problem_.stage.result.type();
  buffer_ = b.scratch(type, elements_);
  const Window& down = conv_.windows[0];
  const Window& across = conv_.windows[1];
  const Expr lane = b.arange(lanesOf(problem_.target, type));
  const Expr span = spanOf(across, across.output.extent());
  b.loop(spanOf(down, lines.count), [&](const Expr& line) {
    const auto clear = [&](const Expr& begin, const Expr& end) {
      sweep(b, maximum(end - begin, 0) * strides_[1], lane,
            [&](const Expr& element, const Expr& mask) {
              b.store(buffer_, line * strides_[0] + begin * strides_[1] + element, 0, mask);
            });
    };
    const Expr input = lines.first * down.stride + line - down.padding;
    b.when((input < 0) | (input >= down.input.extent()), [&] { clear(0, span); });
    clear(0, across.padding);
    clear(across.padding + across.input.extent(), span);
  });
}

void Patch::fill(Builder& b, const Point& image, const Share& lines, const Share& channels) {
  const ElementType type = problem_.stage.result.type();
  buffer_ = b.scratch(type, elements_);
  const int64_t lanes = lanesOf(problem_.target, type);
  const Expr lane =
      b.arange(planar_ ? lanes : std::clamp<int64_t>(channels.count.bounds().high, 1, 2 * lanes));
  const auto inChannel = [&](const Point& point, const Expr& channel) {
    return point.with(conv_.channel, channels.first + channel);
  };

  const auto copyPixel = [&](Point point, const Expr& offset) {
    const Expr inside = std::exchange(point.valid, boolean(true));
    for (const bool padding : {false, true}) {
      b.when(padding ? !inside : inside, [&] {
        sweep(b, channels.count, lane, [&](const Expr& channel, const Expr& mask) {
          point.valid = mask;
          b.store(buffer_, offset + channel, padding ? 0 : inChannel(point, channel)(conv_.input),
                  mask);
        });
      });
    }
  };

  std::function<void(size_t, const Point&, const Expr&)> copyFrom;
  copyFrom = [&](size_t d, const Point& outer, const Expr& offset) {
    if (d == strides_.size()) return copyPixel(outer, offset);
    const Window& window = conv_.windows[d];
    const Expr span = spanOf(window, d == 0 ? lines.count : window.output.extent());
    const auto at = [&](const Expr& position) {
      const Expr input = (d == 0 ? lines.first * window.stride : 0) + position - window.padding;
      return outer.with(window.input, input)
          .onlyIf(input >= 0)
          .onlyIf(input < window.input.extent());
    };
    if (planar_ && d + 1 == strides_.size()) {
      return sweep(b, span, lane, [&](const Expr& position, const Expr& mask) {
        b.store(buffer_, offset + position, orZero(at(position), conv_.input), mask);
      });
    }
    b.loop(span, [&](const Expr& position) {
      copyFrom(d + 1, at(position), offset + position * strides_[d]);
    });
  };

  if (!planar_) return copyFrom(0, image, 0);
  b.loop(channels.count, [&](const Expr& channel) {
    copyFrom(0, inChannel(image, channel), channel * channelStride_);
  });
}

}  // namespace smalti::internal::codegen::cpu
