#include "codegen/backends/gpu/evaluate.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

#include "codegen/llvm/operations.h"
#include "codegen/llvm/storage.h"
#include "codegen/tile/analysis.h"
#include "ops/expr/expr_queries.h"
#include "ops/expr/float8.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// Accesses to consecutive elements from `base + start`, by their positions in some list.
struct Vector {
  int memory;
  Expr base;
  int64_t start;
  Expr mask;
  std::vector<int> members;
};

/// In the order of their first members. Values play no part, so the accesses may be loads too.
std::vector<Vector> mergeIntoVectors(const Thread& thread, const std::vector<Write>& accesses) {
  struct Line {
    Expr base;
    std::map<int64_t, int> members;
  };
  std::map<std::tuple<int, const ExprNode*, const ExprNode*>, Line> lines;
  for (int position = 0; position < accesses.size(); ++position) {
    const auto& [memory, offset, value, mask] = accesses[position];
    const int64_t start = constantTerm(offset);
    const Expr base = offset - start;
    Line& line = lines[{memory, &base.node(), &mask.node()}];
    line.base = base;
    line.members[start] = position;
  }
  std::vector<Vector> vectors;
  for (const auto& [key, line] : lines) {
    const int memory = std::get<0>(key);
    const int64_t widest =
        std::gcd(knownMultiple(line.base), bufferAlignment / bytesOf(thread.memories[memory].type));
    for (auto next = line.members.begin(); next != line.members.end();) {
      const int64_t start = next->first;
      int64_t width = std::gcd(start, widest);
      while (std::distance(next, line.members.lower_bound(start + width)) < width) width /= 2;
      Vector& vector = vectors.emplace_back(memory, line.base, start, accesses[next->second].mask);
      for (; vector.members.size() < width; ++next) vector.members.push_back(next->second);
    }
  }
  std::ranges::sort(vectors, {}, [](const Vector& vector) { return vector.members[0]; });
  return vectors;
}

/// Whether the next `count` vectors have `width` elements each, `step` apart in global memory.
bool startsRun(const Thread& thread, std::span<const Vector> vectors, int count, int width,
               int step) {
  const Vector& first = vectors[0];
  if (vectors.size() < count || thread.memories[first.memory].shared) return false;
  for (int next = 0; next < count; ++next) {
    const Vector& vector = vectors[next];
    if (vector.members.size() != width || vector.memory != first.memory ||
        vector.base != first.base || vector.start != first.start + int64_t{step} * next) {
      return false;
    }
  }
  return true;
}

constexpr int quad = 4;

/// Whether, over four neighbouring threads, the next four vectors are the pairs of 32 consecutive
/// elements of 16 bits or 8, as they are in an MMA's accumulator.
bool startsQuadRun(const Thread& thread, std::span<const Vector> vectors) {
  const Vector& first = vectors[0];
  if (!thread.target.shuffles || bytesOf(thread.memories[first.memory].type) > 2 ||
      !startsRun(thread, vectors, quad, 2, 8) ||
      std::ranges::count(vectors.first(quad), first.mask, &Vector::mask) < quad) {
    return false;
  }
  const Expr& self = thread.plan.distribution.thread;
  const Expr member = axis(-4, quad);
  const auto split = [&](const Expr& expr) {
    return substitute(expr, {self}, {axis(-5, self.extent() / quad) * quad + member});
  };
  const Expr start = split(first.base) + first.start - member * 2;
  return !contains(start, member) && !contains(split(first.mask), member) &&
         !has(first.mask, Op::Variable) && !has(start, Op::Variable) &&
         knownMultiple(start) % 8 == 0;
}

constexpr int unalignedRun = 8;

/// Whether the next eight vectors are consecutive elements of 16 bits at an unknown alignment, as a
/// GEMM's results are in rows of an odd length.
bool startsUnalignedRun(const Thread& thread, std::span<const Vector> vectors) {
  return bytesOf(thread.memories[vectors[0].memory].type) == 2 &&
         startsRun(thread, vectors, unalignedRun, 1, 1);
}

/// Gives each thread of a quad the vector that has its own position, from all four.
ir::Value transposeQuad(Thread& thread, ir::Values words) {
  ir::Function& f = thread.f;
  const ir::Type pair = f.module().integer(words[0].type().bits() * 2);
  for (ir::Value& word : words) word = f.convert(f.bitcast(word, pair), thread.lane.type());
  for (const int bit : {1, 2}) {
    const ir::Value upper = f.notEqual(f.bitAnd(thread.lane, thread.word(bit)), thread.word(0));
    for (const int low : {0, 3 - bit}) {
      const ir::Value got =
          thread.vendor->exchange(f.select(upper, words[low], words[low + bit]), bit);
      words[low] = f.select(upper, got, words[low]);
      words[low + bit] = f.select(upper, words[low + bit], got);
    }
  }
  for (ir::Value& word : words) word = f.convert(word, pair);
  return f.gather(words);
}

class Evaluator {
 public:
  Evaluator(Thread& thread, const Exprs& roots) : thread_(thread), f_(thread.f) {
    const Exprs loads = nodesOf(roots, Op::Load);
    std::vector<Write> accesses;
    for (const Expr& read : loads)
      accesses.push_back({read.id(), read.operand(0), read, read.mask()});
    vectors_ = mergeIntoVectors(thread, accesses);
    loaded_.resize(vectors_.size());
    for (int position = 0; position < vectors_.size(); ++position) {
      const std::vector<int>& members = vectors_[position].members;
      for (int lane = 0; lane < members.size(); ++lane)
        places_[loads[members[lane]]] = {position, lane};
    }
  }

  ir::Value operator()(const Expr& node) {
    if (const auto found = values_.find(node); found != values_.end()) return found->second;
    const ir::Value value = emit(node);
    return values_[node] = value;
  }

  /// Issues the loads that `roots` need, and gives the number of registers that they fill.
  int64_t loadAhead(const Exprs& roots) {
    int64_t bytes = 0;
    forEachNode(roots, [&](const Expr& node) {
      if (node.op() != Op::Load || loaded_[places_.at(node).first].defined()) return;
      const ir::Type type = loadVector(places_.at(node).first).type();
      bytes += std::max(type.lanes() * type.bits() / 8, 4);
    });
    return bytes / 4;
  }

  ir::Value pack(const Vector& vector, const Exprs& elements) {
    if (const ir::Value bytes = packBytes(elements); bytes.defined()) return bytes;
    // Pairs convert to 16 bits in one instruction.
    ir::Values values;
    for (const Expr& element : elements) values.push_back((*this)(element));
    const ElementType type = thread_.memories[vector.memory].type;
    // Every float8 is a Float16, and LLVM sees only element by element that it was one just before.
    if (type == ElementType::Float16 &&
        std::ranges::all_of(elements, [](const Expr& it) { return codeOfReal(it).defined(); }))
      return f_.gather(mapped(values, [&](ir::Value it) { return ir::toStorage(f_, it, type); }));
    const auto isCopied = [&](const Expr& it) {
      return it.op() == Op::Load && thread_.memories[it.id()].type == type;
    };
    if (thread_.program.checksStores && type == ElementType::Float16 &&
        !thread_.memories[vector.memory].mayOverflow && !std::ranges::all_of(elements, isCopied))
      thread_.report(Fault::Overflow,
                     f_.bitAnd((*this)(vector.mask), overflowsFloat16(f_, values)));
    return ir::toStorage(f_, f_.gather(values), type);
  }

  /// The same, leaving as they are elements that are loaded from memory of the same type.
  ir::Value packUnchanged(const Vector& vector, const Exprs& elements) {
    ir::Values values;
    for (const Expr& element : elements) {
      if (element.op() != Op::Load ||
          thread_.memories[element.id()].type != thread_.memories[vector.memory].type) {
        return pack(vector, elements);
      }
      const auto [position, lane] = places_.at(element);
      values.push_back(f_.extract(loadVector(position), lane));
    }
    return f_.gather(values);
  }

  void storeVector(const Vector& vector, ir::Value stored) {
    const Memory& memory = thread_.memories[vector.memory];
    const ir::Value mask = (*this)(vector.mask);
    const int bytes = bytesOf(memory.type);
    if (!memory.shared) {
      const auto [pointer, offset] = globalAddress(vector);
      return thread_.vendor->storeGlobal(stored, pointer, offset, mask);
    }
    f_.ifThen(mask, [&, pointer = sharedPointer(vector)] {
      f_.store(stored, pointer, bytes * stored.lanes());
    });
  }

  /// Every store passes its sector to the L2 cache, so this makes two to four of the eight, by
  /// where the run starts. With three elements before a multiple of four, they hold 1, 2, 4 and 1.
  void storeUnalignedRun(std::span<const Vector> run, ir::Values elements) {
    const ir::Value always = (*this)(boolean(true));
    ir::Value whole = always;
    for (const Vector& vector : run) whole = f_.bitAnd(whole, (*this)(vector.mask));
    auto [pointer, offset] = globalAddress(run[0]);
    f_.ifThen(f_.bitNot(whole), [&] {
      for (size_t n = 0; n < run.size(); ++n) storeVector(run[n], elements[n]);
    });

    for (ir::Value& element : elements) element = f_.extract(element, 0);
    const ir::Value base = f_.convert((*this)(run[0].base), f_.module().integer(32));
    const ir::Value before =
        f_.bitAnd(f_.subtract(thread_.word(-run[0].start % 4), base), thread_.word(3));
    const ir::Value after = f_.subtract(thread_.word(4), before);
    const auto hasBit = [&](ir::Value count, int bit) {
      return f_.notEqual(f_.bitAnd(count, thread_.word(bit)), thread_.word(0));
    };
    const std::pair<int, ir::Value> pieces[] = {
        {1, hasBit(before, 1)}, {2, hasBit(before, 2)}, {4, always},
        {4, hasBit(after, 4)},  {2, hasBit(after, 2)},  {1, hasBit(after, 1)}};
    for (const auto& [width, taken] : pieces) {
      const ir::Values piece(elements.begin(), elements.begin() + width);
      thread_.vendor->storeGlobal(f_.gather(piece), pointer, offset, f_.bitAnd(whole, taken));
      pointer = f_.advance(pointer, f_.select(taken, thread_.word(width * 2), thread_.word(0)));
      for (size_t n = 0; n + width < elements.size(); ++n)
        elements[n] = f_.select(taken, elements[n + width], elements[n]);
    }
  }

  Address globalAddress(const Vector& vector) {
    const Memory& memory = thread_.memories[vector.memory];
    const ir::Value base =
        f_.convert((*this)(vector.base), f_.module().integer(64), ir::Sign::Signed);
    const ir::Value pointer =
        f_.advance(memory.base, f_.multiply(base, ir::constantLike(base, bytesOf(memory.type))));
    const int64_t bytes = vector.start * bytesOf(memory.type);
    if (std::abs(bytes) < INT32_MAX) return {pointer, bytes};
    return {f_.advance(pointer, bytes), 0};
  }

  Address sharedAddress(const Vector& vector) {
    const Memory& memory = thread_.memories[vector.memory];
    const int bytes = bytesOf(memory.type);
    // The swizzle repeats every eight rows, so whole repeats stay out of it, as a displacement.
    const int64_t period = std::max(memory.swizzleBytes * 8, 1);
    const int64_t within = vector.start * bytes % period;
    const ir::Value base = f_.convert((*this)(vector.base), f_.module().integer(32));
    ir::Value offset = f_.add(f_.multiply(base, thread_.word(bytes)), thread_.word(within));
    if (memory.swizzleBytes != 0) {
      offset = f_.bitXor(offset, f_.bitAnd(f_.shiftRight(offset, thread_.word(3)),
                                           thread_.word(memory.swizzleBytes - 16)));
    }
    return {f_.add(f_.read(memory.base), offset), vector.start * bytes - within};
  }

  /// Computes the elements as one word, if they are floats rounded to bytes.
  void roundTogether(const Exprs& elements) {
    const ir::Value bytes = packBytes(elements);
    for (int lane = 0; bytes.defined() && lane < elements.size(); ++lane)
      values_[elements[lane]] = f_.extract(bytes, lane);
  }

 private:
  /// The number of a float8 code, if the vendor can convert it. Loaded neighbours share that.
  ir::Value widenFloat8(const Expr& code) {
    const ir::Type pair = f_.module().integer(16);
    const auto [position, lane] = code.op() == Op::Load ? places_.at(code) : std::pair(-1, 0);
    const int pairs = position < 0 ? 0 : static_cast<int>(vectors_[position].members.size()) / 2;
    const ir::Value halves = thread_.vendor->widenFloat8(
        pairs == 0 ? f_.convert((*this)(code), pair)
                   : f_.extract(f_.bitcast(loadVector(position), pair.withLanes(pairs)), lane / 2));
    if (!halves.defined()) return {};
    return ir::fromStorage(f_, f_.extract(halves, lane % 2), ElementType::Float16);
  }

  /// If `node` is a loaded byte in the low end of a constant, the same as one permutation of bytes.
  ir::Value insertByte(const Expr& node) {
    if (node.op() != Op::Or || node.type() != ElementType::Int32 ||
        node.operand(0).op() != Op::Cast || node.operand(1).integer().value_or(1) % 256 != 0)
      return {};
    const Expr& byte = node.operand(0).operand(0);
    if (byte.op() != Op::Load || byte.type() != ElementType::UInt8) return {};
    const auto [position, lane] = places_.at(byte);
    const int words = static_cast<int>(vectors_[position].members.size()) / 4;
    if (words == 0) return {};
    const ir::Value loaded =
        f_.bitcast(loadVector(position), f_.module().integer(32).withLanes(words));
    return thread_.vendor->insertByte(f_.extract(loaded, lane / 4), lane % 4,
                                      (*this)(node.operand(1)));
  }

  /// A vector of `elements`, if they are all floats rounded to bytes and the vendor can do that.
  ir::Value packBytes(const Exprs& elements) {
    const auto first = byteRoundingOf(elements[0]);
    if (!first) return {};
    ir::Values reals, words;
    for (const Expr& element : elements) {
      const auto rounding = byteRoundingOf(element);
      if (!rounding || rounding->kind != first->kind) return {};
      reals.push_back((*this)(rounding->real));
    }
    const int count = static_cast<int>(reals.size());
    if (count == 1) reals.push_back(reals[0]);
    const int perWord = std::clamp(count, 2, 4);
    for (auto next = reals.begin(); next < reals.end(); next += perWord) {
      words.push_back(thread_.vendor->packBytes(first->kind, {next, next + perWord}));
      if (!words.back().defined()) return {};
    }
    const ir::Type type = f_.module().integer(8).withLanes(count);
    return f_.bitcast(
        count < 4 ? f_.convert(words[0], f_.module().integer(8 * count)) : f_.gather(words), type);
  }

  ir::Value emit(const Expr& node) {
    switch (node.op()) {
      case Op::Constant: return ir::emitConstant(f_.module(), node);
      case Op::Symbol:
      case Op::Axis:
        if (!thread_.bindings.contains(node)) internalError("{} is not in scope", toString(node));
        return thread_.bindings.at(node);
      case Op::Variable: return f_.read(thread_.registerAt(node));
      case Op::Load: {
        const auto [position, lane] = places_.at(node);
        return ir::fromStorage(f_, f_.extract(loadVector(position), lane),
                               thread_.memories[node.id()].type);
      }
      default: break;
    }
    if (const auto function = hardwareFunctionOf(node, thread_.accuracy)) {
      return thread_.vendor->approximate(function->kind, (*this)(function->operand));
    }
    if (const ir::Value byte = packBytes({node}); byte.defined()) return byte;
    if (const ir::Value word = insertByte(node); word.defined()) return word;
    if (const Expr code = codeOfReal(node); code.defined()) {
      if (const ir::Value real = widenFloat8(code); real.defined()) return real;
    }
    ir::Values operands;
    for (const Expr& operand : node.operands()) operands.push_back((*this)(operand));
    if (const Fault fault = ir::faultOf(node); fault != Fault::None)
      thread_.report(fault, ir::emitFaultCondition(f_, node, operands));
    return ir::emitOperation(f_, node, std::move(operands));
  }

  ir::Value sharedPointer(const Vector& vector) {
    const auto [address, offset] = sharedAddress(vector);
    return f_.advance(thread_.sharedPointer(address), offset);
  }

  ir::Value loadVector(int position) {
    if (loaded_[position].defined()) return loaded_[position];
    const Vector& vector = vectors_[position];
    const Memory& memory = thread_.memories[vector.memory];
    const int lanes = static_cast<int>(vector.members.size());
    const ir::Type type = ir::storageTypeOf(f_.module(), memory.type).withLanes(lanes);
    if (memory.shared) {
      const auto read = [&] {
        return f_.load(type, sharedPointer(vector), lanes * bytesOf(memory.type));
      };
      if (isTrue(vector.mask)) return loaded_[position] = read();
      // Both are computed outside the branch, since later elements may use them too.
      (*this)(vector.base);
      const ir::Value mask = (*this)(vector.mask);
      const ir::Value slot = f_.allocate(ir::zero(type));
      f_.ifThen(mask, [&] { f_.write(slot, read()); });
      return loaded_[position] = f_.read(slot);
    }
    const auto [pointer, offset] = globalAddress(vector);
    const ir::Value mask = (*this)(vector.mask);
    return loaded_[position] =
               thread_.vendor->loadGlobal(type, pointer, offset, mask, memory.constant);
  }

  Thread& thread_;
  ir::Function& f_;
  std::vector<Vector> vectors_;
  ir::Values loaded_;
  std::unordered_map<Expr, std::pair<int, int>> places_;  ///< A load's vector and lane
  std::unordered_map<Expr, ir::Value> values_;
};

Exprs expressionsOf(const std::vector<Write>& writes) {
  Exprs roots;
  for (const Write& write : writes)
    roots.insert(roots.end(), {write.offset, write.value, write.mask});
  return roots;
}

Exprs valuesOf(const Vector& vector, const std::vector<Write>& writes) {
  return mapped(vector.members, [&](const int member) { return writes[member].value; });
}

Vector elementAt(int memory, const Expr& offset) {
  return {memory, offset - constantTerm(offset), constantTerm(offset)};
}

}  // namespace

ir::Values evaluate(Thread& thread, const Exprs& elements) {
  Evaluator evaluator(thread, elements);
  const int run = std::gcd(static_cast<int>(elements.size()), 4);
  ir::Values values;
  for (auto next = elements.begin(); next != elements.end(); ++next) {
    if (values.size() % run == 0) evaluator.roundTogether({next, next + run});
    values.push_back(evaluator(*next));
  }
  return values;
}

ir::Value overflowsFloat16(ir::Function& f, const ir::Values& values) {
  const ir::Type type = values[0].type();
  ir::Value largest;
  for (const ir::Value value : values) {
    const ir::Value size = f.intrinsic("llvm.fabs", {value}, {type});
    largest = largest.defined() ? f.intrinsic("llvm.maxnum", {largest, size}, {type}) : size;
  }
  constexpr double firstOverflow = 65520;  // Half way from the largest Float16 to 2^16
  return f.bitAnd(f.lessEqual(ir::floatConstant(type, firstOverflow), largest),
                  f.less(largest, ir::floatConstant(type, INFINITY)));
}

ir::Value evaluate(Thread& thread, const Expr& scalar) {
  return evaluate(thread, Exprs{scalar})[0];
}

void addWrites(Thread& thread, int memory, const Staging& staging, const Exprs& axes,
               const Expr& value, const Distribution& distribution, std::vector<Write>& writes) {
  const Exprs offsets = thread.atElements(staging.offsetOf(axes[0], axes[1]), axes, distribution);
  const Exprs values = thread.atElements(value, axes, distribution);
  const Expr owner = distribution.ownerOf(axes);
  for (size_t element = 0; element < values.size(); ++element) {
    writes.push_back({memory, offsets[element], values[element], owner});
  }
}

void store(Thread& thread, const std::vector<Write>& writes,
           const std::function<void()>& beforeWriting) {
  const Exprs roots = expressionsOf(writes);
  Evaluator evaluator(thread, roots);
  const std::vector<Vector> vectors = mergeIntoVectors(thread, writes);

  // The assembler cannot lift a load above a store that may alias it, so we do.
  // Many accumulators leave few registers for that, until some of them have been stored. With
  // dynamic sizes, offsets and masks take those.
  const int64_t accumulators = thread.plan.accumulators;
  const int64_t freed = nodesOf(roots, Op::Symbol).empty() ? accumulators * 3 / 4 : 0;
  const auto spareAt = [&](int64_t stored) -> int64_t {
    if (accumulators <= 128) return 64;
    return std::min<int64_t>(12 + freed * stored / std::ssize(vectors), 64);
  };
  std::vector<int64_t> filled;
  int64_t inFlight = 0;
  ir::Values packed;
  for (size_t next = 0; next < vectors.size(); ++next) {
    while (filled.size() <= next || (filled.size() < vectors.size() && inFlight < spareAt(next))) {
      inFlight +=
          filled.emplace_back(evaluator.loadAhead(valuesOf(vectors[filled.size()], writes)));
    }
    if (next == 0 && beforeWriting) beforeWriting();
    inFlight -= filled[next];
    packed.push_back(evaluator.pack(vectors[next], valuesOf(vectors[next], writes)));
    const size_t first = next + 1 - packed.size();
    const auto rest = std::span(vectors).subspan(first);
    if (startsUnalignedRun(thread, rest)) {
      if (packed.size() == unalignedRun)
        evaluator.storeUnalignedRun(rest.first(unalignedRun), std::exchange(packed, {}));
    } else if (packed.size() == 1 && !startsQuadRun(thread, rest)) {
      evaluator.storeVector(vectors[first], packed[0]);
      packed.clear();
    } else if (packed.size() == quad) {
      Vector wide = vectors[first];
      wide.base = wide.base + thread.plan.distribution.thread % quad * 6;
      evaluator.storeVector(wide, transposeQuad(thread, std::exchange(packed, {})));
    }
  }
}

ir::Values computeVectors(Thread& thread, const std::vector<Write>& writes) {
  Evaluator evaluator(thread, expressionsOf(writes));
  ir::Values packed;
  for (const Vector& vector : mergeIntoVectors(thread, writes)) {
    packed.push_back(evaluator.packUnchanged(vector, valuesOf(vector, writes)));
  }
  return packed;
}

void storeVectors(Thread& thread, const std::vector<Write>& writes,
                  const std::function<ir::Value(size_t)>& valueOf) {
  Evaluator evaluator(thread, expressionsOf(writes));
  size_t next = 0;
  for (const Vector& vector : mergeIntoVectors(thread, writes))
    evaluator.storeVector(vector, valueOf(next++));
}

Address globalAddressOf(Thread& thread, int memory, const Expr& offset) {
  return Evaluator(thread, {offset}).globalAddress(elementAt(memory, offset));
}

Address sharedAddressOf(Thread& thread, int memory, const Expr& offset) {
  return Evaluator(thread, {offset}).sharedAddress(elementAt(memory, offset));
}

}  // namespace smalti::internal::codegen
