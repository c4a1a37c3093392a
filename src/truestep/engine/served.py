"""A loaded, running model, in terms of requests. The server and the public `Engine` both sit on it."""

import atexit
import logging
import os
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace as changed
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.backends.cache import State
from truestep.checkpoints.adapter_slots import AdapterSlots, version_with
from truestep.config import MTP, OFF, SELF, EngineConfig, Task
from truestep.core.engine import EngineCore
from truestep.core.output import Call
from truestep.core.scheduler import Scheduler
from truestep.core.step import Step
from truestep.declarations import parse_size
from truestep.engine.embedding import Embedder
from truestep.engine.facts import Fingerprints, ModelFacts, Version
from truestep.engine.gpu_check import check_gpu
from truestep.engine.host import Host, shared_host
from truestep.engine.images import ImageEmbeddings
from truestep.engine.loading import Loader
from truestep.engine.memory import Allowance
from truestep.engine.model_files import (
    ModelFiles,
    check_vocabulary,
    context_length,
    load_image_prompts,
    sampling_defaults,
)
from truestep.engine.pausing import Gate
from truestep.engine.prompt_cache import PromptCache
from truestep.engine.prompting import Prompter
from truestep.engine.readouts import open_readout
from truestep.engine.reranking import CrossEncoder, Judge, Reranker
from truestep.engine.sleep import Sleeper
from truestep.engine.speculation.draft_layer import DraftingProgram, LayerDrafter
from truestep.engine.speculation.draft_model import ModelDrafter, SelfDrafter
from truestep.engine.speculation.ngram import NgramDrafter
from truestep.engine.speculation.policy import Drafter, Speculator, StepCosts
from truestep.engine.updates import Updater, check_adapter_name
from truestep.engine.validation import Validator
from truestep.errors import EngineStoppedError, InvalidRequestError, UnknownModelError
from truestep.hardware import mebibytes
from truestep.images import Prompt
from truestep.metrics import Metrics
from truestep.models.draft_layer import DraftingDecoder
from truestep.request import Request, SamplingParams, Scoring
from truestep.text.grammar import Grammars

log = logging.getLogger("truestep")

JOBS = {
    "generate": "generate or score text",
    "embed": "embed text (/v1/embeddings)",
    "rerank": "rerank documents (/v1/rerank)",
}

# The same ids at every position, or for each response one list for each of its tokens.
Candidates = Sequence[int] | Sequence[Sequence[Sequence[int]]]


class ServedModel:
    def __init__(
        self,
        model: EngineConfig | ModelFiles,
        show_progress: bool = False,
        any_path: bool = False,
        *,
        host: Host | None = None,
        allowance: Allowance | None = None,
        metrics: Metrics | None = None,
    ) -> None:
        """`any_path` lets images name any local file, for a caller who owns the machine."""
        self._pid, self._host = os.getpid(), host or shared_host()
        files = model if isinstance(model, ModelFiles) else ModelFiles.open(model)
        self.config = config = files.config
        checkpoint, recipe, task = files.checkpoint, files.recipe, config.task
        self.tokenizer = tokenizer = files.tokenizer()
        self.sampling_defaults = sampling_defaults(config, checkpoint)
        image_prompts = load_image_prompts(config, checkpoint, tokenizer)
        metrics, allowance = metrics or Metrics(), allowance or self._host.allowance(config)
        self.loader = loader = Loader(
            config, checkpoint, files.draft, metrics, allowance, self._host.cores, show_progress
        )
        self.registry = metrics.registry
        self.images: ImageEmbeddings | None = None
        try:
            decoder = loader.model.decoder
            self.vocab_size = decoder.vocab_size
            check_vocabulary(checkpoint, tokenizer, self.vocab_size)
            self.max_model_len, source = context_length(config, decoder, loader.capacities[0], recipe)
            if config.gpus:
                check_gpu(loader, checkpoint, tokenizer, self.max_model_len)
            sizing = (tokenizer, self.max_model_len, config.limits)
            self._embedder: Embedder | None = None
            self._reranker: Reranker | None = None
            if task == "rerank":
                self._reranker = (
                    CrossEncoder(recipe, checkpoint.config, *sizing) if recipe else Judge(*sizing)
                )
            elif recipe:
                self._embedder = Embedder(recipe, tokenizer, self.max_model_len, decoder.hidden_size, config)
            self._validator = Validator(
                limits=config.limits,
                tokenizer=tokenizer,
                vocab_size=self.vocab_size,
                max_model_len=self.max_model_len,
                context_source=source,
                eos_token_ids=loader.eos_token_ids,
                image_width=decoder.image_width,
                encoder_cache_bytes=parse_size(config.encoder_cache_size),
                records_routes=config.enable_return_routed_experts,
            )
            self.grammars = Grammars(
                tokenizer,
                self.vocab_size,
                loader.eos_token_ids,
                config.limits,
                lambda: self.prompter.marker_ids(),
            )
            self.prompter = Prompter(
                config, tokenizer, image_prompts, self.max_model_len, any_path, self.grammars
            )
            self.facts = ModelFacts.of(task, self.max_model_len, tokenizer, self.prompter)
            self._fingerprints = Fingerprints(
                loader.config,
                self.facts,
                loader.backend.arithmetic,
                loader.eos_token_ids,
                image_prompts.fingerprint if image_prompts else None,
                recipe,
                self.sampling_defaults,
            )
            self._fingerprints.add(loader.model.version, loader.model.digest)
            self.core = core = self._assemble_core(metrics)
            if image_prompts:
                core.images = self.images = ImageEmbeddings(loader, core, image_prompts)
        except BaseException:
            loader.backend.close()
            raise
        self.description = self._describe()
        encoder = self.images.encoder if self.images else None
        self.updates = Updater(loader, core, self._gate, tokenizer, self._fingerprints, encoder, checkpoint)
        self.sleeper = Sleeper(self._gate, self.updates)
        self.prompt_cache: PromptCache | None = None
        if config.prompt_cache_dir and core.scheduler.cache.keeps_context:
            processor = image_prompts.fingerprint if image_prompts else None
            core.scheduler.storage = self.prompt_cache = PromptCache(loader, core, processor)
        core.start(self._release_backend)
        loader.worker_exit.add_done_callback(self._on_worker_exit)
        self._host.tenants.add(self)
        atexit.register(self.close)  # a step must not be in native code when the interpreter ends
        try:
            if config.adapter_path:
                self.updates.install_adapter(None, config.adapter_path)
            for name, path in config.lora_modules.items():
                self.updates.install_adapter(check_adapter_name(name), path)
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return self.core.stopped is None

    @property
    def weights_version(self) -> str:
        return version_with(self.core.weights_version, self.core.adapters.find(None))

    @property
    def adapter_names(self) -> list[str]:
        return self.core.adapters.names

    @property
    def encoders(self) -> list[dict[str, Any]] | None:
        return self.images.encoder.states if self.images else None

    @property
    def embedder(self) -> Embedder:
        self.require_task("embed")
        assert self._embedder
        return self._embedder

    @property
    def reranker(self) -> Reranker:
        self.require_task("rerank")
        assert self._reranker
        return self._reranker

    def fingerprint(self, adapter: str | None = None, weights_version: str | None = None) -> str | None:
        """Engines with the same one answer a request with the same bits. None promises nothing.

        `weights_version` is that of a reply, and so covers its adapter.
        """
        core = self.core
        return self._fingerprints.of(
            weights_version or version_with(core.weights_version, core.adapters.find(adapter))
        )

    @property
    def has_changes(self) -> bool:
        """Whether loading the model again, from its settings, would lose anything."""
        names, updated = self.adapter_names, self.updates.updated_at
        if self.sleeper.is_paused or self.sleeper.is_sleeping or self.updates.transfer.has_group:
            return True
        if None in updated or any(name in updated for name in names):
            return True
        return set(names) != set(self.config.lora_modules)

    def versions(self) -> dict[str | None, Version]:
        """The model's own under None, then its adapters'."""
        versions = {}
        for adapter in (None, *self.adapter_names):
            with suppress(UnknownModelError):  # it has just been unloaded
                versions[adapter] = Version(
                    updated=self.updates.updated_at.get(adapter),  # read first: never newer than the rest
                    weights_version=self.weights_version,
                    weights_id=self.updates.weights_id,
                    adapter_version=self.adapter_digest(adapter) if adapter else None,
                    system_fingerprint=self.fingerprint(adapter),
                )
        return versions

    def adapter_digest(self, name: str) -> str:
        slot = self.core.adapters.find(name)
        assert slot
        return slot.adapter.digest[:16]

    def set_encoders(self, urls: Sequence[str]) -> None:
        """Replace the discovered encoder workers. It waits while new ones are probed."""
        if self.images is None:
            raise InvalidRequestError(f"{self.config.model} takes no images")
        self.images.encoder.set_workers(urls)

    def require_task(self, task: Task) -> None:
        if task != self.config.task:
            raise InvalidRequestError(
                f"this model cannot {JOBS[task]}; it can {JOBS[self.config.task]}", "model"
            )

    def require_own_process(self) -> None:
        if os.getpid() != self._pid:
            raise EngineStoppedError("an engine's threads do not survive a fork: start one in this process")

    def check_choices(self, count: int) -> None:
        self._validator.check_choices(count)

    def submit(self, requests: Sequence[Request]) -> Call:
        """Queue all the requests, or refuse them all. They share one adapter.

        It blocks to compile the `structured_outputs` of a request that has no `grammar` yet.
        """
        self.require_task(requests[0].task if requests else "generate")
        call = Call([*map(self._with_grammar, self._validator.complete(requests))], self._gate.abort)
        (adapter,) = {request.adapter for request in requests}
        self.core.adapters.find(adapter)
        if self.images and any(request.images for request in requests):
            self.images.encoder.check_available()
        self._gate.submit(call)
        return call

    def scoring_requests(
        self,
        prompt: Prompt | Sequence[int],
        responses: Sequence[str | Sequence[int]],
        *,
        top_k: int = 0,
        temperature: float = 1.0,
        candidates: Candidates | None = None,
        adapter: str | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> list[Request]:
        """One request for each response. A text is tokenised on its own; ids are used as they are."""
        self.require_task("generate")
        if isinstance(responses, str) or not len(responses):
            raise InvalidRequestError(
                "responses must be a list of one or more texts or id lists", "responses"
            )
        self.check_choices(len(responses))
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        if not len(prompt_ids := prompt.ids):
            raise InvalidRequestError("the prompt is empty, so nothing predicts the first token", "prompt")
        tails = []
        for index, response in enumerate(responses):
            if isinstance(response, str):
                response = self.tokenizer.encode(response, False, self.max_model_len)
            tails.append(self._validator.token_ids("responses", response))
            if not tails[-1]:
                raise InvalidRequestError(f"response {index} is empty", "responses")
            self._validator.room_for(0, len(prompt_ids) + len(tails[-1]))
        self._validator.check_scores(sum(map(len, tails)), top_k)  # before the prompt is copied for each
        return [
            Request.from_prompt(
                changed(prompt, ids=[*prompt_ids, *tail]),
                sampling=SamplingParams(max_tokens=0),
                scoring=Scoring(
                    start=len(prompt_ids), top_k=top_k, temperature=temperature, candidates=table
                ),
                adapter=adapter,
                priority=priority,
                cache_salt=cache_salt,
            )
            for tail, table in zip(tails, candidate_tables(candidates, list(map(len, tails))), strict=True)
        ]

    def reset_prefix_cache(self) -> None:
        if self.prompt_cache:
            self.prompt_cache.reset()
        else:
            self.core.between_steps(self.core.forget_all).result()

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked copy has no threads to end, and its locks may be held
            return
        if self.prompt_cache:
            self.prompt_cache.close()
        self.core.close()
        with self.updates.lock:
            self.loader.free()
        self.core.metrics.reset_gauges()
        self._host.tenants.discard(self)
        atexit.unregister(self.close)  # last, so that an exit waits for a close on another thread

    def _assemble_core(self, metrics: Metrics) -> EngineCore:
        loader, config, backend = self.loader, self.config, self.loader.backend
        scheduler = Scheduler(loader.cache_manager(), config.max_num_seqs, config.max_num_batched_tokens)
        core = EngineCore(
            config,
            scheduler,
            loader.model.runner,
            AdapterSlots(backend.set_adapter),
            open_readout,
            self.tokenizer.spelling,
            loader.eos_token_ids,
            loader.model.version,
            metrics,
        )
        self._gate = gate = Gate(core, config.limits.max_waiting_calls)
        # By default only where drafts cannot change a reply, nor make a step wait for the one before it.
        harmless = config.task == "generate" and backend.arithmetic is not None and not backend.overlaps
        if harmless if config.speculate is None else config.speculate != OFF:
            costs = StepCosts()
            core.speculation = Speculator(config, scheduler, self._drafter(core, costs), costs, metrics)
        elif config.num_speculative_tokens:
            log.warning("--num-speculative-tokens has no effect: here drafts are off without --speculate")
        through_host = config.speculate == MTP or config.enable_return_routed_experts  # hidden states; routes
        core.overlaps = backend.overlaps and not through_host
        # The gauges are read when scraped, so that they cost a step nothing.
        metrics.running.set_function(lambda: len(scheduler.running))
        metrics.waiting.set_function(lambda: core.waiting_choices + gate.held_choices)
        for state in ("free", "used", "cached"):
            metrics.blocks.labels(state).set_function(partial(getattr, scheduler.cache.pool, state))
        return core

    def _drafter(self, core: EngineCore, costs: StepCosts) -> Drafter:
        config, draft = self.config, self.loader.model.draft
        ngrams = NgramDrafter(costs, sharing=config.enable_prefix_caching)
        if isinstance(decoder := self.loader.model.decoder, DraftingDecoder):
            size = 2 / (len(decoder.layers) + 1)  # one layer, and the head taken as another
            cache = core.scheduler.cache
            return LayerDrafter(costs, self._drafting_program, core.prepare_masks, cache, ngrams, size)
        if draft is None:
            return ngrams
        if config.speculate == SELF:
            return SelfDrafter(costs, self._run_draft, core.scheduler.cache, ngrams, draft.size)
        return ModelDrafter(
            costs,
            self._run_draft,
            self.loader.cache_manager(draft=True),
            copy_slot=self._copy_draft_slot,
            size=draft.size,
            max_positions=draft.decoder.max_positions,
            max_rows=config.max_num_batched_tokens,
            target_vocab_size=self.vocab_size,
        )

    def _drafting_program(self) -> DraftingProgram:
        program = self.core.runner.program
        assert isinstance(program, DraftingProgram)
        return program

    def _run_draft(self, step: Step) -> None:
        draft = self.loader.model.draft  # an update replaces the model's own copy
        assert draft
        self.core.prepare_masks(step.rows)
        draft.runner.run(step)

    def _copy_draft_slot(self, group: int, source: int, destination: int) -> None:
        draft = self.loader.model.draft  # sleep replaces its cache
        assert draft
        draft.runner.cache.copy(group, source, destination)

    def _on_worker_exit(self, exited: Future[None]) -> None:
        """A tensor-parallel worker has ended. Raising its error on the engine's thread ends that too."""
        self.core.post(exited.result)

    def _release_backend(self) -> None:
        self._gate.close()
        if self.images:
            self.images.forget_all()
            self.images.encoder.close()
        self.loader.backend.close()

    def _with_grammar(self, request: Request) -> Request:
        wanted = request.sampling.structured_outputs
        if wanted is None or request.grammar:
            return request
        return changed(request, grammar=self.grammars.compile(wanted))

    def untouched_cache_bytes(self) -> int:
        cache = self.core.scheduler.cache
        untouched = [cache.pool.untouched, *(group.slots.untouched for group in cache.groups)]
        return sum(count * size for count, size in zip(untouched, self.loader.slot_bytes, strict=True))

    def _describe(self) -> str:
        loader, config = self.loader, self.config
        parts = [f"{config.model} on {loader.backend.description}", f"context {self.max_model_len:,}"]
        if self.core.scheduler.cache.keeps_context:
            held = f"{loader.capacities[0] * config.block_size:,} tokens"
            if isinstance(loader.model.decoder.cache_groups[-1], State):
                held += f" and {loader.capacities[-1]} states"
            parts.append(f"cache {held} (up to {mebibytes(loader.cache_bytes)})")
        if self.tokenizer.chat_template and not self._embedder:
            parts.append(f"tool calls {self.prompter.reply_format.name}")
        return "; ".join(parts)


def candidate_tables(candidates: Candidates | None, lengths: list[int]) -> list[NDArray[Any] | None]:
    """For each response, a `[tokens, candidates]` table."""
    if candidates is None:
        return [None] * len(lengths)
    if not isinstance(candidates, Sequence | np.ndarray):
        raise InvalidRequestError("candidates must be a list", "candidates")
    if len(candidates) and not hasattr(candidates[0], "__len__"):
        ids = _ids(candidates)
        return [np.broadcast_to(ids, (length, len(ids))) for length in lengths]
    if len(candidates) != len(lengths):
        raise InvalidRequestError(
            f"candidates has {len(candidates)} entries, for {len(lengths)} responses", "candidates"
        )
    return [_ids(table) for table in candidates]


def _ids(nested: object) -> NDArray[Any]:
    try:
        ids = np.asarray(nested)
    except ValueError:
        raise InvalidRequestError(
            "candidates needs equally many ids at each position", "candidates"
        ) from None
    if ids.dtype.kind not in "iu":
        raise InvalidRequestError("candidates must hold one or more token ids at each position", "candidates")
    return ids
