"""Steps run at start on a GPU: to see how much memory is left for the cache, and to capture graphs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from truestep.backends.batch import (
    ADJUSTMENT,
    NO_ADAPTER,
    READOUT,
    ROPE_AXES,
    SAMPLE,
    SEGMENT,
    Batch,
    Records,
)
from truestep.backends.protocol import Backend, CacheSpec, Program
from truestep.config import EngineConfig
from truestep.errors import ConfigError
from truestep.execution.sizing import mebibytes
from truestep.models.family import TextModel
from truestep.models.tower import Tower
from truestep.vision.tower import VisionEncoder


def room_on_device(
    config: EngineConfig,
    backend: Backend,
    free: int,
    models: Sequence[tuple[TextModel, CacheSpec]],
    tower: Tower | None = None,
) -> int:
    """What the cache may take of the memory that was `free` before loading, after the largest steps."""
    programs = [
        backend.compile(model.forward, model.head, backend.cache(spec, 1, 1)) for model, spec in models
    ]
    if tower:
        VisionEncoder(tower, backend)  # a back end may read weights as late as when it compiles
    weights = free - _free(backend)
    for program, (model, spec) in zip(programs, models, strict=True):
        longest = min(config.max_model_len or model.max_positions, model.max_positions)
        # Without a cache, a prompt is one step however long it is.
        rows = max(config.max_num_batched_tokens, 0 if spec.layers or spec.recurrences else longest)
        prompts = [min(longest, rows - start) for start in range(0, rows, longest)]
        program.run(_with_every_readout(_batch(config, prompts), config.limits.max_logprobs))
        for size in config.graph_sizes[-1:]:
            program.run(_batch(config, [1] * size))
    needed = free - _free(backend) + weights * config.enable_updates
    allowed = int(free * config.max_memory_utilization)
    if needed >= allowed:
        twice = " (twice, to allow updates)" * config.enable_updates
        raise ConfigError(
            f"the weights{twice} and a step of --max-num-batched-tokens {config.max_num_batched_tokens} need "
            f"{mebibytes(needed)}, but --max-memory-utilization {config.max_memory_utilization} of the GPU's "
            f"free {mebibytes(free)} is {mebibytes(allowed)}"
        )
    return allowed - needed


def warm_up(config: EngineConfig, program: Program) -> None:
    """Capture the graphs, before the cache holds anything. The rest fit in the largest one's memory."""
    for size in reversed(config.graph_sizes):
        program.run(_batch(config, [1] * size))


def _free(backend: Backend) -> int:
    free = backend.free_device_memory()
    assert free is not None
    return free


def _batch(config: EngineConfig, lengths: Sequence[int]) -> Batch:
    """New sequences, all in block 0 and state slot 0, that each draw a token. The results are of no use."""
    segments = np.zeros(len(lengths), SEGMENT)
    segments["rows"], ends = lengths, np.cumsum(lengths, dtype=np.int32)
    segments["row"] = ends - segments["rows"]
    return Batch(
        token_ids=np.zeros(ends[-1], np.int32),
        rope_positions=np.zeros((ends[-1], ROPE_AXES), np.int32),
        adapter_slots=np.full(ends[-1], NO_ADAPTER, np.int32),
        segments=segments,
        blocks=np.zeros(-(-max(lengths) // config.block_size), np.int32),
        state_slots=np.zeros(len(lengths), np.int32),
        readout_rows=ends - 1,
        readouts=_greedy(len(lengths)),
    )


def _with_every_readout(batch: Batch, top_logprobs: int) -> Batch:
    rows = len(batch.token_ids)
    readouts = _greedy(rows)
    readouts["top_logprobs"], readouts["adjustments_end"] = top_logprobs, 1
    adjustments = np.array([(0, 1, 0)], ADJUSTMENT)
    return replace(
        batch, readout_rows=np.arange(rows, dtype=np.int32), readouts=readouts, adjustments=adjustments
    )


def _greedy(count: int) -> Records:
    readouts = np.zeros(count, READOUT)
    readouts["target"], readouts["score_temperature"], readouts["top_p"] = SAMPLE, 1, 1
    return readouts
