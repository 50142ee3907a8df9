#include "engine/generation/page_pool.h"

namespace smalti::internal::engine {

PagePool::PagePool(int64_t pages, int64_t pageTokens) : pageTokens_(pageTokens), pages_(pages) {
  for (int32_t page = 0; page < pages; ++page) pages_[page].place = free_.insert(free_.end(), page);
}

PagePool::Contents PagePool::nextContents(const PageTable& table,
                                          std::span<const int32_t> tokens) const {
  const auto own = tokens.subspan(table.published * pageTokens_, pageTokens_);
  return {table.prefix, {own.begin(), own.end()}};
}

void PagePool::hold(PageTable& table, int32_t page) {
  if (pages_[page].holders++ == 0) free_.erase(pages_[page].place);
  table.pages.push_back(page);
}

int64_t PagePool::adopt(PageTable& table, std::span<const int32_t> tokens) {
  for (; table.published < std::ssize(tokens) / pageTokens_; ++table.published) {
    const auto found = index_.find(nextContents(table, tokens));
    if (found == index_.end()) break;
    hold(table, found->second.page);
    table.prefix = found->second.prefix;
  }
  return table.published * pageTokens_;
}

bool PagePool::extend(PageTable& table, int64_t tokens) {
  const int64_t wanted = (tokens + pageTokens_ - 1) / pageTokens_;
  if (wanted - std::ssize(table.pages) > std::ssize(free_)) return false;
  while (std::ssize(table.pages) < wanted) {
    const int32_t page = free_.front();
    if (auto& entry = pages_[page].entry) {
      index_.erase(*entry);
      entry.reset();
    }
    hold(table, page);
  }
  return true;
}

void PagePool::publish(PageTable& table, std::span<const int32_t> tokens) {
  for (; table.published < std::ssize(tokens) / pageTokens_; ++table.published) {
    const int32_t page = table.pages[table.published];
    // If another sequence was first with the same tokens, this one's later pages follow that page.
    const auto [entry, isNew] =
        index_.try_emplace(nextContents(table, tokens), Published{page, ++lastPrefix_});
    if (isNew) pages_[page].entry = entry;
    table.prefix = entry->second.prefix;
  }
}

void PagePool::release(PageTable& table) {
  // The last first, since a page is of no use without those before it.
  for (; !table.pages.empty(); table.pages.pop_back()) {
    Page& page = pages_[table.pages.back()];
    if (--page.holders == 0)
      page.place = free_.insert(page.entry ? free_.end() : free_.begin(), table.pages.back());
  }
  table = {};
}

}  // namespace smalti::internal::engine
