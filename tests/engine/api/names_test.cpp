// Inputs and outputs by name.

#include "host_models.h"

namespace smalti {
namespace {

class Names : public testing::Test {
 protected:
  Session session{modelOf(R"((float[n] a, float[1] total, float[n] b)
      => (float[n] difference, float[1] next, float[1] sum) {
        difference = Sub(a, b)  sum = ReduceSum(a)  next = Add(total, sum) })",
                          {.state = {{"total", "next"}}})};
  const Tensor a = tensorOf({2}, {5, 7}), b = tensorOf({2}, {1, 2});
  const Tensor difference = filled({2}, 0), sum = filled({1}, 0);
};

TEST_F(Names, GoInAnyOrderAndComeBackOnTheResults) {
  const NamedTensors results = session.run({{"b", b}, {"a", a}});
  ASSERT_EQ(results.size(), 2);
  EXPECT_EQ(results.begin()->name, "difference");
  EXPECT_EQ(floatsOf(results.at("difference")), (Floats{4, 5}));
  EXPECT_EQ(floatsOf(results.at("sum")), Floats{12});
  EXPECT_EQ(errorOf([&] { results.at("next"); }),
            R"(no tensor is named "next"; there are "difference", "sum")");
}

TEST_F(Names, ServeEveryWayToRun) {
  NamedTensors inputs{{"b", b}};
  inputs.add("a", a);
  const NamedTensors outputs{{"sum", sum}, {"difference", difference}};
  EXPECT_EQ(session.outputShapes(inputs), (std::vector<Shape>{{2}, {1}}));
  session.run(inputs, {{"sum", sum}, {"difference", difference}});
  EXPECT_EQ(floatsOf(difference), (Floats{4, 5}));

  inputs.at("a") = tensorOf({2}, {2, 2});
  session.wait(session.submit(inputs, outputs));
  EXPECT_EQ(floatsOf(difference), (Floats{1, 0}));

  inputs.at("b") = tensorOf({2}, {0, 5});
  session.enqueue(inputs, outputs, nullptr);
  session.finish();
  EXPECT_EQ(floatsOf(difference), (Floats{2, -3}));
  EXPECT_EQ(floatsOf(session.readState("total")), Floats{20});
  EXPECT_EQ(errorOf([&] { session.run(inputs, {.deadline = std::chrono::steady_clock::now()}); },
                    ErrorKind::Stopped),
            "the run passed its deadline");
}

TEST_F(Names, ThatAreWrongMissingOrRepeatedAreRefused) {
  const auto refusal = [&](const NamedTensors& inputs) {
    return errorOf([&] { session.run(inputs); });
  };
  EXPECT_EQ(refusal({{"a", a}, {"c", b}}), R"(the model has no input "c"; it has "a", "b")");
  EXPECT_EQ(refusal({{"a", a}}), R"(input "b" is missing)");
  EXPECT_EQ(refusal({}), R"(input "a" is missing)");
  EXPECT_EQ(refusal({{"a", a}, {"a", b}}), R"(input "a" is given more than once)");
  EXPECT_EQ(refusal({{"a", a}, {"b", b}, {"b", b}}), R"(input "b" is given more than once)");
  EXPECT_EQ(refusal({{"a", a}, {"b", b}, {"total", sum}}),
            R"("total" is a state, which the session keeps; writeState sets it)");

  const NamedTensors inputs{{"a", a}, {"b", b}};
  EXPECT_EQ(errorOf([&] { session.run(inputs, {{"a", sum}}); }),
            R"(the model has no output "a"; it has "difference", "sum")");
  EXPECT_EQ(errorOf([&] { session.submit(inputs, {{"sum", sum}}); }),
            R"(output "difference" is missing)");
  EXPECT_EQ(floatsOf(session.readState("total")), Floats{0});
}

TEST(EmptyBraces, MeanNoTensors) {
  Session session(modelOf("(float[1] x, float[1] sum) => (float[1] next) { next = Add(sum, x) }",
                          {.state = {{"sum", "next"}}}));
  const Tensor x = filled({1}, 1);
  session.run({x}, {});
  session.run({{"x", x}}, {});
  session.submit({x}, {}, {});
  session.submit({{"x", x}}, {}, {});
  EXPECT_EQ(floatsOf(session.readState("sum")), Floats{4});

  Session constant(modelOf("() => (float[1] y) <float[1] c = {3}> { y = Neg(c) }"));
  EXPECT_EQ(floatsOf(constant.run({})[0]), Floats{-3});
  constant.run({}, {{"y", x}});
  EXPECT_EQ(floatsOf(x), Floats{-3});
}

}  // namespace
}  // namespace smalti
