"""What a model's files say before any weight is loaded: its task, tokenizer, context and defaults."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.quantization import OnlineQuantization
from truestep.checkpoints.safetensors import SMALL_FILES
from truestep.checkpoints.sentence import Recipe, cross_encoder_recipe, default_recipe, read_recipe
from truestep.config import MTP, NGRAM, OFF, SELF, SPECULATE_VALUES, EngineConfig, Task
from truestep.declarations import check_checkpoint, declarations, flag
from truestep.engine.packing import open_store
from truestep.errors import CheckpointError, ConfigError
from truestep.models import (
    generates,
    has_tower,
)
from truestep.models.family import TextModel
from truestep.models.opening import open_checkpoint
from truestep.request import SamplingParams
from truestep.text.tokenizer import Tokenizer
from truestep.vision.prompts import ImagePrompts

log = logging.getLogger("truestep")

RECOMMENDED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")  # by generation_config.json


@dataclass(frozen=True)
class ModelFiles:
    """A model's checkpoints, found and opened. Loading from them again gives the same model."""

    config: EngineConfig  # with its task settled
    checkpoint: Checkpoint
    recipe: Recipe | None
    draft: Checkpoint | None

    @classmethod
    def open(cls, config: EngineConfig) -> "ModelFiles":
        checkpoint = open_checkpoint(
            config.model,
            config.revision,
            quantization=OnlineQuantization.of(config),
            overrides=config.hf_overrides,
            store=open_store(config),
        )
        task, recipe = choose_task(config, checkpoint)
        return cls(replace(config, task=task), checkpoint, recipe, open_draft(config))

    def tokenizer(self) -> Tokenizer:
        config, tokenizer = self.config, load_tokenizer(self.checkpoint)
        if config.chat_template is not None:
            tokenizer.replace_chat_template(read_chat_template(config.chat_template))
        if tokenizer.eos_token_id is not None:  # Qwen3.5 names the end of a turn nowhere else
            self.checkpoint.eos_token_ids |= {tokenizer.eos_token_id}
        if self.draft and load_tokenizer(self.draft).fingerprint != tokenizer.fingerprint:
            raise CheckpointError(
                f"the draft model {config.speculate} has another tokenizer than {config.model}"
            )
        return tokenizer


def choose_task(config: EngineConfig, checkpoint: Checkpoint) -> tuple[Task, Recipe | None]:
    """What the model is served to do, and how to pool its rows if that is part of it."""
    causal, task = generates(checkpoint.config), config.task
    recipe = None if causal else cross_encoder_recipe(checkpoint)
    if not causal:
        only: Task = "rerank" if recipe else "embed"
        if task not in ("auto", only):
            raise ConfigError(f"--task {task}: {config.model} is a text encoder, which can only {only}")
        task = only
    elif getattr(checkpoint.config, "only_reranks", False):
        if task not in ("auto", "rerank"):
            raise ConfigError(f"--task {task}: {config.model} has a reranker's head, so it can only rerank")
        task = "rerank"
    if task in ("auto", "embed"):
        recipe = read_recipe(checkpoint)
        if task == "auto":
            task = "embed" if recipe else "generate"
        elif recipe is None:
            recipe = default_recipe(checkpoint.config, causal)
    if config.must_speculate and task != "generate":
        raise ConfigError(f"--speculate is for generating, and {config.model} is served to {task}")
    return task, recipe


def context_length(
    config: EngineConfig, decoder: TextModel, blocks: int, recipe: Recipe | None
) -> tuple[int, str]:
    """The most tokens in a sequence, and what sets that."""
    limits = [
        (decoder.max_positions, "the model's limit"),
        (blocks * config.block_size, "what the cache holds; see --kv-cache-tokens"),
    ]
    if recipe and recipe.max_length and config.max_model_len is None:
        limits.append((recipe.max_length, "the checkpoint's max_seq_length"))
    most, source = min(limits, key=lambda limit: limit[0])
    if config.max_model_len is None:
        return most, source
    if config.max_model_len > most:
        raise ConfigError(f"--max-model-len {config.max_model_len} is above {most} ({source})")
    return config.max_model_len, "--max-model-len"


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.tokenizer_keys:
        return Tokenizer.from_gguf(checkpoint.tokenizer_keys, checkpoint.name, checkpoint.store)
    try:
        return Tokenizer.load(checkpoint.folder, checkpoint.store)
    except CheckpointError:
        for file in SMALL_FILES:  # transformers does not say which file it could not parse
            if file.endswith(".json"):
                checkpoint.source.read_json(file)
        checkpoint.refuse_tekken()
        raise


def read_chat_template(given: str) -> str:
    """As in vLLM, it is a file's path or the template itself."""
    if "{" in given and not os.path.isfile(given):  # noqa: PTH113 (Path.is_file raises on a long name)
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise ConfigError(f"--chat-template is neither a template nor a file to read: {error}") from error


def sampling_defaults(config: EngineConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    """For the fields that a request leaves out: the checkpoint's own, if they were asked for."""
    declared, given = declarations(SamplingParams), checkpoint.generation
    recommended = {
        name: given[name] for name in RECOMMENDED if given.get(name) not in (None, declared[name].default)
    }
    if config.task != "generate" or not recommended:
        return {}
    if config.generation_config == "auto":
        try:
            return {name: check_checkpoint.declared(declared[name], x) for name, x in recommended.items()}
        except CheckpointError as error:
            raise CheckpointError(
                f"among the sampling values that {checkpoint.name} recommends, {error}"
            ) from error
    if config.generation_config == "none":
        values = ", ".join(f"{name}={value!r:.20}" for name, value in recommended.items())
        log.warning(
            "%s recommends %s: --generation-config auto makes those the defaults", checkpoint.name, values
        )
    return {}


def check_vocabulary(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int) -> None:
    """Special tokens may lie beyond the model's vocabulary, as the image token of Gemma 3 1B does."""
    if any(tokenizer.spelling.spell(token, skip_special=True) for token in range(vocab_size, tokenizer.size)):
        raise CheckpointError(
            f"the tokenizer of {checkpoint.name} has {tokenizer.size} tokens, "
            f"but the model's vocabulary has only {vocab_size}"
        )


def open_draft(config: EngineConfig) -> Checkpoint | None:
    """The checkpoint of a separate draft model, if one is named."""
    if config.speculate is None or config.speculate in (NGRAM, SELF, MTP, OFF):
        return None
    try:
        checkpoint = open_checkpoint(
            config.speculate,
            quantization=OnlineQuantization.of(config, strict=False),
            store=open_store(config),
        )
        if not generates(checkpoint.config):
            raise CheckpointError(f"{config.speculate} is a text encoder")
    except CheckpointError as error:
        raise CheckpointError(f"--speculate takes {SPECULATE_VALUES}: {error}") from error
    return checkpoint


def load_image_prompts(
    config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer
) -> ImagePrompts | None:
    if has_tower(checkpoint.config):
        defaults = config.mm_processor_kwargs or {}
        template = None if config.chat_template is None else tokenizer.chat_template
        return ImagePrompts.load(
            checkpoint.folder,
            checkpoint.config,
            tokenizer,
            defaults,
            config.limits,
            template,
            config.max_num_batched_tokens,
        )
    for name in ("mm_processor_kwargs", "encoder_url"):
        if getattr(config, name):
            raise ConfigError(f"{flag(name)} is for vision models, and {config.model} takes no images")
    return None
