#pragma once

#include "block_pool.h"
#include "job_queue.h"

namespace smalti::server {

/// One run, and what it gave each of its jobs.
struct Run {
  std::vector<Outcome> outcomes;
  Clock::time_point began, joined, computed, ended;
};

/// A session, and the way of a batch through it.
class Worker {
 public:
  Worker(const Model& model, std::shared_ptr<BlockPool> pool, MemoryBudget& budget,
         int64_t mostRows);

  /// Runs jobs that can be joined as one, or any single job. If it throws, that is for all of them.
  /// It stops once all of them are cancelled.
  Run run(std::span<const Job> jobs);

 private:
  void runJoined(std::span<const Job> jobs, Run& run);
  void runAlone(const Job& job, Run& run);
  int64_t paddedRows(int64_t rows) const;

  Model model_;
  Session session_;
  std::shared_ptr<BlockPool> pool_;
  MemoryBudget& budget_;
  int64_t mostRows_;
  bool onCpu_;
};

}  // namespace smalti::server
