import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file

from tests.core.simulation import check_integrity
from truestep import Engine, SamplingParams
from truestep.request import Request

VOCAB = 49152


def ids(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(100, VOCAB, count).tolist()


def request(prompt_ids, adapter=None, resumed=None, **sampling) -> Request:
    sampling = SamplingParams(**{"seed": 0, "logprobs": 2, "ignore_eos": True} | sampling)
    return Request(prompt_ids=prompt_ids, sampling=sampling, adapter=adapter, resumed=resumed)


def submit(engine: Engine, *arguments, **options):
    return engine._served.submit([request(*arguments, **options)])


def metric(engine: Engine, name: str, **labels: str) -> float:
    engine._served.core.between_steps(
        lambda: None
    ).result()  # a call's reader can wake before its step has ended
    return engine._served.registry.get_sample_value(f"truestep:{name}", labels) or 0


def assert_idle(engine: Engine) -> None:
    assert metric(engine, "kv_cache_blocks", state="used") == 0
    assert metric(engine, "num_requests_running") == metric(engine, "num_requests_waiting") == 0
    check_integrity(engine._served.core.scheduler.cache)


@contextmanager
def paused(engine: Engine) -> Iterator[None]:
    """Calls submitted inside arrive together."""
    stopped, resume = threading.Event(), threading.Event()
    engine._served.core.post(lambda: (stopped.set(), resume.wait()))
    stopped.wait()
    try:
        yield
    finally:
        resume.set()


def edited_copy(model: Path, folder: Path, name: str, index, value) -> Path:
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    tensors[name] = tensors[name].clone()
    tensors[name][index] = value
    save_file(tensors, folder / "model.safetensors")
    return folder
