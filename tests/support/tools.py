"""Tools to offer, and the chat templates of real models, as TRL ships them."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"


def real_template(name: str) -> str:
    return (TRL_TEMPLATES / f"{name}.jinja").read_text()


def tool(name: str, **fields: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, **fields}}


WEATHER = tool(
    "weather",
    description="Today's weather",
    parameters={
        "properties": {"city": {"$ref": "#/$defs/City"}},
        "type": "object",
        "required": ["city"],
        "$defs": {"City": {"enum": ["Paris", "Zürich"]}},
    },
)
CLOCK = tool("clock", description="The time")
TOOLS = [WEATHER, CLOCK]
