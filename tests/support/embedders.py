"""Tiny embedding checkpoints saved by sentence-transformers, which is also their reference."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support.models import randomise

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
TEXTS = [
    "Cats",
    "The ferry leaves at nine, unless the fog comes in from the bay.",
    "  Ünïcödé, 漢字 and 🦩 with spaces around\n",
    "A text about <pad> and [SEP] and </s> tokens",
    "She mended the net, sold the catch, and walked home along the harbour wall. " * 2,
]
PROMPTS = {"query": "Find the answer: ", "document": ""}
POSITIONS = 128

SIZES = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 3}
DECODER = {"num_key_value_heads": 1, "head_dim": 24}
BIDIRECTIONAL_GEMMA = {"use_bidirectional_attention": True, "sliding_window": 14, "query_pre_attn_scalar": 24}
BIDIRECTIONAL_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
# Each family's settings, and the special tokens that its real embedders put around a text.
FAMILIES = {
    "bert": ({"layer_norm_eps": 0.01}, "<s> $A </s>"),
    "roberta": ({"type_vocab_size": 1, "hidden_act": "relu"}, "<s> $A </s>"),
    "xlm-roberta": ({"type_vocab_size": 1}, "<s> $A </s>"),
    "nomic_bert": ({}, "<s> $A </s>"),
    "mpnet": ({}, "<s> $A </s>"),
    "modernbert": ({"local_attention": 14, "cls_token_id": 0, "sep_token_id": 2}, "<s> $A </s>"),
    "gemma3_text": (DECODER | BIDIRECTIONAL_GEMMA, "<s> $A </s>"),
    "qwen3": (DECODER, "$A </s>"),
    "mistral": (DECODER | {"sliding_window": 16}, "<s> $A </s>"),
}
PAIRS = {"bert": "<s> $A </s> $B:1 </s>:1", "xlm-roberta": "<s> $A </s> </s> $B </s>"}


def save_tiny_model(folder: Path, family: str, auto_class: str = "AutoModel", **settings: Any) -> Path:
    """Without sentence-transformers' files."""
    usual, template = FAMILIES[family]
    tokenizer = _tokenizer(template, PAIRS.get(family, "$A $B:1"))
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "vocab_size": len(tokenizer)}
    options = SIZES | ids | {"max_position_embeddings": POSITIONS} | usual | settings
    with torch.device("meta"):
        model = getattr(transformers, auto_class).from_config(
            transformers.AutoConfig.for_model(family, **options)
        )
    randomise(model, seed=0).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_tiny_embedder(
    folder: Path,
    family: str,
    modes: Sequence[str],
    include_prompt: bool = True,
    dense: bool = False,
    **options: Any,
) -> Path:
    """It normalises, and takes 100 tokens. `options` are `SentenceTransformer`'s."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    plain = save_tiny_model(folder.with_name(f"{folder.name}-plain"), family)
    modules = [
        Transformer(str(plain), max_seq_length=100),
        Pooling(SIZES["hidden_size"], tuple(modes), include_prompt),
        Normalize(),
    ]
    if dense:
        linear = Dense(SIZES["hidden_size"], 90, bias=False, activation_function=None)
        modules[2:2] = [_randomise(linear, seed=1), _randomise(Dense(90, 40), seed=2)]
    model = SentenceTransformer(modules=modules, prompts=PROMPTS, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return folder


def save_cross_encoder(folder: Path, family: str) -> Path:
    save_tiny_model(folder, family, "AutoModelForSequenceClassification", num_labels=1)
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    edit_json(folder / "tokenizer_config.json", model_input_names=inputs, model_max_length=100)
    return folder


def reference(model: Path | str) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model), device="cpu")


def reference_scores(model: Path | str, query: str, documents: Sequence[str]) -> Any:
    from sentence_transformers import CrossEncoder

    pairs = [(query, document) for document in documents]
    return CrossEncoder(str(model), device="cpu").predict(pairs, activation_fn=torch.nn.Sigmoid())


def assert_alike(ours: Any, theirs: Any, cosine: float = 0.9999) -> None:
    """In direction and in length."""
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    assert ours.shape == theirs.shape
    lengths = np.linalg.norm(ours, axis=-1), np.linalg.norm(theirs, axis=-1)
    assert ((ours * theirs).sum(-1) / lengths[0] / lengths[1]).min() >= cosine
    np.testing.assert_allclose(*lengths, rtol=10 * (1 - cosine))


def edit_json(file: Path, **changes: Any) -> None:
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def _randomise(module: Any, seed: int) -> Any:
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.15, generator=generator)
    return module


def _tokenizer(template: str, pair: str) -> Any:
    specials = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=list(specials.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(TEXTS, trainer)
    backend.post_processor = processors.TemplateProcessing(
        template, pair, special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **specials)
