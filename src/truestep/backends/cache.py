"""What a model keeps between steps, as groups of layers that keep the same kind of thing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

SMALLEST_SCALE = 2.0**-60  # of an int8 cache, so that zeros can be divided by it


@dataclass(frozen=True, kw_only=True)
class Attention:
    """One attention layer, and so the cache that it needs."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    layer: int | None  # its place in the cache; None is bidirectional within a segment, with no cache
    window: int | None = None  # a token sees those that are fewer than this many positions away
    softcap: float | None = None  # scaled scores become `softcap * tanh(scores / softcap)`
    looks_ahead: bool = False  # rows also see their `Batch.lookahead`, which the window does not limit


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """One recurrent layer, and so the state that each sequence keeps for it, in float32.

    That is the latest inputs of a convolution, and a `[key_dim, value_dim]` matrix for each value head.
    """

    key_heads: int
    value_heads: int  # a multiple of key_heads; neighbours share a key head
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    layer: int  # its place in a state

    @classmethod
    def of_convolution(cls, channels: int, taps: int, layer: int) -> Self:
        """A convolution alone: its one head has no keys, and so an empty matrix."""
        return cls(key_heads=1, value_heads=1, key_dim=0, value_dim=channels, taps=taps, layer=layer)

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class Full:
    """Keys and values of every token. A slot holds one block of tokens, for all the group's layers."""

    layers: Sequence[Attention]


@dataclass(frozen=True)
class Window:
    """The same, for layers that see only the last `size` tokens, so that older blocks can be freed."""

    layers: Sequence[Attention]
    size: int


@dataclass(frozen=True)
class State:
    """Recurrent layers. A slot holds their state after some prefix, whatever its length."""

    layers: Sequence[Recurrence]


CacheGroup = Full | Window | State


def group_layers(layers: Iterable[Attention | Recurrence], context: int | None = None) -> list[CacheGroup]:
    """The groups in the order that a `Batch` relies on: `Full`, even if empty, any windows, any `State`.

    A window that covers the `context` frees nothing, and counts as full.
    """
    by_window: dict[int | None, list[Attention]] = {None: []}
    recurrent = []
    for layer in layers:
        if isinstance(layer, Recurrence):
            recurrent.append(layer)
        else:
            covers = context and layer.window and layer.window >= context
            by_window.setdefault(None if covers else layer.window, []).append(layer)
    groups: list[CacheGroup] = [Window(own, size) if size else Full(own) for size, own in by_window.items()]
    return [*groups, State(recurrent)] if recurrent else groups


@dataclass(frozen=True)
class CacheSpec:
    """A model's groups, and how keys and values are stored."""

    groups: Sequence[CacheGroup]
    block_size: int
    dtype: np.dtype[Any]

    @property
    def quantized(self) -> bool:
        """Whether each token's key and value, in each head, are int8 codes with a float32 scale.

        The scale is `max(largest magnitude / 127, SMALLEST_SCALE)`, and a code is `round(x / scale)`.
        """
        return self.dtype == np.int8

    @property
    def keeps_context(self) -> bool:
        """A text encoder keeps nothing, so it must take each prompt in one step."""
        return any(group.layers for group in self.groups)


class Cache(Protocol):
    """The slots of each group, on a back end. Memory is committed as it is first written."""

    def copy(self, group: int, source: int, destination: int) -> None: ...

    def read(self, group: int, slots: Sequence[int]) -> NDArray[np.uint8]:
        """A row of bytes for each slot, in a layout that only the same back end and spec can read."""

    def write(self, group: int, slots: Sequence[int], rows: NDArray[np.uint8]) -> None: ...
