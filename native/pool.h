// A persistent thread pool. The caller works too, and waits for finished tasks, not for threads: a worker
// that the system has put aside delays nothing unless it holds a task.
//
// A round costs the caller one write, whatever the number of threads. Each thread works out its own share,
// looks for more in its own team first, and reports to that team's counter.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

#include "placement.h"

namespace truestep {

// Cores that share a last-level cache.
struct Domain {
  int threads;
  int node = 0;
  std::vector<int> cpus = {};  // to keep the threads on; none leaves them free
};

class Pool {
 public:
  explicit Pool(std::vector<Domain> domains);
  ~Pool() { stop(); }

  int threads() const { return static_cast<int>(shares_.size()); }
  bool spans_nodes() const { return domains_.front().node != domains_.back().node; }
  uint32_t rounds() const { return round_.load(std::memory_order_relaxed) >> 32; }

  // Ends the workers. The caller alone then runs all tasks.
  void stop();

  // Calls task(index, thread) for each index below count. A thread takes consecutive indices while its
  // own share lasts, which keeps its reads sequential. A single task is a plain call, which may run others.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 0) return;
    if (count == 1) return task(0, 0);
    task_ = &task;
    call_ = [](const void* task, int index, int thread) { (*static_cast<const Task*>(task))(index, thread); };
    dispatch(count);
  }

  // For a running task: the index that its thread will probably take next, or -1.
  int upcoming(int thread) const;

  // The memory node of the thread whose share has this task.
  int node_of(int index, int count) const;

  // Until they have tasks, workers prefetch the start of their shares of some equally long runs of memory, so
  // that the bus is not idle while the caller works alone. It is only a hint: the memory need not stay
  // mapped.
  void read_ahead(std::span<const std::span<const std::byte>> runs);

  // Keeps the calling thread, which is thread 0, in its domain while the result lives.
  Pinned pin_caller() const { return Pinned(domains_.front().cpus); }

 private:
  struct alignas(64) Share {
    std::atomic<uint64_t> taken{0};  // the round's number in the high half, and the tasks taken in the low
    int team;
  };

  // A few threads of one domain.
  struct alignas(64) Team {
    int first, last;
    const Domain* domain;
    std::atomic<int> finished{0};
    std::atomic<uint32_t> drained{0};  // the last round that was seen to have no task left here
  };

  int first_task(int thread, uint64_t round) const {
    return (uint64_t{static_cast<uint32_t>(round)} * thread + threads() - 1) / threads();
  }
  int next_task(int owner, uint64_t taken, uint64_t round) const;
  int take(int owner, uint64_t round);
  void drain(Team& team, int thread, uint64_t round);
  void work(int thread, uint64_t round, bool on_any_node);
  void dispatch(int count);
  void serve(int thread);

  const std::vector<Domain> domains_;  // in order of node
  std::vector<Share> shares_;
  std::vector<Team> teams_;
  std::vector<std::thread> workers_;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint64_t> round_{0};  // its number in the high half, and its tasks in the low
  const void* task_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  std::atomic<bool> stopping_{false};
  struct {
    std::atomic<int> version{0}, runs{1};
    std::atomic<size_t> bytes{0};
    std::array<std::atomic<uintptr_t>, 16> begins{};
  } ahead_;
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<int> alarms_{0};  // 32 bits, so that waiting on it is a futex
};

}  // namespace truestep
