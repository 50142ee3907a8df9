#include "image_flags.h"

#include <smalti/error.h>
#include <smalti/saved.h>

#include <algorithm>

#include "image.h"

namespace smalti::cli {
namespace {

namespace fs = std::filesystem;

/// `input` is FILE or NAME=FILE, and both may hold "=".
bool namesImage(const std::string& input) {
  const size_t equals = input.find('=');
  return isImage(input) || (equals != input.npos && namesImage(input.substr(equals + 1)));
}

/// A folder that cannot be read may, so that the complaint is about the folder.
bool mayHoldImages(const std::string& folder) try {
  if (folder.empty()) return false;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (isImage(entry.path())) return true;
    if (!entry.is_directory()) continue;
    for (const fs::directory_entry& inner : fs::directory_iterator(entry)) {
      if (isImage(inner.path())) return true;
    }
  }
  return false;
} catch (const fs::filesystem_error&) {
  return true;
}

}  // namespace

bool readsImages(const Arguments& arguments) {
  return std::ranges::any_of(arguments.inputs, namesImage) || mayHoldImages(arguments.samples) ||
         mayHoldImages(arguments.checks);
}

std::map<std::string, std::string> savedImageFlags(const Arguments& arguments) try {
  if (!readsImages(arguments)) return {};
  return readEngineNotes(arguments.model);
} catch (const Error&) {
  return {};  // The command meets the same error when it opens the model
}

}  // namespace smalti::cli
