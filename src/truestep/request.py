"""What callers ask of the engine, and what they get back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from truestep.images import PlacedImage, Prompt
from truestep.scores import Ints, Scores

FinishReason = Literal["stop", "length"]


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
    adapter: str | None = None  # None is the served model
    priority: int = 0  # lower runs first
    cache_salt: str | None = None
    # Resuming: the tokens that choice 0 already produced elsewhere.
    output_ids: Sequence[int] = ()
    images: Sequence[PlacedImage] = ()
    rope_positions: Ints | None = None  # of the first tokens; later ones count on from the largest

    @classmethod
    def from_prompt(cls, prompt: Prompt, **rest: Any) -> Self:
        return cls(prompt_ids=prompt.ids, images=prompt.images, rope_positions=prompt.rope_positions, **rest)


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What one choice gained in a step. Its last delta has a `finish_reason`."""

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

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids
