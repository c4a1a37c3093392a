"""What a gateway keeps on its disk: the order of its updates, and streamed weights to send again."""

import asyncio
import fcntl
import hashlib
import os
import tempfile
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import IO, Self

from pydantic import TypeAdapter, ValidationError
from starlette.exceptions import HTTPException

from truestep.errors import ConfigError
from truestep.fleet.order import OrderState, UpdateOrder

_HEADING = b"truestep updates 1"
_STATE = TypeAdapter(OrderState)
_PIECE_BYTES = 4 << 20


class JournalError(HTTPException):
    """The gateway's disk has failed it."""


class Spool:
    """Streamed weights. Its file stays open, so a reader is safe from the update that replaces it."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self._file = file

    def __del__(self) -> None:
        self._file.close()

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    async def fill(self, pieces: AsyncIterable[bytes], durable: bool) -> None:
        pending = bytearray()
        async for piece in pieces:
            pending += piece
            if len(pending) >= _PIECE_BYTES:
                await asyncio.to_thread(self._write, pending, False)
                pending = bytearray()
        await asyncio.to_thread(self._write, pending, durable)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        offset = 0
        while piece := await asyncio.to_thread(self._read, offset):
            offset += len(piece)
            yield piece

    def _read(self, offset: int) -> bytes:
        return os.pread(self._file.fileno(), _PIECE_BYTES, offset)

    def _write(self, data: bytearray, durable: bool) -> None:
        with _explained("keep the weights"):
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
            if durable:
                os.fsync(self._file.fileno())


class Journal:
    """Without a folder, the order is in memory only, and weights are in temporary files that have no name."""

    def __init__(self, folder: str | None = None) -> None:
        self.order = UpdateOrder()
        self.restored = False  # it holds all that this gateway acknowledged before it restarted
        self.spools: dict[str, Spool] = {}
        self._folder = None if folder is None else Path(folder)
        self._receiving: set[str] = set()
        self._saving = asyncio.Lock()
        self._saved = self._tried = 0
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        if self._folder:
            try:
                self._open(self._folder)
            except BaseException:
                self._lock.close()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        self.spools.clear()
        self._lock.close()

    @property
    def is_due(self) -> bool:
        """Whether the order has changed since the last try at saving it."""
        return self.order.changes != self._tried

    @asynccontextmanager
    async def spooled(self, pieces: AsyncIterable[bytes]) -> AsyncIterator[str]:
        """Gives the spool's name. On leaving, it is deleted unless an update in the order has that name."""
        name = f"{uuid.uuid4().hex}.safetensors"
        with _explained("keep the weights"):
            file = self._new_file(name)
        self.spools[name] = Spool(name, file)
        self._receiving.add(name)
        try:
            await self.spools[name].fill(pieces, durable=self._folder is not None)
            yield name
        finally:
            self._receiving.remove(name)
            if all(update.spool != name for update in self.order.state.updates):
                self._delete(name)

    async def save(self) -> None:
        """Returns once the order as it is now would survive a power cut."""
        async with self._saving:
            if (changes := self.order.changes) == self._saved:
                return
            self._tried = changes
            kept = {update.spool for update in self.order.state.updates}
            unused = self.spools.keys() - kept - self._receiving
            await self._write(self.order.state)
            self._saved = changes
            for name in unused:
                self._delete(name)

    async def _write(self, state: OrderState) -> None:
        if self._folder:
            await asyncio.to_thread(_replace, self._folder / "updates", _sealed(_STATE.dump_json(state)))

    def _new_file(self, name: str) -> IO[bytes]:
        return (self._folder / name).open("w+b", 0) if self._folder else tempfile.TemporaryFile(buffering=0)

    def _delete(self, name: str) -> None:
        self.spools.pop(name, None)
        if self._folder:
            with _explained("delete old weights"):
                (self._folder / name).unlink(missing_ok=True)

    def _open(self, folder: Path) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(self._lock.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (folder / "updates").exists():
                self.order, self.restored = UpdateOrder(_read(folder / "updates")), True
            kept = {update.spool for update in self.order.state.updates}
            for path in folder.glob("[0-9a-f]" * 32 + ".safetensors"):
                if path.name in kept:
                    self.spools[path.name] = Spool(path.name, path.open("rb", 0))
                else:
                    path.unlink()  # an upload that a kill cut short
        except BlockingIOError:
            raise ConfigError(f"another gateway is using --state-dir {folder}") from None
        except OSError as error:
            raise ConfigError(f"cannot use --state-dir {folder}: {error.strerror}") from None
        state = self.order.state
        state.updates = [update for update in state.updates if update.spool in (None, *self.spools)]


def _sealed(content: bytes) -> bytes:
    return b"\n".join([_HEADING, hashlib.sha256(content).hexdigest().encode(), content])


def _read(path: Path) -> OrderState:
    """Unlike a cache, a damaged one is not ignored: the fleet could then go back."""
    whole = path.read_bytes()
    content = whole.rpartition(b"\n")[2]
    try:
        if whole == _sealed(content):
            return _STATE.validate_json(content)
    except ValidationError:
        pass
    raise ConfigError(f"{path} is damaged, or of a later release: remove it, then send the last update again")


def _replace(path: Path, content: bytes) -> None:
    with _explained("record the update"):
        with path.with_suffix(".new").open("wb") as draft:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
        path.with_suffix(".new").replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def _explained(task: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JournalError(
            503, f"the gateway cannot {task} on its disk: {error.strerror} (--state-dir)"
        ) from None
