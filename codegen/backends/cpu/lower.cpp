#include "codegen/backends/cpu/lower.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <unordered_map>

#include "codegen/backends/cpu/link_image.h"
#include "codegen/backends/cpu/lower_dots.h"
#include "codegen/backends/cpu/memory.h"
#include "codegen/backends/cpu/registers.h"
#include "codegen/llvm/expand_math.h"
#include "codegen/llvm/llvm_target.h"
#include "codegen/llvm/operations.h"
#include "codegen/tile/analysis.h"
#include "ops/expr/expr_queries.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace cpu {
namespace {

using ir::Value;
using ir::Values;

/// A stored value of more float operations than this is computed several pieces at a time.
constexpr size_t longestPlainChain = 12;
constexpr size_t interleavedPieces = 6;
/// Interleaving n vectors takes n * (n - 1) shuffles. With more, a store for each lane is quicker.
constexpr size_t mostInterleaved = 7;

/// The parameters of HostCode::Entry.
enum EntryParameter { Arguments, FirstTask, EndOfTasks, ScratchMemory };

/// Operands first.
Exprs floatNodesOf(const Expr& root) {
  Exprs nodes;
  forEachNode(root, [&](const Expr& node) {
    if (isFloat(node.type()) && node.op() != Op::Constant) nodes.push_back(node);
  });
  return nodes;
}

/// Those that must all hold for `mask` to.
Exprs conditionsOf(const Expr& mask) {
  if (mask.op() != Op::And) return {mask};
  return joined({conditionsOf(mask.operand(0)), conditionsOf(mask.operand(1))});
}

/// The scalar divisions by a variable that depend only on symbols and loop counters.
Exprs sharedDivisionsOf(const Program& program) {
  const Exprs roots = expressionsOf(program);
  Exprs divisions = joined({nodesOf(roots, Op::FloorDivide), nodesOf(roots, Op::Modulo)});
  std::erase_if(divisions, [&](const Expr& it) {
    return it.operand(1).integer() || has(it, Op::Load) || has(it, Op::Variable) ||
           has(it, Op::CheckedIndex) || !tileAxesOf(program, {it}).empty();
  });
  return divisions;
}

/// A run of one buffer that becomes a run of another.
struct Copy {
  int to, from;
  Expr toOffset, fromOffset, bytes;
};

/// What a loop does, if it only copies successive vectors between two of the kernel's buffers.
std::optional<Copy> copyOf(const Loop& loop, const Program& program) {
  const auto* store = loop.body.size() == 1 ? std::get_if<Store>(&loop.body[0].kind()) : nullptr;
  if (!store || store->value.op() != Op::Load || !isTrue(store->mask & store->value.mask()))
    return std::nullopt;
  const ProgramBuffer &to = program.buffers[store->buffer],
                      &from = program.buffers[store->value.id()];
  const Exprs offsets{store->offset, store->value.operand(0)}, lanes = tileAxesOf(program, offsets);
  if (&to == &from || to.type != from.type || std::holds_alternative<Scratch>(to.kind) ||
      lanes.size() != 1)
    return std::nullopt;
  Exprs starts;
  for (const Expr& offset : offsets) {
    starts.push_back(offset - loop.counter * lanes[0].extent() - lanes[0]);
    if (containsAny(starts.back(), Exprs{loop.counter, lanes[0]})) return std::nullopt;
  }
  return Copy{store->buffer, store->value.id(), starts[0], starts[1],
              loop.counter.extent() * lanes[0].extent() * bytesOf(to.type)};
}

/// Lowers each statement piece by piece. Scalar indices always have 64 bits, as addresses do;
/// vectors of them have 32 where the program allows.
class Lowering {
 public:
  Lowering(ir::Function& f, const Program& program)
      : f_(f),
        module_(f.module()),
        program_(program),
        registers_(f, program),
        memory_(f),
        dots_(f, program, registers_, std::bind_front(&Lowering::addressOf, this)),
        laneIndex_(module_.integer(program.wideIndices ? 64 : 32)),
        divisions_(sharedDivisionsOf(program)) {}

  void run() {
    bindArguments();
    const Value one = constant(module_.index(), 1);
    f_.loop(f_.parameter(FirstTask), f_.parameter(EndOfTasks), one,
            [&](Value task) { lowerLoopBody(program_.task, task, program_.body); });
    dots_.finish();
  }

 private:
  void bindArguments() {
    int64_t position = 0;
    const auto next = [&](ir::Type type) {
      return f_.load(type, f_.advance(f_.parameter(Arguments), 8 * position++), 8, true);
    };
    buffers_.resize(program_.buffers.size());
    const Signature signature = signatureOf(program_);
    for (const int buffer : signature.buffers) buffers_[buffer] = next(module_.pointer());
    if (signature.faults) faultWord_ = next(module_.pointer());
    for (const Expr& symbol : signature.symbols) bound_[symbol] = next(module_.index());
    const std::vector<int64_t> offsets = scratchOffsetsOf(program_);
    for (size_t buffer = 0; buffer < buffers_.size(); ++buffer) {
      const auto* scratch = std::get_if<Scratch>(&program_.buffers[buffer].kind);
      if (!scratch) continue;
      const Value line = constant(module_.index(), scratchAlignment);
      buffers_[buffer] =
          f_.advance(f_.parameter(ScratchMemory), scratch->start.defined()
                                                      ? f_.multiply(bound_.at(scratch->start), line)
                                                      : constant(module_.index(), offsets[buffer]));
    }
    bound_[program_.rank] = constant(module_.index(), 0);

    stored_.resize(program_.buffers.size());
    for (const Store* store : statementsOf<Store>(program_)) stored_[store->buffer] = true;
  }

  void lower(const Statements& statements) {
    for (const Statement& statement : statements) {
      known_.clear();
      piece_ = {};
      std::visit([&](const auto& kind) { lower(kind); }, statement.kind());
    }
  }

  void lowerLoopBody(const Expr& counter, Value value, const Statements& body) {
    bound_[counter] = value;
    counters_.push_back(counter);
    const Exprs divided = divideNow();
    lower(body);
    for (const Expr& division : divided) quotients_.erase(division);
    counters_.pop_back();
  }

  /// Computes the divisions that the innermost open loop completes, and gives them. LLVM would
  /// leave each inside the loops that use it, for fear of a divisor of zero.
  Exprs divideNow() {
    const auto isOpen = [&](const Expr& axis) { return std::ranges::count(counters_, axis) > 0; };
    known_.clear();
    piece_ = {};
    Exprs divided;
    for (const Expr& division : divisions_) {
      if (quotients_.contains(division) ||
          !std::ranges::all_of(collect(division, Op::Axis), isOpen)) {
        continue;
      }
      const Value quotient = valueOf(division);
      quotients_[division] = quotient;
      divided.push_back(division);
    }
    return divided;
  }

  void lower(const Loop& loop) {
    const Value count = valueOf(loop.counter.extent());
    const auto byVectors = [&] {
      f_.loop(count, [&](Value counter) { lowerLoopBody(loop.counter, counter, loop.body); });
    };
    const std::optional<Copy> copy = copyOf(loop, program_);
    if (!copy) return byVectors();
    // An empty loop must not check its indices.
    f_.ifThen(f_.less(constantLike(count, 0), count), [&] {
      const Value bytes = valueOf(copy->bytes);
      Value total = bytes;
      for (const Expr& counter : counters_) total = f_.multiply(total, valueOf(counter.extent()));
      const Value to = addressOf(copy->to, copy->toOffset);
      memory_.copy(to, addressOf(copy->from, copy->fromOffset), bytes, total, byVectors);
    });
  }

  void lower(const When& when) {
    f_.ifThen(valueOf(ir::expandMath(when.condition)), [&] { lower(when.body); });
  }

  void lower(const Dot& dot) { dots_.lower(dot); }
  void lower(const WaitForDots&) {}

  void lower(const Assign& assign) {
    if (dots_.isInMatrix(assign.tile)) return dots_.lower(assign);
    const Expr value = ir::expandMath(assign.value);
    std::vector<std::pair<Expr, Value>> results;
    forEachPiece({assign.tile},
                 [&] { results.emplace_back(piece_.of(assign.tile), valueOf(piece_.of(value))); });
    for (const auto& [variable, result] : results) registers_.write(variable, result);
  }

  void lower(const Store& store) {
    if (dots_.isInMatrix(store.value)) return dots_.lower(store);
    const Exprs parts{ir::expandMath(store.offset), ir::expandMath(store.value),
                      ir::expandMath(store.mask)};
    const bool inPlace =
        std::ranges::count(collect(store.value, Op::Load), store.buffer, &Expr::id) > 0;
    const std::vector<Piece> pieces = registers_.piecesOf(parts);
    const bool isLong = floatNodesOf(parts[1]).size() > longestPlainChain;
    if (!inPlace && storeTransposed(store.buffer, parts, pieces)) return;
    const size_t together = inPlace ? pieces.size() : isLong ? interleavedPieces : 1;
    for (size_t first = 0; first < pieces.size(); first += together) {
      const auto group =
          std::span(pieces).subspan(first, std::min(together, pieces.size() - first));
      const Values values = interleave(parts[1], group);
      for (size_t i = 0; i < group.size(); ++i) {
        piece_ = group[i];
        const Expr mask = piece_.of(parts[2]);
        if (mask == boolean(false)) continue;
        memory_.store(accessOf(store.buffer, piece_.of(parts[0]), mask, piece_.lanes), values[i]);
      }
    }
  }

  /// Lowers a store whose neighbours in memory are in different registers, and not in one.
  bool storeTransposed(int buffer, const Exprs& parts, const std::vector<Piece>& pieces) {
    const auto placeOf = [&](const Piece& piece) { return piece.of(parts[0]); };
    std::unordered_map<Expr, const Piece*> left;
    for (const Piece& piece : pieces) left[placeOf(piece)] = &piece;
    // Pieces share a place where a mask leaves one column of a tile.
    if (pieces[0].lanes == 1 || left.size() < pieces.size() ||
        !left.contains(placeOf(pieces[0]) + 1))
      return false;

    for (const Piece& first : pieces) {
      const size_t longest = std::bit_ceil<unsigned>(first.lanes);
      const Expr place = placeOf(first), mask = first.of(parts[2]);
      std::vector<Piece> run;
      for (auto next = left.find(place);
           next != left.end() && next->second->lanes == first.lanes && run.size() < longest;
           next = left.find(place + run.size())) {
        run.push_back(*next->second);
      }
      if (run.empty()) continue;
      const bool isDense = run.size() > 1 && run.size() <= mostInterleaved &&
                           strideOf(place, first.lane) == std::ssize(run);
      if (!isDense) {
        const auto isMaskedApart = [&](const Piece& it) { return it.of(parts[2]) != mask; };
        run.resize(std::bit_floor<size_t>(std::ranges::find_if(run, isMaskedApart) - run.begin()));
      }
      for (const Piece& piece : run) left.erase(placeOf(piece));
      const Values values = interleave(parts[1], run);
      piece_ = first;
      const Access access = accessOf(buffer, place, mask, first.lanes);
      if (isDense) {
        memory_.storeInterleaved(
            access, values, mapped(run, [&](const Piece& it) { return valueOf(it.of(parts[2])); }));
      } else if (run.size() > 1) {
        memory_.storeTransposed(access, values);
      } else {
        memory_.store(access, values[0]);
      }
    }
    return true;
  }

  /// Computes several pieces a step of each at a time. The processor does not look far enough
  /// ahead to overlap long chains, such as an activation's, that come one after another.
  Values interleave(const Expr& value, std::span<const Piece> pieces) {
    std::vector<Exprs> chains;
    size_t longest = 0;
    for (const Piece& piece : pieces) {
      const Expr result = piece.of(value);
      chains.push_back(floatNodesOf(result));
      chains.back().push_back(result);
      longest = std::max(longest, chains.back().size());
    }
    Values values(pieces.size());
    for (size_t step = 0; step < longest; ++step) {
      for (size_t i = 0; i < pieces.size(); ++i) {
        piece_ = pieces[i];
        if (step < chains[i].size()) values[i] = valueOf(chains[i][step]);
      }
    }
    return values;
  }

  void lower(const ReduceTile& reduce) {
    const Expr value = ir::expandMath(reduce.value);
    const ElementType type = reduce.tile.type();
    const auto combine = [&](Value left, Value right) {
      return emitCombine(f_, reduce.combiner, type, left, right);
    };
    const Value identity = valueOf(identityOf(reduce.combiner, type));
    const std::vector<Piece> terms = registers_.piecesOf(reduce.over);
    for (const Piece& kept : registers_.piecesOf({reduce.tile})) {
      const Expr row = kept.of(value);
      const int lanes = terms[0].lanes > 1 ? std::bit_ceil<unsigned>(terms[0].lanes) : kept.lanes;
      Values partial;
      for (const Piece& term : terms) {
        piece_ = kept.lanes > 1 ? kept : term;
        partial.push_back(pad(f_.splat(valueOf(term.of(row)), piece_.lanes), lanes, identity));
      }
      for (size_t step = 1; step < partial.size(); step *= 2) {
        for (size_t i = 0; i + step < partial.size(); i += 2 * step) {
          partial[i] = combine(partial[i], partial[i + step]);
        }
      }
      Value result = partial[0];
      for (int half = lanes / 2; kept.lanes == 1 && half > 0; half /= 2) {
        result = combine(slice(result, 0, half), slice(result, half, half));
      }
      registers_.write(kept.of(reduce.tile), result);
    }
  }

  void lower(const Prefetch& prefetch) {
    forEachPiece({prefetch.offset}, [&] {
      Expr offset = piece_.of(prefetch.offset);
      if (piece_.lanes > 1) offset = substitute(offset, {piece_.lane}, {0});
      // For reading, as far as the second-level cache, of data.
      f_.intrinsic(
          "llvm.prefetch",
          {addressOf(prefetch.buffer, offset), module_.word(0), module_.word(2), module_.word(1)},
          {module_.pointer()});
    });
  }

  template <class Other>
  void lower(const Other&) {
    unsupported("{}: pipelines and clusters do not run on a CPU", program_.name);
  }

  void forEachPiece(const Exprs& exprs, const std::function<void()>& body) {
    for (const Piece& piece : registers_.piecesOf(exprs)) {
      piece_ = piece;
      body();
    }
  }

  Value slice(Value vector, int first, int count) {
    std::vector<int> lanes(count);
    std::iota(lanes.begin(), lanes.end(), first);
    return f_.shuffle(vector, vector, lanes);
  }

  /// `value` followed by as many of `filler` as make `lanes`.
  Value pad(Value value, int lanes, Value filler) {
    if (value.lanes() == lanes) return value;
    if (value.lanes() == 1) return f_.insert(f_.splat(filler, lanes), 0, value);
    std::vector<int> picks;
    for (int lane = 0; lane < lanes; ++lane) picks.push_back(std::min(lane, value.lanes()));
    return f_.shuffle(value, f_.splat(filler, value.lanes()), picks);
  }

  /// A vector if `expr` contains the current piece's lane, else a scalar.
  Value valueOf(const Expr& expr) {
    if (const auto found = known_.find(expr); found != known_.end()) return found->second;
    if (const auto found = quotients_.find(expr); found != quotients_.end()) return found->second;
    Value value = compute(expr);
    if (expr.type() == ElementType::Index && value.lanes() > 1) {
      value = f_.convert(value, laneIndex_, ir::Sign::Signed);
    }
    return known_[expr] = value;
  }

  Value compute(const Expr& expr) {
    switch (expr.op()) {
      case Op::Constant: return emitConstant(module_, expr);
      case Op::Symbol:
      case Op::Axis: return leaf(expr);
      case Op::Variable:
        SMALTI_CHECK(!dots_.isInMatrix(expr));
        return registers_.read(expr, piece_);
      case Op::Load: return load(expr);
      default: return operation(expr);
    }
  }

  /// The part of a mask that all lanes share picks the address. The rest then often stays the same
  /// throughout a loop, as that of an image's columns does over its lines.
  Value load(const Expr& read) {
    const Expr& offset = read.indices()[0];
    if (!variesByLane(read)) return memory_.load(accessOf(read.id(), offset, read.mask(), 1));
    Expr shared = boolean(true), own = boolean(true);
    for (const Expr& condition : conditionsOf(read.mask())) {
      Expr& part = variesByLane(condition) ? own : shared;
      part = part & condition;
    }
    if (isTrue(shared) || isTrue(own) || strideOf(offset, piece_.lane) != 1)
      return memory_.load(accessOf(read.id(), offset, read.mask(), piece_.lanes));
    return memory_.loadIf(valueOf(shared), accessOf(read.id(), offset, own, piece_.lanes));
  }

  Value leaf(const Expr& expr) {
    if (expr == piece_.lane) return laneNumbers(laneIndex_, piece_.lanes);
    const auto found = bound_.find(expr);
    if (found == bound_.end())
      internalError("{}: {} is not defined", program_.name, toString(expr));
    return found->second;
  }

  Value operation(const Expr& expr) {
    Values operands;
    for (const Expr& operand : expr.operands()) operands.push_back(valueOf(operand));
    if (std::any_of(operands.begin(), operands.end(), [](Value v) { return v.lanes() > 1; })) {
      for (size_t i = 0; i < operands.size(); ++i) {
        if (expr.operand(i).type() != ElementType::Index) continue;
        operands[i] = f_.convert(operands[i], laneIndex_, ir::Sign::Signed);
      }
    }
    if (const Fault fault = ir::faultOf(expr); fault != Fault::None && faultWord_.defined()) {
      f_.ifThen(memory_.any(emitFaultCondition(f_, expr, operands)),
                [&] { f_.store(module_.word(static_cast<int64_t>(fault)), faultWord_, 4); });
    }
    const Value result = emitOperation(f_, expr, operands);
    // LLVM's strength reduction rebuilds, inside the innermost loop, any address in which it sees a
    // division by a variable. Empty assembly hides the division.
    const bool divides = expr.op() == Op::FloorDivide || expr.op() == Op::Modulo;
    if (!divides || result.lanes() > 1 || expr.operand(1).integer()) return result;
    return f_.assembly(result.type(), "", "=r,0", {result});
  }

  bool variesByLane(const Expr& expr) const {
    return piece_.lanes > 1 && contains(expr, piece_.lane);
  }

  Access accessOf(int buffer, const Expr& offset, const Expr& mask, int lanes) {
    Access access{.type = program_.buffers[buffer].type,
                  .lanes = lanes,
                  .mask = valueOf(mask),
                  .invariant = !stored_[buffer],
                  .isScratch = std::holds_alternative<Scratch>(program_.buffers[buffer].kind)};
    const int bytes = bytesOf(access.type);
    Expr uniform = 0;
    Expr varying = 0;
    for (const Expr& term : termsOf(offset)) {
      Expr& part = variesByLane(term) ? varying : uniform;
      part = part + term;
    }
    access.pointer = addressOf(buffer, uniform);
    if (lanes == 1) return access;
    for (int lane = 0; lane < lanes && access.pattern.size() == lane; ++lane) {
      if (const auto element = substitute(varying, {piece_.lane}, {lane}).integer())
        access.pattern.push_back(*element);
    }
    if (access.pattern.size() < lanes) access.pattern.clear();
    if (const std::optional<Expr> stride = strideOf(varying, piece_.lane)) {
      access.stride = valueOf(*stride * bytes);
    } else {
      const Value elements = f_.convert(valueOf(varying), module_.index(), ir::Sign::Signed);
      access.offsets = f_.multiply(elements, constantLike(elements, bytes));
    }
    return access;
  }

  /// Adds the terms of the outermost loop first and the constant last, so that each partial sum
  /// can leave the loops inside it, and the pieces of a tile differ only by a displacement.
  Value addressOf(int buffer, const Expr& offset) {
    const int bytes = bytesOf(program_.buffers[buffer].type);
    const int64_t displacement = constantTerm(offset);
    Exprs sums(counters_.size() + 1, 0);
    for (const Expr& term : termsOf(offset - displacement)) {
      size_t depth = counters_.size();
      while (depth > 0 && !contains(term, counters_[depth - 1])) --depth;
      sums[depth] = sums[depth] + term;
    }
    Value pointer = buffers_[buffer];
    for (const Expr& sum : sums) pointer = f_.advance(pointer, valueOf(sum * bytes));
    return f_.advance(pointer, displacement * bytes);
  }

  ir::Function& f_;
  ir::Module& module_;
  const Program& program_;
  Registers registers_;
  Memory memory_;
  DotLowering dots_;
  ir::Type laneIndex_;
  Exprs divisions_;

  Values buffers_;
  std::vector<bool> stored_;
  Value faultWord_;
  std::unordered_map<Expr, Value> bound_;      ///< Symbols and loop counters
  Exprs counters_;                             ///< Of the loops now open, outermost first
  std::unordered_map<Expr, Value> quotients_;  ///< Those of `divisions_` that these loops decide

  Piece piece_;
  std::unordered_map<Expr, Value> known_;  ///< What the current statement has computed
};

}  // namespace
}  // namespace cpu

std::string compileForCpu(const Program& program, const Target& target, CodeForm form) {
  ir::Module module(target, 64);
  ir::Function f(module, program.name,
                 {module.pointer(), module.index(), module.index(), module.pointer()});
  f.addParameterAttribute(cpu::ScratchMemory, "noalias");
  f.addParameterAttribute(cpu::ScratchMemory, "align", std::to_string(scratchAlignment));
  f.addAttribute("no-builtins");
  f.addAttribute("tune-cpu", ir::processorOf(target));
  // Without these, LLVM splits 512-bit vectors in two for Intel's processors.
  f.addAttribute("min-legal-vector-width", std::to_string(8 * target.vectorBytes));
  f.addAttribute("prefer-vector-width", std::to_string(8 * target.vectorBytes));
  cpu::Lowering(f, program).run();
  f.finish();
  const std::string code = module.emit(form);
  return form == CodeForm::Loadable ? linkImage(code) : code;
}

Geometry cpuGeometry(const Program& program) {
  return {.blocks = withParameters(program, program.task.extent()),
          .localBytes = scratchOffsetsOf(program).back()};
}

}  // namespace smalti::internal::codegen
