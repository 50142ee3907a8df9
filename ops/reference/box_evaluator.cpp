#include "ops/reference/box_evaluator.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ops/expr/expr_walk.h"
#include "ops/reference/lanes.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

/// Axes past the 63rd share a bit, which only costs repeated steps.
uint64_t bitOf(size_t axis) { return uint64_t{1} << std::min<size_t>(axis, 63); }

Expr offsetOf(const Expr& load, const Tensor& tensor) {
  if (load.indices().size() == 1) return load.indices()[0];
  SMALTI_CHECK(load.indices().size() == tensor.shape().size());
  return flatten(load.indices(), Shape(tensor.shape().begin(), tensor.shape().end()));
}

/// The sums of strides * positions over a box, with the first of `axes` moving fastest.
template <class Entry>
void fillTable(std::vector<Entry>& table, const Box& box, const std::vector<int>& axes,
               const Sizes& strides) {
  table.assign(box.lanes(), 0);
  int64_t filled = 1;
  for (int axis : axes) {
    const int64_t end = filled * box.size[axis], stride = strides[axis];
    for (int64_t i = filled; i < end; ++i) table[i] = table[i - filled] + stride;
    filled = end;
  }
}

}  // namespace

int Box::lanes() const { return std::accumulate(size.begin(), size.end(), 1, std::multiplies()); }

void LinearIndex::resize(const Box& box) {
  std::vector<int> axes(strides.size());
  std::iota(axes.rbegin(), axes.rend(), 0);
  Sizes laneStrides(strides.size());
  int lanes = run = 1;
  for (int axis : axes) {
    laneStrides[axis] = lanes;
    lanes *= static_cast<int>(box.size[axis]);
    if (run == laneStrides[axis] && strides[axis] == run) run = lanes;
  }
  fillTable(table, box, axes, strides);
  std::stable_sort(axes.begin(), axes.end(),
                   [&](int a, int b) { return std::abs(strides[a]) < std::abs(strides[b]); });
  fillTable(order, box, axes, laneStrides);
}

int64_t LinearIndex::firstIn(const Box& box) const {
  int64_t first = constant;
  for (size_t axis = 0; axis < strides.size(); ++axis) first += strides[axis] * box.origin[axis];
  return first;
}

BoxEvaluator::BoxEvaluator(const Exprs& axes, const Expr& body, const TensorSource& source,
                           const SymbolValues& symbols)
    : axes_(axes) {
  const Expr concrete = rewrite(body, [&](const Expr& node) {
    return node.op() == Op::Symbol ? Expr(ops::evaluate(node, symbols)) : node;
  });
  for (const Expr& load : collect(concrete, Op::Load)) {
    if (!tensors_.contains(load.id())) tensors_.emplace(load.id(), source(load.id()));
  }
  // Values go operands first, so that stepFor recurses only through index arithmetic.
  forEachNode(concrete, [&](const Expr& node) {
    if (node.type() != ElementType::Index && node.op() != Op::Constant) stepFor(node);
  });
  result_ = stepFor(concrete);
}

int BoxEvaluator::add(Step step) {
  for (size_t axis = 0; axis < step.linear.strides.size(); ++axis) {
    if (step.linear.strides[axis] != 0) step.dependsOn |= bitOf(axis);
  }
  for (int operand : step.operands) {
    if (operand != none) step.dependsOn |= steps_[operand].dependsOn;
  }
  steps_.push_back(std::move(step));
  return static_cast<int>(steps_.size()) - 1;
}

Exprs BoxEvaluator::splitLinear(const Expr& index, LinearIndex& linear) const {
  linear.strides.assign(axes_.size(), 0);
  Exprs rest;
  for (const Expr& term : termsOf(index)) {
    const bool isScaled =
        term.op() == Op::Multiply && term.operands().size() == 2 && term.operand(1).integer();
    const Expr& atom = isScaled ? term.operand(0) : term;
    if (term.integer()) {
      linear.constant += *term.integer();
    } else if (atom.op() == Op::Axis) {
      const auto found = std::find(axes_.begin(), axes_.end(), atom);
      if (found == axes_.end()) internalError("{} is not an axis of the result", toString(atom));
      linear.strides[found - axes_.begin()] += isScaled ? *term.operand(1).integer() : 1;
    } else {
      rest.push_back(term);
    }
  }
  return rest;
}

int BoxEvaluator::chain(const Expr& node, int first, const Exprs& rest) {
  for (const Expr& operand : rest) {
    const int next = stepFor(operand);
    first = first == none ? next : add({Step::Kind::Operation, node, {first, next, none}});
  }
  return first;
}

BoxEvaluator::Step BoxEvaluator::loadStep(const Expr& node, const Expr& offset) {
  Step step{.kind = Step::Kind::Load, .node = node, .tensor = tensors_.at(node.id())};
  SMALTI_CHECK(computeType(step.tensor.type()) == node.type());
  const Exprs rest = splitLinear(offset, step.linear);
  step.operands[0] = chain(offset, none, rest);
  if (!isTrue(node.mask())) step.operands[1] = stepFor(node.mask());
  if (step.tensor.elements() > dominantElements_) {
    dominantElements_ = step.tensor.elements();
    dominantStrides_ = step.linear.strides;
    // An axis that is cut into digits may well have a contiguous one.
    for (size_t axis = 0; axis < axes_.size() && step.operands[0] != none; ++axis) {
      if (steps_[step.operands[0]].dependsOn & bitOf(axis)) dominantStrides_[axis] = 2;
    }
  }
  return step;
}

int BoxEvaluator::stepFor(const Expr& node) {
  if (const auto found = stepOf_.find(node); found != stepOf_.end()) return found->second;
  const Op op = node.op();
  const bool isIndex = node.type() == ElementType::Index;
  int result = none;
  if (op == Op::Variable) {
    internalError("{} has no value", toString(node));
  } else if (node.real()) {
    result = add({Step::Kind::Real, node});
  } else if (node.integer()) {
    result = add({.kind = Step::Kind::Linear,
                  .node = node,
                  .linear = {*node.integer(), Sizes(axes_.size())}});
  } else if (op == Op::Load) {
    result = add(loadStep(node, offsetOf(node, tensors_.at(node.id()))));
  } else if (isIndex && (op == Op::Axis || op == Op::Add || op == Op::Multiply)) {
    Step linear{Step::Kind::Linear, node};
    const Exprs rest = splitLinear(node, linear.linear);
    const bool hasLinearPart = rest.size() < termsOf(node).size();
    result = hasLinearPart ? chain(node, add(std::move(linear)), rest)
                           : chain(node, none, node.operands());
  } else {
    Step step{Step::Kind::Operation, node};
    for (int i = 0; i < node.operands().size(); ++i) step.operands.at(i) = stepFor(node.operand(i));
    result = add(std::move(step));
  }
  stepOf_.emplace(node, result);
  return result;
}

void BoxEvaluator::resize(const Box& box) {
  const int count = box.lanes();
  uint64_t spanned = 0;
  for (size_t axis = 0; axis < axes_.size(); ++axis) {
    if (box.size[axis] > 1) spanned |= bitOf(axis);
  }
  offsets_.resize(count);
  elements_.resize(count);
  for (Step& step : steps_) {
    step.lanes.resize(count);
    if (step.kind == Step::Kind::Linear || step.kind == Step::Kind::Load) step.linear.resize(box);
    step.uniform = step.kind != Step::Kind::Load && !(step.dependsOn & spanned);
    step.readWhole = false;
    for (const int operand : step.operands) {
      if (operand != none && !step.uniform) steps_[operand].readWhole = true;
    }
  }
  steps_[result_].readWhole = true;
}

const void* BoxEvaluator::evaluate(const Box& box) {
  const int count = box.lanes();
  const bool resized = !previous_ || previous_->size != box.size;
  if (resized) resize(box);
  uint64_t moved = 0;
  for (size_t axis = 0; axis < axes_.size() && !resized; ++axis) {
    if (box.origin[axis] != previous_->origin[axis]) moved |= bitOf(axis);
  }
  for (Step& step : steps_) {
    if (!resized && !(step.dependsOn & moved)) continue;
    run(step, box, step.uniform ? 1 : count);
    if (step.uniform && step.readWhole) {
      const auto repeat = [=](auto* lanes) { std::fill_n(lanes, count, +*lanes); };
      void* lanes = step.lanes.data();
      step.node.type() == ElementType::Float32 ? repeat(static_cast<int32_t*>(lanes))
                                               : repeat(static_cast<int64_t*>(lanes));
    }
    if (step.node.type() == ElementType::Bool) {
      step.trueLanes =
          step.uniform ? step.lanes[0] * count : std::reduce(step.lanes.begin(), step.lanes.end());
    }
  }
  previous_ = box;
  return lanesOf(result_);
}

void BoxEvaluator::run(Step& step, const Box& box, int count) {
  void* lanes = step.lanes.data();
  const auto [a, b, c] = step.operands;
  switch (step.kind) {
    case Step::Kind::Real:
      if (step.node.type() == ElementType::Float32) {
        std::fill_n(static_cast<float*>(lanes), count, static_cast<float>(*step.node.real()));
      } else {
        std::fill_n(static_cast<double*>(lanes), count, *step.node.real());
      }
      return;
    case Step::Kind::Linear:
      std::transform(step.linear.table.begin(), step.linear.table.begin() + count,
                     step.lanes.begin(),
                     [first = step.linear.firstIn(box)](int64_t more) { return first + more; });
      return;
    case Step::Kind::Load: return runLoad(step, box, count);
    case Step::Kind::Operation:
      if (step.node.op() == Op::Select && steps_[a].trueLanes % count == 0) {
        std::copy_n(lanesOf(steps_[a].trueLanes > 0 ? b : c), count, step.lanes.begin());
        return;
      }
      return applyToLanes(step.node, lanes, {lanesOf(a), lanesOf(b), lanesOf(c)}, count);
  }
}

void BoxEvaluator::runLoad(Step& step, const Box& box, int count) {
  const ElementType type = step.tensor.type();
  const int bytes = bytesOf(type);
  const int64_t first = step.linear.firstIn(box), size = step.tensor.elements();
  const int64_t *rest = lanesOf(step.operands[0]), *mask = lanesOf(step.operands[1]);
  if (mask) {
    const auto read = steps_[step.operands[1]].trueLanes;
    if (read == 0) return std::fill(step.lanes.begin(), step.lanes.end(), 0);
    if (read == count) mask = nullptr;
  }

  const int64_t* offsets = step.linear.table.data();
  int64_t low = first, high = first;
  if (rest || mask) {
    int64_t* adjusted = offsets_.data();
    int64_t outside = 0;  // Negative once any offset is
    for (int i = 0; i < count; ++i) {
      // A masked lane reads element 0, and is cleared below.
      const int64_t offset = (first + offsets[i] + (rest ? rest[i] : 0)) & (mask ? -mask[i] : -1);
      outside |= offset | (size - 1 - offset);
      adjusted[i] = offset - first;
    }
    offsets = adjusted;
    low = high = std::min<int64_t>(outside, 0);
  } else {
    for (size_t axis = 0; axis < axes_.size(); ++axis) {
      const int64_t reach = step.linear.strides[axis] * (box.size[axis] - 1);
      (reach < 0 ? low : high) += reach;
    }
  }
  if (low < 0 || high >= size) internalError("{} is out of bounds", toString(step.node));

  void* lanes = step.lanes.data();
  const LanePositions positions{first, offsets, count, rest || mask ? 1 : step.linear.run,
                                step.linear.order.data()};
  if (lanesAreElements(type)) {
    gather(bytes, lanes, step.tensor.data(), positions);
  } else {
    gather(bytes, elements_.data(), step.tensor.data(), positions);
    elementsToLanes(type, lanes, elements_.data(), count);
  }
  if (!mask) return;
  const auto clear = [=](auto* words) {
    for (int i = 0; i < count; ++i) words[i] &= -mask[i];
  };
  step.node.type() == ElementType::Float32 ? clear(static_cast<int32_t*>(lanes))
                                           : clear(static_cast<int64_t*>(lanes));
}

}  // namespace smalti::internal::inline ops
