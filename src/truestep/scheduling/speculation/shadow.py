"""A sequence as the draft model knows it."""

from copy import copy
from dataclasses import replace

from truestep.backends.batch import ChunkResult
from truestep.scheduling.sequence import Sequence
from truestep.scheduling.speculation.guesses import UNSEEN, Guesses
from truestep.scheduling.speculation.odds import Odds

# How often a draft is right: by the probability that it gives its guess, and before that is known.
PRIOR: dict[float, float] = {UNSEEN: 0.65, 0: 0.3, 0.2: 0.45, 0.4: 0.62, 0.6: 0.78, 0.8: 0.9, 0.95: 0.97}


class Shadow:
    """Its own sequence has the target's seed and settings, so both models draw the same random numbers."""

    def __init__(self, target: Sequence, odds: Odds) -> None:
        self.target = target
        self.seq = Sequence(
            prompt_ids=target.prompt_ids,
            output_ids=target.output_ids.copy(),  # and then the guesses
            sampling=replace(target.sampling, logprobs=None),
            seed=target.seed,
            choice=target.choice,
            stop_ids=target.stop_ids,
            constraint=target.constraint,
            namespace=target.namespace[-1:],  # the salt: the target's weights and adapter do not matter
        )
        self.guesses = Guesses(copy(odds))
        self.room = 0  # for more guesses in this step
        self.failed = False

    @property
    def lag(self) -> int:
        """The rows to compute for the next guess."""
        return self.seq.length - self.seq.computed

    def advance(self, rows: int, result: ChunkResult, vocab_size: int) -> None:
        drawn = result.drawn.token_ids.tolist()
        if drawn and (drawn[0] >= vocab_size or drawn[0] in self.seq.stop_ids):
            drawn, self.room = [], 0  # the target cannot read this token, or need not
        if self.seq.advance(rows, drawn):
            self.guesses.add(drawn[0], result.drawn.token_logprobs[0])
            self.room -= 1

    def follow(self) -> None:
        """Replace the guesses with what the target produced, and learn from the difference."""
        seq = self.seq
        known = len(seq.output_ids) - len(self.guesses.token_ids)
        gained = self.target.output_ids[known:]
        valid = len(seq.prompt_ids) + known + self.guesses.settle(gained)
        seq.replace_output(known, gained)
        seq.computed = seq.cached = min(seq.computed, valid, seq.length - 1)
