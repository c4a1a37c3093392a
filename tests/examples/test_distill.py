"""The distillation example, on tiny models."""

import asyncio
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import distill
from tests.support.models import save_tiny_llama
from truestep import Engine

SMALL = ["--rounds", "3", "--batch-size", "2", "--max-tokens", "4", "--held-out-topics", "1"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("teacher"), seed=1)


def test_the_trained_adapter_reaches_the_sampler(tiny_model, teacher, tmp_path, capsys):
    models = ["--student", str(tiny_model), "--teacher", str(teacher)]
    distill.main([*models, *SMALL, "--learning-rate", "0.03", "--output", str(tmp_path)])
    # The same prompts and seeds give the same figure, unless the adapter has changed.
    before, after = re.findall(r"held out, \w+: KL (\d\S+ ± \S+)", capsys.readouterr().out)
    assert before != after


def test_the_loss_is_the_kl_of_the_sampled_positions(tiny_model, teacher):
    class Unadapted(Engine):
        def agenerate(self, prompt, adapter, **options):
            return super().agenerate(prompt, **options)

    settings = {"threads": 1, "kv_cache_tokens": 1024, "kv_cache_dtype": "float32"}
    with Unadapted(tiny_model, **settings) as sampler, Engine(teacher, **settings) as scorer:
        shapes = (([400, 500], 5), ([600, 700, 800, 900, 1000], 3))
        rollouts = [asyncio.run(distill.roll_out(sampler, scorer, ids, 0, n)) for ids, n in shapes]
    p = distill.with_remainder(torch.cat([torch.tensor(own.top_logprobs) for _, own, _ in rollouts]))
    q = distill.with_remainder(torch.cat([torch.tensor(t.candidate_logprobs) for _, _, t in rollouts]))
    expected = torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
    student = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    assert distill.reverse_kl_loss(student, rollouts).item() == pytest.approx(expected.item(), rel=1e-3)


def test_a_teacher_with_another_tokenizer_is_refused(tiny_model, tmp_path):
    student = save_tiny_llama(tmp_path, vocab_size=49153)
    tokenizer = AutoTokenizer.from_pretrained(student)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(student)
    with pytest.raises(SystemExit, match="another tokenizer"):
        distill.main(["--student", str(student), "--teacher", str(tiny_model), *SMALL])
