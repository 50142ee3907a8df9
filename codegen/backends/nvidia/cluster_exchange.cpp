// What the blocks of a cluster send each other, through distributed shared memory.

#include <algorithm>
#include <utility>

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/backends/nvidia/hopper.h"
#include "codegen/backends/nvidia/ptx.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

using ir::Value;

constexpr int packetBytes = 16;

/// Four words into another block's shared memory, counted on its barrier.
void sendToBlock(ir::Function& f, Value address, const ir::Values& words, Value barrier,
                 Value predicate) {
  ir::Values operands = {address};
  for (const Value value : words) operands.push_back(f.bitcast(value, address.type()));
  operands.push_back(barrier);
  Ptx(f).issue(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [$0], {$1, $2, $3, $4}, "
      "[$5]",
      operands, predicate);
}

}  // namespace

void lowerClusterSum(Thread& thread, const SumAcrossCluster& sum) {
  ir::Function& f = thread.f;
  Ptx ptx(f);
  const Distribution& distribution = thread.plan.distribution;
  const int blocks = thread.program.config.cluster;
  const int64_t threads = lengthOf(distribution.thread);
  const int64_t rowLength = distribution.countOf({sum.share.operand(1)});
  const int64_t shared = distribution.countOf(sum.share.operands());
  const int64_t count = wordsSentBy(sum, distribution);
  SMALTI_CHECK(bytesOf(sum.whole.type()) == 4);

  const ir::Values whole = thread.read(sum.whole);
  // After its share, every block is sent the same words.
  ir::Values common;
  for (const Expr& tile : sum.totals)
    std::ranges::copy(thread.read(tile), std::back_inserter(common));
  common.resize(count - shared, ir::zero(whole[0].type()));
  const auto shareOf = [&](int rank, int64_t element) {
    if (element >= shared) return common[element - shared];
    if (sum.share == sum.whole) return whole[element];
    return whole[(element / rowLength * blocks + rank) * rowLength + element % rowLength];
  };
  // The inbox holds [how many ranks back the sender is - 1][packet][thread].
  const int64_t senderBytes = count / packetWords * threads * packetBytes;
  const Value self = thread.indexInConsumer();
  const Value inbox = f.add(thread.sharedAddress(thread.plan.clusterInbox),
                            f.multiply(self, thread.word(packetBytes)));
  const Value barrier = thread.sharedAddress(thread.plan.clusterBarrier);
  ptx.arriveExpecting(barrier, (blocks - 1) * senderBytes, f.equal(self, thread.word(0)));

  ir::Values totals(count);
  for (int rank = 0; rank < blocks; ++rank) {
    const Value isOwn = f.equal(thread.rank, thread.word(rank));
    const Value slot =
        f.remainder(f.subtract(thread.word(rank + blocks - 1), thread.rank), thread.word(blocks));
    const Value remote = f.add(ptx.addressInBlock(inbox, thread.word(rank)),
                               f.multiply(slot, thread.word(senderBytes)));
    for (int64_t first = 0; first < count; first += packetWords) {
      ir::Values packet;
      for (int64_t element = first; element < first + packetWords; ++element) {
        const Value value = packet.emplace_back(shareOf(rank, element));
        totals[element] = rank == 0 ? value : f.select(isOwn, value, totals[element]);
      }
      sendToBlock(f, f.add(remote, thread.word(first / packetWords * threads * packetBytes)),
                  packet, ptx.addressInBlock(barrier, thread.word(rank)), f.bitNot(isOwn));
    }
  }

  ptx.waitForPhase(barrier, thread.word(0), true);
  for (int slot = 0; slot + 1 < blocks; ++slot) {
    for (int64_t first = 0; first < count; first += packetWords) {
      const int64_t offset = slot * senderBytes + first / packetWords * threads * packetBytes;
      const Value packet = f.load(whole[0].type().withLanes(packetWords),
                                  f.advance(thread.sharedPointer(inbox), offset), packetBytes);
      for (int lane = 0; lane < packetWords; ++lane) {
        totals[first + lane] = f.add(totals[first + lane], f.extract(packet, lane));
      }
    }
  }
  auto next = totals.begin();
  const auto receive = [&](const Expr& tile) {
    const auto first = std::exchange(next, next + distribution.countOf(tile.operands()));
    thread.write(tile, {first, next});
  };
  receive(sum.share);
  std::ranges::for_each(sum.totals, receive);
}

void lowerClusterGather(Thread& thread, const GatherAcrossCluster& gather, Value barrier,
                        Value parity) {
  ir::Function& f = thread.f;
  Ptx ptx(f);
  const Expr &self = thread.plan.distribution.thread, &rank = thread.program.rank;
  const int blocks = thread.program.config.cluster;
  const int run = packetBytes / bytesOf(thread.memories[gather.buffer].type);
  SMALTI_CHECK(gather.elements % run == 0 && knownMultiple(gather.first) % run == 0);
  const int64_t packets = gather.elements / run, all = packets * (blocks - 1);
  const Value counter = f.add(thread.sharedAddress(thread.plan.gatherBarriers),
                              f.multiply(barrier, thread.word(barrierBytes)));
  ptx.arriveExpecting(counter, all * packetBytes, evaluate(thread, equal(self, 0)));

  struct Packet {
    Expr number;
    Value address, words;
  };
  std::vector<Packet> held;
  for (int64_t first = 0; first < all; first += lengthOf(self)) {
    const Expr number = first + self;
    const auto [base, offset] = sharedAddressOf(
        thread, gather.buffer, gather.first + rank * gather.elements + number % packets * run);
    const Value address = f.add(base, thread.word(offset));
    held.push_back({number, address,
                    f.load(address.type().withLanes(packetWords), thread.sharedPointer(address),
                           packetBytes)});
  }
  for (const auto& [number, address, words] : held) {
    const Value peer =
        f.convert(evaluate(thread, (rank + 1 + number / packets) % blocks), address.type());
    sendToBlock(f, ptx.addressInBlock(address, peer), f.lanesOf(words),
                ptx.addressInBlock(counter, peer), evaluate(thread, number < all));
  }
  ptx.waitForPhase(counter, parity, true);
}

}  // namespace smalti::internal::codegen
