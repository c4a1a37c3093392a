"""`Ops` that compute nothing: they check shapes and write down what the model asked for."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import cast

import numpy as np

from truestep.backends.cache import Attention, Recurrence
from truestep.backends.native import _core
from truestep.backends.native.cache import NativeCache, delta_shape
from truestep.backends.native.weights import LANES, PackedMatrix, round_up
from truestep.backends.protocol import Activation, DeltaWeights, Experts, Head, Rope
from truestep.errors import CheckpointError
from truestep.images import ROPE_AXES
from truestep.scores import Floats


@dataclass(frozen=True, eq=False)
class Buffer:
    stride: int
    readout: bool  # has a row for each readout, not for each token


@dataclass(frozen=True)
class Columns:
    """The native back end's `Rows`."""

    buffer: Buffer
    first: int
    width: int


@dataclass(frozen=True)
class Op:
    """A method of `_core.Plan` with its arguments, in which `Columns` and None stand for views."""

    method: str
    arguments: tuple[object, ...]
    scope: str


def _require(condition: bool, op: str) -> None:
    if not condition:
        raise CheckpointError(f"the model's shapes do not fit together in {op}")


def _alike(x: Columns, other: Columns | None, width: int) -> bool:
    return other is None or (other.width == width and other.buffer.readout == x.buffer.readout)


class Recorder:
    def __init__(self, cache: NativeCache | None, adapters: Mapping[str, _core.Adapters]) -> None:
        self.ops: list[Op] = []
        self.borrowed: list[object] = [cache]  # memory that the ops point to
        self._cache = cache
        self._adapters = adapters
        self._scope = ""

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer, self._scope = self._scope, name
        yield
        self._scope = outer

    def embed(self, table: PackedMatrix) -> Columns:
        return self._look_up("embed", table)

    def embed_positions(self, table: PackedMatrix) -> Columns:
        return self._look_up("embed_positions", table)

    def inputs(self, width: int) -> Columns:
        return self._record("inputs", width=width)

    def add_embeddings(self, x: Columns, part: int) -> Columns:
        _require(part >= 0 and not x.buffer.readout, "add_embeddings")
        return self._record("add_embeddings", x, part, width=x.width)

    def readout_rows(self, x: Columns) -> Columns:
        return x if x.buffer.readout else self._record("readout_rows", x, width=x.width, readout=True)

    def split(self, x: Columns, widths: Sequence[int]) -> Sequence[Columns]:
        _require(sum(widths) == x.width and min(widths) >= 0, "split")
        starts = accumulate(widths, initial=x.first)
        return [replace(x, first=first, width=width) for first, width in zip(starts, widths, strict=False)]

    def linear(
        self, x: Columns, weight: PackedMatrix, bias: Floats | None = None, add: Columns | None = None
    ) -> Columns:
        _require(_alike(x, add, weight.outputs), weight.name)
        layer = self._layer(x.width, weight, bias)
        unfused = (_core.Norm(), _core.Activation.none)
        return self._record("linear", layer, x, add, *unfused, width=weight.outputs, readout=x.buffer.readout)

    def add(self, x: Columns, y: Columns) -> Columns:
        _require(_alike(x, y, x.width), "add")
        return self._record("add", x, y, width=x.width, readout=x.buffer.readout)

    def scale(self, x: Columns, factor: float) -> Columns:
        return self._record("scale", x, float(factor), width=x.width, readout=x.buffer.readout)

    def experts(self, x: Columns, logits: Columns, experts: Experts, add: Columns | None = None) -> Columns:
        gate_up, down = (cast(Sequence[PackedMatrix], group) for group in (experts.gate_up, experts.down))
        _require(0 < experts.top_k <= len(gate_up) == len(down), "experts")
        _require(_alike(x, logits, len(down)) and _alike(x, add, x.width), "experts")
        inner = down[0].inputs
        _require(all(matrix.outputs == 2 * inner for matrix in gate_up), "experts")
        _require(all(matrix.outputs == x.width for matrix in down), "experts")
        native = _core.Experts(
            [self._layer(x.width, matrix, None) for matrix in gate_up],
            [self._layer(inner, matrix, None) for matrix in down],
            _core.Activation[experts.activation],
            experts.top_k,
            experts.renormalize,
        )
        return self._record("experts", native, x, logits, add, width=x.width, readout=x.buffer.readout)

    def rms_norm(self, x: Columns, weight: Floats, eps: float) -> Columns:
        _require(x.width % len(weight) == 0, "rms_norm")
        self.borrowed.append(weight)
        return self._record("rms_norm", x, weight, eps, width=x.width, readout=x.buffer.readout)

    def layer_norm(self, x: Columns, weight: Floats, bias: Floats, eps: float) -> Columns:
        _require(x.width == len(weight) == len(bias), "layer_norm")
        self.borrowed += [weight, bias]
        return self._record("layer_norm", x, weight, bias, eps, width=x.width, readout=x.buffer.readout)

    def activate(self, x: Columns, function: Activation, times: Columns | None = None) -> Columns:
        _require(_alike(x, times, x.width), "activate")
        native = _core.Activation[function]
        return self._record("activate", native, x, times, width=x.width, readout=x.buffer.readout)

    def rope_angles(self, rope: Rope) -> Columns:
        axes = rope.axes.tolist()
        _require(len(axes) == len(rope.frequencies) and set(axes) <= set(range(ROPE_AXES)), "rope_angles")
        native = _core.Rope(rope.frequencies.tolist(), axes, rope.magnitude)
        return self._record("rope_angles", native, width=2 * len(rope.frequencies))

    def rope(self, x: Columns, angles: Columns, head_dim: int) -> Columns:
        _require(x.width % head_dim == 0 and angles.width <= head_dim, "rope")
        _require(not x.buffer.readout and not angles.buffer.readout, "rope")
        return self._record("rope", x, angles, head_dim, width=x.width)

    def attention(self, q: Columns, k: Columns, v: Columns, spec: Attention) -> Columns:
        if spec.head_dim > _core.MAX_HEAD_DIM:
            raise CheckpointError(f"head_dim {spec.head_dim} is above the limit of {_core.MAX_HEAD_DIM}")
        _require(q.width == spec.heads * spec.head_dim and spec.heads % spec.kv_heads == 0, "attention")
        _require(all(_alike(q, x, spec.kv_heads * spec.head_dim) for x in (k, v)), "attention")
        _require(not q.buffer.readout and (spec.window or 0) >= 0, "attention")
        causal = spec.layer is not None
        shape = _core.AttentionShape(
            spec.heads, spec.kv_heads, spec.head_dim, spec.scale, spec.window or 0, causal, spec.softcap or 0
        )
        cache = _core.CacheLayer()
        if causal:
            assert self._cache is not None, "causal attention needs a cache"
            cache = self._cache.layers[spec]
        return self._record("attention", shape, cache, q, k, v, width=q.width)

    def delta_net(
        self, qkv: Columns, a: Columns, b: Columns, weights: DeltaWeights, spec: Recurrence
    ) -> Columns:
        convolution, *by_head = cast(list[Floats], [weights.convolution, weights.log_rate, weights.step_bias])
        heads = spec.value_heads
        _require(
            min(spec.key_heads, spec.key_dim, spec.taps) > 0 and heads % spec.key_heads == 0, "delta_net"
        )
        _require(qkv.width == spec.channels and not qkv.buffer.readout, "delta_net")
        _require(_alike(qkv, a, heads) and _alike(qkv, b, heads), "delta_net")
        _require(
            [len(x) for x in (convolution, *by_head)] == [spec.channels * spec.taps, heads, heads],
            "delta_net",
        )
        assert self._cache is not None, "a delta net needs a cache"
        by_tap = np.ascontiguousarray(convolution.reshape(-1, spec.taps).T)
        self.borrowed += [by_tap, *by_head]
        net, states = _core.DeltaNet(delta_shape(spec), by_tap, *by_head), self._cache.recurrences[spec]
        return self._record("delta_net", net, states, qkv, a, b, width=heads * spec.value_dim)

    def finish(self, x: Columns, head: Head | None) -> None:
        if head is None:
            self.ops.append(Op("output", (x,), ""))
        else:
            weight = cast(PackedMatrix, head.weight)
            _require(len(weight.parts) == 1, weight.name)
            layer = self._layer(x.width, weight, cast(Floats | None, head.bias))
            self.ops.append(Op("read_out", (layer, head.softcap or 0, self.readout_rows(x)), ""))

    def _look_up(self, method: str, table: PackedMatrix) -> Columns:
        self.borrowed.append(table)
        return self._record(method, *table.parts, width=table.inputs)

    def _layer(self, inputs: int, weight: PackedMatrix, bias: Floats | None) -> _core.Linear:
        _require(inputs == weight.inputs and (bias is None or len(bias) == weight.outputs), weight.name)
        adapters = self._adapters[weight.name]
        self.borrowed += [weight, bias, adapters]
        return _core.Linear(weight.parts, bias, adapters)

    def _record(self, method: str, *arguments: object, width: int, readout: bool = False) -> Columns:
        _require(width > 0, method)
        # A stride that is odd in cache lines, so that rows do not share cache sets.
        out = Columns(Buffer(round_up(width, 2 * LANES) + LANES, readout), 0, width)
        self.ops.append(Op(method, (*arguments, out), self._scope))
        return out
