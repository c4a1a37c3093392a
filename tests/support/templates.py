"""Checks a chat template against itself: a reply that it renders must parse back, and fit the grammar."""

import json
import os
from dataclasses import replace

from tests.support.tools import tool
from truestep.config import EngineConfig, Limits
from truestep.engine.prompting import Prompter
from truestep.text.chat import ChatRequest
from truestep.text.events import Reply
from truestep.text.grammar import Grammars
from truestep.text.tokenizer import Tokenizer

EOS = 0


def described(**properties):
    described = {name: {**schema, "description": "Some words"} for name, schema in properties.items()}
    return {"type": "object", "properties": described, "required": list(properties)[:1]}


TEXT, COUNT = {"type": "string"}, {"type": "integer"}
OPTIONS = {"type": "object", "properties": {"tags": {"type": "array", "items": TEXT}, "depth": COUNT}}
EDIT = described(text=TEXT, count=COUNT, digits=TEXT, force={"type": "boolean"}, options=OPTIONS)
TOOLS = [
    tool("edit_file", description="Edits", parameters=EDIT),
    tool("edit", description="Edits less", parameters=described(text=TEXT)),
    tool("never_called", description="Rests", parameters=described(text=TEXT)),
]
ARGUMENTS = {
    "text": "if a < b:\n    go({é: [🦩]})",
    "count": -3,
    "digits": "12",
    "force": True,
    "options": {"tags": ["a b", "c"], "depth": 2},
}
CALLS = [("edit_file", ARGUMENTS), ("edit", {"text": "x"})]
QUESTION = {"role": "user", "content": "Mend it"}


def byte_tokenizer(template, special=(), added=()):
    """A token for each byte, and these others."""
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = ["<EOS>", "<BOS>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Backend(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<EOS>", "<BOS>", *special])
    backend.add_tokens(list(added))
    tokens = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **tokens))


def make_prompter(tokenizer, eos=EOS, **config):
    grammars = Grammars(tokenizer, tokenizer.size, [eos], Limits(), lambda: prompter.marker_ids())
    prompter = Prompter(EngineConfig(model="unused", **config), tokenizer, None, 10**6, False, grammars)
    return prompter


def accepts(grammar, ids, eos=EOS):
    mask = grammar().mask(ids)
    return mask is not None and bool(mask[eos // 32] >> eos % 32 & 1)


def parse(prepared, pieces):
    parser = prepared.parser()
    return Reply.of(
        [event for at, piece in enumerate(pieces, 1) for event in parser.push(piece, at == len(pieces))]
    )


def render(tokenizer, messages, generation_prompt=True):
    """By transformers alone. None if the template fails."""
    try:
        return tokenizer.transformers.apply_chat_template(
            messages, tools=TOOLS, add_generation_prompt=generation_prompt, tokenize=False
        )
    except Exception:
        return None


def calling(calls, as_text=False):
    made = [
        {
            "id": f"abcdefgh{index}",
            "type": "function",
            "function": {
                "name": name,
                "arguments": json.dumps(given, ensure_ascii=False) if as_text else given,
            },
        }
        for index, (name, given) in enumerate(calls)
    ]
    results = [
        {
            "role": "tool",
            "tool_call_id": call["id"],
            "name": call["function"]["name"],
            "content": "It is done",
        }
        for call in made
    ]
    return [
        QUESTION,
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": made},
        *results,
    ]


def own_conversation(tokenizer):
    """The most calls that the template shows, their messages and its text for them. None if it shows none."""
    for calls in (CALLS, CALLS[:1]):
        for as_text in (False, True):
            messages = calling(calls, as_text)
            text = render(tokenizer, messages) or ""
            reply = text.rpartition("Mend it")[2].partition("It is done")[0]
            if "go(" in reply and (len(calls) == 1 or "x" in reply.partition("go(")[2].replace("text", "")):
                return calls, messages, text
    return None


def knows_tools(tokenizer):
    return "never_called" in (render(tokenizer, [QUESTION]) or "") or own_conversation(tokenizer) is not None


def check_round_trip(tokenizer):
    """Returns the format's name."""
    prompter = make_prompter(tokenizer)
    assert prompter.reply_format.name != "built-in"
    calls, messages, text = own_conversation(tokenizer) or (CALLS, None, None)
    # Clients send arguments as text.
    asked = ChatRequest(messages=calling(calls, as_text=True), tools=TOOLS)
    ours = tokenizer.decode(prompter.prepare(asked).prompt.ids)
    prepared = prompter.prepare(ChatRequest(messages=[QUESTION], tools=TOOLS, tool_choice="required"))
    prompt, own_prompt = tokenizer.decode(prepared.prompt.ids), render(tokenizer, [QUESTION])
    if "never_called" in own_prompt:
        assert prompt == own_prompt and (ours == text or messages is None)
    assert "never_called" in ours and "It is done" in ours

    # The reply is what follows the prompt, or as much of the prompt as the template repeats.
    start, reply = (each.rpartition("Mend it")[2] for each in (prompt, ours))
    start = os.path.commonprefix([start, reply])  # noqa: RUF071
    start = (
        start[: start.rfind("<")] if start.rfind("<") > max(start.rfind(">"), start.rfind("\n")) else start
    )
    reply = reply[len(start) :].partition("It is done")[0].removeprefix("</think>")
    markup = prompter.reply_format.markup
    thinking = markup.thinking_after(start) if "Hm" in reply or "think>" in reply else "off"
    prepared = replace(prepared, shape=replace(prepared.shape, thinking=thinking))
    whole = parse(prepared, [reply])
    assert [(call.name, json.loads(call.arguments)) for call in whole.calls] == calls, reply
    assert whole.thinking == ("Hm" if "Hm" in reply else ""), reply
    assert parse(prepared, [*reply, ""]) == whole

    if "{'" in reply:  # the template prints objects as Python does, but a grammar asks for JSON
        reply = reply.replace(repr(ARGUMENTS["options"]), json.dumps(ARGUMENTS["options"]))
    reply = reply.replace(json.dumps("é: [🦩]")[1:-1], "é: [🦩]")  # nor does it allow needless escapes
    whole = parse(prepared, [reply])

    # The turn ends somewhere after the last argument, and the grammar must allow the reply up to there.
    reply = reply if reply.startswith(" to=") else reply.lstrip()
    for must_call in (True, False):
        shape = replace(prepared.shape, must_call=must_call, needs_help=True)
        constraint = replace(prepared, shape=shape).grammar()()
        ids, last = tokenizer.encode(reply, False), len(reply[: reply.rindex("go(")].encode())
        masks = ((end, constraint.mask(ids[:end])) for end in range(last, len(ids) + 1))
        ends = (end for end, mask in masks if mask is not None and mask[0] & 1 << EOS)
        replies = (parse(replace(prepared, shape=shape), [tokenizer.decode(ids[:end])]) for end in ends)
        assert whole in replies, reply
    return prompter.reply_format.name
