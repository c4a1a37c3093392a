"""A tokenizer as the `tokenizer.*` keys of a GGUF file."""

import json
from itertools import islice
from typing import Any

import tokenizers

from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.gguf.model import END_TOKENS
from truestep.errors import CheckpointError
from truestep.text import gguf_tokenizer
from truestep.text.gguf_tokenizer import CONTROL, NORMAL, ROLES, SPLITTINGS, UNKNOWN, USER_DEFINED
from truestep.text.pipeline import BYTE_TOKENS
from truestep.text.tokenizer import Tokenizer

UNUSED, BYTE = 5, 6
# The file only names its way of splitting text. Each of those ways cuts this text differently.
PROBE = "It's 12345.6  miles,  7 HOURS'LL do\n\n\tto Zu\u0308rich camelCase (a/b)/\n/ x.\r\n 日本語 🚀  "


def describe_tokenizer(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, Any]:
    if checkpoint.tokenizer_keys:
        keys = checkpoint.tokenizer_keys.items()
        return {key: value for key, value in keys if key.startswith("tokenizer.") and value != []}
    # transformers rebuilds some tokenizers without a step that the model was trained with.
    saved = checkpoint.source.read_json("tokenizer.json")
    saved = saved or json.loads(tokenizer.transformers.backend_tokenizer.to_str())
    original = tokenizers.Tokenizer.from_str(json.dumps(saved | {"truncation": None, "padding": None}))
    model = saved["model"]
    if not isinstance(original.model, tokenizers.models.BPE):
        raise _unsupported(checkpoint, f"is {type(original.model).__name__}, not BPE")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    fields = _describe_tokens(tokenizer, model, checkpoint.config.vocab_size)
    if model.get("byte_fallback"):
        fields |= _describe_sentencepiece(original, fields["tokens"], merges)
    elif splitting := _find_splitting(original, model.get("ignore_merges", False)):
        fields |= {"model": "gpt2", "pre": splitting, "merges": [" ".join(pair) for pair in merges]}
    else:
        raise _unsupported(checkpoint, f"splits text in none of these ways: {', '.join(SPLITTINGS)}")
    fields |= _describe_roles(tokenizer, fields["tokens"], checkpoint.eos_token_ids)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    metadata |= _describe_templates(tokenizer)

    before, after = tokenizer.frame
    expected = [*before, *original.encode(PROBE, add_special_tokens=False).ids, *after]
    if Tokenizer.from_gguf(metadata, checkpoint.name).encode(PROBE) != expected:
        raise _unsupported(checkpoint, "would give other tokens")
    return metadata


def _describe_tokens(tokenizer: Tokenizer, model: dict[str, Any], size: int) -> dict[str, Any]:
    """llama.cpp needs a token for each row of the table."""
    tokens, types = [f"[PAD{id}]" for id in range(size)], [UNUSED] * size
    added = tokenizer.transformers.added_tokens_decoder
    for token, id in tokenizer.transformers.get_vocab().items():
        if id >= size:
            continue
        tokens[id] = token
        if model.get("byte_fallback") and token in BYTE_TOKENS:
            types[id] = BYTE
        elif model.get("byte_fallback") and token == model.get("unk_token"):
            types[id] = UNKNOWN
        elif id in added:
            types[id] = CONTROL if added[id].special else USER_DEFINED
        else:
            types[id] = NORMAL
    return {"tokens": tokens, "token_type": types}


def _describe_sentencepiece(
    original: tokenizers.Tokenizer, tokens: list[str], merges: list[list[str]]
) -> dict[str, Any]:
    """The earlier the merge that makes a piece, the higher its score."""
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(merges):
        ranks.setdefault(left + right, rank)
    first = original.encode("a", add_special_tokens=False).tokens[0]
    return {
        "model": "llama",
        "scores": [float(-ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": first.startswith(gguf_tokenizer.SPACE),
    }


def _find_splitting(original: tokenizers.Tokenizer, whole_words: bool) -> str | None:
    def split(backend: tokenizers.Tokenizer) -> list[str]:
        text = backend.normalizer.normalize_str(PROBE) if backend.normalizer else PROBE
        pieces = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else []
        return [piece for piece, _ in pieces]

    for name, splitting in SPLITTINGS.items():
        candidate = gguf_tokenizer.byte_level([], {}, splitting)
        if splitting.whole_words == whole_words and split(candidate) == split(original):
            return name
    return None


def _describe_roles(tokenizer: Tokenizer, tokens: list[str], ends: frozenset[int]) -> dict[str, Any]:
    ids = {role: getattr(tokenizer.transformers, f"{name}_id") for role, name in ROLES.items()}
    ids = {role: id for role, id in ids.items() if id is not None and id < len(tokens)}
    # Readers know the usual end tokens by their text, and the file has three keys for others.
    others = [id for id in sorted(ends - {ids.get("eos")}) if id < len(tokens)]
    others.sort(key=lambda id: tokens[id] in END_TOKENS)
    free = [role for role in ("eos", "eot", "eom") if role not in ids]
    if unknown := [tokens[id] for id in islice(others, len(free), None) if tokens[id] not in END_TOKENS]:
        raise CheckpointError(f"a GGUF file has no key left for the end token {unknown[0]!r}")
    ids |= dict(zip(free, others, strict=False))
    before, after = tokenizer.frame
    fields = {f"{role}_token_id": id for role, id in ids.items()}
    return fields | {"add_bos_token": bool(before), "add_eos_token": bool(after)}


def _describe_templates(tokenizer: Tokenizer) -> dict[str, Any]:
    given = tokenizer.transformers.chat_template
    named = sorted(name for name in given if name != "default") if isinstance(given, dict) else []
    keys = {"tokenizer.chat_template": tokenizer.chat_template, "tokenizer.chat_templates": named}
    keys |= {f"tokenizer.chat_template.{name}": given[name] for name in named}
    return {key: value for key, value in keys.items() if value}


def _unsupported(checkpoint: Checkpoint, why: str) -> CheckpointError:
    return CheckpointError(f"the tokenizer of {checkpoint.name} cannot go into a GGUF file: it {why}")
