// A persistent thread pool. The caller works too, and waits for finished tasks, not for threads: a worker
// that the system has put aside delays nothing unless it holds a task.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace truestep {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool() { stop(); }

  int threads() const { return static_cast<int>(shares_.size()); }

  // Ends the workers. The caller alone then runs all tasks.
  void stop();

  // Calls task(index, thread) for each index below count. A thread takes consecutive indices while its
  // own share lasts, which keeps its reads sequential.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1) return task(0, 0);
    task_ = &task;
    call_ = [](const void* task, int index, int thread) { (*static_cast<const Task*>(task))(index, thread); };
    dispatch(count);
  }

  // For a running task: the index that its thread will probably take next, or -1.
  int upcoming(int thread) const {
    const uint64_t range = shares_[thread].range.load(std::memory_order_relaxed);
    return static_cast<uint32_t>(range) < range >> 32 ? static_cast<int>(range) : -1;
  }

  // Until they have tasks, workers prefetch their shares of this memory, so that the bus is not idle while
  // the caller works alone. It is only a hint: the memory need not stay mapped.
  void read_ahead(const std::byte* begin, size_t bytes) {
    ahead_share_.store(bytes / threads(), std::memory_order_relaxed);
    ahead_.store(reinterpret_cast<uintptr_t>(begin), std::memory_order_release);
  }

 private:
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};  // the next index in the low half, and the end in the high half
  };

  void dispatch(int count);
  void work(int thread);
  void serve(int thread);

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint64_t> round_{0};
  std::atomic<uintptr_t> ahead_{0};
  std::atomic<size_t> ahead_share_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace truestep
