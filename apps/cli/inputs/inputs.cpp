#include "cli/inputs/inputs.h"

#include <smalti/tools.h>

#include <algorithm>
#include <optional>

#include "cli/arguments/options.h"
#include "cli/outputs/text.h"
#include "common/samples.h"

namespace smalti::cli {
namespace {

namespace fs = std::filesystem;

std::string listOf(const std::vector<Port>& ports) {
  std::vector<std::string> names;
  for (const Port& port : ports)
    names.push_back(fmt::format("\"{}\" {}", port.name, describe(port)));
  return ports.empty() ? "no inputs" : fmt::to_string(fmt::join(names, ", "));
}

/// The port that a flag names. Both names and paths may hold "=", so the longest name wins.
std::optional<size_t> portNamedIn(const std::string& flag, const std::vector<Port>& ports) {
  std::optional<size_t> named;
  for (size_t i = 0; i < ports.size(); ++i) {
    const bool longer = !named || ports[i].name.size() > ports[*named].name.size();
    if (longer && flag.starts_with(ports[i].name + "=")) named = i;
  }
  std::error_code ignored;
  if (!named && flag.find('=') != std::string::npos && !std::filesystem::exists(flag, ignored)) {
    invalidInput("there is no input \"{}\": the model takes {}", flag.substr(0, flag.find('=')),
                 listOf(ports));
  }
  return named;
}

std::vector<std::optional<std::string>> filesOf(const Arguments& arguments,
                                                const std::vector<Port>& ports) {
  std::vector<std::optional<std::string>> files(ports.size());
  std::vector<std::string> unnamed;
  for (const std::string& flag : arguments.inputs) {
    const std::optional<size_t> port = portNamedIn(flag, ports);
    if (!port) {
      unnamed.push_back(flag);
      continue;
    }
    if (files[*port]) invalidInput("input \"{}\" is given twice", ports[*port].name);
    files[*port] = flag.substr(ports[*port].name.size() + 1);
  }
  for (const std::string& file : unnamed) {
    const auto free = std::find(files.begin(), files.end(), std::nullopt);
    if (free == files.end())
      invalidInput("{} is one input too many: the model takes {}", file, listOf(ports));
    *free = file;
  }
  return files;
}

/// `input` is FILE or NAME=FILE, and both may hold "=".
bool namesImage(const std::string& input) {
  const size_t equals = input.find('=');
  return isImage(input) || (equals != input.npos && namesImage(input.substr(equals + 1)));
}

/// A folder that cannot be read may, so that the complaint is about the folder.
bool mayHoldImages(const std::string& folder) try {
  if (folder.empty()) return false;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (isImage(entry.path())) return true;
    if (!entry.is_directory()) continue;
    for (const fs::directory_entry& inner : fs::directory_iterator(entry)) {
      if (isImage(inner.path())) return true;
    }
  }
  return false;
} catch (const fs::filesystem_error&) {
  return true;
}

}  // namespace

std::vector<Value> valuesOf(const Arguments& arguments, const std::vector<Port>& ports,
                            IfMissing ifMissing) {
  const std::vector<std::optional<std::string>> files = filesOf(arguments, ports);
  std::map<size_t, Value> given;
  Sizes sizes;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!files[i] && ports[i].optional) {
      given[i] = {};
    } else if (!files[i] &&
               (ifMissing == IfMissing::Refuse || ports[i].type == ElementType::String)) {
      invalidInput("input \"{0}\" {1} is missing: give it with -i {0}=FILE", ports[i].name,
                   describe(ports[i]));
    }
    if (!files[i]) continue;
    const auto* tensor =
        std::get_if<Tensor>(&(given[i] = readInput(*files[i], ports[i], arguments.images)));
    const Shape shape = tensor != nullptr ? tensor->shape() : Shape();
    for (size_t j = 0; j < std::min(shape.size(), ports[i].shape.size()); ++j) {
      sizes.emplace(ports[i].shape[j].name, shape[j]);
    }
  }
  sizes = typicalSizes(ports, sizes);
  std::vector<Value> inputs;
  for (size_t i = 0; i < ports.size(); ++i) {
    inputs.push_back(given.contains(i) ? given.at(i) : makeUp(ports[i], sizes, i));
  }
  return inputs;
}

std::vector<Tensor> inputsOf(const Arguments& arguments, const std::vector<Port>& ports) {
  std::vector<Tensor> tensors;
  for (const Value& value : valuesOf(arguments, ports, IfMissing::MakeUp))
    tensors.push_back(tensorFor(ports[tensors.size()], value));
  return tensors;
}

Samples samplesIn(const std::string& folder, const Arguments& arguments) {
  if (folder.empty()) return {};
  const std::vector<Port> ports =
      readModelInfo(arguments.model, {.shapes = shapesOf(arguments)}).inputs;
  Samples samples;
  for (const fs::path& sample : findSamples(folder, ports))
    samples.push_back(readSample(sample, ports, arguments.images));
  return samples;
}

bool readsImages(const Arguments& arguments) {
  return std::ranges::any_of(arguments.inputs, namesImage) || mayHoldImages(arguments.samples) ||
         mayHoldImages(arguments.checks);
}

}  // namespace smalti::cli
