#include "engine/api/full/quantize.h"

#include "importers/onnx/model/inline_functions.h"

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

}  // namespace

Options detail::exactly(Options options) {
  options.precision = Precision::Float32;
  options.wideNodes.clear();
  options.samples.clear();
  return options;
}

void detail::checkQuantizedName(const std::filesystem::path& model,
                                const std::filesystem::path& output) {
  if (exists(output) && equivalent(model, output))
    ops::invalidInput("the quantized model cannot replace the original");
  for (const char* ending : {".onnxtxt", ".smalti"}) {
    if (engine::hasEnding(output.native(), ending))
      ops::invalidInput("the quantized model is binary ONNX, so its name cannot end in {}", ending);
  }
}

importers::Quantiser detail::quantiserOf(const importers::OnnxModel& model, QuantizedType type,
                                         importers::ActivationScales scales,
                                         const std::set<std::string>& spared) {
  if (const std::vector<std::string> nodes = model.unsupportedNodes(); !nodes.empty())
    ops::unsupported("{}", engine::join(nodes, "\n"));
  return {model, formatOf(type), scales, spared};
}

void detail::calibrate(std::vector<importers::Quantiser*> quantisers, const Options& options) {
  const Options exact = exactly(options);
  while (!quantisers.empty() && !options.samples.empty()) {
    std::vector observers{quantisers.back()};
    quantisers.pop_back();
    const importers::OnnxModel probe = observers[0]->probe();
    std::erase_if(quantisers, [&](importers::Quantiser* other) {
      constexpr auto name = &importers::Declaration::name;
      if (std::ranges::equal(other->probe().outputs(), probe.outputs(), {}, name, name))
        observers.push_back(other);
      return observers.back() == other;
    });
    Session session(compile({probe, limitsOf(exact), settingsOf(exact),
                             engine::openDevice(exact.device, exact.threads)},
                            exact, /*mayCompileAhead=*/false));
    forEachSample(options, "calibrating", [&](const std::vector<Tensor>& sample) {
      std::vector<ops::Tensor> statistics;
      for (const Tensor& output : session.run(sample)) statistics.push_back(hostTensorOf(output));
      for (importers::Quantiser* observer : observers) observer->observe(statistics);
    });
  }
}

void detail::writeQuantized(const importers::Quantiser& quantiser,
                            const std::filesystem::path& output, const Options& options) {
  quantiser.write(output, [&](int done, int total) {
    if (options.onProgress) options.onProgress("quantizing", done, total);
  });
}

QuantizeReport quantizeModel(const std::filesystem::path& model,
                             const std::filesystem::path& output, QuantizedType type,
                             const Options& options) try {
  const ops::ThreadLimit limit(options.threads);
  if (options.samples.empty() && type != QuantizedType::Int4)
    ops::invalidInput("sample inputs are needed, to find the ranges of its activations");
  if (!options.state.empty())
    ops::unsupported("it is calibrated without Options::state: give states in the samples");
  checkQuantizedName(model, output);
  const auto [inlined, spared] =
      importers::inlineFunctions(engine::openSource(model, {}).model, options.wideNodes);
  importers::Quantiser quantiser =
      quantiserOf(inlined, type, importers::ActivationScales::Fixed, spared);
  calibrate({&quantiser}, options);
  writeQuantized(quantiser, output, options);
  return {quantiser.quantisedNodes(), quantiser.keptNodes()};
} catch (...) {
  rethrowPublicly(model);
}

}  // namespace smalti
