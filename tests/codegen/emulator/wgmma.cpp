// Warpgroup matrix instructions, after "Asynchronous Warpgroup Level Matrix Multiply-Accumulate"
// in the PTX manual and the canonical layouts in CUTLASS's mma_traits_sm90_gmma.hpp.
//
// A thread that issues a wgmma leaves its registers with the warpgroup and goes on. The first warp
// to do so claims the operands in shared memory, which nothing may write until a wait retires the
// operation; the last thread multiplies. In place of its results a thread gets tokens: signalling
// NaNs that name the operation and the register. A later wgmma accepts them, and so does the empty
// assembly string that follows a wait, which gives the numbers. Anything else sees a NaN.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "tests/codegen/emulator/machine.h"

namespace smalti::internal::emulator {

namespace {

constexpr int rows = 64;
/// In 16-bit elements, pairs of bytes or halves of a tf32.
constexpr int shapeK = 16;

/// What every thread must agree on.
struct Operands {
  const AssemblySite* site;
  std::optional<uint64_t> left;  ///< A descriptor, unless the matrix is in registers
  uint64_t right;
  bool accumulates;

  bool operator==(const Operands&) const = default;
};

}  // namespace

struct MatrixOperation {
  Operands operands;
  int columns;
  bool bfloat;
  /// For bytes: what each code of the left operand, and of the right, stands for.
  std::array<float (*)(uint8_t), 2> decoders{};
  bool integers = false;
  bool tensorFloats = false;
  /// For a sparse left operand, [row]: two bits for each element, its place among four along K.
  std::vector<uint32_t> selections;
  std::array<int, warpgroupThreads / warpThreads> lanesIssued{};
  int threadsIssued = 0;
  std::vector<float> left;       ///< [k][rows]
  std::vector<float> right;      ///< [k][columns]
  std::vector<uint32_t> chunks;  ///< Claimed in shared memory
  /// [thread][register]: first the inputs, which may be tokens, and then the results.
  std::vector<uint32_t> accumulators;
  int64_t resultsRead = 0;

  int registers() const { return columns / 2; }
};

namespace {

// A token is the tag, the low bits of the sequence number, and the register.
constexpr uint32_t tokenTag = 0x7f900000;
constexpr uint32_t tagMask = 0xfff00000;
constexpr uint32_t quietBit = 0x00400000;
constexpr int registerBits = 7;
constexpr uint32_t sequenceMask = (1 << 13) - 1;

bool isToken(uint32_t bits) {
  if ((bits & tagMask) == (tokenTag | quietBit)) {
    internalError("an accumulator was used in arithmetic before its wgmma was waited for");
  }
  return (bits & tagMask) == tokenTag;
}

/// The operation that a token names, of those before `issued`.
int64_t sequenceOf(uint32_t token, int64_t issued) {
  return issued - 1 - ((issued - 1 - (token >> registerBits)) & sequenceMask);
}

uint32_t redeem(Warpgroup& group, int64_t sequence, int thread, uint32_t token) {
  const auto found = group.operations.find(sequence);
  if (found == group.operations.end()) internalError("an accumulator was copied while in flight");
  MatrixOperation& source = *found->second;
  ++source.resultsRead;
  return source.accumulators[thread * source.registers() + token % (1 << registerBits)];
}

/// Where a thread's accumulator `index` lies. The 16-bit halves of a left operand in registers lie
/// the same way.
std::pair<int, int> rowAndColumnOf(int thread, int index) {
  const int lane = thread % warpThreads;
  return {thread / warpThreads * 16 + lane / 4 + index / 2 % 2 * 8,
          index / 4 * 8 + lane % 4 * 2 + index % 2};
}

/// A matrix in shared memory. Its `outer` index runs over the rows of the left operand or the
/// columns of the right.
class SharedMatrix {
 public:
  SharedMatrix(uint64_t descriptor, bool outerMajor)
      : start_(field(descriptor, 0)),
        leading_(field(descriptor, 16)),
        stride_(field(descriptor, 32)),
        swizzleBytes_(std::array{0, 128, 64, 32}[descriptor >> 62]),
        outerMajor_(outerMajor) {
    if (descriptor & ~0xc0003fff3fff3fffU) {
      internalError("the descriptor {:#018x} has a base offset or reserved bits", descriptor);
    }
  }

  /// Of the chunk of eight elements that starts at (outer, k).
  uint32_t address(int outer, int k) const {
    const int span = swizzleBytes_;
    if (span == 0) {
      return start_ + outer / 8 * stride_ + k / 8 * leading_ + (outerMajor_ ? k : outer) % 8 * 16;
    }
    const uint32_t offset = outerMajor_ ? outer * 2 / span * leading_ + outer * 2 % span +
                                              k / 8 * stride_ + k % 8 * span
                                        : outer / 8 * stride_ + outer % 8 * span + k * 2;
    return swizzled(start_ + offset, span);
  }

  bool outerMajor() const { return outerMajor_; }

 private:
  static uint32_t field(uint64_t descriptor, int shift) {
    return (descriptor >> shift & 0x3fff) << 4;
  }

  uint32_t start_;
  uint32_t leading_;
  uint32_t stride_;
  int swizzleBytes_;
  bool outerMajor_;
};

/// Ordinary stores reach a wgmma only through a proxy fence, by the writer or by the reader.
void requireProxyFence(const Thread& reader, uint32_t address, SharedMemory::Write write) {
  if (write.time == 0 || reader.proxyFenceTime > write.time) return;
  if (reader.block->threads[write.thread].proxyFenceTime > write.time) return;
  internalError("reads shared offset {}, which thread {} wrote with no fence.proxy.async after",
                address - SharedMemory::firstAddress, write.thread);
}

/// Gives [k][extent].
std::vector<float> claim(const Thread& thread, MatrixOperation& operation,
                         const SharedMatrix& matrix, int extent, float (*decode)(uint8_t),
                         int extentK = shapeK) {
  SharedMemory& shared = thread.block->shared;
  std::vector<float> values((decode ? 2 : 1) * extentK * extent / (operation.tensorFloats ? 2 : 1));
  const int step = matrix.outerMajor() ? 1 : extent;
  for (int outer = 0; outer < extent; outer += matrix.outerMajor() ? 8 : 1) {
    for (int k = 0; k < extentK; k += matrix.outerMajor() ? 1 : 8) {
      const uint32_t address = matrix.address(outer, k);
      requireProxyFence(thread, address, shared.beginMatrixRead(address));
      operation.chunks.push_back(address);
      std::array<uint16_t, 8> elements;
      std::memcpy(elements.data(), shared.read(address, sizeof elements), sizeof elements);
      for (int index = 0; index < 8; ++index) {
        const int place = k * extent + outer + index * step;
        const uint16_t element = elements[index];
        if (operation.tensorFloats) {
          if (index % 2 == 1) continue;
          const uint32_t bits = uint32_t{elements[index + 1]} << 16 | (element & 0xe000);
          values[(k + index) / 2 * extent + outer] = std::bit_cast<float>(bits);
          continue;
        }
        values[place] = decode ? decode(element & 0xff) : widen(element, operation.bfloat);
        if (decode) values[shapeK * extent + place] = decode(element >> 8);
      }
    }
  }
  return values;
}

void claimOperands(const Call& call, MatrixOperation& operation) {
  const Operands& operands = operation.operands;
  const auto [ofLeft, ofRight] = operation.decoders;
  const bool halves = !ofLeft && !operation.tensorFloats;
  const int skipped = operation.selections.empty() ? 0 : 2;
  if (call.operandCount() - skipped != (operation.integers ? 4
                                        : !halves          ? 6
                                        : operands.left    ? 8
                                                           : 7)) {
    internalError("wrong number of operands");
  }
  if (!operation.integers &&
      (call.integer(call[4 + skipped]) != 1 || call.integer(call[5 + skipped]) != 1)) {
    internalError("negated operands are not modelled");
  }
  if (operands.left) {
    const bool transposed = halves && call.integer(call[6 + skipped]) != 0;
    operation.left = claim(call.thread, operation, {*operands.left, transposed}, rows, ofLeft);
  }
  const bool transposed = halves && call.integer(call[call.operandCount() - 1]) != 0;
  operation.right = claim(call.thread, operation, {operands.right, transposed}, operation.columns,
                          ofRight, skipped > 0 ? 2 * shapeK : shapeK);
}

/// As an H100 adds products: each term is cut 25 bits below the largest one's leading bit, and
/// their sum is cut to a Float32.
void addTruncated(const MatrixOperation& operation, int row, std::span<float> sums) {
  const int columns = operation.columns;
  const auto forEachTerm = [&](const auto& visit) {
    for (int column = 0; column < columns; ++column) visit(column, double{sums[column]});
    for (int k = 0; k * columns < operation.right.size(); ++k) {
      const double left = operation.left[k * rows + row];
      const float* right = &operation.right[k * columns];
      for (int column = 0; column < columns; ++column) visit(column, left * right[column]);
    }
  };
  constexpr int mostColumns = 256;
  std::array<double, mostColumns> largest{}, whole{}, perUnit{};
  forEachTerm([&](int column, double term) {
    largest[column] = std::max(largest[column], std::abs(term));
    whole[column] += term;
  });
  for (int column = 0; column < columns; ++column) {
    const uint64_t exponent = std::bit_cast<uint64_t>(largest[column]) & uint64_t{0x7ff} << 52;
    if (exponent != 0 && std::isfinite(whole[column]))
      perUnit[column] = 0x1p25 / std::bit_cast<double>(exponent);
  }
  std::array<int32_t, mostColumns> units{};
  forEachTerm([&](int column, double term) {
    units[column] += static_cast<int32_t>(perUnit[column] > 0 ? term * perUnit[column] : 0);
  });
  for (int column = 0; column < columns; ++column) {
    const double sum = perUnit[column] > 0 ? units[column] / perUnit[column] : whole[column];
    const auto nearest = static_cast<float>(sum);
    const bool isLarger = std::isfinite(nearest) && std::abs(nearest) > std::abs(sum);
    sums[column] = std::bit_cast<float>(std::bit_cast<uint32_t>(nearest) - isLarger);
  }
}

void multiply(Warpgroup& group, MatrixOperation& operation) {
  const int columns = operation.columns;
  std::vector<float> product(rows * columns);
  // That is slow, so it is modelled only for the types of split products.
  const bool truncates =
      operation.tensorFloats || (operation.bfloat && operation.selections.empty());
  for (int row = 0; !truncates && row < rows; ++row) {
    float* sums = &product[row * columns];
    for (int k = 0; k * rows < operation.left.size(); ++k) {
      const float left = operation.left[k * rows + row];
      int place = k;
      if (!operation.selections.empty()) {
        const uint32_t four = operation.selections[row] >> k / 2 * 4;
        if ((four & 3) >= (four >> 2 & 3)) internalError("a selection's places are not in order");
        place = k / 2 * 4 + static_cast<int>(four >> k % 2 * 2 & 3);
      }
      const float* right = &operation.right[place * columns];
      for (int column = 0; column < columns; ++column) sums[column] += left * right[column];
    }
  }
  const auto forEachSum = [&](const auto& visit) {
    uint32_t* accumulator = operation.accumulators.data();
    for (int thread = 0; thread < warpgroupThreads; ++thread) {
      for (int index = 0; index < operation.registers(); ++index, ++accumulator) {
        const auto [row, column] = rowAndColumnOf(thread, index);
        visit(thread, *accumulator, product[row * columns + column]);
      }
    }
  };
  // `sum` is exact for 32 pairs of bytes.
  forEachSum([&](int thread, uint32_t& accumulator, float& sum) {
    uint32_t old = operation.operands.accumulates ? accumulator : 0;
    if (isToken(old)) old = redeem(group, sequenceOf(old, group.executed), thread, old);
    if (truncates) sum = std::bit_cast<float>(old);
    accumulator = operation.integers ? old + static_cast<int32_t>(sum)
                                     : std::bit_cast<uint32_t>(std::bit_cast<float>(old) + sum);
  });
  if (truncates) {
    for (int row = 0; row < rows; ++row)
      addTruncated(operation, row, std::span(product).subspan(size_t{1} * row * columns, columns));
    forEachSum(
        [](int, uint32_t& accumulator, float sum) { accumulator = std::bit_cast<uint32_t>(sum); });
  }
  ++group.executed;
  group.issued.wakeAll();
}

Warpgroup& warpgroupOf(const Thread& thread) {
  const size_t position = thread.index / warpgroupThreads;
  if (position >= thread.block->warpgroups.size()) internalError("its warpgroup is not whole");
  return thread.block->warpgroups[position];
}

std::shared_ptr<MatrixOperation> startOperation(const Call& call, const Operands& operands) {
  const Instruction& instruction = call.instruction();
  const int columns = std::ssize(call[0].parts) * 2;
  const bool bfloat = instruction.has(".bf16.bf16"), sparse = instruction.has(".sp.");
  const auto is = [&](std::string_view rest) {
    return instruction.has(fmt::format(".m64n{}{}", columns, rest));
  };
  constexpr auto asSigned = +[](uint8_t code) -> float { return static_cast<int8_t>(code); };
  constexpr auto asUnsigned = +[](uint8_t code) -> float { return code; };
  std::array<float (*)(uint8_t), 2> decoders{};
  if (is("k32.s32.s8.s8")) decoders = {asSigned, asSigned};
  if (is("k32.s32.u8.s8")) decoders = {asUnsigned, asSigned};
  const bool integers = decoders[0] != nullptr;
  if (is("k32.f32.e4m3.e4m3")) decoders = {widenFloat8, widenFloat8};
  const bool tensorFloats = is("k8.f32.tf32.tf32");
  if (columns % (integers && columns > 32 ? 16 : 8) != 0 || columns > 256 ||
      !(decoders[0] || tensorFloats ||
        is(fmt::format("k{0}.f32.{1}.{1}", sparse ? 32 : 16, bfloat ? "bf16" : "f16")))) {
    internalError("with {} accumulators, this shape and type are not modelled", columns / 2);
  }
  return std::make_shared<MatrixOperation>(
      MatrixOperation{.operands = operands,
                      .columns = columns,
                      .bfloat = bfloat,
                      .decoders = decoders,
                      .integers = integers,
                      .tensorFloats = tensorFloats,
                      .selections = std::vector<uint32_t>(sparse ? rows : 0),
                      .left = std::vector<float>(shapeK * rows),
                      .accumulators = std::vector<uint32_t>(rows * columns)});
}

void issue(const Call& call) {
  Thread& thread = call.thread;
  Warpgroup& group = warpgroupOf(thread);
  if (!thread.matrixFenced) internalError("wgmma.fence must come first");
  const bool sparse = call.instruction().has(".sp.");
  const Operands operands{&call.site,
                          call[1].isList() ? std::nullopt : std::optional(call.word(call[1])),
                          call.word(call[2]), call.word(call[sparse ? 5 : 3]) != 0};
  const int64_t sequence = thread.matrixIssued++;
  std::shared_ptr<MatrixOperation>& slot = group.operations[sequence];
  if (!slot) slot = startOperation(call, operands);
  MatrixOperation& operation = *slot;
  if (operation.operands != operands) {
    internalError("other threads of the warpgroup issued different operands, at {}",
                  thread.cluster().kernel.describe(operation.operands.site->position));
  }

  const int member = thread.index % warpgroupThreads;
  for (int index = 0; !operands.left && operation.tensorFloats && index < 4; ++index) {
    const int row = rowAndColumnOf(member, index % 2 * 2).first, k = member % 4 + index / 2 * 4;
    operation.left[k * rows + row] =
        std::bit_cast<float>(static_cast<uint32_t>(call.word(call[1][index]) & 0xffffe000));
  }
  const auto decode = operation.decoders[0];
  for (int index = 0; !operands.left && decode && index < 16; ++index) {
    // In the order of claim(): the even bytes of a row, and then the odd ones.
    const auto [row, k] = rowAndColumnOf(member, index / 2);
    operation.left.resize(size_t{2} * shapeK * rows);
    operation.left[(index % 2 * shapeK + k) * rows + row] =
        decode(call.word(call[1][index / 4]) >> index % 4 * 8 & 0xff);
  }
  for (int index = 0; !operands.left && !operation.tensorFloats && !decode && index < 8; ++index) {
    const auto [row, k] = rowAndColumnOf(member, index);
    operation.left[k * rows + row] =
        widen(call.word(call[1][index / 2]) >> index % 2 * 16, operation.bfloat);
  }
  if (sparse && member % 4 / 2 == call.integer(call[4])) {
    for (const int half : {0, 1}) {
      operation.selections[rowAndColumnOf(member, half * 2).first] |=
          (call.word(call[3]) >> half * 16 & 0xffff) << member % 2 * 16;
    }
  }
  uint32_t* inputs = &operation.accumulators[member * operation.registers()];
  for (int index = 0; index < operation.registers(); ++index) {
    const Operand& accumulator = call[0].parts[index];
    inputs[index] = call.integer(accumulator);
    call.set(accumulator, tokenTag | (sequence & sequenceMask) << registerBits | index);
  }
  if (++operation.lanesIssued[member / warpThreads] == warpThreads && operation.right.empty()) {
    claimOperands(call, operation);
  }
  if (++operation.threadsIssued == warpgroupThreads) multiply(group, operation);
}

void fence(const Call& call) {
  meetWarp(call);
  call.thread.matrixFenced = true;
}

void commit(const Call& call) {
  meetWarp(call);
  call.thread.matrixGroupEnds.push_back(call.thread.matrixIssued);
}

/// One warp's wait frees the operands for the whole warpgroup. The manual does not say so, but
/// CUTLASS's pipelines release a stage from a single thread.
void retire(Block& block, Warpgroup& group, int64_t end) {
  constexpr int64_t keptAfterUse = 16;
  for (; group.retired < end; ++group.retired) {
    MatrixOperation& operation = *group.operations.at(group.retired);
    for (const uint32_t address : operation.chunks) block.shared.endMatrixRead(address);
  }
  std::erase_if(group.operations, [&](const auto& entry) {
    return entry.first + keptAfterUse < group.retired &&
           entry.second->resultsRead >= std::ssize(entry.second->accumulators);
  });
}

void waitForGroups(const Call& call) {
  Thread& thread = call.thread;
  Warpgroup& group = warpgroupOf(thread);
  meetWarp(call);
  std::vector<int64_t>& ends = thread.matrixGroupEnds;
  const int64_t awaited = std::ssize(ends) - call.integer(call[0]);
  if (awaited <= 0) return;
  const int64_t end = ends[awaited - 1];
  ends.erase(ends.begin(), ends.begin() + awaited);
  sleepUntil(
      group.issued, thread, [&] { return group.executed >= end; },
      [&] { return fmt::format("the rest of the warpgroup to issue wgmma {}", group.executed); });
  thread.matrixAwaited = end;
  if (group.retired < end) retire(*thread.block, group, end);
}

/// The empty string, whose outputs are tied to its inputs.
void pinRegisters(const Call& call) {
  const Thread& thread = call.thread;
  if (thread.matrixIssued == 0) return;
  for (uint64_t& word : std::span(call.registers, call.site.outputs)) {
    const auto bits = static_cast<uint32_t>(word);
    if ((bits & tagMask) != tokenTag) continue;
    const int64_t sequence = sequenceOf(bits, thread.matrixIssued);
    // An undefined value may hold a token that was spent long ago.
    Warpgroup& group = warpgroupOf(thread);
    if (sequence >= thread.matrixAwaited || !group.operations.contains(sequence)) continue;
    word = redeem(group, sequence, thread.index % warpgroupThreads, bits);
  }
}

constexpr Model models[] = {
    {"wgmma.fence.sync.aligned", fence},
    {"wgmma.mma_async.sync.aligned", issue},
    {"wgmma.mma_async.sp.sync.aligned", issue},
    {"wgmma.commit_group.sync.aligned", commit},
    {"wgmma.wait_group.sync.aligned", waitForGroups},
    {"", pinRegisters},
};

}  // namespace

float widen(uint16_t bits, bool bfloat) {
  if (bfloat) return std::bit_cast<float>(uint32_t{bits} << 16);
  const uint32_t magnitude = bits & 0x7fff;
  const float value = magnitude > 0x7c00    ? NAN
                      : magnitude == 0x7c00 ? INFINITY
                                            : std::bit_cast<float>(magnitude << 13) * 0x1p112F;
  return bits & 0x8000 ? -value : value;
}

std::span<const Model> matrixModels() { return models; }

}  // namespace smalti::internal::emulator
