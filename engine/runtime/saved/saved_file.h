#pragma once

// The file of a saved engine. Numbers are little-endian.
//
//   bytes 0-7     "\x89SMALTI\n"
//         8-15    the version of this layout, 2
//         16-31   the manifest's offset and size
//         32-63   the manifest's digest
//   then blobs, each on a multiple of 4096 bytes, and last the manifest (manifest.h)
//
// Version 1 differs only in its blobs' digests.

#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>

#include "engine/runtime/loading/store.h"
#include "engine/runtime/saved/manifest.h"
#include "engine/runtime/saved/medium.h"
#include "importers/files/draft_file.h"
#include "ops/support/fork.h"

namespace smalti::internal::engine::saved {

/// Whether these are the first bytes of a saved engine.
bool startsEngine(std::string_view bytes);
/// By its first bytes, or else by its name.
bool isEngine(const std::filesystem::path& path);

/// Gives blobs, each checked against its digest as it is read. Whatever happens to a file after it
/// is opened, no other bytes can come of it. Safe to use from several threads.
class Reader {
 public:
  /// Reads only the manifest.
  explicit Reader(const std::filesystem::path& path) : Reader(inFile(path), path) {}
  /// `name` is for messages.
  Reader(std::unique_ptr<Medium> medium, std::string name);

  const std::string& name() const { return name_; }
  int format() const { return static_cast<int>(version_); }
  const Manifest& manifest() const { return manifest_; }
  /// Tells this engine from every other.
  const std::string& digest() const { return digest_; }
  importers::ModelFiles readModel() const;
  /// Nothing if the file no longer holds the blob.
  std::optional<importers::FileBytes> tryToRead(uint32_t blob) const;
  Store::Unread open(uint32_t blob) const;
  /// Whether one of those two has failed.
  bool hasFailed() const { return hasFailed_; }
  /// Throws if any blob that has not been read is damaged.
  void checkTheRest() const;

 private:
  importers::FileBytes read(uint32_t blob) const;
  void checkRange(uint64_t offset, uint64_t size) const;
  void checkDigest(uint32_t blob, const std::string& digest) const;

  std::unique_ptr<const Medium> file_;
  std::string name_;
  Manifest manifest_;
  uint64_t version_ = 0;
  std::string digest_;
  mutable std::vector<std::atomic<bool>> checked_;  ///< For each blob
  mutable std::atomic<bool> hasFailed_ = false;
  /// The model and a CPU's kernels may want the same blob, and then share it.
  mutable std::vector<std::weak_ptr<std::byte>> copies_;
  mutable ops::ForkSafeMutex mutex_;  ///< Guards those
};

/// The file appears at `path` only when it is whole.
class Writer {
 public:
  explicit Writer(const std::filesystem::path& path);

  /// The position of a blob with these bytes. Safe to call from several threads.
  uint32_t add(std::string_view bytes);
  /// Adds the blobs to `manifest`, and writes it.
  void finish(Manifest manifest);

 private:
  importers::DraftFile file_;
  std::mutex mutex_;
  std::vector<Blob> blobs_;
  std::map<std::string, uint32_t> byDigest_;
  uint64_t end_;
};

}  // namespace smalti::internal::engine::saved
