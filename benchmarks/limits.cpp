// This machine's memory bandwidth and arithmetic rates, to set other figures against:
//   c++ -O3 -march=native -std=c++20 -pthread -Inative benchmarks/limits.cpp -o build/limits && build/limits
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

#define TRUESTEP_ISA widest
#if defined(__AVX512VNNI__)
#include "simd/avx512.h"
#elif defined(__AVX512BW__)
#include "simd/avx512bw.h"
#elif defined(__AVXVNNI__)
#include "simd/avxvnni.h"
#elif defined(__AVX2__)
#include "simd/avx2.h"
#else
#include "simd/neon.h"
#endif
using namespace truestep::widest;

const int kThreads = std::thread::hardware_concurrency();
volatile int sink;

// The median rate, in billions a second, at which all threads do `amount` each.
template <class Work>
double rate(double amount, Work work) {
  std::vector<double> rates;
  for (int round = 0; round < 15; ++round) {
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> threads;
      for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(work, thread);
    }
    rates.push_back(amount * kThreads /
                    std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

template <int Streams>
double read_rate(const Ints* memory, size_t vectors) {
  const size_t length = vectors / kThreads / Streams;
  return rate(length * Streams * sizeof(Ints), [=](int thread) {
    Ints sums[Streams] = {};
    for (size_t i = 0; i < length; ++i) {
      for (int stream = 0; stream < Streams; ++stream)
        sums[stream] ^= memory[(thread * Streams + stream) * length + i];
    }
    for (Ints sum : sums) sink = sum[sink % kWidth];
  });
}

template <class Sum, class Step>
double arithmetic_rate(int operations, Step step) {
  constexpr int kSteps = 5'000'000, kChains = 12;
  return rate(double(kSteps) * kChains * operations, [=](int) {
    Sum sums[kChains];
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = Sum{} + short(sink + chain);
    for (int i = 0; i < kSteps; ++i) {
      for (Sum& sum : sums) sum = step(sum);
    }
    for (Sum sum : sums) sink = sum[0] == 1;
  });
}

int main() {
  constexpr size_t kBytes = size_t{1} << 30, kVectors = kBytes / sizeof(Ints);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, kBytes, MADV_HUGEPAGE);
  std::memset(memory, 0, kBytes);
  const Ints* data = static_cast<Ints*>(memory);
  std::printf("memory reads  %6.1f GB/s\n",
              std::max(read_rate<1>(data, kVectors), read_rate<4>(data, kVectors)));
  const Vec x = Vec{} + float(sink);
  std::printf("float32 FMA   %6.1f GOP/s\n",
              arithmetic_rate<Vec>(2 * kWidth, [=](Vec sum) { return fma(x, x, sum); }));
#ifdef __AVX512BF16__
  std::printf("bfloat16      %6.1f GOP/s\n", arithmetic_rate<Vec>(4 * kWidth, [=](Vec sum) {
                return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x);
              }));
#endif
  const int8_t inputs[16] = {int8_t(sink), 0, 0, 0, int8_t(sink)};
  std::printf("int8 products %6.1f GOP/s\n", arithmetic_rate<Ints>(16 * kWidth, [=](Ints sum) {
                const auto both = [&](Ints start) {
                  return dot(dot(start, (Bits)sum, inputs, 0), (Bits)sum, inputs, 1);
                };
                return kWideSums ? both(sum) : sum + widen(both(Ints{}));
              }));
  std::printf("int4 products %6.1f GOP/s\n",
              arithmetic_rate<Ints>(8 * kWidth, [=](Ints sum) { return dot(sum, (Bits)sum, inputs, 0); }));
}
