"""Rebuilding a transformers tokenizer from the `tokenizer.*` keys of a GGUF file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE, Unigram, WordPiece

Merges = list[tuple[str, str]]

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
SPACE = "▁"
PHI3_PLAIN = ("<unk>", "<s>", "<|endoftext|>")
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


@dataclass(frozen=True)
class Splitting:
    """How a byte-level vocabulary cuts text before merging. The file holds only a name for this."""

    patterns: tuple[str, ...] = ()  # each cuts the pieces of the one before; none is GPT-2's
    lone_digits: bool = False
    whole_words: bool = False  # a piece that is a token skips the merges
    nfc: bool = False
    adds_bos: bool = False  # unless the file says


_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_BLANKS}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_MARKS}[\r\n]*|{_BLANKS}"
_QWEN35 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_TEKKEN = "|".join([*_CASED_WORDS, rf"\p{{N}}|{_MARKS}[\r\n/]*|{_BLANKS}"])
_GPT4O = "|".join(
    [*(f"{word}{_ENDINGS}?" for word in _CASED_WORDS), rf"\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_BLANKS}"]
)
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Han and kana
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
)
_HAN_AND_HANGUL = "[\u0800-\u9fa5\uac00-\ud7ff]+"  # and every script from Samaritan up to Han
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, r"\p{N}")
# Letters with case that its list leaves out: small Armenian, Georgian, mathematical and newer ones.
_NOT_LETTERS_TO_DEEPSEEK = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Lt}}\p{{Ll}}&&[^{_NOT_LETTERS_TO_DEEPSEEK}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _HAN_AND_HANGUL,
    r"\p{N}+",
)
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")
SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "phi-2", "roberta-bpe"), Splitting()),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), Splitting(lone_digits=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"),
        Splitting((_LLAMA3,), whole_words=True, adds_bos=True),
    ),
    **dict.fromkeys(("smaug-bpe", "dbrx"), Splitting((_LLAMA3,))),
    "glm4": Splitting((_LLAMA3,), whole_words=True),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting((_QWEN2,), nfc=True)),
    "qwen35": Splitting((_QWEN35,)),  # transformers adds NFC, which fails llama.cpp's vocabulary test
    **dict.fromkeys(("tekken", "pixtral"), Splitting((_TEKKEN,), whole_words=True, adds_bos=True)),
    "gpt-4o": Splitting((_GPT4O,)),
    "minimax-m2": Splitting((_GPT4O,), nfc=True),
    **dict.fromkeys(("olmo", "mpt", "modern-bert"), Splitting(nfc=True)),
    "deepseek-v3": Splitting(_DEEPSEEK3),
    "deepseek-coder": Splitting(_DEEPSEEK_CODER),
    "deepseek-llm": Splitting(_DEEPSEEK_LLM),
    "falcon": Splitting(_FALCON),
}
# By tokenizer.ggml.model, what a file may leave unsaid.
DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {},
    "llama": {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True},
    "gemma4": {"unknown_token_id": 3, "add_bos_token": True, "add_space_prefix": False},
    "bert": {"unknown_token_id": 100, "bos_token_id": 101, "seperator_token_id": 102},  # GGUF's spelling
    "t5": {"unknown_token_id": 2, "eos_token_id": 1, "add_eos_token": True, "add_space_prefix": False},
}


def build_tokenizer(metadata: Mapping[str, Any]) -> Any:
    from transformers import PreTrainedTokenizerFast

    prefix = "tokenizer.ggml."
    fields = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    kind, tokens = fields.get("model"), fields["tokens"]
    if kind not in DEFAULTS:
        raise ValueError(f"{prefix}model {kind!r} is not supported; supported: {', '.join(DEFAULTS)}")
    fields = DEFAULTS[kind] | fields
    token_types = fields.get("token_type", [NORMAL] * len(tokens))
    if kind == "bert":
        tokens = [_word_piece(*pair) for pair in zip(tokens, token_types, strict=True)]
        fields |= {"add_bos_token": True, "add_eos_token": True, "eos_token_id": fields["seperator_token_id"]}
        fields["bos_token_id"] = fields.get("cls_token_id", fields["bos_token_id"])
    types = dict(zip(tokens, token_types, strict=True))
    vocabulary = {token: id for id, token in enumerate(tokens)}
    if kind == "gpt2":
        if (name := fields.get("pre")) not in SPLITTINGS:
            raise ValueError(f"{prefix}pre {name!r} is not supported; supported: {', '.join(SPLITTINGS)}")
        fields.setdefault("add_bos_token", SPLITTINGS[name].adds_bos)
        backend = byte_level(fields["merges"], vocabulary, SPLITTINGS[name])
    elif kind == "bert":
        backend = _wordpiece(fields, vocabulary, tokens[fields["unknown_token_id"]])
    elif kind == "t5":
        backend = _unigram(fields)
    else:
        merges = _pairs(fields["merges"]) if kind == "gemma4" else _merges_by_score(fields, vocabulary, types)
        backend = _sentencepiece(fields, vocabulary, merges)
    # Phi-3's markers swallow the blanks after them. The file has no key for that.
    strips = kind == "llama" and metadata.get("general.architecture") == "phi3"
    backend.add_tokens(
        [
            AddedToken(
                token,
                special=token_type != USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in PHI3_PLAIN,
            )
            for token, token_type in types.items()
            if token_type in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    # Some files write -1, as an unsigned number, for a token that they lack.
    ids = {role: id for role in ROLES if 0 <= (id := fields.get(f"{role}_token_id", -1)) < len(tokens)}
    added = {role: ids[role] for role in ("bos", "eos") if role in ids and fields.get(f"add_{role}_token")}
    single = [piece for piece in ("bos", "$A", "eos") if piece in (*added, "$A")]
    # A reranker's second text: BERT gives it another type, and the RoBERTas put a second separator before it.
    second = ["$B:1", "eos:1"] if kind == "bert" else ["eos", "$B", "eos"] if "eos" in added else ["$B:1"]
    backend.post_processor = processors.TemplateProcessing(
        single=single,
        pair=[*single, *second],
        special_tokens=[{"id": role, "ids": [id], "tokens": [tokens[id]]} for role, id in added.items()],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=metadata.get("tokenizer.chat_template"),
        **{ROLES[role]: tokens[id] for role, id in ids.items()},
    )


def byte_level(merges: list[str], vocabulary: dict[str, int], splitting: Splitting) -> Tokenizer:
    backend = Tokenizer(BPE(vocabulary, _pairs(merges), ignore_merges=splitting.whole_words))
    if splitting.nfc:
        backend.normalizer = normalizers.NFC()
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitting.lone_digits else []
    steps += [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.patterns))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend


def _pairs(merges: list[str]) -> Merges:
    return [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]


def _merges_by_score(fields: Mapping[str, Any], vocabulary: dict[str, int], types: dict[str, int]) -> Merges:
    """Of all neighbours, the two that make the best piece join first."""
    scores = dict(zip(fields["tokens"], fields["scores"], strict=True))
    pieces = [token for token, token_type in types.items() if token_type == NORMAL]
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _sentencepiece(fields: Mapping[str, Any], vocabulary: dict[str, int], merges: Merges) -> Tokenizer:
    unknown = fields["tokens"][fields["unknown_token_id"]]
    backend = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    before: list[Any] = [normalizers.Replace(" ", SPACE)]
    after: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if fields.get("add_space_prefix", True):
        before.insert(0, normalizers.Prepend(SPACE))
        after.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return backend


def _word_piece(token: str, token_type: int) -> str:
    """The converter marks the pieces that start a word, where BERT marks the others."""
    return token.removeprefix(SPACE) if token.startswith(SPACE) or token_type != NORMAL else f"##{token}"


def _wordpiece(fields: Mapping[str, Any], vocabulary: dict[str, int], unknown: str) -> Tokenizer:
    backend = Tokenizer(WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=fields.get("normalizer.lowercase", True),
        strip_accents=fields.get("normalizer.strip_accents"),
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return backend


def _unigram(fields: Mapping[str, Any]) -> Tokenizer:
    pieces = list(zip(fields["tokens"], fields["scores"], strict=True))
    backend = Tokenizer(Unigram(pieces, fields["unknown_token_id"]))
    steps: list[Any] = []
    if table := fields.get("precompiled_charsmap"):
        steps.append(normalizers.Precompiled(bytes(byte & 255 for byte in table)))
    if fields.get("remove_extra_whitespaces"):
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    scheme = "always" if fields["add_space_prefix"] else "never"
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return backend
