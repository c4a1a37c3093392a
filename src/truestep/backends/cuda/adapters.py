"""LoRA adapters. Kernels find them through a table with a column for each slot, which CUDA graphs can hold.

So loading or unloading one uploads only its own weights and column, whatever its rank.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from truestep.backends.cuda.kernels import lora
from truestep.backends.protocol import LowRank
from truestep.errors import CheckpointError

FIRST_SLOTS = 64  # the table doubles when they are taken
UNCHANGED = 0  # the table's row for every matrix that no adapter has changed


class CudaAdapters:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        # It changes when the table grows. A CUDA graph captured before lacks launches, and reads the old one.
        self.version = 0
        self._dtype, self._device = dtype, device
        self._rehearsing = False
        self.clear()

    def clear(self) -> None:
        self._weights: dict[int, Tensor] = {}  # each slot's, end to end
        self._matrices: dict[str, int] = {}  # each one's row of the table
        # Experts' rows, by the first one's name, once used. Graphs read them until the version changes.
        self._of_experts: dict[str, Tensor] = {}
        self._table: Tensor | None = None

    def set(self, slot: int, changes: Mapping[str, LowRank]) -> None:
        """If it fails, nothing has changed."""
        packed, starts = self._pack(changes)
        weights = packed.to(self._device)
        new = [name for name in changes if name not in self._matrices]
        matrices = self._matrices | {name: row for row, name in enumerate(new, 1 + len(self._matrices))}
        entries = [[0] * lora.ENTRY_FIELDS.value] * (1 + len(matrices))
        for name, change in changes.items():
            addresses = [weights.data_ptr() + start * weights.itemsize for start in starts[name]]
            entries[matrices[name]] = [*addresses, len(change.down)]
        table = self._table_with_room(len(entries), slot + 1)
        table[:, slot] = torch.tensor(entries, dtype=torch.int64).to(self._device)
        if table is not self._table:
            self._table, self._matrices, self._of_experts = table, matrices, {}
            self.version += 1
        self._weights[slot] = weights

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Inside, every product launches the kernel, so a warm-up compiles it before any adapter comes."""
        self._table = self._table_with_room(1, 1)
        self._rehearsing = True
        try:
            yield
        finally:
            self._rehearsing = False

    def apply(self, name: str, x: Tensor, slots: Tensor, y: Tensor) -> None:
        """Add what each row's adapter changes in y, this matrix's product with x."""
        if self._table is not None and (self._rehearsing or name in self._matrices):
            lora.adapt(x, y, slots, self._table, self._matrices.get(name, UNCHANGED))

    def of_experts(self, names: Sequence[str]) -> Tensor | None:
        """These matrices' rows of the table, if any has been changed."""
        if not self._rehearsing and self._matrices.keys().isdisjoint(names):
            return None
        if names[0] not in self._of_experts:
            rows = [self._matrices.get(name, UNCHANGED) for name in names]
            self._of_experts[names[0]] = torch.tensor(rows, dtype=torch.int32, device=self._device)
        return self._of_experts[names[0]]

    def apply_to_pairs(self, experts: lora.ByExpert, x: Tensor, slots: Tensor, y: Tensor) -> None:
        assert self._table is not None
        lora.adapt(x, y, slots, self._table, experts)

    def _pack(self, changes: Mapping[str, LowRank]) -> tuple[Tensor, dict[str, list[int]]]:
        """One tensor on the host, and where each change's two halves start in it."""
        starts: dict[str, list[int]] = {name: [] for name in changes}
        end = 0
        for name, change in changes.items():
            for half in (change.down, change.up):
                starts[name].append(end)
                end += half.size + -half.size % lora.ALIGNMENT.value
        packed = torch.zeros(end, dtype=self._dtype)
        for name, change in changes.items():
            for start, half in zip(starts[name], (change.down, change.up.T), strict=True):
                stored = packed[start : start + half.size].view(half.shape).copy_(torch.tensor(half))
                if not stored.isfinite().all():
                    raise CheckpointError(f"the adapter's change to {name} is not finite in {self._dtype}")
        return packed, starts

    def _table_with_room(self, matrices: int, slots: int) -> Tensor:
        old = self._table
        capacity = FIRST_SLOTS if old is None else old.shape[1]
        if old is not None and matrices <= len(old) and slots <= capacity:
            return old
        while capacity < slots:
            capacity *= 2
        table = torch.zeros(
            matrices, capacity, lora.ENTRY_FIELDS.value, dtype=torch.int64, device=self._device
        )
        if old is not None:
            table[: len(old), : old.shape[1]] = old
        return table
