#include "codegen/backends/gpu/vendor.h"

#include <algorithm>

#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

int bytesOf(ir::Type type) { return type.bits() * type.lanes() / 8; }

ir::Types parametersOf(const Signature& signature, const ir::Module& module,
                       const Vendor::OwnParameters& ownParameters) {
  const int addresses = signature.addresses();
  ir::Types types(addresses, module.pointer(globalSpace));
  types.insert(types.end(), signature.symbols.size(), module.integer(64));
  if (ownParameters) std::ranges::copy(ownParameters(module, addresses), std::back_inserter(types));
  return types;
}

}  // namespace

Vendor::Vendor(const Program& program, const Target& target, const BlockPlan& plan,
               const OwnParameters& ownParameters)
    : signature_(signatureOf(program)),
      module_(target, program.wideIndices ? 64 : 32),
      f_(module_, program.name, parametersOf(signature_, module_, ownParameters)),
      plan_(plan) {}

ir::Value Vendor::exchange(Value value, int bits) {
  const ir::Type type = value.type();
  const ir::Type word = module_.integer(32);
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
    shared_ = module_.externalBytes("shared", sharedSpace, bufferAlignment);
  }
  return module_.word(0);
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

void Vendor::lacks(std::string_view capability) const {
  internalError("{} has no {}", module_.target().processor, capability);
}

}  // namespace smalti::internal::codegen
