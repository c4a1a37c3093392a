"""Text and chats to token ids and back, by the checkpoint's own tokenizer."""

import copy
import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from truestep.errors import CheckpointError, ConfigError, ContextLengthError, InvalidRequestError
from truestep.store import Store
from truestep.text.chat import Message, normalize_messages
from truestep.text.control_tokens import MARK, ControlTokens
from truestep.text.detokenizer import Spelling
from truestep.text.pipeline import KEPT_RUN, LengthBound, collapsible_runs
from truestep.text.rendering import RESERVED_VARIABLES, compile_template, render_chat
from truestep.text.stored_tokenizer import (
    StoredTokenizer,
    content_key,
    folder_key,
    read_tokenizer,
    write_tokenizer,
)

# Nearly any text has a token in this many characters.
_CHARACTERS_PER_TOKEN = 8
# Cutting a text at the end of a word does not change the tokens this far from the cut. A cut elsewhere may:
# a long number, or a run of one letter, is split by counting from its start.
SETTLED_TOKENS = 256
_WORD_END = re.compile(r"(?<=[^\W_])[\s,.;:!?+/，。、；：！？]")  # noqa: RUF001
_LONG_TEXT = 4096  # characters, from which a text is searched for runs that yield no tokens


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """A digest that two transformers tokenizers share when their ids mean the same tokens.

    It is the SHA-256, in hex, of the `[id, token]` pairs of `get_vocab()`, sorted, as compact ASCII JSON:

        pairs = sorted([id, token] for token, id in tokenizer.get_vocab().items())
        hashlib.sha256(json.dumps(pairs, separators=(",", ":")).encode()).hexdigest()

    Added tokens count. Merges and the chat template do not.
    """
    pairs = sorted((token_id, token) for token, token_id in tokenizer.get_vocab().items())
    return hashlib.sha256(json.dumps(pairs, separators=(",", ":")).encode()).hexdigest()


class Tokenizer:
    """A transformers tokenizer, or a `StoredTokenizer`, that any number of threads may use at once."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # transformers reconfigures its Rust tokenizer on every call, which threads cannot share. We set
        # it up once and call it directly. Only sanitised chats need transformers to encode: see encode_chat.
        self.sanitizes = bool(getattr(tokenizer, "sanitize_control_tokens", False))
        self._sanitizing = threading.Lock()
        backend = tokenizer.backend_tokenizer
        self._backend = copy.deepcopy(backend) if self.sanitizes else backend
        self._backend.no_truncation()
        self._backend.no_padding()
        # tokenizers 0.23 never frees a thread's cache of words, so each load of a model would leak another.
        for model in (backend.model, self._backend.model):
            if hasattr(model, "_resize_cache"):
                model._resize_cache(0)
        self._backend.encode_special_tokens = tokenizer.split_special_tokens

        stored = isinstance(tokenizer, StoredTokenizer)
        self.size: int = tokenizer.size if stored else max(self._backend.get_vocab().values()) + 1
        self.eos_token_id: int | None = tokenizer.eos_token_id
        self.eos_token: str | None = tokenizer.eos_token
        self.bos_token: str | None = tokenizer.bos_token
        self.pad_token: str | None = tokenizer.pad_token
        template = tokenizer.chat_template
        self.chat_template: str | None = template.get("default") if isinstance(template, dict) else template
        self.spelling = Spelling(self._backend, self.size)

    @classmethod
    def load(cls, folder: Path, store: Store | None = None) -> "Tokenizer":
        # transformers would take any other path for the name of a hub model.
        if not folder.is_dir():
            raise CheckpointError(f"cannot load a tokenizer from {folder}: it is not a folder")
        return cls._through(store, folder_key(folder) if store else None, partial(_from_folder, folder))

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any], name: str, store: Store | None = None) -> "Tokenizer":
        key = content_key(metadata) if store else None
        return cls._through(store, key, partial(_from_gguf, metadata, name))

    @classmethod
    def _through(cls, store: Store | None, key: str | None, build: Callable[[], Any]) -> "Tokenizer":
        _prepare_libraries()
        if store and key and (stored := read_tokenizer(store, key, build)):
            return cls(stored)
        tokenizer = cls(build())
        if store and key and not tokenizer.sanitizes:
            write_tokenizer(store, key, tokenizer.transformers, tokenizer.size, tokenizer.fingerprint)
        return tokenizer

    def replace_chat_template(self, template: str) -> None:
        """Before the tokenizer is in use."""
        try:
            compile_template(template)
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"--chat-template is not valid Jinja, at line {error.lineno}: {error.message}"
            ) from error
        self.chat_template = self._tokenizer.chat_template = template

    @cached_property
    def transformers(self) -> Any:
        """The whole tokenizer, to read its settings from. This may take seconds to import."""
        return self._tokenizer.build() if isinstance(self._tokenizer, StoredTokenizer) else self._tokenizer

    @property
    def truncation_side(self) -> str:
        return str(self._tokenizer.truncation_side)

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self._backend)

    @cached_property
    def fingerprint(self) -> str:
        if isinstance(self._tokenizer, StoredTokenizer):
            return self._tokenizer.fingerprint
        return tokenizer_fingerprint(self._backend)

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        max_tokens: int | None = None,
        keep_last: int | None = None,
    ) -> list[int]:
        """The ids of `text`.

        `max_tokens` only spares the work on a text that cannot possibly fit: the result may be longer.
        With `keep_last`, a long text loses its start: the caller must drop all but that many ids.
        """
        self._check(text, max_tokens, "prompt")
        return self._encode(self._excerpt(text, keep_last, from_end=True), add_special_tokens)

    def encode_batch(
        self, texts: Sequence[str], max_tokens: int, param: str, add_special_tokens: bool = True
    ) -> list[list[int]]:
        """Each text's ids. A text far beyond `max_tokens` may lose a part that `truncate` would cut."""
        for text in texts:
            self._check(text, None, param)
        from_end = self.truncation_side == "left"
        excerpts = [self._excerpt(text, max_tokens, from_end) for text in texts]
        return self._encode_all(excerpts, add_special_tokens)

    def encode_pair(self, first: str, second: str) -> list[tuple[int | None, int, int]]:
        """For each token: which text it is from (None for a special token), its type and its id."""
        encoding = self._backend.encode(first, second)
        return list(zip(encoding.sequence_ids, encoding.type_ids, encoding.ids, strict=True))

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a text, and after it."""
        encoding = self._backend.encode("a")
        own = [index for index, text in enumerate(encoding.sequence_ids) if text is not None]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])

    def truncate(self, ids: list[int], length: int) -> list[int]:
        """Cut on the tokenizer's `truncation_side`, keeping the special tokens there."""
        before, after = self.frame
        if self.truncation_side == "left":
            kept = before if ids[: len(before)] == before else []
            return [*kept, *ids[len(ids) - length + len(kept) :]]
        kept = after if ids[len(ids) - len(after) :] == after else []
        return [*ids[: length - len(kept)], *kept]

    def is_special(self, token_id: int) -> bool:
        return token_id in self._tokenizer.all_special_ids

    def lowercasing(self) -> "Tokenizer":
        """A copy that reads text in lower case, but still knows its special tokens."""
        from tokenizers import normalizers

        other = copy.deepcopy(self._tokenizer)
        backend = other.backend_tokenizer
        rest = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
        return Tokenizer(other)

    def without_control_tokens(self) -> "Tokenizer":
        """A copy that reads `<|im_end|>` as text, and cuts a long text's end."""
        other = copy.deepcopy(self._tokenizer)
        other.split_special_tokens, other.truncation_side = True, "right"
        return Tokenizer(other)

    def render(
        self,
        conversation: Sequence[Message],
        template: str | None,
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
        continue_final_message: bool = False,
    ) -> str:
        """The text of normalised messages, by the tokenizer's own template unless another is given."""
        if template is None:
            template = own = self._tokenizer.chat_template
            if isinstance(own, dict):
                uses_tools = variables.get("tools") is not None and "tool_use" in own
                template = own["tool_use" if uses_tools else "default"]
        variables = {**self._tokenizer.special_tokens_map, **variables}
        return render_chat(template, conversation, variables, add_generation_prompt, continue_final_message)

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        keep_last: int | None = None,
        processor_template: str | None = None,
    ) -> list[int]:
        """The ids that `apply_chat_template` gives. `max_tokens` and `keep_last` are as in `encode`.

        With a `processor_template`, they are a processor's instead, with one placeholder for each image.
        """
        if not (template := processor_template or self.chat_template):
            raise InvalidRequestError("this model has no chat template: send a plain prompt", "messages")
        if add_generation_prompt and continue_final_message:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false", "continue_final_message"
            )
        variables = chat_template_kwargs or {}
        if reserved := ", ".join(sorted(RESERVED_VARIABLES.intersection(variables))):
            raise InvalidRequestError(f"chat_template_kwargs may not set {reserved}", "chat_template_kwargs")
        # A template that knows nothing of images would print a list of parts as Python does.
        as_parts = processor_template is not None and "image" in template
        conversation = normalize_messages(messages, template, as_parts)

        with _template_errors():
            text = self.render(
                conversation, processor_template, variables, add_generation_prompt, continue_final_message
            )
        self._check(text.replace(MARK, ""), max_tokens, "messages")
        if self.sanitizes:
            # This tokenizer reads control tokens inside messages as plain text, which `text` cannot express.
            with self._sanitizing, _template_errors():
                ids = self._tokenizer.apply_chat_template(
                    conversation,
                    chat_template=processor_template,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                    return_dict=False,
                    **variables,
                )
            return list(ids)
        # The template has written the special tokens: adding them again would double BOS.
        # A processor trusts it to have done so only if it starts with BOS.
        starts_with_bos = self.bos_token is not None and text.startswith(self.bos_token)
        text = self._excerpt(text, keep_last, from_end=True)
        return self._encode(text, add_special_tokens=processor_template is not None and not starts_with_bos)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of `ids`, with U+FFFD for bytes that are not UTF-8."""
        text = bytearray()
        started = False
        for token_id in ids:
            if piece := self.spelling.spell(token_id, skip_special=skip_special_tokens):
                text += piece if started else self.spelling.spell(token_id, first=True)
                started = True
        return text.decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text. Ids that only pad a model's vocabulary add nothing."""
        return self.spelling.spell(token_id)

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def stands_alone(self, text: str) -> bool:
        """Whether `text` is always one token, and leaves the text on either side of it as it is."""
        return any(
            token.content == text and not (token.lstrip or token.rstrip or token.single_word)
            for token in self._backend.get_added_tokens_decoder().values()
        )

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if MARK in text:
            return self.control_tokens.encode(self._collapse_runs(text), add_special_tokens)
        return self._encode_all([text], add_special_tokens)[0]

    def _encode_all(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        texts = [self._collapse_runs(text) if len(text) > _LONG_TEXT else text for text in texts]
        # The batch call releases the GIL, and its fast form skips the offsets.
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def _collapse_runs(self, text: str) -> str:
        return self._collapsible_runs.sub(lambda run: run[0][:KEPT_RUN], text)

    def _excerpt(self, text: str, tokens: int | None, from_end: bool) -> str:
        """Enough of the start, or of the end, to give that many tokens as the whole text would.

        Tokenising a whole book takes seconds, and a hundred times its size in memory.
        """
        if tokens is None:
            return text
        size = (tokens + SETTLED_TOKENS) * _CHARACTERS_PER_TOKEN
        while 2 * size < len(text):
            if cut := _WORD_END.search(text, len(text) - size if from_end else size):
                part = text[cut.start() :] if from_end else text[: cut.start()]
                if len(self._encode(part, add_special_tokens=False)) > tokens + SETTLED_TOKENS:
                    return part
                size = max(size, len(part))
            size *= 4
        return text

    def _check(self, text: str, max_tokens: int | None, param: str) -> None:
        try:
            utf8 = text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(
                f"the prompt is not valid Unicode: it has the lone surrogate U+{ord(text[error.start]):X}",
                param,
            ) from None
        if max_tokens is None or len(text) <= max_tokens:
            return
        fewest = self._length_bound.fewest_tokens(utf8)
        # One long token in the vocabulary makes that bound weak, so longer and longer starts are counted too.
        size = (max_tokens + SETTLED_TOKENS) * _CHARACTERS_PER_TOKEN
        while fewest <= max_tokens and 2 * size < len(text):
            fewest = len(self._encode(text[:size].rstrip(), add_special_tokens=False)) - SETTLED_TOKENS
            size *= 4
        if fewest > max_tokens:
            raise ContextLengthError(
                f"the prompt has at least {fewest} tokens ({len(text)} characters), "
                f"but the limit is {max_tokens} tokens",
                param,
            )

    @cached_property
    def _collapsible_runs(self) -> re.Pattern[str]:
        return collapsible_runs(self._backend)

    @cached_property
    def _length_bound(self) -> LengthBound:
        return LengthBound(self._backend)


@contextmanager
def _template_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A template is a program, and can fail in any way.
        cause = str(error).replace(MARK, "")
        raise InvalidRequestError(f"the chat template failed: {cause:.300}", "messages") from error


def _prepare_libraries() -> None:
    # The library's thread pool would compete with the model's for the same cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Without torch, importing transformers advises that models will not be available.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def _load_failure(folder: Path, cause: str) -> str:
    hint = "" if (folder / "tokenizer.json").exists() else ", which has no tokenizer.json"
    return f"cannot load a tokenizer from {folder}{hint}: {cause}"


def _from_folder(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # The Rust library raises plain Exception.
        raise CheckpointError(_load_failure(folder, f"{type(error).__name__}: {error}")) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        cause = f"{type(tokenizer).__name__} is not built on the tokenizers library"
        raise CheckpointError(_load_failure(folder, cause))
    # With its files missing, transformers makes up a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise CheckpointError(_load_failure(folder, "its vocabulary is empty"))
    return tokenizer


def _from_gguf(metadata: Mapping[str, Any], name: str) -> Any:
    from truestep.text.gguf_tokenizer import build_tokenizer

    try:
        return build_tokenizer(metadata)
    except Exception as error:  # The Rust library raises plain Exception.
        cause = f"tokenizer.ggml.{error.args[0]} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(f"cannot load the tokenizer in {name}: {cause}") from error
