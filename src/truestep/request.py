"""What callers ask of the engine, and what they get back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from truestep.images import PlacedImage, Prompt
from truestep.scores import Floats, Ints, Scores

FinishReason = Literal["stop", "length"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Mask = NDArray[np.uint32]  # token t is allowed if bit t % 32 of word t // 32 is set; it covers the vocabulary


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. The defaults sample the model's own distribution."""

    max_tokens: int | None = None  # None fills the context; 0 only scores the prompt
    n: int = 1
    temperature: float = 1.0
    top_k: int = 0  # 0 or -1 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None  # None draws one
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0
    ignore_eos: bool = False
    logprobs: int | None = None  # score each new token, with this many top alternatives
    prompt_logprobs: int | None = None  # the same for each prompt token after the first
    skip_special_tokens: bool = True
    # One of {"json": schema}, {"json_object": True}, {"regex": ...}, {"choice": [...]} and {"grammar": ...}.
    structured_outputs: Mapping[str, Any] | None = None


class Constraint(Protocol):
    """Follows one choice through a grammar."""

    def mask(self, output_ids: Sequence[int]) -> Mask | None:
        """The tokens that may come next, or None if these have left the grammar. It rolls back as needed."""


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """Asks for one vector from the prompt's hidden states: the modes' results, end to end."""

    modes: Sequence[PoolingMode]
    skip: int = 0  # leading tokens that the modes over all tokens leave out


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """Asks for the scores of the prompt's own tokens, from index `start` to its end."""

    start: int = 1
    top_k: int = 0
    temperature: float = 1.0
    candidates: Ints | None = None  # [scored tokens, candidates]


@dataclass(frozen=True, kw_only=True)
class Request:
    """One prompt, with the scores and the `n` continuations wanted for it."""

    prompt_ids: Sequence[int]
    sampling: SamplingParams
    scoring: Scoring | None = None  # takes the place of sampling.prompt_logprobs
    pooling: Pooling | None = None  # for an embedding model; sampling.max_tokens is then 0
    grammar: Callable[[], Constraint] | None = None  # sampling.structured_outputs, compiled
    adapter: str | None = None  # None is the served model
    priority: int = 0  # lower runs first
    cache_salt: str | None = None
    # Only these choices run, each after the tokens that it produced elsewhere. A choice's first delta starts
    # with the text of those tokens.
    resumed: Mapping[int, Sequence[int]] | None = None
    images: Sequence[PlacedImage] = ()
    rope_positions: Ints | None = None  # of the first tokens; later ones count on from the largest

    @property
    def choices(self) -> Sequence[int]:
        return range(self.sampling.n) if self.resumed is None else sorted(self.resumed)

    @classmethod
    def from_prompt(cls, prompt: Prompt, **rest: Any) -> Self:
        return cls(prompt_ids=prompt.ids, images=prompt.images, rope_positions=prompt.rope_positions, **rest)


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What one choice gained: a token and its text. Its last delta has a `finish_reason`."""

    prompt_index: int
    index: int  # which of the prompt's n choices
    text: str
    token_ids: list[int]
    scores: Scores | None  # of token_ids, when logprobs were asked for
    prompt_scores: Scores | None  # in the choice's first delta only
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or stop token id that ended the choice
    cached_tokens: int  # prompt tokens that this choice did not compute
    weights_version: str
    pooled: Floats | None = None


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One finished continuation."""

    text: str
    token_ids: list[int]
    scores: Scores | None
    finish_reason: FinishReason
    stop_reason: str | int | None


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The answer to one request."""

    prompt_token_ids: list[int]
    prompt_scores: Scores | None
    choices: list[Choice]
    cached_tokens: int
    weights_version: str
    pooled: Floats | None = None

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids
