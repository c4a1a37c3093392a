"""Tiny vision-language checkpoints saved by transformers, with its prompts and scores as the reference."""

import copy
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image

from tests.support.models import SMOL, randomise, save_random_lora

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

# Each family's processor and image processor.
PROCESSORS = {
    "smolvlm": ("SmolVLMProcessor", "SmolVLMImageProcessor"),
    "idefics3": ("Idefics3Processor", "Idefics3ImageProcessor"),
    "qwen2_vl": ("Qwen2VLProcessor", "Qwen2VLImageProcessor"),
    "qwen3_vl_moe": ("Qwen3VLProcessor", "Qwen2VLImageProcessor"),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", "Qwen2VLImageProcessor"),
    "qwen3_vl": ("Qwen3VLProcessor", "Qwen2VLImageProcessor"),
    "qwen3_5": ("Qwen3VLProcessor", "Qwen2VLImageProcessor"),
    "qwen3_5_moe": ("Qwen3VLProcessor", "Qwen2VLImageProcessor"),
}
FAMILIES = ("smolvlm", "idefics3", "qwen2_5_vl", "qwen3_vl")  # the others have Qwen3-VL's tower and prompts

TILE_TOKENS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
CONTENT = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}"
)
TILE_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}: "
    + CONTENT.replace("IMAGE", "<image>")
    + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    + CONTENT.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

TEXT = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "pad_token_id": 0,
}
SIGLIP = {"hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 40, "intermediate_size": 52, "depth": 3, "num_heads": 2, "out_hidden_size": 72}
MROPE = {"rope_type": "default", "rope_theta": 100.0}  # so small that every pair turns visibly
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "full_attention", "linear_attention"],
    "head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
    "rope_parameters": MROPE
    | {"mrope_section": [4, 3, 3], "mrope_interleaved": True, "partial_rotary_factor": 0.5},
}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
SHARED_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 52}
QWEN3_TOWER = QWEN_TOWER | {"patch_size": 4, "num_position_embeddings": 49}
CONFIGS: dict[str, dict[str, Any]] = {
    # As in the large SmolVLM, a tile is no whole number of patches.
    "smolvlm": {"vision_config": SIGLIP | {"image_size": 32, "patch_size": 5}, "scale_factor": 3},
    "idefics3": {"vision_config": SIGLIP | {"image_size": 32, "patch_size": 4}, "scale_factor": 2},
    "qwen2_5_vl": {
        "vision_config": QWEN_TOWER | {"patch_size": 4, "window_size": 24, "fullatt_block_indexes": [1]},
        "text_config": {"rope_parameters": MROPE | {"mrope_section": [2, 4, 6]}},
    },
    "qwen3_vl": {
        "vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
        "text_config": {
            "head_dim": 20,
            "rope_parameters": MROPE | {"mrope_section": [5, 3, 2], "mrope_interleaved": True},
        },
    },
    "qwen2_vl": {
        "vision_config": {"embed_dim": 40, "mlp_ratio": 2, "depth": 2, "num_heads": 2}
        | {"hidden_size": 72, "patch_size": 4},
        "text_config": {"rope_parameters": MROPE | {"mrope_section": [2, 4, 6]}},
    },
    "qwen3_vl_moe": {
        "vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
        "text_config": EXPERTS
        | {"head_dim": 20, "mlp_only_layers": [1], "tie_word_embeddings": False}
        | {"rope_parameters": MROPE | {"mrope_section": [5, 3, 2], "mrope_interleaved": True}},
    },
    "qwen3_5": {"vision_config": QWEN3_TOWER, "text_config": HYBRID},
    "qwen3_5_moe": {"vision_config": QWEN3_TOWER, "text_config": HYBRID | SHARED_EXPERTS},
}


def save_tiny_vlm(folder: Path, family: str, seed: int = 0, tokenizer: Any = None, **config: Any) -> Path:
    """A random model with all its processor's files. `text_config` and `vision_config` are merged in."""
    tiled = not family.startswith("qwen")
    tokenizer = copy.deepcopy(tokenizer or _tokenizer(SMOL))
    tokenizer.add_tokens(TILE_TOKENS if tiled else list(QWEN_TOKENS.values()), special_tokens=True)
    tokenizer.eos_token = "<end_of_utterance>" if tiled else "<|im_end|>"
    tokenizer.chat_template = TILE_TEMPLATE if tiled else QWEN_TEMPLATE
    tokenizer.save_pretrained(folder)

    ids = {"image_token_id": "<image>"} if tiled else QWEN_TOKENS
    text = TEXT | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    settings = CONFIGS[family] | config | {key: tokenizer.convert_tokens_to_ids(ids[key]) for key in ids}
    for part, base in (("text_config", text), ("vision_config", {})):
        settings[part] = base | CONFIGS[family].get(part, {}) | config.get(part, {})
    parsed = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(parsed)
    randomise(model, seed).to(torch.bfloat16).save_pretrained(folder)
    _save_processor(folder, parsed, tiled)
    return folder


def _save_processor(folder: Path, config: Any, tiled: bool) -> None:
    processor, image_processor = PROCESSORS[config.model_type]
    vision = config.vision_config
    shared = {"processor_class": processor}
    images = {"image_processor_type": image_processor, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if tiled:
        tile = vision.image_size
        images |= {"size": {"longest_edge": 3 * tile}, "max_image_size": {"longest_edge": tile}}
        extra = {"image_seq_len": (tile // vision.patch_size // config.scale_factor) ** 2}
    else:
        images |= {
            "size": {"shortest_edge": 16 * 16, "longest_edge": 80 * 80},
            "patch_size": vision.patch_size,
            "merge_size": vision.spatial_merge_size,
            "temporal_patch_size": vision.temporal_patch_size,
        }
        extra = {}
    (folder / "preprocessor_config.json").write_text(json.dumps(shared | images))
    (folder / "processor_config.json").write_text(json.dumps(shared | extra))


def save_vlm_lora(base_folder: Path | str, folder: Path, seed: int = 0, **lora_config: Any) -> Path:
    """A random adapter. By default it is on every linear layer of the tower, connector and decoder."""
    return save_random_lora(_load(base_folder), folder, seed, **lora_config)


def random_image(width: int, height: int, seed: int = 0) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


@functools.cache
def reference_processor(folder: Path | str) -> Any:
    """The family's own processor, less its video half, which needs torchvision and num2words."""
    family = transformers.AutoConfig.from_pretrained(folder).model_type
    processor_name, image_processor_name = PROCESSORS[family]
    processor = getattr(transformers, processor_name)
    settings, _ = processor.get_processor_dict(str(folder))
    parts = {
        "image_processor": getattr(transformers, f"{image_processor_name}Pil").from_pretrained(folder),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
        **({} if family == "idefics3" else {"video_processor": None}),
        **{key: settings[key] for key in ("chat_template", "image_seq_len") if key in settings},
    }
    with (
        mock.patch.object(processor, "check_argument_for_proper_class"),
        mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        return processor(**parts)


def preprocess(folder: Path | str, image: Image.Image, **mm_kwargs: Any) -> dict[str, NDArray[Any]]:
    """One image, as the vision encoder takes it."""
    return dict(reference_processor(folder).image_processor([image], return_tensors="np", **mm_kwargs))


def reference_inputs(
    folder: Path | str, messages: Sequence[Mapping[str, Any]], images: Sequence[Image.Image], **mm_kwargs: Any
) -> Any:
    """The processor's tensors for a chat with the generation prompt. An image is `{"type": "image"}`."""
    processor = reference_processor(folder)
    text = processor.tokenizer.apply_chat_template(
        messages, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
    )
    return processor(text=[text], images=[list(images)] if images else None, return_tensors="pt", **mm_kwargs)


def reference_logprobs(
    folder: Path | str, inputs: Mapping[str, Any], extra_ids: Sequence[int] = (), adapter: Path | None = None
) -> NDArray[np.float32]:
    """`[prompt + extra ids, vocabulary]`, in float32. Row i predicts the token after token i."""
    extra = torch.tensor([list(extra_ids)], dtype=torch.long)
    tails = {"input_ids": extra, "attention_mask": extra * 0 + 1, "mm_token_type_ids": extra * 0}
    longer = {key: torch.cat([x, tails[key]], 1) if key in tails else x for key, x in inputs.items()}
    with torch.inference_mode():
        return np.asarray(_load(folder, adapter)(**longer, use_cache=False).logits[0].log_softmax(-1))


def reference_embeddings(
    folder: Path | str, images: Sequence[Mapping[str, Any]], adapter: Path | None = None
) -> list[NDArray[np.float32]]:
    """Each preprocessed image's embeddings, with any deepstack levels as further columns."""
    model, results = _load(folder, adapter), []
    for image in images:
        with torch.inference_mode():
            output = model.get_image_features(**{key: torch.tensor(x) for key, x in image.items()})
        parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        results.append(np.hstack([torch.cat(list(part)).reshape(-1, part[0].shape[-1]) for part in parts]))
    return results


def reference_rope_positions(folder: Path | str, inputs: Mapping[str, Any]) -> NDArray[np.int32]:
    """`[prompt, 3]`."""
    if "image_grid_thw" not in inputs:
        return np.arange(inputs["input_ids"].shape[1], dtype=np.int32)[:, None].repeat(3, axis=1)
    wanted = {key: inputs[key] for key in ("input_ids", "mm_token_type_ids", "image_grid_thw")}
    positions, _ = _load(folder).model.get_rope_index(**wanted)
    return np.ascontiguousarray(positions[:, 0].T, np.int32)


def _load(folder: Path | str, adapter: Path | None = None) -> Any:
    model = transformers.AutoModelForImageTextToText.from_pretrained(str(folder), dtype=torch.float32)
    if adapter is not None:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, str(adapter))
    return model.eval()


@functools.cache
def _tokenizer(name: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(name)
