"""LoRA. A row goes through every adapter and keeps only its own one's part, so a graph serves any mix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from truestep.backends.batch import NO_ADAPTER
from truestep.backends.cuda.kernels.experts import Bank, Routing, routed_linear
from truestep.backends.cuda.kernels.linear import INVARIANT_TILE_INPUTS, Stored
from truestep.backends.cuda.weights import multiply
from truestep.backends.protocol import LowRank
from truestep.errors import CheckpointError

NOBODY = NO_ADAPTER - 1  # the owner of ranks that are padding: no row has this slot


@dataclass(frozen=True)
class _Changes:
    """Every adapter's change to one matrix, side by side along the rank."""

    down: Stored
    up: Stored
    owners: Tensor  # the slot of each rank


@dataclass(frozen=True)
class _ExpertChanges:
    down: list[Bank]
    up: list[Bank]
    owners: Tensor  # [experts, the most ranks]


class CudaAdapters:
    def __init__(self, dtype: torch.dtype, device: torch.device, batch_invariant: bool) -> None:
        self.version = 0  # a CUDA graph captured under another version reads freed tensors
        self._dtype, self._device, self._batch_invariant = dtype, device, batch_invariant
        self.clear()

    def clear(self) -> None:
        self._loaded: dict[int, Mapping[str, LowRank]] = {}
        self._changes: dict[str, _Changes] = {}
        self._of_experts: dict[str, _ExpertChanges | None] = {}  # by the first one's name, once used

    def set(self, slot: int, changes: Mapping[str, LowRank]) -> None:
        loaded = self._loaded | {slot: changes}
        names = {*changes, *self._loaded.get(slot, ())}
        merged = {name: each for name, each in self._changes.items() if name not in names}
        for name in names:
            if owners := {owner: each[name] for owner, each in loaded.items() if name in each}:
                merged[name] = self._merge(name, owners)
        self._loaded, self._changes, self._of_experts = loaded, merged, {}
        self.version += 1

    def apply(self, name: str, x: Tensor, slots: Tensor, y: Tensor) -> None:
        """Add what each row's adapter changes in y, this matrix's product with x."""
        if changes := self._changes.get(name):
            inner = multiply(x, [changes.down], self._batch_invariant)
            inner.masked_fill_(slots[:, None] != changes.owners, 0)
            y += multiply(inner, [changes.up], self._batch_invariant)

    def apply_to_pairs(
        self, names: Sequence[str], x: Tensor, slots: Tensor, routing: Routing, y: Tensor
    ) -> None:
        """The same for experts, where y has a row for each pair."""
        if names[0] not in self._of_experts:
            self._of_experts[names[0]] = self._gather([self._changes.get(name) for name in names])
        if changes := self._of_experts[names[0]]:
            # Nothing is written for an expert that no adapter changes.
            foreign = (changes.owners[routing.chosen] != slots[:, None, None]).flatten(0, 1)
            inner = routed_linear(x, changes.down, routing, self._batch_invariant).masked_fill_(foreign, 0)
            outer = routed_linear(inner, changes.up, routing, self._batch_invariant)
            y += outer.masked_fill_(foreign.all(1, keepdim=True), 0)

    def _merge(self, name: str, changes: Mapping[int, LowRank]) -> _Changes:
        # When batch-invariant, each adapter starts a tile, so that its bits do not depend on those before it.
        alignment = INVARIANT_TILE_INPUTS if self._batch_invariant else 16
        downs, ups, owners = [], [], []
        for slot, change in changes.items():
            rank = len(change.down)
            padding = -rank % alignment
            downs.append(np.pad(change.down, ((0, padding), (0, 0))))
            ups.append(np.pad(change.up, ((0, 0), (0, padding))))
            owners += [slot] * rank + [NOBODY] * padding
        down, up = (torch.from_numpy(each).to(self._dtype) for each in (np.vstack(downs), np.hstack(ups)))
        if not up.isfinite().all():  # times zero, it would spoil other adapters' rows
            raise CheckpointError(f"the adapter's change to {name} is not finite in {self._dtype}")
        return _Changes(
            Stored(down.contiguous().to(self._device), down.shape[1]),
            Stored(up.contiguous().to(self._device), up.shape[1]),
            torch.tensor(owners, dtype=torch.int32, device=self._device),
        )

    def _gather(self, experts: Sequence[_Changes | None]) -> _ExpertChanges | None:
        if not (ranks := max((len(each.owners) for each in experts if each), default=0)):
            return None
        owners = torch.full((len(experts), ranks), NOBODY, dtype=torch.int32, device=self._device)
        for row, each in zip(owners, experts, strict=True):
            if each:
                row[: len(each.owners)] = each.owners
        return _ExpertChanges(
            Bank.gather([[each.down] if each else [] for each in experts]),
            Bank.gather([[each.up] if each else [] for each in experts]),
            owners,
        )
