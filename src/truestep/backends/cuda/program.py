"""Launching a step: op by op, or by replaying the graph of the next size up.

A graph holds the layers. The head and the readouts, whose work differs from request to request, are launched
behind it while it runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.backends.batch import Batch, StepResult, pending_token
from truestep.backends.cuda import staging
from truestep.backends.cuda.cache import CudaCache
from truestep.backends.cuda.context import Context
from truestep.backends.cuda.inputs import SHORT_SEGMENT, Inputs, describe
from truestep.backends.cuda.ops import CudaOps
from truestep.backends.cuda.readout import FINITE, TOKEN, Readouts
from truestep.backends.eager.ops import unwrap
from truestep.backends.protocol import Forward, Head
from truestep.scores import Scores

STATIC_WORDS = 1 << 21  # of a graph's inputs: block tables for about 32 million tokens


@dataclass(frozen=True)
class Hidden:
    values: Tensor
    every_row: bool  # or only the readout rows
    graphed: bool = False


@dataclass(frozen=True)
class Graph:
    replay: Callable[[], None]
    output: Hidden


class CudaProgram:
    def __init__(
        self, context: Context, forward: Forward, head: Head | None, cache: CudaCache | None
    ) -> None:
        self._context = context
        self._forward = forward
        self._head = head
        self._cache = cache
        self._tables: dict[Any, Any] = {}
        self._sizes = context.graph_sizes if cache else ()
        # What every graph reads. A step's upload is copied in once the step before it is done.
        self._static = torch.empty(
            STATIC_WORDS if self._sizes else 0, dtype=torch.int32, device=context.gpu.device
        )
        self._graphs: dict[tuple[int, int | None], Graph] = {}  # by size, and version of the adapters
        self._drawn = self._static.new_empty(0)  # the tokens of the last launch

    def run(self, batch: Batch) -> StepResult:
        return self.launch(batch)()

    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        context = self._context
        with context.allocating("a step"):
            size = self._graph_size(batch)
            upload = staging.upload(context.gpu, describe(batch, self._cache, context.fixed, size))
            inputs = Inputs(**upload.views())
            self._fill_pending(batch, inputs.token_ids)
            ops = CudaOps(context, batch, inputs, self._cache, self._tables)
            if size and len(upload.buffer) <= len(self._static):
                hidden = self._through_graph(size, batch, ops, upload)
            else:
                hidden = self._compute(ops)
            if self._head is None:
                return self._return_rows(batch, hidden, ops.anomalies)
            return self._read_out(batch, hidden, ops, self._head)

    def _graph_size(self, batch: Batch) -> int:
        """0 for a batch that no graph takes."""
        if len(batch.embedded_rows) or batch.segments["rows"].max() > SHORT_SEGMENT:
            return 0
        rows = max(len(batch.token_ids), len(batch.readout_rows))
        return next((size for size in self._sizes if size >= rows), 0)

    def _fill_pending(self, batch: Batch, tokens: Tensor) -> None:
        last = pending_token(int(batch.token_ids.min()))
        if last >= len(self._drawn):  # on the device, this would end the process
            raise ValueError(f"a token awaits readout {last}, but the last launch had {len(self._drawn)}")
        if last >= 0:
            drawn = self._drawn.index_select(0, (-1 - tokens).clamp_(min=0))
            tokens.copy_(torch.where(tokens < 0, drawn, tokens))

    def _compute(self, ops: CudaOps) -> Hidden:
        x = self._forward(ops)
        return Hidden(unwrap(x).values, ops.has_every_row(x))

    def _through_graph(self, size: int, batch: Batch, ops: CudaOps, upload: staging.Upload) -> Hidden:
        context = self._context
        version = context.adapters.version
        key = size, version if ops.adapted else None
        self._static[: len(upload.buffer)].copy_(upload.buffer)
        if graph := self._graphs.get(key):
            graph.replay()
            return graph.output
        # This step runs op by op, which compiles kernels and fills the tables: a capture may do neither.
        hidden = self._compute(ops)
        static_ops = CudaOps(context, batch, Inputs(**upload.views(self._static)), self._cache, self._tables)
        replay, values = context.gpu.capture(lambda: self._compute(static_ops).values)
        self._graphs = {other: graph for other, graph in self._graphs.items() if other[1] in (None, version)}
        self._graphs[key] = Graph(replay, Hidden(values, hidden.every_row, graphed=True))
        return hidden

    def _return_rows(
        self, batch: Batch, hidden: Hidden, anomalies: dict[int, str]
    ) -> Callable[[], StepResult]:
        count = len(batch.token_ids if hidden.every_row else batch.readout_rows)
        wait = self._context.gpu.download(hidden.values[:count].float().contiguous())
        result = partial(StepResult, scores=Scores.zeros(0), anomalies=anomalies, graphed=hidden.graphed)

        def finish() -> StepResult:
            rows = wait()
            return result(finite=np.asarray(np.isfinite(rows).all(axis=1)), hidden=rows)

        return finish

    def _read_out(self, batch: Batch, hidden: Hidden, ops: CudaOps, head: Head) -> Callable[[], StepResult]:
        gpu, readouts = self._context.gpu, Readouts(batch)
        results = readouts.compute(gpu, lambda tile: ops.logits(hidden.values, hidden.every_row, tile, head))
        self._drawn = results[:, TOKEN]
        wait = gpu.download(results)
        result = partial(StepResult, anomalies=ops.anomalies, graphed=hidden.graphed)

        def finish() -> StepResult:
            words = wait()
            return result(scores=readouts.scores(words), finite=words[:, FINITE] != 0)

        return finish
