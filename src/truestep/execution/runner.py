"""A back end with a model and a cache on it."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from truestep.backends.protocol import CacheSpec, Program
from truestep.backends.selection import open_backend, with_types
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.weights import Site, Weights
from truestep.config import OFF, SELF, EngineConfig
from truestep.errors import CheckpointError, ConfigError
from truestep.execution import sizing, trial
from truestep.execution.draft import DraftModel, four_bit_copy
from truestep.execution.memory import CachedModel, open_memory
from truestep.models import (
    Model,
    bytes_to_load,
    check_supported,
    generates,
    has_tower,
    load_parts,
    tower_version,
)
from truestep.models.family import TextModel
from truestep.vision.tower import VisionEncoder


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """One version of the weights. Replacing `Runner.model` replaces all of it at once."""

    decoder: TextModel
    program: Program
    vision: VisionEncoder | None
    draft: DraftModel | None
    sites: dict[str, Site]
    eos_token_ids: frozenset[int]
    tower_version: str
    digest: str  # of the content
    version: str  # the digest, unless an update named the weights


class Runner:
    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        draft: Checkpoint | None,
        extra_token_bytes: int,
        promised_bytes: int,
        show_progress: bool,
    ) -> None:
        """`extra_token_bytes` is what the caller keeps beside each cached token, out of the same budget.

        `promised_bytes` is what other engines' caches have yet to take.
        """
        check_supported(checkpoint.config)
        self.config = config = with_types(config, checkpoint)
        self.death: Future[None] = Future()  # fails if the back end loses a worker process
        self.backend = open_backend(config, self.death.set_exception)
        self._parts = {"tower": not config.remote_encoders, "head": config.task != "embed"}
        self._drafts_itself = config.speculate == SELF
        self.whole_prompts = not generates(checkpoint.config)
        try:
            weight_bytes = bytes_to_load(checkpoint, **self._parts)
            if self._drafts_itself:
                draft = four_bit_copy(checkpoint, config)
            draft_bytes = bytes_to_load(draft, tower=False) if draft else 0
            held = bytes_to_load(checkpoint, **self._parts, widened=config.tensor_parallel_size > 1)
            memory = open_memory(config, self.backend, held, draft_bytes, promised_bytes)
            # A back end may read weights as late as when it compiles.
            with progress_bar(weight_bytes + draft_bytes, show_progress) as progress:
                weights = Weights(checkpoint, self.backend, progress)
                parts = self._load(checkpoint, weights)
                size = draft_bytes / weight_bytes
                drafter = DraftModel(draft, config, self.backend, progress, size) if draft else None
                models = self._cached_models(parts, drafter)
                room = memory.room(models, parts.tower)
                if has_tower(checkpoint.config):
                    room -= sizing.image_bytes(config, parts.tower)
                owners = models[:1] if self._drafts_itself else models
                self._size_caches(owners, room, extra_token_bytes, memory.promised)
                self.cache = self.backend.cache(models[0].spec, self.blocks, self.states)
                self.model = self._compile(checkpoint, weights, parts, drafter)
                trial.warm_up(config, self.model.program)
                if drafter:
                    own = None if self._drafts_itself else self.backend.cache(models[1].spec, self.blocks)
                    drafter.compile(self.backend, own or self.cache)
                    trial.warm_up(config, drafter.program)
        except BaseException:
            self.backend.close()
            raise

    @property
    def speculates(self) -> bool:
        """By default, only where that cannot change a reply, nor keep two steps from overlapping."""
        if self.config.speculate is not None:
            return self.config.speculate != OFF
        decoder, backend = self.model.decoder, self.backend
        can_roll_back = decoder.head is not None and not decoder.recurrences
        return can_roll_back and backend.arithmetic is not None and not backend.overlaps

    def load_replacement(self, checkpoint: Checkpoint) -> LoadedModel:
        """Load other weights for the same model, beside those in use."""
        copy = four_bit_copy(checkpoint, self.config) if self._drafts_itself else None
        weights = Weights(checkpoint, self.backend, require_finite=True)
        parts = self._load(checkpoint, weights)
        assert parts.decoder
        ours, theirs = _layout(self.model.decoder, self.model.sites), _layout(parts.decoder, weights.sites)
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise CheckpointError(
                    f"{checkpoint.name} is not the served architecture: "
                    f"{name} is {theirs.get(name)}, not {ours.get(name)}"
                )
        drafter = self.model.draft
        if drafter and copy:
            drafter = DraftModel(copy, self.config, self.backend, None, drafter.size)
            drafter.compile(self.backend, self.cache)
        model = self._compile(checkpoint, weights, parts, drafter)
        # Stop tokens go with the tokenizer and template, which stay; a trainer may not save them.
        return replace(model, eos_token_ids=self.model.eos_token_ids)

    def free(self) -> None:
        """Give the memory back now, whoever still refers to this runner. The back end is closed already."""
        for name in ("model", "cache", "backend"):
            vars(self).pop(name, None)

    def _load(self, checkpoint: Checkpoint, weights: Weights) -> Model:
        checkpoint.config.served_length = self.config.max_model_len
        return load_parts(checkpoint.config, weights, **self._parts)

    def _cached_models(self, parts: Model, draft: DraftModel | None) -> list[CachedModel]:
        """The served model, then any draft."""
        assert parts.decoder
        decoders = [parts.decoder, draft.decoder] if draft else [parts.decoder]
        if self.config.must_speculate and any(decoder.recurrences for decoder in decoders):
            raise ConfigError(
                "--speculate cannot work with a recurrent model, "
                "whose state cannot be rolled back after a wrong guess"
            )
        size, dtype = self.config.block_size, np.dtype(self.config.kv_cache_dtype)
        return [CachedModel(d, CacheSpec(d.cache_layers, size, dtype, d.recurrences)) for d in decoders]

    def _size_caches(
        self, models: list[CachedModel], room: int, extra_token_bytes: int, promised: int
    ) -> None:
        """A separate draft model's cache has as many blocks as the served one's."""
        config, specs = self.config, [model.spec for model in models]
        self.block_bytes = sum(map(self.backend.block_bytes, specs)) + config.block_size * extra_token_bytes
        state_bytes = self.backend.state_bytes(specs[0])
        context_blocks = -(-(config.max_model_len or models[0].model.max_positions) // config.block_size)
        least = context_blocks * self.block_bytes + 2 * state_bytes
        room = sizing.room_beside_others(config, room, promised, least)
        self.states = sizing.state_slots(config, room, state_bytes) if state_bytes else 0
        if self.whole_prompts:
            self.blocks = sizing.nominal_blocks(config, context_blocks)
        else:
            self.blocks = sizing.cache_blocks(config, room, self.block_bytes, self.states * state_bytes)
        self.cache_bytes = self.blocks * self.block_bytes + self.states * state_bytes

    def _compile(
        self, checkpoint: Checkpoint, weights: Weights, parts: Model, draft: DraftModel | None
    ) -> LoadedModel:
        decoder = parts.decoder
        assert decoder
        return LoadedModel(
            decoder=decoder,
            program=self.backend.compile(decoder.forward, decoder.head, self.cache),
            vision=VisionEncoder(parts.tower, self.backend) if parts.tower else None,
            draft=draft,
            sites=weights.sites,
            eos_token_ids=frozenset(id for id in checkpoint.eos_token_ids if id < decoder.vocab_size),
            tower_version=tower_version(checkpoint),
            digest=checkpoint.version,
            version=checkpoint.version,
        )


def _layout(decoder: TextModel, sites: dict[str, Site]) -> dict[str, object]:
    """All that the cache, the loaded adapters and requests already checked rely on."""
    return {
        "the vocabulary size": decoder.vocab_size,
        "the context length": decoder.max_positions,
        "the number of attention layers": len(decoder.cache_layers),
        **{name: (site.matrix, len(site.outputs), site.inputs) for name, site in sites.items()},
        **{f"the attention of layer {layer.layer}": layer for layer in decoder.cache_layers},
        "the recurrent layers": list(decoder.recurrences),
    }


@contextmanager
def progress_bar(total: int, show: bool) -> Iterator[Callable[[int], None]]:
    columns = (*Progress.get_default_columns()[:2], DownloadColumn())
    with Progress(*columns, console=Console(stderr=True), disable=not show) as progress:
        task = progress.add_task("Loading weights", total=total)
        yield lambda count: progress.advance(task, count)
