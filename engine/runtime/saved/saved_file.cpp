#include "engine/runtime/saved/saved_file.h"

#include <climits>
#include <utility>

#include "engine/support/digest.h"
#include "engine/support/text.h"
#include "importers/files/input_file.h"
#include "ops/support/error.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine::saved {
namespace {

using importers::FileBytes;
using ops::invalidInput;

constexpr std::string_view magic = "\x89SMALTI\n";
constexpr uint64_t version = 2;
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

bool startsEngine(std::string_view bytes) { return bytes.starts_with(magic); }

bool isEngine(const std::filesystem::path& path) {
  std::error_code unknown;  // Whoever opens it says why it cannot be read
  return hasEnding(path.native(), ".smalti") || (std::filesystem::is_regular_file(path, unknown) &&
                                                 startsEngine(importers::InputFile(path).start()));
}

Reader::Reader(std::unique_ptr<Medium> medium, std::string name)
    : file_(std::move(medium)), name_(std::move(name)) {
  Preamble preamble{};
  file_->readInto({reinterpret_cast<char*>(&preamble), std::min(sizeof preamble, file_->size())},
                  0);
  if (!startsEngine({preamble.magic, sizeof preamble.magic}))
    invalidInput("it is not a saved engine");
  checkRange(0, sizeof preamble);
  version_ = preamble.version;
  if (version_ < 1 || version_ > version) {
    ops::unsupported("it is a saved engine of format {}, and this release reads formats up to {}",
                     preamble.version, version);
  }
  checkRange(preamble.manifestOffset, preamble.manifestSize);
  if (preamble.manifestSize > INT_MAX) refuse("its manifest is over 2 GB");
  const FileBytes bytes = file_->read(preamble.manifestOffset, preamble.manifestSize);
  digest_ = digestOf({bytes.text()});
  const bool isIntact =
      digest_ == std::string_view(preamble.manifestDigest, sizeof preamble.manifestDigest);
  std::optional<Manifest> parsed = isIntact ? parseManifest(bytes.text()) : std::nullopt;
  if (!parsed) refuse("its manifest does not match its checksum");
  manifest_ = std::move(*parsed);
  for (const Blob& blob : manifest_.blobs) checkRange(blob.offset, blob.size);
  for (const Entries* entries : {&manifest_.model, &manifest_.products}) {
    for (const auto& [key, blob] : *entries) {
      if (blob >= manifest_.blobs.size()) refuse("an entry has no bytes");
    }
  }
  checked_ = std::vector<std::atomic<bool>>(manifest_.blobs.size());
  copies_.resize(checked_.size());
}

void Reader::checkRange(uint64_t offset, uint64_t size) const {
  if (offset > file_->size() || size > file_->size() - offset) refuse("it is cut short");
}

void Reader::checkDigest(uint32_t position, const std::string& digest) const {
  const Blob& blob = manifest_.blobs[position];
  if (digest != blob.digest) {
    file_->checkUnchanged();
    refuse(fmt::format("the {} bytes at {} do not match their checksum", blob.size, blob.offset));
  }
  checked_[position] = true;
}

FileBytes Reader::read(uint32_t position) const {
  const Blob& blob = manifest_.blobs[position];
  std::unique_lock lock(mutex_);
  if (auto copy = copies_[position].lock()) return {std::move(copy), blob.size};
  lock.unlock();
  FileBytes bytes = file_->read(blob.offset, blob.size);
  checkDigest(position, version_ == 1 ? digestOf({bytes.text()}) : piecewiseDigestOf(bytes.text()));
  lock.lock();
  copies_[position] = bytes.data;
  return bytes;
}

importers::ModelFiles Reader::readModel() const {
  std::vector<bool> wanted(checked_.size());
  for (const auto& [name, blob] : manifest_.model) wanted[blob] = true;
  std::vector<FileBytes> blobs(wanted.size());
  parallelFor(blobs.size(), [&](size_t position) {
    if (wanted[position]) blobs[position] = read(position);
  });
  importers::ModelFiles files;
  for (const auto& [name, blob] : manifest_.model) files[name] = blobs[blob];
  return files;
}

std::optional<FileBytes> Reader::tryToRead(uint32_t blob) const try {
  return read(blob);
} catch (const ops::Error& error) {
  if (error.kind() != ops::ErrorKind::InvalidInput) throw;
  hasFailed_ = true;
  return std::nullopt;
}

Store::Unread Reader::open(uint32_t position) const {
  SMALTI_CHECK(version_ == version);
  const Blob& blob = manifest_.blobs[position];
  const auto read = [this, &blob](size_t offset, std::span<char> into) {
    try {
      file_->readInto(into, blob.offset + offset);
    } catch (const ops::Error&) {  // NOLINT(bugprone-empty-catch): the digest will be wrong
    }
  };
  return {blob.size, read, [this, &blob, position](const std::string& digest) {
            const bool isRight = digest == blob.digest;
            (isRight ? checked_[position] : hasFailed_) = true;
            return isRight;
          }};
}

void Reader::checkTheRest() const {
  parallelFor(checked_.size(), [&](size_t position) {
    if (checked_[position]) return;
    if (version_ == 1) return void(read(position));
    const Blob& blob = manifest_.blobs[position];
    std::string piece;
    std::vector<PieceHash> hashes;
    for (uint64_t done = 0; done < blob.size; done += piece.size()) {
      piece.resize(std::min(blob.size - done, digestPieceBytes));
      file_->readInto(piece, blob.offset + done);
      hashes.push_back(hashOfPiece(piece));
    }
    checkDigest(position, digestOfPieces(hashes));
  });
}

Writer::Writer(const std::filesystem::path& path) : file_(path), end_(sizeof(Preamble)) {}

uint32_t Writer::add(std::string_view bytes) {
  const std::string digest = piecewiseDigestOf(bytes);
  const std::scoped_lock lock(mutex_);
  const auto [known, isNew] = byDigest_.emplace(digest, blobs_.size());
  if (isNew) {
    const Blob& blob =
        blobs_.emplace_back(Blob{(end_ + page - 1) / page * page, bytes.size(), digest});
    file_.write(blob.offset, bytes);
    end_ = blob.offset + blob.size;
  }
  return known->second;
}

void Writer::finish(Manifest manifest) {
  manifest.blobs = blobs_;
  const std::string bytes = serialise(manifest);
  Preamble preamble{.version = version, .manifestOffset = end_, .manifestSize = bytes.size()};
  magic.copy(preamble.magic, sizeof preamble.magic);
  digestOf({bytes}).copy(preamble.manifestDigest, sizeof preamble.manifestDigest);
  file_.write(end_, bytes);
  file_.write(0, {reinterpret_cast<const char*>(&preamble), sizeof preamble});
  importers::DraftFile::publish({&file_});
}

}  // namespace smalti::internal::engine::saved
