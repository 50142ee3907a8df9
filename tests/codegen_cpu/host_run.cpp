#include "tests/codegen_cpu/host_run.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "codegen/generate.h"
#include "codegen/templates/access.h"
#include "ops/error.h"
#include "ops/interpreter.h"

namespace smalti::testing {

std::vector<Target> runnableTargets() {
  std::vector<Target> targets{namedTarget("x86-64")};
  if (__builtin_cpu_supports("x86-64-v3")) targets.push_back(namedTarget("x86-64-v3"));
  if (__builtin_cpu_supports("x86-64-v4")) targets.push_back(namedTarget("x86-64-v4"));
  return targets;
}

Tensor guardedTensor(ElementType type, int64_t elements) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t bytes = elements * bytesOf(type);
  const int64_t usable = roundUp(bytes, page);
  void* pages =
      mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  SMALTI_CHECK(pages != MAP_FAILED);
  auto* end = static_cast<std::byte*>(pages) + usable;
  SMALTI_CHECK(mprotect(end, page, PROT_NONE) == 0);
  std::memset(pages, 0xFF, usable);
  return {type, {elements}, {end - bytes, [=](std::byte*) { munmap(pages, usable + page); }}};
}

HostRun::HostRun(const Program& program, const Target& target, std::vector<Tensor> buffers,
                 const SymbolValues& sizes)
    : code_(compile(program, target), program.name), buffers_(std::move(buffers)) {
  const Geometry geometry = geometryOf(program, target);
  tasks_ = evaluate(geometry.blocks, sizes);
  scratch_ = guardedTensor(ElementType::UInt8, geometry.localBytes);
  buffers_.resize(program.buffers.size());
  const Signature signature = signatureOf(program);
  for (const int position : signature.buffers) {
    const ProgramBuffer& buffer = program.buffers[position];
    if (const auto* packed = std::get_if<Packed>(&buffer.kind)) {
      buffers_[position] =
          tabulate(buffer.type, packed->axes, packed->body, [&](int id) { return buffers_[id]; });
    }
    arguments_.push_back(reinterpret_cast<uint64_t>(buffers_[position].data()));
  }
  if (signature.faults) arguments_.push_back(reinterpret_cast<uint64_t>(fault_.data()));
  for (const Expr& symbol : signature.symbols) arguments_.push_back(evaluate(symbol, sizes));
}

Fault HostRun::run() {
  for (int64_t task = tasks_; task-- > 0;) {
    code_.entry()(arguments_.data(), task, task + 1, scratch_.data());
  }
  return fault_.as<Fault>()[0];
}

Tensor mapOnHost(const Target& target, ElementType type, const Expr& body, const Expr& position,
                 std::vector<Tensor> inputs, Fault* fault) {
  Kernel kernel{.axes = {position}};
  kernel.outputs = {{static_cast<int>(inputs.size()), position, body}};
  inputs.push_back(guardedTensor(type, *position.extent().integer()));
  for (const Tensor& tensor : inputs) {
    kernel.buffers.push_back({0, tensor.type(), tensor.elements()});
  }
  const SymbolValues sizes;
  const Fault reported = HostRun(candidates(kernel, target, sizes).front()(), target, inputs).run();
  if (fault) *fault = reported;
  return inputs.back();
}

}  // namespace smalti::testing
