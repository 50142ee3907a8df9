#include "engine/runtime/loading/packing.h"

#include <algorithm>

#include "engine/runtime/loading/encoding.h"
#include "ops/expr/expr_queries.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

using Kind = Store::Kind;

}  // namespace

Tensor Packing::source(int id) const {
  const Source& it = sources.at(id);
  return {it.type, it.shape, it.data};
}

std::shared_ptr<std::byte> Recipe::find() const {
  const Packing& first = parts.front();
  return first.body.defined() || first.bytes != bytes ? nullptr : first.sources[0].data;
}

void Recipe::packInto(std::byte* destination) const {
  if (parts.front().bytes != bytes) std::fill_n(destination, bytes, std::byte{0});
  for (const Packing& part : parts) {
    std::byte* place = destination + part.offset;
    if (part.bytes == 0) continue;
    if (!part.body.defined()) {
      std::copy_n(part.sources[0].data.get(), part.bytes, place);
      continue;
    }
    const Tensor packed(part.type, evaluate(extentsOf(part.axes), {}),
                        {std::shared_ptr<std::byte>(), place});
    SMALTI_CHECK(packed.bytes() == part.bytes);
    tabulateInto(packed, part.axes, part.body, [&](int id) { return part.source(id); });
  }
}

std::string recipeKeyOf(const std::string& weight) { return "recipe " + weight; }

void keepRecipe(Store& store, const std::string& weight, const Recipe& recipe) {
  for (const Packing& part : recipe.parts) {
    for (int id = 0; id < std::ssize(part.sources); ++id) {
      const Tensor source = part.source(id);
      store.keep(
          Kind::Weights, part.sources[id].digest,
          {reinterpret_cast<const char*>(source.data()), static_cast<size_t>(source.bytes())});
    }
  }
  // A constant that is read as it is has just been kept, under the weight's own name.
  if (weight != recipe.parts.front().name || recipe.parts.front().body.defined())
    store.keep(Kind::Record, recipeKeyOf(weight), encode(recipe));
}

std::optional<importers::FileBytes> followRecipe(Store& store, const std::string& weight) {
  const auto stored = store.find(Kind::Record, recipeKeyOf(weight));
  if (!stored) return std::nullopt;
  auto recipe = decode<Recipe>(stored->text());
  for (Packing& part : recipe.parts) {
    for (Packing::Source& source : part.sources) {
      const auto found = store.find(Kind::Weights, source.digest);
      if (!found) return std::nullopt;
      source.data = found->data;
    }
  }
  const auto packed = std::make_shared<Tensor>(ElementType::UInt8, std::vector{recipe.bytes});
  recipe.packInto(packed->data());
  return {{{packed, packed->data()}, static_cast<size_t>(recipe.bytes)}};
}

}  // namespace smalti::internal::engine
