#pragma once

#include "kernels/tile.h"

namespace truestep::TRUESTEP_ISA {

constexpr int kSpanPages = kSpan / kLanes;

// Codes from -127 to 127. A token's scales multiply its score and its weight, outside the tiles.
struct Int8 : ExactProducts {
  using Element = int8_t;
  static TRUESTEP_INLINE Vec read(const int8_t* panel, int k, int lane) {
    return __builtin_convertvector(load_bytes(panel + k * kLanes + lane), Vec);
  }
  // Adding 1.5 * 2^23 rounds to an integer, which is left in the low bits.
  static TRUESTEP_INLINE void write(int8_t* to, Vec x) {
    store_bytes(to, (Ints)((Bits)(x + 0x1.8p23f) << 24) >> 24);
  }

  // Never zero, and NaN if any element is not finite, so that the fault is not rounded away.
  static float scale(const float* x, int count) {
    Lanes peaks, faults;
    for_lanes(count, [&](int part, int i) {
      const Vec some = load_up_to(x + i, count - i);
      peaks.parts[part] = max(max(some, -some), peaks.parts[part]);
      faults.parts[part] += some - some;
    });
    return max(peaks.largest() / 127, 0x1p-60f) + faults.sum();
  }
};

template <class F>
constexpr bool kScaled = sizeof(typename F::Element) == 1;

template <class Run>
TRUESTEP_INLINE void with_cache_type(CacheType type, Run run) {
  if (type == CacheType::kInt8) return run(Int8{});
  type == CacheType::kFloat16 ? run(Float16{}) : run(Float32{});
}

inline void write_cache(const Pages& pages, int position, const float* key, const float* value,
                        int head_dim) {
  with_cache_type(pages.type, [&]<class F>(F) {
    using Element = typename F::Element;
    const int page = position / kLanes, token = position % kLanes;
    auto* keys = reinterpret_cast<Element*>(pages.keys(page)) + token;
    auto* values = reinterpret_cast<Element*>(pages.values(page)) + token * kLanes;
    float key_scale = 1, value_scale = 1;
    if constexpr (kScaled<F>) {
      key_scale = pages.scales(pages.keys(page))[token] = F::scale(key, head_dim);
      value_scale = pages.scales(pages.values(page))[token] = F::scale(value, head_dim);
    }
    const auto scaled = [&](const float* x, int i, float scale) {
      const Vec some = load_up_to(x + i, head_dim - i);
      return kScaled<F> ? some / scale : some;
    };
    for_lanes(head_dim, [&](int part, int i) {
      Element rounded[kWidth];
      F::write(rounded, scaled(key, i, key_scale));
      for (int lane = 0; lane < kWidth; ++lane) keys[(i + lane) * kLanes] = rounded[lane];
      F::write(values + i / kLanes * kLanes * kLanes + part * kWidth, scaled(value, i, value_scale));
    });
  });
}

// One span of one tile. Positions count from the span's start, and `scores` is [page][height][16]. Only the
// two products are compiled for each cache type and height, as their instances are most of the build.
struct SpanAttention {
  const QueryTile& tile;
  const int height, first_page, chunks;
  float* const partials;
  int begin[kTileRows], end[kTileRows];
  alignas(64) float scores[kSpanPages * kTileRows * kLanes];

  SpanAttention(const QueryTile& tile, int span, float* partials)
      : tile(tile),
        height(tile.count),
        first_page(span * kSpanPages),
        chunks(ceil_div(tile.head_dim, kLanes)),
        partials(partials) {
    for (int q = 0; q < height; ++q) {
      begin[q] = min(max(tile.begin[q] - span * kSpan, 0), kSpan);
      end[q] = min(max(tile.end[q] - span * kSpan, 0), kSpan);
    }
  }

  float* partial(int q) { return partials + q * partial_floats(tile.head_dim); }
  float* score(int q, int position) {
    return scores + (position / kLanes * height + q) * kLanes + position % kLanes;
  }

  template <class F>
  void run() {
    std::memset(partials, 0, height * partial_floats(tile.head_dim) * sizeof(float));
    with_height(height, [&]<int Height>() TRUESTEP_INLINED { score_keys<F, Height>(); });
    if constexpr (kScaled<F>) apply_scales(&Pages::keys);
    for (int q = 0; q < height; ++q) soften(q);
    if constexpr (kScaled<F>) apply_scales(&Pages::values);
    // A query must never touch a value that it cannot see: zero times a stale NaN is NaN. So the
    // positions that all see go through the tile, and the ragged ends one query at a time.
    const int shared_begin = begin[height - 1], shared_end = max(end[0], shared_begin);
    for (int q = 0; q < height; ++q) add_values<F, 1>(q, begin[q], min(shared_begin, end[q]));
    with_height(height,
                [&]<int Height>() TRUESTEP_INLINED { add_values<F, Height>(0, shared_begin, shared_end); });
    for (int q = 0; q < height; ++q) add_values<F, 1>(q, shared_end, end[q]);
  }

  template <class F, int Height>
  void score_keys() {
    using Element = typename F::Element;
    alignas(64) float queries[Height * kMaxHeadDim];
    _Pragma("GCC unroll 1") for (int q = 0; q < Height; ++q) {
      pack_row(tile.query[q], tile.head_dim, tile.scale, queries + q * kLanes, Height * kLanes);
    }
    const int first = begin[0] / kLanes, last = ceil_div(end[Height - 1], kLanes);
    const int last_page = (tile.end[Height - 1] - 1) / kLanes;
    for_panels<panels_for(Height)>(first, last, [&]<int Panels>(int page) {
      const Element* keys[Panels];
      ptrdiff_t to_next[Panels];  // the bytes to the keys that take each panel's place
      for (int p = 0; p < Panels; ++p) {
        const std::byte* own = tile.pages.keys(first_page + page + p);
        keys[p] = reinterpret_cast<const Element*>(own);
        to_next[p] = tile.pages.keys(min(first_page + page + p + Panels, last_page)) - own;
      }
      Tile<Height, Panels> products;
      products.clear();
      // A page's values lie right after its keys. Unless this is inlined, GCC drops it for having no effect.
      const auto fetch = [&](const Element** at) TRUESTEP_INLINED {
        TRUESTEP_UNROLL for (int p = 0; p < Panels; ++p) {
          prefetch(at[p] + chunks * kLanes * kLanes);
          prefetch(reinterpret_cast<const std::byte*>(at[p]) + to_next[p]);
        }
      };
      // A prompt's tall tiles follow each other over the same pages, and find them in the cache.
      products.template add_chunks<F, Height >= kTileRows - 1 ? kLanes : 2>(queries, keys, chunks, fetch);
      float* const to = score(0, page * kLanes);
      products.each(
          [&](Vec& sum, int q, int i) { store(to + (i / kLanes * Height + q) * kLanes + i % kLanes, sum); });
    });
  }

  // Stale scales spoil only the places of tokens that a query does not see.
  void apply_scales(std::byte* (Pages::*half)(int) const) {
    for (int page = begin[0] / kLanes; page * kLanes < end[height - 1]; ++page) {
      const float* scales = tile.pages.scales((tile.pages.*half)(first_page + page));
      float* const to = score(0, page * kLanes);
      for_lanes(height * kLanes,
                [&](int part, int i) { store(to + i, load(to + i) * load(scales + part * kWidth)); });
    }
  }

  // Turns a query's scores into weights, relative to its largest score in this span.
  void soften(int q) {
    if (begin[q] >= end[q]) return;
    const int first = begin[q] / kLanes * kLanes, last = round_up(end[q], kLanes);
    float* const from = score(q, first);
    const ptrdiff_t rows = height;
    const auto at = [&](int part, int i) { return from + (i - part * kWidth) * rows + part * kWidth; };
    if (const float cap = tile.softcap) {
      for_lanes(last - first,
                [&](int part, int i) { store(at(part, i), soft_capped(load(at(part, i)), cap)); });
    }
    if (const float* bias = tile.bias[q]) {
      for (int i = begin[q]; i < end[q]; ++i) *score(q, i) += bias[first_page * kLanes + i];
    }
    for (int i = first; i < begin[q]; ++i) *score(q, i) = -kInfinity;
    for (int i = end[q]; i < last; ++i) *score(q, i) = -kInfinity;
    Lanes peaks(-kInfinity), sums;
    for_lanes(last - first,
              [&](int part, int i) { peaks.parts[part] = max(load(at(part, i)), peaks.parts[part]); });
    const float peak = peaks.largest();
    for_lanes(last - first, [&](int part, int i) {
      const Vec weights = exp(load(at(part, i)) - peak);
      store(at(part, i), weights);
      sums.parts[part] += weights;
    });
    partial(q)[chunks * kLanes] = peak;
    partial(q)[chunks * kLanes + 1] = sums.sum();
  }

  template <class F, int Count>
  void add_values(int first_query, int from, int to) {
    using Element = typename F::Element;
    if (from >= to) return;
    for_panels<panels_for(Count)>(0, chunks, [&]<int Panels>(int chunk) {
      float* const out = partial(first_query) + chunk * kLanes;
      const int stride = partial_floats(tile.head_dim);
      Tile<Count, Panels> sums;
      sums.each([&](Vec& sum, int q, int i) { sum = load(out + q * stride + i); });
      for (int page = from / kLanes; page * kLanes < to; ++page) {
        const auto* base = reinterpret_cast<const Element*>(tile.pages.values(first_page + page));
        const Element* values[Panels];
        for (int p = 0; p < Panels; ++p) values[p] = base + (chunk + p) * kLanes * kLanes;
        const float* weights = score(first_query, page * kLanes);
        const int last = min(to - page * kLanes, kLanes);
        _Pragma("GCC unroll 1") for (int k = max(from - page * kLanes, 0); k < last; ++k) {
          sums.template add<F>(weights, values, k);
        }
      }
      sums.each([&](Vec& sum, int q, int i) { store(out + q * stride + i, sum); });
    });
  }
};

inline void attend(const QueryTile& tile, int span, float* partials) {
  with_cache_type(tile.pages.type, [&]<class F>(F) { SpanAttention(tile, span, partials).run<F>(); });
}

// `totals` starts as zeros. A sum of zero marks a query that has seen nothing yet.
inline void merge(const QueryTile& tile, const float* partials, float* totals) {
  const int floats = partial_floats(tile.head_dim), peak = floats - kLanes, sum = peak + 1;
  for (int q = 0; q < tile.count; ++q, partials += floats, totals += floats) {
    if (partials[sum] == 0) continue;
    if (totals[sum] == 0) {
      std::memcpy(totals, partials, floats * sizeof(float));
      continue;
    }
    const float higher = max(totals[peak], partials[peak]);
    const Vec old_scale = exp(splat(totals[peak] - higher)), new_scale = exp(splat(partials[peak] - higher));
    for (int i = 0; i < floats; i += kWidth) {
      store(totals + i, fma(load(partials + i), new_scale, load(totals + i) * old_scale));
    }
    totals[peak] = higher;
  }
}

inline void finish(const QueryTile& tile, const float* totals) {
  const int floats = partial_floats(tile.head_dim);
  for (int q = 0; q < tile.count; ++q, totals += floats) {
    const float inverse = 1 / totals[floats - kLanes + 1];
    for (int i = 0; i < tile.head_dim; i += kWidth) {
      store_up_to(tile.out[q] + i, tile.head_dim - i, load(totals + i) * inverse);
    }
  }
}

}  // namespace truestep::TRUESTEP_ISA
