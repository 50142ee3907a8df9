// Runs that go on after `submit` has returned, and their callbacks. A run of `endless` trips ends
// only when it is stopped.

#include <gmock/gmock.h>

#include <future>
#include <numeric>
#include <thread>

#include "../../support/child_process.h"
#include "host_models.h"

namespace smalti {
namespace {

using internal::tests::inForkedChild;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

constexpr int64_t endless = INT64_MAX;

class SubmitThread : public testing::Test {
 protected:
  /// Returns once the run is under way.
  Ticket submitEndless() {
    const auto hasBegun = std::make_shared<std::atomic<bool>>();
    const auto tell = [hasBegun] {
      *hasBegun = true;
      hasBegun->notify_all();
      return false;
    };
    const Ticket ticket = session.submit({countOf(endless)}, {filled({1}, 0)},
                                         {.stopToken = source.get_token(), .shouldStop = tell});
    hasBegun->wait(false);
    return ticket;
  }

  const Model model = tripCounterOn("cpu");
  const Tensor y = filled({1}, 0);
  Session session{model};
  std::stop_source source;
};

TEST_F(SubmitThread, ReturnsWhileTheCpuRunsAndAStopLeavesTheStates) {
  session.submit({countOf(10)}, {y});
  const Ticket stopped = submitEndless(), later = session.submit({countOf(5)}, {y});
  EXPECT_EQ(floatsOf(y), Floats{-10});
  source.request_stop();
  session.wait(later);
  EXPECT_EQ(floatsOf(y), Floats{-15});
  EXPECT_EQ(errorOf([&] { session.wait(stopped); }, ErrorKind::Stopped), "the run was cancelled");
  EXPECT_EQ(errorOf([&] { session.finish(); }), "no error") << "it is reported once";
  EXPECT_EQ(errorOf([&] { session.wait(Ticket{4}); }), "the session never gave ticket 4");
}

TEST_F(SubmitThread, OtherCallsComeAfterTheSubmittedRuns) {
  for (int round = 1; round <= 200; ++round) {
    session.submit({countOf(2)}, {y});
    if (round % 3 == 0) session.releaseMemory();
    ASSERT_EQ(floatsOf(session.run({countOf(1)})[0]), Floats{-4.f * round + 1});
    session.submit({countOf(1)}, {y});
    ASSERT_EQ(floatsOf(session.readState("count")), Floats{4.f * round});
  }
}

TEST_F(SubmitThread, RefusesAtOnceWhatItCanAndLeavesTheRestToWait) {
  int calls = 0;
  const auto count = [&](const Error*) { ++calls; };
  EXPECT_EQ(errorOf([&] { session.submit({}, {y}, {}, count); }),
            "the model has 1 inputs, and 0 were given");
  EXPECT_EQ(errorOf(
                [&] {
                  session.submit({countOf(1)}, {y}, {.deadline = std::chrono::steady_clock::now()},
                                 count);
                },
                ErrorKind::Stopped),
            "the run passed its deadline");
  session.submit({countOf(1)}, {filled({2}, 0)});
  session.submit({countOf(3)}, {y});
  EXPECT_EQ(errorOf([&] { session.finish(); }),
            "output \"y\" has shape [2], and these inputs give [1]");
  EXPECT_EQ(floatsOf(y), Floats{-3});
  EXPECT_EQ(calls, 0);
}

TEST_F(SubmitThread, WhatACallbackThrowsComesFromWait) {
  const auto fail = [](const Error*) { throw std::runtime_error("no room for the reply"); };
  const Ticket ticket = session.submit({countOf(1)}, {y}, {}, fail);
  session.submit({countOf(1)}, {y}, {}, [](const Error*) { throw 7; });
  EXPECT_EQ(errorOf([&] { session.wait(ticket); }, ErrorKind::Internal), "no room for the reply");
  EXPECT_THROW(session.finish(), int);
  EXPECT_EQ(floatsOf(session.run({countOf(1)})[0]), Floats{-3});
}

TEST_F(SubmitThread, ACallbackMayUseAnotherSessionButNotItsOwn) {
  Session other(model);
  const std::function<void()> calls[] = {[&] { session.submit({countOf(1)}, {y}); },
                                         [&] { session.run({{"n", countOf(1)}}); },
                                         [&] { session.wait(Ticket{1}); },
                                         [&] { session.finish(); },
                                         [&] { session.resetStates(); },
                                         [&] { session.releaseMemory(); }};
  std::vector<std::string> refusals;
  session.wait(session.submit({countOf(1)}, {y}, {}, [&](const Error*) {
    for (const auto& call : calls) refusals.push_back(errorOf(call, ErrorKind::Unsupported));
    other.wait(other.submit({countOf(9)}, {y}));
  }));
  EXPECT_EQ(refusals,
            std::vector<std::string>(6, "a session cannot be used from one of its own callbacks"));
  EXPECT_EQ(floatsOf(y), Floats{-9});
}

TEST_F(SubmitThread, CannotBeWaitedForByARunThatMayHoldItsCores) {
  const Ticket ticket = submitEndless();
  const auto waits = [&] {
    session.wait(ticket);
    return true;
  };
  EXPECT_THAT(errorOf([&] { Session(model).run({countOf(endless)}, {.shouldStop = waits}); },
                      ErrorKind::Unsupported),
              HasSubstr("inside a callback"));
  source.request_stop();
}

TEST_F(SubmitThread, ASessionThatEndsWaitsForItsRunsAndTheirCallbacks) {
  int calls = 0;
  const auto count = [&](const Error* error) { calls += error == nullptr ? 1 : 0; };
  for (int run = 0; run < 3; ++run) session.submit({countOf(1000)}, {y}, {}, count);
  session = Session(model);
  EXPECT_EQ(calls, 3);
  Session(model).submit({countOf(7)}, {y}, {}, count);
  EXPECT_EQ(calls, 4);
  EXPECT_EQ(floatsOf(y), Floats{-7});
}

TEST_F(SubmitThread, ACallbackMayDestroyItsSession) {
  auto owned = std::make_unique<Session>(model);
  std::promise<void> submitted;
  const auto last = std::make_shared<std::promise<float>>();
  owned->submit({countOf(1)}, {y}, {}, [&](const Error*) {
    submitted.get_future().wait();
    owned.reset();
  });
  owned->submit({countOf(2)}, {y}, {},
                [last, y = y](const Error*) { last->set_value(y.as<float>()[0]); });
  std::future<float> result = last->get_future();
  submitted.set_value();
  EXPECT_EQ(result.get(), -3);
}

/// Under another name, since ThreadSanitizer cannot follow a fork.
class SubmitAcrossProcesses : public SubmitThread {};

TEST_F(SubmitAcrossProcesses, AChildSubmitsToAnIdleSession) {
  session.wait(session.submit({countOf(1)}, {y}));
  inForkedChild([&] {
    session.wait(session.submit({countOf(2)}, {y}));
    EXPECT_EQ(floatsOf(y), Floats{-3});
    session = Session(model);
  });
}

TEST_F(SubmitAcrossProcesses, AChildIsRefusedASessionThatWasRunning) {
  submitEndless();
  inForkedChild([&] {
    EXPECT_THAT(errorOf([&] { session.finish(); }, ErrorKind::Unsupported), HasSubstr("forked"));
    session = Session(model);
    EXPECT_EQ(floatsOf(session.run({countOf(2)})[0]), Floats{-2});
    std::exit(HasFailure() ? 1 : 0);  // Which does not wait for the parent's run
  });
  source.request_stop();
}

TEST_F(SubmitAcrossProcesses, ExitStopsTheRuns) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto exitWhileRunning = [&] {
    submitEndless();
    session.submit({countOf(endless)}, {y});
    static const Session lasting = std::move(session);  // Its destructor waits for both
    std::exit(0);
  };
  EXPECT_EXIT(exitWhileRunning(), testing::ExitedWithCode(0), "^$");
}

constexpr const char* lookUp = R"((int64[n] i) => (float[n] y) <float[4] table = {0, 10, 20, 30}> {
  y = Gather(table, i) })";

TEST(CallbacksOnAThread, ComeInOrderWithTheOutputsWrittenThoughNobodyWaits) {
  for (const std::string& device : cpuAndGpu()) {
    SCOPED_TRACE(device);
    constexpr int runs = 40, size = 100'000;
    Session session(modelOn(device, lookUp));
    std::vector<Tensor> outputs;
    Floats seen, expected;
    std::promise<std::thread::id> last;
    for (int run = 0; run < runs; ++run) {
      const Tensor y = outputs.emplace_back(ElementType::Float32, Shape{size});
      const Completion note = [&, y, run](const Error* error) {
        seen.push_back(error == nullptr ? y.as<float>().back() : -1);
        if (run == runs - 1) last.set_value(std::this_thread::get_id());
      };
      const bool hasCallback = run % 8 > 4;  // On a GPU, the others need no thread
      session.submit({tensorOf({size}, std::vector<int64_t>(size, run % 4))}, {y}, {},
                     hasCallback ? note : nullptr);
      if (hasCallback) expected.push_back(10.f * (run % 4));
    }
    EXPECT_NE(last.get_future().get(), std::this_thread::get_id());
    EXPECT_EQ(seen, expected);
    session.finish();
    for (int run = 0; run < runs; ++run) EXPECT_EQ(outputs[run].at(size - 1), 10 * (run % 4));
  }
}

TEST(CallbacksOnAThread, GetTheFailuresInPlaceOfWait) {
  for (const std::string& device : cpuAndGpu()) {
    SCOPED_TRACE(device);
    Session session(modelOn(device, lookUp));
    std::vector<std::string> seen;
    const auto submit = [&](int64_t index, int64_t size) {
      session.submit(
          {tensorOf<int64_t>({1}, {index})}, {filled({size}, 0)}, {},
          [&](const Error* error) { seen.emplace_back(error ? error->what() : "done"); });
    };
    submit(9, 1);
    submit(1, 2);
    submit(1, 1);
    EXPECT_EQ(errorOf([&] { session.finish(); }), "no error");
    EXPECT_THAT(seen, ElementsAre(StartsWith("an index is out of range"),
                                  StartsWith("output \"y\" has shape [2]"), "done"));
  }
}

}  // namespace
}  // namespace smalti
