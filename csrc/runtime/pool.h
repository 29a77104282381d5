// A persistent work-stealing thread pool, for parallel loops.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace warmline {

// Each thread starts on a contiguous share of the tasks, which keeps its reads sequential, and then
// takes from the ends of the others' shares. A job ends when its tasks do, not when every thread
// has arrived, so a thread that is asleep or has lost its core holds nobody up.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int size() const { return int(shares_.size()); }

  // Calls task(index, thread) for each index below `count`. The caller is thread 0.
  // One job at a time; tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1) return task(0, 0);
    job_ = &task;
    call_ = [](const void* job, int index, int thread) {
      (*static_cast<const Task*>(job))(index, thread);
    };
    run_job(count);
  }

 private:
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // the next task in the low half, the end in the high half
  };

  void run_job(int count);
  void work(int thread);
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
