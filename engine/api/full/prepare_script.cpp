// The code of a saved engine whose model is not one graph, which is found by running it on the CPU.

#include "engine/api/common/session_state.h"
#include "engine/api/full/made_up_inputs.h"

namespace smalti::detail {
namespace {

using engine::LoadedModel;
using engine::Segment;
using Sample = std::vector<Tensor>;

/// Throws unless made-up inputs can stand for the real ones of a model that is not one graph.
void checkCanMakeUp(const LoadedModel& model) {
  const engine::ModelOutline& outline = model.outline();
  for (engine::SlotId slot = 0; const Port& port : toPublic(outline.inputs)) {
    if (!isLimited(port)) {
      ops::invalidInput(
          "no code can be saved, since it depends on the shape of input \"{}\": give {}--samples",
          port.name, port.sequence || port.optional ? "" : "its sizes with --shape, or give ");
    }
    const ops::ElementType type = outline.inputs[slot].type;
    if (outline.script->slots[slot].holdsSizes && (ops::isSigned(type) || ops::isUnsigned(type)))
      requireValue(model, slot);
    ++slot;
  }
}

/// Which of the ways that the data can send a run have been met.
class Coverage {
 public:
  explicit Coverage(const engine::ModelOutline& outline)
      : code_(outline.script->instructions), inputs_(std::ssize(outline.inputs)) {}

  void note(int position, const Segment& segment, const engine::Operands& operands) {
    starts_.insert(position);
    if (segment.next < std::ssize(code_) && code_[segment.next].opcode == Opcode::Branch)
      branches_.insert(segment.next);
    for (const engine::Assumption& operand : segment.operands) {
      if (operand.slot < inputs_) continue;
      const engine::Provenance provenance = operands.provenanceOf(operand.slot);
      for (int i = 0; i < std::min<int>(std::ssize(operand.pattern), 64); ++i) {
        const bool mayVary = i < operand.rank
                                 ? (provenance.varyingSizes >> i & 1) != 0
                                 : operand.type != ops::ElementType::Bool &&
                                       (provenance.varyingElements >> (i - operand.rank) & 1) != 0;
        const std::optional<int64_t> fixed = operand.pattern[i].integer();
        if (mayVary) hasVaried_[{position, operand.slot, i}] |= fixed != 0 && fixed != 1;
      }
    }
  }

  // These end a sentence about the runs' inputs. They are empty if nothing is missing.

  std::string untakenBranch() const {
    for (const int branch : branches_) {
      if (!isReached(branch + 1) || !isReached(code_[branch].target))
        return "take only one branch of " + code_[branch].origin;
    }
    return {};
  }

  /// Code for a size of 0 or 1 serves no other.
  std::string unvariedSize() const {
    for (const auto& [place, hasVaried] : hasVaried_) {
      if (!hasVaried) return "never give a size above 1 to " + code_[place[0]].origin;
    }
    return {};
  }

 private:
  using Opcode = importers::Opcode;

  /// Whether the first segment from there on has run, if the host can come to one without a choice.
  bool isReached(int position) const {
    while (position < std::ssize(code_)) {
      const importers::Instruction& it = code_[position];
      if (it.opcode == Opcode::Compute) return starts_.contains(position);
      if (it.opcode == Opcode::Branch || it.opcode == Opcode::Test || it.opcode == Opcode::Repeat)
        break;
      position = it.opcode == Opcode::Jump ? it.target : position + 1;
    }
    return true;
  }

  const std::vector<importers::Instruction>& code_;
  const engine::SlotId inputs_;
  std::set<int> starts_;
  std::set<int> branches_;  ///< Those whose conditions the host has had to read
  std::map<std::array<int, 3>, bool> hasVaried_;  ///< By segment, slot and number
};

/// The CPU's model, which asks the target's for whatever it is asked. The two have met the same
/// runs, and so trace the same segments.
class Mirror final : public engine::ModelCode {
 public:
  Mirror(const LoadedModel& cpu, const LoadedModel& target, Coverage& coverage)
      : cpu_(cpu), target_(target), coverage_(coverage) {}

  const engine::ModelOutline& outline() const override { return cpu_.outline(); }
  std::shared_ptr<const Segment> segmentFor(int position,
                                            engine::Operands& operands) const override {
    std::shared_ptr<const Segment> segment = cpu_.segmentFor(position, operands);
    twins_[segment.get()] = target_.segmentFor(position, operands);
    coverage_.note(position, *segment, operands);
    return segment;
  }
  const engine::Content& constant(engine::SlotId slot) const override {
    target_.constant(slot);
    return cpu_.constant(slot);
  }

  const Segment& twinOf(const Segment& segment) const { return *twins_.at(&segment); }

 private:
  const LoadedModel &cpu_, &target_;
  Coverage& coverage_;
  mutable std::map<const Segment*, std::shared_ptr<const Segment>> twins_;
};

}  // namespace

void prepareScript(const LoadedModel& target, engine::Source source, const Options& options) {
  if (options.samples.empty()) checkCanMakeUp(target);
  source.model.digest.clear();
  // On made-up inputs, a loop may never end.
  constexpr std::chrono::minutes patience{2};
  constexpr int64_t mostMadeUpBytes = int64_t{4} << 30;
  const engine::Settings settings{.mostRunBytes =
                                      options.samples.empty() ? mostMadeUpBytes : INT64_MAX};
  const Model cpu = compile({std::move(source.model), source.limits, settings,
                             engine::openDevice("cpu", options.threads)},
                            {.device = "cpu"});
  Coverage coverage(target.outline());
  const auto mirror = std::make_shared<Mirror>(*Access::stateOf(cpu).compiled, target, coverage);
  Session session(cpu);
  Access::replaceCode(session, mirror);
  const auto observe = [&](const Segment& segment, engine::Executor& executor, auto, auto) {
    engine::loadedGraphOf(*mirror->twinOf(segment).graph).prepareAround(executor.symbols());
  };
  const auto run = [&](const Sample& sample) {
    Access::stateOf(session).runForNew<Value>({sample.begin(), sample.end()}, observe);
  };
  // Twice, since a later sample may replace the segment of an earlier one with a more general one.
  for (int round = 0; round < 2; ++round) forEachSample(options, "compiling for the samples", run);
  if (!options.samples.empty()) {
    if (const std::string gap = coverage.untakenBranch(); !gap.empty())
      settingsOf(options).warn("no code is saved for a branch, since the samples " + gap);
    return;
  }
  const RunOptions limit{.deadline = std::chrono::steady_clock::now() + patience};
  const std::vector<Sample> samples = madeUpSamples(cpu.inputs());
  const engine::StopCheck stop = obey(limit);
  MadeUpTrials trials;
  for (int round = 0; round < 2; ++round) {
    for (const Sample& sample : samples) trials.attempt([&] { run(sample); });
  }
  trials.report(options);
  for (const std::string& gap : {coverage.untakenBranch(), coverage.unvariedSize()}) {
    if (gap.empty()) continue;
    ops::invalidInput(
        "give --samples, since made-up values for {} {}",
        ops::listed(cpu.inputs(), ", ", [](const Port& it) { return "input \"" + it.name + '"'; }),
        gap);
  }
}

}  // namespace smalti::detail
