#include "tests/codegen/kernels/cases.h"

#include <fmt/core.h>

#include "ops/library/operators.h"
#include "tests/codegen/kernels/layer_text.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

constexpr Text same = "pads = [1,1,1,1]";

std::vector<Case> mapCases() {
  return {
      {"map_chain",
       model("float[5,1027] a, float[5,1027] b",
             "s = Add(a, b) t = Tanh(s) e = Erf(a) g = Sigmoid(b) m = Mul(t, e) y = Sub(m, g)")},
      {"map_functions",
       model("float[4,256] x",
             "e = Exp(x) r = Sqrt(e) l = Log(r) p = Pow(e, x) s = Sin(x) c = Cos(l) "
             "d = Div(s, e) y = Sum(l, p, c, d)")},
      {"map_whole_quotients", R"((int32[4,64] i, int32[4,64] j) => (float16[] y) <float k = {41}> {
          a = Cast<to = 1>(i) c = Cast<to = 1>(j) b = Add(c, k) p = Mul(a, b) q = Div(p, b)
          f = Floor(q) u = Ceil(q) t = Cast<to = 6>(q) r = Cast<to = 1>(t) s = Sum(f, u, r)
          y = Cast<to = 10>(s) })"},
      {"map_broadcast",
       model("float[3,1,40] a, float[7,1] b, float[40] C", "m = Mul(a, b) y = Add(m, C)")},
      {"map_scalar", model("float[1] x", "y = Neg(x)")},
      {"map_types", R"((int64[3,50] i, uint8[3,50] u, float16[3,50] h, bool[50] c)
          => (int32[] sum, bool[] less, float16[] picked) {
          a = Cast<to = 6>(i) b = Cast<to = 6>(u) sum = Add(a, b) less = Less(a, b)
          n = Cast<to = 10>(u) picked = Where(c, h, n) })"},
      {"map_transpose", model("float[67,130] x", "y = Transpose(x)")},
      {"map_transpose_few_rows", model("float[37,20,8] x", "y = Transpose<perm = [2,0,1]>(x)")},
      {"map_transpose_few_columns", model("float[7,10,45] x", "y = Transpose(x)")},
      {"map_permute", model("float[2,9,4,16] x", "t = Transpose<perm = [0,2,1,3]>(x) y = Relu(t)")},
      {"map_gather", model("int64[3,11] ids, float[8,72] Table", "y = Gather(Table, ids)")},
      {"map_concat",
       model("float[3,5,8] a, float[3,1,8] b, float[3,14,8] c", "y = Concat<axis = 1>(a, b, c)")},
      {"map_concat_inner", model("float[9,13] a, float[9,24] b", "y = Concat<axis = 1>(a, b)")},
      {"map_slice_pad",
       model("float[10,37] x", "s = Slice(x, starts, ends, axes, steps) y = Pad(s, pads)",
             "int64[2] starts = {1,3}, int64[2] ends = {9,35}, int64[2] axes = {0,1}, "
             "int64[2] steps = {2,1}, int64[4] pads = {1,2,0,3}")},
      {"map_concat_large",
       model("float[300,201] a, float[300,35] b", "y = Concat<axis = 1>(a, b)")},
      {"map_transpose_symbolic",
       model("float[n,3,m] x", "t = Transpose<perm = [2,1,0]>(x) y = Relu(t)"),
       {{{"n", 37}, {"m", 70}}}},
      {"map_symbolic",
       model("float[n,m] a, float[m] b", "y = Add(a, b)"),
       {{{"n", 1}, {"m", 1}}, {{"n", 13}, {"m", 101}}}},
  };
}

std::vector<Case> reduceCases() {
  const auto over = [](Text shape, Text reduction, int axis) {
    return model(fmt::format("float[{}] x", shape), fmt::format("y = {}(x, axes)", reduction),
                 fmt::format("int64[1] axes = {{{}}}", axis));
  };
  return {
      {"reduce_rows", over("37,300", "ReduceSum", 1)},
      {"reduce_short_rows", over("301,3", "ReduceMin", 1)},
      {"reduce_columns", over("130,72", "ReduceMax", 0)},
      {"reduce_wide_columns", model("float[70,512] x", "y = Softmax<axis = 0>(x)")},
      {"reduce_middle", over("3,50,17", "ReduceMean", 1)},
      {"reduce_all", model("float[7,3001] x", "a = Abs(x) y = ReduceSum(a)")},
      {"reduce_negated_integers",
       "(int32[300,5] x) => (int32[] y) <int64[1] last = {1}> { n = Neg(x) y = ReduceMin(n, last) "
       "}"},
      {"reduce_argmax_in_pieces",
       "(float[1,n] x) => (int64[] y) { r = Round(x) y = ArgMax<axis = 1>(r) }",
       {{{"n", 66001}}}},
      {"reduce_last_argmin_in_pieces",
       "(int32[4500,3] x) => (int64[] y) { y = ArgMin<axis = 0, select_last_index = 1>(x) }"},
      {"reduce_argmax_of_nans",
       "(float[4200,5] x) => (int64[] y) { r = Sqrt(x) y = ArgMax<axis = 0>(r) }"},
      {"reduce_tiny_softmax", "(float[700,13] x) => (float[] y) { y = Softmax(x) }"},
      {"reduce_softmax_of_pairs", "(float16[701,2] x) => (float16[] y) { y = Softmax(x) }"},
      {"reduce_unaligned_rows",
       "(float16[11,n] x) => (float16[] y, int64[] at) <int64[1] last = {1}> "
       "{ m = ReduceMax(x, last) y = Sub(x, m) at = ArgMax<axis = 1>(x) }",
       {{{"n", 3}}, {{"n", 261}}, {{"n", 512}}, {{"n", 16391}}}},
      {"reduce_argmax", "(float[9,1000] x) => (int64[] y) { y = ArgMax<axis = 1>(x) }"},
      {"reduce_softmax", model("float[21,197] x", "y = Softmax(x)")},
      {"reduce_long_softmax", model("float[2,20011] x", "y = Softmax(x)")},
      {"reduce_layer_norm", layerNorm("19", 768)},
      {"reduce_odd_layer_norm", layerNorm("2,5", 50)},
      {"reduce_max_pool",
       model("float[2,24,13,11] x",
             "y = MaxPool<kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]>(x)")},
      {"reduce_average_pool",
       model("float[1,5,9,10] x", "y = AveragePool<kernel_shape = [3,2], pads = [1,0,1,1]>(x)")},
      {"reduce_wide_max_pool",
       model("float[2,3,n,19] x",
             "y = MaxPool<kernel_shape = [5,7], strides = [1,2], pads = [2,3,1,3]>(x)"),
       {{{"n", 2}}, {{"n", 13}}}},
      {"reduce_huge_window",
       model("float[1,3,12,n] x", "y = AveragePool<kernel_shape = [9,9], pads = [4,4,4,4]>(x)"),
       {{{"n", 11}}}},
      {"reduce_average_pool_3d",
       model("float[1,2,6,7,9] x",
             "y = AveragePool<kernel_shape = [5,5,3], pads = [2,2,1,2,2,1]>(x)")},
      {"reduce_short_softmax", model("float[23,n] x", "y = Softmax(x)"), {{{"n", 7}}, {{"n", 30}}}},
      {"reduce_in_runs",
       model("float[2,3,n] x, float[3,1] Scale", "y = LayerNormalization<axis = 1>(x, Scale)"),
       {{{"n", 143}}}},
      {"reduce_few_long_columns",
       model("float[2,n,6] x", "y = Softmax<axis = 1>(x)"),
       {{{"n", 21}}, {{"n", 2300}}}},
      {"reduce_three_columns",
       model("float[2,n,3] x", "y = LogSoftmax<axis = 1>(x)"),
       {{{"n", 21}}, {{"n", 300}}}},
      {"reduce_broadcast",
       model("float[7,4] x, float[2,16,1,1] z", "s = Add(z, x) y = GlobalAveragePool(s)")},
      {"reduce_global_pool", model("float[2,40,7,7] x", "y = GlobalAveragePool(x)")},
      {"reduce_split_row", over("1,300007", "ReduceMean", 1)},
      {"reduce_split_symbolic",
       model("float[m,n] x", "y = LogSoftmax(x)"),
       {{{"m", 5}, {"n", 70}}, {{"m", 1}, {"n", 40001}}}},
      {"reduce_split_columns", over("9001,8", "ReduceSum", 0)},
      {"reduce_split_group_norm",
       model(
           "float[n,70,61,16] x, float[4] Scale, float[4] B",
           "t = Transpose<perm = [0,3,1,2]>(x) g = GroupNormalization<num_groups = 4>(t, Scale, B) "
           "y = Transpose<perm = [0,2,3,1]>(g)"),
       {{{"n", 2}}}},
      {"reduce_symbolic",
       model("float[n,m] x", "y = Softmax(x)"),
       {{{"n", 3}, {"m", 1}}, {{"n", 10}, {"m", 333}}}},
  };
}

std::vector<Case> matmulCases() {
  return {
      {"matmul_whole_tiles", dense("256", 128, 256)},
      {"matmul_many_tiles", dense("700", 72, 392, "Relu")},
      {"matmul_large_tiles", denseResidual("600", 520, 500)},
      {"matmul_large_inputs", product("390,576", "576,264")},
      {"matmul_deep_split", dense("70", 1536, 192)},
      {"matmul_scaled_input", model("float[3,100,136] x, float[3,1,136] gate, float[136,160] W",
                                    "g = Mul(x, gate) y = MatMul(g, W)")},
      {"matmul_sparse", sparse("n", 1544, 440), {{{"n", 200}}}},
      {"matmul_odd", dense("77", 45, 51)},
      {"matmul_padded_rows", product("420,403", "403,397")},
      {"matmul_integers", "(int32[20,256] a, int32[256,40] b) => (int32[] y) { y = MatMul(a, b) }"},
      {"matmul_wrapping_bytes", R"((uint8[20,64] a, uint8[64,40] b) => (uint8[] y)
           { y = Einsum<equation = "ik,kj->ij">(a, b) })"},
      {"matmul_float64",
       "(double[70,136] a, double[136,72] b) => (double[] y) { y = MatMul(a, b) }"},
      {"matmul_one_row", dense("1", 512, 200)},
      {"matmul_one_column", dense("90", 64, 1)},
      {"matmul_long_depth", dense("40", 3080, 96)},
      {"matmul_split_through_memory", dense("20", 16384, 24, "Relu")},
      {"matmul_split_with_rest", dense("20", 16411, 8, "Relu")},
      {"matmul_split_of_nothing",
       model("float[3,5,n] x, float[n,8] w",
             "a = Slice(x, from, to, last) b = Slice(w, from, to) y = MatMul(a, b)",
             "int64[1] from = {40000}, int64[1] to = {99999999}, int64[1] last = {2}"),
       {{{"n", 35000}}}},
      {"matmul_split_symbolic",
       model("float[9,n] x, float[n,8] w", "y = MatMul(x, w)"),
       {{{"n", 9216}}, {{"n", 9217}}}},
      {"matmul_padded_steps", dense("9", 8264, 40)},
      {"matmul_gelu", dense("2,65", 192, 136, "Gelu")},
      {"matmul_residual", denseResidual("130", 320, 128)},
      {"matmul_odd_rows_of_halves",
       "(float16[37,64] x, float16[64,141] W) => (float16[] y) { y = MatMul(x, W) }"},
      {"matmul_summed",
       model("float[n,8] x, float[n,16] z, float[8,1024] U, float[16,1024] V",
             "r = Relu(x) a = MatMul(r, U) b = MatMul(z, V) y = Add(a, b)"),
       {{{"n", 2049}}}},
      {"matmul_chain", model("float[150,64] x, float[64,328] Up, float[328,72] Down",
                             "u = MatMul(x, Up) r = Relu(u) y = MatMul(r, Down)")},
      {"matmul_gated",
       model("float[n,136] x, float[136,200] Gate, float[136,200] Up, float[200] Bias",
             "g = MatMul(x, Gate) s = Sigmoid(g) a = Mul(g, s) u = MatMul(x, Up) "
             "b = Add(u, Bias) y = Mul(a, b)"),
       {{{"n", 5}}, {{"n", 300}}}},
      {"matmul_gated_after_norm",
       model("float[70,64] x, float[64,128] In, float[128] Gain, float[128,72] Gate, "
             "float[128,72] Up",
             "h = MatMul(x, In) n = LayerNormalization(h, Gain) g = MatMul(n, Gate) "
             "a = Gelu(g) u = MatMul(n, Up) y = Mul(a, u)")},
      {"matmul_gated_halves", model("float[70,64] x, float[64,160] W, float[160] Bias",
                                    "p = MatMul(x, W) b = Add(p, Bias) u, g = Split<axis = 1, "
                                    "num_outputs = 2>(b) a = Gelu(g) y = Mul(u, a)")},
      {"matmul_two_inputs", product("100,136", "136,88")},
      {"matmul_batched", product("2,3,33,40", "2,3,40,72")},
      {"matmul_broadcast_batch", product("3,1,20,19", "2,19,7")},
      {"matmul_transposed", model("float[80,70] a, float[56,80] b, float[56] C",
                                  "y = Gemm<transA = 1, transB = 1, alpha = 0.5>(a, b, C)")},
      {"matmul_transposed_symbolic_result",
       model("float[2,n,24] x, float[24,72] W",
             "p = MatMul(x, W) y = Transpose<perm = [0,2,1]>(p)"),
       {{{"n", 3}}, {{"n", 77}}}},
      {"matmul_transposed_result", model("float[2,50,64] x, float[64,48] W",
                                         "p = MatMul(x, W) y = Transpose<perm = [0,2,1]>(p)")},
      {"matmul_float16", R"((float16[140,200] a, float16[200,136] b, float16[136,72] W)
          => (float16[] y) { p = MatMul(a, b) y = MatMul(p, W) })"},
      {"matmul_symbolic_rows",
       denseResidual("n,m", 96, 80),
       {{{"n", 1}, {"m", 3}}, {{"n", 3}, {"m", 67}}}},
      {"matmul_unaligned_rows_of_halves",
       "(float16[150,n] x, float16[40,n] z) => (float16[] y) { t = Transpose(z) y = MatMul(x, t) }",
       {{{"n", 1}}, {{"n", 333}}}},
      {"matmul_even_rows_of_halves",
       "(float16[3,90,326] x, float16[326,12] W) => (float16[] y) { y = MatMul(x, W) }"},
      {"matmul_unaligned_columns_of_halves",
       "(float16[2,30,200] a, float16[2,200,133] b) => (float16[] y) { y = MatMul(a, b) }"},
      {"matmul_left_along_m",
       "(float16[200,520] a, float16[200,264] b) => (float16[] y) { y = Gemm<transA = 1>(a, b) }"},
      {"matmul_batched_left_along_m", R"((float16[2,3,72,80] a, float16[3,72,40] W) => (float16[] y)
           { t = Transpose<perm = [0,1,3,2]>(a) y = MatMul(t, W) })"},
      {"matmul_symbolic_depth",
       product("24,k", "k,n"),
       {{{"k", 5}, {"n", 9}}, {{"k", 150}, {"n", 64}}}},
  };
}

std::vector<Case> convCases() {
  return {
      {"conv_3x3", conv("2,64,9,9", 64, "64,3,3", same)},
      {"conv_idle_taps", conv("2,16,5,12", 8, "16,3,7", "pads = [6,18,6,18], dilations = [6,6]")},
      {"conv_one_pixel", conv("3,24,1,1", 16, "24,3,3", same)},
      {"conv_taps_in_k", innerConv("2", "9,11", 8, 24, "8,5,5", "pads = [2,2,2,2]")},
      {"matmul_tiny_matrices", model("float[260,4,37] a, float[260,37,9] b", "y = MatMul(a, b)")},
      {"matmul_gathered_pieces",
       "(float16[20,n] a, float16[30,n] b) => (float16[] y) { t = Transpose(b) y = MatMul(a, t) }",
       {{{"n", 130}}, {{"n", 2301}}}},
      {"matmul_uneven_split", model("float[20,1094] a, float[1094,30] b", "y = MatMul(a, b)")},
      {"conv_1x1", conv("2,96,7,7", 40, "96,1,1")},
      {"conv_1x1_of_planes", R"((float16[3,136,12,22] x, float16[40,136,1,1] W, float16[40] B,
           float16[3,40,12,22] z) => (float16[] y) { c = Conv(x, W, B) y = Add(c, z) })"},
      {"conv_1x1_of_unaligned_planes",
       "(float16[n,72,h,w] x, float16[24,72,1,1] W) => (float16[] y) { y = Conv(x, W) }",
       {{{"n", 2}, {"h", 9}, {"w", 15}}, {{"n", 30}, {"h", 1}, {"w", 2}}}},
      {"conv_1x1_of_planes_to_few", conv("2,72,9,15", 12, "72,1,1")},
      {"conv_1x1_of_planes_twice", R"((float16[2,64,24,24] x, float16[64,64,1,1] U,
           float16[32,64,1,1] V) => (float16[] y) { a = Conv(x, U) r = Relu(a) y = Conv(r, V) })"},
      {"conv_1d", conv("2,24,100", 32, "24,5", "pads = [2,2], strides = [2]")},
      {"conv_3d", conv("1,16,4,5,6", 16, "16,3,3,3", "pads = [1,1,1,1,1,1]")},
      {"conv_stem", conv("2,3,33,32", 64, "3,7,7", "pads = [3,3,3,3], strides = [2,2]")},
      {"conv_patches", conv("2,3,48,32", 72, "3,16,16", "strides = [16,16]")},
      {"conv_odd_channels", conv("1,5,10,11", 7, "5,3,3", same)},
      {"conv_16_channels", innerConv("3", "12,12", 16, 24, "16,3,3", same)},
      {"conv_24_channels", innerConv("1", "10,9", 24, 96, "24,3,3", same)},
      {"conv_96_channels", innerConv("2", "7,7", 96, 64, "96,3,3", same)},
      {"conv_large_tiles", innerConv("3", "15,15", 64, 256, "64,3,3", same)},
      {"conv_long_depth", innerConv("1", "5,5", 256, 64, "256,3,3", same)},
      {"conv_strided",
       innerConv("3", "15,14", 64, 32, "64,3,3", "pads = [1,1,1,1], strides = [2,2]")},
      {"conv_strided_1x1", innerConv("2", "14,13", 64, 128, "64,1,1", "strides = [2,2]")},
      {"conv_lopsided",
       innerConv("2", "9,14", 32, 32, "32,2,5", "pads = [0,3,1,1], strides = [1,2]")},
      {"conv_dilated",
       innerConv("2", "12,13", 32, 16, "32,3,3", "pads = [2,3,2,3], dilations = [2,3]")},
      {"conv_grouped", innerConv("2", "8,8", 64, 96, "16,3,3", "pads = [1,1,1,1], group = 4")},
      {"conv_small_groups",
       innerConv("2", "9,12", 128, 128, "4,3,3", "pads = [1,1,1,1], group = 32")},
      {"conv_ragged_groups",
       innerConv("1", "7,9", 72, 48, "24,3,3", "pads = [1,1,1,1], strides = [2,2], group = 3")},
      {"conv_unaligned_groups",
       innerConv("1", "6,9", 104, 56, "13,3,3", "pads = [1,1,1,1], group = 8")},
      {"conv_padded_channels",
       conv("1,11,40,40", 192, "11,5,5", "pads = [4,4,4,4], dilations = [2,2]")},
      {"conv_groups_beside_infinity", model("float[1,32,9,8] x, float[32,4,3,3] W, float[32] B",
                                            "high = Greater(x, limit) s = Where(high, endless, x) "
                                            "c = Conv<pads = [1,1,1,1], group = 8>(s, W, B) "
                                            "lost = IsNaN(c) t = Tanh(c) y = Where(lost, limit, t)",
                                            "float limit = {1.72}, float endless = {inf}")},
      {"conv_many_outputs",
       "(float[1,16,9,7] x, float[32,16,3,3] W, float[32,1,1] A, float[32,1,1] B, float[32,1,1] C, "
       "float[32,1,1] D) => (float[] p, float[] q, float[] r, float[] s, float[] t, float[] u, "
       "float[] v) { c = Conv(x, W) "
       "p = Max(c, A) q = Min(c, B) r = Max(c, C) s = Min(c, D) e = Add(A, B) t = Max(c, e) "
       "f = Add(C, D) u = Min(c, f) g = Sub(A, D) v = Min(c, g) }"},
      {"conv_halo", innerConv("2", "20,37", 32, 32, "32,3,3", same)},
      {"conv_long_halo",
       innerConv("2", "2,150", 128, 64, "128,1,7", "pads = [0,9,0,4], dilations = [1,3]")},
      {"conv_few_features",
       innerConv("n", "5,w", 40, 3, "40,3,3", "pads = [2,0,1,1], dilations = [1,2]"),
       {{{"n", 1}, {"w", 4}}, {{"n", 2}, {"w", 21}}}},
      {"conv_taps_last",
       innerConv("n", "5,w", 168, 3, "168,3,3", "pads = [2,0,1,1], dilations = [1,2]"),
       {{{"n", 1}, {"w", 4}}, {{"n", 2}, {"w", 21}}}},
      {"conv_taps_last_of_planes", R"((float16[2,64,9,16] x, float16[2,64,3,3] W, float16[2] B)
           => (float16[] y) { y = Conv<pads = [1,1,1,1]>(x, W, B) })"},
      {"conv_many_taps_last", conv("1,200,3,4,5", 1, "200,4,4,4", "pads = [2,2,2,1,1,1]")},
      {"conv_transposed_taps_last",
       model("float[2,48,6,7] x, float[48,3,3,3] W, float[3] B",
             "r = Relu(x) y = ConvTranspose<strides = [2,2], pads = [1,1,1,1]>(r, W, B)")},
      {"conv_ragged_depthwise",
       innerConv("2", "5,37", 44, 44, "1,3,3", "pads = [1,1,1,1], group = 44")},
      {"conv_multiplier", innerConv("2", "9,9", 12, 36, "1,3,3", "pads = [1,1,1,1], group = 12")},
      {"conv_wide_depthwise",
       innerConv("1", "5,40", 8, 8, "1,3,27", "pads = [1,13,1,13], group = 8")},
      {"conv_planar_depthwise", conv("2,6,100", 6, "1,31", "pads = [15,15], group = 6")},
      {"conv_depthwise", innerConv("2", "14,14", 96, 96, "1,3,3", "pads = [1,1,1,1], group = 96")},
      {"conv_strided_depthwise",
       conv("1,24,15,15", 24, "1,5,5", "pads = [2,2,2,2], strides = [2,2], group = 24")},
      {"conv_symbolic",
       innerConv("n", "h,w", 32, 32, "32,3,3", same),
       {{{"n", 1}, {"h", 2}, {"w", 1}}, {{"n", 3}, {"h", 7}, {"w", 10}}}},
  };
}

/// Eight heads under a mask of -10,000 that the model computes: a window of 200 keys, less the keys
/// after one that the data picks. `values` may spoil those; `loud` queries give products over
/// 10,000.
std::string paddedAttention(Text queries, Text values) {
  return model(
      "float[8,n,16] q, float[8,n,16] k, float[8,n,16] v, int64[1] cut",
      fmt::format(
          "sizes = Shape(k) n = Gather(sizes, one) key = Range(from, n, one) query = "
          "Unsqueeze(key, last) "
          "gap = Sub(query, key) apart = Abs(gap) near = Less(apart, reach) rest = Sub(n, reach) "
          "end = Add(rest, cut) "
          "given = Less(key, end) seen = And(near, given) mask = Where(seen, zero, low) "
          "far = Greater(query, end) chosen = {} signs = Sign(q) loud = Mul(signs, gain) keys = "
          "Sign(k) "
          "t = Transpose<perm = [0,2,1]>(keys) p = MatMul({}, t) s = Add(p, mask) w = Softmax(s) "
          "r = MatMul(w, chosen) lost = IsNaN(r) y = Where(lost, gain, r)",
          values, queries),
      "int64 from = {0}, int64 one = {1}, int64 reach = {200}, int64[1] last = {1}, float zero = "
      "{0}, "
      "float low = {-10000}, float undefined = {nan}, float gain = {8192}");
}

/// Two heads of queries share one of keys.
ops::Graph windowedAttention() {
  GraphBuilder builder;
  const auto input = [&](const char* name, int heads) {
    return builder.input(name, ElementType::Float32, {1, heads, 530, 16});
  };
  const Array q = input("q", 2), k = input("k", 1), v = input("v", 1);
  builder.output("y", ops::attention(q, k, v, {.causal = true, .leftWindow = 150})[0]);
  return builder.finish();
}

/// The mask leaves nothing of the later shares of the keys.
ops::Graph shortCausalAttention() {
  GraphBuilder builder;
  const auto input = [&](const char* name, int length) {
    return builder.input(name, ElementType::Float32, {1, 1, length, 16});
  };
  const Array q = input("q", 64), k = input("k", 4200), v = input("v", 4200);
  builder.output("y", ops::attention(q, k, v, {.causal = true})[0]);
  return builder.finish();
}

std::vector<Case> attentionCases() {
  constexpr Text masks = ", bool[2,1,70,1] rows, bool[2,1,1,150] columns";
  constexpr Text hide = "keep = And(rows, columns) masked = Where(keep, scores, never)";
  return {
      {"attention_7", attention("2,3", "7", "7", 32)},
      {"attention_128", attention("1,2", "128", "128", 64)},
      {"attention_197", attention("1,2", "197", "197", 64)},
      {"attention_300", attention("1,1", "300", "300", 128)},
      {"attention_one_query", attention("2,2", "1", "300", 64)},
      {"attention_shares_keys", attention("1,1", "9", "1100", 32)},
      {"attention_empty_share_beside_infinity",
       model(
           "float[1,1,64,16] q, float[1,1,16,4200] k, float[1,1,4199,16] v",
           "last = ConstantOfShape<value = float[1] {inf}>(row) all = Concat<axis = 2>(v, last) "
           "s = MatMul(q, k) t = Mul(s, scale) p = Softmax(t) o = MatMul(p, all) y = Min(o, scale)",
           "int64[4] row = {1,1,1,16}, float scale = {0.125}")},
      {"attention_shares_hidden_keys",
       attention("1,1", "64", "4200", 16, ", bool[64,1] rows",
                 "from = Constant<value_int = 0>() to = Constant<value_int = 4200>() "
                 "by = Constant<value_int = 1>() key = Range(from, to, by) "
                 "cut = Constant<value_int = 1500>() late = Greater(key, cut) "
                 "keep = And(rows, late) masked = Where(keep, scores, never)",
                 "undefined = IsNaN(softmax) weights = Where(undefined, zero, softmax)")},
      {"attention_shares_causal_keys", "", {{}}, shortCausalAttention},
      {"attention_odd_depth", attention("1,2", "50", "77", 40)},
      {"attention_bias",
       attention("2,2", "49", "49", 32, ", float[2,49,49] bias", "masked = Add(scores, bias)")},
      {"attention_transposed_bias",
       attention("2,3", "40", "70", 32, ", float[40,70,3] Bias",
                 "b = Transpose<perm = [2,0,1]>(Bias) masked = Add(scores, b)")},
      {"attention_undefined_rows", attention("2,1", "70", "150", 32, masks, hide)},
      {"attention_zeroed_rows",
       attention("2,1", "70", "150", 64, masks, hide,
                 "undefined = IsNaN(softmax) weights = Where(undefined, zero, softmax)")},
      {"attention_lowest_rows",
       attention("2,1", "70", "150", 64, masks,
                 "keep = And(rows, columns) mask = Where(keep, zero, lowest) "
                 "masked = Add(scores, mask)")},
      {"attention_masked_keys",
       attention(
           "2,1", "70", "300", 64, ", float[2,1,1,300] m",
           "vast = Constant<value_floats = [-100.0, -3e38]>() two = Constant<value_ints = "
           "[2,1,1,1]>() "
           "each = Reshape(vast, two) keep = Greater(m, zero) some = Where(keep, zero, lowest) "
           "mask = Min(some, each) masked = Add(scores, mask)")},
      {"attention_causal", causalAttention("1,2", 300, 32)},
      {"attention_skips_causal", causalAttention("1,1", 600, 32)},
      {"attention_skips_padding", paddedAttention("q", "Identity(v)"), {{{"n", 40}}, {{"n", 520}}}},
      {"attention_keeps_masked_nan",
       paddedAttention("q", "Where(far, undefined, v)"),
       {{{"n", 520}}}},
      {"attention_keeps_outweighed_mask", paddedAttention("loud", "Identity(v)"), {{{"n", 520}}}},
      {"attention_grouped_window", "", {{}}, windowedAttention},
      {"attention_symbolic",
       attention("n,2", "m", "m", 64),
       {{{"n", 1}, {"m", 1}}, {{"n", 2}, {"m", 131}}}},
  };
}

/// `body` reads `t`, which has 200 - n rows: more at n = 65 than at its bucket's limit.
std::string shrinking(Text body, Text moreInputs = "") {
  return model(fmt::format("float[n] a, float[1,200,16] x{}", moreInputs),
               fmt::format("from = Shape(a) t = Slice(x, from, end, axis) {}", body),
               "int64[1] end = {200}, int64[1] axis = {1}");
}

std::string topK(Text input, int count, Text attributes = "largest = 1",
                 Text keys = "Identity(x)") {
  return fmt::format(
      "({} x) => (float[] y, int64[] i) <int64[1] k = {{{}}}> "
      "{{ s = {} v, i = TopK<{}>(s, k) y = Cast<to = 1>(v) }}",
      input, count, keys, attributes);
}

std::string cumSum(Text input, int axis, Text attributes = "reverse = 0") {
  return model(fmt::format("{} x", input),
               fmt::format("s = CumSum<{}>(x, a) y = Cast<to = 1>(s)", attributes),
               fmt::format("int64 a = {{{}}}", axis));
}

/// Indices are below 8, so many are equal.
std::string scatter(Text data, Text indices, Text updates, Text node) {
  return model(fmt::format("float[{}] x, int64[{}] i, float[{}] u", data, indices, updates),
               fmt::format("y = {}(x, i, u)", node));
}

std::string recurrent(Text node, int directions, int gates, int units) {
  return model(fmt::format("float[n,m,12] x, float[{0},{1},12] W, float[{0},{1},{2}] R, "
                           "float[{0},{3}] B, int32[m] lengths",
                           directions, gates * units, units, 2 * gates * units),
               fmt::format("y = {}(x, W, R, B, lengths)", node));
}

/// The boxes kept, with zeros for the padding.
ops::Graph suppression() {
  GraphBuilder builder;
  const Array boxes = builder.input("boxes", ElementType::Float32, {2, symbol("n"), 4});
  const Array scores = builder.input("scores", ElementType::Float32, {2, 2, symbol("n")});
  const Padded kept =
      nonMaxSuppression(boxes, scores, builder.literal(ElementType::Int64, {}, {40}),
                        builder.literal(ElementType::Float32, {}, {0.3}),
                        builder.literal(ElementType::Float32, {}, {-1}), false);
  builder.output("y", builder.map(ElementType::Int64, kept.results[0].shape, [&](const Exprs& i) {
    return where(cast(i[0], ElementType::Int64) < kept.count({}), kept.results[0](i), 0);
  }));
  return builder.finish();
}

std::vector<Case> orderCases() {
  return {
      {"scan_short", cumSum("float[70,9]", 1, "exclusive = 1")},
      {"scan_short_columns", cumSum("float[5,13,4]", 1)},
      {"scan_columns", cumSum("float[2,45,11]", 1, "reverse = 1, exclusive = 1")},
      {"scan_long_columns", cumSum("float[2,n,9]", 1), {{{"n", 1}}, {{"n", 700}}}},
      {"scan_wide_rows",
       cumSum("float[2,n,300]", 1, "reverse = 1, exclusive = 1"),
       {{{"n", 1}}, {{"n", 5}}}},
      {"scan_many_short_rows", cumSum("float[4100,n]", 1), {{{"n", 3}}, {{"n", 40}}}},
      {"scan_symbolic", cumSum("int64[2,n]", 1), {{{"n", 1}}, {{"n", 2500}}}},
      {"sort_short_rows", topK("float[5,1,20]", 3, "largest = 0, axis = 0", "Sqrt(x)")},
      {"sort_few_of_many", topK("float[2,4200]", 10)},
      {"sort_one_of_many", topK("float[3,700]", 1, "largest = 0", "Round(x)")},
      {"sort_few_of_many_ties",
       topK("float[2,n]", 7, "largest = 1", "Round(x)"),
       {{{"n", 9}}, {{"n", 3001}}}},
      {"sort_short_ties", topK("float[3,13,40]", 9, "axis = 1", "Round(x)")},
      {"sort_many_rows", topK("float[n,50]", 20, "largest = 1", "Round(x)"), {{{"n", 8195}}}},
      {"sort_many_short_rows",
       topK("float[m,n]", 3),
       {{{"m", 16400}, {"n", 5}}, {{"m", 9001}, {"n", 31}}}},
      {"sort_many_columns", topK("float[130,2051]", 70, "axis = 0")},
      {"sort_one_value",
       "(float x) => (float[] y, int64[] at) <int64[1] n = {500}, int64[1] k = {50}> "
       "{ e = Expand(x, n) y, at = TopK(e, k) }"},
      {"sort_few_of_columns",
       topK("float[2,n,19]", 4, "axis = 1", "Round(x)"),
       {{{"n", 4}}, {{"n", 70}}}},
      {"sort_some_of_columns",
       topK("float[n,5]", 9, "axis = 0", "Sqrt(x)"),
       {{{"n", 9}}, {{"n", 1500}}}},
      {"sort_by_blocks", topK("float[2,2001]", 18, "largest = 0", "Sqrt(x)")},
      {"sort_by_blocks_ties", topK("float[n]", 20, "largest = 1", "Round(x)"), {{{"n", 1030}}}},
      {"sort_ties", topK("float[2300]", 2300, "largest = 1", "Round(x)")},
      {"sort_halves", topK("float16[3,n]", 90, "largest = 0"), {{{"n", 90}}, {{"n", 4300}}}},
      {"sort_few_halves", topK("float16[2,5000]", 12)},
      {"sort_many_long_rows", topK("float16[45,4400]", 2000)},
      {"sort_by_digits", topK("float16[2,131101]", 9000)},
      {"sort_wide_keys", topK("double[3,100]", 70)},
      {"sort_symbolic", topK("int32[n]", 3), {{{"n", 3}}, {{"n", 2100}}}},
      {"scatter_last_wins", scatter("3,9,4", "3,30,3", "3,30,3", "ScatterElements<axis = 1>")},
      {"scatter_crowded", scatter("8", "2200", "2200", "ScatterElements<reduction = \"add\">")},
      {"scatter_into_copies",
       scatter("9,2", "n,1", "n,2", "ScatterND<reduction = \"add\">"),
       {{{"n", 30}}, {{"n", 16500}}}},
      {"scatter_by_digits", scatter("9,1", "262200,1", "262200,1", "ScatterND")},
      {"scatter_few_into_many",
       scatter("2,90,3", "2,14,3", "2,14,3", "ScatterElements<axis = 1, reduction = \"mul\">")},
      {"scatter_few_rows", scatter("70,5", "11,1", "11,5", "ScatterND<reduction = \"add\">")},
      {"scatter_slices",
       scatter("8,9,5", "n,2", "n,5", "ScatterND<reduction = \"max\">"),
       {{{"n", 50}}}},
      {"lstm", recurrent("LSTM<direction = \"bidirectional\">", 2, 4, 20), {{{"n", 7}, {"m", 2}}}},
      {"gru", recurrent("GRU<direction = \"reverse\">", 1, 3, 16), {{{"n", 8}, {"m", 3}}}},
      {"lstm_in_cluster", recurrent("LSTM", 1, 4, 136), {{{"n", 8}, {"m", 11}}}},
      {"gru_resets_after",
       recurrent("GRU<linear_before_reset = 1>", 1, 3, 72),
       {{{"n", 8}, {"m", 3}}}},
      {"lstm_partly_resident",
       model("float[3,2,5] x, float[1,1824,5] W, float[1,1824,456] R", "y = LSTM(x, W, R)")},
      {"lstm_partly_in_registers",
       model("float[3,5,5] x, float[1,1280,5] W, float[1,1280,320] R", "y = LSTM(x, W, R)")},
      {"gru_resets_first_streamed",
       model("float[2,2,5] x, float[1,1560,5] W, float[1,1560,520] R", "y = GRU(x, W, R)")},
      {"gru_resets_first_in_cluster", recurrent("GRU", 1, 3, 130), {{{"n", 7}, {"m", 2}}}},
      {"rnn_streamed_weights",
       model("float[2,3,5] x, float[1,600,5] W, float[1,600,600] R", "y = RNN(x, W, R)")},
      {"rnn_large_groups",
       model("float[2,23,5] x, float[1,740,5] W, float[1,740,740] R", "y = RNN(x, W, R)")},
      {"rnn_batch",
       model("float[3,m,5] x, float[2,21,5] W, float[2,21,21] R",
             "y = RNN<direction = \"bidirectional\">(x, W, R)"),
       {{{"m", 7}}, {{"m", 21}}}},
      {"suppression", "", {{{"n", 100}}}, suppression},
  };
}

std::vector<Case> blockCases() {
  return {
      {"chain_after_one_channel",
       model("float[1,1,8,8] x, float[1,1,3,3] W, float[4,1,1,1] U",
             "c = Conv<dilations = [2,2]>(x, W) r = Relu(c) y = Conv(r, U)")},
      {"float64_products", model("float[1,4,8,8] x, float[4,1,3,3] w, float[6,5] u",
                                 "a = Cast<to = 11>(x) b = Cast<to = 11>(w) d = Cast<to = 11>(u) "
                                 "c = Conv<group = 4>(a, b) p = MatMul(c, d) y = Cast<to = 1>(p)")},
      {"shrinking_matmul",
       shrinking("u = Transpose<perm = [0,2,1]>(t) y = MatMul(u, t)"),
       {{{"n", 65}}}},
      {"shrinking_softmax", shrinking("y = Softmax<axis = 1>(t)"), {{{"n", 65}}}},
      {"shrinking_conv",
       shrinking("u = Transpose<perm = [0,2,1]>(t) y = Conv(u, W)", ", float[8,16,3] W"),
       {{{"n", 65}}}},
      {"shrinking_attention",
       shrinking(
           "u = Transpose<perm = [0,2,1]>(t) p = MatMul(q, u) w = Softmax(p) y = MatMul(w, t)",
           ", float[1,9,16] q"),
       {{{"n", 65}}}},
      {"chain", backToBack("1000", 64, 256, 64, false)},
      {"chain_kept", backToBack("801", 72, 208, 40, true)},
      {"chain_tiny", backToBack("3", 200, 10, 300, false)},
      {"norm_folded",
       normBetween("n,m", 200, 136, "n = LayerNormalization(s, Scale, B)"),
       {{{"n", 3}, {"m", 131}}}},
      {"norm_folded_few", normBetween("3,131", 200, 136, "n = LayerNormalization(s, Scale, B)")},
      {"norm_folded_deep", normBetween("70", 1536, 96, "n = LayerNormalization(s, Scale, B)")},
      {"norm_folded_rms",
       normBetween("2,40", 768, 96,
                   "q = Pow(s, two) m = ReduceMean(q, last) e = Add(m, small) r = Sqrt(e) "
                   "t = Div(s, r) n = Mul(Scale, t)")},
      {"row_sums_of_another_operand",
       "(float16[40,64] x, float16[40,64] other, float16[64,24] W) => (float16[] y) "
       "<int64[1] last = {-1}, float zero = {0}> { z = Cast<to = 10>(zero) c = Greater(x, z) "
       "t = Where(c, other, z) s = ReduceSum(t, last) p = MatMul(x, W) y = Add(p, s) }"},
      {"row_sums_in_float64",
       "(float16[40,1536] x, float16[1536,24] W) => (double[] s, float16[] y) <int64[1] last = "
       "{-1}> { d = Cast<to = 11>(x) s = ReduceSum(d, last) y = MatMul(x, W) }"},
      {"on_chip_symbolic_volume",
       model("float[1,16,n,23,23] x, float[16,16,2,2,2] W, float[8,16,1,1,1] V",
             "c = Conv<strides = [2,1,1]>(x, W) "
             "m = MaxPool<kernel_shape = [2,2,2], strides = [2,2,2]>(c) y = Conv(m, V)"),
       {{{"n", 5}}}},
      {"on_chip_depthwise",
       invertedResidual("n", "37,30", 72, 3, "pads = [1,1,1,1]", false),
       {{{"n", 2}}}},
      {"on_chip_lopsided",
       invertedResidual("2", "21,17", 40, 3, "pads = [0,3,2,0], strides = [2,1], dilations = [2,3]",
                        false)},
      {"on_chip_squeeze",
       invertedResidual("2", "45,28", 96, 5, "pads = [2,2,2,2], strides = [2,2]", true)},
      {"on_chip_small_squeeze", invertedResidual("3", "7,7", 136, 5, "pads = [2,2,2,2]", true)},
      {"on_chip_average", model("float[5,16,39,42] x, float[40,16,3,3] W, float[8,40,1,1] V",
                                "c = Conv(x, W) r = Tanh(c) a = AveragePool<kernel_shape = [3,2], "
                                "strides = [1,2], pads = [1,0,1,1]>(r) y = Conv(a, V)")},
      {"norm_summed_by_conv",
       model("float[n,16,29,31] x, float[32,16,3,3] W, float[32] B, float[8] Scale, float[8] Shift",
             "c = Conv<pads = [1,1,1,1]>(x, W, B) y = GroupNormalization<num_groups = 8>(c, Scale, "
             "Shift)"),
       {{{"n", 3}}}},
      {"norm_summed_by_gemm", model("float[1,8,64,65] x, float[1,40,64,65] z, float[40,8,1,1] W, "
                                    "float[40] Scale, float[40] Shift, float[8,40,1,1] V",
                                    "c = Conv(x, W) s = Add(c, z) n = InstanceNormalization(s, "
                                    "Scale, Shift) y = Conv(n, V)")},
      {"pooling_of_half_lines",
       model("float[1,64,8192] x, float[32,64,3] W",
             "r = Relu(x) c = Conv<pads = [1,1]>(r, W) s = Reshape(c, halves) "
             "y = ReduceMean(s, last)",
             "int64[4] halves = {1,32,2,4096}, int64[1] last = {3}")},
      {"pooling_of_dynamic_lines",
       model(
           "float[1,16,n,8192] x, float[16,16,3,3] W",
           "r = Relu(x) c = Conv<pads = [1,1,1,1], strides = [2,2]>(r, W) y = ReduceMean(c, last)",
           "int64[1] last = {3}"),
       {{{"n", 2}}}},
      {"pooling_summed_by_conv",
       model("float[2,16,67,64] x, float[24,16,3,3] W",
             "c = Conv<pads = [1,1,1,1]>(x, W) r = Relu(c) y = GlobalAveragePool(r)")},
      {"block_squeeze", squeezeAndExcite("2", "14,14", 96, 3, 1)},
      {"block_strided_squeeze", squeezeAndExcite("3", "19,10", 40, 5, 2)},
      {"block_resnet", resnet("2", 40, 32)},
      {"block_bert", bertLayer("2", "40", 2, 64)},
      {"block_symbolic_bert", bertLayer("n", "m", 3, 32), {{{"n", 3}, {"m", 21}}}},
  };
}

}  // namespace

ops::Graph Case::graph() const { return build ? build() : modelOf(model); }

const std::vector<Case>& smallCases() {
  static const std::vector<Case> cases = [] {
    std::vector<Case> all;
    for (const auto group : {mapCases, reduceCases, matmulCases, convCases, attentionCases,
                             orderCases, blockCases, quantisedCases}) {
      for (Case& each : group()) all.push_back(std::move(each));
    }
    return all;
  }();
  return cases;
}

const std::vector<Case>& largeCases() {
  constexpr const char* fourBits = R"(
      (float16[n,1024] x, uint8[2048,32,16] Codes, float16[65536] Scale) => (float16[] y) {
        y = com.microsoft.MatMulNBits<K = 1024, N = 2048, block_size = 32>(x, Codes, Scale)
      })";
  static const std::vector<Case> cases = {
      {"matmul",
       "(float16[4096,4096] a, float16[4096,4096] b) => (float16[] y) { y = MatMul(a, b) }"},
      {"bert_one_sequence", bertLayer("1", "128", 12, 64)},
      {"bert_batch", bertLayer("n", "m", 12, 64), {{{"n", 64}, {"m", 512}}}},
      {"resnet_batch", resnet("64", 224, 64)},
      {"gated", model("float[4096,768] x, float[768,2048] Gate, float[768,2048] Up",
                      "g = MatMul(x, Gate) s = Sigmoid(g) a = Mul(g, s) u = MatMul(x, Up) "
                      "y = Mul(a, u)")},
      {"sparse", sparse("4096", 1536, 1024)},
      {"late_conv", innerConv("1", "7,7", 512, 512, "512,3,3", same)},
      {"int8", quantisedCases().front().model},
      {"float8", quantisedCases().back().model},
      {"float8_deep", quantisedDense("8192", 3072, 768, "f0", "f0")},
      {"four_bits_few_rows", fourBits, {{{"n", 8}}}},
      {"four_bits", fourBits, {{{"n", 4096}}}},
      {"unaligned_results",
       "(float16[4096,1024] a, float16[1024,1001] W) => (float16[] y) { y = MatMul(a, W) }"},
      {"halo_conv", innerConv("8", "128,128", 32, 32, "32,3,3", same)},
      {"small_groups", innerConv("32", "56,56", 128, 128, "4,3,3", "pads = [1,1,1,1], group = 32")},
      {"lstm", recurrent("LSTM", 1, 4, 512), {{{"n", 200}, {"m", 32}}}},
      {"causal_attention", causalAttention("4,16", 2048, 128)},
  };
  return cases;
}

}  // namespace smalti::internal::tests
