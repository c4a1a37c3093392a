"""Rebuilding a transformers tokenizer from the `tokenizer.*` keys of a GGUF file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
SPACE = "▁"
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


@dataclass(frozen=True)
class Splitting:
    """How a byte-level vocabulary cuts text before merging. The file holds only a name for this."""

    pattern: str | None = None  # None is GPT-2's
    lone_digits: bool = False
    whole_words: bool = False  # a piece that is a token skips the merges
    nfc: bool = False
    adds_bos: bool = False  # unless the file says


_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_BLANKS}"
SPLITTINGS = {
    "gpt-2": Splitting(),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitting(lone_digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), Splitting(_LLAMA3, whole_words=True, adds_bos=True)),
    "smaug-bpe": Splitting(_LLAMA3),
    "qwen2": Splitting(rf"{_WORDS}|\p{{N}}|{_MARKS}[\r\n]*|{_BLANKS}", nfc=True),
    "tekken": Splitting(
        rf"{_CASED_WORDS}|\p{{N}}|{_MARKS}[\r\n/]*|{_BLANKS}", whole_words=True, adds_bos=True
    ),
}


def build_tokenizer(metadata: Mapping[str, Any]) -> Any:
    from transformers import PreTrainedTokenizerFast

    prefix = "tokenizer.ggml."
    fields = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    kind, tokens = fields.get("model"), fields["tokens"]
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"{prefix}model {kind!r} is not supported; supported: gpt2, llama")
    types = dict(zip(tokens, fields.get("token_type", [NORMAL] * len(tokens)), strict=True))
    vocabulary = {token: id for id, token in enumerate(tokens)}
    if kind == "llama":
        defaults = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True}
        fields = defaults | fields
        backend = _sentencepiece(fields, vocabulary, types)
    else:
        if (name := fields.get("pre")) not in SPLITTINGS:
            raise ValueError(f"{prefix}pre {name!r} is not supported; supported: {', '.join(SPLITTINGS)}")
        fields.setdefault("add_bos_token", SPLITTINGS[name].adds_bos)
        backend = byte_level(fields["merges"], vocabulary, SPLITTINGS[name])
    backend.add_tokens(
        [
            AddedToken(token, special=token_type != USER_DEFINED, normalized=False)
            for token, token_type in types.items()
            if token_type in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    # Some files write -1, as an unsigned number, for a token that they lack.
    ids = {role: id for role in ROLES if 0 <= (id := fields.get(f"{role}_token_id", -1)) < len(tokens)}
    added = {role: ids[role] for role in ("bos", "eos") if role in ids and fields.get(f"add_{role}_token")}
    backend.post_processor = processors.TemplateProcessing(
        single=[piece for piece in ("bos", "$A", "eos") if piece in (*added, "$A")],
        special_tokens=[{"id": role, "ids": [id], "tokens": [tokens[id]]} for role, id in added.items()],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=metadata.get("tokenizer.chat_template"),
        **{ROLES[role]: tokens[id] for role, id in ids.items()},
    )


def byte_level(merges: list[str], vocabulary: dict[str, int], splitting: Splitting) -> Tokenizer:
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    backend = Tokenizer(BPE(vocabulary, pairs, ignore_merges=splitting.whole_words))
    if splitting.nfc:
        backend.normalizer = normalizers.NFC()
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitting.lone_digits else []
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting.pattern is None))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(fields: Mapping[str, Any], vocabulary: dict[str, int], types: dict[str, int]) -> Tokenizer:
    """It has scores in place of merges: of all neighbours, the two that make the best piece join first."""
    scores = dict(zip(fields["tokens"], fields["scores"], strict=True))
    pieces = [token for token, token_type in types.items() if token_type == NORMAL]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    unknown = fields["tokens"][fields["unknown_token_id"]]
    backend = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    before: list[Any] = [normalizers.Replace(" ", SPACE)]
    after: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if fields.get("add_space_prefix", True):
        before.insert(0, normalizers.Prepend(SPACE))
        after.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return backend
