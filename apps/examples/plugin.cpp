// The operators of docs/guide/write-an-operator.md, as a plugin:
//
//   c++ -std=c++20 -shared -fPIC plugin.cpp -lsmalti -o libexample.so
//   smalti run plugin.onnxtxt --plugin libexample.so -i x=x.npy -i w=w.npy

#include <smalti/kernel.h>

#include <bit>
#include <cmath>

namespace {

using namespace smalti::tile;

void snake(Kernel& k) {
  Array x = k.input(0);
  Array y = k.output(x.type(), x.shape());
  const double alpha = k.real("alpha", 1.0);

  Array flat = x.reshape({-1});
  Tile position = k.task(ceilDivide(flat.size(0), 1024)) * 1024 + k.arange(1024);
  Tile wave = sin(alpha * flat(position));
  y.reshape({-1}).store({position}, flat(position) + wave * wave / alpha);
}

void softmax(Kernel& k) {
  Array input = k.input(0);
  Array x = input.reshape({-1, input.size(-1)});
  Array y = k.output(x.type(), input.shape()).reshape(x.shape());

  Tile row = k.task(x.size(0));
  Tile j = k.arange(std::bit_ceil<uint64_t>(fixed(x.size(1))));
  Variable scores = where(j < x.size(1), x(row, j), -INFINITY);
  Variable weights = exp(scores - reduceMax(scores, j));
  y.store({row, j}, weights / reduceSum(weights, j));
}

void matmul(Kernel& k) {
  Array a = k.input(0), b = k.input(1);
  k.require(a.size(1) == b.size(0), "the inner sizes differ");
  Array c = k.output(a.type(), {a.size(0), b.size(1)});

  const int64_t rows = 128, columns = k.choose({256, 128}), depth = k.choose({64, 32, 16});
  Tile i = k.arange(rows), j = k.arange(columns), d = k.arange(depth);
  Tile row = k.task(ceilDivide(c.size(0), rows)) * rows + i;
  Tile column = k.task(ceilDivide(c.size(1), columns)) * columns + j;

  Variable sums({i, j}, 0.0);
  k.loop(ceilDivide(a.size(1), depth), [&](const Tile& step) {
    Tile inner = step * depth + d;
    sums += dot(a(row, inner), b(inner, column), d);
  });
  c.store({row, column}, sums);
}

void causalAttention(Kernel& k) {
  Array queries = k.input(0), keys = k.input(1), values = k.input(2);  // [heads, length, size]
  Array result = k.output(queries.type(), queries.shape());
  const int64_t size = fixed(queries.size(2)), block = 64;

  Tile i = k.arange(block), j = k.arange(block);
  Tile d = k.arange(std::bit_ceil<uint64_t>(size)), f = k.arange(std::bit_ceil<uint64_t>(size));
  Tile head = k.task(queries.size(0)), band = k.task(ceilDivide(queries.size(1), block));
  Tile query = band * block + i;

  Variable peak({i}, -INFINITY), total({i}, 0.0), sums({i, f}, 0.0);
  k.loop(band + 1, [&](const Tile& step) {
    Tile key = step * block + j;
    Tile products = dot(queries(head, query, d), keys(head, key, d), d);
    Tile scores = where(key <= query, products / std::sqrt(size), -INFINITY);
    Tile before = peak;
    peak = maximum(peak, reduceMax(scores, j));
    Variable weights = exp(scores - peak), decay = exp(before - peak);
    total = total * decay + reduceSum(weights, j);
    sums *= decay;
    sums += dot(cast(weights, values.type()), values(head, key, f), j);
  });
  result.store({head, query, f}, sums / total);
}

}  // namespace

void smaltiRegisterOperators() {
  smalti::registerOperator("example", "Snake", snake);
  smalti::registerOperator("example", "Softmax", softmax);
  smalti::registerOperator("example", "MatMul", matmul);
  smalti::registerOperator("example", "CausalAttention", causalAttention);
}
