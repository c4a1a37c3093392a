"""What callers ask of the engine, and what they get back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Annotated, Any, Literal, Protocol, Self

import numpy as np
from annotated_types import Interval
from numpy.typing import NDArray

from truestep.declarations import Count, NonNegative, setting
from truestep.images import PlacedImage, Prompt
from truestep.scores import Floats, Ints, Scores

FinishReason = Literal["stop", "length"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Routes = NDArray[np.int16]  # [tokens, layers, experts for each token]; zeros in a dense layer
Mask = NDArray[np.uint32]  # token t is allowed if bit t % 32 of word t // 32 is set; it covers the vocabulary
Penalty = Annotated[float, Interval(ge=-2, le=2)]
Seed = Annotated[int, Interval(ge=-(2**63), le=2**64 - 1)]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. The defaults sample the model's own distribution."""

    max_tokens: NonNegative | None = setting(None, "The most tokens in a choice. Default: fill the context.")
    n: Count = setting(1, "Choices for each prompt, which is computed once.")
    temperature: Annotated[float, Interval(ge=0)] = setting(1.0, "0 is greedy.")
    top_k: Annotated[int, Interval(ge=-1)] = setting(0, "Sample from the K likeliest; 0 and -1 are off.")
    top_p: Annotated[float, Interval(gt=0, le=1)] = setting(
        1.0, "Sample from the likeliest tokens that make up this probability."
    )
    min_p: Annotated[float, Interval(ge=0, le=1)] = setting(
        0.0, "Leave out tokens less likely than this share of the likeliest."
    )
    presence_penalty: Penalty = setting(0.0, "Subtracted from the logit of each token in the output.")
    frequency_penalty: Penalty = setting(0.0, "Subtracted once for each time that a token is in the output.")
    repetition_penalty: Annotated[float, Interval(gt=0)] = setting(
        1.0, "Above 1, tokens that are in the prompt or the output become less likely."
    )
    logit_bias: Mapping[int, float] = setting({}, "From token ids to a bias, from -100 to 100.")
    seed: Seed | None = setting(None, "With a seed, the same request gets the same reply.")
    stop: str | Sequence[str] = setting((), "Strings that end a choice, and are left out of it.")
    stop_token_ids: Sequence[int] = setting((), "Tokens that end a choice.")
    include_stop_str_in_output: bool = setting(False, "Keep the stop string, or stop token, in the text.")
    allowed_token_ids: Sequence[int] | None = setting(None, "Sample only from these tokens.")
    bad_words: Sequence[str | Sequence[int]] = setting(
        (), "Texts, or lists of token ids, whose last token is never sampled after their others."
    )
    min_tokens: NonNegative = setting(0, "Tokens before a choice may stop.")
    ignore_eos: bool = setting(False, "Go on past the end-of-sequence token.")
    logprobs: NonNegative | None = setting(None, "Score each new token, with this many top alternatives.")
    prompt_logprobs: NonNegative | None = setting(None, "Score each prompt token after the first, likewise.")
    logprob_token_ids: Sequence[int] | None = setting(None, "Score these tokens too, at each new position.")
    skip_special_tokens: bool = setting(True, "Leave special tokens out of the text.")
    return_routed_experts: bool = setting(False, "Add the experts that each token was routed to.")
    routed_experts_prompt_start: NonNegative = setting(0, "Leave out those of this many prompt tokens.")
    structured_outputs: Mapping[str, Any] | None = setting(
        None, "Constrain the reply by one of `json`, `json_object`, `regex`, `choice` and `grammar`."
    )


class Constraint(Protocol):
    """Follows one choice through a grammar."""

    def mask(self, output_ids: Sequence[int]) -> Mask | None:
        """The tokens that may come next, or None if these have left the grammar. It rolls back as needed."""


class StopFinder(Protocol):
    """Passes one choice's text through until a stop string ends it."""

    matched: str | None

    def push(self, text: str, armed: bool = True) -> str:
        """The text that is now safe to send. Unless `armed`, a match that ends in `text` is plain text."""

    def flush(self) -> str:
        """Ends the text, and gives what was held back."""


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
    reranks: bool = False  # its pooling or its scoring is of a query and a document
    grammar: Callable[[], Constraint] | None = None  # sampling.structured_outputs, compiled
    marker_ids: frozenset[int] = frozenset()  # special tokens that a reply's parser needs in the text
    # Where stops apply to only part of a reply. It takes them, and whether a match stays in the text.
    stop_finder: Callable[[Sequence[str], bool], StopFinder] | None = None
    adapter: str | None = None  # None is the served model
    priority: int = 0  # lower runs first
    cache_salt: str | None = None
    # Only these choices run, each after the tokens that it produced elsewhere. A choice's first delta starts
    # with the text of those tokens.
    resumed: Mapping[int, Sequence[int]] | None = None
    images: Sequence[PlacedImage] = ()
    rope_positions: Ints | None = None  # of the first tokens; later ones count on from the largest

    @property
    def task(self) -> Literal["generate", "embed", "rerank"]:
        return "rerank" if self.reranks else "embed" if self.pooling else "generate"

    @property
    def choices(self) -> Sequence[int]:
        return range(self.sampling.n) if self.resumed is None else sorted(self.resumed)

    @classmethod
    def from_prompt(cls, prompt: Prompt, **rest: Any) -> Self:
        return cls(prompt_ids=prompt.ids, images=prompt.images, rope_positions=prompt.rope_positions, **rest)


@dataclass(kw_only=True)  # one is made for each token, and a frozen one takes three times as long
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
    routed_experts: Routes | None = field(default=None, compare=False)  # in the last delta, if asked for
    # In a chat: the `content` and `reasoning_content` that the text adds. The last has the `tool_calls`.
    message: dict[str, Any] | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One finished continuation."""

    text: str
    token_ids: list[int]
    scores: Scores | None
    finish_reason: FinishReason
    stop_reason: str | int | None
    routed_experts: Routes | None = field(default=None, compare=False)  # of every token but the last
    # In a chat: the text as the assistant's message, which the next turn's conversation can take as it is.
    message: dict[str, Any] | None = field(default=None, compare=False)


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
    def message(self) -> dict[str, Any] | None:
        return self.choices[0].message

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids


def join_deltas(requests: Sequence[Request], deltas: Iterable[Delta]) -> list[Completion]:
    """Each request's whole answer, from all the deltas of a call."""
    parts: list[dict[int, list[Delta]]] = [{index: [] for index in request.choices} for request in requests]
    for delta in deltas:
        parts[delta.prompt_index][delta.index].append(delta)
    return [
        Completion(
            prompt_token_ids=list(request.prompt_ids),
            prompt_scores=choices[0][0].prompt_scores,
            choices=[_join_choice(own) for own in choices],
            cached_tokens=min(own[0].cached_tokens for own in choices),
            weights_version=choices[0][0].weights_version,
            pooled=choices[0][0].pooled,
        )
        for request, choices in zip(requests, ([*part.values()] for part in parts), strict=True)
    ]


def _join_choice(deltas: list[Delta]) -> Choice:
    scores, last = [delta.scores for delta in deltas if delta.scores is not None], deltas[-1]
    assert last.finish_reason
    return Choice(
        text="".join(delta.text for delta in deltas),
        token_ids=list(chain.from_iterable(delta.token_ids for delta in deltas)),
        scores=Scores.concatenate(scores) if scores else None,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        routed_experts=last.routed_experts,
    )
