"""A call that the engine has started: its choices, fed to the scheduler a few at a time."""

from collections import deque

from truestep.backends.batch import NO_ADAPTER
from truestep.engine.adapters import Slot, version_with
from truestep.engine.call import Call
from truestep.engine.output import Output
from truestep.execution.runner import LoadedModel
from truestep.metrics import Meter, Metrics
from truestep.scheduling.media import Media
from truestep.scheduling.sequence import Sequence
from truestep.text.tokenizer import Tokenizer
from truestep.vision.cache import Claim
from truestep.vision.protocol import Encoding


class Job:
    def __init__(
        self, call: Call, model: LoadedModel, slot: Slot | None, tokenizer: Tokenizer, metrics: Metrics
    ) -> None:
        self.call = call
        self.slot = slot
        self.outputs: dict[Sequence, tuple[Output, Meter]] = {}  # of those started and not ended
        self.paused = False  # they are out of the scheduler until the reader catches up
        self.claims: dict[Sequence, Claim] = {}
        self.unstarted = deque(
            (index, choice) for index, r in enumerate(call.requests) for choice in r.choices
        )
        self._model = model
        self._tokenizer = tokenizer
        self._metrics = metrics

    def start_next(self) -> Sequence:
        index, choice = self.unstarted.popleft()
        request, slot = self.call.requests[index], self.slot
        sampling = request.sampling
        assert isinstance(request.prompt_ids, list) and sampling.seed is not None, "not validated"
        eos_ids = frozenset() if sampling.ignore_eos else self._model.eos_token_ids
        seq = Sequence(
            prompt_ids=request.prompt_ids,
            output_ids=list(request.resumed[choice]) if request.resumed else [],
            sampling=sampling,
            seed=sampling.seed,
            choice=choice,
            stop_ids=eos_ids.union(sampling.stop_token_ids),
            scoring=request.scoring,
            pooling=request.pooling,
            constraint=request.grammar() if request.grammar else None,
            adapter_slot=slot.index if slot else NO_ADAPTER,
            namespace=(self._model.version, slot.digest if slot else None, request.cache_salt),
            priority=request.priority,
            media=Media(request.images, request.rope_positions),
        )
        output = Output(seq, self._tokenizer, index, version_with(self._model.version, slot))
        self.outputs[seq] = output, Meter(self._metrics, self.call.arrived)
        return seq

    def encodings(self, seq: Sequence) -> list[Encoding]:
        return [
            Encoding(
                image=placed.image,
                shape=(len(placed.positions), self._model.decoder.image_width),
                weights=self._model.tower_version,
                adapter=self.slot.tower if self.slot else None,
                salt=seq.namespace[-1],
            )
            for placed in seq.media.images
        ]
