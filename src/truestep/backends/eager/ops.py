"""Runs a graph for one step, op by op, in float32."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from truestep.backends.batch import Batch
from truestep.backends.cache import Attention, Recurrence
from truestep.backends.eager.cache import EagerCache
from truestep.backends.eager.mixers import (
    bidirectional_attention,
    causal_attention,
    causal_conv,
    delta_net,
    mamba,
)
from truestep.backends.eager.weights import Adapters, EagerMatrix, Shard
from truestep.backends.graph import Graph
from truestep.backends.protocol import (
    Activation,
    DeltaWeights,
    Experts,
    Head,
    MambaWeights,
    Matrix,
    Rope,
)
from truestep.scores import Ints

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}


class EagerOps:
    """Has a method for each op of `Ops`, with tensors in place of rows and vectors."""

    def __init__(self, batch: Batch, cache: EagerCache | None, adapters: Adapters, debug: bool) -> None:
        self.anomalies: dict[int, str] = {}
        self._batch = batch
        self._cache = cache
        self._adapters = adapters
        self._debug = debug
        self._readout = False  # the running op has a row for each readout, not for each token

    def run(self, graph: Graph) -> Tensor:
        tensors: dict[int, Tensor] = {}
        for node, dead in graph.dead_after.items():
            self._readout = node.outputs[0].readout
            arguments = node.arguments.copy()
            for name, rows in node.inputs.items():
                arguments[name] = tensors[rows.number]
            made = getattr(self, node.op)(**arguments)
            for rows, tensor in zip(node.outputs, made if type(made) is tuple else (made,), strict=True):
                tensors[rows.number] = tensor
                if self._debug:
                    self._note_anomalies(node.label, tensor, self._rows())
            for rows in dead:
                del tensors[rows.number]
        return tensors[graph.output.number]

    def logits(self, x: Tensor, tile: slice, head: Head) -> Tensor:
        """For some of the readout rows."""
        y = self._head_product(x[tile], tile, head)
        if self._debug:
            self._note_anomalies("linear in the head", y, self._batch.readout_rows[tile])
        if not head.softcap:
            return y
        return torch.where(y.isinf(), y, (y / head.softcap).tanh_().mul_(head.softcap))  # an Inf must show

    def embed(self, table: Matrix) -> Tensor:
        batch = self._batch
        tokens = batch.token_ids.copy()
        tokens[batch.embedded_rows] = 0  # such a row's token need not be in the table
        x = _look_up(table, tokens)
        if len(batch.embedded_rows):
            x[torch.tensor(batch.embedded_rows)] = torch.tensor(batch.embeddings[:, : x.shape[1]])
        return x

    def embed_tokens(self, table: Matrix, stand_in: int) -> Tensor:
        tokens = self._batch.token_ids.copy()
        tokens[self._batch.embedded_rows] = stand_in
        return _look_up(table, tokens)

    def embed_positions(self, table: Matrix) -> Tensor:
        return _look_up(table, self._batch.rope_positions[:, 0])

    def add_embeddings(self, x: Tensor, part: int) -> Tensor:
        batch, y = self._batch, x.clone()
        if len(batch.embedded_rows):
            columns = slice(part * y.shape[1], (part + 1) * y.shape[1])
            y[torch.tensor(batch.embedded_rows)] += torch.tensor(batch.embeddings[:, columns])
        return y

    def inputs(self, width: int) -> Tensor:
        return torch.tensor(self._batch.embeddings).reshape(len(self._batch.token_ids), width)

    def readout_rows(self, x: Tensor) -> Tensor:
        return x[torch.tensor(self._batch.readout_rows)]

    def split(self, x: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
        return torch.split(x, widths, dim=1)

    def concat(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([x, y], dim=1)

    def linear_by_head(self, x: Tensor, weights: Sequence[Matrix]) -> Tensor:
        heads = zip(x.tensor_split(len(weights), dim=1), weights, strict=True)
        return torch.cat([self.linear(head, weight, None, None) for head, weight in heads], dim=1)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None, add: Tensor | None) -> Tensor:
        y = self._product(x, self._adapter_slots(), weight, bias)
        return y if add is None else y.add_(add)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def mul(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def scale_columns(self, x: Tensor, factors: Tensor) -> Tensor:
        return (x * factors).to(x.dtype)

    def clip(self, x: Tensor, least: float, most: float) -> Tensor:
        return x.clamp(least, most)

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        if renormalize:
            return chosen, logits.gather(1, chosen).softmax(1)
        return chosen, logits.softmax(1).gather(1, chosen)

    def sigmoid_route(
        self, logits: Tensor, bias: Tensor, top_k: int, groups: int, top_groups: int, renormalize: bool
    ) -> tuple[Tensor, Tensor]:
        weights = logits.float().sigmoid()
        scores = weights + bias
        if top_groups < groups:
            grouped = torch.unflatten(scores, 1, (groups, -1))
            ranked = grouped.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)
            left_out = ranked[:, top_groups:, None].expand(-1, -1, grouped.shape[2])
            scores = grouped.scatter(1, left_out, -torch.inf).flatten(1)
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        shares = weights.gather(1, chosen)
        return chosen, shares / (shares.sum(1, keepdim=True) + 1e-20) if renormalize else shares

    def gather(self, values: Tensor, indices: Tensor) -> Tensor:
        return values.index_select(0, indices.flatten()).view(indices.shape)

    def experts(
        self, x: Tensor, chosen: Tensor, shares: Tensor, experts: Experts, add: Tensor | None
    ) -> Tensor:
        y, every_slot = torch.zeros_like(x), self._adapter_slots()
        for expert in sorted(set(chosen.flatten().tolist())):
            mine, ranks = torch.where(chosen == expert)
            slots = every_slot[mine.numpy()]
            gate_up, down = (Shard.of(each[expert]).part for each in (experts.gate_up, experts.down))
            hidden = gate_up.multiply(x[mine], slots, self._adapters)
            if experts.gate_up_biases:
                hidden += cast(Tensor, experts.gate_up_biases[expert])
            result = down.multiply(self._gated(hidden, down.shape[1], experts), slots, self._adapters)
            if experts.down_biases:
                result += cast(Tensor, experts.down_biases[expert])
            y[mine] += result * shares[mine, ranks, None]
        y = Shard.of(experts.down[0]).join(y)
        return y if add is None else y + add

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        groups = torch.unflatten(x, 1, (-1, len(weight)))
        return (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps) * weight).flatten(1)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def activate(self, x: Tensor, function: Activation, times: Tensor | None) -> Tensor:
        y = ACTIVATIONS[function](x)
        return y if times is None else y * times

    def rope_angles(self, rope: Rope) -> Tensor:
        positions = self._batch.rope_positions[:, rope.axes].astype(np.float32)
        angles = torch.from_numpy(positions * rope.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.magnitude

    def rope(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        cos, sin = angles[:, None].chunk(2, dim=-1)
        pairs = cos.shape[-1]
        first, second, rest = torch.unflatten(x, 1, (-1, head_dim)).tensor_split([pairs, 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).flatten(1)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        spec: Attention,
        sinks: Tensor | None,
        distance_bias: Tensor | None,
    ) -> Tensor:
        q, k, v = (torch.unflatten(x, 1, (-1, spec.head_dim)) for x in (q, k, v))
        kv = torch.stack([k, v], dim=1)
        if spec.layer is None:
            return bidirectional_attention(q, kv, spec, self._batch, sinks, distance_bias).flatten(1)
        return causal_attention(q, kv, spec, self._batch, self._required_cache(), sinks).flatten(1)

    def delta_net(self, qkv: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, spec: Recurrence) -> Tensor:
        return delta_net(qkv, a, b, weights, spec, self._batch, self._required_cache())

    def mamba(self, vkq: Tensor, steps: Tensor, weights: MambaWeights, spec: Recurrence) -> Tensor:
        return mamba(vkq, steps, weights, spec, self._batch, self._required_cache())

    def causal_conv(self, x: Tensor, convolution: Tensor, spec: Recurrence) -> Tensor:
        return causal_conv(x, convolution, spec, self._batch, self._required_cache())

    def reshard(self, x: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
        """Sharding adds this op where a rank needs other columns than it has."""
        return select(x)

    def _gated(self, hidden: Tensor, inner: int, experts: Experts) -> Tensor:
        gate, up = hidden[:, :inner], hidden[:, -inner:]
        if clamp := experts.clamp:
            gate = gate.clamp(max=clamp.limit) * clamp.slope
            up = (up.clamp(-clamp.limit, clamp.limit) + 1) / clamp.slope
        return self.activate(gate, experts.activation, up)

    def _rows(self) -> Ints:
        """Which rows of the batch the running op has."""
        batch = self._batch
        return batch.readout_rows if self._readout else np.arange(len(batch.token_ids), dtype=np.int32)

    def _adapter_slots(self) -> Any:
        return self._batch.adapter_slots[self._rows()]

    def _product(self, x: Tensor, slots: Any, weight: Matrix, bias: Tensor | None) -> Tensor:
        shard = Shard.of(weight)
        y = shard.join(shard.part.multiply(x, slots, self._adapters))
        return y if bias is None else y.add_(bias)

    def _head_product(self, x: Tensor, tile: slice, head: Head) -> Tensor:
        slots = self._batch.adapter_slots[self._batch.readout_rows[tile]]
        return self._product(x, slots, head.weight, cast(Tensor | None, head.bias))

    def _required_cache(self) -> EagerCache:
        if self._cache is None:
            raise ValueError("this program needs a cache")
        return self._cache

    def _note_anomalies(self, label: str, values: Tensor, rows: Ints) -> None:
        bad_rows = rows[~values[: len(rows)].isfinite().all(dim=1).cpu().numpy()]
        segments = np.searchsorted(self._batch.segments["row"], bad_rows, side="right") - 1
        for segment in segments.tolist():
            self.anomalies.setdefault(segment, label)


def _look_up(table: Matrix, rows: Ints) -> Tensor:
    shard = Shard.of(table)
    if shard.part is table:
        return cast(EagerMatrix, table).widen(rows.copy())
    own = rows - shard.first_row
    nearest = own.clip(0, shard.part.shape[0] - 1)
    return shard.join(torch.where(torch.from_numpy(own == nearest)[:, None], shard.part.widen(nearest), 0))
