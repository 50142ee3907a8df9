#include "codegen/llvm/run_tool.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::error_code missing;
    path_ = std::filesystem::temp_directory_path(missing) / "smalti-XXXXXX";
    if (mkdtemp(path_.data()) == nullptr) ops::internalError("cannot make a folder like {}", path_);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string file(std::string_view name) const { return fmt::format("{}/{}", path_, name); }

 private:
  std::string path_;
};

std::string contentsOf(const std::string& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

}  // namespace

std::optional<ToolResult> runTool(std::vector<std::string> words, std::string_view input,
                                  std::string_view extension) {
  const TemporaryFolder folder;
  const std::string source = folder.file(fmt::format("input{}", extension));
  const std::string output = folder.file("output");
  const std::string log = folder.file("log");
  if (!(std::ofstream(source, std::ios::binary) << input << std::flush)) {
    ops::internalError("cannot write {}", source);
  }

  words.insert(words.end(), {source, "-o", output});
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return std::nullopt;
  int status = 0;
  const bool succeeded = TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && status == 0;
  std::string printed = contentsOf(log);
  printed.erase(printed.find_last_not_of('\n') + 1);
  return ToolResult{succeeded, contentsOf(output), std::move(printed)};
}

}  // namespace smalti::internal::codegen
