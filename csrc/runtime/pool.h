// A persistent work-stealing thread pool, for parallel loops.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace warmline {

// Each thread starts on a contiguous share of the tasks, which keeps its reads sequential, and then
// takes from the ends of the others' shares. A job ends when its tasks do, not when every thread
// has arrived, so a thread that is asleep or has lost its core holds nobody up.
//
// If all n threads looked at all shares, each job would end in n * n cache misses. So a worker
// looks at log n of them, and at the rest only if the job goes on. The caller looks at them all.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int size() const { return int(shares_.size()); }

  // Calls task(index, thread) for each index below `count`. The caller is thread 0.
  // One job at a time; tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1 && !observer) return task(0, 0);
    job_ = &task;
    call_ = [](const void* job, int index, int thread) {
      (*static_cast<const Task*>(job))(index, thread);
    };
    run_job(count);
  }

  // Keeps a worker (a thread from 1 on) to these processors. False if the system declines.
  bool pin(int thread, const std::vector<int>& processors);

  // While it is set, the caller runs each job alone and reports it here. That shows how the work
  // would be cut for more threads than the machine has.
  std::function<void(int tasks, double seconds)> observer;

 private:
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // the next task in the low half, the end in the high half
  };

  void run_job(int count);
  void run_observed(int count);
  void work(int thread, bool on_all_shares);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  // Read only while holding a task, when they can't change.
  const void* job_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(128) std::atomic<uint64_t> jobs_started_{0};
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace warmline
