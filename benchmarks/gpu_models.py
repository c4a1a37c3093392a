"""Models with random weights for gpu.py, each with what transformers computes from it."""

import gc
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors.torch import save_file

from tests.cuda.support import save_tokenizer
from tests.null_gpu import LLAMA_3_8B, QWEN3_30B_A3B
from truestep import Engine

FORCED = 7  # the token that a checked reply repeats, so that transformers can score it beforehand
# Of the scores' error, over their spread. Rounding gives a few hundredths; a wrong kernel, about 1.
TOLERANCE = 0.2
INT4_GROUP = 128


@dataclass(frozen=True, kw_only=True)
class Plan:
    dense: dict[str, Any]
    mixture: dict[str, Any]
    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16
    settings: dict[str, Any] = field(default_factory=dict)  # of the engine
    copy_bytes: int = 2 << 30
    matrix_side: int = 8192
    checked_prompts: tuple[int, ...] = (20, 200, 1500)  # for a decoding graph, a mixed one, and none
    checked_reply: int = 16
    contexts: tuple[int, ...] = (8000, 32000)
    long_prompt: int = 2048
    long_prompts: int = 8
    prompt: int = 128
    reply: int = 128
    streams: int = 64
    rounds: int = 3


FULL = Plan(
    dense=LLAMA_3_8B | {"max_position_embeddings": 32768}, mixture=QWEN3_30B_A3B | {"num_hidden_layers": 12}
)
TINY = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 64}
SMOKE = Plan(
    dense=LLAMA_3_8B | TINY,
    mixture=QWEN3_30B_A3B | TINY | {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2},
    device="cpu",
    dtype=torch.float32,
    settings={"max_num_batched_tokens": 4, "kv_cache_tokens": 256},
    copy_bytes=1 << 20,
    matrix_side=64,
    checked_prompts=(5,),
    checked_reply=2,
    contexts=(3,),
    long_prompt=4,
    long_prompts=1,
    prompt=1,
    reply=1,
    streams=2,
    rounds=1,
)


@dataclass
class Subject:
    plan: Plan
    shape: dict[str, Any]
    folder: Path
    adapter: Path | None = None
    expected: list[NDArray[Any]] = field(default_factory=list)  # each checked text's log-probabilities

    def random_prompts(self, count: int, length: int) -> list[list[int]]:
        ids = np.random.default_rng(length).integers(3, self.shape["vocab_size"], (count, length))
        return list(ids.tolist())

    def checked_prompts(self) -> list[list[int]]:
        return [self.random_prompts(1, length)[0] for length in self.plan.checked_prompts]

    def check(self, engine: Engine) -> None:
        """Scored prompts; then replies, one at a time and together. It exits if any is off."""
        prompts, reply = self.checked_prompts(), self.plan.checked_reply
        adapter = "lora" if self.adapter else None
        options = {"max_tokens": reply, "allowed_token_ids": [FORCED], "logprobs": 0, "adapter": adapter}
        spread = np.concatenate(self.expected).std()

        def error(got: list[Any], rows: slice) -> float:
            pairs = zip(got, self.expected, strict=True)
            wrong = np.concatenate([scores.token_logprobs - wanted[rows] for scores, wanted in pairs])
            return float(np.sqrt(np.square(wrong).mean()) / spread)

        scored = [engine.generate(each, max_tokens=1, prompt_logprobs=0, adapter=adapter) for each in prompts]
        alone, together = (
            [engine.generate(each, **options) for each in prompts],
            engine.generate(prompts, **options),
        )
        errors = {
            "prompts": error([each.prompt_scores for each in scored], slice(-reply)),
            "replies alone": error([each.choices[0].scores for each in alone], slice(-reply, None)),
            "replies together": error([each.choices[0].scores for each in together], slice(-reply, None)),
        }
        print(
            "error against transformers:",
            ", ".join(f"{name} {x:.1%}" for name, x in errors.items()),
            flush=True,
        )
        if not all(x <= TOLERANCE for x in errors.values()):
            sys.exit(f"the output is wrong, so nothing is timed: {TOLERANCE:.0%} is allowed")

    def step_bytes(self, cached: int = 0) -> int:
        """What a decoding step reads: the weights that one token uses, and this many cached tokens."""
        shape, (qkv, rest) = self.shape, self._layer_weights()
        keys = 2 * shape["num_key_value_heads"] * shape["head_dim"] * cached
        numbers = (
            shape["num_hidden_layers"] * (qkv + rest + keys) + shape["hidden_size"] * shape["vocab_size"]
        )
        return int(numbers * self.plan.dtype.itemsize)

    def token_operations(self, length: int) -> int:
        """For a token of a prompt. Only its last goes beyond the last layer's attention."""
        layers, (qkv, rest) = self.shape["num_hidden_layers"], self._layer_weights()
        attention = self.shape["num_attention_heads"] * self.shape["head_dim"] * length
        return int(2 * (layers * (qkv + attention) + (layers - 1) * rest))

    def _layer_weights(self) -> tuple[int, int]:
        """Those that a token uses before attention, and after."""
        shape, width = self.shape, self.shape["hidden_size"]
        queries, keys = (
            shape[name] * shape["head_dim"] for name in ("num_attention_heads", "num_key_value_heads")
        )
        inner = shape.get("num_experts_per_tok", 1) * shape.get(
            "moe_intermediate_size", shape["intermediate_size"]
        )
        return width * (queries + 2 * keys), width * (queries + 3 * inner)


def prepare(
    plan: Plan,
    shape: dict[str, Any],
    folder: Path,
    int4: bool = False,
    lora_rank: int = 0,
    use: Callable[[Any, Subject], None] | None = None,
) -> Subject:
    """Save a model, and score the checked texts with transformers. `use` gets that model too."""
    subject = Subject(plan, shape, folder / ("int4" if int4 else "model"))
    torch.manual_seed(0)
    with torch.device(plan.device), torch.no_grad():
        config = transformers.AutoConfig.for_model(**shape, tie_word_embeddings=False)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=plan.dtype).eval()
        if int4:
            _save_in_int4(model, subject.folder)
        else:
            model.save_pretrained(subject.folder)
        save_tokenizer(subject.folder, shape["vocab_size"])
        if lora_rank:
            subject.adapter = _merge_a_new_adapter(model, lora_rank, folder / "adapter")
        for prompt in subject.checked_prompts():
            ids = torch.tensor(prompt + [FORCED] * plan.checked_reply)
            logprobs = model(ids[None]).logits[0, :-1].float().log_softmax(1)
            subject.expected.append(logprobs.gather(1, ids[1:, None])[:, 0].cpu().numpy())
        if use:
            use(model, subject)
    del model, logprobs
    gc.collect()
    torch.cuda.empty_cache()
    return subject


def _save_in_int4(model: Any, folder: Path) -> None:
    """In compressed-tensors' layout. The model is left with the rounded weights."""
    tensors = model.state_dict()
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            weight = tensors.pop(f"{name}.weight")
            groups = weight.unflatten(1, (-1, min(INT4_GROUP, module.in_features)))
            scales = groups.abs().amax(2, keepdim=True) / 7
            codes = (groups.float() / scales).round()
            groups.copy_(codes * scales)
            raised = (codes + 8).flatten(1).byte()
            tensors[f"{name}.weight_packed"] = (raised[:, ::2] | raised[:, 1::2] << 4).view(torch.int32)
            tensors[f"{name}.weight_scale"] = scales[..., 0]
            tensors[f"{name}.weight_shape"] = torch.tensor(weight.shape)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": scheme}))


def _merge_a_new_adapter(model: Any, rank: int, folder: Path) -> Path:
    """It changes every matrix of every layer, and is saved in PEFT's layout."""
    tensors = {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            down = torch.randn(rank, module.in_features) * 0.02
            up = torch.randn(module.out_features, rank) * 0.5 / rank**0.5
            module.weight += (up @ down).to(module.weight.dtype)
            tensors[f"base_model.model.{name}.lora_A.weight"] = down.cpu()
            tensors[f"base_model.model.{name}.lora_B.weight"] = up.cpu()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in tensors})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
