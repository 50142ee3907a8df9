#include "load.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <smalti/overrides.h>

#include "gil.h"

namespace smalti::python {
namespace {

/// Of a dense array of uint8, for as long as that lives.
std::span<const std::byte> bytesIn(nb::handle object) {
  const auto array = nb::cast<nb::ndarray<const uint8_t, nb::c_contig>>(object, false);
  return std::as_bytes(std::span(array.data(), array.size()));
}

Overrides overridesOf(nb::handle given) {
  Overrides overrides{
      .shared = nb::cast<std::set<std::string>>(given.attr("shared")),
      .externalFolder = nb::cast<std::filesystem::path>(given.attr("folder")),
      .sizesByDenotation = nb::cast<std::map<std::string, int64_t>>(given.attr("sizes"))};
  for (const auto [name, parts] : nb::dict(given.attr("initializers"))) {
    const ElementType type = typeNamed(nb::cast<std::string>(parts[0]));
    void* data = const_cast<std::byte*>(bytesIn(parts[2]).data());
    overrides.initializers.emplace(nb::cast<std::string>(name),
                                   Tensor::borrow(type, nb::cast<Shape>(parts[1]), data));
  }
  for (const auto [name, file] : nb::dict(given.attr("files")))
    overrides.externalFiles.emplace(nb::cast<std::string>(name), bytesIn(file));
  return overrides;
}

}  // namespace

Model load(nb::handle source, const std::string& device, std::optional<Precision> precision,
           int threads, const std::map<std::string, Ranges>& shapes,
           const std::map<std::string, std::string>& state, bool tune, nb::handle overrides) {
  Options options{.device = device, .threads = threads};
  if (precision) options.precision = *precision;
  options.state = state;
  options.tune = tune;
  // From any of the compiler's threads, where Python's warnings could neither be traced nor raised.
  options.onWarning = [](const std::string& message) {
    std::fprintf(stderr, "smalti: warning: %s\n", message.c_str());
  };
  for (const auto& [name, ranges] : shapes) {
    std::vector<Range>& shape = options.shapes[name];
    for (const auto& [low, high] : ranges) shape.emplace_back(low, high);
  }
  std::optional<Overrides> given;
  if (!overrides.is_none()) given = overridesOf(overrides);

  if (nb::bytes bytes; nb::try_cast(source, bytes)) {
    const std::span onnx(static_cast<const std::byte*>(bytes.data()), bytes.size());
    const WithoutGil release;
    return given ? loadWithOverrides(onnx, *given, options) : Model::fromBytes(onnx, options);
  }
  const auto path = nb::cast<std::filesystem::path>(source);
  const WithoutGil release;
  return given ? loadWithOverrides(path, *given, options) : Model::load(path, options);
}

}  // namespace smalti::python
