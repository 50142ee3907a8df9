#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

namespace smalti::internal::codegen {

/// A CPU program, loaded into this process.
class HostCode {
 public:
  /// Runs the tasks [begin, end). `arguments` has a word for each entry of the Signature, and
  /// `scratch` is this thread's Geometry::localBytes, aligned to 64.
  using Entry = void (*)(const uint64_t* arguments, int64_t begin, int64_t end, void* scratch);

  /// `image` is from linkImage.
  explicit HostCode(std::string_view image);
  Entry entry() const { return reinterpret_cast<Entry>(memory_.get()); }

 private:
  std::shared_ptr<void> memory_;
};

}  // namespace smalti::internal::codegen
