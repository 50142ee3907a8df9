#include "codegen/tile/builder.h"

#include <algorithm>
#include <utility>

#include "codegen/tile/analysis.h"
#include "ops/expr/expr_walk.h"

namespace smalti::internal::codegen {
namespace {

/// Above the ids of any kernel's axes and variables.
constexpr int firstTileId = 1000;

/// Sums and products may wrap in 32 bits as long as the final result fits, but an index that is
/// divided, compared, converted or used as an offset must fit itself. All are held to that.
bool needsWideIndices(const Program& program, const SymbolValues& limits) {
  // A bit is left spare, since a lowering may take an offset's constant term apart from the rest.
  constexpr int64_t limit = int64_t{1} << 30;
  bool wide = false;
  const auto check = [&](const Expr& index) {
    if (wide || index.type() != ElementType::Index) return;
    const Bounds bounds = boundsWithin(index, limits);
    wide = bounds.low < -limit || bounds.high > limit;
  };
  const Exprs roots = expressionsOf(program);
  std::for_each(roots.begin(), roots.end(), check);
  forEachNode(roots, [&](const Expr& node) {
    if (node.op() == Op::Add || node.op() == Op::Multiply) return;
    std::for_each(node.operands().begin(), node.operands().end(), check);
  });
  return wide;
}

/// Under a Float16 precision, a quantised value is narrower still.
bool storesOnlyNarrowFloats(const Program& program) {
  return std::ranges::all_of(statementsOf<Store>(program), [&](const Store* store) {
    const ElementType type = program.buffers[store->buffer].type;
    return type != computeType(type) ||
           (program.checksStores && (type == ElementType::Int8 || type == ElementType::UInt8));
  });
}

Expr as(ElementType type, const Expr& value) {
  return value.op() == Op::Constant ? cast(value, computeType(type)) : value;
}

}  // namespace

Builder::Builder(const Stage& stage, std::string name, BlockConfig config) : nextId_(firstTileId) {
  program_.name = std::move(name);
  program_.config = config;
  program_.wideOperands = stage.numerics.wide;
  program_.checksStores = stage.numerics.narrowed;
  // A softmax's weights are small.
  program_.checksOperands =
      stage.numerics.narrowed && !std::holds_alternative<Attention>(stage.anchor);
  program_.rank = newAxis(config.cluster);
  program_.task = newAxis(1);
  for (const Buffer& buffer : stage.buffers) {
    program_.buffers.push_back({buffer.type, buffer.constant, Bound{}, false, buffer.mayOverflow});
    isDynamic_ |= !buffer.elements.integer();
  }
}

Exprs Builder::tasks(const Shape& grid) {
  program_.task = newAxis(product(grid));
  return unflatten(program_.task, grid);
}

Expr Builder::perTask(const Expr& value, const Expr& most) {
  if (value.integer()) return *value.integer();
  return program_.taskValues.emplace_back(TaskValue{newAxis(most + 1), value}).axis;
}

Expr Builder::parameter(const Expr& value, Bounds bounds) {
  if (!isDynamic_) return value;
  const Expr name = symbol("schedule #" + std::to_string(program_.parameters.size()), bounds);
  program_.parameters.push_back({name, withParameters(program_, value)});
  return name;
}

Expr Builder::newAxis(Expr extent) { return axis(nextId_++, std::move(extent)); }

Exprs Builder::newAxes(const Shape& extents) {
  Exprs axes = axesOf(extents, nextId_);
  nextId_ += static_cast<int>(axes.size());
  return axes;
}

Exprs Builder::arange(const std::vector<int64_t>& extents) {
  return program_.tileShapes.emplace_back(newAxes({extents.begin(), extents.end()}));
}

Expr Builder::arange(int64_t extent) { return arange(std::vector{extent})[0]; }

std::array<Expr, 2> Builder::arange(int64_t rows, int64_t columns) {
  const Exprs axes = arange(std::vector{rows, columns});
  return {axes[0], axes[1]};
}

int Builder::pack(ElementType type, Exprs axes, Expr body) {
  // The axes are renumbered, so that equal packings are equal whatever came before them.
  Exprs numbered = axesOf(extentsOf(axes));
  body = substitute(body, axes, numbered);
  axes = std::move(numbered);
  program_.buffers.push_back({type, true, Packed{type, std::move(axes), std::move(body)}});
  return static_cast<int>(program_.buffers.size()) - 1;
}

int Builder::scratch(ElementType type, int64_t elements) {
  program_.buffers.push_back({type, false, Scratch{elements}, true});
  return static_cast<int>(program_.buffers.size()) - 1;
}

void Builder::keepInOrder(int buffer, bool storedOnce) {
  program_.buffers.at(buffer).ordered = true;
  program_.buffers[buffer].storedOnce = storedOnce;
}

Expr Builder::load(int buffer, Expr offset, Expr mask) const {
  return ops::load(buffer, program_.buffers.at(buffer).type, {std::move(offset)}, std::move(mask));
}

void Builder::store(int buffer, Expr offset, Expr value, Expr mask, bool joinsRun) {
  value = as(program_.buffers.at(buffer).type, value);
  statements_.emplace_back(
      Store{buffer, std::move(offset), std::move(value), std::move(mask), joinsRun});
}

void Builder::prefetch(int buffer, Expr offset) {
  statements_.emplace_back(Prefetch{buffer, std::move(offset)});
}

Expr Builder::tile(Exprs axes, ElementType type) {
  return variable(nextId_++, type, std::move(axes));
}

Expr Builder::tile(Exprs axes, Expr initial) {
  Expr result = tile(std::move(axes), initial.type());
  assign(result, std::move(initial));
  return result;
}

Expr Builder::keep(const Expr& value) {
  return value.op() == Op::Constant ? value : tile(tileAxesOf(program_, {value}), value);
}

void Builder::assign(const Expr& tile, Expr value) {
  value = as(tile.type(), value);
  statements_.emplace_back(Assign{tile, std::move(value)});
}

Expr Builder::reduce(Combiner combiner, const Expr& value, const Exprs& over) {
  Exprs kept = tileAxesOf(program_, {value});
  for (const Expr& position : over) std::erase(kept, position);
  Expr result = tile(std::move(kept), value.type());
  statements_.emplace_back(ReduceTile{result, combiner, value, over});
  return result;
}

Statements Builder::record(const std::function<void()>& body) {
  Statements outer = std::exchange(statements_, {});
  body();
  return std::exchange(statements_, std::move(outer));
}

void Builder::loop(const Expr& count, const std::function<void(const Expr&)>& body) {
  if (count.bounds().high <= 0) return;
  if (count.integer() == 1) return body(0);
  const Expr counter = newAxis(count);
  statements_.emplace_back(Loop{counter, record([&] { body(counter); })});
}

void Builder::when(const Expr& condition, const std::function<void()>& body) {
  if (isTrue(!condition)) return;
  if (isTrue(condition)) return body();
  statements_.emplace_back(When{condition, record(body)});
}

void Builder::pingPong(const std::function<void()>& body) {
  if (program_.config.consumers == 1) return body();
  statements_.emplace_back(PingPong{record(body)});
}

Expr Builder::pipeline(ElementType type, Expr rows, Expr columns, Expr step, int stages,
                       std::variant<Expr, Box, Patches> source) {
  Expr staged = tile({std::move(rows), std::move(columns)}, type);
  program_.pipelines.push_back({staged, type, std::move(step), stages, std::move(source)});
  return staged;
}

void Builder::advance(const Expr& pipeline) {
  statements_.emplace_back(Advance{pipelineIndexOf(program_, pipeline)});
}

void Builder::release(const Expr& pipeline) {
  statements_.emplace_back(Release{pipelineIndexOf(program_, pipeline)});
}

void Builder::dot(const Expr& tile, Expr left, Expr right, Expr k, Expr accumulate,
                  Expr selection) {
  statements_.emplace_back(Dot{tile, std::move(left), std::move(right), std::move(k),
                               std::move(accumulate), std::move(selection)});
}

void Builder::waitForDots(int pending) { statements_.emplace_back(WaitForDots{pending}); }

void Builder::sumAcrossCluster(const Expr& share, const Expr& whole, Exprs totals) {
  statements_.emplace_back(SumAcrossCluster{share, whole, std::move(totals)});
}

void Builder::gatherAcrossCluster(int buffer, Expr first, int64_t elements) {
  if (program_.config.cluster > 1)
    statements_.emplace_back(GatherAcrossCluster{buffer, std::move(first), elements});
}

Program Builder::finish(const SymbolValues& limits) {
  program_.body = std::move(statements_);
  if (!program_.parameters.empty()) {
    const std::vector<int64_t> offsets = scratchOffsetsOf(program_);
    for (size_t buffer = 0; buffer < program_.buffers.size(); ++buffer) {
      if (auto* scratch = std::get_if<Scratch>(&program_.buffers[buffer].kind))
        scratch->start = parameter(offsets[buffer] / scratchAlignment, {0, Bounds::unbounded});
    }
  }
  // A program with Parameters is meant for larger buckets too.
  program_.wideIndices = !program_.parameters.empty() || needsWideIndices(program_, limits);
  program_.narrowResults = storesOnlyNarrowFloats(program_);
  verify(program_);
  return std::move(program_);
}

}  // namespace smalti::internal::codegen
