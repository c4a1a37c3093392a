"""Texts to pooling requests, and their results to vectors, by the checkpoint's recipe."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from truestep.checkpoints.sentence import Projection, Recipe
from truestep.config import EngineConfig
from truestep.declarations import check_request
from truestep.errors import CheckpointError, InvalidRequestError
from truestep.images import ROPE_AXES
from truestep.request import Completion, Pooling, Request, SamplingParams
from truestep.scores import Floats, Ints
from truestep.text.tokenizer import SETTLED_TOKENS, Tokenizer

Input = str | Sequence[int]

NO_SAMPLING = SamplingParams(max_tokens=0, seed=0)
SMALLEST_NORM = 1e-12  # as in PyTorch: a vector of zeros stays one


class Embedder:
    """`requests` blocks while it tokenises. `width` is that of the model's hidden states."""

    def __init__(
        self, recipe: Recipe, tokenizer: Tokenizer, max_model_len: int, width: int, config: EngineConfig
    ) -> None:
        self.recipe = recipe
        self.width = width * len(recipe.modes)
        for projection in recipe.projections:
            if (inputs := len(projection.weight)) != self.width:
                raise CheckpointError(f"{projection.name} takes {inputs} features, but is given {self.width}")
            self.width = projection.weight.shape[1]
        self._tokenizer = tokenizer.lowercasing() if recipe.lower_case else tokenizer
        self._max_tokens = max_model_len
        self._max_inputs = config.limits.max_embedding_inputs
        self._always_truncates = config.truncate_inputs

    def requests(
        self,
        inputs: Sequence[Input],
        *,
        prompt_name: str | None = None,
        truncate: bool | int = False,
        dimensions: int | None = None,
        adapter: str | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> list[Request]:
        """One for each input. Ids get no prompt and no special tokens. `dimensions` is only checked."""
        self._check_inputs(inputs)
        self._kept_dimensions(dimensions)
        prompt, limit = self._prompt(prompt_name), self._length_limit(truncate)
        texts = [prompt + item for item in inputs if isinstance(item, str)]
        if prompt_name is not None and len(texts) < len(inputs):
            raise InvalidRequestError("prompt_name applies to texts, not to token ids", "prompt_name")
        encoded = iter(self._tokenizer.encode_batch(texts, limit, "input"))
        prompt_tokens = self._unpooled_tokens(prompt)
        requests = []
        for index, item in enumerate(inputs):
            ids, skip = (next(encoded), prompt_tokens) if isinstance(item, str) else (list(item), 0)
            if len(ids) > limit:
                if truncate is False and not self._always_truncates:
                    raise self._too_long(index, len(ids))
                ids = self._tokenizer.truncate(ids, limit)
            requests.append(
                Request(
                    prompt_ids=ids,
                    sampling=NO_SAMPLING,
                    pooling=Pooling(modes=self.recipe.modes, skip=max(0, min(skip, len(ids) - 1))),
                    rope_positions=self._positions(ids),
                    adapter=adapter,
                    priority=priority,
                    cache_salt=cache_salt,
                )
            )
        return requests

    def vectors(self, completions: Sequence[Completion], dimensions: int | None = None) -> Floats:
        """`[inputs, dimensions]`. Vectors are cut first, so that those of a normalising model stay units."""
        kept = self._kept_dimensions(dimensions)
        vectors = np.empty((len(completions), kept), np.float32)
        for vector, completion in zip(vectors, completions, strict=True):
            assert completion.pooled is not None
            cut = reduce(_project, self.recipe.projections, completion.pooled)[:kept]
            vector[:] = _unit(cut) if self.recipe.normalize else cut
        return vectors

    def _check_inputs(self, inputs: Sequence[Input]) -> None:
        if not len(inputs):
            raise InvalidRequestError("there is no input", "input")
        if len(inputs) > self._max_inputs:
            raise InvalidRequestError(
                f"the call has {len(inputs)} inputs, but the limit is {self._max_inputs} "
                "(--max-embedding-inputs)",
                "input",
            )
        for index, item in enumerate(inputs):
            if isinstance(item, bytes) or not isinstance(item, Sequence | np.ndarray):
                raise InvalidRequestError(f"input {index} must be a text or a list of token ids", "input")
            if not len(item):
                raise InvalidRequestError(f"input {index} is empty", "input")

    def _prompt(self, name: str | None) -> str:
        prompts = self.recipe.prompts
        if name is None:
            return prompts.get(self.recipe.default_prompt_name or "", "")
        if not isinstance(name, str) or name not in prompts:
            known = f"this model's are {', '.join(prompts)}" if prompts else "this model has none"
            raise InvalidRequestError(f"there is no prompt named {name!r:.80}: {known}", "prompt_name")
        return prompts[name]

    def _unpooled_tokens(self, prompt: str) -> int:
        """The prompt's tokens, with the special ones before them, if the recipe leaves them out."""
        if self.recipe.include_prompt or not prompt:
            return 0
        ids = self._tokenizer.encode(prompt)
        return len(ids) - self._tokenizer.is_special(ids[-1]) if ids else 0

    def _length_limit(self, truncate: bool | int) -> int:
        if isinstance(truncate, bool):
            return self._max_tokens
        shortest = sum(map(len, self._tokenizer.frame)) + 1
        return check_request.integer("truncate", truncate, shortest, self._max_tokens)

    def _kept_dimensions(self, dimensions: int | None) -> int:
        if dimensions is None:
            return min(self.recipe.truncate_dim or self.width, self.width)
        return check_request.integer("dimensions", dimensions, 1, self.width)

    def _too_long(self, index: int, tokens: int) -> InvalidRequestError:
        counted = self._max_tokens + SETTLED_TOKENS  # a longer text may not have been read to its end
        count = tokens if tokens <= counted else f"more than {counted}"
        return InvalidRequestError(
            f"input {index} has {count} tokens, but the limit is {self._max_tokens}: shorten it, "
            "or have it cut (truncate_prompt_tokens: -1, in Python truncate=True, or --truncate-inputs)",
            "input",
        )

    def _positions(self, ids: Sequence[int]) -> Ints | None:
        if self.recipe.position_padding is None:
            return None
        return padded_positions(ids, self.recipe.position_padding).repeat(ROPE_AXES).reshape(-1, ROPE_AXES)


def padded_positions(ids: Sequence[int], padding: int | None) -> Ints:
    """Each token's position, counted as the recipe's `position_padding` says."""
    if padding is None:
        return np.arange(len(ids), dtype=np.int32)
    counted = np.array([token != padding for token in ids], np.bool_)
    return np.asarray(padding + counted * counted.cumsum(), np.int32)


def _project(vector: Floats, projection: Projection) -> Floats:
    """numpy sums a first axis row after row. That is one order on every CPU, which BLAS's is not."""
    wide = (projection.weight * vector[:, None]).sum(axis=0, dtype=np.float64) + projection.bias
    return np.asarray(_tanh(wide) if projection.tanh else wide, np.float32)


def _tanh(x: NDArray[np.float64]) -> NDArray[np.float64]:
    """From plain arithmetic, since numpy's varies by CPU: a series near zero, then the doubling formula."""
    small = x.clip(-20, 20) / 4096
    result: NDArray[np.float64] = small - small * small * small / 3
    for _ in range(12):
        result = 2 * result / (1 + result * result)
    return result


def _unit(vector: Floats) -> Floats:
    """A running sum has one order on every CPU, which `sum` and `dot` do not."""
    wide = vector.astype(np.float64)
    norm = np.sqrt(np.cumsum(wide * wide)[-1])
    return (wide / max(float(norm), SMALLEST_NORM)).astype(np.float32)
