"""A worker's side: what it refuses, and what it keeps."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pytest
import safetensors.numpy

from tests.encoders.helpers import PATIENCE, Jobs, Worker, working
from tests.support.server import eventually
from truestep.backends.protocol import LowRank
from truestep.config import EngineConfig, Limits
from truestep.errors import CheckpointError, EncoderUnavailableError, InvalidRequestError
from truestep.vision import wire
from truestep.vision.protocol import Encoding
from truestep.vision.worker import EncoderWorker


def identity(worker: Worker) -> dict[str, str]:
    return {wire.IDENTITY_HEADER: wire.to_json(worker.core.identity)}


def post(worker: Worker, encoding: Encoding, **changes: Any) -> httpx.Response:
    job = replace(wire.ImageJob(encoding.image.key, dict(encoding.image.options)), **changes)
    headers = identity(worker) | {wire.JOB_HEADER: wire.to_json(job)}
    return worker.http.post("/encode", content=encoding.image.data, headers=headers)


def test_a_model_with_no_tower_is_refused(tiny_model: Path) -> None:
    with pytest.raises(CheckpointError, match=r"tiny-llama .* has no vision tower"):
        EncoderWorker(EngineConfig(model=str(tiny_model)))


def test_only_health_is_open(vlm: Path, jobs: Jobs) -> None:
    with working(vlm, api_key="key") as worker:
        assert worker.http.get("/health").json().items() >= {"ok": True, "weights": jobs.weights}.items()
        for route in ("GET /identity", "GET /metrics", "POST /encode", "PUT /adapters/a"):
            assert worker.http.request(*route.split()).status_code == 401
        metrics = worker.http.get("/metrics", headers={"Authorization": "Bearer key"})
        assert "truestep:encoder_images_total 0" in metrics.text


def test_malformed_jobs_are_refused(jobs: Jobs, worker: Worker) -> None:
    encoding = jobs.make(0)
    assert worker.http.post("/encode").status_code == 400
    for job in ("", "[]", '{"key": 1, "options": {}}', "[" * 5000):
        reply = worker.http.post("/encode", headers=identity(worker) | {wire.JOB_HEADER: job})
        assert reply.status_code == 400
    assert post(worker, encoding, options={"no_such_option": 1}).status_code == 400
    assert post(worker, encoding, key="of other pixels").status_code == wire.OTHER_IDENTITY
    assert post(worker, encoding, adapter="absent").status_code == wire.UNKNOWN_ADAPTER
    assert post(worker, encoding).status_code == 200
    eventually(lambda: worker.metric("requests") == 0)


def test_malformed_adapters_are_refused(jobs: Jobs, worker: Worker) -> None:
    name, change = next(iter(jobs.adapter().changes.items()))
    down, up = change.down, change.up
    decoder = next(site for site in worker.core._sites.values() if not site.in_tower)
    cases = [
        (b"not tensors", "not safetensors"),
        (wire.pack_adapter({}), "one or more"),
        (safetensors.numpy.save({f"{name}.down": down}), "MATRIX.up"),
        (wire.pack_adapter({name: LowRank(down.astype(np.float16), up)}), "float32"),
        (wire.pack_adapter({decoder.matrix: change}), "does not have"),
        (wire.pack_adapter({name: LowRank(down[:, 1:], up)}), "shapes"),
        (wire.pack_adapter({name: LowRank(down, up[1:])}), "shapes"),
        (wire.pack_adapter({name: LowRank(down[1:], up)}), "shapes"),
        (wire.pack_adapter({name: LowRank(down[:0], up[:, :0])}), "shapes"),
        (wire.pack_adapter({name: LowRank(down.repeat(65, 0), up.repeat(65, 1))}), "--max-lora-rank"),
        (wire.pack_adapter({name: LowRank(down, up * np.nan)}), "NaN"),
    ]
    for body, cause in cases:
        reply = worker.http.put("/adapters/a", content=body, headers=identity(worker))
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    assert worker.metric("adapters") == 0


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"limits": Limits(max_image_bytes=100)}, "--max-image-bytes"),
        ({"limits": Limits(max_image_pixels=100)}, "--max-image-pixels"),
        ({"limits": Limits(max_image_patches=1)}, "--max-image-patches"),
        ({"max_adapter_size": 100}, "--max-adapter-size"),
    ],
)
def test_a_limit_names_its_flag(jobs: Jobs, vlm: Path, options: dict[str, Any], flag: str) -> None:
    with working(vlm, **options) as worker, jobs.connect(worker.url) as remote:
        error = remote.submit(jobs.make(0, jobs.adapter())).exception(PATIENCE)
        assert isinstance(error, InvalidRequestError)
        assert flag in str(error)


def test_a_full_queue_refuses_images_but_not_probes(jobs: Jobs, vlm: Path) -> None:
    with working(vlm, limits=Limits(max_waiting_calls=1)) as worker, jobs.connect(worker.url) as remote:
        with worker.busy():
            first = remote.submit(jobs.make(0))
            eventually(lambda: worker.metric("requests") == 1)
            with pytest.raises(EncoderUnavailableError, match="--max-waiting-calls"):
                remote.submit(jobs.make(1)).result(PATIENCE)
            assert worker.http.get("/identity").status_code == 200
            assert remote.states[0]["live"]
        jobs.check(jobs.make(0), first)


def test_waiting_images_are_batched(jobs: Jobs, vlm: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    with working(vlm, max_encoder_batch=3) as worker, jobs.connect(worker.url) as remote:
        local, sizes = worker.core._local, []
        encode = local._encode
        monkeypatch.setattr(local, "_encode", lambda x, slot: sizes.append(len(x)) or encode(x, slot))
        with worker.busy():
            futures = [remote.submit(jobs.make(0))]
            eventually(lambda: sizes)
            futures += [remote.submit(jobs.make(seed)) for seed in range(1, 6)]
            eventually(lambda: len(local._queue) == 5)
        for seed, future in enumerate(futures):
            jobs.check(jobs.make(seed), future)
    assert sizes == [1, 3, 2]


def test_adapters_in_use_outlast_the_spare_ones(jobs: Jobs, vlm: Path) -> None:
    with working(vlm, spare_adapters=1) as worker, jobs.connect(worker.url) as remote:
        jobs.run(remote, jobs.make(0, jobs.adapter(1)))
        with worker.core._adapters.using("times-1"):
            for scale in (2, 3, 2):
                jobs.run(remote, jobs.make(scale, jobs.adapter(scale)), jobs.make(9 + scale, jobs.adapter()))
            assert worker.metric("adapters") == 2
            assert worker.metric("adapter_uploads_total") == 3
        assert worker.metric("adapters") == 1


def test_more_adapters_at_once_than_are_kept(jobs: Jobs, vlm: Path) -> None:
    with working(vlm, spare_adapters=1) as worker, jobs.connect(worker.url) as remote:
        jobs.run(remote, *(jobs.make(seed, jobs.adapter(1 + seed % 8)) for seed in range(32)))
        assert worker.metric("adapters") == 1


def test_the_cache_keeps_to_its_size(jobs: Jobs, vlm: Path) -> None:
    encodings = [jobs.make(seed, do_image_splitting=False) for seed in range(3)]
    size = len(wire.pack_embeddings(jobs.local(encodings[0])))
    with working(vlm, encoder_cache_size=2 * size) as worker:
        for index in (0, 1, 0, 2, 0, 1):
            assert post(worker, encodings[index]).status_code == 200
        assert (worker.metric("cache_hits_total"), worker.metric("cache_bytes")) == (2, 2 * size)
