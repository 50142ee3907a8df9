#include "importers/files/draft_file.h"

#include <fcntl.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>

#include "ops/support/error.h"

namespace smalti::internal::importers {
namespace {

namespace fs = std::filesystem;

constexpr mode_t permissions = 0666;  // Less the umask

int create(const fs::path& path) {
  return open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, permissions);
}

}  // namespace

DraftFile::DraftFile(fs::path path) : path_(std::move(path)) {
  if (exists(path_) && !is_regular_file(path_))
    ops::invalidInput("cannot write {}: it is not a regular file", path_.string());
  const fs::path name = unusedName();
  descriptor_ = open(name.parent_path().c_str(), O_RDWR | O_TMPFILE | O_CLOEXEC, permissions);
  // Some file systems, such as NFS, cannot make a file without a name.
  if (descriptor_ < 0) {
    descriptor_ = create(name);
    if (descriptor_ >= 0) unlink(name.c_str());
  }
  if (descriptor_ < 0)
    ops::invalidInput("cannot write {}: {}", path_.string(), std::strerror(errno));
}

DraftFile::~DraftFile() {
  close(descriptor_);
  if (!interim_.empty()) unlink(interim_.c_str());
}

fs::path DraftFile::unusedName() const {
  return absolute(path_).replace_filename(fmt::format(".smalti-{:08x}", std::random_device()()));
}

void DraftFile::check(bool succeeded) const {
  if (!succeeded) ops::internalError("cannot write {}: {}", path_.string(), std::strerror(errno));
}

void DraftFile::write(uint64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset)));
    check(count > 0);
    bytes.remove_prefix(count);
    offset += count;
  }
}

void DraftFile::takeInterimName() {
  const fs::path name = unusedName();
  const std::string self = fmt::format("/proc/self/fd/{}", descriptor_);
  if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0) {
    interim_ = name;
    return;
  }
  // A file that has lost its name cannot get one again, and is copied.
  const int copy = create(name);
  check(copy >= 0);
  interim_ = name;
  ssize_t count = 1;
  for (off_t offset = 0; count > 0;)
    count = TEMP_FAILURE_RETRY(sendfile(copy, descriptor_, &offset, 1 << 30));
  const bool copied = count == 0 && fsync(copy) == 0;
  check(close(copy) == 0 && copied);
}

void DraftFile::publish(std::initializer_list<DraftFile*> drafts) {
  for (const DraftFile* draft : drafts) draft->check(fsync(draft->descriptor_) == 0);
  for (DraftFile* draft : drafts) draft->takeInterimName();
  for (DraftFile* draft : drafts) {
    draft->check(std::rename(draft->interim_.c_str(), draft->path_.c_str()) == 0);
    draft->interim_.clear();
  }
}

}  // namespace smalti::internal::importers
