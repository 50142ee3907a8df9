#pragma once

#include <smalti/generation.h>

#include <optional>
#include <variant>

#include "common/errors.h"
#include "common/image.h"

namespace smalti::cli {

/// The command line, as typed. Each command reads the part that is its own.
struct Arguments {
  std::string command;
  std::string model;
  std::string otherModel;  ///< That `compare` judges against it
  std::vector<std::string> folders;

  // How to compile
  Options options;        ///< Those that a flag sets as it stands; optionsOf completes them
  std::string precision;  ///< Empty if it is not given
  std::vector<std::string> shapes;
  std::vector<std::string> plugins;
  std::vector<std::string> states;
  std::string tuneLog;
  std::string samples;

  // Data
  std::vector<std::string> inputs;
  std::vector<std::string> sampleSources;  ///< Files, folders and "-"
  int64_t batch = 0;                       ///< Zero takes one that suits the model
  std::string output;
  ImageFlags images;
  std::string labels;

  // bench
  bool json = false;
  bool profile = false;
  std::string trace;
  double seconds = 1;
  std::optional<int> warmUpRuns;
  int concurrency = 1;

  // verify and compare
  double relativeTolerance = 1e-3;
  double absoluteTolerance = 1e-5;
  double tolerance = 0;  ///< Zero takes one that suits the precision

  // build
  std::vector<std::string> targets = {"native"};
  bool compact = false;
  std::vector<std::string> pins;
  bool forGenerator = false;
  GeneratorOptions generator;
  std::map<std::string, std::string> imageFlags;  ///< Those that were given, for the engine to keep

  // build and quantize
  std::optional<double> maxError;
  std::string checks;

  // quantize
  std::string format;

  // inspect
  bool plan = false;
  std::string emit;
  std::string target;
};

/// The arguments, or the exit status if help, the version or an error has been printed instead.
std::variant<Arguments, Exit> parseArguments(int count, char** words);

}  // namespace smalti::cli
