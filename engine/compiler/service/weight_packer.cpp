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

bool WeightPacker::repeatsSource(const Part& part) const {
  constexpr int64_t leastWorthLooking = 1 << 20;
  if (repeats_ == nullptr || part.sources.size() != 1 || part.bytes < leastWorthLooking)
    return false;
  const Tensor& source = part.sources[0];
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

std::optional<WeightPacker::Part> WeightPacker::partOf(const CompiledKernel& kernel,
                                                       size_t argument,
                                                       const ConstantDigests& digests) const {
  const FusedModel& model = *kernel.model;
  const std::vector<codegen::Buffer>& buffers = model.kernels[kernel.kernel].buffers();
  const int buffer = kernel.signature.buffers[argument];
  const codegen::ProgramBuffer& wanted = kernel.program.buffers[buffer];
  const auto* packed = std::get_if<codegen::Packed>(&wanted.kind);
  if (packed == nullptr && !buffers.at(buffer).constant) return std::nullopt;

  Part part{.type = wanted.type, .bytes = evaluate(kernel.arguments[argument].bytes, {})};
  std::vector<std::pair<ElementType, std::string>> contents;
  const auto addSource = [&](int position) {
    const ValueId id = buffers.at(position).value;
    const Value& value = model.graph[id];
    SMALTI_CHECK(std::holds_alternative<Constant>(value.definition) && value.layout.empty());
    part.sources.push_back(std::get<Constant>(value.definition).tensor);
    contents.emplace_back(part.sources.back().type(), digests[id]);
  };
  if (packed == nullptr) {
    addSource(buffer);
    SMALTI_CHECK(part.sources[0].type() == part.type && part.sources[0].bytes() == part.bytes);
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
  std::vector<Part> small;
  std::unordered_map<std::string, int64_t> offsets;
  std::vector<KernelCode::Argument*> sharers;
  std::string names;
  int64_t end = 0;
  for (CompiledKernel* kernel : kernels) {
    for (size_t i = 0; i < kernel->arguments.size(); ++i) {
      std::optional<Part> part = partOf(*kernel, i, digests);
      if (!part) continue;
      KernelCode::Argument& argument = kernel->arguments[i];
      if (part->bytes >= leastAlone) {
        argument.weight = {part->name, part->bytes};
        argument.offset = 0;
        parts_.try_emplace(argument.weight.name, 1, *part);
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
  parts_.try_emplace(shared.name, std::move(small));
}

Memory WeightPacker::find(const Weight& weight) const {
  const Part& first = parts_.at(weight.name).front();
  if (first.body.defined() || first.bytes != weight.bytes) return nullptr;
  const auto owner = std::make_shared<Tensor>(first.sources[0]);
  return {owner, owner->data()};
}

void WeightPacker::pack(const Weight& weight, std::byte* destination) const {
  const std::vector<Part>& parts = parts_.at(weight.name);
  if (parts.front().bytes != weight.bytes) std::fill_n(destination, weight.bytes, std::byte{0});
  for (const Part& part : parts) {
    std::byte* place = destination + part.offset;
    if (!part.body.defined() || part.bytes == 0) {
      if (part.bytes > 0) std::copy_n(part.sources[0].data(), part.bytes, place);
      continue;
    }
    const Tensor packed(part.type, evaluate(extentsOf(part.axes), {}), {Memory(), place});
    SMALTI_CHECK(packed.bytes() == part.bytes);
    tabulateInto(packed, part.axes, part.body, [&](int id) { return part.sources.at(id); });
  }
}

}  // namespace smalti::internal::engine
