#include "codegen/cpu/memory.h"

#include <numeric>

#include "codegen/llvm/storage.h"

namespace smalti::codegen::cpu {
namespace {

using ir::Value;

bool isAdjacent(const Access& access) {
  return access.lanes == 1 ||
         (access.stride.defined() && access.stride.integer() == bytesOf(access.type));
}

bool isAlwaysTrue(Value mask) { return mask.integer().value_or(0) != 0; }

/// A mask that LLVM cannot see into. Where it finds just one lane true in a store that narrows
/// integers, LLVM 22 stores that lane at its full width, over its neighbours.
Value hidden(ir::Function& f, Value mask) {
  const ir::Type bits = f.module().integer(mask.lanes()), word = f.module().integer(64);
  const Value wide = f.convert(f.bitcast(mask, bits), word, ir::Sign::Unsigned);
  return f.bitcast(f.convert(f.assembly(word, "", "=r,0", {wide}), bits), mask.type());
}

}  // namespace

Memory::Memory(ir::Function& f) : f_(f) {
  // A vector of the widest elements is two registers.
  const int words = 2 * f.module().target().vectorBytes / 8;
  zeros_ = f.allocate(ir::zero(f.module().integer(64).withLanes(words)));
}

Value Memory::any(Value mask) {
  const Value bits = f_.bitcast(mask, f_.module().integer(mask.lanes()));
  return f_.notEqual(bits, constantLike(bits, 0));
}

Value Memory::all(Value mask) { return f_.bitNot(any(f_.bitNot(mask))); }

Value Memory::loadOrZero(const Access& access, ir::Type type, Value pointer, Value mask) {
  if (isAlwaysTrue(mask)) return f_.load(type, pointer, bytesOf(access.type), access.invariant);
  return f_.load(type, f_.select(mask, pointer, zeros_), bytesOf(access.type));
}

Value Memory::pointerOfLane(const Access& access, int lane) {
  if (!access.stride.defined()) return f_.advance(access.pointer, f_.extract(access.offsets, lane));
  return f_.advance(access.pointer, f_.multiply(access.stride, constantLike(access.stride, lane)));
}

Value Memory::pointersOfLanes(const Access& access) {
  if (!access.stride.defined()) return f_.advance(access.pointer, access.offsets);
  std::vector<int64_t> lanes(access.lanes);
  std::iota(lanes.begin(), lanes.end(), 0);
  return f_.advance(access.pointer, f_.multiply(f_.splat(access.stride, access.lanes),
                                                vectorConstant(access.stride.type(), lanes)));
}

bool Memory::gathersInHardware(const Access& access) const {
  // AVX2's gathers are no faster than scalar loads, and it has no scatters.
  return f_.module().has("avx512f") && bytesOf(access.type) >= 4 && access.lanes >= 8;
}

Value Memory::load(const Access& access) {
  const ir::Type element = storageTypeOf(f_.module(), access.type);
  const ir::Type type = element.withLanes(access.lanes);
  const int bytes = bytesOf(access.type);
  Value stored;
  if (isAdjacent(access)) {
    stored = access.mask.lanes() == 1 ? loadOrZero(access, type, access.pointer, access.mask)
                                      : f_.maskedLoad(type, access.pointer, bytes, access.mask);
  } else if (gathersInHardware(access)) {
    stored =
        f_.maskedLoad(type, pointersOfLanes(access), bytes, f_.splat(access.mask, access.lanes));
  } else {
    ir::Values lanes;
    for (int lane = 0; lane < access.lanes; ++lane) {
      lanes.push_back(
          loadOrZero(access, element, pointerOfLane(access, lane), f_.extract(access.mask, lane)));
    }
    stored = f_.gather(lanes);
  }
  return fromStorage(f_, stored, access.type);
}

Value Memory::toStorage(const Access& access, Value value) {
  const ir::Module& module = f_.module();
  if (access.isScratch && access.type == ElementType::BFloat16 && value.lanes() == 16 &&
      module.has("avx512bf16")) {
    return f_.bitcast(f_.intrinsic("llvm.x86.avx512bf16.cvtneps2bf16.512", {value}),
                      module.integer(16).withLanes(16));
  }
  return ir::toStorage(f_, value, access.type);
}

void Memory::store(const Access& access, Value value) {
  const Value stored = f_.splat(toStorage(access, value), access.lanes);
  const int bytes = bytesOf(access.type);
  const auto storeEveryLane = [&] {
    if (isAdjacent(access)) return f_.store(stored, access.pointer, bytes);
    for (int lane = 0; lane < access.lanes; ++lane) {
      f_.store(f_.extract(stored, lane), pointerOfLane(access, lane), bytes);
    }
  };
  const auto storeSomeLanes = [&](Value mask) {
    f_.maskedStore(stored, isAdjacent(access) ? access.pointer : pointersOfLanes(access), bytes,
                   mask);
  };
  if (access.mask.lanes() == 1) {
    f_.ifThen(access.mask, storeEveryLane);
  } else if (f_.module().has("avx512f")) {
    storeSomeLanes(stored.type().isFloat() ? access.mask : hidden(f_, access.mask));
  } else {
    // Without mask registers a masked store is slow, and most masks are full.
    f_.ifThen(all(access.mask), storeEveryLane, [&] { storeSomeLanes(access.mask); });
  }
}

}  // namespace smalti::codegen::cpu
