"""Which columns, heads or rows each rank has."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from truestep.backends.cache import Attention, CacheGroup, CacheSpec, Recurrence, State

Shares = NDArray[np.bool_]  # [ranks, width]

# Matrix products are fastest on multiples of this, and most quantised groups are this long.
RUN = 32


def whole(width: int, ranks: int) -> Shares:
    return np.broadcast_to(np.True_, (ranks, width))


def deal(count: int, ranks: int) -> Shares:
    """A run for each rank, as even as can be; or everything for all, if there are too few to go round."""
    if count < ranks:
        return whole(count, ranks)
    return np.equal(np.arange(count) * ranks // count, np.arange(ranks)[:, None])


def evenly(width: int, ranks: int) -> Shares:
    run = RUN if width >= RUN * ranks else 1
    return widen(deal(-(-width // run), ranks), run)[:, :width]


def widen(shares: Shares, width: int) -> Shares:
    """From heads or groups to their columns."""
    return shares.repeat(width, axis=1)


def keeps_groups(shares: Shares, group: int) -> bool:
    """Whether each rank has all or none of each group of columns."""
    return np.array_equal(shares, widen(shares[:, ::group], group)[:, : shares.shape[1]])


def grouped_heads(heads: int, groups: int, ranks: int) -> tuple[Shares, Shares]:
    """Heads, and the key heads that groups of them read. With too few of those, several ranks hold each."""
    size = heads // groups
    if heads < ranks or groups >= ranks:
        keys = deal(groups, ranks)
        return widen(keys, size), keys
    keys = deal(ranks, groups).T
    shares = np.zeros((ranks, groups, size), np.bool_)
    for group, holders in enumerate(keys.T):
        shares[holders, group] = deal(size, int(holders.sum()))
    return shares.reshape(ranks, heads), keys


def attention_heads(spec: Attention, ranks: int) -> tuple[Shares, Shares]:
    return grouped_heads(spec.heads, spec.kv_heads, ranks)


def recurrence_heads(spec: Recurrence, ranks: int) -> tuple[Shares, Shares]:
    return grouped_heads(spec.value_heads, spec.key_heads, ranks)


def attention_specs(spec: Attention, ranks: int) -> list[Attention]:
    counts = (shares.sum(axis=1).tolist() for shares in attention_heads(spec, ranks))
    return [replace(spec, heads=heads, kv_heads=keys) for heads, keys in zip(*counts, strict=True)]


def recurrence_specs(spec: Recurrence, ranks: int) -> list[Recurrence]:
    counts = (shares.sum(axis=1).tolist() for shares in recurrence_heads(spec, ranks))
    return [replace(spec, value_heads=heads, key_heads=keys) for heads, keys in zip(*counts, strict=True)]


def cache_specs(spec: CacheSpec, ranks: int) -> list[CacheSpec]:
    def share(group: CacheGroup, rank: int) -> CacheGroup:
        if isinstance(group, State):
            return State([recurrence_specs(layer, ranks)[rank] for layer in group.layers])
        return replace(group, layers=[attention_specs(layer, ranks)[rank] for layer in group.layers])

    return [replace(spec, groups=[share(group, rank) for group in spec.groups]) for rank in range(ranks)]
