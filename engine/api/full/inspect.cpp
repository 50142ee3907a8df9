// The tools that look at a model without running anything.

#include <algorithm>
#include <set>

#include "codegen/backends/compile.h"
#include "engine/api/full/compiling.h"
#include "engine/compiler/service/make_loader.h"
#include "engine/compiler/service/outline_kernel.h"
#include "engine/compiler/service/weight_packer.h"
#include "engine/runtime/plan/make_plan.h"
#include "importers/onnx/control_flow/analyse_script.h"

namespace smalti {

using namespace detail;

namespace {

ops::Graph importGraph(const engine::Source& source) {
  const importers::OnnxModel& model = source.model;
  const auto script = model.toScript();
  if (!script->isOneGraph)
    ops::unsupported("it runs in segments that depend on its data, so only a run can compile it");
  const auto names = ops::mapped(
      script->inputsByValue, [&](const engine::SlotId slot) { return model.inputs()[slot].name; });
  if (!names.empty()) {
    ops::unsupported("its shapes depend on the values of {}, so only a run can compile it",
                     engine::join(names));
  }
  return model.toGraph(*script, source.limits);
}

ops::SymbolValues symbolsFor(const ops::Graph& graph, const DryRun& dryRun) {
  ops::SymbolValues values;
  for (const ops::Expr& symbol : engine::symbolsOf(graph)) {
    const auto size = dryRun.sizes.find(symbol.name());
    if (size == dryRun.sizes.end()) ops::invalidInput("no size is given for \"{}\"", symbol.name());
    values[symbol.name()] = std::clamp(size->second, symbol.bounds().low, symbol.bounds().high);
  }
  return values;
}

/// The stages of compiling, as far as they go without a device.
struct Lowering {
  Lowering(const std::filesystem::path& path, const Options& options, const DryRun& dryRun)
      : settings(settingsOf(options)),
        target(dryRun.target.empty() ? deviceOf(options)->target()
                                     : codegen::namedTarget(dryRun.target)) {
    if (!options.state.empty())
      ops::unsupported("only a run plans for Options::state: load the model, and call planOf");
    if (!target.isGpu() && options.precision == Precision::TensorFloat32)
      ops::unsupported("precision tf32 needs a GPU, and the target is {}", target.processor);
    if (!target.isGpu() && options.threads > 0) target.processors = options.threads;
    engine::checkSettings(settings, target);
    engine::Source source = sourceOf(path, options);
    target.tensorFloat32 = source.tensorFloat32 && target.isGpu();
    widen(source, options);
    if (target.isGpu()) settings.precision = source.settings.precision;
    ops::Graph graph = importGraph(source);
    symbols = symbolsFor(graph, dryRun);
    limits = engine::bucketOf(engine::symbolsOf(graph), symbols, {.tiesSymbols = !target.isGpu()});
    model = engine::lowerGraph(std::move(graph), target, settings.precision, source.settings.wide,
                               limits);
  }

  engine::WrittenBucket write() const {
    return engine::writeBucket(model, target, limits, settings);
  }

  /// With its weights named, and nothing loaded.
  engine::Bucket bucket() const {
    std::vector<engine::CompiledKernel> written = write().kernels;
    std::vector<engine::CompiledKernel*> kernels;
    for (engine::CompiledKernel& kernel : written) kernels.push_back(&kernel);
    engine::WeightPacker().name(kernels, engine::digestConstants(model.graph));
    return {.fusion = std::make_shared<engine::Fusion>(engine::outlineOf(model)),
            .kernels = {written.begin(), written.end()}};
  }

  engine::Plan plan(const engine::Bucket& bucket) const {
    return engine::makePlan(*bucket.fusion, target, symbols, bucket.blocks(), settings.streams);
  }

  std::string heading(size_t kernel) const {
    return fmt::format("kernel {}: {}", kernel,
                       engine::summaryOf(engine::outlineOf(model.kernels[kernel]), symbols));
  }

  engine::Settings settings;
  codegen::Target target;
  engine::FusedModel model;
  ops::SymbolValues symbols;
  ops::SymbolValues limits;  ///< Of their bucket
};

/// Each distinct program, under a comment that lists the kernels that use it.
std::string printPrograms(const Lowering& lowering, Stage stage) {
  const engine::WrittenBucket bucket = lowering.write();
  const bool isGpu = lowering.target.isGpu();
  const char* comment = stage == Stage::Llvm ? ";" : stage == Stage::Tile || isGpu ? "//" : "#";
  std::map<std::string, size_t> byDigest;
  std::vector<const engine::CompiledKernel*> distinct;
  std::vector<std::string> texts;
  for (const engine::CompiledKernel& kernel : bucket.kernels) {
    const auto [entry, isNew] = byDigest.emplace(kernel.digest, distinct.size());
    if (isNew) {
      distinct.push_back(&kernel);
      texts.emplace_back();
    }
    texts[entry->second] += fmt::format("{} {}\n", comment, lowering.heading(kernel.kernel));
  }
  ops::parallelFor(distinct.size(), [&](size_t i) {
    const codegen::Program& program = distinct[i]->program;
    const auto form =
        stage == Stage::Llvm ? codegen::CodeForm::LlvmIr : codegen::CodeForm::Assembly;
    ops::inContext(distinct[i]->origins, [&] {
      texts[i] += stage == Stage::Tile ? codegen::toString(program)
                                       : codegen::compile(program, lowering.target, form);
    });
  });
  return engine::join(texts, "\n");
}

std::string printKernels(const Lowering& lowering) {
  std::vector<std::string> texts;
  for (const codegen::Kernel& kernel : lowering.model.kernels) {
    texts.push_back(fmt::format("// {}\n{}", lowering.heading(texts.size()), toString(kernel)));
  }
  return engine::join(texts, "\n");
}

std::vector<BufferReport> buffersOf(const engine::Plan& plan) {
  std::map<int, BufferReport> byBuffer;
  for (int position = 0; position < std::ssize(plan.steps); ++position) {
    for (const auto* accessed : {&plan.steps[position].reads, &plan.steps[position].writes}) {
      for (const int used : *accessed) {
        const engine::PlanBuffer& buffer = plan.buffers[used];
        if (!buffer.inArena) continue;
        const BufferReport first{buffer.offset, buffer.bytes, position};
        byBuffer.emplace(used, first).first->second.lastKernel = position;
      }
    }
  }
  std::vector<BufferReport> buffers;
  for (const auto& [used, buffer] : byBuffer) buffers.push_back(buffer);
  return buffers;
}

}  // namespace

PlanReport detail::reportOf(const codegen::Target& target, const engine::Bucket& bucket,
                            const engine::Plan& plan) {
  const engine::Fusion& fusion = *bucket.fusion;
  PlanReport report{.target = target.processor,
                    .sizes = plan.symbols,
                    .buffers = buffersOf(plan),
                    .refusals = fusion.refusals,
                    .streams = plan.streams,
                    .arenaBytes = plan.arenaBytes,
                    .peakLiveBytes = plan.peakLiveBytes,
                    .weightBytes = engine::weightBytesOf(bucket)};
  std::vector<std::vector<int>> writers(plan.buffers.size());
  for (const engine::Step& step : plan.steps) {
    std::set<int> reads;
    for (const int buffer : step.reads)
      reads.insert(writers[buffer].begin(), writers[buffer].end());
    for (const int buffer : step.writes)
      writers[buffer].push_back(static_cast<int>(report.kernels.size()));
    const engine::KernelOutline& kernel = fusion.kernels[step.kernel];
    const engine::KernelCost cost = engine::costOf(kernel, plan.symbols);
    report.kernels.push_back({.program = bucket.kernels[step.kernel].linkage.name,
                              .summary = engine::summaryOf(kernel, plan.symbols),
                              .nodes = kernel.origins,
                              .blocks = step.blocks,
                              .stream = step.stream,
                              .after = step.after,
                              .reads = {reads.begin(), reads.end()},
                              .operations = cost.operations,
                              .bytes = cost.bytes});
  }
  return report;
}

ModelInfo readModelInfo(const std::filesystem::path& path, const Options& options) try {
  const ops::ThreadLimit limit(options.threads);
  const engine::Source source = engine::glanceAtSource(path, limitsOf(options));
  const importers::OnnxModel& model = source.model;
  ModelInfo info{.unsupported = model.unsupportedNodes(), .metadata = toPublic(model.metadata())};
  // A port that cannot be described is in that list, and must not hide the rest of it.
  if (model.hasUnsupportedPorts()) return info;
  info.inputs = toPublic(engine::limitedInputs(model, source.limits));
  info.outputs = toPublic(model.outputs());
  if (!info.unsupported.empty()) return info;
  const engine::Specialiser specialiser(model, source.limits);
  info.plannedByRuns =
      !specialiser.script()->isOneGraph || !specialiser.script()->inputsByValue.empty();
  if (const std::optional<ops::Graph> graph = specialiser.generalGraph()) {
    info.outputs = toPublic(engine::declarationsOf(*graph, graph->outputs));
  }
  return info;
} catch (...) {
  rethrowPublicly(path);
}

std::vector<std::string> inputsThatSteer(const std::filesystem::path& path) try {
  const importers::OnnxModel model = engine::glanceAtSource(path, {}).model;
  const std::vector<bool> steers = importers::slotsThatSteer(*model.toScript());
  std::vector<std::string> names;
  for (size_t slot = 0; const importers::Declaration& input : model.inputs()) {
    if (steers[slot++] && !input.isGenerator()) names.push_back(input.name);
  }
  return names;
} catch (...) {
  rethrowPublicly(path);
}

PlanReport planModel(const std::filesystem::path& path, const Options& options,
                     const DryRun& dryRun) try {
  const ops::ThreadLimit limit(options.threads);
  const Lowering lowering(path, options, dryRun);
  const engine::Bucket bucket = lowering.bucket();
  return reportOf(lowering.target, bucket, lowering.plan(bucket));
} catch (...) {
  rethrowPublicly(path);
}

std::string printModel(const std::filesystem::path& path, const Options& options,
                       const DryRun& dryRun, Stage stage) try {
  const ops::ThreadLimit limit(options.threads);
  if (stage == Stage::Imported)
    return ops::toString(importGraph(engine::openSource(path, {limitsOf(options)})));
  const Lowering lowering(path, options, dryRun);
  switch (stage) {
    case Stage::Graph: return ops::toString(lowering.model.graph);
    case Stage::Kernels: return printKernels(lowering);
    case Stage::Plan: return engine::toString(lowering.plan(lowering.bucket()));
    default: return printPrograms(lowering, stage);
  }
} catch (...) {
  rethrowPublicly(path);
}

}  // namespace smalti
