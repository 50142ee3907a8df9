// Scalar operations and functions, as generated code computes them.

#include <gtest/gtest.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#include <bit>
#include <cmath>
#include <cstring>

#include "codegen/llvm/function.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/codegen/cpu/host_run.h"

namespace smalti::internal::codegen::tests {
namespace {

using enum ElementType;
using Reals = std::vector<double>;

const Reals specials{0,     -0.0,  1,      -1,       2,         -2,     3,       -3,     0.5,
                     -0.5,  1.5,   -2.5,   7,        31,        32,     64,      127,    -128,
                     255,   256.5, 65520,  1e-7,     1e-40,     0x1p31, -0x1p31, 0x1p32, 0x1p63,
                     -1e30, 88.7,  -103.9, INFINITY, -INFINITY, NAN};

Tensor tensorOf(ElementType type, const Reals& values) {
  Tensor reals(Float64, {static_cast<int64_t>(values.size())});
  std::copy(values.begin(), values.end(), reals.as<double>().begin());
  const Expr i = axis(0, reals.elements());
  return tabulate(type, {i}, load(0, Float64, {i}), [&](int) { return reals; });
}

/// Every pair of special values.
std::vector<Tensor> pairsOf(ElementType type) {
  Reals left, right;
  for (const double a : specials) {
    left.insert(left.end(), specials.size(), a);
    right.insert(right.end(), specials.begin(), specials.end());
  }
  return {tensorOf(type, left), tensorOf(type, right)};
}

/// The error in units in the last place of `type`.
double ulps(double actual, long double exact, ElementType type) {
  const double rounded = type == Float32 ? static_cast<float>(exact) : static_cast<double>(exact);
  if (actual == rounded || (std::isnan(actual) && std::isnan(rounded))) return 0;
  if (!std::isfinite(actual) || !std::isfinite(rounded)) return INFINITY;
  const int exponent = std::max(std::ilogb(rounded), type == Float32 ? -126 : -1022);
  return std::abs(actual - exact) / std::ldexp(1.0L, exponent - (type == Float32 ? 23 : 52));
}

TEST(Math, FunctionsAreAccurateEverywhere) {
  struct Function {
    Op op;
    long double (*exact)(long double);
    double singleUlps;
    double doubleUlps;
  };
  const Function functions[] = {
      {Op::Exp, expl, 3, 2}, {Op::Exp2, exp2l, 3, 2}, {Op::Log, logl, 2, 2}, {Op::Sin, sinl, 2, 4},
      {Op::Cos, cosl, 2, 4}, {Op::Tanh, tanhl, 7, 4}, {Op::Erf, erfl, 8, 40}};
  for (const ElementType type : {Float32, Float64}) {
    Reals values = specials;
    for (uint64_t i = 0; i < 50000; ++i) {
      const uint64_t bits = i * 0x9E3779B97F4A7C15;
      values.push_back(type == Float32 ? std::bit_cast<float>(static_cast<uint32_t>(bits >> 32))
                                       : std::bit_cast<double>(bits));
      values.push_back(i / 2500.1 - 10);
      values.push_back(i / 33.3 - 750);
    }
    for (const Target& target : runnableTargets()) {
      // Emulation is slow.
      Reals tried = specials;
      const size_t step = target.architecture == Architecture::Arm ? 25 : 1;
      for (size_t at = specials.size(); at < values.size(); at += step) tried.push_back(values[at]);
      const Tensor x = tensorOf(type, tried);
      const Expr i = axis(0, x.elements());
      for (const Function& function : functions) {
        const Expr body = apply(function.op, {load(0, type, {i})});
        const Tensor y = mapOnHost(target, type, body, i, {x});
        for (size_t at = 0; at < tried.size(); ++at) {
          ASSERT_LE(ulps(y.realAt(at), function.exact(x.realAt(at)), type),
                    type == Float32 ? function.singleUlps : function.doubleUlps)
              << toString(body) << " of " << x.realAt(at) << " on " << target.processor;
        }
      }
    }
  }
}

TEST(Math, SigmoidIsAccurateWhereItIsNormal) {
  Reals values = specials;
  for (int step = -17000; step < 17000; ++step) values.push_back(step * 0.0071);
  const Tensor x = tensorOf(Float32, values);
  const Expr i = axis(0, x.elements());
  const Expr body = 1.0 / (apply(Op::Exp, {-load(0, Float32, {i})}) + 1.0);
  for (const Target& target : runnableTargets()) {
    const Tensor y = mapOnHost(target, Float32, body, i, {x});
    for (size_t at = 0; at < values.size(); ++at) {
      const long double exact = 1 / (expl(-x.realAt(at)) + 1);
      if (exact < 0x1p-126 && y.realAt(at) == 0) continue;
      ASSERT_LE(ulps(y.realAt(at), exact, Float32), 4) << x.realAt(at);
    }
  }
}

TEST(Math, GelusErrorFunctionIsAccurateWithoutItsDivision) {
  Reals values = specials;
  for (int step = -9000; step < 9000; ++step) values.push_back(step * 0.00071);
  const Tensor x = tensorOf(Float32, values);
  const Expr i = axis(0, x.elements());
  const Expr body = apply(Op::Erf, {load(0, Float32, {i}) / double{1.4142135F}});
  const Tensor y = mapOnHost(runnableTargets().back(), Float32, body, i, {x});
  for (size_t at = 0; at < values.size(); ++at) {
    ASSERT_LE(ulps(y.realAt(at), erfl(x.realAt(at) / 1.4142135F), Float32), 8) << x.realAt(at);
  }
}

TEST(Math, PowerFollowsC) {
  for (const ElementType type : {Float32, Float64}) {
    const std::vector<Tensor> pairs = pairsOf(type);
    const Expr i = axis(0, pairs[0].elements());
    Exprs exponents{load(1, type, {i})};
    for (const double y : {0.0, 2.0, 3.0, 0.5, -0.5, -1.0})
      exponents.push_back(realConstant(type, y));
    for (const Expr& exponent : exponents) {
      const Expr body = apply(Op::Power, {load(0, type, {i}), exponent});
      const Tensor result = mapOnHost(runnableTargets().back(), type, body, i, pairs);
      for (int64_t at = 0; at < result.elements(); ++at) {
        const double x = pairs[0].realAt(at);
        const double y = exponent.real().value_or(pairs[1].realAt(at));
        const long double exact = powl(x, y);
        const bool smallInteger =
            y == std::floor(y) && x == std::floor(x) && y > 0 && std::abs(exact) < 1e7;
        ASSERT_LE(ulps(result.realAt(at), exact, type), smallInteger      ? 0
                                                        : type == Float32 ? 2
                                                                          : 2000)
            << x << " to the " << y;
      }
    }
  }
}

TEST(Math, WholePowersReachTheLargestFloat64) {
  const double largest = std::numeric_limits<double>::max(), root = std::sqrt(largest);
  std::vector<Tensor> pairs = {Tensor(Float64, {3}), Tensor(Float64, {3})};
  std::ranges::copy(std::array{largest, -largest, root}, pairs[0].as<double>().begin());
  std::ranges::copy(std::array{1.0, 1.0, 2.0}, pairs[1].as<double>().begin());
  const Expr i = axis(0, 3);
  const Expr body = apply(Op::Power, {load(0, Float64, {i}), load(1, Float64, {i})});
  const Tensor result = mapOnHost(runnableTargets().back(), Float64, body, i, pairs);
  EXPECT_EQ(result.realAt(0), largest);
  EXPECT_EQ(result.realAt(1), -largest);
  EXPECT_EQ(result.realAt(2), root * root);
}

void expectAsInterpreted(ElementType type, const Expr& body, const Expr& i,
                         const std::vector<Tensor>& inputs) {
  const Tensor expected = tabulate(type, {i}, body, [&](int id) { return inputs[id]; });
  for (const Target& target : runnableTargets()) {
    const Tensor actual = mapOnHost(target, type, body, i, inputs);
    for (int64_t at = 0; at < actual.elements(); ++at) {
      const bool same = isFloat(type)
                            ? actual.realAt(at) == expected.realAt(at) ||
                                  (std::isnan(actual.realAt(at)) && std::isnan(expected.realAt(at)))
                            : actual.integerAt(at) == expected.integerAt(at);
      ASSERT_TRUE(same) << toString(body) << " of " << inputs[0].realAt(at) << ", "
                        << inputs.back().realAt(at) << " as " << nameOf(type) << " on "
                        << target.processor << ": " << actual.realAt(at) << ", not "
                        << expected.realAt(at);
    }
  }
}

TEST(Operations, MatchTheInterpreterOnSpecialValues) {
  for (const ElementType type : {Int8, UInt32, Int64, Float32, Float64}) {
    const std::vector<Tensor> pairs = pairsOf(type);
    const Expr i = axis(0, pairs[0].elements());
    const Expr a = load(0, type, {i});
    const Expr b = load(1, type, {i});
    const Expr divisor = isFloat(type) ? b : where(equal(b, 0), cast(1, type), b);
    Exprs bodies{a / divisor,   a % divisor, minimum(a, b),      maximum(a, b),
                 maximum(a, 0), a < b,       apply(Op::Abs, {a})};
    if (isFloat(type)) {
      for (const Op op : {Op::Floor, Op::Ceil, Op::RoundEven}) bodies.push_back(apply(op, {a}));
    } else {
      for (const Op op : {Op::ShiftLeft, Op::ShiftRight}) bodies.push_back(apply(op, {a, b}));
    }
    for (const ElementType to : {Bool, Int8, UInt8, Int32, UInt64, Float32}) {
      bodies.push_back(cast(a, to));
    }
    for (const Expr& body : bodies) expectAsInterpreted(body.type(), body, i, pairs);
  }
}

TEST(Operations, NegativeIndicesRoundDown) {
  const Expr i = axis(0, 41);
  for (const Expr& index : {(i - 20) / 7, (i - 20) % 7, (i - 20) / (i % 3 + 1)}) {
    expectAsInterpreted(Int64, cast(index, Int64), i, {Tensor(Int64, {41})});
  }
}

TEST(Storage, EverySixteenBitFloatAndEveryTieConverts) {
  for (const ElementType type : {Float16, BFloat16}) {
    Tensor all(type, {1 << 16});
    for (int bits = 0; bits < 1 << 16; ++bits) all.as<uint16_t>()[bits] = bits;
    const Expr i = axis(0, all.elements());
    expectAsInterpreted(Float32, load(0, type, {i}), i, {all});

    Reals between = specials;
    for (int bits = 0; bits + 1 < 1 << 16; ++bits) {
      const float tie = (all.realAt(bits) + all.realAt(bits + 1)) / 2;
      between.insert(between.end(), {tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
    }
    const Expr j = axis(0, between.size());
    expectAsInterpreted(type, load(0, Float32, {j}), j, {tensorOf(Float32, between)});
  }
}

TEST(Faults, AreReportedOnlyForBadData) {
  const auto faultOf = [](const Reals& values, Expr (*body)(const Expr&)) {
    const Expr i = axis(0, values.size());
    Fault fault{};
    mapOnHost(runnableTargets().back(), Int32, body(load(0, Int32, {i})), i,
              {tensorOf(Int32, values)}, &fault);
    return fault;
  };
  const auto gather = [](const Expr& x) { return load(0, Int32, {checkedIndex(x, 3)}); };
  const auto divide = [](const Expr& x) { return 6 / x; };
  EXPECT_EQ(faultOf({2, 0, 1}, gather), Fault::None);
  EXPECT_EQ(faultOf({2, 3, 1}, gather), Fault::IndexOutOfRange);
  EXPECT_EQ(faultOf({2, 0, -1}, gather), Fault::IndexOutOfRange);
  EXPECT_EQ(faultOf({2, 3, 1}, divide), Fault::None);
  EXPECT_EQ(faultOf({2, 0, 1}, divide), Fault::DivisionByZero);
}

TEST(Llvm, ItsErrorsAreExceptions) {
#ifdef __SANITIZE_ADDRESS__
  // LLVM is built without exceptions, so one that passes through it leaves its message unfreed.
  const __lsan::ScopedDisabler expectsLeaks;
#endif
  const auto emit = [](const char* intrinsic) {
    ir::Module module(namedTarget("sm_90a"), 32);
    ir::Function f(module, "kernel", {module.pointer(1)});
    const ir::Value x = f.load(module.real(Float32), f.parameter(0), 4);
    f.store(f.intrinsic(intrinsic, {x}, {x.type()}), f.parameter(0), 4);
    f.finish();
    return module.emit(CodeForm::Assembly);
  };
  EXPECT_THROW(emit("llvm.sin"), Error);
  EXPECT_THROW(emit("llvm.exp"), Error);
  EXPECT_NE(emit("llvm.sqrt").find("sqrt.rn.f32"), std::string::npos);
}

}  // namespace
}  // namespace smalti::internal::codegen::tests
