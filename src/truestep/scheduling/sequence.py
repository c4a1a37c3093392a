"""One choice of one request, as the scheduler sees it."""

from dataclasses import dataclass, field
from functools import cached_property

from truestep.backends.batch import NO_ADAPTER, Chunk, Draw
from truestep.request import Constraint, Pooling, SamplingParams, Scoring
from truestep.scheduling.block_pool import Block
from truestep.scheduling.draws import Adjuster, penalizes, random_key
from truestep.scheduling.media import Media
from truestep.scheduling.pooler import Pooler
from truestep.scores import Floats, Scores


@dataclass(eq=False, kw_only=True)
class Sequence:
    prompt_ids: list[int]
    sampling: SamplingParams
    seed: int
    output_ids: list[int] = field(default_factory=list)
    draft_ids: list[int] = field(default_factory=list)  # guesses, checked by the next step
    choice: int = 0
    stop_ids: frozenset[int] = frozenset()
    scoring: Scoring | None = None
    pooling: Pooling | None = None
    constraint: Constraint | None = None
    adapter_slot: int = NO_ADAPTER
    namespace: tuple[str | None, ...] = ()  # all that cached values depend on, besides the tokens
    priority: int = 0
    media: Media = field(default_factory=Media)

    # The scheduler's own state.
    arrival: int = 0
    leader: "Sequence | None" = None  # it waits for this one...
    led_to: int = 0  # ...to publish its tokens up to here
    blocks: list[Block] = field(default_factory=list)  # empty unless it is running
    copied_from: Block | None = None  # the cached block that one of them began as
    computed: int = 0  # rows before this position need no more work
    cached: int = 0  # keys and values before it are in `blocks`; beyond `computed` if scores are missing
    published: int = 0  # the prefix cache knows the tokens and scores before it
    sealed: int = 0  # this many blocks are full and may be shared, so they never change again
    reused: int | None = None  # how many prompt tokens the first admission found computed
    scored: int = 0  # the first token whose score is still wanted
    prompt_scores: Scores | None = None
    pooled: int = 0  # the first row whose hidden state is still wanted
    state: int | None = None  # its slot of recurrent state, which stands at `computed`
    checkpoints: set[int] = field(default_factory=set)  # positions where that state is worth saving
    stuck: bool = False  # the grammar allows no next token

    def __post_init__(self) -> None:
        self._prompt_keys = self.media.keys(self.prompt_ids)
        self.scored = len(self.prompt_ids)
        self.pooler = Pooler(self.pooling, len(self.prompt_ids)) if self.pooling else None
        self._pooled_rows = self.pooler.positions if self.pooler else range(0)
        self.pooled = self._pooled_rows.start
        if self.scoring:
            self.scored, candidates = self.scoring.start, self.scoring.candidates
            width = 0 if candidates is None else candidates.shape[1]
            self.prompt_scores = Scores.zeros(len(self.prompt_ids) - self.scored, self.scoring.top_k, width)

    def __lt__(self, other: "Sequence") -> bool:
        return (self.priority, self.arrival) < (other.priority, other.arrival)

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.output_ids)

    @property
    def generates(self) -> bool:
        return self.sampling.max_tokens != 0

    @property
    def goal(self) -> int:
        """The position to compute up to. Nothing is predicted from the last token when only scoring."""
        if self.generates or self.pooler:
            return self.length + len(self.draft_ids)
        return max(self.length - 1, 1)

    @property
    def decoding(self) -> bool:
        return self.generates and self.computed >= self.length - 1

    @property
    def needs_last_token(self) -> bool:
        """Whether the next draw can be described only once the token before it is known."""
        return self.constraint is not None or penalizes(self.sampling)

    def tokens(self, start: int, stop: int) -> list[int]:
        return self.prompt_ids[start:stop] + self._after_prompt(start, stop)

    def keys(self, start: int, stop: int) -> list[int]:
        """The tokens as the prefix cache knows them, which tells one image from another."""
        return self._prompt_keys[start:stop] + self._after_prompt(start, stop)

    def first_needed_row(self, scored: int) -> int:
        """The first row whose output is needed, if scores are known up to `scored`."""
        if self.pooler:
            return min(self.pooled, self.length - 1)
        return min(scored if scored < len(self.prompt_ids) else self.length, self.goal) - 1

    def chunk(self, rows: int, skip: int = 0) -> Chunk:
        """The work that takes this sequence `rows` further, after `skip` rows that a draft has computed."""
        start = self.computed + skip
        stop = start + rows
        scored = range(self.scored, max(self.scored, min(stop + 1, len(self.prompt_ids))))
        draws = stop - self.length + 1 if self.generates else 0
        return Chunk(
            token_ids=self.tokens(start, stop),
            position=start,
            write_from=self.cached,
            blocks=[block.id for block in self.blocks],
            state_slot=self.state,
            adapter_slot=self.adapter_slot,
            rope_positions=self.media.rope(start, stop),
            embedded=self.media.inputs(start, stop),
            scoring=self.scoring,
            scored=scored,
            targets=self.prompt_ids[scored.start : scored.stop],
            sampling=self.sampling,
            draws=[self._draw(drafted) for drafted in range(skip, draws)],
            pooled=range(self.pooled, min(stop, self._pooled_rows.stop)),
        )

    def add_scores(self, scores: Scores) -> None:
        assert self.scoring and self.prompt_scores is not None
        first = self.scored - self.scoring.start
        self.prompt_scores[first : first + len(scores)] = scores
        self.scored += len(scores)

    def add_hidden(self, hidden: Floats) -> None:
        assert self.pooler
        self.pooler.add(self.pooled, hidden)
        self.pooled += len(hidden)

    def advance(self, rows: int, drawn: list[int]) -> list[int]:
        """Record a computed chunk, and return the tokens gained. Rows after a wrong guess roll back."""
        kept = 1
        while kept < len(drawn) and drawn[kept - 1] == self.draft_ids[kept - 1]:
            kept += 1
        gained = drawn[:kept]
        self.computed += rows - (len(drawn) - len(gained))
        self.cached = max(self.cached, self.computed)
        self.output_ids += gained
        self.draft_ids = []
        return gained

    def replace_output(self, start: int, token_ids: list[int]) -> None:
        self._adjuster.rewind(self.output_ids, start)
        self.output_ids[start:] = token_ids

    @cached_property
    def _adjuster(self) -> Adjuster:
        return Adjuster(self.sampling, self.prompt_ids, self.stop_ids)

    def _after_prompt(self, start: int, stop: int) -> list[int]:
        split, length = len(self.prompt_ids), self.length
        return (
            self.output_ids[max(start - split, 0) : max(stop - split, 0)]
            + self.draft_ids[max(start - length, 0) : max(stop - length, 0)]
        )

    def _draw(self, drafted: int) -> Draw:
        guesses = self.draft_ids[:drafted]
        # A guess that has left the grammar gets no mask, but then the draw before it rejects that guess.
        mask = self.constraint.mask(self.output_ids + guesses) if self.constraint else None
        self.stuck |= self.constraint is not None and mask is None and not drafted
        key = random_key(self.seed, self.choice, self.length + drafted)
        return Draw(key, self._adjuster.after(self.output_ids, guesses), mask)
