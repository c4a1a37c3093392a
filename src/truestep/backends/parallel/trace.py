"""Ops that compute nothing, and write down what a model asks of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

from truestep.backends.cache import Attention, Recurrence
from truestep.backends.parallel.weights import LazyMatrix
from truestep.backends.protocol import Activation, DeltaWeights, Experts, Matrix, Rope, Rows, Vector


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for rows."""

    width: int


@dataclass(frozen=True, eq=False)
class Call:
    op: str
    scope: str
    rows: dict[str, Value]  # by parameter
    constants: dict[str, Any]  # the other arguments
    outputs: Sequence[Value]


class Tracer:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._scope = ""

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer, self._scope = self._scope, name
        try:
            yield
        finally:
            self._scope = outer

    def embed(self, table: Matrix) -> Rows:
        return self._call("embed", _shape(table)[1], table=table)

    def embed_positions(self, table: Matrix) -> Rows:
        return self._call("embed_positions", _shape(table)[1], table=table)

    def add_embeddings(self, x: Rows, part: int) -> Rows:
        return self._call("add_embeddings", _width(x), x=x, part=part)

    def inputs(self, width: int) -> Rows:
        return self._call("inputs", width, width=width)

    def readout_rows(self, x: Rows) -> Rows:
        return self._call("readout_rows", _width(x), x=x)

    def split(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]:
        return self._record("split", widths, {"x": x, "widths": widths})

    def linear(self, x: Rows, weight: Matrix, bias: Vector | None = None, add: Rows | None = None) -> Rows:
        return self._call("linear", _shape(weight)[0], x=x, weight=weight, bias=bias, add=add)

    def add(self, x: Rows, y: Rows) -> Rows:
        return self._call("add", _width(x), x=x, y=y)

    def scale(self, x: Rows, factor: float) -> Rows:
        return self._call("scale", _width(x), x=x, factor=factor)

    def experts(self, x: Rows, logits: Rows, experts: Experts, add: Rows | None = None) -> Rows:
        return self._call("experts", _width(x), x=x, logits=logits, experts=experts, add=add)

    def rms_norm(self, x: Rows, weight: Vector, eps: float) -> Rows:
        return self._call("rms_norm", _width(x), x=x, weight=weight, eps=eps)

    def layer_norm(self, x: Rows, weight: Vector, bias: Vector, eps: float) -> Rows:
        return self._call("layer_norm", _width(x), x=x, weight=weight, bias=bias, eps=eps)

    def activate(self, x: Rows, function: Activation, times: Rows | None = None) -> Rows:
        return self._call("activate", _width(x), x=x, function=function, times=times)

    def rope_angles(self, rope: Rope) -> Rows:
        return self._call("rope_angles", 2 * len(rope.frequencies), rope=rope)

    def rope(self, x: Rows, angles: Rows, head_dim: int) -> Rows:
        return self._call("rope", _width(x), x=x, angles=angles, head_dim=head_dim)

    def attention(self, q: Rows, k: Rows, v: Rows, spec: Attention) -> Rows:
        return self._call("attention", _width(q), q=q, k=k, v=v, spec=spec)

    def delta_net(self, qkv: Rows, a: Rows, b: Rows, weights: DeltaWeights, spec: Recurrence) -> Rows:
        width = spec.value_heads * spec.value_dim
        return self._call("delta_net", width, qkv=qkv, a=a, b=b, weights=weights, spec=spec)

    def _call(self, op: str, width: int, /, **arguments: object) -> Rows:
        return self._record(op, [width], arguments)[0]

    def _record(self, op: str, widths: Sequence[int], arguments: dict[str, object]) -> list[Rows]:
        rows = {name: x for name, x in arguments.items() if isinstance(x, Value)}
        constants = {name: x for name, x in arguments.items() if name not in rows}
        self.calls.append(Call(op, self._scope, rows, constants, [Value(width) for width in widths]))
        return [Rows(value) for value in self.calls[-1].outputs]


def _width(x: Rows) -> int:
    return cast(Value, x).width


def _shape(matrix: Matrix) -> tuple[int, int]:
    return cast(LazyMatrix, matrix).shape
