"""One choice of one request: its tokens, its parameters, and how far it has been computed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

from truestep.backends.batch import NO_ADAPTER, StepResult
from truestep.core.block_pool import Block, shared_length
from truestep.core.sampling import Adjuster, GrammarMasks
from truestep.images import PromptImages
from truestep.request import Routes, SamplingParams
from truestep.scores import Floats, Ints, Scores

GREEDY_BELOW = 1e-5
HOTTEST = 1e30  # a temperature within float32, and still uniform


class PromptReadout(ABC):
    """What is wanted of a prompt's own rows. Its kinds, scores and pooling, are in `engine/readouts.py`."""

    wanted: range  # the positions whose output is still needed
    needs_last_row = False  # though no token is predicted from it
    scores: Scores | None = None  # these two go into the sequence's first delta
    pooled: Floats | None = None

    def describe(self, positions: range) -> tuple[list[tuple[float, ...]], Ints | None]:
        """These rows' `READOUT` records and candidates. A model without a head needs neither."""
        return [], None

    @abstractmethod
    def take(self, result: StepResult, own: slice) -> None:
        """The output of its next wanted rows."""

    def recall(self, path: list[Block], matched: int, block_size: int) -> list[Scores]:
        """What a hit's blocks hold of its next wanted rows, which then need not be computed."""
        return []

    def add(self, scores: Scores) -> None:
        """Take what `recall` gave."""
        raise NotImplementedError

    def keep(self, block: Block, tokens: range, block_size: int) -> None:
        """Leave in a block what it has of these tokens, for a later `recall`."""
        return

    def follows(self, leader: "PromptReadout | None") -> bool:
        """Whether it could `recall` all that it wants from what the leader keeps."""
        return False


@dataclass(eq=False, kw_only=True)
class Sequence:
    # What was asked for. None of it changes.
    prompt_ids: list[int]
    sampling: SamplingParams  # with its seed
    choice: int = 0
    stop_ids: frozenset[int] = frozenset()
    priority: int = 0
    adapter_slot: int = NO_ADAPTER
    namespace: tuple[str | None, ...] = ()  # all that cached values depend on, besides the tokens
    images: PromptImages | None = None
    readout: PromptReadout | None = None
    grammar: GrammarMasks | None = None
    generates: bool = field(init=False)

    # Progress. Only the scheduler changes it, and speculation while it drafts.
    output_ids: list[int] = field(default_factory=list)
    # Unconfirmed tokens after the output: draft tokens, or a placeholder for one that is being sampled.
    draft_ids: list[int] = field(default_factory=list)
    computed: int = 0  # positions before this one are in the cache, and their results are in
    in_flight: int = 0  # positions after those, in steps that have been launched
    arrival: int = 0  # its number in the order of joining the queue
    cached_tokens: int | None = None  # the prompt tokens that its first admission did not have to compute
    routes: Routes | None = None  # with `return_routed_experts`, the runner fills it in

    def __post_init__(self) -> None:
        self.generates = self.sampling.max_tokens != 0

    def __lt__(self, other: "Sequence") -> bool:
        return (self.priority, self.arrival) < (other.priority, other.arrival)

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.output_ids)

    @property
    def scheduled(self) -> int:
        """Where its next rows start."""
        return self.computed + self.in_flight

    @property
    def goal(self) -> int:
        """The position to compute up to. When only scoring, nothing is predicted from the last token."""
        if self.generates or (self.readout and self.readout.needs_last_row):
            return len(self.prompt_ids) + len(self.output_ids) + len(self.draft_ids)
        return max(len(self.prompt_ids) - 1, 1)

    @property
    def decoding(self) -> bool:
        """Whether its next row samples a token."""
        return self.generates and self.computed + self.in_flight >= self.length - 1

    @cached_property
    def prompt_keys(self) -> list[int]:
        """The prompt as the prefix cache knows it, which tells one image from another."""
        return self.images.keys(self.prompt_ids) if self.images else self.prompt_ids

    @cached_property
    def adjuster(self) -> Adjuster | None:
        return Adjuster.if_needed(self.sampling, self.prompt_ids, self.stop_ids)

    @cached_property
    def sample_settings(self) -> tuple[float, ...]:
        """The fields of a `READOUT` from `top_logprobs` to `min_p`."""
        sampling = self.sampling
        temperature = 0 if sampling.temperature < GREEDY_BELOW else min(sampling.temperature, HOTTEST)
        top_k = min(max(sampling.top_k, 0), 2**31 - 1)
        return sampling.logprobs or 0, temperature, top_k, sampling.top_p, sampling.min_p

    def tokens(self, start: int, stop: int) -> list[int]:
        return self._join(self.prompt_ids, start, stop)

    def keys(self, start: int, stop: int) -> list[int]:
        return self._join(self.prompt_keys, start, stop)

    def first_needed_row(self, known_scores: int = 0) -> int:
        """The latest position that computing may start from, if this many more scores come from the cache."""
        wanted = self.readout.wanted[known_scores:] if self.readout else None
        return wanted.start if wanted else self.goal - 1

    def accept(self, sampled: list[int]) -> list[int]:
        """Take the tokens sampled by a step, up to the first that differs from its draft token."""
        if len(sampled) > 1 and self.draft_ids:
            sampled = sampled[: shared_length(sampled, self.draft_ids) + 1]
        self.draft_ids = []
        self.output_ids += sampled
        return sampled

    def _join(self, prompt: list[int], start: int, stop: int) -> list[int]:
        """A slice of the prompt, the output and the draft tokens, end to end."""
        split = len(prompt)
        end = split + len(self.output_ids)
        if start >= end:  # as in most steps on a GPU
            return self.draft_ids[start - end : stop - end]
        if split <= start and stop <= end:  # and on a CPU
            return self.output_ids[start - split : stop - split]
        output = self.output_ids[max(start - split, 0) : max(stop - split, 0)]
        return prompt[start:stop] + output + self.draft_ids[: max(stop - end, 0)]
