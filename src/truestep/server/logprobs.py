"""Scores, spelled as each dialect wants them. Rows are made one at a time, as the reply is written."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from truestep.scores import Floats, Scores
from truestep.server.replies import Json, Lazy
from truestep.text.tokenizer import Tokenizer

# OpenAI's floor. JSON cannot hold minus infinity.
FLOOR = -9999.0

Spell = Callable[[int], str]


class Row(NamedTuple):
    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # best first


def floored(logprobs: Floats) -> Floats:
    return np.fmax(logprobs, np.float32(FLOOR))


def rows(scores: Scores | None, top_k: int | None = None) -> Iterator[Row]:
    if scores is None:
        return
    chosen = zip(
        scores.token_ids.tolist(), floored(scores.token_logprobs).tolist(), scores.ranks.tolist(), strict=True
    )
    for at, (token, logprob, rank) in enumerate(chosen):
        ids, logprobs = scores.top_ids[at, :top_k], floored(scores.top_logprobs[at, :top_k])
        yield Row(token, logprob, rank, list(zip(ids.tolist(), logprobs.tolist(), strict=True)))


def speller(tokenizer: Tokenizer, as_ids: bool) -> Spell:
    return "token_id:{}".format if as_ids else tokenizer.token_text


def top_by_text(row: Row, spell: Spell) -> dict[str, float]:
    """A completion's `top_logprobs` entry. Of two tokens that are spelled alike, the likelier stays."""
    top: dict[str, float] = {}
    for token, logprob in (*row.top, (row.token, row.logprob)):
        top.setdefault(spell(token), logprob)
    return top


def chat_logprobs(scores: Scores | None, name: Callable[[int], Json]) -> Json:
    def entry(row: Row) -> Json:
        top = [{**name(token), "logprob": logprob} for token, logprob in row.top]
        return {**name(row.token), "logprob": row.logprob, "top_logprobs": top}

    return {"content": Lazy(map(entry, rows(scores)))}


def prompt_logprobs(scores: Scores | None, top_k: int, spell: Spell) -> Lazy:
    """vLLM's form: null for the first token, then a map from ids for each of the others."""

    def entries() -> Iterator[Json | None]:
        yield None
        for row in rows(scores, top_k):
            # The actual token comes first: prime-rl reads only that entry.
            ranked = {row.token: (row.logprob, row.rank)}
            for rank, (token, logprob) in enumerate(row.top, 1):
                ranked.setdefault(token, (logprob, rank))
            yield {
                str(token): {"logprob": logprob, "rank": rank, "decoded_token": spell(token)}
                for token, (logprob, rank) in ranked.items()
            }

    return Lazy(entries())
