#include <algorithm>

#include "ops.h"
#include "scalar_math.h"

namespace truestep {

void embed(Machine& machine, const Matrix& table, const int32_t* tokens, Rows out) {
  for_rows(machine, out, [&](int row) { table.format->unpack_row(table, tokens[row], out[row]); });
}

void add(Machine& machine, Rows x, Rows y, Rows out) {
  for_rows(machine, out, [&](int row) { machine.kernels.add(x[row], y[row], nullptr, x.width, out[row]); });
}

void scale(Machine& machine, Rows x, float factor, Rows out) {
  for_rows(machine, out, [&](int row) {
    std::transform(x[row], x[row] + x.width, out[row], [factor](float value) { return value * factor; });
  });
}

void rms_norm(Machine& machine, Rows x, std::span<const float> weight, float eps, Rows out) {
  for_rows(machine, out, [&](int row) {
    for (int i = 0; i < x.width; i += weight.size()) {
      machine.kernels.rms_norm(x[row] + i, weight.data(), weight.size(), eps, out[row] + i);
    }
  });
}

void layer_norm(Machine& machine, Rows x, const float* weight, const float* bias, float eps, Rows out) {
  for_rows(machine, out,
           [&](int row) { machine.kernels.layer_norm(x[row], weight, bias, x.width, eps, out[row]); });
}

void activate(Machine& machine, Activation function, Rows x, Rows times, Rows out) {
  for_rows(machine, out, [&](int row) {
    machine.kernels.activate(function, x[row], times.data ? times[row] : nullptr, x.width, out[row]);
  });
}

void rope_angles(Machine& machine, const Rope& rope, const int32_t* positions, Rows out) {
  const int pairs = rope.frequencies.size();
  for_rows(machine, out, [&](int row) {
    for (int i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(positions[row * kRopeAxes + rope.axes[i]]) * rope.frequencies[i];
      const auto [cos, sin] = exact::cos_sin(angle);
      out[row][i] = static_cast<float>(cos) * rope.magnitude;
      out[row][pairs + i] = static_cast<float>(sin) * rope.magnitude;
    }
  });
}

void rope(Machine& machine, Rows x, Rows angles, int head_dim, Rows out) {
  for_rows(machine, out, [&](int row) {
    for (int i = 0; i < x.width; i += head_dim) {
      machine.kernels.rotate(x[row] + i, angles[row], angles.width / 2, out[row] + i);
      std::copy(x[row] + i + angles.width, x[row] + i + head_dim, out[row] + i + angles.width);
    }
  });
}

}  // namespace truestep
