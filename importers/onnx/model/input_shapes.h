#pragma once

// What is known about the inputs' dimensions: what the model declares, what the caller pins, and
// what importing the model shows.

#include <vector>

#include "importers/onnx/onnx_import.h"

namespace smalti::internal::importers {

class InputShapes {
 public:
  InputShapes(Declarations inputs, const Specialisation& specialisation);

  /// Each dimension is a constant or a bare symbol.
  const std::vector<Declaration>& inputs() const { return inputs_; }

  /// Builds a requirement such as `length <= 512` or `batch == rows` into the symbols, where the
  /// index algebra can use it. False, with no change, for one of any other form.
  bool absorb(const ops::Expr& condition);

  /// Copies with sizes that the importer assumes symbols not to have: all of them 1, and each of
  /// the first few 1 or 0.
  std::vector<InputShapes> edgeCases() const;

 private:
  void limit(Declaration& input, const std::vector<ops::Bounds>& limits);
  void replace(const ops::Expr& from, const ops::Expr& to);
  /// False if that leaves no value.
  bool narrow(const ops::Expr& symbol, ops::Bounds limits);

  std::vector<Declaration> inputs_;
};

}  // namespace smalti::internal::importers
