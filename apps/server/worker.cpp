#include "worker.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace smalti::server {
namespace {

std::byte* rowOf(const Tensor& tensor, int64_t row) {
  return static_cast<std::byte*>(tensor.data()) + row * (tensor.bytes() / tensor.shape()[0]);
}

Shape withRows(Shape shape, int64_t rows) {
  shape[0] = rows;
  return shape;
}

RunOptions untilCancelled(std::span<const Job> jobs) {
  if (jobs.size() == 1) return {.stopToken = jobs[0].cancellation};
  return {.shouldStop = [jobs] { return std::ranges::all_of(jobs, &Job::isCancelled); }};
}

}  // namespace

Worker::Worker(const Model& model, std::shared_ptr<BlockPool> pool, MemoryBudget& budget,
               int64_t mostRows)
    : model_(model),
      session_(model),
      pool_(std::move(pool)),
      budget_(budget),
      mostRows_(mostRows),
      onCpu_(model.device() == "cpu") {}

/// On a GPU each new size costs a captured graph, and more than a few spare rows do. So sizes keep
/// three significant bits: up to 64 there are 20 of them.
int64_t Worker::paddedRows(int64_t rows) const {
  if (onCpu_ || rows >= mostRows_) return rows;
  const auto step = static_cast<int64_t>(std::max<uint64_t>(std::bit_floor<uint64_t>(rows) / 4, 1));
  return std::min((rows + step - 1) / step * step, mostRows_);
}

void Worker::runJoined(std::span<const Job> jobs, Run& run) {
  int64_t rows = 0;
  for (const Job& job : jobs) rows += job.rows;
  const int64_t padded = paddedRows(rows);
  std::vector<Shape> shapes;
  for (const Tensor& input : jobs[0].inputs) shapes.push_back(withRows(input.shape(), padded));

  const BlockPool::Tensors inputs = pool_->take(model_.inputs(), std::move(shapes));
  for (size_t i = 0; i < inputs.tensors.size(); ++i) {
    const Tensor& joined = inputs.tensors[i];
    int64_t row = 0;
    for (const Job& job : jobs) {
      std::memcpy(rowOf(joined, row), job.inputs[i].data(), job.inputs[i].bytes());
      row += job.rows;
    }
    // A copy of a real row cannot be the one with an index out of range.
    for (; row < padded; ++row)
      std::memcpy(rowOf(joined, row), joined.data(), joined.bytes() / padded);
  }
  run.joined = Clock::now();

  const BlockPool::Tensors outputs =
      pool_->take(model_.outputs(), session_.outputShapes(inputs.tensors));
  session_.run(inputs.tensors, outputs.tensors, untilCancelled(jobs));
  run.computed = Clock::now();

  int64_t row = 0;
  for (const Job& job : jobs) {
    Outcome& outcome = run.outcomes.emplace_back(Outcome{{}, outputs.owner});
    for (const Tensor& output : outputs.tensors) {
      outcome.outputs.push_back(
          Tensor::borrow(output.type(), withRows(output.shape(), job.rows), rowOf(output, row)));
    }
    row += job.rows;
  }
}

void Worker::runAlone(const Job& job, Run& run) {
  run.joined = run.began;
  std::vector<Tensor> outputs = session_.run(job.inputs, untilCancelled({&job, 1}));
  run.computed = Clock::now();
  const auto memory = std::make_shared<MemoryBudget::Share>(budget_);
  for (const Tensor& output : outputs) memory->hold(output.bytes());
  run.outcomes.push_back({std::move(outputs), memory});
}

Run Worker::run(std::span<const Job> jobs) try {
  Run run{.began = Clock::now()};
  jobs[0].rows > 0 ? runJoined(jobs, run) : runAlone(jobs[0], run);
  run.ended = Clock::now();
  return run;
} catch (const Error& error) {
  if (error.kind() == ErrorKind::Internal) session_ = Session(model_);
  throw;
}

}  // namespace smalti::server
