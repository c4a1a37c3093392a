"""Checks requests before they are queued, and fills in what they left open."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from truestep.config import Limits
from truestep.declarations import LARGEST_INT, check_request, declarations, flag
from truestep.errors import InvalidRequestError
from truestep.request import Request, SamplingParams, Scoring

_integer, _number = check_request.integer, check_request.number


class _TokenRules(NamedTuple):
    """The options that may be as long as the vocabulary. A call's requests mostly share theirs."""

    logit_bias: dict[int, float]
    stop_token_ids: list[int]
    all_stop: bool


@dataclass(frozen=True, kw_only=True)
class Validator:
    limits: Limits
    vocab_size: int
    max_model_len: int
    context_source: str  # what set max_model_len, for errors
    eos_token_ids: frozenset[int]
    image_width: int = 0
    encoder_cache_bytes: int = 0

    def check_choices(self, count: int) -> None:
        if count > self.limits.max_choices:
            raise InvalidRequestError(
                f"the call asks for {count} choices, "
                f"but the limit is {self.limits.max_choices} (--max-choices)"
            )

    def check_scores(self, positions: int, top_k: int) -> None:
        self._check_entries(positions * self._top_k("top_k", top_k))

    def complete(self, requests: Sequence[Request]) -> list[Request]:
        """The requests with plain ids, a seed, `max_tokens`, and prompt scores asked for by `scoring`."""
        if not requests:
            raise InvalidRequestError("there is no prompt", "prompt")
        sampled = (r.sampling for r in requests if r.task == "generate")  # the others have their own limit
        self.check_choices(sum(_integer("n", each.n, 1, self.limits.max_n, "max_n") for each in sampled))
        rules: dict[tuple[int, int], _TokenRules] = {}
        completed = []
        for request in requests:
            if (key := (id(request.sampling.logit_bias), id(request.sampling.stop_token_ids))) not in rules:
                rules[key] = self._token_rules(request.sampling)
            completed.append(self._request(request, rules[key]))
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
        if entries > self.limits.max_score_entries:
            raise InvalidRequestError(
                f"the call asks for {entries} log-probabilities (positions × K), "
                f"but the limit is {self.limits.max_score_entries} (--max-score-entries)"
            )

    def _request(self, request: Request, rules: _TokenRules) -> Request:
        length = len(request.prompt_ids)
        if not length:
            raise InvalidRequestError("the prompt is empty", "prompt")
        sampling = self._sampling(request.sampling, rules, length)
        if request.grammar or sampling.structured_outputs is not None:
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

    def _token_rules(self, given: SamplingParams) -> _TokenRules:
        stop_ids = set(self.token_ids("stop_token_ids", given.stop_token_ids or ()))
        if not isinstance(biases := given.logit_bias or {}, Mapping):
            raise InvalidRequestError("logit_bias must map token ids to numbers", "logit_bias")
        values = (_number("logit_bias", value, ge=-100, le=100) for value in biases.values())
        return _TokenRules(
            logit_bias=dict(zip(self.token_ids("logit_bias", biases), values, strict=True)),
            stop_token_ids=sorted(stop_ids),
            all_stop=len(stop_ids | self.eos_token_ids) >= self.vocab_size,
        )

    def _sampling(self, given: SamplingParams, rules: _TokenRules, prompt_length: int) -> SamplingParams:
        values = {
            name: check_request.declared(declaration, getattr(given, name))
            for name, declaration in declarations(SamplingParams).items()
        }
        # The rest depends on the model, the limits or another field.
        values["max_tokens"] = self.room_for(values["max_tokens"], prompt_length)
        if _integer("min_tokens", values["min_tokens"], 0, values["max_tokens"]) and rules.all_stop:
            raise InvalidRequestError("min_tokens cannot be reached when every token stops", "min_tokens")
        for name in ("logprobs", "prompt_logprobs"):
            if values[name] is not None:
                self._top_k(name, values[name])
        if values["seed"] is None:
            values["seed"] = secrets.randbits(63)
        values["stop"] = self._stop_strings(given.stop)
        values["logit_bias"], values["stop_token_ids"] = rules.logit_bias, rules.stop_token_ids
        return SamplingParams(**values)

    def room_for(self, given: int | None, prompt_length: int) -> int:
        """The new tokens asked for, or for None all that fit. Refuses an overflow."""
        room = self.max_model_len - prompt_length
        wanted = max(room, 1) if given is None else _integer("max_tokens", given, 0)
        if wanted > room:
            total = f" and {wanted} more are asked for, {prompt_length + wanted} in all" if wanted else ""
            raise InvalidRequestError(
                f"the prompt has {prompt_length} tokens{total}, but the maximum context length is "
                f"{self.max_model_len} ({self.context_source})",
                "max_tokens" if room > 0 else "prompt",
            )
        return wanted

    def _stop_strings(self, given: str | Sequence[str] | None) -> tuple[str, ...]:
        stops = tuple(given) if isinstance(given, list | tuple) else () if given is None else (given,)

        def check(size: int, what: str, limit: str) -> None:
            if size > (most := getattr(self.limits, limit)):
                raise InvalidRequestError(f"{size} {what}, but the limit is {most} ({flag(limit)})", "stop")

        check(len(stops), "stop strings", "max_stop_strings")
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise InvalidRequestError("each stop string must be text, and not empty", "stop")
        check(max(map(len, stops), default=0), "characters in a stop string", "max_stop_length")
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
    entries = (sampling.max_tokens or 0) * (sampling.logprobs or 0)
    if scoring:
        entries += (len(request.prompt_ids) - scoring.start) * scoring.top_k
        entries += 0 if scoring.candidates is None else scoring.candidates.size
    return entries * sampling.n
