"""`truestep bench`, against stand-ins and a real server."""

import pytest

from tests.support.server import serving
from truestep.tools.cli.main import main


def test_servers_get_the_same_prompts_and_each_round_new_ones(stand_in, bench, capsys):
    a, b = stand_in(), stand_in()
    [result] = bench(f"a={a.url} {b.url}/v1/ --input-tokens 20 --requests 2 --rounds 2 --max-token-id 600")
    assert a.bodies == b.bodies
    assert len(set(map(tuple, a.prompts))) == 4
    assert all(len(prompt) == 20 and min(prompt) >= 300 and max(prompt) <= 600 for prompt in a.prompts)
    assert [entry["server"] for entry in result["figures"]] == ["a", b.url.removeprefix("http://")]
    for entry in result["figures"]:
        assert len(entry["rounds"]) == 2
        assert set(entry["first_token_ms"]) == set(entry["between_tokens_ms"]) == {"p50", "p90", "p99"}
    assert f"{result['ratio']:.2f}" in capsys.readouterr().out


def test_only_a_seed_repeats_the_prompts(stand_in, bench):
    server = stand_in()
    for flags in ("--seed 1", "--seed 1", "", ""):
        bench(f"{server.url} --requests 1 --rounds 1 {flags}")
    assert server.prompts[0] == server.prompts[1]
    assert server.prompts[2] != server.prompts[3]


@pytest.mark.parametrize(
    ("name", "requests", "prompt", "distinct", "output", "extra"),
    [
        ("prefill", 1, 512, 1, 1, {}),
        ("decode", 1, 4, 1, 96, {}),
        ("batch", 16, 32, 16, 64, {}),
        ("rollouts", 8, 384, 1, 48, {}),
        ("teacher", 8, 448, 8, 1, {"prompt_logprobs": 1}),
    ],
)
def test_a_preset_sends_its_requests_at_once(
    stand_in, bench, name, requests, prompt, distinct, output, extra
):
    server = stand_in(together=requests)
    [result] = bench(f"{server.url} --workload {name} --rounds 1")
    assert [len(ids) for ids in server.prompts] == [prompt] * requests
    assert len(set(map(tuple, server.prompts))) == distinct
    sampling = {"temperature": 1, "top_k": 40, "top_p": 1, "min_p": 0, "ignore_eos": True}
    sent = {"model": "stand-in", "prompt": server.prompts[0], "max_tokens": output, **sampling, **extra}
    assert server.bodies[0] == sent
    assert result["ratio"] is result["figures"][0]["first_token_ms"] is None


def test_deep_continues_a_prompt_that_was_sent_before(stand_in, bench):
    server = stand_in()
    bench(f"{server.url} --workload deep --rounds 1")
    assert [(len(body["prompt"]), body["max_tokens"]) for body in server.bodies] == [(2048, 1), (2049, 64)]
    assert server.prompts[1][:-1] == server.prompts[0]


@pytest.mark.parametrize(("flags", "together"), [("--concurrency 3", 3), ("--rate 1000", 12)])
def test_requests_in_flight(stand_in, bench, flags, together):
    server = stand_in(together=together)
    bench(f"{server.url} --requests 12 --rounds 1 {flags}")
    assert (len(server.bodies), server.most_in_flight) == (12, together)


@pytest.mark.parametrize("streaming", ["--stream", "--no-stream"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("short", "asked for 1 tokens, got 0"),
        ("no usage", "without a count"),
        ("no scores", "scores of 448 prompt tokens, got 0"),
        ("refuse", "HTTP 503: out of slots"),
        ("error", "the engine died"),
        ("garbage", "not in OpenAI's format"),
        ("hang up", "the connection broke"),
    ],
)
def test_a_bad_reply_voids_only_that_server(stand_in, bench, capsys, fault, reason, streaming):
    bad = stand_in(fault)
    [result] = bench(f"{stand_in().url} {bad.url} --workload teacher {streaming}")
    good, void = result["figures"]
    assert good["tokens_per_second"] and good["error"] is None
    assert void["tokens_per_second"] is result["ratio"] is None
    assert reason in void["error"] and reason in capsys.readouterr().out
    assert len(bad.bodies) <= 8


def test_the_status_is_1_when_the_first_server_is_void(stand_in, bench):
    [result] = bench(f"{stand_in('silent').url} --timeout 1", status=1)
    assert result["figures"][0]["error"] == "round 1: it sent nothing for 1 s"


def test_the_key_is_sent_but_not_saved(stand_in, bench, tmp_path, capsys):
    server = stand_in(key="sesame")
    assert main(["bench", server.url]) == 1
    assert "HTTP 401" in capsys.readouterr().err
    bench(f"{server.url} --api-key sesame")
    assert "sesame" not in (tmp_path / "bench.json").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("localhost", "NAME=URL"),
        ("{url} {url}", "the same name"),
        ("{url} --workload decode,nope", "no workload 'nope'"),
        ("{url} --workload decode --requests 2", "drop --requests"),
        ("{url} --rate 2 --concurrency 2", "not both"),
        ("{url} --rate nan", "--rate must be a number above 0"),
        ("{url} --rounds 0", "--rounds"),
        ("{url} --api-key é", "ASCII"),
        ("{url} --json {folder}/absent/out.json", "cannot write"),
    ],
)
def test_a_mistake_is_one_line_before_any_round(stand_in, tmp_path, capsys, arguments, message):
    server = stand_in()
    assert main(["bench", *arguments.format(url=server.url, folder=tmp_path).split()])
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not server.bodies


def test_a_real_server(tiny_model, bench):
    with serving(tiny_model, api_key="sesame") as served:
        common = f"{served.url} --api-key sesame --rounds 1"
        [custom] = bench(f"{common} --concurrency 2 --input-tokens 8 --output-tokens 4")
        teacher, deep = bench(f"{common} --workload teacher,deep --stream", status=1)
    assert custom["figures"][0]["between_tokens_ms"]
    assert teacher["figures"][0]["tokens_per_second"]
    assert "HTTP 400" in deep["figures"][0]["error"]  # the model's context is too short
