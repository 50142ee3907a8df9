#include "repository.h"

#include <boost/algorithm/string/case_conv.hpp>
#include <charconv>

#include "documents.h"
#include "log.h"

namespace smalti::server {
namespace {

namespace fs = std::filesystem;

/// By name and version.
using Files = std::map<std::pair<std::string, uint64_t>, ModelFiles>;

constexpr std::string_view samplesEnding = ".samples";

bool isModel(const fs::path& path) {
  const std::string extension = boost::to_lower_copy(path.extension().string());
  return extension == ".onnx" || extension == ".onnxtxt" || extension == ".smalti";
}

void add(Files& files, const std::string& name, uint64_t version, const fs::path& path) {
  if (!isUtf8(name)) invalidInput("{}: a model's name must be UTF-8", path.string());
  // Triton keeps a model that has external data in a folder of its own name.
  ModelFiles found{fs::is_directory(path) ? path / path.filename() : path,
                   fs::path(path).replace_extension(samplesEnding)};
  if (!fs::exists(fs::symlink_status(found.samples))) found.samples.clear();
  const auto [entry, isNew] = files.emplace(std::pair(name, version), found);
  if (!isNew) {
    invalidInput("{} and {} are both version {} of \"{}\"", entry->second.model.string(),
                 found.model.string(), version, name);
  }
}

void addVersions(Files& files, const fs::path& folder) {
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (isModel(entry))
      log("{} is not served: its place is NAME/VERSION/model.onnx", entry.path().string());
    if (entry.path().extension() == samplesEnding)
      log("{} is not used: its place is NAME/VERSION/model.samples", entry.path().string());
    const std::string number = entry.path().filename();
    const char* end = number.data() + number.size();
    uint64_t version = 0;
    const auto [last, error] = std::from_chars(number.data(), end, version);
    if (error != std::errc() || last != end || !entry.is_directory()) continue;
    const size_t before = files.size();
    for (const fs::path& path : fs::directory_iterator(entry)) {
      if (path.stem() == "model" && isModel(path)) add(files, folder.filename(), version, path);
    }
    if (files.size() == before) log("{} has no model.onnx", entry.path().string());
  }
}

void applyVersionPolicies(Files& files, const fs::path& folder) {
  std::map<std::string, Versions> present;
  for (const auto& [key, found] : files) present[key.first].insert(key.second);
  for (const auto& [name, versions] : present) {
    const Versions served = versionsToServe(folder / name / "config.pbtxt", versions);
    for (const uint64_t version : versions) {
      if (served.contains(version)) continue;
      log("{} version {}: left out by the version_policy in config.pbtxt", name, version);
      files.erase({name, version});
    }
  }
}

Files findFiles(const fs::path& folder) {
  Files files;
  std::set<fs::path> unusedSamples;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path& path = entry.path();
    if (path.filename().string().starts_with('.')) continue;
    if (path.extension() == samplesEnding) {
      unusedSamples.insert(path);
    } else if (entry.is_directory()) {
      addVersions(files, path);
    } else if (isModel(path)) {
      add(files, path.stem(), 1, path);
    }
  }
  for (const auto& [key, found] : files) unusedSamples.erase(found.samples);
  for (const fs::path& path : unusedSamples)
    log("{} is not used: no model's file has that name", path.string());
  if (files.empty())
    invalidInput("{} has no NAME.onnx or NAME/VERSION/model.onnx", folder.string());
  applyVersionPolicies(files, folder);
  return files;
}

}  // namespace

Repository::Repository(const Settings& settings, MemoryBudget& budget) {
  const Files files = findFiles(settings.folder);
  for (const auto& entry : settings.shapes) {
    const auto isNamed = [&](const auto& file) { return file.first.first == entry.first; };
    if (std::ranges::none_of(files, isNamed))
      invalidInput("--shape names \"{}\", and there is no such model", entry.first);
  }
  for (const auto& [key, found] : files) {
    const Progress progress;
    const ServedModel& model = *models_.emplace_back(std::make_unique<ServedModel>(
        key.first, std::to_string(key.second), found, settings, budget));
    const std::set devices(model.workerDevices().begin(), model.workerDevices().end());
    log("{} version {}: on {}, {}", model.name(), model.version(), fmt::join(devices, " "),
        model.mostBatchRows() > 1    ? fmt::format("in batches of up to {}", model.mostBatchRows())
        : model.mostBatchRows() == 1 ? "not batched"
                                     : "not batched, since its rows are not proved independent");
  }
}

ServedModels Repository::all() const {
  ServedModels models;
  for (const auto& model : models_) models.push_back(model.get());
  return models;
}

ServedModels Repository::versionsOf(std::string_view name) const {
  ServedModels versions;
  for (const auto& model : models_) {
    if (model->name() == name) versions.push_back(model.get());
  }
  return versions;
}

}  // namespace smalti::server
