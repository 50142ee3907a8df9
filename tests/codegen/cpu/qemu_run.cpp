#include "tests/codegen/cpu/qemu_run.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "codegen/llvm/run_tool.h"
#include "codegen/templates/common/access.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::tests {
namespace {

namespace fs = std::filesystem;
constexpr uint64_t imageAddress = 0x10000000;
constexpr int64_t page = 4096;

/// Maps its standard input at imageAddress. That starts with the tasks, the addresses of
/// the scratch memory and of the arguments, and then those of pages to unmap, up to a zero.
constexpr std::string_view startUp = R"(
  .globl _start
_start:
  mov x0, #0; mov x1, #0; mov x2, #2; mov x8, #62; svc #0      // lseek to the end
  mov x1, x0; mov x0, #0x10000000; mov x2, #3; mov x3, #0x11
  mov x4, #0; mov x5, #0; mov x8, #222; svc #0                 // mmap, shared and fixed
  mov x19, x0; add x20, x19, #24
1:
  ldr x0, [x20], #8; cbz x0, 2f
  mov x1, #4096; mov x8, #215; svc #0; b 1b                    // munmap
2:
  ldr x20, [x19]
3:
  cbz x20, 4f
  ldr x0, [x19, #16]; mov x2, x20; sub x20, x20, #1; mov x1, x20; ldr x3, [x19, #8]
  bl kernel; b 3b
4:
  mov x0, #0; mov x8, #94; svc #0                              // exit
  .balign 4096
kernel:
)";

std::string outputOf(const std::vector<std::string>& words, std::string_view input,
                     const char* extension) {
  const std::optional<ToolResult> result = runTool(words, input, extension);
  if (!result || !result->succeeded) {
    internalError("{} {}", words[0], result ? "failed: " + result->log : "is not installed");
  }
  return result->output;
}

struct Folder {
  Folder() { fs::create_directories(path); }
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
  std::string write(const char* name, std::string_view bytes) const {
    std::ofstream(path / name, std::ios::binary) << bytes;
    fs::permissions(path / name, fs::perms::owner_all);
    return path / name;
  }
  fs::path path = fs::temp_directory_path() / fmt::format("smalti-qemu-{}", getpid());
};

}  // namespace

void runUnderQemu(const std::string& code, const std::string& name,
                  const std::vector<Tensor>& arguments, const std::vector<int64_t>& symbols,
                  const Tensor& scratch, int64_t tasks) {
  std::string image(2 * page, '\0');
  std::vector<uint64_t> guards{imageAddress + page};
  const auto place = [&](const void* data, int64_t bytes) {
    image.append(roundUp(bytes, page) - bytes, '\xFF');
    const uint64_t address = imageAddress + image.size();
    image.append(static_cast<const char*>(data), bytes);
    guards.push_back(imageAddress + image.size());
    image.append(page, '\0');
    return address;
  };
  std::vector<uint64_t> words;
  for (const Tensor& argument : arguments)
    words.push_back(place(argument.data(), argument.bytes()));
  words.insert(words.end(), symbols.begin(), symbols.end());
  std::vector<uint64_t> heading{static_cast<uint64_t>(tasks),
                                place(scratch.data(), scratch.bytes()),
                                place(words.data(), std::span(words).size_bytes())};
  heading.insert(heading.end(), guards.begin(), guards.end());
  std::memcpy(image.data(), heading.data(), std::span(heading).size_bytes());

  const Folder folder;
  const std::string object =
      outputOf({"llvm-mc-22", "-triple=aarch64", "-filetype=obj"},
               fmt::format("{}.incbin \"{}\"\n", startUp, folder.write("code", code)), ".s");
  const std::string program = folder.write("program", outputOf({"ld.lld-22"}, object, ".o"));
  const std::string memory = folder.write("memory", image);
  const std::string command = fmt::format("qemu-aarch64 -cpu max '{}' <> '{}'", program, memory);
  const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
  if (status != 0) internalError("{} under qemu-aarch64 ended with status {}", name, status);

  std::ifstream after(memory, std::ios::binary);
  for (size_t i = 0; i < arguments.size(); ++i) {
    after.seekg(words[i] - imageAddress)
        .read(reinterpret_cast<char*>(arguments[i].data()), arguments[i].bytes());
  }
}

}  // namespace smalti::internal::codegen::tests
