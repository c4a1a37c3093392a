// The ops that treat each row by itself.
#include <algorithm>

#include "ops.h"
#include "scalar_math.h"

namespace truestep {
namespace {

void look_up(Machine& machine, const Matrix& table, const int32_t* indices, Rows out) {
  for_rows(machine, out, [&](int row) { table.format->unpack_row(table, indices[row], out[row]); });
}

void place_embeddings(const Step& step, Rows out) {
  const Rows given = step.embeddings;
  require(given.count == 0 || given.width >= out.width, "the embeddings are too narrow");
  for (int i = 0; i < given.count; ++i) std::copy_n(given[i], out.width, out[step.embedded_rows[i]]);
}

}  // namespace

void embed(Machine& machine, const Step& step, const Matrix& table, Rows out) {
  require(all_below(step.tokens, table.outputs), "a token is outside the vocabulary");
  look_up(machine, table, step.tokens.data(), out);
  place_embeddings(step, out);
}

void embed_tokens(Machine& machine, const Step& step, const Matrix& table, int stand_in, Rows out) {
  require(all_below(step.embedded_rows, step.tokens.size()), "an embedded row is outside the batch");
  std::vector<int32_t> tokens(step.tokens.begin(), step.tokens.end());
  for (const int row : step.embedded_rows) tokens[row] = stand_in;
  Step plain = step;
  plain.tokens = tokens;
  plain.embedded_rows = {};
  plain.embeddings.count = 0;
  embed(machine, plain, table, out);
}

void embed_positions(Machine& machine, const Step& step, const Matrix& table, Rows out) {
  std::vector<int32_t> positions(out.count);
  for (int row = 0; row < out.count; ++row) positions[row] = step.rope_positions[row * kRopeAxes];
  require(all_below(positions, table.outputs), "a position is outside the model's table");
  look_up(machine, table, positions.data(), out);
}

void inputs(Machine&, const Step& step, int /* width */, Rows out) {
  require(step.embedded_rows.size() == step.tokens.size(), "every row needs an embedding");
  place_embeddings(step, out);
}

void add_embeddings(Machine&, const Step& step, Rows x, int part, Rows out) {
  const Rows given = step.embeddings;
  require(given.count == 0 || given.width >= (part + 1) * out.width, "the embeddings are too narrow");
  for (int row = 0; row < out.count; ++row) std::copy_n(x[row], out.width, out[row]);
  for (int i = 0; i < given.count; ++i) {
    float* row = out[step.embedded_rows[i]];
    std::transform(row, row + out.width, given[i] + part * out.width, row, std::plus{});
  }
}

void readout_rows(Machine&, const Step& step, Rows x, Rows out) {
  for (int i = 0; i < out.count; ++i) std::copy_n(x[step.readout_rows[i]], out.width, out[i]);
}

void output(Machine&, const Step& step, Rows x) {
  require(step.hidden.count == x.count && step.hidden.width == x.width, "the output does not fit");
  for (int row = 0; row < x.count; ++row) std::copy_n(x[row], x.width, step.hidden[row]);
}

void add(Machine& machine, Rows x, Rows y, Rows out) {
  for_rows(machine, out, [&](int row) { machine.kernels.add(x[row], y[row], nullptr, x.width, out[row]); });
}

void mul(Machine& machine, Rows x, Rows y, Rows out) {
  for_rows(machine, out, [&](int row) {
    if (y.width == x.width) {
      std::transform(x[row], x[row] + x.width, y[row], out[row], std::multiplies{});
    } else {
      std::transform(x[row], x[row] + x.width, out[row],
                     [factor = *y[row]](float value) { return value * factor; });
    }
  });
}

void scale(Machine& machine, Rows x, float factor, Rows out) {
  for_rows(machine, out, [&](int row) {
    std::transform(x[row], x[row] + x.width, out[row], [factor](float value) { return value * factor; });
  });
}

void scale_columns(Machine& machine, Rows x, const float* factors, Rows out) {
  for_rows(machine, out,
           [&](int row) { std::transform(x[row], x[row] + x.width, factors, out[row], std::multiplies{}); });
}

void clip(Machine& machine, Rows x, float least, float most, Rows out) {
  for_rows(machine, out, [&](int row) {
    std::transform(x[row], x[row] + x.width, out[row],
                   [=](float value) { return std::min(std::max(value, least), most); });  // NaN stays
  });
}

void concat(Machine& machine, Rows x, Rows y, Rows out) {
  for_rows(machine, out,
           [&](int row) { std::copy_n(y[row], y.width, std::copy_n(x[row], x.width, out[row])); });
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

void activate(Machine& machine, Rows x, Activation function, Rows times, Rows out) {
  for_rows(machine, out, [&](int row) {
    machine.kernels.activate(function, x[row], times.data ? times[row] : nullptr, x.width, out[row]);
  });
}

void rope_angles(Machine& machine, const Step& step, const std::vector<float>& frequencies,
                 const std::vector<int>& axes, float magnitude, Rows out) {
  const int pairs = frequencies.size();
  for_rows(machine, out, [&](int row) {
    for (int i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(step.rope_positions[row * kRopeAxes + axes[i]]) * frequencies[i];
      const auto [cos, sin] = exact::cos_sin(angle);
      out[row][i] = static_cast<float>(cos) * magnitude;
      out[row][pairs + i] = static_cast<float>(sin) * magnitude;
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
