// A lock that is never held at a fork. A data loader forks while other threads encode, and its child goes on encoding.
#pragma once

#include <mutex>

#if __has_include(<pthread.h>)
#include <pthread.h>
#endif

namespace tokcli {

// All of them are one mutex, so hold it only briefly, and never while waiting for Python's lock.
class ForkSafeLock {
 public:
  static void lock() { mutex().lock(); }
  static void unlock() { mutex().unlock(); }

 private:
  static std::mutex& mutex() {
    static std::mutex shared;
#if __has_include(<pthread.h>)
    [[maybe_unused]] static const int registered = pthread_atfork(lock, unlock, unlock);
#endif
    return shared;
  }
};

}  // namespace tokcli
