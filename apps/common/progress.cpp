#include "progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <cinttypes>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <utility>

namespace smalti {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// The standard error's own lock, which unlike a mutex is free again in the child of a fork.
struct Lock {
  Lock() { flockfile(stderr); }
  Lock(const Lock&) = delete;
  ~Lock() { funlockfile(stderr); }
};

/// It has no destructor, since a thread may draw while the process exits.
struct Line {
  pid_t process = 0;
  int owners = 0;
  Clock::time_point start;
  std::array<char, 160> step{};  ///< Empty between the activities that report steps
  bool isDrawn = false;
};

/// Needs the lock, as `wipe` and `draw` do. The child of a fork has none of its parent's owners.
Line& theLine() {
  static Line line;
  if (line.process != getpid()) line = {.process = getpid()};
  return line;
}

void wipe() {
  if (std::exchange(theLine().isDrawn, false)) std::fputs("\r\033[K", stderr);
}

void draw() {
  Line& line = theLine();
  const int64_t seconds = (Clock::now() - line.start) / 1s;
  if (line.owners == 0 || seconds < 1) return;
  std::string text = line.step[0] != 0 ? line.step.data() : "working";
  text += ", " + std::to_string(seconds) + " s";
  // A line that wraps cannot be wiped.
  winsize window{};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0)
    text = text.substr(0, window.ws_col - 1);
  std::fprintf(stderr, "\r%s\033[K", text.c_str());
  line.isDrawn = true;
}

void setStep(const char* activity, int64_t done, int64_t total) {
  constexpr int width = 30;
  auto& step = theLine().step;
  step = {};
  if (done >= total) return;
  const std::string bar(width * done / total, '#');
  std::snprintf(step.data(), step.size(), "%s [%-*s] %" PRId64 "/%" PRId64, activity, width,
                bar.c_str(), done, total);
}

void drawUntil(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock waiting(mutex);
  std::condition_variable_any never;
  while (!never.wait_for(waiting, stop, 250ms, [&] { return stop.stop_requested(); })) {
    const Lock lock;
    draw();
  }
}

}  // namespace

Progress::Progress() {
  if (isatty(STDERR_FILENO) == 0) return;
  timer_ = std::jthread(drawUntil);
  const Lock lock;
  Line& line = theLine();
  if (line.owners++ > 0) return;
  line.start = Clock::now();
  line.step = {};
}

Progress::~Progress() {
  if (!timer_.joinable()) return;
  const Lock lock;
  if (--theLine().owners == 0) wipe();
}

void Progress::report(const std::string& activity, int done, int total) {
  const Lock lock;
  setStep(activity.c_str(), done, total);
  draw();
}

void Progress::count(const char* noun, int64_t done, std::optional<int64_t> total) {
  const Lock lock;
  if (total) return setStep(noun, done, *total);
  auto& step = theLine().step;
  std::snprintf(step.data(), step.size(), "%s %" PRId64, noun, done);
}

Progress::Pause::Pause() {
  flockfile(stderr);
  wipe();
}

Progress::Pause::~Pause() { funlockfile(stderr); }

}  // namespace smalti
