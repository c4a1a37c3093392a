"""How each family of models writes its thoughts and its calls, in the notation of `markers`."""

from dataclasses import dataclass, replace
from typing import Literal

from truestep.text.markers import reader, write

ThinkingState = Literal["off", "optional", "begun"]


@dataclass(frozen=True)
class Markup:
    """What surrounds a thought and an answer."""

    thought_opener: str = ""
    thought_closer: str = ""
    answer_opener: str = ""
    answer_closer: str = ""
    others: tuple[str, ...] = ()  # also left out of the answer

    @property
    def hidden(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.answer_opener, self.answer_closer, *self.others)))

    def thinking_after(self, prompt_end: str) -> ThinkingState:
        """Some templates open the thought themselves, and some close it at once to turn thinking off."""
        if not self.thought_opener:
            return "off"
        if _ends_with(prompt_end, self.thought_opener):
            return "begun"
        # Where a reply is a series of messages, the user's message ends as a thought does.
        return "off" if _ends_with(prompt_end, self.thought_closer) and not self.others else "optional"

    def thinking_within(self, unfinished_reply: str) -> ThinkingState:
        after = reader(self.thought_opener).split(unfinished_reply) if self.thought_opener else []
        return "begun" if len(after) > 1 and not reader(self.thought_closer).search(after[-1]) else "off"

    def opens_answer(self, prompt_end: str) -> bool:
        return bool(self.answer_opener) and _ends_with(prompt_end, self.answer_opener)


def _ends_with(text: str, marker: str) -> bool:
    text = text.rstrip()
    return any(match.end() == len(text) for match in reader(marker).finditer(text))


@dataclass(frozen=True)
class Tags:
    """Each argument is between tags: a string as it is, anything else as JSON."""

    start: str
    end: str  # plain text
    padding: tuple[str, str] = ("", "")  # plain text that may surround a value, and is no part of it


@dataclass(frozen=True)
class Literals:
    """Arguments are like a JSON object, with other punctuation and names that are not quoted."""

    brackets: str
    assignment: str
    quotes: tuple[str, ...]
    escapes: bool  # whether a backslash in a string is an escape


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are: opener, head, arguments, tail; for each further one separator, head and so on; closer."""

    name: str
    opener: str = ""  # without one, calls can only start the reply
    head: str = ""
    arguments: Tags | Literals | None = None  # None is JSON
    envelope: str = ""  # the call is a JSON object, with a "name", and its arguments under this key
    with_id: bool = False  # that object may end with an "id"
    tail: str = ""
    separator: str
    closer: str = ""
    sign: str = ""  # tells the format in a template that shows tools but cannot show calls

    @property
    def words(self) -> list[str]:
        """Pieces of text that every call has."""
        return write(self.opener + self.whole_head, name=" ", id=" ").split()

    @property
    def whole_head(self) -> str:
        return f'{self.head}{{"name": "{{name}}", "{self.envelope}": ' if self.envelope else self.head

    @property
    def whole_tail(self) -> str:
        end = '(, "id": "{id}")?}' if self.with_id else "}"
        return end + self.tail if self.envelope else self.tail


@dataclass(frozen=True)
class ReplyFormat:
    """All that one model's replies may hold."""

    calls: CallFormat
    markup: Markup

    @property
    def name(self) -> str:
        return self.calls.name

    @property
    def thinks(self) -> bool:
        return bool(self.markup.thought_opener)

    def markers(self, thoughts: bool = True, calls: bool = True) -> list[str]:
        """A special token within any of these is part of the format."""
        markup, format = self.markup, self.calls
        found = list(markup.hidden)
        if thoughts:
            found += [markup.thought_opener, markup.thought_closer]
        if calls:
            found += [format.opener, format.head, format.tail, format.separator, format.closer]
            if isinstance(format.arguments, Tags):
                found += [format.arguments.start, format.arguments.end, *format.arguments.padding]
            elif format.arguments:
                found += format.arguments.quotes
        return found


THINK = Markup("<think>", "</think>")

# The first row whose thought and answer the template knows how to write is the model's.
MARKUPS = (
    Markup(  # Harmony
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer_opener="<|channel|>final(\n<|constrain|>\njson)?<|message|>",
        others=("<|channel|>commentary<|message|>", "<|start|>assistant", "<|end|>"),
    ),
    Markup(  # Muse
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        answer_opener=" to=user<|message|>",
        others=("<|start|>assistant", "<|eom|>"),
    ),
    Markup(  # Inkling
        "(<|message_model|>)?<|content_thinking|>",
        "<|end_message|><|message_model|>",
        answer_opener="(<|message_model|>)?<|content_text|>",
        answer_closer="<|end_message|>",
        others=("<|message_model|>",),
    ),
    Markup(  # Solar
        "<|think|>",
        "<|end|><|begin|>assistant",
        answer_opener="<|content|>",
        others=("<|begin|>assistant", "<|end|>"),
    ),
    Markup(  # Kimi K3
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer_opener="<|open|>response<|sep|>",
        answer_closer="<|close|>response<|sep|>",
        others=("<|close|>message<|sep|>",),
    ),
    Markup("<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"),  # Command
    Markup("<|START_THINKING|>", "<|END_THINKING|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    Markup("<|channel>thought", "<channel|>"),  # Gemma 4
    Markup("[THINK]", "[/THINK]"),  # Mistral
    Markup("<seed:think>", "</seed:think>"),
    Markup("<mm:think>", "</mm:think>"),  # MiniMax M3
    Markup("<ifm|think>", "</ifm|think>"),  # K2 Horizon
    Markup("<think:opensource>", "</think:opensource>"),  # Hunyuan
    Markup("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Markup(  # Apriel
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", others=("[END FINAL RESPONSE]",)
    ),
    THINK,
)

_MUSE_CALL = " to={id}<|message|><atem:function_calls>"
_PYTHON = Literals("()", "=", ('"', "'"), escapes=True)

HERMES = CallFormat(
    name="hermes",
    opener="<tool_call>",
    head="\n",
    envelope="arguments",
    tail="\n</tool_call>",
    separator="\n<tool_call>",
    sign="<args-json-object>",
)
BUILT_IN = replace(HERMES, name="built-in")


def _dsml(name: str, group: str, space: str = "") -> CallFormat:
    mark = f"｜DSML｜{space}"
    return CallFormat(
        name=name,
        opener=f"\n\n<{mark}{group}>",
        head=f'\n<{mark}invoke name="{{name}}">',
        arguments=Tags(f'\n<{mark}parameter name="{{key}}" string="{{string}}">', f"</{mark}parameter>"),
        tail=f"\n</{mark}invoke>",
        separator="",
        closer=f"\n</{mark}{group}>",
    )


# The first row that reads the template's own sample call is the model's.
CALL_FORMATS = (
    HERMES,
    CallFormat(
        name="qwen-xml",
        opener="<tool_call>",
        head="\n<function={name}>",
        arguments=Tags("\n<parameter={key}>", "</parameter>", padding=("\n", "\n")),
        tail="\n</function>\n</tool_call>",
        separator="\n<tool_call>",
    ),
    CallFormat(
        name="seed-xml",
        opener="<seed:tool_call>",
        head="\n<function={name}>",
        arguments=Tags("\n<parameter={key}>", "</parameter>"),
        tail="\n</function>\n</seed:tool_call>",
        separator="\n<seed:tool_call>",
    ),
    CallFormat(
        name="glm",
        opener="<tool_call>",
        head="{name}",
        arguments=Tags("\n<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>"),
        tail="\n</tool_call>",
        separator="\n<tool_call>",
    ),
    CallFormat(
        name="k2-horizon",
        opener="<ifm|tool_calls>",
        head="\n<ifm|tool_call>{name}",
        arguments=Tags("\n<ifm|arg_key>{key}</ifm|arg_key>\n<ifm|arg_value>", "</ifm|arg_value>"),
        tail="\n</ifm|tool_call>",
        separator="",
        closer="\n</ifm|tool_calls>",
    ),
    CallFormat(
        name="hunyuan",
        opener="<tool_calls:opensource>",
        head="\n<tool_call:opensource>{name}<tool_sep:opensource>",
        arguments=Tags(
            "\n<arg_key:opensource>{key}</arg_key:opensource>\n<arg_value:opensource>",
            "</arg_value:opensource>",
        ),
        tail="\n</tool_call:opensource>",
        separator="",
        closer="\n</tool_calls:opensource>",
    ),
    CallFormat(
        name="minimax-invoke",
        opener="\n<minimax:tool_call>",
        head='\n<invoke name="{name}">',
        arguments=Tags('\n<parameter name="{key}">', "</parameter>"),
        tail="\n</invoke>",
        separator="",
        closer="\n</minimax:tool_call>",
    ),
    CallFormat(
        name="muse-invoke",
        opener=f"(<|eom|><|start|>assistant)?{_MUSE_CALL}",
        head='\n<atem:invoke name="{name}">',
        arguments=Tags('\n<atem:parameter name="{key}">', "</atem:parameter>"),
        tail="\n</atem:invoke>",
        separator=f"(\n</atem:function_calls><|eom|><|start|>assistant{_MUSE_CALL})?",
        closer="\n</atem:function_calls>",
    ),
    _dsml("deepseek-v3.2", "function_calls"),
    _dsml("deepseek-v4", "tool_calls"),
    _dsml("deepseek-v4.1", "calls", space=" "),
    CallFormat(
        name="minicpm",
        opener='<function name="',
        head='{name}">',
        arguments=Tags('\n<param name="{key}">', "</param>", padding=("<![CDATA[", "]]>")),
        tail="\n</function>",
        separator='\n<function name="',
    ),
    CallFormat(
        name="kimi-k3",
        opener="(<|open|>response<|sep|><|close|>response<|sep|>)?<|open|>tools<|sep|>",
        head='<|open|>call tool="{name}" index="{id}"<|sep|>',
        arguments=Tags('<|open|>argument key="{key}" type="{id}"<|sep|>', "<|close|>argument<|sep|>"),
        tail="<|close|>call<|sep|>",
        separator="",
        closer="<|close|>tools<|sep|><|close|>message<|sep|>",
    ),
    CallFormat(
        name="gemma4",
        opener="<|tool_call>",
        head="call:{name}",
        arguments=Literals("{}", ":", ('<|"|>',), escapes=False),
        tail="<tool_call|>",
        separator="<|tool_call>",
    ),
    CallFormat(
        name="lfm2",
        opener="<|tool_call_start|>[",
        head="{name}",
        arguments=_PYTHON,
        separator=", ",
        closer="]<|tool_call_end|>",
        sign="List of tools: ",
    ),
    CallFormat(
        name="olmo3",
        opener="<function_calls>",
        head="{name}",
        arguments=_PYTHON,
        separator="\n",
        closer="</function_calls>",
    ),
    CallFormat(
        name="harmony",
        opener="(<|channel|>commentary)?(<|channel|>analysis)? to=functions.",
        head="{name}(<|channel|>commentary)?(\n<|constrain|>\njson)?( json)?<|message|>",
        separator="<|end|><|start|>assistant(<|channel|>commentary)? to=functions.",
    ),
    CallFormat(
        name="mistral", opener="[TOOL_CALLS]", head="{name}([CALL_ID]{id})?[ARGS]", separator="[TOOL_CALLS]"
    ),
    CallFormat(
        name="mistral-list",
        opener="[TOOL_CALLS]\n[",
        envelope="arguments",
        with_id=True,
        separator=", ",
        closer="]",
    ),
    CallFormat(
        name="deepseek-v3",
        opener="<｜tool▁calls▁begin｜>",
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        separator="\n",
        closer="<｜tool▁calls▁end｜>",
    ),
    CallFormat(
        name="deepseek-v3.1",
        opener="<｜tool▁calls▁begin｜>",
        head="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
        tail="<｜tool▁call▁end｜>",
        separator="",
        closer="<｜tool▁calls▁end｜>",
    ),
    CallFormat(
        name="kimi-k2",
        opener="<|tool_calls_section_begin|>",
        head="<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        separator="",
        closer="<|tool_calls_section_end|>",
        sign="<|tool_calls_section_begin|>",
    ),
    CallFormat(
        name="command",
        opener="<|START_ACTION|>\n[",
        head='\n{"tool_call_id": "{id}", "tool_name": "{name}", "parameters": ',
        tail="}",
        separator=",",
        closer="\n]<|END_ACTION|>",
    ),
    CallFormat(
        name="apertus",
        opener="<|tools_prefix|>[",
        head='{"{name}": ',
        tail="}",
        separator=", ",
        closer="]<|tools_suffix|>",
    ),
    CallFormat(
        name="solar",
        opener="<|tool_calls|>",
        head="<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>",
        tail="<|tool_call:end|>",
        separator="",
    ),
    CallFormat(
        name="functionary", opener="<function=", head="{name}>", tail="</function>", separator="<function="
    ),
    CallFormat(
        name="inkling",
        opener="(<|content_text|><|end_message|>)?(<|message_model|>)?{id}<|content_invoke_tool_json|>",
        head='{"name":\n"{name}",\n"args":\n',
        tail="}<|end_message|>",
        separator="<|message_model|>{id}<|content_invoke_tool_json|>",
    ),
    CallFormat(
        name="apriel",
        opener="<tool_calls>[",
        envelope="arguments",
        with_id=True,
        separator=", ",
        closer="]</tool_calls>",
    ),
    CallFormat(
        name="nemotron", opener="<TOOLCALL>[", envelope="arguments", separator=", ", closer="]</TOOLCALL>"
    ),
    CallFormat(
        name="granite3",
        opener="<|tool_call|>[",
        envelope="arguments",
        separator=", ",
        closer="]",
        sign="<|tool_call|>",
    ),
    CallFormat(
        name="minimax-m1",
        opener="<tool_calls>",
        head="\n",
        envelope="arguments",
        separator="",
        closer="\n</tool_calls>",
    ),
    CallFormat(
        name="gigachat", opener="<|function_call|>", envelope="arguments", separator="<|function_call|>"
    ),
    CallFormat(name="llama3", head="(<|python_tag|>)?", envelope="parameters", separator="; "),
)
