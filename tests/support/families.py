"""A tiny random checkpoint of every family, saved by transformers, with a tokenizer of single bytes."""

import copy
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import vision
from tests.support.models import randomise

VOCAB = 301  # ids 3 to 258 are the bytes
WINDOW = 21
ORIGINAL_LENGTH = 64

# No width is a multiple of 16, so that every kernel meets its tails.
SHARED = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SHARED |= {
    "hidden_size": 72,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "max_position_embeddings": 512,
}
DENSE = {"intermediate_size": 100, "num_key_value_heads": 2}
WIDE_HEADS = DENSE | {"head_dim": 24}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": ORIGINAL_LENGTH}
QWEN = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1, "rope_parameters": YARN}
MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GEMMA = WIDE_HEADS | MIXED_LAYERS | {"sliding_window": WINDOW, "query_pre_attn_scalar": 60}
GEMMA3 = GEMMA | {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }
}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.2, 1.5],
    "long_factor": [1.1, 3.0, 7.0],
}
HYBRID = DENSE | vision.HYBRID
MINISTRAL3 = WIDE_HEADS | {"rope_parameters": YARN | {"rope_theta": 5000.0, "llama_4_scaling_beta": 0.3}}
GRANITE = {"embedding_multiplier": 6, "attention_multiplier": 0.2, "residual_multiplier": 0.6}
SIGMOID = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
SIGMOID |= {"moe_intermediate_size": 44, "routed_scaling_factor": 1.5, "n_shared_experts": 2}
LATENT = DENSE | SIGMOID | {"num_key_value_heads": 6, "q_lora_rank": 28, "kv_lora_rank": 20}
LATENT |= {"qk_rope_head_dim": 12, "qk_nope_head_dim": 10, "v_head_dim": 14}
GEMMA4 = WIDE_HEADS | {"sliding_window": WINDOW, "global_head_dim": 40, "final_logit_softcapping": 5.0}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
# Checkpoints with a tower that is not loaded.
UNUSED_TOWERS = {
    "gemma3": vision.SIGLIP | {"image_size": 32},
    "mistral3": vision.SIGLIP | {"model_type": "pixtral", "image_size": 28, "head_dim": 20},
    "gemma4": None,
    "gemma4_unified": None,
}

TEXT_CONFIGS: dict[str, dict[str, Any]] = {
    "llama": WIDE_HEADS | {"rope_parameters": YARN},
    "mistral": WIDE_HEADS | {"sliding_window": WINDOW},
    "ministral": WIDE_HEADS | MIXED_LAYERS | {"sliding_window": WINDOW},
    "mixtral": DENSE | {"sliding_window": WINDOW, "num_local_experts": 5},
    "qwen2": DENSE | QWEN | {"tie_word_embeddings": True},
    "qwen3": WIDE_HEADS | QWEN,
    "qwen3_moe": WIDE_HEADS | QWEN | vision.EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | vision.SHARED_EXPERTS,
    "gemma": WIDE_HEADS,
    "gemma2": GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA3,
    "gemma3": GEMMA3,
    "phi": DENSE,
    "phi3": DENSE
    | {"sliding_window": WINDOW, "rope_parameters": LONG_ROPE}
    | {"original_max_position_embeddings": ORIGINAL_LENGTH},
    "gpt2": {},
    "smollm3": DENSE | QWEN | {"no_rope_layer_interval": 2, "mlp_bias": True},
    "olmo2": DENSE | {"attention_bias": True},
    "olmo3": DENSE
    | MIXED_LAYERS
    | {"sliding_window": WINDOW}
    | {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default"}}},
    "granite": DENSE | GRANITE | {"logits_scaling": 1.5, "tie_word_embeddings": True},
    "ministral3": MINISTRAL3 | {"sliding_window": WINDOW},
    "mistral3": MINISTRAL3 | {"model_type": "ministral3"},
    "glm4_moe": WIDE_HEADS | SIGMOID | {"attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": LATENT | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    "deepseek_v3": LATENT
    | {"first_k_dense_replace": 1, "rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 1.0}},
    "minimax_m2": WIDE_HEADS | {"num_local_experts": 7, "num_experts_per_tok": 3, "rotary_dim": 12},
    "gpt_oss": WIDE_HEADS
    | {"sliding_window": WINDOW, "num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
    | {"rope_parameters": YARN | {"truncate": False}},
    # An E size, and the mixture.
    "gemma4_text": GEMMA4
    | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCAB}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4": GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 44}
    | {"use_bidirectional_attention": "vision"},
    "gemma4_unified": GEMMA4 | {"attention_k_eq_v": True},
    "nemotron_h": WIDE_HEADS
    | SIGMOID
    | {"hybrid_override_pattern": "M*E-ME", "num_hidden_layers": 6, "moe_shared_expert_intermediate_size": 52}
    | {"mamba_num_heads": 6, "mamba_head_dim": 36, "n_groups": 3, "ssm_state_size": 12, "chunk_size": 16},
    "granitemoehybrid": DENSE
    | GRANITE
    | {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "logits_scaling": 1.5}
    | {"mamba_n_heads": 6, "mamba_d_state": 10, "mamba_chunk_size": 16}
    | {"num_local_experts": 5, "shared_intermediate_size": 52},
    "lfm2": DENSE | {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 20},
    "qwen3_next": HYBRID
    | vision.SHARED_EXPERTS
    | {"rope_parameters": vision.MROPE, "norm_topk_prob": False, "mlp_only_layers": [1]},
}
FAMILIES = (*TEXT_CONFIGS, *vision.CONFIGS)
# Only their comparison with transformers is in the everyday suite.
MOSTLY_SLOW = {"smollm3", "olmo2", "olmo3", "granite", "ministral3", "mistral3", "qwen3_next"}
MOSTLY_SLOW |= {
    "qwen2_vl",
    "qwen3_vl_moe",
    "glm4_moe",
    "glm4_moe_lite",
    "deepseek_v3",
    "minimax_m2",
    "gpt_oss",
}
MOSTLY_SLOW |= {"gemma4_text", "gemma4", "gemma4_unified", "nemotron_h", "granitemoehybrid", "lfm2"}


def marked(families: Iterable[str]) -> list[Any]:
    """As parameters of a test other than that comparison."""
    return [pytest.param(name, marks=[pytest.mark.slow] if name in MOSTLY_SLOW else []) for name in families]


def save_family(folder: Path, family: str, seed: int = 0, **config: Any) -> Path:
    """`family` is a model_type, and `config` changes the fields of its text model."""
    if family in vision.CONFIGS:
        text = {"vocab_size": VOCAB, "max_position_embeddings": 512} | config
        return vision.save_tiny_vlm(folder, family, seed, tokenizer=_tokenizer(), text_config=text)
    settings = copy.deepcopy(SHARED | TEXT_CONFIGS[family] | config)
    if family in UNUSED_TOWERS:
        settings = {"text_config": settings, "vision_config": copy.deepcopy(UNUSED_TOWERS[family])}
    with torch.device("meta"):
        model = _auto_class(family).from_config(transformers.AutoConfig.for_model(family, **settings))
    randomise(model, seed).to(torch.bfloat16).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def load_reference(folder: Path | str) -> Any:
    """In float32, and with transformers' plain attention: its others leave out the soft cap."""
    family = transformers.AutoConfig.from_pretrained(folder).model_type
    return (
        _auto_class(family).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    )


def logprobs(reference: Any, ids: list[int]) -> Any:
    """`[len(ids), vocabulary]`. Row i is the distribution of the token after `ids[i]`."""
    with torch.inference_mode():
        return reference(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1).numpy()


def _auto_class(family: str) -> Any:
    sees = family in UNUSED_TOWERS or family in vision.CONFIGS
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


@functools.cache
def _tokenizer() -> Any:
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    roles = dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=vision.QWEN_TEMPLATE, **roles
    )
