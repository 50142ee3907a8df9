#include "engine/compiler/service/weight_packer.h"

#include "engine/runtime/loading/encoding.h"
#include "engine/support/digest.h"
#include "ops/expr/expr_queries.h"
#include "ops/expr/expr_walk.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

std::string_view bytesIn(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.bytes())};
}

/// A store gives each weight at least a page, and a file to open.
constexpr int64_t leastAlone = 4096;

}  // namespace

ConstantDigests digestConstants(const Graph& graph) {
  return digestsOf(mapped(graph.values, [](const Value& value) {
    const auto* constant = std::get_if<Constant>(&value.definition);
    return constant != nullptr ? bytesIn(constant->tensor) : std::string_view();
  }));
}

bool WeightPacker::repeatsSource(const Packing& part) const {
  constexpr int64_t leastWorthLooking = 1 << 20;
  if (repeats_ == nullptr || part.sources.size() != 1 || part.bytes < leastWorthLooking)
    return false;
  Tensor source = part.source(0);
  const auto startsSource = [&](const Exprs& axes, const Expr& body) {
    const Tensor packed = tabulate(part.type, axes, body, [&](int) { return source; });
    return bytesIn(source).starts_with(bytesIn(packed));
  };
  const auto [known, isNew] = repeats_->emplace(part.name, false);
  // The first slice rules out nearly all the others cheaply.
  if (isNew) {
    known->second = source.bytes() == part.bytes &&
                    startsSource({part.axes.begin() + 1, part.axes.end()},
                                 substitute(part.body, {part.axes[0]}, {0})) &&
                    startsSource(part.axes, part.body);
  }
  return known->second;
}

std::optional<Packing> WeightPacker::partOf(const CompiledKernel& kernel, size_t argument,
                                            const ConstantDigests& digests) const {
  const FusedModel& model = *kernel.model;
  const std::vector<codegen::Buffer>& buffers = model.kernels[kernel.kernel].buffers();
  const int buffer = kernel.signature.buffers[argument];
  const codegen::ProgramBuffer& wanted = kernel.program.buffers[buffer];
  const auto* packed = std::get_if<codegen::Packed>(&wanted.kind);
  if (packed == nullptr && !buffers.at(buffer).constant) return std::nullopt;

  Packing part{.type = wanted.type, .bytes = evaluate(kernel.arguments[argument].bytes, {})};
  std::vector<std::pair<ElementType, std::string>> contents;
  const auto addSource = [&](int position) {
    const ValueId id = buffers.at(position).value;
    const Value& value = model.graph[id];
    SMALTI_CHECK(std::holds_alternative<Constant>(value.definition) && value.layout.empty());
    const auto owner = std::make_shared<Tensor>(std::get<Constant>(value.definition).tensor);
    part.sources.push_back({digests[id], owner->type(), owner->shape(), {owner, owner->data()}});
    contents.emplace_back(owner->type(), digests[id]);
  };
  if (packed == nullptr) {
    addSource(buffer);
    SMALTI_CHECK(part.sources[0].type == part.type && part.source(0).bytes() == part.bytes);
  } else {
    part.type = packed->type;
    part.axes = packed->axes;
    // Kernels number their buffers differently, so the sources are numbered as they come.
    std::map<int, int> ids;
    part.body = replaceLoads(packed->body, [&](const Expr& read) {
      const auto [entry, isNew] = ids.try_emplace(read.id(), ids.size());
      if (isNew) addSource(read.id());
      const Exprs indices(read.indices().begin(), read.indices().end());
      return load(entry->second, read.type(), indices, read.mask());
    });
    part.name = digestOf({encode(part.type, part.axes, part.body, contents)});
    if (repeatsSource(part)) part.body = {};
  }
  if (!part.body.defined()) part.name = contents[0].second;
  return part;
}

void WeightPacker::name(std::span<CompiledKernel* const> kernels, const ConstantDigests& digests) {
  std::vector<Packing> small;
  std::unordered_map<std::string, int64_t> offsets;
  std::vector<KernelCode::Argument*> sharers;
  std::string names;
  int64_t end = 0;
  for (CompiledKernel* kernel : kernels) {
    for (size_t i = 0; i < kernel->arguments.size(); ++i) {
      std::optional<Packing> part = partOf(*kernel, i, digests);
      if (!part) continue;
      KernelCode::Argument& argument = kernel->arguments[i];
      if (part->bytes >= leastAlone) {
        argument.weight = {part->name, part->bytes};
        argument.offset = 0;
        recipes_.emplace(argument.weight.name, Recipe{{*part}, part->bytes});
        continue;
      }
      const auto [known, isNew] = offsets.emplace(part->name, end);
      argument.offset = part->offset = known->second;
      sharers.push_back(&argument);
      if (!isNew) continue;
      end += alignUp(std::max<int64_t>(part->bytes, 1));
      names += part->name;
      small.push_back(std::move(*part));
    }
  }
  const Weight shared{digestOf({"several", names}), end};
  for (KernelCode::Argument* argument : sharers) argument->weight = shared;
  recipes_.emplace(shared.name, Recipe{std::move(small), end});
}

}  // namespace smalti::internal::engine
