"""Plays the gateway: cuts a stream after any chunk, and asks for the rest."""

from typing import Any

from tests.support.server import Api


def progress_of(events: list[Any]) -> dict[str, Any]:
    """The `resume` field that follows these chunks."""
    choices: dict[int, Any] = {}
    for event in events:
        for choice in event["choices"]:
            known = choices.setdefault(choice["index"], {"index": choice["index"], "output_ids": []})
            progress = dict(choice["progress"])
            known["output_ids"] += progress.pop("token_ids")
            known |= progress | {"finished": choice["finish_reason"] is not None}
    return {"fingerprint": events[0]["system_fingerprint"], "choices": list(choices.values())}


def by_choice(events: list[Any]) -> list[Any]:
    """All that a client gets, but for the stream's id and how its choices interleave."""
    varying = {"id": None, "created": None, "weights_version": None}
    ordered = sorted(events, key=lambda event: [choice["index"] for choice in event["choices"]] or [1e9])
    return [event | varying for event in ordered]


def check_resumes_anywhere(api: Api, path: str, every: int = 1, **body: Any) -> list[Any]:
    """Wherever the stream is cut, the rest follows. Returns the undisturbed stream."""
    body["stream_options"] = {"include_usage": True}
    api.events(path, **body)  # so that choices that open later find the same cache
    whole = api.events(path, resume={}, **body)
    for cut in range(1, len(whole), every):
        rest = api.events(path, resume=progress_of(whole[:cut]), **body)
        assert by_choice(whole[:cut] + rest) == by_choice(whole), f"cut after {cut} chunks"
    return whole
