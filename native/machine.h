// What every plan of a back end shares: the kernels, the threads and the working memory.
#pragma once

#include <sys/mman.h>

#include <mutex>
#include <new>

#include "kernels.h"
#include "pool.h"

namespace truestep {

// Memory that grows on demand, on huge pages. Growing discards the contents.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { release(); }

  template <class T = float>
  T* get(size_t count) {
    if (count * sizeof(T) > bytes_) {
      release();
      const size_t bytes = (count * sizeof(T) / kHugePage + 1) * kHugePage;
      void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (data == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
      madvise(data, bytes, MADV_HUGEPAGE);
#endif
      data_ = data, bytes_ = bytes;
    }
    return static_cast<T*>(data_);
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;

  void release() {
    if (data_) munmap(data_, bytes_);
    data_ = nullptr, bytes_ = 0;
  }

  void* data_ = nullptr;
  size_t bytes_ = 0;
};

struct Machine {
  Machine(const Kernels& kernels, int threads) : kernels(kernels), pool(threads) {}

  const Kernels& kernels;
  Pool pool;
  std::mutex running;  // one plan at a time
  Scratch activations, packed, low_rank, partials, uncached_pages, logits, sampling;
  Scratch expert_rows, expert_inner, delta_rows;
};

}  // namespace truestep
