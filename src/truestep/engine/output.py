"""Turns one sequence's new tokens into text, and decides when it has ended."""

from collections.abc import Iterator

from truestep.request import Delta, FinishReason
from truestep.scheduling.sequence import Sequence
from truestep.scores import Scores
from truestep.text.detokenizer import Detokenizer
from truestep.text.stops import StopMatcher
from truestep.text.tokenizer import Tokenizer


class Output:
    """Its state follows from the tokens alone, so a resumed sequence rebuilds it by replaying them."""

    def __init__(self, seq: Sequence, tokenizer: Tokenizer, prompt_index: int, weights_version: str) -> None:
        self._started = False
        self._seq = seq
        self._prompt_index = prompt_index
        self._weights_version = weights_version
        self._detokenizer = Detokenizer(tokenizer, seq.prompt_ids, seq.sampling.skip_special_tokens)
        self._stops = StopMatcher(seq.sampling.stop)
        self._count = 0
        self._finish_reason: FinishReason | None = None if seq.generates else "length"
        self._stop_reason: str | int | None = None
        self._replayed = "".join(map(self._push, seq.output_ids))

    def advance(self, token_ids: list[int], drawn: Scores) -> Iterator[Delta]:
        """A delta for each token, up to the one that ends the sequence: speculation must not show."""
        for index in range(max(len(token_ids), 1)):  # a sequence that only scores gets one with no token
            yield self._delta(token_ids[index : index + 1], drawn, index)
            if self._finish_reason:
                break

    def _delta(self, token_ids: list[int], drawn: Scores, index: int) -> Delta:
        seq, text = self._seq, "" if self._started else self._replayed
        token_ids = [] if self._finish_reason else token_ids  # it was resumed after its last token
        text += "".join(map(self._push, token_ids))
        scores = None
        if seq.sampling.logprobs is not None:
            scores = Scores.zeros(len(token_ids), seq.sampling.logprobs)
            if token_ids:
                scores[:] = drawn[index : index + 1]  # a view would keep the whole step's scores alive
        first, self._started = not self._started, True
        return Delta(
            prompt_index=self._prompt_index,
            index=seq.choice,
            text=text,
            token_ids=token_ids,
            scores=scores,
            prompt_scores=seq.prompt_scores if first else None,
            finish_reason=self._finish_reason,
            stop_reason=self._stop_reason,
            cached_tokens=seq.reused or 0,
            weights_version=self._weights_version,
            pooled=seq.pooler.vector if seq.pooler else None,
        )

    def _push(self, token: int) -> str:
        sampling = self._seq.sampling
        self._count += 1
        text = ""
        if token in self._seq.stop_ids:
            self._finish_reason = "stop"
            self._stop_reason = token if token in sampling.stop_token_ids else None
        else:
            text = self._detokenizer.push(token)
            if self._count == sampling.max_tokens:
                self._finish_reason = "length"
        if self._finish_reason:
            text += self._detokenizer.flush()
        text = self._stops.push(text, armed=self._count > sampling.min_tokens)
        if self._stops.matched is not None:
            self._finish_reason, self._stop_reason = "stop", self._stops.matched
        elif self._finish_reason:
            text += self._stops.flush()
        return text
