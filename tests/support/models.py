"""Tiny checkpoints saved by transformers and PEFT, and their scores as the reference."""

import copy
import functools
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# No width is a multiple of 16, so that every kernel meets its tails.
TINY_LLAMA = {
    "vocab_size": 49152,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_tiny_llama(
    folder: Path,
    seed: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    max_shard_size: str = "1GB",
    **config: Any,
) -> Path:
    """A random Llama with SmolLM2's tokenizer and chat template."""
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**TINY_LLAMA | copy.deepcopy(config)))
    randomise(model, seed).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(_smol_file(name), folder / name)
    return folder


def randomise(model: Any, seed: int) -> Any:
    """Give weights to a model that was built on the meta device."""
    model.to_empty(device="cpu").tie_weights()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        # The usual initialisation is so small, with norms of one and no bias, that a wrong op would pass.
        if parameter.ndim > 1:
            inputs = parameter.shape[-1] if ".experts." in name else parameter[0].numel()
            parameter.data.normal_(0, 1.2 / inputs**0.5, generator=generator)
        elif name.endswith("A_log"):  # slow decay, so that a recurrent state remembers
            parameter.data.normal_(-3, 1, generator=generator)
        else:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.3, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer.normal_(0 if name.endswith("bias") else 1, 0.1, generator=generator)
    for module in model.modules():
        if re.fullmatch(r"(Gemma[23]?|Qwen3_5|Qwen3_5Moe|Qwen3Next)RMSNorm", type(module).__name__):
            module.weight.data -= 1  # these add the one themselves
    return model


def save_lora(base_folder: Path | str, folder: Path, seed: int = 0, **lora_config: Any) -> Path:
    """A random adapter that clearly changes the scores. By default it is on every layer's matrices."""
    return save_random_lora(_load(base_folder), folder, seed, **lora_config)


def save_random_lora(base: Any, folder: Path, seed: int, **lora_config: Any) -> Path:
    from peft import LoraConfig, get_peft_model

    defaults: dict[str, Any] = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **defaults | lora_config))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            parameter.data.normal_(0, 0.4 / parameter[0].numel() ** 0.5, generator=generator)
    model.save_pretrained(str(folder))
    return folder


def reference_logprobs(
    model: Path | str, ids: Sequence[int], adapter: Path | None = None
) -> NDArray[np.float32]:
    """`[len(ids), vocabulary]`, in float32. Row i is the distribution of the token after `ids[i]`."""
    network = _load(model)
    if adapter is not None:
        from peft import PeftModel

        network = PeftModel.from_pretrained(network, str(adapter))
    with torch.inference_mode():
        logits = network(input_ids=torch.tensor([list(ids)]), use_cache=False).logits[0]
        return np.asarray(logits.log_softmax(-1))


def _load(model: Path | str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(str(model), dtype=torch.float32).eval()


@functools.cache
def _smol_file(name: str) -> str:
    return hf_hub_download(SMOL, name)
