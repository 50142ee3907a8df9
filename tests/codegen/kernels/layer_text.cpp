#include "tests/codegen/kernels/layer_text.h"

#include <fmt/core.h>

namespace smalti::internal::tests {

std::string model(Text inputs, Text body, Text constants) {
  return fmt::format("({}) => (float[] y) {} {{ {} }}", inputs,
                     constants.empty() ? "" : fmt::format("<{}>", constants), body);
}

std::string dense(Text rows, int depth, int columns, Text activation) {
  return model(
      fmt::format("float[{0},{1}] x, float[{1},{2}] W, float[{2}] B", rows, depth, columns),
      fmt::format("p = MatMul(x, W) s = Add(p, B) y = {}(s)", activation));
}

std::string denseResidual(Text rows, int depth, int columns) {
  return model(fmt::format("float[{0},{1}] x, float[{0},{2}] skip, float[{1},{2}] W, float[{2}] B",
                           rows, depth, columns),
               "p = MatMul(x, W) s = Add(p, B) y = Add(s, skip)");
}

std::string sparse(Text rows, int depth, int columns) {
  return model(
      fmt::format("float[{0},{1}] x, float[{2},4,{3}] W, float[{3}] B", rows, depth, depth / 4,
                  columns),
      "top, at = TopK<axis = 1>(W, two) second = ReduceMin(top, one) least = Max(second, zero) "
      "keep = GreaterOrEqual(W, least) kept = Where(keep, W, zero) w = Reshape(kept, shape) "
      "p = MatMul(x, w) s = Add(p, B) y = Relu(s)",
      fmt::format("int64[1] two = {{2}}, int64[1] one = {{1}}, float zero = {{0}}, int64[2] shape "
                  "= {{{},{}}}",
                  depth, columns));
}

std::string product(Text left, Text right) {
  return model(fmt::format("float[{}] a, float[{}] b", left, right), "y = MatMul(a, b)");
}

std::string conv(Text input, int features, Text filter, Text attributes) {
  return model(fmt::format("float[{0}] x, float[{1},{2}] W, float[{1}] B", input, features, filter),
               fmt::format("c = Conv<{}>(x, W, B) y = Relu(c)", attributes));
}

std::string innerConv(Text images, Text pixels, int channels, int features, Text filter,
                      Text attributes) {
  return model(
      fmt::format("float[{0},8,{1}] x, float[{2},8,1,1] Before, float[{3},{4}] W, float[{3}] B, "
                  "float[8,{3},1,1] After",
                  images, pixels, channels, features, filter),
      fmt::format("a = Conv(x, Before) c = Conv<{}>(a, W, B) r = Relu(c) y = Conv(r, After)",
                  attributes));
}

std::string attention(Text batch, Text queries, Text keys, int depth, Text moreInputs, Text masking,
                      Text after) {
  return model(
      fmt::format("float[{0},{1},{3}] q, float[{0},{2},{3}] k, float[{0},{2},{3}] v{4}", batch,
                  queries, keys, depth, moreInputs),
      fmt::format("t = Transpose<perm = [0,1,3,2]>(k) p = MatMul(q, t) scores = Mul(p, scale) {} "
                  "softmax = Softmax(masked) {} y = MatMul(weights, v)",
                  masking, after),
      fmt::format("float scale = {{{:.4f}}}, float zero = {{0}}, float never = {{-inf}}, "
                  "float lowest = {{-3.4028234e38}}",
                  12.0 / depth));
}

std::string causalAttention(Text batch, int length, int depth) {
  return attention(batch, std::to_string(length), std::to_string(length), depth, "",
                   fmt::format("from = Constant<value_int = 0>() to = Constant<value_int = {}>() "
                               "by = Constant<value_int = 1>() last = Constant<value_ints = [1]>() "
                               "key = Range(from, to, by) query = Unsqueeze(key, last) "
                               "seen = LessOrEqual(key, query) masked = Where(seen, scores, never)",
                               length));
}

std::string layerNorm(Text rows, int width) {
  return model(fmt::format("float[{0},{1}] x, float[{0},{1}] skip, float[{1}] Scale, float[{1}] B",
                           rows, width),
               "s = Add(x, skip) y = LayerNormalization(s, Scale, B)");
}

std::string bertLayer(Text batch, Text length, int heads, int depth) {
  return model(
      fmt::format("float[{0},{1},{2}] x, bool[{0},1,1,{1}] keep, float[{2},{2}] Wq, float[{2}] Bq, "
                  "float[{2},{2}] Wk, float[{2}] Bk, float[{2},{2}] Wv, float[{2}] Bv, "
                  "float[{2},{2}] Wo, float[{2}] Bo, float[{2}] Scale1, float[{2}] B1, "
                  "float[{2},{3}] Wup, float[{3}] Bup, float[{3},{2}] Wdown, float[{2}] Bdown, "
                  "float[{2}] Scale2, float[{2}] B2",
                  batch, length, heads * depth, 4 * heads * depth),
      R"(q0 = MatMul(x, Wq) q1 = Add(q0, Bq) q2 = Reshape(q1, split) q = Transpose<perm = [0,2,1,3]>(q2)
         k0 = MatMul(x, Wk) k1 = Add(k0, Bk) k2 = Reshape(k1, split) k = Transpose<perm = [0,2,3,1]>(k2)
         v0 = MatMul(x, Wv) v1 = Add(v0, Bv) v2 = Reshape(v1, split) v = Transpose<perm = [0,2,1,3]>(v2)
         p = MatMul(q, k) scores = Mul(p, scale) mask = Where(keep, zero, lowest)
         masked = Add(scores, mask) weights = Softmax(masked) a0 = MatMul(weights, v)
         a1 = Transpose<perm = [0,2,1,3]>(a0) a = Reshape(a1, join)
         o0 = MatMul(a, Wo) o1 = Add(o0, Bo) o = Add(o1, x) n = LayerNormalization(o, Scale1, B1)
         u0 = MatMul(n, Wup) u1 = Add(u0, Bup) u = Gelu(u1)
         d0 = MatMul(u, Wdown) d1 = Add(d0, Bdown) d = Add(d1, n)
         y = LayerNormalization(d, Scale2, B2))",
      fmt::format("int64[4] split = {{0,0,{},{}}}, int64[3] join = {{0,0,{}}}, "
                  "float scale = {{0.125}}, float zero = {{0}}, float lowest = {{-3.4028234e38}}",
                  heads, depth, heads * depth));
}

std::string resnet(Text images, int side, int width) {
  return model(
      fmt::format(
          "float[{0},3,{1},{1}] x, float[{2},3,7,7] Stem, float[{2}] Scale, float[{2}] Shift, "
          "float[{2}] Mean, float[{2}] Variance, float[{2},{2},1,1] W1, float[{2}] B1, "
          "float[{2},{2},3,3] W2, float[{2}] B2, float[{3},{2},1,1] W3, float[{3}] B3, "
          "float[{3},{2},1,1] Shortcut, float[{3},10] Classes",
          images, side, width, 4 * width),
      R"(s0 = Conv<strides = [2,2], pads = [3,3,3,3]>(x, Stem)
         s1 = BatchNormalization(s0, Scale, Shift, Mean, Variance) s2 = Relu(s1)
         s = MaxPool<kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]>(s2)
         a0 = Conv(s, W1, B1) a = Relu(a0)
         b0 = Conv<strides = [2,2], pads = [1,1,1,1]>(a, W2, B2) b = Relu(b0)
         c = Conv(b, W3, B3) skip = Conv<strides = [2,2]>(s, Shortcut) r0 = Add(c, skip) r = Relu(r0)
         g = GlobalAveragePool(r) f = Flatten(g) y = Gemm(f, Classes))");
}

std::string backToBack(Text rows, int depth, int middle, int columns, bool keepsMiddle) {
  return model(
      fmt::format("float[{0},{1}] x, float[{1},{2}] Skip, float[{1},{2}] Up, float[{2}] B, "
                  "float[{2},{3}] Down, float[{3}] C, float[{2},{3}] Other",
                  rows, depth, middle, columns),
      fmt::format("skip = MatMul(x, Skip) u = Gemm(x, Up, B) s = Add(u, skip) r = Relu(s) "
                  "d = Gemm(r, Down, C) t = Tanh(d) {}",
                  keepsMiddle ? "o = MatMul(r, Other) y = Add(t, o)" : "y = Identity(t)"));
}

std::string squeezeAndExcite(Text images, Text pixels, int channels, int filter, int stride) {
  return model(
      fmt::format("float[{0},{2},{1}] x, float[{2},1,{3},{3}] W, float[{2}] B, float[6,{2},1,1] S, "
                  "float[{2},6,1,1] E, float[24,{2},1,1] P",
                  images, pixels, channels, filter),
      fmt::format(
          "c = Conv<group = {0}, pads = [{1},{1},{1},{1}], strides = [{2},{2}]>(x, W, B) "
          "g = Sigmoid(c) a = Mul(c, g) m = GlobalAveragePool(a) s = Conv(m, S) r = Relu(s) "
          "e = Conv(r, E) gate = Sigmoid(e) gated = Mul(a, gate) y = Conv(gated, P)",
          channels, filter / 2, stride));
}

std::string invertedResidual(Text images, Text pixels, int channels, int filter, Text attributes,
                             bool squeezes) {
  return model(
      fmt::format(
          "float[{0},24,{1}] x, float[{2},24,1,1] Up, float[{2}] A, float[{2},1,{3},{3}] W, "
          "float[{2}] B, float[16,{2},1,1] Down",
          images, pixels, channels, filter),
      fmt::format("u = Conv(x, Up, A) g = Sigmoid(u) a = Mul(u, g) "
                  "c = Conv<group = {}, {}>(a, W, B) r = Relu(c) {} y = Conv(s, Down)",
                  channels, attributes,
                  squeezes ? "m = GlobalAveragePool(r) s = Mul(r, m)" : "s = Identity(r)"));
}

std::string normBetween(Text rows, int width, int columns, Text norm) {
  return model(fmt::format("float[{0},64] x, float[64,{1}] W, float[{1}] Scale0, float[{1}] Scale, "
                           "float[{1}] B, float[{1},{2}] Up, float[{2},{1}] Down",
                           rows, width, columns),
               fmt::format("p = MatMul(x, W) s = Add(p, Scale0) {} u = MatMul(n, Up) g = Gelu(u) "
                           "d = MatMul(g, Down) y = Add(d, n)",
                           norm),
               "int64[1] last = {-1}, float small = {1e-5}, float two = {2}");
}

}  // namespace smalti::internal::tests
