#include "samples.h"

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <set>

#include "describe.h"
#include "errors.h"
#include "files.h"
#include "inputs.h"

namespace smalti {
namespace {

namespace fs = std::filesystem;

bool isData(const fs::path& file) {
  const std::string ending = boost::to_lower_copy(file.extension().string());
  return isImageToRead(file) || ending == ".npy" || ending == ".pb";
}

/// Without the hidden files that desktops, archivers and notebooks leave.
std::set<fs::path> entriesOf(const fs::path& folder) {
  std::set<fs::path> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.') || name == "__MACOSX") continue;
    if (entry.is_directory() || isData(entry.path())) entries.insert(entry.path());
  }
  return entries;
}

/// The engine would notice too, but only in its turn, and it knows a sample by its number.
void checkShape(const fs::path& file, const Tensor& tensor, const Port& port) {
  const auto admits = [](const Dimension& dimension, int64_t size) {
    return !dimension.name.empty() || size == dimension.sizes.low;
  };
  if (!port.ranked || std::ranges::equal(port.shape, tensor.shape(), admits)) return;
  invalidInput("{} is {}, and input \"{}\" is {}", file.string(), describe(tensor), port.name,
               describe(port));
}

std::vector<fs::path> filesOf(const fs::path& sample, const std::vector<Port>& ports) {
  if (!is_directory(sample)) {
    if (ports.size() == 1) return {sample};
    invalidInput("{}: the model has {} inputs, so each sample is a folder with NAME.npy for each",
                 sample.string(), ports.size());
  }
  const std::set<fs::path> entries = entriesOf(sample);
  std::vector<fs::path> files;
  for (const Port& port : ports) {
    const auto file = std::ranges::find_if(entries, [&](const fs::path& entry) {
      return entry.stem() == fileStemOf(port) ||
             entry.filename() == fmt::format("input_{}.pb", files.size());
    });
    if (file == entries.end())
      invalidInput("{} has no {}.npy for that input", sample.string(), fileStemOf(port));
    files.push_back(*file);
  }
  return files;
}

}  // namespace

std::vector<fs::path> findSamples(const fs::path& folder, const std::vector<Port>& ports) {
  const std::set<fs::path> entries = entriesOf(folder);
  if (entries.empty())
    invalidInput("{} has no .npy, .pb or image files, and no folders", folder.string());
  std::vector<fs::path> samples;
  for (const fs::path& entry : entries) {
    std::set<fs::path> images;
    if (ports.size() == 1 && is_directory(entry)) images = entriesOf(entry);
    const auto isOther = [&](const fs::path& file) {
      return !isImage(file) || file.stem() == fileStemOf(ports[0]);
    };
    if (images.empty() || std::ranges::any_of(images, isOther)) {
      samples.push_back(entry);
    } else {
      samples.insert(samples.end(), images.begin(), images.end());
    }
  }
  return samples;
}

std::vector<Tensor> readSample(const fs::path& sample, const std::vector<Port>& ports,
                               const ImageFlags& images) {
  std::vector<Tensor> inputs;
  for (const fs::path& file : filesOf(sample, ports)) {
    const Port& port = ports[inputs.size()];
    checkShape(file, inputs.emplace_back(tensorFor(port, readInput(file, port, images))), port);
  }
  return inputs;
}

}  // namespace smalti
