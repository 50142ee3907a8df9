// What compiled code calls, and the instructions that involve one thread alone.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "ops/types/tensor.h"
#include "tests/codegen/emulator/machine.h"

namespace smalti::internal::emulator {
namespace {

float flushed(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : value;
}

/// The `.ftz` approximations, whose errors of an ulp or two are not modelled.
template <float (*Function)(float), bool Flushes = true>
void approximate(const Call& call) {
  const float operand = std::bit_cast<float>(call.integer(call[1]));
  const float result = Flushes ? flushed(Function(flushed(operand))) : Function(operand);
  call.set(call[0], std::bit_cast<uint32_t>(result));
}

float reciprocal(float value) { return 1 / value; }
float reciprocalRoot(float value) { return 1 / std::sqrt(value); }

/// Keeps only the eleven bits that the hardware promises, which a float32 result cannot live with.
float coarseTanh(float value) {
  if (std::isnan(value)) return value;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(std::tanh(value)) + 0x1000) & ~0x1fffU);
}

/// The registers that a load or store moves, and the bytes that each takes in memory.
std::pair<std::span<const Operand>, int> elementsOf(const Call& call, const Operand& data) {
  const std::string& opcode = call.instruction().opcode;
  const int bits = std::stoi(opcode.substr(opcode.rfind('.') + 2));
  return {data.isList() ? std::span(data.parts) : std::span(&data, 1), bits / 8};
}

void loadGlobal(const Call& call) {
  const auto [elements, width] = elementsOf(call, call[0]);
  const int bytes = std::ssize(elements) * width;
  const std::byte* source = globalBytes(
      call.thread, call.word(call[1][0]), bytes, bytes,
      call.instruction().has(".nc") ? GlobalAccess::NonCoherentRead : GlobalAccess::Read);
  for (const Operand& element : elements) {
    uint64_t word = 0;
    std::memcpy(&word, source, width);
    call.set(element, word);
    source += width;
  }
}

void storeGlobal(const Call& call) {
  const auto [elements, width] = elementsOf(call, call[1]);
  const int bytes = std::ssize(elements) * width;
  std::byte* destination =
      globalBytes(call.thread, call.word(call[0][0]), bytes, bytes, GlobalAccess::Write);
  for (const Operand& element : elements) {
    const uint64_t word = call.word(element);
    std::memcpy(destination, &word, width);
    destination += width;
  }
}

/// Its bytes land as late as they may: when its own thread waits for them.
void startCopy(const Call& call) {
  constexpr int size = SharedMemory::chunkBytes;
  Thread& thread = call.thread;
  const uint32_t read = call.operandCount() > 3 ? call.integer(call[3]) : size;
  if (call.integer(call[2]) != size || read > size) internalError("reads {} of 16 bytes", read);
  ThreadCopy copy{thread.copyGroups, ownAddress(thread, call.integer(call[0][0]), size),
                  std::vector<std::byte>(size)};
  if (read > 0) {
    std::memcpy(copy.data.data(),
                globalBytes(thread, call.word(call[1][0]), read, size, GlobalAccess::Read), read);
  }
  thread.block->shared.beginCopy(copy.address, size);
  thread.copies.push_back(std::move(copy));
}

void waitForCopies(const Call& call) {
  Thread& thread = call.thread;
  std::erase_if(thread.copies, [&](const ThreadCopy& copy) {
    const bool lands = copy.group < thread.copyGroups - call.integer(call[0]);
    if (lands) thread.block->shared.endCopy(copy.address, copy.data);
    return lands;
  });
}

void mapAddress(const Call& call) {
  const uint32_t rank = call.integer(call[2]);
  if (rank >= call.thread.cluster().blocks.size()) internalError("no block has rank {}", rank);
  call.set(call[0], rank << rankShift | (call.integer(call[1]) & ((1 << rankShift) - 1)));
}

float realAt(const Call& call, int position) {
  return std::bit_cast<float>(call.integer(call[position]));
}

void roundToInteger(const Call& call) {
  const double real = std::isnan(realAt(call, 1)) ? 0 : std::nearbyint(realAt(call, 1));
  call.set(call[0], static_cast<uint32_t>(
                        static_cast<int32_t>(std::clamp<double>(real, INT32_MIN, INT32_MAX))));
}

template <int Lowest>
void packIntegers(const Call& call) {
  const auto byte = [&](int position) {
    return static_cast<uint8_t>(std::clamp(call.integer(call[position]), Lowest, Lowest + 255));
  };
  call.set(call[0], static_cast<uint32_t>(call.integer(call[3])) << 16 | byte(1) << 8 | byte(2));
}

/// Without the selectors that spread a sign.
void permuteBytes(const Call& call) {
  const auto word = [&](int operand) {
    return uint64_t{static_cast<uint32_t>(call.integer(call[operand]))};
  };
  const uint64_t bytes = word(2) << 32 | word(1);
  if ((word(3) & 0x8888) != 0) internalError("this selector is not modelled");
  uint32_t result = 0;
  for (int place = 0; place < 4; ++place)
    result |= (bytes >> (word(3) >> place * 4 & 7) * 8 & 0xff) << place * 8;
  call.set(call[0], result);
}

/// Any function of three words, bit by bit, from its truth table.
void lookUpBits(const Call& call) {
  int64_t result = 0;
  for (int row = 0; row < 8; ++row) {
    int64_t matches = -(call.integer(call[4]) >> row & 1);
    for (int word = 1; word <= 3; ++word)
      matches &=
          (row >> (3 - word) & 1) != 0 ? call.integer(call[word]) : ~call.integer(call[word]);
    result |= matches;
  }
  call.set(call[0], static_cast<uint32_t>(result));
}

void unpackFloat8(const Call& call) {
  Tensor halves(ElementType::Float16, {2});
  for (const int half : {0, 1})
    halves.set(half, widenFloat8(call.word(call[1]) >> half * 8 & 0xff));
  call.set(call[0], *reinterpret_cast<const uint32_t*>(halves.data()));
}

void packFloat8(const Call& call) {
  const auto codeOf = [](float real) {
    if (std::isnan(real)) return 0x7f;
    int code = 0;
    for (; code < 0x7e; ++code) {
      const float middle = (widenFloat8(code) + widenFloat8(code + 1)) / 2;
      if (std::abs(real) < middle || (std::abs(real) == middle && code % 2 == 0)) break;
    }
    return code | (std::signbit(real) ? 0x80 : 0);
  };
  call.set(call[0], codeOf(realAt(call, 1)) << 8 | codeOf(realAt(call, 2)));
}

void ignore(const Call&) {}

constexpr Model threadModels[] = {
    {"sreg.tid.x", [](const Call& call) { call.set(call[0], call.thread.index); }},
    {"sreg.laneid", [](const Call& call) { call.set(call[0], call.thread.lane()); }},
    {"sreg.ntid.x", [](const Call& call) { call.set(call[0], call.thread.block->threads.size()); }},
    {"sreg.ctaid.x", [](const Call& call) { call.set(call[0], call.thread.block->index); }},
    {"sreg.nctaid.x",
     [](const Call& call) { call.set(call[0], call.thread.cluster().launch.blocks); }},
    {"ex2.approx.ftz.f32", approximate<exp2f>},
    {"lg2.approx.ftz.f32", approximate<log2f>},
    {"rcp.approx.ftz.f32", approximate<reciprocal>},
    {"rsqrt.approx.f32", approximate<reciprocalRoot, false>},
    {"sqrt.approx.ftz.f32", approximate<sqrtf>},
    {"tanh.approx.f32", approximate<coarseTanh>},
    {"cvt.rni.s32.f32", roundToInteger},
    {"cvt.pack.sat.s8.s32.b32", packIntegers<-128>},
    {"cvt.pack.sat.u8.s32.b32", packIntegers<0>},
    {"cvt.rn.satfinite.e4m3x2.f32", packFloat8},
    {"cvt.rn.f16x2.e4m3x2", unpackFloat8},
    {"lop3.b32", lookUpBits},
    {"prmt.b32", permuteBytes},
    {"ld.global", loadGlobal},
    {"st.global", storeGlobal},
    {"cp.async.cg.shared.global", startCopy},
    {"cp.async.commit_group", [](const Call& call) { ++call.thread.copyGroups; }},
    {"cp.async.wait_group", waitForCopies},
    {"amdgcn.workitem.id.x", [](const Call& call) { call.set(call[0], call.thread.index); }},
    {"amdgcn.workgroup.id.x",
     [](const Call& call) { call.set(call[0], call.thread.block->index); }},
    {"amdgcn.dispatch.ptr",
     [](const Call& call) {
       call.set(call[0], reinterpret_cast<uintptr_t>(&call.thread.cluster().dispatchPacket));
     }},
    {"amdgcn.exp2.f32", approximate<exp2f>},
    {"amdgcn.rcp.f32", approximate<reciprocal>},
    {"amdgcn.rsq.f32", approximate<reciprocalRoot>},
    {"mapa.shared::cluster.u32", mapAddress},
    {"prefetch", ignore},
    {"cp.async.bulk.prefetch", ignore},
    {"griddepcontrol.launch_dependents", ignore},
    {"griddepcontrol.wait", [](const Call& call) { call.thread.afterGridWait = true; }},
    {"fence.mbarrier_init.release.cluster", ignore},
    {"fence.proxy.async",
     [](const Call& call) { call.thread.proxyFenceTime = ++call.thread.cluster().time; }},
};

}  // namespace

float widenFloat8(uint8_t code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float size = (code & 0x7f) == 0x7f ? NAN
                     : exponent == 0       ? mantissa / 512.0F
                                           : static_cast<float>((8 + mantissa) << exponent) / 1024;
  return code & 0x80 ? -size : size;
}

Handler handlerOf(const Instruction& instruction) {
  const std::string opcode = instruction.opcode + '.';
  for (const std::span<const Model> models :
       {std::span<const Model>(threadModels), synchronisationModels(), copyModels(), matrixModels(),
        warpMatrixModels()}) {
    for (const Model& model : models) {
      if (opcode.starts_with(model.name) && opcode[model.name.size()] == '.') return model.handler;
    }
  }
  internalError("the instruction {} is not modelled", instruction.opcode);
}

void execute(const AssemblySite* site, uint64_t* registers) {
  const Instruction& instruction = site->instruction;
  if (instruction.guard && (registers[*instruction.guard] != 0) == instruction.guardNegated) return;
  Thread& thread = runningThread();
  thread.position = site->position;
  site->handler({thread, *site, registers});
}

void* locate(const AccessSite* site, uint64_t address, int64_t bytes) {
  Thread& thread = runningThread();
  thread.position = site->position;
  if (!site->shared) {
    const GlobalAccess access = site->writes        ? GlobalAccess::Write
                                : site->nonCoherent ? GlobalAccess::NonCoherentRead
                                                    : GlobalAccess::Read;
    return globalBytes(thread, address, bytes, site->alignment, access);
  }
  const uint32_t local = ownAddress(thread, address, site->alignment);
  SharedMemory& shared = thread.block->shared;
  return site->writes ? shared.write(local, bytes, {++thread.cluster().time, thread.index})
                      : shared.read(local, bytes);
}

uint64_t sharedWindow() {
  return runningThread().block->rank << rankShift | SharedMemory::firstAddress;
}

}  // namespace smalti::internal::emulator
