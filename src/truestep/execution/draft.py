"""A model that guesses for the served one, on the same back end: a smaller one, or its own 4-bit copy."""

import time
from collections.abc import Callable

import numpy as np

from truestep.backends.batch import Chunk, ChunkResult
from truestep.backends.protocol import Backend, Cache
from truestep.backends.selection import thread_count
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.rounding import Rounding
from truestep.checkpoints.weights import Weights
from truestep.config import SELF, EngineConfig
from truestep.errors import ConfigError
from truestep.execution.packing import pack, unpack
from truestep.models import load_model


def four_bit_copy(checkpoint: Checkpoint, config: EngineConfig) -> Checkpoint:
    if stored_as := checkpoint.quantized_as():
        raise ConfigError(
            f"--speculate {SELF} drafts for 16- or 32-bit weights, but {checkpoint.name} is {stored_as}"
        )
    return checkpoint.rounded(Rounding(4, threads=thread_count(config)))


class DraftModel:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: EngineConfig,
        backend: Backend,
        progress: Callable[[int], None] | None,
        size: float,
    ) -> None:
        checkpoint.config.served_length = config.max_model_len
        self.decoder = load_model(checkpoint.config, Weights(checkpoint, backend, progress))
        self.size = size  # of its weights, as a share of the served model's

    def compile(self, backend: Backend, cache: Cache) -> None:
        self._cache = cache
        self.program = backend.compile(self.decoder.forward, self.decoder.head, cache)

    def run(self, chunks: list[Chunk]) -> tuple[list[ChunkResult], float]:
        """The results, and the seconds that they took."""
        started = time.perf_counter()
        batch = pack(chunks, self.decoder.vocab_size)
        # The served model's vocabulary may be padded further. A wrong token here only spoils a guess.
        for token_ids in (batch.token_ids, batch.adjustments["token"]):
            np.minimum(token_ids, self.decoder.vocab_size - 1, out=token_ids)
        return unpack(chunks, self.program.run(batch)), time.perf_counter() - started
