#pragma once

// The lowerings of what Hopper added: TMA, wgmma and clusters.

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// Run by every thread, before anything else. It also covers the cluster's barriers.
void initialiseBarriers(Thread& thread);

/// The whole life of the producer warps. Their tensor maps are the function's last parameters.
void lowerProducers(Thread& thread);

/// The consumer's side of their pipelines.
std::unique_ptr<CopyLowering> createTmaCopies(Thread& thread, std::span<PipelineState> states);

/// Issues each Dot as one group of wgmma instructions.
std::unique_ptr<MmaLowering> createWgmma(Thread& thread);

/// Each thread sends the shares of the other blocks to its twin there, through distributed shared
/// memory, and adds what its twins sent it, in a fixed order.
void lowerClusterSum(Thread& thread, const SumAcrossCluster& sum);

/// The threads send their block's share to the same place in each other block, and then wait for
/// the bytes of all the others' shares. That needs no fence, so it waits for no global store.
void lowerClusterGather(Thread& thread, const GatherAcrossCluster& gather, ir::Value barrier,
                        ir::Value parity);

}  // namespace smalti::internal::codegen
