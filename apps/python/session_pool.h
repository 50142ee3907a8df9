#pragma once

#include <smalti/session.h>
#include <unistd.h>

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
    explicit Loan(SessionPool& pool) : pool_(pool) {
      if (pool.hasStates_) {
        const pid_t process = getpid();
        if (pool.borrowers_ > 0 && pool.process_ != process) {
          throw Error(ErrorKind::Unsupported,
                      "another thread was running this session when the process was forked; "
                      "use with_new_states()");
        }
        pool.process_ = process;
        ++pool.borrowers_;
      } else if (!pool.idle_.empty()) {
        session_ = std::move(pool.idle_.back());
        pool.idle_.pop_back();
      }
    }
    Loan(const Loan&) = delete;
    ~Loan() {
      if (pool_.hasStates_) --pool_.borrowers_;
      if (session_) pool_.idle_.push_back(std::move(*session_));
    }

    /// Call it without the GIL: it may wait for a turn, until `options` stop that.
    Session& open(const RunOptions& options) {
      if (pool_.hasStates_) {
        turn_ = {pool_.turn_, std::try_to_lock};
        while (!turn_ && !turn_.try_lock_for(std::chrono::milliseconds(50))) {
          if (options.shouldStop()) throw Error(ErrorKind::Stopped, "stopped before its turn");
        }
      }
      std::optional<Session>& session = pool_.hasStates_ ? pool_.withStates_ : session_;
      if (!session) session.emplace(pool_.model_);
      return *session;
    }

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
