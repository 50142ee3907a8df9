// A convolution with a few features leaves most lanes of a CPU's vectors empty, or most columns of
// a GPU's tiles. If it multiplies each pixel by all its taps at once, it is a GEMM with taps times
// as many columns, after which an output only adds one product of each tap:
//
//   products[x, tap, feature] = sum(input[x, channel] * weight[feature, channel, tap])
//   output[x, feature]        = sum(products[x + tap, tap, feature]) + bias[feature]
//
// Convolutions of one input, as the phases of a transposed convolution are, share that GEMM.

#include <algorithm>
#include <unordered_map>

#include "codegen/templates/common/access.h"
#include "codegen/templates/common/handover.h"
#include "engine/compiler/passes/analysis/memory_order.h"
#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;
using codegen::divideUp, codegen::lengthOf, codegen::roundUp;

/// With fewer, the second sum takes longer than the GEMM saves over vectors along the pixels.
constexpr int64_t fewestChannels = 32;
/// For a vector's multiply-add, and for that of a tile one vector wide, which waits for its loads.
constexpr double cyclesPerVector = 0.5, cyclesPerLoneVector = 0.7;
/// To store a product and load it again, and to find each tap's.
constexpr double cyclesPerProduct = 0.5, cyclesPerTap = 3;
/// To bring an element of an input that lies in planes next to the other channels.
constexpr double cyclesPerTransposed = 0.7;

/// The features that fill a GPU's narrowest tile, and the taps under which it only waits for
/// memory.
constexpr int64_t featuresOfTile = 32, fewestTaps = 4;
/// On an H100, a 3x3 convolution of a large image gains 2% to 27% with seven channels for each
/// column, and loses 7% with under five. Small images and larger filters gain much more.
constexpr int64_t channelsPerColumn = 6;
/// On a GPU, a sum of up to this many taps is written out, so that it joins the kernel that reads
/// it.
constexpr int64_t mostUnrolledTaps = 49;

/// One of the convolutions of an input.
struct Member {
  ValueId id;
  Conv conv;
};
using Family = std::vector<Member>;

Exprs tapsOf(const Conv& conv) { return mapped(conv.windows, &Window::tap); }
Exprs inputsOf(const Conv& conv) { return mapped(conv.windows, &Window::input); }
int64_t columnsOf(const Conv& conv) {
  return lengthOf(conv.feature) * *countOf(tapsOf(conv)).integer();
}

std::optional<Member> asMember(const Graph& graph, ValueId id, const Conv& conv) {
  // No product may go to waste.
  const auto readsAll = [](const Window& it) {
    return it.stride == 1 && 2 * typicalSize(it.output.extent()) > typicalSize(it.input.extent());
  };
  const Exprs axes = joined({tapsOf(conv), {conv.feature, conv.groupChannel}});
  if (computeType(graph[id].type) != Float32 || conv.groups > 1 ||
      countOf(axes).integer().value_or(0) == 0 ||
      lengthOf(conv.groupChannel) < std::max(columnsOf(conv), fewestChannels) ||
      !std::ranges::all_of(conv.windows, readsAll) || !hasFloatWeights(graph, conv.weight) ||
      !isStatic(conv.weight)) {
    return std::nullopt;
  }
  return Member{id, conv};
}

/// A Contract as a convolution with one tap, if it multiplies each pixel of the input of `like`.
std::optional<Conv> asConv(const Contract& contract, Conv like) {
  const Exprs rows = joined({{like.batch}, inputsOf(like)});
  if (!contract.batch.empty() || contract.n.size() != 1 || contract.n[0].id() != 1 ||
      extentsOf(contract.k) != Shape{like.channel.extent()} ||
      extentsOf(contract.m) != extentsOf(rows) || containsAny(contract.bias, contract.m) ||
      substitute(like.input, joined({rows, {like.channel}}), joined({contract.m, contract.k})) !=
          contract.left) {
    return std::nullopt;
  }
  for (size_t d = 0; d < like.windows.size(); ++d) {
    Window& window = like.windows[d];
    window = {contract.m[d + 1], window.input, axis(window.tap.id(), 1), 1, 1, 0};
  }
  like.feature = contract.n[0];
  like.weight = substitute(contract.right, contract.k, {like.groupChannel});
  like.bias = contract.bias;
  return like;
}

std::vector<Family> familiesOf(const Graph& graph) {
  std::vector<Family> families;
  std::unordered_map<Expr, size_t> byInput;
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    const auto* conv = std::get_if<Conv>(&graph[id].definition);
    const auto member = conv ? asMember(graph, id, *conv) : std::nullopt;
    if (!member) continue;
    size_t& family = byInput.try_emplace(conv->input, families.size()).first->second;
    // A broadcast input does not name all its axes.
    const auto axesOfInput = [](const Conv& it) {
      return joined({{it.batch, it.channel}, inputsOf(it)});
    };
    if (family == families.size() || axesOfInput(families[family][0].conv) != axesOfInput(*conv)) {
      family = families.size();
      families.emplace_back();
    }
    families[family].push_back(*member);
  }
  return families;
}

/// A phase of one tap has become a Contract.
void addContracts(const Graph& graph, const Readers& readers, Family& family) {
  const Conv first = family[0].conv;
  const Expr read = largestLoad(graph, first.input);
  if (!read.defined()) return;
  for (const ValueId id : readers[read.id()]) {
    if (id == outputPort || !is<Contract>(graph[id])) continue;
    const auto conv = asConv(std::get<Contract>(graph[id].definition), first);
    if (const auto member = conv ? asMember(graph, id, *conv) : std::nullopt)
      family.push_back(*member);
  }
}

/// Whether the input's lines run along memory. A computed one will have its channels innermost.
bool liesInPlanes(const Graph& graph, const Conv& conv) {
  if (!readsAnInput(graph, conv)) return false;
  const Expr read = largestLoad(graph, conv.input), &across = conv.windows.back().input;
  return inMemoryOrder({across, conv.channel}, graph[read.id()], indicesOf(read)).back() == across;
}

bool isFasterOnCpu(const Graph& graph, const Family& family, int64_t lanes) {
  const Conv& first = family[0].conv;
  const int64_t channels = lengthOf(first.channel);
  const bool planar = liesInPlanes(graph, first);
  double direct = planar ? channels * cyclesPerTransposed : 0, summing = 0;
  int64_t columns = 0;
  for (const Member& member : family) {
    const Conv& conv = member.conv;
    const int64_t features = lengthOf(conv.feature), taps = columnsOf(conv) / features;
    // Winograd's algorithm needs far fewer products.
    if (extentsOf(tapsOf(conv)) == Shape{3, 3} && features >= 16) return false;
    const double outputs = typicalCount(codegen::pixelAxesOf(conv)) / typicalCount(inputsOf(conv));
    direct += outputs * taps * channels *
              std::max(divideUp(features, lanes) * cyclesPerVector, cyclesPerLoneVector);
    summing += taps * (features * cyclesPerProduct + cyclesPerTap);
    columns += taps * features;
  }
  const double width = planar ? columns : roundUp(columns, lanes);
  // The products must take no more memory than the input.
  return columns <= channels && channels * width / lanes * cyclesPerVector + summing < direct;
}

bool isFasterOnGpu(const Graph& graph, const Family& family) {
  int64_t columns = 0, taps = 0;
  for (const auto& [id, conv] : family) {
    if (lengthOf(conv.feature) > featuresOfTile) return false;
    columns += columnsOf(conv);
    taps += columnsOf(conv) / lengthOf(conv.feature);
  }
  // Each convolution reads the input, and one that lies in planes is first copied.
  const int64_t reads = std::ssize(family) + (liesInPlanes(graph, family[0].conv) ? 1 : 0);
  return taps >= fewestTaps &&
         columns * channelsPerColumn <= reads * lengthOf(family[0].conv.channel);
}

/// Whether a GEMM with Float32 results would have the members' own type of operands, and that is
/// the type which the estimates are for: Float32 on a CPU, and one of 16 bits on a GPU.
bool keepsOperandType(const Graph& graph, const Family& family, const Arithmetic& arithmetic) {
  return std::ranges::all_of(family, [&](const Member& member) {
    const Value& value = graph[member.id];
    if (!arithmetic.mmaUnits) return value.type == Float32 && arithmetic.precision == Float32;
    const ElementType type = arithmetic.operandType(graph, value);
    const Expr& input = member.conv.input;
    if (bytesOf(type) != 2 || value.type != graph[family[0].id].type) return false;
    return arithmetic.precision == type || (arithmetic.precision == Float32 && isPlainLoad(input) &&
                                            graph[input.id()].type == type);
  });
}

/// As [columns, channel], if they are finite.
std::optional<Tensor> weightsOf(const Graph& graph, const Family& family) {
  std::vector<float> all;
  for (const Member& member : family) {
    const Conv& conv = member.conv;
    const Exprs axes = joined({tapsOf(conv), {conv.feature, conv.groupChannel}});
    const std::optional<Tensor> own = finiteWeightsOf(graph, conv, axes);
    if (!own) return std::nullopt;
    std::ranges::copy(own->as<float>(), std::back_inserter(all));
  }
  const int64_t channels = lengthOf(family[0].conv.channel);
  Tensor weights(Float32, {std::ssize(all) / channels, channels});
  std::ranges::copy(all, weights.as<float>().begin());
  const ElementType type = graph[family[0].id].type;
  if (type == Float32) return weights;
  const Exprs axes = axesOf({weights.shape()[0], channels});
  return tabulate(type, axes, load(0, Float32, axes), [&](int) { return weights; });
}

/// Appends the GEMM, and gives its result at an image, a pixel and a column. A CPU's vectors run
/// the way that the input lies, so that nothing is transposed. A GPU always stores planes, from
/// which neighbouring threads then add neighbouring products: that is up to twice as fast.
std::function<Expr(Exprs, const Expr&)> addProducts(Graph& graph, const Family& family,
                                                    const Tensor& tensor, bool onGpu) {
  const Conv& conv = family[0].conv;
  Value value = graph[family[0].id];
  for (const Member& member : family) addOrigins(value, graph[member.id].origins);
  const Expr columns = tensor.shape()[0];
  const ValueId weights =
      graph.add({tensor.type(), {columns, conv.channel.extent()}, Constant{tensor}, value.origins});

  // The products may cancel, or overflow a narrower type where their sum does not.
  value.type = Float32;
  value.numerics.partial = true;
  const bool planar = !onGpu && liesInPlanes(graph, conv);
  const Exprs inputs = joined({{conv.batch}, inputsOf(conv)});
  const int64_t place = planar || onGpu ? 1 : std::ssize(inputs);
  value.shape = extentsOf(inputs);
  value.shape.insert(value.shape.begin() + place, columns);
  Exprs rows = axesOf(value.shape);
  const Expr column = rows[place], k = axis(std::ssize(rows), conv.channel.extent());
  rows.erase(rows.begin() + place);
  Contract contract{
      .m = rows,
      .n = {column},
      .k = {k},
      .left = substitute(conv.input, joined({inputs, {conv.channel}}), joined({rows, {k}})),
      .right = graph.at(weights, {column, k}),
      .bias = zeroOf(Float32)};
  if (planar) {
    contract.batch = {rows[0]};
    contract.m = {column};
    contract.n = {rows.begin() + 1, rows.end()};
    std::swap(contract.left, contract.right);
  }
  value.definition = contract;
  return [&graph, place, id = graph.add(value)](Exprs pixel, const Expr& at) {
    pixel.insert(pixel.begin() + place, at);
    return graph.at(id, pixel);
  };
}

}  // namespace

void sumTapsLast(Graph& graph, const Arithmetic& arithmetic) {
  const bool onGpu = arithmetic.mmaUnits;
  const Readers readers = readersOf(graph);
  for (Family& family : familiesOf(graph)) {
    addContracts(graph, readers, family);
    if (!keepsOperandType(graph, family, arithmetic) ||
        !(onGpu ? isFasterOnGpu(graph, family)
                : isFasterOnCpu(graph, family, arithmetic.vectorBytes / bytesOf(Float32)))) {
      continue;
    }
    const std::optional<Tensor> weights = weightsOf(graph, family);
    if (!weights) continue;
    const auto productAt = addProducts(graph, family, *weights, onGpu);
    int64_t firstColumn = 0;
    for (const auto& [id, conv] : family) {
      Value value = graph[id];
      const Exprs taps = axesOf(extentsOf(tapsOf(conv)), std::ssize(value.shape));
      Exprs at{conv.batch};
      for (size_t d = 0; d < taps.size(); ++d) {
        const Window& window = conv.windows[d];
        at.push_back(codegen::inputOf(window, window.output, taps[d]));
      }
      const Expr inside = isInside(std::span(at).subspan(1), extentsOf(inputsOf(conv)));
      const Expr product = productAt(at, firstColumn + flat(joined({taps, {conv.feature}})));
      Expr sum = guardedWhere(inside, product, zeroOf(Float32));
      if (const int64_t count = *countOf(taps).integer(); onGpu && count <= mostUnrolledTaps) {
        const Expr term = sum;
        for (int64_t tap = 0; tap < count; ++tap) {
          const Expr next = substitute(term, taps, unflatten(tap, extentsOf(taps)));
          sum = tap == 0 ? next : sum + next;
        }
      } else if (count > 1) {
        value.type = Float32;
        value.definition = Reduce{Combiner::Sum, taps, sum};
        sum = graph.at(graph.add(value), axesOf(value.shape));
      }
      graph[id].definition = Map{substitute(sum, taps, asIndices(taps)) + conv.bias};
      firstColumn += columnsOf(conv);
    }
  }
}

}  // namespace smalti::internal::engine
