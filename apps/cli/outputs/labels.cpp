#include "cli/outputs/labels.h"

#include <smalti/saved.h>

#include <algorithm>
#include <boost/algorithm/string.hpp>
#include <cmath>
#include <numeric>

#include "cli/outputs/text.h"
#include "common/files.h"

namespace smalti::cli {
namespace {

constexpr int64_t mostFileBytes = 100'000'000;
constexpr size_t classesShown = 5;
constexpr const char* noteName = "labels";

std::vector<double> probabilitiesOf(std::vector<double> scores) {
  const auto [least, most] = std::minmax_element(scores.begin(), scores.end());
  const auto sum = [&] { return std::accumulate(scores.begin(), scores.end(), 0.0); };
  if (*least >= 0 && std::abs(sum() - 1) < 1e-2) return scores;
  const double top = *most;
  for (double& score : scores) score = score == top ? 1 : std::exp(score - top);
  const double total = sum();
  for (double& score : scores) score /= total;
  return scores;
}

std::vector<std::string> linesOf(std::string text) {
  dropByteOrderMark(text);
  boost::replace_all(text, "\r\n", "\n");
  std::vector<std::string> lines;
  boost::split(lines, text, boost::is_any_of("\r\n"));
  for (std::string& line : lines) boost::trim_if(line, boost::is_any_of(" \t"));
  while (!lines.empty() && lines.back().empty()) lines.pop_back();
  return lines;
}

/// Whether the last dimension may be one of so many classes. Some classifiers end in [N,C,1,1].
bool mayHoldScores(const std::vector<Range>& shape, int64_t classes) {
  for (size_t rank = shape.size(); rank > 0; --rank) {
    const auto [low, high] = shape[rank - 1];
    if (low <= classes && classes <= high) return true;
    if (rank <= 2 || low > 1) break;
  }
  return false;
}

}  // namespace

Labels::Labels(const Arguments& arguments) : file_(arguments.labels) {
  if (file_.empty()) {
    names_ = linesOf(readEngineNotes(arguments.model)[noteName]);
    return;
  }
  const std::string contents = readFile(file_, mostFileBytes);
  if (contents.find('\0') != std::string::npos)
    invalidInput("{}: save the labels as UTF-8 text", file_);
  names_ = linesOf(contents);
  if (names_.empty()) invalidInput("{}: there are no labels in it", file_);
}

void Labels::keepIn(std::map<std::string, std::string>& notes) const {
  if (!file_.empty()) notes[noteName] = fmt::to_string(fmt::join(names_, "\n"));
}

void Labels::refuse(const auto& outputs) const {
  std::vector<std::string> shapes;
  for (const auto& output : outputs) shapes.push_back(describe(output));
  invalidInput("{} has {} lines, and no output has that many classes: {}", file_, names_.size(),
               fmt::join(shapes, ", "));
}

void Labels::check(const std::vector<Value>& outputs) const {
  const auto isLabelled = [&](const Value& output) { return holdsScores(output); };
  if (!file_.empty() && std::ranges::none_of(outputs, isLabelled)) refuse(outputs);
}

void Labels::check(const std::vector<Port>& outputs) const {
  const auto mayBeLabelled = [&](const Port& port) {
    std::vector<Range> shape;
    for (const Dimension& dimension : port.shape) shape.push_back(dimension.sizes);
    return !port.sequence && port.type != ElementType::String &&
           (!port.ranked || mayHoldScores(shape, std::ssize(names_)));
  };
  if (!file_.empty() && std::ranges::none_of(outputs, mayBeLabelled)) refuse(outputs);
}

bool Labels::holdsScores(const Value& output) const {
  const auto* tensor = std::get_if<Tensor>(&output);
  return !names_.empty() && tensor != nullptr && tensor->type() != ElementType::String &&
         mayHoldScores({tensor->shape().begin(), tensor->shape().end()}, std::ssize(names_));
}

int64_t Labels::rowsIn(const Value& output) const {
  return holdsScores(output) ? std::get<Tensor>(output).elements() / std::ssize(names_) : 0;
}

std::vector<LikelyClass> Labels::likeliest(const Tensor& scores, int64_t row) const {
  const int64_t classes = std::ssize(names_);
  std::vector<double> values;
  for (int64_t i = 0; i < classes; ++i) values.push_back(scores.at(row * classes + i));
  if (std::ranges::any_of(values, [](double value) { return std::isnan(value); })) return {};
  std::vector<size_t> order(classes);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t a, size_t b) { return values[a] > values[b]; });
  order.resize(std::min(order.size(), classesShown));
  const std::vector<double> probabilities = probabilitiesOf(values);
  std::vector<LikelyClass> likeliest;
  for (const size_t i : order) likeliest.push_back({i, probabilities[i]});
  return likeliest;
}

}  // namespace smalti::cli
