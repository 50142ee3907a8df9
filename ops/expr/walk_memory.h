#pragma once

#include <array>
#include <cstddef>
#include <memory_resource>

namespace smalti::internal::inline ops {

/// Memory for the table that one walk of an expression keeps. A small walk allocates nothing, and a
/// large one a few blocks. Entries from the heap would each be a cache miss once a large graph has
/// fragmented it, which made loading slower than linear.
class WalkMemory {
 public:
  std::pmr::memory_resource* resource() { return &resource_; }

 private:
  std::array<std::byte, 1024> first_;
  std::pmr::monotonic_buffer_resource resource_{first_.data(), first_.size()};
};

}  // namespace smalti::internal::inline ops
