"""Replicas that compute nothing, for fleet.py: python benchmarks/stand_ins.py COUNT

They send what truestep does, with as little work as Python allows, since they share the gateway's machine.
A request's `interval` is the seconds between its tokens. Streams wait after their first token until
`together` of them are open, so that they overlap however long opening them takes.
"""

import asyncio
import json
import random
import sys
from typing import ClassVar

import uvloop

CARD = {"id": "stand-in", "owned_by": "truestep", "weights_version": "0", "system_fingerprint": "0" * 16}
HEAD = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "created": 0, "model": CARD["id"]}
HEAD |= {name: CARD[name] for name in ("weights_version", "system_fingerprint")}


def framed(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(finish_reason: str | None) -> bytes:
    choice = {
        "index": 0,
        "text": " word",
        "logprobs": None,
        "finish_reason": finish_reason,
        "stop_reason": None,
    }
    choice["progress"] = {"token_ids": [1000], "characters": 5, "cached_tokens": 0}
    return framed(b"data: %s\n\n" % json.dumps(HEAD | {"choices": [choice]}).encode())


TOKEN, LAST = event(None), event("length") + framed(b"data: [DONE]\n\n") + framed(b"")


class Replica(asyncio.Protocol):
    waiting: ClassVar[list["Replica"]] = []

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport, self.received = transport, b""

    def data_received(self, data: bytes) -> None:
        self.received += data
        head, complete, body = self.received.partition(b"\r\n\r\n")
        length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0] or 0)
        if not complete or len(body) < length:
            return
        self.received, request = b"", json.loads(body or "{}")
        if not request.get("stream"):
            usage = {"prompt_tokens": 64, "completion_tokens": 1}
            whole = HEAD | {"choices": [{"index": 0, "text": " word"}], "usage": usage}
            reply = json.dumps(whole if request else {"data": [CARD]}).encode()
            self.begin(b"application/json\r\nContent-Length: %d" % len(reply), reply)
            return
        self.begin(b"text/event-stream\r\nTransfer-Encoding: chunked", TOKEN)
        self.left, self.interval = request["max_tokens"] - 1, request["interval"]
        self.waiting.append(self)
        if len(self.waiting) == request["together"]:
            loop = asyncio.get_running_loop()
            while self.waiting:
                stream = self.waiting.pop()
                stream.due = loop.time() + random.random() * stream.interval
                loop.call_at(stream.due, stream.step, loop)

    def begin(self, headers: bytes, body: bytes) -> None:
        self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\n\r\n%s" % (headers, body))

    def step(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.transport.is_closing():
            return
        self.left -= 1
        self.transport.write(TOKEN if self.left else LAST)
        if self.left:
            self.due += self.interval
            loop.call_at(self.due, self.step, loop)


async def main(count: int) -> None:
    loop = asyncio.get_running_loop()
    servers = [await loop.create_server(Replica, "127.0.0.1", 0) for _ in range(count)]
    print(*(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers), flush=True)
    await loop.run_in_executor(None, sys.stdin.read)  # until the parent closes it, or dies


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
