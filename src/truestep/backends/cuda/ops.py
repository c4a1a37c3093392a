"""The ops of one step, on the device. None waits for it, or reads what a batch holds on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from truestep.backends.batch import NO_ADAPTER, Batch
from truestep.backends.cache import Attention, Recurrence
from truestep.backends.cuda import sdpa
from truestep.backends.cuda.cache import CudaCache
from truestep.backends.cuda.context import Context
from truestep.backends.cuda.inputs import Inputs, tile_rows
from truestep.backends.cuda.kernels import attention, linear, recurrence, rope, rowwise
from truestep.backends.cuda.kernels.experts import Bank, Routing, combine, route, routed_linear
from truestep.backends.cuda.weights import multiply
from truestep.backends.eager.ops import EagerOps, capped, required, unwrap
from truestep.backends.eager.weights import Shard
from truestep.backends.protocol import Activation, DeltaWeights, Experts, Head, Matrix, Rope, Rows, Vector
from truestep.scores import Ints

PROGRAMS_PER_PROCESSOR = 16  # what splitting contexts aims for; most splits of a short one are empty


@dataclass(eq=False)
class Sum:
    """Rows that are not added yet, because a norm that comes next can do that as it reads them."""

    x: Tensor
    y: Tensor
    rows: Ints

    @cached_property
    def values(self) -> Tensor:
        return self.x + self.y


@dataclass(eq=False)
class Turned:
    """Rows that are not turned yet, because attention can do that as it writes the cache."""

    x: Tensor
    angles: Tensor
    head_dim: int
    rows: Ints

    @cached_property
    def values(self) -> Tensor:
        return rope.rope(self.x, self.angles, self.head_dim)


class CudaOps(EagerOps):
    def __init__(
        self, context: Context, batch: Batch, inputs: Inputs, cache: CudaCache | None, tables: dict[Any, Any]
    ) -> None:
        """`tables` keeps what is uploaded once for a program. A step fills it before a graph is captured."""
        super().__init__(batch, cache, {}, context.debug)
        self.adapted = bool((batch.adapter_slots != NO_ADAPTER).any())
        self._context = context
        self._inputs = inputs
        self._tables = tables

    def embed(self, table: Matrix) -> Rows:
        x = self._look_up(table, self._inputs.token_ids)
        if len(self._inputs.embedded_rows):
            x[self._inputs.embedded_rows] = self._embeddings(0, x.shape[1])
        return self._result("embed", x, self._every_row)

    def embed_positions(self, table: Matrix) -> Rows:
        x = self._look_up(table, self._inputs.rope_positions[0])
        return self._result("embed_positions", x, self._every_row)

    def add_embeddings(self, x: Rows, part: int) -> Rows:
        y = unwrap(x).values
        if len(self._inputs.embedded_rows):
            y = y.index_add(0, self._inputs.embedded_rows, self._embeddings(part, y.shape[1]))
        return self._result("add_embeddings", y, self._every_row)

    def inputs(self, width: int) -> Rows:
        x = self._inputs.embeddings.view(torch.float32).view(len(self._every_row), width)
        return self._result("inputs", x.to(self._context.dtype), self._every_row)

    def readout_rows(self, x: Rows) -> Rows:
        rows = self._batch.readout_rows if len(self._batch.readout_rows) else np.zeros(1, np.int32)
        return self._result("readout_rows", unwrap(x).values.index_select(0, self._inputs.readout_rows), rows)

    def has_every_row(self, x: Rows) -> bool:
        return unwrap(x).rows is self._every_row

    def linear(self, x: Rows, weight: Matrix, bias: Vector | None = None, add: Rows | None = None) -> Rows:
        y = self._project(unwrap(x).values, self._adapter_slots(self.has_every_row(x)), weight, bias)
        return self._plus("linear", y, add, unwrap(x).rows)

    def logits(self, x: Tensor, every_row: bool, tile: slice, head: Head) -> Tensor:
        y = self._project(
            x[tile], self._adapter_slots(every_row)[tile], head.weight, head.bias, torch.float32
        )
        if self._debug:
            with self.scope("the head"):
                self._result("linear", y, (self._every_row if every_row else self._batch.readout_rows)[tile])
        return capped(y, head.softcap)

    def add(self, x: Rows, y: Rows) -> Rows:
        return self._plus("add", unwrap(x).values, y, unwrap(x).rows)

    def experts(self, x: Rows, logits: Rows, experts: Experts, add: Rows | None = None) -> Rows:
        routing = route(unwrap(logits).values, experts.top_k, experts.renormalize)
        slots = self._adapter_slots(self.has_every_row(x))
        gate, up = self._project_pairs(unwrap(x).values, slots, experts.gate_up, routing).chunk(2, dim=1)
        y = self._project_pairs(rowwise.activate(gate, experts.activation, up), slots, experts.down, routing)
        return self._plus("experts", Shard.of(experts.down[0]).join(combine(y, routing)), add, unwrap(x).rows)

    def rms_norm(self, x: Rows, weight: Vector, eps: float) -> Rows:
        return self._norm("rms_norm", x, weight, None, eps)

    def layer_norm(self, x: Rows, weight: Vector, bias: Vector, eps: float) -> Rows:
        return self._norm("layer_norm", x, weight, cast(Tensor, bias), eps)

    def activate(self, x: Rows, function: Activation, times: Rows | None = None) -> Rows:
        y = rowwise.activate(unwrap(x).values, function, None if times is None else unwrap(times).values)
        return self._result("activate", y, unwrap(x).rows)

    def rope_angles(self, rope: Rope) -> Rows:
        key, positions = (rope.axes.tobytes(), rope.frequencies.tobytes()), self._inputs.rope_positions
        if key not in self._tables:
            self._tables[key] = [
                torch.tensor(a, device=positions.device) for a in (rope.axes, rope.frequencies)
            ]
        axes, frequencies = self._tables[key]
        angles = positions.T.index_select(1, axes).float() * frequencies
        y = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.magnitude
        return self._result("rope_angles", y, self._every_row)

    def rope(self, x: Rows, angles: Rows, head_dim: int) -> Rows:
        return self._defer("rope", Turned(unwrap(x).values, unwrap(angles).values, head_dim, unwrap(x).rows))

    def attention(self, q: Rows, k: Rows, v: Rows, spec: Attention) -> Rows:
        inputs, context = self._inputs, self._context
        if spec.layer is None:
            if spec.window is not None:
                raise ValueError("attention without a cache cannot have a window")
            queries, keys, values = (unwrap(x).values for x in (q, k, v))
            group, blocks, block_size = 0, None, 0
        else:
            cache = required(self._cache)
            (group, store), blocks, block_size = cache.layers[spec.layer], inputs.blocks, cache.block_size
            queries, keys, angles = _unturned(q, k, spec)
            # All writes come first, because a segment may read blocks that another fills in this step.
            slots = inputs.cache_slots[group]
            queries = rope.rope_and_cache(queries, keys, unwrap(v).values, angles, store, slots)
            keys, values = store.unbind(1)
        out = queries.new_empty(queries.shape)
        if context.sdpa:
            tables = None if blocks is None else blocks[group * self._batch.blocks.shape[1] :]
            sdpa.attend(queries, keys, values, out, spec, self._batch.segments, tables, block_size)
        else:
            short_rows, long_rows = tile_rows(context.fixed)
            programs = 0 if context.fixed else PROGRAMS_PER_PROCESSOR * context.gpu.processors
            short = attention.Tiles(inputs.short_tiles[group], short_rows, programs)
            for tiles in (short, attention.Tiles(inputs.long_tiles[group], long_rows)):
                if len(tiles.table):
                    attention.attend(queries, keys, values, out, spec, tiles, blocks, block_size)
        return self._result("attention", out, self._every_row)

    def delta_net(self, qkv: Rows, a: Rows, b: Rows, weights: DeltaWeights, spec: Recurrence) -> Rows:
        stores, inputs = required(self._cache).states[spec.layer], self._inputs
        values = unwrap(qkv).values, unwrap(a).values, unwrap(b).values
        y = recurrence.delta_net(*values, weights, spec, stores, inputs.segments, inputs.state_slots)
        return self._result("delta_net", y, self._every_row)

    def _look_up(self, table: Matrix, ids: Tensor) -> Tensor:
        shard = Shard.of(table)
        (part,) = shard.part.parts
        x = ids.new_empty(len(ids), part.inputs, dtype=self._context.dtype)
        linear.look_up(ids, part, shard.first_row, x)
        return shard.join(x).contiguous()

    def _embeddings(self, part: int, width: int) -> Tensor:
        columns = self._inputs.embeddings.view(torch.float32)[:, part * width : (part + 1) * width]
        return columns.to(self._context.dtype)

    def _adapter_slots(self, every_row: bool) -> Tensor:
        return self._inputs.adapter_slots if every_row else self._inputs.readout_adapter_slots

    def _project(
        self, x: Tensor, slots: Tensor, weight: Matrix, bias: Vector | None, dtype: torch.dtype | None = None
    ) -> Tensor:
        shard = Shard.of(weight)
        y = multiply(x, shard.part.parts, self._context.fixed, dtype)
        if self.adapted:
            self._context.adapters.apply(shard.part.name, x, slots, y)
        y = shard.join(y).contiguous()
        return y if bias is None else y.add_(cast(Tensor, bias))

    def _project_pairs(self, x: Tensor, slots: Tensor, weights: Sequence[Matrix], routing: Routing) -> Tensor:
        if weights[0] not in self._tables:
            self._tables[weights[0]] = Bank.gather([Shard.of(each).part.parts for each in weights])
        y = routed_linear(x, self._tables[weights[0]], routing, self._context.fixed)
        if self.adapted:
            names = [Shard.of(each).part.name for each in weights]
            self._context.adapters.apply_to_pairs(names, x, slots, routing, y)
        return y

    def _norm(self, op: str, x: Rows, weight: Vector, bias: Tensor | None, eps: float) -> Rows:
        if isinstance(x, Sum) and "values" not in vars(x):
            x.values, y = rowwise.norm(x.x, x.y, cast(Tensor, weight), bias, eps)
        else:
            _, y = rowwise.norm(unwrap(x).values, None, cast(Tensor, weight), bias, eps)
        return self._result(op, y, unwrap(x).rows)

    def _plus(self, op: str, y: Tensor, add: Rows | None, rows: Ints) -> Rows:
        return self._result(op, y, rows) if add is None else self._defer(op, Sum(y, unwrap(add).values, rows))

    def _defer(self, op: str, later: Sum | Turned) -> Rows:
        return self._result(op, later.values, later.rows) if self._debug else Rows(later)


def _unturned(q: object, k: object, spec: Attention) -> tuple[Tensor, Tensor, Tensor | None]:
    """Queries and keys, and the angles that both have yet to turn by."""
    if (
        isinstance(q, Turned)
        and isinstance(k, Turned)
        and q.angles is k.angles
        and q.head_dim == k.head_dim == spec.head_dim
    ):
        return q.x, k.x, q.angles
    return unwrap(Rows(q)).values, unwrap(Rows(k)).values, None
