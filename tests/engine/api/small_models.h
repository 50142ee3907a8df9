#pragma once

// Models in ONNX's text syntax, and their tensors, through the public API.

#include <gtest/gtest.h>
#include <smalti/smalti.h>
#include <unistd.h>

#include <fstream>

namespace smalti {

using Floats = std::vector<float>;

/// A temporary file. A process has one at a time.
class ModelFile {
 public:
  ModelFile() = default;
  ModelFile(const ModelFile&) = delete;
  ~ModelFile() { unlink(path_.c_str()); }

  /// `text` is a graph from its inputs on.
  const std::string& write(const std::string& text, int opset = 20) const {
    std::ofstream(path_) << R"(<ir_version: 9, opset_import: ["local" : 1, "" : )" << opset
                         << "]> model " << text;
    return path_;
  }
  const std::string& path() const { return path_; }

 private:
  std::string path_ = testing::TempDir() + "smalti-" + std::to_string(getpid()) + ".onnxtxt";
};

/// On two threads of the CPU.
inline Model modelOf(const std::string& text, Options options = {}, int opset = 20) {
  options.device = "cpu";
  options.threads = 2;
  return Model::load(ModelFile().write(text, opset), options);
}

template <class Element = float>
Tensor tensorOf(const Shape& shape, const std::vector<Element>& elements) {
  const Tensor tensor(elementTypeOf<Element>(), shape);
  std::copy(elements.begin(), elements.end(), tensor.as<Element>().begin());
  return tensor;
}

inline Floats floatsOf(const Tensor& tensor) {
  return {tensor.as<float>().begin(), tensor.as<float>().end()};
}

/// The message of an error of that kind, and of no other.
inline std::string errorOf(const std::function<void()>& work,
                           ErrorKind kind = ErrorKind::InvalidInput) {
  try {
    work();
  } catch (const Error& error) {
    return error.kind() == kind ? error.what() : "another kind of error";
  }
  return "no error";
}

}  // namespace smalti
