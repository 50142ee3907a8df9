#include "importers/onnx_writer/calibration.h"

#include <onnx/defs/attr_proto_util.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace smalti::internal::importers {
namespace {

using Proto = onnx::TensorProto;

/// As shares of their mean. All are one if they were zero.
std::vector<float> relative(std::vector<float> sizes) {
  const double mean = std::accumulate(sizes.begin(), sizes.end(), 0.0) / sizes.size();
  for (float& size : sizes) size = mean > 0 ? static_cast<float>(size / mean) : 1;
  return sizes;
}

}  // namespace

void Calibration::watch(const Sites& sites) {
  for (const Activation& x : sites.activations) watched_.emplace(keyOf(x), x);
}

OnnxModel Calibration::probe(ModelEditor editor) const {
  editor.graph().clear_output();
  for (const auto& [key, x] : watched_) {
    const std::string reals = editor.addNode(x.name + "_reals", "Cast", {x.name},
                                             {onnx::MakeAttribute("to", int64_t{Proto::FLOAT})});
    Tensor shape(ElementType::Int64, {2});
    std::ranges::copy(Integers{-1, std::ssize(x.low)}, shape.as<int64_t>().begin());
    const std::string rows =
        editor.addNode(x.name + "_rows", "Reshape", {reals, editor.addConstant("probe", shape)});
    for (const char* reduction : {"ReduceMin", "ReduceMax", "ReduceSumSquare"})
      editor.addOutput(editor.addReduction(x.name + "_" + reduction, reduction, rows, 0),
                       Proto::FLOAT);
    if (x.isQueries)
      editor.addOutput(editor.addNode(x.name + "_shape", "Shape", {x.name}), Proto::INT64);
  }
  editor.prune();
  return editor.model();
}

void Calibration::observe(const std::vector<Tensor>& statistics) {
  auto next = statistics.begin();
  for (auto& [key, x] : watched_) {
    const auto low = next++->as<float>(), high = next++->as<float>(), energy = next++->as<float>();
    for (size_t k = 0; k < x.low.size(); ++k) {
      if (!std::isfinite(energy[k])) invalidInput("\"{}\" is huge or not finite", x.name);
      x.low[k] = std::min(x.low[k], low[k]);
      x.high[k] = std::max(x.high[k], high[k]);
      x.energy[k] += energy[k];
    }
    if (x.isQueries) x.width = next++->as<int64_t>().back();
  }
}

void Calibration::describe(Sites& sites) const {
  for (Activation& x : sites.activations) {
    const Activation& seen = watched_.at(keyOf(x));
    std::tie(x.low, x.high, x.energy, x.width) =
        std::tie(seen.low, seen.high, seen.energy, seen.width);
  }
}

std::vector<float> smoothingOf(const Activation& x, const Sites& sites) {
  // A channel that the samples left quiet may not stay so.
  constexpr float least = 0.25F;
  std::vector<float> peaks(x.low.size(), least), norms(x.low.size()), factors;
  for (const Activation& member : sites.activations) {
    if (member.family != x.family) continue;
    std::vector<float> own = member.high;
    for (size_t k = 0; k < own.size(); ++k) own[k] = std::max(own[k], -member.low[k]);
    own = relative(own);
    for (size_t k = 0; k < own.size(); ++k) peaks[k] = std::max(peaks[k], own[k]);
  }
  for (const SharedWeight& weight : sites.weights) {
    if (weight.activations.empty() || sites.activations[weight.activations[0]].family != x.family)
      continue;
    const Matrix<float> matrix = weight.matrix();
    for (int64_t row = 0; row < matrix.rows; ++row) {
      for (int64_t k = 0; k < matrix.columns; ++k) norms[k] += matrix[row][k] * matrix[row][k];
    }
  }
  for (float& norm : norms) norm = std::sqrt(norm);
  norms = relative(norms);
  for (size_t k = 0; k < peaks.size(); ++k)
    factors.push_back(representable(std::sqrt(std::max(norms[k], least) / peaks[k]), x.type));
  return factors;
}

std::vector<float> importanceOf(const SharedWeight& weight, const Sites& sites) {
  std::vector<float> importance(sites.activations[weight.activations[0]].energy.size());
  for (const int activation : weight.activations) {
    const std::vector<float> energy = relative(sites.activations[activation].energy);
    // No channel counts for nothing, whatever the samples say.
    for (size_t k = 0; k < energy.size(); ++k) importance[k] += energy[k] + 0.1F;
  }
  return importance;
}

}  // namespace smalti::internal::importers
