import errno
import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from truestep import store as store_module
from truestep.store import Store

PAGE = 4096


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "cache", 100 * PAGE)


def read(store, key, fingerprint="f", mapped=False):
    buffers = store.get(key, fingerprint, mapped)
    return buffers and [buffer.tobytes() for buffer in buffers]


@pytest.mark.parametrize("mapped", [False, True])
def test_buffers_come_back_for_their_key_and_fingerprint_alone(store, mapped):
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4).T
    assert store.put("k", "f", [b"abc", b"", matrix])
    assert read(store, "k", mapped=mapped) == [b"abc", b"", matrix.tobytes()]
    assert store.contains("k", "f")
    assert read(store, "k", "other") is None
    assert not store.contains("other", "f")
    assert store.folder.stat().st_mode & 0o777 == 0o700
    assert store.path("k", "f").stat().st_mode & 0o777 == 0o600


def test_no_truncation_or_changed_byte_is_misread(store, caplog):
    store.put("k", "f", [b"abc", b"defg"])
    path = store.path("k", "f")
    good = path.read_bytes()
    for at in range(len(good)):
        path.write_bytes(good[:at])
        assert read(store, "k") is None
        assert not path.exists()
        path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        assert read(store, "k") in (None, [b"abc", b"defg"])  # the header ends in padding
    assert "will be made again" in caplog.text


def test_a_file_under_anothers_name_is_a_miss(store, caplog):
    store.put("a", "f", [b"a"])
    shutil.copy(store.path("a", "f"), store.path("b", "f"))
    os.mkfifo(store.path("c", "f"))
    store.path("d", "f").symlink_to(store.path("a", "f"))
    assert [read(store, key) for key in "abcd"] == [[b"a"], None, None, None]
    assert "made for something else" in caplog.text


def test_the_least_recently_used_go_and_foreign_files_stay(store):
    store.put("0", "f", [b""])
    foreign = [store.folder / "notes.txt", store.folder / "model.truestep"]
    for path in foreign:
        path.write_bytes(bytes(200 * PAGE))
        os.utime(path, (0, 0))
    for index in range(10):
        store.put(str(index), "f", [bytes(9 * PAGE)])
        os.utime(store.path(str(index), "f"), (index + 1, index + 1))
    assert read(store, "0")
    assert store.touch("1", "f")
    store.put("new", "f", [bytes(9 * PAGE)])
    assert [index for index in range(10) if not store.contains(str(index), "f")] == [2, 3]
    assert all(path.exists() for path in foreign)
    assert not store.put("huge", "f", [bytes(100 * PAGE)])
    assert store.contains("new", "f")


def test_the_folder_is_seldom_listed(store, monkeypatch):
    listings = []
    evict = Store._evict
    monkeypatch.setattr(Store, "_evict", lambda *args: listings.append(1) or evict(*args))
    for index in range(300):
        assert store.put(str(index), "f", [b"x"])
    assert len(listings) <= 21
    assert 90 <= len(list(store.folder.glob("*.truestep"))) <= 100


def test_a_full_disk_is_logged_once_and_leaves_nothing(store, monkeypatch, caplog):
    store.put("k", "f", [b"old"])

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(store_module.os, "pwrite", full)
    assert not store.put("k", "f", [b"new"])
    assert not store.put("other", "f", [b"new"])
    assert read(store, "k") == [b"old"]
    assert len(caplog.records) == 1
    assert list(store.folder.rglob("*.truestep")) == [store.path("k", "f")]


def test_a_folder_that_is_not_private_or_not_a_folder_is_not_used(store, tmp_path, monkeypatch, caplog):
    store.put("k", "f", [b"x"])
    store.folder.chmod(0o777)
    assert (read(store, "k"), store.contains("k", "f"), store.put("k", "f", [])) == (None, False, False)
    assert "others can write" in caplog.text
    store.folder.chmod(0o700)
    blocked = Store(store.path("k", "f") / "below", PAGE)
    assert (blocked.put("k", "f", []), blocked.get("k", "f")) == (False, None)
    monkeypatch.setattr(store_module.os, "geteuid", lambda: 12345)
    assert read(store, "k") is None
    assert "another user owns" in caplog.text


def test_a_killed_writers_file_is_removed_and_a_live_ones_is_not(store):
    with store.writer("live", "f") as writer:
        writer.append(b"live")
        leftover = store.folder / ".truestep-unfinished" / f"{'0' * 32}.truestep"
        leftover.write_bytes(b"half")
        assert Store(store.folder, store.max_bytes).put("k", "f", [b"x"])
        assert not leftover.exists()
    assert read(store, "live") == [b"live"]


def test_a_process_that_forks_during_a_write_leaves_the_folder_unlocked(store, monkeypatch):
    inherited, flock = [], fcntl.flock

    def lock_and_fork(file, operation):
        flock(file, operation)
        inherited.append(os.dup(file.fileno()))  # as a child has it

    monkeypatch.setattr(fcntl, "flock", lock_and_fork)
    assert store.put("k", "f", [b"x"])
    with (store.folder / ".truestep-usage").open() as ledger:
        flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
    for descriptor in inherited:
        os.close(descriptor)


def test_writers_at_once_keep_the_bound_and_every_file_whole(store, caplog):
    def work(worker):
        own = Store(store.folder, 10 * PAGE)
        for index in range(60):
            key = str(index % 15)
            assert own.put(key, "f", [key.encode(), bytes([worker]) * 1000])
            found = read(own, key)
            assert found is None or (found[0] == key.encode() and len(set(found[1])) == 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(list(store.folder.rglob("*.truestep"))) <= 10
    assert not caplog.records
