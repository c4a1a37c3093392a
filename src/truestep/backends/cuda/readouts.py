"""What follows a step's layers: the head, sampling and scoring. Each request differs in these."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.backends.batch import ADJUSTMENT, READOUT, SAMPLE, Batch
from truestep.backends.cuda.device import Gpu, upload_arrays
from truestep.backends.cuda.kernels import readout
from truestep.scores import Ints, Scores

TILE_READOUTS = 256  # rows of logits held at a time

FINITE, RANK, ENTROPY, TOKEN = (
    int(column.value) for column in (readout.FINITE, readout.RANK, readout.ENTROPY, readout.TOKEN)
)


class Readouts:
    """A batch's readouts, whose results are one table of words."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._top = int(batch.readouts["top_logprobs"].max(initial=0))
        self._ids = 1 + self._top + batch.candidates.shape[1]
        self._adjusts = bool(len(batch.adjustments) or len(batch.masks))

    def compute(self, gpu: Gpu, logits_of: Callable[[slice], Tensor]) -> Tensor:
        batch, count = self._batch, len(self._batch.readouts)
        results = torch.zeros(count, TOKEN + 2 * self._ids, dtype=torch.int32, device=gpu.device)
        if not count:
            return results
        given, tops = self._upload(gpu), TOKEN + 1
        if batch.candidates.size:
            results[:, tops + self._top : TOKEN + self._ids] = given["candidates"]
        for start in range(0, count, TILE_READOUTS):
            tile = slice(start, min(start + TILE_READOUTS, count))
            readouts, own = given["readouts"][tile], results[tile]
            adjusted = logits = logits_of(tile)
            if self._adjusts:
                masks = given["masks"], given["mask_rows"][tile]
                adjusted = readout.adjust(logits, readouts, given["adjustments"], *masks)
            readout.sample(adjusted, readouts, own, batch.readouts[tile])
            if top := min(self._top, logits.shape[1]):
                own[:, tops : tops + top] = readout.best_tokens(logits, top)
            readout.score(logits, readouts, own)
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

    def _upload(self, gpu: Gpu) -> dict[str, Tensor]:
        batch = self._batch
        arrays: dict[str, NDArray[Any]] = {"readouts": batch.readouts}
        if batch.candidates.size:
            arrays["candidates"] = batch.candidates
        if self._adjusts:
            mask_rows = np.full(len(batch.readouts), -1, np.int32)
            mask_rows[batch.masked_readouts] = np.arange(len(batch.masked_readouts))
            arrays |= {"adjustments": batch.adjustments, "masks": batch.masks, "mask_rows": mask_rows}
        return upload_arrays(gpu, arrays).views()


def with_every_kernel(batch: Batch, count: int) -> Batch:
    """Readouts for a warm-up: they are adjusted, filtered in every way, drawn and ranked."""
    readouts = np.zeros(count, READOUT)
    readouts[["target", "score_temperature", "top_logprobs", "adjustments_end"]] = SAMPLE, 1, 1, 1
    readouts[["temperature", "top_k", "top_p", "min_p"]] = 1, 2, 0.5, 0.5
    return replace(batch, readouts=readouts, adjustments=np.array([(0, 1, 0)], ADJUSTMENT))
