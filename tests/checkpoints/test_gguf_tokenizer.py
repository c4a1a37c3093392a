"""Tokenizers rebuilt from a GGUF file's keys."""

import json
import subprocess
import sys

import pytest
import tokenizers
from transformers import BertTokenizer, LlamaTokenizer, XLMRobertaTokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from tests.checkpoints.gguf_files import VOCABULARY, save_gguf
from truestep import Engine
from truestep.errors import CheckpointError
from truestep.text.gguf_tokenizer import SPLITTINGS
from truestep.text.tokenizer import Tokenizer

TEXTS = ["It's 12345.6  miles\n\n\tto Zürich 🚀", " <|im_start|>x<|im_end|> 日本語  ", "a  1"]
CHAT = [{"role": "user", "content": "What is 17 + 25?"}]


def rebuild(vocabulary):
    return Tokenizer.from_gguf(
        {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}, "x.gguf"
    )


def test_an_engine_on_a_file_equals_one_on_the_folder(tiny_model, tmp_path):
    saved = json.loads((tiny_model / "tokenizer.json").read_text())
    tokens, special = saved["model"]["vocab"], {token["id"] for token in saved["added_tokens"]}
    vocabulary = VOCABULARY | {
        "pre": "smollm",
        "tokens": sorted(tokens, key=tokens.get),
        "token_type": [3 if id in special else 1 for id in range(len(tokens))],
        "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in saved["model"]["merges"]],
    }
    template = json.loads((tiny_model / "tokenizer_config.json").read_text())["chat_template"]
    path, _ = save_gguf(
        tiny_model, tmp_path, {"*": "BF16"}, vocabulary, {"tokenizer.chat_template": template}
    )
    results = []
    for model in (tiny_model, path):
        with Engine(model, threads=1, kv_cache_tokens=512) as engine:
            reply = engine.chat(CHAT, max_tokens=8, seed=0)
            results.append((engine.tokenizer_sha256, reply.token_ids, reply.text))
    assert results[0] == results[1]
    ours, original = rebuild(vocabulary), tokenizers.Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    assert [ours.encode(text) for text in TEXTS] == [original.encode(text).ids for text in TEXTS]


def test_sentencepiece():
    pieces = ["▁t", "he", "▁the", "at", "▁c", "▁cat", "th", "▁", *"theca"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    types = [2, 3, 3] + [6] * 256 + [1] * len(pieces)
    scores = [-float(id) for id in range(len(tokens))]
    ours = rebuild({"model": "llama", "tokens": tokens, "token_type": types, "scores": scores})
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "c"), ("▁c", "at"), ("t", "h")]
    theirs = LlamaTokenizer({token: id for id, token in enumerate(tokens)}, merges, add_bos_token=True)
    for text in ("the cat", "that  hath\nthé 🚀"):
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize("name", sorted(SPLITTINGS.keys() & GGUF_PRE_TOKENIZER_SPLITS.keys() - {"pixtral"}))
def test_patterns_equal_those_of_transformers(name):
    """It has Llama 3's for Pixtral, whose tokenizer is Tekken."""
    assert SPLITTINGS[name].patterns == (GGUF_PRE_TOKENIZER_SPLITS[name],)


def test_wordpiece():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "cafe", "##s", "!"]
    tokens = [*pieces[:4], "▁the", "▁cafe", "s", "▁!"]
    ids = {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
    ours = rebuild({"model": "bert", "tokens": tokens, "token_type": [3] * 4 + [1] * 4} | ids)
    theirs = BertTokenizer({piece: id for id, piece in enumerate(pieces)})
    assert ours.encode("The Cafés! s") == theirs.encode("The Cafés! s")
    assert ours.transformers("the", "cafe", return_token_type_ids=True).data == theirs("the", "cafe").data


def test_unigram():
    pieces = [*((token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")), ("▁", -2.0), ("▁a", -1.0)]
    pieces += [("b", -3.0), ("ab", -1.5), ("a", -4.0), ("<mask>", 0.0)]
    tokens, scores = map(list, zip(*pieces, strict=True))
    keys = {"bos_token_id": 0, "eos_token_id": 2, "unknown_token_id": 3, "add_bos_token": True}
    keys |= {"add_space_prefix": True, "remove_extra_whitespaces": True}
    ours = rebuild({"model": "t5", "tokens": tokens, "scores": scores} | keys)
    assert ours.encode("ab  a zb") == XLMRobertaTokenizer(pieces).encode("ab  a zb")


def test_llama3_takes_whole_words_and_adds_bos_unless_told_not_to():
    vocabulary = VOCABULARY | {"pre": "llama-bpe", "tokens": ["a", "b", "ab", "ba", "<s>"], "bos_token_id": 4}
    del vocabulary["eos_token_id"]
    assert rebuild(vocabulary).encode("ba") == [4, 3]
    assert rebuild(vocabulary | {"add_bos_token": False}).encode("ba") == [3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "rwkv"}, "tokenizer.ggml.model 'rwkv' is not supported"),
        ({"pre": "chameleon"}, "tokenizer.ggml.pre 'chameleon' is not supported"),
        ({"model": "llama"}, "tokenizer.ggml.scores is missing"),
        ({"merges": ["a z"]}, ".*out of vocabulary"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(CheckpointError, match=f"x.gguf: {message}"):
        rebuild(VOCABULARY | changes)


def test_a_file_loads_without_torch(wide, tmp_path):
    path, _ = save_gguf(wide, tmp_path, {"*": "Q4_K"})
    script = (
        "import sys; sys.modules['torch'] = None; from truestep import Engine; "
        "Engine(sys.argv[1], threads=1, kv_cache_tokens=64).generate('aab', max_tokens=2)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
