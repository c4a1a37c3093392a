"""The parts that families share. Each holds handles to its weights, and is called with the ops to use."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from truestep.backends.cache import Attention
from truestep.backends.protocol import Activation, Matrix, Ops, Rows, Vector
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models.checks import require_epsilon

RowWise = Callable[[Ops, Rows], Rows]  # a block in which no row sees another, such as a norm

# By their names in transformers.
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def find_activation(name: str, field: str = "hidden_act") -> Activation:
    if name not in ACTIVATIONS:
        raise CheckpointError(f"{field} {name!r} is not supported; supported: {', '.join(ACTIVATIONS)}")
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

    @classmethod
    def load_convolution(
        cls, weights: Weights, module: str, outputs: int, kernel: tuple[int, ...], bias: bool
    ) -> Self:
        """One whose stride is its kernel, which makes it a matrix over flattened patches."""
        weight = weights.matrix({module: outputs}, *kernel)
        return cls(weight, weights.vector({f"{module}.bias": outputs}) if bias else None)

    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows:
        return ops.linear(x, self.weight, self.bias, add)


@dataclass(frozen=True)
class RmsNorm:
    weight: Vector
    eps: float

    def __post_init__(self) -> None:
        require_epsilon(self.eps)

    @classmethod
    def load(cls, weights: Weights, module: str, width: int, eps: float) -> Self:
        return cls(weights.vector({f"{module}.weight": width}), eps)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.rms_norm(x, self.weight, self.eps)


@dataclass(frozen=True)
class LayerNorm:
    weight: Vector
    bias: Vector
    eps: float

    def __post_init__(self) -> None:
        require_epsilon(self.eps)

    @classmethod
    def load(cls, weights: Weights, module: str, width: int, eps: float) -> Self:
        return cls(
            weights.vector({f"{module}.weight": width}), weights.vector({f"{module}.bias": width}), eps
        )

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class Scale:
    factor: float

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.scale(x, self.factor)


@dataclass(frozen=True)
class Chain:
    blocks: Sequence[RowWise]

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        for block in self.blocks:
            x = block(ops, x)
        return x


def unchanged(ops: Ops, x: Rows) -> Rows:
    """Stands where a family has no norm."""
    return x


@dataclass(frozen=True, kw_only=True)
class SelfAttention:
    """Grouped-query attention. The caller applies `output`, so that it can drop rows first."""

    spec: Attention
    qkv: Linear
    output: Linear
    qk_norms: tuple[RmsNorm, RmsNorm] | None = None
    sinks: Vector | None = None
    distance_bias: Vector | None = None

    def __call__(self, ops: Ops, x: Rows, angles: Rows | None) -> Rows:
        return self.attend(ops, self.qkv(ops, x), angles)

    def attend(self, ops: Ops, qkv: Rows, angles: Rows | None) -> Rows:
        spec = self.spec
        q, k, v = ops.split(qkv, [n * spec.head_dim for n in (spec.heads, spec.kv_heads, spec.kv_heads)])
        if self.qk_norms:
            q, k = self.qk_norms[0](ops, q), self.qk_norms[1](ops, k)
        if angles is not None:
            q, k = ops.rope(q, angles, spec.head_dim), ops.rope(k, angles, spec.head_dim)
        return self.mix(ops, q, k, v)

    def mix(self, ops: Ops, q: Rows, k: Rows, v: Rows) -> Rows:
        return ops.attention(q, k, v, self.spec, self.sinks, self.distance_bias)


def bidirectional(width: int, heads: int) -> Attention:
    head_dim = width // heads
    return Attention(
        heads=heads, kv_heads=heads, head_dim=head_dim, scale=1 / math.sqrt(head_dim), layer=None
    )


class PlainMlp:
    def __init__(
        self,
        weights: Weights,
        prefix: str,
        names: tuple[str, str],
        widths: tuple[int, int, int],
        activation: Activation,
    ) -> None:
        inputs, inner, outputs = widths
        self.activation = activation
        self.up = Linear.load(weights, prefix, {names[0]: inner}, inputs, True)
        self.down = Linear.load(weights, prefix, {names[1]: outputs}, inner, True)

    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows:
        return self.down(ops, ops.activate(self.up(ops, x), self.activation), add)


class GatedMlp:
    def __init__(
        self,
        weights: Weights,
        prefix: str,
        width: int,
        inner: int,
        activation: Activation,
        bias: bool = False,
        fused: bool = False,
    ) -> None:
        outputs = {"gate_up_proj": 2 * inner} if fused else {"gate_proj": inner, "up_proj": inner}
        self.inner = inner
        self.activation = activation
        self.gate_up = Linear.load(weights, prefix, outputs, width, bias)
        self.down = Linear.load(weights, prefix, {"down_proj": width}, inner, bias)

    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows:
        return self.down(ops, self.hidden(ops, x), add)

    def hidden(self, ops: Ops, x: Rows) -> Rows:
        gate, up = ops.split(self.gate_up(ops, x), [self.inner, self.inner])
        return ops.activate(gate, self.activation, times=up)


class Mlp(Protocol):
    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows: ...
