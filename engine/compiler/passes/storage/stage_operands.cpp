#include <algorithm>
#include <optional>
#include <unordered_map>

#include "codegen/templates/common/access.h"
#include "codegen/templates/common/traversal.h"
#include "codegen/templates/cpu/matmul/orientation.h"
#include "codegen/templates/gpu/matmul/gemm.h"
#include "engine/compiler/passes/analysis/memory_order.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

/// A Conv with fewer input channels has templates of its own, which read any strides.
constexpr int64_t fewestFetchedChannels = 8;
/// A CPU's prefetcher cannot follow more streams.
constexpr int64_t mostPlanesRead = 64;
/// A matmul of fewer multiply-adds, or of fewer for each element, takes no longer than a copy
/// would.
constexpr double fewestPaddedProducts = 1 << 24, fewestPaddedUses = 16;
/// An input has no producer to store the copy, which then pays only if several tiles read it.
constexpr double usesOfTwoTiles = 129;
/// From this many rows in each matrix, its last, partial tile wastes an eighth at most.
constexpr double fewestRowsOfFullTiles = 1024;

/// The stride of each axis, if `offset` is affine in them.
std::optional<Exprs> stridesOf(const Expr& offset, const Exprs& axes) {
  Exprs strides;
  for (const Expr& position : axes) {
    const auto stride = strideOf(offset, position);
    if (!stride || has(*stride, Op::Axis)) return std::nullopt;
    strides.push_back(*stride);
  }
  return strides;
}

/// Whether elements of `type` at `offset` form an array that TMA can fetch.
bool isFetchable(const Operand& operand, const Expr& offset, ElementType type) {
  const auto isAligned = [&](const Expr& distance) {
    return knownMultiple(distance) % (codegen::bufferAlignment / bytesOf(type)) == 0;
  };
  const auto batchStrides = stridesOf(offset, varying(operand.batch));
  if (!batchStrides || !std::all_of(batchStrides->begin(), batchStrides->end(), isAligned)) {
    return false;
  }
  for (const Exprs& dimension : operand.dimensions) {
    const Exprs axes = varying(dimension);
    const auto strides = stridesOf(offset, axes);
    if (!strides) return false;
    if (axes.empty()) continue;
    for (size_t inner = 1; inner < axes.size(); ++inner) {
      if ((*strides)[inner - 1] != (*strides)[inner] * axes[inner].extent()) return false;
    }
    const Expr& step = strides->back();
    const bool contiguous = &dimension == &operand.dimensions.back();
    if (contiguous ? step.integer() != 1 : !(isAligned(step) && isTrue(step > 0))) return false;
  }
  const Exprs axes = operand.axes();
  return isAligned(substitute(offset, axes, Exprs(axes.size(), 0)));
}

class Stager {
 public:
  Stager(Graph& graph, const Arithmetic& arithmetic)
      : graph_(graph), arithmetic_(arithmetic), readers_(readersOf(graph)) {}

  void run() {
    for (ValueId id = 0, end = graph_.values.size(); id < end; ++id) {
      if (!isMatmul(graph_[id]) || isDecodeAttention(graph_[id])) continue;
      Value value = graph_[id];
      for (Operand operand : streamedOperandsOf(graph_, value.definition)) {
        // Heads that share an operand share its copy too.
        const codegen::OwnBatch own(*operand.body, operand.batch);
        if (overConstants(graph_, own.operand)) continue;  // Picked weights, which are held once
        *operand.body = own.operand;
        operand.batch = own.axes;
        stage(value, oriented(value, operand));
        *operand.body = substitute(*operand.body, own.axes, own.positions);
      }
      if (auto* attention = std::get_if<Attention>(&value.definition)) stageBiases(*attention);
      graph_[id] = std::move(value);
    }
  }

 private:
  /// In which the MMA unit takes the operand.
  ElementType typeOf(const Value& matmul, const Operand& operand) const {
    if (is<Attention>(matmul) && operand.body->type() == ElementType::UInt8)
      return ElementType::UInt8;
    return byteOperandOf(matmul).value_or(arithmetic_.operandType(graph_, matmul));
  }

  /// A transposable operand is taken the way that it lies in memory, unless only the other way can
  /// be aligned.
  Operand oriented(const Value& matmul, const Operand& operand) const {
    const ElementType type = typeOf(matmul, operand);
    if (!operand.transposable || !isPlainLoad(*operand.body)) return operand;
    if (type == ElementType::Float32 && arithmetic_.float32AlongK && is<Contract>(matmul) &&
        isCopyFetchable(operand, type)) {
      return operand;
    }
    Operand transposed = operand;
    std::swap(transposed.dimensions[0], transposed.dimensions[1]);
    const Exprs& columns = transposed.dimensions[1];
    const Exprs order = inMemoryOrder(varying(operand.axes()), graph_[operand.body->id()],
                                      indicesOf(*operand.body));
    const bool alongColumns = !order.empty() && containsAny(order.back(), columns);
    const Operand& natural = alongColumns ? transposed : operand;
    const Operand& other = alongColumns ? operand : transposed;
    const bool serves = !arithmetic_.mmaUnits || !isReadOften(matmul, operand) ||
                        isCopyFetchable(natural, type) || !isCopyFetchable(other, type);
    return serves || isFetchableLoad(natural, *operand.body, type) ? natural : other;
  }

  void stage(Value& matmul, const Operand& operand) {
    Expr& body = *operand.body;
    if (!arithmetic_.mmaUnits && isCentredByte(body)) return;  // A CPU copies it anyway
    const ElementType type = typeOf(matmul, operand);
    if (const auto* contract = std::get_if<Contract>(&matmul.definition);
        contract && &body == &contract->left &&
        (isReadAlongM(matmul, operand, type) || takeGate(matmul, operand, type))) {
      return;
    }
    const auto* conv = std::get_if<Conv>(&matmul.definition);
    const bool anyStrides =
        isCopiedByTasks(matmul, body, type) ||
        (conv &&
         ((conv->groups > 1 && (!arithmetic_.mmaUnits || conv->groupChannel.extent() == 1)) ||
          isTrue(conv->channel.extent() < fewestFetchedChannels)));
    const bool pads = !(anyStrides && conv && conv->groups > 1) && padsRows(matmul, operand, type);
    const bool serves = pads ? isStrided(operand, body) && isFetchableLoad(operand, body, type)
                        : anyStrides ? isStrided(operand, body)
                                     : isAsGoodAsCopy(operand, body, type);
    if (serves) return;

    Exprs axes = axesOfCopy(operand);
    Shape shape = extentsOf(axes);
    Expr element = substitute(body, axes, axesOf(shape));
    if (pads) {
      const Exprs row = varying(operand.dimensions.back());
      const int64_t unit = codegen::bufferAlignment / bytesOf(type);
      axes.resize(axes.size() - row.size());
      shape = joined({extentsOf(axes), {ceilDivide(countOf(row), unit) * unit}});
      const Exprs at = axesOf(shape);
      const Expr placed =
          substitute(body, joined({axes, row}),
                     joined({{at.begin(), at.end() - 1}, unflatten(at.back(), extentsOf(row))}));
      element = guardedWhere(at.back() < countOf(row), placed, zeroOf(body.type()));
      axes.push_back(flat(row));
    }
    Value copy{
        .type = type,
        .shape = shape,
        .definition = Map{element},
        .origins = {"operand of " + (matmul.origins.empty() ? "a matmul" : matmul.origins[0])},
        .numerics = {.narrowed = true, .staged = true}};
    body = graph_.at(shared(std::move(copy)), axes);
  }

  /// Whether a GEMM's left operand is a model's input that is best read as it lies, along M. A copy
  /// would take a kernel of its own.
  bool isReadAlongM(const Value& matmul, const Operand& operand, ElementType type) const {
    const Expr& body = *operand.body;
    if (!arithmetic_.warpgroupMma || bytesOf(type) != 2 || !isStrided(operand, body) ||
        !is<Input>(graph_[body.id()]) || !isFloat(graph_[body.id()].type) ||
        isGemvShaped(graph_, matmul)) {
      return false;
    }
    const Expr offset = offsetOf(graph_[body.id()], indicesOf(body));
    const auto [outer, line] = codegen::mergeInnermost(varying(operand.dimensions[0]), {offset});
    if (line.empty() || strideOf(offset, line.back()).value_or(0) != 1) return false;
    if (!isReadOften(matmul, operand)) return typicalCount(line) >= codegen::fewestRowsAlongM;
    const Operand planes{
        operand.body, joined({outer, operand.batch}), {operand.dimensions[1], line}};
    return typicalCount(line) >=
               (outer.empty() ? codegen::fewestRowsAlongM : fewestRowsOfFullTiles) &&
           isFetchableLoad(planes, body, type);
  }

  /// A model's input has no producer to store it in another layout, and a CPU's Float32 templates
  /// transpose what they read, except for Winograd's and a GEMM over several axes.
  bool isCopiedByTasks(const Value& matmul, const Expr& body, ElementType type) const {
    if (arithmetic_.mmaUnits || arithmetic_.precision != ElementType::Float32 ||
        type != ElementType::Float32 || !isPlainLoad(body) || !is<Input>(graph_[body.id()])) {
      return false;
    }
    if (const auto* it = std::get_if<Contract>(&matmul.definition)) {
      if (varying(it->k).size() != 1) return false;
      const auto plane = strideOf(offsetOf(graph_[body.id()], indicesOf(body)), varying(it->k)[0]);
      return isTrue(countOf(it->k) <= mostPlanesRead) ||
             (&body == &it->left && plane && codegen::cpu::takesPlanes(*it, typicalSize(*plane)));
    }
    const auto* conv = std::get_if<Conv>(&matmul.definition);
    const auto isDense3 = [](const Window& it) { return it.tap.extent() == 3 && it.stride == 1; };
    return conv && isTrue(conv->channel.extent() <= mostPlanesRead) &&
           (conv->windows.size() != 2 || !std::ranges::all_of(conv->windows, isDense3) ||
            isTrue(conv->feature.extent() < 16));
  }

  /// Several matmuls may want the same copy.
  ValueId shared(Value copy) {
    const Expr element = std::get<Map>(copy.definition).body;
    const auto found = copies_.find(element);
    if (found != copies_.end() && graph_[found->second].shape == copy.shape &&
        graph_[found->second].type == copy.type)
      return found->second;
    if (overConstants(graph_, element) && isStatic(element))
      copy.definition = Constant{compute(copy, constantsOf(graph_))};
    return copies_[element] = graph_.add(std::move(copy));
  }

  /// A bias that several rows of scores read, as T5's and Swin's are, must run along the keys.
  void stageBiases(Attention& it) {
    const Exprs scores = varying(joined({it.batch, {it.query, it.key}}));
    it.score = replaceLoads(it.score, [&](const Expr& load) {
      const Exprs axes = axesIn({load}, scores);
      const Value& source = graph_[load.id()];
      if (!isPlainLoad(load) || !contains(load, it.query) || !contains(load, it.key) ||
          (axes == scores && !is<Constant>(source)) ||
          inMemoryOrder(axes, source, indicesOf(load)).back() == it.key) {
        return load;
      }
      const Shape shape = extentsOf(axes);
      return graph_.at(shared({source.type,
                               shape,
                               Map{substitute(load, axes, axesOf(shape))},
                               source.origins,
                               {},
                               source.numerics}),
                       axes);
    });
  }

  /// Whether rows that are not aligned are worth a copy in which they are. Threads that gather them
  /// feed an MMA unit at a quarter of its rate, which matters if each element is read by several
  /// tiles.
  bool padsRows(const Value& matmul, const Operand& operand, ElementType type) const {
    if (!arithmetic_.mmaUnits || bytesOf(type) > 2 || isCopyFetchable(operand, type)) return false;
    return workOf(matmul) >= fewestPaddedProducts && isReadOften(matmul, operand);
  }

  static double workOf(const Value& matmul) {
    const auto* conv = std::get_if<Conv>(&matmul.definition);
    return typicalSize(elementsOf(matmul)) *
           typicalCount(conv ? conv->depth() : Exprs{innerAxesOf(matmul.definition).front()});
  }

  bool isReadOften(const Value& matmul, const Operand& operand) const {
    const Expr& body = *operand.body;
    const bool costsAKernel = is<Contract>(matmul) && isPlainLoad(body) &&
                              is<Input>(graph_[body.id()]) && bytesOf(graph_[body.id()].type) == 2;
    return workOf(matmul) >=
           (costsAKernel ? usesOfTwoTiles : fewestPaddedUses) * typicalCount(axesOfCopy(operand));
  }

  static Exprs axesOfCopy(const Operand& operand) {
    Operand used = operand;
    used.batch = axesIn({*operand.body}, operand.batch);
    return varying(used.axes());
  }

  bool isStrided(const Operand& operand, const Expr& load) const {
    return isPlainLoad(load) &&
           stridesOf(offsetOf(graph_[load.id()], indicesOf(load)), varying(operand.axes()));
  }

  bool isFetchableLoad(const Operand& operand, const Expr& load, ElementType type) const {
    const Value& source = graph_[load.id()];
    return source.type == type && isFetchable(operand, offsetOf(source, indicesOf(load)), type);
  }

  static bool isCopyFetchable(const Operand& operand, ElementType type) {
    const Exprs axes = axesOfCopy(operand);
    return isFetchable(operand, flatten(axes, extentsOf(axes)), type);
  }

  bool isAsGoodAsCopy(const Operand& operand, const Expr& load, ElementType type) const {
    return isStrided(operand, load) &&
           (isFetchableLoad(operand, load, type) || !isCopyFetchable(operand, type));
  }

  /// A large value times a small gate along the depth, as in squeeze-and-excite, stays a prologue:
  /// the gate depends on all of the large value, so their product would take a kernel of its own.
  bool takeGate(Value& matmul, const Operand& operand, ElementType type) const {
    Expr& body = *operand.body;
    if (!isPlainLoad(body) || !is<Map>(graph_[body.id()]) || readers_[body.id()].size() != 1) {
      return false;
    }
    // Float32 sums have 16-bit operands only while those are plain loads.
    if (bytesOf(type) == 2 && arithmetic_.operandType(matmul.type) != type) return false;
    const Expr gated = inlineLoad(graph_, body);
    const Expr large = largestLoad(graph_, gated);
    Exprs others = collect(gated, Op::Load);
    std::erase(others, large);
    if (!large.defined() || others.size() != 1) return false;
    const Expr& gate = others[0];
    // Bytes are dequantised and quantised again, which only warpgroups can do in registers.
    const bool suits = bytesOf(type) == 1
                           ? arithmetic_.warpgroupMma && large.type() == type && isCheap(gated)
                           : gated.op() == Op::Multiply &&
                                 std::ranges::is_permutation(gated.operands(), Exprs{large, gate});
    if (!suits || !isStrided(operand, gate) || is<Constant>(graph_[gate.id()]) ||
        !containsAny(gate, operand.dimensions.back()) ||
        typicalSize(elementsOf(graph_[gate.id()])) >= typicalSize(elementsOf(graph_[large.id()])) ||
        !isAsGoodAsCopy(operand, large, type)) {
      return false;
    }
    addOrigins(matmul, graph_[body.id()].origins);
    body = gated;
    return true;
  }

  Graph& graph_;
  const Arithmetic& arithmetic_;
  Readers readers_;
  std::unordered_map<Expr, ValueId> copies_;
};

}  // namespace

void stageOperands(Graph& graph, const Arithmetic& arithmetic) { Stager(graph, arithmetic).run(); }

}  // namespace smalti::internal::engine
