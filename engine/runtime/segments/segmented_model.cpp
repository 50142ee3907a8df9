#include "engine/runtime/segments/segmented_model.h"

#include <algorithm>

#include "engine/compiler/service/trace.h"

namespace smalti::internal::engine {
namespace {

/// For one place in the script.
constexpr size_t mostSegments = 16;

}  // namespace

SegmentedModel::SegmentedModel(std::shared_ptr<const Script> script, importers::Declarations inputs,
                               importers::Declarations outputs,
                               std::shared_ptr<const Device> device, Settings settings)
    : script_(std::move(script)),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      device_(std::move(device)),
      settings_(std::move(settings)) {
  settings_.compileAhead = false;
  for (const Instruction& instruction : script_->instructions) {
    HostStep& step = hostSteps_.emplace_back();
    if (instruction.opcode <= Opcode::Repeat || instruction.opcode == Opcode::SequenceAt) continue;
    step = inContext(instruction.origin, [&] {
      if (instruction.opcode == Opcode::ImageDecoder) return imageStep(instruction);
      return instruction.opcode < Opcode::StringConcat ? sequenceStep(instruction)
                                                       : stringStep(instruction);
    });
  }
}

const Content& SegmentedModel::constant(SlotId slot) const {
  const std::scoped_lock lock(mutex_);
  Content& content = constants_[slot];
  if (std::holds_alternative<std::monostate>(content)) content = constantOf(*script_, slot);
  return content;
}

std::shared_ptr<const Segment> SegmentedModel::segmentFor(int position, const Contents& slots,
                                                          const Workspace& workspace,
                                                          SymbolValues& symbols) const {
  Integers numbers;
  const auto numbersOf = [&](const Assumption& operand) -> const Integers* {
    const auto* datum = std::get_if<Datum>(&slots[operand.slot]);
    if (datum == nullptr || datum->tensor.type() != operand.type) return nullptr;
    const Integers& shape = datum->tensor.shape();
    if (std::ssize(shape) != operand.rank) return nullptr;
    if (!operand.byValue) return &shape;
    if (!std::equal(shape.begin(), shape.end(), operand.example.begin())) return nullptr;
    spell(*datum, true, workspace, numbers);
    return &numbers;
  };
  const std::scoped_lock lock(mutex_);
  auto& [experience, segments] = sites_[position];
  for (auto known = segments.begin(); known != segments.end(); ++known) {
    if (!(*known)->admits(std::cref(numbersOf), symbols)) continue;
    segments.splice(segments.begin(), segments, known);
    return segments.front();
  }

  using enum Experience::Generality;
  experience.beginRun();
  for (const Experience::Generality generality : {Widest, OnesAndRealsFixed, Exact}) {
    try {
      experience.beginAttempt(generality);
      Segment made = trace(*script_, position, slots, workspace, experience);
      SMALTI_CHECK(made.next != position || !made.results.empty());
      if (!made.admits(numbersOf, symbols)) continue;
      if (!made.source.outputs.empty()) {
        made.graph = std::make_shared<CompiledGraph>(made.source, device_, settings_);
      }
      // Each holds its own copy of the weights.
      std::erase_if(segments, [&](const auto& old) { return made.supersedes(*old); });
      if (segments.size() == mostSegments) segments.pop_back();
      return segments.emplace_front(std::make_shared<Segment>(std::move(made)));
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::Internal || experience.symbols().empty()) throw;
    }
  }
  internalError("the segment at instruction {} does not fit the run that made it", position);
}

}  // namespace smalti::internal::engine
