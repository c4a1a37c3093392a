"""What a chat reply may hold besides its answer, and the grammar that keeps it so."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from truestep.text.grammar import Part, Source, json_part, literal
from truestep.text.tools import HERMES, Function, ToolFormat

THINK, END_THINK = "<think>", "</think>"
Thinking = Literal["off", "optional", "begun"]

# With these, a schema may declare properties outside its own `properties`.
_COMBINING = frozenset({"allOf", "anyOf", "oneOf", "$ref", "minProperties"})


def thinking_after(prompt_end: str, template: str) -> Thinking:
    """Some templates open the thought themselves, and some close it at once to turn thinking off."""
    if (end := prompt_end.rstrip()).endswith(THINK):
        return "begun"
    return "optional" if END_THINK in template and not end.endswith(END_THINK) else "off"


def thinking_within(unfinished_reply: str) -> Thinking:
    return "begun" if unfinished_reply.rfind(THINK) > unfinished_reply.rfind(END_THINK) else "off"


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    thinking: Thinking = "off"
    functions: Sequence[Function] = ()
    format: ToolFormat = HERMES
    must_call: bool = False
    parallel: bool = True

    @property
    def tags(self) -> list[str]:
        thought = [THINK, END_THINK] if self.thinking != "off" else []
        return thought + ([self.format.opener, self.format.closer] if self.functions else [])

    @property
    def constrains_calls(self) -> bool:
        strict = any(function.strict for function in self.functions)
        # A model whose template lacks the format may never have seen it.
        needs_help = not self.format.in_template
        return bool(self.functions) and (self.must_call or strict or needs_help or not self.parallel)

    def answer_source(self, answer: Part) -> Source:
        return [answer] if self.thinking == "off" else [self._start("@answer"), {"name": "answer", **answer}]

    def calls_source(self, or_text: bool) -> Source:
        format = self.format
        heads = [f'{{"name": "{function.name}", "{format.arguments_key}": ' for function in self.functions]
        rules = ["function: " + " | ".join(f'{literal(head)} @f{i} "}}"' for i, head in enumerate(heads))]
        if format.opener:
            rules.append(rf'call: "\n"? function "\n"? {literal(format.closer)}')
            rules.append(f"lead[lazy]: TEXT {literal(format.opener)}")
        else:
            rules.append("call: function")
        arguments = [{"name": f"f{i}", **_arguments(function)} for i, function in enumerate(self.functions)]
        return [self._start(self._text_or_calls() if or_text else self._only_calls(), *rules), *arguments]

    def _only_calls(self) -> str:
        opener = self.format.opener
        first, later = (literal(opener), literal(f"\n{opener}")) if opener else ("", '"; "')
        return f"{first} call" + f" ({later} call)*" * self.parallel

    def _text_or_calls(self) -> str:
        if not self.format.opener:
            return f"{self._only_calls()} | " + r"/\s*([^{\s](?s:.*))?/"
        return "(lead call)* TEXT" if self.parallel else "lead call | TEXT"

    def _start(self, body: str, *rules: str) -> Part:
        thought = r"thought /\n\n?/?"
        before = {"off": "", "optional": f"({thought})?", "begun": thought}[self.thinking]
        opening = literal(THINK) if self.thinking == "optional" else ""
        common = ["TEXT: /(?s:.*)/", f"thought[lazy]: {opening} TEXT {literal(END_THINK)}"]
        return {"lark_grammar": "\n".join([f"start: {before} ({body})", *common, *rules])}


PLAIN = ReplyShape()


def _arguments(function: Function) -> Part:
    schema = {"type": "object", **function.parameters}
    declared, required = schema.get("properties", {}), schema.get("required", [])
    # JSON Schema allows other properties, but a function would choke on them.
    if _COMBINING.isdisjoint(schema) and isinstance(declared, dict) and isinstance(required, list):
        schema.setdefault("additionalProperties", any(str(name) not in declared for name in required))
    return json_part(schema, lenient=not function.strict)
