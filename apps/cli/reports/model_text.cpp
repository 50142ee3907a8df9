#include "cli/reports/model_text.h"

#include <algorithm>

#include "cli/outputs/text.h"

namespace smalti::cli {
namespace {

/// Nothing for an empty value. One of several lines stays under its heading.
std::string line(std::string_view heading, std::string_view value) {
  if (value.empty()) return {};
  std::string text = fmt::format("{:<10} ", heading);
  for (const char letter : value) text += letter == '\n' ? "\n           " : std::string(1, letter);
  return text + '\n';
}

std::string pairs(std::string_view heading, const std::map<std::string, std::string>& texts) {
  std::string text;
  for (const auto& [name, value] : texts) text += line(heading, name + "=" + value);
  return text;
}

/// As --shape takes it.
std::string spell(const std::vector<Range>& shape) {
  std::vector<std::string> sizes;
  for (const auto [low, high] : shape) {
    sizes.push_back(low == high                ? std::to_string(low)
                    : high == Range::unlimited ? fmt::format("{}..", low)
                                               : fmt::format("{}..{}", low, high));
  }
  return fmt::to_string(fmt::join(sizes, "x"));
}

std::string metadataText(const Metadata& it) {
  return line("producer", it.producer) + line("graph", it.graphName) + line("domain", it.domain) +
         line("version", it.version != 0 ? std::to_string(it.version) : "") +
         line("about", it.description) + pairs("property", it.properties);
}

std::string engineText(EngineInfo engine) {
  std::string text =
      line("engine",
           fmt::format("format {}, saved by {} build of Smalti{}{}{}", engine.format,
                       engine.isOfThisBuild ? "this" : "another", engine.version.empty() ? "" : " ",
                       engine.version, engine.isCompact ? ", compact" : ""));
  for (const auto& [name, description] : engine.targets) {
    const bool saysMore = !description.empty() && !description.starts_with(name);
    text +=
        line("target", saysMore ? name + ", which is " + description : std::max(name, description));
  }
  text += line("precision", engine.precision + (engine.precision == "float32" ? "" : " on GPUs"));
  for (const auto& [input, shape] : engine.shapes)
    text += line("shape", input + "=" + spell(shape));
  if (const auto labels = engine.notes.extract("labels"))
    text += line("labels", std::to_string(std::ranges::count(labels.mapped(), '\n') + 1));
  return text + pairs("state", engine.state) + pairs("pinned", engine.pins) +
         pairs("generator", engine.generator) + pairs("note", engine.notes);
}

}  // namespace

std::string portsText(const ModelInfo& model) {
  std::string text;
  for (const Port& port : model.inputs)
    text += fmt::format("input   {} {}\n", port.name, describe(port));
  for (const Port& port : model.outputs)
    text += fmt::format("output  {} {}\n", port.name, describe(port));
  for (const std::string& node : model.unsupported) text += fmt::format("unsupported  {}\n", node);
  return text;
}

std::string detailsText(const ModelInfo& model, const std::optional<EngineInfo>& engine) {
  return metadataText(model.metadata) + (engine ? engineText(*engine) : "");
}

}  // namespace smalti::cli
