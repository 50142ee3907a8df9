// The CPU's schedules against the interpreter, for each instruction set.

#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <sstream>

#include "codegen/templates/generate.h"
#include "tests/codegen/cpu/host_run.h"
#include "tests/codegen/cpu/layers.h"

namespace smalti::internal::codegen::tests {
namespace {

using enum ElementType;

struct Case {
  const char* name;
  Stage stage;
  /// The programs are made for the first, and run at each.
  std::vector<SymbolValues> sizes = {{}};
  std::string_view favourite;  ///< How the first candidate's name starts
};

template <class Layer>
Case make(const char* name, const Layer& layer, std::vector<SymbolValues> sizes = {{}}) {
  return {name, stageOf(layer), std::move(sizes)};
}

/// With an activation, which takes another way out of the registers.
Case activated(Case plain) {
  Expr& value = plain.stage.outputs[0].value;
  value = value * apply(Op::Tanh, {value});
  return plain;
}

Case by(std::string_view favourite, Case plain) {
  plain.favourite = favourite;
  return plain;
}

Case inBFloat(Case plain) {
  plain.stage.operandType = BFloat16;
  return plain;
}

template <class Layer>
Case inBytes(const char* name, Layer layer, const Quantisation& quantisation,
             std::vector<SymbolValues> sizes = {{}}) {
  layer.type = Int32;
  return {name, quantised(stageOf(layer), quantisation), std::move(sizes)};
}

MovingLayer transposed(const Expr& rows, const Expr& columns, ElementType type = Float32) {
  return {{2, columns, rows},
          {2, rows, columns},
          [](const Exprs& i) { return Exprs{i[0], i[2], i[1]}; },
          type};
}

/// Three lines of `length` pixels, which lie in `phases` planes, and start at the second.
MovingLayer interleaved(const Expr& length, int64_t phases, int64_t channels = 1,
                        ElementType type = Float32) {
  const auto indices = [=](const Exprs& i) {
    return Exprs{(i[1] + 1) % phases, i[0], (i[1] + 1) / phases, i[2]};
  };
  return {{3, length, channels}, {phases, 3, length / phases + 1, channels}, indices, type};
}

std::vector<Case> cases() {
  using enum Combiner;
  using P = PoolingLayer;
  using M = MatmulLayer;
  using C = ConvLayer;
  using A = AttentionLayer;
  const Expr m = symbol("m");
  const Expr n = symbol("n");
  const std::vector<SymbolValues> sizes{
      {{"m", 37}, {"n", 21}}, {{"m", 1}, {"n", 1}}, {{"m", 16}, {"n", 5}}};
  std::vector<SymbolValues> everyCount;
  for (int64_t count = 16; count >= 0; --count) everyCount.push_back({{"m", count}});
  return {
      make("matmul_ragged", M{77, 51, 45}),
      activated(make("matmul_activated", M{m, 51, 45}, sizes)),
      activated(make("depthwise_activated",
                     C{.image = {5, 24}, .channels = 11, .features = 11, .groups = 11})),
      make("matmul_wide", M{13, 333, 1030}),
      make("matmul_tall", M{1001, 24, 3}),
      make("matmul_scalar", M{1, 1, 1}),
      make("matmul_no_depth", M{5, 9, 0}),
      make("matmul_batched_weights", M{.rows = 9, .columns = 17, .depth = 12, .batch = 3}),
      make("matmul_two_inputs", M{31, 50, 19, 2, false}),
      make("matmul_one_row", M{1, 50, 19, 2, false}),
      make("matmul_deep_vector", M{3, 1, 300001, 1, false}),
      by("dot_products", activated(make("matmul_few_columns", M{m, 3, 301, 2}, sizes))),
      by("dot_products", make("matmul_symbolic_depth", M{5, 1, m * 9, n, false}, sizes)),
      make("matmul_transposed", M{31, 50, 19, 2, false, true}),
      make("matmul_symbolic_rows", M{m * n, 40, 33}, sizes),
      make("matmul_symbolic", M{m, n, m + n, n, false}, sizes),
      activated(make("matmul_in_parts", M{19, 700, 530, 1, false})),
      make("matmul_in_parts_transposed", M{m, 5 * n, 20 * m, 2, false, true}, sizes),
      make("matmul_packed_in_parts", M{29, 70, 4200}),
      make("matmul_few_symbolic_rows", M{m, 50, 19}, everyCount),
      by("dot_products", make("matmul_interleaved_columns", M{m, 3, 301, 2, false}, sizes)),
      make("matmul_from_planes", M{5 * m, 7, 300, 2, true, true}, sizes),
      make("matmul_from_planes_to_one", M{5 * m, 1, 21, 2, true, true}, sizes),
      make("matmul_from_planes_to_many", M{5 * m, 70, 21, 1, true, true}, sizes),
      make("matmul_int32", M{.rows = 14, .columns = 19, .depth = 23, .type = Int32}),
      make("matmul_int64", M{7, 9, 11, 1, false, false, Int64}),
      make("matmul_float16", M{.rows = 14, .columns = 19, .depth = 23, .type = Float16}),
      make("matmul_float64", M{.rows = 14, .columns = 19, .depth = 23, .type = Float64}),
      make("transpose_beyond_the_cache", transposed(610, 470)),
      make("copy_of_long_rows",
           MovingLayer{{m * 14, 4205},
                       {7, 4300},
                       [](const Exprs& i) { return Exprs{i[0] * 3 % 7, i[1] + 5}; }},
           sizes),
      make("conv_winograd", C{.image = {9, 14}, .channels = 19, .features = 43, .batch = 2}),
      make("conv_winograd_unpadded", C{{10, 6}, 32, 48, 3, 1, 0}),
      make("conv_winograd_symbolic", C{.image = {m, n}, .channels = 16, .features = 16}, sizes),
      by("winograd", make("conv_winograd_dilated", C{{23, 17}, 32, 32, 3, 1, 2, 2})),
      make("conv_winograd_dilated_symbolic", C{{m, n}, 16, 16, 3, 1, 7, 7}, sizes),
      make("conv_strided", C{.image = {15, 12}, .channels = 21, .features = 30, .stride = 2}),
      make("conv_pointwise",
           C{.image = {7, 9}, .channels = 21, .features = 30, .taps = 1, .stride = 2, .batch = 2}),
      make("conv_padded_pointwise", C{{5, 4}, 9, 10, 1, 1, 2}),
      make("conv_stem", C{.image = {23, 30},
                          .channels = 3,
                          .features = 20,
                          .taps = 7,
                          .stride = 2,
                          .channelsLast = false}),
      make("conv_planar", C{.image = {6, 7}, .channels = 18, .features = 5, .channelsLast = false}),
      by("planar",
         activated(make("conv_few_features", C{.image = {5, 45}, .channels = 37, .features = 3}))),
      by("planar", make("conv_planes_symbolic",
                        C{.image = {n, 3 * m},
                          .channels = 10,
                          .features = 14,
                          .stride = 2,
                          .groups = 2,
                          .channelsLast = false},
                        sizes)),
      by("planar", make("conv_planes_1d",
                        C{.image = {40 * m},
                          .channels = 14,
                          .features = 14,
                          .taps = 21,
                          .dilation = 3,
                          .groups = 7,
                          .channelsLast = false},
                        sizes)),
      by("planar", make("conv_small_groups_3d",
                        C{.image = {5, 4, 31}, .channels = 22, .features = 22, .groups = 11})),
      by("conv", make("conv_from_planes", C{.image = {6, 7},
                                            .channels = 21,
                                            .features = 64,
                                            .stride = 2,
                                            .channelsLast = false})),
      make("conv_dilated", C{.image = {11, 9}, .channels = 5, .features = 9, .dilation = 2}),
      make("conv_grouped", C{.image = {6, 7}, .channels = 12, .features = 30, .groups = 3}),
      make("conv_multiplier", C{.image = {6, 7}, .channels = 4, .features = 8, .groups = 4}),
      make("conv_multiplier_3", C{.image = {m}, .channels = 23, .features = 69, .groups = 23},
           sizes),
      make("conv_grouped_pointwise",
           C{.image = {3, m, n}, .channels = 12, .features = 30, .taps = 1, .groups = 3}, sizes),
      make("conv_grouped_sliced",
           C{.image = {m, n},
             .channels = 12,
             .features = 30,
             .taps = 1,
             .stride = 2,
             .groups = 3,
             .channelsLast = false},
           sizes),
      make("conv_mostly_padding", C{{4, 3, 5}, 3, 20, 5, 1, 4, 2}),
      make("conv_mostly_padding_dilated",
           C{.image = {n, 4},
             .channels = 19,
             .features = 20,
             .taps = 5,
             .padding = 7,
             .dilation = 3,
             .channelsLast = false},
           sizes),
      make("conv_mostly_padding_strided", C{{n, m}, 3, 20, 31, 2}, sizes),
      make("conv_1d", C{.image = {m}, .channels = 10, .features = 17, .taps = 5, .batch = n},
           sizes),
      make("conv_3d", C{.image = {4, 5, 6}, .channels = 6, .features = 9}),
      make("conv_weight_input",
           C{.image = {m, n}, .channels = 3, .features = 19, .constantWeights = false}, sizes),
      make("conv_int32", C{.image = {5, 6}, .channels = 3, .features = 9, .type = Int32}),
      make("depthwise", C{.image = {13, 15}, .channels = 83, .features = 83, .groups = 83}),
      make("depthwise_symbolic",
           C{.image = {m, n}, .channels = 24, .features = 24, .taps = 5, .stride = 2, .groups = 24},
           sizes),
      make("depthwise_1d", C{.image = {50},
                             .channels = 3,
                             .features = 3,
                             .taps = 9,
                             .groups = 3,
                             .channelsLast = false,
                             .constantWeights = false}),
      make("depthwise_planar",
           C{.image = {m, n}, .channels = 83, .features = 83, .groups = 83, .channelsLast = false},
           sizes),
      make("depthwise_dilated", C{.image = {3, 4, 40},
                                  .channels = 16,
                                  .features = 16,
                                  .padding = 2,
                                  .dilation = 2,
                                  .groups = 16}),
      make("depthwise_long",
           C{.image = {30 * m}, .channels = 9, .features = 9, .taps = 9, .stride = 3, .groups = 9},
           sizes),
      make("depthwise_mostly_padding", C{{n, m}, 19, 19, 7, 1, 27, 9, 19}, sizes),
      make("depthwise_mostly_padding_strided", C{.image = {5, 11},
                                                 .channels = 83,
                                                 .features = 83,
                                                 .taps = 15,
                                                 .stride = 2,
                                                 .groups = 83,
                                                 .channelsLast = false}),
      make("depthwise_mostly_padding_1d", C{{12}, 16, 16, 31, 1, 15, 1, 16}),
      by("pooling", make("pooling_symbolic", P{Maximum, {m, n}, {3, 3}}, sizes)),
      by("pooling", make("pooling_strided", P{Sum, {n, m}, {3, 5}, 2}, sizes)),
      by("pooling", make("pooling_unpadded", P{Minimum, {7, m}, {3, 3}, 3, false}, everyCount)),
      by("pooling", make("pooling_in_bands", P{Maximum, {150, 70}, {3, 2}, 1, true, 2})),
      by("pooling", make("pooling_many_planes", P{Sum, {5, 6}, {2, 2}, 2, false, 40 * m}, sizes)),
      by("pooling", make("pooling_long_lines", P{Maximum, {300 * m}, {7}, 7, false}, sizes)),
      by("pooling", make("pooling_down", P{Maximum, {9, 20}, {13, 2}})),
      by("pooling", make("pooling_3d", P{Sum, {4, 5, 6}, {3, 3, 3}, 2, true, 3, Float64})),
      by("reduce_1x", make("pooling_whole_lines", P{Maximum, {8 * m}, {290}, 1, false}, sizes)),
      by("transpose", make("transpose_ragged", transposed(77, 85))),
      by("transpose", make("transpose_nine_rows", transposed(300, 9, Float64))),
      by("transpose", make("transpose_bytes", transposed(37, 50, UInt8))),
      by("transpose", make("transpose_halves", transposed(3, 50, Float16))),
      by("transpose",
         make("transpose_few_symbolic_columns", transposed(m, 20 * m + 3), everyCount)),
      by("transpose", make("transpose_few_symbolic_rows", transposed(270, m), everyCount)),
      by("interleave", make("interleave_two", interleaved(m * n, 2), sizes)),
      by("interleave", make("interleave_three", interleaved(9001, 3, 1, Float16))),
      by("interleave", make("interleave_eight", interleaved(8 * m + 3, 8, 1, Float64), sizes)),
      by("interleave", make("interleave_pixels", interleaved(m, 2, 19), sizes)),
      inBFloat(make("bfloat_matmul", M{77, 51, 141})),
      inBFloat(activated(make("bfloat_activated", M{m, 64, 45}, sizes))),
      inBFloat(make("bfloat_two_rows", M{2, 40, 64})),
      inBFloat(make("bfloat_conv",
                    C{.image = {9, 7}, .channels = 19, .features = 33, .stride = 2, .batch = 2})),
      inBFloat(make("bfloat_stem",
                    C{.image = {m, n}, .channels = 3, .features = 8, .channelsLast = false},
                    sizes)),
      make("bfloat_stored", M{.rows = 14, .columns = 19, .depth = 23, .type = BFloat16}),
      inBytes("bytes_matmul", M{m, 51, 141}, {}, sizes),
      inBytes("bytes_seven_bits", M{4, 24, 300}, {.rightLimit = 64}),
      inBytes("bytes_past_seven_bits", M{4, 24, 300}, {.rightLimit = 65}),
      inBytes("bytes_one_row", M{1, 4, 67}, {.leftZero = 0}),
      inBytes("bytes_signed", M{35, 32, 64}, {Int8, -3, UInt8, 128}),
      inBytes("bytes_uneven_weights", M{9, 19, 35}, {UInt8, {}, UInt8, {}}),
      inBytes("bytes_conv", C{.image = {9, 7}, .channels = 19, .features = 33}, {Int8, {}}),
      inBytes("bytes_winograd_uneven", C{.image = {m, n}, .channels = 32, .features = 16},
              {UInt8, {}, UInt8, {}}, sizes),
      make("attention_ragged", A{23, 45, 20}),
      make("attention_narrow_last_panel", A{30, 70, 40}),
      make("attention_one_query", A{1, 600, 64}),
      make("attention_few_queries", A{3, m, 41}, sizes),
      make("attention_one_ragged_query", A{1, m, 21}, sizes),
      make("attention_symbolic", A{m, 20 * n, 32}, sizes),
      make("attention_undefined_rows", A{11, 900, 8, 1, -INFINITY}),
      make("attention_zeroed_rows", A{11, 900, 8, 1, -INFINITY, true}),
      make("attention_zeroed_nans", A{11, 30, 8, 1, NAN, true}),
      make("attention_lowest_rows", A{11, 900, 8, 1, -FLT_MAX}),
      make("attention_float64", A{.queries = 7, .keys = 9, .depth = 5, .type = Float64}),
  };
}

/// Of the largest error, relative to the largest element.
double toleranceOf(ElementType type) {
  return type == Float32    ? 4e-6
         : type == Float16  ? 1e-3
         : type == BFloat16 ? 8e-3
         : type == Float64  ? 1e-13
                            : 0;
}

void expectClose(const Tensor& actual, const std::vector<double>& expected) {
  double largest = 0;
  for (const double value : expected) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  for (size_t i = 0; i < expected.size(); ++i) {
    if (std::isnan(expected[i]) && std::isnan(actual.realAt(i))) continue;
    if (actual.realAt(i) == expected[i]) continue;
    ASSERT_NEAR(actual.realAt(i), expected[i], largest * toleranceOf(actual.type())) << "at " << i;
  }
}

class Templates : public ::testing::TestWithParam<Case> {};

TEST_P(Templates, MatchTheInterpreter) {
  const auto& [name, stage, sizes, favourite] = GetParam();
  if (!favourite.empty()) {
    Target oneCore = namedTarget("x86-64-v4");
    oneCore.processors = 1;
    const Program first = candidates({{stage}}, oneCore, sizes.front()).front()();
    EXPECT_EQ(first.name.substr(0, favourite.size()), favourite);
  }
  std::vector<std::pair<Target, Target>> plannedAndRun;
  for (const Target& target : runnableTargets()) plannedAndRun.emplace_back(target, target);
  // The schedules for AVX-512 and AMX are checked even where only plainer instructions can run
  // them.
  const Target best = plannedAndRun.back().second;
  if (best.vectorBytes < 64) plannedAndRun.emplace_back(namedTarget("x86-64-v4"), best);
  plannedAndRun[1].first.processors = 1;
  if (std::ranges::any_of(
          stage.buffers,
          [](const Buffer& it) { return it.type == BFloat16 || bytesOf(it.type) == 1; }) ||
      stage.operandType == BFloat16) {
    Target withoutTiles = namedTarget("sapphirerapids");
    withoutTiles.byteDots = withoutTiles.bfloatDots = DotUnit::Vector;
    plannedAndRun.emplace_back(withoutTiles, best);
    plannedAndRun.emplace_back(laterArmTarget(), laterArmTarget());
    if (best.bfloatDots == DotUnit::None)
      plannedAndRun.emplace_back(namedTarget("sapphirerapids"), best);
  }
  if (stage.operandType == BFloat16) {
    std::erase_if(plannedAndRun,
                  [](const auto& it) { return it.first.bfloatDots == DotUnit::None; });
  }
  for (const auto& [planned, target] : plannedAndRun) {
    for (const auto& candidate : candidates({{stage}}, planned, sizes.front())) {
      const Program program = candidate();
      SCOPED_TRACE(program.name + " for " + planned.processor);
      for (const SymbolValues& actual : sizes) {
        const std::vector<Tensor> buffers = buffersFor(stage, actual);
        EXPECT_EQ(HostRun(program, target, buffers, actual).run(), Fault::None);
        expectClose(buffers.back(), expectedOutput(stage, buffers, actual));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Templates, ::testing::ValuesIn(cases()),
                         [](const auto& info) { return info.param.name; });

/// For each candidate on the widest target that runs here.
void expectInterpreters(const Stage& stage, const std::function<void(std::vector<Tensor>&)>& edit,
                        const Target& planned = runnableTargets().back()) {
  const SymbolValues sizes;
  for (const auto& candidate : candidates({{stage}}, planned, sizes)) {
    const Program program = candidate();
    SCOPED_TRACE(program.name);
    std::vector<Tensor> buffers = buffersFor(stage, sizes);
    edit(buffers);
    EXPECT_EQ(HostRun(program, runnableTargets().back(), buffers, sizes).run(), Fault::None);
    expectClose(buffers.back(), expectedOutput(stage, buffers, sizes));
  }
}

TEST(Tasks, CoverAProductOnAnyNumberOfThreads) {
  // Deep enough for a piece to be one panel or one tile of rows, of which the last block has fewer.
  for (const MatmulLayer& layer : {MatmulLayer{24, 16 * 23, 2100}, {6 * 23, 16, 2100}}) {
    Target target = runnableTargets().back();
    for (target.processors = 2; target.processors <= 32; target.processors *= 2)
      expectInterpreters(stageOf(layer), [](std::vector<Tensor>&) {}, target);
  }
}

TEST(Padding, TimesAWeightThatIsNotFiniteIsNan) {
  // The first two skip taps in the padding, and the third reads its input in place.
  for (const ConvLayer& layer : {ConvLayer{{3, 4}, 5, 20, 7},
                                 {{3, 4}, 19, 19, 9, 1, 4, 1, 19},
                                 {{3, 40}, 19, 19, 3, 1, 1, 1, 19}}) {
    expectInterpreters(stageOf(layer), [](std::vector<Tensor>& buffers) {
      buffers[1].set(0, INFINITY);
      buffers[1].set(buffers[1].elements() - 1, NAN);
    });
  }
}

TEST(Pooling, KeepsNansToTheWindowsThatHoldThem) {
  for (const Combiner combiner : {Combiner::Maximum, Combiner::Minimum, Combiner::Sum}) {
    expectInterpreters(stageOf(PoolingLayer{combiner, {9, 11}, {3, 5}}),
                       [](std::vector<Tensor>& buffers) {
                         for (const int64_t place : {0, 43, 98, 150}) buffers[0].set(place, NAN);
                         buffers[0].set(200, INFINITY);
                         buffers[0].set(201, -INFINITY);
                       });
  }
}

TEST(Winograd, KeepsInfinitiesAndNansToTheOutputsThatReadThem) {
  constexpr int width = 14, channels = 19;
  for (const int64_t dilation : {1, 2}) {
    const ConvLayer layer{
        .image = {13, width}, .channels = channels, .features = 43, .dilation = dilation};
    expectInterpreters(stageOf(layer), [&](std::vector<Tensor>& buffers) {
      const auto set = [&](int y, int x, int channel, double value) {
        buffers[0].set((y * width + x) * channels + channel, value);
      };
      set(0, 0, 0, NAN);
      set(5, 6, 18, INFINITY);
      set(5, 7, 3, -INFINITY);
      set(3, 11, 9, INFINITY);
      set(12, 13, 7, NAN);
    });
  }
}

TEST(Winograd, IsExactForTheLargestSumsOfBytes) {
  // The most channels that it takes, and one more.
  for (const auto& [channels, count] : {std::pair{1827, 3}, {1828, 1}}) {
    const ConvLayer layer{.image = {4, 4}, .channels = channels, .features = 16, .type = Int32};
    const Stage stage = quantised(stageOf(layer), {.leftZero = 0});
    Target target = runnableTargets().back();
    target.byteDots = DotUnit::None;
    const SymbolValues sizes;
    ASSERT_EQ(candidates({{stage}}, target, sizes).size(), count);
    const auto toEnds = [](std::vector<Tensor>& buffers) {
      std::ranges::fill(buffers[0].as<uint8_t>(), 255);
      std::ranges::fill(buffers[1].as<int8_t>(), -128);
    };
    expectInterpreters(stage, toEnds, target);
  }
}

/// The basic blocks of `assembly` that branch to their own start.
std::vector<std::string> innermostLoops(const std::string& assembly) {
  std::vector<std::string> loops;
  std::istringstream lines(assembly);
  std::string label = "none";
  std::string body;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(".LBB")) {
      label = line.substr(0, line.find(':'));
      body.clear();
    }
    body += line + "\n";
    if (line.starts_with("\tj") && line.ends_with(label)) loops.push_back(body);
  }
  return loops;
}

int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

TEST(MicroKernels, StayInRegisters) {
  const SymbolValues sizes{{"n", 128}};
  const Stage kernels[] = {
      stageOf(MatmulLayer{symbol("n"), 768, 768}),
      stageOf(MatmulLayer{196, 256, 1024}),
      stageOf(ConvLayer{.image = {28, 28}, .channels = 128, .features = 256, .stride = 2}),
      stageOf(ConvLayer{.image = {28, 28}, .channels = 128, .features = 128}),
      stageOf(AttentionLayer{128, 128, 64}),
  };
  for (const auto& [name, fullWidth] : {std::pair{"x86-64-v3", "%ymm"}, {"x86-64-v4", "%zmm"}}) {
    const Target target = namedTarget(name);
    for (const Stage& stage : kernels) {
      const Program program = candidates({{stage}}, target, sizes).front()();
      int microKernels = 0;
      for (const std::string& loop : innermostLoops(compile(program, target, CodeForm::Assembly))) {
        // Transforms and exponentials multiply and add too, but do much else.
        if (occurrences(loop, "vfmadd") < 32 || occurrences(loop, "vaddps") > 0 ||
            occurrences(loop, "vfmadd") * 5 < occurrences(loop, "\n") * 2) {
          continue;
        }
        ++microKernels;
        EXPECT_EQ(occurrences(loop, "(%rsp)"), 0) << program.name << " on " << name << "\n" << loop;
        EXPECT_GT(occurrences(loop, fullWidth), 0);
      }
      EXPECT_GT(microKernels, 0) << program.name << " on " << name;
    }
  }
}

TEST(MicroKernels, UseEachTargetsDotProducts) {
  Stage bfloats = stageOf(MatmulLayer{128, 256, 512});
  bfloats.operandType = BFloat16;
  const MatmulLayer layer{.rows = 128, .columns = 256, .depth = 512, .type = Int32};
  const Stage bytes = quantised(stageOf(layer), {});
  const Stage sevenBits = quantised(stageOf(layer), {.rightLimit = 64});
  Target withoutTiles = namedTarget("sapphirerapids");
  withoutTiles.byteDots = withoutTiles.bfloatDots = DotUnit::Vector;
  const std::tuple<const Stage&, Target, const char*> expectations[] = {
      {bfloats, namedTarget("sapphirerapids"), "tdpbf16ps"},
      {bfloats, withoutTiles, "vdpbf16ps"},
      {bfloats, laterArmTarget(), "bfdot"},
      {bytes, namedTarget("sapphirerapids"), "tdpbusd"},
      {bytes, withoutTiles, "vpdpbusd"},
      {bytes, namedTarget("x86-64-v3"), "vpmaddwd"},
      {sevenBits, namedTarget("x86-64-v3"), "vpmaddubsw"},
      {bytes, laterArmTarget(), "sdot"}};
  const SymbolValues sizes;
  for (const auto& [stage, target, instruction] : expectations) {
    const std::string assembly =
        compile(candidates({{stage}}, target, sizes).front()(), target, CodeForm::Assembly);
    EXPECT_GT(occurrences(assembly, instruction), 0) << instruction;
    for (const std::string& loop : innermostLoops(assembly)) {
      if (occurrences(loop, instruction) > 0) {
        EXPECT_EQ(occurrences(loop, "(%rsp)"), 0) << loop;
      }
    }
  }
}

}  // namespace
}  // namespace smalti::internal::codegen::tests
