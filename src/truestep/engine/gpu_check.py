"""A model's first start on a GPU: a short prompt must come out as it does on the eager back end.

That one runs on the CPU and holds one matrix at a time, so the check takes none of the GPU's memory.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from truestep.backends.batch import NO_ADAPTER, READOUT, SAMPLE, SEGMENT, Batch, StepResult
from truestep.backends.cache import State
from truestep.backends.selection import open_reference
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.weights import Weights
from truestep.engine.loading import Loader
from truestep.engine.memory import cache_spec
from truestep.errors import ConfigError
from truestep.images import ROPE_AXES
from truestep.models import load_parts
from truestep.models.family import TextModel
from truestep.scores import Floats
from truestep.store import Store, default_folder
from truestep.text.tokenizer import Tokenizer
from truestep.version import library, source_hash

log = logging.getLogger("truestep")

TEXT = (
    "The river rises in the hills to the north, and flows for two hundred miles through farms and forests "
    "before it reaches the sea. Ships once carried grain and timber along it, but today most of the boats "
    "belong to people who fish there on summer weekends, or who take visitors to see the old mills."
)
MOST_TOKENS = 48  # a prompt long enough for a prompt's kernels, and then
DECODED_TOKENS = 5  # these, one at a time
CANDIDATES = 256  # tokens, across the vocabulary, whose scores are compared
# Of a row's error, over the spread of its scores. Rounding to 16 bits should give a few
# hundredths, and a wrong kernel about 1.
TOLERANCE = 0.25
QUANTILE = 0.75  # of the rows must be within it. Rounding may send one of the others to another expert
STORE_BYTES = 1 << 20


def check_gpu(loader: Loader, checkpoint: Checkpoint, tokenizer: Tokenizer, max_model_len: int) -> None:
    """Say what is promised, and raise if the check fails. It must come before the cache holds anything."""
    if loader.config.device == "auto":
        log.warning("--device auto has chosen a GPU. --device cpu takes the proven back end instead")
    bits = "are not promised: see --batch-invariant"
    if loader.config.batch_invariant:
        bits = "are promised among GPUs of this model, and are not the CPU's"
    log.warning("The GPU back end is unproven: its tests have never run on a GPU. The same bits %s", bits)
    require_agreement(loader, checkpoint, short_prompt(loader, tokenizer, max_model_len))


def require_agreement(loader: Loader, checkpoint: Checkpoint, token_ids: Sequence[int]) -> None:
    """A pass is remembered for these weights, this GPU, these settings and this code."""
    config, backend = loader.config, loader.backend
    store = Store(f"{default_folder()}/gpu-checks", STORE_BYTES)
    parts = [backend.description, config.task, config.kv_cache_dtype, library("torch"), library("triton")]
    fingerprint = " + ".join([*parts, source_hash("backends", "models")])
    if store.get(loader.model.digest, fingerprint) is not None:
        return
    log.info("Checking a short prompt against the eager back end, once for this model and GPU")
    error = largest_error(loader, checkpoint, token_ids)
    if not error <= TOLERANCE:
        raise ConfigError(
            f"{config.model} gives wrong results on {backend.description}: they differ from the eager back "
            f"end's by {error:.0%}, where {TOLERANCE:.0%} is allowed. Try another --dtype, --enforce-eager, "
            "--attention-backend sdpa or --device cpu"
        )
    log.info("The GPU agrees with the eager back end to %.1f%%", 100 * error)
    store.put(loader.model.digest, fingerprint, [])


def largest_error(loader: Loader, checkpoint: Checkpoint, token_ids: Sequence[int]) -> float:
    """Of all the rows, or of the decoded ones alone. NaN if the GPU gave any."""
    config, decoder, length = loader.config, loader.model.decoder, len(token_ids)
    expected = _on_eager_backend(loader, checkpoint, token_ids)
    if not expected.finite.all():
        return 0.0  # the weights are to blame, and requests will say so
    cuts = [0, length]
    if cache_spec(config, decoder).keeps_context:
        decoded = max(length - DECODED_TOKENS, 1)
        cuts = [*range(0, decoded, config.max_num_batched_tokens), *range(decoded, length + 1)]
    program, wanted = loader.model.runner.program, _compared(expected)
    results = [program.run(_batch(decoder, config.block_size, token_ids, *cut)) for cut in pairwise(cuts)]
    if not all(result.finite.all() and _sampled_the_best(result) for result in results):
        return float("nan")
    got = np.concatenate([*map(_compared, results)])
    errors = np.linalg.norm(got - wanted, axis=1) / (np.linalg.norm(wanted, axis=1) + 1e-6)
    return float(np.max([np.quantile(rows, QUANTILE) for rows in (errors, errors[-DECODED_TOKENS:])]))


def short_prompt(loader: Loader, tokenizer: Tokenizer, max_model_len: int) -> list[int]:
    config, decoder = loader.config, loader.model.decoder
    groups = zip(decoder.cache_groups, loader.capacities, strict=True)
    held = min(blocks * config.block_size for group, blocks in groups if not isinstance(group, State))
    token_ids = [token for token in tokenizer.encode(TEXT, True) if token < decoder.vocab_size] or [0]
    return token_ids[: min(MOST_TOKENS, max_model_len, held)]


def _on_eager_backend(loader: Loader, checkpoint: Checkpoint, token_ids: Sequence[int]) -> StepResult:
    config, backend = loader.config, open_reference()
    has_head = config.task != "embed"
    decoder = load_parts(checkpoint.config, Weights(checkpoint, backend), tower=False, head=has_head).decoder
    assert decoder
    spec = replace(cache_spec(config, decoder), dtype=np.dtype(np.float32))
    blocks = -(-len(token_ids) // config.block_size)
    cache = backend.cache(spec, [1 if isinstance(group, State) else blocks for group in spec.groups])
    program = backend.compile(decoder.forward, decoder.head, cache)
    return program.run(_batch(decoder, config.block_size, token_ids, 0, len(token_ids)))


def _batch(decoder: TextModel, block_size: int, token_ids: Sequence[int], start: int, stop: int) -> Batch:
    """Some rows of one sequence, which has the first slots of each group. Each row samples greedily."""
    rows, tables = stop - start, sum(not isinstance(group, State) for group in decoder.cache_groups)
    readouts = np.zeros(rows if decoder.head else 0, READOUT)
    readouts["target"], readouts["score_temperature"], readouts["top_p"] = SAMPLE, 1, 1
    candidates = np.linspace(0, decoder.vocab_size - 1, CANDIDATES).astype(np.int32)
    return Batch(
        token_ids=np.array(token_ids[start:stop], np.int32),
        rope_positions=np.arange(start, stop, dtype=np.int32)[:, None].repeat(ROPE_AXES, axis=1),
        adapter_slots=np.full(rows, NO_ADAPTER, np.int32),
        segments=np.array([(0, rows, start, 0)], SEGMENT),
        blocks=np.tile(np.arange(-(-stop // block_size), dtype=np.int32), (tables, 1)),
        state_slots=np.zeros(1, np.int32),
        readout_rows=np.arange(rows, dtype=np.int32),
        readouts=readouts,
        candidates=np.tile(candidates, (len(readouts), 1)),
    )


def _compared(result: StepResult) -> Floats:
    if result.hidden is not None:
        return result.hidden
    scores = result.scores.candidate_logprobs
    return np.asarray(scores - scores.mean(axis=1, keepdims=True))


def _sampled_the_best(result: StepResult) -> bool:
    return bool((result.scores.token_logprobs[:, None] >= result.scores.candidate_logprobs - 1e-3).all())
