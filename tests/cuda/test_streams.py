"""The real `device.py` over a fake `torch.cuda`, under PyTorch's check of stream order."""

from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest
import torch

from tests.null_gpu import gpu as fake
from tests.null_gpu import null_gpu
from truestep import Engine


def races_while_serving(model):
    settings = {"device": "cuda", "cudagraph_capture_sizes": [2], "max_num_batched_tokens": 4}
    with null_gpu(checks_order=True) as gpu:
        with Engine(model, kv_cache_tokens=64, **settings) as engine:
            reply = engine.generate([5, 6, 7], max_tokens=3, n=2, presence_penalty=1)
        assert reply.choices[1].token_ids == [1, 1, 1] and gpu.replays
        return gpu.races


def test_streams_wait_for_each_other(llama):
    assert races_while_serving(llama) == []


@pytest.mark.parametrize(
    ("owner", "removed", "race"),
    [
        (fake.Stream, "wait_event", "does not wait for aten::_to_copy"),
        (fake.Event, "synchronize", "the host does not wait for a download"),
        (torch.Tensor, "record_stream", "freed while another stream may use it"),
    ],
)
def test_the_check_notices_a_missing_wait(monkeypatch, owner, removed, race):
    with null_gpu(checks_order=True) as gpu, monkeypatch.context() as patch:
        patch.setattr(owner, removed, lambda *_: None)
        device = fake.device.Gpu(0)
        with device.working():
            device.download(device.upload(device.staging(4)) + 1)()
        assert gpu.races and all(race in found for found in gpu.races)


def test_no_two_models_capture_or_work_on_one_stream_however_many_have_come_and_gone():
    def streams_of(device):
        with device.working():
            return device.capture(lambda: gpu.thread.stream)[1], gpu.thread.stream

    with null_gpu(tracked=False) as gpu:
        capturing, working = streams_of(lasting := fake.device.Gpu(0))
        for _ in range(70):
            later = streams_of(fake.device.Gpu(0))
            assert later[0] not in (capturing, working) and later[1] != capturing
        lasting.close()


def test_other_models_neither_capture_nor_free_memory_during_a_capture(monkeypatch):
    with null_gpu(tracked=False) as gpu, ThreadPoolExecutor() as threads:
        ours, other, events = fake.device.Gpu(0), fake.device.Gpu(0), []
        monkeypatch.setattr(gpu, "empty_cache", lambda: events.append("freed"))

        def step():
            captured = partial(events.append, "captured")
            wait([threads.submit(other.release_memory), threads.submit(other.capture, captured)], 0.1)
            events.append("ours")

        ours.capture(step)
        threads.shutdown()
    assert events[0] == "ours" and len(events) == 3
