"""A stack of layers between an embedding table and a head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from truestep.backends.cache import Attention, CacheGroup, Recurrence, group_layers
from truestep.backends.protocol import Head, Matrix, Ops, Rope, Rows
from truestep.models.blocks import Linear, Mlp, RowWise, unchanged


class Mixer(Protocol):
    """Attention, or what stands in its place. The caller applies `output`, so that it can drop rows first."""

    @property
    def spec(self) -> Attention | Recurrence: ...
    @property
    def output(self) -> Linear: ...

    def __call__(self, ops: Ops, x: Rows, angles: Rows | None) -> Rows: ...


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: RowWise
    attention: Mixer
    rope: Rope | None
    mlp_norm: RowWise
    mlp: Mlp

    def __call__(self, ops: Ops, x: Rows, angles: Rows | None, last: bool) -> Rows:
        attended = self.attention(ops, self.attention_norm(ops, x), angles)
        if last:
            # Every row's keys and values are cached now, and nothing later looks across rows.
            x, attended = ops.readout_rows(x), ops.readout_rows(attended)
        return self.finish(ops, x, attended)

    def finish(self, ops: Ops, x: Rows, attended: Rows) -> Rows:
        """The part that treats each row by itself."""
        x = self.attention.output(ops, attended, add=x)
        return self.mlp(ops, self.mlp_norm(ops, x), add=x)


@dataclass(frozen=True, kw_only=True)
class SandwichLayer(Layer):
    """Each branch passes through a norm or a factor before it joins the residual stream."""

    after_attention: RowWise
    after_mlp: RowWise

    def finish(self, ops: Ops, x: Rows, attended: Rows) -> Rows:
        x = ops.add(x, self.after_attention(ops, self.attention.output(ops, attended)))
        return ops.add(x, self.after_mlp(ops, self.mlp(ops, self.mlp_norm(ops, x))))


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A text encoder is one too: its attention is bidirectional, and it has no head."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    table: Matrix
    table_scale: float = 1
    position_table: Matrix | None = None
    embedding_norm: RowWise = unchanged
    layers: Sequence[Layer]
    norm: RowWise
    head: Head | None  # None for an embedding model
    deepstack: int = 0  # after each of this many layers, image rows gain further columns of their embeddings

    @property
    def image_width(self) -> int:
        """The columns of an image's embeddings."""
        return self.hidden_size * (1 + self.deepstack)

    @property
    def cache_groups(self) -> list[CacheGroup]:
        specs = dict.fromkeys(layer.attention.spec for layer in self.layers)  # layers may share one
        return group_layers((spec for spec in specs if spec.layer is not None), self.max_positions)

    def forward(self, ops: Ops) -> Rows:
        """The readout rows, ready for the head."""
        with ops.scope("the embedding"):
            x = self._embed(ops)
            ropes = dict.fromkeys(layer.rope for layer in self.layers)
            angles = {rope: ops.rope_angles(rope) if rope else None for rope in ropes}
        for index, layer in enumerate(self.layers):
            with ops.scope(f"layer {index}"):
                x = layer(ops, x, angles[layer.rope], last=index == len(self.layers) - 1)
                if index < self.deepstack:
                    x = ops.add_embeddings(x, 1 + index)
        with ops.scope("the final norm"):
            return self.norm(ops, x)

    def _embed(self, ops: Ops) -> Rows:
        x = ops.embed(self.table)
        if self.table_scale != 1:
            x = ops.scale(x, self.table_scale)
        if self.position_table is not None:
            x = ops.add(x, ops.embed_positions(self.position_table))
        return self.embedding_norm(ops, x)
