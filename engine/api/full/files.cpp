#include "smalti/files.h"

#include "engine/api/common/bridge.h"
#include "engine/tensors/tensors.h"
#include "importers/files/draft_file.h"

namespace smalti {

using namespace detail;

namespace {

ElementType storedTypeOf(ElementType type) {
  return type == ElementType::BFloat16 ? ElementType::Float32 : type;
}

/// As long for any size of the first dimension, so that it can be written again in its place.
std::string headerOfStack(ElementType type, const Shape& shape) {
  Shape longest = shape;
  longest[0] = INT64_MAX;
  const ops::ElementType stored = toEngine(storedTypeOf(type));
  return engine::npyHeader(stored, shape, engine::npyHeader(stored, longest).size());
}

}  // namespace

struct __attribute__((visibility("hidden"))) NewFile::State {
  importers::DraftFile draft;
  uint64_t size = 0;
};

NewFile::NewFile(const std::filesystem::path& path) try
    : state_(new State{importers::DraftFile(path)}) {
} catch (...) {
  rethrowPublicly();
}

NewFile::NewFile(NewFile&&) noexcept = default;
NewFile::~NewFile() = default;

void NewFile::append(std::string_view bytes) try {
  state_->draft.write(state_->size, bytes);
  state_->size += bytes.size();
} catch (...) {
  rethrowPublicly();
}

void NewFile::publish() try { importers::DraftFile::publish({&state_->draft}); } catch (...) {
  rethrowPublicly();
}

TensorStack::TensorStack(const std::filesystem::path& path, ElementType type, Shape shape) try
    : file_(path), type_(type), shape_(std::move(shape)) {
  if (type == ElementType::String) ops::unsupported("strings cannot be written to a .npy file");
  shape_.insert(shape_.begin(), 0);
  file_.append(headerOfStack(type_, shape_));
} catch (...) {
  rethrowPublicly(path);
}

void TensorStack::append(const Tensor& tensor) try {
  const Shape each(shape_.begin() + 1, shape_.end());
  if (tensor.type() != type_ ||
      tensor.elements() != ops::Tensor(toEngine(type_), each, nullptr).elements()) {
    ops::invalidInput("{}{} cannot join a stack of {}{}", nameOf(tensor.type()),
                      engine::listOf(tensor.shape()), nameOf(type_), engine::listOf(each));
  }
  const Tensor stored = tensor.convert(storedTypeOf(type_));
  file_.append({static_cast<const char*>(stored.data()), static_cast<size_t>(stored.bytes())});
  ++shape_[0];
} catch (...) {
  rethrowPublicly();
}

void TensorStack::publish() try {
  file_.state_->draft.write(0, headerOfStack(type_, shape_));
  file_.publish();
} catch (...) {
  rethrowPublicly();
}

}  // namespace smalti
