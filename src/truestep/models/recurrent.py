"""What stands in place of attention in hybrids. Each keeps a state of fixed size, not keys and values."""

import math
from typing import Any

import numpy as np

from truestep.backends.cache import Recurrence
from truestep.backends.protocol import DeltaWeights, MambaWeights, Ops, Rows
from truestep.checkpoints.gguf.architecture import Architecture
from truestep.checkpoints.gguf.tensors import computed, log_of_negated, reshaped
from truestep.checkpoints.tensors import StoredTensor
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models.blocks import Linear, RmsNorm

# Never rounded: they are small, and an error in them builds up along the sequence.
SENSITIVE = ("*.conv1d", "*.in_proj_a", "*.in_proj_b", "*.in_proj_ba")


class DeltaNet:
    """A gated delta net."""

    def __init__(
        self, weights: Weights, prefix: str, spec: Recurrence, projections: Linear, width: int, eps: float
    ) -> None:
        """The outputs of `projections` are those of `input_widths`, in that order."""
        heads, values = spec.value_heads, spec.value_heads * spec.value_dim
        self.spec = spec
        self.widths = list(input_widths(spec).values())
        self.input = projections
        self.weights = DeltaWeights(
            convolution=weights.vector({f"{prefix}.conv1d.weight": (spec.channels, 1, spec.taps)}),
            log_rate=weights.vector({f"{prefix}.A_log": heads}),
            step_bias=weights.vector({f"{prefix}.dt_bias": heads}),
        )
        self.norm = RmsNorm.load(weights, f"{prefix}.norm", spec.value_dim, eps)
        self.output = Linear.load(weights, prefix, {"out_proj": width}, values, bias=False)

    def __call__(self, ops: Ops, x: Rows, angles: Rows | None) -> Rows:
        qkv, gate, a, b = ops.split(self.input(ops, x), self.widths)
        recalled = ops.delta_net(qkv, a, b, self.weights, self.spec)
        return ops.activate(gate, "silu", times=self.norm(ops, recalled))


def input_widths(spec: Recurrence) -> dict[str, int]:
    heads, values = spec.value_heads, spec.value_heads * spec.value_dim
    return {"in_proj_qkv": spec.channels, "in_proj_z": values, "in_proj_a": heads, "in_proj_b": heads}


class Mamba:
    """Mamba-2."""

    def __init__(
        self, weights: Weights, prefix: str, spec: Recurrence, width: int, config: Any, eps: float
    ) -> None:
        if list(config.time_step_limit or (0, math.inf)) != [0, math.inf]:
            raise CheckpointError(f"time_step_limit={config.time_step_limit!r} is not supported")
        heads, values = spec.value_heads, spec.value_heads * spec.value_dim
        self.spec = spec
        self.widths = [values, spec.channels, heads]
        self.input = Linear.load(weights, prefix, {"in_proj": sum(self.widths)}, width, bias=False)
        self.weights = MambaWeights(
            convolution=weights.vector({f"{prefix}.conv1d.weight": (spec.channels, 1, spec.taps)}),
            convolution_bias=weights.vector({f"{prefix}.conv1d.bias": spec.channels}),
            log_rate=weights.vector({f"{prefix}.A_log": heads}),
            step_bias=weights.vector({f"{prefix}.dt_bias": heads}),
            skip=weights.vector({f"{prefix}.D": heads}),
        )
        # Each key head's values are normalised together, but every column has a weight of its own.
        self.norm = RmsNorm(
            weights.computed_vector(prefix, np.ones(values // spec.key_heads, np.float32)), eps
        )
        self.gains = weights.vector({f"{prefix}.norm.weight": values})
        self.output = Linear.load(weights, prefix, {"out_proj": width}, values, bias=False)

    def __call__(self, ops: Ops, x: Rows, angles: Rows | None) -> Rows:
        gate, vkq, steps = ops.split(self.input(ops, x), self.widths)
        gated = ops.activate(gate, "silu", times=ops.mamba(vkq, steps, self.weights, self.spec))
        return ops.scale_columns(self.norm(ops, gated), self.gains)


class GatedConvolution:
    """LFM2's: a few taps, with a gate before them and one after."""

    def __init__(self, weights: Weights, prefix: str, spec: Recurrence) -> None:
        width = spec.channels
        self.spec = spec
        self.input = Linear.load(weights, prefix, {"in_proj": 3 * width}, width, bias=False)
        self.taps = weights.vector({f"{prefix}.conv.weight": (width, 1, spec.taps)})
        self.output = Linear.load(weights, prefix, {"out_proj": width}, width, bias=False)

    def __call__(self, ops: Ops, x: Rows, angles: Rows | None) -> Rows:
        before, after, values = ops.split(self.input(ops, x), [x.width] * 3)
        return ops.mul(ops.causal_conv(ops.mul(before, values), self.taps, self.spec), after)


def require_attention(config: Any) -> None:
    """The cache counts a sequence's length in blocks of keys and values."""
    if "full_attention" not in config.layer_types:
        raise CheckpointError("layer_types must have at least one full_attention layer")


def mamba_modules(prefix: str) -> dict[str, str]:
    """By their names in GGUF."""
    names = {"ssm_in": "in_proj", "ssm_conv1d": "conv1d", "ssm_norm": "norm", "ssm_out": "out_proj"}
    names |= {"ssm_dt.bias": "dt_bias", "ssm_a": "A_log", "ssm_d": "D"}
    return {stored_as: f"{prefix}.{name}" for stored_as, name in names.items()}


class MambaGguf(Architecture):
    """For the architectures with Mamba-2 layers."""

    def restore(self, module: str, tensor: StoredTensor) -> StoredTensor:
        if not module.startswith("ssm_"):
            return super().restore(module, tensor)
        spec = self.recurrence
        if module in ("ssm_a", "ssm_d"):
            vector = reshaped(tensor, spec.value_heads)
            return log_of_negated(vector) if module == "ssm_a" else vector
        if module == "ssm_norm":  # it has a row for each group
            return computed(tensor, (math.prod(tensor.shape),), lambda: tensor.read().ravel())
        is_kernel = module == "ssm_conv1d" and len(tensor.shape) > 1
        return reshaped(tensor, spec.channels, 1, spec.taps) if is_kernel else tensor
