// Finds, with no GPU, the kernels of a model that must be far slower than their work needs:
//
//   build/bin/find_cliffs MODEL.onnx [SYMBOL=SIZE]...
//
// It prints a line for each kernel, as an H100 would run it in fp16, that has much work and leaves
// most SMs idle, wastes most of the memory sectors that it touches, or multiplies without the
// tensor cores.

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "codegen/templates/common/access.h"
#include "codegen/templates/generate.h"
#include "codegen/templates/gpu/recurrence/schedule.h"
#include "engine/compiler/fusion/lower_graph.h"
#include "importers/onnx/onnx_import.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::codegen {
namespace {

/// A kernel that takes less than this is no cliff, however it spends it.
constexpr double noticeableMicroseconds = 40;
// In a microsecond, for an H100 and for one of its SMs.
constexpr double deviceBytes = 3e6, smBytes = 1e5, smOperations = 6e6, scalarOperations = 5e7;
constexpr int64_t sectorBytes = 32;

struct Subject {
  const Kernel& kernel;
  const Program& program;
  const Target& target;
  const SymbolValues& sizes;

  double count(const Expr& size) const { return static_cast<double>(evaluate(size, sizes)); }
  double bytesOf(const Buffer& it) const {
    return it.onChip ? 0 : count(it.elements) * ops::bytesOf(it.type);
  }
  double operations() const { return count(arithmeticOf(kernel)); }
};

/// That of the program, if the recurrence template wrote it.
std::optional<RecurrenceSchedule> scheduleOf(const Subject& it) {
  if (!std::holds_alternative<Scheduler>(acceptRecurrence(it.kernel, it.target))) return {};
  const Stage& stage = it.kernel.mainStage();
  const auto recurrence = asRecurrence(stage, std::get<RoutineCall>(stage.anchor).routine());
  return schedulesOf({stage, it.target, it.sizes}, recurrence.value()).front();
}

std::string idleSms(const Subject& it) {
  const double blocks = it.count(it.program.task.extent()) * it.program.config.cluster;
  // A recurrence's steps follow one another.
  if (blocks == 0 || blocks * 4 >= it.target.processors || scheduleOf(it)) return {};
  double bytes = 0;
  for (const Buffer& buffer : it.kernel.buffers()) {
    const bool gathered = buffer.constant || signatureOf(it.program).faults;
    bytes += gathered && !it.kernel.mainStage().is<Contract>() ? 0 : it.bytesOf(buffer);
  }
  // The rest of a split K reads only the ends of its operands' rows.
  if (it.kernel.mainStage().is<Contract>()) bytes = std::min(bytes, 4 * it.operations());
  const double time = std::max(bytes / smBytes, it.operations() / smOperations) / blocks;
  return time < noticeableMicroseconds ? "" : fmt::format("has only {} blocks", blocks);
}

/// Adds the elements that the first task touches, in the first rounds of its loops.
void addElements(const Subject& it, const Expr& offset, std::set<int64_t>& elements) {
  const Exprs tile = tileAxesOf(it.program, {offset});
  Exprs axes = tile;
  Point first;
  for (const Expr& position : collect(offset, Op::Axis)) {
    if (std::ranges::count(tile, position) > 0) continue;
    const bool counts =
        position != it.program.task && position != it.program.rank && axes.size() < tile.size() + 2;
    if (counts)
      axes.push_back(
          axis(position.id(), std::min<int64_t>(mostOf(position.extent(), it.sizes), 16)));
    first = first.with(position, counts ? axes.back() : 0);
  }
  const Tensor offsets =
      tabulate(ElementType::Int64, axes, cast(first(offset), ElementType::Int64), {}, it.sizes);
  elements.insert(offsets.as<int64_t>().begin(), offsets.as<int64_t>().end());
}

std::string wastedSectors(const Subject& it) {
  const std::vector<Buffer>& buffers = it.kernel.buffers();
  std::map<int, std::set<int64_t>> touched;
  const auto note = [&](int buffer, const Expr& offset) {
    if (buffer < std::ssize(buffers) &&
        it.bytesOf(buffers[buffer]) * 8 > noticeableMicroseconds * deviceBytes &&
        !has(offset, Op::Load) && !has(offset, Op::Variable) && !has(offset, Op::CheckedIndex)) {
      addElements(it, offset, touched[buffer]);
    }
  };
  const std::function<void(const Statements&)> walk = [&](const Statements& statements) {
    for (const Statement& statement : statements) {
      if (const auto* store = std::get_if<Store>(&statement.kind()))
        note(store->buffer, store->offset);
      for (const Expr& read : nodesOf(expressionsOf(statement), Op::Load))
        note(read.id(), read.operand(0));
      // Work that only some threads do is rare.
      const auto* when = std::get_if<When>(&statement.kind());
      if (bodyOf(statement) && (!when || tileAxesOf(it.program, {when->condition}).empty()))
        walk(*bodyOf(statement));
    }
  };
  walk(it.program.body);
  for (const auto& [buffer, elements] : touched) {
    const int64_t inSector = sectorBytes / bytesOf(buffers[buffer].type);
    std::set<int64_t> sectors;
    for (const int64_t element : elements) sectors.insert(element / inSector);
    const double used = 1.0 * elements.size() / (sectors.size() * inSector);
    if (sectors.size() >= 16 && used < 0.25)
      return fmt::format("uses {:.0f}% of each sector of a buffer", 100 * used);
  }
  return {};
}

std::string scalarFallback(const Subject& it) {
  const Stage& stage = it.kernel.mainStage();
  const auto* conv = std::get_if<Conv>(&stage.anchor);
  const bool multiplies =
      stage.is<Contract>() || stage.is<Attention>() ||
      (stage.is<RoutineCall>() && std::ranges::any_of(stage.buffers, &Buffer::constant)) ||
      (conv && conv->groupChannel.extent() != 1);
  if (!multiplies || it.operations() < noticeableMicroseconds * scalarOperations) return {};
  // A recurrence whose weights are all in registers is faster without them.
  const auto schedule = scheduleOf(it);
  if (schedule && schedule->lanes && schedule->lanes->held == schedule->lanes->chunks()) return {};
  const auto dots = statementsOf<Dot>(it.program);
  if (dots.empty() || bytesOf(operandTypeOf(it.program, *dots[0])) > 2)
    return "multiplies without the tensor cores";
  const bool gathers =
      !stage.is<RoutineCall>() && !std::ranges::all_of(it.program.pipelines, viewOf);
  return gathers ? "gathers an operand element by element" : "";
}

void run(const char* path, const SymbolValues& sizes) {
  const Target target = namedTarget("sm_90a");
  const Graph graph = importers::OnnxModel::fromFile(path).toGraph();
  const engine::FusedModel model =
      engine::lowerGraph(graph, target, ElementType::Float16, {}, sizes);
  for (const Kernel& kernel : model.kernels) {
    const Program program = candidates(kernel, target, sizes).front()();
    for (const auto check : {idleSms, wastedSectors, scalarFallback}) {
      if (const std::string cliff = check({kernel, program, target, sizes}); !cliff.empty())
        fmt::print("{} {}\n", program.name, cliff);
    }
  }
}

}  // namespace
}  // namespace smalti::internal::codegen

int main(int count, char** words) {
  smalti::internal::SymbolValues sizes;
  for (int word = 2; word < count; ++word) {
    const std::string given = words[word];
    sizes[given.substr(0, given.find('='))] = std::stoll(given.substr(given.find('=') + 1));
  }
  if (count > 1) smalti::internal::codegen::run(words[1], sizes);
  return count > 1 ? 0 : 2;
}
