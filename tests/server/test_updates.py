import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest

from tests.support.models import reference_logprobs, save_lora, save_tiny_llama
from tests.support.server import NAME, eventually, serving
from truestep.core.output import Call

LOAD, UNLOAD, UPDATE = "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/update_weights_from_disk"
IDS = list(range(300, 340))


@pytest.fixture(scope="module")
def root(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates") / "root"
    save_lora(tiny_model, folder / "a", seed=1)
    save_lora(tiny_model, folder / "b", seed=2)
    save_tiny_llama(folder / "next", seed=3)
    return folder


@pytest.fixture
def api(tiny_model, root):
    with serving(tiny_model, update_root=str(root)) as served:
        yield served


def score(api, model=NAME):
    reply = api.post("/v1/logprobs", model=model, prompt=IDS[:1], responses=[IDS[1:]])
    assert reply["model"] == model
    return reply["weights_version"], reply["data"][0]["token_logprobs"]


def reference(model, adapter=None):
    return pytest.approx(reference_logprobs(model, IDS, adapter)[np.arange(39), IDS[1:]], abs=0.02)


def test_updates_are_off_without_a_root(tiny_model):
    with serving(tiny_model) as api:
        for path in (LOAD, UNLOAD, UPDATE):
            assert "--update-root" in api.refusal(path, 403)["message"]


def test_adapters_load_reload_and_unload(api, tiny_model, root):
    base = score(api)
    api.post(LOAD, lora_name="student", lora_path="a")
    assert [model.id for model in api.openai.models.list()] == [NAME, "student"]
    assert score(api, "student")[1] == reference(tiny_model, root / "a")
    api.refusal(LOAD, lora_name="student", lora_path="b")
    api.post(LOAD, lora_name="student", lora_path=str(root / "b"), load_inplace=True)
    assert score(api, "student")[1] == reference(tiny_model, root / "b")
    assert score(api) == base
    api.post(UNLOAD, lora_name="student")
    api.refusal("/v1/completions", 404, model="student", prompt="Hi")
    api.refusal(UNLOAD, 404, lora_name="student")
    assert api.refusal(LOAD, lora_name=NAME, lora_path="a")["param"] == "lora_name"


def test_each_request_sees_one_version_and_names_it(api, root):
    old = score(api)
    with ThreadPoolExecutor(4) as pool:
        during = [pool.submit(score, api) for _ in range(24)]
        assert api.post(UPDATE, model_path="next", weight_version=7)["weights_version"] == "7"
    new = score(api)
    assert new == ("7", reference(root / "next"))
    assert all(reply.result() in (old, new) for reply in during)
    assert api.http.get("/health").json()["weights_version"] == "7"


def test_a_half_written_checkpoint_leaves_the_old_one_serving(api, root):
    weights = shutil.copytree(root / "next", root / "half") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:1_000_000])
    before = score(api)
    for folder in ("half", "a"):
        api.refusal(UPDATE, model_path=folder)
    api.refusal(LOAD, lora_name="x", lora_path="next")
    assert score(api) == before


def test_nothing_outside_the_root_is_read(api, root):
    outside = shutil.copytree(root / "a", root.with_name("root-sibling"))
    (root / "link").symlink_to(outside)
    (root / "loop").symlink_to(root / "loop")
    for path in (str(outside), "../root-sibling", "link", "loop", "missing", "a\0", "a" * 5000):
        assert "--update-root" in api.refusal(LOAD, lora_name="x", lora_path=path)["message"]
        assert "--update-root" in api.refusal(UPDATE, model_path=path)["message"]
    linked = shutil.copytree(root / "a", root / "linked") / "adapter_model.safetensors"
    linked.unlink()
    linked.symlink_to(outside / linked.name)
    api.refusal(LOAD, lora_name="x", lora_path="linked")
    assert api.engine.adapter_names == []


@pytest.mark.parametrize("ending", ["deadline", "client leaves"])
def test_an_update_that_gives_up_lets_held_requests_through(tiny_model, root, ending):
    def pending():
        return api.http.get("/health").json().get("pending_update")

    timeout = 0.05 if ending == "deadline" else 600
    with serving(tiny_model, update_root=str(root), update_timeout=timeout) as api:
        before, core = score(api), api.engine.core
        core._started[Call([], core.abort)] = None  # an earlier call that does not end
        if ending == "deadline":
            assert "--update-timeout" in api.refusal(UPDATE, 429, model_path="next")["message"]
            assert score(api) == before
        else:
            with ThreadPoolExecutor(1) as thread, closing(HTTPConnection(urlsplit(api.url).netloc)) as client:
                client.request("POST", UPDATE, '{"model_path": "next"}', {"Content-Type": "application/json"})
                eventually(lambda: core._idle_job)
                held = thread.submit(score, api)
                eventually(lambda: api.metric("truestep:num_requests_waiting"))
                assert pending()["calls_ahead"] == 1 and pending()["seconds_waited"] >= 0
                client.close()
                assert held.result() == before
        eventually(lambda: pending() is None)
