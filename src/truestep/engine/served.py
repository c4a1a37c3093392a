"""A loaded, running engine, in terms of requests. The server and the public `Engine` both sit on it."""

import atexit
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace as changed
from functools import partial
from pathlib import Path
from typing import Any

from truestep.backends.selection import rounding_for
from truestep.checkpoints.adapters import load_adapter
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.config import EngineConfig, Task, parse_size
from truestep.engine.adapters import version_with
from truestep.engine.call import Call
from truestep.engine.candidates import Candidates, candidate_tables
from truestep.engine.embedding import Embedder
from truestep.engine.fingerprints import Fingerprints
from truestep.engine.loop import Loop
from truestep.engine.opening import (
    check_vocabulary,
    context_length,
    embedding_recipe,
    load_image_prompts,
    load_tokenizer,
    open_draft,
)
from truestep.engine.prompting import Prompter
from truestep.engine.validation import Validator
from truestep.errors import CheckpointError, EngineStoppedError, InvalidRequestError
from truestep.execution.runner import Runner
from truestep.execution.sizing import mebibytes
from truestep.images import Prompt
from truestep.models import check_supported
from truestep.request import Request, SamplingParams, Scoring
from truestep.scheduling import cached_scores
from truestep.text.grammar import Grammars

JOBS = {"generate": "generate or score text", "embed": "embed text (/v1/embeddings)"}

_open_engines: set["ServedModel"] = set()


class ServedModel:
    def __init__(self, config: EngineConfig, show_progress: bool = False, any_path: bool = False) -> None:
        """`any_path` lets images name any local file, for a caller who owns the machine."""
        self._pid = os.getpid()
        checkpoint = Checkpoint.open(config.model, config.revision, rounding=rounding_for(config))
        check_supported(checkpoint.config)
        recipe = embedding_recipe(config, checkpoint)
        self.config = config = changed(config, task="embed" if recipe else "generate")
        self.tokenizer = load_tokenizer(checkpoint)
        if self.tokenizer.eos_token_id is not None:  # Qwen3.5 names the end of a turn nowhere else
            checkpoint.eos_token_ids |= {self.tokenizer.eos_token_id}
        image_prompts = load_image_prompts(config, checkpoint, self.tokenizer)
        caches_scores = config.enable_prefix_caching and config.task == "generate"
        score_bytes = cached_scores.bytes_per_token(config.limits.max_logprobs) * caches_scores
        draft = open_draft(config, self.tokenizer)
        promised = sum(other._untouched_cache_bytes() for other in _open_engines.copy())
        self._runner = runner = Runner(config, checkpoint, draft, score_bytes, promised, show_progress)
        self._loop = Loop(config, runner, self.tokenizer, image_prompts)
        self._updating = threading.Lock()  # there is room for only one more copy of the weights
        self.updated_at: dict[str | None, float] = {}  # by adapter; None is the weights. Not at start-up
        self.weights_id = checkpoint.source_version  # the same on all replicas that took the same update
        _open_engines.add(self)
        atexit.register(self.close)  # a step must not be in native code when the interpreter ends
        self.registry = self._loop.metrics.registry
        self.vocab_size = runner.model.decoder.vocab_size
        self._sites = runner.model.sites  # the same for every version of the weights
        try:
            check_vocabulary(checkpoint, self.tokenizer, self.vocab_size)
            self.max_model_len, source = context_length(config, runner, recipe)
            self.description = self._describe()
            self._fingerprints = Fingerprints(
                runner, self.tokenizer, image_prompts, recipe, self.max_model_len
            )
            width = runner.model.decoder.hidden_size
            self._embedder = recipe and Embedder(
                recipe, self.tokenizer, self.max_model_len, width, config.limits
            )
            self._validator = Validator(
                limits=config.limits,
                vocab_size=self.vocab_size,
                max_model_len=self.max_model_len,
                context_source=source,
                eos_token_ids=runner.model.eos_token_ids,
                image_width=runner.model.decoder.image_width,
                encoder_cache_bytes=parse_size(config.encoder_cache_size),
            )
            self.grammars = Grammars(
                self.tokenizer, self.vocab_size, runner.model.eos_token_ids, config.limits
            )
            self.prompter = Prompter(config, self.tokenizer, image_prompts, self.max_model_len, any_path)
            if config.adapter_path:
                self._load_adapter(None, config.adapter_path)
            for name, path in config.lora_modules.items():
                self.load_adapter(name, path)
            self.updated_at.clear()
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return self._loop.alive

    @property
    def weights_version(self) -> str:
        return version_with(self._loop.weights_version, self._loop.adapters.find(None))

    @property
    def adapter_names(self) -> list[str]:
        return self._loop.adapters.names

    @property
    def encoders(self) -> list[dict[str, Any]] | None:
        return self._loop.encoder.states if self._loop.encoder else None

    @property
    def embedder(self) -> Embedder:
        self.require_task("embed")
        assert self._embedder
        return self._embedder

    def fingerprint(self, adapter: str | None = None, weights_version: str | None = None) -> str | None:
        """Engines with the same one answer a request with the same bits. None promises nothing.

        `weights_version` is that of a reply, and so covers its adapter.
        """
        loop = self._loop
        return self._fingerprints.of(
            weights_version or version_with(loop.weights_version, loop.adapters.find(adapter))
        )

    def adapter_digest(self, name: str) -> str:
        slot = self._loop.adapters.find(name)
        assert slot
        return slot.digest[:16]

    def set_encoders(self, urls: Sequence[str]) -> None:
        """Replace the discovered encoder workers. It waits while new ones are probed."""
        if self._loop.encoder is None:
            raise InvalidRequestError(f"{self.config.model} takes no images")
        self._loop.encoder.set_workers(urls)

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
        self.require_task("embed" if any(request.pooling for request in requests) else "generate")
        call = Call([*map(self._with_grammar, self._validator.complete(requests))], self._loop.abort)
        (adapter,) = {request.adapter for request in requests}
        self._loop.adapters.find(adapter)
        if self._loop.encoder and any(request.images for request in requests):
            self._loop.encoder.check_available()
        self._loop.submit(call)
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

    def load_adapter(self, name: str, path: str, replace: bool = False, root: Path | None = None) -> None:
        _check_adapter_name(name)
        self._load_adapter(name, path, replace, root)
        self.updated_at[name] = time.time()

    def unload_adapter(self, name: str) -> None:
        _check_adapter_name(name)
        self._loop.between_steps(lambda: self._loop.adapters.unload(name))

    def update_weights(self, path: str, version: str | None = None, root: Path | None = None) -> str:
        """Serve the weights in a folder from now on. If they cannot be loaded, nothing changes."""
        if not self.config.enable_updates:
            raise InvalidRequestError("no memory was set aside for updates: start with enable_updates=True")
        with self._updating:
            self._loop.require_alive()
            checkpoint = Checkpoint.open(path, root=root, rounding=rounding_for(self.config))
            has_tokenizer = checkpoint.gguf_metadata or (checkpoint.folder / "tokenizer.json").exists()
            if has_tokenizer and load_tokenizer(checkpoint).fingerprint != self.tokenizer.fingerprint:
                raise CheckpointError(f"{path} has another tokenizer than the served model")
            model = self._runner.load_replacement(checkpoint)
            model = changed(model, version=version or model.version)
            self._loop.replace_model(model, partial(self._fingerprints.add, model))
            self.weights_id = checkpoint.source_version + (f"/{version}" if version else "")
            self.updated_at[None] = time.time()
            return self.weights_version

    def reset_prefix_cache(self) -> None:
        self._loop.between_steps(self._loop.forget_all)

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked copy has no threads to end, and its locks may be held
            return
        self._loop.close()
        with self._updating:
            self._runner.free()
        _open_engines.discard(self)
        atexit.unregister(self.close)  # last, so that an exit waits for a close on another thread

    def _with_grammar(self, request: Request) -> Request:
        wanted = request.sampling.structured_outputs
        if wanted is None or request.grammar:
            return request
        return changed(request, grammar=self.grammars.compile(wanted))

    def _untouched_cache_bytes(self) -> int:
        return self._runner.block_bytes * self._loop.scheduler.pool.untouched

    def _describe(self) -> str:
        runner, config = self._runner, self.config
        parts = [f"{config.model} on {runner.backend.description}", f"context {self.max_model_len:,}"]
        if not runner.whole_prompts:
            states = f" and {runner.states} states" * bool(runner.states)
            tokens = runner.blocks * config.block_size
            parts.append(f"cache {tokens:,} tokens{states} (up to {mebibytes(runner.cache_bytes)})")
        return "; ".join(parts)

    def _load_adapter(
        self, name: str | None, path: str, replace: bool = False, root: Path | None = None
    ) -> None:
        """The name None stands for the served model."""
        adapter = load_adapter(path, self._sites, self.config.limits.max_lora_rank, root)
        self._loop.between_steps(lambda: self._loop.adapters.load(name, adapter, replace))


def _check_adapter_name(name: object) -> None:
    if not (isinstance(name, str) and name):
        raise InvalidRequestError(f"an adapter needs a name, as text, not {name!r:.40}", "lora_name")
