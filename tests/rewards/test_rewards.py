import json

import numpy as np
import pytest

import meshwright
from meshwright.config.post_training import RewardConfig
from meshwright.data.text.questions import Question
from meshwright.errors import MeshwrightError
from meshwright.io.user_functions import naming_functions
from meshwright.rewards.functions import SampledReply
from meshwright.rewards.scoring import Rewards
from tests.support import tiny


def scored(functions, texts, answers=("",), prompt="asked", weights=None):
    questions = [Question(f"line {n}", [1], prompt, list(answers), {"n": n}, False) for n in range(1, len(texts) + 1)]
    with naming_functions() as name_of:
        rewards = Rewards(RewardConfig(functions=name_of(functions), weights=weights))
    questions = rewards.checked("data", questions, [])
    return rewards.score(
        [SampledReply(question, text, [7], False) for question, text in zip(questions, texts, strict=True)], 3, 9
    )


@pytest.mark.parametrize(
    ("reward", "answers", "expected"),
    [
        ("exact_match", ["New York", "NYC"], {" New  York\n": 1, "NYC": 1, "new york": 0, "<think>a</think>\nNYC": 1}),
        ("F1", ["the grey gull"], {"The gull!": 0.8, "": 0, "gull gull gull": 1 / 3}),
        (
            "number",
            ["2 + 2 #### 1,200"],
            {"So $1200.00.": 1, "1200 or 5": 0, "-1200": 0, "5-1200": 1, "none": 0, "2400/2": 1},
        ),
        ("number", ["-0.5"], {"−.5": 1, "-5.0E-01": 1, "-1/2": 1, "0.5": 0, "1" * 5000: 0, "1/0": 0}),
        ("json", [], {' {"a": [1]}\n': 1, "[]": 1, "42": 0, '{"a": NaN}': 0, "[" * 9999: 0}),
        (r"pattern:^a{1,2}:.b$", [], {"aa:\nb": 1, "aaa: b": 0}),
    ],
)
def test_the_built_in_rewards(reward, answers, expected):
    np.testing.assert_allclose(scored(reward, list(expected), answers).totals, list(expected.values()))


def test_a_function_gets_trls_arguments():
    seen = {}

    async def judged(log_metric, **arguments):
        seen.update(arguments)
        log_metric("tries", 2)
        return [None, np.float32(0.5), None]

    def short(completions):
        return [True, False, None]

    prompt = tiny.chat("asked")
    scores = scored([judged, short], ["a", "b", "c"], ["yes"], prompt, weights=[4, 1])
    np.testing.assert_array_equal(scores.totals, [1, 2, np.nan])
    assert (scores.mean, scores.means) == (1.5, {"judged": 0.5, "short": 0.5, "tries": 2})
    assert seen.pop("trainer_state").global_step == 3
    assert seen == {
        "prompts": [prompt] * 3,
        "completions": [[{"role": "assistant", "content": text}] for text in "abc"],
        "completion_ids": [[7]] * 3,
        "answer": ["yes"] * 3,
        "n": [1, 2, 3],
    }


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (
            lambda completions: [1 / float(each) for each in completions],
            r"ZeroDivisionError.*test_rewards.py.*data, line 2.*'0'",
        ),
        (lambda completions: [1, float("inf")], "gave inf for data, line 2"),
        (lambda completions: [1, "1"], "gave '1' for data, line 2"),
        (lambda completions: [1], "gave 1 score for 2 replies"),
        (lambda completions: 1.0, "gave 1.0 for 2 replies"),
        (lambda completions: [None, None], "No reward applies"),
        (lambda completions, solution: [], "takes 'solution', and the data has no such field"),
        ("exact_match", "which no record has. The first is data, line 1"),
        ("exact_mach", "Did you mean 'exact_match'"),
        ("pattern:(", "no regular expression"),
        ("absent.py:f", "There is no file absent.py"),
        (f"{__file__}", "names no function"),
    ],
)
def test_a_faulty_reward_is_named_with_its_example(reward, message):
    with pytest.raises(MeshwrightError, match=message):
        scored(reward, ["1", "0"])


@pytest.mark.parametrize(
    ("record", "prompt", "answer"),
    [
        (
            {"question": "the bell", "answer": 7, "solution": "so 7"},
            "<s><turn>user\nthe bell<done>\n<turn>assistant\n",
            "7",
        ),
        ({"messages": tiny.chat("the bell", "rang")}, "<s><turn>user\nthe bell<done>\n<turn>assistant\n", "rang"),
        (
            {"Prompt": tiny.chat("the bell"), "Ground Truth": "x"},
            "<s><turn>user\nthe bell<done>\n<turn>assistant\n",
            "x",
        ),
        ({"prompt": "the bell", "chosen": " rang", "rejected": " sang"}, "<s>the bell", " rang"),
        ({"prompt": "the bell", "completion": " rang"}, "<s>the bell", " rang"),
    ],
)
def test_a_prompt_has_the_form_that_supervised_training_gives_it(command, tmp_path, record, prompt, answer):
    tiny.write_jsonl(tmp_path / "data.jsonl", [record])
    line = "finetune MODEL data.jsonl --method grpo --reward f1 --set reward.max_tokens=8 --show-batch --json"
    first = json.loads(command(line)[1])["prompts"][0]
    assert (first["prompt"], first["replies"][0]["text"]) == (prompt, answer)


def test_a_missing_answer_is_counted_and_an_ambiguous_number_is_refused(command, tmp_path):
    line = "finetune MODEL sums.csv --method grpo --reward number --set reward.max_tokens=8 --show-batch"
    (tmp_path / "sums.csv").write_text("Question;Answer\na;1,200\nb;#N/A\n")
    assert "skipped 1 record without an answer with a number in it: sums.csv, line 3" in command(line)[1]
    for answer in ("0,5", "1 200", "(3)", "3-"):
        (tmp_path / "sums.csv").write_text(f"Question;Answer\na;1,200\nb;{answer}\n")
        assert f"line 3: the answer '{answer}' can be read as more than one number" in command(line)[2]


def test_eval_scores_the_replies_that_generate_gives(llama, command, tmp_path):
    model = meshwright.load(llama, cpu_devices=1)
    prompts = ["the keeper", "gulls circled over", "grey"]
    replies = [model.generate(each, temperature=0, max_tokens=5).text for each in prompts]
    records = [{"prompt": each, "completion": reply} for each, reply in zip(prompts, [*replies[:2], "no"], strict=True)]
    result = meshwright.evaluate(
        llama, records, reward=["exact_match", lambda completions: [2] * 3], max_tokens=5, cpu_devices=1
    )
    assert [each["reply"] for each in result.replies] == replies
    assert result.rewards == pytest.approx({"exact_match": 2 / 3, "lambda": 2}) and result.examples == 3
    tiny.write_jsonl(tmp_path / "data.jsonl", records)
    status, out, _ = command("eval MODEL data.jsonl --reward exact_match,f1 --max-tokens 5 --cpu-devices 1")
    assert status == 0 and "exact_match  0.6667" in out and out.startswith("data.jsonl, line 3: a reward of 0")
