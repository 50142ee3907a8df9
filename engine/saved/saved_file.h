#pragma once

// The file of a saved engine. Numbers are little-endian.
//
//   bytes 0-7     "\x89SMALTI\n"
//         8-15    the version of this layout, 1
//         16-31   the manifest's offset and size
//         32-63   the manifest's digest
//   then blobs, each on a multiple of 4096 bytes, and last the manifest (manifest.proto)

#include <cstdio>
#include <filesystem>
#include <map>
#include <mutex>

#include "importers/mapped_file.h"
#include "manifest.pb.h"

namespace smalti::engine::saved {

/// A file that has been mapped, and checked against all its digests.
class Reader {
 public:
  explicit Reader(const std::filesystem::path& path);

  const Manifest& manifest() const { return manifest_; }
  std::map<std::string, importers::MappedFile> blobsOf(
      const google::protobuf::RepeatedPtrField<Entry>& entries) const;

 private:
  importers::MappedFile slice(uint64_t offset, uint64_t size) const;

  importers::MappedFile file_;
  Manifest manifest_;
};

/// Writes a draft beside `path`, which takes that name only when it is whole.
class Writer {
 public:
  explicit Writer(const std::filesystem::path& path);
  ~Writer();

  /// The position of a blob with these bytes. Safe to call from several threads.
  uint32_t add(std::string_view bytes);
  /// Adds the blobs to `manifest`, and writes it.
  void finish(Manifest manifest);

 private:
  void write(uint64_t offset, std::string_view bytes);
  [[noreturn]] void fail() const;

  std::string path_;
  std::string draft_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  std::mutex mutex_;
  std::vector<Blob> blobs_;
  std::map<std::string, uint32_t> byDigest_;
  uint64_t end_;
};

}  // namespace smalti::engine::saved
