#include "importers/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "ops/error.h"

namespace smalti::importers {
namespace {

using namespace ops;
using namespace std::string_view_literals;

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

[[noreturn]] void cannotRead() {
  invalidInput("cannot read the file: {}", std::generic_category().message(errno));
}

}  // namespace

MappedFile mapFile(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status{};
  if (file.number < 0 || fstat(file.number, &status) != 0) cannotRead();
  if (S_ISDIR(status.st_mode)) invalidInput("this is a folder, not a file");
  if (!S_ISREG(status.st_mode)) invalidInput("this is not a regular file");
  const size_t size = status.st_size;
  if (size == 0) return {};
  void* address =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.number, 0);
  if (address == MAP_FAILED) cannotRead();
  return {{static_cast<std::byte*>(address), [size](std::byte* data) { munmap(data, size); }},
          size};
}

std::string_view withoutByteOrderMark(std::string_view text) {
  constexpr std::string_view mark = "\xEF\xBB\xBF";
  return text.substr(text.starts_with(mark) ? mark.size() : 0);
}

std::string_view describeImpostor(std::string_view contents) {
  constexpr std::pair<std::string_view, std::string_view> signatures[] = {
      {"version https://git-lfs", "a Git LFS pointer; `git lfs pull` fetches the real file"},
      {"<!DOCTYPE", "a web page; download the raw file instead"},
      {"<!doctype", "a web page; download the raw file instead"},
      {"<html", "a web page; download the raw file instead"},
      {"<?xml", "an XML document"},
      {"\xff\xfe", "UTF-16 text; text must be saved as UTF-8"},
      {"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint"},
      {"\x1f\x8b", "a gzip archive"},
      {"\x80\x02", "a Python pickle, such as a PyTorch checkpoint"},
      {"GGUF", "a GGUF model"},
      {"\x89HDF", "an HDF5 file, such as a Keras model"},
      {"\x93NUMPY", "a NumPy array"},
      {"\x89PNG", "a PNG image"},
      {"\xff\xd8\xff", "a JPEG image"},
      {"{", "JSON text"},
  };
  if (contents.empty()) return "empty";
  const auto from = [&](size_t offset) {
    return contents.substr(std::min(offset, contents.size()));
  };
  if (from(5).starts_with("\0\0\0{"sv))
    return "a safetensors file, which holds weights but no graph";
  if (from(4).starts_with("TFL3")) return "a TensorFlow Lite model";
  if (from(4).starts_with("ORTM")) return "in ONNX Runtime's own format";
  contents = withoutByteOrderMark(contents);
  for (const auto& [signature, description] : signatures) {
    if (from(contents.find_first_not_of(" \t\r\n")).starts_with(signature)) return description;
  }
  return {};
}

}  // namespace smalti::importers
