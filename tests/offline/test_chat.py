"""`truestep chat` against a scripted server."""

import asyncio
import base64
import io
import json
import os
import pty
import select
import signal
import subprocess
import sys
import threading

import pytest
from aiohttp import web
from PIL import Image

from tests.offline.stand_in import refusal
from truestep.tools.cli.main import main


async def stream(request, *deltas, done=True):
    reply = web.StreamResponse()
    await reply.prepare(request)
    for delta in deltas:
        await reply.write(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n".encode())
    if done:
        await reply.write(b"data: [DONE]\n\n")
    return reply


@pytest.fixture
def chat(server, monkeypatch):
    async def answer(request, body):
        return await stream(request, {"reasoning": "Hm."}, {"content": "Yes"}, {"content": "."})

    def run(typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return main(["chat", "--url", server.url, *flags])

    server.answer = answer
    return run


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_the_history_grows_until_it_is_cleared(chat, server, capsys):
    assert chat('One\n\n"""Two\n  lines"""\n/clear\n/etc is what?\n/exit\nNever', "--system", "Be brief") == 0
    assert list(map(contents, server.bodies)) == [
        ["Be brief", "One"],
        ["Be brief", "One", "Yes.", "Two\n  lines"],
        ["Be brief", "/etc is what?"],
    ]
    assert capsys.readouterr() == ("Yes.\n" * 3, "Hm.\n" * 3)


def test_the_model_is_picked_by_its_task(chat, server, capsys):
    server.listed = [{"id": "vectors", "task": "embed"}, {"id": "talker", "task": "generate"}]
    assert chat("Hi") == 0 and server.bodies[0]["model"] == "talker"
    del server.listed[1]
    assert chat("Hi") == 1 and len(server.bodies) == 1
    assert "no chat model up; it serves vectors (embed)" in capsys.readouterr().err


def test_another_model_can_be_chosen(chat, server, capsys):
    server.listed = [{"id": "a"}, {"id": "b", "takes_images": True}, {"id": "vectors", "task": "embed"}]
    assert chat("One\n/model b\n/model\nTwo\n/model vectors") == 1
    assert [body["model"] for body in server.bodies] == ["a", "b"] and len(server.bodies[1]["messages"]) == 3
    said = capsys.readouterr().err
    assert "  a\n* b (takes images)\n" in said and "vectors cannot chat: its task is embed" in said


def test_a_saved_script_may_have_a_bom_and_quote_a_command(chat, server):
    assert chat('\ufeff"""\n/exit is what?\n"""\n"""/clear"""') == 0
    assert contents(server.bodies[-1]) == ["/exit is what?", "Yes.", "/clear"]


def test_images_go_by_path_however_it_is_quoted(chat, server, tmp_path):
    Image.new("RGB", (4, 4)).save(path := tmp_path / "my photo.png")
    escaped = str(path).replace(" ", "\\ ")
    assert chat(f"/image {path}\n/image '{path}'\n/image {escaped} What's this?\nAnd?") == 0
    url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}] * 3
    assert contents(server.bodies[1]) == [[*parts, {"type": "text", "text": "What's this?"}], "Yes.", "And?"]


@pytest.mark.parametrize(
    "typed", ["/image", "/image /no/such.png", f"/image {__file__}", "/image 'a", "/imag", '"""Unclosed']
)
def test_a_script_stops_at_a_mistake(chat, server, capsys, typed):
    assert chat(f"{typed}\nHi") == 1
    assert capsys.readouterr().err.startswith("error: ") and server.bodies == []


def test_nothing_from_a_server_can_control_the_terminal(chat, server, capsys):
    hostile = "\x1b]0;title\x07\x1b[2J\x9b2J\r\x08"

    async def answer(request, body):
        if len(server.bodies) == 2:
            return refusal(400, hostile)
        return await stream(request, {"reasoning": hostile}, *({"content": x} for x in hostile + "\tok"))

    server.answer = answer
    assert chat("One\nTwo") == 1
    out, err = capsys.readouterr()
    assert out.endswith("\tok\n") and "title" in err
    assert (out + err).replace("\n", "").replace("\t", "").isprintable()


def test_a_reply_that_breaks_off_is_an_error(chat, server, capsys):
    async def answer(request, body):
        return await stream(request, {"content": "Half"}, done=False)

    server.answer = answer
    assert chat("Hi") == 1
    assert capsys.readouterr() == ("Half\n", "error: the reply broke off\n")


def test_on_a_terminal_ctrl_c_stops_a_reply_and_an_error_ends_nothing(server):
    hung_up = threading.Event()

    async def answer(request, body):
        if contents(body)[-1] == "Wrong":
            return refusal(400, "too_long")
        reply = await stream(request, {"content": f"Reply {len(server.bodies)}"}, done=len(server.bodies) > 1)
        if len(server.bodies) == 1:
            try:
                await asyncio.Event().wait()
            finally:
                hung_up.set()
        return reply

    def expect(*texts):
        nonlocal screen
        for text in texts:
            while text not in screen:
                assert select.select([ours], [], [], 120)[0], screen
                screen += os.read(ours, 4096)
            screen = screen.partition(text)[2]

    server.answer, screen = answer, b""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "truestep", "chat", "--url", server.url]
    # A shell starts a background job, as this test may be, with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    signal.signal(signal.SIGINT, previous)
    try:
        expect(b"Chatting with m", b"> ")
        os.write(ours, b"Hi\n")
        expect(b"Reply 1")
        process.send_signal(signal.SIGINT)
        expect(b"(stopped)", b"> ")
        assert hung_up.wait(60)
        os.write(ours, b"Wrong\n")
        expect(b"error: too_long", b"> ")
        os.write(ours, b"More\n")
        expect(b"Reply 3", b"> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    assert contents(server.bodies[-1]) == ["Hi", "Reply 1", "More"]
