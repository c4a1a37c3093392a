"""How many slots each cache group gets. The host's memory is reckoned, and a GPU's is measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from truestep import hardware
from truestep.backends.batch import ADJUSTMENT, NO_ADAPTER, READOUT, SAMPLE, SEGMENT, Batch, Records
from truestep.backends.cache import CacheGroup, CacheSpec, Full, State, Window
from truestep.backends.protocol import Backend
from truestep.config import OFF, EngineConfig
from truestep.core.groups import WindowGroup
from truestep.declarations import parse_size
from truestep.errors import ConfigError
from truestep.hardware import mebibytes
from truestep.images import ROPE_AXES
from truestep.models.family import TextModel
from truestep.models.tower import Tower
from truestep.scores import score_bytes
from truestep.vision.tower import VisionEncoder

# A layer's activations, for each patch and unit of width: about 100 KB a patch in Qwen's towers.
PATCH_BYTES = 80
SERVER_BYTES = 128 << 20  # for the tokenizer and the server
SNAPSHOTS = 3  # of recurrent state, for each sequence that may run
WINDOW_PROMPTS = 4  # long prompts that a window's group has slots for at once, beside all the replies


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """What the host lets one model take."""

    promised: int = 0  # what other models' caches have yet to take
    under_cap: int | None = None  # what is left of --max-memory
    reserved: int | None = None  # all that it gets, whatever is free: its cache is then alike at every load


class MemoryBudget:
    """Make it before loading the weights, and ask for `capacities` after.

    Cached scores and image embeddings are always in the host's memory, so they never shrink a GPU's cache.
    """

    def __init__(
        self,
        config: EngineConfig,
        backend: Backend,
        weight_bytes: int,
        draft_bytes: int,
        allowance: Allowance,
    ) -> None:
        self._config, self._backend, self._promised = config, backend, allowance.promised
        self._device_free = backend.free_device_memory()
        on_host = (weight_bytes, draft_bytes) if self._device_free is None else (0, 0)
        self._weight_bytes = sum(hardware.weights_in_memory(config, *on_host))
        self._source = "--max-memory-utilization"
        if allowance.reserved is not None:
            self._host_room, self._source = allowance.reserved - self._weight_bytes, "the memory budget"
        else:
            self._host_room = hardware.room_after_weights(config, hardware.available_memory(), *on_host)
        if allowance.under_cap is not None:
            self._apply_cap(allowance.under_cap)
        caches_scores = config.enable_prefix_caching and config.task != "embed"
        self._score_bytes = (
            config.block_size * score_bytes(config.limits.max_logprobs) if caches_scores else 0
        )

    def slot_bytes(self, spec: CacheSpec, served: bool = True) -> list[int]:
        full, *others = self._backend.slot_bytes(spec)
        return [full + self._score_bytes if served and self._device_free is None else full, *others]

    def fixed_bytes(self, models: Sequence[TextModel], tower: Tower | None, takes_images: bool) -> int:
        """What a model on the CPU takes besides its cache."""
        config = self._config
        images = tower_bytes(config, tower) + (parse_size(config.encoder_cache_size) if takes_images else 0)
        return self._weight_bytes + images + sum(working_bytes(config, model) for model in models)

    def cache_bytes_for(self, tokens: int, specs: Sequence[CacheSpec]) -> int:
        """Room with which `divide` lets one sequence have this many tokens."""
        blocks, groups = -(-tokens // self._config.block_size), [x for spec in specs for x in spec.groups]
        sizes = self._sizes(specs)
        state = sum(size for group, size in zip(groups, sizes, strict=True) if isinstance(group, State))
        pages = blocks * (sum(sizes) - state)
        return 2 * max(pages, 2 * state) if state else pages  # states take up to half

    def capacities(
        self, models: Sequence[TextModel], specs: Sequence[CacheSpec], tower: Tower | None, takes_images: bool
    ) -> list[list[int]]:
        """For each spec: the served model's, then that of a draft model with a cache of its own."""
        config, most_blocks = self._config, 2**31 - 1
        host_room = self._host_room - (parse_size(config.encoder_cache_size) if takes_images else 0)
        if self._device_free is None:
            room = self._host_room + self._weight_bytes - self.fixed_bytes(models, tower, takes_images)
            if room < 0 and self._source == "--max-memory":
                raise ConfigError(f"{config.model} needs {mebibytes(-room)} more than --max-memory leaves")
        else:
            room = room_on_device(config, self._backend, self._device_free, models, tower)
            most_blocks = (host_room - SERVER_BYTES) // max(self._score_bytes, 1)
            if most_blocks < -(-(config.kv_cache_tokens or 1) // config.block_size):
                raise ConfigError(
                    f"the host has {mebibytes(max(host_room, 0))} left, too little for the cached scores and "
                    "images: lower --max-logprobs, --kv-cache-tokens or --encoder-cache-size"
                )
        context = -(-(config.max_model_len or models[0].max_positions) // config.block_size)
        if not specs[0].keeps_context:  # its blocks hold nothing, so it gets enough never to limit a step
            if config.kv_cache_tokens:
                raise ConfigError(f"--kv-cache-tokens does not apply to {config.model}, which keeps no cache")
            return [[config.max_num_seqs * (context + 1)]]
        sizes = self._sizes(specs)
        groups = [group for spec in specs for group in spec.groups]
        if self._device_free is None:  # a cache on a device takes all its memory at once
            least = sum(
                size * (2 if isinstance(g, State) else context) for g, size in zip(groups, sizes, strict=True)
            )
            room = room_beside_others(config, room, self._promised, least)
        source = self._source if self._device_free is None else "--max-memory-utilization"
        counts = iter(divide(config, room, groups, sizes, context, most_blocks, source))
        return [[next(counts) for _ in spec.groups] for spec in specs]

    def _sizes(self, specs: Sequence[CacheSpec]) -> list[int]:
        return [size for index, spec in enumerate(specs) for size in self.slot_bytes(spec, served=not index)]

    def _apply_cap(self, under_cap: int) -> None:
        if under_cap <= self._weight_bytes:
            raise ConfigError(
                f"the weights need {mebibytes(self._weight_bytes)}, "
                f"but --max-memory {self._config.max_memory} leaves {mebibytes(max(under_cap, 0))}"
            )
        if under_cap - self._weight_bytes < self._host_room - self._promised:  # the cap has counted those
            self._host_room, self._promised, self._source = under_cap - self._weight_bytes, 0, "--max-memory"
        else:
            self._host_room = min(self._host_room, under_cap - self._weight_bytes)


def divide(
    config: EngineConfig,
    room: int,
    groups: Sequence[CacheGroup],
    sizes: Sequence[int],
    context: int,
    most_blocks: int = 2**31 - 1,
    source: str = "--max-memory-utilization",
) -> list[int]:
    """The slots of each group, where one slot takes `sizes` bytes and a whole sequence `context` blocks."""
    if config.max_cache_size is not None and parse_size(config.max_cache_size) < room:
        room, source = parse_size(config.max_cache_size), "--max-cache-size"
    full, window, state = (
        sum(size for group, size in zip(groups, sizes, strict=True) if isinstance(group, kind))
        for kind in (Full, Window, State)
    )
    # One state for each running sequence, and more for snapshots or rollback, within half of the memory.
    spares = SNAPSHOTS if config.enable_prefix_caching else int(config.speculate != OFF)
    states = max(1, min(config.max_num_seqs * (1 + spares), room // 2 // max(state, 1)))
    rest = room - states * state

    least, wanted = _window_slots(config, groups)
    blocks = -(-(config.kv_cache_tokens or 1) // config.block_size)
    windows = min(wanted, blocks if config.kv_cache_tokens else max(rest // max(full + window, 1), 1))
    if window and not config.kv_cache_tokens:
        # Windows give way so that a whole context fits; unless it was asked for, only down to a quarter.
        allowed = max(rest - context * full, 0 if config.max_model_len else rest // 4)
        windows = min(windows, max(allowed // window, least))
    if (needed := blocks * full + windows * window + states * state) > room:
        asked = f"--kv-cache-tokens {config.kv_cache_tokens}" if config.kv_cache_tokens else "one cache block"
        if state:
            asked += ", with the recurrent state,"
        raise ConfigError(f"{asked} needs {needed:,} bytes, but {source} leaves {max(room, 0):,}")
    if not config.kv_cache_tokens:
        blocks = min((rest - windows * window) // full, most_blocks) if full else most_blocks
        if not groups[0].layers:  # the blocks are only the tree's nodes, which take memory all the same
            blocks = min(blocks, config.max_num_seqs * (context + 1))
        if windows < least:  # no window fits whole, so none may slide
            blocks = min(blocks, windows)
    return [{Full: blocks, Window: windows, State: states}[type(group)] for group in groups]


def _window_slots(config: EngineConfig, groups: Sequence[CacheGroup]) -> tuple[int, int]:
    """What the widest window needs for one sequence, and what is of use, finished sequences included."""
    size = max((group.size for group in groups if isinstance(group, Window)), default=0)
    one_prompt = WindowGroup.most_slots(size, config.max_num_batched_tokens, config.block_size)
    replies = config.max_num_seqs * WindowGroup.most_slots(size, 0, config.block_size)
    return (one_prompt, 2 * replies + WINDOW_PROMPTS * one_prompt) if size else (0, 0)


def cache_spec(config: EngineConfig, model: TextModel) -> CacheSpec:
    return CacheSpec(model.cache_groups, config.block_size, np.dtype(config.kv_cache_dtype))


def step_bytes(config: EngineConfig, model: TextModel) -> int:
    """A generous bound on a step's activations and logits."""
    return 4 * (32 * model.hidden_size * step_rows(config, model) + 128 * model.vocab_size)


def working_bytes(config: EngineConfig, model: TextModel) -> int:
    return step_bytes(config, model) + SERVER_BYTES


def tower_bytes(config: EngineConfig, tower: Tower | None) -> int:
    """The pixels and activations of the images being encoded."""
    if tower is None:
        return 0
    patches = tower.tile_patches or config.limits.max_image_patches
    return max(256 << 20, PATCH_BYTES * tower.patch_width * patches)


def room_beside_others(config: EngineConfig, room: int, promised: int, context_bytes: int) -> int:
    """Other engines' caches take memory only as they fill, so what is `promised` them still looks free."""
    if config.kv_cache_tokens or config.max_cache_size is not None:
        return room
    return max(room - promised, min(room, context_bytes))


def room_on_device(
    config: EngineConfig, backend: Backend, free: int, models: Sequence[TextModel], tower: Tower | None
) -> int:
    """What the cache may take of the memory that was `free` before loading, after the largest steps."""
    caches = [backend.cache(cache_spec(config, model), [1] * len(model.cache_groups)) for model in models]
    programs = [
        backend.compile(model.forward, model.head, own) for model, own in zip(models, caches, strict=True)
    ]
    vision = VisionEncoder(tower, backend) if tower else None  # a back end may read weights as it compiles
    weights = free - _free(backend)
    for program, model in zip(programs, models, strict=True):
        longest, rows = (
            min(config.max_model_len or model.max_positions, model.max_positions),
            step_rows(config, model),
        )
        prompts = [min(longest, rows - start) for start in range(0, rows, longest)]
        program.run(_with_every_readout(_trial_batch(config, model, prompts), config.limits.max_logprobs))
        program.warm_up(rows, adapters=False)  # for the graphs' memory
    if vision:
        vision.warm_up(config.limits.max_image_patches)
    needed = free - _free(backend) + weights * config.enable_updates
    allowed = int(free * config.max_memory_utilization)
    if needed >= allowed:
        twice = " (twice, to allow updates)" if config.enable_updates else ""
        raise ConfigError(
            f"the weights{twice} and a step of --max-num-batched-tokens {config.max_num_batched_tokens} need "
            f"{mebibytes(needed)}, but --max-memory-utilization {config.max_memory_utilization} of the GPU's "
            f"free {mebibytes(free)} is {mebibytes(allowed)}"
        )
    return allowed - needed


def step_rows(config: EngineConfig, model: TextModel) -> int:
    """Without a cache, a prompt is one step however long it is."""
    longest = min(config.max_model_len or model.max_positions, model.max_positions)
    return max(config.max_num_batched_tokens, 0 if cache_spec(config, model).keeps_context else longest)


def _free(backend: Backend) -> int:
    free = backend.free_device_memory()
    assert free is not None
    return free


def _trial_batch(config: EngineConfig, model: TextModel, lengths: Sequence[int]) -> Batch:
    """New sequences, all in block 0 and state slot 0, that each draw a token. The results are of no use."""
    segments = np.zeros(len(lengths), SEGMENT)
    segments["rows"], ends = lengths, np.cumsum(lengths, dtype=np.int32)
    segments["row"] = ends - segments["rows"]
    tables = sum(not isinstance(group, State) for group in model.cache_groups)
    return Batch(
        token_ids=np.zeros(ends[-1], np.int32),
        rope_positions=np.zeros((ends[-1], ROPE_AXES), np.int32),
        adapter_slots=np.full(ends[-1], NO_ADAPTER, np.int32),
        segments=segments,
        blocks=np.zeros((tables, -(-max(lengths) // config.block_size)), np.int32),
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
