"""Tensor parallelism over the CUDA back end: NCCL on two GPUs, or two threads that share the stand-in."""

import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from tests.cuda.support import ON_GPU
from tests.parallel.threads import ThreadCollectives, as_threads
from tests.support.models import save_lora
from truestep import Engine


class RecordedCollectives(ThreadCollectives):
    """A capture records them, and a rank that waits in one lets the other use the interpreter."""

    def __init__(self, rank, ranks, table, *others):
        from tests.cuda import stand_in

        super().__init__(rank, ranks, table, *others)
        self._capture = stand_in._capture
        vars(table).setdefault("turns", threading.Condition(stand_in._interpreting))
        table.barrier._cond = table.turns

    def _gather(self, x):
        gathered = x.new_empty(self._ranks, *x.shape)
        exchange = partial(self._exchange, x, gathered)
        if recorder := getattr(self._capture, "recorder", None):
            recorder.calls.append(exchange)
        else:
            exchange()
        return gathered

    def _exchange(self, x, gathered):
        gathered.copy_(super()._gather(x))


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_with_graphs_and_overlap_match_one(llama, tmp_path):
    pytest.importorskip("peft")
    settings = {"kv_cache_tokens": 128, "kv_cache_dtype": "float32", "max_num_batched_tokens": 8}
    settings |= {"adapter_path": str(save_lora(llama, tmp_path)), "max_logprobs": 2}
    gpus = {"device": "cuda", "dtype": "float32", "tensor_parallel_size": 2, "cudagraph_capture_sizes": [2]}
    prompts, options = (
        [[5, 290, 7], [200, 9]],
        {"max_tokens": 4, "seed": 3, "logprobs": 0, "ignore_eos": True},
    )
    with Engine(llama, backend="eager", threads=1, **settings) as engine:
        expected = engine.generate(prompts, **options)
    with (
        nullcontext() if ON_GPU else as_threads(RecordedCollectives),
        Engine(llama, **settings, **gpus) as engine,
    ):
        for ours, theirs in zip(engine.generate(prompts, **options), expected, strict=True):
            (got,), (wanted,) = ours.choices, theirs.choices
            assert got.token_ids == wanted.token_ids
            assert got.scores.token_logprobs == pytest.approx(wanted.scores.token_logprobs, abs=1e-3)
        assert engine._served.registry.get_sample_value("truestep:steps_total", {"mode": "graph"})
