#include "cli/inputs/batches.h"

#include <smalti/saved.h>

#include <algorithm>
#include <utility>

#include "common/inputs.h"

namespace smalti::cli {
namespace {

/// On a CPU, ResNet-18 is as fast with 4 rows as with 8, and a tenth slower with one. A GPU needs
/// more to fill it.
constexpr int64_t cpuRows = 8, gpuRows = 32;
constexpr int64_t mostBatchBytes = 256 << 20;

/// As far as its ports tell.
int64_t mostRowsOf(const Model& model) {
  if (model.inputs().empty() || !std::ranges::all_of(model.outputs(), isOfNumbers)) return 1;
  int64_t rows = Range::unlimited;
  for (const Port& port : model.inputs()) {
    if (!isOfNumbers(port) || port.shape.empty() || port.shape[0].name.empty()) return 1;
    rows = std::min(rows, port.shape[0].sizes.high);
  }
  return rows;
}

const Tensor& inputOf(const Sample& sample, size_t i) { return std::get<Tensor>(sample.inputs[i]); }

/// The first dimension of all its inputs. Zero if they have none in common, or it has an error.
int64_t rowsOf(const Sample& sample) {
  std::optional<int64_t> rows;
  for (const Value& input : sample.inputs) {
    const auto* tensor = std::get_if<Tensor>(&input);
    if (tensor == nullptr || tensor->shape().empty()) return 0;
    if (rows.value_or(tensor->shape()[0]) != tensor->shape()[0]) return 0;
    rows = tensor->shape()[0];
  }
  return sample.error ? 0 : rows.value_or(0);
}

/// Zeros that are like `tensor`, but for the first dimension.
Tensor withRows(const Tensor& tensor, int64_t rows) {
  Shape shape = tensor.shape();
  shape[0] = rows;
  return {tensor.type(), shape};
}

std::byte* bytesIn(const Tensor& tensor) { return static_cast<std::byte*>(tensor.data()); }

}  // namespace

int64_t batchRowsOf(const Arguments& arguments, const Model& model) {
  const int64_t asked = arguments.batch, most = mostRowsOf(model);
  // Without a range, an engine has code only for the sizes of the samples that it was built with.
  if (asked == 1 || (asked == 0 && most == Range::unlimited && readEngineInfo(arguments.model)))
    return 1;
  const bool mayBatch = most > 1 && model.rowsAreIndependent();
  if (asked == 0) return mayBatch ? std::min(most, model.device() == "cpu" ? cpuRows : gpuRows) : 1;
  if (!mayBatch) {
    invalidInput(
        "--batch {} needs a model without states whose inputs all start with one dynamic "
        "dimension, along which Smalti can prove the rows independent",
        asked);
  }
  if (asked > most) invalidInput("--batch {}: the model takes at most {} rows", asked, most);
  return asked;
}

Batcher::Batcher(const Model& model, int64_t mostRows, Receiver receive)
    : session_(model), mostRows_(mostRows), receive_(std::move(receive)) {}

bool Batcher::admits(const Sample& sample) const {
  const int64_t rows = rowsOf(sample);
  if (rows == 0 || rows_ + rows > mostRows_ || bytes_ + bytesOf(sample) > mostBatchBytes)
    return false;
  for (size_t i = 0; i < sample.inputs.size(); ++i) {
    const std::span<const int64_t> own = inputOf(sample, i).shape();
    const std::span<const int64_t> first = inputOf(waiting_[0], i).shape();
    if (!std::ranges::equal(own.subspan(1), first.subspan(1))) return false;
  }
  return true;
}

void Batcher::add(Sample sample) {
  if (!waiting_.empty() && !sample.error && !admits(sample)) flush();
  rows_ += rowsOf(sample);
  bytes_ += bytesOf(sample);
  waiting_.push_back(std::move(sample));
  if (rows_ == 0 || std::max(rows_, std::ssize(waiting_)) >= mostRows_) flush();
}

std::vector<std::vector<Value>> Batcher::runTogether(
    const std::vector<const Sample*>& samples) try {
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < samples[0]->inputs.size(); ++i) {
    std::byte* next = bytesIn(inputs.emplace_back(withRows(inputOf(*samples[0], i), rows_)));
    for (const Sample* sample : samples)
      next = std::copy_n(bytesIn(inputOf(*sample, i)), inputOf(*sample, i).bytes(), next);
  }
  std::vector<std::vector<Value>> outputs(samples.size());
  for (const Tensor& whole : session_.run(inputs)) {
    const std::byte* next = bytesIn(whole);
    for (size_t k = 0; k < samples.size(); ++k) {
      const Tensor part = withRows(whole, rowsOf(*samples[k]));
      std::copy_n(next, part.bytes(), bytesIn(part));
      next += part.bytes();
      outputs[k].emplace_back(part);
    }
  }
  return outputs;
} catch (const Error&) {
  return {};
}

void Batcher::flush() {
  std::vector<const Sample*> good;
  for (const Sample& sample : waiting_) {
    if (!sample.error) good.push_back(&sample);
  }
  std::vector<std::vector<Value>> together;
  if (good.size() > 1) together = runTogether(good);
  rows_ = bytes_ = 0;
  for (size_t k = 0; Sample& sample : std::exchange(waiting_, {})) {
    std::vector<Value> outputs;
    if (!sample.error && !together.empty()) {
      outputs = std::move(together[k++]);
    } else if (!sample.error) {
      attempt(sample, [&] { outputs = session_.runValues(sample.inputs); });
    }
    receive_(sample, outputs);
  }
}

}  // namespace smalti::cli
