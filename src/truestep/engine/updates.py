"""Changing the weights and adapters of a running engine."""

import gc
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path

from truestep.checkpoints.adapters import load_adapter
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.in_memory import HeldFile, Overlay
from truestep.checkpoints.naming import HEAD
from truestep.checkpoints.quantization import OnlineQuantization
from truestep.core.engine import EngineCore
from truestep.core.sequence import Sequence
from truestep.engine.facts import Fingerprints
from truestep.engine.loading import LoadedModel, Loader
from truestep.engine.model_files import load_tokenizer
from truestep.engine.pausing import Gate
from truestep.engine.readouts import Pooler
from truestep.engine.weight_transfer import WeightTransfer
from truestep.errors import (
    CheckpointError,
    EngineStoppedError,
    InvalidRequestError,
    NumericalError,
    OverloadedError,
)
from truestep.models import naming_of
from truestep.models.opening import open_checkpoint
from truestep.named_tensors import Arrays, Arrival
from truestep.request import Pooling, SamplingParams
from truestep.text.tokenizer import Tokenizer
from truestep.vision.protocol import Encoder


class Updater:
    def __init__(
        self,
        loader: Loader,
        core: EngineCore,
        gate: Gate,
        tokenizer: Tokenizer,
        fingerprints: Fingerprints,
        encoder: Encoder | None,
        checkpoint: Checkpoint,
    ) -> None:
        self.weights_id = checkpoint.source_version  # the same on all replicas that took the same update
        self.updated_at: dict[str | None, float] = {}  # by adapter; None is the weights. Not at start-up
        self.lock = threading.Lock()  # there is room for only one more copy of the weights
        self._loader, self._core, self._tokenizer = loader, core, tokenizer
        self._gate, self._fingerprints, self._encoder = gate, fingerprints, encoder
        self._sites = loader.model.sites  # the same for every version of the weights
        self._waiting_since: float | None = None
        self._last_failed = False
        self._on_disk = checkpoint  # the last that was, which supplies the tensors that an update leaves out
        self._from_memory: set[str] = set()  # the tensors that have been replaced since
        self._reloadable: Checkpoint | None = checkpoint  # where the served weights can be read again
        self._kept: HeldFile | None = None  # its arrays, if it is in memory
        self._on_device = bool(loader.config.gpus)
        # A tied head may be sent twice.
        sizes = [math.prod(tensor.shape) for tensor in checkpoint.tensors.values()]
        self.max_bytes = 4 * (sum(sizes) + max(sizes))
        self.transfer = WeightTransfer(self.max_bytes, loader.config.update_timeout)

    @property
    def pending(self) -> dict[str, float] | None:
        """About an update that holds new calls while it waits for earlier ones."""
        if (since := self._waiting_since) is None:
            return None
        return {"seconds_waited": round(time.monotonic() - since, 1), "calls_ahead": self._core.started_calls}

    @property
    def stored_quantization(self) -> str:
        """The formats in the checkpoint's files. With any, it takes no weights from memory."""
        return self._on_disk.quantized_as()

    def install_adapter(
        self, name: str | None, path: str, reload: bool = False, root: Path | None = None
    ) -> None:
        """The name None stands for the served model."""
        adapter = load_adapter(path, self._sites, self._loader.config.limits.max_lora_rank, root)
        self._core.between_steps(partial(self._core.adapters.load, name, adapter, reload)).result()
        self._loader.warm_up()

    def load_adapter(self, name: str, path: str, replace: bool = False, root: Path | None = None) -> None:
        self.install_adapter(check_adapter_name(name), path, replace, root)
        self.updated_at[name] = time.time()

    def unload_adapter(self, name: str) -> None:
        self._core.between_steps(partial(self._core.adapters.unload, check_adapter_name(name))).result()

    def update_weights(
        self,
        weights: str | Arrays,
        version: str | None = None,
        root: Path | None = None,
        left: Future[None] | None = None,
        arrival: Arrival | None = None,
    ) -> None:
        """Serve a folder's weights, or arrays. If that fails, or the caller has `left`, nothing changes."""
        if not self._loader.config.enable_updates:
            raise InvalidRequestError("no memory was set aside for updates: start with enable_updates=True")
        with self.lock:
            self._core.require_alive()
            if isinstance(weights, str):
                source_version = self._update_from_disk(weights, version, root, left)
            else:
                source_version = self._update_from_memory(weights, version, left, arrival)
            self.weights_id = source_version + (f"/{version}" if version else "")
            self.updated_at[None] = time.time()

    def drain(self, left: Future[None] | None) -> None:
        """Wait until the calls that have started have ended."""
        with self.lock:
            self._when_idle(lambda: None, left, "the model was not paused")

    def release_memory(self, keep_weights: bool, left: Future[None] | None) -> None:
        """Only while no new calls come. `keep_weights` keeps those that are in the host's memory."""
        with self.lock:
            self._when_idle(partial(self._release, keep_weights), left, "the model was not put to sleep")
            if not keep_weights and self._kept:
                self._set_reloadable(None)
            self._loader.backend.release_memory()

    def restore_weights(self) -> None:
        """Load the served weights again, if they were dropped and no update has brought others."""
        with self.lock:
            self._core.require_alive()
            if self._loader.has_weights:
                return
            if self._reloadable is None:
                raise InvalidRequestError(
                    "the weights came from memory, and sleep level 2 gave them up: update them, then wake up"
                )
            try:
                self._replace(self._reloadable, self._core.weights_version, None)
            except CheckpointError as error:
                raise CheckpointError(f"it sleeps on until its weights are updated: {error}") from error

    def _update_from_disk(
        self, path: str, version: str | None, root: Path | None, left: Future[None] | None
    ) -> str:
        config = self._loader.config
        checkpoint = open_checkpoint(
            path, root=root, quantization=OnlineQuantization.of(config), overrides=config.hf_overrides
        )
        if checkpoint.has_tokenizer and load_tokenizer(checkpoint).fingerprint != self._tokenizer.fingerprint:
            raise CheckpointError(f"{path} has another tokenizer than the served model")
        self._replace(checkpoint, version, left)
        self._on_disk, self._from_memory = checkpoint, set()
        self._set_reloadable(checkpoint)
        return checkpoint.source_version

    def _update_from_memory(
        self, arrays: Arrays, version: str | None, left: Future[None] | None, arrival: Arrival | None
    ) -> str:
        overlay = Overlay(self._on_disk, arrays, naming_of(self._on_disk.config), self._tied_names(), arrival)
        try:
            if missing := sorted(self._from_memory - overlay.modules):
                raise CheckpointError(
                    f"{missing[0]} is missing, and cannot come from disk, since an earlier update replaced it"
                )
            self._replace(overlay.checkpoint, version, left)
        except BaseException:
            overlay.file.release()
            raise
        self._from_memory = overlay.modules
        if self._on_device:  # sleep at level 1 empties the GPU, so the host keeps the weights
            self._set_reloadable(overlay.checkpoint, overlay.file)
        else:
            self._set_reloadable(None)
            overlay.file.release()
        return overlay.checkpoint.source_version

    def _tied_names(self) -> list[str]:
        sites, head = self._loader.model.sites, self._loader.model.sites.get(HEAD)
        return [f"{module}.weight" for module, site in sites.items() if head and site.matrix == head.matrix]

    def _set_reloadable(self, checkpoint: Checkpoint | None, kept: HeldFile | None = None) -> None:
        if self._kept:
            self._kept.release()
        self._reloadable, self._kept = checkpoint, kept

    def _replace(self, checkpoint: Checkpoint, version: str | None, left: Future[None] | None) -> None:
        if self._last_failed:  # its error's traceback is a cycle, which holds the weights that it loaded
            gc.collect()
        self._last_failed = True
        model = self._loader.load_replacement(checkpoint)
        swap = partial(self._swap, replace(model, version=version or model.version))
        self._when_idle(swap, left, "the weights were not replaced")
        self._last_failed = False
        self._loader.warm_up()  # for an adapter that came meanwhile

    def _when_idle(self, action: Callable[[], None], left: Future[None] | None, failure: str) -> None:
        left = left or Future()
        if left.done():
            raise EngineStoppedError("the update was aborted")
        timeout = self._loader.config.update_timeout
        with self._gate.holding():
            done, self._waiting_since = self._core.when_idle(action), time.monotonic()
            try:
                wait([done, left], timeout, FIRST_COMPLETED)
            finally:  # also after KeyboardInterrupt. It has no effect once the action has begun
                done.cancel()
                self._waiting_since = None
            if done.cancelled():
                raise OverloadedError(
                    f"{failure}: earlier calls did not end within {timeout:g} s (--update-timeout)"
                )
            done.result()

    def _swap(self, model: LoadedModel) -> None:
        self._try_one_token(model)
        self._fingerprints.add(model.version, model.digest)
        self._loader.install(model)
        self._core.runner, self._core.weights_version = model.runner, model.version
        self._core.forget_all()
        if self._encoder:
            self._encoder.expect(model.tower_version)

    def _release(self, keep_weights: bool) -> None:
        if self._on_device or not keep_weights:
            self._loader.drop_weights()
        elif self._loader.has_weights:
            self._loader.renew_caches()
        self._core.runner = self._loader.model.runner
        self._core.forget_all()

    def _try_one_token(self, model: LoadedModel) -> None:
        """Weights that have diverged may be finite, yet overflow."""
        scheduler, embeds = self._core.scheduler, model.decoder.head is None
        seq = Sequence(
            prompt_ids=[0],
            sampling=SamplingParams(max_tokens=0 if embeds else 1, seed=0),
            readout=Pooler(Pooling(modes=["cls"]), 1) if embeds else None,
        )
        scheduler.add(seq)
        try:
            step = scheduler.schedule()
            assert step
            model.runner.launch(step)
            model.runner.finish(step)
        finally:
            scheduler.remove([seq])
            scheduler.in_flight.clear()
        if isinstance(error := step.errors.get(seq), NumericalError):
            raise CheckpointError(f"the new weights give NaN or Inf: {error}")
        if error:
            raise error


def check_adapter_name(name: object) -> str:
    if not (isinstance(name, str) and name):
        raise InvalidRequestError(f"an adapter needs a name, as text, not {name!r:.40}", "lora_name")
    return name
