"""The recipe that docs/recipes.md walks through."""

import os
import sys

import numpy as np
import pytest

import meshwright
from examples import dpo
from tests.support import tiny
from tests.support.references import require, torch_model

PAIRS = [
    {"prompt": "the keeper", "chosen": " lit the lamp", "rejected": " slept"},
    {"prompt": "a ship came in", "chosen": " at dawn", "rejected": " and the fog stayed all day"},
    {"prompt": "the sea", "chosen": " was calm", "rejected": " was"},
]


@pytest.mark.slow
def test_the_loss_is_trls(llama, tmp_path, record_property):
    sys.path.extend(filter(None, [os.environ.get("MESHWRIGHT_TEST_TRL")]))
    trl = pytest.importorskip(
        "trl", reason="needs MESHWRIGHT_TEST_TRL, from: pip install --no-deps --target FOLDER trl"
    )
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    settings = ["steps=4", "optimizer.lr=2e-3", "data.seq_len=32", "checkpoint_every=3", "data.validation_fraction=0"]
    run = dpo.tune(str(llama), str(data), str(tmp_path / "run"), *settings, cpu_devices=1).run
    losses = tiny.metrics(run)
    assert losses[0] == pytest.approx(np.log(2), abs=1e-6) and losses[3] < 0.6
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
