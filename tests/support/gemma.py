"""Tiny Gemma checkpoints that see images, with transformers' processor and scores as the reference."""

import copy
import json
from unittest import mock

import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import families, vision
from tests.support.models import randomise

ROLES = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
IMAGE_ROLES = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
SOUND_ROLES = {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
WINDOW = 24  # shorter than an image
SIGLIP = vision.SIGLIP | {"image_size": 48, "patch_size": 4, "vision_use_head": False}
TOWER = vision.SIGLIP | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12, "patch_size": 2}
TOWER |= {"position_embedding_size": 640, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
UNIFIED = {"patch_size": 2, "mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 80}
# The model_type, and the configs of the text model and the tower.
KINDS = {
    "gemma3": ("gemma3", families.TEXT_CONFIGS["gemma3"], SIGLIP),
    "gemma4": ("gemma4", families.TEXT_CONFIGS["gemma4"], TOWER | {"standardize": True}),
    "gemma4 E": ("gemma4", families.TEXT_CONFIGS["gemma4_text"], TOWER | {"use_clipped_linears": True}),
    "gemma4 unified": ("gemma4_unified", families.TEXT_CONFIGS["gemma4_unified"], UNIFIED),
}


def save_gemma(folder, kind, **config):
    family, text, tower = KINDS[kind]
    tokenizer = _tokenizer(IMAGE_ROLES["boi_token" if family == "gemma3" else "image_token"])
    ids = {f"{role}_id": tokenizer.convert_tokens_to_ids(token) for role, token in IMAGE_ROLES.items()}
    text = families.SHARED | text | {"sliding_window": WINDOW, "pad_token_id": 5}
    settings = {"text_config": text, "vision_config": tower} | ids
    if family == "gemma3":
        settings["mm_tokens_per_image"] = 36
        images = {"size": {"height": 48, "width": 48}}
    else:
        images = {"patch_size": 2, "max_soft_tokens": 70}
    parsed = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings | config))
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(parsed)
    _randomise_tower(randomise(model, 0)).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if family == "gemma3":
        rename_as_published(folder / "model.safetensors")
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
    else:
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": images}))
    return folder


def reference_inputs(folder, messages, images, **options):
    config, tokenizer = (
        x.from_pretrained(folder) for x in (transformers.AutoConfig, transformers.AutoTokenizer)
    )
    name = config.model_type.capitalize().removesuffix("_unified")
    processor = getattr(transformers, f"{name}Processor")
    # The unified processor needs torchvision. Its result is that of patches as large as a token.
    joined = {"patch_size": 6, "pooling_kernel_size": 1} if config.model_type == "gemma4_unified" else {}
    images_class = getattr(transformers, f"{name}ImageProcessorPil")
    parts = {"image_processor": images_class.from_pretrained(folder, **joined)}
    if name == "Gemma3":
        parts["image_seq_length"] = config.mm_tokens_per_image
    else:
        parts |= {"feature_extractor": None, "video_processor": None}
    with mock.patch.object(processor, "check_argument_for_proper_class"):
        processor = processor(tokenizer=tokenizer, **parts)
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt", **options)


def reference_logprobs(folder, inputs, reply, adapter=None):
    """Those of the reply's tokens."""
    extra = torch.tensor([reply])
    tails = {"input_ids": extra, "attention_mask": extra * 0 + 1}
    tails |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), extra * 0)
    longer = {key: torch.cat([x, tails[key]], 1) if key in tails else x for key, x in inputs.items()}
    model = families.load_reference(folder)
    if model.config.model_type == "gemma4_unified":  # its `forward` alone masks images unlike `generate`
        rows = torch.zeros(*longer["input_ids"].shape, 1)
        longer["attention_mask"] = model.create_masks_for_generate(
            model.config, rows, None, None, None, longer["mm_token_type_ids"]
        )
    if adapter:
        model = PeftModel.from_pretrained(model, adapter)
    with torch.inference_mode():
        logits = model(**longer, use_cache=False).logits[0, -len(reply) - 1 : -1]
    return logits.log_softmax(-1)[range(len(reply)), reply].numpy()


def _randomise_tower(model):
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):  # tight enough to clip
            tensor.uniform_(1, 2.5, generator=generator).mul_(-1 if name.endswith("min") else 1)
        elif name.endswith(("std_bias", "std_scale", "position_embedding_table", "pos_embedding")):
            tensor.normal_(0, 1, generator=generator)
    return model


def rename_as_published(file):
    tensors = {
        name.replace("vision_model.", "").replace("vision_tower.", "vision_tower.vision_model."): tensor
        for name, tensor in load_file(file).items()
    }
    save_file(tensors, file, {"format": "pt"})


def _tokenizer(image):
    """As in Gemma's, a run of newlines is one token."""
    tokens = [*ROLES.values(), *sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    bytewise = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("t", "h")]))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_tokens(["\n" * count for count in range(2, 6)])
    template = (
        "<bos>{% for message in messages %}{{ message.role }}\n"
        + vision.CONTENT.replace("IMAGE", image)
        + "<eos>{% endfor %}model\n"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise,
        chat_template=template,
        extra_special_tokens=IMAGE_ROLES | SOUND_ROLES,
        **ROLES,
    )
