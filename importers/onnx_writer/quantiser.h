#pragma once

// Rewrites the matmuls by a weight in QDQ form, which any runtime can execute and a good one
// fuses:
//
//   x ----------------> MatMul        x -> Mul -> QuantizeLinear -> DequantizeLinear -> MatMul
//   w --------------------^           codes ----------------------> DequantizeLinear -----^
//
// The Mul, for Int8 alone, is SmoothQuant (Xiao et al., 2022). A transformer's activations have a
// few huge channels, which would leave the others hardly any of the 256 codes; so each channel is
// divided by a factor, and the weights that it meets are multiplied by it. Int4 leaves x as it is.

#include <functional>
#include <set>

#include "importers/onnx_writer/layers.h"
#include "importers/onnx_writer/weight_rounding.h"

namespace smalti::internal::importers {

/// How the codes of a MatMul's or a Gemm's activation are scaled. A Conv's are always Fixed.
enum class ActivationScales : uint8_t {
  /// To the samples' range. The kernel that computes it can store the codes, but a larger input is
  /// clipped, and a rare token can take a transformer's activations to many times that range.
  Fixed,
  /// Each run divides each row by its own peak, and multiplies that row of the result by it.
  PerRow,
};

class Quantiser {
 public:
  /// An Unsupported error if the model has nothing to quantise. It and the lists below spell nodes
  /// as messages do.
  Quantiser(const OnnxModel& model, WeightFormat format, ActivationScales scales,
            const std::set<std::string>& spared);
  Quantiser(Quantiser&&) noexcept;
  ~Quantiser();

  const std::vector<std::string>& quantisedNodes() const;
  const std::vector<std::string>& keptNodes() const;

  /// A model with the same inputs, whose outputs for each sample are for `observe`.
  OnnxModel probe() const;
  void observe(const std::vector<ops::Tensor>& statistics);

  /// One that has observed the same, and leaves these nodes alone too. It may quantise none.
  Quantiser sparing(const std::set<std::string>& nodes) const;
  /// With a switch for each node that is quantised.
  SwitchedModel switched() const;

  /// What `write` writes.
  OnnxModel model() const;
  void write(const std::filesystem::path& path,
             const std::function<void(int done, int total)>& progress) const;

 private:
  struct Plan;
  explicit Quantiser(std::unique_ptr<Plan> plan);

  std::unique_ptr<Plan> plan_;
};

}  // namespace smalti::internal::importers
