"""Each loss and its gradient, from our compiled step and from TRL's trainer, on the same batch."""

import numpy as np
import pytest

from meshwright.config.load import finetune_config
from meshwright.data.text.packing import unpack
from meshwright.rewards.functions import SampledReply
from meshwright.tasks.reinforce.advantages import advantages_of
from tests.support import tiny
from tests.support.post_training import (
    GRPO,
    PROMPTS,
    import_trl,
    largest_error,
    long_pairs,
    loss_and_gradients,
    save_moved,
    trl_options,
)
from tests.support.references import require, torch_model
from tests.support.setups import prepared

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    return save_moved(tmp_path_factory.mktemp("moved"), tiny.LLAMA)


def set_up(model, records, folder, settings):
    data = tiny.write_jsonl(folder / "data.jsonl", records)
    fixed = {"data.validation_fraction": 0, "compute.micro_batch_size": 1}
    return prepared(finetune_config(model, [str(data)], {}, fixed | settings))


def trainer_inputs(folder, records):
    tokenizer = require("transformers").AutoTokenizer.from_pretrained(folder)
    return {"train_dataset": require("datasets").Dataset.from_list(records), "processing_class": tokenizer}


def check(ours, their_loss, their_model, folder, record_property):
    terms, gradients, _ = ours
    their_loss.backward()
    errors = (
        abs(terms["loss"] - their_loss.item()) / max(1, abs(their_loss.item())),
        largest_error(gradients, their_model, folder),
    )
    record_property("errors", list(map(float, errors)))
    assert max(errors) < 1e-5


def spaced(records):
    """TRL tokenises a prompt with its reply, so none of these may share a token between the two."""
    return [
        {key: text.strip() if key == "prompt" else " " + text.strip() for key, text in each.items()} for each in records
    ]


@pytest.mark.parametrize("loss", ["sigmoid", "ipo"])
def test_dpo_and_ipo(llama, moved, tmp_path, record_property, loss):
    trl = import_trl()
    records = spaced(long_pairs(6))
    setup = set_up(llama, records, tmp_path, {"method": "dpo", "preference.loss": loss, "batch_size": 6})
    ours = loss_and_gradients(setup.task, setup.batches.training, moved)
    assert 1 < ours[0]["packed_rows"] < 6
    config = trl.DPOConfig(**trl_options(tmp_path, loss_type=[loss]))
    trainer = trl.DPOTrainer(torch_model(moved), torch_model(llama), config, **trainer_inputs(llama, records))
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    check(ours, theirs, trainer.model, moved, record_property)


def test_simpo(llama, moved, tmp_path, record_property):
    """TRL's CPO trainer ends replies in its own way, so it is handed our tokens."""
    import_trl()
    cpo = pytest.importorskip("trl.experimental.cpo")
    torch = require("torch")
    records = spaced(long_pairs(6))
    setup = set_up(llama, records, tmp_path, {"method": "dpo", "preference.loss": "simpo", "batch_size": 6})
    ours = loss_and_gradients(setup.task, setup.batches.training, moved)
    config = cpo.CPOConfig(**trl_options(tmp_path, loss_type="simpo", cpo_alpha=0, beta=2.0, simpo_gamma=0.5))
    trainer = cpo.CPOTrainer(torch_model(moved), config, **trainer_inputs(llama, records))
    batch = {}
    for side, name in enumerate(("chosen", "rejected")):
        words = np.zeros((6, 130), np.uint32)
        for row, example in zip(words, setup.batches._records.training, strict=True):
            row[1 : 1 + len(example.sequences[side])] = example.sequences[side]
        arrays = {key: torch.tensor(each).long() for key, each in unpack(words).items()}
        batch[f"{name}_input_ids"] = arrays["targets"]
        batch[f"{name}_attention_mask"] = torch.ones_like(arrays["targets"])
        batch[f"{name}_labels"] = arrays["targets"].masked_fill(arrays["mask"] == 0, -100)
    theirs, _ = trainer.get_batch_loss_metrics(trainer.model, batch)
    check(ours, theirs, trainer.model, moved, record_property)


@pytest.mark.parametrize("swapped", [False, True])
def test_kto(llama, moved, tmp_path, record_property, swapped):
    """With the two models swapped, the baseline changes its sign, and on one side is held at zero."""
    trl = import_trl()
    policy, reference = (llama, moved) if swapped else (moved, llama)
    records = [
        {"prompt": each["prompt"], "completion": each["chosen"], "label": bool(number % 3)}
        for number, each in enumerate(spaced(long_pairs(6)))
    ]
    settings = {"method": "dpo", "batch_size": 6, "preference.undesirable_weight": 1.5}
    setup = set_up(reference, records, tmp_path, settings)
    ours = loss_and_gradients(setup.task, setup.batches.training, policy)
    assert (ours[0]["kl"] > 0) != swapped
    in_order = [records[int(each.place.rpartition(" ")[2]) - 1] for each in setup.batches._records.at(range(6))]
    config = trl.KTOConfig(**trl_options(tmp_path, per_device_train_batch_size=6, undesirable_weight=1.5))
    inputs = trainer_inputs(llama, in_order)
    inputs["eval_dataset"] = inputs["train_dataset"]  # It shuffles the other, before it mismatches the replies.
    trainer = trl.KTOTrainer(torch_model(policy), torch_model(reference), config, **inputs)
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.eval_dataset)))
    check(ours, theirs, trainer.model, policy, record_property)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"loss": "dapo", "clip": 0.05, "clip_high": 0.08}, {"epsilon": 0.05, "epsilon_high": 0.08}),
        ({"loss": "grpo", "kl": 0.3, "temperature": 0.7}, {"loss_type": "grpo", "beta": 0.3, "temperature": 0.7}),
        (
            {"loss": "dr_grpo", "clip": 0.05, "scale_rewards": "none"},
            {"loss_type": "dr_grpo", "epsilon": 0.05, "scale_rewards": "none"},
        ),
        (
            {"loss": "gspo", "clip": 0.01, "scale_rewards": "batch"},
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.01, "scale_rewards": "batch"},
        ),
    ],
    ids=["dapo", "grpo", "dr_grpo", "gspo"],
)
def test_grpo(moved, tmp_path, record_property, ours, theirs):
    """TRL samples from the first model, and scores. Both then take a second step on those replies, from another."""
    trl = import_trl()
    torch = require("torch")
    llama = tiny.save_model(tmp_path / "llama", tiny.LLAMA | {"architectures": ["LlamaForCausalLM"]})
    rewards = [0.1, 0.9, 0.4, 0.4, 1.0, 1.0, 1.0, 1.0, 0.0, 2.0, 0.5, 0.3]
    options = {
        "num_generations": 4,
        "max_completion_length": 40,
        "per_device_train_batch_size": 12,
        "num_iterations": 2,
    }
    options["generation_kwargs"] = {"sequence_bias": [[[tiny.EOS], 2.5]]}  # So that replies differ in length.
    config = trl.GRPOConfig(**trl_options(tmp_path, **options, **theirs))
    trainer = trl.GRPOTrainer(torch_model(llama), lambda **_: rewards, config, **trainer_inputs(llama, PROMPTS))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    torch.manual_seed(0)
    batch = trainer._generate_and_score_completions([PROMPTS[index // 4 + 2] for index in range(12)])
    trainer.model.load_state_dict(torch_model(moved).state_dict())
    their_loss = trainer._compute_loss(trainer.model, batch)

    settings = {f"grpo.{key}": value for key, value in ours.items()} | {"grpo.iterations": 2, "reward.max_tokens": 40}
    setup = set_up(
        llama, PROMPTS, tmp_path, GRPO | settings | {"method": "grpo", "reward.functions": "json", "batch_size": 12}
    )
    advantages = advantages_of(np.reshape(rewards, (3, 4)), setup.task.config.grpo)
    np.testing.assert_allclose(advantages.ravel(), batch["advantages"], atol=1e-6)
    question = setup.rollouts._records.training[0]
    prompts, completions = (
        [ids[mask > 0].tolist() for ids, mask in zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True)]
        for part in ("prompt", "completion")
    )
    assert len(set(map(len, completions))) > 3
    replies = [
        SampledReply(question._replace(ids=prompt), "", ids, False)
        for prompt, ids in zip(prompts, completions, strict=True)
    ]
    rows = setup.rollouts.packed(replies, advantages)

    def step(policy, rows, buffers=None):
        return loss_and_gradients(
            setup.task, lambda at: {name: each[at] for name, each in rows.items()}, policy, buffers
        )

    _, _, buffers = step(llama, rows)
    second = step(moved, rows | {"is_fresh": np.zeros(12, bool)}, buffers)
    assert 0 < second[0]["clipped"] < 1
    check(second, their_loss, trainer.model, moved, record_property)


@pytest.mark.parametrize(("beta", "temperature"), [(0, 1), (0.3, 2), (1, 0.8)])
def test_distillation(llama, story, tmp_path, record_property, beta, temperature):
    import_trl()
    gkd = pytest.importorskip("trl.experimental.gkd")
    torch = require("torch")
    teacher = tiny.save_model(tmp_path / "teacher", tiny.LLAMA | {"hidden_size": 60, "vocab_size": 400})
    settings = {
        "method": "distill",
        "distill.teacher": teacher,
        "distill.beta": beta,
        "distill.temperature": temperature,
    }
    records = [{"text": tiny.prose(80, seed)} for seed in range(3)]
    setup = set_up(llama, records, tmp_path, settings | {"batch_size": 3, "data.seq_len": 64})
    batch = setup.batches.training(np.arange(3))
    ours = loss_and_gradients(setup.task, setup.batches.training, llama)
    student = torch_model(llama)
    inputs = {
        "input_ids": torch.tensor(batch["tokens"]).long(),
        "position_ids": torch.tensor(batch["positions"]).long(),
    }
    taught = torch_model(teacher)(**inputs, use_cache=False).logits[..., : tiny.VOCAB_SIZE].detach()
    labels = torch.tensor(np.where(batch["mask"], batch["targets"], -100))
    logits = student(**inputs, use_cache=False).logits
    theirs = gkd.GKDTrainer.generalized_jsd_loss(logits, taught, labels, beta, temperature)
    check(ours, theirs, student, llama, record_property)
