"""What scaling.py sends. Prompts are random, so that no cache hides a cost."""

import random
from collections.abc import Callable
from typing import Any

from tests.server.pictures import asking
from tests.support.tools import CLOCK, tool
from tests.support.vision import random_image
from truestep.text.reply_formats import HERMES, THINK, ReplyFormat
from truestep.text.reply_parser import ReplyParser
from truestep.text.reply_shape import ReplyShape
from truestep.text.tools import read_functions

Call = tuple[str, dict[str, Any]]

USAGE = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
CALL = '<tool_call>\n{"name": "clock", "arguments": {%s}}\n</tool_call>\n'


def ids(count: int) -> list[int]:
    return random.choices(range(100, 40_000), k=count)


def words(count: int) -> str:
    return " ".join(random.choices(["the", "river", "runs", "past", "an", "old", "mill"], k=count))


def complete(prompt: Any, max_tokens: int = 1, **fields: Any) -> Call:
    return "/v1/completions", {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, **fields}


def chat(messages: list[Any], **fields: Any) -> Call:
    return "/v1/chat/completions", {"messages": messages, "max_tokens": 1, **fields}


def user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def reply(tokens: int, **fields: Any) -> list[Call]:
    return [complete(ids(4), tokens, ignore_eos=True, **fields)]


def near_misses(length: int) -> list[Call]:
    """The reply is one token again and again, with which each stop string begins."""
    return reply(500, logit_bias={"81": 100}, stop=["a" * length + end for end in "BCDEFGHIJKLMNOPQ"])


def tools(count: int) -> list[Call]:
    schema = {"type": "object", "properties": {"x": {"type": "integer"}}}
    offered = [tool(f"f{index}", parameters=schema) for index in range(count)]
    return [chat([user(words(8))], tools=offered, tool_choice="required", max_tokens=12)]


def tool_results(count: int) -> list[Call]:
    calls = [{"id": f"{i}", "function": {"name": "clock", "arguments": "{}"}} for i in range(count + 1)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "9"} for call in reversed(calls)]
    return [("/tokenize", {"messages": [user("?"), {"role": "assistant", "tool_calls": calls}, *results]})]


def images(count: int, side: int = 64) -> list[Call]:
    pictures = [random_image(side, side, random.getrandbits(32)) for _ in range(count)]
    return [chat(asking(*pictures), mm_processor_kwargs={"min_pixels": 1024, "max_pixels": 4096})]


def parse(text: str, piece: int | None = None) -> None:
    format = ReplyFormat(HERMES, THINK)
    parser = ReplyParser(
        ReplyShape(format=format, functions=read_functions([CLOCK], 32), thinking="optional")
    )
    for start in range(0, len(text), piece or len(text)):
        parser.push(text[start : start + (piece or len(text))])
    parser.push("", last=True)


# Each has a size, and makes the calls for that size and for ten times it.
GROWTH: dict[str, tuple[int, Callable[[int], list[Call]]]] = {
    "requests": (50, lambda size: [complete(ids(20), 2) for _ in range(size)]),
    "prompts": (200, lambda size: [complete([ids(8) for _ in range(size)], **USAGE)]),
    "prompts-with-options": (
        50,
        lambda size: [complete([[5]] * size, 0, stop_token_ids=[7] * 1000 * size)],
    ),
    "choices": (12, lambda size: [complete(ids(1000), 4, n=size)]),
    "prompt-words": (3000, lambda size: [complete(words(size))]),
    "echoed-scores": (300, lambda size: [complete(ids(size), echo=True, logprobs=2)]),
    "responses": (100, lambda size: [("/v1/logprobs", {"prompt": ids(500), "responses": [[5, 6]] * size})]),
    "reply-tokens": (200, lambda size: reply(size, logprobs=1, stop="龘", **USAGE)),
    "penalised-tokens": (200, lambda size: reply(size, repetition_penalty=1.1, frequency_penalty=1)),
    "grammar-tokens": (200, lambda size: [complete("A", size, structured_outputs={"regex": "[a-z ]+龘"})]),
    "forced-words": (100, lambda size: [complete("A", 2000, structured_outputs={"choice": [words(size)]})]),
    "stop-length": (25, near_misses),
    "messages": (100, lambda size: [chat([user(words(3)) for _ in range(size)])]),
    "tools": (20, tools),
    "tool-results": (500, tool_results),
    "detokenised-ids": (50_000, lambda size: [("/detokenize", {"tokens": ids(size)})]),
}
IMAGE_GROWTH: dict[str, tuple[int, Callable[[int], list[Call]]]] = {
    "images": (3, images),
    "image-pixels": (200_000, lambda size: images(1, max(32, int(size**0.5)))),
}
# No random model writes these, so they go straight to the parser.
PARSING: dict[str, tuple[int, Callable[[int], object]]] = {
    "whole-calls": (500, lambda size: parse(CALL % "" * size)),
    "whole-arguments": (5000, lambda size: parse(CALL % ('"a": [1], ' * size))),
    "streamed-arguments": (5000, lambda size: parse(CALL % ('"a": [1], ' * size), 10)),
    "streamed-blanks": (3000, lambda size: parse("<think>a" + "\n\n\n\n" * size, 4)),
    "leading-blanks": (3000, lambda size: parse("\n\n\n\n" * size, 4)),
    "streamed-non-call": (3000, lambda size: parse('<tool_call>{"name": "' + "word" * size, 4)),
}
# Each is past a limit, and most are near the largest body.
EXCESS: dict[str, Callable[[], Call]] = {
    "too-many-bytes": lambda: complete("a" * 40_000_000),
    "too-many-words": lambda: complete("a word " * 4_000_000),
    "too-many-words-each": lambda: complete(["a word " * 20_000] * 200),
    "too-many-ids": lambda: complete([0] * 15_000_000),
    "too-many-prompts": lambda: complete(["a"] * 7_000_000),
    "too-many-arrays": lambda: complete([[]] * 10_000_000),
    "too-many-fields": lambda: complete("A", logit_bias=dict.fromkeys(range(2_000_000), 1)),
    "too-many-messages": lambda: chat([user("a")] * 300_000),
    "too-many-stops": lambda: complete("A", stop=["a"] * 7_000_000),
    "too-many-scores": lambda: complete([[5] * 7000] * 2000, prompt_logprobs=256),
    "too-many-response-scores": lambda: (
        "/v1/logprobs",
        {"prompt": [5] * 30_000, "responses": [[5] * 40] * 2000, "top_logprobs": 256},
    ),
    "too-large-a-grammar": lambda: complete("A", structured_outputs={"choice": ["a word"] * 3_000_000}),
}
