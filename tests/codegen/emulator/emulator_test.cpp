// Small kernels that are right as written, and wrong once one line is changed.

#include "tests/codegen/emulator/emulator.h"

#include <gtest/gtest.h>

#include <bit>

#include "ops/support/error.h"

namespace smalti::internal::emulator {
namespace {

constexpr int seeds = 8;

/// Wraps a body that may use %in, %out, %thread, %block, %first (in thread 0) and %shared (the
/// address of shared memory as an i32), and with `maps` the tensor maps %map0 and so on.
std::string kernelOf(const std::string& body, int maps = 0) {
  std::string parameters;
  for (int map = 0; map < maps; ++map) {
    parameters +=
        fmt::format(R"(, ptr byval([128 x i8]) align 64 "nvvm.grid_constant" %map{})", map);
  }
  return R"(
target datalayout = "e-p3:32:32"
target triple = "nvptx64-nvidia-cuda"
@memory = external addrspace(3) global [0 x i8], align 1024
define ptx_kernel void @example(ptr addrspace(1) %in, ptr addrspace(1) %out)" +
         parameters + R"() nounwind {
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %first = icmp eq i32 %thread, 0
  %shared = add i32 ptrtoint (ptr addrspace(3) @memory to i32), 0
  %input = getelementptr i32, ptr addrspace(1) %in, i32 %thread
  %output = getelementptr i32, ptr addrspace(1) %out, i32 %thread)" +
         body + R"(
  ret void
})";
}

std::string edited(std::string text, const std::string& from, const std::string& to) {
  const size_t position = text.find(from);
  if (position == text.npos) ops::internalError("the kernel has no \"{}\"", from);
  return text.replace(position, from.size(), to);
}

/// A kernel with its buffers, and what it must leave in the output.
struct Example {
  std::string ir;
  Launch launch;
  std::vector<int32_t> input;
  std::vector<int32_t> expected;

  Example with(const std::string& from, const std::string& to) const {
    return {edited(ir, from, to), launch, input, expected};
  }

  /// What goes wrong under the first seed that fails; empty if none does. A tensor map's base is
  /// taken as an offset into the input.
  std::string failure() {
    std::vector<int32_t> output(expected.size());
    Launch bound = launch;
    bound.buffers = {{input.data(), std::ssize(input) * 4},
                     {output.data(), std::ssize(output) * 4}};
    for (TensorMapDescriptor& map : bound.tensorMaps) {
      map.base = reinterpret_cast<char*>(input.data()) + reinterpret_cast<intptr_t>(map.base);
    }
    try {
      const EmulatedKernel kernel(ir);
      for (bound.seed = 0; bound.seed < seeds; ++bound.seed) {
        kernel.run(bound);
        if (output != expected) return "wrong output";
      }
    } catch (const ops::Error& error) {
      return error.what();
    }
    return "";
  }
};

testing::AssertionResult failsWith(Example example, std::string_view message) {
  const std::string failure = example.failure();
  if (failure.find(message) != failure.npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << (failure.empty() ? "it passed" : failure);
}

std::vector<int32_t> tabulate(int count, auto function) {
  std::vector<int32_t> values(count);
  for (int index = 0; index < count; ++index) values[index] = function(index);
  return values;
}

std::vector<int32_t> counting(int count) {
  return tabulate(count, [](int index) { return index + 1; });
}

/// Reverses 64 numbers through shared memory, then swaps neighbours with a shuffle.
Example reversal() {
  return {kernelOf(R"(
  call void asm sideeffect "griddepcontrol.wait;", ""()
  %value = load i32, ptr addrspace(1) %input
  %mine = getelementptr i32, ptr addrspace(3) @memory, i32 %thread
  store i32 %value, ptr addrspace(3) %mine
  call void asm sideeffect "bar.sync 0, 64;", ""()
  %mirror = sub i32 63, %thread
  %theirs = getelementptr i32, ptr addrspace(3) @memory, i32 %mirror
  %reversed = load i32, ptr addrspace(3) %theirs, align 4
  %swapped = call i32 asm "shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "=r,r"(i32 %reversed)
  call void asm sideeffect "@$2 st.global.b32 [$0+0], {$1};", "l,r,b"(ptr addrspace(1) %output, i32 %swapped, i1 true))"),
          {.threads = 64, .sharedBytes = 256, .dependent = true},
          counting(64),
          tabulate(64, [](int index) { return 64 - (index ^ 1); })};
}

TEST(Emulator, RunsBarriersAndShuffles) { EXPECT_EQ(reversal().failure(), ""); }

TEST(Emulator, AMissingBarrierGivesAWrongAnswer) {
  EXPECT_TRUE(failsWith(reversal().with("bar.sync 0, 64;", "bar.warp.sync -1;"), "wrong output"));
}

TEST(Emulator, ADeadlockSaysWhoWaitsForWhat) {
  EXPECT_TRUE(failsWith(reversal().with("0, 64;", "3, 96;"),
                        "deadlock\n  block 0, threads 0-63 wait for barrier 3 (64 of 96 threads "
                        "have arrived)\n    at line 16: `asm sideeffect \"bar.sync 3, 96;\""));
}

TEST(Emulator, ChecksAccesses) {
  EXPECT_TRUE(failsWith(reversal().with("sub i32 63", "sub i32 64"),
                        "thread 0: reads 4 bytes at offset 256 of shared memory, which has 256\n"
                        "  at line 19: `%reversed = load"));
  EXPECT_TRUE(failsWith(reversal().with("$0+0", "$0+4"),
                        "thread 63: writes 4 bytes at offset 256 of buffer 1, which has 256: out"));
  EXPECT_TRUE(
      failsWith(reversal().with("%theirs = getelementptr i32", "%theirs = getelementptr i8"),
                "is not aligned to 4 bytes"));
}

TEST(Emulator, ActivationsNeedTheWaitForTheKernelBefore) {
  EXPECT_TRUE(failsWith(reversal().with("griddepcontrol.wait", "griddepcontrol.launch_dependents"),
                        "griddepcontrol.wait must come first"));
  EXPECT_TRUE(failsWith(reversal().with("%in,", "noalias readonly %in,"), "may move above"));
}

TEST(Emulator, RefusesWhatItDoesNotModel) {
  EXPECT_TRUE(failsWith(reversal().with("shfl.sync.bfly", "shfl.sync.up"), "is not modelled"));
}

/// Sets up an mbarrier, %barrier, after `bytes` bytes of shared memory, to wait for that many.
std::string expectBytes(int bytes) {
  return fmt::format(R"(
  %barrier = add i32 %shared, {0}
  call void asm sideeffect "@$1 mbarrier.init.shared::cta.b64 [$0], 1;", "r,b"(i32 %barrier, i1 %first)
  call void asm sideeffect "barrier.cluster.arrive.aligned;", ""()
  call void asm sideeffect "barrier.cluster.wait.aligned;", ""()
  call void asm sideeffect "@$1 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {0};", "r,b"(i32 %barrier, i1 %first))",
                     bytes);
}

const std::string waitForBytes = R"(
  br label %wait
wait:
  %landed = call i1 asm sideeffect "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], 0;", "=b,r"(i32 %barrier)
  br i1 %landed, label %use, label %wait
use:)";

const std::string copySharedToOutput = R"(
  %mine = getelementptr i32, ptr addrspace(3) @memory, i32 %thread
  %value = load i32, ptr addrspace(3) %mine
  store i32 %value, ptr addrspace(1) %output)";

/// Loads 8 rows of 32 from a [10][40] matrix, starting at row 4 and column 16.
Example tiledCopy() {
  return {kernelOf(expectBytes(1024) + R"(
  call void asm sideeffect "@$3 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1, {16, 4}], [$2];", "r,l,r,b"(i32 %shared, ptr %map0, i32 %barrier, i1 %first))" +
                       waitForBytes + copySharedToOutput,
                   1),
          {.threads = 256,
           .sharedBytes = 1032,
           .tensorMaps = {{nullptr, 4, {40, 10}, {4, 160}, 128, {32, 8}}}},
          counting(400),
          tabulate(256, [](int index) {
            const int row = 4 + index / 32;
            const int column = 16 + (index % 32 ^ index / 32 * 4);
            return row < 10 && column < 40 ? row * 40 + column + 1 : 0;
          })};
}

TEST(Emulator, ATiledCopySwizzlesAndFillsWithZeros) { EXPECT_EQ(tiledCopy().failure(), ""); }

TEST(Emulator, AMissingWaitForACopyFails) {
  EXPECT_TRUE(failsWith(tiledCopy().with("[$1], 0;", "[$1], 1;"), "a copy has not landed yet"));
  EXPECT_TRUE(failsWith(tiledCopy().with("br i1 %landed", "br i1 true"), "has not landed yet"));
}

TEST(Emulator, AWrongByteCountFails) {
  EXPECT_TRUE(
      failsWith(tiledCopy().with("], 1024;", "], 2048;"), "0 of 1 arrivals and 1024 bytes"));
  EXPECT_TRUE(failsWith(tiledCopy().with("], 1024;", "], 576;"), "0 of 1 arrivals and -448 bytes"));
}

TEST(Emulator, ChecksTensorMapsAndCoordinates) {
  EXPECT_TRUE(failsWith(tiledCopy().with("{16, 4}", "{18, 4}"), "does not fall on 16 bytes"));
  EXPECT_TRUE(
      failsWith(tiledCopy().with("\"nvvm.grid_constant\"", ""), "lacks nvvm.grid_constant"));
  Example example = tiledCopy();
  example.launch.tensorMaps[0].strideBytes[1] = 164;
  EXPECT_TRUE(failsWith(example, "stride is 164; it must be a multiple of 16"));
}

/// Tap (0, 2) of a 2x3 filter with strides (1, 2) and padding (0, 1) over two [4][5][4] images,
/// which gives 3x3 outputs each, from output pixel 4 on.
TEST(Emulator, AnIm2colCopyRunsAcrossLinesAndImages) {
  Example example{
      kernelOf(expectBytes(256) + R"(
  call void asm sideeffect "@$3 cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [$0], [$1, {0, 1, 1, 0}], [$2], {2, 0};", "r,l,r,b"(i32 %shared, ptr %map0, i32 %barrier, i1 %first))" +
                   waitForBytes + copySharedToOutput,
               1),
      {.threads = 64,
       .sharedBytes = 264,
       .tensorMaps =
           {{nullptr, 4, {4, 5, 4, 2}, {4, 16, 80, 320}, 0, {4, 16}, {-1, 0}, {-1, -1}, {2, 1}}}},
      counting(160),
      tabulate(64, [](int index) {
        const int pixel = 4 + index / 4;
        const int image = pixel / 9;
        const int y = pixel / 3 % 3;
        const int x = pixel % 3 * 2 - 1 + 2;
        return image < 2 && x < 5 ? ((image * 4 + y) * 5 + x) * 4 + index % 4 + 1 : 0;
      })};
  EXPECT_EQ(example.failure(), "");
  EXPECT_TRUE(failsWith(example.with("{0, 1, 1, 0}", "{0, 1, 3, 0}"), "outside the bounding box"));
}

/// Each of two blocks sends its number to the other.
Example exchange() {
  return {kernelOf(expectBytes(512) + R"(
  %other = xor i32 %block, 1
  %offset = mul i32 %thread, 16
  %own = add i32 %shared, %offset
  %far = call i32 asm "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r"(i32 %own, i32 %other)
  %farBarrier = call i32 asm "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r"(i32 %barrier, i32 %other)
  call void asm sideeffect "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [$0], {$1, $1, $1, $1}, [$2];", "r,r,r"(i32 %far, i32 %block, i32 %farBarrier))" +
                   waitForBytes + R"(
  %pointer = inttoptr i32 %own to ptr addrspace(3)
  %value = load i32, ptr addrspace(3) %pointer
  %place = getelementptr [32 x i32], ptr addrspace(1) %output, i32 %block
  store i32 %value, ptr addrspace(1) %place)"),
          {.blocks = 2, .cluster = 2, .sharedBytes = 520},
          counting(1),
          tabulate(64, [](int index) { return index < 32; })};
}

TEST(Emulator, BlocksOfAClusterWriteToEachOther) { EXPECT_EQ(exchange().failure(), ""); }

TEST(Emulator, APeerMustHaveStartedAndNotExited) {
  EXPECT_TRUE(failsWith(exchange().with("barrier.cluster.wait.aligned", "bar.warp.sync -1"),
                        "has not initialised an mbarrier"));
  EXPECT_TRUE(failsWith(exchange().with("br label %wait", "ret void"), "exited"));
}

TEST(Emulator, RegistersComeFromTheBlocksPool) {
  Example example{edited(kernelOf(R"(
  %producer = icmp ult i32 %thread, 128
  call void asm sideeffect "@$0 setmaxnreg.dec.sync.aligned.u32 40;", "b"(i1 %producer)
  call void asm sideeffect "@!$0 setmaxnreg.inc.sync.aligned.u32 232;", "b"(i1 %producer))"),
                         "nounwind", R"("nvvm.maxnreg"="168")"),
                  {.threads = 384}};
  EXPECT_EQ(example.failure(), "");
  EXPECT_TRUE(failsWith(example.with("232", "240"), "wait for 2304 registers"));
}

int leftAt(int row, int k) { return (row * 3 + k * 5) % 7 - 3; }
int rightAt(int k, int column) { return (k * 2 + column * 7) % 5 - 2; }

/// Twice the product of a bfloat16 [64][16] matrix, K-major in a 32-byte swizzle, and a [16][8]
/// one, N-major with no swizzle, as two chained instructions.
Example product() {
  const auto elementAt = [](int index) {
    const int value =
        index < 1024 ? leftAt(index / 16, index % 16) : rightAt((index - 1024) / 8, index % 8);
    return std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16;
  };
  std::string body = expectBytes(2304) + R"(
  %second = add i32 %shared, 2048
  call void asm sideeffect "@$3 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1, {0, 0}], [$2];", "r,l,r,b"(i32 %shared, ptr %map0, i32 %barrier, i1 %first)
  call void asm sideeffect "@$3 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1, {0, 0}], [$2];", "r,l,r,b"(i32 %second, ptr %map1, i32 %barrier, i1 %first))" +
                     waitForBytes + R"(
  ; before
  call void asm sideeffect "wgmma.fence.sync.aligned;", ""())";
  const auto step = [&](const std::string& name, const std::string& assembly,
                        std::string_view from) {
    body += fmt::format(
        R"(
  %{0} = call {{float, float, float, float}} asm sideeffect "{1}", "=f,=f,=f,=f,0,1,2,3"({2}))",
        name, assembly,
        from.empty() ? "float undef, float undef, float undef, float undef"
                     : fmt::format("float %{0}0, float %{0}1, float %{0}2, float %{0}3", from));
    for (int index = 0; index < 4; ++index) {
      body += fmt::format("\n  %{0}{1} = extractvalue {{float, float, float, float}} %{0}, {1}",
                          name, index);
    }
  };
  const std::string multiply =
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {$0, $1, $2, $3}, "
      "-0x3fffffeffffeffc0, 0x800c0, ";
  step("once", multiply + "0, 1, 1, 0, 1;", "");
  step("twice", multiply + "1, 1, 1, 0, 1;", "once");
  body += R"(
  call void asm sideeffect "wgmma.commit_group.sync.aligned;", ""()
  ; during
  call void asm sideeffect "wgmma.wait_group.sync.aligned 0;", ""())";
  step("sum", "", "twice");
  body += R"(
  %place = getelementptr [4 x float], ptr addrspace(1) %out, i32 %thread
  call void asm sideeffect "st.global.v4.b32 [$0], {$1, $2, $3, $4};", "l,f,f,f,f"(ptr addrspace(1) %place, float %sum0, float %sum1, float %sum2, float %sum3)
  call void asm sideeffect "wgmma.wait_group.sync.aligned 0;", ""())";
  return {
      kernelOf(body, 2),
      {.threads = 128,
       .sharedBytes = 2312,
       .tensorMaps = {{nullptr, 2, {16, 64}, {2, 32}, 32, {16, 64}},
                      {reinterpret_cast<void*>(2048), 2, {8, 16}, {2, 16}, 0, {8, 16}}}},
      tabulate(576, [&](int pair) { return elementAt(2 * pair) | elementAt(2 * pair + 1) << 16; }),
      tabulate(512, [](int index) {
        const int row = index / 128 * 16 + index / 16 % 8 + index / 2 % 2 * 8;
        const int column = index / 4 % 4 * 2 + index % 2;
        int sum = 0;
        for (int k = 0; k < 16; ++k) sum += 2 * leftAt(row, k) * rightAt(k, column);
        return std::bit_cast<int32_t>(static_cast<float>(sum));
      })};
}

TEST(Emulator, MultipliesMatrices) { EXPECT_EQ(product().failure(), ""); }

TEST(Emulator, AccumulatorsNeedTheirWait) {
  EXPECT_TRUE(failsWith(product().with("wait_group.sync.aligned 0", "wait_group.sync.aligned 1"),
                        "wrong output"));
  EXPECT_TRUE(failsWith(product().with("wgmma.commit_group.sync.aligned;", ""), "in flight"));
}

TEST(Emulator, OperandsStayUntouchedUntilTheWait) {
  EXPECT_TRUE(failsWith(product().with("; during", "store i32 0, ptr addrspace(3) @memory"),
                        "a wgmma may still be reading"));
}

TEST(Emulator, MatrixInstructionsNeedTheirFences) {
  EXPECT_TRUE(failsWith(product().with("wgmma.fence.sync.aligned;", ""), "wgmma.fence must come"));
  EXPECT_TRUE(failsWith(product().with("; before", "store i32 0, ptr addrspace(3) @memory"),
                        "with no fence.proxy.async"));
}

}  // namespace
}  // namespace smalti::internal::emulator
