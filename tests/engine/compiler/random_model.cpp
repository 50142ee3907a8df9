// Each step writes a few nodes with random attributes, and imports the model so far. The importer
// supplies the result's shape, and a step that it finds invalid is taken back.

#include "tests/engine/compiler/random_model.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <random>

#include "importers/onnx/onnx_import.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"

namespace smalti::internal::tests {
namespace {

using namespace importers;
using Integers = std::vector<int64_t>;

/// Bounds on a tensor's finite elements: each is a multiple of `grain`, up to `size`.
struct Range {
  double size = 2;
  double grain = 0.5;  ///< Zero once they have been rounded
};

struct Wire {
  std::string name;
  std::string type = "float";
  Range range;
  Shape shape;
};

std::string listOf(const Integers& items) {
  std::string text;
  for (const int64_t item : items) text += (text.empty() ? "" : ",") + std::to_string(item);
  return "[" + text + "]";
}

class Generator {
 public:
  Generator(unsigned seed, const RandomLimits& limits)
      : random_(seed), limits_(limits), symbols_{{"n", pick<int>({1, 2, 3, 5, 8, 33})}} {}

  RandomModel run() {
    Shape shape(below(8) ? 2 + below(3) : below(6));
    for (Expr& extent : shape) extent = someExtent();
    if (!shape.empty()) {
      if (below(5) == 0) shape[below(shape.size())] = pick<int>({0, 0, 130, 257, 4099, 70001});
      if (below(2) == 0) shape[below(shape.size())] = symbol("n");
    }
    for (Expr& extent : shape) {
      if (elementsOf(shape) > limits_.elements) extent = 1;
    }
    wires_.push_back(leaf(shape, false));
    for (int steps = 3 + below(12); steps > 0; --steps)
      attempt(below(3) ? wires_.back() : anyWire());

    std::vector<Wire> outputs{wires_.back()};
    for (int extra = below(3); extra > 0; --extra) outputs.push_back(anyWire());
    RandomModel model{textFor(outputs)};
    model.graph = OnnxModel::fromText(model.text).toGraph();
    const bool special = below(4) == 0;
    std::erase_if(model.graph.inputs, [&](const Port& port) {
      Value& value = model.graph[port.value];
      const bool weight = port.name.starts_with("W");
      const Tensor tensor = dataFor(value, special && model.inputs.empty() && !weight);
      weight ? void(value.definition = Constant{tensor}) : model.inputs.push_back(tensor);
      return weight;
    });
    return model;
  }

 private:
  int below(size_t limit) { return limit == 0 ? 0 : random_() % limit; }
  template <class Item>
  Item pick(std::initializer_list<Item> items) {
    return items.begin()[below(items.size())];
  }
  std::string pickName(std::initializer_list<const char*> names) { return pick(names); }
  int someExtent() { return pick<int>({1, 1, 2, 3, 4, 5, 7, 8, 8, 16, 17, 24}); }
  Wire anyWire() { return wires_[below(wires_.size())]; }
  int64_t elementsOf(const Shape& shape) const { return evaluate(product(shape), symbols_); }
  /// Counted from either end.
  int someAxis(size_t rank) { return below(rank) - (below(2) ? static_cast<int>(rank) : 0); }
  static Expr extentAt(const Wire& x, int axis) {
    return x.shape[(axis + x.shape.size()) % x.shape.size()];
  }

  bool isExact(const Wire& x) const {
    return x.range.size <= std::ldexp(x.range.grain, limits_.exactBits);
  }

  Tensor dataFor(const Value& value, bool special) {
    Tensor tensor(value.type, evaluate(value.shape, symbols_));
    for (int64_t position = 0; position < tensor.elements(); ++position) {
      tensor.set(position, (below(9) - 4) * 0.5);
    }
    for (int count = special && tensor.elements() > 0 ? 2 : 0; count > 0; --count) {
      tensor.set(below(tensor.elements()), pick<double>({NAN, INFINITY, -INFINITY}));
    }
    return tensor;
  }

  // Writing text

  std::string textFor(const std::vector<Wire>& outputs) const {
    std::string declared;
    for (const Wire& wire : outputs) {
      declared += fmt::format("{}{}[] {}", declared.empty() ? "" : ", ", wire.type, wire.name);
    }
    return fmt::format("<ir_version: 10, opset_import: [\"\": 20]>\nmodel ({}) => ({}) {{\n{}}}",
                       inputs_, declared, nodes_);
  }

  /// A new input or weight. A dimension that cannot be declared is one.
  Wire leaf(Shape shape, bool mayBeWeight = true) {
    bool weight = mayBeWeight && below(4) != 0;
    for (Expr& extent : shape) {
      if (!extent.operands().empty()) extent = 1;
      weight = weight && extent.integer();
    }
    const Wire wire{fmt::format("{}{}", weight ? "W" : "x", names_++), "float", {}, shape};
    inputs_ += fmt::format("{}float{} {}", inputs_.empty() ? "" : ", ",
                           shape.empty() ? "" : toString(shape), wire.name);
    return wire;
  }

  template <class... Args>
  std::string node(fmt::format_string<Args...> format, Args&&... args) {
    const std::string name = fmt::format("v{}", names_++);
    nodes_ += fmt::format("  {} = {}\n", name, fmt::format(format, std::forward<Args>(args)...));
    return name;
  }

  std::string integers(const Integers& items) {
    return node("Constant<value_ints={}>()", listOf(items));
  }
  std::string number(double value) { return node("Constant<value=float{{{}}}>()", value); }

  void attempt(const Wire& x) {
    const std::pair before(inputs_, nodes_);
    const size_t count = wires_.size();
    try {
      std::optional<Wire> wire = step(x);
      if (wire) {
        const OnnxModel model = OnnxModel::fromText(textFor({*wire}));
        const Graph graph = model.toGraph();
        std::vector<Integers> shapes;
        for (const Declaration& input : model.inputs())
          shapes.push_back(evaluate(input.shape, symbols_));
        bindSymbols(graph, shapes);
        wire->shape = graph[graph.outputs[0].value].shape;
        // Sums stay finite in 16 bits.
        if (elementsOf(wire->shape) <= limits_.elements && wire->range.size < 6e4)
          wires_.push_back(*wire);
      }
    } catch (const Error& error) {
      // A step that is valid only if a symbol is zero is as useless here as an invalid one.
      const bool needsZero =
          std::string_view(error.what()).ends_with("unless the inputs' shapes are pinned");
      if (error.kind() != ErrorKind::InvalidInput && !needsZero) {
        throw Error(error.kind(), fmt::format("{}\n{}", error.what(), textFor({x})));
      }
    }
    if (wires_.size() == count) std::tie(inputs_, nodes_) = before;
  }

  // Steps

  std::optional<Wire> step(const Wire& x) {
    const int kind = below(16);
    if (kind < 2) return convert(x);
    if (kind < 6) return x.shape.empty() ? convert(x) : rearrange(x);
    if (x.type == "bool") return convert(x);
    if (kind < 9 || x.shape.empty()) return combine(x);
    if (kind < 11) return reduce(x);
    if (x.type != "float") return convert(x);
    if (kind < 12) return activate(x);
    if (kind < 14) return multiply(x);
    return slide(x);
  }

  /// A value of the type of `x` that probably broadcasts with it.
  Wire partner(const Wire& x) {
    for (int tries = below(6); tries > 0; --tries) {
      if (Wire other = anyWire(); other.type == x.type && other.shape.size() == x.shape.size())
        return other;
    }
    Shape shape(x.shape.begin() + below(x.shape.size() + 1), x.shape.end());
    for (Expr& extent : shape) {
      if (below(2)) extent = 1;
    }
    const Wire fresh = leaf(shape);
    return x.type == "float" ? fresh : cast(fresh, x.type);
  }

  Wire cast(const Wire& x, const std::string& type) {
    const int code = type == "float" ? 1 : type == "int32" ? 6 : type == "int64" ? 7 : 9;
    const Range range = type == "float" ? x.range : Range{type == "bool" ? 1 : x.range.size, 1};
    return {node("Cast<to={}>({})", code, x.name), type, range};
  }

  std::optional<Wire> convert(const Wire& x) {
    if (!isExact(x)) return std::nullopt;
    if (x.type == "bool" && below(2)) {
      const Wire a = partner({.shape = x.shape});
      return Wire{node("Where({}, {}, {})", x.name, a.name, number(0.5)),
                  "float",
                  {std::max(a.range.size, 1.0), std::min(a.range.grain, 0.5)}};
    }
    if (x.type != "float") return cast(x, pickName({"float", "float", "int32", "int64", "bool"}));
    switch (below(5)) {
      case 0: {
        const std::string narrow = node("Cast<to={}>({})", pick<int>({10, 11, 16}), x.name);
        return Wire{node("Cast<to=1>({})", narrow), "float", x.range};
      }
      case 1:
        return Wire{node("{}({})", pickName({"Floor", "Ceil", "Round", "Sign"}), x.name),
                    "float",
                    {x.range.size + 1, 1}};
      case 2: return Wire{node("{}({})", pickName({"IsNaN", "IsInf"}), x.name), "bool", {1, 1}};
      case 3: {
        const Wire other = partner(x);
        if (!isExact(other)) return std::nullopt;
        return Wire{
            node("{}({}, {})", pickName({"Less", "GreaterOrEqual", "Equal"}), x.name, other.name),
            "bool",
            {1, 1}};
      }
      default: {
        // Clipped, since an infinity would saturate and the sums that follow would wrap.
        const std::string low = number(-99);
        const Wire clipped{node("Clip({}, {}, {})", x.name, low, number(99)), "float", {99, 1}};
        return cast(clipped, pickName({"int32", "int64", "bool"}));
      }
    }
  }

  std::optional<Wire> combine(const Wire& x) {
    const Wire y = partner(x);
    const std::string op = pickName({"Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"});
    // A difference of rounded numbers may be all error.
    if ((op == "Add" || op == "Sub") && !isExact(x) && !isExact(y)) return std::nullopt;
    const Range range =
        op == "Mul" ? Range{x.range.size * y.range.size, x.range.grain * y.range.grain}
                    : Range{x.range.size + y.range.size, std::min(x.range.grain, y.range.grain)};
    const bool swap = below(2);
    return Wire{node("{}({}, {})", op, (swap ? y : x).name, (swap ? x : y).name), x.type, range};
  }

  std::optional<Wire> activate(const Wire& x) {
    if (below(2))
      return Wire{node("{}({})", pickName({"Relu", "Neg", "Abs"}), x.name), "float", x.range};
    if (!isExact(x)) return std::nullopt;
    // Raised, so that what is measured is never a tail near zero.
    const std::string curve = node(
        "{}({})", pickName({"Sigmoid", "Tanh", "Gelu", "Erf", "HardSwish", "Softplus"}), x.name);
    return Wire{node("Add({}, {})", curve, number(2)), "float", {x.range.size + 3, 0}};
  }

  std::optional<Wire> rearrange(const Wire& x) {
    const size_t rank = x.shape.size();
    const int axis = someAxis(rank);
    const int extent = evaluate(extentAt(x, axis), symbols_);
    const auto same = [&](const std::string& name) { return Wire{name, x.type, x.range}; };
    switch (below(11)) {
      case 0:
      case 1: {
        Integers order;
        for (size_t next = 0; next < rank; ++next)
          order.insert(order.begin() + below(next + 1), next);
        return same(node("Transpose<perm={}>({})", listOf(order), x.name));
      }
      case 2: {
        Integers sizes(1 + below(4), 1);
        int64_t rest = knownMultiple(product(x.shape));
        for (const int prime : {2, 3, 5}) {
          for (; rest > 0 && rest % prime == 0; rest /= prime) sizes[below(sizes.size())] *= prime;
        }
        sizes[below(sizes.size())] = -1;
        return same(node("Reshape({}, {})", x.name, integers(sizes)));
      }
      case 3:
        return same(below(2) ? node("Flatten<axis={}>({})", axis, x.name)
                             : node("Unsqueeze({}, {})", x.name, integers({someAxis(rank + 1)})));
      case 4: {
        const int64_t step = pick<int>({1, 1, 2, 3, -1, -2});
        int64_t from = pick<int>({0, 0, 1, -2, -1000000});
        int64_t to = pick<int64_t>({INT64_MAX, INT64_MAX, -1, 2, extent / 2});
        if (step < 0) std::swap(from, to);
        const std::string bounds[] = {integers({from}), integers({to}), integers({axis}),
                                      integers({step})};
        return same(
            node("Slice({}, {}, {}, {}, {})", x.name, bounds[0], bounds[1], bounds[2], bounds[3]));
      }
      case 5: {
        Wire y = anyWire();
        if (y.type != x.type || y.shape.size() != rank) y = x;
        return Wire{
            node("Concat<axis={}>({}, {}{})", axis, y.name, x.name, below(3) ? "" : ", " + y.name),
            x.type,
            {std::max(x.range.size, y.range.size), std::min(x.range.grain, y.range.grain)}};
      }
      case 6: {
        if (extent == 0) return std::nullopt;
        Integers indices(1 + below(4));
        for (int64_t& index : indices) index = below(2 * extent) - extent;
        const std::string where =
            below(3) ? integers(indices) : node("Constant<value_int={}>()", indices[0]);
        return same(node("Gather<axis={}>({}, {})", axis, x.name, where));
      }
      case 7: {
        const std::string mode =
            extent > 2 ? pickName({"constant", "edge", "reflect", "wrap"}) : "constant";
        const std::string pads =
            integers({below(3), below(3) - (mode == "constant" && extent > 0)});
        return same(
            node(R"(Pad<mode="{}">({}, {}, "", {}))", mode, x.name, pads, integers({axis})));
      }
      case 8: {
        Integers repeats(rank, 1);
        repeats[below(rank)] = 2 + below(2);
        return same(node("{}({}, {})", pickName({"Tile", "Expand"}), x.name, integers(repeats)));
      }
      case 9: {
        const std::string cut = integers({below(extent + 1)}), along = integers({axis});
        const std::string tail =
            node("Slice({}, {}, {}, {})", x.name, cut, integers({INT64_MAX}), along);
        const std::string head = node("Slice({}, {}, {}, {})", x.name, integers({0}), cut, along);
        return same(node("Concat<axis={}>({}, {})", axis, tail, head));
      }
      default: {
        // Positions that come from data.
        if (!isExact(x) || x.type == "bool" || extent == 0) return std::nullopt;
        const std::string best = node("{}<axis={}, select_last_index={}>({})",
                                      pickName({"ArgMax", "ArgMin"}), axis, below(2), x.name);
        return below(2) ? Wire{best, "int64", {static_cast<double>(extent), 1}}
                        : same(node("GatherElements<axis={}>({}, {})", axis, x.name, best));
      }
    }
  }

  std::optional<Wire> reduce(const Wire& x) {
    Integers axes{someAxis(x.shape.size())};
    if (below(3) == 0) axes.push_back(someAxis(x.shape.size()));
    double count = 1;
    for (const int64_t axis : axes) count *= evaluate(extentAt(x, axis), symbols_);
    const auto reduced = [&](const std::string& op, const Range& range) {
      return Wire{node("{}<keepdims={}>({}, {})", op, below(3) ? 1 : 0, x.name, integers(axes)),
                  x.type, range};
    };
    if (below(5) == 0) return order(x, axes[0]);
    const int kind = below(x.type == "float" ? 6 : 2);
    if (kind == 0)
      return count > 0 ? std::optional(reduced(pickName({"ReduceMax", "ReduceMin"}), x.range))
                       : std::nullopt;
    if (!isExact(x)) return std::nullopt;
    if (kind == 1) return reduced("ReduceSum", {x.range.size * count, x.range.grain});
    if (kind == 2) return reduced("ReduceMean", {x.range.size, 0});
    if (kind == 3) return Wire{node("Softmax<axis={}>({})", axes[0], x.name), "float", {1, 0}};
    if (kind == 4) return reduced("ReduceL2", {x.range.size * std::sqrt(count), 0});
    const Wire scale = leaf({x.shape.back()});
    return Wire{
        node("LayerNormalization<axis={}, epsilon=0.5>({}, {})", axes[0], x.name, scale.name),
        "float",
        {x.range.size * 8, 0}};
  }

  std::optional<Wire> order(const Wire& x, int axis) {
    if (!isExact(x)) return std::nullopt;
    const int extent = evaluate(extentAt(x, axis), symbols_);
    if (below(2)) {
      const std::string along = node("Constant<value_int={}>()", axis);
      return Wire{
          node("CumSum<exclusive={}, reverse={}>({}, {})", below(2), below(2), x.name, along),
          x.type,
          {x.range.size * extent, x.range.grain}};
    }
    const std::string count = integers({1 + below(std::min(extent, 40))});
    const std::string name = fmt::format("v{}", names_++);
    nodes_ += fmt::format("  {0}, {0}at = TopK<axis={1}, largest={2}>({3}, {4})\n", name, axis,
                          below(2), x.name, count);
    return below(2) ? Wire{name, x.type, x.range}
                    : Wire{name + "at", "int64", {static_cast<double>(extent), 1}};
  }

  static Range sumOfProducts(const Range& a, const Range& b, double terms) {
    return {a.size * b.size * std::max(terms, 1.0), a.grain * b.grain};
  }

  std::optional<Wire> multiply(const Wire& x) {
    if (!isExact(x)) return std::nullopt;
    const size_t rank = x.shape.size();
    const Expr& depth = x.shape.back();
    const double terms = evaluate(depth, symbols_);
    if (rank < 2 || below(3) != 0) {
      Shape shape{depth, someExtent()};
      if (rank > 2 && below(3) == 0) shape.insert(shape.begin(), x.shape[rank - 3]);
      if (below(8) == 0) shape = {depth};
      const Wire w = leaf(shape);
      return Wire{node("MatMul({}, {})", x.name, w.name), "float",
                  sumOfProducts(x.range, w.range, terms)};
    }
    Integers order;
    for (size_t next = 0; next < rank; ++next) order.push_back(next);
    std::swap(order[rank - 1], order[rank - 2]);
    const std::string keys = node("Transpose<perm={}>({})", listOf(order), x.name);
    Wire scores{node("MatMul({}, {})", x.name, keys), "float",
                sumOfProducts(x.range, x.range, terms)};
    const Expr& length = x.shape[rank - 2];
    if (below(3) == 0) return scores;
    if (!isExact(scores) ||
        elementsOf(x.shape) * evaluate(length, symbols_) > 20 * limits_.elements)
      return std::nullopt;
    std::string score = node("Mul({}, {})", scores.name, number(0.125));
    if (below(2)) score = node("Add({}, {})", score, leaf({length}).name);
    const std::string weights = node("Softmax({})", score);
    // The values are positive, so that their sum does not cancel.
    return Wire{
        node("MatMul({}, {})", weights, node("Abs({})", x.name)), "float", {x.range.size, 0}};
  }

  std::optional<Wire> slide(const Wire& x) {
    if (x.shape.size() < 3 || !isExact(x) || !x.shape[1].integer()) return std::nullopt;
    Integers sizes, strides, dilations, pads, after;
    const int usual = 1 + below(3);
    const bool tiled = below(3) == 0;
    for (size_t dimension = 2; dimension < x.shape.size(); ++dimension) {
      sizes.push_back(below(4) ? usual : 1 + below(4));
      strides.push_back(tiled ? sizes.back() : 1 + below(2));
      dilations.push_back(below(6) ? 1 : 2);
      pads.push_back(tiled ? 0 : below(sizes.back()));
      after.push_back(tiled ? 0 : below(sizes.back()));
    }
    pads.insert(pads.end(), after.begin(), after.end());
    const std::string window = fmt::format("kernel_shape={}, strides={}, pads={}", listOf(sizes),
                                           listOf(strides), listOf(pads));
    const int channels = *x.shape[1].integer();
    const int kind = below(8);
    if (kind == 0)
      return Wire{node("MaxPool<{}, ceil_mode={}>({})", window, below(2), x.name), "float",
                  x.range};
    if (kind == 1)
      return Wire{node("AveragePool<{}, count_include_pad={}>({})", window, below(2), x.name),
                  "float",
                  {x.range.size, 0}};
    if (kind == 2) {
      const std::string scale = leaf({channels}).name, shift = leaf({channels}).name,
                        mean = leaf({channels}).name;
      const std::string variance = node("Abs({})", leaf({channels}).name);
      return Wire{node("BatchNormalization<epsilon=1.0>({}, {}, {}, {}, {})", x.name, scale, shift,
                       mean, variance),
                  "float",
                  {2 * x.range.size + 6, 0}};
    }
    const int groups = below(4) ? 1 : std::max(1, channels % 2 == 0 && below(2) ? 2 : channels);
    const int each = groups > 2 ? 1 + below(2) : someExtent();
    Shape shape = kind == 3 ? Shape{channels, each} : Shape{each * groups, channels / groups};
    shape.insert(shape.end(), sizes.begin(), sizes.end());
    if (elementsOf(shape) > limits_.elements) return std::nullopt;
    const Wire w = leaf(shape);
    const std::string bias = below(2) ? ", " + leaf({each * groups}).name : "";
    const double terms = static_cast<double>(elementsOf(shape)) / (each * groups) + 1;
    return Wire{
        node("{}<{}, dilations={}, group={}>({}, {}{})", kind == 3 ? "ConvTranspose" : "Conv",
             window, listOf(dilations), groups, x.name, w.name, bias),
        "float", sumOfProducts(x.range, w.range, terms)};
  }

  std::mt19937 random_;
  RandomLimits limits_;
  SymbolValues symbols_;
  std::vector<Wire> wires_;
  std::string inputs_;
  std::string nodes_;
  int names_ = 0;
};

}  // namespace

RandomModel randomModel(unsigned seed, const RandomLimits& limits) {
  return Generator(seed, limits).run();
}

}  // namespace smalti::internal::tests
