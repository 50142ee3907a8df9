#pragma once

// Who runs in each step. It is plain data, and knows of no device and no thread.
//
// Requests are served in the order of their arrival. A step first continues the running sequences,
// and then fills what is left of its tokens with waiting ones; a prompt that does not fit goes on
// in the next. When a sequence needs a page and none is free, the youngest is preempted: it loses
// its pages, returns to the head of the queue, and later computes again what no cached prefix
// holds. That is wasteful, so a request also waits while the running ones are expected to need its
// pages.
//
// One step may be scheduled before the last is complete, and then names the tokens that it has not
// seen by their rows. If such a token turns out to stop its sequence, the extra one is dropped.

#include <deque>
#include <map>
#include <utility>

#include "engine/generation/batch.h"
#include "engine/generation/page_pool.h"

namespace smalti::internal::engine {

class Scheduler {
 public:
  /// No limit is left at zero for a default, and the pages hold a whole context.
  explicit Scheduler(const GeneratorOptions& limits);

  /// The request is valid, and has a seed.
  RequestId add(GenerationRequest request);
  void setMask(RequestId request, std::vector<uint32_t> mask);
  /// Ends a request, unless it has ended.
  void cancel(RequestId request);
  void cancelAll();
  /// Null if it has ended.
  const GenerationRequest* find(RequestId request) const;

  /// The next step, which is empty if nothing can run. At most one earlier step is incomplete.
  Batch schedule();
  /// Each step gets one of these two, in order.
  void complete(const Batch& batch, std::vector<Sampled> results);
  void fail(const Batch& batch, const std::string& error);

  bool hasEvents() const { return !events_.empty(); }
  std::vector<TokenEvent> takeEvents() { return std::exchange(events_, {}); }
  GeneratorStatistics statistics() const;

 private:
  struct Sequence {
    RequestId id;
    GenerationRequest request;  ///< Its prompt has moved to `tokens`
    std::vector<int32_t> tokens;
    int64_t promptLength;
    int64_t mostLength;
    std::map<int32_t, int32_t> seen;  ///< As in SamplerRow
    std::vector<uint32_t> mask;
    bool hasRun = false;

    PageTable table;
    int64_t scheduled = 0;  ///< The tokens whose keys and values are, or will be, in its pages
    int unread = 0;         ///< The tokens that incomplete steps are choosing for it
    int lastRow = 0;        ///< Of the last of those

    int64_t length() const { return std::ssize(tokens) + unread; }
  };

  /// How many of its tokens could join the batch.
  int64_t readyTokens(const Sequence& sequence, const Batch& batch) const;
  void continueRunning(Batch& batch);
  /// How many more tokens it is likely to generate.
  int64_t expectedTokens(const Sequence& sequence) const;
  /// Whether the pages are likely to last while the running sequences and `next` grow and end.
  bool hasRoomToGrow(const Sequence& next) const;
  void admitWaiting(Batch& batch);
  void preemptYoungest();
  void append(Sequence& sequence, int64_t count, Batch& batch) const;
  void accept(Sequence& sequence, Sampled sampled);
  /// `event` has its reason.
  void finish(TokenEvent event);

  GeneratorOptions limits_;
  PagePool pool_;
  std::map<RequestId, Sequence> sequences_;
  std::deque<Sequence*> running_, waiting_;  ///< Both the oldest first
  std::vector<TokenEvent> events_;
  GeneratorStatistics totals_;
  uint64_t lastId_ = 0;
  double typicalOutput_ = 0;  ///< A moving average of the tokens that requests generated
};

}  // namespace smalti::internal::engine
