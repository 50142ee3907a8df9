#include "engine/saved/absent_device.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "codegen/compile.h"
#include "engine/devices/host_device.h"
#include "ops/error.h"

namespace smalti::engine {
namespace {

std::string contentsOf(const std::string& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

/// Whether the program was found and succeeded. All that it prints goes to `log`.
bool runProgram(std::vector<std::string> words, const std::string& log) {
  std::vector<char*> arguments;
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
  int status = 0;
  return error == 0 && TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && status == 0;
}

/// `ptxas` is missing or fails for reasons of its own version, so either leaves the PTX to the
/// driver.
CompiledCode assemble(std::string ptx, const std::string& processor) {
  std::string folder = std::filesystem::temp_directory_path() / "smalti-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) ops::internalError("cannot make a folder like {}", folder);
  std::ofstream(folder + "/kernel.ptx") << ptx;
  CompiledCode code{std::move(ptx)};
  if (runProgram(
          {"ptxas", "-arch", processor, folder + "/kernel.ptx", "-o", folder + "/kernel.cubin"},
          folder + "/log")) {
    code = {contentsOf(folder + "/kernel.cubin"), contentsOf(folder + "/log")};
  }
  std::filesystem::remove_all(folder);
  return code;
}

class AbsentDevice : public HostDevice {
 public:
  explicit AbsentDevice(codegen::Target target) : target_(std::move(target)) {}

  std::string name() const override { return target_.processor; }
  const codegen::Target& target() const override { return target_; }
  /// What ptxas makes depends on a version that we do not know.
  std::string codeFormat() const override { return target_.isGpu() ? "" : "cpu"; }

  CompiledCode compile(const codegen::Program& program) const override {
    std::string code = codegen::compile(program, target_);
    if (target_.architecture == codegen::Architecture::Nvidia)
      return assemble(std::move(code), target_.processor);
    return {std::move(code)};
  }
  std::shared_ptr<const Function> load(std::string_view, const codegen::Program&) const override {
    return std::make_shared<Function>();
  }
  void run(std::span<const Launch>) const override {
    ops::internalError("there is no {} here to run on", target_.processor);
  }

 private:
  codegen::Target target_;
};

}  // namespace

std::shared_ptr<const Device> absentDevice(const codegen::Target& target) {
  return std::make_shared<AbsentDevice>(target);
}

}  // namespace smalti::engine
