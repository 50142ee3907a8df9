#include "engine/generation/decoder_runner.h"

#include "engine/compiler/paging/paged_decoder.h"
#include "engine/generation/checks.h"
#include "engine/generation/tied_weights.h"

namespace smalti::internal::engine {
namespace {

enum Part : uint8_t { Trunk, Head, Sampler };

}  // namespace

DecoderRunner::DecoderRunner(importers::OnnxModel model, std::shared_ptr<const Device> device,
                             Settings settings, const GeneratorOptions& limits)
    : device_(std::move(device)) {
  checkLimits(limits);
  const Arithmetic arithmetic{.mmaUnits = device_->target().isGpu(),
                              .precision = settings.precision,
                              .wide = settings.wide};
  const auto service = std::make_shared<CompileService>(device_, std::move(settings));
  OneToken step = traceOneToken(std::exchange(model, {}), limits.contextLength);
  limits_ = settled(limits, step.contextLength());
  const PagingLimits paging{limits_.pageTokens, limits_.cacheTokens / limits_.pageTokens,
                            std::min(limits_.maxSequences, limits_.maxStepTokens),
                            limits_.maxStepTokens, limits_.fp8Cache};
  PagedDecoder decoder = pageDecoder(std::move(step), paging, arithmetic);
  shareTiedCodes(decoder.trunk, decoder.head, device_->target());

  const Value& logits = decoder.head[decoder.head.outputs[0].value];
  sizes_ = {logits.shape[1].bounds().high, paging.sequences, limits_.contextLength};
  std::vector<Graph> graphs = samplerGraphs(logits.type, sizes_);
  graphs.insert(graphs.begin(), Sampler, {});
  graphs[Trunk] = std::move(decoder.trunk);
  graphs[Head] = std::move(decoder.head);
  graphs_ = std::make_unique<DeviceGraphs>(std::move(graphs), service);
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
