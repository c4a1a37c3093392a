import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.support.resume import check_resumes_anywhere, progress_of
from tests.support.server import serving
from truestep.engine.speculation.policy import DraftPlan, StepCosts

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": True}}


WORD = {"type": "string", "minLength": 1, "maxLength": 6}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": -3, "maximum": 120}),
    record(kind={"enum": ["a", "🦩", None, 2.5]}, done={"type": "boolean"}, tag={"const": 'x"\n'}),
    record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, size={"type": ["null", "boolean"]}),
    record(tree={"$ref": "#/$defs/Tree"})
    | {"$defs": {"Tree": {"anyOf": [{"type": "null"}, record(next={"$ref": "#/$defs/Tree"})]}}},
    {
        "type": "array",
        "items": {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 99},
        "maxItems": 3,
    },
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    {"oneOf": [record(is_a={"const": "cat"}, lives={"enum": [1, 9]}), record(is_a={"const": "dog"})]},
    {"allOf": [{"type": "number", "exclusiveMinimum": 0}, {"maximum": 1}]},
    {"type": "object", "additionalProperties": {"type": "string"}},
]


def test_two_hundred_sampled_replies_validate_or_say_length(api):
    ended = 0
    for seed, schema in enumerate(SCHEMAS):
        body = {"response_format": formatted(schema), "n": 20, "seed": seed, "max_tokens": 64}
        for choice in api.post(CHAT, messages=HELLO, **body)["choices"]:
            if choice["finish_reason"] != "length":
                reply = json.loads(choice["message"]["content"])
                jsonschema.validate(reply, schema, format_checker=jsonschema.FormatChecker())
                ended += 1
    assert ended >= 150


def test_a_model_that_would_pad_for_ever_ends(api):
    bias = {str(token): 100 for space in (" ", "\n", "\t") for token in api.tokenize(space)}
    body = {"response_format": formatted(record(ok={"type": "boolean"})), "logit_bias": bias, "n": 4}
    for choice in api.post(CHAT, messages=HELLO, **body)["choices"]:
        assert choice["finish_reason"] == "stop" and list(json.loads(choice["message"]["content"])) == ["ok"]


def test_every_route_that_takes_a_grammar(api):
    wanted = {"structured_outputs": {"regex": "[a-c]{2}-[0-9]"}, "max_tokens": 9}
    [drawn] = api.post("/inference/v1/generate", token_ids=[5], sampling_params=wanted)["choices"]
    texts = [
        api.post("/detokenize", tokens=drawn["token_ids"][:-1])["prompt"],
        api.post(CHAT, messages=HELLO, **wanted)["choices"][0]["message"]["content"],
        *[choice["text"] for choice in api.complete(["a", "b"], **wanted)["choices"]],
    ]
    assert all(re.fullmatch("[a-c]{2}-[0-9]", text) for text in texts)
    assert api.complete("a", response_format={"type": "json_object"})["choices"][0]["text"].startswith("{")


def test_a_stop_string_still_cuts_and_says_so(api):
    [choice] = api.complete("a", structured_outputs={"choice": ["one two"]}, stop=" t")["choices"]
    assert (choice["text"], choice["stop_reason"]) == ("one", " t")


def test_a_constrained_stream_resumes(api):
    body = {"messages": HELLO, "response_format": formatted(SCHEMAS[1]), "seed": 1, "logprobs": True}
    check_resumes_anywhere(api, CHAT, every=2, **body)
    resume = {"fingerprint": api.engine.fingerprint(), "choices": [{"index": 0, "output_ids": [500]}]}
    assert "grammar" in api.events(CHAT, resume=resume, **body)[-1]["error"]["message"]


def test_a_replica_that_speculates_finishes_a_constrained_stream(api, tiny_model, monkeypatch):
    def guess_all(self, chances, rows, spent=0.0):
        """Whatever the clock says."""
        lengths = list(map(len, chances))
        return DraftPlan(lengths, 1e3 * (1 + sum(lengths)))

    monkeypatch.setattr(StepCosts, "plan", guess_all)
    monkeypatch.setattr("truestep.engine.speculation.draft_model.PAYBACK", 0)

    def scores(events):
        choices = [event["choices"][0] for event in events]
        return [entry for choice in choices for entry in choice["logprobs"]["content"]]

    with serving(tiny_model, speculate=str(tiny_model)) as guessing:
        for schema in SCHEMAS[:5]:
            body = {"messages": HELLO, "response_format": formatted(schema), "seed": 1, "logprobs": True}
            whole = api.events(CHAT, resume={}, **body)
            rest = guessing.events(CHAT, resume=progress_of(whole[:3]), **body)
            assert scores(rest) == scores(whole[3:])
        assert guessing.metric("truestep:spec_decode_num_accepted_tokens_total")


def test_slow_grammars_hold_up_no_other_request(api, monkeypatch):
    compiling, release = threading.Event(), threading.Event()
    compile_source = api.engine.grammars.compile_source

    def slowly(*arguments):
        compiling.set()
        assert release.wait(60)
        return compile_source(*arguments)

    monkeypatch.setattr(api.engine.grammars, "compile_source", slowly)
    with ThreadPoolExecutor(12) as clients:
        slow = [clients.submit(api.complete, "a", structured_outputs={"choice": ["b"]}) for _ in range(12)]
        assert compiling.wait(60)
        assert api.complete("a", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
        release.set()
    assert {reply.result()["choices"][0]["text"] for reply in slow} == {"b"}


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"response_format": formatted({"type": "strng"})}, "response_format", "strng"),
        ({"response_format": formatted({"$ref": "#/$defs/Gone"})}, "response_format", "Gone"),
        ({"response_format": formatted({"not": WORD})}, "response_format", "not"),
        ({"response_format": formatted(7)}, "response_format", "as an object"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
        ({"response_format": {"type": "xml"}}, "response_format.type", "json_object"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "unclosed"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos", "grammar"),
        ({"structured_outputs": {"regex": "a"}, "min_tokens": 1}, "min_tokens", "grammar"),
        (
            {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
            "structured_outputs",
            "not both",
        ),
    ],
)
def test_a_bad_grammar_is_refused_before_the_stream(api, body, param, cause):
    error = api.refusal(CHAT, messages=HELLO, stream=True, **body)
    assert error["param"] == param and cause in error["message"]
