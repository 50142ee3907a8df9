#pragma once

// Runs a part of a test in another process. Its failures, a crash or a hang fail the test.

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <functional>

namespace smalti::internal::tests {

[[noreturn]] inline void runAndExit(const std::function<void()>& body) noexcept {
  constexpr int secondsOfAHang = 300;
  alarm(secondsOfAHang);
  body();
  const testing::TestResult& result =
      *testing::UnitTest::GetInstance()->current_test_info()->result();
  for (int i = 0; i < result.total_part_count(); ++i)
    std::fprintf(stderr, "%s\n", result.GetTestPartResult(i).message());
  std::fflush(nullptr);
  _exit(result.Failed() ? 1 : 0);
}

inline void inForkedChild(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) runAndExit(body);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

/// One that has run nothing but this test.
inline void inNewProcess(const std::function<void()>& body) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(runAndExit(body), testing::ExitedWithCode(0), "");
}

}  // namespace smalti::internal::tests
