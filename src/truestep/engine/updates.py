"""Changing the weights and adapters of a running engine."""

import gc
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path

from truestep.checkpoints.adapters import load_adapter
from truestep.checkpoints.quantization import OnlineQuantization
from truestep.core.engine import EngineCore
from truestep.core.sequence import Pooler, Sequence
from truestep.engine.facts import Fingerprints
from truestep.engine.loading import LoadedModel, Loader, load_tokenizer
from truestep.errors import (
    CheckpointError,
    EngineStoppedError,
    InvalidRequestError,
    NumericalError,
    OverloadedError,
)
from truestep.models.opening import open_checkpoint
from truestep.request import Pooling, SamplingParams
from truestep.text.tokenizer import Tokenizer
from truestep.vision.protocol import Encoder


class Updater:
    def __init__(
        self,
        loader: Loader,
        core: EngineCore,
        tokenizer: Tokenizer,
        fingerprints: Fingerprints,
        encoder: Encoder | None,
        weights_id: str,
    ) -> None:
        self.weights_id = weights_id  # the same on all replicas that took the same update
        self.updated_at: dict[str | None, float] = {}  # by adapter; None is the weights. Not at start-up
        self.lock = threading.Lock()  # there is room for only one more copy of the weights
        self._loader, self._core, self._tokenizer = loader, core, tokenizer
        self._fingerprints, self._encoder = fingerprints, encoder
        self._sites = loader.model.sites  # the same for every version of the weights
        self._waiting_since: float | None = None
        self._last_failed = False

    @property
    def pending(self) -> dict[str, float] | None:
        """About an update that holds new calls while it waits for earlier ones."""
        if (since := self._waiting_since) is None:
            return None
        return {"seconds_waited": round(time.monotonic() - since, 1), "calls_ahead": self._core.started_calls}

    def install_adapter(
        self, name: str | None, path: str, reload: bool = False, root: Path | None = None
    ) -> None:
        """The name None stands for the served model."""
        adapter = load_adapter(path, self._sites, self._loader.config.limits.max_lora_rank, root)
        self._core.between_steps(partial(self._core.adapters.load, name, adapter, reload)).result()

    def load_adapter(self, name: str, path: str, replace: bool = False, root: Path | None = None) -> None:
        self.install_adapter(check_adapter_name(name), path, replace, root)
        self.updated_at[name] = time.time()

    def unload_adapter(self, name: str) -> None:
        self._core.between_steps(partial(self._core.adapters.unload, check_adapter_name(name))).result()

    def update_weights(
        self,
        path: str,
        version: str | None = None,
        root: Path | None = None,
        left: Future[None] | None = None,
    ) -> None:
        """Serve a folder's weights from now on. If that fails, or the caller has `left`, nothing changes."""
        config = self._loader.config
        if not config.enable_updates:
            raise InvalidRequestError("no memory was set aside for updates: start with enable_updates=True")
        with self.lock:
            self._core.require_alive()
            checkpoint = open_checkpoint(
                path, root=root, quantization=OnlineQuantization.of(config), overrides=config.hf_overrides
            )
            if (
                checkpoint.has_tokenizer
                and load_tokenizer(checkpoint).fingerprint != self._tokenizer.fingerprint
            ):
                raise CheckpointError(f"{path} has another tokenizer than the served model")
            if self._last_failed:  # its error's traceback is a cycle, which holds the weights that it loaded
                gc.collect()
            self._last_failed = True
            model = self._loader.load_replacement(checkpoint)
            self._swap_when_idle(replace(model, version=version or model.version), left or Future())
            self._last_failed = False
            self.weights_id = checkpoint.source_version + (f"/{version}" if version else "")
            self.updated_at[None] = time.time()

    def _swap_when_idle(self, model: LoadedModel, left: Future[None]) -> None:
        if left.done():
            raise EngineStoppedError("the update was aborted")
        timeout, self._waiting_since = self._loader.config.update_timeout, time.monotonic()
        try:
            swapped = self._core.when_idle(partial(self._swap, model))
            try:
                wait([swapped, left], timeout, FIRST_COMPLETED)
            finally:  # also after KeyboardInterrupt. It has no effect once the swap has begun
                swapped.cancel()
            if swapped.cancelled():
                raise OverloadedError(
                    f"the weights were not replaced: earlier calls did not end within {timeout:g} s "
                    "(--update-timeout)"
                )
            swapped.result()
        finally:
            self._waiting_since = None

    def _swap(self, model: LoadedModel) -> None:
        self._try_one_token(model)
        self._fingerprints.add(model.version, model.digest)
        self._loader.model, self._core.runner, self._core.weights_version = model, model.runner, model.version
        self._core.forget_all()
        if self._encoder:
            self._encoder.expect(model.tower_version)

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
