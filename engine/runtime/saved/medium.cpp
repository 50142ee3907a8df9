#include "engine/runtime/saved/medium.h"

#include "importers/files/input_file.h"

namespace smalti::internal::engine::saved {
namespace {

using importers::FileBytes;

class InFile final : public Medium {
 public:
  explicit InFile(const std::filesystem::path& path) : file_(path) {}

  size_t size() const override { return file_.size(); }
  FileBytes read(size_t offset, size_t size) const override { return file_.read(offset, size); }
  void readInto(std::span<char> bytes, size_t offset) const override {
    file_.readInto(bytes, offset);
  }
  void checkUnchanged() const override { file_.checkUnchanged(); }

 private:
  importers::InputFile file_;
};

class InMemory final : public Medium {
 public:
  explicit InMemory(FileBytes bytes) : bytes_(std::move(bytes)) {}

  size_t size() const override { return bytes_.size; }
  FileBytes read(size_t offset, size_t size) const override {
    constexpr uintptr_t alignment = 64;
    const FileBytes part{{bytes_.data, bytes_.data.get() + offset}, size};
    const bool isAligned = reinterpret_cast<uintptr_t>(part.data.get()) % alignment == 0;
    return isAligned ? part : importers::copyOf(part.text());
  }
  void readInto(std::span<char> bytes, size_t offset) const override {
    bytes_.text().copy(bytes.data(), bytes.size(), offset);
  }

 private:
  FileBytes bytes_;
};

}  // namespace

std::unique_ptr<Medium> inFile(const std::filesystem::path& path) {
  return std::make_unique<InFile>(path);
}

std::unique_ptr<Medium> inMemory(FileBytes bytes) {
  return std::make_unique<InMemory>(std::move(bytes));
}

}  // namespace smalti::internal::engine::saved
