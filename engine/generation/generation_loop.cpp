#include "engine/generation/generation_loop.h"

#include "engine/generation/checks.h"
#include "ops/support/thread_limit.h"

namespace smalti::internal::engine {

GenerationLoop::GenerationLoop(DecoderRunner runner)
    : runner_(std::move(runner)),
      scheduler_(runner_.limits()),
      seeds_(std::random_device()()),
      thread_({"smalti-generate"}, [this, threads = ThreadLimit::current()] {
        const ThreadLimit limit(threads);
        run();
      }) {}

void GenerationLoop::checkProcess() const {
  if (!isInItsProcess()) unsupported("a generator does not work in a forked child; load it there");
}

std::unique_lock<std::mutex> GenerationLoop::locked() const {
  checkProcess();
  return std::unique_lock(mutex_);
}

// The thread

void GenerationLoop::run() {
  const size_t mostAhead = runner_.device().target().isGpu() ? 1 : 0;
  std::deque<Batch> launched;
  while (true) {
    Batch batch;
    {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] {
        batch = scheduler_.schedule();
        return closed_ || !batch.empty() || !launched.empty();
      });
      if (closed_) return;
    }
    if (!batch.empty() && succeeds(batch, [&] { runner_.launch(batch); })) {
      launched.push_back(std::move(batch));
      if (launched.size() <= mostAhead) continue;
    }
    if (launched.empty()) continue;
    const Batch& oldest = launched.front();
    succeeds(oldest, [&] {
      std::vector<Sampled> results = runner_.await(oldest);
      const std::scoped_lock lock(mutex_);
      scheduler_.complete(oldest, std::move(results));
      changed_.notify_all();
    });
    launched.pop_front();
  }
}

bool GenerationLoop::succeeds(const Batch& batch, const std::function<void()>& work) try {
  work();
  return true;
} catch (const std::exception& error) {
  const std::scoped_lock lock(mutex_);
  scheduler_.fail(batch, error.what());
  changed_.notify_all();
  return false;
}

// Its callers

GeneratorStatistics GenerationLoop::statistics() const {
  const auto lock = locked();
  return scheduler_.statistics();
}

RequestId GenerationLoop::submit(GenerationRequest request) {
  const GeneratorOptions& limits = runner_.limits();
  checkRequest(request, limits.contextLength, runner_.vocabularySize());
  const auto lock = locked();
  if (closed_) invalidInput("the generator is closed");
  const GeneratorStatistics now = scheduler_.statistics();
  if (now.running + now.waiting >= limits.maxSequences + limits.maxWaiting)
    throw smalti::Overloaded(
        fmt::format("{} requests are running and {} are waiting", now.running, now.waiting));
  if (!request.sampling.seed) request.sampling.seed = seeds_();
  changed_.notify_all();
  return scheduler_.add(std::move(request));
}

std::vector<TokenEvent> GenerationLoop::wait(std::optional<std::chrono::nanoseconds> timeout) {
  constexpr std::chrono::years century(100);  // A longer time would overflow the clock
  auto lock = locked();
  changed_.wait_for(lock,
                    std::clamp<std::chrono::nanoseconds>(timeout.value_or(century), {}, century),
                    [&] { return closed_ || scheduler_.hasEvents(); });
  return scheduler_.takeEvents();
}

void GenerationLoop::cancel(RequestId request) {
  const auto lock = locked();
  scheduler_.cancel(request);
  changed_.notify_all();
}

void GenerationLoop::setMask(RequestId request, std::span<const uint32_t> mask) {
  const auto lock = locked();
  const GenerationRequest* found = scheduler_.find(request);
  if (found == nullptr) return;
  if (!found->masked) invalidInput("the request was not submitted as a masked one");
  checkMask(mask, runner_.vocabularySize());
  scheduler_.setMask(request, {mask.begin(), mask.end()});
  changed_.notify_all();
}

void GenerationLoop::close() {
  checkProcess();
  stop();
}

void GenerationLoop::stop() {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    scheduler_.cancelAll();
    changed_.notify_all();
  }
  std::call_once(joined_, [&] {
    thread_.join();
    runner_.release();
  });
}

}  // namespace smalti::internal::engine
