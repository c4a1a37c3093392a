"""People cannot edit what their apps send, so all that has a meaning gets it."""

import json
import shutil

import pytest

from tests.support.embedders import save_tiny_model
from tests.support.server import KEY, serving

PATH, CHAT = "/v1/completions", "/v1/chat/completions"
ORIGIN = "http://localhost:5173"


@pytest.fixture(scope="module")
def coder(tiny_model, tmp_path_factory):
    """A strict server, whose model has StarCoder's fill-in tokens in place of three of its own."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("coder"), dirs_exist_ok=True)
    names = {"<reponame>": "<fim_prefix>", "<file_sep>": "<fim_suffix>", "<filename>": "<fim_middle>"}
    for file in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        for old, new in names.items():
            file.write_text(file.read_text().replace(old, new))
    with serving(folder, strict_fields=True, allowed_origins=[f"{ORIGIN}/"], api_key=KEY) as served:
        yield served


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"top_p": 0}, {"temperature": 0}),
        ({"top_k": 40.0, "n": 1.0}, {"top_k": 40}),
        ({"stop": [""]}, {}),
        ({"stop": ""}, {}),
        ({"model": ""}, {}),
        ({"repeat_penalty": 0.1}, {"repetition_penalty": 0.1}),
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"logit_bias": [[300, 100], [301, False]]}, {"logit_bias": {"300": 100, "301": -100}}),
        ({"guided_choice": ["a b", "c"]}, {"structured_outputs": {"choice": ["a b", "c"]}}),
        ({"grammar": 'root ::= "x" | "y"'}, {"structured_outputs": {"grammar": 'root ::= "x" | "y"'}}),
        ({"grammar": ""}, {}),
        ({"grammar": "", "json_schema": {"const": 7}}, {"json_schema": {"const": 7}}),
        ({"guided_choice": ["a b"], "structured_outputs": {"choice": None}}, {"guided_choice": ["a b"]}),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, {"json_schema": {"const": 7}}),
        ({"typical_p": 1.0, "mirostat": 0}, {}),
    ],
)
def test_other_servers_names_and_values_keep_their_meaning(api, theirs, ours):
    assert api.complete("Hi", seed=1, **theirs)["choices"] == api.complete("Hi", seed=1, **ours)["choices"]


def test_two_constraints_under_other_names_are_refused(api):
    error = api.refusal(PATH, prompt="Hi", guided_regex="a", guided_choice=["b"])
    assert "exactly one of" in error["message"]


@pytest.mark.parametrize("order", [list, reversed])
def test_anthropics_output_format_holds_beside_an_effort(api, order):
    schema = {"type": "json_schema", "schema": {"const": 7}}
    fields = dict(order([("output_format", schema), ("output_config", {"effort": "low"})]))
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, **fields}
    assert api.http.post("/v1/messages", json=body).json()["content"] == [{"type": "text", "text": "7"}]


def test_a_seed_of_minus_one_is_random(api):
    assert api.complete("Hi", seed=-1)["choices"] != api.complete("Hi", seed=-1)["choices"]


@pytest.mark.parametrize("max_tokens", [-1, 32000])
def test_a_reply_ends_where_the_context_does(api, max_tokens):
    reply = api.complete([300] * 508, max_tokens=max_tokens, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (512, "length")


def test_a_prompt_is_not_cut_to_nothing_for_the_sake_of_max_tokens(api):
    error = api.refusal(PATH, prompt="Hi there", max_tokens=32000, truncate_prompt_tokens=-1)
    assert error["code"] == "context_length_exceeded"


def test_a_long_conversation_has_the_code_that_clients_look_for(api):
    for messages in ([{"role": "user", "content": " word" * 600}], [{"role": "user", "content": ""}] * 600):
        error = api.refusal(CHAT, messages=messages)
        assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")


def test_half_a_surrogate_pair_is_a_replacement_character(api):
    content = json.dumps({"prompt": "a\ud83d \\ud83d 🦩 \ude00\\"})
    reply = api.http.post("/tokenize", content=content, headers={"Content-Type": "application/json"})
    assert reply.json()["tokens"] == api.tokenize("a\ufffd \\ud83d 🦩 \ufffd\\")


def test_unknown_fields_are_named_in_a_header_and_once_in_the_log(api, caplog):
    message = {"role": "user", "content": "Hi", "id": 1, "cache_control": {}, "mood": "fine"}
    for _ in range(2):
        reply = api.http.post(CHAT, json={"messages": [message], "max_tokens": 1, "odd\r\nname": 1})
        assert reply.status_code == 200 and reply.headers["truestep-ignored-fields"] == "odd%0D%0Aname, mood"
    assert caplog.text.count("ignores mood") == 1


def test_every_unsupported_field_is_named_at_once(api):
    message = api.refusal(PATH, prompt="Hi", best_of=2, mirostat=2, typical_p=0.5)["message"]
    assert all(name in message for name in ("best_of", "mirostat", "typical_p"))


def test_strict_fields_refuses_unknown_ones(coder):
    error = coder.refusal(PATH, prompt="Hi", temprature=0, user="me")
    assert error["param"] == "temprature" and "--strict-fields" in error["message"]


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("/chat/completions", CHAT),
        ("/v1/v1/messages", "/v1/messages"),
        ("/v1/completion", PATH),
        ("/v1/api/chat", "/api/chat"),
        ("/v1/model", "/v1/models"),
    ],
)
def test_a_wrong_path_suggests_the_right_one(api, path, meant):
    assert api.refusal(path, 404)["message"].endswith(f"did you mean {meant}?")


def test_a_route_that_we_lack_is_not_taken_for_a_typo(api):
    assert api.http.post("/api/pull").json()["error"].endswith("/docs lists the routes")


def test_only_allowed_origins_may_call(api, coder):
    def preflight(server, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
        reply = server.http.options(CHAT, headers={"Origin": origin, "Authorization": "", **asked})
        return reply.is_success and reply.headers.get("access-control-allow-origin")

    assert preflight(coder, ORIGIN) == ORIGIN
    assert not preflight(coder, "http://localhost:1") and not preflight(api, ORIGIN)
    for key, status in ((KEY, 200), ("wrong", 401)):  # a page must be able to read an error too
        headers = {"Origin": ORIGIN, "Authorization": f"Bearer {key}"}
        reply = coder.http.post(PATH, json={"prompt": "Hi", "stream": True}, headers=headers)
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, ORIGIN)


def test_a_suffix_goes_between_the_fill_in_tokens(coder):
    [choice] = coder.complete("def f(", suffix="):", max_tokens=1, return_token_ids=True)["choices"]
    assert choice["prompt_token_ids"] == coder.tokenize("<fim_prefix>def f(<fim_suffix>):<fim_middle>")
    assert "insert" in coder.post("/api/show")["capabilities"]


def test_another_tokenizers_ids_are_not_embedded_unannounced(tmp_path):
    with serving(save_tiny_model(tmp_path / "bert", "bert"), kv_cache_tokens=None) as api:
        assert api.http.get("/v1/models").json()["data"][0]["task"] == "embed"
        own = api.tokenize("A cat")
        assert "truestep-warning" not in api.http.post("/v1/embeddings", json={"input": [own]}).headers
        reply = api.http.post("/v1/embeddings", json={"input": [own[1:-1]]})
        refusal = api.refusal("/v1/embeddings", input=[[100257]])["message"]
    assert all("check_embedding_ctx_length=False" in x for x in (reply.headers["truestep-warning"], refusal))
