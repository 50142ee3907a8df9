
#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <utility>

#include "engine/tensors/tensors.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

constexpr std::string_view magic = "\x93NUMPY";
constexpr size_t longestHeader = 1 << 20;
constexpr size_t largestRank = 64;

/// NumPy's kind of a type, which its size completes: 'f' and 4.
char kindOf(ElementType type) {
  return isFloat(type) ? 'f' : isSigned(type) ? 'i' : isUnsigned(type) ? 'u' : 'b';
}

struct Header {
  std::string description;  ///< "<f4"
  bool columnMajor = false;
  std::vector<int64_t> shape;
};

/// Reads a Python literal such as {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
Header parseHeader(std::string_view rest) {
  const auto expect = [](bool holds) {
    if (!holds) invalidInput("its .npy header is damaged");
  };
  const auto take = [&](std::string_view word) {
    rest.remove_prefix(std::min(rest.find_first_not_of(" \t\n\f\r"), rest.size()));
    const bool isNext = rest.starts_with(word);
    if (isNext) rest.remove_prefix(word.size());
    return isNext;
  };
  const auto takeText = [&] {
    expect(take("'") || take("\""));
    const size_t length = rest.find_first_of("'\"");
    expect(length != rest.npos);
    return std::exchange(rest, rest.substr(length + 1)).substr(0, length);
  };

  Header header;
  bool hasShape = false;
  for (expect(take("{")); !take("}"); take(",")) {
    const std::string_view key = takeText();
    expect(take(":"));
    if (key == "descr") {
      if (take("[")) invalidInput("it holds records with named fields, not numbers");
      header.description = takeText();
    } else if (key == "fortran_order") {
      header.columnMajor = take("True");
      expect(header.columnMajor || take("False"));
    } else {
      expect(key == "shape" && !std::exchange(hasShape, true) && take("("));
      for (; !take(")"); take(",")) {
        int64_t& size = header.shape.emplace_back();
        const auto [end, error] = std::from_chars(rest.begin(), rest.end(), size);
        expect(error == std::errc() && size >= 0 && header.shape.size() <= largestRank);
        rest = {end, rest.end()};
        take("L");  // Python 2's long integers end so
      }
    }
  }
  expect(hasShape && !header.description.empty());
  return header;
}

/// How the file stores an element: as one number, or as a real and an imaginary one.
struct Encoding {
  ElementType type;  ///< That we give it
  int numberBytes;
  int numbers;
  bool bigEndian;
};

Encoding encodingOf(std::string_view description) {
  std::string_view rest = description;
  const bool bigEndian = rest.starts_with('>');
  if (std::string_view("<>|=").find(rest[0]) != std::string_view::npos) rest.remove_prefix(1);
  for (int i = 0; i < static_cast<int>(ElementType::Index); ++i) {
    const auto type = static_cast<ElementType>(i);
    if (type != ElementType::BFloat16 && rest == fmt::format("{}{}", kindOf(type), bytesOf(type))) {
      return {type, bytesOf(type), 1, bigEndian};
    }
  }
  if (rest == "f16") return {ElementType::Float64, 16, 1, bigEndian};
  if (rest == "c8") return {ElementType::Float32, 4, 2, bigEndian};
  if (rest == "c16") return {ElementType::Float64, 8, 2, bigEndian};
  if (rest == "c32") return {ElementType::Float64, 16, 2, bigEndian};
  invalidInput("it holds NumPy's type \"{}\", not numbers", description);
}

/// Grows with what is really there, whatever size a header claims.
std::string readExactly(std::FILE* file, size_t bytes) {
  std::string contents;
  while (contents.size() < bytes) {
    const size_t start = contents.size();
    contents.resize(std::min(bytes, std::max<size_t>(2 * start, 1 << 20)));
    const size_t count = std::fread(contents.data() + start, 1, contents.size() - start, file);
    if (start + count < contents.size()) {
      invalidInput("it is cut short: {} bytes are missing", bytes - start - count);
    }
  }
  return contents;
}

Header readHeader(std::FILE* file) {
  std::array<char, 8> start{};
  const size_t count = std::fread(start.data(), 1, start.size(), file);
  if (std::ferror(file) != 0) invalidInput("{}", std::strerror(errno));
  const std::string_view opening(start.data(), count);
  if (opening.starts_with("PK")) invalidInput("it is an .npz archive; save each array as .npy");
  if (count < start.size() || !opening.starts_with(magic)) invalidInput("it is not a .npy file");
  const int version = static_cast<uint8_t>(start[magic.size()]);
  if (version < 1 || version > 3) unsupported("it is a .npy file of version {}", version);
  uint32_t length = 0;
  readExactly(file, version == 1 ? 2 : 4).copy(reinterpret_cast<char*>(&length), sizeof length);
  if (length > longestHeader) invalidInput("its .npy header is over {} bytes", longestHeader);
  return parseHeader(readExactly(file, length));
}

template <class Number>
void keepRealParts(const std::string& stored, const Encoding& encoding, Tensor& tensor) {
  for (int64_t i = 0; i < tensor.elements(); ++i) {
    std::array<Number, 2> parts{};
    const size_t size = encoding.numbers * sizeof(Number);
    std::memcpy(parts.data(), stored.data() + i * size, size);
    tensor.set(i, static_cast<double>(parts[0]));
    if (parts[1] != 0) invalidInput("element {} has an imaginary part", i);
    if (tensor.realAt(i) != parts[0] && !std::isnan(parts[0])) {
      invalidInput("element {} is a long double that float64 cannot hold", i);
    }
  }
}

Tensor decode(std::string& stored, const Encoding& encoding, const std::vector<int64_t>& shape) {
  if (encoding.bigEndian) {
    for (auto number = stored.begin(); number != stored.end(); number += encoding.numberBytes) {
      std::reverse(number, number + encoding.numberBytes);
    }
  }
  if (encoding.type == ElementType::Bool) {
    for (char& truth : stored) truth = static_cast<char>(truth != 0);
  }
  Tensor tensor(encoding.type, shape);
  if (encoding.numberBytes == 16) {
    keepRealParts<long double>(stored, encoding, tensor);
  } else if (encoding.numbers == 1) {
    std::memcpy(tensor.data(), stored.data(), stored.size());
  } else if (encoding.numberBytes == 8) {
    keepRealParts<double>(stored, encoding, tensor);
  } else {
    keepRealParts<float>(stored, encoding, tensor);
  }
  return tensor;
}

Tensor toRowMajor(const Tensor& stored) {
  const std::vector<int64_t>& shape = stored.shape();
  const int size = bytesOf(stored.type());
  Tensor tensor(stored.type(), shape);
  for (int64_t from = 0, elements = stored.elements(); from < elements; ++from) {
    int64_t to = 0;
    int64_t rest = from;
    for (const int64_t extent : shape) {
      to = to * extent + rest % extent;
      rest /= extent;
    }
    std::memcpy(tensor.data() + to * size, stored.data() + from * size, size);
  }
  return tensor;
}

}  // namespace

Tensor readNpy(const std::string& path) try {
  const File file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) invalidInput("{}", std::strerror(errno));
  const Header header = readHeader(file.get());
  const Encoding encoding = encodingOf(header.description);
  const int64_t elements = Tensor(encoding.type, header.shape, nullptr).elements();
  std::string stored = readExactly(file.get(), elements * encoding.numbers * encoding.numberBytes);
  const Tensor tensor = decode(stored, encoding, header.shape);
  return header.columnMajor ? toRowMajor(tensor) : tensor;
} catch (const Error& error) {
  throw Error(error.kind(), fmt::format("{}: {}", path, error.what()));
}

std::string npyHeader(ElementType type, const std::vector<int64_t>& shape, size_t leastBytes) {
  if (shape.size() > largestRank) unsupported("NumPy's largest rank is 64");
  std::string sizes;
  for (const int64_t size : shape) sizes += fmt::format("{}, ", size);
  const int size = bytesOf(type);
  std::string header = fmt::format("{{'descr': '{}{}{}', 'fortran_order': False, 'shape': ({}), }}",
                                   size == 1 ? '|' : '<', kindOf(type), size, sizes);
  constexpr size_t preamble = magic.size() + 4;
  const size_t bytes = std::max((preamble + header.size()) / 64 * 64 + 64, leastBytes);
  header.resize(bytes - preamble - 1, ' ');
  header.push_back('\n');
  const std::string length{static_cast<char>(header.size()), static_cast<char>(header.size() >> 8)};
  return std::string(magic) + '\1' + '\0' + length + header;
}

void writeNpy(const std::string& path, const Tensor& tensor) {
  if (tensor.type() == ElementType::BFloat16) {
    writeNpy(path, convertExactly(tensor, ElementType::Float32));
    return;
  }
  const std::string header = npyHeader(tensor.type(), tensor.shape());
  File file(std::fopen(path.c_str(), "wb"), std::fclose);
  if (!file) invalidInput("cannot write {}: {}", path, std::strerror(errno));
  const size_t bytes = tensor.bytes();
  if (std::fwrite(header.data(), 1, header.size(), file.get()) != header.size() ||
      (bytes > 0 && std::fwrite(tensor.data(), 1, bytes, file.get()) != bytes) ||
      std::fclose(file.release()) != 0) {
    internalError("cannot write {}: {}", path, std::strerror(errno));
  }
}

}  // namespace smalti::internal::engine
