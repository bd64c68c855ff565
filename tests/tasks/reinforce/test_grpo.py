import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright.config.post_training import GrpoConfig
from meshwright.engine.live import LiveModel
from meshwright.errors import MeshwrightError
from meshwright.tasks.reinforce.advantages import advantages_of
from tests.support import tiny
from tests.support.engines import uncached_logprobs
from tests.support.post_training import GRPO, PROMPTS, vowels


def train(model, out, reward=vowels, settings=None, **options):
    options = {"method": "grpo", "reward": reward, "batch_size": 16, "lora": 4, "lr": 2e-2, **options}
    return tiny.finetune(model, PROMPTS, out, GRPO | (settings or {}), **options)


def test_the_reward_rises_and_the_report_shows_it(llama, tmp_path):
    def spaces(completions):
        return [each.count(" ") for each in completions]

    settings = {"data.validation_fraction": 0.25, "samples.max_tokens": 1}
    result = train(llama, tmp_path, spaces, settings, steps=30, lora=0)
    rewards = tiny.metrics(result.run, "reward")
    assert np.mean(rewards[-5:]) > 2 * np.mean(rewards[:5])
    assert result.best_by == "reward" and result.best_value == max(
        filter(None, tiny.metrics(tmp_path, "validation_reward"))
    )
    page = (tmp_path / "report.html").read_text()
    assert all(each in page for each in ("Held-out reward", "Tokens in a reply", "After training"))


def test_replies_come_from_the_weights_as_they_are(llama, tmp_path, monkeypatch):
    """The engine's log-probabilities at the third step are those of the second step's checkpoint."""
    calls = []
    complete = LiveModel.complete

    def recording(self, requests, *others):
        calls.append((requests, complete(self, requests, *others)))
        return calls[-1][1]

    monkeypatch.setattr(LiveModel, "complete", recording)
    long = [each | {"prompt": tiny.prose(30, each["size"])} for each in PROMPTS]
    options = {"method": "grpo", "reward": vowels, "batch_size": 16, "lora": 4, "lr": 2e-2, "seq_len": 100}
    tiny.finetune(llama, long, tmp_path, GRPO, steps=3, checkpoint_every=2, **options)
    requests, deltas = calls[2]
    assert sum(each.num_reused > 0 for each in deltas) > 8  # A group's first computes its prompt for the others.
    ids = [*requests[0].prompt, *(token.id for token in deltas[0].tokens)]

    def error(model):
        expected = uncached_logprobs(model, ids)[np.arange(len(ids) - 1), ids[1:]][len(requests[0].prompt) - 1 :]
        return np.abs(expected - [token.logprob for token in deltas[0].tokens]).max()

    assert error(tmp_path / "checkpoints/2") < 1e-4 < 1e-2 < error(llama)


def test_a_reward_that_fails_keeps_the_checkpoint_and_the_run_goes_on_once_it_is_mended(llama, tmp_path):
    is_broken = True

    def vowels_or_nan(completions, size, trainer_state):
        failing = is_broken and trainer_state.global_step == 2
        return [*vowels(completions, size)[:-1], float("nan") if failing else 0]

    with pytest.raises(MeshwrightError, match=r"gave nan for The data, line \d+, whose reply(.|\n)*step 2 is kept"):
        train(llama, tmp_path / "broken", vowels_or_nan)
    assert (tmp_path / "broken/checkpoints/2").exists() and "gave nan" in (tmp_path / "broken/report.html").read_text()
    is_broken = False
    runs = [train(llama, tmp_path / name, vowels_or_nan).run for name in ("broken", "whole")]
    assert tiny.metrics(runs[0], "grad_norm") == tiny.metrics(runs[1], "grad_norm")


def test_a_validation_that_failed_is_made_up_and_another_reward_is_refused(llama, tmp_path):
    failing_step = 2

    def flaky(completions, trainer_state):
        return [1 / (trainer_state.global_step - failing_step)] * len(completions)

    settings = {"data.validation_fraction": 0.25}
    with pytest.raises(MeshwrightError, match="ZeroDivisionError"):
        train(llama, tmp_path, [flaky, "pattern:$^a"], settings, steps=2)
    failing_step = 0
    assert train(llama, tmp_path, [flaky, "pattern:$^a"], settings, steps=2).best_value == 0.5
    assert tiny.metrics(tmp_path, "step") == [1, 2]
    with pytest.raises(MeshwrightError, match="the reward has changed"):
        train(llama, tmp_path, [flaky, "pattern:b"], settings, steps=3)


def test_a_run_without_any_signal_changes_nothing_and_says_so(llama, tmp_path, capsys):
    run = train(llama, tmp_path, lambda completions: [0.1] * len(completions), steps=5).run
    assert "nothing to learn" in capsys.readouterr().err and "little to learn" in (run / "report.html").read_text()
    record = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert (record["grad_norm"], record["packed_rows"], record["groups_without_signal"]) == (0, 0, 1)


@given(
    st.lists(st.lists(st.sampled_from([0.1, 0.7, -3.0, np.nan]), min_size=3, max_size=3), min_size=1, max_size=4),
    st.sampled_from(["group", "batch", "none"]),
)
def test_a_groups_advantages_sum_to_zero_and_follow_its_rewards(rewards, scaling):
    rewards = np.array(rewards)
    advantages = advantages_of(rewards, GrpoConfig(scale_rewards=scaling))
    np.testing.assert_allclose(advantages.sum(1), 0, atol=1e-9)
    assert not advantages[np.isnan(rewards)].any()
    assert (advantages[:, :, None] > advantages[:, None])[rewards[:, :, None] > rewards[:, None]].all()


def test_plan_takes_a_run_as_the_start_of_another_method(llama, story, command, tmp_path):
    run = tiny.finetune(llama, story, tmp_path / "run", {"z_loss": 1e-4}, steps=1).run
    assert json.loads(command("plan run --method dpo --on gpu-24gb --json")[1])["model"] == run.name


def test_plan_counts_the_cache(command):
    def generating(settings):
        line = f"plan MODEL --method grpo --on gpu-24gb --seq-len 128 --json reward.max_tokens=8 {settings}"
        return json.loads(command(line)[1])["parts"]["generating"]

    per_token = 2 * 2 * 3 * 8 * 2  # Layers, keys and values, heads, their size, and bytes.
    assert generating("batch_size=16") == 16 * (128 + 32) * per_token == generating("batch_size=32") / 2


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--method grpo", "GRPO needs a reward"),
        ("--reward json", "need --method grpo"),
        ("--reward json --set grpo.kl=0.1", "Add --method grpo"),
        ("--method grpo --reward json --batch-size 12", "no whole number of groups of 8"),
        ("--method grpo --reward json --set reward.max_tokens=128", "leaves no room for a prompt"),
        ("--method grpo --reward json --checkpoint-every 3 --set grpo.iterations=2", "multiple of grpo.iterations"),
        ("--method grpo --reward number", "an answer with a number"),
    ],
)
def test_refusals(command, tmp_path, more, message):
    tiny.write_jsonl(tmp_path / "prompts.jsonl", PROMPTS)
    status, _, log = command(f"finetune MODEL prompts.jsonl --out run --set reward.max_tokens=8 {more}")
    assert status == 2 and message in log and not (tmp_path / "run").exists()
