#include "codegen/target/cpu_features.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#else
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <fmt/format.h>

#include <sstream>
#include <vector>

namespace smalti::internal::codegen {
namespace {

struct Feature {
  std::string_view name;  ///< LLVM's
  bool isPresent;
};

#ifdef __aarch64__

std::vector<Feature> probe() {
  const uint64_t first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  return {{"neon", true},
          {"dotprod", (first & HWCAP_ASIMDDP) != 0},
          {"bf16", (second & HWCAP2_BF16) != 0}};
}

#else

struct Leaf {
  /// All zeros if the processor does not have it.
  Leaf(unsigned number, unsigned part) { __get_cpuid_count(number, part, &a, &b, &c, &d); }
  unsigned a = 0, b = 0, c = 0, d = 0;
};

/// Whether the system saves these bits of XCR0, and so those registers, when it switches threads.
bool saves(const Leaf& basic, unsigned registers) {
  unsigned saved = 0;
  if ((basic.c & bit_OSXSAVE) != 0) asm("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return (saved & registers) == registers;
}

/// Linux lets a process use AMX only once it has asked.
bool mayUseTiles() {
  constexpr int requestPermission = 0x1023, tileData = 18;
  return syscall(SYS_arch_prctl, requestPermission, tileData) == 0;
}

std::vector<Feature> probe() {
  const Leaf basic(1, 0), extended(0x80000001, 0), later(7, 0), latest(7, 1);
  const auto has = [](unsigned word, int bit) { return (word >> bit & 1) != 0; };
  // In LLVM one feature implies others, and a virtual machine may hide any of those.
  const bool sse3 = has(basic.c, 0), ssse3 = sse3 && has(basic.c, 9);
  const bool sse41 = ssse3 && has(basic.c, 19), sse42 = sse41 && has(basic.c, 20);
  const bool avx = sse42 && has(basic.c, 28) && saves(basic, 0x6), avx2 = avx && has(later.b, 5);
  const bool fma = avx && has(basic.c, 12), f16c = avx && has(basic.c, 29);
  const bool avx512 = avx2 && fma && f16c && has(later.b, 16) && saves(basic, 0xE0);
  const bool bytes = avx512 && has(later.b, 30);
  const bool tiles = has(later.d, 24) && saves(basic, 0x60000) && mayUseTiles();
  return {{"sse2", true},
          {"sse3", sse3},
          {"ssse3", ssse3},
          {"sse4.1", sse41},
          {"sse4.2", sse42},
          {"popcnt", has(basic.c, 23)},
          {"avx", avx},
          {"avx2", avx2},
          {"fma", fma},
          {"f16c", f16c},
          {"bmi", has(later.b, 3)},
          {"bmi2", has(later.b, 8)},
          {"lzcnt", has(extended.c, 5)},
          {"movbe", has(basic.c, 22)},
          {"avx512f", avx512},
          {"avx512cd", avx512 && has(later.b, 28)},
          {"avx512vl", avx512 && has(later.b, 31)},
          {"avx512bw", bytes},
          {"avx512dq", avx512 && has(later.b, 17)},
          {"avx512vbmi", bytes && has(later.c, 1)},
          {"avx512vbmi2", bytes && has(later.c, 6)},
          {"avx512vnni", avx512 && has(later.c, 11)},
          {"avx512bf16", bytes && has(latest.a, 5)},
          {"avx512fp16", bytes && has(later.d, 23)},
          {"avxvnni", avx2 && has(latest.a, 4)},
          {"gfni", has(later.c, 8)},
          {"amx-tile", tiles},
          {"amx-int8", tiles && has(later.d, 25)},
          {"amx-bf16", tiles && has(later.d, 22)}};
}

#endif

/// The target's features that the host does not have.
std::vector<std::string> lackedBy(const Target& host, const Target& target) {
  std::vector<std::string> lacked;
  std::istringstream features(target.features);
  for (std::string feature; std::getline(features, feature, ',');) {
    if (!hasFeature(host, feature.erase(0, 1))) lacked.push_back(feature);
  }
  return lacked;
}

}  // namespace

const std::string& hostFeatures() {
  static const std::string list = [] {
    std::string text;
    for (const auto& [name, isPresent] : probe()) {
      if (isPresent) text.append(text.empty() ? "+" : ",+").append(name);
    }
    return text;
  }();
  return list;
}

bool hasFeature(const Target& target, std::string_view feature) {
  return (target.features + ",").find("+" + std::string(feature) + ",") != std::string::npos;
}

bool hasInstructionsOf(const Target& host, const Target& target) {
  return host.architecture == target.architecture && lackedBy(host, target).empty();
}

std::string portableNameOf(const Target& host) {
  for (const char* name : {"sapphirerapids", "x86-64-v4", "x86-64-v3", "x86-64", "aarch64"}) {
    if (hasInstructionsOf(host, namedTarget(name))) return name;
  }
  return host.processor;
}

std::string summaryOf(const Target& target) {
  const std::string name = portableNameOf(target);
  const auto more =
      target.isGpu() ? std::vector<std::string>() : lackedBy(namedTarget(name), target);
  return fmt::format("{}:{}{}{}", name, target.processors, more.empty() ? "" : " with ",
                     fmt::join(more, ", "));
}

}  // namespace smalti::internal::codegen
