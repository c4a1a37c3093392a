"""--speculate mtp: the checkpoint's own draft layer computes what it should, and changes no reply."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.helpers import assert_idle, edited_copy, metric, request
from tests.engine.test_speculation import answers, counts, steps
from tests.support.families import load_reference, save_family
from tests.support.models import save_lora
from tests.support.vision import random_image
from truestep import CheckpointError, ConfigError, hardware
from truestep.config import EngineConfig
from truestep.engine.speculation.draft_layer import DraftingProgram, LayerDrafter
from truestep.engine.speculation.policy import DraftPlan, StepCosts

FEW = dict.fromkeys(range(100, 103), 9.0)  # a bias under which any two models often agree
QWEN_NAMES = {
    "layer": "mtp.layers.0",
    "join": "mtp.fc",
    "embedding_norm": "mtp.pre_fc_norm_embedding",
    "hidden_norm": "mtp.pre_fc_norm_hidden",
    "norm": "mtp.norm",
}
DEEPSEEK_NAMES = {
    "layer": "model.layers.3",
    "join": "model.layers.3.eh_proj",
    "embedding_norm": "model.layers.3.enorm",
    "hidden_norm": "model.layers.3.hnorm",
    "norm": "model.layers.3.shared_head.norm",
}


@pytest.fixture(autouse=True)
def always_worth_it(monkeypatch, caplog):
    """Every draft token is made and checked, whatever the clock says."""
    monkeypatch.setattr(StepCosts, "plan", lambda self, chances, *_: DraftPlan(list(map(len, chances)), 1))
    monkeypatch.setattr(LayerDrafter, "_pays", lambda *_: True)
    monkeypatch.setattr(LayerDrafter, "_worth_another", lambda self, drafts, *_: drafts)
    yield
    assert "drafting failed" not in [record.message for record in caplog.get_records("call")]


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, 259, count).tolist()


class Reference(torch.nn.Module):
    """A random draft layer for a saved model, made of transformers' own modules."""

    def __init__(self, folder):
        super().__init__()
        model = load_reference(folder)
        text = model.get_decoder()
        self.borrowed = text, model.lm_head
        self.layer = copy.deepcopy([layer for layer in text.layers if hasattr(layer, "self_attn")][-1])
        self.join = torch.nn.Linear(2 * text.config.hidden_size, text.config.hidden_size, bias=False)
        self.embedding_norm, self.hidden_norm, self.norm = (copy.deepcopy(text.norm) for _ in range(3))
        generator = torch.Generator().manual_seed(1)
        for parameter in self.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.data = (
                noise / parameter.shape[-1] ** 0.5 if parameter.ndim > 1 else parameter.data + noise / 5
            )

    def save(self, folder):
        names = QWEN_NAMES if "qwen" in self.borrowed[0].config.model_type else DEEPSEEK_NAMES
        tensors = load_file(folder / "model.safetensors")
        for name, tensor in self.state_dict().items():
            part, rest = name.split(".", 1)
            parent, _, last = f"{names[part]}.{rest}".rpartition(".")
            if names is DEEPSEEK_NAMES and parent.endswith(".experts"):  # published one by one
                modules = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
                for module, stack in zip(modules, tensor.chunk(len(modules), 1), strict=True):
                    tensors |= {f"{parent}.{n}.{module}.weight": x.clone() for n, x in enumerate(stack)}
            else:
                tensors[f"{parent}.{last}"] = tensor
        save_file(tensors, folder / "model.safetensors")
        return folder

    @torch.inference_mode()
    def logprobs(self, tokens, draft_ids):
        """Of the token after the draft tokens, each of which is paired with the layer's own last output."""
        text, head = self.borrowed
        states = text(input_ids=torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(draft_ids) + 1):
            embeddings = text.embed_tokens(torch.tensor([tokens[1:] + draft_ids[:count]]))
            x = self.join(torch.cat([self.embedding_norm(embeddings), self.hidden_norm(states)], -1))
            length = x.shape[1]
            positions = torch.arange(length)[None]
            if hasattr(text.rotary_emb, "mrope_section"):
                positions = positions.expand(3, 1, length)
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            x = self.layer(x, position_embeddings=text.rotary_emb(x, positions), attention_mask=mask)
            states = torch.cat([states, self.norm(x[:, -1:])], 1)
        return head(states[0, -1]).log_softmax(-1).numpy()


def save_with_draft_layer(folder, family, seed=0):
    return Reference(save_family(folder, family, seed)).save(folder)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_with_draft_layer(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


SLOW = ("qwen3_5_moe_text", "qwen3_5", "qwen3_next", "glm4_moe", "glm4_moe_lite")


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("qwen3_5_text", "native"),
        ("qwen3_5_text", "eager"),
        ("qwen3_5_moe", "native"),
        ("deepseek_v3", "native"),
        *(pytest.param(family, "native", marks=pytest.mark.slow) for family in SLOW),
    ],
)
def test_drafts_are_scored_as_by_the_reference(start, tmp_path, monkeypatch, family, backend):
    reference = Reference(save_family(tmp_path, family))
    draft, seen = DraftingProgram.draft, []

    def spy(self, step, states):
        states = draft(self, step, states)
        for row, seq in enumerate(step.rows):
            seen.append((seq.tokens(0, seq.length), seq.draft_ids.copy(), step.result.scores[row : row + 1]))
        return states

    monkeypatch.setattr(DraftingProgram, "draft", spy)
    settings = {"num_speculative_tokens": 3, "max_num_batched_tokens": 16, "kv_cache_dtype": "float32"}
    engine = start(reference.save(tmp_path), speculate="mtp", backend=backend, **settings)
    requests = [request(ids(37 - 9 * n, n), max_tokens=7, logprobs=8, logit_bias=FEW) for n in range(2)]
    for _ in ("cold", "cached"):
        answers(engine, requests)
    assert {len(draft_ids) for _, draft_ids, _ in seen} == {0, 1, 2}
    for tokens, draft_ids, scores in seen:
        expected = reference.logprobs(tokens, draft_ids)
        np.testing.assert_allclose(scores.top_logprobs[0], expected[scores.top_ids[0]], atol=2e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_speculative_tokens": 5},
        {"num_speculative_tokens": 3, "kv_cache_tokens": 96},
        {"max_num_batched_tokens": 15, "max_num_seqs": 3, "enable_prefix_caching": False},
        {"quantization": "int8"},
    ],
)
def test_answers_keep_their_bits(start, hybrid, settings):
    plain = start(hybrid, speculate="off", quantization=settings.get("quantization", "none"))
    engine = start(hybrid, speculate="mtp", **settings)
    options = [
        {"temperature": 0},
        {"top_k": 3, "n": 2, "repetition_penalty": 1.1},
        {"stop_token_ids": [101], "min_tokens": 7},
        {"prompt_logprobs": 1},
        {"structured_outputs": {"regex": "[a-c]{30}"}, "ignore_eos": False},
    ]
    requests = [request(ids(3), n=3, max_tokens=60, logit_bias=FEW)]  # these outgrow the smallest cache
    requests += [
        request(ids(20) + ids(n, n), max_tokens=20, logit_bias=FEW, **x) for n, x in enumerate(options)
    ]
    expected = answers(plain, requests)
    for _ in ("cold", "cached"):
        assert answers(engine, requests) == expected
    for prompt in ([5], ids(30)):
        assert engine.score(prompt, [[7], ids(9, 1)]) == plain.score(prompt, [[7], ids(9, 1)])
    drafted, accepted = counts(engine)
    assert 0 < accepted < drafted
    assert (metric(engine, "num_preemptions_total") > 0) == ("kv_cache_tokens" in settings)
    assert engine._served.fingerprint() == plain._served.fingerprint() or "kv_cache_tokens" in settings
    assert_idle(engine)
    assert not engine._served.core.speculation.drafter._served_states


def agreeing_copy(model, folder):
    """No layer adds anything, so a token follows from the last alone, and the draft layer passes that on."""
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "embedding.weight")):
            tensor.zero_()
    tensors["mtp.fc.weight"] = torch.eye(*tensors["mtp.fc.weight"].shape)
    tensors["mtp.norm.weight"] = tensors["model.norm.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(("backend", "temperature"), [("native", 0), ("native", 1), ("eager", 1)])
def test_a_layer_that_agrees_saves_steps(start, hybrid, tmp_path, backend, temperature):
    settings = {"num_speculative_tokens": 4, "max_model_len": 33, "enable_prefix_caching": False}
    engine = start(agreeing_copy(hybrid, tmp_path / "agrees"), speculate="mtp", backend=backend, **settings)
    answers(engine, [request(ids(9), temperature=temperature, repetition_penalty=1.2)])
    assert (counts(engine), steps(engine)) == ([18, 18], 6)


def test_adapters_resumed_replies_and_updates(start, hybrid, tmp_path):
    adapters = {"lora_modules": {"tuned": str(save_lora(hybrid, tmp_path / "lora"))}}
    engine = start(hybrid, speculate="mtp", enable_updates=True, **adapters)
    requests = [
        request(ids(20), "tuned", resumed, max_tokens=20, logit_bias=FEW) for resumed in (None, {0: [7, 8]})
    ]
    assert answers(engine, requests) == answers(start(hybrid, speculate="off", **adapters), requests)

    def update_to(folder):
        engine.update_weights(folder)
        before, requests = counts(engine), [request(ids(20), max_tokens=20)]
        assert answers(engine, requests) == answers(start(folder, speculate="off"), requests)
        return np.subtract(counts(engine), before)

    drafted, accepted = update_to(agreeing_copy(hybrid, tmp_path / "agrees"))
    assert drafted == accepted > 0
    drafted, _ = update_to(save_family(tmp_path / "without", "qwen3_5_text", 1))  # the last layer is kept
    assert drafted > 0


def test_images(start, tmp_path):
    folder = save_with_draft_layer(tmp_path, "qwen3_5")
    chat = [{"role": "user", "content": [{"type": "image", "image": random_image(40, 70, 2)}]}]
    options = {"max_tokens": 12, "seed": 0, "logprobs": 1, "ignore_eos": True}
    plain, engine = start(folder, speculate="off"), start(folder, speculate="mtp")
    assert engine.chat(chat, **options) == plain.chat(chat, **options)
    assert counts(engine)[0] > 0


def test_a_layer_that_gives_nan_only_stops_drafting(start, hybrid, tmp_path):
    broken = edited_copy(hybrid, tmp_path / "nan", "mtp.fc.weight", 0, float("nan"))
    engine, requests = start(broken, speculate="mtp"), [request(ids(20), max_tokens=8)]
    assert answers(engine, requests) == answers(start(hybrid, speculate="off"), requests)
    assert counts(engine) == [0, 0]


def test_the_layer_is_counted_in_memory(start, hybrid, monkeypatch):
    counted, room = [], hardware.room_after_weights
    monkeypatch.setattr(
        hardware, "room_after_weights", lambda *sizes: counted.append(sizes[2:]) or room(*sizes)
    )
    plain, engine = (start(hybrid, speculate=method)._served.loader for method in ("off", "mtp"))
    tensors = load_file(hybrid / "model.safetensors")
    stored = sum(tensor.nbytes for name, tensor in tensors.items() if name.startswith("mtp."))
    assert counted == [(counted[0][0], 0), (counted[0][0], stored)]
    assert engine.slot_bytes[0] > plain.slot_bytes[0]


def test_refusals(start, hybrid, tmp_path):
    with pytest.raises(ConfigError, match=r"--speculate mtp knows the draft layers of .* is llama"):
        start(speculate="mtp")
    with pytest.raises(ConfigError, match=r"--speculate mtp needs draft layers, .* has none"):
        start(save_family(tmp_path / "without", "qwen3_5_text"), speculate="mtp")
    with pytest.raises(ConfigError, match="--speculate mtp does not run with --tensor-parallel-size"):
        EngineConfig(model=str(hybrid), speculate="mtp", device="cpu", tensor_parallel_size=2)

    file = shutil.copytree(hybrid, tmp_path / "own") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"mtp_use_dedicated_embeddings": True}))
    with pytest.raises(CheckpointError, match=r"cannot load the draft layer: .*mtp_use_dedicated_embeddings"):
        start(file.parent, speculate="mtp")
