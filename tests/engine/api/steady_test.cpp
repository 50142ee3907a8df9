// A run at shapes that the session has met allocates nothing.

#include <atomic>
#include <cstdlib>

#include "host_models.h"

namespace {
std::atomic<int64_t> allocations = 0;
}  // namespace

// Exported, so that the library's allocations come here too.
#pragma GCC visibility push(default)
// Both forms, since AddressSanitizer checks that each is freed by its partner.
[[gnu::noinline]] void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  ++allocations;
  return std::malloc(bytes);
}
[[gnu::noinline]] void* operator new(size_t bytes) {
  void* memory = operator new(bytes, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }
#pragma GCC visibility pop

namespace smalti {
namespace {

class Steady : public testing::Test {
 protected:
  void SetUp() override {
    // So that tensors' elements are counted too.
    setAllocator({[](size_t bytes, size_t alignment) {
                    ++allocations;
                    return operator new(bytes, std::align_val_t{alignment});
                  },
                  [](void* memory, size_t, size_t alignment) {
                    operator delete(memory, std::align_val_t{alignment});
                  }});
  }
  void TearDown() override { setAllocator({}); }

  /// Runs the samples in turn in every way, and gives the first output of the last run.
  static Floats check(const Model& model, const std::vector<std::vector<Tensor>>& samples) {
    struct Request {
      std::vector<Tensor> inputs, outputs;
      NamedTensors namedInputs, namedOutputs;
    };
    Session session(model);
    const int64_t atStart = allocations;
    std::vector<Request> requests;
    for (const std::vector<Tensor>& inputs : samples) {
      Request& it = requests.emplace_back(Request{inputs, session.run(inputs)});
      for (size_t i = 0; i < inputs.size(); ++i)
        it.namedInputs.add(model.inputs()[i].name, inputs[i]);
      for (size_t i = 0; i < it.outputs.size(); ++i)
        it.namedOutputs.add(model.outputs()[i].name, it.outputs[i]);
    }
    EXPECT_GT(allocations - atStart, 100) << "the count should see into the library";

    int calls = 0;
    const auto allocationsOfARound = [&] {
      const int64_t before = allocations;
      for (const Request& it : requests) {
        session.run(it.inputs, it.outputs);
        session.run(it.namedInputs, it.namedOutputs);
        session.wait(session.submit(it.inputs, it.outputs));
        session.submit(it.namedInputs, it.namedOutputs, {}, [&](const Error*) { ++calls; });
        session.enqueue(it.inputs, it.outputs, nullptr);
        session.finish();
      }
      return allocations - before;
    };
    for (int round = 0; round < 2; ++round) allocationsOfARound();
    for (int round = 0; round < 3; ++round) EXPECT_EQ(allocationsOfARound(), 0);
    EXPECT_EQ(calls, 5 * requests.size());
    return floatsOf(requests.back().outputs[0]);
  }
};

TEST_F(Steady, OneGraphOnTwoThreads) {
  const Model model =
      modelOf("(float[n,2] x) => (float[n,n] y) { t = Transpose(x) y = MatMul(x, t) }");
  EXPECT_EQ(check(model, {{filled({7, 2}, 0)}, {filled({1500, 2}, 1)}}), Floats(1500 * 1500, 2));
}

TEST_F(Steady, AnInputWhoseValueChoosesTheGraphAndAState) {
  const Model model = modelOf(R"(
      (float[2] a_long_name_for_the_samples, int64 rate, float[2] state)
      => (float[2] y, float[2] next) <int64 high = {16000}> {
        isHigh = Equal(rate, high)
        y = If(isHigh) <then_branch = a () => (float[2] r) { r = Identity(state) },
                        else_branch = b () => (float[2] r) { r = Neg(state) }>
        next = Max(state, a_long_name_for_the_samples) })",
                              {.state = {{"state", "next"}}});
  EXPECT_EQ(check(model, {{filled({2}, 3), countOf(16000)}, {filled({2}, 1), countOf(8000)}}),
            (Floats{-3, -3}));
}

TEST_F(Steady, BranchesOnData) {
  const Model model = modelOf(R"(
      (float[n] a_long_name_for_the_samples) => (float[] a_long_name_for_the_result, int64[1] size)
      <float zero = {0}> {
        total = ReduceSum<keepdims = 0>(a_long_name_for_the_samples)
        positive = Greater(total, zero)
        size = Shape(a_long_name_for_the_samples)
        a_long_name_for_the_result = If(positive) <
          then_branch = a () => (float[] r) { r = Mul(a_long_name_for_the_samples, total) },
          else_branch = b () => (float[] r) { r = Identity(total) }> })");
  EXPECT_EQ(check(model, {{filled({5}, 1)}, {filled({5}, -1)}, {filled({3}, 2)}}), Floats(3, 12));
}

TEST_F(Steady, ALoopWithAState) {
  EXPECT_EQ(check(tripCounterOn("cpu"), {{countOf(300)}, {countOf(2)}}), Floats{-302 * 26});
}

TEST_F(Steady, ALoopThatEndsOnDataAndCollectsItsTrips) {
  const Model model =
      modelOf(R"((float x) => (float[n] all, float y) <bool t = {1}, float top = {100}> {
    y, all = Loop("", t, x) <body = g (int64 i, bool go, float u) => (bool more, float v, float v) {
      v = Add(u, u)  more = Less(v, top) }> })");
  EXPECT_EQ(check(model, {{filled({}, 1e-30)}, {filled({}, 20)}}), (Floats{40, 80, 160}));
}

TEST_F(Steady, AScan) {
  const Model model =
      modelOf(R"((float[2] first, float[n,2] x) => (float[n,2] sums, float[2] last) {
    last, sums = Scan(first, x) <num_scan_inputs = 1,
      body = g (float[2] u, float[2] row) => (float[2] v, float[2] w) {
        v = Add(u, row)  w = Identity(v) }> })");
  EXPECT_EQ(
      check(model, {{filled({2}, 0), filled({200, 2}, 1)}, {filled({2}, 1), filled({2, 2}, 2)}}),
      (Floats{3, 3, 5, 5}));
}

TEST_F(Steady, ShapesThatFollowFromData) {
  const Model model = modelOf(R"((float[6] x) => (float[k] y) <float zero = {0}> {
    keep = Greater(x, zero)  kept = Compress(x, keep)  y = Neg(kept) })");
  EXPECT_EQ(check(model, {{filled({6}, 1)}, {tensorOf({6}, {0, 1, 0, 2, 3, 0})}}),
            (Floats{-1, -2, -3}));
}

}  // namespace
}  // namespace smalti
