#include "smalti/compare.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/api/full/trials.h"
#include "engine/tools/error_growth.h"
#include "engine/tools/error_tally.h"

namespace smalti {

using namespace detail;

namespace {

using Sample = std::vector<Tensor>;

bool isFloat(ElementType type) {
  return type != ElementType::String && ops::isFloat(toEngine(type));
}

void checkCounts(const std::vector<Port>& first, const std::vector<Port>& second,
                 std::string_view role) {
  if (first.size() == second.size()) return;
  ops::invalidInput("the two models differ in their number of {}s: {} and {}", role, first.size(),
                    second.size());
}

/// For each of `ports`, the position of its partner among `others`.
std::vector<size_t> partnersOf(const std::vector<Port>& ports, const std::vector<Port>& others,
                               std::string_view role) {
  std::vector<size_t> partners;
  for (const Port& port : ports)
    partners.push_back(std::ranges::find(others, port.name, &Port::name) - others.begin());
  if (std::ranges::count(partners, others.size()) > 0)
    std::iota(partners.begin(), partners.end(), 0);
  for (size_t i = 0; i < ports.size(); ++i) {
    const Port &port = ports[i], &other = others[partners[i]];
    if (port.sequence || other.sequence)
      ops::unsupported("a comparison needs tensors, and {} \"{}\" is a sequence", role, port.name);
    if ((port.type == ElementType::String) != (other.type == ElementType::String))
      ops::invalidInput("{} \"{}\" holds strings in only one of the models", role, port.name);
  }
  return partners;
}

Tensor asType(const Tensor& tensor, ElementType type) {
  if (tensor.type() == type || !isFloat(tensor.type()) || !isFloat(type))
    return tensor.convert(type);
  Tensor rounded(type, tensor.shape());
  for (int64_t i = 0, count = tensor.elements(); i < count; ++i) rounded.set(i, tensor.at(i));
  return rounded;
}

/// How many scores a row has, or zero if the tensor does not look like rows of scores.
int64_t classesOf(Shape shape) {
  while (shape.size() > 2 && shape.back() == 1) shape.pop_back();
  return !shape.empty() && shape.size() <= 3 && shape.back() > 1 ? shape.back() : 0;
}

/// The first of a row's greatest elements, or -1 if one is NaN.
int64_t topClassOf(const ops::Tensor& scores, int64_t row, int64_t classes) {
  int64_t top = 0;
  double greatest = -INFINITY;
  for (int64_t k = 0; k < classes; ++k) {
    const double score = scores.realAt(row * classes + k);
    if (std::isnan(score)) return -1;
    if (score > greatest) std::tie(top, greatest) = std::pair(k, score);
  }
  return top;
}

/// Adds one sample's cases to `agreement`, and describes the first that differs, if any does.
std::string countAgreement(const Tensor& actual, const Tensor& expected, Agreement& agreement) {
  const bool isScores = isFloat(expected.type());
  const int64_t width = isScores ? classesOf(expected.shape()) : 1;
  const int64_t cases = width == 0 ? 0 : expected.elements() / width;
  agreement.total += cases;
  if (actual.shape() != expected.shape()) {
    return fmt::format("the shape {} became {}", engine::listOf(expected.shape()),
                       engine::listOf(actual.shape()));
  }
  const auto answerOf = [&](const Tensor& tensor, int64_t k) {
    if (tensor.type() == ElementType::String) return fmt::format("\"{}\"", tensor.strings()[k]);
    const ops::Tensor& numbers = hostTensorOf(tensor);
    if (!isScores) {
      return isFloat(tensor.type()) ? fmt::format("{}", numbers.realAt(k))
                                    : std::to_string(numbers.integerAt(k));
    }
    const int64_t top = topClassOf(numbers, k, width);
    return top < 0 ? std::string("NaN") : fmt::format("class {}", top);
  };
  std::string change;
  for (int64_t k = 0; k < cases; ++k) {
    const std::string before = answerOf(expected, k), after = answerOf(actual, k);
    if (before == after) {
      ++agreement.same;
    } else if (change.empty()) {
      change = fmt::format("{} became {}", before, after);
    }
  }
  return change;
}

/// With the types and the device of `source`, and none of a saved engine's code. Fixed shapes
/// compile soonest.
engine::RunVariant runnerOn(const Sample& sample, engine::Source source) {
  source.settings.archive = nullptr;
  source.settings.archiveDigest.clear();
  for (size_t i = 0; const Port& port : toPublic(source.model.inputs())) {
    std::vector<ops::Bounds>& limits = source.limits.shapes[port.name] = {};
    for (const int64_t size : sample.at(i++).shape()) limits.push_back({size, size});
  }
  return [=](const importers::OnnxModel& variant, const std::vector<ops::Tensor>& further) {
    Sample inputs = sample;
    for (const ops::Tensor& tensor : further) inputs.push_back(Access::wrap(tensor));
    Session session(compileForSamples({variant, source.limits, source.settings, source.device}));
    return ops::mapped(session.run(inputs), [](const Tensor& it) { return hostTensorOf(it); });
  };
}

}  // namespace

struct __attribute__((visibility("hidden"))) ModelComparison::State {
  struct Side {
    Side(const std::filesystem::path& path, const Options& options)
        : path(path), options(options), model(Model::load(path, options)), session(*model) {
      if (options.device == "auto") this->options.device = model->device();
    }

    engine::Source source() const {
      engine::Source source = sourceOf(path, options, deviceOf(options));
      widen(source, options);
      return source;
    }

    void unload() {
      session.reset();
      model.reset();
    }

    std::filesystem::path path;
    Options options;
    std::optional<Model> model;
    std::optional<Session> session;
  };

  /// A sample, as each model takes it.
  struct Kept {
    double error = 0;
    Sample forOriginal, forChanged;
  };

  State(const std::filesystem::path& first, const std::filesystem::path& second,
        const Options& options)
      : original(first, exactly(options)), changed(second, options) {}

  std::vector<NodeError> measureNodes();

  Side original, changed;
  std::vector<size_t> inputs;   ///< For each of the changed model's, the original's
  std::vector<size_t> outputs;  ///< For each of the original's, the changed model's
  std::vector<engine::ErrorTally> tallies;
  Kept worst;
  ComparisonReport report;
};

std::vector<NodeError> ModelComparison::State::measureNodes() {
  if (!original.model->states().empty() || !changed.model->states().empty())
    ops::unsupported("a sample cannot be run again without the states that it met");
  const ops::ThreadLimit limit(original.options.threads);
  original.unload();
  changed.unload();
  const engine::Source first = original.source(), second = changed.source();
  std::vector<NodeError> nodes;
  for (const auto& [node, added, before, after] :
       engine::findErrorGrowth(first.model, runnerOn(worst.forOriginal, first), second.model,
                               runnerOn(worst.forChanged, second)))
    nodes.push_back({node, added, before, after});
  if (nodes.empty())
    ops::unsupported("no value that both models name differs when it is made an output");
  return nodes;
}

ModelComparison::ModelComparison(const std::filesystem::path& original,
                                 const std::filesystem::path& changed, const Options& options) try
    : state_(std::make_unique<State>(original, changed, options)) {
  const Model &first = *state_->original.model, &second = *state_->changed.model;
  checkCounts(first.inputs(), second.inputs(), "input");
  checkCounts(first.outputs(), second.outputs(), "output");
  state_->inputs = partnersOf(second.inputs(), first.inputs(), "input");
  state_->outputs = partnersOf(first.outputs(), second.outputs(), "output");
  state_->tallies.resize(first.outputs().size());
  for (const Port& port : first.outputs()) state_->report.outputs.push_back({port.name, port.type});
} catch (...) {
  rethrowPublicly(changed);
}

ModelComparison::ModelComparison(ModelComparison&&) noexcept = default;
ModelComparison::~ModelComparison() = default;

const Model& ModelComparison::original() const { return *state_->original.model; }
const Model& ModelComparison::changed() const { return *state_->changed.model; }

void ModelComparison::add(const std::string& name, const std::vector<Tensor>& inputs) try {
  State& state = *state_;
  const Sample expected = state.original.session->run(inputs);
  Sample converted;
  for (const Port& port : changed().inputs())
    converted.push_back(asType(inputs[state.inputs[converted.size()]], port.type));
  const Sample actual = state.changed.session->run(converted);

  SampleComparison& sample = state.report.samples.emplace_back(SampleComparison{name});
  for (size_t k = 0; k < expected.size(); ++k) {
    const Tensor& got = actual[state.outputs[k]];
    const std::string change = countAgreement(got, expected[k], state.report.outputs[k].agreement);
    if (sample.change.empty()) sample.change = change;
    if (got.type() == ElementType::String) continue;
    const double error = state.tallies[k].add(hostTensorOf(got), hostTensorOf(expected[k]));
    sample.relativeError = std::max(sample.relativeError, error);
  }
  if (sample.relativeError > state.worst.error)
    state.worst = {sample.relativeError, inputs, converted};
} catch (...) {
  rethrowPublicly();
}

ComparisonReport ModelComparison::finish(bool withNodes) && try {
  const std::unique_ptr<State> state = std::move(state_);
  ComparisonReport report = std::move(state->report);
  std::ranges::stable_sort(report.samples, std::greater(), &SampleComparison::relativeError);
  for (size_t k = 0; OutputComparison& output : report.outputs) {
    const engine::ErrorTally& tally = state->tallies[k++];
    if (output.type != ElementType::String)
      output.error = {output.name, tally.relativeError(), tally.lowestCosine()};
  }
  if (withNodes && state->worst.error > 0)
    report.whyNoNodes = failureOf([&] { report.nodes = state->measureNodes(); });
  return report;
} catch (...) {
  rethrowPublicly();
}

std::vector<OutputError> compareModels(const std::filesystem::path& original,
                                       const std::filesystem::path& changed,
                                       const Options& options) try {
  ModelComparison comparison(original, changed, options);
  forEachSample(options, "comparing", [&](const Sample& sample) { comparison.add("", sample); });
  std::vector<OutputError> errors;
  const ComparisonReport report = std::move(comparison).finish(/*withNodes=*/false);
  for (const OutputComparison& output : report.outputs) {
    if (output.error && !options.samples.empty()) errors.push_back(*output.error);
  }
  return errors;
} catch (...) {
  rethrowPublicly(changed);
}

}  // namespace smalti
