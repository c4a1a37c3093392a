"""A server with no model, which records what it is sent and can be told to misbehave."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

WARM_UP_PROMPT = 3  # tokens; a fault spares that request, so that it shows in a round


class StandIn(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, fault: str = "", key: str | None = None, together: int = 1) -> None:
        """With `together`, no request is answered until that many are in flight."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault, self.key = fault, key
        self.bodies: list[dict[str, Any]] = []
        self.barrier = threading.Barrier(together, timeout=60)
        self.stopping = threading.Event()
        self.lock = threading.Lock()
        self.in_flight = self.most_in_flight = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def prompts(self) -> list[list[int]]:
        return [body["prompt"] for body in self.bodies]

    def stop(self) -> None:
        self.stopping.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: StandIn

    def do_GET(self) -> None:
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self._send("wrong key", 401)
        return self._send(json.dumps({"data": [{"id": "stand-in"}]}))

    def do_POST(self) -> None:
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if len(body["prompt"]) == WARM_UP_PROMPT:
            return self._send(_reply(body, ""))
        with server.lock:
            server.bodies.append(body)
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        server.barrier.wait()
        with server.lock:
            server.in_flight -= 1
        if server.fault == "silent":
            server.stopping.wait()
        if server.fault in ("silent", "hang up"):
            return None
        return (
            self._send("out of slots", 503)
            if server.fault == "refuse"
            else self._send(_reply(body, server.fault))
        )

    def _send(self, text: str, status: int = 200) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: Any) -> None:
        pass


def _reply(body: dict[str, Any], fault: str) -> str:
    tokens = body["max_tokens"] - (fault == "short")
    last: dict[str, Any] = {"choices": [{"text": "", "finish_reason": "length"}]}
    if "prompt_logprobs" in body and fault != "no scores":
        last["choices"][0]["prompt_logprobs"] = [None] * len(body["prompt"])
    if fault != "no usage":
        last["usage"] = {"completion_tokens": tokens}
    if fault == "error":
        last = {"error": {"message": "the engine died"}}
    ending = "<html>" if fault == "garbage" else json.dumps(last)
    if not body.get("stream"):
        return ending
    token = json.dumps({"choices": [{"text": "a", "finish_reason": None}]})
    return ": a comment\n\n" + "".join(
        f"data: {event}\n\n" for event in [*[token] * tokens, ending, "[DONE]"]
    )
