"""One step's work as a back end takes it, and the result that it gives."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from truestep.images import PromptImages
from truestep.request import Mask
from truestep.scores import Floats, Ints, Scores

NO_ADAPTER = -1
SAMPLE = -1  # a readout's target when the token is to be drawn


def pending_token(readout: int) -> int:
    """A negative id for the token that this readout of the last launched batch will sample.

    Given such an id, it returns the readout.
    """
    return -1 - readout


# A run of consecutive rows from one sequence.
SEGMENT = np.dtype(
    [
        ("row", np.int32),  # its first row in the batch
        ("rows", np.int32),
        ("position", np.int32),  # how many of the sequence's tokens come before it
        ("table", np.int32),  # where its block table starts in each row of Batch.blocks
    ]
)

# What to read from the distribution that one row predicts.
READOUT = np.dtype(
    [
        ("key", np.uint64),  # of the random numbers; from the seed, the choice and the position
        ("target", np.int32),  # the token to score, or SAMPLE
        ("score_temperature", np.float32),
        ("top_logprobs", np.int32),
        ("temperature", np.float32),  # 0 is greedy
        ("top_k", np.int32),  # 0 is off
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("adjustments_begin", np.int32),
        ("adjustments_end", np.int32),
    ],
    align=True,
)

# Before sampling, a token's logit is divided by `penalty` if positive, else multiplied, and `offset` is
# added. An offset of -inf bans the token.
ADJUSTMENT = np.dtype([("token", np.int32), ("penalty", np.float32), ("offset", np.float32)])

Records = NDArray[np.void]


def _none(dtype: DTypeLike, dimensions: int = 1) -> NDArray[Any]:
    return np.zeros((0,) * dimensions, dtype)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Rows from many sequences, packed without padding."""

    token_ids: Ints  # [rows]; a negative one is a `pending_token`
    rope_positions: Ints  # [rows, ROPE_AXES]; apart from cache positions, which images make differ
    adapter_slots: Ints  # [rows]
    segments: Records  # SEGMENT
    blocks: Ints  # [groups but State, blocks]: the segments' block tables, end to end
    readout_rows: Ints  # the rows whose output is needed, in order
    readouts: Records = field(default_factory=lambda: _none(READOUT))  # one for each readout row
    adjustments: Records = field(default_factory=lambda: _none(ADJUSTMENT))
    candidates: Ints = field(default_factory=lambda: _none(np.int32, 2))  # [readouts, most candidates]
    # The readouts that may sample only some tokens, in order. Masks apply with the adjustments.
    masked_readouts: Ints = field(default_factory=lambda: _none(np.int32))
    masks: Mask = field(default_factory=lambda: _none(np.uint32, 2))  # one row for each
    state_slots: Ints = field(default_factory=lambda: _none(np.int32))  # [segments], for a recurrent model
    # Rows whose input is given, in order, in place of their token's embedding.
    embedded_rows: Ints = field(default_factory=lambda: _none(np.int32))
    embeddings: Floats = field(default_factory=lambda: _none(np.float32, 2))
    # [rows], or none if all are 0: how many later rows of its segment a row sees, in layers that look ahead.
    # No row sees further than the next one does.
    lookahead: Ints = field(default_factory=lambda: _none(np.int32))

    def with_images(self, segments: list[tuple[PromptImages, range, int]]) -> Self:
        """For the segments that have images: those, the segment's positions, and its first row."""
        rope, lookahead = self.rope_positions.copy(), np.zeros(len(self.token_ids), np.int32)
        filled, embeddings = [], []
        for images, positions, first in segments:
            rows = slice(first, first + len(positions))
            if (own := images.rope(positions.start, positions.stop)) is not None:
                rope[rows] = own
            for offsets, values in images.inputs(positions.start, positions.stop):
                filled.append(offsets + first)
                embeddings.append(values)
            lookahead[rows] = images.lookahead(positions.start, positions.stop)
        if not filled:
            return replace(self, rope_positions=rope)
        return replace(
            self,
            rope_positions=rope,
            embedded_rows=np.concatenate(filled, dtype=np.int32),
            embeddings=np.concatenate(embeddings),
            lookahead=lookahead if lookahead.any() else lookahead[:0],
        )


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """One row for each readout row."""

    scores: Scores  # token_ids holds the sampled tokens, and the targets
    finite: NDArray[np.bool_]  # False where the logits held a NaN or Inf; the scores are then void
    hidden: Floats | None = None  # from a program without a head
    anomalies: dict[int, str] = field(default_factory=dict)  # when debugging: segment -> first bad op
    graphed: bool = False  # a CUDA graph was replayed
