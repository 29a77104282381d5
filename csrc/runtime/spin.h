// Waiting for another thread or process, when the wait is mostly short.
#pragma once

#include <chrono>
#include <thread>

namespace warmline {

// Long enough to span Python's work between two steps.
constexpr auto kSpinTime = std::chrono::milliseconds(1);

// Returns whether `ready` came true within so many pause instructions.
template <class Ready>
bool spin(int pauses, const Ready& ready) {
  for (int i = 0; i < pauses; i++) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  return false;
}

// Waits without sleeping, and returns false if `ready` did not come true in kSpinTime.
template <class Ready>
bool spin_until(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    if (spin(1024, ready)) return true;
    std::this_thread::yield();  // the thread that we wait for may need this core
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

template <class Ready>
void wait_until(const Ready& ready) {
  while (!spin_until(ready)) std::this_thread::sleep_for(std::chrono::microseconds(20));
}

}  // namespace warmline
