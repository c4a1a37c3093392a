"""A back end with a model and a cache on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.weights import Site, Weights
from truestep.config import EngineConfig
from truestep.errors import CheckpointError
from truestep.execution import host, sizing
from truestep.execution.backends import open_backend
from truestep.execution.draft import DraftModel
from truestep.execution.vision import VisionEncoder
from truestep.models import Model, bytes_to_load, check_supported, has_tower, load_parts, tower_version
from truestep.models.family import TextModel
from truestep.ops.protocol import CacheSpec, Program


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """One version of the weights. Replacing `Runner.model` replaces all of it at once."""

    decoder: TextModel
    program: Program
    vision: VisionEncoder | None
    sites: dict[str, Site]
    eos_token_ids: frozenset[int]
    tower_version: str
    version: str  # a hash of the content, unless an update named the weights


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
        self._loads_tower = not config.encoder_url
        self.backend = open_backend(config)
        try:
            weight_bytes = bytes_to_load(checkpoint, tower=self._loads_tower)
            draft_bytes = bytes_to_load(draft, tower=False) if draft else 0
            room = sizing.room_after_weights(config, host.available_memory(), weight_bytes, draft_bytes)
            with progress_bar(weight_bytes + draft_bytes, show_progress) as progress:
                weights = Weights(checkpoint, self.backend, progress)
                parts = load_parts(checkpoint.config, weights, tower=self._loads_tower)
                size = draft_bytes / weight_bytes
                self.draft = DraftModel(draft, self.backend, progress, size) if draft else None
            decoder = parts.decoder
            assert decoder
            room -= sizing.working_bytes(config, decoder.hidden_size, decoder.vocab_size)
            if has_tower(checkpoint.config):
                room -= sizing.image_bytes(config, parts.tower)
            dtype = np.dtype("float16" if config.kv_cache_dtype == "auto" else config.kv_cache_dtype)
            spec = CacheSpec(decoder.cache_layers, config.block_size, dtype)
            block_bytes = self.backend.block_bytes(spec) + config.block_size * extra_token_bytes
            if self.draft:  # its cache has as many blocks
                room -= sizing.working_bytes(config, self.draft.decoder.hidden_size, decoder.vocab_size)
                block_bytes += self.backend.block_bytes(self.draft.cache_spec(spec))
            context_blocks = -(-(config.max_model_len or decoder.max_positions) // config.block_size)
            room = sizing.room_beside_others(config, room, promised_bytes, context_blocks * block_bytes)
            self.blocks = sizing.cache_blocks(config, room, block_bytes)
            self.cache_bytes = self.blocks * block_bytes
            self.cache = self.backend.cache(spec, self.blocks)
            self.model = self._compile(checkpoint, weights, parts)
            if self.draft:
                self.draft.compile(self.backend, spec, self.blocks)
        except BaseException:
            self.backend.close()
            raise

    def load_replacement(self, checkpoint: Checkpoint) -> LoadedModel:
        """Load other weights for the same model, beside those in use."""
        weights = Weights(checkpoint, self.backend, require_finite=True)
        parts = load_parts(checkpoint.config, weights, tower=self._loads_tower)
        assert parts.decoder
        ours, theirs = _layout(self.model.decoder, self.model.sites), _layout(parts.decoder, weights.sites)
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise CheckpointError(
                    f"{checkpoint.name} is not the served architecture: "
                    f"{name} is {theirs.get(name)}, not {ours.get(name)}"
                )
        # Stop tokens go with the tokenizer and template, which stay; a trainer may not save them.
        return replace(self._compile(checkpoint, weights, parts), eos_token_ids=self.model.eos_token_ids)

    def free(self) -> None:
        """Give the memory back now, whoever still refers to this runner. The back end is closed already."""
        for name in ("model", "draft", "cache", "backend"):
            vars(self).pop(name, None)

    def _compile(self, checkpoint: Checkpoint, weights: Weights, parts: Model) -> LoadedModel:
        decoder = parts.decoder
        assert decoder
        return LoadedModel(
            decoder=decoder,
            program=self.backend.compile(decoder.forward, decoder.head, self.cache),
            vision=VisionEncoder(parts.tower, self.backend) if parts.tower else None,
            sites=weights.sites,
            eos_token_ids=frozenset(id for id in checkpoint.eos_token_ids if id < decoder.vocab_size),
            tower_version=tower_version(checkpoint),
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
    }


@contextmanager
def progress_bar(total: int, show: bool) -> Iterator[Callable[[int], None]]:
    columns = (*Progress.get_default_columns()[:2], DownloadColumn())
    with Progress(*columns, console=Console(stderr=True), disable=not show) as progress:
        task = progress.add_task("Loading weights", total=total)
        yield lambda count: progress.advance(task, count)
