// Models that run in segments: control flow, sequences, optionals, strings, data-dependent shapes.

#include <smalti/tools.h>

#include <algorithm>
#include <sstream>

#include "small_models.h"

namespace smalti {
namespace {

using enum ElementType;

Tensor tensorOf(ElementType type, const Shape& shape, const std::vector<double>& elements) {
  Tensor tensor(type, shape);
  for (int64_t i = 0; i < tensor.elements(); ++i) tensor.set(i, elements.at(i));
  return tensor;
}

Tensor floats(const std::vector<double>& elements) {
  return tensorOf(Float32, {std::ssize(elements)}, elements);
}

Tensor count(double value) { return tensorOf(Int64, {}, {value}); }

Tensor strings(const std::vector<std::string>& elements) {
  Tensor tensor(String, {std::ssize(elements)});
  std::copy(elements.begin(), elements.end(), tensor.strings().begin());
  return tensor;
}

/// "[2,1] 5 6", with a sequence in braces.
std::string textOf(const Value& value) {
  std::ostringstream text;
  if (const auto* tensor = std::get_if<Tensor>(&value)) {
    text << '[';
    for (size_t k = 0; k < tensor->shape().size(); ++k)
      text << (k > 0 ? "," : "") << tensor->shape()[k];
    text << ']';
    for (int64_t i = 0; i < tensor->elements(); ++i) {
      if (tensor->type() == String) text << " '" << tensor->strings()[i] << "'";
      if (tensor->type() != String) text << ' ' << tensor->at(i);
    }
  } else if (const auto* sequence = std::get_if<Sequence>(&value)) {
    for (const Tensor& tensor : *sequence) text << '{' << textOf(tensor) << '}';
  } else {
    text << "nothing";
  }
  return text.str();
}

class Segments : public testing::Test {
 protected:
  void load(const std::string& text) {
    Options options{.threads = 2};
    options.onProgress = [this](const std::string&, int, int) { ++compiled; };
    session.emplace(model.emplace(Model::load(file.write(text), options)));
  }

  /// The outputs, or the error.
  std::string run(const std::vector<Value>& inputs) try {
    std::string text;
    for (const Value& output : session->runValues(inputs))
      text += (text.empty() ? "" : "; ") + textOf(output);
    return text;
  } catch (const Error& error) {
    return error.what();
  }

  ModelFile file;
  std::optional<Model> model;
  std::optional<Session> session;
  int compiled = 0;
};

TEST_F(Segments, BranchesOnDataMayDifferInRank) {
  load(R"((float[n] x) => (float[] y) <float zero = {0}> {
    total = ReduceSum<keepdims = 0>(x)
    positive = Greater(total, zero)
    z = If(positive) <then_branch = a () => (float[] r) { r = Mul(x, total) },
                      else_branch = b () => (float[] r) { r = Identity(total) }>
    y = Neg(z) })");
  EXPECT_EQ(run({floats({1, 2})}), "[2] -3 -6");
  EXPECT_EQ(run({floats({1, -4})}), "[] 3");
  const int before = compiled;
  EXPECT_EQ(run({floats({2, 2, 1})}), "[3] -10 -10 -5");
  EXPECT_EQ(compiled, before);
}

TEST_F(Segments, LoopsCaptureSwapCollectAndMayMakeNoTrips) {
  load(R"((int64 trips, float[2] a, float[2] b) => (float[2] p, float[2] q, float[n,2] all) {
    step = Add(a, b)
    p, q, all = Loop(trips, "", a, b) <body = g (int64 i, bool go, float[2] u, float[2] v)
        => (bool go, float[2] v, float[2] w, float[2] u) { w = Add(u, step) }> })");
  const Tensor a = floats({1, 2}), b = floats({10, 20});
  EXPECT_EQ(run({count(3), a, b}), "[2] 21 42; [2] 23 46; [3,2] 1 2 10 20 12 24");
  EXPECT_EQ(run({count(0), a, b}), "[2] 1 2; [2] 10 20; [0,2]");
  EXPECT_EQ(run({count(-1), a, b}), "[2] 1 2; [2] 10 20; [0,2]");
}

TEST_F(Segments, ACarriedTensorGrowsUntilTheConditionFails) {
  load(R"((float[n] x, float limit) => (float[m] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = g (int64 i, bool go, float[] u) => (bool more, float[] v) {
      total = ReduceSum(u)
      v = Concat<axis = 0>(u, total)
      more = Less(total, limit) }> })");
  EXPECT_EQ(run({floats({1}), tensorOf(Float32, {}, {10})}), "[6] 1 1 2 4 8 16");
}

TEST_F(Segments, ShortNestedLoopsFuseIntoOneKernel) {
  load(R"((float[2] x) => (float[2] y) <int64 two = {2}, int64 three = {3}> {
    start = Abs(x)
    y = Loop(two, "", start) <body = g (int64 i, bool go, float[2] u) => (bool go, float[2] v) {
      v = Loop(three, "", u) <body = h (int64 j, bool on, float[2] s) => (bool on, float[2] t) {
        k = Add(i, j)
        f = Cast<to = 1>(k)
        t = Add(s, f) }> }> })");
  EXPECT_EQ(run({floats({1, -2})}), "[2] 10 11");
  EXPECT_EQ(compiled, 1);
}

TEST_F(Segments, ALoopInAFunctionSlicesByItsCounter) {
  load(R"((float[n] x) => (float[m] y) { y = local.prefixes(x) }
    <domain: "local", opset_import: ["" : 20]> prefixes (x) => (y) {
      trips = Size(x)
      zero = Constant<value_ints = [0]>()
      none = SequenceEmpty()
      all = Loop(trips, "", none) <body = g (i, go, s) => (go, t) {
        end = Unsqueeze(i, zero)
        prefix = Slice(x, zero, end)
        t = SequenceInsert(s, prefix) }>
      y = ConcatFromSequence<axis = 0>(all) })");
  EXPECT_EQ(run({floats({1, 2, 3, 4, 5})}), "[10] 1 1 2 1 2 3 1 2 3 4");
}

TEST_F(Segments, ALoopExtendsASequenceThatItsNextTripReadsAgain) {
  load(R"((float[1] x, int64 trips) => (float[m] y) {
    outer = SequenceConstruct(x)
    y = Loop(trips, "", x) <body = g (i, go, last) => (go, joined) {
        twice = Add(last, last)
        longer = SequenceInsert(outer, twice)
        joined = ConcatFromSequence<axis = 0>(longer) }> })");
  EXPECT_EQ(run({floats({1}), count(3)}), "[4] 1 2 4 8");
}

TEST_F(Segments, ScansFollowTheirAxesAndDirections) {
  load(R"((float[2] start, float[2,n] x) => (float[2] sum, float[2,n] sums) {
    sum, sums = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-1],
        scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
        body = g (float[2] s, float[2] e) => (float[2] t, float[2] t) { t = Add(s, e) }> })");
  EXPECT_EQ(run({floats({0, 100}), tensorOf(Float32, {2, 3}, {1, 2, 3, 4, 5, 6})}),
            "[2] 6 115; [2,3] 6 5 3 115 111 106");
  EXPECT_EQ(run({floats({0, 100}), Tensor(Float32, {2, 0})}), "[2] 0 100; [2,0]");
}

TEST_F(Segments, ANewSizeFromDataCostsNoCompilation) {
  load(R"((float[2,2] x) => (float[2,n] y) <int64[1] two = {2}, int64[1] axis = {0}> {
    total = ReduceSum<keepdims = 0>(x)
    size = Cast<to = 7>(total)
    sizes = Unsqueeze(size, axis)
    shape = Concat<axis = 0>(two, sizes)
    y = Expand(total, shape) })");
  const auto shapeFor = [&](double total) {
    return session->run({tensorOf(Float32, {2, 2}, {total, 0, 0, 0})})[0].shape();
  };
  EXPECT_EQ(shapeFor(40), (Shape{2, 40}));
  const int before = compiled;
  for (int size = 33; size <= 64; ++size) EXPECT_EQ(shapeFor(size), (Shape{2, size}));
  EXPECT_EQ(compiled, before);
  EXPECT_EQ(shapeFor(1), (Shape{2, 1}));
  EXPECT_EQ(shapeFor(0), (Shape{2, 0}));
  EXPECT_THROW(shapeFor(-3), Error);
  EXPECT_EQ(shapeFor(2), (Shape{2, 2}));
}

TEST_F(Segments, CountsMayBeEqualDifferentOneOrZero) {
  load(R"((float[n] x, float[m] y) => (float[k] z) {
    p = Cast<to = 9>(x)
    q = Cast<to = 9>(y)
    a = Compress(x, p)
    b = Compress(y, q)
    z = Add(a, b) })");
  EXPECT_EQ(run({floats({1, 0, 2}), floats({0, 10, 20})}), "[2] 11 22");
  EXPECT_EQ(run({floats({1, 3, 2}), floats({0, 10, 0})}), "[3] 11 13 12");
  EXPECT_EQ(run({floats({0, 0, 0}), floats({0, 10, 0})}), "[0]");
  EXPECT_EQ(run({floats({1, 3, 2}), floats({0, 10, 20})}),
            R"(Add "z": shapes [3] and [2] do not broadcast)");
  EXPECT_EQ(run({floats({1, 3, 2}), floats({30, 10, 20})}), "[3] 31 13 22");
}

TEST_F(Segments, SequencesSplitAndJoinOnInnerAxes) {
  load(R"((float[2,n] x, int64[m] sizes, int64 at) => (seq(float[]) rest, float[2,k] y) {
    parts = SplitToSequence<axis = 1>(x, sizes)
    rest = SequenceErase(parts, at)
    y = ConcatFromSequence<axis = -1>(rest) })");
  const Tensor x = tensorOf(Float32, {2, 3}, {1, 2, 3, 4, 5, 6});
  const Tensor sizes = tensorOf(Int64, {3}, {1, 0, 2});
  EXPECT_EQ(run({x, sizes, count(-3)}), "{[2,0]}{[2,2] 2 3 5 6}; [2,2] 2 3 5 6");
  EXPECT_EQ(run({x, sizes, count(3)}),
            R"(SequenceErase "rest": a sequence of 3 tensors has no position 3)");
  EXPECT_EQ(run({x, tensorOf(Int64, {2}, {4, -1}), count(0)}),
            R"(SplitToSequence "parts": parts [4,-1] do not make an axis of size 3)");
}

TEST_F(Segments, AShortSequenceLeavesNoTrace) {
  load(R"((float[2,2] x) => (float[2] y) <int64 first = {0}, int64 last = {-1}> {
    turned = Transpose(x)
    columns = SplitToSequence<axis = 1, keepdims = 0>(turned)
    a = SequenceAt(columns, first)
    b = SequenceAt(columns, last)
    y = Mul(a, b) })");
  EXPECT_EQ(run({tensorOf(Float32, {2, 2}, {1, 2, 3, 4})}), "[2] 3 8");
  EXPECT_EQ(compiled, 1);
}

TEST_F(Segments, OptionalsMayBeEmpty) {
  load(R"((optional(float[n]) x) => (bool there, float[n] y) {
    there = OptionalHasElement(x)
    y = If(there) <then_branch = a () => (float[] r) { e = OptionalGetElement(x)
                                                       r = Neg(e) },
                   else_branch = b () => (float[] r) { r = Constant<value_floats = [7.0]>() }> })");
  EXPECT_EQ(run({floats({1, 2})}), "[] 1; [2] -1 -2");
  EXPECT_EQ(run({std::monostate()}), "[] 0; [1] 7");
  EXPECT_EQ(run({Sequence()}), R"(input "x": a tensor is needed, and a sequence is given)");
}

TEST_F(Segments, StringsPassThroughTensorOperators) {
  load(R"((string[n] x) => (string[m] y, bool[n] same, float[1] number, string[1] back)
      <string[2] known = {"é", "-2.5"}, int64[1] last = {-1}> {
    upper = StringNormalizer<case_change_action = "UPPER", stopwords = ["THE"]>(x)
    y = Concat<axis = 0>(upper, known)
    text = Gather(y, last)
    same = Equal(x, text)
    number = Cast<to = 1>(text)
    square = Mul(number, number)
    back = Cast<to = 8>(square) })");
  EXPECT_EQ(run({strings({"the", "été", "-2.5"})}),
            "[4] 'ÉTÉ' '-2.5' 'é' '-2.5'; [3] 0 0 1; [1] -2.5; [1] '6.25'");
  EXPECT_EQ(run({floats({1})}), R"(input "x" is float32, and the model's is string)");
}

TEST_F(Segments, BadModelsAreRefusedAtLoad) {
  EXPECT_THROW(load(R"((string[n] x) => (bool[n] y) { y = RegexFullMatch<pattern = "(">(x) })"),
               Error);
  EXPECT_THROW(load("(string[n] x) => (string[n] y) { y = Add(x, x) }"), Error);
  EXPECT_THROW(load(R"((int64 n) => (int64 y) {
    y = Loop(n, "", n) <body = g (int64 i, bool go) => (bool go, int64 i) { j = Neg(i) }> })"),
               Error);
}

TEST_F(Segments, TheReferenceNamesTheNodeInALoopThatDiverges) {
  load(R"((int64 trips, float[64] x) => (float[64] y) {
    y = Loop(trips, "", x) <body = g (int64 i, bool go, float[] u) => (bool go, float[] v) {
      v = Erf(u) }> })");
  Tensor x(Float32, {64});
  for (int64_t i = 0; i < x.elements(); ++i) x.set(i, static_cast<double>(i) / 16 - 2);
  EXPECT_LE(compareWithReference(file.path(), {}, {count(3), x}, 1e-5).divergence, 1e-5);
  // No approximation of erf is exact.
  EXPECT_EQ(compareWithReference(file.path(), {}, {count(3), x}, 0).divergingNodes,
            std::vector<std::string>{R"(Erf "v")"});
}

TEST_F(Segments, OutputsMayLieOverInputs) {
  load(R"((int64 trips, float[2] a, float[2] b) => (float[2] p, float[2] q) {
    p, q = Loop(trips, "", a, b) <body = g (int64 i, bool go, float[2] u, float[2] v)
        => (bool go, float[2] v, float[2] w) { w = Identity(u) }> })");
  const Tensor a = floats({1, 2}), b = floats({3, 4});
  session->run({count(1), a, b}, {a, b});
  EXPECT_EQ(textOf(a) + textOf(b), "[2] 3 4[2] 1 2");
  EXPECT_THROW(session->run({count(1), a, b}, {a, floats({0})}), Error);
  if (model->device() != "cpu") return;  // A GPU enqueues no pageable memory
  session->enqueue({count(1), a, b}, {a, b}, nullptr);
  session->finish();
  EXPECT_EQ(textOf(a) + textOf(b), "[2] 1 2[2] 3 4");
}

TEST_F(Segments, AnOutputMayLieOverAnOptionalInput) {
  load(R"((optional(float[40,40]) x) => (float[40,40] y) {
    e = OptionalGetElement(x)
    y = Transpose(e) })");
  Tensor x(Float32, {40, 40});
  for (int i = 0; i < 1600; ++i) x.set(i, i);
  session->run({x}, {x});
  for (int i = 0; i < 1600; ++i) ASSERT_EQ(x.at(i), i % 40 * 40 + i / 40) << i;
}

TEST_F(Segments, SubmittedRunsKeepTheirOwnData) {
  load(R"((int64 trips, float[2] x) => (float[2] y, float[n,2] all) {
    y, all = Loop(trips, "", x) <body = g (int64 i, bool go, float[2] u)
        => (bool go, float[2] v, float[2] v) { f = Cast<to = 1>(i)  v = Add(u, f) }> })");
  std::vector<std::vector<Tensor>> inputs, outputs;
  std::vector<Ticket> tickets;
  for (int trips = 9; trips < 16; ++trips) {
    inputs.push_back({count(trips), floats({0, 100.0 * trips})});
    outputs.push_back({Tensor(Float32, {2}), Tensor(Float32, {trips, 2})});
    tickets.push_back(session->submit(inputs.back(), outputs.back()));
  }
  for (int trips = 9; trips < 16; ++trips) {
    session->wait(tickets[trips - 9]);
    const std::vector<Tensor>& made = outputs[trips - 9];
    EXPECT_EQ(made[0].at(1), 100 * trips + trips * (trips - 1) / 2);
    for (int trip = 0; trip < trips; ++trip) EXPECT_EQ(made[1].at(2 * trip), trip * (trip + 1) / 2);
  }
}

TEST_F(Segments, BadDataEndsALoopAndLeavesTheSessionUsable) {
  load(R"((int64 trips, float[20] x) => (float y) <float zero = {0}> {
    y = Loop(trips, "", zero) <body = g (int64 i, bool go, float u) => (bool go, float v) {
      e = Gather(x, i)  v = Add(u, e) }> })");
  const Tensor x = floats(std::vector<double>(20, 1));
  const std::string error = run({count(1e15), x});
  EXPECT_TRUE(error.starts_with(R"(an index is out of range in Gather "e")")) << error;
  EXPECT_EQ(run({count(20), x}), "[] 20");
}

TEST_F(Segments, AFunctionInALoopTakesTheModelsOpsets) {
  load(R"((int64 trips, float[2] x) => (float[2] y) {
    y = Loop(trips, "", x) <body = g (int64 i, bool go, float[2] u) => (bool go, float[2] v) {
      v = local.twice(u) }> }
    <domain: "local"> twice (p) => (q) { q = Add(p, p) })");
  EXPECT_EQ(run({count(3), floats({1, 2})}), "[2] 8 16");
}

}  // namespace
}  // namespace smalti
