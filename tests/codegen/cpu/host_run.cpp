#include "tests/codegen/cpu/host_run.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "codegen/templates/common/access.h"
#include "codegen/templates/generate.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/codegen/cpu/qemu_run.h"

namespace smalti::internal::codegen::tests {

std::vector<Target> runnableTargets() {
  std::vector<Target> targets{namedTarget("aarch64"), namedTarget("x86-64")};
  if (__builtin_cpu_supports("x86-64-v3")) targets.push_back(namedTarget("x86-64-v3"));
  if (__builtin_cpu_supports("x86-64-v4")) targets.push_back(namedTarget("x86-64-v4"));
  if (hostTarget(1).bfloatDots == DotUnit::Tiles) targets.push_back(namedTarget("sapphirerapids"));
  return targets;
}

Target laterArmTarget() {
  Target target = namedTarget("aarch64");
  target.features += ",+dotprod,+bf16";
  target.byteDots = target.bfloatDots = DotUnit::Vector;
  return target;
}

Tensor guardedTensor(ElementType type, int64_t elements) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t bytes = elements * bytesOf(type);
  const int64_t usable = roundUp(bytes, page);
  const int64_t whole = page + usable + page;
  void* pages = mmap(nullptr, whole, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  SMALTI_CHECK(pages != MAP_FAILED);
  auto* begin = static_cast<std::byte*>(pages) + page;
  SMALTI_CHECK(mprotect(begin, usable, PROT_READ | PROT_WRITE) == 0);
  std::memset(begin, 0xFF, usable);
  return {type, {elements}, {begin + usable - bytes, [=](std::byte*) { munmap(pages, whole); }}};
}

HostRun::HostRun(const Program& program, const Target& target, std::vector<Tensor> buffers,
                 const SymbolValues& sizes)
    : name_(program.name),
      object_(compile(program, target)),
      emulated_(target.architecture == Architecture::Arm),
      buffers_(std::move(buffers)) {
  const Geometry geometry = geometryOf(program, target);
  tasks_ = evaluate(geometry.blocks, sizes);
  scratch_ = guardedTensor(ElementType::UInt8, geometry.localBytes);
  buffers_.resize(program.buffers.size());
  const Signature signature = signatureOf(program);
  for (const int position : signature.buffers) {
    const ProgramBuffer& buffer = program.buffers[position];
    if (const auto* packed = std::get_if<Packed>(&buffer.kind)) {
      buffers_[position] =
          tabulate(packed->type, packed->axes, packed->body, [&](int id) { return buffers_[id]; });
    }
    arguments_.push_back(buffers_[position]);
  }
  if (signature.faults) arguments_.push_back(fault_);
  for (const Expr& value : signature.values) symbols_.push_back(evaluate(value, sizes));
}

Fault HostRun::run() {
  if (emulated_) {
    runUnderQemu(object_, name_, arguments_, symbols_, scratch_, tasks_);
    return fault_.as<Fault>()[0];
  }
  const HostCode code(object_);
  std::vector<uint64_t> words;
  for (const Tensor& argument : arguments_)
    words.push_back(reinterpret_cast<uint64_t>(argument.data()));
  words.insert(words.end(), symbols_.begin(), symbols_.end());
  for (int64_t task = tasks_; task-- > 0;)
    code.entry()(words.data(), task, task + 1, scratch_.data());
  return fault_.as<Fault>()[0];
}

Tensor mapOnHost(const Target& target, ElementType type, const Expr& body, const Expr& position,
                 std::vector<Tensor> inputs, Fault* fault) {
  Stage stage{.axes = {position}};
  stage.outputs = {{static_cast<int>(inputs.size()), position, body}};
  inputs.push_back(guardedTensor(type, *position.extent().integer()));
  for (const Tensor& tensor : inputs) {
    stage.buffers.push_back({0, tensor.type(), tensor.elements()});
  }
  const SymbolValues sizes;
  const Fault reported =
      HostRun(candidates({{stage}}, target, sizes).front()(), target, inputs).run();
  if (fault) *fault = reported;
  return inputs.back();
}

}  // namespace smalti::internal::codegen::tests
