"""A gated delta net, in place of attention. It keeps a state of fixed size, not keys and values."""

from truestep.backends.cache import Recurrence
from truestep.backends.protocol import DeltaWeights, Ops, Rows
from truestep.checkpoints.weights import Weights
from truestep.models.blocks import Linear, RmsNorm

# Never rounded: they are small, and an error in them builds up along the sequence.
SENSITIVE = ("*.conv1d", "*.in_proj_a", "*.in_proj_b", "*.in_proj_ba")


class DeltaNet:
    """The caller applies `output`, as it does for attention."""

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
