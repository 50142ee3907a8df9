#include "engine/compiler/cache/disk_cache.h"

#include <fcntl.h>
#include <link.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

namespace smalti::internal::engine {
namespace {

constexpr size_t digestLength = 32;

/// The GNU build id among a segment's notes, or nothing.
std::string_view buildIdIn(std::string_view notes, size_t alignment) {
  const auto padded = [&](size_t bytes) { return (bytes + alignment - 1) / alignment * alignment; };
  for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= notes.size();) {
    ElfW(Nhdr) note;
    std::memcpy(&note, notes.data() + at, sizeof note);
    const size_t contents = padded(at + sizeof note + note.n_namesz);
    if (note.n_type == NT_GNU_BUILD_ID) return notes.substr(contents, note.n_descsz);
    at = padded(contents + note.n_descsz);
  }
  return {};
}

/// The linker's hash of the library or program that holds this function.
std::string findBuildId() {
  std::string result;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* found) {
        const auto here = reinterpret_cast<uintptr_t>(&findBuildId);
        bool holdsUs = false;
        std::string_view id;
        for (int i = 0; i < object->dlpi_phnum; ++i) {
          const auto& segment = object->dlpi_phdr[i];
          const uintptr_t start = object->dlpi_addr + segment.p_vaddr;
          holdsUs |= segment.p_type == PT_LOAD && here >= start && here < start + segment.p_memsz;
          if (segment.p_type == PT_NOTE && id.empty()) {
            id = buildIdIn({reinterpret_cast<const char*>(start), segment.p_memsz},
                           segment.p_align == 8 ? 8 : 4);
          }
        }
        if (holdsUs) *static_cast<std::string*>(found) = id;
        return static_cast<int>(holdsUs);
      },
      &result);
  return result;
}

}  // namespace

DiskCache DiskCache::standard() {
  for (const auto& [variable, below] : {std::pair{"SMALTI_CACHE_DIR", ""},
                                        {"XDG_CACHE_HOME", "/smalti"},
                                        {"HOME", "/.cache/smalti"}}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0')
      return DiskCache(std::string(folder) + below + "/kernels");
  }
  return DiskCache("");
}

const std::string& buildDigest() {
  static const std::string id = findBuildId();
  static const std::string digest = id.empty() ? "" : digestOf({id});
  return digest;
}

std::string DiskCache::pathOf(std::string_view key) const {
  if (folder_.empty() || buildDigest().empty()) return {};
  return folder_ + "/" + digestOf({buildDigest(), key});
}

// An entry is the digest of its key and its bytes, and then the bytes.

std::optional<std::string> DiskCache::read(std::string_view key) const {
  std::ostringstream contents;
  contents << std::ifstream(pathOf(key), std::ios::binary).rdbuf();
  const std::string_view entry = contents.view();
  if (entry.size() < digestLength) return std::nullopt;
  const std::string_view bytes = entry.substr(digestLength);
  if (!entry.starts_with(digestOf({key, bytes}))) return std::nullopt;
  utimensat(AT_FDCWD, pathOf(key).c_str(), nullptr, 0);  // Marks it as used
  return std::string(bytes);
}

void DiskCache::write(std::string_view key, std::string_view bytes) const {
  const std::string path = pathOf(key);
  if (path.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(folder_, ignored);
  std::string draft = path + ".XXXXXX";
  const int file = mkstemp(draft.data());
  if (file < 0) return;
  const std::string entry = digestOf({key, bytes}).append(bytes);
  const bool whole = ::write(file, entry.data(), entry.size()) == std::ssize(entry);
  if (close(file) != 0 || !whole || std::rename(draft.c_str(), path.c_str()) != 0) {
    unlink(draft.c_str());
  }
  if (path.ends_with("00")) trim();
}

void DiskCache::trim() const {
  // A killed writer's draft is never used, and so goes in its turn.
  std::multimap<std::pair<int64_t, int64_t>, std::pair<std::string, int64_t>> byLastUse;
  int64_t total = 0;
  std::error_code error;
  for (std::filesystem::directory_iterator file(folder_, error), end; !error && file != end;
       file.increment(error)) {
    const std::string stem = file->path().stem();
    const bool isOurs = stem.size() == digestLength &&
                        stem.find_first_not_of("0123456789abcdef") == std::string::npos;
    struct stat status{};
    if (!isOurs || lstat(file->path().c_str(), &status) != 0) continue;
    const int64_t bytes = (status.st_size / 4096 + 1) * 4096;
    byLastUse.insert({{status.st_mtim.tv_sec, status.st_mtim.tv_nsec}, {file->path(), bytes}});
    total += bytes;
  }
  for (const auto& [time, entry] : byLastUse) {
    if (total <= mostBytes_) return;
    unlink(entry.first.c_str());
    total -= entry.second;
  }
}

}  // namespace smalti::internal::engine
