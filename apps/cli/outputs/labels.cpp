#include <algorithm>
#include <boost/algorithm/string.hpp>
#include <cmath>
#include <numeric>

#include "cli/outputs/outputs.h"
#include "cli/outputs/text.h"
#include "common/files.h"

namespace smalti::cli {
namespace {

constexpr int64_t mostFileBytes = 100'000'000;
constexpr size_t classesShown = 5;
constexpr int64_t rowsShown = 8;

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

}  // namespace

std::vector<std::string> readLabels(const std::string& path) {
  std::string contents = readFile(path, mostFileBytes);
  if (contents.find('\0') != std::string::npos)
    invalidInput("{}: save the labels as UTF-8 text", path);
  constexpr std::string_view byteOrderMark = "\xEF\xBB\xBF";
  if (contents.starts_with(byteOrderMark)) contents.erase(0, byteOrderMark.size());
  boost::replace_all(contents, "\r\n", "\n");
  std::vector<std::string> labels;
  boost::split(labels, contents, boost::is_any_of("\r\n"));
  for (std::string& label : labels) boost::trim_if(label, boost::is_any_of(" \t"));
  while (!labels.empty() && labels.back().empty()) labels.pop_back();
  if (labels.empty()) invalidInput("{}: there are no labels in it", path);
  return labels;
}

bool holdsScores(const Tensor& tensor, size_t classes) {
  // Some classifiers end in [N,C,1,1].
  Shape shape = tensor.shape();
  while (shape.size() > 2 && shape.back() == 1) shape.pop_back();
  return !shape.empty() && shape.back() == classes;
}

void printTopClasses(const Tensor& scores, const std::vector<std::string>& labels) {
  const int64_t classes = std::ssize(labels);
  const int64_t rows = scores.elements() / classes;
  for (int64_t row = 0; row < std::min(rows, rowsShown); ++row) {
    if (rows > 1) printLine("  row {}", row);
    std::vector<double> values;
    for (int64_t i = 0; i < classes; ++i) values.push_back(scores.at(row * classes + i));
    if (std::any_of(values.begin(), values.end(), [](double value) { return std::isnan(value); })) {
      printLine("  no class: a score is NaN");
      continue;
    }
    std::vector<size_t> order(classes);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](size_t a, size_t b) { return values[a] > values[b]; });
    order.resize(std::min(order.size(), classesShown));
    const std::vector<double> probabilities = probabilitiesOf(values);
    for (const size_t i : order) printLine("  {:5.1f}%  {}", 100 * probabilities[i], labels[i]);
  }
  if (rows > rowsShown) printLine("  and {} more rows", rows - rowsShown);
}

}  // namespace smalti::cli
