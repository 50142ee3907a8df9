#include "codegen/templates/cpu/conv/patch.h"

#include <algorithm>
#include <utility>

#include "codegen/templates/common/traversal.h"

namespace smalti::internal::codegen::cpu {

bool liesInPlanes(const Problem& problem, const Conv& conv) {
  return runsAlong(problem, conv.input, {conv.windows.back().input}, {conv.channel});
}

Patch::Patch(const Problem& problem, int64_t lines, int64_t channels, PatchShape shape)
    : problem_(problem),
      conv_(std::get<Conv>(problem.stage.anchor)),
      shape_(shape),
      strides_(conv_.windows.size()),
      elements_(shape.planar ? 1 : channels) {
  for (size_t d = strides_.size(); d-- > 0;) {
    const Window& window = conv_.windows[d];
    strides_[d] = elements_;
    Expr span = spanAlong(d, lines);
    if (d > 0 && shape.wholeLines) span = maximum(span, window.padding + window.input.extent());
    elements_ *= mostOf(span, problem.sizes);
  }
  channelStride_ = shape.planar ? elements_ : 1;
  if (shape.planar) elements_ *= channels;
}

void Patch::allocate(Builder& b) {
  buffer_ = b.scratch(problem_.stage.result.type(), elements_);
  bool varies = false;
  for (size_t d = strides_.size(); d-- > 0;) {
    if (varies) strides_[d] = b.parameter(strides_[d]);
    varies |= !conv_.windows[d].output.extent().integer();
  }
  if (shape_.planar) channelStride_ = b.parameter(channelStride_);
}

Expr Patch::spanAlong(size_t window, const Expr& lines) const {
  const Expr outputs = window == 0 ? lines : conv_.windows[window].output.extent();
  const int64_t run = window + 1 == conv_.windows.size() ? shape_.run : 1;
  // Without outputs, a stride that is longer than the window would make it negative.
  return maximum(spanOf(conv_.windows[window], ceilDivide(outputs, run) * run), 0);
}

Exprs Patch::depthAxes() const {
  Exprs axes = mapped(conv_.windows, &Window::tap);
  axes.insert(shape_.planar ? axes.begin() : axes.end(), conv_.groupChannel);
  return axes;
}

void Patch::forEachRun(Builder& b, const RunBody& body, const std::vector<Share>& taps) const {
  struct Run {
    Expr length;
    Expr stride;
    std::optional<Share> taken;
  };
  std::vector<Run> runs;
  size_t window = 0;
  for (const Expr& position : depthAxes()) {
    const bool isTap = position != conv_.groupChannel, isCut = isTap && window < taps.size();
    const Expr stride = isTap ? tapStride(window++) : channelStride_;
    if (position.extent() == 1) continue;
    if (isCut) {
      runs.push_back({position.extent(), stride, taps[window - 1]});
      continue;
    }
    if (runs.empty() || runs.back().taken || position.extent() * stride != runs.back().stride)
      runs.push_back({1, 0});
    runs.back() = {runs.back().length * position.extent(), stride};
  }
  if (runs.empty() || runs.back().taken) runs.push_back({1, 1});

  std::function<void(size_t, const Expr&, const Expr&)> loopFrom;
  loopFrom = [&](size_t number, const Expr& at, const Expr& outer) {
    const Run& run = runs[number];
    if (number + 1 == runs.size())
      return body(
          run.length, [&](const Expr& k) { return at + k * run.stride; }, outer * run.length);
    const Share taken = run.taken.value_or(Share(0, run.length));
    b.loop(taken.count, [&](const Expr& counter) {
      const Expr step = taken.first + counter;
      loopFrom(number + 1, at + step * run.stride, outer * run.length + step);
    });
  };
  loopFrom(0, 0, 0);
}

int64_t Patch::bytes() const { return elements_ * bytesOf(problem_.stage.result.type()); }

Expr Patch::tapStride(int window) const {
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
  allocate(b);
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

void Patch::fill(Builder& b, const Point& image, const Share& lines, const Share& channels,
                 const Exprs& margins) {
  const ElementType type = problem_.stage.result.type();
  allocate(b);
  const int64_t lanes = lanesOf(problem_.target, type);
  // Vectors run the way that the input lies, unless it has too few channels to fill half of one.
  const bool alongLines =
      liesInPlanes(problem_, conv_) || (shape_.planar && isTrue(channels.count < lanes / 2));
  const bool transposes = alongLines != shape_.planar;
  const Expr lane = b.arange(
      alongLines ? lanes : std::clamp<int64_t>(channels.count.bounds().high, 1, 2 * lanes));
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

  // The `span` pixels from `first` on. Only those of the input are transposed, and need no mask.
  const auto transposeLine = [&](Point line, const Expr& first, const Expr& span,
                                 const Expr& offset) {
    const Expr& input = conv_.windows.back().input;
    const Expr& pitch = strides_.back();
    const auto clear = [&](const Expr& begin, const Expr& end) {
      sweep(b, maximum(end - begin, 0) * pitch, lane, [&](const Expr& element, const Expr& mask) {
        b.store(buffer_, offset + begin * pitch + element, 0, mask);
      });
    };
    const Expr before = minimum(maximum(-first, 0), span);
    const Expr count = maximum(minimum(input.extent() - first, span) - before, 0);
    const Expr inside = std::exchange(line.valid, boolean(true));
    b.when(!inside, [&] { clear(0, span); });
    b.when(inside, [&] {
      clear(0, before);
      copyToScratch(
          b, problem_.target, buffer_, count, channels.count, true,
          [&](const Expr& pixel, const Expr& channel) {
            return offset + (before + pixel) * pitch + channel;
          },
          [&](const Expr& pixel, const Expr& channel) {
            return inChannel(line.with(input, first + before + pixel), channel)(conv_.input);
          });
      clear(before + count, span);
    });
  };

  std::function<void(size_t, const Point&, const Expr&)> copyFrom;
  copyFrom = [&](size_t d, const Point& outer, Expr offset) {
    if (d == strides_.size()) return copyPixel(outer, offset);
    const Window& window = conv_.windows[d];
    Expr span = spanAlong(d, lines.count);
    Expr first = (d == 0 ? lines.first * window.stride : 0) - window.padding;
    if (!margins.empty()) {
      const Expr skipped = maximum(-margins[d] - first, 0);
      span = maximum(minimum(span, window.input.extent() + margins[d] - first) - skipped, 0);
      first = first + skipped;
      offset = offset + skipped * strides_[d];
    }
    const auto at = [&](const Expr& position) {
      const Expr input = first + position;
      return outer.with(window.input, input)
          .onlyIf(input >= 0)
          .onlyIf(input < window.input.extent());
    };
    if (transposes && d + 1 == strides_.size()) {
      if (alongLines) return transposeLine(outer, first, span, offset);
      return copyToScratch(
          b, problem_.target, buffer_, channels.count, span, true,
          [&](const Expr& channel, const Expr& position) {
            return offset + position + channel * channelStride_;
          },
          [&](const Expr& channel, const Expr& position) {
            return orZero(inChannel(at(position), channel), conv_.input);
          });
    }
    if (alongLines && d + 1 == strides_.size()) {
      return sweep(b, span, lane, [&](const Expr& position, const Expr& mask) {
        b.store(buffer_, offset + position, orZero(at(position), conv_.input), mask);
      });
    }
    b.loop(span, [&](const Expr& position) {
      copyFrom(d + 1, at(position), offset + position * strides_[d]);
    });
  };

  if (transposes || !alongLines) return copyFrom(0, image, 0);
  b.loop(channels.count, [&](const Expr& channel) {
    copyFrom(0, inChannel(image, channel), channel * channelStride_);
  });
}

}  // namespace smalti::internal::codegen::cpu
