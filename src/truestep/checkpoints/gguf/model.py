"""A GGUF file in transformers' terms: its config, its tensors' names and its end tokens."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from truestep.checkpoints.files import Source
from truestep.checkpoints.gguf.file import GgufFile, GgufTensor
from truestep.checkpoints.tensors import QuantizedTensor, StoredTensor
from truestep.errors import CheckpointError

MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
TENSOR_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>\w+)\.(?P<kind>weight|bias)")
ROPE_DIVISORS = "rope_freqs.weight"
ROPE_SCALING = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
# Files often name only one end token, so llama.cpp also knows them by their text.
END_TOKENS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
}


class GgufReader:
    def __init__(self, source: Source, name: str) -> None:
        self.file = file = GgufFile(source.find(name) or source.folder / name, name)
        self.files, self.config_file = [file], name
        self.tokenizer_keys: Mapping[str, Any] | None = file.metadata
        # The files beside it may be another model's. Below its own path there are none.
        self.source = replace(source, folder=file.path)
        if (architecture := file.metadata.get("general.architecture")) != "llama":
            raise CheckpointError(f"{file.name} has the GGUF architecture {architecture!r}; supported: llama")
        self.settings = self._read_settings()
        self.tensors = dict(map(self._rename, file.tensors.values()))
        self.tensors.pop(ROPE_DIVISORS, None)

    def quantized_as(self) -> str:
        quantized = (tensor for tensor in self.tensors.values() if isinstance(tensor, QuantizedTensor))
        return ", ".join(sorted({tensor.type_name for tensor in quantized}))

    def _read_settings(self) -> dict[str, Any]:
        tensors = self.file.tensors
        if "token_embd.weight" not in tensors:
            raise CheckpointError(f"token_embd.weight is missing from {self.file.name}")
        width, heads = self._size("embedding_length"), self._size("attention.head_count")
        head_dim, context = self._size("attention.key_length", width // heads), self._size("context_length")
        for key, neutral in (
            ("expert_count", 0),
            ("attention.value_length", head_dim),
            ("rope.dimension_count", head_dim),
            ("attention.causal", True),
        ):
            if self._get(key, neutral) != neutral:
                raise self._unsupported(key)
        if self._get("attention.sliding_window") and self._size("attention.sliding_window") < context:
            raise self._unsupported("attention.sliding_window")
        if head_dim % 2:
            raise self._unsupported("attention.key_length")
        divisors = tensors.get(ROPE_DIVISORS)
        if divisors:
            divisors.require_shape(head_dim // 2)
        return {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "hidden_size": width,
            "intermediate_size": self._size("feed_forward_length"),
            "num_hidden_layers": self._size("block_count"),
            "num_attention_heads": heads,
            "num_key_value_heads": self._size("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "max_position_embeddings": context,
            "rms_norm_eps": self._get("attention.layer_norm_rms_epsilon"),
            "rope_parameters": self._read_rope(context),
            "rope_divisors": divisors.read().tolist() if divisors else None,
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": "blk.0.attn_q.bias" in tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in tensors,
            "bos_token_id": None,
            "eos_token_id": self._read_end_tokens(),
        }

    def _read_rope(self, context: int) -> dict[str, Any]:
        prefix = "llama.rope.scaling."
        scaling = {key.removeprefix(prefix) for key in self.file.metadata if key.startswith(prefix)}
        for key in sorted(scaling - {*ROPE_SCALING, "type", "finetuned"}):
            if key != "attn_factor" or self._get("rope.scaling.attn_factor") != 1:
                raise self._unsupported(f"rope.scaling.{key}")
        factor = self._get("rope.scaling.factor", self._get("rope.scale_linear"))
        kind = self._get("rope.scaling.type", "linear")
        if kind not in ("none", "linear", "yarn"):
            raise self._unsupported("rope.scaling.type")
        rope = {"rope_type": "default", "rope_theta": self._get("rope.freq_base", 10000.0)}
        if kind != "none" and factor:
            rope |= {"rope_type": kind, "factor": factor}
        if rope["rope_type"] == "yarn":
            rope["original_max_position_embeddings"] = context
            rope |= {ROPE_SCALING[key]: self._get(f"rope.scaling.{key}") for key in scaling & {*ROPE_SCALING}}
        return rope

    def _read_end_tokens(self) -> list[int] | None:
        metadata = self.file.metadata
        tokens = metadata.get("tokenizer.ggml.tokens")
        if not isinstance(tokens, list) or not all(type(token) is str for token in tokens):
            raise CheckpointError(f"{self.file.name} has no list of tokenizer.ggml.tokens")
        ends = {id for id, token in enumerate(tokens) if token in END_TOKENS}
        for key in (f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")):
            if key in metadata:
                if type(metadata[key]) is not int or not 0 <= metadata[key] < len(tokens):
                    raise CheckpointError(f"{key} in {self.file.name} is not a token: {metadata[key]!r}")
                ends.add(metadata[key])
        return sorted(ends) or None

    def _rename(self, tensor: StoredTensor) -> tuple[str, StoredTensor]:
        """An unknown name is kept, to be refused as a tensor that the model has no use for."""
        name = TENSOR_NAME.fullmatch(tensor.name)
        if name and name["layer"] and name["module"] in LAYER_MODULES:
            if name["module"] in ("attn_q", "attn_k"):
                assert isinstance(tensor, GgufTensor)
                tensor = replace(tensor, paired_rows=self.settings["head_dim"])
            return f"model.layers.{name['layer']}.{LAYER_MODULES[name['module']]}.{name['kind']}", tensor
        if name and not name["layer"] and name["module"] in MODULES:
            return f"{MODULES[name['module']]}.{name['kind']}", tensor
        return tensor.name, tensor

    def _get(self, key: str, default: Any = None) -> Any:
        return self.file.metadata.get(f"llama.{key}", default)

    def _size(self, key: str, default: int | None = None) -> int:
        if type(value := self._get(key, default)) is not int or value < 1:
            raise CheckpointError(
                f"llama.{key} in {self.file.name} must be a whole number, at least 1, not {value!r:.80}"
            )
        return value

    def _unsupported(self, key: str) -> CheckpointError:
        return CheckpointError(f"llama.{key}={self._get(key)!r:.80} in {self.file.name} is not supported")
