"""The real scheduler and runner on a fake back end, whose cache holds a hash of the prefix that wrote it."""

from collections import Counter
from itertools import accumulate

import numpy as np

from truestep.backends.batch import SAMPLE, StepResult, pending_token
from truestep.backends.cache import CacheSpec, Full, State, Window
from truestep.core.cache import CacheManager
from truestep.core.groups import WindowGroup
from truestep.core.scheduler import Scheduler
from truestep.core.sequence import Sequence
from truestep.core.step import Runner, random_key
from truestep.engine.readouts import Pooler, PromptScores
from truestep.metrics import Metrics
from truestep.request import SamplingParams
from truestep.scores import Scores

SIZE = 4  # small blocks and few kinds of token make boundaries and shared prefixes common
KINDS = 3
NAN, UNWRITTEN = -1, -2  # a hash is never negative
METRICS = Metrics()
LAYERS = ("a layer",)


def states(seq: Sequence, tokens: list[int]) -> list[int]:
    """What each token's place in the cache should hold."""
    return list(accumulate(tokens, lambda *pair: abs(hash(pair)), initial=int(seq.namespace[0])))[1:]


def sample(state: int, key: int) -> int:
    return hash((state, key)) % KINDS


def score(state: int, target: int, temperature: float, scores: Scores, row: int) -> None:
    value = hash((state, float(temperature))) % 10**6
    scores.token_ids[row], scores.token_logprobs[row] = target, value + target
    scores.top_ids[row], scores.candidate_logprobs[row] = value + np.arange(scores.top_ids.shape[1]), value


def hidden(rows: list[int]) -> np.ndarray:
    return np.array(
        [[np.nan if s == NAN else s % 1009 / 7, s % 10**9 / 3] for s in rows], np.float32
    ).reshape(-1, 2)


def continuation(seq: Sequence, count: int) -> list[int]:
    """The first tokens of the sequence's reply, if it ran alone with no cache."""
    tokens = list(seq.prompt_ids)
    for _ in range(count):
        tokens.append(sample(states(seq, tokens)[-1], random_key(seq.sampling.seed, seq.choice, len(tokens))))
    return tokens[len(seq.prompt_ids) :]


def sequence(
    prompt, max_tokens=1, seed=0, namespace="0", scoring=None, pooling=None, sampling=None, **fields
):
    prompt = list(prompt)
    readout = PromptScores(scoring, prompt) if scoring else pooling and Pooler(pooling, len(prompt))
    sampling = SamplingParams(max_tokens=max_tokens, seed=seed, **sampling or {})
    return Sequence(prompt_ids=prompt, sampling=sampling, namespace=(namespace,), readout=readout, **fields)


def check_integrity(cache: CacheManager):
    """Every slot is empty, idle, or held by exactly the running sequences."""
    pool, holders = cache.pool, Counter(block for entry in cache._entries.values() for block in entry.blocks)
    blocks = [*pool._idle, *holders]
    assert sorted([*pool._empty, *(block.slot for block in blocks)]) == list(
        range(pool.capacity - pool.untouched)
    )
    assert all(block.users == holders[block] for block in blocks)
    assert all(block.parent and block in block.parent.children for block in pool._idle)
    assert all(
        list(entry.table) == [block.slot for block in entry.blocks] for entry in cache._entries.values()
    )
    for slots in (group.slots for group in cache.groups):
        assert sorted([*slots._empty, *slots._idle, *slots.users]) == list(
            range(slots.capacity - slots.untouched)
        )
        assert cache._entries or slots.available == slots.capacity


class Memory:
    """A `Cache`."""

    def __init__(self, spec, capacities):
        widths = [1 if isinstance(group, State) else SIZE for group in spec.groups]
        self.groups = [np.full(shape, UNWRITTEN) for shape in zip(capacities, widths, strict=True)]

    def copy(self, group, source, destination):
        self.groups[group][destination] = self.groups[group][source]

    def read(self, group, slots):
        return self.groups[group][slots]

    def write(self, group, slots, rows):
        self.groups[group][slots] = rows


class Simulation:
    """`window` and `slots` add those cache groups. With `whole_prompts`, the model keeps no cache."""

    def __init__(
        self,
        blocks=64,
        max_sequences=8,
        max_tokens=16,
        prefix_caching=True,
        *,
        window=0,
        spare_window_slots=0,
        slots=0,
        stride=16,
        overlaps=False,
        whole_prompts=False,
    ):
        groups, capacities = [Full(() if whole_prompts else LAYERS)], [blocks]
        if window:
            groups.append(Window(LAYERS, window))
            capacities.append(WindowGroup.most_slots(window, max_tokens, SIZE) + spare_window_slots)
        if slots:
            groups.append(State(LAYERS))
            capacities.append(slots)
        self.spec = CacheSpec(groups, SIZE, np.dtype(np.float32))
        self.cache = CacheManager(self.spec, capacities, max_tokens, prefix_caching)
        if slots and prefix_caching:
            self.cache.groups[-1]._stride = stride
        self.scheduler = Scheduler(self.cache, max_sequences, max_tokens)
        self.memory = Memory(self.spec, capacities)
        self.runner = Runner(self, self.memory, 10**6, METRICS)
        self.max_sequences, self.max_tokens, self.overlaps = max_sequences, max_tokens, overlaps
        self.live, self.paused, self.finished, self.failed = [], [], [], []
        self.rows = self.steps_ahead = 0
        self.speculation = None
        self._fed, self._poolings, self._last_sampled, self._glitch = {}, {}, [], False

    def add(self, prompt, max_tokens=1, **fields) -> Sequence:
        seq = sequence(prompt, max_tokens, **fields)
        self._poolings[seq] = fields.get("pooling")
        self.scheduler.add(seq)
        self.live.append(seq)
        return seq

    def remove(self, *sequences):
        self.scheduler.remove(sequences)
        for seq in sequences if self.speculation else ():
            self.speculation.release(seq)
        self.live = [seq for seq in self.live if seq not in sequences]

    def pause(self, *sequences):
        self.remove(*sequences)
        self.paused += sequences

    def resume(self):
        for seq in self.paused:
            self.scheduler.add(seq)
        self.live, self.paused = self.live + self.paused, []

    def propose(self, seq, draft_ids):
        seq.draft_ids = draft_ids if draft_ids and self.cache.mark(seq) else []

    def step(self, paced_tokens=1000, glitch=False) -> dict[Sequence, int]:
        """With `glitch`, the first sequence writes NaN, as it would not if it were computed again."""
        self.scheduler.paced_tokens, self._glitch, in_flight = paced_tokens, glitch, self.scheduler.in_flight
        previous, shares = in_flight[0] if in_flight else None, {}
        proposed = not (self.overlaps and self.speculation) or self.speculation.propose()
        if launched := proposed and self.scheduler.schedule():
            self.steps_ahead += len(in_flight) - 1
            self.runner.launch_layers(launched)
        assert in_flight, "nothing can run"
        if previous:
            shares = self._land(previous)
        if launched:
            self.runner.sample(launched)
            if not self.overlaps:
                shares = self._land(launched)
        self.check()
        return shares

    def drain(self):
        self.resume()
        for _ in range(5000):
            if not self.scheduler.busy:
                return
            self.step()
        raise AssertionError("the scheduler has stalled")

    def check(self):
        check_integrity(self.cache)
        running, waiting = self.scheduler.running, self.scheduler.waiting
        assert sorted(running + waiting) == sorted(self.live) and set(running) == set(self.cache._entries)
        assert (
            running == sorted(running) and waiting == sorted(waiting) and len(running) <= self.max_sequences
        )

    def launch_layers(self, batch):
        """As a `Program`. A device does all of one step before the next."""
        sequences, segments = list(self.scheduler.in_flight[-1].rows), batch.segments.tolist()
        assert len(batch.token_ids) <= self.max_tokens or (not self.spec.keeps_context and len(segments) == 1)
        self.rows += len(batch.token_ids)
        tokens = [t if t >= 0 else self._last_sampled[pending_token(t)] for t in batch.token_ids.tolist()]
        truths, outputs = [], []
        for index, (seq, (row, rows, position, table)) in enumerate(zip(sequences, segments, strict=True)):
            before = (
                self._fed.get(seq, [])[:position] if position >= seq.length else []
            )  # not all are known yet
            self._fed[seq] = before + seq.tokens(len(before), position) + tokens[row : row + rows]
            truths.append(states(seq, self._fed[seq]))
            self._write(seq, batch, index, truths[-1], position, table, self._glitch and not index)
        for index, (_, rows, position, table) in enumerate(segments):
            outputs += [
                self._read(batch, index, truths[index][: position + i + 1], table) for i in range(rows)
            ]
        self._wanted = [outputs[row] for row in batch.readout_rows]

    def launch(self, batch):
        result = self._read_out(batch, self._wanted)
        self._last_sampled = result.scores.token_ids.tolist()
        return lambda: result

    def _write(self, seq, batch, index, truth, start, table, glitch):
        assert self.spec.keeps_context or (start, len(truth)) == (0, seq.length)
        for group, (kind, memory) in enumerate(zip(self.spec.groups, self.memory.groups, strict=True)):
            if isinstance(kind, State):
                held = memory[batch.state_slots[index], 0] if start else None
                assert not start or held in (truth[start - 1], NAN), "a wrong state"
                memory[batch.state_slots[index]] = NAN if glitch or held == NAN else truth[-1]
                continue
            for position in range(start, len(truth)):
                place, offset = divmod(position, SIZE)
                block = self.cache._entries[seq].blocks[place]
                assert block.users == 1, "a write to a shared block"
                assert block.parent is None or offset >= len(block.tokens), "a write over published tokens"
                memory[batch.blocks[group, table + place], offset] = NAN if glitch else truth[position]

    def _read(self, batch, index, truth, table):
        """The output of the last of these tokens."""
        poisoned = False
        for group, (kind, memory) in enumerate(zip(self.spec.groups, self.memory.groups, strict=True)):
            if isinstance(kind, State):
                poisoned |= memory[batch.state_slots[index], 0] == NAN
                continue
            first = max(len(truth) - kind.size, 0) if isinstance(kind, Window) else 0
            places, offsets = np.divmod(np.arange(first, len(truth)), SIZE)
            held = memory[batch.blocks[group, table + places], offsets]
            assert ((held == truth[first:]) | (held == NAN)).all(), "a wrong hit"
            poisoned |= NAN in held
        return NAN if poisoned else truth[-1]

    def _read_out(self, batch, wanted):
        if len(batch.readouts) != len(wanted):  # an embedding model has no head
            return StepResult(scores=Scores.zeros(0), finite=np.ones(0, bool), hidden=hidden(wanted))
        scores = Scores.zeros(
            len(wanted), batch.readouts["top_logprobs"].max(initial=0), batch.candidates.shape[1]
        )
        for row, (state, readout) in enumerate(zip(wanted, batch.readouts, strict=True)):
            if readout["target"] == SAMPLE:
                scores.token_ids[row] = sample(state, int(readout["key"]))
            else:
                score(state, int(readout["target"]), readout["score_temperature"], scores, row)
        return StepResult(scores=scores, finite=np.array(wanted) != NAN)

    def _land(self, step) -> dict[Sequence, int]:
        self.runner.finish(step)
        if self.speculation:
            self.speculation.review(step)
        gained = self.scheduler.update(step)
        for seq in step.rows:
            if seq in step.errors:
                assert "NaN" in str(step.errors[seq]), repr(step.errors[seq])
                self.failed.append(seq)
                self.remove(seq)
            elif (
                len(seq.output_ids) >= seq.sampling.max_tokens if seq.generates else seq.computed == seq.goal
            ) or seq.stop_ids.intersection(gained[seq][:1]):
                self._finish(seq)
        return {seq: len(rows) for seq, rows in step.rows.items()}

    def _finish(self, seq: Sequence):
        assert seq.output_ids == continuation(seq, len(seq.output_ids))
        truth = states(seq, seq.prompt_ids)
        if isinstance(seq.readout, PromptScores):
            alone = PromptScores(seq.readout.scoring, seq.prompt_ids)
            for row, position in enumerate(alone.wanted):
                score(
                    truth[position],
                    seq.prompt_ids[position + 1],
                    alone.scoring.temperature,
                    alone.scores,
                    row,
                )
            assert seq.readout.scores == alone.scores
        elif seq.readout:
            alone = Pooler(self._poolings[seq], len(truth))
            alone.fold(hidden(truth)[alone.wanted])
            assert alone.pooled is not None and np.array_equal(seq.readout.pooled, alone.pooled)
        self.finished.append(seq)
        self.remove(seq)
