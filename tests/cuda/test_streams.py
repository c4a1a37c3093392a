"""The real `device.py` over a fake `torch.cuda`, under PyTorch's check of stream order."""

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
    ("owner", "wait", "race"),
    [
        (fake.Stream, "wait_event", "does not wait for aten::_to_copy"),
        (fake.Event, "synchronize", "the host does not wait for a download"),
        (torch.Tensor, "record_stream", "freed while another stream may use it"),
    ],
)
def test_the_check_notices_a_missing_wait(monkeypatch, owner, wait, race):
    with null_gpu(checks_order=True) as gpu, monkeypatch.context() as patch:
        patch.setattr(owner, wait, lambda *_: None)
        device = fake.device.Gpu(0)
        with device.working():
            device.download(device.upload(device.staging(4)) + 1)()
        assert gpu.races and all(race in found for found in gpu.races)
