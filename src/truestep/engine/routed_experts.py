"""Recording the experts that each token is routed to, for trainers that replay a mixture's routing.

A token's experts are kept beside its keys and values, by cache slot, so that a prefix hit brings them along.
The model is cut in two before its head, as for a draft layer, so that no back end needs a second output.
"""

import re
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from truestep.backends.batch import Batch, StepResult
from truestep.backends.cache import Cache
from truestep.backends.graph import Node, Rows
from truestep.backends.protocol import Backend, Ops, Program, trace
from truestep.core.sequence import Sequence
from truestep.core.step import Runner, Step
from truestep.engine.speculation.draft_layer import all_rows, with_inputs, without_head
from truestep.errors import ConfigError
from truestep.models.family import TextModel
from truestep.request import Routes

# An expert's index leaves the graph as two digits, since bfloat16 holds whole numbers only up to this.
_BASE = 256


@dataclass(frozen=True, kw_only=True)
class ResultWithRoutes(StepResult):
    routes: Routes  # for each of the batch's rows


class RoutingProgram(Program):
    def __init__(self, backend: Backend, decoder: TextModel, cache: Cache, config: Any) -> None:
        mixtures = [node for node in trace(decoder.forward, None).nodes if node.op == "experts"]
        if not mixtures or decoder.head is None:
            raise ConfigError("--enable-return-routed-experts needs a mixture of experts that generates")
        chosen = [node.inputs["chosen"] for node in mixtures]  # every trace numbers its rows alike
        self.shape = (config.num_hidden_layers, chosen[0].width)
        self._layers, self._width = list(map(_layer_of, mixtures)), decoder.hidden_size
        indices = np.arange(len(mixtures[0].arguments["experts"].down), dtype=np.float32)
        digits = [backend.vector(digit) for digit in np.divmod(indices, _BASE)]

        def forward(ops: Ops) -> Rows:
            hidden = decoder.forward(ops)
            parts = [ops.readout_rows(ops.gather(digit, own)) for digit in digits for own in chosen]
            return ops.concat(ops.readout_rows(hidden), reduce(ops.concat, parts))

        self._body = backend.compile(forward, None, cache)
        self._head = backend.compile(lambda ops: ops.inputs(decoder.hidden_size), decoder.head, cache)

    def run(self, batch: Batch) -> StepResult:
        images = {name: getattr(batch, name) for name in ("embedded_rows", "embeddings", "lookahead")}
        body = self._body.run(replace(without_head(batch, all_rows(batch)), **images))
        assert body.hidden is not None
        hidden, digits = np.hsplit(body.hidden, [self._width])
        head = self._head.run(with_inputs(batch, np.ascontiguousarray(hidden)))
        high, low = np.hsplit(digits, 2)
        routes = np.zeros((len(hidden), *self.shape), np.int16)
        routes[:, self._layers] = (high * _BASE + low).reshape(len(hidden), len(self._layers), -1)
        anomalies = head.anomalies | body.anomalies
        return ResultWithRoutes(
            scores=head.scores, finite=head.finite, anomalies=anomalies, graphed=body.graphed, routes=routes
        )

    def warm_up(self, rows: int, adapters: bool) -> None:
        for program in (self._body, self._head):
            program.warm_up(rows, adapters)


def _layer_of(mixture: Node) -> int:
    """Its number in the checkpoint, which is how trainers count."""
    found = re.search(r"layers\.(\d+)\.", cast(Any, mixture.arguments["experts"].down[0]).name)
    assert found
    return int(found[1])


@dataclass(frozen=True, kw_only=True)
class RoutingRunner(Runner):
    """Its steps must not overlap, since it reads and writes the routes as each one finishes."""

    by_slot: NDArray[np.int16]  # [blocks, block size, layers, experts for each token]
    # How many of each sequence's `routes` are final.
    known: WeakKeyDictionary[Sequence, int] = field(default_factory=WeakKeyDictionary)

    @classmethod
    def of(cls, program: RoutingProgram, cache: Cache, blocks: tuple[int, int], **rest: Any) -> Self:
        """`blocks` is their number and their size. Memory is committed as they are used."""
        return cls(program, cache, by_slot=np.zeros((*blocks, *program.shape), np.int16), **rest)

    def finish(self, step: Step) -> None:
        super().finish(step)
        for group, source, destination in step.copies_before:
            if group == 0:
                self.by_slot[destination] = self.by_slot[source]
        routes, first = cast(ResultWithRoutes, step.result).routes, 0
        for (seq, rows), start in zip(step.rows.items(), step.table_starts, strict=True):
            table = step.blocks[0, start:]
            self.by_slot[self._places(table, rows)] = routes[first : first + len(rows)]
            first += len(rows)
            if seq.sampling.return_routed_experts:
                if seq.routes is None:
                    longest = len(seq.prompt_ids) + (seq.sampling.max_tokens or 0)
                    seq.routes = np.zeros((longest, *routes.shape[1:]), np.int16)
                # Those before the step's rows came from the cache, if the sequence has just been admitted.
                new = range(min(self.known.get(seq, 0), rows.start), min(rows.stop, len(seq.routes)))
                seq.routes[new.start : new.stop] = self.by_slot[self._places(table, new)]
                self.known[seq] = min(new.stop, seq.length)  # draft tokens may prove wrong

    def _places(self, table: NDArray[np.int32], positions: range) -> tuple[NDArray[Any], NDArray[Any]]:
        blocks, offsets = np.divmod(np.arange(positions.start, positions.stop), self.by_slot.shape[1])
        return table[blocks], offsets
