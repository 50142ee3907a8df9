// Masked loads, stores, gathers and scatters, of every element width and number of lanes and with
// every form of mask. Each is run inside a buffer, and then at both of its ends, where the lanes
// that are masked off lie on unmapped pages.

#include <gtest/gtest.h>
#include <llvm-c/TargetMachine.h>

#include <cstring>
#include <regex>
#include <sstream>

#include "codegen/llvm/llvm_target.h"
#include "codegen/target/cpu_features.h"
#include "codegen/templates/common/access.h"
#include "codegen/tile/builder.h"
#include "ops/support/error.h"
#include "tests/codegen/cpu/host_run.h"

namespace smalti::internal::codegen::tests {
namespace {

using enum ElementType;

/// What is loaded, and what is stored. LLVM merges a conversion into the access beside it.
struct Types {
  ElementType from, to;
};

constexpr Types everyTypes[] = {{Bool, Bool},       {Int8, Int8},       {Int16, Int16},
                                {Float32, Float32}, {Int64, Int64},     {Float64, Float64},
                                {Int32, UInt8},     {UInt8, Int32},     {Int64, Int16},
                                {Float16, Float64}, {Float32, Float16}, {Float32, BFloat16}};

enum class Layout { Adjacent, Strided, Indexed };

/// What a mask may depend on besides its lane.
struct Data {
  Expr flag;     ///< One for each lane
  Expr count;    ///< Of lanes
  Expr uniform;  ///< One flag for all
};

/// Quickly, those that are cut at a lane from either end or in the middle; else at every lane.
Exprs masksOf(const Expr& lane, int lanes, const Data& data) {
  const Expr low = lane < lanes / 2;
  Exprs masks{data.flag,
              lane < data.count,
              data.uniform,
              low & data.flag,
              (!low) & data.flag,
              low | data.flag,
              low & data.uniform,
              equal(lane % 2, 1),
              equal(lane % (lanes - 1), 0),
              equal(lane, lanes / 2)};
  for (int cut = 1; cut < lanes; ++cut) {
    const bool usual = cut == 1 || cut == lanes / 2 || cut == lanes - 1;
    if (usual || std::getenv("SMALTI_TEST_EVERY_CASE") != nullptr)
      masks.insert(masks.end(), {lane < cut, lane >= cut});
  }
  return masks;
}

/// A program that loads and stores under each mask, with its data and what it must give.
class Sweep {
 public:
  Sweep(Types types, Layout layout, int lanes)
      : layout_(layout),
        lanes_(lanes),
        masks_(std::ssize(masksOf(0, lanes, {boolean(true), 0, boolean(true)}))),
        // Whole pages of any type, so that both ends are guarded.
        elements_(roundUp((tasks * masks_ + 2) * reach, 4096)),
        buffers_{guardedTensor(types.from, elements_),
                 guardedTensor(types.to, tasks * masks_ * lanes),
                 guardedTensor(types.to, elements_),
                 Tensor(Int64, {tasks * masks_}),
                 Tensor(Int64, {lanes}),
                 Tensor(Bool, {tasks * lanes}),
                 Tensor(Int64, {tasks})} {}

  Program program() const {
    Stage stage;
    for (const Tensor& buffer : buffers_)
      stage.buffers.push_back({0, buffer.type(), buffer.elements()});
    Builder b(stage, "masks");
    const Expr task = b.tasks({tasks})[0], lane = b.arange(lanes_);
    const auto index = [&](int buffer, const Expr& at) { return cast(b.load(buffer, at), Index); };
    const Expr place = layout_ == Layout::Indexed ? index(Places, lane) : lane * placeOf(1);
    const Exprs masks = masksOf(
        lane, lanes_,
        {b.load(Flags, task * lanes_ + lane), index(Counts, task), b.load(Flags, task * lanes_)});
    const ElementType to = buffers_[Stored].type();
    for (int64_t mask = 0; mask < masks_; ++mask) {
      const Expr access = task * masks_ + mask, offset = index(Bases, access) + place;
      b.store(Loaded, access * lanes_ + lane, cast(b.load(Source, offset, masks[mask]), to));
      b.store(Stored, offset, cast(b.load(Source, access + lane), to), masks[mask]);
    }
    return b.finish({});
  }

  void check(const Target& target) {
    for (int64_t i = 0; i < elements_; ++i) buffers_[Source].set(i, 1 + i % 97);
    for (int lane = 0; lane < lanes_; ++lane) buffers_[Places].set(lane, placeOf(lane));
    Tensor loaded = copyOf(buffers_[Loaded]), stored = copyOf(buffers_[Stored]);
    for (int64_t task = tasks; task-- > 0;) prepare(task, loaded, stored);
    HostRun(program(), target, buffers_).run();

    const int64_t wrongLoad = firstDifference(buffers_[Loaded], loaded);
    ASSERT_EQ(wrongLoad, loaded.elements()) << "loading under mask " << wrongLoad / lanes_ % masks_;
    ASSERT_EQ(firstDifference(buffers_[Stored], stored), elements_) << "storing";
  }

 private:
  enum Buffer { Source, Loaded, Stored, Bases, Places, Flags, Counts };
  enum Where { Inside, AtStart, AtEnd, Wheres };

  static constexpr int64_t patterns = 7, tasks = patterns * Wheres;
  /// More elements than any access spans.
  static constexpr int64_t reach = 64;

  static Tensor copyOf(const Tensor& tensor) {
    const Tensor copy(tensor.type(), tensor.shape());
    std::memcpy(copy.data(), tensor.data(), tensor.bytes());
    return copy;
  }

  static int64_t firstDifference(const Tensor& a, const Tensor& b) {
    return (std::mismatch(a.data(), a.data() + a.bytes(), b.data()).first - a.data()) /
           bytesOf(a.type());
  }

  int64_t placeOf(int lane) const {
    return layout_ == Layout::Adjacent  ? lane
           : layout_ == Layout::Strided ? 3 * lane
                                        : lane * 7 % 17;
  }

  /// For each lane, whether each mask holds in a task. It sets the task's data.
  std::vector<Exprs> decide(int64_t task) {
    const int half = lanes_ / 2, low = (1 << half) - 1;
    const int flags[patterns] = {0, ~0, low, ~low, 1, 1 << (lanes_ - 1), 0x6A9D};
    const int counts[patterns] = {0, lanes_, half, half + 1, 1, lanes_ - 1, lanes_ + 1};
    const int bits = flags[task % patterns], count = counts[task % patterns];
    buffers_[Counts].set(task, count);
    std::vector<Exprs> holds;
    for (int lane = 0; lane < lanes_; ++lane) {
      const bool flag = (bits >> lane & 1) != 0;
      buffers_[Flags].set(task * lanes_ + lane, flag ? 1 : 0);
      holds.push_back(masksOf(lane, lanes_, {boolean(flag), count, boolean((bits & 1) != 0)}));
    }
    return holds;
  }

  /// Places a task's accesses, and does them on `loaded` and `stored`.
  void prepare(int64_t task, Tensor& loaded, Tensor& stored) {
    const std::vector<Exprs> holds = decide(task);
    for (int64_t mask = 0; mask < masks_; ++mask) {
      int64_t first = reach, last = -1;
      for (int lane = 0; lane < lanes_; ++lane) {
        if (!isTrue(holds[lane][mask])) continue;
        first = std::min(first, placeOf(lane));
        last = std::max(last, placeOf(lane));
      }
      const int64_t access = task * masks_ + mask;
      const int64_t bases[Wheres] = {(access + 1) * reach, -first, elements_ - 1 - last};
      const int64_t base = bases[task / patterns];
      buffers_[Bases].set(access, base);
      for (int lane = 0; lane < lanes_; ++lane) {
        const bool active = isTrue(holds[lane][mask]);
        const int64_t offset = base + placeOf(lane);
        loaded.set(access * lanes_ + lane, active ? buffers_[Source].realAt(offset) : 0);
        if (active) stored.set(offset, buffers_[Source].realAt(access + lane));
      }
    }
  }

  Layout layout_;
  int lanes_;
  int64_t masks_;
  int64_t elements_;
  std::vector<Tensor> buffers_;
};

/// AArch64, each level of x86-64, AVX without AVX2, and this machine.
Target targetOf(const std::string& name) {
  if (name == "native") return hostTarget(1);
  if (name != "x86-64-v2" && name != "sandybridge") return namedTarget(name);
  Target target = namedTarget(name == "x86-64-v2" ? "x86-64" : "x86-64-v3");
  target.processor = name;
  target.features = name == "x86-64-v2" ? "+sse4.1" : "+sse4.1,+avx";
  return target;
}

class Masks : public ::testing::TestWithParam<std::string> {
 protected:
  /// Quickly, the layouts take turns, but for adjacent lanes that fill a vector.
  void forEachSweep(const std::function<void(Sweep)>& visit) const {
    const bool every = std::getenv("SMALTI_TEST_EVERY_CASE") != nullptr;
    int turn = 0;
    for (const Types types : everyTypes) {
      ++turn;
      for (int lanes = 2; lanes <= target.vectorBytes / 4; ++lanes) {
        for (const Layout layout : {Layout::Adjacent, Layout::Strided, Layout::Indexed}) {
          const bool isFull = layout == Layout::Adjacent && lanes == target.vectorBytes / 4;
          const bool usual = isFull || (turn + lanes) % 3 == static_cast<int>(layout);
          if ((!usual && !every) || HasFailure()) continue;
          SCOPED_TRACE(fmt::format("{} lanes from {} to {}, in layout {}", lanes,
                                   nameOf(types.from), nameOf(types.to), static_cast<int>(layout)));
          visit(Sweep(types, layout, lanes));
        }
      }
    }
  }

  const Target target = targetOf(GetParam());
};

TEST_P(Masks, TouchOnlyTheirOwnLanes) {
  const bool runs = GetParam() == "native" || target.architecture == Architecture::Arm ||
                    hasInstructionsOf(hostTarget(1), target);
  if (!runs) GTEST_SKIP() << "this CPU cannot run " << target.processor;
  forEachSweep([&](Sweep sweep) { sweep.check(target); });
}

/// What keeps LLVM from miscompiling them: see codegen/backends/cpu/memory.h.
TEST_P(Masks, ReachLlvmAsWholeRegistersAndNeverAsConstants) {
  const std::regex access(
      R"(@llvm\.masked\.\w+\.v(\d+)[if](\d+)\.\w+\(.* x i1> (%|splat \(i1 true))");
  int accesses = 0;
  for (const Types types : {Types{Int8, Int16}, {Float32, Int64}, {Float64, Int32}}) {
    for (const int lanes : {3, target.vectorBytes / 4 - 1, target.vectorBytes / 4}) {
      for (const Layout layout : {Layout::Adjacent, Layout::Indexed}) {
        const Program program = Sweep(types, layout, lanes).program();
        EXPECT_NO_THROW(compile(program, target));
        std::istringstream text(compile(program, target, CodeForm::LlvmIr));
        for (std::string line; std::getline(text, line);) {
          if (line.starts_with("declare") || line.find("@llvm.masked.") == line.npos) continue;
          std::smatch found;
          ASSERT_TRUE(std::regex_search(line, found, access)) << line;
          const int bytes = std::stoi(found[1]) * std::stoi(found[2]) / 8;
          ASSERT_TRUE(bytes == 16 || bytes == target.vectorBytes || 2 * bytes == target.vectorBytes)
              << line;
          ++accesses;
        }
      }
    }
  }
  EXPECT_EQ(accesses > 0, target.vectorBytes > 16);
}

INSTANTIATE_TEST_SUITE_P(Targets, Masks,
                         ::testing::Values("aarch64", "x86-64", "x86-64-v2", "sandybridge",
                                           "x86-64-v3", "x86-64-v4", "native"),
                         [](const auto& info) {
                           return std::regex_replace(info.param, std::regex("-"), "_");
                         });

TEST(WideSchedules, AreMaskedWithTheInstructionsThatTheTargetHas) {
  Target target = runnableTargets().back();
  target.vectorBytes = 64;
  for (const Types types : {Types{Float32, Float32}, {Int64, Int8}}) {
    for (const Layout layout : {Layout::Adjacent, Layout::Indexed})
      Sweep(types, layout, 15).check(target);
  }
}

TEST(Features, AHostNeedsAllThatATargetLists) {
  const auto without = [](const std::string& feature) {
    Target host = namedTarget("x86-64-v4");
    host.features = std::regex_replace(host.features, std::regex(",\\+" + feature + "\\b"), "");
    return host;
  };
  for (const char* feature : {"bmi", "bmi2", "lzcnt", "movbe", "popcnt", "ssse3", "fma", "avx"}) {
    EXPECT_FALSE(hasInstructionsOf(without(feature), namedTarget("x86-64-v3"))) << feature;
    EXPECT_TRUE(hasInstructionsOf(without(feature), namedTarget("x86-64"))) << feature;
  }
  EXPECT_FALSE(hasInstructionsOf(without("avx512cd"), namedTarget("x86-64-v4")));
  EXPECT_TRUE(hasInstructionsOf(without("avx512cd"), namedTarget("x86-64-v3")));
  EXPECT_FALSE(hasInstructionsOf(namedTarget("x86-64-v4"), namedTarget("sapphirerapids")));
  EXPECT_FALSE(hasInstructionsOf(namedTarget("x86-64-v4"), namedTarget("aarch64")));
  EXPECT_TRUE(hasInstructionsOf(hostTarget(1), namedTarget("x86-64")));
}

TEST(Features, ThoseOfTheHostAreTheOnesThatLlvmFinds) {
  Target found = hostTarget(1);
  found.features = ir::takeMessage(LLVMGetHostCPUFeatures());
  EXPECT_TRUE(hasInstructionsOf(found, hostTarget(1)));
  std::istringstream known(namedTarget("sapphirerapids").features);
  for (std::string name; std::getline(known, name, ',') && !name.starts_with("+amx");) {
    name.erase(0, 1);
    EXPECT_EQ(hasFeature(hostTarget(1), name), hasFeature(found, name)) << name;
  }
}

TEST(Features, AProcessorsNameBringsNoInstructions) {
  Target target = namedTarget("x86-64");
  target.processor = "sapphirerapids";
  const Program program = Sweep({Float32, Float32}, Layout::Adjacent, 4).program();
  const std::string text = compile(program, target, CodeForm::Assembly);
  EXPECT_NE(text.find("xmm"), text.npos);
  EXPECT_EQ(text.find("\tv"), text.npos) << "every AVX instruction starts so";
}

}  // namespace
}  // namespace smalti::internal::codegen::tests
