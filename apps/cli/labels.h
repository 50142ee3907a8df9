#pragma once

#include <smalti/tensor.h>

#include <string>

namespace smalti::cli {

/// One class's name a line, in UTF-8, with any line ending. Blank lines at the end do not count.
std::vector<std::string> readLabels(const std::string& path);

/// Whether `tensor` holds rows of a score for each of so many classes.
bool holdsScores(const Tensor& tensor, size_t classes);

/// The likeliest classes of the first rows. Scores that are not probabilities go through a softmax.
void printTopClasses(const Tensor& scores, const std::vector<std::string>& labels);

}  // namespace smalti::cli
