#include <smalti/kernel.h>
#include <smalti/tools.h>

#include "cli/commands/commands.h"
#include "cli/outputs/text.h"
#include "common/progress.h"

namespace smalti::cli {
namespace {

Exit devices() {
  for (const DeviceInfo& device : listDevices(/*mayStartCuda=*/true)) {
    printLine("{:<10}{}{}{}", device.name, device.description,
              device.obstacle.empty() ? "" : "; unusable: ", device.obstacle);
  }
  return Exit::Done;
}

Exit dispatch(const Arguments& arguments) {
  if (arguments.command == "run") return run(arguments);
  if (arguments.command == "bench") return bench(arguments);
  if (arguments.command == "verify") return verify(arguments);
  if (arguments.command == "inspect") return inspect(arguments);
  if (arguments.command == "compare") return compare(arguments);
  if (arguments.command == "build") return build(arguments);
  if (arguments.command == "quantize") return quantize(arguments);
  return devices();
}

Exit execute(const std::variant<Arguments, Exit>& parsed) {
  if (const auto* status = std::get_if<Exit>(&parsed)) return *status;
  const auto& arguments = std::get<Arguments>(parsed);
  const Progress progress;
  for (const std::string& plugin : arguments.plugins) loadPlugin(plugin);
  const Exit status = dispatch(arguments);
  flushOutput();
  return status;
}

}  // namespace
}  // namespace smalti::cli

int main(int count, char** words) {  // NOLINT(bugprone-exception-escape): only printing can throw
  using namespace smalti::cli;
  return smalti::exitStatusOf([&] { return execute(parseArguments(count, words)); }, printNotice);
}
