"""The parts that families share. Each holds handles to its weights, and is called with the ops to use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.ops.protocol import Activation, Attention, Matrix, Ops, Rows, Vector

# By their names in transformers.
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def find_activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise CheckpointError(f"hidden_act {name!r} is not supported; supported: {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Vector | None

    @classmethod
    def load(cls, weights: Weights, prefix: str, outputs: Mapping[str, int], inputs: int, bias: bool) -> Self:
        """Modules that read the same input become one matrix, so that they cost one op."""
        modules = {f"{prefix}.{name}": width for name, width in outputs.items()}
        biases = {f"{module}.bias": width for module, width in modules.items()}
        return cls(weights.matrix(modules, inputs), weights.vector(biases) if bias else None)

    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows:
        return ops.linear(x, self.weight, self.bias, add)


@dataclass(frozen=True)
class RmsNorm:
    weight: Vector
    eps: float

    @classmethod
    def load(cls, weights: Weights, module: str, width: int, eps: float) -> Self:
        return cls(weights.vector({f"{module}.weight": width}), eps)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.rms_norm(x, self.weight, self.eps)


class SelfAttention:
    """Grouped-query attention with rope. The caller applies `output`, so that it can drop rows first."""

    def __init__(self, weights: Weights, prefix: str, width: int, spec: Attention, bias: bool) -> None:
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.spec = spec
        self.widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv = Linear.load(weights, prefix, self.widths, width, bias)
        self.output = Linear.load(weights, prefix, {"o_proj": width}, queries, bias)

    def __call__(self, ops: Ops, x: Rows, angles: Rows) -> Rows:
        q, k, v = ops.split(self.qkv(ops, x), list(self.widths.values()))
        q = ops.rope(q, angles, self.spec.head_dim)
        k = ops.rope(k, angles, self.spec.head_dim)
        return ops.attention(q, k, v, self.spec)


class GatedMlp:
    def __init__(
        self, weights: Weights, prefix: str, width: int, inner: int, activation: Activation, bias: bool
    ) -> None:
        self.inner = inner
        self.activation = activation
        self.gate_up = Linear.load(weights, prefix, {"gate_proj": inner, "up_proj": inner}, width, bias)
        self.down = Linear.load(weights, prefix, {"down_proj": width}, inner, bias)

    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows:
        gate, up = ops.split(self.gate_up(ops, x), [self.inner, self.inner])
        return self.down(ops, ops.activate(gate, self.activation, times=up), add)
