"""The requests that /docs offers to copy, run by a shell against real servers."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.fleet.stand_ins import gateway_for
from tests.host.test_many_models import TEMPLATE, entry, hosting
from tests.server.browser import browsing, watched
from tests.support import embedders
from tests.support.families import save_family
from tests.support.models import save_lora
from tests.support.server import KEY, eventually
from tests.support.training import broadcast_packed, free_port, trained, trainer_group
from tests.support.vision import random_image
from truestep.server.app import server_operations
from truestep.server.examples import JOBS
from truestep.server.reference import reference_route
from truestep.server.settings import HttpSettings
from truestep.tools.cli.gateway_reference import gateway_operations

ROUTES = [route for examples in JOBS.values() for route in examples]


def routes_of(operations):
    return {f"{operation.method} {operation.path.replace(':path}', '}')}" for operation in operations}


def test_every_route_has_one_example():
    assert sorted(ROUTES) == sorted(routes_of(server_operations()) | routes_of(gateway_operations()))


def commands_at(browser, url):
    """What a user would copy, by route, in a tab that has the key."""
    with watched(browser) as page:
        page.add_init_script(f"sessionStorage.setItem('truestep-key', '{KEY}')")
        page.goto(f"{url}/docs")
        page.wait_for_selector("pre")
        routes, commands = (page.locator(x).all_text_contents() for x in ("section h3", "section pre"))
    return dict(zip(routes, commands, strict=True))


def replaced(command, *pairs):
    for example, ours in pairs:
        assert example in command
        command = command.replace(example, str(ours))
    return command


def run_all(commands, folder, special):
    """`special` has a function for each route whose example names something that the test must provide."""
    variables = {"PATH": os.environ["PATH"], "TRUESTEP_API_KEY": KEY}

    def run(command):
        assert ".example" not in command
        script = f"{command} --silent --show-error --include"
        done = subprocess.run(
            ["sh", "-c", script], cwd=folder, env=variables, capture_output=True, timeout=120
        )
        head, _, body = (
            done.stdout.decode().removeprefix("HTTP/1.1 100 Continue\r\n\r\n").partition("\r\n\r\n")
        )
        assert head.startswith("HTTP/1.1 200"), (command, body, done.stderr)
        assert "truestep-ignored-fields" not in head, (command, head)
        return body

    for route, command in commands.items():
        reply = special[route](command, run) if route in special else run(command)
        if route == "POST /v1/responses":
            variables["RESPONSE_ID"] = json.loads(reply)["id"]


@pytest.mark.slow
def test_every_example_works_on_a_server_and_on_a_gateway(vlm, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    chat = save_family(tmp_path / "step-100", "llama")
    save_lora(chat, tmp_path / "adapter")
    shutil.copy(chat / "model.safetensors", tmp_path)
    random_image(32, 32).save(tmp_path / "front.png")
    name = """org/it's "a" $model"""
    models = [
        entry("embed", embedders.save_tiny_model(tmp_path / "embed", "bert")),
        entry(name, chat, chat_template=TEMPLATE, enable_updates=True),
        entry("rerank", embedders.save_cross_encoder(tmp_path / "rerank", "bert")),
        entry("seeing", vlm, media_root=str(tmp_path)),
    ]
    weights = trained(chat, dtype=torch.float32).state_dict()
    group = {"master_address": "127.0.0.1", "master_port": free_port(), "world_size": 2}
    trainer = []

    def join_group(command, run):
        opened = pool.submit(trainer_group, group)
        run(replaced(command, ("trainer.example", "127.0.0.1"), ("29500", group["master_port"])))
        trainer.append(opened.result())

    def broadcast_all(command, run):
        for key, tensor in weights.items():
            sending = pool.submit(broadcast_packed, [tensor], trainer[0], 0)
            run(replaced(command, ("model.norm.weight", key), ("[4096]", list(tensor.shape))))
            sending.result()

    def as_replica(command, run):
        run(replaced(command, ("http://replica.example:8000", server.url)))

    special = {
        "POST /init_weight_transfer_engine": join_group,
        "POST /update_weights": broadcast_all,
        "POST /fleet/join": as_replica,
        "POST /fleet/leave": as_replica,
    }
    settings = {"api_key": KEY, "update_root": str(tmp_path), "weight_transfer": "gloo"}
    with browsing() as browser, hosting(*models, **settings) as server, ThreadPoolExecutor(1) as pool:
        commands = commands_at(browser, server.url)
        assert commands.keys() == routes_of(server_operations())
        run_all(commands, tmp_path, special)

        reference = reference_route(gateway_operations, HttpSettings(api_key=KEY))
        with gateway_for(server, api_key=KEY, more_routes=[reference]) as gateway:
            eventually(lambda: gateway.http.get("/health").is_success)
            commands = commands_at(browser, gateway.url)
            assert commands.keys() == routes_of(gateway_operations())
            run_all(commands, tmp_path, special)
