"""`truestep batch` against a scripted server."""

import asyncio
import fcntl
import itertools
import json
import runpy
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from aiohttp import web

from tests.offline.stand_in import echo, refusal
from truestep.tools.offline import batch
from truestep.tools.offline import lines as batch_lines
from truestep.tools.offline.lines import Ledger


def line(name, prompt="Hi", **body):
    return {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": {"prompt": prompt, **body}}


def names(count):
    return [f"{index:05}" for index in range(count)]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(batch, "FIRST_PAUSE", 0.001)


def test_a_bad_line_gets_an_error_row_and_the_rest_go_on(job, server, capsys):
    async def answer(request, body):
        return refusal(400, "too_long") if body["prompt"] == "long" else echo(body)

    server.answer = answer
    job.write(
        [
            *(line("a"), "", '{"custom_id": "b", ', "[]", line(None), line("c") | {"method": "GET"}),
            *(line("d") | {"url": "/update_weights_from_disk"}, line("e") | {"body": "Hi"}),
            *(line("f", stream=True), line("a", "again"), line("g", "long"), line("h"), line("h")),
            *('{"a":' * 100_000, '{"custom_id": "\\ud800"}'),
        ]
    )
    with job.input.open("ab") as file:
        file.write(json.dumps(line("é"), ensure_ascii=False).encode("cp1252"))
    assert job.run("--url", server.url) == 0
    assert job.answered() == ["a", "h"]
    assert job.errors() == [
        *((3, "invalid_json"), (4, "invalid_json"), (5, "invalid_custom_id"), (6, "invalid_method")),
        *((7, "invalid_url"), (8, "invalid_body"), (9, "invalid_body"), (10, "duplicate_custom_id")),
        *((11, "too_long"), (13, "duplicate_custom_id"), (14, "invalid_json"), (15, "invalid_json")),
        (16, "invalid_encoding"),
    ]
    assert sorted(filter(None, (row["custom_id"] for row in job.rows()))) == list("acdefgh")
    assert "15/15 lines (100%), 13 failed" in capsys.readouterr().err
    before = job.output.read_bytes()
    assert job.run("--url", server.url) == 0
    assert job.output.read_bytes() == before and len(server.bodies) == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_as_windows_saves_it_gives_the_clean_file_s_result(job, server, encoding):
    job.write([line("é", "🦩\u2028龘"), line("b")])
    job.run("--url", server.url, "--concurrency", 1)
    clean = job.output.read_bytes()
    job.output.unlink()
    job.input.write_bytes(job.input.read_text().rstrip().replace("\n", "\r\n \r\n").encode(encoding))
    job.run("--url", server.url, "--concurrency", 1)
    assert job.output.read_bytes() == clean and job.answered() == ["b", "é"]


def test_an_output_cut_at_any_byte_resumes_with_no_line_lost_or_doubled(job, server):
    job.write([line("a"), "bad", line("é")])
    job.run("--url", server.url, "--concurrency", 1)
    whole = job.output.read_bytes()
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut in {0, 1, 20, whole.index("é".encode()) + 1, *ends, *(end - 1 for end in ends)}:
        for hole in (b"", b"\0" * 50):
            job.output.write_bytes(whole[:cut] + hole)
            server.bodies.clear()
            assert job.run("--url", server.url, "--concurrency", 1) == 0
            assert job.output.read_bytes() == whole
            assert len(server.bodies) == sum(end - (not hole) > cut for end in ends[1:])


def test_killed_again_and_again_it_finishes(job, server):
    job.write(map(line, names(300)))
    command = [sys.executable, "-m", "truestep", *job.arguments("--url", server.url, "--concurrency", 8)]

    async def answer(request, body):
        if len(server.bodies) in (40, 170):
            process.kill()
        return echo(body)

    server.answer = answer
    for _ in range(2):
        process = subprocess.Popen(command)
        assert process.wait(120) == -9
    assert 0 < len(job.rows()) < 300
    assert job.run("--url", server.url) == 0
    assert job.answered() == names(300) and len(server.bodies) <= 300 + 2 * 8
    assert sorted(path.name for path in job.output.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_mended_moved_and_added_lines_run_and_their_old_errors_go(job, server):
    job.write([line("a"), "bad", "worse", line("a", "other"), line("b")])
    job.run("--url", server.url)
    job.write([line("b"), line("a"), line("c"), "worse", line("d", "other"), line("e")])
    assert job.run("--url", server.url) == 0
    assert (job.answered(), job.errors(), len(server.bodies)) == (list("abcde"), [(4, "invalid_json")], 5)


def test_a_batch_whose_every_line_failed_resumes_once_they_are_mended(job, server):
    job.write(["bad", line("b") | {"url": "/nowhere"}])
    job.run("--url", server.url)
    job.write(map(line, "ab"))
    assert job.run("--url", server.url) == 0
    assert (job.answered(), job.errors()) == (["a", "b"], [])


def test_an_input_saved_with_other_key_order_and_numbers_resumes(job, server):
    job.write([line("a", temperature=0.0, logit_bias={"9": 1.0, "1": 0.5})])
    job.run("--url", server.url)
    job.write(
        [json.dumps(line("a", temperature=0, logit_bias={"9": 1, "1": 0.5}), sort_keys=True), line("b")]
    )
    assert job.run("--url", server.url) == 0
    assert (job.answered(), len(server.bodies)) == (["a", "b"], 2)


@pytest.mark.parametrize(("start", "between", "end"), [("", "\n", ""), ("\ufeff", "\r\n", "\r\n")])
def test_an_output_saved_by_an_editor_resumes_whole(job, server, start, between, end):
    job.write(map(line, "ab"))
    job.run("--url", server.url)
    job.output.write_bytes((start + between.join(map(json.dumps, job.rows())) + end).encode())
    job.write(map(line, "abc"))
    assert job.run("--url", server.url) == 0
    assert (job.answered(), len(server.bodies)) == (["a", "b", "c"], 3)
    assert job.output.read_bytes().startswith(b"{") and b"\r" not in job.output.read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_a_full_disk_under_standard_error_stops_nothing(job, server):
    job.write([line("a")])
    job.run("--url", server.url)
    job.write([line("a"), line("b"), "bad"])
    with Path("/dev/full").open("wb") as full:
        command = [sys.executable, "-m", "truestep", *job.arguments("--url", server.url)]
        assert subprocess.run(command, stderr=full, timeout=120).returncode == 0
    assert job.answered() == ["a", "b"]


def test_ctrl_c_during_the_imports_is_quiet(monkeypatch):
    class Interrupted:
        __spec__ = None

        @property
        def main(self):
            raise KeyboardInterrupt

    monkeypatch.setitem(sys.modules, "truestep.tools.cli.main", Interrupted())
    with pytest.raises(SystemExit, match="130"):
        runpy.run_module("truestep", run_name="__main__")


def test_failed_lines_are_sent_again_on_request(job, server):
    async def answer(request, body):
        return refusal(500, "numerical_error") if len(server.bodies) == 1 else echo(body)

    server.answer = answer
    job.write(map(line, "ab"))
    job.run("--url", server.url)
    assert len(job.errors()) == 1
    assert job.run("--url", server.url, "--retry-errors") == 0
    assert (job.answered(), job.errors(), len(server.bodies)) == (["a", "b"], [], 3)


def test_another_s_output_is_refused_and_left_alone(job, server, capsys):
    def assert_refused(*flags):
        before = job.output.read_bytes()
        assert job.run("--url", server.url, *flags) == 1
        assert "belongs to another input or model" in capsys.readouterr().err
        assert job.output.read_bytes() == before

    job.write([line("a"), line("b")])
    job.run("--url", server.url, "--model", "m")
    assert_refused("--model", "other")
    job.write([line("a"), line("b", "another prompt")])
    assert_refused()
    error = b'{"id":"batch_req_0","error":{"line":1,"message":"x"}}\n'
    for content in (b"notes", b"notes\n", b'{"id": 1}\n', "notes\n".encode("utf-16"), error):
        job.output.write_bytes(content)
        assert_refused()


def test_a_batch_for_a_gateway_s_alias_resumes(job, server):
    async def answer(request, body):
        return echo(body | {"model": "m"})

    server.answer = answer
    for names, model in (("a", "other"), ("ab", "other"), ("abc", "m")):
        job.write(map(line, names))
        assert job.run("--url", server.url, "--model", model) == 0
    assert job.answered() == ["a", "b", "c"] and len(server.bodies) == 3


def test_two_runs_cannot_share_an_output(job, server, capsys):
    job.write([line("a")])
    with job.output.open("a") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert job.run("--url", server.url) == 1
    assert "another batch is writing" in capsys.readouterr().err


def test_overload_outages_and_lost_connections_are_retried(job, server):
    troubles = [refusal(429, "overloaded", **{"Retry-After": "0"}), refusal(503, "engine_stopped"), None]
    troubles += [web.Response(status=502, text="<h1>Bad gateway</h1>"), refusal(404, "model_not_found")]

    async def answer(request, body):
        if troubles and (trouble := troubles.pop()) is not None:
            return trouble
        if len(troubles) == 2:
            request.transport.close()
        return echo(body)

    server.answer = answer
    job.write([line("a", model="m")])
    assert job.run("--url", server.url) == 0
    assert (job.answered(), job.errors(), len(server.bodies)) == (["a"], [], 6)


@pytest.mark.parametrize("death", ["refuses", "hangs", "wants a key"])
def test_a_dead_server_leaves_the_remaining_lines_for_the_next_run(job, server, capsys, monkeypatch, death):
    async def answer(request, body):
        if len(server.bodies) <= 10:
            return echo(body)
        if death == "hangs":
            server.hung = True
            await asyncio.Event().wait()
        return refusal(503 if death == "refuses" else 401, "no")

    server.answer = answer
    job.write(map(line, names(100)))
    with monkeypatch.context() as patch:
        patch.setattr(batch, "SILENT_SECONDS", 1 if death == "hangs" else 120)
        assert job.run("--url", server.url, "--concurrency", 4, "--retry-seconds", 0) == 1
    assert ("--api-key" if death == "wants a key" else "run again to go on") in capsys.readouterr().err
    assert job.errors() == [] and len(job.rows()) <= 10 and len(server.bodies) < 30
    del server.answer
    server.hung = False
    assert job.run("--url", server.url) == 0
    assert job.answered() == names(100)


def test_a_line_that_cannot_be_served_now_holds_up_no_other(job, server):
    async def answer(request, body):
        return refusal(503, "encoder_unavailable") if body["prompt"] == "An image" else echo(body)

    server.answer = answer
    job.write([line("image", "An image"), *map(line, names(20))])
    assert job.run("--url", server.url, "--concurrency", 2, "--retry-seconds", 1) == 1
    assert (job.answered(), job.errors()) == (names(20), [])


def test_shared_prefixes_are_grouped_within_the_window(job, server, monkeypatch):
    monkeypatch.setattr(batch_lines, "WINDOW_LINES", 6)
    job.write(line(str(index), f"{'xyz'[index % 3]} asks {index}") for index in range(12))
    job.run("--url", server.url, "--concurrency", 1)
    assert "".join(body["prompt"][0] for body in server.bodies) == "xxyyzz" * 2


def test_reading_holds_a_window_of_lines_and_no_more(job, monkeypatch):
    monkeypatch.setattr(batch_lines, "WINDOW_LINES", 50)

    def peak(count):
        job.write(map(line, names(count)))
        tracemalloc.start()
        try:
            assert sum(1 for _ in batch_lines.grouped(Ledger(job.input, None).open_lines())) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) + 500_000 > peak(6000)  # the parser keeps up to 16,384 short strings


def test_an_input_that_changes_meanwhile_stops_the_run(job, server, monkeypatch, capsys):
    monkeypatch.setattr(batch_lines, "WINDOW_LINES", 1)
    lines = [line(name, "word " * 4000) for name in "abc"]

    async def answer(request, body):
        job.write(itertools.islice(lines, 2))
        return echo(body)

    server.answer = answer
    job.write(lines)
    assert job.run("--url", server.url, "--concurrency", 1) == 1
    assert "line 3" in capsys.readouterr().err and job.answered() == ["a", "b"]


def test_mistakes_are_one_line(job, server, capsys):
    job.write([line("a")])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        mistakes = {
            "or give --url": [],
            "--url takes": ["--url", "localhost:8000"],
            "--threads is for": ["--url", server.url, "--threads", 1],
            "serves m, other, not x": ["--url", server.url, "--model", "x"],
            "lists no models": ["--url", f"{server.url}/wrong"],
            "must not be the input": ["--url", server.url, "-o", job.input],
            "cannot write": ["--url", server.url, "-o", job.output / "x" / "y"],
            "not answering": ["--url", f"http://127.0.0.1:{closed.getsockname()[1]}", "--retry-seconds", 0],
        }
        for message, flags in mistakes.items():
            assert job.run(*flags) == 1
            assert message in capsys.readouterr().err.splitlines()[-1]
    assert job.rows() == []
