import random
import re
import select
import socket

import llguidance
import numpy as np
import pytest

from truestep.config import Limits
from truestep.errors import InvalidRequestError
from truestep.text.grammar import Grammars

EOS = 2
PADDING = 40  # a model's vocabulary may be larger than its tokenizer's


def make_grammars(tokenizer):
    return Grammars(tokenizer, tokenizer.size + PADDING, [EOS], Limits())


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return smollm[0]


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return make_grammars(tokenizer)


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def accepts(grammar, ids):
    mask = grammar().mask(ids)
    return mask is not None and EOS in allowed(mask)


def random_walk(grammar, seed, steps=100):
    constraint, ids, choose = grammar(), [], random.Random(seed).choice
    while len(ids) < steps and (token := choose(allowed(constraint.mask(ids)))) != EOS:
        ids.append(token)
    return ids


@pytest.mark.parametrize(
    ("given", "good", "bad"),
    [
        ({"json_object": True}, ['{"a": [1, {}]}', '{\n  "é": null\n}'], ["[]", "{} ", '{"a":    1}', "{"]),
        ({"json": '{"type": "integer", "maximum": 7}'}, ["-30", "7"], ["8", "1.5", ""]),
        ({"regex": r"\d+/\d", "json": None}, ["12/3"], ["1/23", "١/2"]),  # noqa: RUF001
        ({"choice": ["", "a", 'a "🦩"\n']}, ["", "a", 'a "🦩"\n'], ["aa", "a "]),
        ({"grammar": 'start: "(" start? ")"'}, ["((()))"], ["(()"]),
        ({"grammar": 'root ::= "x" [0-9]+'}, ["x12"], ["x"]),
    ],
)
def test_each_kind_accepts_its_own_texts(grammars, tokenizer, given, good, bad):
    grammar = grammars.compile(given)
    assert grammars.compile(dict(given)) is grammar
    assert [text for text in good + bad if accepts(grammar, tokenizer.encode(text))] == good


def test_masks_lead_only_to_matching_text(both):
    """Forced text too: sentencepiece would put a space before it, and `</s>` must not end the reply."""
    tokenizer, pattern = both[0], r"hello é</s><\|im_end\|>[a-e ]{3}🦩( hello)?"
    grammar = make_grammars(tokenizer).compile({"regex": pattern})
    for seed in range(5):
        ids = random_walk(grammar, seed)
        assert re.fullmatch(pattern, tokenizer.decode(ids, skip_special_tokens=True))


def test_free_text_has_no_special_or_padding_tokens(grammars, tokenizer):
    mask = grammars.compile({"regex": "(?s:.+)"})().mask([])
    assert len(mask) == -(-(tokenizer.size + PADDING) // 32)
    assert all(tokenizer.decode([token], skip_special_tokens=True) for token in allowed(mask))


@pytest.mark.parametrize(
    "given",
    [
        {"json": {"properties": {"name": {"enum": ["Ada", "Al"]}, "at": {"format": "date"}}}},
        {"grammar": 'start: (word ",")+\nword[max_tokens=2]: /[a-z]+/'},  # cannot roll back
    ],
)
def test_a_mask_depends_on_the_ids_alone(grammars, given):
    grammar, draw = grammars.compile(given), random.Random(0)
    walks = [random_walk(grammar, seed, 12) for seed in range(4)]
    travelled = grammar()
    for _ in range(60):
        ids = draw.choice(walks)[: draw.randrange(13)]
        assert travelled.mask([*ids, draw.choice([0, EOS]), 5]) is None
        assert np.array_equal(travelled.mask(ids), grammar().mask(ids))


def test_a_choice_that_breaks_the_lexer_fails_alone(grammars, tokenizer, monkeypatch):
    limits = llguidance.LLParserLimits(max_lexer_states=1500)
    monkeypatch.setattr(llguidance, "LLParserLimits", lambda **_: limits)
    grammar = grammars.compile({"regex": "[ab]*a[ab]{20}c"})
    letters = [tokenizer.encode(letter)[0] for letter in "ab"]
    innocent, guilty = grammar(), grammar()
    assert innocent.mask([]) is not None
    hard = random.Random(0).choices(letters, k=5000)
    assert guilty.mask(hard) is None
    assert letters[0] in allowed(innocent.mask(letters))
    monkeypatch.delattr(type(grammar), "renew")  # it holds up every request, so once is enough
    assert grammar().mask(hard) is None


def test_a_long_forced_text_is_followed_but_tokenised_only_at_its_start(grammars, tokenizer, monkeypatch):
    text = "The ferry to Zürich leaves at nine. " * 80
    grammar, ids, lengths = grammars.compile({"choice": [text]}), tokenizer.encode(text), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda x, **how: lengths.append(len(x)) or encode(x, **how))
    assert random_walk(grammar, 0, 1000) == ids
    assert max(lengths) < len(text) / 4


def test_long_chains_of_references_overflow_no_stack(grammars, tokenizer):
    links = range(8000)
    schemas = {f"{link}": {"$ref": f"#/$defs/{link + 1}"} for link in links} | {"8000": {"const": 1}}
    terminals = "".join(f'T{link}: "1" | "a" T{link + 1}\n' for link in links)
    for given in (
        {"json": {"$ref": "#/$defs/0", "$defs": schemas}},
        {"grammar": f'start: T0\n{terminals}T8000: "1"'},
    ):
        assert accepts(grammars.compile(given), tokenizer.encode("1"))


def test_a_reference_reaches_no_file_and_no_host(grammars, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in (str(file), file.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"):
            with pytest.raises(InvalidRequestError, match="cannot be enforced"):
                grammars.compile({"json": {"$ref": target}})
        assert select.select([listener], [], [], 0) == ([], [], [])


def nested(levels):
    return {"items": nested(levels - 1)} if levels > 1 else {}


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"json": {"properties": {"type": {"type": ["null", "strng"]}}}}, "the type 'strng'"),
        ({"json": {"items": {"$ref": "#/$defs/Gone"}}}, r"'#/\$defs/Gone', which leads nowhere"),
        ({"json": {"$ref": "#"}}, "no text fits"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"const": float("nan")}}, "cannot be enforced"),
        ({"json": {"const": {1}}}, "not JSON serializable"),
        ({"json": nested(33)}, "more than 32 deep"),
        ({"json": {"enum": [[]] * 50_001}}, "the limit is 50000"),
        ({"choice": ["a" * 1_000_001]}, "the limit is 1000000"),
        ({"json": "{"}, "cannot be read"),
        ({"json": 7}, "must be a JSON schema"),
        ({"regex": "("}, "unclosed group"),
        ({"grammar": "root ::= x"}, "'x' not found"),
        ({"grammar": "start: x"}, "unknown name"),
        *[(bad, "exactly one of") for bad in ({}, "a+", {"choice": []}, {"choice": "ab"}, {"xml": "a"})],
        ({"regex": "a", "choice": ["a"]}, "exactly one of"),
    ],
)
def test_what_cannot_be_enforced_is_refused(grammars, given, error):
    with pytest.raises(InvalidRequestError, match=error) as refusal:
        grammars.compile(given)
    assert refusal.value.param == "structured_outputs"
    grammars.compile({"json": nested(32)})
