#include "engine/compiler/fusion/stages/fuse_decoding.h"

#include <algorithm>
#include <utility>

#include "codegen/templates/common/access.h"
#include "codegen/templates/common/decode_attention.h"
#include "codegen/templates/gpu/matmul/gemv.h"
#include "engine/compiler/fusion/stages/kernel_buffers.h"
#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

/// Apart from the ids that any kernel uses.
constexpr int firstNewId = 700;
constexpr size_t mostProducts = 2;
constexpr int64_t mostShares = 16;
constexpr int64_t fewestKeysInShare = 128;

Expr flat(const Exprs& axes) { return flatten(axes, extentsOf(axes)); }

bool touches(const Kernel& kernel, ValueId value) {
  return std::ranges::find(kernel.buffers, value, &Buffer::value) != kernel.buffers.end();
}

bool storesTo(const Kernel& kernel, ValueId value) {
  return std::ranges::any_of(kernel.outputs, [&](const Output& output) {
    return kernel.buffers[output.buffer].value == value;
  });
}

void addOrigins(Kernel& kernel, const Kernel& other) {
  kernel.origins.insert(kernel.origins.end(), other.origins.begin(), other.origins.end());
}

std::optional<Kernel> ifGemv(Kernel kernel) {
  if (!asGemv(kernel) || readsWhatItStores(kernel)) return std::nullopt;
  return kernel;
}

/// A Contract as Reductions.
std::optional<Kernel> asSum(const Kernel& product) {
  const auto* contract = std::get_if<Contract>(&product.anchor);
  if (!contract || !varying(contract->batch).empty() ||
      !codegen::isGemvShaped(contract->rows, contract->columns, contract->depth, contract->right)) {
    return std::nullopt;
  }
  Kernel kernel = product;
  const Expr sum = variable(firstNewId, product.result.type());
  kernel.anchor =
      Reductions{contract->depth, {{Combiner::Sum, contract->left * contract->right, sum}}};
  kernel.axes = varying(product.axes);
  kernel.result = {};
  const bool biased = contract->bias != zeroOf(sum.type());
  for (Output& output : kernel.outputs)
    output.value =
        substitute(output.value, {product.result}, {biased ? sum + contract->bias : sum});
  return ifGemv(std::move(kernel));
}

/// Two matmuls of one operand, the second of which may read the first's results.
std::optional<Kernel> sideBySide(const Graph& graph, Kernel first, Kernel second) {
  auto& steps = std::get<Reductions>(first.anchor).steps;
  adoptBuffers(first, second);
  const auto& other = std::get<Reductions>(second.anchor);
  if (first.axes != second.axes || other.inner != std::get<Reductions>(first.anchor).inner ||
      other.steps.size() != 1 || steps.size() >= mostProducts ||
      first.operandType != second.operandType) {
    return std::nullopt;
  }
  Exprs from{other.steps[0].result};
  Exprs to{variable(firstNewId + static_cast<int>(steps.size()), from[0].type())};
  steps.push_back({Combiner::Sum, other.steps[0].body, to[0]});
  for (const Output& output : first.outputs) {
    from.push_back(load(output.buffer, output.value.type(), {output.offset}));
    to.push_back(asRead(graph[first.buffers[output.buffer].value], output.value, true));
  }
  for (const Output& output : second.outputs)
    first.outputs.push_back({output.buffer, output.offset, substitute(output.value, from, to)});
  addOrigins(first, second);
  return ifGemv(std::move(first));
}

/// A matmul that computes the norm which gives its left operand.
std::optional<Kernel> afterNorm(Kernel norm, Kernel product) {
  if (!std::holds_alternative<Reductions>(norm.anchor) || norm.outputs.size() != 1)
    return std::nullopt;
  adoptBuffers(product, norm);
  const Gemv form = *asGemv(product);
  const auto& theirs = std::get<Reductions>(norm.anchor);
  if (!form.statistics.empty() || countOf(norm.axes) != countOf(form.rows) ||
      countOf(theirs.inner) != form.depth.extent()) {
    return std::nullopt;
  }
  Point place = Point().within(norm.axes, flat(form.rows)).within(theirs.inner, form.depth);
  const Output& normed = norm.outputs[0];
  const Expr read = load(normed.buffer, normed.value.type(), {place(normed.offset)});
  if (read != form.left) return std::nullopt;

  std::vector<Reductions::Step> steps;
  for (const auto& step : theirs.steps) {
    const auto id = static_cast<int>(firstNewId + mostProducts + steps.size());
    steps.push_back({step.combiner, place(step.body), variable(id, step.result.type())});
    place = place.with(step.result, steps.back().result);
  }
  for (size_t n = 0; n < form.weights.size(); ++n)
    steps.push_back({Combiner::Sum, place(normed.value) * form.weights[n], form.results[n]});
  std::get<Reductions>(product.anchor).steps = std::move(steps);
  addOrigins(product, norm);
  return ifGemv(std::move(product));
}

void fuseProducts(FusedModel& model) {
  std::vector<Kernel>& kernels = model.kernels;
  for (Kernel& kernel : kernels) {
    if (auto sum = asSum(kernel)) kernel = std::move(*sum);
  }
  joinNeighbours(model, [&](const Kernel& first, const Kernel& second) {
    return asGemv(first) && asGemv(second) ? sideBySide(model.graph, first, second) : std::nullopt;
  });
  // A norm that no other kernel reads is then left with nothing to store.
  for (auto kernel = kernels.begin(); kernel != kernels.end(); ++kernel) {
    const auto form = asGemv(*kernel);
    if (!form || form->left.op() != Op::Load) continue;
    const ValueId left = kernel->buffers[form->left.id()].value;
    const auto hasLeft = [&](const Kernel& it) { return touches(it, left); };
    const auto norm = std::find_if(kernels.begin(), kernel, hasLeft);
    if (norm == kernel || !storesTo(*norm, left) || std::ranges::count_if(kernels, hasLeft) > 2)
      continue;
    if (auto joined = afterNorm(*norm, *kernel)) *kernel = std::move(*joined);
  }
}

Attention* decodeAttentionIn(Kernel& kernel) {
  auto* attention = std::get_if<Attention>(&kernel.anchor);
  return attention && codegen::isDecodeAttention(*attention) ? attention : nullptr;
}

/// Splits the axis of heads into one of key heads and one of the query heads that share each.
void groupHeads(Kernel& kernel) {
  const Attention before = *decodeAttentionIn(kernel);
  for (const Expr& head : before.batch) {
    const int64_t heads = head.extent().integer().value_or(0);
    for (int64_t members = std::min(heads - 1, largestHeadGroup); members > 1; --members) {
      if (heads % members != 0) continue;
      const Exprs parts{axis(firstNewId, heads / members), axis(firstNewId + 1, members)};
      const auto split = [&](const Expr& expr) { return substitute(expr, {head}, {flat(parts)}); };
      if (contains(split(before.keys), parts[1]) || contains(split(before.values), parts[1]))
        continue;
      forEachExpression(kernel, [&](Expr& expr) { expr = split(expr); });
      for (Exprs* axes : {&kernel.axes, &decodeAttentionIn(kernel)->batch})
        axes->insert(axes->erase(std::ranges::find(*axes, head)), parts.begin(), parts.end());
      return;
    }
  }
}

/// The batch axes that tell an Attention's tasks apart.
Exprs taskAxesOf(const Attention& attention) {
  Exprs axes = attention.batch;
  for (const Expr& position : groupAxesOf(attention)) std::erase(axes, position);
  return axes;
}

/// Has the Attention at `position` do the work of each small kernel that only gives outputs from
/// what it reads too: the new keys and values for a cache. Those kernels are left empty.
void takeAppends(FusedModel& model, size_t position) {
  std::vector<Kernel>& kernels = model.kernels;
  Kernel& host = kernels[position];
  const Attention anchor = *decodeAttentionIn(host);
  const Exprs axes = joined({taskAxesOf(anchor), {anchor.feature}});
  for (Kernel& other : kernels) {
    if (!std::holds_alternative<Pointwise>(other.anchor) || other.outputs.empty() ||
        countOf(other.axes) != countOf(axes)) {
      continue;
    }
    const auto fits = [&](const Buffer& buffer) {
      const auto hasIt = [&](const Kernel& it) { return touches(it, buffer.value); };
      const auto storesIt = [&](const Kernel& it) { return storesTo(it, buffer.value); };
      if (storesIt(other)) return std::ranges::count_if(kernels, hasIt) == 1;
      return std::none_of(kernels.begin() + position, kernels.end(), storesIt);
    };
    const auto isShared = [&](const Buffer& it) { return !it.constant && touches(host, it.value); };
    if (std::ranges::none_of(other.buffers, isShared) || !std::ranges::all_of(other.buffers, fits))
      continue;
    adoptBuffers(host, other);
    const Point place = Point().within(other.axes, flat(axes));
    for (const Output& output : std::exchange(other, {}).outputs)
      host.outputs.push_back({output.buffer, place(output.offset), place(output.value)});
  }
}

int64_t sharesFor(const Attention& attention, const Target& target) {
  const auto tasks = countOf(taskAxesOf(attention)).integer();
  if (tasks.value_or(0) == 0) return 1;
  const int64_t shares = std::min({target.processors / *tasks, mostShares,
                                   attention.key.extent().bounds().high / fewestKeysInShare});
  if (shares < 4) return 1;
  return shares + (cachedKeysOf(attention) != attention.key.extent() ? 1 : 0);
}

/// Divides an Attention's keys among `shares` tasks, and gives the kernel that combines them.
Kernel divideKeys(Graph& graph, Kernel& kernel, int64_t shares) {
  const Attention anchor = *decodeAttentionIn(kernel);
  const ElementType type = kernel.result.type();
  const Exprs axes = joined({anchor.batch, {anchor.feature}});
  const Expr share = axis(firstNewId + 2, shares);
  const softmax::Sums variables = sumsOfShare(type);

  std::vector<Output> finished;
  std::erase_if(kernel.outputs, [&](const Output& output) {
    if (contains(output.value, kernel.result)) finished.push_back(output);
    return contains(output.value, kernel.result);
  });
  // Gives the Load of a share's value.
  const auto store = [&](const Expr& variable, const Exprs& over) {
    const Exprs all = joined({{share}, over});
    const ValueId id = graph.add({type, {countOf(all)}, Map{zeroOf(type)}, kernel.origins});
    const int buffer = positionOf(kernel, {id, type, countOf(all)});
    kernel.outputs.push_back({buffer, flat(all), variable});
    return load(buffer, type, {flat(all)});
  };
  const Expr largests = store(variables.largest, anchor.batch);
  const Expr totals = store(variables.total, anchor.batch), mixeds = store(variables.mixed, axes);
  kernel.axes.push_back(share);

  const auto of = [&](const Expr& read, int64_t which) {
    return substitute(read, {share}, {which});
  };
  std::vector<softmax::Sums> parts;
  for (int64_t which = 0; which < shares; ++which)
    parts.push_back({of(largests, which), of(totals, which), of(mixeds, which)});
  const softmax::Sums all = softmax::merge(anchor, parts);
  const Expr result = all.mixed * softmax::finalFactorOf(anchor, all.total);
  for (Output& output : finished)
    output.value = substitute(output.value, {kernel.result}, {result});
  return {.origins = kernel.origins,
          .buffers = kernel.buffers,
          .axes = varying(axes),
          .outputs = std::move(finished)};
}

void fuseAttention(FusedModel& model, const Target& target) {
  std::vector<Kernel>& kernels = model.kernels;
  for (size_t position = 0; position < kernels.size(); ++position) {
    if (!decodeAttentionIn(kernels[position])) continue;
    groupHeads(kernels[position]);
    takeAppends(model, position);
    const int64_t shares = sharesFor(*decodeAttentionIn(kernels[position]), target);
    if (shares == 1) continue;
    Kernel combining = divideKeys(model.graph, kernels[position], shares);
    kernels.insert(kernels.begin() + position + 1, std::move(combining));
  }
}

}  // namespace

void fuseDecoding(FusedModel& model, const Target& target) {
  const auto isOfStep = [&](const Value& value) {
    return isDecodeAttention(value) || (target.isGpu() && isGemvShaped(model.graph, value));
  };
  if (std::ranges::none_of(model.graph.values, isOfStep)) return;
  if (target.isGpu()) fuseProducts(model);
  fuseAttention(model, target);
  dropUnusedBuffers(model);
}

}  // namespace smalti::internal::engine
