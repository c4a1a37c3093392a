"""A GGUF architecture in transformers' terms: its config, and its tensors' names and layouts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from truestep.backends.cache import Recurrence
from truestep.checkpoints.gguf.file import GgufFile
from truestep.checkpoints.gguf.tensors import Nvfp4Tensor, mapped, reshaped, split_rows, unpair
from truestep.checkpoints.tensors import StoredTensor
from truestep.declarations import check_checkpoint
from truestep.errors import CheckpointError

Settings = dict[str, Any]

MLP = ("gate", "up", "down")
MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in MLP},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps": f"mlp.experts.*.{part}_proj" for part in MLP},  # a stack of all the experts
}
# For layers with a norm after attention and after the MLP.
SANDWICH_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
TENSOR_NAME = re.compile(r"(?:blk\.(?P<layer>\d{1,6})\.)?(?P<module>[\w.]+?)(?P<kind>\.weight|\.bias)?")
LARGEST = 2**31 - 1
ROPE_DIVISORS = "rope_freqs.weight"
YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
}
SIGMOID = 2  # as an expert_gating_func
# Keys that change the maths. Unless the architecture reads one, it must have this value or be absent.
NEUTRAL = {
    **dict.fromkeys(
        ("expert_count", "attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias"), 0
    ),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "embedding_scale"), 0),
    **dict.fromkeys(("residual_scale", "logit_scale", "attention.temperature_scale"), 0),
    **dict.fromkeys(("rope.scaling.attn_factor", "expert_gating_func"), 1),
    **dict.fromkeys(("realtime_delay_tokens", "classifier_free_guidance"), 0),  # of speech and music models
    "attention.causal": True,
}
# Files often name only one end token, so llama.cpp also knows them by their text.
END_TOKENS = frozenset(
    {
        *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<end_of_utterance>"),
        *("<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
    }
)


class Keys:
    """A file's keys below one prefix. It remembers which were read."""

    def __init__(self, file: GgufFile, prefix: str) -> None:
        self.file, self.prefix = file, prefix
        self.unread = {key.removeprefix(prefix) for key in file.metadata if key.startswith(prefix)}

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self.file.metadata.get(self.prefix + key, default)

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = LARGEST) -> int:
        return check_checkpoint.integer(self._where(key), self.get(key, default), least, most)

    def by_layer(self, key: str, default: int | None = None) -> int:
        """A size that may be listed for each layer: that of the first layer to have one."""
        if isinstance(sizes := self.get(key), list):
            return check_checkpoint.integer(self._where(key), next(filter(None, sizes), 0), 1, LARGEST)
        return self.size(key, default)

    def number(self, key: str, default: float | None = None) -> float:
        return check_checkpoint.number(self._where(key), self.get(key, default), ge=0)

    def numbers(self, key: str, count: int, default: Sequence[int] | None = None) -> list[int]:
        """The first `count` of a list of whole numbers, or of switches."""
        values = self.get(key, default)
        if not isinstance(values, list) or len(values) < count or not all(isinstance(x, int) for x in values):
            raise check_checkpoint.error(self._where(key), f"a list of {count} whole numbers", values)
        return [int(value) for value in values[:count]]

    def require(self, key: str, value: object) -> None:
        """If the key is there."""
        if self.get(key, value) != value:
            raise self.unsupported(key)

    def unsupported(self, key: str) -> CheckpointError:
        return CheckpointError(
            f"{self.prefix}{key}={self.get(key)!r:.80} in {self.file.name} is not supported"
        )

    def _where(self, key: str) -> str:
        return f"{self.prefix}{key} in {self.file.name}"


class Architecture:
    """The usual decoder. A family subclasses this and overrides what differs."""

    name: ClassVar[str]  # general.architecture
    model_type: ClassVar[str]
    towers: ClassVar[Mapping[str, str]] = {}  # an mmproj file's projector type -> the model_type with it
    modules: ClassVar[Mapping[str, str]] = MODULES
    layer_modules: ClassVar[Mapping[str, str]] = LAYER_MODULES
    layer_prefix = "model.layers"
    # The draft layer, if it can be used: its prefix, and its `nextn` modules. {} is the number of layers.
    draft_prefix = ""
    draft_modules: ClassVar[Mapping[str, str]] = {}
    paired_rope = False  # whether the converter put each of rope's pairs side by side
    norms_plus_one = False  # whether it added one to the weights of norms
    rope_theta = 10000.0  # if the file has none
    end_tokens = END_TOKENS

    def __init__(self, file: GgufFile, tensors: Mapping[str, StoredTensor]) -> None:
        self.keys = keys = Keys(file, f"{self.name}.")
        self.stored = dict(tensors)  # those that become settings are taken out
        if "token_embd.weight" not in tensors:
            raise CheckpointError(f"token_embd.weight is missing from {file.name}")
        self.width, self.context = keys.size("embedding_length"), keys.size("context_length")
        self.blocks = keys.size("block_count", most=len(tensors))
        self.layers = self.blocks - keys.size("nextn_predict_layers", 0, 0, self.blocks - 1)
        self.drafts = bool(self.draft_prefix) and f"blk.{self.layers}.nextn.eh_proj.weight" in tensors
        self.heads = keys.by_layer("attention.head_count")
        self.kv_heads = keys.by_layer("attention.head_count_kv", self.heads)
        self.head_dim = keys.size("attention.key_length", self.width // self.heads)

    def settings(self) -> Settings:
        """As in config.json."""
        return {
            "model_type": self.model_type,
            "vocab_size": self.stored["token_embd.weight"].shape[0],
            "hidden_size": self.width,
            "intermediate_size": self.inner(),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.context,
            "rms_norm_eps": self.keys.get("attention.layer_norm_rms_epsilon"),
            "rope_parameters": self.rope(),
            "tie_word_embeddings": "output.weight" not in self.stored,
            "attention_bias": "blk.0.attn_q.bias" in self.stored or "blk.0.attn_qkv.bias" in self.stored,
            "bos_token_id": None,
        }

    def inner(self) -> int:
        return self.keys.by_layer("feed_forward_length", self.keys.get("expert_feed_forward_length"))

    def rope(self) -> Settings:
        keys = self.keys
        if self.head_dim % 2:
            raise keys.unsupported("attention.key_length")
        factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))
        kind = keys.get("rope.scaling.type", "linear")
        if kind not in ("none", "linear", "yarn"):
            raise keys.unsupported("rope.scaling.type")
        rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", self.rope_theta)}
        yarn = {name: keys.get(f"rope.scaling.{key}") for key, name in YARN.items()}
        if kind != "none" and factor:
            rope |= {"rope_type": kind, "factor": factor}
        if rope["rope_type"] == "yarn":
            rope["original_max_position_embeddings"] = self.context
            rope |= {name: value for name, value in yarn.items() if value is not None}
        return rope

    def ropes_by_type(self, full: Settings, sliding_theta: float = 10000.0) -> Settings:
        """For a family whose sliding layers have an unscaled rope. The file may give its theta."""
        sliding = {"rope_type": "default", "rope_theta": self.keys.get("rope.freq_base_swa", sliding_theta)}
        return {"full_attention": full, "sliding_attention": sliding}

    def rope_share(self) -> Settings:
        """For a rope that may turn only part of a head."""
        width = self.keys.size("rope.dimension_count", self.head_dim, most=self.head_dim)
        # Half a column more, so that the product with head_dim never rounds down.
        return {"partial_rotary_factor": 1.0 if width == self.head_dim else (width + 0.5) / self.head_dim}

    def experts(self) -> Settings:
        return {
            "num_experts": self.expert_count,
            "num_experts_per_tok": self.keys.size("expert_used_count"),
            "moe_intermediate_size": self.keys.size("expert_feed_forward_length", self.inner()),
        }

    def sigmoid_experts(self) -> Settings:
        """With DeepSeek V3's router, and under its names."""
        keys, experts = self.keys, self.experts()
        keys.require("expert_gating_func", SIGMOID)
        return (
            {"n_routed_experts": experts.pop("num_experts")}
            | experts
            | {
                "n_shared_experts": keys.size("expert_shared_count", 1),
                "n_group": keys.size("expert_group_count", 1),
                "topk_group": keys.size("expert_group_used_count", 1),
                "norm_topk_prob": bool(keys.get("expert_weights_norm")),
                "routed_scaling_factor": keys.number("expert_weights_scale", 1),
                "first_k_dense_replace": keys.size("leading_dense_block_count", 0, least=0),
            }
        )

    @cached_property
    def expert_count(self) -> int:
        return self.keys.size("expert_count")

    @cached_property
    def recurrence(self) -> Recurrence:
        """The sizes of a delta net, or of Mamba-2."""
        keys = self.keys
        key_heads, value_heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
        if value_heads % key_heads or keys.size("ssm.inner_size") % value_heads:
            raise keys.unsupported("ssm.time_step_rank")
        return Recurrence(
            key_heads=key_heads,
            value_heads=value_heads,
            key_dim=keys.size("ssm.state_size"),
            value_dim=keys.size("ssm.inner_size") // value_heads,
            taps=keys.size("ssm.conv_kernel"),
            layer=0,
        )

    def is_recurrent(self, layer: int) -> bool:
        return f"blk.{layer}.ssm_out.weight" in self.stored

    def windows(self, period: int) -> Settings:
        """Unless the file lists them, the last layer in each `period` is the one that does not slide."""
        keys, pattern = self.keys, "attention.sliding_window_pattern"
        window = keys.size("attention.sliding_window", 0, least=0)
        if isinstance(keys.get(pattern), list):
            slides = keys.numbers(pattern, self.layers)
        else:
            period = keys.size(pattern, period)
            slides = [(layer + 1) % period for layer in range(self.layers)]
        kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
        return {"sliding_window": window or self.context, "layer_types": kinds}

    def take_numbers(self, name: str, count: int) -> list[float] | None:
        """A tensor that transformers has in the config."""
        if (tensor := self.stored.pop(name, None)) is None:
            return None
        tensor.require_shape(count)
        return list(tensor.read().tolist())

    def refuse_unread_keys(self) -> None:
        """After `settings`."""
        keys = self.keys
        neutral = NEUTRAL | dict.fromkeys(("rope.dimension_count", "attention.value_length"), self.head_dim)
        for key in sorted(keys.unread - {"rope.scaling.finetuned"}):
            if key in neutral or key.startswith("rope.scaling."):
                keys.require(key, neutral.get(key))
            elif (key == "attention.sliding_window" and keys.get(key) and keys.size(key) < self.context) or (
                key == "attention.rope_pattern" and not all(keys.numbers(key, self.layers))
            ):
                raise keys.unsupported(key)

    def tensors(self) -> Iterator[tuple[str, StoredTensor]]:
        """An unknown name is kept, to be refused as a tensor that the model has no use for."""
        for stored_name, stored in self.stored.items():
            name = TENSOR_NAME.fullmatch(stored_name)
            if name is None:
                yield stored_name, stored
            elif self._belongs_to_nvfp4(stored_name):
                continue
            elif name["layer"] is None:
                module, kind = name["module"], name["kind"] or ""
                tensor = self.restore(module, self._with_factor(stored, stored_name))
                yield self.modules.get(module, module) + kind, tensor
            elif not self.layers <= (layer := int(name["layer"])) < self.blocks:
                prefix = f"{self.layer_prefix}.{layer}"
                yield from self._layer_tensors(prefix, layer, name["module"], name["kind"] or "", stored)
            elif layer == self.layers and self.drafts:
                yield from self._draft_tensors(name["module"], name["kind"] or "", stored)

    def unfuse(self, layer: int, module: str, tensor: StoredTensor) -> Mapping[str, StoredTensor]:
        """The modules in a tensor, by their GGUF names. The converter can be asked to fuse some."""
        if module == "attn_qkv" and module not in self.layer_modules:
            keys = self.kv_heads * self.head_dim
            parts = split_rows(tensor, tensor.shape[0] - 2 * keys, keys, keys)
            return dict(zip(("attn_q", "attn_k", "attn_v"), parts, strict=True))
        return {module: tensor}

    def restore(self, module: str, tensor: StoredTensor) -> StoredTensor:
        """With the values and the layout that it had before it was converted. `module` is GGUF's name."""
        if self.paired_rope and module in ("attn_q", "attn_k"):
            return unpair(tensor, self.head_dim)
        if self.norms_plus_one and module.endswith("norm"):
            return mapped(tensor, lambda weights: weights - 1)
        return tensor

    def _draft_tensors(
        self, module: str, kind: str, stored: StoredTensor
    ) -> Iterator[tuple[str, StoredTensor]]:
        """Its copies of the embedding table and the head are left out."""
        if not module.startswith("nextn."):
            yield from self._layer_tensors(
                self.draft_prefix.format(self.layers), self.layers, module, kind, stored
            )
        elif own := self.draft_modules.get(module.removeprefix("nextn.")):
            yield own.format(self.layers) + kind, self.restore(module, self._with_factor(stored, stored.name))

    def _layer_tensors(
        self, prefix: str, layer: int, fused: str, kind: str, stored: StoredTensor
    ) -> Iterator[tuple[str, StoredTensor]]:
        modules = ["ffn_gate_exps", "ffn_up_exps"] if fused == "ffn_gate_up_exps" else [fused]
        if all("*" in self.layer_modules.get(module, "") for module in modules):
            for expert, module, tensor in self._cut_experts(stored, modules, is_bias=kind == ".bias"):
                yield f"{prefix}.{self.layer_modules[module].replace('*', str(expert))}{kind}", tensor
            return
        for module, tensor in self.unfuse(layer, fused, self._with_factor(stored, stored.name)).items():
            if module + kind in self.layer_modules:  # a parameter that is no module's weight or bias
                yield f"{prefix}.{self.layer_modules[module + kind]}", self.restore(module, tensor)
            elif module in self.layer_modules:
                yield f"{prefix}.{self.layer_modules[module]}{kind}", self.restore(module, tensor)
            else:
                yield f"blk.{layer}.{module}{kind}", tensor

    def _cut_experts(
        self, stack: StoredTensor, modules: list[str], is_bias: bool
    ) -> Iterator[tuple[int, str, StoredTensor]]:
        experts = self.expert_count
        if (
            len(stack.shape) != (2 if is_bias else 3)
            or stack.shape[0] != experts
            or stack.shape[1] % len(modules)
        ):
            raise CheckpointError(f"{stack} has shape {list(stack.shape)}, not a stack of {experts} experts")
        outputs = stack.shape[1] // len(modules)
        rows = replace(stack, shape=(experts * stack.shape[1],)) if is_bias else stack
        for index in range(experts * len(modules)):
            expert, part = divmod(index, len(modules))
            tensor = rows.cut(f"expert {expert} of {stack.name}", index * outputs, outputs)
            yield expert, modules[part], self._with_factor(tensor, stack.name, expert, experts)

    def _belongs_to_nvfp4(self, name: str) -> bool:
        module, _, kind = name.rpartition(".")
        return kind in ("scale", "input_scale") and isinstance(
            self.stored.get(f"{module}.weight"), Nvfp4Tensor
        )

    def _with_factor(self, tensor: StoredTensor, name: str, index: int = 0, count: int = 1) -> StoredTensor:
        factors = self.stored.get(f"{name.removesuffix('.weight')}.scale")
        if factors is None or not isinstance(tensor, Nvfp4Tensor):
            return tensor
        factor = reshaped(factors, count).read()[index]
        return replace(tensor, factor=check_checkpoint.number(str(factors), factor, gt=0))
