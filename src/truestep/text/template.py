"""What a chat template can show, and how its model replies: found by having it render samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Literal

from truestep.text.chat import Message, normalize_messages
from truestep.text.events import Reply, ToolCall
from truestep.text.markers import reader
from truestep.text.reply_formats import BUILT_IN, CALL_FORMATS, MARKUPS, CallFormat, Markup, ReplyFormat
from truestep.text.reply_parser import ReplyParser
from truestep.text.reply_shape import ReplyShape
from truestep.text.tokenizer import Tokenizer
from truestep.text.tools import Tool, read_functions

# Some templates insist on ids of nine characters, and Kimi's take the function's name from the id.
IdStyle = Literal["any", "nine", "kimi"]

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_EFFORT_VARIABLES = ("reasoning_effort", "reasoning_strength", "thinking_effort")
_SWITCHES = ("enable_thinking", "thinking")

_QUESTION: Message = {"role": "user", "content": "its_question"}
_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "integer", "description": "x"}},
    "required": ["x"],
}
_TOOLS: list[Tool] = [
    {"type": "function", "function": {"name": name, "description": "f", "parameters": _PARAMETERS}}
    for name in ("called", "also_used", "only_offered")
]
_SAMPLE_IDS: dict[IdStyle, str] = {"any": "call_{1}", "nine": "abcdefgh{1}", "kimi": "functions.{0}:{1}"}


@dataclass(frozen=True)
class CallStyle:
    """How a template wants the calls of earlier turns."""

    ids: IdStyle = "any"
    arguments_as_text: bool = False

    def sample(self, *names: str, **fields: str) -> list[Message]:
        arguments = '{"x": 1}' if self.arguments_as_text else {"x": 1}
        ids = {name: _SAMPLE_IDS[self.ids].format(name, index) for index, name in enumerate(names)}
        calls = [
            {"id": ids[name], "type": "function", "function": {"name": name, "arguments": arguments}}
            for name in names
        ]
        results = [
            {"role": "tool", "tool_call_id": ids[name], "name": name, "content": "its_result"}
            for name in names
        ]
        return [_QUESTION, {"role": "assistant", "tool_calls": calls, **fields}, *results]


class ChatTemplate:
    """Each property is found when it is first needed."""

    def __init__(self, tokenizer: Tokenizer, processor_template: str | None = None) -> None:
        self._tokenizer, self._processor_template = tokenizer, processor_template
        self.source = processor_template or tokenizer.chat_template or ""
        self._efforts: dict[str, str | None] = {}

    # The reply

    @cached_property
    def reply_format(self) -> ReplyFormat:
        return ReplyFormat(self._calls[0], self._markup())

    @property
    def call_style(self) -> CallStyle | None:
        """None if the template cannot show calls, which are then written into the messages."""
        return self._calls[1]

    @cached_property
    def _calls(self) -> tuple[CallFormat, CallStyle | None]:
        for ids, as_text in product(_SAMPLE_IDS, (False, True)):
            style = CallStyle(ids, as_text)
            text = self._render(style.sample("called"), tools=_TOOLS).rpartition("its_question")[2]
            if "its_result" in text:
                for format in CALL_FORMATS:
                    if _reads_sample(format, text):
                        return format, style
        signed = [format for format in CALL_FORMATS if format.sign and format.sign in self.source]
        return (signed[0] if signed and self._lists_tools else BUILT_IN), None

    def _markup(self) -> Markup:
        thought = {"role": "assistant", "reasoning_content": "a", "content": "b"}
        known = self.source + self._render([_QUESTION, thought], generation_prompt=False)
        for markup in MARKUPS:
            thinks = reader(markup.thought_opener).search(known) or reader(markup.thought_closer).search(
                known
            )
            if thinks and reader(markup.answer_opener).search(known):
                return markup
        return Markup()

    # Tools

    @property
    def shows_tools(self) -> bool:
        return self.reply_format.calls is not BUILT_IN and self._lists_tools

    @cached_property
    def _lists_tools(self) -> bool:
        return "only_offered" in self._render([_QUESTION], tools=_TOOLS)

    @cached_property
    def shows_results(self) -> bool:
        if self.call_style or not self.shows_tools:
            return self.call_style is not None
        _, _, result = CallStyle().sample("called")
        return "its_result" in self._render([_QUESTION, {"role": "assistant"}, result], tools=_TOOLS)

    @cached_property
    def shows_parallel_calls(self) -> bool:
        text = self._render((self.call_style or CallStyle()).sample("called", "also_used"), tools=_TOOLS)
        return "also_used" in text.rpartition("its_question")[2].partition("its_result")[0]

    @cached_property
    def takes_thought_and_text_with_calls(self) -> bool:
        sample = (self.call_style or CallStyle()).sample("called", content="a", reasoning_content="b")
        return bool(self._render(sample, tools=_TOOLS))

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Whether a tool may lack a description or parameters, and an argument a description or a type."""
        functions = [{"name": "a"}, {"name": "b", "parameters": {"type": "object", "properties": {"x": {}}}}]
        return bool(self._render([_QUESTION], tools=[{"type": "function", "function": f} for f in functions]))

    # System messages

    @cached_property
    def takes_system(self) -> bool:
        return self._shows({"role": "system", "content": "its_orders"}, _QUESTION)

    @cached_property
    def takes_two_systems(self) -> bool:
        first = {"role": "system", "content": "its_orders"}
        seconds = [{"role": role, "content": "more_orders"} for role in ("system", "developer")]
        return all(self._shows(first, second, _QUESTION) for second in seconds)

    @cached_property
    def takes_later_system(self) -> bool:
        before = [_QUESTION, {"role": "assistant", "content": "its_answer"}]
        orders = [{"role": role, "content": "its_orders"} for role in ("system", "developer")]
        return all(self._shows(*before, later, _QUESTION) for later in orders)

    # Thinking

    def thinking_variables(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        """The template's own switches and levels for what a caller asked in general terms."""
        if thinking is None and effort is None:
            return {}
        thinking = effort != "none" if thinking is None else thinking
        variables: dict[str, Any] = dict.fromkeys(_SWITCHES, thinking)
        if not thinking:
            words = [word for word in ("no_think", "none") if f"'{word}'" in self.source.replace('"', "'")]
            effort = None if self._has_switch else words[0] if words else "low"
        elif effort == "none" or effort is None:
            # Without a switch, a template that does not think by default starts to at some level.
            effort = "high" if not self._has_switch and self._is_lazy else None
        level = effort and self._nearest_effort(effort)
        return variables | dict.fromkeys(_EFFORT_VARIABLES, level) if level else variables

    def with_thoughts(self, messages: Sequence[Message]) -> Sequence[Message]:
        """With an empty thought in each of the assistant's messages, if the template insists on one."""
        if not any(message.get("role") == "assistant" for message in messages) or not self._needs_thoughts:
            return messages
        return [{"reasoning_content": "", **m} if m.get("role") == "assistant" else m for m in messages]

    @cached_property
    def _needs_thoughts(self) -> bool:
        answer = {"role": "assistant", "content": "a"}
        thought = {**answer, "reasoning_content": ""}
        return not self._apply([_QUESTION, answer, _QUESTION]) and bool(
            self._apply([_QUESTION, thought, _QUESTION])
        )

    @cached_property
    def _has_switch(self) -> bool:
        return self._with(_SWITCHES, True) != self._with(_SWITCHES, False)

    @cached_property
    def _is_lazy(self) -> bool:
        return self._render([_QUESTION]) in [
            self._with(_EFFORT_VARIABLES, off) for off in ("none", "no_think")
        ]

    def _nearest_effort(self, effort: str) -> str | None:
        """Of the levels that the template accepts, since many refuse some that clients send."""
        if effort not in _EFFORTS:
            return effort if self._with(_EFFORT_VARIABLES, effort) else None
        if effort not in self._efforts:
            wanted = _EFFORTS.index(effort)
            # Of two levels that are equally near, the higher comes first.
            levels = sorted(_EFFORTS, key=lambda level: abs(_EFFORTS.index(level) - wanted - 0.1))
            self._efforts[effort] = next((one for one in levels if self._with(_EFFORT_VARIABLES, one)), None)
        return self._efforts[effort]

    # Rendering

    def _with(self, names: Sequence[str], value: object) -> str:
        variables: dict[str, Any] = dict.fromkeys(names, value)
        return self._render([_QUESTION], **variables)

    def _shows(self, *messages: Message) -> bool:
        """Whether the system messages among these do no harm. Some templates are not for chat at all."""

        def shows_all(some: Sequence[Message]) -> bool:
            text = self._render(some)
            return all(message["content"] in text for message in some)

        turns = [message for message in messages if message["role"] in ("user", "assistant")]
        return shows_all(messages) or not shows_all(turns)

    def _render(self, messages: Sequence[Message], **options: Any) -> str:
        return self._apply(self.with_thoughts(messages), **options)

    def _apply(self, messages: Sequence[Message], generation_prompt: bool = True, **variables: Any) -> str:
        """It is empty if the template fails."""
        as_parts = self._processor_template is not None and "image" in self.source
        try:
            conversation = normalize_messages(messages, self.source, as_parts)
            return self._tokenizer.render(
                conversation, self._processor_template, variables, generation_prompt
            )
        except Exception:  # A template is a program, and can fail in any way.
            return ""


def _reads_sample(format: CallFormat, text: str) -> bool:
    # Compiling every row's pattern would slow the start.
    if not all(word in text for word in format.words):
        return False
    shape = ReplyShape(format=ReplyFormat(format, Markup()), functions=read_functions(_TOOLS, 32))
    found = reader(format.opener + format.whole_head).search(text)
    calls = Reply.of(ReplyParser(shape).push(text[found.start() :], last=True)).calls if found else []
    return [_compact(call) for call in calls[:1]] == [("called", '{"x":1}')]


def _compact(call: ToolCall) -> tuple[str, str]:
    return call.name, "".join(call.arguments.split())
