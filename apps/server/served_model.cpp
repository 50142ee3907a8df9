#include "served_model.h"

#include <smalti/tools.h>

#include <algorithm>

#include "log.h"
#include "warm_up.h"

namespace smalti::server {
namespace {

/// Whether the run on this thread has been refused a compilation.
thread_local bool compilationRefused = false;

std::string_view kindOf(std::string_view device) { return device.substr(0, device.find(':')); }

int64_t mostRowsOf(const Model& model, const Settings& settings) {
  if (!model.rowsAreIndependent()) return 0;
  return std::min(settings.mostBatchRows, model.outputs()[0].shape[0].sizes.high);
}

/// The first dimension that the inputs share, or zero.
int64_t rowsOf(const std::vector<Tensor>& inputs) {
  const auto firstOf = [](const Tensor& input) {
    return input.shape().empty() ? 0 : input.shape()[0];
  };
  const auto [least, most] = std::ranges::minmax(inputs, {}, firstOf);
  return firstOf(least) == firstOf(most) ? firstOf(most) : 0;
}

}  // namespace

ServedModel::ServedModel(std::string name, std::string version, const ModelFiles& files,
                         const Settings& settings, MemoryBudget& budget)
    : name_(std::move(name)),
      version_(std::move(version)),
      mostCompilations_(settings.limits.compilations),
      copies_(loadCopies(files.model, settings)),
      mostBatchRows_(mostRowsOf(copies_[0], settings)),
      queue_(settings.limits.queueLength, mostBatchRows_,
             std::chrono::microseconds(settings.batchDelayMicroseconds)) {
  warmUp(files, settings);
  ready_ = true;
  std::vector<Worker> workers;
  for (const Model& copy : copies_) {
    // On a GPU, one worker's copies overlap the other's kernels.
    const int count = settings.workers > 0 ? settings.workers : copy.device() == "cpu" ? 1 : 2;
    const auto pool = std::make_shared<BlockPool>(copy, budget);
    for (int i = 0; i < count; ++i) {
      workers.emplace_back(copy, pool, budget, mostBatchRows_);
      workerDevices_.push_back(copy.device());
    }
  }
  for (Worker& worker : workers) {
    threads_.emplace_back([this, worker = std::move(worker)](const std::stop_token& stop) mutable {
      const std::stop_callback closer(stop, [this] { queue_.close(); });
      while (true) {
        const std::vector<Job> jobs = queue_.takeBatch();
        if (jobs.empty()) return;
        serve(worker, jobs);
      }
    });
  }
}

std::vector<Model> ServedModel::loadCopies(const std::filesystem::path& file,
                                           const Settings& settings) {
  Options options = settings.options;
  if (settings.shapes.contains(name_)) options.shapes = settings.shapes.at(name_);
  options.mostRunBytes = settings.limits.runBytes;
  options.mayCompile = [this] { return mayCompile(); };
  options.onWarning = [this](const std::string& message) { log("{}: {}", name_, message); };
  options.onProgress = Progress::report;

  std::vector<Model> copies;
  const auto loadOn = [&](const std::string& device) {
    options.device = device;
    copies.push_back(Model::load(file, options));
  };
  for (const std::string& device : settings.devices) {
    loadOn(device);
    if (device != "auto") continue;
    const std::string chosen = copies.back().device();
    for (const DeviceInfo& other : listDevices()) {
      if (other.name == chosen || other.isCpu || kindOf(other.name) != kindOf(chosen)) continue;
      try {
        loadOn(other.name);
      } catch (const Error& error) {  // Such as a Ryzen's own graphics, beside a card
        if (error.kind() != ErrorKind::Unsupported) throw;
        log("{}: leaving out {}: {}", name_, other.name, error.what());
      }
    }
  }
  if (!copies[0].states().empty()) {
    unsupported(
        "{}: the engine has states, which would pass from one request to the next; build it "
        "without Options::state",
        file.string());
  }
  for (const auto* ports : {&copies[0].inputs(), &copies[0].outputs()}) {
    for (const Port& port : *ports) {
      if (!port.sequence && !port.optional) continue;
      unsupported("{}: \"{}\" is a sequence or optional, and KServe has only tensors",
                  file.string(), port.name);
    }
  }
  return copies;
}

void ServedModel::warmUp(const ModelFiles& files, const Settings& settings) {
  if (!files.samples.empty()) {
    for (const Model& copy : copies_) warmUpOnSamples(copy, files.samples, settings.limits);
    return;
  }
  if (!isPlannedByRuns(copies_[0])) return;  // It has compiled what it can when it loaded
  for (const Model& copy : copies_) {
    const std::string failure = warmUpOnMadeUpInputs(copy, settings.limits);
    if (failure.empty()) continue;
    log("{}: a warm-up on made-up inputs failed, so give samples, or requests may wait for the "
        "compiler: {}",
        name_, failure);
  }
}

bool ServedModel::mayCompile() {
  const std::scoped_lock lock(mutex_);
  if (!ready_) return true;
  const Clock::time_point now = Clock::now();
  const Clock::time_point paid = std::max(compilationsPaid_, now) + Limits::betweenCompilations;
  compilationRefused = paid > now + mostCompilations_ * Limits::betweenCompilations;
  if (compilationRefused) return false;
  compilationsPaid_ = paid;
  ++statistics_.compilations;
  return true;
}

std::function<void()> ServedModel::submit(std::vector<Tensor> inputs,
                                          std::function<void(Outcome)> done) {
  const int64_t rows = mostBatchRows_ > 0 ? rowsOf(inputs) : 0;
  const std::stop_source source;
  queue_.push({std::move(inputs), std::move(done), source.get_token(), rows});
  return [this, source] {
    source.request_stop();
    for (const Job& job : queue_.takeCancelled()) countFailure(job);
  };
}

/// A batch that fails is halved until each job that is at fault stands alone.
void ServedModel::serve(Worker& worker, std::span<const Job> jobs) {
  Run run;
  std::exception_ptr failure;
  compilationRefused = false;
  try {
    run = worker.run(jobs);
  } catch (const Error& error) {
    // A run whose background compilation was refused goes on, and may fail for its own reasons.
    if (error.kind() != ErrorKind::Unsupported) compilationRefused = false;
    failure = std::current_exception();
  } catch (...) {
    compilationRefused = false;
    failure = std::current_exception();
  }

  if (!failure) {
    count(jobs, run);
    for (size_t i = 0; i < jobs.size(); ++i) jobs[i].done(std::move(run.outcomes[i]));
  } else if (std::ranges::all_of(jobs, &Job::isCancelled)) {
    for (const Job& job : jobs) countFailure(job);
  } else if (jobs.size() > 1) {
    serve(worker, jobs.first(jobs.size() / 2));
    serve(worker, jobs.subspan(jobs.size() / 2));
  } else {
    if (compilationRefused) {
      failure = std::make_exception_ptr(Refusal(
          Status::Busy, "these inputs need new code, and the model has had its {} compilations",
          mostCompilations_));
    }
    countFailure(jobs[0]);
    jobs[0].done({.failure = std::move(failure)});
  }
}

void ServedModel::count(std::span<const Job> jobs, const Run& run) {
  const auto addTo = [&](Phases& phases) {
    phases.input.add(run.joined - run.began);
    phases.infer.add(run.computed - run.joined);
    phases.output.add(run.ended - run.computed);
  };
  const std::scoped_lock lock(mutex_);
  int64_t rows = 0;
  for (const Job& job : jobs) {
    rows += std::max<int64_t>(job.rows, 1);
    statistics_.success.add(run.ended - job.arrival);
    statistics_.queue.add(run.began - job.arrival);
    addTo(statistics_.phases);
    const double latency = std::chrono::duration<double>(run.ended - job.arrival).count();
    const auto& bounds = Statistics::latencyBounds;
    ++statistics_.latencies[std::ranges::lower_bound(bounds, latency) - bounds.begin()];
  }
  statistics_.rows += rows;
  ++statistics_.runs;
  // A client chooses its own size, and must not grow the map.
  if (rows <= std::max<int64_t>(mostBatchRows_, 1)) addTo(statistics_.runsByRows[rows]);
  statistics_.lastRunMilliseconds =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
}

void ServedModel::countFailure(const Job& job) {
  const std::scoped_lock lock(mutex_);
  statistics_.failure.add(Clock::now() - job.arrival);
}

std::string ServedModel::failure() const {
  for (const Model& copy : copies_) {
    const std::string failure = deviceFailure(copy);
    if (!failure.empty()) return fmt::format("{} has failed: {}", copy.device(), failure);
  }
  return {};
}

Statistics ServedModel::statistics() const {
  const std::scoped_lock lock(mutex_);
  Statistics statistics = statistics_;
  statistics.waiting = queue_.size();
  return statistics;
}

}  // namespace smalti::server
