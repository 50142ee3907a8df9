#include "job_queue.h"

#include <algorithm>

#include "refusal.h"

namespace smalti::server {
namespace {

/// Nothing is padded: only the model's author knows what would leave the answer alone.
bool canJoin(const Job& first, const Job& other) {
  const auto differInRowsAlone = [](const Tensor& a, const Tensor& b) {
    return std::equal(a.shape().begin() + 1, a.shape().end(), b.shape().begin() + 1,
                      b.shape().end());
  };
  return other.rows > 0 && std::ranges::equal(first.inputs, other.inputs, differInRowsAlone);
}

}  // namespace

void JobQueue::push(Job job) {
  {
    const std::scoped_lock lock(mutex_);
    if (std::ssize(jobs_) >= mostJobs_)
      throw Refusal(Status::Busy, "{} requests already wait for this model", mostJobs_);
    jobs_.push_back(std::move(job));
  }
  changed_.notify_one();
}

bool JobQueue::findBatch(std::vector<Jobs::iterator>& batch) {
  batch = {jobs_.begin()};
  int64_t rows = jobs_.front().rows;
  if (rows == 0) return true;
  for (auto job = std::next(jobs_.begin()); job != jobs_.end() && rows < mostRows_; ++job) {
    if (rows + job->rows > mostRows_ || !canJoin(jobs_.front(), *job)) continue;
    rows += job->rows;
    batch.push_back(job);
  }
  return rows >= mostRows_;
}

std::vector<Job> JobQueue::takeBatch() {
  std::unique_lock lock(mutex_);
  std::vector<Jobs::iterator> batch;
  while (true) {
    changed_.wait(lock, [&] { return closed_ || !jobs_.empty(); });
    if (jobs_.empty()) return {};
    const Clock::time_point due = jobs_.front().arrival + delay_;
    if (findBatch(batch) || Clock::now() >= due) break;
    changed_.wait_until(lock, due);
  }
  std::vector<Job> taken;
  for (const auto& job : batch) {
    taken.push_back(std::move(*job));
    jobs_.erase(job);
  }
  if (!jobs_.empty()) changed_.notify_one();
  return taken;
}

std::list<Job> JobQueue::takeCancelled() {
  const std::scoped_lock lock(mutex_);
  Jobs taken;
  for (auto job = jobs_.begin(); job != jobs_.end();) {
    if (const auto it = job++; it->isCancelled()) taken.splice(taken.end(), jobs_, it);
  }
  return taken;
}

void JobQueue::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

int64_t JobQueue::size() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(jobs_);
}

}  // namespace smalti::server
