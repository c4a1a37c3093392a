"""Runs a model on a back end with batches built by hand: no scheduler, no engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from truestep.backends.batch import NO_ADAPTER, READOUT, SEGMENT, Batch
from truestep.backends.cache import CacheSpec, State
from truestep.backends.protocol import Backend
from truestep.checkpoints.quantization import OnlineQuantization
from truestep.checkpoints.weights import Weights
from truestep.images import ROPE_AXES
from truestep.models import load_parts
from truestep.models.opening import open_checkpoint
from truestep.scores import Floats

BLOCK_SIZE = 16
BLOCKS_EACH = 32
SEQUENCES = 3
VOCAB = 301  # scores do not need the tokenizer's whole vocabulary, and a small one keeps tests quick
# Every input width is a multiple of 256, as ggml's K-quants need.
WIDE = {"vocab_size": VOCAB, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
WIDE |= {"num_attention_heads": 4, "head_dim": 64}


def random_ids(count: int, seed: int = 0) -> list[int]:
    return [int(token) for token in np.random.default_rng(seed).integers(0, VOCAB, count)]


@dataclass(frozen=True)
class Chunk:
    ids: Sequence[int]
    position: int = 0
    sequence: int = 0
    adapter: int = NO_ADAPTER


def shuffled_blocks(group: int) -> np.ndarray:
    return np.random.default_rng(group).permutation(SEQUENCES * BLOCKS_EACH).astype(np.int32)


def open_cache(backend, groups, dtype="float32", blocks=SEQUENCES * BLOCKS_EACH, block_size=BLOCK_SIZE):
    capacities = [SEQUENCES if isinstance(group, State) else blocks for group in groups]
    return backend.cache(CacheSpec(groups, block_size, np.dtype(dtype)), capacities)


def make_batch(*chunks: Chunk, **fields: Any) -> Batch:
    """Unless `fields` say otherwise, every row is read out, with the first VOCAB tokens as candidates."""
    counts = [len(chunk.ids) for chunk in chunks]
    starts = np.cumsum([0, *counts])
    positions = np.concatenate([chunk.position + np.arange(len(chunk.ids)) for chunk in chunks])
    segments = [
        (start, len(chunk.ids), chunk.position, chunk.sequence * BLOCKS_EACH)
        for start, chunk in zip(starts, chunks, strict=False)
    ]
    readout_rows = np.array(fields.pop("readout_rows", range(starts[-1])), np.int32)
    readouts = np.zeros(len(readout_rows), READOUT)
    readouts["score_temperature"] = readouts["top_p"] = 1
    defaults: dict[str, Any] = {
        "token_ids": np.concatenate([chunk.ids for chunk in chunks]).astype(np.int32),
        "rope_positions": positions[:, None].repeat(ROPE_AXES, axis=1).astype(np.int32),
        "adapter_slots": np.repeat([chunk.adapter for chunk in chunks], counts).astype(np.int32),
        "segments": np.array(segments, SEGMENT),
        "blocks": np.stack([shuffled_blocks(group) for group in range(3)]),
        "state_slots": np.array([chunk.sequence for chunk in chunks], np.int32),
        "readout_rows": readout_rows,
        "readouts": readouts,
        "candidates": np.tile(np.arange(VOCAB, dtype=np.int32), (len(readouts), 1)),
    }
    return Batch(**defaults | fields)


class LoadedModel:
    def __init__(
        self,
        backend: Backend,
        name: Path | str,
        cache_type: type = np.float32,
        quantization: OnlineQuantization | None = None,
    ) -> None:
        checkpoint = open_checkpoint(str(name), quantization=quantization)
        weights = Weights(checkpoint, backend)
        model = load_parts(checkpoint.config, weights)
        self.decoder, self.tower = model.decoder, model.tower
        self.sites = weights.sites
        self.cache = open_cache(backend, self.decoder.cache_groups, cache_type)
        self.program = backend.compile(self.decoder.forward, self.decoder.head, self.cache)

    def logprobs(self, *chunks: Chunk, **fields: Any) -> Floats:
        result = self.program.run(make_batch(*chunks, **fields))
        assert result.finite.all()
        return result.scores.candidate_logprobs
