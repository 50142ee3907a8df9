#include "importers/files/file_bytes.h"

#include <algorithm>

#include "importers/files/input_file.h"
#include "ops/types/tensor.h"

namespace smalti::internal::importers {

using namespace std::string_view_literals;

FileBytes readFile(const std::filesystem::path& path) {
  const InputFile file(path);
  FileBytes whole = file.read(0, file.size());
  file.checkUnchanged();
  return whole;
}

std::string_view withoutByteOrderMark(std::string_view text) {
  constexpr std::string_view mark = "\xEF\xBB\xBF";
  return text.substr(text.starts_with(mark) ? mark.size() : 0);
}

FileBytes copyOf(std::string_view bytes) {
  const auto owner =
      std::make_shared<ops::Tensor>(ops::ElementType::UInt8, std::vector{std::ssize(bytes)});
  bytes.copy(reinterpret_cast<char*>(owner->data()), bytes.size());
  return {{owner, owner->data()}, bytes.size()};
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

}  // namespace smalti::internal::importers
