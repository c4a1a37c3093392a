#include <algorithm>

#include "ops.h"
#include "scalar_math.h"

namespace truestep {
namespace {

// Where each (segment, kv head) keeps its keys and values.
std::vector<Pages> locate_pages(Machine& machine, const AttentionShape& shape, const CacheLayer& cache,
                                std::span<const Segment> segments, std::span<const int32_t> blocks) {
  const size_t page_bytes = truestep::page_bytes(cache.type, shape.head_dim);
  std::vector<Pages> located;
  if (!cache.base) {
    size_t pages = 0;
    for (const Segment& segment : segments) pages += ceil_div(segment.rows, kLanes) * shape.kv_heads;
    std::byte* next = machine.uncached_pages.get<std::byte>(pages * page_bytes);
    for (const Segment& segment : segments) {
      for (int head = 0; head < shape.kv_heads; ++head, next += ceil_div(segment.rows, kLanes) * page_bytes) {
        located.push_back({next, nullptr, 0, page_bytes, 1, cache.type});
      }
    }
    return located;
  }
  require(all_below(blocks, cache.blocks), "a block is outside the cache");
  for (const Segment& segment : segments) {
    const size_t needed = ceil_div(segment.position + segment.rows, cache.block_pages * kLanes);
    require(segment.table + needed <= blocks.size(), "a block table is too short");
    for (int head = 0; head < shape.kv_heads; ++head) {
      located.push_back({cache.base + head * cache.block_pages * page_bytes, &blocks[segment.table],
                         cache.block_bytes, page_bytes, cache.block_pages, cache.type});
    }
  }
  return located;
}

// Some positions of a segment, or some queries of an entry of locate_pages.
struct Run {
  int owner, first, count;
};

int first_span(const QueryTile& tile) { return tile.begin[0] / kSpan; }
int last_span(const QueryTile& tile) { return ceil_div(tile.end[tile.count - 1], kSpan); }

void finish(Machine& machine, const QueryTile& tile, float* totals) {
  const int floats = partial_floats(tile.head_dim);
  for (int q = 0; q < tile.count && tile.sink[q]; ++q) {
    float *peak = totals + (q + 1) * floats - kLanes, *sum = peak + 1;
    *sum += exact::exp(double(*tile.sink[q]) - *peak);
  }
  machine.kernels.finish(tile, totals);
}

// Each task takes a tile through all its spans.
template <class TileAt>
void attend_by_tile(Machine& machine, int tiles, size_t floats, TileAt tile_at) {
  float* scratch = machine.task_memory.get(2 * floats * machine.pool.threads());
  machine.pool.run(tiles, [&](int index, int thread) {
    const QueryTile tile = tile_at(index);
    float *totals = scratch + 2 * floats * thread, *partials = totals + floats;
    std::fill_n(totals, floats, 0.0f);
    for (int span = first_span(tile); span < last_span(tile); ++span) {
      machine.kernels.attend(tile, span, partials);
      machine.kernels.merge(tile, partials, totals);
    }
    finish(machine, tile, totals);
  });
}

// With too few tiles to share out evenly, each span is a task, and whichever finishes a tile's last merges
// them all. The merges, and so the bits, are the same.
template <class TileAt>
void attend_by_span(Machine& machine, int tiles, size_t floats, TileAt tile_at) {
  std::vector<std::pair<int, int>> spans;
  std::vector<int> starts;
  for (int index = 0; index < tiles; ++index) {
    const QueryTile tile = tile_at(index);
    starts.push_back(spans.size());
    for (int span = first_span(tile); span < last_span(tile); ++span) spans.emplace_back(index, span);
  }
  starts.push_back(spans.size());
  std::vector<std::atomic<int>> finished(tiles);
  float* partials = machine.task_memory.get(floats * spans.size());
  machine.pool.run(spans.size(), [&](int task, int) {
    const auto [index, span] = spans[task];
    const QueryTile tile = tile_at(index);
    machine.kernels.attend(tile, span, partials + floats * task);
    if (++finished[index] < starts[index + 1] - starts[index]) return;
    float* totals = partials + floats * starts[index];
    for (int other = starts[index] + 1; other < starts[index + 1]; ++other) {
      machine.kernels.merge(tile, partials + floats * other, totals);
    }
    finish(machine, tile, totals);
  });
}

// The queries in a tile. Heads that share their keys part ways only where threads would else have no task.
int tile_height(const Machine& machine, const AttentionShape& shape, std::span<const Segment> segments) {
  int64_t query_spans = 0;
  for (const Segment& segment : segments) {
    const int seen = segment.position + segment.rows;
    query_spans += int64_t{segment.rows} * shape.heads *
                   ceil_div(shape.window ? std::min(seen, shape.window) : seen, kSpan);
  }
  return std::clamp<int64_t>(query_spans / machine.pool.threads(), 1, machine.kernels.tile_rows);
}

}  // namespace

void attention(Machine& machine, const Step& step, Rows q, Rows k, Rows v, const AttentionShape& shape,
               const CacheLayer& cache, std::span<const float> sinks, std::span<const float> distance_bias,
               bool looks_ahead, Rows out) {
  require((cache.group + 1) * step.group_blocks <= step.blocks.size(), "a cache group has no block tables");
  const std::span<const int32_t> blocks =
      step.blocks.subspan(cache.group * step.group_blocks, step.group_blocks);
  const std::span<const Segment> segments = step.segments;
  const std::vector<Pages> sources = locate_pages(machine, shape, cache, segments, blocks);
  const int group = shape.heads / shape.kv_heads, dim = shape.head_dim;
  const int distances = distance_bias.size() / shape.heads;
  for (const Segment& segment : segments) {
    require(!distances || (!cache.base && segment.rows <= distances / 2 + 1),
            "a segment outruns its distance bias");
  }
  const auto lookahead = looks_ahead ? step.lookahead : std::span<const int32_t>{};
  require(lookahead.empty() || (lookahead.size() == size_t(q.count) && all_below(lookahead, q.count)),
          "a lookahead is outside the batch");
  const auto start_of = [&](const Segment& segment) { return cache.base ? segment.position : 0; };

  // A task fills one page of every head, so that it reads whole rows and shares no line with another.
  std::vector<Run> pages;
  for (int index = 0; index < int(segments.size()); ++index) {
    const Segment& segment = segments[index];
    const int start = start_of(segment), end = start + segment.rows;
    for (int first = start; first < end;) {
      const int last = std::min(end, round_up(first + 1, kLanes));
      pages.push_back({index, first, last - first});
      first = last;
    }
  }
  machine.pool.run(pages.size(), [&](int task, int) {
    const auto [index, first, count] = pages[task];
    for (int head = 0; head < shape.kv_heads; ++head) {
      for (int position = first; position < first + count; ++position) {
        const int row = segments[index].row + position - start_of(segments[index]);
        machine.kernels.write_cache(sources[index * shape.kv_heads + head], position, k[row] + head * dim,
                                    v[row] + head * dim, dim);
      }
    }
  });

  // The queries that read one source are counted head by head within each row.
  const int height = tile_height(machine, shape, segments);
  std::vector<Run> tasks;
  for (int source = 0; source < int(sources.size()); ++source) {
    const int queries = segments[source / shape.kv_heads].rows * group;
    const Tiling tiling{queries, ceil_div(queries, height)};
    for (int i = 0; i < tiling.tiles; ++i) tasks.push_back({source, tiling.first_row(i), tiling.height(i)});
  }
  const int ahead = ceil_div(height, group);
  const auto tile_at = [&](int index) {
    const auto [source, first, count] = tasks[index];
    const Segment& segment = segments[source / shape.kv_heads];
    QueryTile tile{sources[source], count, dim, shape.scale, shape.softcap, {}, {}, {}, {}};
    for (int i = 0; i < count; ++i) {
      const int offset = (first + i) / group, position = start_of(segment) + offset;
      const int head = source % shape.kv_heads * group + (first + i) % group, column = head * dim;
      if (!sinks.empty()) tile.sink[i] = &sinks[head];
      if (distances) tile.bias[i] = &distance_bias[head * distances + distances / 2 - position];
      tile.query[i] = q[segment.row + offset] + column;
      tile.out[i] = out[segment.row + offset] + column;
      // These lines lie a row apart, which no hardware prefetcher foresees. The queries are the next tile's.
      for (int j = 0; j < dim; j += kLanes) {
        __builtin_prefetch(q[segment.row + std::min(offset + ahead, segment.rows - 1)] + column + j);
        __builtin_prefetch(tile.out[i] + j, 1);
      }
      tile.begin[i] = shape.window ? std::max(0, position + 1 - shape.window) : 0;
      const int later = lookahead.empty() ? 0 : lookahead[segment.row + offset];
      const int reach = shape.causal ? 1 + later : shape.window ? shape.window : segment.rows;
      tile.end[i] = std::min(position + reach, start_of(segment) + segment.rows);
    }
    return tile;
  };
  const int tiles = tasks.size();
  const size_t floats = height * partial_floats(dim);
  if (tiles < 8 * machine.pool.threads()) return attend_by_span(machine, tiles, floats, tile_at);
  attend_by_tile(machine, tiles, floats, tile_at);
}

}  // namespace truestep
