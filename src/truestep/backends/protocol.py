"""What a model may ask of a back end: the ops with their shape rules, and handles to weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal, NewType, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from truestep.backends.batch import Batch, StepResult
from truestep.backends.cache import Attention, Cache, CacheSpec, Recurrence
from truestep.backends.formats import QuantizedRows
from truestep.backends.graph import Graph, Node
from truestep.backends.graph import Rows as Rows
from truestep.errors import CheckpointError
from truestep.images import ROPE_AXES
from truestep.scores import Floats, Ints

Matrix = NewType("Matrix", object)  # [outputs, inputs] weights, with a `name` and a `shape`
Vector = NewType("Vector", object)  # flat, with a length

SHARDED = " + split over "  # in `Backend.arithmetic`, between one rank's and how the ranks share the work

Activation = Literal["silu", "gelu_tanh", "gelu", "relu", "sigmoid"]


@dataclass(frozen=True, kw_only=True)
class DeltaWeights:
    convolution: Vector  # [channels, taps], oldest tap first
    log_rate: Vector  # [value_heads]
    step_bias: Vector  # [value_heads]


@dataclass(frozen=True, kw_only=True)
class MambaWeights(DeltaWeights):
    convolution_bias: Vector  # [channels]
    skip: Vector  # [value_heads]


@dataclass(frozen=True)
class Clamp:
    """Before the activation, a gate becomes `min(gate, limit) * slope`.

    What it multiplies becomes `(clip(up, -limit, limit) + 1) / slope`.
    """

    limit: float
    slope: float


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Gated MLPs of one shape: `down(activation(gate) * up)`."""

    gate_up: Sequence[Matrix]  # each [2 * inner, width], gates first; or [inner, width], which gives both
    down: Sequence[Matrix]  # each [width, inner]
    activation: Activation
    gate_up_biases: Sequence[Vector] = ()  # for each expert, or for none
    down_biases: Sequence[Vector] = ()
    clamp: Clamp | None = None


@dataclass(frozen=True)
class Head:
    """Logits are `x @ weight.T + bias`, then `softcap * tanh(logits / softcap)`."""

    weight: Matrix
    bias: Vector | None = None
    softcap: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Rope:
    """Pair i of a head turns by `position[axes[i]] * frequencies[i]`, computed in float32."""

    frequencies: Floats
    axes: Ints
    magnitude: float = 1.0


@dataclass(frozen=True, eq=False)
class LowRank:
    """An adapter's change to one matrix: `x @ down.T @ up.T` is added to the matrix's output."""

    down: Floats  # [rank, inputs]
    up: Floats  # [outputs, rank], already scaled


class Ops:
    """Every op, with its shape rule. Calling one computes nothing: it adds a node to the graph."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._numbers = count()
        self._scope = ""

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Label the ops inside, for reports of NaN and Inf."""
        outer, self._scope = self._scope, name
        yield
        self._scope = outer

    def embed(self, table: Matrix) -> Rows:
        """Each token's row of the table, unless the batch gives that row's embedding (its first columns)."""
        return self._append("embed", _shape(table)[1], table=table)

    def embed_tokens(self, table: Matrix, stand_in: int) -> Rows:
        """Each token's row of the table. A row whose embedding the batch gives counts as token `stand_in`."""
        _require("embed_tokens", 0 <= stand_in < _shape(table)[0])
        return self._append("embed_tokens", _shape(table)[1], table=table, stand_in=stand_in)

    def embed_positions(self, table: Matrix) -> Rows:
        """The table's row for each token's first rope position."""
        return self._append("embed_positions", _shape(table)[1], table=table)

    def add_embeddings(self, x: Rows, part: int) -> Rows:
        """x, with the `part`th run of x's width of the batch's embeddings added to the rows that have one."""
        _require("add_embeddings", part >= 0, not x.readout)
        return self._append("add_embeddings", x.width, x=x, part=part)

    def inputs(self, width: int) -> Rows:
        """The batch's embeddings, for a program that starts after the embedding table."""
        return self._append("inputs", width, width=width)

    def readout_rows(self, x: Rows) -> Rows:
        """Only the rows whose output is needed."""
        return x if x.readout else self._append("readout_rows", x.width, x=x)

    def split(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]:
        """Consecutive groups of columns."""
        _require("split", sum(widths) == x.width)
        return self._append_many("split", widths, x=x, widths=list(widths))

    def concat(self, x: Rows, y: Rows) -> Rows:
        """The columns of x, then those of y."""
        return self._append("concat", x.width + y.width, x=x, y=y)

    def linear(self, x: Rows, weight: Matrix, bias: Vector | None = None, add: Rows | None = None) -> Rows:
        """`x @ weight.T + bias + add`, plus the change that each row's adapter makes to this matrix."""
        outputs = _check_product(x, weight, bias, add)
        return self._append("linear", outputs, x=x, weight=weight, bias=bias, add=add)

    def linear_by_head(self, x: Rows, weights: Sequence[Matrix]) -> Rows:
        """Each of x's equal runs of columns times a matrix of its own, side by side."""
        outputs, inputs = _shape(weights[0])
        _require("linear_by_head", x.width == len(weights) * inputs, len(set(map(_shape, weights))) == 1)
        return self._append("linear_by_head", len(weights) * outputs, x=x, weights=list(weights))

    def add(self, x: Rows, y: Rows) -> Rows:
        _require("add", y.width == x.width)
        return self._append("add", x.width, x=x, y=y)

    def mul(self, x: Rows, y: Rows) -> Rows:
        """A y of one column multiplies all of x's."""
        _require("mul", y.width in (1, x.width))
        return self._append("mul", x.width, x=x, y=y)

    def scale(self, x: Rows, factor: float) -> Rows:
        return self._append("scale", x.width, x=x, factor=float(factor))

    def scale_columns(self, x: Rows, factors: Vector) -> Rows:
        _require("scale_columns", x.width == _length(factors))
        return self._append("scale_columns", x.width, x=x, factors=factors)

    def clip(self, x: Rows, least: float, most: float) -> Rows:
        return self._append("clip", x.width, x=x, least=float(least), most=float(most))

    def route(self, logits: Rows, top_k: int, renormalize: bool) -> Sequence[Rows]:
        """The indices of each row's `top_k` highest logits, and their shares by softmax.

        Ties go to the first. With `renormalize`, the softmax is over the chosen logits alone.
        """
        _require("route", top_k <= logits.width)
        return self._append_many("route", [top_k] * 2, logits=logits, top_k=top_k, renormalize=renormalize)

    def sigmoid_route(
        self, logits: Rows, bias: Vector, top_k: int, groups: int, top_groups: int, renormalize: bool
    ) -> Sequence[Rows]:
        """Like `route`, but a share is the sigmoid of a logit, and experts are ranked by share plus bias.

        Only the `top_groups` of the equal groups of experts take part: those whose best two have the highest
        sum.
        """
        _require(
            "sigmoid_route",
            _length(bias) == logits.width,
            0 < top_groups <= groups,
            logits.width % groups == 0,
        )
        size = logits.width // groups
        _require("sigmoid_route", top_k <= top_groups * size, size > 1 or top_groups == groups)
        counts = {"top_k": top_k, "groups": groups, "top_groups": top_groups}
        return self._append_many(
            "sigmoid_route", [top_k] * 2, logits=logits, bias=bias, **counts, renormalize=renormalize
        )

    def gather(self, values: Vector, indices: Rows) -> Rows:
        """The value of each chosen expert, for `indices` from a router."""
        _require("gather", self._expert_count(indices) == _length(values))
        return self._append("gather", indices.width, values=values, indices=indices)

    def experts(self, x: Rows, chosen: Rows, shares: Rows, experts: Experts, add: Rows | None = None) -> Rows:
        """The sum of each row's chosen experts, each times its share, plus `add`.

        `chosen` comes from an op such as `route`, which reads `logits` with a column for each expert.
        """
        _require("experts", chosen.width == shares.width <= len(experts.gate_up) == len(experts.down))
        _require("experts", self._expert_count(chosen) == len(experts.down))
        outputs, inner = _shape(experts.gate_up[0])[0], _shape(experts.down[0])[1]
        _require(
            "experts", outputs == 2 * inner or (outputs == inner and not experts.clamp), _fits(add, x.width)
        )
        for matrices, biases, shape in (
            (experts.gate_up, experts.gate_up_biases, (outputs, x.width)),
            (experts.down, experts.down_biases, (x.width, inner)),
        ):
            _require("experts", {_shape(each) for each in matrices} == {shape})
            _require(
                "experts", not biases or [_length(each) for each in biases] == [shape[0]] * len(matrices)
            )
        return self._append("experts", x.width, x=x, chosen=chosen, shares=shares, experts=experts, add=add)

    def rms_norm(self, x: Rows, weight: Vector, eps: float) -> Rows:
        """Normalise each group of `len(weight)` columns."""
        _require("rms_norm", x.width % _length(weight) == 0)
        return self._append("rms_norm", x.width, x=x, weight=weight, eps=eps)

    def layer_norm(self, x: Rows, weight: Vector, bias: Vector, eps: float) -> Rows:
        _require("layer_norm", x.width == _length(weight) == _length(bias))
        return self._append("layer_norm", x.width, x=x, weight=weight, bias=bias, eps=eps)

    def activate(self, x: Rows, function: Activation, times: Rows | None = None) -> Rows:
        """`function(x) * times`."""
        _require("activate", _fits(times, x.width))
        return self._append("activate", x.width, x=x, function=function, times=times)

    def rope_angles(self, rope: Rope) -> Rows:
        """Each row's cosines, then its sines."""
        axes = rope.axes.tolist()
        _require("rope_angles", len(axes) == len(rope.frequencies), set(axes) <= set(range(ROPE_AXES)))
        return self._append("rope_angles", 2 * len(axes), rope=rope)

    def rope(self, x: Rows, angles: Rows, head_dim: int) -> Rows:
        """Rotate pairs (i, i + pairs) of each head. Columns beyond the pairs pass through."""
        _require("rope", x.width % head_dim == 0, angles.width <= head_dim)
        return self._append("rope", x.width, x=x, angles=angles, head_dim=head_dim)

    def attention(
        self,
        q: Rows,
        k: Rows,
        v: Rows,
        spec: Attention,
        sinks: Vector | None = None,
        distance_bias: Vector | None = None,
    ) -> Rows:
        """Write k and v to the cache, then attend to what the cache holds, rounded as it is there.

        A head's sink is the score of one more key, whose value is zero. `distance_bias` is for attention
        without a cache: `[heads, 2 * reach + 1]`, added to a score at `reach + the key's row - the query's`.
        No two rows of a segment may be further apart than the reach.
        """
        _require("attention", sinks is None or _length(sinks) == spec.heads)
        if distance_bias is not None:
            _require("attention", spec.layer is None, _length(distance_bias) % (2 * spec.heads) == spec.heads)
        _require("attention", not q.readout, spec.heads % spec.kv_heads == 0, (spec.window or 0) >= 0)
        _require("attention", q.width == spec.heads * spec.head_dim)
        _require("attention", k.width == v.width == spec.kv_heads * spec.head_dim)
        return self._append(
            "attention", q.width, q=q, k=k, v=v, spec=spec, sinks=sinks, distance_bias=distance_bias
        )

    def delta_net(self, qkv: Rows, a: Rows, b: Rows, weights: DeltaWeights, spec: Recurrence) -> Rows:
        """Carry each segment's state through its rows. A segment at position 0 starts from zeros.

        q, k and v are the SiLU of a causal convolution of `qkv`; each head of q and k is divided by
        `sqrt(its sum of squares + 1e-6)`. Then, for each value head, with its `[key_dim, value_dim]` state:
        `S *= exp(-exp(log_rate) * softplus(a + step_bias))`, `S += outer(k, sigmoid(b) * (v - k @ S))`,
        and the output is `q @ S / sqrt(key_dim)`.
        """
        heads = spec.value_heads
        _require("delta_net", not qkv.readout, min(spec.key_heads, spec.key_dim, spec.taps) > 0)
        _require("delta_net", qkv.width == spec.channels, heads % spec.key_heads == 0)
        _require("delta_net", _length(weights.convolution) == spec.channels * spec.taps)
        _require(
            "delta_net", {a.width, b.width, _length(weights.log_rate), _length(weights.step_bias)} == {heads}
        )
        return self._append(
            "delta_net", heads * spec.value_dim, qkv=qkv, a=a, b=b, weights=weights, spec=spec
        )

    def mamba(self, vkq: Rows, steps: Rows, weights: MambaWeights, spec: Recurrence) -> Rows:
        """Mamba-2, whose x, B and C are here v, k and q. States are carried as by `delta_net`.

        v, k and q are the SiLU of a causal convolution of `vkq`. With `t = softplus(steps + step_bias)`, for
        each value head: `S *= exp(-exp(log_rate) * t)`, `S += outer(k, t * v)`, and the output is
        `q @ S + skip * v`.
        """
        heads, by_head = spec.value_heads, (weights.log_rate, weights.step_bias, weights.skip)
        _require("mamba", not vkq.readout, min(spec.key_heads, spec.key_dim, spec.taps) > 0)
        _require(
            "mamba",
            vkq.width == spec.channels == _length(weights.convolution_bias),
            heads % spec.key_heads == 0,
        )
        _require("mamba", _length(weights.convolution) == spec.channels * spec.taps)
        _require("mamba", {steps.width, *map(_length, by_head)} == {heads})
        return self._append("mamba", heads * spec.value_dim, vkq=vkq, steps=steps, weights=weights, spec=spec)

    def causal_conv(self, x: Rows, convolution: Vector, spec: Recurrence) -> Rows:
        """Each column's latest values times its taps, which are `[channels, taps]`, the oldest first."""
        _require("causal_conv", not x.readout, spec.taps > 0, x.width == spec.channels)
        _require("causal_conv", _length(convolution) == spec.channels * spec.taps)
        return self._append("causal_conv", x.width, x=x, convolution=convolution, spec=spec)

    def _expert_count(self, chosen: Rows) -> int | None:
        """That of the router which made these rows, if one did."""
        router = next(node for node in reversed(self._nodes) if chosen in node.outputs)
        return router.inputs["logits"].width if "logits" in router.inputs else None

    def _append(self, op: str, width: int, /, **arguments: object) -> Rows:
        return self._append_many(op, [width], **arguments)[0]

    def _append_many(self, op: str, widths: Sequence[int], /, **arguments: object) -> Sequence[Rows]:
        """An op's inputs are all readout rows, or none is."""
        kinds = {value.readout for value in arguments.values() if isinstance(value, Rows)}
        _require(op, min(widths) > 0, len(kinds) <= 1)
        readout = op == "readout_rows" or True in kinds
        outputs = [Rows(next(self._numbers), width, readout) for width in widths]
        self._nodes.append(Node(op, arguments, outputs, self._scope))
        return outputs


Forward = Callable[[Ops], Rows]


def trace(forward: Forward, head: Head | None) -> Graph:
    """With a head, the graph ends in the readout rows that the head is to multiply."""
    ops = Ops()
    output = forward(ops)
    if head:
        _check_product(output, head.weight, head.bias, None)
        output = ops.readout_rows(output)
    return Graph(ops._nodes, output)


def _require(subject: str, *conditions: bool) -> None:
    if not all(conditions):
        raise CheckpointError(f"the model's shapes do not fit together in {subject}")


def _check_product(x: Rows, weight: Matrix, bias: Vector | None, add: Rows | None) -> int:
    """Returns its width."""
    outputs, inputs = _shape(weight)
    fits = x.width == inputs, bias is None or _length(bias) == outputs, _fits(add, outputs)
    _require(cast(Any, weight).name, *fits)
    return outputs


def _fits(optional: Rows | None, width: int) -> bool:
    return optional is None or optional.width == width


def _shape(matrix: Matrix) -> tuple[int, int]:
    outputs, inputs = cast(Any, matrix).shape
    return outputs, inputs


def _length(vector: Vector) -> int:
    return len(cast(Sized, vector))


class Program(Protocol):
    """The defaults are for a back end that computes at once, in the host's memory."""

    def run(self, batch: Batch) -> StepResult: ...

    def launch_layers(self, batch: Batch) -> None:
        """Start on the batch of the next `launch`, whose adjustments and masks are not known yet."""
        return

    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        """Start a batch. Any thread may call the result once, to wait for it, even after the next launch."""
        result = self.run(batch)
        return lambda: result

    def run_rows(self, batch: Batch) -> Floats:
        """The output of a program without a head. It may stay on a device, as another batch's embeddings."""
        hidden = self.run(batch).hidden
        assert hidden is not None
        return hidden

    def warm_up(self, rows: int, adapters: bool) -> None:
        """Compile and capture whatever steps of up to this many rows still need. Any thread may call it."""
        return


class Backend(Protocol):
    @property
    def description(self) -> str:
        """For the start-up line, such as `native (avx2, 8 threads)`."""

    @property
    def overlaps(self) -> bool:
        """Whether `launch` returns before the work is done, and fills in a batch's pending tokens."""

    @property
    def arithmetic(self) -> str | None:
        """With one `ARITHMETIC_VERSION`, the same text means the same bits. None promises nothing."""

    def release_memory(self) -> None:
        """Give the system what dropped weights and caches have left with the allocators."""

    def free_device_memory(self) -> int | None:
        """Bytes, on the device with the least; None where weights and cache are in the host's memory."""

    def matrix(
        self, name: str, shape: tuple[int, int], dtype: np.dtype[Any], rows: Iterable[NDArray[Any]]
    ) -> Matrix:
        """Copy in weights that arrive as consecutive groups of rows. Adapters find them by name."""

    def quantized_matrix(self, name: str, shape: tuple[int, int], rows: Iterable[QuantizedRows]) -> Matrix:
        """The same, for rows of one block format, or that share all but their codes, scales and offsets."""

    def stack(self, name: str, parts: Sequence[Matrix]) -> Matrix:
        """One matrix whose outputs are those of the parts, which may differ in format. Not for tables."""

    def keep_together(self, matrices: Sequence[Matrix]) -> None:
        """Says that an op will choose among these, as among experts, so that they may share one tensor."""

    def vector(self, values: Floats) -> Vector: ...

    def slot_bytes(self, spec: CacheSpec) -> list[int]:
        """The memory that one slot of each group takes."""

    def cache(self, spec: CacheSpec, capacities: Sequence[int]) -> Cache:
        """With this many slots in each group."""

    def compile(self, forward: Forward, head: Head | None, cache: Cache | None) -> Program:
        """With a head, the program reads out the logits of forward's rows; without, it returns them."""

    def set_adapter(self, slot: int, changes: Mapping[str, LowRank]) -> None:
        """Replace a slot's adapter for later launches, keyed by matrix name; an empty one frees it."""

    def close(self) -> None: ...
