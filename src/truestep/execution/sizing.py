"""How much of the available memory the cache may take."""

from truestep.config import SELF, EngineConfig, parse_size
from truestep.errors import ConfigError
from truestep.models.family import TextModel
from truestep.models.tower import Tower

# A layer's activations, for each patch and unit of width: about 100 KB a patch in Qwen's towers.
PATCH_BYTES = 80
CHECKPOINTS = 3  # of recurrent state, for each sequence that may run


def mebibytes(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB"


def room_after_weights(config: EngineConfig, available: int, weight_bytes: int, draft_bytes: int = 0) -> int:
    """Refuses, before any are loaded, weights that will not fit."""
    copies = 2 if config.enable_updates else 1
    if config.speculate == SELF:  # a separate draft model is never updated
        draft_bytes *= copies
    allowed = int(available * config.max_memory_utilization)
    if copies * weight_bytes + draft_bytes >= allowed:
        twice = ", twice to allow updates," if config.enable_updates else ","
        draft = f" and the draft model {mebibytes(draft_bytes)}," if draft_bytes else ""
        raise ConfigError(
            f"the weights need {mebibytes(weight_bytes)}{twice}{draft} but --max-memory-utilization "
            f"{config.max_memory_utilization} of the available {mebibytes(available)} is {mebibytes(allowed)}"
        )
    return allowed - copies * weight_bytes - draft_bytes


def working_bytes(config: EngineConfig, model: TextModel) -> int:
    """A generous bound on a step's activations and logits, and on the tokenizer and server."""
    keeps_cache = model.cache_layers or model.recurrences  # else a prompt is one step, however long
    longest = 0 if keeps_cache else config.max_model_len or model.max_positions
    rows = max(config.max_num_batched_tokens, longest)
    return 4 * (32 * model.hidden_size * rows + 128 * model.vocab_size) + (128 << 20)


def image_bytes(config: EngineConfig, tower: Tower | None) -> int:
    """The cache of embeddings, and the pixels and activations of the images being encoded."""
    embeddings = parse_size(config.encoder_cache_size)
    if tower is None:  # encoder workers run it
        return embeddings
    patches = tower.tile_patches or config.limits.max_image_patches
    return embeddings + max(256 << 20, PATCH_BYTES * tower.patch_width * patches)


def room_beside_others(config: EngineConfig, room: int, promised: int, context_bytes: int) -> int:
    """Other engines' caches take memory only as they fill, so what is `promised` them still looks free."""
    if config.kv_cache_tokens or config.max_cache_size is not None:
        return room
    return max(room - promised, min(room, context_bytes))


def state_slots(config: EngineConfig, room: int, state_bytes: int) -> int:
    """One for each running sequence and some for checkpoints, within half of the cache's memory."""
    wanted = config.max_num_seqs * (1 + CHECKPOINTS * config.enable_prefix_caching)
    return max(1, min(wanted, _capped(config, room)[0] // 2 // state_bytes))


def cache_blocks(config: EngineConfig, room: int, block_bytes: int, states_bytes: int = 0) -> int:
    room, source = _capped(config, room)
    blocks = -(-(config.kv_cache_tokens or 1) // config.block_size)
    if (needed := blocks * block_bytes + states_bytes) > room:
        wanted = (
            f"--kv-cache-tokens {config.kv_cache_tokens}" if config.kv_cache_tokens else "one cache block"
        )
        states = ", with the recurrent state," * bool(states_bytes)
        raise ConfigError(f"{wanted}{states} needs {needed:,} bytes, but {source} leaves {max(room, 0):,}")
    return blocks if config.kv_cache_tokens else min((room - states_bytes) // max(block_bytes, 1), 2**31 - 1)


def nominal_blocks(config: EngineConfig, context_blocks: int) -> int:
    """A text encoder's blocks hold nothing, so it gets enough that they never limit a step."""
    if config.kv_cache_tokens:
        raise ConfigError(f"--kv-cache-tokens does not apply to {config.model}, which keeps no cache")
    return config.max_num_seqs * (context_blocks + 1)


def _capped(config: EngineConfig, room: int) -> tuple[int, str]:
    """The memory for the cache, and the flag that limits it."""
    if config.max_cache_size is not None and parse_size(config.max_cache_size) < room:
        return parse_size(config.max_cache_size), "--max-cache-size"
    return room, "--max-memory-utilization"
