"""What truestep keeps on disk. Damage to a cache changes no reply, and damage to a journal is refused."""

import asyncio
import random

import pytest

from tests.checkpoints import mutations
from tests.fuzz.damage import COUNT, SEED, scribble, survive
from tests.golden import files
from tests.golden.families import DECODERS
from tests.golden.model_cases import load, text
from truestep import ConfigError
from truestep.checkpoints import tensors, weight_cache
from truestep.fleet import journal
from truestep.fleet.order import Update
from truestep.net.ledger import FROM_DISK, FROM_STREAM, WEIGHTS, untouched

pytestmark = pytest.mark.slow


def edit_an_end(data, rng):
    """The header and the table of sizes are too small a part of a file for `scribble` to find."""
    place = rng.choice([rng.randrange(40), len(data) - 1 - rng.randrange(min(400, len(data)))])
    value = rng.choice([0, 1, 128, 255, data[place] ^ 1])
    return data[:place] + bytes([value]) + data[place + 1 :], f"byte {place} = {value}"


def outcome(model, **settings):
    with load(model, **settings) as engine:
        completion = engine.generate(text("prompt", 150), seed=1, max_tokens=4, ignore_eos=True, logprobs=3)
        return completion.choices, engine.score(text("other", 20), [text("response", 60)], top_k=3)


def check_cache(folder, run, caplog):
    expected, rng = run(), random.Random(f"{SEED} {folder.name}")
    for _ in range(COUNT):
        kept = sorted(folder.rglob("*.truestep"))
        for path in rng.sample(kept, rng.randint(1, min(3, len(kept)))):
            damaged, what = rng.choice([edit_an_end, scribble, mutations.truncate])(path.read_bytes(), rng)
            print(path.name, what, flush=True)
            path.unlink()  # an earlier engine's mapping of it may still be there
            path.write_bytes(damaged)
        assert run() == expected
    assert "will be made again" in caplog.text
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_the_weight_cache(tmp_path, monkeypatch, caplog, quantization):
    monkeypatch.setattr(weight_cache, "SMALLEST", 0)
    monkeypatch.setattr(weight_cache, "SPARE_DISK", 0)
    monkeypatch.setattr(tensors, "SETTLED_NANOSECONDS", 0)
    model, folder = files.save_model(tmp_path / "model", DECODERS["llama"]), tmp_path / "weights"
    settings = {"weight_cache_dir": str(folder), "quantization": quantization}
    check_cache(folder, lambda: outcome(model, **settings), caplog)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_the_prompt_cache(tmp_path, caplog, family):
    model, folder = files.save_model(tmp_path / "model", DECODERS[family]), tmp_path / "prompts"
    check_cache(folder, lambda: outcome(model, prompt_cache_dir=str(folder)), caplog)


async def fill_journal(folder):
    async def weights():
        yield b"weights"

    with journal.Journal(str(folder)) as kept:
        async with kept.spooled(weights()) as spool:
            steps = [
                {"slot": WEIGHTS, "path": FROM_DISK, "body": {"model_path": "next"}},
                {"slot": WEIGHTS, "path": FROM_STREAM, "query": [("weight_version", "7")], "spool": spool},
            ]
            for number, step in enumerate(steps, 1):
                kept.order.commit(kept.order.propose(Update(model="m", number=number, **step)), str(number))
        await kept.save()
        return kept.order.state


def test_a_gateways_journal(tmp_path):
    state = asyncio.run(fill_journal(tmp_path))
    whole, [spool] = (tmp_path / "updates").read_bytes(), tmp_path.glob("*.safetensors")

    def restore(data):
        spool.write_bytes(b"weights")
        (tmp_path / "updates").write_bytes(data)
        with journal.Journal(str(tmp_path)) as kept:
            return kept.order

    def restore_unchanged(data):
        assert restore(data).state == state

    def restore_under_a_valid_seal(content):
        """As another release might have written it."""
        order = restore(journal._sealed(content))
        order.next_number(0)
        for model in order.state.newest:
            order.to_catch_up(model, untouched)

    survive(whole, (scribble, mutations.truncate), restore_unchanged, ConfigError, 10 * COUNT)
    content = whole.rpartition(b"\n")[2]
    survive(content, (mutations.edit_json,), restore_under_a_valid_seal, ConfigError, 10 * COUNT)
