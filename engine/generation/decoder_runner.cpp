#include "engine/generation/decoder_runner.h"

#include "engine/compiler/paging/paged_decoder.h"
#include "engine/compiler/service/graph_compiler.h"
#include "engine/compiler/service/make_loader.h"
#include "engine/generation/checks.h"
#include "engine/generation/tied_weights.h"
#include "engine/runtime/loading/encoding.h"

namespace smalti::internal::engine {
namespace {

enum Part : uint8_t { Trunk, Head, Sampler };

/// What a store holds of a decoder, beside its graphs' buckets.
struct DecoderRecord {
  int64_t contextLength;
  int64_t vocabulary;
  std::vector<GraphRecord> graphs;  ///< By Part
};

struct LoweredDecoder {
  DecoderRecord record;
  std::vector<std::shared_ptr<GraphCompiler>> compilers;
};

int64_t mostSequencesOf(const GeneratorOptions& limits) {
  return std::min(limits.maxSequences, limits.maxStepTokens);
}

LoweredDecoder lowerDecoder(importers::OnnxModel model, GeneratorOptions limits,
                            const std::shared_ptr<Loader>& loader) {
  const Arithmetic arithmetic{.mmaUnits = loader->target.isGpu(),
                              .precision = loader->settings.precision,
                              .wide = loader->settings.wide};
  OneToken step = traceOneToken(std::exchange(model, {}), limits.contextLength);
  limits = settled(limits, step.contextLength());
  const PagingLimits paging{limits.pageTokens, limits.cacheTokens / limits.pageTokens,
                            mostSequencesOf(limits), limits.maxStepTokens, limits.fp8Cache};
  PagedDecoder decoder = pageDecoder(std::move(step), paging, arithmetic);
  shareTiedCodes(decoder.trunk, decoder.head, loader->target);

  const Value& logits = decoder.head[decoder.head.outputs[0].value];
  LoweredDecoder lowered{{limits.contextLength, logits.shape[1].bounds().high}};
  std::vector<Graph> graphs = samplerGraphs(
      logits.type, {lowered.record.vocabulary, paging.sequences, limits.contextLength});
  graphs.insert(graphs.begin(), Sampler, {});
  graphs[Trunk] = std::move(decoder.trunk);
  graphs[Head] = std::move(decoder.head);
  for (Graph& graph : graphs) {
    auto [record, compiler] =
        lowerForLoading(std::exchange(graph, {}), DeviceGraphs::useOn(loader->target), loader);
    lowered.record.graphs.push_back(std::move(record));
    lowered.compilers.push_back(std::move(compiler));
  }
  return lowered;
}

}  // namespace

DecoderRunner::DecoderRunner(importers::OnnxModel model, std::shared_ptr<const Device> device,
                             Settings settings, const GeneratorOptions& limits)
    : device_(std::move(device)) {
  checkLimits(limits);
  const auto loader = makeLoader(device_, std::move(settings), model.digest);
  GeneratorOptions compiled = limits;  // Without what only the scheduler reads
  compiled.maxWaiting = 0;
  compiled.prefixCaching = true;
  const std::string key = loader->modelKeyOf(model.digest, "decoder" + encode(compiled));
  const auto lowered = std::make_shared<Lazy<LoweredDecoder>>(
      [model = std::exchange(model, {}), limits, loader]() mutable {
        return lowerDecoder(std::exchange(model, {}), limits, loader);
      });
  const auto stored = loader->findRecord(key);
  const DecoderRecord record =
      stored ? decode<DecoderRecord>(stored->text()) : lowered->get().record;
  if (!stored) loader->keepRecord(key, encode(record));

  limits_ = settled(limits, record.contextLength);
  sizes_ = {record.vocabulary, mostSequencesOf(limits_), limits_.contextLength};
  std::vector<std::shared_ptr<const LoadedGraph>> graphs;
  for (size_t part = 0; part < record.graphs.size(); ++part) {
    LoadedGraph::Origin origin{key.empty() ? "" : fmt::format("part {} {}", part, key),
                               [lowered, part] { return lowered->get().compilers[part]; }, !stored};
    graphs.push_back(std::make_shared<LoadedGraph>(record.graphs[part], std::move(origin), loader));
  }
  graphs_ = std::make_unique<DeviceGraphs>(graphs, *loader);
}

void DecoderRunner::launch(const Batch& batch) {
  const auto upload = [&](const char* port, std::span<const int32_t> integers) {
    graphs_->upload(port, std::as_bytes(integers));
  };
  graphs_->step([&] {
    upload(paged::tokens, batch.tokens);
    upload(paged::positions, batch.positions);
    upload(paged::tables, batch.tables);
    upload(paged::pages, batch.pages);
    graphs_->launch(Trunk, std::ssize(batch.tokens));
    if (batch.wanted.empty()) return;
    upload(paged::wanted, batch.wanted);
    graphs_->launch(Head, std::ssize(batch.wanted));
    launchSampler(*graphs_, Sampler, sizes_, batch.rows);
  });
}

std::vector<Sampled> DecoderRunner::await(const Batch& batch) {
  graphs_->await();
  return readSampled(*graphs_, batch.rows);
}

}  // namespace smalti::internal::engine
