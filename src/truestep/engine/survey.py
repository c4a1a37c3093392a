"""At start-up: fetch and check each of several models, and plan its memory, all without loading weights.

A model's cache is sized here, once. So its context and its bits are the same at every load.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from truestep import hardware
from truestep.backends.protocol import Backend
from truestep.backends.selection import open_backend
from truestep.checkpoints.adapters import CONFIG as ADAPTER_CONFIG
from truestep.checkpoints.adapters import load_adapter
from truestep.checkpoints.checkpoint import Checkpoint, with_types
from truestep.checkpoints.files import Source
from truestep.checkpoints.weights import Weights
from truestep.config import MTP, SELF, EngineConfig
from truestep.declarations import parse_duration, parse_size
from truestep.engine.facts import Fingerprints, ModelFacts, Version
from truestep.engine.host import Host
from truestep.engine.lending import HostedModel, Lender
from truestep.engine.loading import four_bit_copy, require_draft_layer
from truestep.engine.memory import SERVER_BYTES, Allowance, MemoryBudget, cache_spec, step_bytes, tower_bytes
from truestep.engine.model_files import (
    ModelFiles,
    check_vocabulary,
    context_length,
    load_image_prompts,
    sampling_defaults,
)
from truestep.engine.prompting import Prompter
from truestep.engine.served import ServedModel
from truestep.errors import CheckpointError
from truestep.hardware import mebibytes
from truestep.models import bytes_to_load, generates, load_outline
from truestep.models.draft_layer import DraftingDecoder, draft_layer_bytes, load_draft_layer
from truestep.roster import USUAL_KEEP_ALIVE, RosterEntry, blaming
from truestep.text.grammar import Grammars

log = logging.getLogger("truestep")

# Without --max-model-len, a model's cache holds at least this many tokens, even if others must then leave.
LEAST_CONTEXT = 8192
# For each token of the vocabulary, with the grammars' copy. SmolLM3's takes 1,340.
TOKENIZER_BYTES = 1400
ENGINE_BYTES = 32 << 20  # its plan, its tables of drafts, and the buffers of its prompts on disk
# Given to every model at once, these are meant for those that generate.
FOR_GENERATING = ("max_model_len", "kv_cache_tokens")


def open_models(entries: Sequence[RosterEntry]) -> Lender:
    """After this, no request needs anything from the hub."""
    shared = entries[0].config  # for the settings that all have alike
    host = Host(hardware.thread_count(shared))
    files = {entry.name: _open_files(entry) for entry in entries}
    with ExitStack() as backends, ExitStack() as undo:
        plans = {}
        for name in [name for name in files if not _stays(files[name].config)]:
            with blaming(name):
                backend = backends.enter_context(closing(open_backend(files[name].config, cores=host.cores)))
                plans[name] = ModelPlan(files[name], backend)
            hardware.return_free_memory()
        residents = _load_residents({name: files[name] for name in files if name not in plans}, host, undo)
        budget = _divide_memory(host.budget(shared) - SERVER_BYTES, list(plans.values()))
        models = []
        for entry in entries:
            if entry.name in residents:
                models.append(HostedModel.resident(entry.name, residents[entry.name], entry.aliases))
            else:
                with blaming(entry.name):
                    models.append(plans[entry.name].hosted(entry, host))
            _announce(models[-1], budget)
        undo.pop_all()
    return Lender(models, host, budget, shared.limits.max_waiting_calls)


def fetch_and_check(config: EngineConfig) -> ModelFiles:
    files = ModelFiles.open(config)
    with closing(open_backend(files.config)) as backend:
        ModelPlan(files, backend)
    return files


def _open_files(entry: RosterEntry) -> ModelFiles:
    with blaming(entry.name):
        files = ModelFiles.open(entry.config)
        if files.config.task == "generate":
            return files
        idle: dict[str, None] = dict.fromkeys(set(FOR_GENERATING) - entry.own_settings)
        return replace(files, config=replace(files.config, **idle))  # type: ignore[arg-type]


def _stays(config: EngineConfig) -> bool:
    """The budget counts neither a GPU's memory nor that of other processes."""
    return bool(config.gpus) or config.tensor_parallel_size > 1


def _load_residents(files: dict[str, ModelFiles], host: Host, undo: ExitStack) -> dict[str, ServedModel]:
    """A cache there takes all that it may, so each model gets a share that goes by its weights."""
    # Text encoders have no cache, and so go first.
    weights = {x: own.checkpoint.weight_bytes for x, own in files.items() if generates(own.checkpoint.config)}
    engines = {}
    for name in sorted(files, key=lambda name: name in weights):
        config, share = files[name].config, 1.0
        if name in weights:
            share = weights[name] / sum(size for other, size in weights.items() if other not in engines)
        if not (config.kv_cache_tokens or config.max_cache_size):
            config = replace(config, max_memory_utilization=config.max_memory_utilization * share)
        with blaming(name):
            own = replace(files[name], config=config)
            engine = ServedModel(own, show_progress=True, host=host, metrics=host.metrics.of(name))
        engines[name] = undo.enter_context(closing(engine))
    return engines


def _divide_memory(total: int, plans: Sequence["ModelPlan"]) -> int:
    """Give each plan its cache, and return the budget for their footprints."""
    fitting = [plan for plan in plans if plan.own_bytes + plan.scratch_bytes + plan.smallest_cache <= total]
    # Steps take turns in one working memory, which stays as large as the largest of them made it.
    budget = total - max((plan.scratch_bytes for plan in fitting), default=0)
    fitting = [plan for plan in fitting if plan.own_bytes + plan.smallest_cache <= budget]
    flexible = [plan for plan in fitting if plan.flexible]
    spare = budget - sum(plan.own_bytes + plan.wanted_cache for plan in fitting)
    for plan in plans:
        cache = plan.wanted_cache
        if plan in flexible:  # if all fit at once, they share what is left
            cache += max(spare, 0) // len(flexible)
        if plan in fitting:
            cache = min(cache, budget - plan.own_bytes)
        plan.cache_bytes = cache
    return budget


def _announce(model: HostedModel, budget: int) -> None:
    summary = f"{model.name}: {model.facts.task}; context {model.facts.max_model_len:,}"
    if model.engine:
        log.info("%s; stays loaded: %s", summary, model.engine.description)
    elif model.footprint > budget:
        room = mebibytes(max(budget, 0))
        log.warning("%s; cannot be loaded: it needs %s of %s", summary, mebibytes(model.footprint), room)
    else:
        log.info("%s; up to %s of %s", summary, mebibytes(model.footprint), mebibytes(budget))


class ModelPlan:
    """A model that is built from its tensors' shapes alone: enough to check it, list it and size it."""

    cache_bytes: int  # its share, once all models' needs are known

    def __init__(self, files: ModelFiles, backend: Backend) -> None:
        checkpoint, self._backend = files.checkpoint, backend
        self._files = files
        self._config = config = with_types(files.config, checkpoint)
        self._outline(
            checkpoint, four_bit_copy(checkpoint, config) if config.speculate == SELF else files.draft
        )
        self._read_tokenizer()
        adapter_bytes = self._read_adapters()

        sizes, decoders = self._budget(0), self._decoders
        self._fixed_bytes = sizes.fixed_bytes(decoders, self._tower, self._facts.takes_images)
        steps = sum(step_bytes(config, decoder) for decoder in decoders)
        self.scratch_bytes = steps + tower_bytes(config, self._tower)
        shared = steps + SERVER_BYTES * len(decoders)  # counted once for all models
        tokenizer_bytes = TOKENIZER_BYTES * decoders[0].vocab_size
        self.own_bytes = self._fixed_bytes - shared + ENGINE_BYTES + tokenizer_bytes + adapter_bytes

        asked = config.kv_cache_tokens or config.max_model_len
        usual = asked or min(decoders[0].max_positions, LEAST_CONTEXT)
        self.wanted_cache = sizes.cache_bytes_for(usual, self._specs)
        self.smallest_cache = sizes.cache_bytes_for(asked or config.block_size, self._specs)
        if config.max_cache_size is not None:
            self.wanted_cache = self.smallest_cache = parse_size(config.max_cache_size)
        self.flexible = not (config.kv_cache_tokens or config.max_cache_size)
        if not self._specs[0].keeps_context:
            self.wanted_cache, self.smallest_cache, self.flexible = 0, 0, False

    def hosted(self, entry: RosterEntry, host: Host) -> HostedModel:
        config, allowance = self._config, Allowance(reserved=self._fixed_bytes + self.cache_bytes)
        [capacities, *_] = self._budget(self._fixed_bytes + self.cache_bytes).capacities(
            self._decoders, self._specs, self._tower, self._facts.takes_images
        )
        length, _ = context_length(config, self._decoders[0], capacities[0], self._files.recipe)
        facts = replace(self._facts, max_model_len=length)
        versions = self._versions(facts)
        return HostedModel(
            name=entry.name,
            aliases=entry.aliases,
            facts=facts,
            load=partial(_load, entry.name, self._files, host, allowance, facts, versions),
            first_versions=versions,
            footprint=self.own_bytes + self.cache_bytes,
            keep_alive=parse_duration(USUAL_KEEP_ALIVE) if entry.keep_alive is None else entry.keep_alive,
        )

    def _outline(self, checkpoint: Checkpoint, draft: Checkpoint | None) -> None:
        config, weights = self._config, Weights(checkpoint, self._backend)
        parts = {"tower": not config.remote_encoders, "head": config.task != "embed"}
        checkpoint.serve_up_to(config.max_model_len)
        decoder, tower = load_outline(checkpoint.config, weights, parts["head"])
        self._tower, self._sites = tower if parts["tower"] else None, weights.sites
        self._decoders, draft_bytes = [decoder], 0
        if config.speculate == MTP:
            require_draft_layer(checkpoint)
            layer = load_draft_layer(checkpoint.config, Weights(checkpoint, self._backend))
            self._decoders, draft_bytes = [DraftingDecoder.of(decoder, layer)], draft_layer_bytes(checkpoint)
        elif draft:
            draft.serve_up_to(config.max_model_len)
            self._decoders.append(load_outline(draft.config, Weights(draft, self._backend))[0])
            draft_bytes = bytes_to_load(draft, tower=False)
        cached = self._decoders[:1] if config.speculate == SELF else self._decoders
        self._specs = [cache_spec(config, own) for own in cached]
        self._weight_bytes = bytes_to_load(checkpoint, **parts), draft_bytes

    def _read_tokenizer(self) -> None:
        config, checkpoint, decoder = self._config, self._files.checkpoint, self._decoders[0]
        tokenizer, vocab_size = self._files.tokenizer(), decoder.vocab_size
        check_vocabulary(checkpoint, tokenizer, vocab_size)
        images = load_image_prompts(config, checkpoint, tokenizer)
        self._eos_token_ids = frozenset(id for id in checkpoint.eos_token_ids if id < vocab_size)
        grammars = Grammars(tokenizer, vocab_size, self._eos_token_ids, config.limits, frozenset)
        prompter = Prompter(config, tokenizer, images, decoder.max_positions, False, grammars)
        self._facts = ModelFacts.of(config.task, decoder.max_positions, tokenizer, prompter)
        self._images_fingerprint = images.fingerprint if images else None

    def _read_adapters(self) -> int:
        """Returns their size. From here on each is named by its folder, which never asks the hub."""
        config, size = self._files.config, 0
        given: dict[str | None, str] = {None: config.adapter_path} if config.adapter_path else {}
        folders: dict[str | None, str] = {}
        self._adapter_digests: dict[str | None, str] = {}
        for name, path in (*given.items(), *config.lora_modules.items()):
            adapter = load_adapter(path, self._sites, config.limits.max_lora_rank)
            self._adapter_digests[name] = adapter.digest[:16]
            folders[name] = str(Source.open(path, ADAPTER_CONFIG).folder)
            # It is read whole, and then packed.
            size += 2 * sum(change.down.nbytes + change.up.nbytes for change in adapter.changes.values())
        named = {name: folders[name] for name in config.lora_modules}
        config = replace(config, adapter_path=folders.get(None), lora_modules=named)
        self._files = replace(self._files, config=config)
        return size

    def _budget(self, reserved: int) -> MemoryBudget:
        return MemoryBudget(self._config, self._backend, *self._weight_bytes, Allowance(reserved=reserved))

    def _versions(self, facts: ModelFacts) -> dict[str | None, Version]:
        config, checkpoint, digests = self._config, self._files.checkpoint, self._adapter_digests
        fingerprints = Fingerprints(
            config,
            facts,
            self._backend.arithmetic,
            self._eos_token_ids,
            self._images_fingerprint,
            self._files.recipe,
            sampling_defaults(config, checkpoint),
        )
        fingerprints.add(checkpoint.version, checkpoint.version)
        full = {None: checkpoint.version} | {x: f"{checkpoint.version}+{own}" for x, own in digests.items()}
        return {
            adapter: Version(
                weights_version=full[None],
                weights_id=checkpoint.source_version,
                adapter_version=digests[adapter] if adapter else None,
                system_fingerprint=fingerprints.of(version),
            )
            for adapter, version in full.items()
        }


def _load(
    name: str,
    files: ModelFiles,
    host: Host,
    allowance: Allowance,
    facts: ModelFacts,
    versions: dict[str | None, Version],
) -> ServedModel:
    engine = ServedModel(files, host=host, allowance=allowance, metrics=host.metrics.of(name))
    # Changed weights are refused as they are read.
    if (engine.facts, engine.versions()) != (facts, versions):
        engine.close()
        raise CheckpointError("its tokenizer, template or adapters have changed since the server started")
    return engine
