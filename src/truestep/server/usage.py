"""Counting what a reply has used and delivered."""

from collections.abc import Sequence

from truestep.request import Completion, Delta, Request
from truestep.server.replies import Json
from truestep.server.resume import Delivered


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def total_usage(completions: Sequence[Completion]) -> Json:
    return usage(
        sum(len(completion.prompt_token_ids) for completion in completions),
        sum(len(choice.token_ids) for completion in completions for choice in completion.choices),
        sum(completion.cached_tokens for completion in completions),
    )


class Tally:
    """A stream's running counts, which start from what another replica has delivered."""

    def __init__(self, requests: Sequence[Request], delivered: Sequence[Delivered]) -> None:
        self._n = requests[0].sampling.n
        self._prompt_tokens = sum(len(request.prompt_ids) for request in requests)
        self._completion_tokens = sum(len(choice.output_ids) for choice in delivered)
        self._cached_tokens = 0
        self._prompt_hits: dict[int, int] = {}
        # By choice.
        self._hits: dict[int, int] = {}
        self._received: dict[int, int] = {}  # characters that the client had before this stream
        self._produced: dict[int, int] = {}  # characters from the engine, which starts over
        for choice in delivered:
            self._open(choice.index, choice.cached_tokens, choice.characters)

    @property
    def opened(self) -> int:
        return len(self._hits)

    def add(self, index: int, delta: Delta) -> int:
        """Count a delta of this choice, and return how many of its characters the client has already."""
        if index not in self._hits:
            self._open(index, delta.cached_tokens, 0)
        self._completion_tokens += len(delta.token_ids)
        repeated = max(0, self._received[index] - self._produced[index])
        self._produced[index] += len(delta.text)
        return repeated

    def progress(self, index: int) -> Json:
        characters = max(self._received[index], self._produced[index])
        return {"characters": characters, "cached_tokens": self._hits[index]}

    def usage(self) -> Json:
        return usage(self._prompt_tokens, self._completion_tokens, self._cached_tokens)

    def _open(self, index: int, hits: int, characters: int) -> None:
        self._hits[index], self._received[index], self._produced[index] = hits, characters, 0
        # A prompt counts once, so its hits are those of the choice that computed the most of it.
        prompt = index // self._n
        counted = self._prompt_hits.get(prompt, 0)
        self._prompt_hits[prompt] = min(hits, self._prompt_hits.get(prompt, hits))
        self._cached_tokens += self._prompt_hits[prompt] - counted
