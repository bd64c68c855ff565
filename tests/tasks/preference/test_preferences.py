import csv
import json

import jax
import numpy as np
import pytest

from meshwright.config.load import finetune_config
from meshwright.training.planner import Planner
from tests.support import references, steps, tiny
from tests.support.engines import uncached_logprobs
from tests.support.post_training import PAIRS, long_pairs
from tests.support.setups import prepared

USER = {"role": "user", "content": "the bell"}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("it rang", "it came"))
ASKED = "<s><turn>user\nthe bell<done>\n<turn>assistant\n"
AS_CHAT = ASKED, "it rang<done>", "it came<done>"


def shown(command, tmp_path, records, more="", name="data.jsonl"):
    if records is not None:
        tiny.write_jsonl(tmp_path / name, records)
    status, out, _ = command(f"finetune MODEL {name} --show-batch --json --batch-size 1 {more}")
    batch = json.loads(out)
    if status:
        return " ".join(batch["error"].values())
    first = batch["prompts"][0]
    return (first["prompt"], *(reply["text"] for reply in first["replies"])), " ".join(batch["notes"])


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "the bell", "chosen": " rang", "rejected": " came"}, ("<s>the bell", " rang</s>", " came</s>")),
        ({"chosen": "the bell rang", "rejected": "the bell ran"}, ("<s>the bell", " rang</s>", " ran</s>")),
        ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, AS_CHAT),
        ({"chosen": [USER, GOOD], "rejected": [USER, BAD]}, AS_CHAT),
        ({"prompt": "the bell", "chosen": [USER, GOOD], "rejected": [USER, BAD], "score_chosen": 8}, AS_CHAT),
        ({"Question": "the bell", "Chosen": "it rang", "Rejected": "it came", "system": ""}, AS_CHAT),
        ({"prompt": [USER], "chosen": "it rang", "rejected": BAD}, AS_CHAT),
    ],
)
def test_pairs_choose_dpo_in_every_shape(command, tmp_path, record, expected):
    texts, notes = shown(command, tmp_path, [record])
    assert texts == expected
    assert ("score_chosen" in notes) == ("score_chosen" in record)


def test_only_the_last_reply_of_two_whole_chats_is_compared(command, tmp_path):
    texts, _ = shown(command, tmp_path, [{"chosen": [USER, BAD, USER, GOOD], "rejected": [USER, BAD, USER, BAD]}])
    assert texts == (f"{ASKED}it came<done>\n{ASKED[3:]}", *AS_CHAT[1:])


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "the bell", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]},
        {"conversations": [{"from": "human", "value": "the bell"}], "chosen": GOOD, "rejected": BAD},
    ],
)
def test_records_that_supervised_training_reads_need_the_method_named(command, tmp_path, record):
    assert shown(command, tmp_path, [record], "--method dpo")[0] == AS_CHAT
    _, out, log = command("finetune MODEL data.jsonl --show-batch")
    assert "--method dpo trains on those" in out + log


@pytest.mark.parametrize("label", [False, 0, "No"])
def test_supervised_training_says_that_labels_may_be_for_kto(command, tmp_path, label):
    tiny.write_jsonl(
        tmp_path / "data.jsonl", [{"prompt": "a", "completion": "b", "label": each} for each in (1, label)]
    )
    assert "--method dpo" in command("finetune MODEL data.jsonl --show-batch")[1]


def test_a_spreadsheet_with_its_own_columns_and_messages_in_cells(command, tmp_path):
    with (tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Ask", "Good", "Bad"], [], ["the bell", json.dumps([GOOD]), json.dumps([BAD])]]
        )
    more = "--set data.columns.prompt=ask --set data.columns.chosen=good --set data.columns.rejected=bad"
    assert shown(command, tmp_path, None, more, "data.csv")[0] == AS_CHAT


def test_what_is_left_out_or_cut_is_counted(command, tmp_path):
    pair = PAIRS[0]
    others = [pair | {"rejected": pair["chosen"]}, pair | {"chosen": ""}, pair | {"prompt": tiny.prose(90)}]
    _, notes = shown(command, tmp_path, [pair, *others, pair | {"chosen": tiny.prose(90)}], "--seq-len 32")
    for fate in ("the same, as far as they fit: line 2", "or label: line 3", "(raise --seq-len): line 4", "line 5"):
        assert fate in notes


@pytest.mark.parametrize(
    ("record", "more", "message"),
    [
        ({"prompt": "a", "completion": "b", "label": "maybe"}, "--method dpo", "line 1: the label is 'maybe'"),
        (
            {"prompt": "a", "completion": "b", "label": 1},
            "--method dpo --set preference.loss=ipo",
            "preference.loss=kto",
        ),
        ({"prompt": "a", "completion": "b"}, "--method dpo", "there is no preference among"),
        ({"chosen": "a b", "rejected": "c d"}, "", "do not begin alike"),
        ({"chosen": "a b", "rejected": "a c"}, "--set data.chat=true", "cannot be cut into the turns"),
        (PAIRS[0], "--method sft", "Use --method dpo"),
        (PAIRS[0], "--method kto", "--method dpo --set preference.loss=kto"),
        (PAIRS[0], "--method dpo --set grpo.kl=0.1", "grpo.kl, which the method dpo does not use"),
        (PAIRS[0], "--set preference.margin=1", "preference.margin"),
    ],
)
def test_refusals(command, tmp_path, record, more, message):
    assert message in shown(command, tmp_path, [record], more)


def test_both_replies_to_a_prompt_are_held_out_together(llama, tmp_path):
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", long_pairs(20))
    settings = {"method": "dpo", "preference.loss": "kto", "data.validation_fraction": 0.25}
    records = prepared(finetune_config(llama, [str(data)], {}, settings)).batches._records
    training, held_out = ({each.place for each in part} for part in (records.training, records.held_out))
    assert (len(training), len(held_out), len(records.held_out)) == (15, 5, 10) and training.isdisjoint(held_out)


@pytest.mark.parametrize("family", ["gemma2", "deepseek", "lfm2"])
def test_replies_that_share_a_row_get_the_log_probabilities_of_separate_texts(family, tmp_path):
    """With windows, latent attention, and recurrent layers, which share no prompt."""
    model = references.small_model(tmp_path / "model", family)
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    setup = prepared(finetune_config(model, [str(data)], {"batch_size": 4}, {"method": "dpo"}))
    task = setup.task
    planner = Planner(task, steps.cpus(1))
    execution = planner.program(planner.candidates[0]).execution
    batch = setup.batches.training(np.arange(1))
    weights = task.load({**task.trained, **task.buffers}, execution.mesh, np.float32)
    found = jax.jit(lambda weights, batch: task.by_reply(task.policy_logprobs(weights, batch, None, execution), batch))(
        weights, batch
    )
    expected = []
    for words in (each for example in setup.batches._records.training for each in example.sequences):
        ids = (words & 0xFFFF).tolist()
        logprobs = uncached_logprobs(model, ids)
        expected.append(sum(logprobs[at - 1, ids[at]] for at in np.flatnonzero(words >> 30)))
    np.testing.assert_allclose(np.sort(found[0, :8]), np.sort(expected), rtol=1e-5)


@pytest.mark.parametrize("options", [{"lora": 4}, {"lora": 4, "quantize": "int4", "settings": {"lora.train": "head"}}])
def test_under_lora_the_reference_is_the_base(llama, tmp_path, options):
    settings = {
        "data.validation_path": str(tiny.write_jsonl(tmp_path / "held.jsonl", PAIRS)),
        **options.get("settings", {}),
    }
    result = tiny.finetune(llama, PAIRS, tmp_path / "run", **(options | {"settings": settings}), steps=6, lr=1e-2)
    assert result.held_out_before == pytest.approx({"loss": np.log(2), "accuracy": 0.5, "margin": 0})
    assert result.held_out["accuracy"] == 1 and result.validation_loss < 0.6
