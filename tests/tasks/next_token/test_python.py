"""What only a Python caller has: data in memory, a loss of their own, and a notebook."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import meshwright
from meshwright.data.in_memory import as_paths
from meshwright.errors import InputError
from tests.support import tiny
from tests.support.references import require

RECORDS = [{"messages": tiny.chat(tiny.prose(3, n), tiny.prose(4, 100 + n)), "n": n} for n in range(40)]


def test_records_in_memory_train_as_their_file_does(llama, tmp_path):
    frame = require("pandas").DataFrame(RECORDS)
    dataset = require("datasets").Dataset.from_list(RECORDS)
    forms = [frame, dataset, dataset.to_pandas(), dataset.with_format("numpy"), iter(RECORDS)]
    assert [as_paths(each) for each in forms] == [as_paths(RECORDS)] * len(forms)
    assert as_paths({1: "a", 2: Path("b")}.values()) == as_paths(np.array(["a", "b"])) == ["a", "b"]
    file = tiny.write_jsonl(tmp_path / "data.jsonl", RECORDS)
    from_file, given = (tiny.finetune(llama, data, tmp_path / name) for name, data in (("a", file), ("b", frame)))
    assert tiny.metrics(from_file.run) == tiny.metrics(given.run)
    assert given.chat and given.notes == ["The data: did not use the field 'n' of 40 records."]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": [], "test": []}, "a mapping, of 'train', 'test'"),
        ([{"text": "a"}, {"text": b"a"}], "record 2 cannot be read"),
        ([{"text": "a"}, {"body": "a"}], "The data, line 2: there is nothing to train on"),
        (7, "The data is of the type int"),
    ],
)
def test_data_that_cannot_be_used(llama, tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        tiny.finetune(llama, data, tmp_path)


def test_a_keyword_of_trls_gets_the_name_of_ours(llama, tmp_path):
    with pytest.raises(TypeError, match=r"'num_train_epochs'.*Ours is epochs"):
        meshwright.finetune(llama, RECORDS, out=tmp_path, num_train_epochs=1)


def test_a_loss_of_ones_own_is_averaged_over_the_steps_targets(llama, tmp_path):
    def doubled(tokens):
        return {"loss": -2 * tokens.logprobs, "late": tokens.positions >= 0}

    usual = tiny.finetune(llama, RECORDS, tmp_path / "usual", steps=1).run
    own = tiny.finetune(llama, RECORDS, tmp_path / "own", {"compute.micro_batch_size": 1}, steps=1, loss=doubled).run
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(tiny.metrics(own, key), 2 * np.array(tiny.metrics(usual, key)), rtol=1e-5)
    assert tiny.metrics(own, "loss/late") == pytest.approx([1]) and "Loss: late" in (own / "report.html").read_text()
    with pytest.raises(InputError, match="doubled was given from Python"):
        meshwright.train(own / "config.json", out=tmp_path / "again", cpu_devices=1)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda tokens: jnp.mean(tokens.logprobs), "a value for each token"),
        (lambda tokens: np.exp(tokens.logprobs), "jax.numpy"),
    ],
)
def test_a_faulty_loss_is_refused_before_training(llama, tmp_path, loss, message):
    with pytest.raises(InputError, match=message):
        tiny.finetune(llama, RECORDS, tmp_path / "run", loss=loss)
    assert not (tmp_path / "run").exists()


def test_validation_scores_replies_to_the_held_out_records_alone(llama, tmp_path):
    asked = []

    def number(n, answer, **_):
        asked.append(n)
        assert answer == [RECORDS[each]["messages"][1]["content"] for each in n]
        return n

    settings = {"data.validation_fraction": 0.2, "reward.max_tokens": 3, "samples.max_tokens": 1}
    result = tiny.finetune(llama, RECORDS, tmp_path, settings, reward=[number, "f1"], seq_len=64)
    assert asked[0] == asked[1] and 5 < len(asked[0]) < 15
    assert result.held_out["reward/number"] == np.mean(asked[0]) and result.best_by == "reward"
    assert result.samples[0]["expected"] == RECORDS[asked[0][0]]["messages"][1]["content"]
    assert "Expected" in (tmp_path / "report.html").read_text()


def test_after_chats_the_hint_is_a_chat(command, tmp_path):
    tiny.write_jsonl(tmp_path / "chats.jsonl", RECORDS)
    _, out, _ = command("finetune MODEL chats.jsonl --out run --steps 1 --cpu-devices 1 --set samples.max_tokens=2")
    hint = out.partition("Try it: meshwright ")[2]
    assert "--chat" in hint and "\nExpected\n" in out
    assert command(f"{hint} --max-tokens 1 --cpu-devices 1")[0] == 0


@pytest.mark.slow
def test_a_notebook_shows_one_bar_and_no_red(llama, story, tmp_path):
    nbformat = require("nbformat")
    cell = nbformat.v4.new_code_cell(
        f"import meshwright\nmeshwright.finetune({str(llama)!r}, {str(story)!r}, out={str(tmp_path / 'run')!r}, "
        "steps=30, seq_len=32, settings={'samples.max_tokens': 0});"
    )
    require("nbclient").NotebookClient(nbformat.v4.new_notebook(cells=[cell]), ip="127.0.0.1").execute()
    bars = [each.data["text/html"] for each in cell.outputs if "data" in each and each.data["text/html"]]
    assert len(bars) == 1 and '<progress value="30" max="30">' in bars[0]
    assert {each.name for each in cell.outputs if "name" in each} == {"stdout"}
