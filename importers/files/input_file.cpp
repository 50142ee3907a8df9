#include "importers/files/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "ops/support/error.h"
#include "ops/support/parallel.h"
#include "ops/types/tensor.h"

namespace smalti::internal::importers {
namespace {

[[noreturn]] void cannotRead() {
  invalidInput("cannot read the file: {}", std::generic_category().message(errno));
}

struct stat statusOf(int descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) cannotRead();
  return status;
}

InputFile::Version versionOf(const struct stat& status) {
  return {static_cast<int64_t>(status.st_dev), static_cast<int64_t>(status.st_ino), status.st_size,
          status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

}  // namespace

void refuseChangedFile() { invalidInput("the file changed while it was being read"); }

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(const std::filesystem::path& path)
    : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) cannotRead();
  try {
    const struct stat status = statusOf(descriptor_);
    if (S_ISDIR(status.st_mode)) invalidInput("this is a folder, not a file");
    if (!S_ISREG(status.st_mode)) invalidInput("this is not a regular file");
    size_ = status.st_size;
    version_ = versionOf(status);
  } catch (...) {
    close(descriptor_);
    throw;
  }
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::readInto(std::span<char> bytes, size_t offset) const {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        pread(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset)));
    if (count < 0) cannotRead();
    if (count == 0) refuseChangedFile();
    bytes = bytes.subspan(count);
    offset += count;
  }
}

FileBytes InputFile::read(size_t offset, size_t size) const {
  const auto owner =
      std::make_shared<Tensor>(ElementType::UInt8, std::vector{static_cast<int64_t>(size)});
  // One thread copies a few gigabytes a second, and mostly waits for fresh pages.
  constexpr size_t piece = 8 << 20;
  constexpr double nanosecondsPerByte = 0.25;
  inParallel((size + piece - 1) / piece, size * nanosecondsPerByte, [&](size_t first, size_t end) {
    const size_t begin = first * piece;
    readInto(owner->as<char>().subspan(begin, std::min(end * piece, size) - begin), offset + begin);
  });
  return {{owner, owner->data()}, size};
}

std::string InputFile::start() const {
  std::string bytes(std::min<size_t>(size_, 4096), '\0');
  readInto(bytes, 0);
  return bytes;
}

void InputFile::checkUnchanged() const {
  if (versionOf(statusOf(descriptor_)) != version_) refuseChangedFile();
}

FileBytes InputFile::map() const {
  if (size_ == 0) return {};
  void* address =
      mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor_, 0);
  if (address == MAP_FAILED) cannotRead();
  return {{static_cast<std::byte*>(address), [size = size_](void* data) { munmap(data, size); }},
          size_};
}

}  // namespace smalti::internal::importers
