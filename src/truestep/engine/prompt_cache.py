"""The prefix cache's copy on disk (`--prompt-cache-dir`).

Only the engine's thread touches the cache's memory, a few megabytes between two steps. Other threads do all
the work on files. What is read goes into the prefix cache, where the sequence then finds an ordinary hit.
"""

import logging
import threading
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from prometheus_client import Counter

from truestep.backends.formats import Bytes
from truestep.core.block_pool import Block
from truestep.core.cache import Hit
from truestep.core.engine import EngineCore
from truestep.core.groups import LEAST_STRIDE
from truestep.core.sequence import Sequence
from truestep.core.step import Step
from truestep.declarations import parse_size
from truestep.engine.loading import Loader
from truestep.engine.memory import cache_spec
from truestep.engine.prompt_files import SCORES, Part, PromptFiles, in_batches, settings_digest
from truestep.errors import EngineStoppedError
from truestep.scores import score_bytes
from truestep.store import Store

log = logging.getLogger("truestep")

BATCH_BYTES = 16 << 20  # the most that is copied between two steps, unless one slot is larger
FILE_BYTES = 4096  # what a file takes besides its content
LOOKUP_SECONDS = 0.002  # that a step waits to hear that the disk has nothing for a newcomer
READ_ATTEMPTS = 3  # a damaged file is removed, so the next attempt settles for a shorter prefix
MOST_QUEUED = 256  # prefixes that wait to be written; beyond that the oldest is dropped
WRITING_SHARE = 0.02  # of the steps' time, that writing may take while the engine is busy
MOST_CREDIT_SECONDS = 1.0  # of that share, that may be saved up
IDLE_SECONDS = 0.05  # without a step, after which writing goes at full speed
PREFIX_SHARE = 0.8  # of the folder's size, that one prefix may take; more would evict its own start


class PromptCache:
    """The scheduler's `Storage`."""

    def __init__(self, loader: Loader, core: EngineCore, image_processor: str | None) -> None:
        config = loader.config
        assert config.prompt_cache_dir
        self._loader, self._core = loader, core
        self._store = Store(config.prompt_cache_dir, parse_size(config.prompt_cache_size))
        self._settings = settings_digest(loader, image_processor)
        sizes = dict(enumerate(loader.backend.slot_bytes(cache_spec(config, loader.model.decoder))))
        sizes[SCORES] = config.block_size * score_bytes(config.limits.max_logprobs)
        sizes = {group: size + FILE_BYTES for group, size in sizes.items()}
        moved = core.metrics.prompt_cache_bytes
        self._reader = Reader(core, config.block_size, sizes, config.max_num_seqs, moved.labels("read"))
        self._writer = Writer(core, config.block_size, sizes, self._store.max_bytes, moved.labels("written"))

    def fetching(self, seq: Sequence, hit: Hit) -> bool:
        if seq not in self._reader.fetches:
            self._reader.start(seq, hit, self._files(seq))
        return self._reader.holds_back(seq, hit)

    def review(self, step: Step) -> None:
        self._writer.earn(step.seconds)
        for seq, rows in step.rows.items():  # a reply may take minutes, so its prompt is not kept waiting
            if rows.start < len(seq.prompt_ids) <= seq.computed and seq not in step.errors:
                self._writer.queue(seq, self._files(seq))

    def release(self, seq: Sequence) -> None:
        self._reader.fetches.pop(seq, None)
        if seq.computed >= min(len(seq.prompt_ids), seq.goal):  # before that, a NaN might not have shown yet
            self._writer.queue(seq, self._files(seq))

    def flush(self) -> None:
        """Wait until all that is queued has been written."""
        self._writer.flush()

    def reset(self) -> None:
        """Forget the served weights' prompts, on disk and in memory."""
        self._core.require_alive()
        with self._writer.disk_lock:
            self._store.clear(self._fingerprint())
            self._core.between_steps(self._forget_all).result()

    def close(self) -> None:
        """Before the engine closes: the writer needs its thread."""
        self._writer.close()
        self._reader.close()

    def _forget_all(self) -> None:
        self._reader.fetches.clear()
        self._core.forget_all()  # the writer skips blocks that are forgotten

    def _fingerprint(self) -> str:
        model = self._loader.model
        return f"prompts {self._settings} {model.digest} {model.tower_version}"

    def _files(self, seq: Sequence) -> PromptFiles:
        return PromptFiles(self._store, self._fingerprint(), seq)


@dataclass(eq=False)
class Fetch:
    seq: Sequence
    files: PromptFiles
    goal: int  # a hit that starts here leaves nothing to wait for
    looked_up: threading.Event = field(default_factory=threading.Event)


class Reader:
    """Looks up sequences that are about to start, each on a thread, and reads for one of them at a time."""

    def __init__(
        self, core: EngineCore, block_size: int, sizes: dict[int, int], threads: int, moved: Counter
    ) -> None:
        self.fetches: dict[Sequence, Fetch] = {}  # one that is taken out of here stops
        self._core, self._cache = core, core.scheduler.cache
        self._size, self._sizes, self._moved = block_size, sizes, moved
        self._threads = ThreadPoolExecutor(threads, "truestep-prompt-reader")
        self._turn = threading.Lock()  # so that a prefix that many share is read once

    def start(self, seq: Sequence, hit: Hit, files: PromptFiles) -> None:
        disk_keeps_up = all(other.looked_up.is_set() for other in self.fetches.values())
        most = min(seq.length - seq.length % self._size, seq.goal - 1)
        fetch = self.fetches[seq] = Fetch(seq, files, most)
        if hit.start < fetch.goal:
            try:
                self._threads.submit(self._run, fetch, hit)
            except RuntimeError:  # the engine or the interpreter is ending
                fetch.goal = 0
            if disk_keeps_up:
                fetch.looked_up.wait(LOOKUP_SECONDS)

    def holds_back(self, seq: Sequence, hit: Hit) -> bool:
        if hit.start < self.fetches[seq].goal:
            return True
        del self.fetches[seq]
        return False

    def close(self) -> None:
        self._threads.shutdown()

    def _run(self, fetch: Fetch, hit: Hit) -> None:
        settled = True
        try:
            fetch.goal = self._look_up(fetch, hit).start
            fetch.looked_up.set()
            if fetch.goal > hit.start:
                with self._turn:
                    settled = self._read(fetch)
        except EngineStoppedError:
            pass
        except Exception:
            log.exception("a prompt could not be read from the cache on disk")
        fetch.looked_up.set()
        self._core.post(partial(self._end, fetch, settled))

    def _end(self, fetch: Fetch, settled: bool) -> None:
        if settled:
            fetch.goal = 0
        elif self._is_wanted(fetch):
            del self.fetches[fetch.seq]  # it starts again once the scheduler has room for it

    def _look_up(self, fetch: Fetch, hit: Hit) -> Hit:
        """The hit that memory and disk give together. Blocks that are on disk alone have no slot."""
        seq, files = fetch.seq, fetch.files
        path = hit.path[: hit.matched // self._size]
        files.name_blocks(path)
        for index in range(len(path), seq.length // self._size):
            path.append(Block(-1, tokens=tuple(seq.keys(index * self._size, (index + 1) * self._size))))
            files.name_blocks(path, index)
            if not files.contains(path[index], 0):
                path.pop()
                break
        if scoring := files.scoring:
            known = sum(map(len, hit.scores))
            first_missing = seq.first_needed_row(known) + 1
            for index in range(first_missing // self._size, len(path)):
                scores = files.get_scores(path[index])
                first = max(first_missing - index * self._size, 0)
                if scores is None or not len(
                    scores.lookup(first, self._size, scoring.top_k, scoring.temperature)
                ):
                    break
                path[index] = Block(-1, scores=scores, digest=path[index].digest)
        return self._cache.hit_on(seq, path, len(path) * self._size, files.holds)

    def _read(self, fetch: Fetch) -> bool:
        """Returns False if the room that the sequence had has gone to others."""
        for _ in range(READ_ATTEMPTS):
            if not self._is_wanted(fetch):
                break
            hit = self._core.between_steps(partial(self._hit_if_room, fetch)).result()
            if hit is None:
                return False
            found = self._look_up(fetch, hit)
            if found.start <= hit.start or self._read_parts(fetch, hit, found):
                break
        return True

    def _read_parts(self, fetch: Fetch, hit: Hit, found: Hit) -> bool:
        """One batch is read while the engine's thread takes in the one before it."""
        runs = [[Part(index, 0) for index in range(hit.matched // self._size, len(found.path))]]
        for group in self._cache.groups:
            runs.append([Part(index, group.index) for index in group.needed_at(found.start)])
        intact, written = True, None
        for batch in (batch for run in runs for batch in in_batches(run, self._sizes, BATCH_BYTES)):
            # After a damaged file the rest are read all the same, so that all such are found and replaced.
            rows = [self._get(fetch, found.path[part.block], part.group) for part in batch]
            whole = [row for row in rows if row is not None]
            intact = intact and len(whole) == len(rows)
            if written and not written.result():
                return False
            if intact:
                written = self._core.between_steps(partial(self._write, fetch, batch[0], np.stack(whole)))
        if fetch.files.scoring:
            self._core.between_steps(partial(self._write_scores, fetch, found)).result()
        return (written is None or written.result()) and intact

    def _get(self, fetch: Fetch, block: Block, group: int) -> Bytes | None:
        data = fetch.files.get(block, group)
        if data is not None:
            self._moved.inc(len(data))
        return data

    def _is_wanted(self, fetch: Fetch) -> bool:
        """If so the sequence still waits, and the weights and the cache are those that it began with."""
        return self.fetches.get(fetch.seq) is fetch

    # These run on the engine's thread.

    def _hit_if_room(self, fetch: Fetch) -> Hit | None:
        if not self._is_wanted(fetch):
            return None
        hit = self._cache.match(fetch.seq)
        return hit if self._cache.fits(fetch.seq, hit) else None

    def _write(self, fetch: Fetch, first: Part, data: Bytes) -> bool:
        memory = self._core.runner.cache
        return self._is_wanted(fetch) and self._cache.write(fetch.seq, first.group, first.block, data, memory)

    def _write_scores(self, fetch: Fetch, found: Hit) -> None:
        if self._is_wanted(fetch):
            hit = self._cache.match(fetch.seq)
            for block, read in zip(hit.path[: hit.matched // self._size], found.path, strict=False):
                block.scores = read.scores or block.scores


@dataclass(frozen=True)
class Prefix:
    """A sequence's blocks, to be written. They are not pinned: those that are evicted first are left out."""

    files: PromptFiles
    path: list[Block]
    forks: set[int]  # positions that later prompts are likely to start from
    scored: range  # the blocks whose scores it has
    computed_from: int  # the first block that it did not find in a cache


class Writer:
    """A thread that writes what the disk lacks. While the engine is busy, it gets a share of its time."""

    def __init__(
        self, core: EngineCore, block_size: int, sizes: dict[int, int], folder_bytes: int, moved: Counter
    ) -> None:
        self.disk_lock = threading.Lock()  # held from copying a batch until its files are written
        self._core, self._cache = core, core.scheduler.cache
        self._size, self._sizes, self._moved = block_size, sizes, moved
        self._most_bytes = int(PREFIX_SHARE * folder_bytes)
        self._changed = threading.Condition()  # guards the next four
        self._queue: OrderedDict[int, Prefix] = OrderedDict()  # by the sequence's arrival
        self._writing = self._closed = False
        self._flushers = 0
        self._earned = self._last_step = 0.0  # only the engine's thread changes these
        self._spent = 0.0
        self._thread = threading.Thread(target=self._run, name="truestep-prompt-writer", daemon=True)
        self._thread.start()

    def earn(self, step_seconds: float) -> None:
        self._earned += WRITING_SHARE * step_seconds
        self._last_step = time.monotonic()

    def queue(self, seq: Sequence, files: PromptFiles) -> None:
        path, prompt = self._cache.whole_blocks(seq), len(seq.prompt_ids)
        forks = {prompt - 1, seq.computed}.union(*(group.forks[seq] for group in self._cache.groups))
        scored = range(0)
        if files.scoring:
            scored = range(files.scoring.start // self._size, min(-(-prompt // self._size), len(path)))
        prefix = Prefix(files, path, forks, scored, (seq.cached_tokens or 0) // self._size)
        with self._changed:
            if path and not self._closed:
                self._queue[seq.arrival] = prefix
                if len(self._queue) > MOST_QUEUED:
                    self._queue.popitem(last=False)
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._flushers += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._queue and not self._writing)
            self._flushers -= 1

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def _run(self) -> None:
        while prefix := self._take():
            try:
                self._write(prefix)
            except EngineStoppedError:
                pass
            except Exception:
                log.exception("a prompt could not be written to the cache on disk")

    def _take(self) -> Prefix | None:
        with self._changed:
            self._writing = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._queue or self._closed)
            self._wait_for_credit()
            self._writing = bool(self._queue)
            return self._queue.popitem(last=False)[1] if self._queue else None

    def _wait_for_credit(self) -> None:
        """Charges this thread's CPU time, which it takes from the compute threads."""
        with self._changed:
            while self._spent + time.thread_time() > self._earned and not self._closed and not self._flushers:
                if not self._core.scheduler.busy and time.monotonic() - self._last_step > IDLE_SECONDS:
                    self._spent = self._earned - time.thread_time()
                    break
                self._changed.wait(IDLE_SECONDS)
            self._spent = max(self._spent, self._earned - time.thread_time() - MOST_CREDIT_SECONDS)

    def _write(self, prefix: Prefix) -> None:
        files, path = prefix.files, prefix.path
        files.name_blocks(path)
        parts = in_batches(self._parts(prefix), self._sizes, self._most_bytes)[0]
        absent = files.touch(path, parts)
        absent |= {part for part in parts if part.group == SCORES and part.block >= prefix.computed_from}
        for batch in in_batches(sorted(absent), self._sizes, BATCH_BYTES):
            self._wait_for_credit()
            if not self._write_batch(prefix, batch):
                break
        if absent:
            files.touch(path, parts)

    def _parts(self, prefix: Prefix) -> list[Part]:
        """In the order of their blocks, so that any first so many are of use."""
        path, length = prefix.path, len(prefix.path) * self._size
        parts = {Part(index, 0) for index in range(len(path))}
        parts |= {Part(index, SCORES) for index in prefix.scored}
        # Windows and states are large. Besides the forks, keep them ever more sparsely towards the start.
        positions, stride = {min(fork, length) for fork in prefix.forks}, LEAST_STRIDE
        while stride <= length:
            positions |= {length - length % stride, length - length % stride - stride}
            stride *= 2
        for position in positions if self._cache.groups else ():
            start = self._cache.resumable(path, max(position - position % self._size, 0), prefix.files.holds)
            for group in self._cache.groups:
                parts |= {Part(index, group.index) for index in group.needed_at(start)}
        return sorted(parts)

    def _write_batch(self, prefix: Prefix, batch: list[Part]) -> bool:
        """Whether it is worth going on."""
        with self.disk_lock:
            contents = self._core.between_steps(partial(self._copy, prefix, batch)).result()
            for part in batch:
                if part in contents:
                    if not prefix.files.put(prefix.path[part.block], part.group, contents[part]):
                        return False
                    self._moved.inc(len(contents[part]))
                elif part.group == 0:  # evicted, and so is all after it
                    return False
        return True

    def _copy(self, prefix: Prefix, batch: list[Part]) -> dict[Part, Bytes | bytes]:
        """On the engine's thread, while the writer's waits."""
        started = time.perf_counter()
        contents: dict[Part, Bytes | bytes] = {}
        batch = [part for part in batch if prefix.path[part.block].parent]  # none, if the model now sleeps
        for group in {part.group for part in batch}:
            parts = {prefix.path[part.block]: part for part in batch if part.group == group}
            if group == SCORES:
                packed = {part: prefix.files.pack_scores(block) for block, part in parts.items()}
                contents |= {part: data for part, data in packed.items() if data}
            else:
                found = self._cache.read(group, list(parts), self._core.runner.cache)
                contents |= {parts[block]: data for block, data in found.items()}
        self._spent += time.perf_counter() - started
        return contents
