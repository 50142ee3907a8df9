// Each kernel is offered to the templates together with each kernel that it feeds, and with its
// nearest siblings, which read a value that it reads. The joins that are accepted are made in the
// order of their templates' ranks, and each new kernel is offered again. For a gated feed-forward
// layer in a decode step, whose kernels are norm, gate and up:
//
//   norm + gate           refused: up needs the norm's results too
//   gate + up             accepted by the GEMV; gate's results stay on chip
//   norm + (gate + up)    accepted, now that nothing else reads the norm

#include "engine/compiler/fusion/stages/stages.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "codegen/templates/generate.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/support/text.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

using codegen::Buffer;
using codegen::Kernel;

/// No template needs more, and a kernel's arguments must fit in 4 KB.
constexpr size_t mostBuffers = 64;
/// Of the other readers of a value, a kernel is offered to so many on each side.
constexpr int nearestSiblings = 2;

class Merger {
 public:
  Merger(FusedModel& model, const codegen::Target& target)
      : model_(model),
        kernels_(model.kernels),
        target_(target),
        readers_(model.graph.values.size()),
        writers_(model.graph.values.size()) {
    for (int place = 0; place < std::ssize(kernels_); ++place) enter(place);
    for (const Port& port : model.graph.outputs) ports_.insert(port.value);
  }

  void run() {
    for (int place = 0; place < std::ssize(kernels_); ++place) proposeFor(place);
    while (!accepted_.empty()) {
      const Pair pair = accepted_.begin()->second;
      accepted_.erase(accepted_.begin());
      Proposal& proposal = proposals_.at(pair);
      if (const auto place = placeFor(pair)) {
        join(pair, *place, std::move(proposal.kernel));
      } else {
        proposal.refusal = "another kernel must run between them";
      }
    }
    for (const auto& [pair, proposal] : proposals_) {
      if (proposal.refusal.empty()) continue;
      model_.refusals.push_back(fmt::format("{} does not share a kernel with {}: {}",
                                            nameOf(pair.second), nameOf(pair.first),
                                            proposal.refusal));
    }
    std::erase_if(kernels_, [](const Kernel& kernel) { return kernel.stages.empty(); });
  }

 private:
  /// The places of two kernels, in order.
  using Pair = std::pair<int, int>;
  struct Proposal {
    Kernel kernel;
    int rank = 0;
    std::string refusal;
  };

  std::string nameOf(int place) const {
    const Kernel& kernel = kernels_[place];
    return kernel.origins.empty()
               ? labelOf(model_.graph, kernel.buffers()[kernel.stages[0].outputs[0].buffer].value)
               : kernel.origins.front();
  }

  /// Calls `visitor` on each value that a kernel uses and that is no constant.
  void forEachValue(int place, const std::function<void(ValueId, bool stored)>& visitor) const {
    const Kernel& kernel = kernels_[place];
    for (int position = 0; position < std::ssize(kernel.buffers()); ++position) {
      const Buffer& buffer = kernel.buffers()[position];
      if (!buffer.constant) visitor(buffer.value, kernel.stores(position));
    }
  }

  void enter(int place) {
    forEachValue(
        place, [&](ValueId id, bool stored) { (stored ? writers_ : readers_)[id].insert(place); });
  }

  void proposeFor(int place) {
    forEachValue(place, [&](ValueId id, bool stored) {
      for (const int other : (stored ? readers_ : writers_)[id]) propose(place, other, true);
      if (stored) return;
      const std::set<int>& siblings = readers_[id];
      auto before = siblings.find(place), after = std::next(before);
      for (int count = 0; count < nearestSiblings; ++count) {
        if (before != siblings.begin()) propose(place, *--before, false);
        if (after != siblings.end()) propose(place, *after++, false);
      }
    });
  }

  void propose(int one, int other, bool isEdge) {
    const Pair pair = std::minmax(one, other);
    const auto [entry, isNew] = proposals_.try_emplace(pair);
    Proposal& proposal = entry->second;
    const Kernel &first = kernels_[pair.first], &second = kernels_[pair.second];
    if (isNew) {
      partners_[one].insert(other);
      partners_[other].insert(one);
      if (first.buffers().size() + second.buffers().size() > mostBuffers) {
        proposal.refusal = "the kernel would have too many operands";
        return;
      }
      Kernel both = together(pair);
      const auto verdict = codegen::accepts(both, target_);
      const auto* it = std::get_if<codegen::Acceptance>(&verdict);
      if (!it) {
        proposal.refusal = std::get<codegen::Refusal>(verdict).reason;
      } else if (it->ceiling && model_.regime.reaches(it->ceiling->size, it->ceiling->most + 1)) {
        proposal.refusal = it->ceiling->above.reason;
      } else {
        proposal = {std::move(both), it->rank};
        accepted_.emplace(it->rank, pair);
      }
    }
    // Siblings that no template is for are not worth a word.
    if (!isEdge || !proposal.kernel.stages.empty() || !proposal.refusal.empty()) return;
    std::vector<std::string> kinds;
    for (const Kernel* kernel : {&first, &second}) {
      for (const auto& stage : kernel->stages) kinds.emplace_back(codegen::nameOf(stage.anchor));
    }
    proposal.refusal = "no template takes the stages " + engine::join(kinds);
  }

  Kernel together(const Pair& pair) const {
    Kernel both = kernels_[pair.first];
    const Kernel& second = kernels_[pair.second];
    both.stages.insert(both.stages.end(), second.stages.begin(), second.stages.end());
    both.origins.insert(both.origins.end(), second.origins.begin(), second.origins.end());
    const auto isOutside = [&](int place) { return place != pair.first && place != pair.second; };
    for (codegen::Stage& stage : both.stages) {
      for (Buffer& buffer : stage.buffers) {
        const ValueId id = buffer.value;
        buffer.onChip = !writers_[id].empty() && !ports_.contains(id) &&
                        std::ranges::none_of(writers_[id], isOutside) &&
                        std::ranges::none_of(readers_[id], isOutside);
      }
    }
    return codegen::kernelOf(std::move(both.stages), std::move(both.origins));
  }

  /// Where the two can run as one: at the first, if what the second reads is ready there, or else
  /// at the second, if nothing before it reads what the first stores.
  std::optional<int> placeFor(const Pair& pair) const {
    const auto anyBetween = [&](const std::set<int>& places) {
      const auto next = places.upper_bound(pair.first);
      return next != places.end() && *next < pair.second;
    };
    bool rises = true, sinks = true;
    forEachValue(pair.second,
                 [&](ValueId id, bool stored) { rises &= stored || !anyBetween(writers_[id]); });
    forEachValue(pair.first,
                 [&](ValueId id, bool stored) { sinks &= !stored || !anyBetween(readers_[id]); });
    return rises ? std::optional(pair.first) : sinks ? std::optional(pair.second) : std::nullopt;
  }

  void join(const Pair& pair, int place, Kernel both) {
    for (const int old : {pair.first, pair.second}) {
      forEachValue(old,
                   [&](ValueId id, bool stored) { (stored ? writers_ : readers_)[id].erase(old); });
      kernels_[old] = {};
      for (const int partner : std::exchange(partners_[old], {})) {
        if (const auto stale = proposals_.extract(std::minmax(old, partner)))
          accepted_.erase({stale.mapped().rank, stale.key()});
      }
    }
    codegen::verify(both);
    kernels_[place] = std::move(both);
    enter(place);
    proposeFor(place);
  }

  FusedModel& model_;
  std::vector<Kernel>& kernels_;  ///< By place. A join leaves one of its two places empty.
  const codegen::Target& target_;
  std::vector<std::set<int>> readers_, writers_;  ///< Places, by value
  std::set<ValueId> ports_;
  std::map<Pair, Proposal> proposals_;
  std::map<int, std::set<int>> partners_;    ///< The other place of each of a place's proposals
  std::set<std::pair<int, Pair>> accepted_;  ///< By rank
};

}  // namespace

void mergeKernels(FusedModel& model, const codegen::Target& target) { Merger(model, target).run(); }

}  // namespace smalti::internal::engine
