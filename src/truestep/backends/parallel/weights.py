"""Matrices wait, unread, until a program shows how to cut them. Then each rank gets its share alone."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.backends.parallel.messages import Held, Piece
from truestep.backends.parallel.processes import Workers
from truestep.backends.parallel.shares import Shares, deal, keeps_groups, whole, widen
from truestep.backends.protocol import LowRank
from truestep.backends.quantized import Quantized
from truestep.errors import CheckpointError

Group = NDArray[Any] | Quantized


@dataclass(frozen=True, eq=False)
class Cut:
    """Each rank's rows and columns of a matrix. It is cut along one of the two at most."""

    outputs: Shares
    inputs: Shares


@dataclass(frozen=True, eq=False)
class LoadedMatrix:
    held: Held
    cut: Cut


@dataclass(eq=False)
class LazyMatrix:
    name: str
    pieces: Sequence[Piece]  # several if it is a stack
    loaded: LoadedMatrix | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return sum(piece.shape[0] for piece in self.pieces), self.pieces[0].shape[1]


class ShardLoader:
    def __init__(self, workers: Workers) -> None:
        self.ranks = workers.count
        self._workers = workers
        # Adapters are cut to fit, and outlive the weights, so updated weights are cut as the first were.
        self._cuts: dict[tuple[str, tuple[int, int]], Cut] = {}

    def load(
        self, matrix: LazyMatrix, outputs: Shares | None = None, inputs: Shares | None = None
    ) -> LoadedMatrix:
        """An earlier cut of this matrix, or its quantised groups, may overrule the requested cut."""
        if matrix.loaded is None:
            rows, columns = matrix.shape
            requested = Cut(
                whole(rows, self.ranks) if outputs is None else outputs,
                whole(columns, self.ranks) if inputs is None or len(matrix.pieces) > 1 else inputs,
            )
            matrix.loaded = self._send(matrix, requested)
        return matrix.loaded

    def keep_together(self, matrices: Sequence[LazyMatrix]) -> None:
        """For matrices that are loaded."""
        held = [self.load(matrix).held for matrix in matrices]
        self._workers.call("keep_together", [(held,)] * self.ranks)

    def cut_adapter(self, changes: Mapping[str, LowRank]) -> list[dict[str, LowRank]]:
        """Cuts each change like its matrix, so that it is joined over the ranks with the product."""
        shares: list[dict[str, LowRank]] = [{} for _ in range(self.ranks)]
        for name, change in changes.items():
            if cut := self._cuts.get((name, (len(change.up), change.down.shape[1]))):  # else not loaded here
                for share, outputs, inputs in zip(shares, cut.outputs, cut.inputs, strict=True):
                    share[name] = LowRank(change.down[:, inputs], change.up[outputs])
        return shares

    def _send(self, matrix: LazyMatrix, requested: Cut) -> LoadedMatrix:
        key = (matrix.name, matrix.shape)
        cut = self._cuts.get(key, requested)
        shares: list[list[Piece]] = [[] for _ in range(self.ranks)]
        start = 0
        for piece in matrix.pieces:
            groups = iter(piece.groups)
            first = next(groups)
            if isinstance(first, Quantized) and not keeps_groups(_stored(first, cut.inputs), first.group):
                if key in self._cuts:
                    raise CheckpointError(
                        f"{matrix.name} is quantised in other groups than the served weights, "
                        "which --tensor-parallel-size has cut already"
                    )
                cut = replace(cut, inputs=_between_groups(first, piece.shape[1], self.ranks))
            own = replace(cut, outputs=cut.outputs[:, start : start + piece.shape[0]])
            for share, part in zip(shares, _cut_piece(piece, chain([first], groups), own), strict=True):
                if part.groups:
                    share.append(part)
            start += piece.shape[0]
        held = self._workers.make("matrix", [(matrix.name, pieces) for pieces in shares])
        self._cuts[key] = cut
        return LoadedMatrix(held, cut)


def _stored(rows: Quantized, inputs: Shares) -> Shares:
    """From inputs to the columns of codes that multiply them."""
    return inputs if rows.order is None else inputs[:, rows.order]


def _between_groups(rows: Quantized, width: int, ranks: int) -> Shares:
    """The inputs of an even number of whole groups for each rank."""
    stored = widen(deal(rows.scales.shape[1], ranks), rows.group)[:, :width]
    return stored if rows.order is None else stored[:, np.argsort(rows.order)]


def _cut_piece(piece: Piece, groups: Iterable[Group], cut: Cut) -> list[Piece]:
    shares: list[list[Group]] = [[] for _ in cut.outputs]
    start = 0
    for group in groups:
        for share, outputs, inputs in zip(shares, cut.outputs, cut.inputs, strict=True):
            if (rows := outputs[start : start + len(group)]).any():
                share.append(_columns(group if rows.all() else group[np.flatnonzero(rows)], inputs))
        start += len(group)
    return [
        Piece(piece.name, (int(outputs.sum()), int(inputs.sum())), piece.dtype, share)
        for share, outputs, inputs in zip(shares, cut.outputs, cut.inputs, strict=True)
    ]


def _columns(rows: Group, inputs: NDArray[np.bool_]) -> Group:
    if inputs.all():
        return rows
    if not isinstance(rows, Quantized):
        return _take(rows, inputs)
    stored = _stored(rows, inputs[None])[0]
    groups = stored[:: rows.group]
    place = np.cumsum(inputs, dtype=np.int32) - 1  # of each input among this rank's
    return replace(
        rows,
        codes=_take(rows.codes, groups.repeat(rows.group)),
        scales=_take(rows.scales, groups),
        offsets=None if rows.offsets is None else _take(rows.offsets, groups),
        order=None if rows.order is None else place[rows.order[stored]],
        input_scales=None if rows.input_scales is None else rows.input_scales[inputs],
    )


def _take(rows: NDArray[Any], wanted: NDArray[np.bool_]) -> NDArray[Any]:
    columns = np.flatnonzero(wanted)
    first, last = columns[0], columns[-1]
    # A slice is copied many times faster.
    return rows[:, first : last + 1].copy() if last - first < len(columns) else rows.take(columns, axis=1)
