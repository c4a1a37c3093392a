"""TRL's real trainers, with a real `truestep serve` as their server."""

import importlib
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback

import truestep
from tests.fleet.stand_ins import gateway_for
from tests.support.families import load_reference, save_family
from tests.support.server import KEY, Api, serving, serving_command
from tests.support.training import (
    broadcast_packed,
    free_port,
    served_scores,
    trainer_group,
    trainer_scores,
)
from truestep.fleet.trl import _CHECKING, _is_vllm_available

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

STEPS = 5
PROMPTS = Dataset.from_dict({"prompt": [[{"role": "user", "content": f"Count to {n}"}] for n in range(16)]})


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("student"), "qwen3", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def server(student, tmp_path_factory):
    flags = [
        "--weight-transfer",
        "gloo",
        "--kv-cache-dtype",
        "float32",
        "--kv-cache-tokens",
        "4096",
        "--threads",
        "1",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("TRUESTEP_API_KEY", KEY)
        log = tmp_path_factory.mktemp("server") / "log"
        with serving_command([str(student), *flags], log) as (_, url), closing(Api(url, KEY)) as api:
            yield api


@pytest.fixture
def restored(monkeypatch):
    """Whatever is patched in TRL is undone after the test."""
    for module in map(importlib.import_module, _CHECKING):
        monkeypatch.setattr(module, "is_vllm_available", module.is_vllm_available)
        for owner in filter(None, map(vars(module).get, ("VLLMClient", "WeightTransferClient"))):
            for name, method in vars(owner).copy().items():
                if not name.startswith("__"):
                    monkeypatch.setattr(owner, name, method)


@pytest.fixture
def by_stream(restored):
    truestep.patch_trl()


@pytest.fixture
def by_broadcast(restored, monkeypatch):
    """TRL's own code calls the routes. Only vLLM's NCCL helpers, and the need for a GPU, are replaced."""
    from trl.generation import vllm_client, vllm_generation

    class Keyed(vllm_client.requests.Session):
        def request(self, *arguments, **options):
            return super().request(*arguments, headers={"Authorization": f"Bearer {KEY}"}, **options)

    def produce(iterator, group, src, post_iter_func):
        broadcast_packed(map(post_iter_func, iterator), group.gloo)

    gpu = SimpleNamespace(type="cuda", index=None)
    replacements = {
        "is_vllm_available": _is_vllm_available,
        "_HAS_STATEFUL_TRAINER_ENGINE": True,
        "get_ip": lambda: "127.0.0.1",
        "open_trainer_endpoint": lambda info: SimpleNamespace(
            gloo=trainer_group(info), group=SimpleNamespace()
        ),
        "packed_nccl_broadcast_producer": produce,
        "torch": SimpleNamespace(device=lambda *_: gpu, float32=torch.float32),
    }
    for name, value in replacements.items():
        monkeypatch.setattr(vllm_client, name, value, raising=False)
    monkeypatch.setattr(vllm_generation, "is_vllm_available", _is_vllm_available)
    monkeypatch.setattr(vllm_client.requests, "Session", Keyed)


class Comparison(TrainerCallback):
    """A trainer sends a step's weights before it next generates, so they are compared as that step ends."""

    def __init__(self, servers, model):
        self.servers, self.expected, self.served = servers, [trainer_scores(model)], []

    def on_step_end(self, args, state, control, model, **_):
        self.served.append(list(map(served_scores, self.servers)))
        self.expected.append(trainer_scores(model))


def train(trainer, *servers):
    trainer.add_callback(comparison := Comparison(servers, trainer.model))
    trainer.train()
    expected = np.array(comparison.expected[:-1])
    assert len(expected) == 1 + STEPS
    assert np.abs(comparison.served - expected[:, None]).max() < 0.001
    assert np.abs(np.diff(expected, axis=0)).max(axis=1).min() > 0.01, "a step left the weights as they were"


def arguments(server, folder):
    return {
        "output_dir": str(folder),
        "use_vllm": True,
        "vllm_mode": "server",
        "vllm_server_base_url": server.url,
        "vllm_group_port": free_port(),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "max_steps": 1 + STEPS,
        "learning_rate": 3e-3,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 4,
        "max_completion_length": 8,
        "save_strategy": "no",
        "report_to": "none",
    }


def grpo(server, student, folder, lora=False):
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    def low_ids(completion_ids, **_):
        return [-float(np.mean(ids)) for ids in completion_ids]

    return GRPOTrainer(
        load_reference(student),
        low_ids,
        GRPOConfig(num_generations=4, logging_steps=1, **arguments(server, folder)),
        PROMPTS,
        processing_class=AutoTokenizer.from_pretrained(student),
        peft_config=LoraConfig(target_modules="all-linear") if lora else None,
    )


@pytest.mark.parametrize(("transfer", "lora"), [("stream", False), ("stream", True), ("broadcast", False)])
def test_grpo_trains(server, student, tmp_path, request, transfer, lora):
    request.getfixturevalue(f"by_{transfer}")
    trainer = grpo(server, student, tmp_path, lora)
    train(trainer, server)
    gaps = [log["sampling/sampling_logp_difference/max"] for log in trainer.state.log_history[:-1]]
    assert max(gaps) < 0.001  # TRL's own comparison, on the tokens that were sampled


def test_grpo_trains_through_a_gateway(server, student, tmp_path, by_stream):
    settings = {"weight_transfer": "stream", "kv_cache_dtype": "float32", "served_model_name": str(student)}
    with (
        serving(student, api_key=KEY, **settings) as other,
        gateway_for(server, other, api_key=KEY) as gateway,
    ):
        train(grpo(gateway, student, tmp_path), gateway, server, other)


def test_grpo_sends_only_its_adapter_to_servers_that_read_its_folder(student, tmp_path, by_stream):
    with (
        serving(student, update_root=str(tmp_path), kv_cache_dtype="float32") as server,
        gateway_for(server) as gateway,
    ):
        trainer = grpo(gateway, student, tmp_path, lora=True)
        trainer.train()
        [adapter] = server.engine.adapter_names
        assert served_scores(server, model=adapter) != pytest.approx(served_scores(server), abs=0.01)
    gaps = [log["sampling/sampling_logp_difference/max"] for log in trainer.state.log_history[:-1]]
    assert len(gaps) == 1 + STEPS and max(gaps) < 0.001


def test_distillation_trains(server, student, tmp_path, by_stream):
    from trl import DistillationConfig, DistillationTrainer

    trainer = DistillationTrainer(
        load_reference(student),
        teacher_model=load_reference(save_family(tmp_path / "teacher", "qwen3", seed=1)),
        args=DistillationConfig(**arguments(server, tmp_path)),
        train_dataset=PROMPTS,
        processing_class=AutoTokenizer.from_pretrained(student),
    )
    train(trainer, server)


def test_tensors_that_are_sent_one_by_one_make_one_update(server, student, by_stream):
    from trl.generation.vllm_client import VLLMClient

    client, model, before = VLLMClient(server.url), load_reference(student), served_scores(server)
    with client.weight_update():
        for name, parameter in model.named_parameters():
            client.update_named_param(name, parameter.data.mul_(1.1))
        assert served_scores(server) == before
    assert served_scores(server) == pytest.approx(trainer_scores(model), abs=0.001)


def test_the_asynchronous_trainers_pause_and_send(server, student, by_stream, monkeypatch):
    import requests
    from accelerate import PartialState
    from trl.generation import async_vllm_client
    from trl.generation.weight_transfer import WeightTransferClient

    with requests.Session() as keyed:  # this client of TRL's has no way to send a key
        keyed.headers["Authorization"] = f"Bearer {KEY}"
        monkeypatch.setattr(async_vllm_client, "requests", keyed)
        PartialState(cpu=True)
        model = load_reference(student)
        names, shapes = zip(*((name, list(x.shape)) for name, x in model.named_parameters()), strict=True)
        info = {"names": names, "dtype_names": ["float32"] * len(names), "shapes": shapes}
        transfer = WeightTransferClient(async_vllm_client.AsyncVLLMClient(server.url), info)
        transfer.init_weight_transfer()
        transfer.pause()
        transfer.send_weights((name, x.data.mul_(0.9)) for name, x in model.named_parameters())
        transfer.resume()
        transfer.destroy()
    assert served_scores(server) == pytest.approx(trainer_scores(model), abs=0.001)
