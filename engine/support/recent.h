#pragma once

#include <algorithm>
#include <cstddef>
#include <list>

namespace smalti::internal::engine {

/// A small cache that forgets the entry used longest ago. Entries never move, and finding one
/// allocates nothing.
template <class Entry>
class Recent {
 public:
  explicit Recent(size_t capacity) : capacity_(capacity) {}

  template <class Predicate>
  Entry* find(const Predicate& matches) {
    const auto found = std::ranges::find_if(entries_, matches);
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return &entries_.front();
  }

  Entry& add(Entry entry) {
    if (entries_.size() == capacity_) entries_.pop_back();
    return entries_.emplace_front(std::move(entry));
  }

  /// Forgets all but the entry used last.
  void keepLatest() { entries_.erase(std::next(entries_.begin()), entries_.end()); }
  void removeIf(const auto& matches) { entries_.remove_if(matches); }
  void clear() { entries_.clear(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }
  size_t size() const { return entries_.size(); }

 private:
  size_t capacity_;
  std::list<Entry> entries_;
};

}  // namespace smalti::internal::engine
