"""Our model against lm-evaluation-harness's own `hf` model."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import meshwright
from tests.support import tiny
from tests.support.references import require

TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}",
        "doc_to_choice": "{{choices}}",
        "doc_to_target": "{{answer}}",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "byte_perplexity"}, {"metric": "bits_per_byte"}],
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    require("lm_eval")
    folder = tmp_path_factory.mktemp("tasks")
    records = [
        {
            "question": tiny.prose(9, n),
            "choices": tiny.WORDS[n : n + 3],
            "answer": n % 3,
            "text": tiny.prose(1 + 6 * n, n),
        }
        for n in range(12)
    ]
    data = {
        "data_files": {"test": str(tiny.write_jsonl(folder / "data.jsonl", records))},
        "cache_dir": str(folder / "cache"),
    }
    for name, values in TASKS.items():
        values = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"} | values
        (folder / f"{name}.yaml").write_text(json.dumps(values))
    return folder


def peer(folder, **options):
    require("torch")
    return require("lm_eval.models.huggingface").HFLM(str(folder), device="cpu", dtype="float32", **options)


def assert_same_scores(model, tasks, record_property, **options):
    ours = meshwright.evaluate(model, tasks="choice,rolling", include_path=tasks, window=48, **options).tasks
    theirs = require("lm_eval").simple_evaluate(
        peer(model, max_length=48, batch_size=8),
        tasks=list(TASKS),
        task_manager=require("lm_eval.tasks").TaskManager(include_path=tasks, include_defaults=False),
        apply_chat_template=options.pop("chat", False),
        **options,
    )["results"]
    names = [(task, each["metric"]) for task, values in TASKS.items() for each in values["metric_list"]]
    largest = max(abs(ours[task][metric] - theirs[task][f"{metric},none"]) for task, metric in names)
    record_property("largest_error", largest)
    assert largest < 1e-3


def test_scores_with_examples_in_a_chat_template(llama, tasks, record_property):
    assert_same_scores(llama, tasks, record_property, chat=True, num_fewshot=1)


@pytest.mark.hub
@pytest.mark.slow
def test_scores_of_a_real_model(tasks, record_property):
    assert_same_scores("HuggingFaceTB/SmolLM2-135M", tasks, record_property, limit=8)


def test_each_request_on_a_bos_model(llama):
    instance = require("lm_eval.api.instance").Instance
    ours = require("meshwright.harness").HarnessModel(str(llama), max_length=32)
    # With its cache of logits, the peer mixes up requests that spell the same text but split it differently.
    theirs, three_windows = peer(llama, max_length=32, logits_cache=False), tiny.prose(60)
    assert 64 < len(ours.tok_encode(three_windows)) <= 96
    likeliest = meshwright.load(llama).generate("the keeper lit", max_tokens=1, temperature=0).text
    asked = {
        "loglikelihood": [
            ("", "a lamp"),
            ("the ", "bell"),
            ("<s>a", " lamp"),
            (three_windows, " a"),
            ("the keeper lit", likeliest),
        ],
        "loglikelihood_rolling": [(three_windows,), ("a",)],
        "generate_until": [
            (three_windows, {"until": ["e"], "max_gen_toks": 9}),
            ("a", {"until": [], "max_gen_toks": 9}),
        ],
    }
    for kind, arguments in asked.items():
        requests = [instance(kind, {}, each, 0) for each in arguments]
        mine, expected = getattr(ours, kind)(requests), getattr(theirs, kind)(requests)
        if kind == "generate_until":
            assert mine == expected
        else:
            np.testing.assert_allclose(mine, expected, atol=1e-3)


def test_generating_follows_the_models_generation_config(llama, tmp_path):
    instance = require("lm_eval.api.instance").Instance
    requests = [instance("generate_until", {}, ("the keeper", {"until": [], "max_gen_toks": 24}), 0)]

    def texts(folder):
        return require("meshwright.harness").HarnessModel(str(folder), max_length=64).generate_until(requests)

    folder = shutil.copytree(llama, tmp_path / "model")
    first = meshwright.load(llama).generate("the keeper", max_tokens=1, temperature=0).tokens
    settings = {"repetition_penalty": 1.6, "suppress_tokens": first, "do_sample": True, "temperature": 0.7, "top_k": 9}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": tiny.EOS}))
    assert texts(folder) == peer(folder, max_length=64).generate_until(requests) != texts(llama)


@pytest.mark.slow
def test_the_registered_model_needs_no_torch(llama, tasks):
    script = f"""
import importlib.machinery, sys
finder, hidden = importlib.machinery.PathFinder, ("torch", "transformers", "accelerate", "peft")
find = finder.find_spec
finder.find_spec = lambda name, *more: None if name in hidden else find(name, *more)
import lm_eval, lm_eval.tasks, meshwright.harness
manager = lm_eval.tasks.TaskManager(include_defaults=False)
options = dict(tasks=["{tasks}/rolling.yaml"], limit=1, task_manager=manager)
result = lm_eval.simple_evaluate("meshwright", "pretrained={llama}", **options)
assert "torch" not in sys.modules
print(result["results"]["rolling"]["bits_per_byte,none"])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    expected = meshwright.evaluate(llama, tasks=tasks / "rolling.yaml", limit=1).tasks["rolling"]["bits_per_byte"]
    assert float(result.stdout.split()[-1]) == pytest.approx(expected)


def test_a_task_that_cannot_be_loaded_is_named(llama, tasks, tmp_path):
    (tmp_path / "bad.yaml").write_text((tasks / "choice.yaml").read_text().replace("data.jsonl", "absent.jsonl"))
    with pytest.raises(meshwright.InputError, match=r"bad\.yaml cannot be loaded.*absent\.jsonl"):
        meshwright.evaluate(llama, tasks=tmp_path / "bad.yaml")
