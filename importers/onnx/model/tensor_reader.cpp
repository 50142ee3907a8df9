#include "importers/onnx/model/tensor_reader.h"

#include <onnx/onnx_pb.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <charconv>
#include <cstring>

#include "importers/onnx/model/model_files.h"
#include "importers/onnx/operators/node.h"
#include "importers/script/formats.h"
#include "ops/support/error.h"
#include "ops/support/parallel.h"

namespace smalti::internal::importers {
namespace {

namespace fs = std::filesystem;
using Proto = onnx::TensorProto;
using enum ElementType;

static_assert(std::endian::native == std::endian::little, "ONNX's raw data is little-endian");

constexpr std::pair<int, ElementType> typeCodes[] = {
    {Proto::BOOL, Bool},       {Proto::INT8, Int8},         {Proto::INT16, Int16},
    {Proto::INT32, Int32},     {Proto::INT64, Int64},       {Proto::UINT8, UInt8},
    {Proto::UINT16, UInt16},   {Proto::UINT32, UInt32},     {Proto::UINT64, UInt64},
    {Proto::FLOAT16, Float16}, {Proto::BFLOAT16, BFloat16}, {Proto::FLOAT, Float32},
    {Proto::DOUBLE, Float64},
};

constexpr std::pair<int, std::string_view> formatCodes[] = {
    {Proto::INT4, "int4"},
    {Proto::INT2, "int2"},
    {Proto::UINT4, "uint4"},
    {Proto::UINT2, "uint2"},
    {Proto::FLOAT8E4M3FN, "float8e4m3fn"},
    {Proto::FLOAT8E4M3FNUZ, "float8e4m3fnuz"},
    {Proto::FLOAT8E5M2, "float8e5m2"},
    {Proto::FLOAT8E5M2FNUZ, "float8e5m2fnuz"},
    {Proto::FLOAT8E8M0, "float8e8m0"},
    {Proto::FLOAT6E2M3, "float6e2m3"},
    {Proto::FLOAT6E3M2, "float6e3m2"},
    {Proto::FLOAT4E2M1, "float4e2m1"},
};

bool isInside(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

/// A model must not make us read the user's other files. Links may lead within the model's folder,
/// or within the folder that the model itself links to, as in a Hugging Face cache.
fs::path confine(const fs::path& model, const std::string& location) {
  const fs::path relative = fs::path(location).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == ".." ||
      location.find('\0') != std::string::npos) {
    invalidInput("it must be a relative path inside the model's folder");
  }
  try {
    const fs::path folder = fs::canonical(fs::absolute(model).parent_path());
    fs::path target = fs::canonical(folder / relative);
    if (!isInside(target, folder) && target.parent_path() != fs::canonical(model).parent_path()) {
      invalidInput("it links to a file outside the model's folder");
    }
    return target;
  } catch (const fs::filesystem_error& error) {
    invalidInput("cannot read the file, which belongs beside the model: {}",
                 error.code().message());
  }
}

size_t parseSize(const onnx::StringStringEntryProto& entry) {
  const std::string& text = entry.value();
  size_t size = 0;
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), size);
  if (failure != std::errc() || end != text.data() + text.size())
    invalidInput("external data has the {} \"{}\"", entry.key(), text);
  return size;
}

struct Reference {
  std::string location;
  size_t offset = 0;
  std::optional<size_t> length;

  explicit Reference(const Proto& proto) {
    for (const auto& entry : proto.external_data()) {
      if (entry.key() == "location") location = entry.value();
      if (entry.key() == "offset") offset = parseSize(entry);
      if (entry.key() == "length") length = parseSize(entry);
    }
  }
  std::string context() const { return fmt::format("external data \"{}\"", location); }
};

/// The length of a range of a file that begins with `start` and has `size` bytes.
size_t checkedLength(size_t offset, std::optional<size_t> length, std::string_view start,
                     size_t size) {
  // Weights may begin with any short signature, but not with this one.
  if (start.starts_with("version https://") && !describeImpostor(start).empty())
    invalidInput("the file is {}", describeImpostor(start));
  if (offset > size || length.value_or(0) > size - offset) {
    invalidInput("the file is truncated: it has {} bytes, and {} are needed from byte {}", size,
                 length.value_or(0), offset);
  }
  return length.value_or(size - offset);
}

FileBytes partOf(const FileBytes& file, size_t offset, std::optional<size_t> length) {
  const size_t size = checkedLength(offset, length, file.text(), file.size);
  return {{file.data, file.data.get() + offset}, size};
}

/// Elements that lie `width` bytes apart, each in the low bytes of its place.
struct Storage {
  const void* data;
  size_t bytes;
  int width;
};

template <class Number>
Storage storageOf(const google::protobuf::RepeatedField<Number>& field) {
  return {field.data(), field.size() * sizeof(Number), sizeof(Number)};
}

Storage storageOf(const Proto& proto, ElementType type) {
  if (proto.has_raw_data())
    return {proto.raw_data().data(), proto.raw_data().size(), bytesOf(type)};
  switch (type) {
    case Float32: return storageOf(proto.float_data());
    case Float64: return storageOf(proto.double_data());
    case Int64: return storageOf(proto.int64_data());
    case UInt32:
    case UInt64: return storageOf(proto.uint64_data());
    default: return storageOf(proto.int32_data());
  }
}

/// Codes are packed from the lowest bit up. int32_data holds a byte of them in each entry, or one
/// code if they do not divide a byte.
Tensor unpack(const SmallFormat& format, const Integers& shape, Storage storage) {
  const int64_t elements = Tensor(format.carrier(), shape, nullptr).elements();
  const int stride = storage.width > 1 && 8 % format.bits != 0 ? 8 : format.bits;
  const int64_t bytes = (elements * stride + 7) / 8;
  if (storage.bytes < bytes * storage.width) {
    invalidInput("{} elements of {} need {} bytes, but have {}", elements, format.name, bytes,
                 storage.bytes / storage.width);
  }
  const Tensor tensor(format.carrier(), shape);
  Tensor table(format.carrier(), {1 << format.bits});
  for (int code = 0; code < table.elements(); ++code) table.set(code, format.decode(code));
  const auto byteAt = [&](int64_t k) {
    return k < bytes ? static_cast<const uint8_t*>(storage.data)[k * storage.width] : 0;
  };
  const int width = bytesOf(format.carrier());
  inParallel(elements, 3.0 * elements, [&](int64_t first, int64_t end) {
    for (int64_t i = first, bit = first * stride; i < end; ++i, bit += stride) {
      const int code =
          (byteAt(bit / 8) | byteAt(bit / 8 + 1) << 8) >> bit % 8 & ((1 << format.bits) - 1);
      std::copy_n(table.data() + code * width, width, tensor.data() + i * width);
    }
  });
  return tensor;
}

}  // namespace

const SmallFormat* formatOf(int64_t code) {
  for (const auto& [known, name] : formatCodes) {
    if (known == code) return formatNamed(name);
  }
  return nullptr;
}

ElementType elementTypeOf(int64_t code) {
  if (const SmallFormat* format = formatOf(code)) return format->carrier();
  for (const auto& [known, type] : typeCodes) {
    if (known == code) return type;
  }
  if (code <= 0 || code > Proto::DataType_MAX) invalidInput("{} is not an element type", code);
  std::string name = Proto::DataType_Name(static_cast<int>(code));
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  unsupported("element type {} is not supported", name);
}

int codeOf(ElementType type, const SmallFormat* format) {
  for (const auto& [code, name] : formatCodes) {
    if (format != nullptr && format->name == name) return code;
  }
  for (const auto& [code, known] : typeCodes) {
    if (known == type) return code;
  }
  return Proto::UNDEFINED;
}

ModelFiles mapExternalData(onnx::ModelProto& model, const fs::path& file) {
  ModelFiles files;
  if (!model.has_graph()) return files;
  forEachTensor(model, [&](const Proto& tensor) {
    if (tensor.data_location() != Proto::EXTERNAL) return;
    const Reference wanted(tensor);
    if (files.contains(wanted.location)) return;
    files[wanted.location] = inContext(
        wanted.context(), [&] { return InputFile(confine(file, wanted.location)).map(); });
  });
  return files;
}

FileBytes TensorReader::copyFromDisk(const std::string& location, const Range& range) const {
  Copies& copies = copies_[location];
  if (copies.ranges.contains(range)) return copies.ranges.at(range);
  if (!file_) invalidInput("a model that is not a file has no folder");
  // Not kept open, since a model may have a file for each of thousands of tensors.
  const InputFile file(confine(*file_, location));
  if (copies.version && copies.version != file.version()) refuseChangedFile();
  copies.version = file.version();
  const size_t length = checkedLength(range.first, range.second, file.start(), file.size());
  copies.bytes += length;
  // Ranges that overlap could come to any amount, so they share one copy of the whole.
  const bool overlap = copies.bytes > file.size();
  const FileBytes copy = overlap ? file.read(0, file.size()) : file.read(range.first, length);
  file.checkUnchanged();
  return overlap ? partOf(files_[location] = copy, range.first, length)
                 : copies.ranges[range] = copy;
}

FileBytes TensorReader::externalData(const Proto& proto) const {
  const Reference wanted(proto);
  return inContext(wanted.context(), [&] {
    const std::lock_guard lock(mutex_);
    const auto file = files_.find(wanted.location);
    return file != files_.end() ? partOf(file->second, wanted.offset, wanted.length)
                                : copyFromDisk(wanted.location, {wanted.offset, wanted.length});
  });
}

Tensor TensorReader::read(const Proto& proto, const std::shared_ptr<const void>& owner) const {
  const ElementType type = elementTypeOf(proto.data_type());
  const Integers shape(proto.dims().begin(), proto.dims().end());
  const int64_t elements = Tensor(type, shape, nullptr).elements();
  if (proto.has_segment()) unsupported("tensors in segments are not supported");

  const SmallFormat* format = formatOf(proto.data_type());
  const ElementType stored = format ? UInt8 : type;
  Storage storage = storageOf(proto, stored);
  std::shared_ptr<const void> keeper = owner;
  if (proto.data_location() == Proto::EXTERNAL) {
    const FileBytes file = externalData(proto);
    storage = {file.data.get(), std::min<size_t>(file.size, elements * bytesOf(stored)),
               bytesOf(stored)};
    keeper = file.data;
  }
  if (format) return unpack(*format, shape, storage);
  if (storage.bytes != elements * storage.width) {
    invalidInput("{}{} needs {} elements, but has data for {}", nameOf(type),
                 toString(Shape(shape.begin(), shape.end())), elements,
                 1.0 * storage.bytes / storage.width);
  }
  auto* data = static_cast<std::byte*>(const_cast<void*>(storage.data));
  const int width = bytesOf(type);
  if (keeper && elements > 0 && type != Bool && storage.width == width &&
      reinterpret_cast<uintptr_t>(data) % width == 0) {
    return {type, shape, std::shared_ptr<std::byte>(keeper, data)};
  }
  Tensor tensor(type, shape);
  if (storage.width == width) {
    std::copy_n(data, storage.bytes, tensor.data());
  } else {
    for (int64_t i = 0; i < elements; ++i)
      std::memcpy(tensor.data() + i * width, data + i * storage.width, width);
  }
  if (type == Bool) {
    for (uint8_t& element : tensor.as<uint8_t>()) element = element != 0;
  }
  return tensor;
}

Tensor TensorReader::read(const onnx::SparseTensorProto& proto) const {
  const Tensor values = read(proto.values(), nullptr);
  Tensor dense(values.type(), {proto.dims().begin(), proto.dims().end()});
  if (values.elements() == 0) return dense;
  // Each value has either an offset or coordinates.
  const Tensor indices = read(proto.indices(), nullptr);
  const Integers extents = indices.shape().size() == 1 ? Integers{dense.elements()} : dense.shape();
  if (indices.type() != Int64 || indices.elements() != values.elements() * std::ssize(extents))
    invalidInput("a sparse tensor's indices do not fit its {} values", values.elements());
  const int width = bytesOf(values.type());
  const int64_t* index = indices.as<int64_t>().data();
  for (int64_t i = 0; i < values.elements(); ++i) {
    int64_t offset = 0;
    for (const int64_t extent : extents) {
      if (*index < 0 || *index >= extent)
        invalidInput("a sparse tensor's index {} is out of range", *index);
      offset = offset * extent + *index++;
    }
    std::copy_n(values.data() + i * width, width, dense.data() + offset * width);
  }
  return dense;
}

}  // namespace smalti::internal::importers
