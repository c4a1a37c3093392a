"""A step: each sequence's rows are packed into one batch and run, and the result is cut apart again."""

import hashlib
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from truestep.backends.batch import ADJUSTMENT, READOUT, SAMPLE, SEGMENT, Batch, Records, StepResult
from truestep.backends.cache import Cache
from truestep.backends.protocol import Program
from truestep.core.cache import CacheManager
from truestep.core.sequence import PromptReadout, Sequence
from truestep.errors import NumericalError
from truestep.images import ROPE_AXES
from truestep.metrics import Metrics
from truestep.request import Mask
from truestep.scores import Ints

_KEY_FIELDS = struct.Struct("<3Q")


def random_key(seed: int, choice: int, position: int) -> int:
    """Keys the random numbers of one sample, so that it does not depend on what was sampled before."""
    digest = hashlib.blake2b(_KEY_FIELDS.pack(seed % 2**64, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little")


class Step:
    """One run of the model. The scheduler makes it; the runner packs it and gives it its result."""

    result: StepResult
    token_ids: list[int]  # of the result, one for each readout
    wait: Callable[[], StepResult]

    def __init__(self, rows: dict[Sequence, range], cache: CacheManager, snapshots: bool = True) -> None:
        """`snapshots` is False for rows that leave the recurrent state as it is."""
        self.rows = rows  # the positions that each sequence computes; `Scheduler.remove` deletes entries
        self.size = sum(map(len, rows.values()))
        self.started = time.perf_counter()
        self.seconds = 0.0  # how long the back end took
        self.blocks, self.table_starts, self.state_slots = cache.tables(rows)
        self.copies_before, self.copies_after = cache.take_copies(rows if snapshots else {})
        # Each sequence's readouts in the batch: those of its prompt's rows, and those that sample.
        self.prompt_readouts: dict[Sequence, slice] = {}
        self.samples: dict[Sequence, slice] = {}
        self.errors: dict[Sequence, BaseException] = {}
        self._order = list(rows)  # the batch's segments, whatever is deleted from `rows`

    def pack(self, vocab_size: int) -> Batch:
        """The batch, but for what depends on tokens in flight: see `constrained`."""
        token_ids: list[int] = []
        positions: list[int] = []
        adapter_slots: list[int] = []
        segments, pictured = [], []
        self._readouts = readouts = _Readouts(vocab_size)
        for (seq, rows), table in zip(self.rows.items(), self.table_starts, strict=True):
            segments.append((len(token_ids), len(rows), rows.start, table))
            row_offset = len(token_ids) - rows.start
            if seq.images:
                pictured.append((seq.images, rows, len(token_ids)))
            token_ids += seq.tokens(rows.start, rows.stop)
            positions += rows
            adapter_slots += [seq.adapter_slot] * len(rows)
            try:
                if seq.readout:
                    self.prompt_readouts[seq] = readouts.add_prompt(seq.readout, rows, row_offset)
                if seq.generates and rows.stop >= seq.length:
                    self.samples[seq] = readouts.add_samples(seq, rows, row_offset)
            except Exception as error:  # one request's trouble must not end the others
                self.errors[seq] = error
        batch = Batch(
            # A draft model's vocabulary may be padded less than the served one's. That only spoils a draft.
            token_ids=np.minimum(np.array(token_ids, np.int32), vocab_size - 1),
            rope_positions=np.array(positions, np.int32).repeat(ROPE_AXES).reshape(-1, ROPE_AXES),
            adapter_slots=np.array(adapter_slots, np.int32),
            segments=np.array(segments, SEGMENT),
            blocks=self.blocks,
            state_slots=self.state_slots,
            readout_rows=np.array(readouts.rows, np.int32),
            readouts=readouts.table(),
            candidates=readouts.candidate_table(),
        )
        self._batch = batch.with_images(pictured) if pictured else batch
        return self._batch

    def constrained(self) -> Batch:
        """The batch with each sample's adjustments and mask, which follow from the tokens before it."""
        for readout, seq, position in self._readouts.constrained:
            try:
                if seq in self.rows:
                    self._readouts.constrain(readout, seq, seq.draft_ids[: position + 1 - seq.length])
            except Exception as error:  # as in `pack`
                self.errors[seq] = error
        return self._readouts.with_constraints(self._batch) if self._readouts.constrained else self._batch

    def unpack(self, result: StepResult) -> None:
        self.result, self.token_ids = result, result.scores.token_ids.tolist()
        finite, where = result.finite, "the logits"
        if result.hidden is not None:
            finite, where = np.asarray(np.isfinite(result.hidden).all(axis=1)), "the hidden states"
        if not finite.all():
            for seq, own in (*self.prompt_readouts.items(), *self.samples.items()):
                if not finite[own].all():
                    hint = "(--debug-anomalies finds the first op)"
                    self.errors[seq] = NumericalError(f"NaN or Inf came from {where} {hint}")
        # When debugging, a sequence fails as soon as an op goes wrong, even if it has no readout.
        for segment, op in result.anomalies.items():
            self.errors[self._order[segment]] = NumericalError(f"NaN or Inf came from {op}")


@dataclass(frozen=True)
class Runner:
    """The served model, compiled, with its cache."""

    program: Program
    cache: Cache
    vocab_size: int
    metrics: Metrics

    def launch_layers(self, step: Step) -> None:
        """On a GPU this returns at once, and they run while the step before it is delivered."""
        started = time.perf_counter()
        batch = step.pack(self.vocab_size)
        packed = time.perf_counter()
        self.metrics.record_stage("prepare", packed - started)
        for copy in step.copies_before:
            self.cache.copy(*copy)
        self.program.launch_layers(batch)
        step.seconds = time.perf_counter() - packed

    def sample(self, step: Step) -> None:
        """Start the rest, once its sequences' earlier tokens and their masks are known."""
        batch, started = step.constrained(), time.perf_counter()
        step.wait = self.program.launch(batch)
        for copy in step.copies_after:
            self.cache.copy(*copy)
        step.seconds += time.perf_counter() - started

    def launch(self, step: Step) -> None:
        self.launch_layers(step)
        self.sample(step)

    def finish(self, step: Step) -> None:
        started = time.perf_counter()
        result = step.wait()
        computed = time.perf_counter()
        step.seconds += computed - started
        step.unpack(result)
        self.metrics.record_stage("finish", time.perf_counter() - computed)
        self.metrics.record_step(step.size, step.seconds, result.graphed)


class _Readouts:
    """Collects the rows whose output is needed, and what to read from each."""

    def __init__(self, vocab_size: int) -> None:
        self.rows: list[int] = []
        self.records: list[tuple[float, ...]] = []  # in the order of READOUT's fields; none when pooling
        self.constrained: list[tuple[int, Sequence, int]] = []  # each readout, with its row's position
        self._adjustments: dict[int, Records] = {}
        self._masks: dict[int, Mask] = {}
        self._candidates: list[tuple[int, Ints]] = []
        self._vocab_size = vocab_size

    def add_prompt(self, readout: PromptReadout, rows: range, row_offset: int) -> slice:
        first = len(self.rows)
        if wanted := range(max(rows.start, readout.wanted.start), min(rows.stop, readout.wanted.stop)):
            records, candidates = readout.describe(wanted)
            self.records += records
            if candidates is not None:
                self._candidates.append((first, candidates))
            self.rows += range(wanted.start + row_offset, wanted.stop + row_offset)
        return slice(first, len(self.rows))

    def add_samples(self, seq: Sequence, rows: range, row_offset: int) -> slice:
        """One from the last token's row, and one from each draft token's."""
        first, seed, last = len(self.rows), seq.sampling.seed or 0, seq.length - 1
        for position in range(max(rows.start, last), rows.stop):
            key = random_key(seed, seq.choice, position + 1)
            if seq.adjuster or seq.grammar:
                self.constrained.append((len(self.rows), seq, position))
            if scored := seq.sampling.logprob_token_ids:
                self._candidates.append((len(self.rows), np.array([scored], np.int32)))
            self.records.append((key, SAMPLE, 1, *seq.sample_settings, 0, 0))
            self.rows.append(position + row_offset)
        return slice(first, len(self.rows))

    def table(self) -> Records:
        table = np.array(self.records, READOUT)
        np.minimum(table["top_k"], self._vocab_size, out=table["top_k"])
        return table

    def candidate_table(self) -> Ints:
        widest = max((ids.shape[1] for _, ids in self._candidates), default=0)
        table = np.zeros((len(self.records), widest), np.int32)
        for first, ids in self._candidates:
            table[first : first + len(ids), : ids.shape[1]] = ids
        return table

    def constrain(self, readout: int, seq: Sequence, draft_ids: list[int]) -> None:
        if seq.adjuster:
            self._adjustments[readout] = seq.adjuster.after(seq.output_ids, draft_ids)
            if seq.adjuster.mask is not None:
                self._masks[readout] = seq.adjuster.mask
        # Only a draft model may lack a mask, and the served model checks what it samples.
        if seq.grammar and (mask := seq.grammar.after(seq.output_ids, draft_ids)) is not None:
            self._masks[readout] = mask

    def with_constraints(self, batch: Batch) -> Batch:
        """A draft model's vocabulary may be padded to another size than the masks' and the adjustments'."""
        masks = np.zeros((len(self._masks), -(-self._vocab_size // 32)), np.uint32)
        for row, mask in zip(masks, self._masks.values(), strict=True):
            row[: len(mask)] = mask[: len(row)]
        adjustments = np.concatenate([np.zeros(0, ADJUSTMENT), *self._adjustments.values()])
        np.minimum(adjustments["token"], self._vocab_size - 1, out=adjustments["token"])
        counts = [len(self._adjustments.get(readout, ())) for readout in range(len(self.records))]
        batch.readouts["adjustments_end"] = ends = np.cumsum(counts)
        batch.readouts["adjustments_begin"] = ends - counts
        return replace(
            batch, adjustments=adjustments, masked_readouts=np.array([*self._masks], np.int32), masks=masks
        )
