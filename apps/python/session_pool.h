#pragma once

#include <smalti/session.h>
#include <sys/types.h>

#include <mutex>
#include <optional>

namespace smalti::python {

/// A model's sessions, of which each call borrows one. States belong to one session, so with them
/// the threads take turns. The GIL guards the pool, since a fork cannot leave that locked.
class SessionPool {
 public:
  explicit SessionPool(Model model) : model_(std::move(model)) {}

  /// It is made and destroyed with the GIL.
  class Loan {
   public:
    explicit Loan(SessionPool& pool);
    Loan(const Loan&) = delete;
    ~Loan();

    /// Call it without the GIL: it may wait for a turn, until `options` stop that.
    Session& open(const RunOptions& options);
    /// A session without states is then not lent again.
    void discard() { session_.reset(); }

   private:
    SessionPool& pool_;
    std::optional<Session> session_;
    std::unique_lock<std::timed_mutex> turn_;
  };

 private:
  Model model_;
  const bool hasStates_ = !model_.states().empty();
  std::vector<Session> idle_;

  std::optional<Session> withStates_;
  std::timed_mutex turn_;
  int borrowers_ = 0;  ///< Of that session, with those who wait for it
  pid_t process_ = 0;  ///< Where they are
};

}  // namespace smalti::python
