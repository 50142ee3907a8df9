#include "engine/runtime/host_ops/host_steps.h"

namespace smalti::internal::engine {

std::vector<HostStep> hostStepsOf(const Script& script) {
  std::vector<HostStep> steps;
  for (const Instruction& instruction : script.instructions) {
    HostStep& step = steps.emplace_back();
    if (instruction.opcode <= Opcode::Repeat || instruction.opcode == Opcode::SequenceAt) continue;
    step = inContext(instruction.origin, [&] {
      if (instruction.opcode == Opcode::ImageDecoder) return imageStep(instruction);
      return instruction.opcode < Opcode::StringConcat ? sequenceStep(instruction)
                                                       : stringStep(instruction);
    });
  }
  return steps;
}

}  // namespace smalti::internal::engine
