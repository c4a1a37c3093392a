"""Compiles schemas, patterns and grammars into constraints on a reply, with llguidance."""

import json
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from truestep.config import Limits
from truestep.errors import InvalidRequestError
from truestep.request import Constraint
from truestep.text.constraints import Compiled
from truestep.text.schemas import Schema, check_schema, enforceable
from truestep.text.tokenizer import Tokenizer
from truestep.text.vocabulary import Vocabulary

Grammar = Callable[[], Constraint]
# In llguidance's terms: {"lark_grammar": ...} or {"json_schema": ...}, with a "name" if another refers to it.
Subgrammar = Mapping[str, Any]
Source = Sequence[Subgrammar]  # the first is the whole

CACHED_GRAMMARS = 64
# Between JSON's tokens: a space, or a line break and an indent. Without a bound, some models pad for ever.
_WHITESPACE = r" |\n[ \t]{0,20}"


def json_subgrammar(schema: Schema) -> Subgrammar:
    return {"json_schema": {"x-guidance": {"whitespace_pattern": _WHITESPACE}, **schema}}


@dataclass(frozen=True)
class AnswerFormat:
    """What an answer must look like."""

    structured_outputs: Mapping[str, Any]
    param: str  # the field that asked for it
    strict: bool = True  # else what a schema asks for and a grammar cannot enforce is left out


def answer_format(
    response_format: Mapping[str, Any] | None, structured_outputs: Mapping[str, Any] | None
) -> AnswerFormat | None:
    """Reads OpenAI's field and vLLM's. None if neither asks for anything."""
    formatted = _read_response_format(response_format) if response_format else None
    if not any(value is not None for value in (structured_outputs or {}).values()):
        return formatted
    if formatted:
        raise InvalidRequestError(
            "give response_format or structured_outputs, not both", "structured_outputs"
        )
    return AnswerFormat(structured_outputs or {}, "structured_outputs")


def _read_response_format(given: Mapping[str, Any]) -> AnswerFormat | None:
    param = "response_format"
    match given.get("type"), given.get("json_schema"):
        case "text", None:
            return None
        case "json_object", None:
            return AnswerFormat({"json_object": True}, param)
        case "json_schema", {"schema": schema, **rest} if schema is not None:
            return AnswerFormat({"json": schema}, param, strict=bool(rest.get("strict")))
    shape = '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}'
    raise InvalidRequestError(f"response_format must have the type text or json_object, or be {shape}", param)


class Grammars:
    """Its methods block, but mostly without the GIL. Nothing is loaded before the first grammar."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_token_ids: Collection[int],
        limits: Limits,
        marker_ids: Callable[[], Collection[int]] = frozenset,
    ) -> None:
        """`marker_ids` gives the special tokens that the model's reply format is written with."""
        self._marker_ids = marker_ids
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = frozenset(eos_token_ids)
        self._max_depth = limits.max_schema_depth
        self._vocabulary: Vocabulary | None = None
        self._loading = threading.Lock()
        self._compiled = lru_cache(CACHED_GRAMMARS)(lambda text: Compiled(self._load_vocabulary(), text))

    def compile(self, structured_outputs: Mapping[str, Any]) -> Grammar:
        return self.compile_answer(AnswerFormat(structured_outputs, "structured_outputs"))

    def compile_answer(self, answer: AnswerFormat) -> Grammar:
        return self.compile_source([self.subgrammar(answer)], answer.param)

    def compile_source(self, source: Source, param: str) -> Grammar:
        try:
            return self._compiled(json.dumps({"grammars": source}, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"{param} cannot be enforced: {error!s:.500}", param) from None

    def subgrammar(self, answer: AnswerFormat) -> Subgrammar:
        from llguidance import grammar_from, regex_to_lark

        structured_outputs, param = answer.structured_outputs, answer.param
        given = structured_outputs.items() if isinstance(structured_outputs, Mapping) else ()
        try:
            match [(kind, value) for kind, value in given if value is not None]:
                case [("json", schema)]:
                    schema = json.loads(schema) if isinstance(schema, str) else schema
                    schema = check_schema(schema, self._max_depth, param)
                    return json_subgrammar(enforceable(schema, answer.strict, param, param))
                case [("json_object", True)]:
                    return json_subgrammar({"type": "object"})
                case [("regex", str(pattern))] if pattern:
                    return {"lark_grammar": f"start: /{regex_to_lark(pattern, use_ascii='d')}/"}
                case [("choice", [*texts])] if texts and all(isinstance(text, str) for text in texts):
                    literals = json.dumps(texts, separators=(" | ", ""))[1:-1]
                    return {"lark_grammar": f"start: CHOICE\nCHOICE: {literals}"}
                case [("grammar", str(text))]:
                    return {"lark_grammar": grammar_from("grammar", text)}
        except InvalidRequestError:
            raise
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{param} cannot be read: {error!s:.500}", param) from None
        raise InvalidRequestError(
            f"{param} must hold exactly one of json (a schema), json_object (true), regex (a pattern), "
            "choice (a list of texts) and grammar (Lark or GBNF)",
            param,
        )

    def _load_vocabulary(self) -> Vocabulary:
        if not self._eos_token_ids:
            raise ValueError("the model has no end-of-sequence token to end the reply with")
        with self._loading:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(
                    self._tokenizer, self._vocab_size, self._eos_token_ids, self._marker_ids()
                )
            return self._vocabulary
