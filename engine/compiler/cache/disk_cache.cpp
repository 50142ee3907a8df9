#include "engine/compiler/cache/disk_cache.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>

#include "engine/support/build_digest.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

constexpr size_t digestLength = 32;

std::string standardFolder(std::string_view name) {
  for (const auto& [variable, below] : {std::pair{"SMALTI_CACHE_DIR", "/"},
                                        {"XDG_CACHE_HOME", "/smalti/"},
                                        {"HOME", "/.cache/smalti/"}}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0') return (std::string(folder) + below).append(name);
  }
  return {};
}

std::string checksumOf(std::string_view key, std::string_view bytes) {
  return digestOf({key, piecewiseDigestOf(bytes)});
}

std::string_view checksumIn(const importers::FileBytes& entry) {
  return {entry.text().end(), digestLength};
}

bool writeAll(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::write(file, bytes.data(), bytes.size()));
    if (count <= 0) return false;
    bytes.remove_prefix(count);
  }
  return true;
}

}  // namespace

DiskCache DiskCache::ofKernels() { return DiskCache(standardFolder("kernels")); }

DiskCache DiskCache::ofWeights() {
  uint32_t megabytes = 8 << 10;
  if (const char* given = std::getenv("SMALTI_WEIGHT_CACHE_MB"); given != nullptr && *given != 0) {
    const char* end = given + std::strlen(given);
    const auto [last, error] = std::from_chars(given, end, megabytes);
    if (error != std::errc() || last != end)
      ops::invalidInput("SMALTI_WEIGHT_CACHE_MB is \"{}\", and must be a whole number", given);
  }
  return DiskCache(standardFolder("weights"), int64_t{megabytes} << 20);
}

std::string DiskCache::pathOf(std::string_view key) const {
  if (!keepsAny()) return {};
  return folder_ + "/" + digestOf({buildDigest(), key});
}

// An entry is the bytes, which so start a page, and then a checksum of them and their key.

bool DiskCache::holds(std::string_view key) const { return access(pathOf(key).c_str(), R_OK) == 0; }

std::optional<importers::FileBytes> DiskCache::map(std::string_view key) const {
  const int file = ::open(pathOf(key).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW);
  if (file < 0) return std::nullopt;
  // It may hold machine code, so nobody else may have had a hand in it.
  struct stat status{};
  const bool isOwn = fstat(file, &status) == 0 && S_ISREG(status.st_mode) &&
                     status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
  const size_t size = isOwn ? status.st_size : 0;
  void* address =
      size >= digestLength ? mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0) : MAP_FAILED;
  if (address != MAP_FAILED) futimens(file, nullptr);  // Marks it as used
  close(file);
  if (address == MAP_FAILED) return std::nullopt;
  importers::FileBytes entry{
      {static_cast<std::byte*>(address), [size](void* data) { munmap(data, size); }},
      size - digestLength};
  madvise(address, size, MADV_HUGEPAGE);  // Only a hint
  return entry;
}

std::optional<importers::FileBytes> DiskCache::read(std::string_view key) const {
  auto entry = map(key);
  return entry && checksumIn(*entry) == checksumOf(key, entry->text()) ? entry : std::nullopt;
}

std::optional<Store::Unread> DiskCache::open(std::string_view key) const {
  const auto entry = map(key);
  if (!entry) return std::nullopt;
  const auto read = [bytes = *entry](size_t offset, std::span<char> into) {
    bytes.text().copy(into.data(), into.size(), offset);
  };
  return Store::Unread{entry->size, read,
                       [bytes = *entry, key = std::string(key)](const std::string& digest) {
                         return checksumIn(bytes) == digestOf({key, digest});
                       }};
}

void DiskCache::write(std::string_view key, std::string_view bytes) const {
  const std::string path = pathOf(key);
  if (path.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(folder_).parent_path(), ignored);
  mkdir(folder_.c_str(), S_IRWXU);
  std::string draft = path + ".XXXXXX";
  const int file = mkostemp(draft.data(), O_CLOEXEC);
  if (file < 0) return;
  const bool whole =
      writeAll(file, bytes) && writeAll(file, checksumOf(key, bytes)) && fchmod(file, S_IRUSR) == 0;
  if (close(file) != 0 || !whole || std::rename(draft.c_str(), path.c_str()) != 0) {
    unlink(draft.c_str());
  }
  if (path.ends_with("00")) makeRoom();
}

bool DiskCache::makeRoom(int64_t bytes) const {
  if (!keepsAny() || bytes > mostBytes_ / 2) return false;
  // A killed writer's draft is never used, and so goes in its turn.
  std::multimap<std::pair<int64_t, int64_t>, std::pair<std::string, int64_t>> byLastUse;
  int64_t total = bytes;
  std::error_code error;
  for (std::filesystem::directory_iterator file(folder_, error), end; !error && file != end;
       file.increment(error)) {
    const std::string stem = file->path().stem();
    const bool isOurs = stem.size() == digestLength &&
                        stem.find_first_not_of("0123456789abcdef") == std::string::npos;
    struct stat status{};
    if (!isOurs || lstat(file->path().c_str(), &status) != 0) continue;
    const int64_t size = (status.st_size / 4096 + 1) * 4096;
    byLastUse.insert({{status.st_mtim.tv_sec, status.st_mtim.tv_nsec}, {file->path(), size}});
    total += size;
  }
  for (const auto& [time, entry] : byLastUse) {
    if (total <= mostBytes_) break;
    unlink(entry.first.c_str());
    total -= entry.second;
  }
  return true;
}

}  // namespace smalti::internal::engine
