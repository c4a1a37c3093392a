"""Qwen3.5: gated delta nets in most layers, and gated attention in the rest. Its tower is Qwen3-VL's."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from truestep.backends.cache import Attention, Recurrence
from truestep.backends.protocol import Ops, Rope, Rows
from truestep.checkpoints.naming import Naming
from truestep.models import qwen_vision
from truestep.models.blocks import Linear, SelfAttention
from truestep.models.checks import require_multiple, require_sizes
from truestep.models.decoder import Mixer
from truestep.models.dense import TEXT, Dense, layer_type, qkv_widths
from truestep.models.mixture import ROUTERS
from truestep.models.recurrent import SENSITIVE, DeltaNet, input_widths, require_attention
from truestep.models.rope import Parameters, interleaved_rope

DRAFT_LAYERS = "mtp.*"
EXACT = (*SENSITIVE, ROUTERS, "*.shared_expert_gate")
NAMING = replace(qwen_vision.NAMING, ignored=(DRAFT_LAYERS,), exact=EXACT)
TEXT_NAMING = Naming(
    base="model.", replaced={f"{TEXT}.": "model."}, ignored=(DRAFT_LAYERS, "visual.*"), exact=EXACT
)
SIZES = (
    *("linear_num_key_heads", "linear_num_value_heads"),
    *("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"),
)


@dataclass(frozen=True, kw_only=True)
class GatedAttention(SelfAttention):
    """`qkv` gives a gate for each output first."""

    def __call__(self, ops: Ops, x: Rows, angles: Rows | None) -> Rows:
        widths = qkv_widths(self.spec)
        gate, qkv = ops.split(self.qkv(ops, x), [widths["q_proj"], sum(widths.values())])
        return ops.activate(gate, "sigmoid", times=self.attend(ops, qkv, angles))


class Qwen35(Dense):
    neutral: ClassVar = {"attention_bias": False, "attn_output_gate": True, "hidden_act": "silu"}
    partial_rope = True
    norm_offset = 1

    def check(self) -> None:
        super().check()
        require_sizes(self.config, *SIZES)
        require_multiple(self.config, "linear_num_value_heads", "linear_num_key_heads")
        require_attention(self.config)

    def mixer(self, prefix: str, index: int) -> Mixer:
        kind = layer_type(self.config, index, "linear_attention")
        place = self.config.layer_types[:index].count(kind)
        if kind == "full_attention":
            return super().mixer(prefix, place)
        return self._delta_net(f"{prefix}.linear_attn", place)

    def attention(self, prefix: str, spec: Attention) -> SelfAttention:
        output = self.output(prefix, spec.heads * spec.head_dim)
        return GatedAttention(
            spec=spec, qkv=self.qkv(prefix, spec), output=output, qk_norms=self.qk_norms(prefix, spec)
        )

    def qkv(self, prefix: str, spec: Attention) -> Linear:
        """q_proj has each head's queries, then that head's gates. All the gates are moved to the front."""
        modules = {f"{prefix}.{name}": width for name, width in qkv_widths(spec).items()}
        q_proj = f"{prefix}.q_proj"
        modules[q_proj] *= 2
        by_head = np.arange(modules[q_proj], dtype=np.int32).reshape(spec.heads, 2, spec.head_dim)
        order = np.concatenate([by_head[:, 1], by_head[:, 0]]).ravel()
        return Linear(self.weights.matrix(modules, self.width, picks={q_proj: order}), bias=None)

    def make_rope(self, parameters: Parameters) -> Rope:
        """Text is at the same position on every axis, so the sections make no difference."""
        return super().make_rope({name: x for name, x in parameters.items() if name != "mrope_section"})

    def delta_input(self, prefix: str, spec: Recurrence) -> Linear:
        return Linear.load(self.weights, prefix, input_widths(spec), self.width, bias=False)

    def _delta_net(self, prefix: str, place: int) -> DeltaNet:
        config = self.config
        spec = Recurrence(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
            layer=place,
        )
        projections = self.delta_input(prefix, spec)
        return DeltaNet(self.weights, prefix, spec, projections, self.width, config.rms_norm_eps)


class Qwen35Vl(Qwen35):
    prefix = TEXT

    def make_rope(self, parameters: Parameters) -> Rope:
        parameters = {"mrope_section": [11, 11, 10], **parameters}
        return interleaved_rope(parameters, self.rope_width(parameters), self.config.max_position_embeddings)
