#include <algorithm>

#include "ops.h"

namespace truestep {
namespace {

// A block of packed rows stays in the L2 cache while all the weights stream past it.
constexpr size_t kBlockBytes = 384 << 10;

void multiply(Machine& machine, const Matrix& weight, const float* bias, Rows x, Rows add, Rows out) {
  const Kernels& kernels = machine.kernels;
  const int tile_rows = weight.group ? kernels.tile_rows / 2 : kernels.tile_rows;
  const Tiling tiling{x.count, ceil_div(x.count, tile_rows)};
  const size_t row_bytes = weight.packed_row_bytes();
  std::byte* packed = machine.packed.get<std::byte>(x.count * row_bytes);
  machine.pool.run(tiling.tiles, [&](int tile, int) {
    const int first = tiling.first_row(tile);
    kernels.pack(weight, x.slice(first, tiling.height(tile)), packed + first * row_bytes);
  });

  const int block_tiles = std::max<int>(3, kBlockBytes / (row_bytes * tile_rows));
  const Tiling blocks{tiling.tiles, ceil_div(tiling.tiles, block_tiles)};
  const int strips = ceil_div(weight.outputs, kStrip);
  // A short tile computes two strips at once.
  const int task_strips = tiling.tiles == 1 && 2 * x.count <= tile_rows ? 2 : 1;
  const int columns = ceil_div(strips, task_strips);
  machine.pool.run(blocks.tiles * columns, [&](int task, int thread) {
    const int block = task / columns, strip = task % columns * task_strips;
    const int next = machine.pool.upcoming(thread),
              next_strip = next < 0 ? strip : next % columns * task_strips;
    kernels.multiply({packed, tiling, blocks.first_row(block), blocks.first_row(block + 1), strip,
                      std::min(strip + task_strips, strips), next_strip, &weight, bias, add, out});
  });
}

}  // namespace

void linear(Machine& machine, const Linear& layer, Rows x, const int32_t* slots, Rows add, Rows out) {
  if (x.count == 0) return;
  int column = 0;
  for (const Matrix& part : layer.parts) {  // each overwrites the padding that the one before it wrote
    multiply(machine, part, layer.bias ? layer.bias + column : nullptr, x, add.from(column),
             out.from(column));
    column += part.outputs;
  }
  if (layer.adapters->empty()) return;
  for (int first = 0, last = 0; first < x.count; first = last) {
    while (last < x.count && slots[last] == slots[first]) ++last;
    const auto found = layer.adapters->find(slots[first]);
    if (found == layer.adapters->end()) continue;
    const auto& [down, up] = found->second;
    const int rows = last - first, stride = round_up(down.outputs, kStrip);
    const Rows narrow{machine.low_rank.get(size_t(rows) * stride), stride, rows, down.outputs};
    multiply(machine, down, nullptr, x.slice(first, rows), {}, narrow);
    multiply(machine, up, nullptr, narrow, out.slice(first, rows), out.slice(first, rows));
  }
}

}  // namespace truestep
