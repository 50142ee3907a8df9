#pragma once

// Which pages of the KV cache each sequence has. It is plain data, and knows of no device.
//
// A full page can be published, and is then found by its tokens and the page before it. With pages
// of 2 tokens, after a sequence [5,6, 7,8, 9] has published the pages 0 and 1:
//
//   adopt [5,6, 7,8, 3]     takes the pages 0 and 1, so only the token 3 is left to prefill
//   adopt [5,6, 7,1, 3]     takes the page 0
//   adopt [7,8]             takes none: the same tokens, but after another prefix
//
// A published page that nobody holds stays until its room is needed. Tokens are compared whole, so
// no collision of hashes can give one sequence another's keys.

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace smalti::internal::engine {

/// One sequence's pages, in order.
struct PageTable {
  std::vector<int32_t> pages;
  int64_t published = 0;  ///< How many of them have been adopted, or offered to `publish`
  uint64_t prefix = 0;    ///< Names the tokens in those
};

class PagePool {
 public:
  PagePool(int64_t pages, int64_t pageTokens);

  int64_t pagesTotal() const { return std::ssize(pages_); }
  int64_t pagesUsed() const { return pagesTotal() - std::ssize(free_); }

  /// Gives an empty table the published pages that `tokens` start with, and counts their tokens.
  int64_t adopt(PageTable& table, std::span<const int32_t> tokens);
  /// Gives a table room for `tokens` in all. If too few pages are free, it changes nothing.
  [[nodiscard]] bool extend(PageTable& table, int64_t tokens);
  /// Offers to other sequences the pages that `tokens`, whose keys and values are stored, fill.
  void publish(PageTable& table, std::span<const int32_t> tokens);
  /// Empties a table.
  void release(PageTable& table);

 private:
  /// The prefix before a page, and the tokens in it.
  using Contents = std::pair<uint64_t, std::vector<int32_t>>;
  struct Published {
    int32_t page;
    uint64_t prefix;  ///< Up to its end. No number is used twice.
  };
  using Index = std::map<Contents, Published>;
  struct Page {
    int holders = 0;
    std::optional<Index::iterator> entry;
    std::list<int32_t>::iterator place;  ///< In `free_`, if it has no holder
  };

  /// Those of the table's first page that is not published.
  Contents nextContents(const PageTable& table, std::span<const int32_t> tokens) const;
  void hold(PageTable& table, int32_t page);

  int64_t pageTokens_;
  std::vector<Page> pages_;
  /// In the order of reuse: those that are not published, and then the longest unused first.
  std::list<int32_t> free_;
  Index index_;
  uint64_t lastPrefix_ = 0;
};

}  // namespace smalti::internal::engine
