#include "cli/outputs/results.h"

#include <boost/algorithm/string/predicate.hpp>

#include "cli/outputs/json.h"
#include "cli/outputs/outputs.h"
#include "cli/outputs/text.h"
#include "common/inputs.h"

namespace smalti::cli {
namespace {

namespace fs = std::filesystem;

/// A list of the likeliest classes, or if there are several rows, a list of such lists.
std::string jsonOfClasses(const Labels& labels, const Value& scores) {
  std::vector<std::string> rows;
  for (int64_t row = 0; row < labels.rowsIn(scores); ++row) {
    std::vector<std::string> classes;
    for (const auto& [index, probability] : labels.likeliest(std::get<Tensor>(scores), row)) {
      classes.push_back(fmt::format(R"({{"class":{},"label":{},"probability":{:.6g}}})", index,
                                    jsonOfText(labels[index]), probability));
    }
    rows.push_back(fmt::format("[{}]", fmt::join(classes, ",")));
  }
  return rows.size() == 1 ? rows[0] : fmt::format("[{}]", fmt::join(rows, ","));
}

/// The stack's own first dimension takes the place of a batch of one.
Shape rowShapeOf(Shape shape) {
  if (!shape.empty() && shape[0] == 1) shape.erase(shape.begin());
  return shape;
}

}  // namespace

bool isJsonLines(const std::string& output) {
  return boost::iends_with(output, ".jsonl") || boost::iends_with(output, ".ndjson");
}

Results::Results(const Arguments& arguments, std::vector<Port> ports, Labels labels)
    : ports_(std::move(ports)), labels_(std::move(labels)), linesPath_(arguments.output) {
  if (linesPath_.empty()) return;
  if (!isJsonLines(linesPath_)) {
    for (const char* ending : {".npy", ".npz", ".json", ".csv"}) {
      if (boost::iends_with(linesPath_, ending))
        invalidInput("-o {}: the results of samples go to a folder, or to FILE.jsonl", linesPath_);
    }
    const OutputFolder folder(arguments.output, ports_);
    for (size_t i = 0; i < ports_.size(); ++i) {
      if (!isOfNumbers(ports_[i])) continue;
      if (exists(folder.fileOf(i))) replaced_.push_back(folder.fileOf(i));
      stacks_[i].path = folder.fileOf(i);
    }
    linesPath_ = fs::path(arguments.output) / "samples.jsonl";
  }
  if (fs::exists(linesPath_)) replaced_.push_back(linesPath_);
  for (const std::string& input : {arguments.model, arguments.labels, std::string("/dev/stdin")})
    protect(input);
  lines_.emplace(linesPath_);
}

void Results::protect(const std::string& input) const {
  std::error_code ignored;
  for (const std::string& output : replaced_) {
    if (fs::equivalent(input, output, ignored))
      invalidInput("{} is an input, and -o would replace it; nothing was written", output);
  }
}

void Results::checkStackable(const std::vector<Value>& outputs) const {
  for (const auto& [i, stack] : stacks_) {
    if (!stack.file || std::get<Tensor>(outputs[i]).shape() == stack.shape) continue;
    invalidInput(
        "output \"{}\" is {}, and cannot be stacked on the earlier samples' [{}]; JSON "
        "lines take any shapes",
        ports_[i].name, describe(outputs[i]), fmt::join(stack.shape, ","));
  }
}

void Results::stack(const std::vector<Value>& outputs) {
  for (auto& [i, stack] : stacks_) {
    const auto& tensor = std::get<Tensor>(outputs[i]);
    if (!stack.file) {
      stack.shape = tensor.shape();
      stack.file.emplace(stack.path, tensor.type(), rowShapeOf(stack.shape));
    }
    stack.file->append(tensor);
  }
}

std::string Results::membersOf(const std::vector<Value>& outputs) const {
  std::vector<std::string> classes, values;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string key = jsonOfText(ports_[i].name) + ":";
    if (labels_.rowsIn(outputs[i]) > 0) {
      classes.push_back(key + jsonOfClasses(labels_, outputs[i]));
    } else if (!stacks_.contains(i)) {
      values.push_back(key + jsonOfValue(outputs[i]));
    }
  }
  std::string members = stacks_.empty() ? "" : fmt::format(R"(,"row":{})", rows_);
  if (!classes.empty()) members += fmt::format(R"(,"top":{{{}}})", fmt::join(classes, ","));
  if (!values.empty()) members += fmt::format(R"(,"outputs":{{{}}})", fmt::join(values, ","));
  return members;
}

void Results::add(Sample& sample, const std::vector<Value>& outputs) {
  for (const std::string& file : sample.files) protect(file);
  if (!sample.error) attempt(sample, [&] { checkStackable(outputs); });
  if (!sample.error && rows_ == 0) labels_.check(outputs);
  const std::string line = fmt::format(
      "{{\"index\":{},\"sample\":{}{}}}\n", samples_++, jsonOfText(sample.name),
      sample.error ? ",\"error\":" + jsonOfText(sample.error->what()) : membersOf(outputs));
  if (!sample.error) {
    stack(outputs);
    ++rows_;
  }
  if (lines_) {
    lines_->append(line);
  } else {
    printText(line);
    flushOutput();
  }
}

void Results::publish() {
  if (!lines_ || rows_ == 0) return;
  for (auto& [i, stack] : stacks_) stack.file->publish();
  lines_->publish();
  for (const auto& [i, stack] : stacks_) {
    Shape shape = rowShapeOf(stack.shape);
    shape.insert(shape.begin(), rows_);
    printLine("{}: [{}]", stack.path, fmt::join(shape, ","));
  }
  printLine("{}: {}", linesPath_, countOf(samples_, "sample"));
}

}  // namespace smalti::cli
