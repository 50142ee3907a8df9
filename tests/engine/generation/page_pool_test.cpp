#include "engine/generation/page_pool.h"

#include <gmock/gmock.h>

namespace smalti::internal::tests {
namespace {

using engine::PagePool;
using engine::PageTable;
using testing::ElementsAre;
using Tokens = std::vector<int32_t>;

PageTable prefilled(PagePool& pool, const Tokens& tokens) {
  PageTable table;
  pool.adopt(table, tokens);
  EXPECT_TRUE(pool.extend(table, std::ssize(tokens)));
  pool.publish(table, tokens);
  return table;
}

int64_t cachedTokens(PagePool& pool, const Tokens& tokens) {
  PageTable table;
  const int64_t count = pool.adopt(table, tokens);
  pool.release(table);
  return count;
}

TEST(PagePool, ExtendsWhollyOrNotAtAll) {
  PagePool pool(3, 4);
  PageTable first, second;
  ASSERT_TRUE(pool.extend(first, 5));
  EXPECT_FALSE(pool.extend(second, 5));
  EXPECT_EQ(pool.pagesUsed(), 2);
  ASSERT_TRUE(pool.extend(second, 4));
  EXPECT_TRUE(pool.extend(first, 8));
  EXPECT_THAT(first.pages, ElementsAre(0, 1));
  EXPECT_THAT(second.pages, ElementsAre(2));
  pool.release(first);
  EXPECT_EQ(pool.pagesUsed(), 1);
}

TEST(PagePool, SharesFullPagesAfterTheSamePrefix) {
  PagePool pool(8, 2);
  PageTable first = prefilled(pool, {5, 6, 7, 8, 9});
  EXPECT_EQ(cachedTokens(pool, {5, 6, 7, 8, 9, 0}), 4);
  EXPECT_EQ(cachedTokens(pool, {5, 6, 7, 1, 3}), 2);
  EXPECT_EQ(cachedTokens(pool, {7, 8}), 0);
  const PageTable second = prefilled(pool, {5, 6, 7, 8, 3});
  EXPECT_THAT(second.pages, ElementsAre(0, 1, 3));
  pool.release(first);
  EXPECT_EQ(pool.pagesUsed(), 3);
}

TEST(PagePool, ReusesPlainPagesAndThenTheOldestTails) {
  PagePool pool(5, 2);
  PageTable older = prefilled(pool, {1, 2, 3, 4}), newer = prefilled(pool, {5, 6, 7, 8, 9}), next;
  pool.release(older);
  pool.release(newer);
  ASSERT_TRUE(pool.extend(next, 4));
  EXPECT_THAT(next.pages, ElementsAre(4, 1));
  EXPECT_EQ(cachedTokens(pool, {1, 2, 3, 4}), 2);
  EXPECT_EQ(cachedTokens(pool, {5, 6, 7, 8}), 4);
}

TEST(PagePool, APageThatIsReusedLeadsToNoneOfItsOldSuccessors) {
  PagePool pool(3, 1);
  // Two sequences compute the same first page at once, and only one copy is published.
  PageTable first, second;
  ASSERT_TRUE(pool.extend(first, 1) && pool.extend(second, 2));
  pool.publish(first, Tokens{1});
  pool.publish(second, Tokens{1, 2});
  EXPECT_EQ(cachedTokens(pool, {1, 2}), 2);
  pool.release(first);
  EXPECT_THAT(prefilled(pool, {9}).pages, ElementsAre(0));
  EXPECT_EQ(cachedTokens(pool, {9, 2}), 1);
}

}  // namespace
}  // namespace smalti::internal::tests
