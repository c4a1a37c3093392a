"""What an engine reads from a checkpoint besides its weights, checked against the settings."""

from truestep.backends.selection import rounding_for
from truestep.checkpoints.checkpoint import SMALL_FILES, Checkpoint
from truestep.checkpoints.sentence import Recipe, default_recipe, read_recipe
from truestep.config import NGRAM, OFF, SELF, SPECULATE_VALUES, EngineConfig, flag
from truestep.errors import CheckpointError, ConfigError
from truestep.execution.runner import Runner
from truestep.models import check_supported, generates, has_tower
from truestep.text.tokenizer import Tokenizer
from truestep.vision.prompts import ImagePrompts


def embedding_recipe(config: EngineConfig, checkpoint: Checkpoint) -> Recipe | None:
    """How to embed, or None if the model is served to generate."""
    can_generate = generates(checkpoint.config)
    if config.task == "generate":
        if not can_generate:
            raise ConfigError(f"--task generate: {config.model} is a text encoder, which can only embed")
        return None
    recipe = read_recipe(checkpoint)
    if recipe is None and can_generate and config.task == "auto":
        return None
    if config.must_speculate:
        raise ConfigError(f"--speculate is for generating, and {config.model} is served to embed")
    return recipe or default_recipe(checkpoint.config)


def context_length(config: EngineConfig, runner: Runner, recipe: Recipe | None) -> tuple[int, str]:
    """The most tokens in a sequence, and what sets that."""
    limits = [
        (runner.model.decoder.max_positions, "the model's limit"),
        (runner.blocks * config.block_size, "what the cache holds; see --kv-cache-tokens"),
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
    if checkpoint.gguf_metadata:
        return Tokenizer.from_gguf(checkpoint.gguf_metadata, checkpoint.name)
    try:
        return Tokenizer.load(checkpoint.folder)
    except CheckpointError:
        for file in SMALL_FILES:  # transformers does not say which file it could not parse
            if file.endswith(".json"):
                checkpoint.source.read_json(file)
        raise


def check_vocabulary(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int) -> None:
    """Special tokens may lie beyond the model's vocabulary, as the image token of Gemma 3 1B does."""
    if any(tokenizer.spelling.spell(token, skip_special=True) for token in range(vocab_size, tokenizer.size)):
        raise CheckpointError(
            f"the tokenizer of {checkpoint.name} has {tokenizer.size} tokens, "
            f"but the model's vocabulary has only {vocab_size}"
        )


def open_draft(config: EngineConfig, tokenizer: Tokenizer) -> Checkpoint | None:
    """The checkpoint of a separate draft model, if one is named."""
    if config.speculate is None or config.speculate in (NGRAM, SELF, OFF):
        return None
    try:
        checkpoint = Checkpoint.open(config.speculate, rounding=rounding_for(config, strict=False))
        check_supported(checkpoint.config)
        if not generates(checkpoint.config):
            raise CheckpointError(f"{config.speculate} is a text encoder")
        fingerprint = load_tokenizer(checkpoint).fingerprint
    except CheckpointError as error:
        raise CheckpointError(f"--speculate takes {SPECULATE_VALUES}: {error}") from error
    if fingerprint != tokenizer.fingerprint:
        raise CheckpointError(f"the draft model {config.speculate} has another tokenizer than {config.model}")
    return checkpoint


def load_image_prompts(
    config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer
) -> ImagePrompts | None:
    if has_tower(checkpoint.config):
        defaults = config.mm_processor_kwargs or {}
        return ImagePrompts.load(checkpoint.folder, checkpoint.config, tokenizer, defaults, config.limits)
    for name in ("mm_processor_kwargs", "encoder_url"):
        if getattr(config, name):
            raise ConfigError(f"{flag(name)} is for vision models, and {config.model} takes no images")
    return None
