#include <smalti/saved.h>
#include <smalti/version.h>

#include <CLI/CLI.hpp>

#include "cli/inputs/inputs.h"

namespace smalti::cli {
namespace {

/// The flags that say how an image becomes a tensor, which a saved engine keeps.
constexpr const char* imageFlags[] = {"--mean", "--std", "--resize"};

/// A flag whose value the help calls `type`. It takes one each time, lest a list swallow MODEL.
CLI::Option* addValue(CLI::App& command, const char* flag, const char* type, auto& variable,
                      const std::string& help) {
  return command.add_option(flag, variable, help)->type_name(type)->allow_extra_args(false);
}

void addMachine(CLI::App& command, Arguments& arguments) {
  command
      .add_option("--device", arguments.options.device,
                  "auto, cpu, cuda[:N], hip[:N] or opencl[:N]")
      ->capture_default_str();
  command
      .add_option("--threads", arguments.options.threads,
                  "The most for running and compiling; one for each core by default")
      ->check(CLI::Range(1, 1024));
  addValue(command, "--shape", "NAME=SIZES", arguments.shapes,
           "Pins an input, x=1x3x224x224, or limits it, ids=1..64x1..512");
  addValue(command, "--plugin", "FILE", arguments.plugins,
           "A shared library of your own operators");
  addValue(command, "--wide", "NODE", arguments.options.wideNodes,
           "A node that stays float32; * is a wildcard");
}

void addPrecision(CLI::App& command, Arguments& arguments, const std::string& help) {
  command.add_option("--precision", arguments.precision, help)
      ->check(CLI::IsMember({"fp32", "tf32", "fp16", "bf16"}));
}

void addCompiling(CLI::App& command, Arguments& arguments) {
  addMachine(command, arguments);
  addPrecision(command, arguments,
               "What matmuls' operands round to, on a GPU; fp32, or a saved engine's, by default");
  command.add_option("--streams", arguments.options.streams, "The most to use on a GPU")
      ->check(CLI::Range(1, 16))
      ->capture_default_str();
}

void addSamples(
    CLI::App& command, Arguments& arguments,
    const std::string& purpose = "Typical inputs: what they overflow in fp16 stays float32") {
  addValue(command, "--samples", "DIR", arguments.samples, purpose);
}

void addBudget(CLI::App& command, Arguments& arguments) {
  addValue(command, "--max-error", "E", arguments.maxError,
           "Chooses each node's precision, for a relative L2 error within E")
      ->needs("--samples");
  addValue(command, "--check", "DIR", arguments.checks,
           "Other inputs, on which to measure the error");
}

void addRunning(CLI::App& command, Arguments& arguments) {
  addCompiling(command, arguments);
  command.add_flag("--tune", arguments.options.tune,
                   "Measures each kernel's schedules, and caches the choice");
  addValue(command, "--tune-log", "FILE", arguments.tuneLog,
           "Tunes afresh, and writes every measurement");
  command.add_flag("--step-by-step", arguments.options.stepByStep,
                   "Waits for each kernel, to name one that fails");
}

void addModel(CLI::App& command, Arguments& arguments) {
  command.add_option("MODEL", arguments.model, "An .onnx, .onnxtxt or .smalti file")->required();
}

CLI::Option* addInputFiles(CLI::App& command, Arguments& arguments) {
  return addValue(command, "-i,--input", "[NAME=]FILE", arguments.inputs,
                  "A .npy, .pb or image file, or a literal: sr=16000");
}

void addImages(CLI::App& command, Arguments& arguments) {
  addValue(command, "--mean", "A,B,C", arguments.images.mean,
           "Subtracted from an image's channels, once scaled to 0..1")
      ->delimiter(',');
  addValue(command, "--std", "A,B,C", arguments.images.deviation, "Then divides them")
      ->delimiter(',');
  command
      .add_option("--resize", arguments.images.resize, "How an image takes the input's proportions")
      ->check(CLI::IsMember({"stretch", "crop"}))
      ->capture_default_str();
}

void addInputs(CLI::App& command, Arguments& arguments) {
  addModel(command, arguments);
  addInputFiles(command, arguments);
  addImages(command, arguments);
  addSamples(command, arguments);
  addRunning(command, arguments);
}

void addSampleSources(CLI::App& command, Arguments& arguments) {
  command.add_option("SAMPLE", arguments.sampleSources,
                     "Files, folders, or - for a list of them on the standard input");
}

void addState(CLI::App& command, Arguments& arguments) {
  addValue(command, "--state", "INPUT=OUTPUT", arguments.states,
           "Feeds an output back to an input: 'past.*=present.*'");
}

void addGenerator(CLI::App& build, Arguments& arguments) {
  CLI::Option* generator =
      build
          .add_flag("--generator", arguments.forGenerator,
                    "Saves a language model's code for smalti-text and Generator")
          ->excludes("--shape", "--state", "--pin", "--samples", "--max-error", "--tune",
                     "--tune-log", "--labels");
  const auto addSize = [&](const char* flag, auto& size, const char* help) {
    addValue(build, flag, "N", size, help)->capture_default_str()->needs(generator);
  };
  GeneratorOptions& sizes = arguments.generator;
  addSize("--context-length", sizes.contextLength, "Tokens in a sequence; 0 takes the model's");
  addSize("--cache-tokens", sizes.cacheTokens,
          "Tokens in the KV cache; 0 is 16384, or the context if that is more");
  addSize("--page-tokens", sizes.pageTokens, "Tokens in a page of the KV cache");
  addSize("--max-sequences", sizes.maxSequences, "Sequences that run at once");
  addSize("--max-step-tokens", sizes.maxStepTokens, "Tokens in one run of the model");
  build.add_flag("--fp8-cache", sizes.fp8Cache, "Rounds the KV cache to float8")->needs(generator);
}

void addCommands(CLI::App& app, Arguments& arguments) {
  CLI::App& run = *app.add_subcommand("run", "Runs a model once, or on many samples");
  addInputs(run, arguments);
  addSampleSources(run, arguments);
  addState(run, arguments);
  addValue(run, "--batch", "N", arguments.batch,
           "The most rows of samples in one run; 8 on a CPU and 32 on a GPU by default")
      ->check(CLI::Range(1, 65536));
  addValue(run, "-o,--output", "DIR", arguments.output,
           "Gets NAME.npy for each output; for samples, FILE.jsonl gets JSON lines");
  addValue(run, "--labels", "FILE", arguments.labels, "Names the top classes; one name a line");

  CLI::App& bench = *app.add_subcommand("bench", "Times a model; inputs not given are made up");
  addInputs(bench, arguments);
  addValue(bench, "-o,--output", "DIR", arguments.output, "Gets NAME.npy for each output");
  bench.add_flag("--json", arguments.json, "Prints the figures as JSON");
  bench.add_flag("--profile", arguments.profile, "Times each kernel too");
  addValue(bench, "--trace", "FILE", arguments.trace, "Writes the kernels' timeline for Perfetto");
  bench.add_option("--seconds", arguments.seconds, "Roughly how long to measure")
      ->check(CLI::Range(0.0, 3600.0))
      ->capture_default_str();
  addValue(bench, "--warm-up", "N", arguments.warmUpRuns,
           "Untimed runs after the first; by default, for a fifth of --seconds")
      ->check(CLI::Range(0, 1000000));
  addValue(bench, "--concurrency", "N", arguments.concurrency,
           "Measures the throughput of N callers at once")
      ->check(CLI::Range(1, 1024));

  CLI::App& verify = *app.add_subcommand("verify", "Checks ONNX test folders, found recursively");
  verify.add_option("DIR", arguments.folders, "Holds model.onnx and test_data_set_*")->required();
  verify.add_option("--rtol", arguments.relativeTolerance, "Relative tolerance of each element")
      ->check(CLI::Range(0.0, 1e30))
      ->capture_default_str();
  verify.add_option("--atol", arguments.absoluteTolerance, "Absolute tolerance of each element")
      ->check(CLI::Range(0.0, 1e30))
      ->capture_default_str();
  addRunning(verify, arguments);

  CLI::App& inspect =
      *app.add_subcommand("inspect", "Shows a model's inputs and outputs, plan or code");
  addModel(inspect, arguments);
  CLI::Option* plan = inspect.add_flag("--plan", arguments.plan,
                                       "Lists kernels, streams, memory and refused fusions");
  inspect.add_option("--emit", arguments.emit, "Prints one stage of compilation")
      ->check(CLI::IsMember({"imported", "graph", "kernels", "tile", "llvm", "asm", "plan"}))
      ->excludes(plan);
  addValue(inspect, "-o,--output", "FILE", arguments.output,
           "Writes here; a plan named *.html is a page");
  inspect.add_option("--target", arguments.target,
                     "Compiles for sm_90a, sm_80, x86-64-v3... with no such device");
  addInputFiles(inspect, arguments)->excludes("--emit", "--target");
  inspect
      .add_flag("--profile", arguments.profile,
                "Runs the model, and adds each kernel's time to the plan")
      ->excludes("--emit", "--target");
  addImages(inspect, arguments);
  addSamples(inspect, arguments);
  addCompiling(inspect, arguments);

  CLI::App& compare = *app.add_subcommand(
      "compare",
      "Checks a model against the reference interpreter, or judges another against it on samples");
  addInputs(compare, arguments);
  compare.add_option("OTHER", arguments.otherModel,
                     "A changed form of MODEL, such as a quantized one");
  addSampleSources(compare, arguments);
  compare.add_option("--tolerance", arguments.tolerance, "The largest relative L2 error")
      ->check(CLI::Range(1e-30, 1e30));

  CLI::App& build = *app.add_subcommand("build", "Saves an engine that loads without compiling");
  addInputs(build, arguments);
  addValue(build, "-o,--output", "FILE", arguments.output, "The engine, named *.smalti")
      ->required();
  addValue(build, "--target", "T[,T...]", arguments.targets,
           "native, or sm_90a, sm_80, x86-64-v3... with no such device")
      ->delimiter(',');
  build.add_flag("--compact", arguments.compact,
                 "Leaves out the packed weights: smaller, and slower to load");
  build.get_option("--samples")
      ->description(
          "Typical inputs: their code is saved, and what they overflow in fp16 stays float32");
  addState(build, arguments);
  addValue(build, "--pin", "NAME=VALUE", arguments.pins,
           "Makes an input a constant: sr=16000, or a file");
  addValue(build, "--labels", "FILE", arguments.labels, "The names of the classes, for run to use");
  addBudget(build, arguments);
  build.get_option("--max-error")
      ->excludes("--precision", "--state", "--pin", "--tune", "--tune-log");
  build.get_option("--check")->needs("--max-error");
  addGenerator(build, arguments);

  for (CLI::App* command : {&run, &bench, &verify, &compare}) {
    command->add_option("--target", arguments.target,
                        "Runs an earlier NVIDIA GPU's code on this one: sm_80, sm_75...");
  }

  CLI::App& quantize = *app.add_subcommand("quantize", "Writes a quantized ONNX model");
  addModel(quantize, arguments);
  quantize.add_option("--to", arguments.format, "The type of the weights")
      ->check(CLI::IsMember({"int8", "fp8", "int4"}))
      ->required();
  addValue(quantize, "-o,--output", "FILE", arguments.output, "The new model")->required();
  addSamples(quantize, arguments, "Typical inputs to calibrate on: a file or a folder for each");
  addBudget(quantize, arguments);
  addPrecision(quantize, arguments, "What the new model will run with, under --max-error");
  quantize.get_option("--precision")->needs("--max-error");
  addImages(quantize, arguments);
  addMachine(quantize, arguments);

  app.add_subcommand("devices", "Lists the devices");
}

/// Refuses the flags that the command would otherwise ignore.
void checkFlagsMatter(const CLI::App& command, const Arguments& arguments) {
  const auto refuse = [&](const std::string& flag, const std::string& reason) {
    const CLI::Option* option = command.get_option_no_throw(flag);
    if (option != nullptr && option->count() > 0) throw CLI::ValidationError(flag, reason);
  };
  for (const CLI::Option* option : command.get_options()) {
    if (std::ranges::count(option->results(), "") > 0)
      throw CLI::ValidationError(option->get_name(), "its value is empty");
  }
  if (arguments.output == "-") refuse("--output", "leave it out to write to the standard output");
  if (arguments.command == "build") {
    refuse("--streams", "an engine does not keep it; give it when you run the engine");
    if (arguments.options.tune || !arguments.tuneLog.empty()) return;
    for (const char* flag : {"--input", "--step-by-step"})
      refuse(flag, "build runs the model only with --tune");
    return;
  }
  if (arguments.command == "bench" && arguments.output.ends_with(".html"))
    refuse("--output", "it is a folder of outputs; `inspect --profile` writes the plan's page");
  if (arguments.command == "inspect" && !arguments.plan && !arguments.profile &&
      arguments.emit.empty() && !arguments.output.ends_with(".html")) {
    refuse("--input", "it needs --plan");
    refuse("--target", "it needs --plan or --emit");
  }
  if (readsImages(arguments)) return;
  for (const char* flag : imageFlags)
    refuse(flag, "--mean, --std and --resize apply to images, and there is none");
}

/// The value of an image flag that an engine keeps: empty for its default, and nothing if the file
/// is no engine.
std::optional<std::string> savedImageFlag(const std::string& path, const std::string& flag) try {
  std::optional<EngineInfo> engine = path.empty() ? std::nullopt : readEngineInfo(path);
  if (!engine) return std::nullopt;
  // Earlier engines have the dashes too.
  return engine->notes[engine->notes.contains(flag) ? flag : flag.substr(2)];
} catch (const Error&) {
  return std::nullopt;  // The command meets the same error when it opens the model
}

/// Notes the image flags that are given, and takes the others from a saved engine.
void completeImageFlags(CLI::App& command, Arguments& arguments) {
  const bool hasImages = readsImages(arguments);
  for (const char* flag : imageFlags) {
    CLI::Option* option = command.get_option_no_throw(flag);
    if (option == nullptr) continue;
    if (option->count() > 0) {
      arguments.imageFlags[option->get_lnames().front()] =
          fmt::to_string(fmt::join(option->results(), ","));
    } else if (hasImages) {
      const auto own = savedImageFlag(arguments.model, flag);
      const auto other = savedImageFlag(arguments.otherModel, flag);
      if (own && other && own != other)
        throw CLI::ValidationError(flag,
                                   "the two engines differ in it; give the one to use for both");
      if (const std::string kept = own.value_or(other.value_or("")); !kept.empty())
        option->add_result(kept)->run_callback();
    }
  }
}

}  // namespace

std::variant<Arguments, Exit> parseArguments(int count, char** words) {
  Arguments arguments;
  CLI::App app("Smalti runs ONNX models as fused, generated kernels.", "smalti");
  app.set_version_flag("--version", "smalti " + std::string(version()));
  app.require_subcommand(0, 1);
  addCommands(app, arguments);
  try {
    app.parse(count, words);
    for (CLI::App* command : app.get_subcommands()) {
      arguments.command = command->get_name();
      checkFlagsMatter(*command, arguments);
      completeImageFlags(*command, arguments);
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? Exit::Done : Exit::InvalidInput;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return Exit::InvalidInput;
  }
  return arguments;
}

}  // namespace smalti::cli
