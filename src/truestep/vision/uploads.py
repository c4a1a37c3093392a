"""The tower adapters that servers have sent to an encoder worker."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import numpy as np

from truestep.backends.protocol import LowRank
from truestep.checkpoints.weights import Site
from truestep.errors import InvalidRequestError, TruestepError
from truestep.vision.protocol import TowerAdapter


class UnknownAdapterError(TruestepError):
    """The caller should upload the adapter, and ask again."""


def check_changes(changes: Mapping[str, LowRank], sites: Mapping[str, Site], max_rank: int) -> None:
    """The kernels trust an adapter's shapes, so nothing unchecked may reach them."""
    matrices = {site.matrix: site for site in sites.values() if site.in_tower}
    modules = Counter(site.matrix for site in sites.values())
    for name, change in changes.items():
        if name not in matrices:
            raise InvalidRequestError(f"the adapter changes {name!r:.200}, which the tower does not have")
        rank, site = len(change.down), matrices[name]
        found, wanted = (
            (change.down.shape, change.up.shape),
            ((rank, site.inputs), (site.matrix_outputs, rank)),
        )
        if found != wanted or not rank:
            raise InvalidRequestError(
                f"the adapter's {name} has shapes {found}, "
                f"not (rank, {site.inputs}) and ({site.matrix_outputs}, rank)"
            )
        # The ranks of a fused matrix's modules add up.
        if (each := math.ceil(rank / modules[name])) > max_rank:
            raise InvalidRequestError(f"{name} has rank {each}, but --max-lora-rank is {max_rank}")
        if not (np.isfinite(change.down).all() and np.isfinite(change.up).all()):
            raise InvalidRequestError(f"the adapter's {name} holds NaN or Inf")


@dataclass
class _Entry:
    slot: int
    users: int = 0


class UploadedAdapters:
    """Keeps those in use, and the `spare` others that were used last. For one thread."""

    def __init__(self, free: Callable[[int], object], spare: int) -> None:
        self._free, self._spare = free, spare
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._taken: set[int] = set()

    def __len__(self) -> int:
        return len(self._entries)

    @contextmanager
    def adding(self, digest: str) -> Iterator[int]:
        """A free slot, which the digest names once the caller has filled it."""
        slot = next(slot for slot in count() if slot not in self._taken)
        self._taken.add(slot)
        try:
            yield slot
            self._entries.setdefault(digest, _Entry(slot))  # another upload may have come first
            self._entries.move_to_end(digest)
        finally:
            if digest not in self._entries or self._entries[digest].slot != slot:
                self._release(slot)
            self._trim()

    @contextmanager
    def using(self, digest: str) -> Iterator[TowerAdapter]:
        entry = self._entries.get(digest)
        if entry is None:
            raise UnknownAdapterError(f"the adapter {digest:.64} is not here")
        entry.users += 1
        try:
            yield TowerAdapter(entry.slot, digest, {})  # the back end has its own copy of the changes
        finally:
            entry.users -= 1
            self._entries.move_to_end(digest)
            self._trim()

    def _trim(self) -> None:
        idle = [digest for digest, entry in self._entries.items() if not entry.users]
        for digest in idle[: -self._spare]:
            self._release(self._entries.pop(digest).slot)

    def _release(self, slot: int) -> None:
        self._free(slot)
        self._taken.remove(slot)
