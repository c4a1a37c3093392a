// What every plan of a back end shares: the kernels, the threads and the working memory.
#pragma once

#include <sys/mman.h>

#include <mutex>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>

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

  // With a stride that is odd in cache lines, so that rows do not share cache sets.
  Rows rows(int count, int width) {
    const int stride = round_up(width, kStrip) + kLanes;
    return {get(size_t(count) * stride), stride, count, width};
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

// What the tasks of one round of products read.
struct ProductCount {
  int tasks = 0;
  size_t weight_bytes = 0, weights_read = 0, inputs_read = 0;
};

struct Machine {
  Machine(const Tier& tier, std::vector<Domain> domains)
      : kernels(tier.kernels), quantized(tier.quantized), rounded(tier.rounded), pool(std::move(domains)) {}

  const WeightFormat* format(std::string_view name) const {
    if (rounded && rounded->name == name) return rounded;
    for (const WeightFormat* format : {kernels.formats, quantized}) {
      for (; format->name; ++format) {
        if (format->name == name) return format;
      }
    }
    throw std::invalid_argument("no kernel reads the format " + std::string(name));
  }

  const Kernels& kernels;
  const WeightFormat *quantized, *rounded;
  Pool pool;
  std::mutex running;                               // one plan at a time
  std::optional<std::vector<ProductCount>> census;  // kept only on request
  Scratch activations, packed, task_memory, normalized, unactivated, low_rank, uncached_pages, logits;
  Scratch expert_rows, expert_hidden, expert_inner, delta_rows;
};

}  // namespace truestep
