#include "cli/inputs/inputs.h"

#include <smalti/tools.h>

#include <algorithm>
#include <optional>

#include "cli/arguments/options.h"
#include "cli/inputs/literals.h"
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

/// A folder that cannot be read may, so that the complaint is about the folder.
bool mayHoldImages(const std::string& folder) try {
  if (folder.empty()) return false;
  const fs::recursive_directory_iterator entries(folder,
                                                 fs::directory_options::follow_directory_symlink);
  return std::ranges::any_of(entries, [](const auto& entry) { return isImage(entry.path()); });
} catch (const fs::filesystem_error&) {
  return true;
}

/// `input` is a file, a folder or "-", perhaps after "NAME=". Both parts may hold "=".
bool mayNameImages(const std::string& input) {
  if (input == "-" || isImage(input) || (isManySamples(input) && mayHoldImages(input))) return true;
  const size_t equals = input.find('=');
  return equals != input.npos && mayNameImages(input.substr(equals + 1));
}

const char* placeholderFor(const Port& port) {
  const auto isOne = [](const Dimension& dimension) { return dimension.sizes == Range(1); };
  return isOfNumbers(port) && port.ranked && std::ranges::all_of(port.shape, isOne) ? "VALUE"
                                                                                    : "FILE";
}

std::vector<Port> inputPortsOf(const Arguments& arguments) {
  return readModelInfo(arguments.model, {.shapes = shapesOf(arguments)}).inputs;
}

/// Those that a sample has.
std::vector<Port> unpinnedPortsOf(const Arguments& arguments) {
  std::vector<Port> ports = inputPortsOf(arguments);
  const std::map<std::string, Tensor> pins = pinsOf(arguments);
  std::erase_if(ports, [&](const Port& port) { return pins.contains(port.name); });
  return ports;
}

}  // namespace

Assignment assignInputs(const std::vector<std::string>& flags, const std::vector<Port>& ports) {
  Assignment files(ports.size());
  std::vector<std::string> unnamed;
  for (const std::string& flag : flags) {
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

Value readGiven(const std::string& text, const Port& port, const ImageFlags& images) {
  return isLiteral(text) ? readLiteral(text, port) : readInput(text, port, images);
}

bool isManySamples(const std::string& word) {
  std::error_code ignored;
  return word == "-" || (fs::is_directory(word, ignored) && !isLiteral(word));
}

void refuseMissing(const Port& port) {
  invalidInput("input \"{0}\" {1} is missing: give it with -i {0}={2}", port.name, describe(port),
               placeholderFor(port));
}

std::vector<Value> valuesOf(const Arguments& arguments, const std::vector<Port>& ports,
                            IfMissing ifMissing) {
  const Assignment files = assignInputs(arguments.inputs, ports);
  std::map<size_t, Value> given;
  Sizes sizes;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!files[i] && ports[i].optional) {
      given[i] = {};
    } else if (!files[i] &&
               (ifMissing == IfMissing::Refuse || ports[i].type == ElementType::String)) {
      refuseMissing(ports[i]);
    }
    if (!files[i]) continue;
    const auto* tensor =
        std::get_if<Tensor>(&(given[i] = readGiven(*files[i], ports[i], arguments.images)));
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

std::vector<Tensor> tensorsFor(const std::vector<Port>& ports, const std::vector<Value>& values) {
  std::vector<Tensor> tensors;
  for (const Value& value : values) tensors.push_back(tensorFor(ports[tensors.size()], value));
  return tensors;
}

std::vector<Tensor> inputsOf(const Arguments& arguments, const std::vector<Port>& ports) {
  return tensorsFor(ports, valuesOf(arguments, ports, IfMissing::MakeUp));
}

std::vector<Tensor> inputsToTime(const Arguments& arguments, const Model& model) {
  const std::vector<Port>& ports = model.inputs();
  const Assignment given = assignInputs(arguments.inputs, ports);
  if (isPlannedByRuns(model) && std::ranges::count(given, std::optional<std::string>()) > 0) {
    const std::vector<std::string> steering = inputsThatSteer(arguments.model);
    std::vector<std::string> names, flags;
    for (size_t i = 0; i < ports.size(); ++i) {
      if (given[i] || std::ranges::count(steering, ports[i].name) == 0) continue;
      names.push_back(fmt::format("\"{}\" {}", ports[i].name, describe(ports[i])));
      flags.push_back(fmt::format("-i {}={}", ports[i].name, placeholderFor(ports[i])));
    }
    if (!names.empty()) {
      invalidInput(
          "a branch or a loop depends on {}, so a made-up value could time the wrong code: give {}",
          fmt::join(names, " and "), fmt::join(flags, " "));
    }
  }
  return inputsOf(arguments, ports);
}

std::map<std::string, Tensor> pinsOf(const Arguments& arguments) {
  std::map<std::string, Tensor> pins;
  if (arguments.pins.empty()) return pins;
  const std::vector<Port> ports = inputPortsOf(arguments);
  for (const std::string& flag : arguments.pins) {
    if (!portNamedIn(flag, ports)) invalidInput("--pin {}: write NAME=VALUE", flag);
  }
  const Assignment given = assignInputs(arguments.pins, ports);
  for (size_t i = 0; i < ports.size(); ++i) {
    if (const std::optional<std::string>& text = given[i])
      pins.emplace(ports[i].name,
                   tensorFor(ports[i], readGiven(*text, ports[i], arguments.images)));
  }
  return pins;
}

std::vector<std::string> sampleNamesIn(const std::string& folder, const Arguments& arguments) {
  return folder.empty() ? std::vector<std::string>()
                        : findSamples(folder, unpinnedPortsOf(arguments));
}

Samples samplesIn(const std::string& folder, const Arguments& arguments) {
  if (folder.empty()) return {};
  const std::vector<Port> ports = unpinnedPortsOf(arguments);
  Samples samples;
  for (const std::string& sample : findSamples(folder, ports))
    samples.push_back(readSample(sample, ports, arguments.images));
  return samples;
}

bool readsImages(const Arguments& arguments) {
  const auto mayBeImages = [](const std::string& source) {
    std::error_code ignored;
    return mayNameImages(source) || !fs::exists(source, ignored);
  };
  return std::ranges::any_of(arguments.inputs, mayNameImages) ||
         std::ranges::any_of(arguments.sampleSources, mayBeImages) ||
         mayHoldImages(arguments.samples) || mayHoldImages(arguments.checks);
}

}  // namespace smalti::cli
