#include "codegen/backends/gpu/vendor.h"

#include "codegen/backends/amd/amd_vendor.h"
#include "codegen/backends/nvidia/nvidia_vendor.h"
#include "codegen/backends/spirv/spirv_vendor.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

int bytesOf(ir::Type type) { return type.bits() * type.lanes() / 8; }

}  // namespace

ir::Value Vendor::exchange(Value value, int bits) {
  const ir::Type type = value.type();
  const ir::Type word = f_.module().integer(32);
  if (type.bits() == 64) {
    const Value halves = f_.bitcast(value, word.withLanes(2));
    return f_.bitcast(
        f_.gather({exchange(f_.extract(halves, 0), bits), exchange(f_.extract(halves, 1), bits)}),
        type);
  }
  if (type.bits() < 32) return f_.convert(exchange(f_.convert(value, word), bits), type);
  return f_.bitcast(exchangeWord(f_.bitcast(value, word), bits), type);
}

ir::Value Vendor::sharedBase() {
  if (plan_.sharedBytes > 0) {
    shared_ = f_.module().externalBytes("shared", sharedSpace, bufferAlignment);
  }
  return ir::constant(f_.module().integer(32), 0);
}

ir::Value Vendor::sharedPointer(Value address) { return f_.advance(shared_, address); }

ir::Value Vendor::loadGlobal(ir::Type type, Value pointer, int64_t offset, Value predicate,
                             bool constant) {
  const Value slot = f_.allocate(ir::zero(type));
  f_.ifThen(predicate, [&] {
    f_.write(slot, f_.load(type, f_.advance(pointer, offset), bytesOf(type), constant));
  });
  return f_.read(slot);
}

void Vendor::storeGlobal(Value value, Value pointer, int64_t offset, Value predicate) {
  f_.ifThen(predicate,
            [&] { f_.store(value, f_.advance(pointer, offset), bytesOf(value.type())); });
}

ir::Values Vendor::multiplyMatrices(const MmaInstruction& instruction, const Values&, const Values&,
                                    const Values&, bool) {
  internalError("{} has no instruction {}", f_.module().target().processor, instruction.name);
}

ir::Values Vendor::loadMatrices(Value, int64_t, int, bool) {
  internalError("{} cannot load matrices", f_.module().target().processor);
}

std::unique_ptr<Vendor> createVendor(ir::Function& f, const BlockPlan& plan) {
  const Target& target = f.module().target();
  switch (target.architecture) {
    case Architecture::Nvidia: return createNvidiaVendor(f, plan);
    case Architecture::Amd: return createAmdVendor(f, plan);
    case Architecture::Spirv: return createSpirvVendor(f, plan);
    default: unsupported("this version generates no code for {}", target.processor);
  }
}

}  // namespace smalti::internal::codegen
