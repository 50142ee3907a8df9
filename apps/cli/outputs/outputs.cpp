#include "cli/outputs/outputs.h"

#include "cli/outputs/text.h"
#include "common/files.h"

namespace smalti::cli {

OutputFolder::OutputFolder(const std::string& folder, const std::vector<Port>& ports) {
  if (folder.empty()) return;
  std::map<std::string, std::string> owners;
  for (const Port& port : ports) {
    const std::string file = fileStemOf(port) + ".npy";
    const std::string& owner = owners.emplace(file, port.name).first->second;
    if (owner != port.name) {
      invalidInput("outputs \"{}\" and \"{}\" would both be written to {}", owner, port.name, file);
    }
    files_.push_back(std::filesystem::path(folder) / file);
  }
  std::filesystem::create_directories(folder);
}

void OutputFolder::write(const std::vector<Value>& outputs) const {
  for (size_t i = 0; i < files_.size(); ++i) {
    if (const auto* tensor = std::get_if<Tensor>(&outputs[i])) tensor->write(files_[i]);
    const auto* sequence = std::get_if<Sequence>(&outputs[i]);
    if (sequence == nullptr) continue;
    std::filesystem::create_directories(files_[i]);
    for (size_t k = 0; k < sequence->size(); ++k)
      (*sequence)[k].write(files_[i] / fmt::format("{}.npy", k));
  }
}

}  // namespace smalti::cli
