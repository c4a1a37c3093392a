"""A server's side: which worker gets an image, and what happens when one cannot take it."""

import subprocess
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from tests.encoders.helpers import PATIENCE, Jobs, Worker, working
from tests.support.server import eventually, serving
from tests.support.vision import save_tiny_vlm, save_vlm_lora
from truestep.errors import ConfigError, EncoderUnavailableError, EngineStoppedError, InvalidRequestError
from truestep.net import peers
from truestep.server.listener import reserve, url_of
from truestep.vision import wire


@pytest.fixture(autouse=True)
def frequent_probes(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(peers.LONGEST_PAUSE, "down", 0.05)
    for name in ("TICK_SECONDS", "SILENCE_SECONDS", "PROBE_INTERVAL"):
        monkeypatch.setattr(peers, name, 0.02)


@pytest.fixture
def probes(monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """The URL of each probe that has ended."""
    probe, urls = peers.Peer.probe, []

    async def recorded(self: peers.Peer) -> None:
        await probe(self)
        urls.append(self.url)

    monkeypatch.setattr(peers.Peer, "probe", recorded)
    return urls


def test_remote_and_cached_embeddings_have_the_local_bits(jobs: Jobs, worker: Worker) -> None:
    encodings = [jobs.make(seed, adapter) for seed in range(3) for adapter in (None, jobs.adapter())]
    encodings.append(jobs.make(0, do_image_splitting=False))
    assert not np.array_equal(jobs.local(encodings[0]), jobs.local(encodings[1]))
    with jobs.connect(worker.url) as remote:
        jobs.run(remote, *encodings)
        jobs.run(remote, *encodings)
    assert worker.metric("images_total") == worker.metric("cache_hits_total") == len(encodings)
    assert worker.metric("adapter_uploads_total") == 1


def test_a_cache_salt_reaches_the_worker_s_cache(jobs: Jobs, worker: Worker) -> None:
    salts = [None, "", "tenant", "é\n" * 50_000]
    with jobs.connect(worker.url) as remote:
        for hits in (0, len(salts)):
            jobs.run(remote, *(replace(jobs.make(0), salt=salt) for salt in salts))
            assert (worker.metric("images_total"), worker.metric("cache_hits_total")) == (len(salts), hits)


def test_jobs_cross_between_releases_with_and_without_a_salt(jobs: Jobs) -> None:
    @dataclass
    class FirstRelease:
        key: str
        options: dict[str, Any]
        adapter: str | None = None

    job = wire.ImageJob.of(replace(jobs.make(0), salt="tenant"))
    assert "tenant" not in wire.to_json(job)
    old = wire.from_json(FirstRelease, wire.to_json(job))
    assert wire.from_json(wire.ImageJob, wire.to_json(old)) == replace(job, salt=None)


def test_a_tower_with_deepstack_levels_has_the_local_bits(tmp_path: Path) -> None:
    model = save_tiny_vlm(tmp_path / "model", "qwen3_vl")
    jobs = Jobs(model, save_vlm_lora(model, tmp_path / "lora"))
    with closing(jobs.backend), working(model) as worker, jobs.connect(worker.url) as remote:
        jobs.run(remote, jobs.make(0), jobs.make(0, max_pixels=1024), jobs.make(1, jobs.adapter()))


def test_replicas_send_an_image_to_the_same_worker(jobs: Jobs, worker: Worker, spare: Worker) -> None:
    for urls in ((worker.url, spare.url), (spare.url, f"{worker.url}/")):
        with jobs.connect(*urls) as remote:
            for seed in range(30):
                remote.submit(jobs.make(seed)).result(PATIENCE)
    counts = [each.metric("images_total") or 0 for each in (worker, spare)]
    assert sum(counts) == 30
    assert min(counts) > 0


def test_load_bounds_affinity(jobs: Jobs, worker: Worker, spare: Worker) -> None:
    encoding = jobs.make(0)
    with jobs.connect(worker.url, spare.url) as remote:

        def loads() -> list[int]:
            return sorted(state["in_flight"] for state in remote.states)

        with worker.busy(), spare.busy():
            futures = [remote.submit(encoding) for _ in range(16)]
            eventually(lambda: sum(loads()) == 16)
            assert loads() == [6, 10]
            futures += [remote.submit(encoding) for _ in range(24)]
            eventually(lambda: loads() == [16, 16])  # two batches each; the rest wait here
        for future in futures:
            jobs.check(encoding, future)
    assert worker.metric("images_total") == spare.metric("images_total") == 1


def test_a_busy_worker_is_probed_and_kept(jobs: Jobs, worker: Worker, probes: list[str]) -> None:
    with jobs.connect(worker.url) as remote:
        with worker.busy():
            future = remote.submit(jobs.make(0))
            eventually(lambda: len(probes) > 5)
            assert not future.done()
        jobs.check(jobs.make(0), future)


def test_an_idle_worker_is_not_probed(jobs: Jobs, worker: Worker, probes: list[str]) -> None:
    with reserve("127.0.0.1", 0) as down, jobs.connect(worker.url, url_of(down)):
        eventually(lambda: probes.count(url_of(down)) > 5)
    assert probes.count(worker.url) == 1


def test_a_worker_that_takes_too_long_loses_the_image(jobs: Jobs, worker: Worker) -> None:
    with jobs.connect(worker.url, encoder_timeout=0.2) as remote, worker.busy():
        with pytest.raises(EncoderUnavailableError, match="--encoder-timeout"):
            remote.submit(jobs.make(0)).result(PATIENCE)
        eventually(lambda: worker.metric("requests") == 0)


@pytest.mark.parametrize("fault", ["error", "shape", "garbage"])
def test_another_worker_takes_over_from_a_faulty_one(
    jobs: Jobs, worker: Worker, spare: Worker, monkeypatch: pytest.MonkeyPatch, fault: str
) -> None:
    async def encode(*arguments: Any) -> bytes:
        return {"shape": wire.pack_embeddings(np.zeros((1, 2), np.float32)), "garbage": b"?"}[fault]

    monkeypatch.setattr(worker.core, "encode", encode)
    registry = CollectorRegistry()
    with jobs.connect(worker.url, spare.url, registry=registry) as remote:
        jobs.run(remote, *map(jobs.make, range(24)))

        def count(url: str, outcome: str) -> float | None:
            labels = {"worker": url, "outcome": outcome}
            return registry.get_sample_value("truestep:encoder_worker_requests_total", labels)

        assert count(worker.url, "failed")
        assert (count(worker.url, "encoded"), count(spare.url, "encoded")) == (0, 24)
        spare.core.close()
        with pytest.raises(EncoderUnavailableError) as caught:
            remote.submit(jobs.make(99)).result(PATIENCE)
    assert f"{spare.url}: it answered 503" in str(caught.value)
    assert f"{worker.url}: {'it answered 500' if fault == 'error' else 'its reply'}" in str(caught.value)


def test_a_worker_whose_thread_dies_loses_its_images(
    jobs: Jobs, worker: Worker, monkeypatch: pytest.MonkeyPatch
) -> None:
    with jobs.connect(worker.url) as remote, worker.busy():
        future = remote.submit(jobs.make(0))
        eventually(lambda: worker.metric("requests") == 1)
        monkeypatch.setattr(type(worker.core._local), "alive", False)
        with pytest.raises(EncoderUnavailableError, match="has stopped"):
            future.result(PATIENCE)
        assert worker.http.get("/health").status_code == 503


def test_a_bad_request_is_not_retried(jobs: Jobs, worker: Worker, spare: Worker) -> None:
    good, registry = jobs.make(0), CollectorRegistry()
    with jobs.connect(worker.url, spare.url, registry=registry) as remote:
        with pytest.raises(InvalidRequestError, match="damaged"):
            remote.submit(replace(good, image=replace(good.image, data=b"text"))).result(PATIENCE)
        assert all(state["live"] for state in remote.states)
    samples = [sample for family in registry.collect() for sample in family.samples]
    assert sum(sample.value for sample in samples if sample.name.endswith("requests_total")) == 1


def test_cancelling_drops_the_work(jobs: Jobs, worker: Worker) -> None:
    with jobs.connect(worker.url) as remote:
        with worker.busy():
            futures = [remote.submit(jobs.make(seed)) for seed in (0, 0, 1, 2)]
            eventually(lambda: worker.metric("requests") == 4)
            assert all(future.cancel() for future in futures[1:])
            eventually(lambda: worker.metric("requests") == 1)
        jobs.check(jobs.make(0), futures[0])
        assert remote.states[0]["in_flight"] == 0
    assert worker.metric("images_total") == 1


def test_closing_ends_every_image(jobs: Jobs, worker: Worker) -> None:
    with worker.busy(), jobs.connect(worker.url) as remote:
        futures = [remote.submit(jobs.make(0)) for _ in range(20)]
    assert all(isinstance(future.exception(PATIENCE), EngineStoppedError) for future in futures)
    with pytest.raises(EngineStoppedError):
        remote.submit(jobs.make(0))


def test_a_draining_worker_finishes_its_images(jobs: Jobs, vlm: Path) -> None:
    with working(vlm, drain_seconds=PATIENCE) as worker, jobs.connect(worker.url) as remote:
        with worker.busy():
            future = remote.submit(jobs.make(0))
            eventually(lambda: worker.metric("requests") == 1)
            worker.server.stop()
            eventually(lambda: not remote.states[0]["live"])
        jobs.check(jobs.make(0), future)


def test_a_worker_may_start_late_and_come_back(jobs: Jobs, vlm: Path) -> None:
    with reserve("127.0.0.1", 0) as placeholder, jobs.connect(url_of(placeholder)) as remote:
        port = placeholder.getsockname()[1]
        with pytest.raises(EncoderUnavailableError, match=f"{port}: cannot connect"):
            remote.check_available()
        placeholder.close()
        for _ in range(2):
            with working(vlm, port=port):
                eventually(lambda: remote.states[0]["live"])
                remote.check_available()
                jobs.run(remote, jobs.make(0, jobs.adapter()))
            with pytest.raises(EncoderUnavailableError):
                remote.submit(jobs.make(0)).result(PATIENCE)


def test_other_weights_are_refused_at_start_up(jobs: Jobs, other_vlm: Path) -> None:
    with working(other_vlm) as worker, pytest.raises(ConfigError, match=f"weights .*, not {jobs.weights}"):
        jobs.connect(worker.url)


@pytest.mark.parametrize("field", ["backend", "version"])
def test_other_software_is_refused_at_start_up(jobs: Jobs, worker: Worker, field: str) -> None:
    worker.core.identity = replace(worker.core.identity, **{field: "other"})
    with pytest.raises(ConfigError, match=f"{field} other, not"):
        jobs.connect(worker.url)


def test_a_worker_restarted_with_other_weights_is_not_used(jobs: Jobs, vlm: Path, other_vlm: Path) -> None:
    with working(vlm) as first:
        connection = jobs.connect(first.url)
    with connection as remote, working(other_vlm, port=first.port) as second:
        with pytest.raises(EncoderUnavailableError, match="it has weights"):
            remote.submit(jobs.make(0)).result(PATIENCE)
        assert not remote.states[0]["live"]
        assert second.metric("images_total") == 0


def test_updated_weights_need_updated_workers(jobs: Jobs, vlm: Path, other_vlm: Path) -> None:
    with working(vlm) as first:
        connection = jobs.connect(first.url)
    with connection as remote, working(other_vlm, port=first.port) as second:
        remote.check_available()
        updated = replace(jobs.make(0), weights=second.core.identity.weights)
        assert not np.array_equal(remote.submit(updated).result(PATIENCE), jobs.local(updated))
        remote.expect("newer still")
        eventually(lambda: not remote.states[0]["live"])


def test_the_key_must_be_right(jobs: Jobs, vlm: Path) -> None:
    with working(vlm, api_key="sésame") as worker:
        for key in (None, "wrong", "", "two\nlines"):
            with pytest.raises(ConfigError, match="--encoder-api-key"):
                jobs.connect(worker.url, encoder_api_key=key)
        with jobs.connect(worker.url, encoder_api_key="sésame") as remote:
            jobs.run(remote, jobs.make(0, jobs.adapter()))


@pytest.mark.parametrize(
    "url",
    ["", "127.0.0.1:1", "ftp://127.0.0.1", "http://", "http://127.0.0.1:x", "http://127.0.0.1:99999"],
)
def test_a_malformed_url_is_refused(jobs: Jobs, url: str) -> None:
    with pytest.raises(ConfigError, match="--encoder-url"):
        jobs.connect(url)


def test_a_url_may_hold_no_password(jobs: Jobs, worker: Worker) -> None:
    with pytest.raises(ConfigError, match="password") as caught:
        jobs.connect(worker.url.replace("//", "//me:secret@"))
    assert "secret" not in str(caught.value)


def test_a_private_authority_is_trusted_once_it_is_named(
    jobs: Jobs, vlm: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem "
        "-days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    with working(
        vlm, ssl_certfile=str(tmp_path / "cert.pem"), ssl_keyfile=str(tmp_path / "key.pem")
    ) as worker:
        with jobs.connect(worker.server.url) as remote:
            assert "certificate verify failed" in remote.states[0]["problem"]
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        with jobs.connect(worker.server.url) as remote:
            jobs.run(remote, jobs.make(0))


def test_a_server_is_not_an_encoder(jobs: Jobs, tiny_model: Path) -> None:
    with serving(tiny_model) as server, pytest.raises(ConfigError, match="not a truestep encoder"):
        jobs.connect(server.url)


def test_proxies_in_the_environment_are_ignored(
    jobs: Jobs, worker: Worker, monkeypatch: pytest.MonkeyPatch
) -> None:
    with reserve("127.0.0.1", 0) as proxy:
        monkeypatch.setenv("http_proxy", url_of(proxy))
        monkeypatch.setenv("no_proxy", "")
        with jobs.connect(worker.url) as remote:
            jobs.run(remote, jobs.make(0))


def test_workers_may_join_and_leave(jobs: Jobs, worker: Worker, spare: Worker) -> None:
    registry = CollectorRegistry()
    with jobs.connect(registry=registry) as remote:
        with pytest.raises(EncoderUnavailableError, match="None has joined"):
            remote.check_available()
        remote.set_workers([worker.url])
        with worker.busy():
            futures = [remote.submit(jobs.make(seed)) for seed in range(20)]
            eventually(lambda: worker.metric("requests") == 16)
            remote.set_workers([spare.url, f"{spare.url}/"])
            assert [state["url"] for state in remote.states] == [spare.url]
            futures[-1].result(PATIENCE)  # it was waiting for the first worker
        for seed, future in enumerate(futures):
            jobs.check(jobs.make(seed), future)
        assert (worker.metric("images_total"), spare.metric("images_total")) == (16, 4)
        labelled = {sample.labels["worker"] for family in registry.collect() for sample in family.samples}
        assert labelled == {spare.url}
        with pytest.raises(InvalidRequestError, match="a list of encoders takes a URL"):
            remote.set_workers([worker.url, "nonsense"])
        assert [state["url"] for state in remote.states] == [spare.url]
    with pytest.raises(EngineStoppedError):
        remote.set_workers([])


def test_a_dropped_worker_that_fails_hands_its_images_on(
    jobs: Jobs, worker: Worker, spare: Worker, monkeypatch: pytest.MonkeyPatch
) -> None:
    with jobs.connect() as remote, worker.busy():
        remote.set_workers([worker.url])
        future = remote.submit(jobs.make(0))
        eventually(lambda: worker.metric("requests") == 1)
        remote.set_workers([spare.url])
        monkeypatch.setattr(worker.core, "_closed", True)
        jobs.check(jobs.make(0), future)


def test_configured_workers_stay_and_wrong_ones_are_set_aside(
    jobs: Jobs, worker: Worker, other_vlm: Path
) -> None:
    with working(other_vlm) as other, jobs.connect(worker.url) as remote:
        remote.set_workers([other.url])
        assert [state["live"] for state in remote.states] == [True, False]
        remote.set_workers([])
        jobs.run(remote, jobs.make(0))
