#include <numeric>

#include "codegen/backends/gpu/thread.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {

void lowerSumInBlock(Thread& thread, const SumAcrossCluster& sum) {
  using ir::Value;
  SMALTI_CHECK(sum.totals.empty() && sum.share != sum.whole);
  ir::Function& f = thread.f;
  const BlockPlan& plan = thread.plan;
  const Distribution& distribution = plan.distribution;
  const int64_t threads = lengthOf(distribution.thread);
  const int64_t rowLength = distribution.countOf({sum.share.operand(1)});
  const int64_t count = distribution.countOf(sum.share.operands());
  const int bytes = bytesOf(sum.whole.type());
  const int packet = static_cast<int>(std::gcd(count, bufferAlignment / bytes));
  const int packetBytes = packet * bytes;

  // A rank's inbox holds [the rank whose share it is][packet][thread].
  const int64_t shareBytes = count * threads * bytes;
  const Value self = thread.indexInConsumer();
  const Value own =
      f.add(thread.sharedAddress(plan.clusterInbox), f.multiply(self, thread.word(packetBytes)));
  const ir::Values whole = thread.read(sum.whole);
  for (int rank = 0; rank < plan.ranks; ++rank) {
    for (int64_t first = 0; first < count; first += packet) {
      ir::Values values;
      for (int64_t element = first; element < first + packet; ++element) {
        values.push_back(
            whole[(element / rowLength * plan.ranks + rank) * rowLength + element % rowLength]);
      }
      f.store(f.gather(values),
              f.advance(thread.sharedPointer(own), rank * shareBytes + first * threads * bytes),
              packetBytes);
    }
  }
  thread.vendor->barrier(thread.word(0), plan.warps * thread.target.warpThreads);

  const Value share = thread.sharedPointer(
      f.add(own, f.multiply(thread.rank, thread.word(shareBytes - plan.rankBytes))));
  ir::Values totals;
  for (int64_t first = 0; first < count; first += packet) {
    Value total;
    for (int rank = 0; rank < plan.ranks; ++rank) {
      const Value part =
          f.load(whole[0].type().withLanes(packet),
                 f.advance(share, rank * plan.rankBytes + first * threads * bytes), packetBytes);
      total = rank == 0 ? part : f.add(total, part);
    }
    for (const Value lane : f.lanesOf(total)) totals.push_back(lane);
  }
  thread.write(sum.share, totals);
}

}  // namespace smalti::internal::codegen
