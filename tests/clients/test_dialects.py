"""The real `openai`, `anthropic` and `ollama` packages, each against its own dialect."""

import json

import anthropic
import ollama
import openai
import pytest
from pydantic import BaseModel

from tests.support.scripted import ANSWER, FUNCTION, PARAMETERS, QUESTION, THOUGHT, call, scripted
from tests.support.server import KEY, NAME

ASKED = [{"role": "user", "content": QUESTION}]
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": FUNCTION["description"], "input_schema": PARAMETERS}]
CITY = {"city": "Zürich"}


class Verdict(BaseModel):
    rain: bool


@pytest.fixture(scope="module")
def claude(tool_server):
    with anthropic.Anthropic(base_url=tool_server.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def llama(tool_server):
    return ollama.Client(tool_server.url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False)


@pytest.mark.parametrize("stored", [True, False])
def test_responses_stream_a_tool_loop(agent, stored):
    responses, body = agent.openai.responses, {"model": NAME, "tools": RESPONSES_TOOLS, "store": stored}
    with responses.stream(input=QUESTION, **body) as stream:
        events, first = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    thought, made = first.output
    assert (thought.content[0].text, made.name, json.loads(made.arguments)) == (THOUGHT, "weather", CITY)
    assert "".join(e.delta for e in events if e.type.endswith("arguments.delta")) == made.arguments
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    result = {"type": "function_call_output", "call_id": made.call_id, "output": "Dry"}
    turn = {"previous_response_id": first.id, "input": [result]}
    with responses.stream(
        **body, **(turn if stored else {"input": [*ASKED, thought, made, result]})
    ) as stream:
        second = stream.get_final_response()
    assert second.output_text == ANSWER and THOUGHT in agent.prompts[1]
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_responses_fit_the_clients_own_types(agent):
    body = {
        "model": NAME,
        "input": QUESTION,
        "tools": [RESPONSES_TOOLS[0] | {"strict": False}],
        "stream": True,
    }
    strict = openai.OpenAI(base_url=f"{agent.url}/v1", api_key=KEY, _strict_response_validation=True)
    for extra, last in (
        ({}, "completed"),
        ({"max_output_tokens": 3}, "incomplete"),
        ({"instructions": "<tool_response>"}, "completed"),
    ):
        with strict.responses.create(**body, **extra) as stream:
            assert list(stream)[-1].type == f"response.{last}"


def test_a_stored_response_is_retrieved_referred_to_and_deleted(agent):
    responses = agent.openai.responses
    first = responses.create(model=NAME, input=QUESTION, tools=RESPONSES_TOOLS, instructions="Be brief")
    assert responses.retrieve(first.id) == first
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Dry"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    responses.create(model=NAME, input=[*ASKED, *references, result])
    responses.create(model=NAME, input=[result], previous_response_id=first.id)
    assert agent.prompts[1] == agent.prompts[2] and "Be brief" not in agent.prompts[2]
    with pytest.raises(openai.NotFoundError, match="twice"):
        responses.create(model=NAME, input=references * 2)
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError) as caught:
        responses.create(model=NAME, input="Hi", previous_response_id=first.id)
    assert caught.value.code == "previous_response_not_found"


def test_hosted_tools_are_left_out_and_named_and_a_namespace_is_kept(tool_server):
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "sky", "description": "", "tools": RESPONSES_TOOLS},
    ]
    with scripted(tool_server.engine, lambda _: call("sky.weather", **CITY)):
        raw = tool_server.openai.responses.with_raw_response.create(model=NAME, input="Hi", tools=tools)
    [made] = raw.parse().output
    assert (made.namespace, made.name) == ("sky", "weather")
    assert raw.headers["truestep-ignored-fields"] == "tools.web_search"


def test_a_free_form_tool_goes_there_and_back(tool_server):
    patch, client = '*** Begin "Patch"\n+hi', tool_server.openai
    body = {"model": NAME, "tools": [{"type": "custom", "name": "patch"}]}
    with scripted(tool_server.engine, lambda _: call("patch", input=patch)) as prompts:
        with client.responses.stream(input=ASKED, **body) as stream:
            pieces = [e.delta for e in stream if e.type == "response.custom_tool_call_input.delta"]
            [made] = stream.get_final_response().output
        result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "Done"}
        client.responses.create(input=[*ASKED, made, result], **body)

        body["tools"] = [{"type": "custom", "custom": {"name": "patch"}}]
        said = client.chat.completions.create(messages=ASKED, **body).choices[0].message
        result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "Done"}
        client.chat.completions.create(messages=[*ASKED, said, result], **body)
    assert made.input == "".join(pieces) == said.tool_calls[0].custom.input == patch
    assert prompts[1] == prompts[3] and call("patch", input=patch) in prompts[1]


def test_anthropic_streams_a_tool_loop(agent, claude):
    body = {"model": NAME, "max_tokens": 32000, "tools": ANTHROPIC_TOOLS, "system": "Be brief"}
    with claude.messages.stream(messages=ASKED, **body) as stream:
        first = stream.get_final_message()
    thought, use = first.content
    assert (thought.thinking, use.name, use.input, first.stop_reason) == (
        THOUGHT,
        "weather",
        CITY,
        "tool_use",
    )
    prompt_tokens = first.usage.input_tokens + first.usage.cache_read_input_tokens
    counted = claude.messages.count_tokens(
        model=NAME, messages=ASKED, tools=ANTHROPIC_TOOLS, system="Be brief"
    )
    assert counted.input_tokens == prompt_tokens

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "Dry"}]}
    messages = [*ASKED, {"role": "assistant", "content": first.content}, result]
    with claude.messages.stream(messages=messages, **body) as stream:
        assert "".join(stream.text_stream) == ANSWER
        second = stream.get_final_message()
    assert second.stop_reason == "end_turn" and second.usage.cache_read_input_tokens >= prompt_tokens


def test_anthropic_stops_prefills_and_drops_the_billing_note(tool_server, claude):
    begun = [*ASKED, {"role": "assistant", "content": "It is"}]
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1"}]
    with scripted(tool_server.engine, lambda _: " dry. And warm.") as prompts:
        reply = claude.messages.create(
            model=NAME, max_tokens=99, messages=begun, system=system, stop_sequences=["."]
        )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" dry", "stop_sequence", ".")
    assert prompts[0].endswith("It is") and "billing" not in prompts[0]


def test_anthropic_errors_have_its_shape(tool_server, claude):
    body = {"model": NAME, "max_tokens": 1, "messages": ASKED}
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
        claude.with_options(api_key="wrong").messages.create(**body)
    with pytest.raises(anthropic.NotFoundError) as caught:
        claude.messages.create(**body | {"model": "other"})
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "not_found_error")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(**body, system=" word" * 3000)
    assert [model.id for model in claude.models.list()] == [NAME]


def test_ollama_streams_a_tool_loop(agent, llama):
    *chunks, end = llama.chat(f"{NAME}:latest", ASKED, tools=CHAT_TOOLS, stream=True, options={"num_ctx": 9})
    assert "".join(chunk.message.thinking or "" for chunk in chunks) == THOUGHT
    [made] = [made for chunk in chunks for made in chunk.message.tool_calls or ()]
    assert (made.function.name, made.function.arguments, end.done_reason) == ("weather", CITY, "stop")
    assert end.done and not any(chunk.done for chunk in chunks) and end.eval_count > 0

    said = {"role": "assistant", "thinking": THOUGHT, "tool_calls": [made]}
    messages = [*ASKED, said, {"role": "tool", "tool_name": "weather", "content": "Dry"}]
    chunks = llama.chat(NAME, messages, tools=CHAT_TOOLS, stream=True)
    assert "".join(chunk.message.content for chunk in chunks) == ANSWER


def test_ollama_generates_lists_and_shows(tool_server, llama):
    options, same = {"seed": 1, "num_predict": 5}, {"seed": 1, "max_tokens": 5}
    raw = llama.generate(NAME, "Once", raw=True, options=options)
    assert (raw.response, raw.done_reason) == (
        tool_server.complete("Once", **same)["choices"][0]["text"],
        "length",
    )
    chatted = llama.chat(NAME, ASKED, think=False, options=options).message.content
    assert (
        "".join(x.response for x in llama.generate(NAME, QUESTION, think=False, options=options, stream=True))
        == chatted
    )
    assert llama.generate(NAME).done_reason == llama.chat(NAME).done_reason == "load"
    assert (
        [model.model for model in llama.list().models]
        == [model.model for model in llama.ps().models]
        == [NAME]
    )
    shown = llama.show(NAME)
    assert shown.capabilities == ["completion", "tools", "thinking"] and 2048 in shown.modelinfo.values()
    with pytest.raises(ollama.ResponseError, match="not served") as caught:
        llama.chat("other", ASKED)
    assert caught.value.status_code == 404


def test_each_client_gets_structured_output(tool_server, claude, llama):
    """Nothing is scripted: only the grammar makes a random model write this."""
    extra = {"seed": 0, "chat_template_kwargs": {"enable_thinking": False}}
    body = {"model": NAME, "extra_body": extra}
    assert tool_server.openai.responses.parse(input=QUESTION, text_format=Verdict, **body).output_parsed
    assert claude.messages.parse(messages=ASKED, max_tokens=200, output_format=Verdict, **body).parsed_output
    schema = Verdict.model_json_schema() | {"additionalProperties": False}
    reply = llama.chat(NAME, ASKED, format=schema, think=False, options={"seed": 0})
    assert Verdict.model_validate_json(reply.message.content)


def test_a_conversation_gives_the_same_tokens_in_every_dialect(tool_server, monkeypatch):
    calls, submit = [], tool_server.engine.submit
    monkeypatch.setattr(tool_server.engine, "submit", lambda asked: calls.append(asked) or submit(asked))
    system, made = (
        {"role": "system", "content": "Be brief"},
        {"name": "weather", "arguments": json.dumps(CITY)},
    )
    said = {"role": "assistant", "content": "One moment."}
    messages = [
        system,
        *ASKED,
        said | {"reasoning": THOUGHT, "tool_calls": [{"id": "c", "function": made}]},
        {"role": "tool", "tool_call_id": "c", "content": "Dry"},
    ]
    items = [
        *ASKED,
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]},
        said,
        {"type": "function_call", "call_id": "c", **made},
        {"type": "function_call_output", "call_id": "c", "output": "Dry"},
    ]
    blocks = [
        {"type": "thinking", "thinking": THOUGHT, "signature": "s"},
        {"type": "text", "text": "One moment."},
        {"type": "tool_use", "id": "c", "name": "weather", "input": CITY},
    ]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Dry"}]}
    turns = [*ASKED, {"role": "assistant", "content": blocks}, result]
    lines = [
        system,
        *ASKED,
        said | {"thinking": THOUGHT, "tool_calls": [{"function": {"name": "weather", "arguments": CITY}}]},
        {"role": "tool", "content": "Dry"},
    ]
    post = tool_server.post
    chat = post("/v1/chat/completions", messages=messages, tools=CHAT_TOOLS, seed=3, max_tokens=8)
    response = post(
        "/v1/responses",
        instructions="Be brief",
        input=items,
        tools=RESPONSES_TOOLS,
        seed=3,
        max_output_tokens=8,
    )
    message = post(
        "/v1/messages", system="Be brief", messages=turns, tools=ANTHROPIC_TOOLS, seed=3, max_tokens=8
    )
    line = post(
        "/api/chat", messages=lines, tools=CHAT_TOOLS, stream=False, options={"seed": 3, "num_predict": 8}
    )
    assert len({tuple(request.prompt_ids) for [request] in calls}) == 1
    assert THOUGHT in tool_server.engine.tokenizer.decode(calls[0][0].prompt_ids)
    texts = [
        response["output"][0]["content"][0]["text"],
        message["content"][0]["text"],
        line["message"]["content"],
    ]
    assert texts == [chat["choices"][0]["message"]["content"]] * 3
