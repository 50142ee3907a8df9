// Options::wideNodes and Options::samples, as the nodes that a narrow precision spares.

#include "engine/api/common/session_state.h"
#include "engine/api/full/compiling.h"
#include "engine/tools/tools.h"
#include "ops/support/error.h"

namespace smalti::detail {
namespace {

using SampleObserver = std::function<void(const std::vector<Tensor>& sample)>;

/// The host's steps are done by a run on the CPU.
SampleObserver observerOfSegments(const engine::Source& source, const Options& options,
                                  engine::Overflows& found) {
  importers::OnnxModel model = source.model;
  model.digest.clear();  // The segments must be traced, to be interpreted
  const auto session = std::make_shared<Session>(
      compile({std::move(model), source.limits, {}, engine::openDevice("cpu", options.threads)},
              {.device = "cpu"}));
  const auto observe = [&found](const engine::Segment& segment, engine::Executor&,
                                engine::TensorViews inputs, engine::TensorViews) {
    std::vector<ops::Tensor> tensors;
    for (const engine::TensorView& input : inputs) tensors.push_back(borrow(input));
    engine::OverflowFinder(segment.source).observe(tensors, found);
  };
  return [=](const std::vector<Tensor>& sample) {
    Access::stateOf(*session).runForNew<Value>({sample.begin(), sample.end()}, observe);
  };
}

SampleObserver observerOfGraph(const engine::Specialiser& specialiser, engine::Overflows& found) {
  // The passes run once for each graph, which most samples share.
  return [&, segment = engine::Segment(), finder = std::optional<engine::OverflowFinder>()](
             const std::vector<Tensor>& sample) mutable {
    const std::vector<ops::Tensor> inputs = referenceInputs(specialiser, sample);
    engine::HostOperands operands(inputs);
    if (ops::SymbolValues symbols; !finder || !segment.admits(operands, symbols)) {
      segment = specialiser.specialise(operands, {});
      finder.emplace(segment.source);
    }
    finder->observe(inputs, found);
  };
}

std::string describe(const engine::Overflows& found) {
  std::string text = fmt::format(
      "{} nodes stay float32, since the samples take them near or beyond float16's 65504:",
      found.peaks.size());
  for (const auto& [node, peak] : found.peaks) {
    text += fmt::format("\n  {}: {} {:.3g}", node,
                        found.nodes.whole.contains(node) ? "an operand reaches" : "reaches", peak);
  }
  return text;
}

}  // namespace

std::vector<ops::Tensor> referenceInputs(const engine::Specialiser& specialiser,
                                         const std::vector<Tensor>& inputs) {
  const std::vector<Port> ports = toPublic(specialiser.inputs());
  checkCount(inputs.size(), ports, "input");
  std::vector<ops::Tensor> tensors;
  for (const Port& port : ports) {
    const Tensor& input = inputs[tensors.size()];
    checkType(input, port);
    tensors.push_back(hostTensorOf(input));
  }
  if (specialiser.inputs().size() > ports.size()) tensors.push_back(ops::newGenerator());
  return tensors;
}

void forEachSample(const Options& options, const std::string& activity,
                   const std::function<void(const std::vector<Tensor>&)>& visit) {
  const int count = static_cast<int>(options.samples.size());
  for (int done = 0; done < count; ++done) {
    const std::string context = fmt::format("sample {} of {}", done + 1, count);
    try {
      ops::inContext(context, [&] { visit(options.samples[done]); });
    } catch (const Error& error) {
      throw Error(error.kind(), fmt::format("{}: {}", context, error.what()));
    }
    if (options.onProgress) options.onProgress(activity, done + 1, count);
  }
}

void widen(engine::Source& source, const Options& options) {
  engine::WideNodes& wide = source.settings.wide;
  wide.whole.merge(source.model.nodesNamed(options.wideNodes));
  if (source.settings.precision != ops::ElementType::Float16 || options.samples.empty()) return;

  const engine::Specialiser specialiser(source.model, source.limits);
  engine::Overflows found;
  forEachSample(options, "checking ranges",
                specialiser.script()->isOneGraph ? observerOfGraph(specialiser, found)
                                                 : observerOfSegments(source, options, found));
  if (!found.peaks.empty() && source.settings.warn) source.settings.warn(describe(found));
  wide.results.merge(found.nodes.results);
  wide.whole.merge(found.nodes.whole);
}

}  // namespace smalti::detail
