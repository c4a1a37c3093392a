"""Checks requests before they are queued, and fills in what they left open."""

import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from truestep.config import Limits
from truestep.declarations import LARGEST_INT, check_request, declarations, flag
from truestep.errors import ContextLengthError, InvalidRequestError
from truestep.request import Request, SamplingParams, Scoring
from truestep.text.tokenizer import Tokenizer

_integer, _number = check_request.integer, check_request.number

# These may be as long as the vocabulary. A call's requests mostly share them, so each is checked once.
_LONG_OPTIONS = ("logit_bias", "stop_token_ids", "allowed_token_ids", "logprob_token_ids", "bad_words")


@dataclass(frozen=True, kw_only=True)
class Validator:
    limits: Limits
    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    context_source: str  # what set max_model_len, for errors
    eos_token_ids: frozenset[int]
    image_width: int = 0
    encoder_cache_bytes: int = 0
    records_routes: bool = False

    def check_choices(self, count: int) -> None:
        self._check_limit(None, count, "choices", "max_choices")

    def check_scores(self, positions: int, top_k: int) -> None:
        self._check_entries(positions * self._top_k("top_k", top_k))

    def complete(self, requests: Sequence[Request]) -> list[Request]:
        """The requests with plain ids, a seed, `max_tokens`, and prompt scores asked for by `scoring`."""
        if not requests:
            raise InvalidRequestError("there is no prompt", "prompt")
        sampled = (r.sampling for r in requests if r.task == "generate")  # the others have their own limit
        self.check_choices(sum(_integer("n", each.n, 1, self.limits.max_n, "max_n") for each in sampled))
        checked: dict[tuple[int, ...], dict[str, Any]] = {}
        completed = []
        for request in requests:
            key = tuple(id(getattr(request.sampling, name)) for name in _LONG_OPTIONS)
            if key not in checked:
                checked[key] = self._long_options(request.sampling)
            completed.append(self._request(request, checked[key]))
        self._check_entries(sum(map(_score_entries, completed)))
        # Last, since it is most of the work.
        return [replace(each, prompt_ids=self.token_ids("prompt", each.prompt_ids)) for each in completed]

    def token_ids(self, name: str, ids: Iterable[object]) -> list[int]:
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise InvalidRequestError(f"{name} must be a list of token ids", name)
        plain = [id if type(id) is int else _integer(name, id, 0) for id in ids]
        if plain and not 0 <= min(plain) <= max(plain) < self.vocab_size:
            stray = next(id for id in plain if not 0 <= id < self.vocab_size)
            raise InvalidRequestError(
                f"{name} has the token id {stray}, outside the vocabulary of {self.vocab_size}", name
            )
        return plain

    def _check_entries(self, entries: int) -> None:
        self._check_limit(None, entries, "log-probabilities (positions × K)", "max_score_entries")

    def _check_limit(self, param: str | None, count: int, what: str, limit: str) -> None:
        if count > (most := getattr(self.limits, limit)):
            message = f"the call has {count} {what}, but the limit is {most} ({flag(limit)})"
            raise InvalidRequestError(message, param)

    def _request(self, request: Request, long_options: Mapping[str, Any]) -> Request:
        length = len(request.prompt_ids)
        if not length:
            raise InvalidRequestError("the prompt is empty", "prompt")
        sampling = self._sampling(request.sampling, long_options, length)
        if request.grammar or sampling.structured_outputs is not None:
            if sampling.allowed_token_ids:
                raise InvalidRequestError(
                    "allowed_token_ids cannot be kept with a grammar", "allowed_token_ids"
                )
            for name in ("min_tokens", "ignore_eos"):
                if getattr(sampling, name):
                    raise InvalidRequestError(f"{name} cannot be kept: the grammar decides the end", name)
        image_tokens = {placed.image.key: len(placed.positions) for placed in request.images}
        if (needed := 4 * self.image_width * sum(image_tokens.values())) > self.encoder_cache_bytes:
            raise InvalidRequestError(
                f"the embeddings of the prompt's images need {needed:,} bytes, "
                f"but --encoder-cache-size is {self.encoder_cache_bytes:,}",
                "prompt",
            )
        scoring = request.scoring
        if scoring is None and sampling.prompt_logprobs is not None:
            scoring = Scoring(top_k=sampling.prompt_logprobs)
        for name in ("adapter", "cache_salt"):
            if not isinstance(getattr(request, name), str | None):
                raise InvalidRequestError(f"{name} must be text", name)
        return replace(
            request,
            resumed=request.resumed and self._resumed(request.resumed, sampling),
            sampling=sampling,
            scoring=scoring and self._scoring(scoring, length),
            priority=_integer("priority", request.priority, -LARGEST_INT),
        )

    def _resumed(self, given: Mapping[int, Sequence[int]], sampling: SamplingParams) -> dict[int, list[int]]:
        resumed = {
            _integer("resume", i, 0, sampling.n - 1): self.token_ids("resume", given[i]) for i in given
        }
        if any(ids and len(ids) >= (sampling.max_tokens or 0) for ids in resumed.values()):
            raise InvalidRequestError("a choice that has reached max_tokens cannot be resumed", "resume")
        return resumed

    def _long_options(self, given: SamplingParams) -> dict[str, Any]:
        if not isinstance(biases := given.logit_bias or {}, Mapping):
            raise InvalidRequestError("logit_bias must map token ids to numbers", "logit_bias")
        values = (_number("logit_bias", value, ge=-100, le=100) for value in biases.values())
        options: dict[str, Any] = {
            "logit_bias": dict(zip(self.token_ids("logit_bias", biases), values, strict=True)),
            "stop_token_ids": sorted(set(self.token_ids("stop_token_ids", given.stop_token_ids or ()))),
            "bad_words": self._bad_words(given.bad_words or ()),
        }
        for name in ("allowed_token_ids", "logprob_token_ids"):
            ids = getattr(given, name)
            options[name] = None if ids is None else self.token_ids(name, ids)
        if options["allowed_token_ids"] == []:
            raise InvalidRequestError("allowed_token_ids is empty: leave it out", "allowed_token_ids")
        scored = options["logprob_token_ids"] or ()
        self._check_limit("logprob_token_ids", len(scored), "tokens to score", "max_logprobs")
        return options

    def _bad_words(self, given: Sequence[str | Sequence[int]]) -> list[list[int]]:
        """As token ids. A text has two spellings: at the start of a line, and after a space."""
        if not isinstance(given, list | tuple) or not all(isinstance(word, Sequence) for word in given):
            raise InvalidRequestError("bad_words must be a list of texts, or of lists of ids", "bad_words")
        self._check_limit("bad_words", len(given), "bad words", "max_bad_words")
        longest = max(map(len, given), default=0)
        self._check_limit("bad_words", longest, "characters or ids in a bad word", "max_stop_length")
        spellings = []
        for word in given:
            if not word:
                raise InvalidRequestError("a bad word is empty", "bad_words")
            if isinstance(word, str):
                bare = word.lstrip() or word
                spellings += [self.tokenizer.encode(text, False) for text in (bare, f" {bare}")]
            else:
                spellings.append(list(word))
        return [self.token_ids("bad_words", ids) for ids in spellings if ids]

    def _sampling(
        self, given: SamplingParams, long_options: Mapping[str, Any], length: int
    ) -> SamplingParams:
        values = {
            name: check_request.declared(declaration, getattr(given, name))
            for name, declaration in declarations(SamplingParams).items()
        }
        # The rest depends on the model, the limits or another field.
        values |= long_options
        values["max_tokens"] = self.room_for(values["max_tokens"], length)
        values["stop"] = self._stop_strings(given.stop)
        min_tokens = _integer("min_tokens", values["min_tokens"], 0, values["max_tokens"])
        if min_tokens and self._all_stop(values["stop_token_ids"]):
            raise InvalidRequestError("min_tokens cannot be reached when every token stops", "min_tokens")
        for name in ("logprobs", "prompt_logprobs"):
            if values[name] is not None:
                self._top_k(name, values[name])
        if values["logprob_token_ids"] and values["logprobs"] is None:
            values["logprobs"] = 0
        if values["return_routed_experts"] and not self.records_routes:
            raise InvalidRequestError(
                "return_routed_experts needs --enable-return-routed-experts", "return_routed_experts"
            )
        _integer("routed_experts_prompt_start", values["routed_experts_prompt_start"], 0, length)
        if values["seed"] is None:
            values["seed"] = secrets.randbits(63)
        return SamplingParams(**values)

    def _all_stop(self, sorted_ids: list[int]) -> bool:
        """It bisects, since each of a call's requests asks about the same long list."""
        listed = sum(bisect_right(sorted_ids, id) - bisect_left(sorted_ids, id) for id in self.eos_token_ids)
        return len(sorted_ids) + len(self.eos_token_ids) - listed >= self.vocab_size

    def room_for(self, given: int | None, prompt_length: int) -> int:
        """The new tokens asked for, or for None all that fit. Refuses an overflow."""
        room = self.max_model_len - prompt_length
        wanted = max(room, 1) if given is None else _integer("max_tokens", given, 0)
        if wanted > room:
            total = f" and {wanted} more are asked for, {prompt_length + wanted} in all" if wanted else ""
            raise ContextLengthError(
                f"the prompt has {prompt_length} tokens{total}, but the maximum context length is "
                f"{self.max_model_len} ({self.context_source})",
                "max_tokens" if room > 0 else "prompt",
            )
        return wanted

    def _stop_strings(self, given: str | Sequence[str] | None) -> tuple[str, ...]:
        stops = tuple(given) if isinstance(given, list | tuple) else () if given is None else (given,)
        self._check_limit("stop", len(stops), "stop strings", "max_stop_strings")
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise InvalidRequestError("each stop string must be text, and not empty", "stop")
        longest = max(map(len, stops), default=0)
        self._check_limit("stop", longest, "characters in a stop string", "max_stop_length")
        return tuple(map(str, stops))

    def _top_k(self, name: str, given: int) -> int:
        top_k = _integer(name, given, 0, self.limits.max_logprobs, "max_logprobs")
        return _integer(name, top_k, 0, self.vocab_size)

    def _scoring(self, given: Scoring, length: int) -> Scoring:
        start, candidates = _integer("start", given.start, 1, length), given.candidates
        if candidates is not None:
            if candidates.ndim != 2 or len(candidates) != length - start:
                raise InvalidRequestError(
                    f"candidates needs one list for each of the {length - start} scored tokens", "candidates"
                )
            _integer("candidates", candidates.shape[1], 0, self.limits.max_logprobs, "max_logprobs")
            self.token_ids("candidates", [candidates.min(initial=0), candidates.max(initial=0)])
            candidates = candidates.astype(np.int32, copy=False)
        return Scoring(
            start=start,
            top_k=self._top_k("top_k", given.top_k),
            temperature=_number("temperature", given.temperature, ge=1e-5, le=1e5),
            candidates=candidates,
        )


def _score_entries(request: Request) -> int:
    sampling, scoring = request.sampling, request.scoring
    entries = (sampling.max_tokens or 0) * ((sampling.logprobs or 0) + len(sampling.logprob_token_ids or ()))
    if scoring:
        entries += (len(request.prompt_ids) - scoring.start) * scoring.top_k
        entries += 0 if scoring.candidates is None else scoring.candidates.size
    return entries * sampling.n
