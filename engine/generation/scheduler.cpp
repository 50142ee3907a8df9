#include "engine/generation/scheduler.h"

#include <algorithm>
#include <cmath>

namespace smalti::internal::engine {
namespace {

bool hasPenalties(const Sampling& it) {
  return it.repetitionPenalty != 1 || it.presencePenalty != 0 || it.frequencyPenalty != 0;
}

/// A function of the seed and the count alone, so that no other request, and no preemption, changes
/// it. This is SplitMix64's mixer.
float drawFor(uint64_t seed, int64_t generated) {
  const auto mixed = [](uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  };
  return static_cast<float>(mixed(mixed(seed) + (generated + 1) * 0x9e3779b97f4a7c15) >> 41) *
         0x1p-23F;
}

}  // namespace

Scheduler::Scheduler(const GeneratorOptions& limits)
    : limits_(limits), pool_(limits.cacheTokens / limits.pageTokens, limits.pageTokens) {}

RequestId Scheduler::add(GenerationRequest request) {
  const RequestId id{++lastId_};
  Sequence& sequence = sequences_[id];
  sequence.id = id;
  sequence.tokens = std::exchange(request.prompt, {});
  sequence.promptLength = std::ssize(sequence.tokens);
  sequence.mostLength = sequence.promptLength +
                        std::min(request.maxTokens, limits_.contextLength - sequence.promptLength);
  if (hasPenalties(request.sampling)) {
    for (const int32_t token : sequence.tokens) sequence.seen[token] = 0;
  }
  std::ranges::sort(request.stopTokens);
  sequence.request = std::move(request);
  waiting_.push_back(&sequence);
  return id;
}

const GenerationRequest* Scheduler::find(RequestId request) const {
  const auto found = sequences_.find(request);
  return found == sequences_.end() ? nullptr : &found->second.request;
}

void Scheduler::setMask(RequestId request, std::vector<uint32_t> mask) {
  if (sequences_.contains(request)) sequences_.at(request).mask = std::move(mask);
}

void Scheduler::cancel(RequestId request) {
  if (sequences_.contains(request)) finish({.request = request, .finish = FinishReason::Cancelled});
}

void Scheduler::cancelAll() {
  while (!sequences_.empty()) cancel(sequences_.begin()->first);
}

void Scheduler::finish(TokenEvent event) {
  Sequence& sequence = sequences_.at(event.request);
  constexpr double weight = 1.0 / 64;
  typicalOutput_ += (std::ssize(sequence.tokens) - sequence.promptLength - typicalOutput_) * weight;
  pool_.release(sequence.table);
  std::erase(running_, &sequence);
  std::erase(waiting_, &sequence);
  sequences_.erase(event.request);
  events_.push_back(std::move(event));
}

// Scheduling

Batch Scheduler::schedule() {
  Batch batch;
  const int64_t preemptions = totals_.preemptions;
  continueRunning(batch);
  if (totals_.preemptions == preemptions) admitWaiting(batch);
  totals_.steps += batch.empty() ? 0 : 1;
  return batch;
}

int64_t Scheduler::readyTokens(const Sequence& sequence, const Batch& batch) const {
  if (sequence.length() == sequence.mostLength) return 0;
  const bool awaitsMask = sequence.request.masked && (sequence.mask.empty() || sequence.unread > 0);
  return std::min(sequence.length() - (awaitsMask ? 1 : 0) - sequence.scheduled,
                  limits_.maxStepTokens - std::ssize(batch.tokens));
}

void Scheduler::continueRunning(Batch& batch) {
  for (size_t turn = 0; turn < running_.size(); ++turn) {
    Sequence& sequence = *running_[turn];
    const int64_t count = readyTokens(sequence, batch);
    if (count == 0) continue;
    while (turn < running_.size() && !pool_.extend(sequence.table, sequence.scheduled + count))
      preemptYoungest();
    if (turn < running_.size()) append(sequence, count, batch);
  }
}

void Scheduler::preemptYoungest() {
  Sequence& sequence = *running_.back();
  running_.pop_back();
  pool_.release(sequence.table);
  sequence.scheduled = 0;
  waiting_.push_front(&sequence);
  ++totals_.preemptions;
}

int64_t Scheduler::expectedTokens(const Sequence& sequence) const {
  const GenerationRequest& request = sequence.request;
  const bool isKnown = request.stopTokens.empty() &&
                       sequence.mostLength - sequence.promptLength == request.maxTokens;
  const int64_t typical = sequence.promptLength + std::llround(typicalOutput_);
  return std::clamp(isKnown ? sequence.mostLength : typical, sequence.length(),
                    sequence.mostLength) -
         sequence.length();
}

bool Scheduler::hasRoomToGrow(const Sequence& next) const {
  std::vector<std::pair<int64_t, int64_t>> growth;  // The tokens to come, and those so far
  int64_t shared = -pool_.pagesUsed();
  const auto add = [&](const Sequence& it) {
    growth.emplace_back(expectedTokens(it), it.length());
    shared += std::ssize(it.table.pages);
  };
  for (const Sequence* it : running_) add(*it);
  add(next);
  // The peak is at some sequence's end, when those that have more to come are still running.
  std::ranges::sort(growth, std::greater());
  const int64_t room = (pool_.pagesTotal() + shared) * limits_.pageTokens;
  int64_t count = 0, held = 0;
  for (const auto& [toCome, length] : growth) {
    held += length + (limits_.pageTokens - 1) / 2;
    ++count;
    if (count > 1 && toCome > 0 && held + count * toCome > room) return false;
  }
  return true;
}

void Scheduler::admitWaiting(Batch& batch) {
  while (!waiting_.empty() && std::ssize(running_) < limits_.maxSequences &&
         std::ssize(batch.tokens) < limits_.maxStepTokens) {
    Sequence& sequence = *waiting_.front();
    // Its last token is always computed, for its logits. It takes pages for all its tokens at once,
    // so that no prefill starts only to be preempted by its own next chunk.
    const int64_t cached =
        pool_.adopt(sequence.table, std::span(sequence.tokens).first(sequence.tokens.size() - 1));
    if (!hasRoomToGrow(sequence) || !pool_.extend(sequence.table, sequence.length()))
      return pool_.release(sequence.table);
    waiting_.pop_front();
    running_.push_back(&sequence);
    sequence.scheduled = cached;
    if (!std::exchange(sequence.hasRun, true)) {
      totals_.promptTokens += sequence.promptLength;
      totals_.prefixHitTokens += cached;
    }
    if (const int64_t count = readyTokens(sequence, batch); count > 0)
      append(sequence, count, batch);
  }
}

void Scheduler::append(Sequence& sequence, int64_t count, Batch& batch) const {
  const int64_t end = sequence.scheduled + count;
  for (int64_t position = sequence.scheduled; position < end; ++position) {
    const bool isRead = position < std::ssize(sequence.tokens);
    batch.tokens.push_back(isRead ? sequence.tokens[position] : -1 - sequence.lastRow);
    batch.positions.push_back(static_cast<int32_t>(position));
    batch.tables.push_back(static_cast<int32_t>(batch.pages.size()));
  }
  batch.pages.insert(batch.pages.end(), sequence.table.pages.begin(), sequence.table.pages.end());
  sequence.scheduled = end;
  Chunk& chunk = batch.chunks.emplace_back(Chunk{sequence.id, end});
  if (end < sequence.length()) return;

  const GenerationRequest& request = sequence.request;
  SamplerRow row{request.sampling,
                 drawFor(request.sampling.seed.value_or(0), end - sequence.promptLength),
                 request.logprobs, std::exchange(sequence.mask, {})};
  for (const auto& [token, times] : sequence.seen) row.seen.push_back({token, times});
  if (sequence.unread > 0 && hasPenalties(request.sampling)) row.unreadRow = sequence.lastRow;
  ++sequence.unread;
  chunk.row = sequence.lastRow = static_cast<int>(batch.rows.size());
  batch.rows.push_back(std::move(row));
  batch.wanted.push_back(static_cast<int32_t>(batch.tokens.size()) - 1);
}

// Results

void Scheduler::complete(const Batch& batch, std::vector<Sampled> results) {
  for (const Chunk& chunk : batch.chunks) {
    const auto found = sequences_.find(chunk.request);
    if (found == sequences_.end()) continue;
    Sequence& sequence = found->second;
    // Only now, so that nobody adopts the pages of a step that fails.
    if (limits_.prefixCaching && !sequence.table.pages.empty())
      pool_.publish(sequence.table, std::span(sequence.tokens).first(chunk.end));
    if (chunk.row) accept(sequence, std::move(results[*chunk.row]));
  }
}

void Scheduler::accept(Sequence& sequence, Sampled sampled) {
  const GenerationRequest& request = sequence.request;
  TokenEvent event{.request = sequence.id};
  if (sampled.token < 0) {
    event.finish = FinishReason::Error;
    event.error = "no token can be chosen: the logits have NaN or infinity";
    return finish(std::move(event));
  }
  --sequence.unread;
  ++totals_.generatedTokens;
  sequence.tokens.push_back(sampled.token);
  if (hasPenalties(request.sampling)) ++sequence.seen[sampled.token];
  event.token = sampled.token;
  if (request.logprobs) event.logprob = sampled.logprob;
  event.topLogprobs = std::move(sampled.top);
  if (std::ssize(sequence.tokens) == sequence.mostLength) event.finish = FinishReason::Length;
  if (std::ranges::binary_search(request.stopTokens, sampled.token))
    event.finish = FinishReason::Stop;
  if (event.finish) return finish(std::move(event));
  events_.push_back(std::move(event));
}

void Scheduler::fail(const Batch& batch, const std::string& error) {
  for (const Chunk& chunk : batch.chunks) {
    if (sequences_.contains(chunk.request))
      finish({.request = chunk.request, .finish = FinishReason::Error, .error = error});
  }
}

GeneratorStatistics Scheduler::statistics() const {
  GeneratorStatistics now = totals_;
  now.running = std::ssize(running_);
  now.waiting = std::ssize(waiting_);
  now.pagesUsed = pool_.pagesUsed();
  now.pagesTotal = pool_.pagesTotal();
  return now;
}

}  // namespace smalti::internal::engine
