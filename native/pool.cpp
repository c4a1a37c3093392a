#include "pool.h"

#include <cfenv>
#include <chrono>

namespace truestep {
namespace {

// Long enough to span the gaps within a step, and short enough to free the core between steps.
constexpr std::chrono::microseconds kSpin{100};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool spin_until(Condition ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 32; ++i) {
      if (ready()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

Pool::Pool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
  workers_.clear();
}

void Pool::dispatch(int count) {
  unfinished_ = count;
  const uint64_t parts = shares_.size();
  for (uint64_t i = 0; i < parts; ++i) {
    shares_[i].range.store(count * i / parts | count * (i + 1) / parts << 32, std::memory_order_release);
  }
  ++round_;
  if (sleepers_) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
    std::this_thread::yield();
  }
}

void Pool::work(int thread) {
  int finished = 0;
  for (int i = 0; i < threads(); ++i) {
    std::atomic<uint64_t>& range = shares_[(thread + i) % threads()].range;
    for (uint64_t seen = range.load(); static_cast<uint32_t>(seen) < seen >> 32; seen = range.load()) {
      // Others' tasks are taken from the far end, away from where their owner reads ahead.
      const uint64_t rest = i == 0 ? seen + 1 : seen - (uint64_t{1} << 32);
      if (!range.compare_exchange_weak(seen, rest)) continue;
      // The round cannot end while this task is uncounted, so task_ is current.
      call_(task_, static_cast<int>(i == 0 ? static_cast<uint32_t>(seen) : rest >> 32), thread);
      ++finished;
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int thread) {
  std::fesetenv(FE_DFL_ENV);  // threads inherit flush-to-zero, which some libraries turn on
  uintptr_t ahead = 0, next = 0, end = 0;
  for (uint64_t seen = 0; !stopping_;) {
    const auto called = [&] { return round_ != seen || stopping_; };
    const auto read_until_called = [&] {
      while (!called()) {
        if (const uintptr_t latest = ahead_; latest != ahead) {
          const size_t share = ahead_share_;
          ahead = latest, next = ahead + thread * share, end = next + share;
        }
        if (next >= end) return false;
        for (int line = 0; line < 16; ++line, next += 64)
          __builtin_prefetch(reinterpret_cast<void*>(next), 0, 2);
      }
      return true;
    };
    if (!spin_until(read_until_called)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, called);
      --sleepers_;
    }
    seen = round_;
    work(thread);
  }
}

}  // namespace truestep
