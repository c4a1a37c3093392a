"""Drafts with the checkpoint's own draft layer, which follows the served model through every step.

Its keys and values are one more layer of the served model's cache, so prefix hits and preemption cover them.
The entry at a position comes from the hidden state there and the token at the next position.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from truestep.backends.batch import Batch, StepResult
from truestep.backends.cache import Cache
from truestep.backends.protocol import Backend, Program
from truestep.core.block_pool import shared_length
from truestep.core.cache import CacheManager
from truestep.core.sequence import Sequence
from truestep.core.step import Step
from truestep.engine.speculation.draft_model import UNSEEN, Draft, InPlaceDrafter, samples_of
from truestep.engine.speculation.ngram import NgramDrafter
from truestep.engine.speculation.policy import StepCosts
from truestep.models.draft_layer import DraftingDecoder
from truestep.scores import Floats, Ints

# A first guess, between a smaller model's rates and the copy's. Each sequence learns its own.
LAYER_PRIOR: dict[float, float] = {UNSEEN: 0.75, 0: 0.4, 0.2: 0.55, 0.4: 0.7, 0.6: 0.85, 0.8: 0.95}


@dataclass(frozen=True, kw_only=True)
class ResultWithStates(StepResult):
    batch: Batch
    states: Floats  # the last hidden state of each of the batch's rows


class DraftingProgram(Program):
    """The served model, cut in two before its head so that hidden states come out; and its draft layer."""

    def __init__(self, backend: Backend, decoder: DraftingDecoder, cache: Cache) -> None:
        self._cache, self._vocab_size = cache, decoder.vocab_size
        self._body = backend.compile(decoder.forward, None, cache)
        self._head = backend.compile(lambda ops: ops.inputs(decoder.hidden_size), decoder.head, cache)
        self._table = backend.compile(lambda ops: ops.embed(decoder.table), None, cache)
        self._layer = backend.compile(decoder.draft_layer.forward, None, cache)

    def run(self, batch: Batch) -> StepResult:
        rows = without_head(batch, all_rows(batch))
        body = self._body.run(replace(rows, embedded_rows=batch.embedded_rows, embeddings=batch.embeddings))
        assert body.hidden is not None
        head = self._head.run(with_inputs(batch, body.hidden))
        return ResultWithStates(
            scores=head.scores,
            finite=head.finite,
            anomalies=head.anomalies | body.anomalies,
            batch=batch,
            states=body.hidden,
        )

    def warm_up(self, rows: int, adapters: bool) -> None:
        for program in (self._body, self._head, self._table, self._layer):
            program.warm_up(rows, adapters)

    def read(self, result: ResultWithStates, next_ids: list[int]) -> None:
        """Fill the draft layer's cache for a step's rows. No row's output is wanted, so its MLP is spared."""
        batch = replace(result.batch, token_ids=np.array(next_ids, np.int32))
        self._run_layer(without_head(batch, np.zeros(0, np.int32)), result.states)

    def draft(self, step: Step, states: Floats) -> Floats:
        """Sample after each row's token, given the state before that token. Returns the next states."""
        started = time.perf_counter()
        step.pack(self._vocab_size)
        batch = step.constrained()
        for copy in step.copies_before:
            self._cache.copy(*copy)
        segments = batch.segments.copy()
        segments["position"] -= 1
        earlier = replace(batch, segments=segments, rope_positions=batch.rope_positions - 1)
        states = self._run_layer(without_head(earlier, all_rows(batch)), states)
        step.unpack(self._head.run(with_inputs(batch, states)))
        step.seconds = time.perf_counter() - started
        return states

    def _run_layer(self, batch: Batch, states: Floats) -> Floats:
        inputs = np.hstack([_hidden(self._table, batch), states])
        return _hidden(self._layer, with_inputs(batch, inputs))


def _hidden(program: Program, batch: Batch) -> Floats:
    hidden = program.run(batch).hidden
    assert hidden is not None
    return hidden


def all_rows(batch: Batch) -> Ints:
    return np.arange(len(batch.token_ids), dtype=np.int32)


def with_inputs(batch: Batch, inputs: Floats) -> Batch:
    return replace(batch, embedded_rows=all_rows(batch), embeddings=inputs)


def without_head(batch: Batch, readout_rows: Ints) -> Batch:
    """The same rows, with nothing to sample or score, and no images."""
    return Batch(
        token_ids=batch.token_ids,
        rope_positions=batch.rope_positions,
        adapter_slots=batch.adapter_slots,
        segments=batch.segments,
        blocks=batch.blocks,
        state_slots=batch.state_slots,
        readout_rows=readout_rows,
    )


class LayerDrafter(InPlaceDrafter):
    """The first draft token follows from the served model's hidden state, later ones from the layer's own.

    The layer touches no recurrent state, so there is none to mark or rewind while it drafts.
    """

    prior, memory = LAYER_PRIOR, 20

    def __init__(
        self,
        costs: StepCosts,
        program: Callable[[], DraftingProgram],
        prepare_masks: Callable[[Iterable[Sequence]], None],
        cache: CacheManager,
        ngrams: NgramDrafter,
        size: float,
    ) -> None:
        """`program` gives the one in use, which a weight update replaces."""
        super().__init__(costs, cache, ngrams, size)
        self._program, self._prepare_masks = program, prepare_masks
        self._served_states: dict[Sequence, Floats] = {}  # that each one's last token was sampled from
        self._own_states: dict[Sequence, Floats] = {}  # likewise, for its last draft token

    def read(self, step: Step) -> None:
        result = step.result
        assert isinstance(result, ResultWithStates)
        next_ids: list[int] = []
        for seq, rows in step.rows.items():
            end = len(next_ids) + len(rows)
            next_ids += seq.tokens(rows.start + 1, min(rows.stop + 1, seq.length))
            if seq in step.samples and seq not in step.errors:
                sampled = step.token_ids[step.samples[seq]]
                last_kept = min(shared_length(sampled, seq.draft_ids), len(sampled) - 1)
                self._served_states[seq] = result.states[len(next_ids) + last_kept].copy()
                next_ids += sampled
            next_ids += [0] * (end - len(next_ids))  # no token follows a failed row, or a lone prompt token
        self._program().read(result, next_ids)

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        self._served_states.pop(seq, None)
        self._own_states.pop(seq, None)

    def _can_start(self, seq: Sequence) -> bool:
        return seq in self._served_states  # a resumed reply has none before its first step

    def _step(self, drafts: list[Draft]) -> float:
        going = []
        for draft in sorted(drafts, key=lambda draft: draft.seq.adapter_slot):  # as the scheduler orders rows
            draft.seq.draft_ids = draft.token_ids.copy()
            if self._cache.reserve(draft.seq):
                going.append(draft)
            else:
                draft.budget = 0
        if not going:
            return 0
        rows = {draft.seq: range(draft.seq.goal - 1, draft.seq.goal) for draft in going}
        states = [(self._own_states if seq.draft_ids else self._served_states)[seq] for seq in rows]
        self._prepare_masks(rows)
        step = Step(rows, self._cache, snapshots=False)
        self._own_states.update(zip(rows, self._program().draft(step, np.stack(states)), strict=True))
        self._price.observe(step.size, step.seconds)
        for draft in going:
            self._advance(draft, step)
        return self._price(len(going))

    def _advance(self, draft: Draft, step: Step) -> None:
        if draft.seq in step.errors:
            draft.failed, draft.budget = True, 0
            return
        ((token, logprob),) = samples_of(step, draft.seq)
        if token in draft.seq.stop_ids:
            draft.budget = 0
        else:
            draft.add(token, logprob)
