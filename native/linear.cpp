// Matrix products. One round packs the inputs, and one multiplies. A task keeps a few panels of weights and
// streams the rows past them, so a step reads each weight from memory once for every 256 rows.
#include <algorithm>
#include <stdexcept>

#include "ops.h"
#include "placement.h"

namespace truestep {
namespace {

// A task's sums, and the part of its inputs and weights that it works on, stay in the L2 cache together.
constexpr int kTaskRows = 256, kTaskRuns = 4;
constexpr size_t kChunkInputBytes = 256 << 10, kChunkPanelBytes = 32 << 10;
constexpr int kTasksPerThread = 4;  // at least, so that stealing can even out the threads
constexpr int kManyRows = 48;       // from which a product waits for arithmetic, not for memory

// A matrix, and the rows that it multiplies in the form that its kernel reads.
struct Operands {
  Operands(const Matrix& weight, Rows x, Norm norm)
      : weight(&weight),
        x(x),
        norm(norm),
        tiling{x.count, ceil_div(x.count, weight.format->tile_rows)},
        row_bytes(size_t(ceil_div(weight.inputs, weight.format->group_inputs)) * weight.format->group_bytes) {
  }

  const Matrix* weight;
  Rows x;
  Norm norm;
  Tiling tiling;
  size_t row_bytes;
  std::byte* packed = nullptr;
};

void pack(Machine& machine, std::span<Operands> all) {
  size_t bytes = 0, values = 0;
  int widest = 0;
  std::vector<int> ends;
  const auto size = [](const Operands& operands) {
    return (operands.x.count * operands.row_bytes + 63) / 64 * 64;
  };
  for (const Operands& operands : all) {
    bytes += size(operands), values += size_t(operands.x.count) * operands.x.width;
    widest = std::max(widest, operands.x.width);
    ends.push_back((ends.empty() ? 0 : ends.back()) + operands.x.count);
  }
  std::byte* next = machine.packed.get<std::byte>(bytes);
  for (Operands& operands : all) operands.packed = next, next += size(operands);

  const size_t stride = round_up(widest, kLanes);
  float* const normalized = machine.task_memory.get(stride * machine.pool.threads());
  const bool one_row =
      ends.back() == int(all.size()) && all.size() <= 3;  // and its few parts: not worth a join
  const Tiling tasks{ends.back(), one_row ? 1 : std::min<int>(ends.back(), values / kTaskValues + 1)};
  machine.pool.run(tasks.tiles, [&](int task, int thread) {
    for (int index = tasks.first_row(task), last = tasks.first_row(task + 1); index < last; ++index) {
      const size_t owner = std::ranges::upper_bound(ends, index) - ends.begin();
      const auto& [weight, x, norm, tiling, row_bytes, packed] = all[owner];
      const int row = index - ends[owner] + x.count, tile = tiling.tile_of(row),
                first = tiling.first_row(tile);
      const float* from = x[row];
      if (norm.weight) {
        machine.kernels.rms_norm(from, norm.weight, x.width, norm.eps, normalized + thread * stride);
        from = normalized + thread * stride;
      }
      const size_t group = weight->format->group_bytes;
      weight->format->pack(*weight, from, packed + first * row_bytes + (row - first) * group,
                           tiling.height(tile) * group);
    }
  });
}

// Some panels of a matrix, which one product takes.
struct PanelRun {
  int operands, first_panel, panels;
};

// The outputs that one matrix gives, or a gate and an up projection together.
struct Job {
  PanelRun main, up;  // all their panels; `up` has none unless it is gated
  const float* bias;
  Rows add, out;
  Activation activation;
  // How it is cut into tasks.
  Tiling blocks = {}, columns = {};  // of tiles, and of grains
  int grain = 1, first_task = 0;
};

struct Task {
  const Job* job;
  int first_tile, last_tile, runs;
  PanelRun run[kTaskRuns];
};

// Products that share two rounds.
class Products {
 public:
  void add(const LinearCall& call) {
    const auto& [layer, x, slots, add, out, norm, activation, gated] = call;
    const int first = operands_.size();
    for (const Matrix& part : layer.parts) operands_.emplace_back(part, x, norm);
    if (gated) {
      const int panels = out.width / kLanes;
      const PanelRun up =
          layer.parts.size() == 1 ? PanelRun{first, panels, panels} : PanelRun{first + 1, 0, panels};
      jobs_.push_back({{first, 0, panels}, up, layer.bias, add, out, activation});
      return;
    }
    for (int part = 0, column = 0; part < int(layer.parts.size()); column += layer.parts[part++].outputs) {
      Rows own = out.from(column);
      own.width = layer.parts[part].outputs;
      jobs_.push_back({{first + part, 0, layer.parts[part].panels()},
                       {},
                       layer.bias ? layer.bias + column : nullptr,
                       add.from(column),
                       own,
                       activation});
    }
  }

  void run(Machine& machine) {
    if (jobs_.empty()) return;
    pack(machine, operands_);
    const int tasks = cut(machine.pool.threads());
    if (machine.census) count(tasks, machine.census->emplace_back());
    int rows = 0;
    for (const Operands& operands : operands_) {  // a task's last tile may take it past kTaskRows
      rows = std::max(rows, std::min(operands.x.count, kTaskRows + operands.weight->format->tile_rows));
    }
    const size_t run_floats = size_t(rows) * kProductOutputs;
    float* const sums = machine.task_memory.get(kTaskRuns * run_floats * machine.pool.threads());
    machine.pool.run(tasks, [&](int index, int thread) {
      const int upcoming = machine.pool.upcoming(thread);
      const Task own = task(index);
      float* const mine = sums + kTaskRuns * run_floats * thread;
      multiply(machine.kernels, own, start(task(upcoming < 0 ? index : upcoming).run[0], 0), mine,
               run_floats);
    });
  }

  // Moves each task's weights to the memory node of the thread that will take it.
  void place(Machine& machine) {
    const int tasks = cut(machine.pool.threads());
    for (int index = 0; index < tasks; ++index) {
      const Task own = task(index);
      for (const PanelRun& run : std::span(own.run, own.runs)) {
        move_to_node(start(run, 0), bytes(run), machine.pool.node_of(index, tasks));
      }
    }
  }

 private:
  const std::byte* start(const PanelRun& run, int input) const {
    return operands_[run.operands].weight->block(run.first_panel, input);
  }
  size_t bytes(const PanelRun& run) const { return run.panels * operands_[run.operands].weight->panel_bytes; }

  // Tasks take as many panels as leave enough tasks. Rows are split only after that, as it reads weights
  // again.
  int cut(int threads) {
    int panels = 0, tasks = 0;
    for (const Job& job : jobs_) panels += job.main.panels;
    const int wanted = kTasksPerThread * threads;
    for (Job& job : jobs_) {
      const Tiling tiling = operands_[job.main.operands].tiling;
      const bool many = tiling.rows > kManyRows;
      const int blocks = ceil_div(tiling.rows, kTaskRows);
      int span = kProductPanels * (many ? kTaskRuns / (job.up.panels ? 2 : 1) : 1);
      while (span > (many ? 2 : 1) && panels * blocks < span * wanted * (span > kProductPanels ? 2 : 1))
        span /= 2;
      job.grain = std::min(span, 2);
      const int grains = ceil_div(job.main.panels, job.grain), columns = ceil_div(job.main.panels, span);
      job.columns = {grains, jobs_.size() == 1 ? std::min(grains, round_up(columns, threads)) : columns};
      const int splits = many ? ceil_div(wanted, ceil_div(panels, span)) : 1;
      job.blocks = {tiling.tiles, std::clamp(splits, blocks, tiling.tiles)};
      job.first_task = tasks, tasks += job.columns.tiles * job.blocks.tiles;
    }
    return tasks;
  }

  Task task(int index) const {
    const Job& job = *(std::ranges::upper_bound(jobs_, index, {}, &Job::first_task) - 1);
    const int block = (index - job.first_task) / job.columns.tiles,
              column = (index - job.first_task) % job.columns.tiles;
    const int first = job.columns.first_row(column) * job.grain;
    const int last = std::min(job.columns.first_row(column + 1) * job.grain, job.main.panels);
    Task task{&job, job.blocks.first_row(block), job.blocks.first_row(block + 1), 0, {}};
    for (int panel = first; panel < last; panel += kProductPanels) {
      const int panels = std::min(last - panel, kProductPanels);
      task.run[task.runs++] = {job.main.operands, panel, panels};
      if (job.up.panels) task.run[task.runs++] = {job.up.operands, job.up.first_panel + panel, panels};
    }
    return task;
  }

  // The sums are carried from one chunk of inputs to the next, which changes no bit.
  void multiply(const Kernels& kernels, const Task& task, const std::byte* following, float* all_sums,
                size_t run_floats) const {
    const Job& job = *task.job;
    const Operands& main = operands_[job.main.operands];
    const int inputs = main.weight->inputs, first_row = main.tiling.first_row(task.first_tile);
    const int rows = main.tiling.first_row(task.last_tile) - first_row;
    const int chunks =
        std::max(rows * main.row_bytes / kChunkInputBytes, main.weight->panel_bytes / kChunkPanelBytes) + 1;
    const int chunk = round_up(ceil_div(inputs, chunks), 256);  // whole blocks of every format
    for (int first = 0; first < inputs; first += chunk) {
      const int last = std::min(first + chunk, inputs), after = last < inputs ? last : 0;
      const Tiling next_inputs{chunk < inputs ? std::min(chunk, inputs - after) : 0, task.runs};
      for (int i = 0; i < task.runs; ++i) {
        const Operands& own = operands_[task.run[i].operands];
        const bool is_up = job.up.panels && i % 2, complete = last == inputs && (is_up || !job.up.panels);
        float* const sums = all_sums + i * run_floats;
        own.weight->format->multiply({
            .weight = own.weight,
            .packed = own.packed,
            .packed_row_bytes = own.row_bytes,
            .tiling = own.tiling,
            .first_tile = task.first_tile,
            .last_tile = task.last_tile,
            .first_panel = task.run[i].first_panel,
            .panels = task.run[i].panels,
            .first_input = first,
            .last_input = last,
            .sums = sums,
            .next = i + 1 < task.runs ? start(task.run[i + 1], first)
                    : after           ? start(task.run[0], after)
                                      : following,
            .first_next_input = after + next_inputs.first_row(i),
            .last_next_input = after + next_inputs.first_row(i + 1),
        });
        if (!complete) continue;
        const int column = task.run[i - is_up].first_panel * kLanes;
        const int width = std::min(task.run[i].panels * kLanes, job.out.width - column);
        const Rows finished{sums - is_up * run_floats, kProductOutputs, rows, width};
        write_out(kernels, job, finished, is_up ? sums : nullptr, first_row, column);
      }
    }
  }

  // `times` is null, or the up projection's sums.
  static void write_out(const Kernels& kernels, const Job& job, Rows sums, float* times, int first_row,
                        int column) {
    constexpr int kRowsAhead = 4;
    const Rows add = job.add.from(column).slice(first_row, sums.count);
    const Rows out = job.out.from(column).slice(first_row, sums.count);
    const float* const bias = job.bias ? job.bias + column : nullptr;
    const bool activated = job.activation != Activation::kNone;
    for (int row = 0; row < sums.count; ++row) {
      // These lines lie a row apart, which no hardware prefetcher foresees.
      for (int line = 0; row + kRowsAhead < sums.count && line < sums.width; line += kLanes) {
        __builtin_prefetch(out[row + kRowsAhead] + line, 1);
        if (add.data) __builtin_prefetch(add[row + kRowsAhead] + line);
      }
      if (bias || add.data || !activated) {
        kernels.add(sums[row], bias, add.data ? add[row] : nullptr, sums.width,
                    activated ? sums[row] : out[row]);
      }
      float* const up = times ? times + row * sums.stride : nullptr;
      if (bias && up) kernels.add(up, bias + job.out.width, nullptr, sums.width, up);
      if (activated) kernels.activate(job.activation, sums[row], up, sums.width, out[row]);
    }
  }

  void count(int tasks, ProductCount& counted) const {
    counted.tasks = tasks;
    for (const Operands& operands : operands_)
      counted.weight_bytes += operands.weight->panels() * operands.weight->panel_bytes;
    for (int index = 0; index < tasks; ++index) {
      const Task own = task(index);
      const Operands& main = operands_[own.run[0].operands];
      counted.inputs_read +=
          (main.tiling.first_row(own.last_tile) - main.tiling.first_row(own.first_tile)) * main.row_bytes;
      for (const PanelRun& run : std::span(own.run, own.runs)) counted.weights_read += bytes(run);
    }
  }

  std::vector<Operands> operands_;
  std::vector<Job> jobs_;
};

void multiply(Machine& machine, const LinearCall& call) {
  Products products;
  products.add(call);
  products.run(machine);
}

bool has_adapters(const LinearCall& call) {
  return !call.layer.adapters->empty() &&
         std::any_of(call.adapter_slots, call.adapter_slots + call.x.count,
                     [&](int slot) { return call.layer.adapters->contains(slot); });
}

// Whether a task can take whole panels of the gate and the same of the up projection.
bool gate_fits(const LinearCall& call) {
  const std::vector<Matrix>& parts = call.layer.parts;
  const bool alike =
      parts.size() == 2 && parts[0].format == parts[1].format && parts[0].outputs == parts[1].outputs;
  return !call.gated || (call.out.width % kLanes == 0 && (parts.size() == 1 || alike));
}

void add_adapters(Machine& machine, const Adapters& adapters, Rows x, const int32_t* slots, Rows out) {
  for (int first = 0, last = 0; !adapters.empty() && first < x.count; first = last) {
    while (last < x.count && slots[last] == slots[first]) ++last;
    const auto found = adapters.find(slots[first]);
    if (found == adapters.end()) continue;
    const auto& [down, up] = found->second;
    if (down.inputs != x.width || up.inputs != down.outputs || up.outputs != out.width) {
      throw std::out_of_range("an adapter does not fit its matrix");
    }
    const Rows narrow = machine.low_rank.rows(last - first, down.outputs),
               changed = out.slice(first, last - first);
    multiply(machine, {{{down}, nullptr, nullptr}, x.slice(first, last - first), nullptr, {}, narrow});
    multiply(machine, {{{up}, nullptr, nullptr}, narrow, nullptr, changed, changed});
  }
}

// The same bits as the fused form, with the results between kept for adapters.
void unfused(Machine& machine, const LinearCall& call) {
  const auto& [layer, given, slots, add, out, norm, activation, gated] = call;
  const Rows x = norm.weight ? machine.normalized.rows(given.count, given.width) : given;
  if (norm.weight) rms_norm(machine, given, {norm.weight, size_t(x.width)}, norm.eps, x);
  const Rows raw =
      activation != Activation::kNone ? machine.unactivated.rows(x.count, out.width * (gated ? 2 : 1)) : out;
  multiply(machine, {layer, x, slots, add, raw});
  add_adapters(machine, *layer.adapters, x, slots, raw);
  if (activation == Activation::kNone) return;
  activate(machine, {raw.data, raw.stride, raw.count, out.width}, activation,
           gated ? raw.from(out.width) : Rows{}, out);
}

}  // namespace

void linear(Machine& machine, std::span<const LinearCall> calls) {
  Products products;
  for (const LinearCall& call : calls) {
    if (call.x.count == 0) continue;
    has_adapters(call) || !gate_fits(call) ? unfused(machine, call) : products.add(call);
  }
  products.run(machine);
}

void place(Machine& machine, const Linear& layer, bool gated) {
  if (!machine.pool.spans_nodes()) return;
  LinearCall call{layer, {nullptr, 0, 1, 0}, nullptr, {}, {nullptr, 0, 1, layer.outputs() / 2},
                  {},    Activation::kNone,  gated};
  call.gated = gated && gate_fits(call);
  Products products;
  products.add(call);
  products.place(machine);
}

}  // namespace truestep
