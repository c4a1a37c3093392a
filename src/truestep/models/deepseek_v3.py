"""DeepSeek V3 and R1, and GLM-4.7-Flash: latent attention, and a mixture with a sigmoid router.

The checkpoint widens a small latent to each head's keys and values. Here the matrices that do so are applied
to the queries and the results instead, so that all heads attend to the latent, and only that is cached.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from truestep.backends.cache import Attention
from truestep.backends.protocol import Matrix, Ops, Rows
from truestep.checkpoints.gguf.architecture import Architecture, Settings
from truestep.checkpoints.gguf.file import GgufFile
from truestep.checkpoints.gguf.tensors import computed
from truestep.checkpoints.tensors import StoredTensor
from truestep.errors import CheckpointError
from truestep.models import glm4_moe
from truestep.models.blocks import Chain, Linear, RmsNorm, RowWise, unchanged
from truestep.models.checks import require_sizes
from truestep.models.decoder import Mixer
from truestep.models.family import Family
from truestep.models.rope import yarn_score_factor
from truestep.scores import Floats

NAMING = replace(glm4_moe.NAMING, exact=(*glm4_moe.NAMING.exact, "*.kv_b_proj"))
SIZES = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
LATENT_EPS = 1e-6  # of the latents' norms, whatever the config says


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Its one head's keys are the columns that rope turns, then the latent. They serve as values too."""

    spec: Attention
    input: Linear
    widths: list[int]  # of its outputs: for the queries, the latent, and the keys' columns that turn
    queries: RowWise
    latent_norm: RmsNorm
    into_latent: list[Matrix]  # for each head
    out_of_latent: list[Matrix]
    output: Linear

    def __call__(self, ops: Ops, x: Rows, angles: Rows | None) -> Rows:
        assert angles is not None
        q, latent, turning = ops.split(self.input(ops, x), self.widths)
        q = ops.linear_by_head(self.queries(ops, q), self.into_latent)
        kv = ops.concat(ops.rope(turning, angles, turning.width), self.latent_norm(ops, latent))
        attended = ops.attention(ops.rope(q, angles, self.spec.head_dim), kv, kv, self.spec)
        return ops.linear_by_head(attended, self.out_of_latent)


class DeepSeekV3(glm4_moe.SigmoidMixtures):
    def check(self) -> None:
        super().check()
        config = self.config
        require_sizes(config, *SIZES, *([] if config.q_lora_rank is None else ["q_lora_rank"]))
        if config.attention_bias or config.num_key_value_heads != config.num_attention_heads:
            raise CheckpointError(
                "latent attention takes no attention_bias, and no fewer num_key_value_heads"
            )
        if config.head_dim != config.qk_rope_head_dim:
            raise CheckpointError("head_dim must equal qk_rope_head_dim")

    def mixer(self, prefix: str, index: int) -> Mixer:
        config, weights, prefix = self.config, self.weights, f"{prefix}.self_attn"
        heads, rank, turning = config.num_attention_heads, config.kv_lora_rank, config.qk_rope_head_dim
        query_dim = config.qk_nope_head_dim + turning
        query_module, query_width, queries = self._queries(prefix, heads * query_dim)
        # Rope turns the pairs (i, i + half) here, where the checkpoint may have neighbours.
        order = np.arange(turning, dtype=np.int32)
        if config.rope_interleave:
            order = np.hstack([order[::2], order[1::2]])
        compressor = f"{prefix}.kv_a_proj_with_mqa"
        picks = {compressor: np.hstack([np.arange(rank, dtype=np.int32), rank + order])}
        matrix = weights.matrix(
            {query_module: query_width, compressor: rank + turning}, self.width, picks=picks
        )
        into_latent, out_of_latent = self._by_head(
            f"{prefix}.kv_b_proj", np.eye(turning, dtype=np.float32)[order]
        )
        scale = yarn_score_factor(config.rope_parameters) / math.sqrt(query_dim)
        return LatentAttention(
            spec=Attention(heads=heads, kv_heads=1, head_dim=turning + rank, scale=scale, layer=index),
            input=Linear(matrix, bias=None),
            widths=[query_width, rank, turning],
            queries=queries,
            latent_norm=RmsNorm.load(weights, f"{prefix}.kv_a_layernorm", rank, LATENT_EPS),
            into_latent=into_latent,
            out_of_latent=out_of_latent,
            output=self.output(prefix, heads * config.v_head_dim),
        )

    def _queries(self, prefix: str, width: int) -> tuple[str, int, RowWise]:
        """The module that reads the layer's input, its outputs, and what makes the queries from those."""
        if (rank := self.config.q_lora_rank) is None:
            return f"{prefix}.q_proj", width, unchanged
        norm = RmsNorm.load(self.weights, f"{prefix}.q_a_layernorm", rank, LATENT_EPS)
        widen = Linear.load(self.weights, prefix, {"q_b_proj": width}, rank, bias=False)
        return f"{prefix}.q_a_proj", rank, Chain([norm, widen])

    def _by_head(self, module: str, reorder: Floats) -> tuple[list[Matrix], list[Matrix]]:
        """`reorder` takes a query's last columns, which turn, to the front."""
        config, weights = self.config, self.weights
        heads, rank, plain = config.num_attention_heads, config.kv_lora_rank, config.qk_nope_head_dim
        stored = weights.host_table(module, heads * (plain + config.v_head_dim), rank)
        weights.report_growth(f"{module}.weight", partial(_growth_by_head, config))
        turning, into_latent, out_of_latent = len(reorder), [], []
        for head, own in enumerate(np.split(stored, heads)):
            into = np.zeros((turning + rank, plain + turning), np.float32)
            out_of = np.zeros((config.v_head_dim, turning + rank), np.float32)
            if len(own):  # it is empty if the decoder is not being loaded
                into[:turning, plain:], into[turning:, :plain] = reorder, own[:plain].T
                out_of[:, turning:] = own[plain:]
            into_latent.append(weights.computed_matrix(f"{module}.keys.{head}", into))
            out_of_latent.append(weights.computed_matrix(f"{module}.values.{head}", out_of))
        return into_latent, out_of_latent


class Glm4MoeLite(DeepSeekV3):
    def is_sparse(self, index: int) -> bool:
        if len(self.config.mlp_layer_types) != self.config.num_hidden_layers:
            raise CheckpointError("mlp_layer_types must have an entry for each layer")
        return bool(self.config.mlp_layer_types[index] == "sparse")


def _growth_by_head(config: Any, name: str, tensor: StoredTensor) -> int:
    """Taken apart, `kv_b_proj` also has the columns that turn, and is in float32 unless bfloat16 holds it."""
    if not name.endswith(".kv_b_proj.weight"):
        return 0
    if name.startswith(f"model.layers.{config.num_hidden_layers}."):  # the draft layer is skipped
        return 0
    require_sizes(config, "num_attention_heads", *SIZES)
    turning, itemsize = config.qk_rope_head_dim, 2 if tensor.type_name == "BF16" else 4
    each = (turning + config.kv_lora_rank) * (config.qk_nope_head_dim + turning + config.v_head_dim)
    return int(config.num_attention_heads * each * itemsize - tensor.loaded_bytes)


FAMILIES = {
    "glm4_moe_lite": Family(Glm4MoeLite.load, naming=NAMING, extra_bytes=_growth_by_head),
    "deepseek_v3": Family(DeepSeekV3.load, naming=NAMING, extra_bytes=_growth_by_head),
}


class DeepSeekGguf(Architecture):
    name, model_type = "deepseek2", "deepseek_v3"
    layer_modules: ClassVar = {
        **glm4_moe.Glm4MoeGguf.layer_modules,
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b")},
        **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    }
    draft_prefix = glm4_moe.Glm4MoeGguf.draft_prefix
    draft_modules: ClassVar = glm4_moe.Glm4MoeGguf.draft_modules
    end_tokens = glm4_moe.Glm4MoeGguf.end_tokens  # for GLM-4.7-Flash

    def __init__(self, file: GgufFile, tensors: Mapping[str, StoredTensor]) -> None:
        super().__init__(file, tensors)
        keys = self.keys
        self.rank, turning = keys.size("attention.kv_lora_rank"), keys.size("rope.dimension_count")
        self.plain = keys.size("attention.key_length_mla", self.head_dim, least=turning + 1) - turning
        self.value_dim = keys.size("attention.value_length_mla", keys.get("attention.value_length"))
        self.head_dim, self.kv_heads = turning, self.heads
        for layer in range(self.layers + self.drafts):
            halves = [f"blk.{layer}.attn_{part}_b.weight" for part in "kv"]
            if all(name in self.stored for name in halves):
                self.stored[f"blk.{layer}.attn_kv_b.weight"] = self._join(*map(self.stored.pop, halves))

    def settings(self) -> Settings:
        return (
            super().settings()
            | self.sigmoid_experts()
            | {
                "q_lora_rank": self.keys.size("attention.q_lora_rank", 0, least=0) or None,
                "kv_lora_rank": self.rank,
                "v_head_dim": self.value_dim,
                "rope_interleave": True,
                "qk_rope_head_dim": self.head_dim,
                "qk_nope_head_dim": self.plain,
            }
        )

    def rope(self) -> Settings:
        """The file has a tenth of mscale_all_dim, and mscale is taken to be the same."""
        mscale = round(10 * self.keys.number("rope.scaling.yarn_log_multiplier", 0), 6)
        return super().rope() | ({"mscale": mscale, "mscale_all_dim": mscale} if mscale else {})

    def _join(self, keys: StoredTensor, values: StoredTensor) -> StoredTensor:
        """The converter cuts `kv_b_proj` in two, and turns each head's part for keys round."""
        heads, rank = self.heads, self.rank
        keys.require_shape(heads, rank, self.plain)
        values.require_shape(heads, self.value_dim, rank)

        def join() -> Floats:
            k, v = (x.cut(x.name, 0, heads * x.shape[1]).read().reshape(x.shape) for x in (keys, values))
            return np.concatenate([k.swapaxes(1, 2), v], axis=1).reshape(-1, rank)

        return computed(keys, (heads * (self.plain + self.value_dim), rank), join)
