#include "codegen/kernel/families.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "ops/expr/expr_queries.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

using Numbers = std::vector<int64_t>;

/// Known offsets make slightly better code, so a few variants are each compiled.
constexpr size_t fewestLiftedVariants = 8;

struct StagesHash {
  size_t operator()(std::vector<Stage> stages) const {
    size_t hash = 0;
    for (Stage& stage : stages)
      forEachExpression(stage, [&](const Expr& it) { hash = hash * 31 + it.hash(); });
    return hash;
  }
};

std::vector<Stage> withoutValues(std::vector<Stage> stages) {
  for (Stage& stage : stages) {
    for (Buffer& buffer : stage.buffers) buffer.value = 0;
  }
  return stages;
}

/// Replaces, in a fixed order, the constant of each offset and each constant index that is checked.
/// Weights keep theirs, since they are packed.
Stage withOffsets(Stage stage, const std::function<Expr(int64_t)>& replacement) {
  const auto moved = [&](const Expr& offset) {
    const int64_t constant = constantTerm(offset);
    return offset - constant + replacement(constant);
  };
  forEachExpression(stage, [&](Expr& expr) {
    expr = rewrite(expr, [&](const Expr& original, const Expr& node) {
      if (node.op() != original.op()) return node;
      if (node.op() == Op::Load && !stage.buffers[node.id()].constant)
        return withOperands(node, {moved(node.operand(0)), node.mask()});
      if (node.op() != Op::CheckedIndex || !node.operand(0).integer()) return node;
      const Expr index = cast(replacement(*node.operand(0).integer()), ElementType::Int64);
      return withOperands(node, {index, node.operand(1), node.mask()});
    });
  });
  for (Output& output : stage.outputs) output.offset = moved(output.offset);
  return stage;
}

/// Groups the positions of equal keys, in order.
std::vector<std::vector<size_t>> groupsOf(const std::vector<std::vector<Stage>>& keys) {
  std::unordered_map<std::vector<Stage>, size_t, StagesHash> known;
  std::vector<std::vector<size_t>> groups;
  for (size_t position = 0; position < keys.size(); ++position) {
    const auto [entry, isNew] = known.try_emplace(keys[position], groups.size());
    if (isNew) groups.emplace_back();
    groups[entry->second].push_back(position);
  }
  return groups;
}

std::string nameOfOffset(size_t number) { return fmt::format("offset #{}", number); }

/// One family of `variants`, which differ only in their `offsets`.
Family lifted(const std::vector<const Family*>& variants, const std::vector<Numbers>& offsets) {
  Family family{variants[0]->pattern};
  std::vector<Exprs> values(variants.size());
  size_t next = 0;
  Stage& stage = family.pattern.stages[0];
  stage = withOffsets(stage, [&](int64_t) -> Expr {
    const Numbers all = mapped(offsets, [&](const Numbers& it) { return it[next]; });
    ++next;
    const auto [least, most] = std::ranges::minmax(all);
    if (least == most) return least;
    // What they are all multiples of stays known.
    const int64_t unit =
        std::reduce(all.begin(), all.end(), int64_t{0}, std::gcd<int64_t, int64_t>);
    for (size_t variant = 0; variant < all.size(); ++variant)
      values[variant].emplace_back(all[variant] / unit);
    family.symbols.push_back(symbol(nameOfOffset(next), {least / unit, most / unit}));
    return family.symbols.back() * unit;
  });
  for (size_t variant = 0; variant < variants.size(); ++variant) {
    for (const Family::Member& member : variants[variant]->members)
      family.members.push_back({member.kernel, values[variant]});
  }
  std::ranges::sort(family.members, {}, &Family::Member::kernel);
  return family;
}

std::vector<Family> withOffsetsLifted(const std::vector<Family>& plain) {
  std::vector<Numbers> offsets(plain.size());
  std::vector<std::vector<Stage>> keys;
  for (size_t position = 0; position < plain.size(); ++position) {
    Stage& first = keys.emplace_back(withoutValues(plain[position].pattern.stages))[0];
    // A template for several stages accepted them as they are.
    if (keys.back().size() > 1 || first.is<RoutineCall>()) continue;
    first = withOffsets(first, [&](int64_t offset) {
      offsets[position].push_back(offset);
      return symbol(nameOfOffset(offsets[position].size()), {});
    });
    first.axes.emplace_back(offsets[position].size());  // Equal keys have as many
  }
  std::vector<Family> families;
  for (const std::vector<size_t>& group : groupsOf(keys)) {
    const auto variants = mapped(group, [&](size_t it) { return &plain[it]; });
    if (group.size() >= fewestLiftedVariants) {
      families.push_back(lifted(variants, mapped(group, [&](size_t it) { return offsets[it]; })));
    } else {
      for (const Family* variant : variants) families.push_back(*variant);
    }
  }
  std::ranges::sort(families, {}, [](const Family& it) { return it.members[0].kernel; });
  return families;
}

}  // namespace

std::vector<Family> familiesOf(const std::vector<Kernel>& kernels, bool liftsOffsets) {
  std::vector<Family> families;
  const auto keys = mapped(kernels, [](const Kernel& it) { return withoutValues(it.stages); });
  for (const std::vector<size_t>& group : groupsOf(keys)) {
    families.push_back({.pattern = kernels[group[0]],
                        .members = mapped(group, [](size_t it) { return Family::Member{it}; })});
  }
  return liftsOffsets && families.size() >= fewestLiftedVariants ? withOffsetsLifted(families)
                                                                 : families;
}

}  // namespace smalti::internal::codegen
