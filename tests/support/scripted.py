"""A server whose tiny random model says what a test wants, under a real chat template."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tests.support.tools import real_template
from truestep.engine.served import ServedModel
from truestep.request import Request

QUESTION, THOUGHT, ANSWER = "Is it raining in Zürich?", "I should look.", "It is dry."
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's weather", "parameters": PARAMETERS}


def call(name: str, **arguments: Any) -> str:
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{written}\n</tool_call>"


def weather_loop(prompt: str) -> str:
    """It calls `weather`, and answers once the prompt has a result."""
    if "<tool_response>" in prompt:
        return ANSWER
    return f"<think>\n{THOUGHT}\n</think>\n\n{call('weather', city='Zürich')}"


def save_with_template(model: Path, folder: Path, template: str = "qwen3", context: int = 2048) -> Path:
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(real_template(template))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": context}))
    return folder


@contextmanager
def scripted(engine: ServedModel, reply_to: Callable[[str], str] = weather_loop) -> Iterator[list[str]]:
    """A grammar holds each reply to its script; all else runs as ever. Gives the prompts, as they come."""
    submit, prompts = engine.submit, []

    def held_to_script(request: Request) -> Request:
        prompts.append(engine.tokenizer.decode(request.prompt_ids))
        return replace(request, grammar=engine.grammars.compile({"choice": [reply_to(prompts[-1])]}))

    engine.submit = lambda requests: submit([held_to_script(request) for request in requests])
    try:
        yield prompts
    finally:
        engine.submit = submit
