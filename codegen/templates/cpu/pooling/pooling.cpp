// Reductions over windows that slide along the vectors, as in the pooling of an NCHW image. Read in
// place, each tap would need a mask of its own, or a gather. A task instead takes three steps:
//
//   padded[y, p]  = the term at that place, which in the padding is the identity
//   across[y, x]  = the total of padded[y, x * stride + tap]
//   result[y, x]  = the total of across[y * stride + tap, x]
//
// The second runs on from one line to the next, so short lines fill its vectors too.

#include <algorithm>
#include <bit>
#include <cmath>

#include "codegen/templates/common/traversal.h"
#include "codegen/templates/cpu/common/parts.h"

namespace smalti::internal::codegen {
namespace cpu {
namespace {

/// Of either step, which unrolls them.
constexpr int64_t mostTaps = 16;
/// A vector with a longer stride is gathered.
constexpr int64_t longestStride = 8;

/// A dimension of the result. One without a window has a single tap.
struct Dimension {
  Exprs outputs;
  Exprs places;  ///< What stands for `outputs` in the term
  int64_t taps = 1, stride = 1;

  Expr spanOf(const Expr& count) const { return (count - 1) * stride + taps; }
};

struct Pooling {
  std::vector<Dimension> dimensions;  ///< In the order of the input's memory
  Expr term;
};

/// Makes `dimension` a window, if the term depends on its output and `tap` only through the place
/// `output * stride + tap`.
bool takeWindow(Dimension& dimension, const Expr& tap, Expr& term) {
  const Expr output = dimension.outputs[0];
  Dimension window{.outputs = {output}, .taps = tap.extent().integer().value_or(0)};
  for (; dimension.taps == 1 && window.stride <= std::min(window.taps, mostTaps); ++window.stride) {
    window.places = {axis(tap.id(), maximum(window.spanOf(output.extent()), 0))};
    const Expr placed = substitute(term, {output, tap}, {0, window.places[0]});
    if (substitute(placed, window.places, {output * window.stride + tap}) != term) continue;
    dimension = window;
    term = placed;
    return true;
  }
  return false;
}

/// Its first dimension has all the axes outside the windows.
std::optional<Pooling> asPooling(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  const auto& [inner, steps] = std::get<Reductions>(stage.anchor);
  Expr term = steps[0].body;
  const Expr read = mainLoad(term);
  const auto isAlongRow = [&](const Output& it) { return containsAny(it.offset, inner); };
  if (steps.size() > 1 || !read.defined() || !isFloat(term.type()) ||
      computeType(term.type()) != term.type() || std::ranges::any_of(stage.outputs, isAlongRow) ||
      varying(inner) != inner || sizeOf(inner, sizes) > mostTaps * mostTaps) {
    return std::nullopt;
  }
  std::vector<Dimension> found{{}};
  for (const Expr& output : inMemoryOrder(stage.axes, read.operand(0), sizes))
    found.push_back({{output}, {output}});
  for (const Expr& tap : inner) {
    if (std::none_of(found.rbegin(), found.rend() - 1,
                     [&](Dimension& it) { return takeWindow(it, tap, term); }))
      return std::nullopt;
  }
  while (found.size() > 2 && found[1].taps == 1) {
    found[0].outputs.push_back(found[1].outputs[0]);
    found.erase(found.begin() + 1);
  }
  found[0].places = found[0].outputs;
  if (found.size() < 2) return std::nullopt;
  return Pooling{found, term};
}

bool isWorthCopying(const Problem& problem, const Pooling& pooling) {
  const Dimension& last = pooling.dimensions.back();
  const Expr read = mainLoad(pooling.term);
  int64_t outerTaps = 1;
  for (const Dimension& it : pooling.dimensions) outerTaps *= &it == &last ? 1 : it.taps;
  // The second step also totals the windows that run over the end of a line.
  const bool wastesHalf = sizeOf(last.outputs, problem.sizes) * last.stride < last.taps - 1;
  return read.defined() && strideOf(read.operand(0), last.places[0]) == 1 &&
         last.taps <= mostTaps && outerTaps <= mostTaps && last.stride <= longestStride &&
         !wastesHalf && (last.stride > 1 || contains(read.mask(), last.places[0]));
}

Expr inPairs(std::span<const Expr> terms, const Plane& join) {
  if (terms.size() == 1) return terms[0];
  const size_t half = std::bit_ceil(terms.size()) / 2;
  return join(inPairs(terms.first(half), join), inPairs(terms.subspan(half), join));
}

class PoolingWriter {
 public:
  PoolingWriter(const Problem& problem, const Pooling& pooling)
      : problem_(problem),
        dimensions_(pooling.dimensions),
        term_(pooling.term),
        step_(std::get<Reductions>(problem.stage.anchor).steps[0]),
        lanes_(problem.target.vectorBytes / 4),
        b_(problem.stage, "pooling") {}

  Program write() {
    const int64_t stride = dimensions_.back().stride;
    const int64_t elements = chooseShares();
    // Whole vectors run past the end.
    padded_ = b_.scratch(term_.type(), elements + (lanes_ + 1) * stride + mostTaps);
    across_ = b_.scratch(term_.type(), elements / stride + lanes_);
    for (size_t d = 0; d < shares_.size(); ++d)
      spans_.push_back(maximum(dimensions_[d].spanOf(shares_[d].count), 0));
    pitch_ = ceilDivide(spans_.back(), stride);
    forEitherLength(spans_.back(), [&](bool isShort) { pad(0, {}, 0, isShort); });
    totalAcross();
    forEitherLength(shares_.back().count, [&](bool isShort) { totalDown(0, {}, {0}, isShort); });
    return b_.finish(problem_.sizes);
  }

 private:
  /// Declares the tasks, and gives the most elements that one pads. Those fill a third of the
  /// first-level cache, unless a task would then pad most of its lines for a second time.
  int64_t chooseShares() {
    const int64_t room = problem_.target.level1Bytes / 3 / bytesOf(term_.type());
    constexpr int64_t spansPerOverlap = 8;
    std::vector<int64_t> blocks(dimensions_.size());
    Shape grid(dimensions_.size());
    int64_t elements = 1;
    for (size_t d = dimensions_.size(); d-- > 0;) {
      const Dimension& it = dimensions_[d];
      const int64_t count = sizeOf(it.outputs, problem_.sizes);
      const int64_t span = std::max(room / elements, spansPerOverlap * (it.taps - it.stride));
      blocks[d] = divideUp(count, divideUp(count, std::max<int64_t>(span / it.stride, 1)));
      if (d + 1 == dimensions_.size() && blocks[d] < count) blocks[d] = roundUp(blocks[d], lanes_);
      grid[d] = blocks[d] < count ? ceilDivide(countOf(it.outputs), blocks[d]) : 1;
      elements *= roundUp(*it.spanOf(blocks[d]).integer(), it.stride);
    }
    grid[0] = grid[0] * minimum(countOf(problem_.stage.axes), 1);
    const Exprs task = b_.tasks(grid);
    for (size_t d = 0; d < blocks.size(); ++d) {
      const Expr count = countOf(dimensions_[d].outputs);
      shares_.push_back(mostOf(count, problem_.sizes) <= blocks[d]
                            ? Share(0, count)
                            : Share(count, blocks[d], task[d]));
    }
    return elements;
  }

  /// Lines of a dynamic length that fit in one vector get code without a loop, which would take
  /// longer than their work does.
  void forEitherLength(const Expr& length, const std::function<void(bool isShort)>& body) {
    const bool mayBeShort = !length.integer() && mostOf(length, problem_.sizes) < 4 * lanes_;
    const Expr isShort = boolean(mayBeShort) & (length <= lanes_);
    b_.when(isShort, [&] { body(true); });
    b_.when(!isShort, [&] { body(false); });
  }

  /// Copies dimension `d` and those inside it. `line` counts along those outside it.
  void pad(size_t d, const Point& point, const Expr& line, bool isShort) {
    const Dimension& it = dimensions_[d];
    const Expr first = shares_[d].first * it.stride;
    if (d + 1 < dimensions_.size()) {
      return b_.loop(spans_[d], [&](const Expr& place) {
        pad(d + 1, point.within(it.places, first + place), line * spans_[d] + place, isShort);
      });
    }
    // What a line's last vector stores past its end, the next line overwrites.
    const auto copy = [&](const Expr& place, const Expr& inside) {
      b_.store(padded_, line * pitch_ * it.stride + place,
               point.within(it.places, first + place).onlyIf(inside)(term_));
    };
    const Expr lane = b_.arange(lanes_);
    isShort ? copy(lane, lane < spans_[d]) : sweep(b_, spans_[d], lane, copy);
  }

  void totalAcross() {
    const Dimension& last = dimensions_.back();
    const Expr lane = b_.arange(lanes_);
    const Expr count = product(std::span(spans_).first(spans_.size() - 1)) * pitch_;
    b_.loop(ceilDivide(count, lanes_), [&](const Expr& vector) {
      const Expr window = vector * lanes_ + lane;
      Exprs terms;
      for (int64_t tap = 0; tap < last.taps; ++tap)
        terms.push_back(b_.load(padded_, window * last.stride + tap));
      b_.store(across_, window, totalOf(terms));
    });
  }

  /// `lines` has the one under each tap of the dimensions outside `d`.
  void totalDown(size_t d, const Point& point, const Exprs& lines, bool isShort) {
    const Dimension& it = dimensions_[d];
    const Share& share = shares_[d];
    if (d + 1 < dimensions_.size()) {
      return b_.loop(share.count, [&](const Expr& output) {
        Exprs under;
        for (const Expr& line : lines) {
          for (int64_t tap = 0; tap < it.taps; ++tap)
            under.push_back(line * spans_[d] + output * it.stride + tap);
        }
        totalDown(d + 1, point.within(it.outputs, share.first + output), under, isShort);
      });
    }
    const auto store = [&](const Expr& output, const Expr& inside, const Expr&) {
      const Expr total = b_.keep(totalOf(mapped(
          lines, [&](const Expr& line) { return b_.load(across_, line * pitch_ + output); })));
      const Point here = point.within(it.outputs, share.first + output).onlyIf(inside);
      for (const Output& stored : problem_.stage.outputs)
        storeOutput(b_, stored, here.with(step_.result, total));
    };
    if (!isShort) return sweepVectors(b_, problem_.target, share.count, lanes_, store);
    const Expr lane = b_.arange(
        std::min<int64_t>(std::bit_ceil<uint64_t>(mostOf(share.count, problem_.sizes)), lanes_));
    store(lane, lane < share.count, lane);
  }

  Expr totalOf(const Exprs& terms) const {
    const Combiner combiner = step_.combiner;
    if (terms.size() < 3 || (combiner != Combiner::Maximum && combiner != Combiner::Minimum))
      return inPairs(terms, [&](const Expr& a, const Expr& b) { return combine(combiner, a, b); });
    // One test of the terms for NaNs takes half the instructions of a test at each step.
    const Expr extreme = inPairs(terms, [&](const Expr& a, const Expr& b) {
      return where(combiner == Combiner::Maximum ? a < b : b < a, b, a);
    });
    const Exprs numbers = mapped(terms, [](const Expr& it) { return equal(it, it); });
    return where(inPairs(numbers, std::bit_and()), extreme, realConstant(extreme.type(), NAN));
  }

  const Problem& problem_;
  const std::vector<Dimension>& dimensions_;
  Expr term_;
  const Reductions::Step& step_;
  int64_t lanes_;
  Builder b_;

  std::vector<Share> shares_;  ///< The task's outputs along each dimension
  Shape spans_;                ///< The places that those read
  Expr pitch_;                 ///< Between the lines of `across_`
  // Scratch buffers
  int padded_ = 0;
  int across_ = 0;
};

}  // namespace
}  // namespace cpu

Candidates cpuReductionCandidates(const Problem& problem) {
  const std::optional<cpu::Pooling> pooling = cpu::asPooling(problem);
  if (!pooling || !cpu::isWorthCopying(problem, *pooling)) return reductionCandidates(problem);
  return {[=] { return cpu::PoolingWriter(problem, *pooling).write(); }};
}

}  // namespace smalti::internal::codegen
