#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "engine/compiler/cache/disk_cache.h"
#include "engine/runtime/loading/buckets.h"
#include "ops/support/error.h"
#include "ops/support/parallel.h"
#include "ops/support/thread_pool.h"

namespace smalti::internal::engine {
namespace {

TEST(ThreadPool, RunsEveryTaskOnceWhetherWorkersAreAwakeOrNot) {
  ThreadPool pool(5);
  std::vector<int> counts;
  const ThreadPool::Body count = [](const void* context, int, int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task)
      ++static_cast<int*>(const_cast<void*>(context))[task];
  };
  for (int job = 0; job < 3000; ++job) {
    if (job % 100 == 0) pool.wake();
    if (job % 100 == 70) pool.rest();
    counts.assign(1 + job * 37 % 5000, 0);
    pool.run(std::ssize(counts), count, counts.data());
    ASSERT_EQ(counts, std::vector<int>(counts.size(), 1));
  }
}

TEST(ThreadPool, CountsTasksPast32Bits) {
  ThreadPool pool(3);
  static std::atomic<int64_t> total;
  total = 0;
  constexpr int64_t tasks = (int64_t{1} << 40) + 7;
  pool.run(
      tasks, [](const void*, int, int64_t begin, int64_t end) { total += end - begin; }, nullptr);
  EXPECT_EQ(total, tasks);
}

/// As loading a library that was built with -ffast-math does.
void flushSubnormals() {
#ifdef __aarch64__
  asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24));
#else
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#endif
}

TEST(StandardFloatMode, KeepsSubnormalsAndGivesTheCallerItsModeBack) {
  volatile float tiny = 1e-40F;
  volatile float inside = 0, after = 1;
  std::jthread([&] {
    flushSubnormals();
    {
      const StandardFloatMode mode;
      inside = tiny * 2;
    }
    after = tiny * 2;
  }).join();
  EXPECT_TRUE(inside == 2 * 1e-40F);
  EXPECT_TRUE(after == 0);
}

TEST(ParallelFor, ThrowsTheLowestItemsError) {
  try {
    parallelFor(100, [](size_t item) {
      if (item >= 7) invalidInput("{}", item);
    });
    FAIL();
  } catch (const Error& error) {
    EXPECT_STREQ(error.what(), "7");
  }
}

std::optional<std::string> textIn(const DiskCache& cache, std::string_view key) {
  const auto bytes = cache.read(key);
  return bytes ? std::optional(std::string(bytes->text())) : std::nullopt;
}

TEST(DiskCache, ADamagedEntryIsAMissingOne) {
  const std::filesystem::path folder =
      testing::TempDir() + "smalti-cache-" + std::to_string(getpid());
  const DiskCache cache(folder);
  const std::string bytes("code\0code", 9);
  EXPECT_EQ(textIn(cache, "key"), std::nullopt);
  cache.write("key", bytes);
  EXPECT_EQ(textIn(cache, "key"), bytes);
  EXPECT_EQ(textIn(cache, "other"), std::nullopt);

  const std::filesystem::path entry = std::filesystem::directory_iterator(folder)->path();
  using enum std::filesystem::perms;
  EXPECT_EQ(std::filesystem::status(folder).permissions(), owner_all);
  EXPECT_EQ(std::filesystem::status(entry).permissions(), owner_read);
  std::filesystem::permissions(entry, owner_all | others_write);
  EXPECT_EQ(textIn(cache, "key"), std::nullopt);
  std::filesystem::permissions(entry, owner_all);
  EXPECT_EQ(textIn(cache, "key"), bytes);
  std::filesystem::resize_file(entry, std::filesystem::file_size(entry) - 1);
  EXPECT_EQ(textIn(cache, "key"), std::nullopt);
  cache.write("key", bytes);
  EXPECT_EQ(textIn(cache, "key"), bytes);

  const DiskCache unwritable(entry / "below-a-file");
  unwritable.write("key", bytes);
  EXPECT_EQ(textIn(unwritable, "key"), std::nullopt);
  std::filesystem::remove_all(folder);
}

TEST(DiskCache, ForgetsWhatWasUsedLongestAgoAndNothingElse) {
  namespace fs = std::filesystem;
  const fs::path folder = testing::TempDir() + "smalti-trim-" + std::to_string(getpid());
  const DiskCache cache(folder, 2 * 4096);
  for (const char* key : {"a", "b", "c", "d"}) DiskCache(folder).write(key, key);
  const fs::path draft = folder / (std::string(32, 'f') + ".killed");
  std::ofstream(draft) << "half";
  std::ofstream(folder / "notes.txt") << "a user's";
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
  }
  cache.read("a");
  cache.read("c");
  cache.makeRoom();
  EXPECT_TRUE(cache.read("a") && cache.read("c") && fs::exists(folder / "notes.txt"));
  EXPECT_FALSE(cache.read("b") || cache.read("d") || fs::exists(draft));
  fs::remove_all(folder);
}

TEST(Buckets, CoverEverySizeWithFewRungs) {
  const Exprs symbols{symbol("batch", {1, 3}), symbol("length", {2, 384})};
  const std::vector<SymbolValues> all = allBuckets(symbols);
  EXPECT_EQ(all.size(), 2 * 7);
  for (int64_t length = 2; length <= 384; ++length) {
    const SymbolValues limits = bucketOf(symbols, {{"batch", 2}, {"length", length}});
    EXPECT_GE(limits.at("length"), length);
    EXPECT_NE(std::find(all.begin(), all.end(), limits), all.end());
  }
  EXPECT_THROW(bucketOf(symbols, {{"batch", 4}, {"length", 2}}), Error);
  EXPECT_TRUE(allBuckets({symbol("any")}).empty());
}

TEST(Buckets, OfACpuDoNotMultiplyWithItsSymbols) {
  const Ladder tied{.tiesSymbols = true};
  const Exprs symbols{symbol("height", {3, 700}), symbol("width", {1, 1100})};
  const std::vector<SymbolValues> all = allBuckets(symbols, tied);
  EXPECT_LT(all.size() * 2, allBuckets(symbols).size());
  std::set<SymbolValues> met;
  for (int64_t height = 3; height <= 700; height += 1 + height / 40) {
    for (int64_t width = 1; width <= 1100; ++width) {
      const SymbolValues sizes{{"height", height}, {"width", width}};
      const SymbolValues limits = bucketOf(symbols, sizes, tied);
      ASSERT_TRUE(covers(limits, sizes));
      if (met.insert(limits).second) {
        EXPECT_EQ(bucketOf(symbols, limits, tied), limits);
      }
    }
  }
  EXPECT_EQ(met, std::set(all.begin(), all.end()));
  EXPECT_EQ(bucketOf(symbols, {{"height", 257}, {"width", 300}}, tied),
            bucketOf(symbols, {{"height", 200}, {"width", 1000}}, tied));
}

TEST(Buckets, ARoomyOneGivesWayWhereItHasMostToSpare) {
  const Expr batch = symbol("batch"), side = symbol("side");
  const SymbolValues sizes{{"batch", 1}, {"side", 500}};
  EXPECT_EQ(roomyBucket({batch, side}, sizes, {}), (SymbolValues{{"batch", 4096}, {"side", 4096}}));
  EXPECT_EQ(roomyBucket({batch, side}, sizes, {{Exprs{batch * side * side}, 1 << 24}}),
            (SymbolValues{{"batch", 4}, {"side", 2048}}));
  EXPECT_EQ(roomyBucket({batch, side}, sizes, {{Exprs{batch * side}, 1}}),
            bucketOf({batch, side}, sizes));
}

}  // namespace
}  // namespace smalti::internal::engine
