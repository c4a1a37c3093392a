from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support.models import SMOL
from truestep.store import Store
from truestep.text.tokenizer import Tokenizer

TEXTS = ["Héllo,  WORLD! 12345\n\n\t中文 🙂 <|im_end|> [SEP] <mask> </s>", " a", ""]
OTHERS = [
    "openai-community/gpt2",
    "answerdotai/ModernBERT-base",
    "sentence-transformers/all-mpnet-base-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM3-3B",
]


def behaviour(tokenizer):
    ids = [tokenizer.encode(text) for text in TEXTS]
    chat = tokenizer.chat_template and tokenizer.encode_chat([{"role": "user", "content": TEXTS[0]}])
    return [
        *(ids, chat, tokenizer.encode_pair(*TEXTS[:2]), [tokenizer.decode(each) for each in ids]),
        *(tokenizer.size, tokenizer.fingerprint, tokenizer.eos_token_id, tokenizer.pad_token),
        [tokenizer.is_special(id) for id in ids[0]],
    ]


@pytest.mark.parametrize("name", [SMOL, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_a_stored_tokenizer_behaves_as_the_one_that_transformers_built(name, tmp_path, monkeypatch):
    folder = Path(
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.jinja"], ignore_patterns="*/*")
    )
    store = Store(tmp_path / "store", 1 << 30)
    built = Tokenizer.load(folder, store)
    monkeypatch.setattr("truestep.text.tokenizer._from_folder", lambda _: pytest.fail("it was built again"))
    stored = Tokenizer.load(folder, store)
    assert behaviour(stored) == behaviour(built)
    for variant in (Tokenizer.lowercasing, Tokenizer.without_control_tokens):
        assert variant(stored).encode(TEXTS[0]) == variant(built).encode(TEXTS[0])
