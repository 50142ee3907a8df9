#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

namespace smalti::internal::tests {

/// A fixture whose tests each have an empty folder.
class InTemporaryFolder : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "smalti-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    folder = pattern;
  }
  void TearDown() override { std::filesystem::remove_all(folder); }

  /// In place, as `cp` does.
  std::filesystem::path write(const std::filesystem::path& name, std::string_view contents,
                              int64_t offset = 0) const {
    std::filesystem::create_directories((folder / name).parent_path());
    std::ofstream(folder / name, std::ios::binary).seekp(offset) << contents;
    return folder / name;
  }

  std::filesystem::path folder;
};

}  // namespace smalti::internal::tests
