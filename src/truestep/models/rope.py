"""Rope frequencies, with the same bits on every machine.

The `pow` and `log` of libm and numpy vary by processor, so these come from `decimal`. The rest is IEEE
arithmetic in float32, rounded where transformers rounds: far into a long context, one bit of a frequency
is a visible angle.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from decimal import Context, Decimal
from functools import partial
from typing import Any

import numpy as np

from truestep.backends.protocol import Rope
from truestep.declarations import check_checkpoint
from truestep.errors import CheckpointError
from truestep.images import ROPE_AXES
from truestep.scores import Floats

Parameters = Mapping[str, Any]

_EXACT = Context(prec=40)
_ONE = np.float32(1)


def make_rope(parameters: Parameters, width: int, max_positions: int) -> Rope:
    """From the `rope_parameters` of a config, for heads whose first `width` columns turn."""
    kind = parameters.get("rope_type", "default")
    if not isinstance(kind, str) or kind not in SCALINGS:
        raise CheckpointError(f"rope_type {kind!r} is not supported; supported: {', '.join(SCALINGS)}")
    for name in ("mrope_section", "interleaved", "rope_interleaved"):
        if parameters.get(name):
            raise CheckpointError(f"the rope parameter {name} is not supported")
    if kind == "yarn" and parameters.get("factor") is None:
        original = _positive(parameters, "original_max_position_embeddings")
        parameters = {**parameters, "factor": max_positions / original}
    return Rope(
        frequencies=SCALINGS[kind](_periods(parameters, width), parameters),
        axes=np.zeros(width // 2, np.int32),
        magnitude=_yarn_magnitude(parameters) if kind == "yarn" else 1.0,
    )


def divided_rope(rope: Rope, divisors: list[float]) -> Rope:
    """A GGUF file holds Llama 3's scaling as its result: what each pair's frequency is divided by."""
    if len(divisors) != len(rope.frequencies) or not all(0 < divisor < math.inf for divisor in divisors):
        raise CheckpointError(f"rope_freqs must hold {len(rope.frequencies)} numbers above 0")
    return replace(rope, frequencies=np.divide(rope.frequencies, divisors, dtype=np.float32))


def long_rope(parameters: Parameters, width: int, max_positions: int, served_length: int) -> Rope:
    """Phi-3 has a short and a long divisor for each pair's frequency.

    transformers picks by the length of the sequence, so a token's keys would depend on what follows it.
    Here the longest sequence that may be served picks for all.
    """
    original = _positive(parameters, "original_max_position_embeddings", above=1)
    name = "long_factor" if served_length > original else "short_factor"
    divisors = parameters.get(name) or []
    if len(divisors) != width // 2 or not all(0 < divisor < math.inf for divisor in divisors):
        raise CheckpointError(f"the rope parameter {name} must hold {width // 2} numbers above 0")
    factor = _positive(parameters, "factor", default=max_positions / original)
    magnitude = math.sqrt(1 + _log(max(factor, 1)) / _log(original))
    return Rope(
        frequencies=_ONE / (np.array(divisors, np.float32) * _periods(parameters, width)),
        axes=np.zeros(width // 2, np.int32),
        magnitude=_positive(parameters, "attention_factor", default=magnitude),
    )


def proportional_rope(parameters: Parameters, width: int) -> Rope:
    """Only a share of the pairs turn, the fastest, at the frequencies that they have in the whole head."""
    share = _positive(parameters, "partial_rotary_factor", default=1)
    frequencies = _ONE / _periods(parameters, width) / np.float32(_positive(parameters, "factor", default=1))
    frequencies[int(share * width // 2) :] = 0
    return Rope(frequencies=frequencies, axes=np.zeros(width // 2, np.int32))


def yarn_score_factor(parameters: Parameters) -> float:
    """DeepSeek scales whole attention scores by this, and not only the part from the columns that turn."""
    if parameters.get("rope_type", "default") == "default" or not parameters.get("mscale_all_dim"):
        return 1
    growth = _yarn_growth(parameters, _positive(parameters, "mscale_all_dim"))
    return growth * growth


def query_scales(parameters: Parameters, max_positions: int) -> Floats:
    """By position. Queries grow a step each time that the original context length is passed."""
    original = math.ceil(_positive(parameters, "original_max_position_embeddings"))
    beta = _positive(parameters, "llama_4_scaling_beta", default=0, above=-1)
    if max_positions > min(1 << 24, original << 12):  # the table is built whole
        raise CheckpointError(f"max_position_embeddings={max_positions} is too far above the original length")
    steps = [1 + beta * _log(1 + passed) for passed in range(math.ceil(max_positions / original))]
    return np.array(steps, np.float32)[np.arange(max_positions) // original]


def sectioned_rope(parameters: Parameters, width: int, max_positions: int) -> Rope:
    """The first pairs follow time, the next the row in an image, and the last the column."""
    sections, rope = _read_sections(parameters, width, max_positions, interleaved=False)
    return replace(rope, axes=np.repeat(np.arange(ROPE_AXES, dtype=np.int32), sections))


def interleaved_rope(parameters: Parameters, width: int, max_positions: int) -> Rope:
    """The pairs follow time, row and column in turn. Time takes the turns that the others do not need."""
    sections, rope = _read_sections(parameters, width, max_positions, interleaved=True)
    turns, axes = np.divmod(np.arange(width // 2), ROPE_AXES)
    return replace(rope, axes=np.where(turns < np.array(sections)[axes], axes, 0).astype(np.int32))


def axial_rope(parameters: Parameters, width: int) -> Rope:
    """For a tower: half of the pairs follow a patch's row, and half its column."""
    if (kind := parameters.get("rope_type")) != "axial":
        raise CheckpointError(f"the tower's rope_type {kind!r} is not supported; it must be 'axial'")
    if width % 4:
        raise CheckpointError(f"the tower's heads must be a multiple of 4 wide, not {width}")
    half = make_rope({"rope_theta": parameters.get("rope_theta")}, width // 2, max_positions=0).frequencies
    return Rope(frequencies=np.tile(half, 2), axes=np.repeat(np.arange(2, dtype=np.int32), len(half)))


def _read_sections(
    parameters: Parameters, width: int, max_positions: int, interleaved: bool
) -> tuple[list[int], Rope]:
    others = dict(parameters)
    sections = others.pop("mrope_section")
    if others.pop("mrope_interleaved", interleaved) != interleaved:
        raise CheckpointError(f"mrope_interleaved must be {interleaved} for this architecture")
    counts = isinstance(sections, list) and all(type(count) is int and count >= 0 for count in sections)
    if not counts or len(sections) != ROPE_AXES or sum(sections) != width // 2:
        raise CheckpointError(
            f"mrope_section must be {ROPE_AXES} counts that add up to {width // 2}, not {sections!r}"
        )
    return sections, make_rope(others, width, max_positions)


def _periods(parameters: Parameters, width: int) -> Floats:
    if width % 2:
        raise CheckpointError(f"rope turns pairs, so head_dim must be even, not {width}")
    base = Decimal(float(np.float32(_positive(parameters, "rope_theta"))))
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    return np.array([float(_EXACT.power(base, Decimal(e))) for e in exponents.tolist()], np.float32)


def _unscaled(periods: Floats, parameters: Parameters) -> Floats:
    return _ONE / periods


def _linear(periods: Floats, parameters: Parameters) -> Floats:
    return _ONE / periods / np.float32(_positive(parameters, "factor"))


def _llama3(periods: Floats, parameters: Parameters) -> Floats:
    """Slow the long waves by the factor, keep the short ones, and blend those between."""
    factor = np.float32(_positive(parameters, "factor"))
    low, high = _positive(parameters, "low_freq_factor"), _positive(parameters, "high_freq_factor")
    original = _positive(parameters, "original_max_position_embeddings")
    frequencies = _ONE / periods
    # PyTorch divides a number by a tensor by multiplying it with the reciprocal.
    wavelengths = _ONE / frequencies * np.float32(math.tau)
    kept = (_ONE / wavelengths * np.float32(original) - np.float32(low)) / np.float32(high - low or 1)
    blended = (_ONE - kept) * frequencies / factor + kept * frequencies
    bands = [wavelengths > original / low, wavelengths < original / high]
    return np.select(bands, [frequencies / factor, frequencies], blended)


def _yarn(periods: Floats, parameters: Parameters) -> Floats:
    """Like llama3, but the blend is linear in the pair's index."""
    width = 2 * len(periods)
    original = _positive(parameters, "original_max_position_embeddings")
    log_base = _log(_positive(parameters, "rope_theta", above=1))

    def pair_that_turns(times: float) -> float:
        return width * _log(original / (times * math.tau)) / (2 * log_base)

    low = pair_that_turns(_positive(parameters, "beta_fast", default=32))
    high = pair_that_turns(_positive(parameters, "beta_slow", default=1))
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    ramp = (np.arange(len(periods), dtype=np.float32) - np.float32(low)) / np.float32(high - low or 0.001)
    kept = _ONE - ramp.clip(0, 1)
    slowed = _ONE / (np.float32(_positive(parameters, "factor")) * periods)
    return np.asarray(slowed * (_ONE - kept) + _ONE / periods * kept, np.float32)


def _yarn_growth(parameters: Parameters, rate: float) -> float:
    return 0.1 * rate * _log(max(_positive(parameters, "factor"), 1)) + 1


def _yarn_magnitude(parameters: Parameters) -> float:
    growth = partial(_yarn_growth, parameters)
    if parameters.get("attention_factor") is not None:
        return _positive(parameters, "attention_factor")
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return growth(_positive(parameters, "mscale")) / growth(_positive(parameters, "mscale_all_dim"))
    return growth(1)


SCALINGS: dict[str, Callable[[Floats, Parameters], Floats]] = {
    "default": _unscaled,
    "linear": _linear,
    "dynamic": _unscaled,  # it differs only beyond max_position_embeddings, which no request may pass
    "llama3": _llama3,
    "yarn": _yarn,
}


def _log(x: float) -> float:
    return float(_EXACT.ln(Decimal(x)))


def _positive(parameters: Parameters, name: str, default: float | None = None, above: float = 0) -> float:
    value = parameters.get(name) or default
    return check_checkpoint.number(f"the rope parameter {name}", value, gt=above)
