// Where threads run and where memory lies. These are hints: they do nothing where the system refuses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#if defined(__linux__)
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace truestep {

#if defined(__linux__)

// Keeps the calling thread on some CPUs, if any are given, while it lives.
class Pinned {
 public:
  explicit Pinned(std::span<const int> cpus) {
    if (cpus.empty() || sched_getaffinity(0, sizeof former_, &former_) != 0) return;
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int cpu : cpus) CPU_SET(cpu, &set);
    pinned_ = sched_setaffinity(0, sizeof set, &set) == 0;
  }
  Pinned(const Pinned&) = delete;
  ~Pinned() {
    if (pinned_) sched_setaffinity(0, sizeof former_, &former_);
  }

 private:
  cpu_set_t former_;
  bool pinned_ = false;
};

// Moves the pages that begin in this memory. Unlike a policy, this does not split the mapping.
inline void move_to_node(const std::byte* begin, size_t bytes, int node) {
  constexpr int kMoveOwnPages = 2;  // MPOL_MF_MOVE
  const uintptr_t page = sysconf(_SC_PAGESIZE), first = reinterpret_cast<uintptr_t>(begin);
  std::vector<uintptr_t> pages;
  for (uintptr_t at = (first + page - 1) / page * page; at < first + bytes; at += page) pages.push_back(at);
  std::vector<int> nodes(pages.size(), node), status(pages.size());
  syscall(SYS_move_pages, 0, pages.size(), pages.data(), nodes.data(), status.data(), kMoveOwnPages);
}

#else

struct Pinned {
  explicit Pinned(std::span<const int>) {}
};

inline void move_to_node(const std::byte*, size_t, int) {}

#endif

}  // namespace truestep
