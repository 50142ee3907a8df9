#include "session_pool.h"

#include <unistd.h>

namespace smalti::python {

SessionPool::Loan::Loan(SessionPool& pool) : pool_(pool) {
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

SessionPool::Loan::~Loan() {
  if (pool_.hasStates_) --pool_.borrowers_;
  if (session_) pool_.idle_.push_back(std::move(*session_));
}

Session& SessionPool::Loan::open(const RunOptions& options) {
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

}  // namespace smalti::python
