#pragma once

#include <thread>

#include "statistics.h"
#include "worker.h"

namespace smalti::server {

struct ModelFiles {
  std::filesystem::path model;
  std::filesystem::path samples;  ///< A folder, or empty
};

/// One version of a model: its copy on each device, its queue and its workers. Any number of
/// threads may use it. When it is destroyed, it finishes the jobs that wait.
class ServedModel {
 public:
  /// Loads the model and warms it up.
  ServedModel(std::string name, std::string version, const ModelFiles& files,
              const Settings& settings, MemoryBudget& budget);

  const std::string& name() const { return name_; }
  const std::string& version() const { return version_; }
  const std::vector<Port>& inputs() const { return copies_[0].inputs(); }
  const std::vector<Port>& outputs() const { return copies_[0].outputs(); }
  /// The device of each worker.
  const std::vector<std::string>& workerDevices() const { return workerDevices_; }
  /// Zero for a model whose rows are not proved to be independent.
  int64_t mostBatchRows() const { return mostBatchRows_; }
  Statistics statistics() const;
  /// Empty unless a GPU that it runs on has failed for good; then it says how.
  std::string failure() const;

  /// Throws a Refusal if the queue is full, and otherwise calls `done` later: see Job. Returns a
  /// function that cancels the job, whether it waits or runs.
  std::function<void()> submit(std::vector<Tensor> inputs, std::function<void(Outcome)> done);

 private:
  std::vector<Model> loadCopies(const std::filesystem::path& file, const Settings& settings);
  void warmUp(const ModelFiles& files, const Settings& settings);
  bool mayCompile();
  void serve(Worker& worker, std::span<const Job> jobs);
  void count(std::span<const Job> jobs, const Run& run);
  void countFailure(const Job& job);

  const std::string name_;
  const std::string version_;
  const int mostCompilations_;

  mutable std::mutex mutex_;  ///< Guards these three
  Statistics statistics_;
  bool ready_ = false;
  /// When the compilations so far would have ended, had they come at the steady rate.
  Clock::time_point compilationsPaid_;

  const std::vector<Model> copies_;
  const int64_t mostBatchRows_;
  JobQueue queue_;
  std::vector<std::string> workerDevices_;
  std::vector<std::jthread> threads_;
};

}  // namespace smalti::server
