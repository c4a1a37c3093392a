// The Python bindings. They turn arrays into pointers; backends/native keeps those arrays alive.
#include <cstdio>

// After <cstdio>, which nanobind needs but, with libc++, does not get.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "isa.h"
#include "plan.h"
#include "rounding.h"

namespace nb = nanobind;
using namespace truestep;

namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Bytes = Array<uint8_t>;

// An attribute's array, without conversion: a converted copy would not outlive this call.
template <class T>
Array<T> field(nb::handle owner, const char* name) {
  return nb::cast<Array<T>>(owner.attr(name), false);
}

template <class T>
std::span<T> values(nb::handle owner, const char* name, ptrdiff_t expected = -1) {
  const Array<T> array = field<T>(owner, name);
  if (expected >= 0 && array.size() != size_t(expected))
    throw std::out_of_range(std::string(name) + " has the wrong size");
  return {array.data(), array.size()};
}

template <class T>
ptrdiff_t columns(nb::handle owner, const char* name) {
  const Array<T> array = field<T>(owner, name);
  if (array.ndim() != 2) throw nb::type_error(name);
  return array.shape(1);
}

template <class Record>
std::span<const Record> records(nb::handle owner, const char* name) {
  const nb::object array = owner.attr(name);
  if (nb::cast<size_t>(array.attr("itemsize")) != sizeof(Record)) throw nb::type_error(name);
  const auto bytes = nb::cast<Array<const uint8_t>>(array.attr("view")("u1"), false);
  return {reinterpret_cast<const Record*>(bytes.data()), bytes.size() / sizeof(Record)};
}

Rows rows_of(const Array<float>& array) {
  if (array.ndim() != 2) throw nb::type_error("expected a matrix");
  return {array.data(), ptrdiff_t(array.shape(1)), int(array.shape(0)), int(array.shape(1))};
}

Readouts readouts_of(nb::handle batch, nb::handle result) {
  const auto rows = records<Readout>(batch, "readouts");
  const nb::object scores = result.attr("scores");
  const ptrdiff_t count = rows.size(), top = columns<int32_t>(scores, "top_ids");
  const ptrdiff_t candidates = columns<const int32_t>(batch, "candidates");
  const auto masked = values<const int32_t>(batch, "masked_readouts");
  const ptrdiff_t mask_words = columns<const uint32_t>(batch, "masks");
  return {
      rows,
      records<Adjustment>(batch, "adjustments"),
      values<const int32_t>(batch, "candidates", count * candidates).data(),
      int(candidates),
      {values<int32_t>(scores, "token_ids", count).data(),
       values<float>(scores, "token_logprobs", count).data(), values<int32_t>(scores, "ranks", count).data(),
       values<float>(scores, "entropy", count).data(), values<int32_t>(scores, "top_ids", count * top).data(),
       values<float>(scores, "top_logprobs", count * top).data(),
       values<float>(scores, "candidate_logprobs", count * candidates).data(),
       values<bool>(result, "finite", count).data(), int(top)},
      masked,
      values<const uint32_t>(batch, "masks", masked.size() * mask_words).data(),
      int(mask_words)};
}

// Reads a Batch and fills a StepResult, with the GIL released.
void run(Plan& plan, nb::handle batch, nb::handle result, std::optional<Array<int32_t>> first_bad_op) {
  Step step{};
  step.tokens = values<const int32_t>(batch, "token_ids");
  const ptrdiff_t rows = step.tokens.size();
  step.rope_positions = values<const int32_t>(batch, "rope_positions", rows * kRopeAxes).data();
  step.adapter_slots = values<const int32_t>(batch, "adapter_slots", rows).data();
  step.segments = records<Segment>(batch, "segments");
  step.lookahead = values<const int32_t>(batch, "lookahead");
  step.blocks = values<const int32_t>(batch, "blocks");
  step.group_blocks = columns<const int32_t>(batch, "blocks");
  step.state_slots = values<const int32_t>(batch, "state_slots");
  step.readout_rows = values<const int32_t>(batch, "readout_rows");
  step.embeddings = rows_of(field<float>(batch, "embeddings"));
  step.embedded_rows = values<const int32_t>(batch, "embedded_rows", step.embeddings.count);
  step.readouts = readouts_of(batch, result);
  if (!result.attr("hidden").is_none()) step.hidden = rows_of(field<float>(result, "hidden"));
  if (first_bad_op && first_bad_op->size() == size_t(rows)) step.first_bad_op = first_bad_op->data();
  const nb::gil_scoped_release released;
  plan.run(step);
}

// How a plan keeps an op's argument of type T, and gives it to the op in each step.
template <class T>
struct Argument {
  using Kept = T;
  static const T& give(const Plan&, const T& value) { return value; }
};

template <std::derived_from<Rows> T>
struct Argument<T> {
  using Kept = View;
  static T give(const Plan& plan, View view) { return plan.at(view); }
};

template <>
struct Argument<const float*> {
  using Kept = Array<const float>;
  static const float* give(const Plan&, const Kept& array) { return array.data(); }
};

template <>
struct Argument<std::span<const float>> {
  using Kept = Array<const float>;
  static std::span<const float> give(const Plan&, const Kept& array) { return {array.data(), array.size()}; }
};

template <class... Parameters, class Call>
void define_op(nb::class_<Plan>& plan, const char* name, Call call) {
  plan.def(name, [call](Plan& self, typename Argument<Parameters>::Kept... kept) {
    const View last = std::get<sizeof...(kept) - 1>(std::tie(kept...));
    self.append(last, [=, &self](Machine& machine, const Step& step) {
      call(machine, step, Argument<Parameters>::give(self, kept)...);
    });
  });
}

// Gives Plan a method that appends a function of ops.h. It takes the function's own arguments, with a View
// for each Rows.
template <class... Parameters>
void bind_op(nb::class_<Plan>& plan, const char* name, void (*op)(Machine&, const Step&, Parameters...)) {
  define_op<std::remove_cvref_t<Parameters>...>(plan, name, op);
}

template <class... Parameters>
void bind_op(nb::class_<Plan>& plan, const char* name, void (*op)(Machine&, Parameters...)) {
  define_op<std::remove_cvref_t<Parameters>...>(
      plan, name, [op](Machine& machine, const Step&, const auto&... given) { op(machine, given...); });
}

void bind_plan(nb::module_& m) {
  nb::class_<View>(m, "View").def(nb::init<>()).def(nb::init<size_t, int, int, int, bool>());
  nb::class_<Plan> plan(m, "Plan");
  plan.def(nb::init<Machine&, size_t>(), nb::keep_alive<1, 2>())
      .def("linear", &Plan::linear)
      .def("read_out", &Plan::read_out)
      .def("run", &run, nb::arg(), nb::arg(), nb::arg().none().noconvert());
  bind_op(plan, "embed", embed);
  bind_op(plan, "embed_tokens", embed_tokens);
  bind_op(plan, "embed_positions", embed_positions);
  bind_op(plan, "inputs", inputs);
  bind_op(plan, "add_embeddings", add_embeddings);
  bind_op(plan, "readout_rows", readout_rows);
  bind_op(plan, "add", add);
  bind_op(plan, "mul", mul);
  bind_op(plan, "scale", scale);
  bind_op(plan, "scale_columns", scale_columns);
  bind_op(plan, "clip", clip);
  bind_op(plan, "concat", concat);
  bind_op(plan, "linear_by_head", linear_by_head);
  bind_op(plan, "route", route);
  bind_op(plan, "sigmoid_route", sigmoid_route);
  bind_op(plan, "gather", gather);
  bind_op(plan, "experts", experts);
  bind_op(plan, "rms_norm", rms_norm);
  bind_op(plan, "layer_norm", layer_norm);
  bind_op(plan, "activate", activate);
  bind_op(plan, "rope_angles", rope_angles);
  bind_op(plan, "rope", rope);
  bind_op(plan, "attention", attention);
  bind_op(plan, "delta_net", delta_net);
  bind_op(plan, "causal_conv", causal_conv);
  bind_op(plan, "mamba", mamba);
  bind_op(plan, "output", output);
}

void bind_rounding(nb::module_& m) {
  m.def("add_column_moments", [](Array<const float> weights, Array<float> sums, Array<float> squares) {
    if (weights.ndim() != 2 || sums.size() != weights.shape(1) || squares.size() != sums.size())
      throw nb::value_error("the shapes do not fit together");
    const nb::gil_scoped_release released;
    return add_column_moments(weights.data(), weights.shape(0), sums.size(), sums.data(), squares.data());
  });
  m.def(
      "round_weights", [](Array<const float> weights, Array<const float> factors,
                          Array<const float> importance, int bits, Array<int8_t> codes, Array<float> scales) {
        const size_t inputs = factors.size();
        if (weights.ndim() != 2 || weights.shape(1) != inputs || importance.size() != inputs || inputs % 32 ||
            codes.size() != weights.size() || scales.size() != weights.size() / 32 || bits < 2 || bits > 8)
          throw nb::value_error("the shapes or the bits do not fit together");
        const nb::gil_scoped_release released;
        round_weights(weights.data(), weights.shape(0), inputs, factors.data(), importance.data(), bits,
                      codes.data(), scales.data());
      });
}

}  // namespace

NB_MODULE(_core, m) {
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Tier& tier : supported_tiers()) names.push_back(tier.name);
    return names;
  });
  m.def("runnable_isas", &runnable_tiers);
  m.def("unused_features", &unused_features);

  bind_rounding(m);

  nb::enum_<CacheType>(m, "CacheType")
      .value("float32", CacheType::kFloat32)
      .value("float16", CacheType::kFloat16)
      .value("int8", CacheType::kInt8);
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("gelu", Activation::kGelu)
      .value("relu", Activation::kRelu)
      .value("sigmoid", Activation::kSigmoid)
      .value("none", Activation::kNone);

  nb::class_<Domain>(m, "Domain").def(nb::init<int, int, std::vector<int>>());
  nb::class_<ProductCount>(m, "ProductCount")
      .def_ro("tasks", &ProductCount::tasks)
      .def_ro("weight_bytes", &ProductCount::weight_bytes)
      .def_ro("weights_read", &ProductCount::weights_read)
      .def_ro("inputs_read", &ProductCount::inputs_read);
  nb::class_<Machine>(m, "Machine")
      .def("__init__",
           [](Machine* self, size_t isa, std::vector<Domain> domains) {
             new (self) Machine(supported_tiers().at(isa), domains);
           })
      .def_prop_ro("rounds_inputs", [](Machine& self) { return self.rounded != nullptr; })
      .def_rw("census", &Machine::census)
      .def_prop_ro("joins", [](Machine& self) { return self.pool.rounds(); })
      .def("stop", [](Machine& self) { self.pool.stop(); });

  nb::class_<Matrix>(m, "Matrix")
      .def("__init__",
           [](Matrix* self, const Machine& machine, const std::string& format, Array<const uint8_t> panels,
              int outputs, int inputs, int block_inputs) {
             new (self) Matrix{reinterpret_cast<const std::byte*>(panels.data()),
                               machine.format(format),
                               outputs,
                               inputs,
                               panels.shape(1) * panels.shape(2),
                               block_inputs,
                               int(panels.shape(2))};
           })
      .def(
          "set_groups",
          [](Matrix& self, bool half_scales, std::optional<Array<int32_t>> order,
             std::optional<Array<float>> scales) {
            self.half_scales = half_scales;
            self.order = order ? order->data() : nullptr;
            self.input_scales = scales ? scales->data() : nullptr;
          },
          nb::arg(), nb::arg().none().noconvert(), nb::arg().none().noconvert());
  nb::class_<Norm>(m, "Norm")
      .def(nb::init<>())
      .def("__init__",
           [](Norm* self, Array<float> weight, float eps) { new (self) Norm{weight.data(), eps}; });
  nb::class_<Adapters>(m, "Adapters")
      .def(nb::init<>())
      .def("set", [](Adapters& self, int slot, Matrix down, Matrix up) { self[slot] = {down, up}; })
      .def("remove", [](Adapters& self, int slot) { self.erase(slot); });
  nb::class_<Linear>(m, "Linear")
      .def(
          "__init__",
          [](Linear* self, std::vector<Matrix> parts, std::optional<Array<float>> bias,
             const Adapters& adapters) {
            new (self) Linear{parts, bias ? bias->data() : nullptr, &adapters};
          },
          nb::arg(), nb::arg().none().noconvert(), nb::arg());
  nb::class_<Experts>(m, "Experts")
      .def("__init__", [](Experts* self, Machine& machine, std::vector<Linear> gate_up,
                          std::vector<Linear> down, Activation activation, float limit, float slope) {
        new (self) Experts{gate_up, down, activation, limit, slope};
        for (const Linear& layer : gate_up) place(machine, layer, self->gates_in_product());
        for (const Linear& layer : down) place(machine, layer, false);
      });
  nb::class_<CacheLayer>(m, "CacheLayer")
      .def("__init__", [](CacheLayer* self) { new (self) CacheLayer{nullptr, 0, 0, 0, CacheType::kFloat32}; })
      .def("__init__",
           [](CacheLayer* self, Bytes blocks, size_t offset, int block_pages, CacheType type, int group) {
             new (self) CacheLayer{reinterpret_cast<std::byte*>(blocks.data()) + offset,
                                   blocks.shape(1),
                                   int(blocks.shape(0)),
                                   block_pages,
                                   type,
                                   group};
           });
  nb::class_<AttentionShape>(m, "AttentionShape").def(nb::init<int, int, int, float, int, bool, float>());
  nb::class_<DeltaShape>(m, "DeltaShape")
      .def(nb::init<int, int, int, int, int>())
      .def_prop_ro("state_floats", &DeltaShape::state_floats);
  nb::class_<StateLayer>(m, "StateLayer")
      .def("__init__", [](StateLayer* self, Array<float> slots, size_t offset) {
        new (self) StateLayer{slots.data() + offset, slots.shape(1), int(slots.shape(0))};
      });
  bind_plan(m);
}
