"""The real lm-eval gives the same answers through the server as through its own `hf` back end."""

import json

import datasets
import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from tests.support.server import NAME

QUESTIONS = [
    {"question": "What colour is the sky?", "choices": ["blue", "a deep green", "red"], "answer": 0},
    {"question": "How many legs has a cat?", "choices": ["two", "four", "none at all"], "answer": 1},
    {"question": "Où est Paris? 🦩", "choices": ["En Chine", "龘", "En France"], "answer": 2},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["\n"], "do_sample": False, "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    data = folder / "questions.jsonl"
    data.write_text("\n".join(map(json.dumps, QUESTIONS)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))
    manager = TaskManager(include_path=str(folder), include_defaults=False)

    def run(backend, **arguments):
        return lm_eval.simple_evaluate(
            backend,
            arguments,
            list(TASKS),
            task_manager=manager,
            batch_size=4,
            device="cpu",
            bootstrap_iters=0,
        )

    with pytest.MonkeyPatch.context() as patch:
        # Otherwise even a local file is announced to the hub.
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        yield run


@pytest.fixture(scope="module")
def expected(evaluate, tiny_model):
    return evaluate("hf", pretrained=str(tiny_model), dtype="float32")


@pytest.mark.parametrize("tokenizer", ["remote", "huggingface"])
def test_the_answers_are_those_of_transformers(api, tiny_model, evaluate, expected, tokenizer):
    ours = evaluate(
        "local-completions",
        model=NAME,
        base_url=f"{api.url}/v1/completions",
        tokenizer_backend=tokenizer,
        tokenizer=str(tiny_model) if tokenizer == "huggingface" else None,
    )

    def answers(results, task):
        return [answer for sample in results["samples"][task] for answer in sample["filtered_resps"]]

    scores, greedy = zip(*answers(ours, "choose"), strict=True)
    expected_scores, expected_greedy = zip(*answers(expected, "choose"), strict=True)
    assert len(scores) == 9 and scores == pytest.approx(expected_scores, abs=0.002)
    assert greedy == expected_greedy
    assert answers(ours, "write") == answers(expected, "write")
    assert ours["results"] == expected["results"]


def test_a_greedy_continuation_is_recognised(api):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    client = LocalCompletionsAPI(model=NAME, base_url=f"{api.url}/v1/completions")
    greedy = api.complete([300], temperature=0, max_tokens=5, return_token_ids=True)["choices"][0][
        "token_ids"
    ]
    scored = client._loglikelihood_tokens([(None, [300], greedy), (None, [300], [*greedy, 301])])
    assert [is_greedy for _, is_greedy in scored] == [True, False]
