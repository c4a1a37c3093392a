"""The ops of one step, each computed at once, in float32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from truestep.backends.batch import Batch
from truestep.backends.cache import Attention, Recurrence
from truestep.backends.eager.attention import bidirectional_attention, causal_attention
from truestep.backends.eager.cache import EagerCache
from truestep.backends.eager.recurrence import delta_net
from truestep.backends.eager.weights import Adapters, EagerMatrix, Shard
from truestep.backends.protocol import Activation, DeltaWeights, Experts, Matrix, Rope, Rows, Vector
from truestep.scores import Ints

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True, eq=False)
class EagerRows:
    values: Tensor
    rows: Ints  # which rows of the batch these are, for their adapters and segments


def unwrap(x: Rows) -> EagerRows:
    return cast(EagerRows, x)


def required(cache: EagerCache | None) -> EagerCache:
    if cache is None:
        raise ValueError("this program needs a cache")
    return cache


def look_up(table: Matrix, rows: Ints) -> Tensor:
    shard = Shard.of(table)
    if shard.part is table:
        return cast(EagerMatrix, table).widen(rows.copy())
    own = rows - shard.first_row
    nearest = own.clip(0, shard.part.shape[0] - 1)
    return shard.join(torch.where(torch.from_numpy(own == nearest)[:, None], shard.part.widen(nearest), 0))


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    """An Inf stays, to be noticed."""
    return (
        torch.where(logits.isinf(), logits, (logits / softcap).tanh_().mul_(softcap)) if softcap else logits
    )


def route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their shares of its output."""
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : experts.top_k]
    if experts.renormalize:
        return chosen, logits.gather(1, chosen).softmax(1)
    return chosen, logits.softmax(1).gather(1, chosen)


class EagerOps:
    def __init__(self, batch: Batch, cache: EagerCache | None, adapters: Adapters, debug: bool) -> None:
        self.anomalies: dict[int, str] = {}
        self._batch = batch
        self._cache = cache
        self._adapters = adapters
        self._debug = debug
        self._every_row = np.arange(len(batch.token_ids), dtype=np.int32)
        self._scope = ""

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer, self._scope = self._scope, name
        try:
            yield
        finally:
            self._scope = outer

    def embed(self, table: Matrix) -> Rows:
        batch = self._batch
        tokens = batch.token_ids.copy()
        tokens[batch.embedded_rows] = 0  # such a row's token need not be in the table
        x = look_up(table, tokens)
        if len(batch.embedded_rows):
            x[torch.tensor(batch.embedded_rows)] = torch.tensor(batch.embeddings[:, : x.shape[1]])
        return self._result("embed", x, self._every_row)

    def embed_positions(self, table: Matrix) -> Rows:
        x = look_up(table, self._batch.rope_positions[:, 0])
        return self._result("embed_positions", x, self._every_row)

    def add_embeddings(self, x: Rows, part: int) -> Rows:
        batch, y = self._batch, unwrap(x).values.clone()
        if len(batch.embedded_rows):
            columns = slice(part * y.shape[1], (part + 1) * y.shape[1])
            y[torch.tensor(batch.embedded_rows)] += torch.tensor(batch.embeddings[:, columns])
        return self._result("add_embeddings", y, self._every_row)

    def inputs(self, width: int) -> Rows:
        x = torch.tensor(self._batch.embeddings).reshape(len(self._every_row), width)
        return self._result("inputs", x, self._every_row)

    def readout_rows(self, x: Rows) -> Rows:
        rows = self._batch.readout_rows
        return Rows(EagerRows(unwrap(x).values[torch.tensor(rows)], rows))

    def split(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]:
        parts = torch.split(unwrap(x).values, list(widths), dim=1)
        return [Rows(EagerRows(part, unwrap(x).rows)) for part in parts]

    def linear(self, x: Rows, weight: Matrix, bias: Vector | None = None, add: Rows | None = None) -> Rows:
        rows = unwrap(x).rows
        slots = self._batch.adapter_slots[rows]
        shard = Shard.of(weight)
        y = shard.join(shard.part.multiply(unwrap(x).values, slots, self._adapters))
        if bias is not None:
            y += cast(Tensor, bias)
        if add is not None:
            y += unwrap(add).values
        return self._result("linear", y, rows)

    def add(self, x: Rows, y: Rows) -> Rows:
        return self._result("add", unwrap(x).values + unwrap(y).values, unwrap(x).rows)

    def scale(self, x: Rows, factor: float) -> Rows:
        return self._result("scale", unwrap(x).values * factor, unwrap(x).rows)

    def experts(self, x: Rows, logits: Rows, experts: Experts, add: Rows | None = None) -> Rows:
        inputs, rows = unwrap(x).values, unwrap(x).rows
        chosen, shares = route(unwrap(logits).values, experts)
        y = torch.zeros_like(inputs)
        for expert in sorted(set(chosen.flatten().tolist())):
            mine, ranks = torch.where(chosen == expert)
            slots = self._batch.adapter_slots[rows[mine.numpy()]]
            gate_up, down = (Shard.of(each[expert]).part for each in (experts.gate_up, experts.down))
            gate, up = gate_up.multiply(inputs[mine], slots, self._adapters).chunk(2, dim=1)
            inner = ACTIVATIONS[experts.activation](gate) * up
            y[mine] += down.multiply(inner, slots, self._adapters) * shares[mine, ranks, None]
        y = Shard.of(experts.down[0]).join(y)
        return self._result("experts", y if add is None else y + unwrap(add).values, rows)

    def rms_norm(self, x: Rows, weight: Vector, eps: float) -> Rows:
        gain = cast(Tensor, weight)
        groups = torch.unflatten(unwrap(x).values, 1, (-1, len(gain)))
        y = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps) * gain
        return self._result("rms_norm", y.flatten(1), unwrap(x).rows)

    def layer_norm(self, x: Rows, weight: Vector, bias: Vector, eps: float) -> Rows:
        gain = cast(Tensor, weight)
        y = functional.layer_norm(unwrap(x).values, gain.shape, gain, cast(Tensor, bias), eps)
        return self._result("layer_norm", y, unwrap(x).rows)

    def activate(self, x: Rows, function: Activation, times: Rows | None = None) -> Rows:
        y = ACTIVATIONS[function](unwrap(x).values)
        return self._result("activate", y if times is None else y * unwrap(times).values, unwrap(x).rows)

    def rope_angles(self, rope: Rope) -> Rows:
        positions = self._batch.rope_positions[:, rope.axes].astype(np.float32)
        angles = torch.from_numpy(positions * rope.frequencies)
        y = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.magnitude
        return self._result("rope_angles", y, self._every_row)

    def rope(self, x: Rows, angles: Rows, head_dim: int) -> Rows:
        cos, sin = unwrap(angles).values[:, None].chunk(2, dim=-1)
        pairs = cos.shape[-1]
        heads = torch.unflatten(unwrap(x).values, 1, (-1, head_dim))
        first, second, rest = heads.tensor_split([pairs, 2 * pairs], dim=-1)
        y = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
        return self._result("rope", y.flatten(1), unwrap(x).rows)

    def attention(self, q: Rows, k: Rows, v: Rows, spec: Attention) -> Rows:
        queries, keys, values = (torch.unflatten(unwrap(x).values, 1, (-1, spec.head_dim)) for x in (q, k, v))
        kv = torch.stack([keys, values], dim=1)
        if spec.layer is None:
            y = bidirectional_attention(queries, kv, spec, self._batch)
        else:
            y = causal_attention(queries, kv, spec, self._batch, required(self._cache))
        return self._result("attention", y.flatten(1), self._every_row)

    def delta_net(self, qkv: Rows, a: Rows, b: Rows, weights: DeltaWeights, spec: Recurrence) -> Rows:
        inputs = (unwrap(qkv).values, unwrap(a).values, unwrap(b).values)
        y = delta_net(*inputs, weights, spec, self._batch, required(self._cache))
        return self._result("delta_net", y, self._every_row)

    def apply(self, x: Rows, function: Callable[[Tensor], Tensor]) -> Rows:
        """For collectives. The function keeps the rows, and leaves its argument as it was."""
        return self._result("apply", function(unwrap(x).values), unwrap(x).rows)

    def _result(self, op: str, values: Tensor, rows: Ints) -> Rows:
        if self._debug:
            bad_rows = rows[~values.isfinite().all(dim=1).cpu().numpy()]
            segments = np.searchsorted(self._batch.segments["row"], bad_rows, side="right") - 1
            for segment in segments.tolist():
                self.anomalies.setdefault(segment, f"{op} in {self._scope}" if self._scope else op)
        return Rows(EagerRows(values, rows))
