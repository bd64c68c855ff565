"""The task that docs/extending.md walks through: one file, and one line of the registry."""

import os
import subprocess
import sys

import numpy as np
import pytest

import meshwright
from examples import dpo
from meshwright.launch.process import free_port, host_flags
from tests.support import tiny
from tests.support.references import require, torch_model

PAIRS = [
    {"prompt": "the keeper", "chosen": " lit the lamp", "rejected": " slept"},
    {"prompt": "a ship came in", "chosen": " at dawn", "rejected": " and the fog stayed all day"},
    {"prompt": "the sea", "chosen": " was calm", "rejected": " was"},
]


def tune(llama, folder, **options):
    data = tiny.write_jsonl(folder / "pairs.jsonl", PAIRS)
    return tiny.finetune(llama, data, folder / "run", {"method": "dpo"}, batch_size=3, lr=2e-3, **options).run


@pytest.mark.slow
def test_with_lora_on_two_hosts_it_trains_as_on_one(llama, tmp_path):
    alone = tiny.metrics(tune(llama, tmp_path, lora=4))
    assert alone[0] == pytest.approx(np.log(2), abs=1e-6) and alone[3] < alone[0] - 0.01

    line = f"finetune {llama} pairs.jsonl --out two --steps 4 --batch-size 3 --seq-len 32 --lr 2e-3 --lora 4"
    line += " --platform cpu --mesh fsdp=2 --set method=dpo --set data.validation_fraction=0 --join-timeout 200"
    coordinator = f"127.0.0.1:{free_port()}"
    hosts = [
        subprocess.Popen(
            [sys.executable, dpo.__file__, *line.split(), *host_flags(coordinator, 2, index)], cwd=tmp_path
        )
        for index in range(2)
    ]
    try:
        assert [host.wait(400) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    np.testing.assert_allclose(tiny.metrics(tmp_path / "two"), alone, atol=1e-5)
    assert (meshwright.export(tmp_path / "two", tmp_path / "peft", format="peft") / "adapter_config.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 4])
def test_the_loss_is_trls(llama, tmp_path, record_property, lora):
    sys.path.extend(filter(None, [os.environ.get("MESHWRIGHT_TEST_TRL")]))
    trl = pytest.importorskip(
        "trl", reason="needs MESHWRIGHT_TEST_TRL, from: pip install --no-deps --target FOLDER trl"
    )
    run = tune(llama, tmp_path, lora=lora, checkpoint_every=3)
    losses = tiny.metrics(run)
    assert losses[0] == pytest.approx(np.log(2), abs=1e-6) and losses[3] < losses[0] - 0.01
    trainer = trl.DPOTrainer(
        torch_model(meshwright.export(run / "checkpoints/3", tmp_path / "policy")),
        torch_model(llama),
        trl.DPOConfig(
            tmp_path / "trl", beta=dpo.BETA, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False
        ),
        train_dataset=require("datasets").Dataset.from_list(PAIRS),
        processing_class=require("transformers").AutoTokenizer.from_pretrained(llama),
    )
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset))).item()
    record_property("error", abs(losses[3] - theirs))
    assert losses[3] == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        ("Prompt;Chosen;Rejected;Score\nthe sea; was calm; rang;3\n", 0, "the sea⟦ was calm⟧, not ⟦ rang⟧"),
        ("Prompt;Chosen;Rejected;Score\nthe sea; was calm; rang;3\n", 0, "Score"),
        ("prompt,chosen,rejected\na,b,c\nthe sea,,rang\n", 2, "line 3: the record has no 'chosen'"),
        ("prompt,chosen\na,b\n", 2, "no 'rejected'"),
    ],
)
def test_pairs_are_read_as_users_write_them(command, tmp_path, content, status, message):
    (tmp_path / "pairs.csv").write_text(content)
    result = command("finetune MODEL pairs.csv --set method=dpo --show-batch")
    assert result[0] == status and message in result[1] + result[2]
