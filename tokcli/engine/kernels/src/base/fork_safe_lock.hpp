// A lock that is never held at a fork. A data loader forks while other threads encode, and its child goes on encoding.
#pragma once

#include <mutex>
#include <unordered_set>

#if __has_include(<pthread.h>)
#include <pthread.h>
#endif

namespace tokcli {

// A fork takes all of these, in any order. So a thread that holds one must not take, make or destroy another, nor wait
// for Python's lock.
class ForkSafeLock : public std::mutex {
 public:
  ForkSafeLock() {
    const std::lock_guard locked(all_->guard);
    all_->locks.insert(this);
  }
  ~ForkSafeLock() {
    const std::lock_guard locked(all_->guard);
    all_->locks.erase(this);
  }

 private:
  struct Registry {
    Registry() {
#if __has_include(<pthread.h>)
      pthread_atfork(lock_all, unlock_all, unlock_all);
#endif
    }

    std::mutex guard;
    std::unordered_set<std::mutex*> locks;
  };

  static void lock_all() {
    all_->guard.lock();
    for (std::mutex* one : all_->locks) one->lock();
  }
  static void unlock_all() {
    for (std::mutex* one : all_->locks) one->unlock();
    all_->guard.unlock();
  }

  // It is never freed, since a tokenizer may outlive the static objects.
  static inline Registry* const all_ = new Registry;
};

}  // namespace tokcli
