// The kernels' own threads. A decoding step is hundreds of products of a few microseconds each, which is less than it
// takes to wake one of XLA's threads; these stay awake between them.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "vectors.h"

namespace meshwright {

class Threads {
 public:
  // Never destroyed, as its threads outlive `main`.
  static Threads& shared() {
    static Threads* threads = new Threads;
    return *threads;
  }

  void start(int count) {
    for (; count_ < count; ++count_) std::thread([this] { help(); }).detach();
  }

  int count() const { return count_; }

  // Calls `task(0)` to `task(num_tasks - 1)`. The caller works too, so it never waits for a helper to wake. A task
  // that has tasks of its own does them itself.
  template <class Task>
  void run(Index num_tasks, const Task& task) {
    if (num_tasks < 2 || count_ == 1 || in_task_) {
      for (Index index = 0; index < num_tasks; ++index) task(index);
      return;
    }
    std::lock_guard<std::mutex> one_job(turn_);
    call_ = [](const void* erased, Index index) { (*static_cast<const Task*>(erased))(index); };
    task_ = &task;
    num_tasks_ = num_tasks;
    std::fegetenv(&rounding_);
    unfinished_ = num_tasks;
    unclaimed_ = num_tasks;
    if (num_asleep_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      alarm_.notify_all();
    }
    work(false);
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  static constexpr std::chrono::microseconds kAwake{300};

  void work(bool as_helper) {
    for (Index left; (left = unclaimed_--) > 0; --unfinished_) {
      // XLA flushes tiny numbers to zero. A result must not depend on which thread took the task.
      if (std::exchange(as_helper, false)) std::fesetenv(&rounding_);
      in_task_ = true;
      call_(task_, num_tasks_ - left);
      in_task_ = false;
    }
  }

  void help() {
    for (;;) {
      auto bedtime = std::chrono::steady_clock::now() + kAwake;
      while (unclaimed_ <= 0 && std::chrono::steady_clock::now() < bedtime) std::this_thread::yield();
      if (unclaimed_ <= 0) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++num_asleep_;
        alarm_.wait(lock, [this] { return unclaimed_ > 0; });
        --num_asleep_;
      }
      work(true);
    }
  }

  static inline thread_local bool in_task_ = false;
  int count_ = 1;
  std::mutex turn_, sleep_;
  std::condition_variable alarm_;
  void (*call_)(const void*, Index) = nullptr;
  const void* task_ = nullptr;
  Index num_tasks_ = 0;
  std::fenv_t rounding_;
  alignas(64) std::atomic<Index> unclaimed_{0};
  alignas(64) std::atomic<Index> unfinished_{0};
  std::atomic<int> num_asleep_{0};
};

template <class Task>
void in_parallel(Index num_tasks, const Task& task) {
  Threads::shared().run(num_tasks, task);
}

// Of nearly equal parts of `size`. The longer ones come first, so that the threads finish together.
constexpr Index start_of(Index part, Index num_parts, Index size) {
  return part * (size / num_parts) + std::min(part, size % num_parts);
}

// Calls `task(begin, end)` on parts of `size` that are `least` or more long, a few for each thread.
template <class Task>
void in_parts(Index size, Index least, const Task& task) {
  Index threads = Threads::shared().count();
  Index parts = std::clamp<Index>(size / std::max<Index>(least, 1), 1, 8 * threads);
  if (parts > threads) parts -= parts % threads;
  in_parallel(parts, [&](Index part) { task(start_of(part, parts, size), start_of(part + 1, parts, size)); });
}

}  // namespace meshwright
