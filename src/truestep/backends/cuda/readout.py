"""From logits to tokens and scores, on the device. Only the results come back."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from truestep.backends.batch import Batch
from truestep.backends.cuda import staging
from truestep.backends.cuda.device import Gpu
from truestep.backends.cuda.kernels import logprobs, records, sampling
from truestep.scores import Ints, Scores

TILE_READOUTS = 256  # rows of logits held at a time

FINITE, RANK, ENTROPY, TOKEN = (
    int(column.value) for column in (records.FINITE, records.RANK, records.ENTROPY, records.TOKEN)
)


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
        given = staging.upload(gpu, {name: getattr(batch, name) for name in names} | {"mask_rows": mask_rows})
        readouts, adjustments, masks, candidates, mask_indices = given.views().values()
        tops = TOKEN + 1
        if batch.candidates.size:
            results[:, tops + self._top : TOKEN + self._ids] = candidates
        for start in range(0, count, TILE_READOUTS):
            tile = slice(start, min(start + TILE_READOUTS, count))
            adjusted = logits = logits_of(tile)
            if len(batch.adjustments) or len(batch.masks):
                adjusted = sampling.adjust(logits, readouts[tile], adjustments, masks, mask_indices[tile])
            sampling.sample(adjusted, readouts[tile], results[tile])
            if top := min(self._top, logits.shape[1]):
                results[tile, tops : tops + top] = logprobs.best_tokens(logits, top)
            logprobs.score(logits, readouts[tile], results[tile])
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
