"""From a model's `forward` to the instructions of each rank."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any, cast

import numpy as np

from truestep.backends.parallel.messages import Instruction, Joined, Select
from truestep.backends.parallel.placement import Placement, Placer, load_vocabulary
from truestep.backends.parallel.shares import Shares, whole
from truestep.backends.parallel.trace import Call, Tracer, Value
from truestep.backends.parallel.weights import LazyMatrix, Loader
from truestep.backends.protocol import Forward, Head, Matrix


def plan(forward: Forward, loader: Loader) -> tuple[list[list[Instruction]], int]:
    """Each rank's instructions, and the number of the rows that are their result, whole on every rank."""
    tracer = Tracer()
    result = cast(Value, forward(tracer))
    placements = _place(tracer.calls, result, loader)
    writer = _Writer(loader.ranks)
    for call in tracer.calls:
        writer.write(call, placements[call])
    return writer.instructions, writer.fetch(result, whole(result.width, loader.ranks), "")


def plan_head(head: Head, loader: Loader) -> list[Head]:
    """Every rank gathers all the logits, and so draws the same tokens."""
    loaded = load_vocabulary(loader, cast(LazyMatrix, head.weight))
    if loaded.cut.outputs.all():
        return [replace(head, weight=Matrix(loaded.held))] * loader.ranks
    gathers = _selections(loaded.cut.outputs, np.ones_like(loaded.cut.outputs))
    return [replace(head, weight=Matrix(Joined(loaded.held, gather))) for gather in gathers]


def _place(calls: Sequence[Call], result: Value, loader: Loader) -> dict[Call, Placement]:
    """Backwards, so that each op knows which columns the later ones want of it on each rank."""
    placer, placements = Placer(calls, loader), {}
    wanted = {result: whole(result.width, loader.ranks)}
    for call in reversed(calls):
        outputs = [wanted.pop(value, whole(value.width, loader.ranks)) for value in call.outputs]
        placements[call] = placement = placer.place(call, outputs)
        for name, value in call.rows.items():
            needed = placement.needs.get(name, whole(value.width, loader.ranks))
            wanted[value] = wanted[value] | needed if value in wanted else needed
    return placements


class _Writer:
    """Where an op needs other columns than its argument has, a selection goes in between."""

    def __init__(self, ranks: int) -> None:
        self.instructions: list[list[Instruction]] = [[] for _ in range(ranks)]
        self._made: dict[Value, tuple[int, Shares]] = {}
        self._numbers = count()

    def write(self, call: Call, placement: Placement) -> None:
        ranks = len(self.instructions)
        rows = {
            name: self.fetch(value, placement.needs.get(name, whole(value.width, ranks)), call.scope)
            for name, value in call.rows.items()
        }
        constants = [
            call.constants | {name: values[rank] for name, values in placement.constants.items()}
            for rank in range(ranks)
        ]
        numbers = self._append(call.op, call.scope, rows, constants, len(call.outputs))
        self._made.update(zip(call.outputs, zip(numbers, placement.gives, strict=True), strict=True))

    def fetch(self, value: Value, needed: Shares, scope: str) -> int:
        number, had = self._made[value]
        if np.array_equal(had, needed):
            return number
        constants = [{"function": selection} for selection in _selections(had, needed)]
        return self._append("apply", scope, {"x": number}, constants, 1)[0]

    def _append(
        self, op: str, scope: str, rows: dict[str, int], constants: Sequence[dict[str, Any]], outputs: int
    ) -> list[int]:
        numbers = [next(self._numbers) for _ in range(outputs)]
        for instructions, own in zip(self.instructions, constants, strict=True):
            instructions.append(Instruction(op=op, scope=scope, rows=rows, constants=own, outputs=numbers))
        return numbers


def _selections(had: Shares, needed: Shares) -> list[Select]:
    """They gather if any rank lacks a column, because all must take part."""
    places = had.cumsum(axis=1) - 1  # of each column among a rank's own
    if not (needed & ~had).any():
        return [Select(own[columns]) for own, columns in zip(places, needed, strict=True)]
    width, holders = int(had.sum(axis=1).max()), had.argmax(axis=0)
    gathered = holders * width + places[holders, np.arange(had.shape[1])]
    return [Select(gathered[columns], width) for columns in needed]
