"""`Ops` that compute nothing: they check shapes and write down what the model asked for."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate

from truestep.errors import CheckpointError
from truestep.ops.native import _core
from truestep.ops.native.cache import NativeCache
from truestep.ops.native.weights import LANES, STRIP, PackedMatrix, round_up
from truestep.ops.protocol import Activation, Attention, Rope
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
        self.borrowed.append(table)
        return self._record("embed", *table.parts, width=table.inputs)

    def inputs(self, width: int) -> Columns:
        return self._record("inputs", width=width)

    def add_embeddings(self, x: Columns, part: int) -> Columns:
        _require(part >= 0 and not x.buffer.readout, "add_embeddings")
        return self._record("add_embeddings", x, part, width=x.width)

    def readout_rows(self, x: Columns) -> Columns:
        return x if x.buffer.readout else self._record("readout_rows", x, width=x.width, readout=True)

    def split(self, x: Columns, widths: Sequence[int]) -> Sequence[Columns]:
        _require(sum(widths) == x.width, "split")
        starts = accumulate(widths, initial=x.first)
        return [replace(x, first=first, width=width) for first, width in zip(starts, widths, strict=False)]

    def linear(
        self, x: Columns, weight: PackedMatrix, bias: Floats | None = None, add: Columns | None = None
    ) -> Columns:
        _require(_alike(x, add, weight.outputs), weight.name)
        layer = self._layer(x, weight, bias)
        return self._record("linear", layer, x, add, width=weight.outputs, readout=x.buffer.readout)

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
        native = _core.Rope(rope.frequencies.tolist(), rope.axes.tolist(), rope.magnitude)
        return self._record("rope_angles", native, width=2 * len(rope.frequencies))

    def rope(self, x: Columns, angles: Columns, head_dim: int) -> Columns:
        _require(x.width % head_dim == 0 and angles.width <= head_dim and not x.buffer.readout, "rope")
        return self._record("rope", x, angles, head_dim, width=x.width)

    def attention(self, q: Columns, k: Columns, v: Columns, spec: Attention) -> Columns:
        if spec.head_dim > _core.MAX_HEAD_DIM:
            raise CheckpointError(f"head_dim {spec.head_dim} is above the limit of {_core.MAX_HEAD_DIM}")
        _require(q.width == spec.heads * spec.head_dim and spec.heads % spec.kv_heads == 0, "attention")
        _require(all(_alike(q, x, spec.kv_heads * spec.head_dim) for x in (k, v)), "attention")
        causal = spec.layer is not None
        shape = _core.AttentionShape(
            spec.heads, spec.kv_heads, spec.head_dim, spec.scale, spec.window or 0, causal
        )
        cache = _core.CacheLayer()
        if causal:
            assert self._cache is not None, "causal attention needs a cache"
            cache = self._cache.layers[spec.layer]
        return self._record("attention", shape, cache, q, k, v, width=q.width)

    def finish(self, x: Columns, head: PackedMatrix | None) -> None:
        if head is None:
            self.ops.append(Op("output", (x,), ""))
        else:
            _require(len(head.parts) == 1, head.name)
            self.ops.append(Op("read_out", (self._layer(x, head, None), self.readout_rows(x)), ""))

    def _layer(self, x: Columns, weight: PackedMatrix, bias: Floats | None) -> _core.Linear:
        _require(x.width == weight.inputs and (bias is None or len(bias) == weight.outputs), weight.name)
        adapters = self._adapters[weight.name]
        self.borrowed += [weight, bias, adapters]
        return _core.Linear(weight.parts, bias, adapters)

    def _record(self, method: str, *arguments: object, width: int, readout: bool = False) -> Columns:
        # Room for the strip that a linear op may write past the end. One more line makes the stride odd
        # in cache lines, so that rows do not share cache sets.
        out = Columns(Buffer(round_up(width, STRIP) + STRIP + LANES, readout), 0, width)
        self.ops.append(Op(method, (*arguments, out), self._scope))
        return out
