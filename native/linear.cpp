#include <algorithm>
#include <stdexcept>

#include "ops.h"

namespace truestep {
namespace {

// A block of packed rows stays in the L2 cache while all the weights stream past it.
constexpr size_t kBlockBytes = 384 << 10;

// One product, cut into tasks: first a tile of rows to pack, then a block of tiles times some strips.
struct Job {
  Job(const Kernels& kernels, const Matrix& weight, const float* bias, Rows x, Rows add, Rows out)
      : weight(weight), bias(bias), x(x), add(add), out(out), strips(ceil_div(weight.outputs, kStrip)) {
    const int tile_rows = weight.group ? kernels.tile_rows / 2 : kernels.tile_rows;
    const int block_tiles = std::max<int>(3, kBlockBytes / (weight.packed_row_bytes() * tile_rows));
    tiling = {x.count, ceil_div(x.count, tile_rows)};
    blocks = {tiling.tiles, ceil_div(tiling.tiles, block_tiles)};
    task_strips = 2 * x.count <= tile_rows ? 2 : 1;  // a short tile computes two strips at once
    columns = ceil_div(strips, task_strips);
  }

  int block(int task) const { return (task - first_task) / columns; }
  int strip(int task) const { return (task - first_task) % columns * task_strips; }
  const std::byte* panels(int task) const { return weight.data + strip(task) * 2 * weight.panel_bytes; }

  const Matrix& weight;
  const float* bias;
  Rows x, add, out;
  Tiling tiling, blocks;
  int strips, task_strips, columns;
  // Its places among the jobs that run together.
  int first_tile = 0, first_task = 0;
  size_t packed_at = 0;
};

void multiply(Machine& machine, std::span<Job> jobs) {
  int tiles = 0, tasks = 0;
  size_t bytes = 0;
  for (Job& job : jobs) {
    job.first_tile = tiles, job.first_task = tasks, job.packed_at = bytes;
    tiles += job.tiling.tiles, tasks += job.blocks.tiles * job.columns;
    bytes += (job.x.count * job.weight.packed_row_bytes() + 63) / 64 * 64;
  }
  const auto find = [&](int index, int Job::* first) -> const Job& {
    return *(std::ranges::upper_bound(jobs, index, {}, first) - 1);
  };
  std::byte* packed = machine.packed.get<std::byte>(bytes);
  machine.pool.run(tiles, [&](int index, int) {
    const Job& job = find(index, &Job::first_tile);
    const int tile = index - job.first_tile, first = job.tiling.first_row(tile);
    machine.kernels.pack(job.weight, job.x.slice(first, job.tiling.height(tile)),
                         packed + job.packed_at + first * job.weight.packed_row_bytes());
  });
  machine.pool.run(tasks, [&](int task, int thread) {
    const Job& job = find(task, &Job::first_task);
    const int block = job.block(task), strip = job.strip(task);
    const int upcoming = machine.pool.upcoming(thread), next = upcoming < 0 ? task : upcoming;
    machine.kernels.multiply(
        {packed + job.packed_at, job.tiling, job.blocks.first_row(block), job.blocks.first_row(block + 1),
         strip, std::min(strip + job.task_strips, job.strips), find(next, &Job::first_task).panels(next),
         &job.weight, job.bias, job.add, job.out});
  });
}

void add_adapters(Machine& machine, const LinearCall& call) {
  const auto& [layer, x, slots, add, out] = call;
  if (layer.adapters->empty()) return;
  for (int first = 0, last = 0; first < x.count; first = last) {
    while (last < x.count && slots[last] == slots[first]) ++last;
    const auto found = layer.adapters->find(slots[first]);
    if (found == layer.adapters->end()) continue;
    const auto& [down, up] = found->second;
    if (down.inputs != x.width || up.inputs != down.outputs || up.outputs != out.width) {
      throw std::out_of_range("an adapter does not fit its matrix");
    }
    const int rows = last - first, stride = round_up(down.outputs, kStrip);
    const Rows narrow{machine.low_rank.get(size_t(rows) * stride), stride, rows, down.outputs};
    const Rows changed = out.slice(first, rows);
    for (Job job : {Job(machine.kernels, down, nullptr, x.slice(first, rows), {}, narrow),
                    Job(machine.kernels, up, nullptr, narrow, changed, changed)}) {
      multiply(machine, {&job, 1});
    }
  }
}

}  // namespace

void linear(Machine& machine, std::span<const LinearCall> calls) {
  // A layer's parts take turns: each overwrites the padding that the one before it wrote.
  std::vector<Job> jobs;
  for (size_t part = 0;; ++part, jobs.clear()) {
    for (const auto& [layer, x, slots, add, out] : calls) {
      if (x.count == 0 || part >= layer.parts.size()) continue;
      int column = 0;
      for (size_t i = 0; i < part; ++i) column += layer.parts[i].outputs;
      jobs.emplace_back(machine.kernels, layer.parts[part], layer.bias ? layer.bias + column : nullptr, x,
                        add.from(column), out.from(column));
    }
    if (jobs.empty()) break;
    multiply(machine, jobs);
  }
  for (const LinearCall& call : calls) add_adapters(machine, call);
}

}  // namespace truestep
