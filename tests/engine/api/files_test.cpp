// Files that are written a piece at a time, through the public API.

#include <gmock/gmock.h>
#include <smalti/files.h>

#include "small_models.h"

namespace smalti {
namespace {

TEST(TensorStack, RefusesAMisfitAndAppearsOnlyWhenPublished) {
  const std::filesystem::path path = ModelFile().path() + ".npy";
  TensorStack stack(path, ElementType::Float32, {2});
  stack.append(tensorOf({1, 2}, Floats{1, 2}));
  EXPECT_THAT(errorOf([&] { stack.append(tensorOf({3}, Floats{1, 2, 3})); }),
              testing::HasSubstr("cannot join a stack"));
  EXPECT_THAT(errorOf([&] { stack.append(Tensor(ElementType::Int32, {2})); }),
              testing::HasSubstr("cannot join a stack"));
  stack.append(tensorOf({2}, Floats{3, 4}));
  EXPECT_FALSE(exists(path));

  stack.publish();
  const Tensor whole = Tensor::read(path);
  remove(path);
  EXPECT_EQ(whole.shape(), (Shape{2, 2}));
  EXPECT_EQ(floatsOf(whole), (Floats{1, 2, 3, 4}));
}

}  // namespace
}  // namespace smalti
