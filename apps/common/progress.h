#pragma once

#include <optional>
#include <string>
#include <thread>

namespace smalti {

/// While one lives, a line on the standard error shows that work goes on: the seconds so far, and a
/// bar if the engine reports steps. It appears after a second, and only on a terminal. Those that
/// live at once share the line.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  ~Progress();

  /// For Options::onProgress.
  static void report(const std::string& activity, int done, int total);
  /// For many quick steps, whose number may not be known. The timer draws it.
  static void count(const char* noun, int64_t done, std::optional<int64_t> total);

  /// Wipes the line and keeps it away, while something else is printed.
  class Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    ~Pause();
  };

 private:
  std::jthread timer_;
};

}  // namespace smalti
