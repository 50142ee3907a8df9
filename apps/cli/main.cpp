#include <smalti/kernel.h>
#include <smalti/tools.h>

#include <cstdio>

#include "commands.h"
#include "text.h"

namespace smalti::cli {
namespace {

Status devices() {
  for (const DeviceInfo& device : listDevices(/*mayStartCuda=*/true)) {
    printLine("{:<10}{}{}{}", device.name, device.description,
              device.obstacle.empty() ? "" : "; unusable: ", device.obstacle);
  }
  return Status::Done;
}

Status dispatch(const Arguments& arguments) {
  if (arguments.command == "run") return run(arguments);
  if (arguments.command == "bench") return bench(arguments);
  if (arguments.command == "verify") return verify(arguments);
  if (arguments.command == "inspect") return inspect(arguments);
  if (arguments.command == "compare") return compare(arguments);
  if (arguments.command == "build") return build(arguments);
  if (arguments.command == "quantize") return quantize(arguments);
  return devices();
}

Status execute(const Arguments& arguments) try {
  for (const std::string& plugin : arguments.plugins) loadPlugin(plugin);
  const Status status = dispatch(arguments);
  if (std::fflush(stdout) != 0)
    throw Error(ErrorKind::Internal, "cannot write the standard output");
  return status;
} catch (const Error& error) {
  printNotice(error.what());
  return statusOf(error.kind());
} catch (const std::filesystem::filesystem_error& error) {
  printNotice(error.path1().string() + ": " + error.code().message());
  return Status::InvalidInput;
} catch (const std::exception& error) {
  printNotice(error.what());
  return Status::Failed;
}

}  // namespace
}  // namespace smalti::cli

int main(int count, char** words) {
  const auto parsed = smalti::cli::parseArguments(count, words);
  if (const int* status = std::get_if<int>(&parsed)) return *status;
  return static_cast<int>(smalti::cli::execute(*std::get_if<smalti::cli::Arguments>(&parsed)));
}
