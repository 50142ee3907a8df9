#include "codegen/backends/cpu/memory.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "codegen/backends/cpu/shuffles.h"
#include "codegen/llvm/storage.h"

namespace smalti::internal::codegen::cpu {
namespace {

using ir::Value;

bool isAdjacent(const Access& access) {
  return access.lanes == 1 ||
         (access.stride.defined() && access.stride.integer() == bytesOf(access.type));
}

/// Whether its elements lie within a few vectors, as those of a short stride or a repeat do.
bool isCompact(const Access& access) {
  if (access.pattern.empty()) return false;
  const auto [low, high] = std::ranges::minmax(access.pattern);
  return high - low < 8 * access.lanes;
}

bool isAlwaysTrue(Value mask) { return mask == constantLike(mask, 1); }
bool isAlwaysFalse(Value mask) { return mask == constantLike(mask, 0); }

}  // namespace

Value laneNumbers(ir::Type type, int lanes) {
  std::vector<int64_t> numbers(lanes);
  std::iota(numbers.begin(), numbers.end(), 0);
  return vectorConstant(type, numbers);
}

Memory::Memory(ir::Function& f) : f_(f) {
  // A vector of the widest elements is two registers.
  const int words = 2 * f.module().target().vectorBytes / 8;
  zeros_ = f.allocate(ir::zero(f.module().integer(64).withLanes(words)));
  sink_ = f.allocate(f.module().integer(64));
}

Value Memory::any(Value mask) {
  const Value bits = f_.bitcast(mask, f_.module().integer(mask.lanes()));
  return f_.notEqual(bits, constantLike(bits, 0));
}

ir::Type Memory::storedType(const Access& access) const {
  return storageTypeOf(f_.module(), access.type).withLanes(access.lanes);
}

Value Memory::pointerOfLane(const Access& access, int lane) {
  if (!access.stride.defined()) return f_.advance(access.pointer, f_.extract(access.offsets, lane));
  return f_.advance(access.pointer, f_.multiply(access.stride, constantLike(access.stride, lane)));
}

Value Memory::pointersOf(const Access& access) {
  if (isAdjacent(access)) return access.pointer;
  if (!access.stride.defined()) return f_.advance(access.pointer, access.offsets);
  return f_.advance(access.pointer, f_.multiply(f_.splat(access.stride, access.lanes),
                                                laneNumbers(access.stride.type(), access.lanes)));
}

bool Memory::hasMaskRegisters() const {
  return f_.module().has("avx512f") && f_.module().has("avx512vl");
}

/// A schedule may have wider vectors than the target's instructions do.
int Memory::widestMasked() const {
  return std::min(f_.module().target().vectorBytes, hasMaskRegisters() ? 64 : 32);
}

bool Memory::hasMaskedInstruction(const Access& access) const {
  if (access.lanes * bytesOf(access.type) > 2 * widestMasked()) return false;
  const bool wide = bytesOf(access.type) >= 4;
  // AVX2's gathers are no faster than scalar loads, and it has no scatters.
  if (!isAdjacent(access)) return hasMaskRegisters() && wide && access.lanes >= 8;
  return wide ? f_.module().has("avx") : hasMaskRegisters() && f_.module().has("avx512bw");
}

std::vector<Access> Memory::registersOf(const Access& access) {
  constexpr int narrowestRegister = 16;
  const int bytes = bytesOf(access.type);
  const int width = std::clamp<int>(std::bit_ceil<unsigned>(access.lanes) * bytes,
                                    narrowestRegister, widestMasked()) /
                    bytes;
  std::vector<Access> parts;
  for (int first = 0; first < access.lanes; first += width) {
    Access& part = parts.emplace_back(access);
    part.lanes = width;
    part.mask = lanesOf(f_, f_.splat(access.mask, access.lanes), first, width);
    if (access.stride.defined()) {
      part.pointer = pointerOfLane(access, first);
    } else {
      part.offsets = lanesOf(f_, access.offsets, first, width);
    }
  }
  return parts;
}

/// The mask passes through empty assembly, in the register where the instruction wants it.
Value Memory::opaqueMask(const Access& part) {
  if (isAlwaysTrue(part.mask)) return part.mask;
  if (hasMaskRegisters()) {
    const Value bits = lanesOf(f_, part.mask, 0, 16);
    return lanesOf(f_, f_.assembly(bits.type(), "", "=^Yk,0", {bits}), 0, part.lanes);
  }
  const ir::Type element = f_.module().integer(8 * bytesOf(part.type));
  const Value signs = f_.convert(part.mask, element, ir::Sign::Signed);
  return f_.less(f_.assembly(signs.type(), "", "=x,0", {signs}), constantLike(signs, 0));
}

Value Memory::loadOrZero(const Access& access, ir::Type type, Value pointer, Value mask) {
  if (isAlwaysFalse(mask)) return ir::zero(type);
  if (isAlwaysTrue(mask)) return f_.load(type, pointer, bytesOf(access.type), access.invariant);
  return f_.load(type, f_.select(mask, pointer, zeros_), bytesOf(access.type));
}

/// A mask as words to shuffle, in a power of two of lanes. LLVM would move the bits of a mask one
/// by one, so empty assembly hides that these are a mask's.
Value Memory::wordsOf(Value mask, int lanes) {
  const Value signs = f_.convert(f_.splat(mask, lanes), f_.module().integer(32), ir::Sign::Signed);
  const Value padded = lanesOf(f_, signs, 0, std::bit_ceil<unsigned>(lanes));
  if (!hasMaskRegisters() || padded.lanes() < 4 || padded.isConstant()) return padded;
  return f_.assembly(padded.type(), "", "=v,0", {padded});
}

/// The `width` elements from `first` on, of a compact access. Each is on if a lane that is on reads
/// it.
Access Memory::runOf(const Access& access, int64_t first, int width) {
  const int bytes = bytesOf(access.type);
  Access run = access;
  run.lanes = width;
  run.pointer = f_.advance(access.pointer, first * bytes);
  run.stride = constant(f_.module().index(), bytes);
  if (isAlwaysTrue(access.mask)) return run;
  const int padded = std::bit_ceil<unsigned>(access.lanes);
  std::vector<std::vector<int>> readers;  // Each element's first, then its second, and so on
  for (int lane = 0; lane < access.lanes; ++lane) {
    const int64_t element = access.pattern[lane] - first;
    if (element < 0 || element >= width) continue;
    const size_t turn =
        std::count(access.pattern.begin(), access.pattern.begin() + lane, access.pattern[lane]);
    if (turn == readers.size()) readers.emplace_back(width, padded);
    readers[turn][element] = lane;
  }
  const Value words = wordsOf(access.mask, access.lanes);
  Value wanted = ir::zero(words.type().scalar().withLanes(width));
  for (const std::vector<int>& picks : readers)
    wanted = f_.bitOr(wanted, f_.shuffle(words, ir::zero(words.type()), picks));
  run.mask = f_.less(wanted, constantLike(wanted, 0));
  return run;
}

/// An adjacent access with every lane on, or a compact one, whose lanes that are off hold anything.
/// The last vector ends at the last element.
Value Memory::loadWhole(const Access& access) {
  const ir::Type type = storedType(access);
  if (isAdjacent(access))
    return f_.load(type, access.pointer, bytesOf(access.type), access.invariant);
  const auto [low, high] = std::ranges::minmax(access.pattern);
  const int width = std::min<int64_t>(access.lanes, std::bit_floor<uint64_t>(high - low + 1));
  Value picked = ir::zero(type);
  for (int64_t next = low; next <= high; next += width) {
    const int64_t first = std::min(next, high + 1 - width);
    const Access run = runOf(access, first, width);
    const Value part = isAlwaysTrue(run.mask) ? loadWhole(run) : loadByRegister(run);
    std::vector<int> picks;
    for (const int64_t element : access.pattern) {
      const bool inside = element >= first && element < first + width;
      picks.push_back(inside ? access.lanes + element - first : picks.size());
    }
    const Value wide =
        width == 1 ? f_.splat(part, access.lanes) : lanesOf(f_, part, 0, access.lanes);
    picked = f_.shuffle(picked, wide, picks);
  }
  return picked;
}

Value Memory::loadByLane(const Access& access) {
  ir::Values lanes;
  for (int lane = 0; lane < access.lanes; ++lane) {
    lanes.push_back(loadOrZero(access, storedType(access).scalar(), pointerOfLane(access, lane),
                               f_.extract(access.mask, lane)));
  }
  return f_.gather(lanes);
}

Value Memory::loadRegister(const Access& part) {
  if (isAlwaysFalse(part.mask) || (isAlwaysTrue(part.mask) && isAdjacent(part)))
    return loadOrZero(part, storedType(part), part.pointer, part.mask);
  // With no lane on the address may be unmapped, which costs hundreds of cycles in microcode.
  const Value pointers =
      isAdjacent(part) ? f_.select(any(part.mask), part.pointer, zeros_) : pointersOf(part);
  return f_.maskedLoad(storedType(part), pointers, bytesOf(part.type), opaqueMask(part));
}

Value Memory::loadByRegister(const Access& access) {
  ir::Values loaded;
  for (const Access& part : registersOf(access)) loaded.push_back(loadRegister(part));
  std::vector<int> lanes(access.lanes);
  std::iota(lanes.begin(), lanes.end(), 0);
  return f_.shuffle(loaded.front(), loaded.back(), lanes);
}

Value Memory::load(const Access& access) {
  const ir::Type type = storedType(access);
  const auto loadSomeLanes = [&] {
    if (!hasMaskedInstruction(access)) return loadByLane(access);
    if (!isCompact(access) || isAdjacent(access) || access.pattern.front() == access.pattern.back())
      return loadByRegister(access);
    return f_.select(access.mask, loadWhole(access), ir::zero(type));
  };
  Value stored;
  if (isAdjacent(access) && access.mask.lanes() == 1) {
    stored = loadOrZero(access, type, access.pointer, access.mask);
  } else if (isCompact(access) && isAlwaysTrue(access.mask)) {
    stored = loadWhole(access);
  } else if (isAdjacent(access) ? !hasMaskedInstruction(access) : isCompact(access)) {
    // Most masks are full.
    const Value slot = f_.allocate(type);
    Access whole = access;
    whole.mask = constant(f_.module().boolean(), 1);
    f_.ifThen(
        all(access.mask), [&] { f_.write(slot, loadWhole(whole)); },
        [&] { f_.write(slot, loadSomeLanes()); });
    stored = f_.read(slot);
  } else {
    stored = loadSomeLanes();
  }
  return fromStorage(f_, stored, access.type);
}

void Memory::copy(Value to, Value from, Value bytes, Value total,
                  const std::function<void()>& otherwise) {
  // `rep movsb` writes whole cache lines without reading them first. On Zen 5 that copies 24 MB
  // twice as fast as vectors do, in runs of 24 KB. Runs of 2 KB lose, and small copies gain little.
  constexpr int64_t shortestRun = 8192, leastTotal = 8 << 20, pageBytes = 4096;
  const ir::Module& module = f_.module();
  if (!module.has("avx512f")) return otherwise();
  const auto atLeast = [&](Value count, int64_t least) {
    return f_.lessEqual(constantLike(count, least), count);
  };
  const auto numberOf = [&](Value pointer) {
    return f_.assembly(module.index(), "", "=r,0", {pointer});
  };
  // AMD's processors fall back to single bytes where the stores lie just after the loads in a page.
  const Value distance =
      f_.bitAnd(f_.subtract(f_.subtract(numberOf(to), numberOf(from)), constantLike(bytes, 1)),
                constantLike(bytes, pageBytes - 1));
  const Value pays = f_.bitAnd(f_.bitAnd(atLeast(bytes, shortestRun), atLeast(total, leastTotal)),
                               atLeast(distance, 63));
  const auto moveString = [&] {
    f_.assembly(module.structure({to.type(), from.type(), bytes.type()}), "rep movsb",
                "={di},={si},={cx},0,1,2,~{memory}", {to, from, bytes});
  };
  f_.ifThen(pays, moveString, otherwise);
}

Value Memory::loadIf(Value condition, Access access) {
  access.pointer = f_.select(condition, access.pointer, zeros_);
  access.invariant = false;
  return load(access);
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

void Memory::storeByLane(const Access& access, Value stored, Value mask) {
  for (int lane = 0; lane < access.lanes; ++lane) {
    const Value wanted = f_.extract(mask, lane), pointer = pointerOfLane(access, lane);
    if (isAlwaysFalse(wanted)) continue;
    f_.store(f_.extract(stored, lane),
             isAlwaysTrue(wanted) ? pointer : f_.select(wanted, pointer, sink_),
             bytesOf(access.type));
  }
}

void Memory::storeByRegister(const Access& access, Value stored) {
  const int bytes = bytesOf(access.type);
  int first = 0;
  for (const Access& part : registersOf(access)) {
    const Value value = lanesOf(f_, stored, first, part.lanes);
    if (isAlwaysTrue(part.mask) && isAdjacent(part)) {
      f_.store(value, part.pointer, bytes);
    } else if (!isAlwaysFalse(part.mask)) {
      f_.maskedStore(value, pointersOf(part), bytes, opaqueMask(part));
    }
    first += part.lanes;
  }
}

void Memory::storeInterleaved(const Access& access, ir::Values values, ir::Values masks) {
  const int bytes = bytesOf(access.type), lanes = access.lanes;
  for (Value& value : values) value = f_.splat(value, lanes);
  values = interleaved(f_, values);
  if (masks[0].lanes() > 1 || std::ranges::count(masks, masks[0]) < std::ssize(masks)) {
    for (Value& mask : masks) mask = lanesOf(f_, wordsOf(mask, lanes), 0, lanes);
    masks = interleaved(f_, masks);
    for (Value& mask : masks) mask = f_.less(mask, constantLike(mask, 0));
  }
  Access part = access;
  part.stride = constant(f_.module().index(), bytes);
  for (int64_t number = 0; number < std::ssize(values); ++number) {
    part.pointer = f_.advance(access.pointer, number * lanes * bytes);
    part.mask = masks[number];
    store(part, values[number]);
  }
}

void Memory::storeTransposed(const Access& access, ir::Values values) {
  const int run = std::ssize(values), lanes = access.lanes;
  for (Value& value : values) {
    value =
        lanesOf(f_, f_.splat(toStorage(access, value), lanes), 0, std::bit_ceil<unsigned>(lanes));
  }
  values = transposed(f_, std::move(values), bytesOf(access.type));
  for (int lane = 0; lane < lanes; ++lane) {
    const Value wanted = f_.extract(f_.splat(access.mask, lanes), lane);
    const auto store = [&] {
      f_.store(lanesOf(f_, values[lane % run], lane / run * run, run), pointerOfLane(access, lane),
               bytesOf(access.type));
    };
    isAlwaysTrue(wanted) ? store() : f_.ifThen(wanted, store);
  }
}

void Memory::store(const Access& access, Value value) {
  const Value stored = f_.splat(toStorage(access, value), access.lanes);
  const auto storeEveryLane = [&] {
    if (isAdjacent(access)) return f_.store(stored, access.pointer, bytesOf(access.type));
    storeByLane(access, stored, constant(f_.module().boolean(), 1));
  };
  const auto storeSomeLanes = [&] {
    if (hasMaskedInstruction(access)) return storeByRegister(access, stored);
    storeByLane(access, stored, access.mask);
  };
  if (access.mask.lanes() == 1) {
    f_.ifThen(access.mask, storeEveryLane);
  } else if (hasMaskRegisters() && hasMaskedInstruction(access)) {
    storeSomeLanes();
  } else {
    // Without mask registers a masked store is slow, and most masks are full.
    f_.ifThen(all(access.mask), storeEveryLane, storeSomeLanes);
  }
}

}  // namespace smalti::internal::codegen::cpu
