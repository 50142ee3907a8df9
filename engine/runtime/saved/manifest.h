#pragma once

// What a saved engine holds; saved_file.h gives the layout around it. In the file it is a Protocol
// Buffers message, whose fields manifest.cpp numbers.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace smalti::internal::engine::saved {

using Texts = std::map<std::string, std::string>;
/// By key, a position in Manifest::blobs. Equal contents share one.
using Entries = std::map<std::string, uint64_t>;

struct Blob {
  uint64_t offset = 0;
  uint64_t size = 0;
  std::string digest;  ///< piecewiseDigestOf its bytes; in version 1, digestOf
};

struct InputShape {
  std::string input;
  std::vector<int64_t> low;
  std::vector<int64_t> high;
};

struct Target {
  std::string name;     ///< As `smalti build` takes it
  std::string summary;  ///< What that stood for, for people
  std::string machine;  ///< The codegen::Target, as encoding.h writes it
};

struct Manifest {
  std::vector<Blob> blobs;

  // Enough for any release to compile for any device.
  Entries model;          ///< ONNX: the key "" is the ModelProto, and the rest its external data
  std::string precision;  ///< On GPUs: "float32", "tf32", "float16" or "bfloat16"
  std::vector<InputShape> shapes;
  std::vector<std::string> wideResults;  ///< As WideNodes has them
  std::vector<std::string> wideNodes;
  Texts states;     ///< Options::state
  Texts notes;      ///< BuildOptions::notes
  Texts generator;  ///< BuildOptions::generator, by the names of its members

  // For people.
  std::string release;
  Texts pins;  ///< The inputs that became initializers of `model`, with their values spelt out
  bool isCompact = false;
  bool hadSamples = false;

  // Of use only to the build of the engine that wrote them, but for the targets' texts.
  std::string build;
  std::vector<Target> targets;
  Entries products;  ///< Code, records, packed weights and tuned choices: see store.h
  std::string modelDigest;
  bool hasCustomOperators = false;
  std::string metadata;  ///< The model's, as encoding.h writes it
};

std::string serialise(const Manifest& manifest);
/// Nothing unless the bytes are such a message.
std::optional<Manifest> parseManifest(std::string_view bytes);

}  // namespace smalti::internal::engine::saved
