"""Launching a step: op by op, or by replaying the CUDA graph of the next size up.

A CUDA graph holds the layers. The head and the readouts, whose work differs from request to request, are
launched behind it while it runs. Only their results come back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.backends.batch import Batch, StepResult, pending_token
from truestep.backends.cuda.device import Gpu, Upload, upload_arrays
from truestep.backends.cuda.inputs import SHORT_SEGMENT, CudaCache, Inputs, describe
from truestep.backends.cuda.kernels import readout
from truestep.backends.cuda.ops import CudaContext, CudaOps, fuse
from truestep.backends.graph import Graph
from truestep.backends.protocol import Head
from truestep.scores import Ints, Scores

STATIC_WORDS = 1 << 21  # of a graph's inputs: block tables for about 32 million tokens
TILE_READOUTS = 256  # rows of logits held at a time

FINITE, RANK, ENTROPY, TOKEN = (
    int(column.value) for column in (readout.FINITE, readout.RANK, readout.ENTROPY, readout.TOKEN)
)


@dataclass(frozen=True)
class Captured:
    """A CUDA graph."""

    replay: Callable[[], None]
    output: Tensor


class CudaProgram:
    def __init__(
        self, context: CudaContext, graph: Graph, head: Head | None, cache: CudaCache | None
    ) -> None:
        self._context = context
        self._graph = graph if context.debug else fuse(graph)
        self._head = head
        self._cache = cache
        self._tables: dict[Any, Any] = {}
        self._sizes = context.graph_sizes if cache else ()
        # The inputs of every CUDA graph. A step's upload is copied in once the step before it is done.
        self._static = torch.empty(
            STATIC_WORDS if self._sizes else 0, dtype=torch.int32, device=context.gpu.device
        )
        self._captured: dict[tuple[int, int | None], Captured] = {}  # by size, and the adapters' version
        self._sampled = self._static.new_empty(0)  # the tokens of the last launch

    def run(self, batch: Batch) -> StepResult:
        return self.launch(batch)()

    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        context = self._context
        with context.allocating("a step"):
            size = self._graph_size(batch)
            upload = upload_arrays(context.gpu, describe(batch, self._cache, context.batch_invariant, size))
            inputs = Inputs(**upload.views())
            self._fill_pending(batch, inputs.token_ids)
            ops = CudaOps(context, batch, inputs, self._cache, self._tables)
            if size and len(upload.buffer) <= len(self._static):
                hidden, graphed = self._replay_or_capture(size, batch, ops, upload)
            else:
                hidden, graphed = ops.run(self._graph), False
            result = partial(StepResult, anomalies=ops.anomalies, graphed=graphed)
            if self._head is None:
                return self._return_rows(batch, hidden, result)
            return self._read_out(batch, partial(ops.logits, hidden, head=self._head), result)

    def _graph_size(self, batch: Batch) -> int:
        """The rows of the smallest CUDA graph that takes this batch, or 0 if none does."""
        if len(batch.embedded_rows) or batch.segments["rows"].max() > SHORT_SEGMENT:
            return 0
        rows = max(len(batch.token_ids), len(batch.readout_rows))
        return next((size for size in self._sizes if size >= rows), 0)

    def _fill_pending(self, batch: Batch, tokens: Tensor) -> None:
        """Replaces each `pending_token` with the token that the last launch sampled."""
        last = pending_token(int(batch.token_ids.min()))
        if last >= len(self._sampled):  # on the device, this would end the process
            raise ValueError(f"a token awaits readout {last}, but the last launch had {len(self._sampled)}")
        if last >= 0:
            sampled = self._sampled.index_select(0, (-1 - tokens).clamp_(min=0))
            tokens.copy_(torch.where(tokens < 0, sampled, tokens))

    def _replay_or_capture(
        self, size: int, batch: Batch, ops: CudaOps, upload: Upload
    ) -> tuple[Tensor, bool]:
        """The step's output, and whether it was a replay."""
        context = self._context
        version = context.adapters.version
        key = size, version if ops.adapted else None
        self._static[: len(upload.buffer)].copy_(upload.buffer)
        if captured := self._captured.get(key):
            captured.replay()
            return captured.output, True
        # This step runs op by op, which compiles kernels and fills the tables: a capture may do neither.
        hidden = ops.run(self._graph)
        static_ops = CudaOps(context, batch, Inputs(**upload.views(self._static)), self._cache, self._tables)
        captured = Captured(*context.gpu.capture(lambda: static_ops.run(self._graph)))
        self._captured = {
            other: kept for other, kept in self._captured.items() if other[1] in (None, version)
        }
        self._captured[key] = captured
        return hidden, False

    def _return_rows(
        self, batch: Batch, hidden: Tensor, result: partial[StepResult]
    ) -> Callable[[], StepResult]:
        count = len(batch.readout_rows if self._graph.output.readout else batch.token_ids)
        wait = self._context.gpu.download(hidden[:count].float().contiguous())

        def finish() -> StepResult:
            rows = wait()
            return result(
                scores=Scores.zeros(0), finite=np.asarray(np.isfinite(rows).all(axis=1)), hidden=rows
            )

        return finish

    def _read_out(
        self, batch: Batch, logits_of: Callable[[slice], Tensor], result: partial[StepResult]
    ) -> Callable[[], StepResult]:
        gpu, readouts = self._context.gpu, Readouts(batch)
        results = readouts.compute(gpu, logits_of)
        self._sampled = results[:, TOKEN]
        wait = gpu.download(results)

        def finish() -> StepResult:
            words = wait()
            return result(scores=readouts.scores(words), finite=words[:, FINITE] != 0)

        return finish


class Readouts:
    """A batch's readouts, whose results are one table of words."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._top = int(batch.readouts["top_logprobs"].max(initial=0))
        self._ids = 1 + self._top + batch.candidates.shape[1]

    def compute(self, gpu: Gpu, logits_of: Callable[[slice], Tensor]) -> Tensor:
        batch, count = self._batch, len(self._batch.readouts)
        results = torch.zeros(count, TOKEN + 2 * self._ids, dtype=torch.int32, device=gpu.device)
        if not count:
            return results
        mask_rows = np.full(count, -1, np.int32)
        mask_rows[batch.masked_readouts] = np.arange(len(batch.masked_readouts))
        names = ("readouts", "adjustments", "masks", "candidates")
        given = upload_arrays(gpu, {name: getattr(batch, name) for name in names} | {"mask_rows": mask_rows})
        readouts, adjustments, masks, candidates, mask_indices = given.views().values()
        tops = TOKEN + 1
        if batch.candidates.size:
            results[:, tops + self._top : TOKEN + self._ids] = candidates
        for start in range(0, count, TILE_READOUTS):
            tile = slice(start, min(start + TILE_READOUTS, count))
            adjusted = logits = logits_of(tile)
            if len(batch.adjustments) or len(batch.masks):
                adjusted = readout.adjust(logits, readouts[tile], adjustments, masks, mask_indices[tile])
            readout.sample(adjusted, readouts[tile], results[tile])
            if top := min(self._top, logits.shape[1]):
                results[tile, tops : tops + top] = readout.best_tokens(logits, top)
            readout.score(logits, readouts[tile], results[tile])
        return results

    def scores(self, results: Ints) -> Scores:
        floats = results.view(np.float32)
        ids, values = results[:, TOKEN : TOKEN + self._ids], floats[:, TOKEN + self._ids :]
        tops = slice(1, 1 + self._top)
        return Scores(
            token_ids=ids[:, 0],
            token_logprobs=values[:, 0],
            ranks=results[:, RANK],
            entropy=floats[:, ENTROPY],
            top_ids=ids[:, tops],
            top_logprobs=values[:, tops],
            candidate_logprobs=values[:, tops.stop :],
        )
