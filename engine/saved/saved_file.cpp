#include "engine/saved/saved_file.h"

#include <unistd.h>

#include <climits>
#include <cstring>
#include <random>

#include "engine/compilation/disk_cache.h"
#include "engine/support/parallel.h"
#include "ops/error.h"

namespace smalti::engine::saved {
namespace {

using importers::MappedFile;
using ops::invalidInput;

constexpr std::string_view magic = "\x89SMALTI\n";
constexpr uint64_t version = 1;
constexpr uint64_t page = 4096;

struct Preamble {
  char magic[8];
  uint64_t version;
  uint64_t manifestOffset;
  uint64_t manifestSize;
  char manifestDigest[32];
};
static_assert(sizeof(Preamble) == 64);

[[noreturn]] void refuse(std::string_view reason) {
  invalidInput("the saved engine is damaged: {}", reason);
}

}  // namespace

Reader::Reader(const std::filesystem::path& path) : file_(importers::mapFile(path)) {
  if (!file_.text().starts_with(magic)) invalidInput("it is not a saved engine");
  Preamble preamble;
  std::memcpy(&preamble, slice(0, sizeof preamble).data.get(), sizeof preamble);
  if (preamble.version != version) {
    ops::unsupported("it is a saved engine of format {}, and this release reads format {}",
                     preamble.version, version);
  }
  const std::string_view bytes = slice(preamble.manifestOffset, preamble.manifestSize).text();
  if (digestOf({bytes}) !=
          std::string_view(preamble.manifestDigest, sizeof preamble.manifestDigest) ||
      bytes.size() > INT_MAX ||
      !manifest_.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    refuse("its manifest does not match its checksum");
  }
  parallelFor(manifest_.blobs_size(), [&](size_t position) {
    const Blob& blob = manifest_.blobs(static_cast<int>(position));
    if (blob.offset() % page != 0 ||
        digestOf({slice(blob.offset(), blob.size()).text()}) != blob.digest()) {
      refuse(fmt::format("the {} bytes at {} do not match their checksum", blob.size(),
                         blob.offset()));
    }
  });
}

MappedFile Reader::slice(uint64_t offset, uint64_t size) const {
  if (offset > file_.size || size > file_.size - offset) refuse("it is cut short");
  return {{file_.data, file_.data.get() + offset}, size};
}

std::map<std::string, MappedFile> Reader::blobsOf(
    const google::protobuf::RepeatedPtrField<Entry>& entries) const {
  std::map<std::string, MappedFile> blobs;
  for (const Entry& entry : entries) {
    if (entry.blob() >= manifest_.blobs_size()) refuse("an entry has no bytes");
    const Blob& blob = manifest_.blobs(static_cast<int>(entry.blob()));
    blobs[entry.key()] = slice(blob.offset(), blob.size());
  }
  return blobs;
}

Writer::Writer(const std::filesystem::path& path)
    : path_(path),
      draft_(fmt::format("{}.{:08x}", path_, std::random_device()())),
      file_(nullptr, std::fclose),
      end_(sizeof(Preamble)) {
  const std::filesystem::file_status status = std::filesystem::status(path);
  if (exists(status) && !is_regular_file(status))
    invalidInput("cannot write {}: it is not a regular file", path_);
  file_.reset(std::fopen(draft_.c_str(), "wbx"));
  if (!file_) invalidInput("cannot write {}: {}", path_, std::strerror(errno));
}

Writer::~Writer() { std::remove(draft_.c_str()); }

void Writer::fail() const {
  ops::internalError("cannot write {}: {}", path_, std::strerror(errno));
}

void Writer::write(uint64_t offset, std::string_view bytes) {
  if (fseeko(file_.get(), static_cast<off_t>(offset), SEEK_SET) != 0 ||
      std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) {
    fail();
  }
}

uint32_t Writer::add(std::string_view bytes) {
  const std::string digest = digestOf({bytes});
  const std::scoped_lock lock(mutex_);
  const auto [known, isNew] = byDigest_.emplace(digest, blobs_.size());
  if (isNew) {
    Blob& blob = blobs_.emplace_back();
    blob.set_offset((end_ + page - 1) / page * page);
    blob.set_size(bytes.size());
    blob.set_digest(digest);
    write(blob.offset(), bytes);
    end_ = blob.offset() + blob.size();
  }
  return known->second;
}

void Writer::finish(Manifest manifest) {
  manifest.mutable_blobs()->Assign(blobs_.begin(), blobs_.end());
  const std::string bytes = manifest.SerializeAsString();
  Preamble preamble{.version = version, .manifestOffset = end_, .manifestSize = bytes.size()};
  magic.copy(preamble.magic, sizeof preamble.magic);
  digestOf({bytes}).copy(preamble.manifestDigest, sizeof preamble.manifestDigest);
  write(end_, bytes);
  write(0, {reinterpret_cast<const char*>(&preamble), sizeof preamble});
  if (std::fflush(file_.get()) != 0 || fsync(fileno(file_.get())) != 0 ||
      std::fclose(file_.release()) != 0 || std::rename(draft_.c_str(), path_.c_str()) != 0) {
    fail();
  }
}

}  // namespace smalti::engine::saved
