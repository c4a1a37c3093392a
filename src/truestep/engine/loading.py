"""From a checkpoint to a compiled model with its cache, and from one version of its weights to the next."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, cast

from truestep.backends.cache import Cache
from truestep.backends.cores import Cores
from truestep.backends.formats import FP4_FORMATS
from truestep.backends.selection import open_backend
from truestep.checkpoints.checkpoint import Checkpoint, with_types
from truestep.checkpoints.quantization import OnlineQuantization
from truestep.checkpoints.weights import Site, Weights
from truestep.config import MTP, SELF, EngineConfig
from truestep.core.cache import CacheManager
from truestep.core.step import Runner
from truestep.engine.memory import Allowance, MemoryBudget, cache_spec, step_rows
from truestep.engine.packing import Packing
from truestep.engine.routed_experts import RoutingProgram, RoutingRunner
from truestep.engine.speculation.draft_layer import DraftingProgram
from truestep.engine.speculation.draft_model import DraftRunner
from truestep.errors import CheckpointError, ConfigError
from truestep.hardware import thread_count
from truestep.metrics import Metrics
from truestep.models import (
    Model,
    bytes_to_load,
    has_tower,
    load_model,
    load_parts,
    tower_version,
)
from truestep.models.draft_layer import (
    BUILDERS,
    DraftingDecoder,
    DraftLayer,
    draft_layer_bytes,
    has_draft_layer,
    load_draft_layer,
)
from truestep.models.family import TextModel
from truestep.vision.tower import VisionEncoder

log = logging.getLogger("truestep")


@dataclass(frozen=True)
class DraftModel:
    decoder: TextModel
    runner: DraftRunner
    size: float  # of its weights, as a share of the served model's


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """One version of the weights. An update replaces all of it at once."""

    decoder: TextModel
    runner: Runner
    vision: VisionEncoder | None
    draft: DraftModel | None
    sites: dict[str, Site]
    tower_version: str
    digest: str  # of the content
    version: str  # the digest, unless an update named the weights


@dataclass(frozen=True)
class Outline:
    """What new weights must fit, and what they inherit. It outlasts the old ones while a model sleeps."""

    layout: dict[str, object]
    draft_layer: DraftLayer | None
    draft_decoder: TextModel | None  # of a separate draft model
    draft_size: float


class Loader:
    """A back end, with a model and its cache on it."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        draft: Checkpoint | None,
        metrics: Metrics,
        allowance: Allowance,
        cores: Cores,
        show_progress: bool,
    ) -> None:
        self.config = config = with_types(config, checkpoint)
        self.worker_exit: Future[None] = Future()  # fails if the back end loses a worker process
        self.backend = open_backend(config, self.worker_exit.set_exception, cores)
        self._metrics = metrics
        self._model_config = checkpoint.config.get_text_config()
        self._packing = Packing(config, self.backend)
        self._dropped: Outline | None = None
        self._serves_images = has_tower(checkpoint.config)
        self._parts = {"tower": not config.remote_encoders, "head": config.task != "embed"}
        try:
            draft = four_bit_copy(checkpoint, config) if config.speculate == SELF else draft
            self._load_first(checkpoint, draft, allowance, show_progress)
        except BaseException:
            self.backend.close()
            raise
        self._packing.start_saving()

    @property
    def cache_bytes(self) -> int:
        return sum(count * size for count, size in zip(self.capacities, self.slot_bytes, strict=True))

    def cache_manager(self, draft: bool = False) -> CacheManager:
        config, model = self.config, self.model.draft if draft and self.model.draft else self.model
        spec, capacities = (
            cache_spec(config, model.decoder),
            self._draft_capacities if draft else self.capacities,
        )
        return CacheManager(spec, capacities, config.max_num_batched_tokens, config.enable_prefix_caching)

    def load_replacement(self, checkpoint: Checkpoint) -> LoadedModel:
        """Load other weights for the same model, beside those in use."""
        checkpoint.config.serves_images = self._serves_images  # whichever processor files came with them
        copy = four_bit_copy(checkpoint, self.config) if self.config.speculate == SELF else None
        weights = Weights(checkpoint, self.backend, require_finite=True)
        parts = self._load(checkpoint, weights)
        served = self._outline()
        if layer := served.draft_layer:  # a trainer's checkpoint often has none, and the old one still drafts
            if has_draft_layer(checkpoint):
                layer = load_draft_layer(checkpoint.config, Weights(checkpoint, self.backend))
            parts = _with_draft_layer(parts, layer)
        assert parts.decoder
        ours, theirs = served.layout, _layout(parts.decoder, weights.sites)
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise CheckpointError(
                    f"{checkpoint.name} is not the served architecture: "
                    f"{name} is {theirs.get(name)}, not {ours.get(name)}"
                )
        own_copy = self._load_draft(copy, Weights(copy, self.backend)) if copy else None
        if self._dropped:
            cache = self._new_cache(parts.decoder, self.capacities)
            model = self._compile(checkpoint, weights, parts, cache)
            model = self._restarted(model, own_copy or served.draft_decoder, served.draft_size)
        else:
            cache, draft = self.model.runner.cache, self.model.draft
            if draft and own_copy:
                draft = self._compile_draft(own_copy, cache, draft.size)
            model = replace(self._compile(checkpoint, weights, parts, cache), draft=draft)
        self.warm_up(model)
        return model

    def warm_up(self, model: LoadedModel | None = None) -> None:
        """On a GPU, compile and capture what the model lacks, by default the served one. Steps go on."""
        config, model = self.config, model or getattr(self, "model", None)
        if model is None or model.runner is None:  # the engine has just closed, or sleeps
            return
        model.runner.program.warm_up(step_rows(config, model.decoder), adapters=True)
        if model.draft:
            model.draft.runner.program.warm_up(config.max_num_batched_tokens, config.speculate == SELF)
        if model.vision:
            model.vision.warm_up(config.limits.max_image_patches)

    @property
    def has_weights(self) -> bool:
        return self._dropped is None

    def install(self, model: LoadedModel) -> None:
        self.model, self._dropped = model, None

    def renew_caches(self) -> None:
        """For a model on the host, whose new caches take no memory until they are written."""
        model, draft = self.model, self.model.draft
        runner = self._runner(model.decoder, self._new_cache(model.decoder, self.capacities))
        model = replace(model, runner=runner)
        self.model = self._restarted(model, draft.decoder, draft.size) if draft else model

    def drop_weights(self) -> None:
        """And the caches. Until a replacement is installed, `model` only tells which weights they were."""
        self._packing.wait()
        self._dropped = self._outline()
        nothing = cast(Any, None)
        self.model = replace(self.model, decoder=nothing, runner=nothing, vision=None, draft=None)

    def _outline(self) -> Outline:
        if self._dropped:
            return self._dropped
        decoder, draft = self.model.decoder, self.model.draft
        return Outline(
            _layout(decoder, self.model.sites),
            decoder.draft_layer if isinstance(decoder, DraftingDecoder) else None,
            draft.decoder if draft and self.config.speculate != SELF else None,
            draft.size if draft else 0,
        )

    def _new_cache(self, decoder: TextModel, capacities: list[int]) -> Cache:
        return self.backend.cache(cache_spec(self.config, decoder), capacities)

    def _restarted(self, model: LoadedModel, drafter: TextModel | None, size: float) -> LoadedModel:
        """Gives a model whose cache is new its draft model."""
        if drafter is None:
            return model
        shares = self.config.speculate == SELF
        cache = model.runner.cache if shares else self._new_cache(drafter, self._draft_capacities)
        return replace(model, draft=self._compile_draft(drafter, cache, size))

    def free(self) -> None:
        """Give the memory back now, whoever still refers to this loader. The back end is closed already."""
        with suppress(AttributeError):  # it was freed before
            self._packing.wait()
            del self.model, self.backend, self._dropped, self._packing

    def _load_first(
        self, checkpoint: Checkpoint, draft: Checkpoint | None, allowance: Allowance, show: bool
    ) -> None:
        config, backend = self.config, self.backend
        weight_bytes = bytes_to_load(checkpoint, **self._parts)
        draft_bytes = bytes_to_load(draft, tower=False) if draft else 0
        if config.speculate == MTP:
            require_draft_layer(checkpoint)
            draft_bytes = draft_layer_bytes(checkpoint)
        held = (weight_bytes, draft_bytes)
        if allowance.reserved is None and not draft_bytes:
            held = (self._packing.bytes_in_memory(checkpoint, weight_bytes), 0)
        if config.tensor_parallel_size > 1:  # ranks have no kernels for block formats
            held = (
                bytes_to_load(checkpoint, **self._parts, widened=True),
                bytes_to_load(draft, tower=False, widened=True) if draft else 0,
            )
        _announce_widening(config, checkpoint)
        memory = MemoryBudget(config, backend, *held, allowance)
        with progress_bar(weight_bytes + draft_bytes, show) as progress:  # compiling may still read weights
            with self._packing.weights(checkpoint, str(self._parts), weight_bytes, progress) as weights:
                parts = self._load(checkpoint, weights)
            if config.speculate == MTP:
                layer = load_draft_layer(checkpoint.config, Weights(checkpoint, backend, progress))
                parts = _with_draft_layer(parts, layer)
            assert parts.decoder
            decoders = [parts.decoder]
            if draft:
                with self._packing.weights(draft, "draft", draft_bytes, progress) as draft_weights:
                    decoders.append(self._load_draft(draft, draft_weights))
            specs = [
                cache_spec(config, own) for own in (decoders[:1] if config.speculate == SELF else decoders)
            ]
            capacities = memory.capacities(decoders, specs, parts.tower, has_tower(checkpoint.config))
            self.capacities, self._draft_capacities = capacities[0], capacities[-1]
            self.slot_bytes = memory.slot_bytes(specs[0])
            self.eos_token_ids = frozenset(
                id for id in checkpoint.eos_token_ids if id < parts.decoder.vocab_size
            )
            caches = [backend.cache(spec, own) for spec, own in zip(specs, capacities, strict=True)]
            self.model = self._compile(checkpoint, weights, parts, caches[0])
            if draft:
                compiled = self._compile_draft(decoders[1], caches[-1], draft_bytes / weight_bytes)
                self.model = replace(self.model, draft=compiled)
        self.warm_up()

    def _load(self, checkpoint: Checkpoint, weights: Weights) -> Model:
        checkpoint.serve_up_to(self.config.max_model_len)
        return load_parts(checkpoint.config, weights, **self._parts)

    def _load_draft(self, checkpoint: Checkpoint, weights: Weights) -> TextModel:
        checkpoint.serve_up_to(self.config.max_model_len)
        return load_model(checkpoint.config, weights)

    def _compile(self, checkpoint: Checkpoint, weights: Weights, parts: Model, cache: Cache) -> LoadedModel:
        decoder = parts.decoder
        assert decoder
        return LoadedModel(
            decoder=decoder,
            runner=self._runner(decoder, cache),
            vision=VisionEncoder(parts.tower, self.backend) if parts.tower else None,
            draft=None,
            sites=weights.sites,
            tower_version=tower_version(checkpoint),
            digest=checkpoint.version,
            version=checkpoint.version,
        )

    def _runner(self, decoder: TextModel, cache: Cache) -> Runner:
        if self.config.enable_return_routed_experts:
            routing = RoutingProgram(self.backend, decoder, cache, self._model_config)
            blocks = self.capacities[0], self.config.block_size
            return RoutingRunner.of(
                routing, cache, blocks, vocab_size=decoder.vocab_size, metrics=self._metrics
            )
        program = (
            DraftingProgram(self.backend, decoder, cache)
            if isinstance(decoder, DraftingDecoder)
            else self.backend.compile(decoder.forward, decoder.head, cache)
        )
        return Runner(program, cache, decoder.vocab_size, self._metrics)

    def _compile_draft(self, decoder: TextModel, cache: Cache, size: float) -> DraftModel:
        program = self.backend.compile(decoder.forward, decoder.head, cache)
        return DraftModel(decoder, DraftRunner(program, cache, decoder.vocab_size), size)


def _announce_widening(config: EngineConfig, checkpoint: Checkpoint) -> None:
    sharded = config.tensor_parallel_size > 1
    if not sharded and not config.gpus:
        return
    wider = {x.type_name for x in checkpoint.tensors.values() if x.widened_bytes > x.loaded_bytes}
    if kinds := sorted(wider if sharded else wider - {*FP4_FORMATS}):
        where = "with --tensor-parallel-size" if sharded else "on a GPU"
        log.warning(
            "%s weights have no kernel %s: they are widened, and take more memory", ", ".join(kinds), where
        )


def _with_draft_layer(parts: Model, layer: DraftLayer) -> Model:
    assert parts.decoder
    return replace(parts, decoder=DraftingDecoder.of(parts.decoder, layer))


def _layout(decoder: TextModel, sites: dict[str, Site]) -> dict[str, object]:
    """All that the cache, the loaded adapters and requests already checked rely on."""
    layers = [layer for group in decoder.cache_groups for layer in group.layers]
    return {
        "the vocabulary size": decoder.vocab_size,
        "the context length": decoder.max_positions,
        "the number of cached layers": len(layers),
        **{name: (site.matrix, len(site.outputs), site.inputs) for name, site in sites.items()},
        **{f"the {type(layer).__name__.lower()} of layer {layer.layer}": layer for layer in layers},
    }


@contextmanager
def progress_bar(total: int, show: bool) -> Iterator[Callable[[int], None]]:
    if not show:
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns()[:2], DownloadColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task("Loading weights", total=total)
        yield lambda count: progress.advance(task, count)


def four_bit_copy(checkpoint: Checkpoint, config: EngineConfig) -> Checkpoint:
    if stored_as := checkpoint.quantized_as():
        raise ConfigError(
            f"--speculate {SELF} drafts for 16- or 32-bit weights, but {checkpoint.name} is {stored_as}"
        )
    return checkpoint.quantized(OnlineQuantization(4, threads=thread_count(config)))


def require_draft_layer(checkpoint: Checkpoint) -> None:
    if (family := checkpoint.config.model_type) not in BUILDERS:
        known = ", ".join(BUILDERS)
        raise ConfigError(
            f"--speculate {MTP} knows the draft layers of {known}; {checkpoint.name} is {family}"
        )
    if not has_draft_layer(checkpoint):
        raise ConfigError(f"--speculate {MTP} needs draft layers, and {checkpoint.name} has none")
