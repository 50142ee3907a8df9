#include <smalti/saved.h>
#include <smalti/session.h>

#include "commands.h"
#include "inputs.h"
#include "options.h"
#include "text.h"

namespace smalti::cli {

Status build(const Arguments& arguments) {
  Options options = optionsOf(arguments);
  if (options.tune) {
    const Model model = Model::load(arguments.model, options);
    announceDevice(arguments, model);
    Session(model).run(inputsOf(arguments, model.inputs(), IfMissing::MakeUp));
    options.stepByStep = false;
  }
  buildEngine(arguments.model, arguments.output, options,
              {arguments.targets, !arguments.compact, arguments.imageFlags});
  printLine("{}: {}, for {}", arguments.output,
            describeBytes(std::filesystem::file_size(arguments.output)), join(arguments.targets));
  return Status::Done;
}

}  // namespace smalti::cli
