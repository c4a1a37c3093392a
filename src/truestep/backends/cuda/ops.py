"""The ops of one step, on the device. None waits for it, or reads what a batch holds on the host."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from truestep.backends.batch import NO_ADAPTER, Batch
from truestep.backends.cache import Attention, Recurrence
from truestep.backends.cuda import sdpa
from truestep.backends.cuda.adapters import CudaAdapters
from truestep.backends.cuda.device import Gpu
from truestep.backends.cuda.inputs import CudaCache, Inputs, tile_rows
from truestep.backends.cuda.kernels import attention, codes, linear, lora, recurrence, routing, rowwise
from truestep.backends.cuda.kernels.counters import new_counters
from truestep.backends.cuda.kernels.experts import combine, routed_linear
from truestep.backends.cuda.kernels.routing import Pairs
from truestep.backends.cuda.weights import PACKED_ROWS, CudaMatrix, banks, multiply
from truestep.backends.eager.ops import EagerOps
from truestep.backends.eager.weights import Shard
from truestep.backends.graph import Graph
from truestep.backends.protocol import (
    Activation,
    DeltaWeights,
    Experts,
    Head,
    MambaWeights,
    Matrix,
    Rope,
    Vector,
)
from truestep.errors import ConfigError

PROGRAMS_PER_PROCESSOR = 16  # what splitting contexts aims for; most splits of a short one are empty


@dataclass(frozen=True, kw_only=True)
class CudaContext:
    """What a back end shares with its programs and their steps."""

    gpu: Gpu
    dtype: torch.dtype
    adapters: CudaAdapters
    batch_invariant: bool  # no sum's order depends on the batch
    sdpa: bool
    debug: bool
    graph_sizes: tuple[int, ...]

    @contextmanager
    def allocating(self, what: str) -> Iterator[None]:
        with self.gpu.working():
            try:
                yield
            except torch.OutOfMemoryError:
                raise ConfigError(
                    f"{self.gpu.device} ({self.gpu.name}) has no memory left for {what}: see --quantization, "
                    "--max-memory-utilization, --max-num-batched-tokens and --tensor-parallel-size"
                ) from None


def row_classes(graph: Graph, most_rows: int) -> list[int]:
    """Counts of rows whose steps, between them, launch every tile of the products that a step can."""
    starts = {1, linear.FEW_ROWS + 1, linear.SOME_ROWS + 1, PACKED_ROWS + 1}
    for node in graph.nodes:
        if node.op == "experts":  # their tiles follow the pairs that an expert has on average
            experts, top_k = len(node.arguments["experts"].down), node.inputs["chosen"].width
            starts |= {-(-(most + 1) * experts // top_k) for most in (linear.FEW_ROWS, linear.SOME_ROWS)}
    return sorted(rows for rows in starts if rows <= most_rows)


class CudaOps(EagerOps):
    """An op that has no method here runs as on the eager back end, so that one must not wait either."""

    def __init__(
        self,
        context: CudaContext,
        batch: Batch,
        inputs: Inputs,
        cache: CudaCache | None,
        tables: dict[Any, Any],
    ) -> None:
        """`tables` keeps what is uploaded once for a program. A step fills it before a graph is captured."""
        super().__init__(batch, cache, {}, context.debug)
        self.adapted = bool((batch.adapter_slots != NO_ADAPTER).any())
        self._context = context
        self._inputs = inputs
        self._tables = tables
        if "counters" not in tables:
            tables["counters"] = new_counters(context.gpu.device)
        self._counters: Tensor = tables["counters"]

    def embed(self, table: Matrix) -> Tensor:
        x = self._look_up(table, self._inputs.token_ids)
        if len(self._inputs.embedded_rows):
            x[self._inputs.embedded_rows] = self._embeddings(0, x.shape[1])
        return x

    def embed_tokens(self, table: Matrix, stand_in: int) -> Tensor:
        tokens, rows = self._inputs.token_ids, self._inputs.embedded_rows
        return self._look_up(table, tokens.index_fill(0, rows.long(), stand_in) if len(rows) else tokens)

    def embed_positions(self, table: Matrix) -> Tensor:
        return self._look_up(table, self._inputs.rope_positions[0])

    def add_embeddings(self, x: Tensor, part: int) -> Tensor:
        rows = self._inputs.embedded_rows
        return x.index_add(0, rows, self._embeddings(part, x.shape[1])) if len(rows) else x

    def inputs(self, width: int) -> Tensor:
        x = self._inputs.embeddings.view(torch.float32).view(len(self._batch.token_ids), width)
        return x.to(self._context.dtype)

    def readout_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._inputs.readout_rows)

    def linear_by_head(self, x: Tensor, weights: Sequence[Matrix]) -> Tensor:
        """As experts that every row chooses, so that all the heads take one kernel."""
        chosen = torch.arange(len(weights), dtype=torch.int32, device=x.device).expand(len(x), -1)
        pairs = routing.list_pairs(chosen, len(weights), self._counters)
        heads = x.reshape(len(x) * len(weights), x.shape[1] // len(weights))
        return torch.unflatten(self._routed_product(heads, weights, (), pairs), 0, chosen.shape).flatten(1)

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        return self.route_and_list(logits, top_k, renormalize)[:2]

    def sigmoid_route(
        self, logits: Tensor, bias: Tensor, top_k: int, groups: int, top_groups: int, renormalize: bool
    ) -> tuple[Tensor, Tensor]:
        return self.route_and_list(logits, top_k, renormalize, bias, groups, top_groups)[:2]

    def route_and_list(
        self,
        logits: Tensor,
        top_k: int,
        renormalize: bool,
        bias: Tensor | None = None,
        groups: int = 1,
        top_groups: int = 1,
    ) -> tuple[Tensor, Tensor, Pairs]:
        pairs, shares = routing.route(logits, self._counters, top_k, renormalize, bias, groups, top_groups)
        return pairs.chosen, shares, pairs

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        shares: Tensor,
        experts: Experts,
        add: Tensor | None,
        pairs: Pairs | None = None,
    ) -> Tensor:
        pairs = pairs or routing.list_pairs(chosen, len(experts.down), self._counters)
        inner = Shard.of(experts.down[0]).part.shape[1]
        if self._can_gate_in_product(experts, inner):
            gated = self._routed_product(x, experts.gate_up, experts.gate_up_biases, pairs, experts)
        else:
            hidden = self._routed_product(x, experts.gate_up, experts.gate_up_biases, pairs)
            gated = self._gated(hidden, inner, experts)
        y = self._routed_product(gated, experts.down, experts.down_biases, pairs)
        y = Shard.of(experts.down[0]).join(combine(y, shares))
        return y if add is None else y + add

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.norm(x, None, weight, None, eps)[1]

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return rowwise.norm(x, None, weight, bias, eps)[1]

    def add_and_norm(
        self, x: Tensor, y: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return rowwise.norm(x, y, weight, bias, eps)

    def activate(self, x: Tensor, function: Activation, times: Tensor | None) -> Tensor:
        return rowwise.activate(x, function, times)

    def rope_angles(self, rope: Rope) -> Tensor:
        positions = self._inputs.rope_positions
        if rope not in self._tables:
            self._tables[rope] = [
                torch.tensor(a, device=positions.device) for a in (rope.axes, rope.frequencies)
            ]
        axes, frequencies = self._tables[rope]
        angles = positions.T.index_select(1, axes).float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.magnitude

    def rope(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        return rowwise.rope(x, angles, head_dim)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        spec: Attention,
        sinks: Tensor | None,
        distance_bias: Tensor | None,
        angles: Tensor | None = None,
        norms: rowwise.HeadNorms | None = None,
    ) -> Tensor:
        inputs, context = self._inputs, self._context
        group, seen = 0, attention.Context(k, v)
        if spec.layer is not None:
            cache = self._required_cache()
            (group, store), scales = cache.layers[spec.layer], cache.scales.get(spec.layer)
            # All writes come first, because a segment may read blocks that another fills in this step.
            q = rowwise.rope_and_cache(q, k, v, angles, norms, store, scales, inputs.cache_slots[group])
            seen = attention.Context(store[:, 0], store[:, 1], scales, inputs.blocks, cache.block_size)
        out = q.new_empty(q.shape)
        ahead = inputs.lookahead if spec.looks_ahead and len(inputs.lookahead) else None
        if context.sdpa:
            if sinks is not None or distance_bias is not None:
                raise ConfigError(
                    "this model's attention has sinks or a bias, which --attention-backend sdpa lacks"
                )
            if seen.blocks is not None:
                seen = replace(seen, blocks=seen.blocks[group * self._batch.blocks.shape[1] :])
            sdpa.attend(q, seen, out, spec, self._batch.segments, ahead)
            return out
        short_rows, long_rows = tile_rows(context.batch_invariant)
        programs = 0 if context.batch_invariant else PROGRAMS_PER_PROCESSOR * context.gpu.processors
        short = attention.Tiles(inputs.short_tiles[group], short_rows, programs)
        for tiles in (short, attention.Tiles(inputs.long_tiles[group], long_rows)):
            if len(tiles.table):
                attention.attend(q, seen, out, spec, tiles, self._counters, sinks, distance_bias, ahead)
        return out

    def delta_net(self, qkv: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, spec: Recurrence) -> Tensor:
        return recurrence.delta_net(qkv, a, b, weights, spec, self._states(spec))

    def mamba(self, vkq: Tensor, steps: Tensor, weights: MambaWeights, spec: Recurrence) -> Tensor:
        return recurrence.mamba(vkq, steps, weights, spec, self._states(spec))

    def causal_conv(self, x: Tensor, convolution: Tensor, spec: Recurrence) -> Tensor:
        return recurrence.causal_conv(x, convolution, spec, self._states(spec))

    def _states(self, spec: Recurrence) -> recurrence.States:
        (latest, matrices), inputs = self._required_cache().states[spec.layer], self._inputs
        chunked = inputs.long_tiles.numel() > 0 and not self._context.batch_invariant
        return recurrence.States(latest, matrices, inputs.segments, inputs.state_slots, chunked)

    def _look_up(self, table: Matrix, ids: Tensor) -> Tensor:
        shard = Shard.of(table)
        (part,) = shard.part.parts
        x = ids.new_empty(len(ids), part.inputs, dtype=self._context.dtype)
        codes.widen(part, x, ids, shard.first_row)
        return shard.join(x).contiguous()

    def _embeddings(self, part: int, width: int) -> Tensor:
        columns = self._inputs.embeddings.view(torch.float32)[:, part * width : (part + 1) * width]
        return columns.to(self._context.dtype)

    def _adapter_slots(self) -> Tensor:
        return self._inputs.readout_adapter_slots if self._readout else self._inputs.adapter_slots

    def _product(
        self, x: Tensor, slots: Tensor, weight: Matrix, bias: Tensor | None, dtype: torch.dtype | None = None
    ) -> Tensor:
        shard = Shard.of(weight)
        y = multiply(x, shard.part.parts, self._counters, self._context.batch_invariant, dtype)
        if self.adapted:
            self._context.adapters.apply(shard.part.name, x, slots, y)
        y = shard.join(y).contiguous()
        return y if bias is None else y.add_(bias)

    def _head_product(self, x: Tensor, tile: slice, head: Head) -> Tensor:
        slots = self._inputs.readout_adapter_slots[tile]
        return self._product(x, slots, head.weight, cast(Tensor | None, head.bias), torch.float32)

    def _can_gate_in_product(self, experts: Experts, inner: int) -> bool:
        """Not with adapters, which come before the activation; nor if the bits must not depend on them."""
        if self._context.batch_invariant or self._adapted_experts(experts.gate_up) is not None:
            return False
        return all(bank.stack.outputs == 2 * inner for bank in banks(_parts(experts.gate_up)))

    def _adapted_experts(self, weights: Sequence[Matrix]) -> Tensor | None:
        return self._context.adapters.of_experts([x.name for x in _parts(weights)]) if self.adapted else None

    def _routed_product(
        self,
        x: Tensor,
        weights: Sequence[Matrix],
        biases: Sequence[Vector],
        pairs: Pairs,
        gating: Experts | None = None,
    ) -> Tensor:
        if biases and weights[0] not in self._tables:
            self._tables[weights[0]] = torch.stack(cast(list[Tensor], biases))
        stacked = self._tables[weights[0]] if biases else None
        y = routed_linear(x, banks(_parts(weights)), stacked, pairs, self._context.batch_invariant, gating)
        if (matrices := self._adapted_experts(weights)) is not None:
            by_expert = lora.ByExpert(pairs.chosen, matrices)
            self._context.adapters.apply_to_pairs(by_expert, x, self._adapter_slots(), y)
        return y


def _parts(weights: Sequence[Matrix]) -> list[CudaMatrix]:
    """This rank's part of each."""
    return [cast(CudaMatrix, each.part if isinstance(each, Shard) else each) for each in weights]
