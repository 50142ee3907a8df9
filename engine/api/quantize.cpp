#include <cmath>

#include "engine/api/bridge.h"
#include "importers/onnx_writer/quantiser.h"

#include "smalti/quantize.h"

namespace smalti {

using namespace detail;

namespace {

importers::WeightFormat formatOf(QuantizedType type) {
  switch (type) {
    case QuantizedType::Int8: return importers::WeightFormat::Int8;
    case QuantizedType::Float8: return importers::WeightFormat::Float8;
    case QuantizedType::Int4: return importers::WeightFormat::Int4;
  }
  ops::invalidInput("there is no quantized type {}", static_cast<int>(type));
}

/// For a run in a model's own types.
Options exactly(Options options) {
  options.precision = Precision::Float32;
  options.wideNodes.clear();
  options.samples.clear();
  return options;
}

void calibrate(importers::Quantiser& quantiser, const Options& options) {
  const Options exact = exactly(options);
  Session session(Access::compile({quantiser.probe(), limitsOf(exact), settingsOf(exact),
                                   engine::openDevice(exact.device, exact.threads)},
                                  exact));
  forEachSample(options, "calibrating", [&](const std::vector<Tensor>& sample) {
    std::vector<ops::Tensor> statistics;
    for (const Tensor& output : session.run(sample)) statistics.push_back(hostTensorOf(output));
    quantiser.observe(statistics);
  });
}

/// Sums of products over the elements of an output.
struct Moments {
  double expected = 0, actual = 0, mixed = 0, difference = 0;

  Moments(const Tensor& got, const Tensor& wanted) {
    if (got.shape() != wanted.shape()) {
      difference = INFINITY;
      expected = actual = 1;
      return;
    }
    for (int64_t i = 0, count = got.elements(); i < count; ++i) {
      const double x = got.at(i), y = wanted.at(i);
      if (!std::isfinite(y) && (x == y || (std::isnan(x) && std::isnan(y)))) continue;
      expected += y * y;
      actual += x * x;
      mixed += x * y;
      difference += (x - y) * (x - y);
    }
  }

  double cosine() const {
    const double value = difference == 0 ? 1 : mixed / std::sqrt(expected * actual);
    return std::isnan(value) ? 0 : value;
  }
};

}  // namespace

QuantizeReport quantizeModel(const std::filesystem::path& model,
                             const std::filesystem::path& output, QuantizedType type,
                             const Options& options) try {
  if (options.samples.empty() && type != QuantizedType::Int4)
    ops::invalidInput("sample inputs are needed, to find the ranges of its activations");
  if (!options.state.empty())
    ops::unsupported("it is calibrated without Options::state: give states in the samples");
  if (exists(output) && equivalent(model, output))
    ops::invalidInput("the quantized model cannot replace the original");
  for (const char* ending : {".onnxtxt", ".smalti"}) {
    if (engine::hasEnding(output.native(), ending))
      ops::invalidInput("the quantized model is binary ONNX, so its name cannot end in {}", ending);
  }
  const importers::OnnxModel original = engine::openSource(model, {}).model;
  if (const std::vector<std::string> nodes = original.unsupportedNodes(); !nodes.empty())
    ops::unsupported("{}", engine::join(nodes, "\n"));
  importers::Quantiser quantiser(original, formatOf(type), original.nodesNamed(options.wideNodes));
  if (!options.samples.empty()) calibrate(quantiser, options);
  quantiser.write(output, [&](int done, int total) {
    if (options.onProgress) options.onProgress("quantizing", done, total);
  });
  return {quantiser.quantisedNodes(), quantiser.keptNodes()};
} catch (...) {
  rethrowPublicly(model);
}

std::vector<OutputError> compareModels(const std::filesystem::path& original,
                                       const std::filesystem::path& changed,
                                       const Options& options) try {
  const Model first = Model::load(original, exactly(options)),
              second = Model::load(changed, options);
  const std::vector<Port>& ports = first.outputs();
  if (second.outputs().size() != ports.size())
    ops::invalidInput("it has {} outputs, and the original {}", second.outputs().size(),
                      ports.size());
  std::vector<OutputError> errors(ports.size());
  std::vector<double> sizes(ports.size()), differences(ports.size());
  Session reference(first), session(second);
  forEachSample(options, "comparing", [&](const std::vector<Tensor>& sample) {
    const std::vector<Tensor> expected = reference.run(sample), actual = session.run(sample);
    for (size_t k = 0; k < ports.size(); ++k) {
      if (ports[k].type == ElementType::String) continue;
      const Moments moments(actual[k], expected[k]);
      sizes[k] += moments.expected;
      differences[k] += moments.difference;
      errors[k] = {ports[k].name, differences[k] == 0 ? 0 : std::sqrt(differences[k] / sizes[k]),
                   std::min(errors[k].cosine, moments.cosine())};
    }
  });
  std::erase_if(errors, [](const OutputError& error) { return error.name.empty(); });
  return errors;
} catch (...) {
  rethrowPublicly(changed);
}

}  // namespace smalti
