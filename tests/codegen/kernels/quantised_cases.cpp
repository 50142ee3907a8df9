// Scales are powers of two and biases are multiples of them, so that every sum is exact and the
// reference rounds as a kernel does, ties included. No filter suits Winograd's inexact method.

#include <fmt/core.h>

#include "tests/codegen/kernels/cases.h"

namespace smalti::internal::tests {
namespace {

using Text = std::string_view;

constexpr Text constants =
    "<float two = {2}, float third = {0.3333}, float coarse = {0.125}, float fine = {0.03125}, "
    "float tiny = {0.001953125}, uint8 u0 = {0}, "
    "uint8 u37 = {37}, uint8 u128 = {128}, int8 s0 = {0}, int8 s6 = {6}, int8 lowest = {-128}, "
    "float8e4m3fn f0 = {0}>";

/// Makes `name`q, which is `name` quantised and dequantised.
std::string rounded(Text name, Text scale, Text zero) {
  return fmt::format(
      "{0}c = QuantizeLinear({0}, {1}, {2}) {0}q = DequantizeLinear({0}c, {1}, {2}) ", name, scale,
      zero);
}

std::string model(Text inputs, Text body, Text output = "float[] y") {
  return fmt::format("({}) => ({}) {} {{ {} }}", inputs, output, constants, body);
}

/// Of 8-bit weights `name`, which are declared as float inputs.
std::string weights(std::initializer_list<Text> names, Text zero = "s0") {
  std::string all;
  for (const Text name : names) all += rounded(name, "tiny", zero);
  return all;
}

/// Whole numbers, whose sums no MMA unit rounds, as `name`q.
std::string wholeFloat8(Text name) {
  return fmt::format(
      "{0}r = Round({0}) {0}c = QuantizeLinear({0}r, coarse, f0) "
      "{0}q = DequantizeLinear({0}c, coarse, f0) ",
      name);
}

}  // namespace

std::string quantisedGroups(int channels, int groups, int features, int taps, Text weightZero) {
  return model(
      fmt::format("float[2,{},9,11] x, float[{},{},{t},{t}] W", channels, features,
                  channels / groups, fmt::arg("t", taps)),
      rounded("x", "fine", "u37") + weights({"W"}, weightZero) +
          fmt::format("y = Conv<group = {0}, pads = [{1},{1},{1},{1}]>(xq, Wq)", groups, taps / 2));
}

std::string quantisedMlp(Text rows, int depth, int hidden, Text zero) {
  return model(
      fmt::format("float[{0},{1}] x, float[{1},{2}] W, float[{2},{1}] V", rows, depth, hidden),
      rounded("x", "fine", zero) + weights({"W", "V"}) + "h = MatMul(xq, Wq) " +
          rounded("h", "fine", zero) + "p = MatMul(hq, Vq) y = Add(p, xq)");
}

std::string quantisedGate(Text images, int channels, Text zero) {
  return model(fmt::format("float[{0},{1},5,7] x, float[{0},{1},1,1] g, float[24,{1},1,1] W",
                           images, channels),
               rounded("x", "fine", zero) + weights({"W"}) + "s = Round(g) m = Mul(xq, s) " +
                   rounded("m", "coarse", zero) + "y = Conv(mq, Wq)");
}

std::string quantisedExpansion(int images) {
  return model(
      fmt::format("float[{},16,8,8] x, float[64,16,1,1] W, float[64,1,3,3] D", images),
      rounded("x", "fine", "u128") + weights({"W", "D"}) + "e = Conv(xq, Wq) " +
          "s = Sigmoid(e) t = Mul(s, third) d = Conv<group = 64, pads = [1,1,1,1]>(t, Dq) " +
          rounded("d", "tiny", "u128") + "p = GlobalAveragePool(dq) y = Add(p, two)");
}

std::string quantisedPooling() {
  return model("float[2,16,48,48] x, float[32,16,1,1] W",
               rounded("x", "fine", "u128") + weights({"W"}) + "c = Conv(xq, Wq) " +
                   rounded("c", "fine", "u37") +
                   "y = MaxPool<kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]>(cq)");
}

std::string quantisedMeans() {
  return model("float[1,32,70,70] x, float[32,32,3,3] W",
               rounded("x", "fine", "u0") + weights({"W"}) +
                   "c = Conv<pads = [1,1,1,1]>(xq, Wq) r = Relu(c) y = GlobalAveragePool(r)");
}

std::string float8Residual() {
  return model("float[1,64,9,30] x, float[32,64,3,3] W, float[64,32,1,1] V",
               wholeFloat8("x") + "w = Sign(W) v = Sign(V) " + rounded("w", "coarse", "f0") +
                   rounded("v", "coarse", "f0") + "a = Conv<pads = [1,1,1,1]>(xq, wq) " +
                   rounded("a", "two", "f0") + "b = Conv(aq, vq) y = Add(b, xq)");
}

std::string float8Attention(Text length, int depth) {
  return model(
      fmt::format("float[2,3,{0},{1}] q, float[2,3,{1},{0}] k, float[2,3,{0},64] v", length, depth),
      wholeFloat8("q") + wholeFloat8("k") +
          "p = MatMul(qq, kq) s = Mul(p, coarse) w = Softmax(s) y = MatMul(w, v)");
}

std::string quantisedDense(Text rows, int depth, int columns, Text inputZero, Text weightZero) {
  return model(
      fmt::format("float[{0},{1}] x, float[{1},{2}] W, float[{2}] B", rows, depth, columns),
      rounded("x", "fine", inputZero) + rounded("W", "tiny", weightZero) +
          "p = MatMul(xq, Wq) y = Add(p, B)");
}

std::string quantisedBlock(Text images, int channels, int width, Text zero, Text attributes) {
  return model(
      fmt::format("float[{0},{1},13,12] x, float[{2},{1},3,2] W, float[{2}] B, float[{2},{2},3,3] "
                  "U, float[{2},{2},1,1] V",
                  images, channels, width),
      rounded("x", "fine", "u128") + rounded("W", "tiny", "s0") + rounded("U", "tiny", "s0") +
          rounded("V", "tiny", "s0") + rounded("B", "fine", "s0") +
          fmt::format("a0 = Conv<{}>(xq, Wq, Bq) a = Relu(a0) ", attributes) +
          rounded("a", "fine", zero) + "m = MaxPool<kernel_shape = [2,2]>(aq) " +
          rounded("m", "fine", zero) +
          "b0 = Conv<pads = [2,2,2,2], dilations = [2,2]>(mq, Uq) b = Relu(b0) " +
          rounded("b", "fine", zero) + "c = Conv(bq, Vq) " + rounded("c", "coarse", "s6") +
          "d0 = Add(cq, mq) d = Relu(d0) " + rounded("d", "coarse", zero) + "y = Identity(dq)");
}

std::vector<Case> quantisedCases() {
  return {
      {"int8_block", quantisedBlock("3", 32, 64, "u0")},
      {"int8_symmetric", quantisedDense("300", 400, 200, "s0", "s0")},
      {"int8_zero_points", quantisedDense("n", 272, 72, "u37", "u37"), {{{"n", 1}}, {{"n", 131}}}},
      {"int8_deep", quantisedDense("20", 3072, 96, "s6", "u128")},
      {"int8_odd", quantisedDense("33", 45, 7, "u128", "s6")},
      {"int8_signed_block",
       quantisedBlock("2", 3, 48, "lowest", "pads = [1,0,1,2], strides = [2,2]")},
      {"int8_offset_block", quantisedBlock("1", 24, 40, "u37")},
      {"int8_lone_channel", quantisedBlock("1", 8, 33, "s6")},
      {"int8_dynamic", model("float[70,96] x, float[96,40] W",
                             "c, s, z = DynamicQuantizeLinear(x) w = QuantizeLinear(W, tiny, u37) "
                             "p = MatMulInteger(c, w, z, u37) "
                             "f = Cast<to = 1>(p) y = Mul(f, s)")},
      {"int8_unscaled_sums",
       model("float[70,96] x, float[96,40] W",
             "c = QuantizeLinear(x, fine, u128) w = QuantizeLinear(W, tiny, u37) "
             "p = MatMulInteger(c, w) f = Cast<to = 1>(p) m = ReduceMax(f) y = Div(f, m)")},
      {"int8_one_channel", model("float[2,1,9,9] x, float[8,1,3,3] W",
                                 rounded("x", "fine", "u37") + rounded("W", "tiny", "u37") +
                                     "y = Conv<dilations = [2,2], pads = [1,1,1,1]>(xq, Wq)")},
      {"int8_cut_filters",
       model("float[2,16,n,9] x, float[24,16,4,3] W",
             rounded("x", "fine", "u37") + rounded("W", "tiny", "s0") +
                 "y = Conv<dilations = [2,1], strides = [1,2], pads = [5,4,3,1]>(xq, Wq)"),
       {{{"n", 2}}, {{"n", 11}}}},
      {"int8_operator", model("uint8[2,16,9,9] x, float[24,16,3,3] W",
                              "w = QuantizeLinear(W, tiny, s6) y = QLinearConv<pads = "
                              "[1,1,1,1]>(x, coarse, u37, w, tiny, s6, coarse, u128)",
                              "uint8[] y")},
      {"int8_groups", quantisedGroups(64, 16, 64, 3, "s0")},
      {"int8_odd_groups", quantisedGroups(36, 6, 18, 3, "s0")},
      {"int8_offset_groups", quantisedGroups(48, 2, 16, 1, "u37")},
      {"int8_mlp", quantisedMlp("50", 72, 40, "u128")},
      {"int8_signed_mlp", quantisedMlp("64", 32, 64, "s6")},
      {"int8_gate", quantisedGate("n", 144, "u37"), {{{"n", 1}}, {{"n", 9}}}},
      {"int8_signed_gate", quantisedGate("3", 32, "s6")},
      {"int8_expansion", quantisedExpansion(3)},
      {"float8_gate", quantisedGate("3", 160, "f0")},
      {"float8_residual", float8Residual()},
      {"float8_attention", float8Attention("n", 96), {{{"n", 5}}, {{"n", 300}}}},
      {"float8", model("float[150,208] x, float[208,72] W, float[72] B",
                       rounded("x", "tiny", "f0") + rounded("W", "tiny", "f0") +
                           "p = MatMul(xq, Wq) s = Add(p, B) y = Cast<to = 10>(s)",
                       "float16[] y")},
      {"float8_chain",
       model("float[2,16,9,9] x, float[32,16,3,2] W, float[8,32,1,1] V",
             "xr = Round(x) Ws = Div(W, coarse) Wr = Round(Ws) " + rounded("xr", "coarse", "f0") +
                 rounded("Wr", "coarse", "f0") + rounded("V", "tiny", "f0") +
                 "a = Conv<pads = [1,1,1,1]>(xrq, Wrq) " + rounded("a", "coarse", "f0") +
                 "s = Conv(aq, Vq) y = Cast<to = 10>(s)",
             "float16[] y")},
  };
}

}  // namespace smalti::internal::tests
