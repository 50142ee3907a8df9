#include "samples.h"

#include <unistd.h>

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <optional>

#include "describe.h"
#include "errors.h"
#include "files.h"
#include "inputs.h"

namespace smalti {
namespace {

namespace fs = std::filesystem;

bool isData(const fs::path& file, StrayImages strays) {
  const std::string ending = boost::to_lower_copy(file.extension().string());
  if (ending == ".npy" || ending == ".pb") return true;
  return strays == StrayImages::Listed ? isImage(file) : isImageToRead(file);
}

/// In order, without the hidden files that desktops, archivers and notebooks leave. They are
/// strings, which take a fraction of a path's memory.
std::vector<std::string> entriesOf(const fs::path& folder, StrayImages strays) {
  std::vector<std::string> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.') || name == "__MACOSX") continue;
    std::error_code ignored;
    if (entry.is_directory(ignored) || isData(entry.path(), strays))
      entries.push_back(entry.path());
  }
  std::ranges::sort(entries);
  return entries;
}

bool isFolder(const fs::path& path) {
  std::error_code ignored;
  return is_directory(path, ignored);
}

/// The one input that a sample must give, if there is just one.
std::optional<size_t> soleInputOf(const std::vector<Port>& ports) {
  if (ports.size() == 1) return 0;
  if (std::ranges::count(ports, false, &Port::optional) != 1) return std::nullopt;
  return std::ranges::find(ports, false, &Port::optional) - ports.begin();
}

/// The file among a folder's entries for one of the ports, or an empty name.
std::string fileFor(size_t port, const std::vector<Port>& ports,
                    const std::vector<std::string>& entries) {
  const std::string stem = fileStemOf(ports[port]), proto = fmt::format("input_{}.pb", port);
  const auto file = std::ranges::find_if(entries, [&](const fs::path& entry) {
    return (entry.stem() == stem || entry.filename() == proto) && !isFolder(entry);
  });
  return file == entries.end() ? "" : *file;
}

/// Whether a folder is a sample, and not a place to look for them.
bool isOneSample(const fs::path& folder, const std::vector<std::string>& entries,
                 const std::vector<Port>& ports, StrayImages strays, bool isTop) {
  std::vector<std::string> named;
  for (size_t port = 0; port < ports.size(); ++port) {
    if (std::string file = fileFor(port, ports, entries); !file.empty()) named.push_back(file);
  }
  // One whose files have the wrong names is a sample too, and will be refused by name.
  if (!soleInputOf(ports))
    return !named.empty() || (!isTop && !std::ranges::all_of(entries, isFolder));
  if (named.empty()) return false;
  if (exists(folder / "output_0.pb")) return true;  // One of ONNX's tests
  // A file that has the input's name may be just one of many: image.jpg, say.
  const bool hasStrays = isImage(named[0]) && named.size() < entries.size();
  return !isTop && !(hasStrays && strays == StrayImages::Listed);
}

/// `ancestors` are the folders that the search is within.
void collectSamples(const std::string& folder, const std::vector<Port>& ports, StrayImages strays,
                    std::vector<std::string>& ancestors, std::vector<std::string>& samples) {
  const auto isThisFolder = [&](const std::string& other) { return fs::equivalent(other, folder); };
  if (std::ranges::any_of(ancestors, isThisFolder)) return;  // A link back
  std::vector<std::string> entries = entriesOf(folder, strays);
  if (isOneSample(folder, entries, ports, strays, /*isTop=*/ancestors.empty()))
    return samples.push_back(folder);
  ancestors.push_back(folder);
  for (std::string& entry : entries) {
    if (isFolder(entry) && access(entry.c_str(), R_OK | X_OK) == 0) {
      collectSamples(entry, ports, strays, ancestors, samples);
    } else {
      samples.push_back(std::move(entry));
    }
  }
  ancestors.pop_back();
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

}  // namespace

std::vector<std::string> findSamples(const fs::path& folder, const std::vector<Port>& ports,
                                     StrayImages strays) {
  std::vector<std::string> ancestors, samples;
  collectSamples(folder, ports, strays, ancestors, samples);
  if (samples.empty()) invalidInput("{} has no .npy, .pb or image files", folder.string());
  return samples;
}

std::vector<std::string> filesOfSample(const std::string& sample, const std::vector<Port>& ports) {
  std::vector<std::string> files(ports.size());
  if (const std::optional<size_t> sole = soleInputOf(ports); sole && !isFolder(sample)) {
    files[*sole] = sample;
    return files;
  }
  if (fs::exists(sample) && !isFolder(sample)) {
    invalidInput("{}: the model has {} inputs, so each sample is a folder with NAME.npy for each",
                 sample, ports.size());
  }
  const std::vector<std::string> entries = entriesOf(sample, StrayImages::Listed);
  for (size_t port = 0; port < ports.size(); ++port) {
    files[port] = fileFor(port, ports, entries);
    if (files[port].empty() && !ports[port].optional)
      invalidInput("{} has no {}.npy for that input", sample, fileStemOf(ports[port]));
  }
  return files;
}

std::vector<Tensor> readSample(const std::string& sample, const std::vector<Port>& ports,
                               const ImageFlags& images) {
  std::vector<Tensor> inputs;
  for (const std::string& file : filesOfSample(sample, ports)) {
    const Port& port = ports[inputs.size()];
    const Value value = file.empty() ? Value() : readInput(file, port, images);
    checkShape(file, inputs.emplace_back(tensorFor(port, value)), port);
  }
  return inputs;
}

}  // namespace smalti
