#include "samples.h"

#include <smalti/tools.h>

#include <algorithm>
#include <set>

#include "image.h"
#include "inputs.h"
#include "options.h"
#include "outputs.h"
#include "text.h"

namespace smalti::cli {
namespace {

namespace fs = std::filesystem;

bool isData(const fs::path& file) {
  return isImage(file) || file.extension() == ".npy" || file.extension() == ".pb";
}

/// Without the hidden files that desktops and notebooks leave.
std::set<fs::path> entriesOf(const fs::path& folder) {
  std::set<fs::path> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.path().filename().string().starts_with('.')) continue;
    if (entry.is_directory() || isData(entry.path())) entries.insert(entry.path());
  }
  return entries;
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

Samples samplesIn(const std::string& folder, const Arguments& arguments) {
  if (folder.empty()) return {};
  const std::set<fs::path> entries = entriesOf(folder);
  if (entries.empty())
    invalidInput("{} has no .npy, .pb, PNG or JPEG files, and no folders", folder);
  const std::vector<Port> ports =
      readModelInfo(arguments.model, {.shapes = shapesOf(arguments)}).inputs;
  Samples samples;
  for (const fs::path& entry : entries) {
    std::vector<Tensor>& sample = samples.emplace_back();
    for (const fs::path& file : filesOf(entry, ports))
      sample.push_back(
          tensorFor(ports[sample.size()], readInput(file, ports[sample.size()], arguments)));
  }
  return samples;
}

}  // namespace smalti::cli
