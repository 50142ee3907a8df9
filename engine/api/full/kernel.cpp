// What a user's operator learns of its node, how it reaches arrays, and its control flow.

#include <algorithm>
#include <bit>

#include "engine/api/full/tracer.h"

namespace smalti::tile {
namespace {

using ops::Expr;
using ops::Exprs;
using ops::invalidInput;
using ops::Routine;
using Type = ops::ElementType;

/// Where tiles of indices point in an array, and whether they do.
struct Place {
  Exprs indices;
  Expr valid;
};

Place placeOf(const Tracer& tracer, const ops::Shape& shape, const std::vector<Tile>& indices,
              const Tile& mask) {
  if (indices.size() != shape.size())
    invalidInput("an array of shape {} is given {} indices", toString(shape), indices.size());
  Place place{{}, tracer.conditionOf(mask)};
  for (size_t dimension = 0; dimension < shape.size(); ++dimension) {
    Expr index = tracer.open(indices[dimension]).expr;
    if (!isInteger(index.type())) invalidInput("an index is {}", nameOf(index.type()));
    if (index.type() != Type::Index) {
      index = ops::cast(index, Type::Int64);
      const Expr inside = (index >= 0) & (index < ops::cast(shape[dimension], Type::Int64));
      place.valid = place.valid & inside;
      index = checkedIndex(index, shape[dimension], inside);
    }
    place.indices.push_back(index);
  }
  place.valid = place.valid & isInside(place.indices, shape);
  return place;
}

const importers::Node& nodeOf(const Tracer& tracer) { return tracer.call.node; }

template <class Value, class Read>
Value attribute(const std::string& name, const std::optional<Value>& fallback, const Read& read) {
  return traced([&](Tracer& tracer) -> Value {
    const importers::Node& node = nodeOf(tracer);
    return fallback && !node.has(name) ? *fallback : read(node);
  });
}

}  // namespace

ElementType Array::type() const {
  return traced([&](Tracer& tracer) { return detail::toPublic(tracer.open(*this).type); });
}

int Array::rank() const { return static_cast<int>(shape().size()); }

std::vector<Tile> Array::shape() const {
  return traced([&](Tracer& tracer) {
    std::vector<Tile> sizes;
    for (const Expr& size : tracer.open(*this).shape) sizes.push_back(tracer.wrap(size));
    return sizes;
  });
}

Tile Array::size(int dimension) const {
  return traced([&](Tracer& tracer) {
    const ops::Shape& sizes = tracer.open(*this).shape;
    if (dimension < -std::ssize(sizes) || dimension >= std::ssize(sizes))
      invalidInput("an array of shape {} has no dimension {}", toString(sizes), dimension);
    return tracer.wrap(sizes[dimension < 0 ? dimension + sizes.size() : dimension]);
  });
}

Array Array::reshape(const std::vector<Tile>& shape) const {
  return traced([&](Tracer& tracer) {
    const ArrayState& source = tracer.open(*this);
    const Expr elements = product(source.shape);
    ArrayState view = source;
    view.shape.clear();
    for (const Tile& size : shape) view.shape.push_back(tracer.sizeOf(size, "a shape"));
    if (const auto open = std::ranges::find(view.shape, Expr(-1)); open != view.shape.end()) {
      *open = 1;
      *open = elements / ops::maximum(product(view.shape), 1);
    }
    Expr fits = equal(product(view.shape), elements);
    for (const Expr& size : view.shape) fits = fits & (size >= 0);
    ops::GraphBuilder& builder = nodeOf(tracer).builder;
    builder.require(fits, "an array of shape {} cannot be reshaped to {}", toString(source.shape),
                    toString(view.shape));
    if (source.input) {
      view.input = builder.map(source.type, view.shape, [&](const Exprs& axes) {
        return source.input(unflatten(flatten(axes, view.shape), source.shape));
      });
    }
    return tracer.wrap(view);
  });
}

Tile Array::load(const std::vector<Tile>& indices, const Tile& mask) const {
  return traced([&](Tracer& tracer) {
    const ArrayState& array = tracer.open(*this);
    if (!array.input) invalidInput("output {} is loaded from", array.output);
    const auto [position, valid] = placeOf(tracer, array.shape, indices, mask);
    if (product(array.shape).integer() == 0)
      return tracer.wrap(integerConstant(computeType(array.type), 0), array.type);
    // Each run of the function makes its own views, which are equal if their elements are.
    const auto definitionOf = [&](const ops::Array& it) {
      const auto* map = std::get_if<ops::Map>(&it.builder->graph()[it.id].definition);
      return map ? map->body : it(ops::axesOf(it.shape));
    };
    ops::Arrays& operands = tracer.call.operands;
    const auto known = std::ranges::find_if(operands, [&](const ops::Array& it) {
      return it.type == array.type && it.shape == array.shape &&
             definitionOf(it) == definitionOf(array.input);
    });
    const int id = Routine::firstId + static_cast<int>(known - operands.begin());
    if (known == operands.end()) operands.push_back(array.input);
    return tracer.wrap(ops::load(id, array.type, position, valid), array.type);
  });
}

void Array::store(const std::vector<Tile>& indices, const Tile& value, const Tile& mask) const {
  traced([&](Tracer& tracer) {
    const ArrayState& array = tracer.open(*this);
    if (array.input) invalidInput("an input is stored to");
    auto [position, valid] = placeOf(tracer, array.shape, indices, mask);
    if (tracer.fills(position, array.shape, tracer.conditionOf(mask)))
      tracer.filledOutputs.insert(array.output);
    if (product(array.shape).integer() == 0) return;
    Exprs parts = position;
    parts.push_back(valid);
    const Exprs placed = tracer.axesOf(parts);
    parts.push_back(tracer.open(value).expr);
    if (!isTrue(!valid) && tracer.axesOf(parts) != placed)
      invalidInput("a stored value has an axis that its indices lack; reduce it first");
    const ops::Shape& declared = tracer.outputs[array.output].shape;
    if (declared != array.shape) position = unflatten(flatten(position, array.shape), declared);
    tracer.add(Routine::Store{ops::variable(array.output, array.type, position),
                              ops::cast(parts.back(), computeType(array.type)), valid});
  });
}

int Kernel::inputCount() const {
  return traced([](Tracer& tracer) { return static_cast<int>(nodeOf(tracer).inputs.size()); });
}

bool Kernel::hasInput(int position) const {
  return traced([&](Tracer& tracer) { return position >= 0 && bool(nodeOf(tracer)[position]); });
}

Array Kernel::input(int position) const {
  return traced([&](Tracer& tracer) {
    if (!hasInput(position)) invalidInput("input {} is missing", position);
    const ops::Array& input = nodeOf(tracer)[position];
    return tracer.wrap({.type = input.type, .shape = input.shape, .input = input});
  });
}

Array Kernel::output(ElementType type, const std::vector<Tile>& shape) {
  return traced([&](Tracer& tracer) {
    tracer.requireOutermost("output");
    ArrayState array{.type = detail::toEngine(type),
                     .output = static_cast<int>(tracer.outputs.size())};
    for (const Tile& size : shape) {
      array.shape.push_back(tracer.sizeOf(size, "a shape"));
      nodeOf(tracer).builder.require(array.shape.back() >= 0, "output {} has the negative size {}",
                                     array.output, toString(array.shape.back()));
    }
    tracer.outputs.push_back({array.type, array.shape});
    return tracer.wrap(array);
  });
}

void Kernel::require(const Tile& condition, const std::string& message) {
  traced([&](Tracer& tracer) {
    tracer.requireOutermost("require");
    const Expr holds = tracer.conditionOf(condition);
    tracer.sizeOf(tracer.wrap(ops::where(holds, 1, 0)), "a requirement");
    nodeOf(tracer).builder.require(holds, "{}", message);
  });
}

int Kernel::version() const {
  return traced([](Tracer& tracer) { return nodeOf(tracer).version; });
}

int64_t Kernel::integer(const std::string& name, std::optional<int64_t> fallback) const {
  return attribute(name, fallback, [&](const auto& node) { return node.integer(name); });
}

double Kernel::real(const std::string& name, std::optional<double> fallback) const {
  return attribute(name, fallback, [&](const auto& node) { return node.real(name); });
}

std::string Kernel::text(const std::string& name,
                         const std::optional<std::string>& fallback) const {
  return attribute(name, fallback, [&](const auto& node) { return node.text(name); });
}

std::vector<int64_t> Kernel::integers(const std::string& name) const {
  return traced([&](Tracer& tracer) { return nodeOf(tracer).integers(name); });
}

std::vector<double> Kernel::reals(const std::string& name) const {
  return traced([&](Tracer& tracer) { return nodeOf(tracer).reals(name); });
}

int64_t Kernel::choose(const std::vector<int64_t>& options) {
  return traced([&](Tracer& tracer) { return tracer.choose(options); });
}

Tile Kernel::task(const Tile& count) {
  return traced([&](Tracer& tracer) {
    tracer.requireOutermost("task");
    const Expr tasks = tracer.sizeOf(count, "a number of tasks");
    const Expr position = tracer.newAxis(ops::maximum(tasks, 1));
    tracer.hasTasks = tracer.hasTasks & (tasks > 0);
    tracer.routine.tasks.push_back(position);
    return tracer.wrap(position + 0);
  });
}

Tile Kernel::arange(int64_t length) {
  return traced([&](Tracer& tracer) {
    if (length < 1 || length > Tracer::largestTile || !std::has_single_bit<uint64_t>(length)) {
      invalidInput("arange({}): the length must be a power of two, up to {}", length,
                   Tracer::largestTile);
    }
    const Expr axis =
        length == 1 ? Expr(0) : tracer.routine.axes.emplace_back(tracer.newAxis(length));
    return tracer.wrap(axis, {}, true);
  });
}

void Kernel::loop(const Tile& count, const std::function<void(Tile)>& body) {
  traced([&](Tracer& tracer) {
    const Expr steps = tracer.open(count).expr;
    if (steps.type() != Type::Index || !tracer.axesOf({steps}).empty()) {
      invalidInput(
          "a loop's count must be made of sizes, tasks and counters; for one that depends on data, "
          "loop up to a limit and use `when`");
    }
    const Expr counter = tracer.newAxis(ops::maximum(steps, steps.bounds().high > 0 ? 0 : 1));
    const bool isUniform = isTrue(steps > 0) && collect(steps, ops::Op::Axis).empty();
    Routine::Steps inner = tracer.record([&] { body(tracer.wrap(counter + 0)); }, isUniform);
    Routine::Loop loop{{counter, counter.extent()}, std::move(inner)};
    if (steps.bounds().high > 0) return tracer.add(std::move(loop));
    // The body is traced all the same, so that its faults do not depend on the sizes.
    tracer.add(Routine::When{ops::boolean(false), {std::move(loop)}});
  });
}

void Kernel::when(const Tile& condition, const std::function<void()>& body) {
  traced([&](Tracer& tracer) {
    const Expr holds = tracer.conditionOf(condition);
    if (!tracer.axesOf({holds}).empty())
      invalidInput("the condition of a `when` has an axis; use `where`, or a mask");
    Routine::Steps inner = tracer.record(body);
    tracer.add(Routine::When{holds, std::move(inner)});
  });
}

}  // namespace smalti::tile
