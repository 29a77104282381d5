#include "runtime/pool.h"

#include <stdexcept>

#include "runtime/spin.h"

#ifdef __linux__
#include <pthread.h>
#endif

namespace warmline {

// Some microseconds: about what the last task of a well balanced decoding job has left to run.
constexpr int kPausesBeforeStealingWidely = 256;

Pool::Pool(int threads)
    : shares_(threads > 0 ? threads : throw std::invalid_argument("no threads")) {
  try {
    for (int thread = 1; thread < threads; thread++)
      workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    jobs_started_++;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

bool Pool::pin(int thread, const std::vector<int>& processors) {
  if (thread < 1 || thread >= size()) throw std::invalid_argument("there is no such worker");
#ifdef __linux__
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int processor : processors) CPU_SET(processor, &set);
  return pthread_setaffinity_np(workers_[thread - 1].native_handle(), sizeof set, &set) == 0;
#else
  return false;
#endif
}

void Pool::run_observed(int count) {
  const auto started = std::chrono::steady_clock::now();
  for (int index = 0; index < count; index++) call_(job_, index, 0);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
  if (count) observer(count, taken.count());
}

void Pool::run_job(int count) {
  if (observer) return run_observed(count);
  unfinished_.store(count, std::memory_order_relaxed);
  for (uint64_t thread = 0, threads = size(); thread < threads; thread++) {
    const uint64_t first = count * thread / threads, end = count * (thread + 1) / threads;
    if (first < end) shares_[thread].range.store(end << 32 | first, std::memory_order_release);
  }
  jobs_started_++;
  if (sleepers_) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0, /*on_all_shares=*/true);
  wait_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
}

void Pool::work(int thread, bool on_all_shares) {
  int finished = 0;
  for (int distance = 0; distance < size(); distance += on_all_shares || !distance ? 1 : distance) {
    std::atomic<uint64_t>& range = shares_[(thread + distance) % size()].range;
    const bool own = distance == 0;
    uint64_t seen = range.load(std::memory_order_relaxed);
    while (uint32_t(seen) < seen >> 32) {
      const uint64_t rest = own ? seen + 1 : seen - (uint64_t(1) << 32);
      if (!range.compare_exchange_weak(seen, rest, std::memory_order_acquire)) continue;
      call_(job_, own ? uint32_t(seen) : rest >> 32, thread);
      finished++;
      seen = rest;
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int thread) {
  for (uint64_t served = 0;;) {
    const auto has_job = [&] { return jobs_started_ != served; };
    if (!spin_until(has_job)) {
      std::unique_lock lock(mutex_);
      sleepers_++;
      wake_.wait(lock, has_job);
      sleepers_--;
    }
    served = jobs_started_;
    if (stopping_) return;
    work(thread, /*on_all_shares=*/false);
    if (size() > 3 && !spin(kPausesBeforeStealingWidely, has_job) &&
        unfinished_.load(std::memory_order_relaxed))
      work(thread, /*on_all_shares=*/true);
  }
}

}  // namespace warmline
