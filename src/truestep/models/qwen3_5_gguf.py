"""Qwen3.5 and Qwen3-Next in GGUF, where the converter has rearranged the delta nets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np

from truestep.checkpoints.gguf.architecture import LAYER_MODULES, MLP, Architecture, Settings
from truestep.checkpoints.gguf.tensors import GgufTensor, log_of_negated, require_rows, reshaped, split_rows
from truestep.checkpoints.tensors import StoredTensor
from truestep.models.qwen3_next import columns_by_head
from truestep.scores import Ints


class Qwen35Gguf(Architecture):
    name, model_type = "qwen35", "qwen3_5_text"
    towers: ClassVar[Mapping[str, str]] = {"qwen3vl_merger": "qwen3_5"}
    layer_modules: ClassVar = LAYER_MODULES | {
        "post_attention_norm": "post_attention_layernorm",
        "ssm_qkv": "linear_attn.in_proj_qkv",  # the file calls it attn_qkv, as it does attention's
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in MLP},
    }
    draft_prefix = "mtp.layers.0"
    draft_modules: ClassVar = {
        "eh_proj": "mtp.fc",
        "enorm": "mtp.pre_fc_norm_embedding",
        "hnorm": "mtp.pre_fc_norm_hidden",
        "shared_head_norm": "mtp.norm",
    }
    norms_plus_one = True
    # transformers lists all of one key head's value heads together. The converter deals them out in turn.
    value_heads_in_turn = True

    def settings(self) -> Settings:
        spec, layers = self.recurrence, range(self.layers)
        return super().settings() | {
            "layer_types": ["linear_attention" if self.is_recurrent(x) else "full_attention" for x in layers],
            "linear_num_key_heads": spec.key_heads,
            "linear_num_value_heads": spec.value_heads,
            "linear_key_head_dim": spec.key_dim,
            "linear_value_head_dim": spec.value_dim,
            "linear_conv_kernel_dim": spec.taps,
        }

    def rope(self) -> Settings:
        return super().rope() | self.rope_share()

    def unfuse(self, layer: int, module: str, tensor: StoredTensor) -> Mapping[str, StoredTensor]:
        spec = self.recurrence
        if module == "attn_qkv" and self.is_recurrent(layer):
            return {"ssm_qkv": tensor}
        if module == "attn_qkv_gate":
            qkv, gate = split_rows(tensor, spec.channels, spec.value_heads * spec.value_dim)
            return {"ssm_qkv": qkv, "attn_gate": gate}
        if module == "ssm_beta_alpha":
            beta, alpha = split_rows(tensor, spec.value_heads, spec.value_heads)
            return {"ssm_beta": beta, "ssm_alpha": alpha}
        return super().unfuse(layer, module, tensor)

    def restore(self, module: str, tensor: StoredTensor) -> StoredTensor:
        spec = self.recurrence
        if module in ("ssm_alpha", "ssm_beta", "ssm_dt", "ssm_a"):
            tensor = self._regroup(tensor, 0, 1)
            return log_of_negated(tensor) if module == "ssm_a" else tensor
        if module in ("ssm_qkv", "ssm_conv1d"):
            tensor = self._regroup(tensor, 2 * spec.key_heads * spec.key_dim, spec.value_dim)
            return reshaped(tensor, spec.channels, 1, spec.taps) if module == "ssm_conv1d" else tensor
        if module == "attn_gate":
            return self._regroup(tensor, 0, spec.value_dim)
        if module == "ssm_out" and self._is_rearranged and isinstance(tensor, GgufTensor):
            tensor.require_shape(self.width, spec.value_heads * spec.value_dim)
            return replace(tensor, order=np.argsort(self._places(spec.value_dim)).astype(np.int32))
        if module == "ffn_gate_inp_shexp":
            return reshaped(tensor, 1, self.width)
        return tensor if module == "ssm_norm" else super().restore(module, tensor)

    @property
    def _is_rearranged(self) -> bool:
        return self.value_heads_in_turn and 1 < self.recurrence.key_heads < self.recurrence.value_heads

    def _regroup(self, tensor: StoredTensor, before: int, head_rows: int) -> StoredTensor:
        """Its value heads, which follow `before` other rows, in transformers' order."""
        require_rows(tensor, before + self.recurrence.value_heads * head_rows)
        if not self._is_rearranged:
            return tensor
        return tensor.take(np.concatenate([np.arange(before), before + self._places(head_rows)]))

    def _places(self, head_rows: int) -> Ints:
        """Where the file has each row of the value heads."""
        rows = np.arange(self.recurrence.value_heads * head_rows, dtype=np.int32)
        return rows.reshape(-1, self.recurrence.key_heads, head_rows).swapaxes(0, 1).ravel()


class Qwen35MoeGguf(Qwen35Gguf):
    name, model_type = "qwen35moe", "qwen3_5_moe_text"
    towers: ClassVar[Mapping[str, str]] = {"qwen3vl_merger": "qwen3_5_moe"}

    def settings(self) -> Settings:
        shared = self.keys.size("expert_shared_feed_forward_length")
        return super().settings() | self.experts() | {"shared_expert_intermediate_size": shared}


class Qwen3NextGguf(Qwen35MoeGguf):
    """Its projections may differ in type, so they stay apart, as Qwen3.5's are."""

    name = "qwen3next"
    towers: ClassVar[Mapping[str, str]] = {}
    value_heads_in_turn = False

    def unfuse(self, layer: int, module: str, tensor: StoredTensor) -> Mapping[str, StoredTensor]:
        spec, group = self.recurrence, self.recurrence.value_heads // self.recurrence.key_heads
        if module == "ssm_ba":
            beta, alpha = self._by_key_head(tensor, group, group)
            return {"ssm_beta": tensor.take(beta), "ssm_alpha": tensor.take(alpha)}
        if module == "ssm_in":  # in older files
            *qkv, gate = self._by_key_head(tensor, *[spec.key_dim] * 2, *[group * spec.value_dim] * 2)
            return {"ssm_qkv": tensor.take(np.concatenate(qkv)), "attn_gate": tensor.take(gate)}
        return super().unfuse(layer, module, tensor)

    def _by_key_head(self, tensor: StoredTensor, *widths: int) -> list[Ints]:
        require_rows(tensor, self.recurrence.key_heads * sum(widths))
        return columns_by_head(self.recurrence.key_heads, list(widths))
