"""A loaded, running engine, in terms of requests. The server and the public `Engine` both sit on it."""

import atexit
import os
import threading
from collections.abc import Sequence
from dataclasses import replace as changed
from pathlib import Path
from typing import Any

from truestep.checkpoints.adapters import load_adapter
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.rounding import Rounding
from truestep.config import NGRAM, EngineConfig, flag, parse_size
from truestep.engine.adapters import version_with
from truestep.engine.call import Call
from truestep.engine.candidates import Candidates, candidate_tables
from truestep.engine.loop import Loop
from truestep.engine.prompting import Prompter
from truestep.engine.validation import Validator
from truestep.errors import CheckpointError, ConfigError, EngineStoppedError, InvalidRequestError
from truestep.execution.runner import Runner
from truestep.execution.sizing import mebibytes
from truestep.images import Prompt
from truestep.models import check_supported, has_tower
from truestep.prompts.tokenizer import Tokenizer
from truestep.prompts.vision import ImagePrompts
from truestep.request import Request, SamplingParams, Scoring
from truestep.scheduling import cached_scores

_open_engines: set["EngineCore"] = set()


class EngineCore:
    def __init__(self, config: EngineConfig, show_progress: bool = False, any_path: bool = False) -> None:
        """`any_path` lets images name any local file, for a caller who owns the machine."""
        self.config = config
        self._pid = os.getpid()
        checkpoint = Checkpoint.open(config.model, config.revision, rounding=Rounding.of(config))
        check_supported(checkpoint.config)
        self.tokenizer = _load_tokenizer(checkpoint)
        image_prompts = _image_prompts(config, checkpoint, self.tokenizer)
        score_bytes = cached_scores.bytes_per_token(config.limits.max_logprobs) * config.enable_prefix_caching
        draft = _open_draft(config, self.tokenizer)
        promised = sum(other._untouched_cache_bytes() for other in _open_engines.copy())
        self._runner = runner = Runner(config, checkpoint, draft, score_bytes, promised, show_progress)
        self._loop = Loop(config, runner, self.tokenizer, image_prompts)
        self._updating = threading.Lock()  # there is room for only one more copy of the weights
        _open_engines.add(self)
        atexit.register(self.close)  # a step must not be in native code when the interpreter ends
        self.registry = self._loop.metrics.registry
        self.vocab_size = runner.model.decoder.vocab_size
        self._sites = runner.model.sites  # the same for every version of the weights
        try:
            if self.tokenizer.size > self.vocab_size:
                raise CheckpointError(
                    f"the tokenizer of {config.model} has {self.tokenizer.size} tokens, "
                    f"but the model's vocabulary has only {self.vocab_size}"
                )
            self.max_model_len, source = self._context_length()
            self.description = (
                f"{config.model} on {runner.backend.description}; context {self.max_model_len:,}; "
                f"cache {runner.blocks * config.block_size:,} tokens (up to {mebibytes(runner.cache_bytes)})"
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
            self.prompter = Prompter(config, self.tokenizer, image_prompts, self.max_model_len, any_path)
            if config.adapter_path:
                self._load_adapter(None, config.adapter_path)
            for name, path in config.lora_modules.items():
                self.load_adapter(name, path)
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

    def require_own_process(self) -> None:
        if os.getpid() != self._pid:
            raise EngineStoppedError("an engine's threads do not survive a fork: start one in this process")

    def check_choices(self, count: int) -> None:
        self._validator.check_choices(count)

    def submit(self, requests: Sequence[Request]) -> Call:
        """Queue all the requests, or refuse them all. They share one adapter."""
        call = Call(self._validator.complete(requests), self._loop.abort)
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

    def unload_adapter(self, name: str) -> None:
        _check_adapter_name(name)
        self._loop.between_steps(lambda: self._loop.adapters.unload(name))

    def update_weights(self, path: str, version: str | None = None, root: Path | None = None) -> str:
        """Serve the weights in a folder from now on. If they cannot be loaded, nothing changes."""
        if not self.config.enable_updates:
            raise InvalidRequestError("no memory was set aside for updates: start with enable_updates=True")
        with self._updating:
            self._loop.require_alive()
            checkpoint = Checkpoint.open(path, root=root, rounding=Rounding.of(self.config))
            has_tokenizer = checkpoint.gguf_metadata or (checkpoint.folder / "tokenizer.json").exists()
            if has_tokenizer and _load_tokenizer(checkpoint).fingerprint != self.tokenizer.fingerprint:
                raise CheckpointError(f"{path} has another tokenizer than the served model")
            model = self._runner.load_replacement(checkpoint)
            self._loop.replace_model(changed(model, version=version) if version else model)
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

    def _untouched_cache_bytes(self) -> int:
        return self._runner.cache_bytes // self._runner.blocks * self._loop.scheduler.pool.untouched

    def _load_adapter(
        self, name: str | None, path: str, replace: bool = False, root: Path | None = None
    ) -> None:
        """The name None stands for the served model."""
        adapter = load_adapter(path, self._sites, self.config.limits.max_lora_rank, root)
        self._loop.between_steps(lambda: self._loop.adapters.load(name, adapter, replace))

    def _context_length(self) -> tuple[int, str]:
        most, source = min(
            (self._runner.model.decoder.max_positions, "the model's limit"),
            (self._runner.blocks * self.config.block_size, "what the cache holds; see --kv-cache-tokens"),
            key=lambda limit: limit[0],
        )
        if self.config.max_model_len is None:
            return most, source
        if self.config.max_model_len > most:
            raise ConfigError(f"--max-model-len {self.config.max_model_len} is above {most} ({source})")
        return self.config.max_model_len, "--max-model-len"


def _check_adapter_name(name: object) -> None:
    if not (isinstance(name, str) and name):
        raise InvalidRequestError(f"an adapter needs a name, as text, not {name!r:.40}", "lora_name")


def _load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.gguf_metadata:
        return Tokenizer.from_gguf(checkpoint.gguf_metadata, checkpoint.name)
    return Tokenizer.load(checkpoint.folder)


def _open_draft(config: EngineConfig, tokenizer: Tokenizer) -> Checkpoint | None:
    if config.speculate is None or config.speculate == NGRAM:
        return None
    try:
        checkpoint = Checkpoint.open(config.speculate, rounding=Rounding.of(config, strict=False))
        check_supported(checkpoint.config)
        fingerprint = _load_tokenizer(checkpoint).fingerprint
    except CheckpointError as error:
        raise CheckpointError(f"--speculate takes {NGRAM} or a draft model: {error}") from error
    if fingerprint != tokenizer.fingerprint:
        raise CheckpointError(f"the draft model {config.speculate} has another tokenizer than {config.model}")
    return checkpoint


def _image_prompts(config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer) -> ImagePrompts | None:
    if has_tower(checkpoint.config):
        defaults = config.mm_processor_kwargs or {}
        return ImagePrompts.load(checkpoint.folder, checkpoint.config, tokenizer, defaults, config.limits)
    for name in ("mm_processor_kwargs", "encoder_url"):
        if getattr(config, name):
            raise ConfigError(f"{flag(name)} is for vision models, and {config.model} takes no images")
    return None
