#pragma once

// How a weight is made from a model's constants. An engine may hold this recipe in place of the
// weight, so that all the forms of a constant cost one copy of it: that of the engine's model.

#include "engine/runtime/loading/store.h"
#include "ops/expr/expr.h"
#include "ops/types/tensor.h"

namespace smalti::internal::engine {

/// One constant buffer of a program's.
struct Packing {
  struct Source {
    std::string digest;  ///< Of its bytes
    ElementType type;
    std::vector<int64_t> shape;
    std::shared_ptr<std::byte> data;
  };

  std::string name;
  ElementType type;
  /// By the id with which `body` loads it. Without a body, the one constant that is copied.
  std::vector<Source> sources;
  Exprs axes;
  Expr body;
  int64_t bytes;
  int64_t offset = 0;  ///< In its weight

  Tensor source(int id) const;
};

/// The parts of one weight, in order.
struct Recipe {
  std::vector<Packing> parts;
  int64_t bytes = 0;

  /// The bytes, if a constant has them as they are; else null.
  std::shared_ptr<std::byte> find() const;
  /// Into host memory.
  void packInto(std::byte* destination) const;
};

/// The key of the record that holds a weight's recipe.
std::string recipeKeyOf(const std::string& weight);

/// Gives the store the recipe, and each of its sources as a weight.
void keepRecipe(Store& store, const std::string& weight, const Recipe& recipe);

/// Packs a weight from what that kept. Nothing, if some of it is not found.
std::optional<importers::FileBytes> followRecipe(Store& store, const std::string& weight);

}  // namespace smalti::internal::engine
