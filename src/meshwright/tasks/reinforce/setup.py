"""Prepares a run on rewards."""

import functools

from meshwright.config.language import LanguageConfig
from meshwright.config.load import revised
from meshwright.data.text.questions import Question
from meshwright.data.text.records import Records
from meshwright.data.text.sources import TextSource
from meshwright.engine.live import LiveModel
from meshwright.errors import InputError
from meshwright.io.terminal import counted
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.loader import ModelLoader
from meshwright.rewards.scoring import Rewards
from meshwright.tasks.next_token.choices import open_decoder, planned_decoder, with_model_choices
from meshwright.tasks.next_token.judge import RewardJudge, first_openings
from meshwright.tasks.next_token.samples import sample_texts
from meshwright.tasks.reinforce.rollouts import GroupRollouts
from meshwright.tasks.reinforce.task import Reinforcement
from meshwright.training.batches import NOTHING_HELD_OUT
from meshwright.training.setup import RunSetup, pinned, schedule_text, scheduled

_DEFAULT_GROUPS = 4
_MOST_HELD_OUT = 256
_DEFAULT_PROMPT_TOKENS = 1024


def _with_choices(config: LanguageConfig, model: DecoderModel, scan: bool) -> LanguageConfig:
    config = with_model_choices(Reinforcement.unbalanced(config, model), model.config, scan)
    max_tokens = config.reward.max_tokens
    group_size = config.grpo.group_size
    seq_len = config.data.seq_len or min(_DEFAULT_PROMPT_TOKENS + max_tokens, model.config.max_positions)
    batch_size = config.batch_size or _DEFAULT_GROUPS * group_size
    if seq_len <= max_tokens:
        problem = f"A reply may have {max_tokens:,} tokens, which leaves no room for a prompt among {seq_len:,}."
        raise InputError(problem, "Lower reward.max_tokens, or raise --seq-len.")
    if batch_size % group_size:
        problem = f"A batch of {batch_size:,} replies is no whole number of groups of {group_size:,}."
        raise InputError(problem, "Make --batch-size a multiple of grpo.group_size.")
    for key in ("checkpoint_every", "keep_every", "validate_every"):
        if (getattr(config, key) or 0) % config.grpo.iterations:
            problem = f"{key} would fall between the {config.grpo.iterations} steps on one batch of replies."
            raise InputError(problem, "Make it a multiple of grpo.iterations.")
    return revised(config, {"data.seq_len": seq_len, "batch_size": batch_size})


def abstract(config: LanguageConfig, loader: ModelLoader) -> Reinforcement:
    """With prompts as long as they may be."""
    model = planned_decoder(config, loader)
    config = _with_choices(config, model, scan=True)
    return Reinforcement(model, config, (config.data.seq_len or 0) - config.reward.max_tokens)


def prepare(config: LanguageConfig, loader: ModelLoader, scan: bool) -> RunSetup:
    name = config.model.path
    rewards = Rewards(config.reward)
    model = open_decoder(config, loader)
    config = _with_choices(config, model, scan)
    notes = list(model.notes)
    records = _read(config, model, rewards, notes)
    held_out = records.held_out[: config.reward.validation_limit]
    config = _scheduled(pinned(config, model, records.sources, records.validation_sources), len(records.training))
    task = Reinforcement(model, config, max(len(each.ids) for each in (*records.training, *held_out)))
    assert task.workload
    live = LiveModel(task.blueprint, model.tokenizer, task.workload)
    rollouts = GroupRollouts(task, records, rewards, live)

    settings = config.grpo
    kl = f"a KL term of {settings.kl:g}" if settings.kl else "no KL term"
    facts = task.facts(name) | {
        "Method": f"GRPO with the {settings.loss} loss and {kl}; groups of {settings.group_size} replies, "
        f"of up to {config.reward.max_tokens:,} tokens",
        "Reward": ", ".join(rewards.names),
        "Data": f"{counted(len(records.training), 'prompt')} to train on, {len(records.held_out):,} held out",
        "Schedule": schedule_text(config, _examples_in_an_epoch(config, len(records.training)), "sample"),
    }
    if config.data.validation_fraction and not held_out:
        notes.append(NOTHING_HELD_OUT)
    if len(held_out) < len(records.held_out):
        notes.append(f"Validation answers the first {len(held_out):,} held-out prompts; see reward.validation_limit.")
    chats = any(each.is_chat for each in records.training)
    judge = RewardJudge(task, rewards, held_out, live) if held_out else None
    openings = first_openings(records.training)
    samples = judge.samples if judge else functools.partial(sample_texts, task, openings, chats)
    return RunSetup(task, rollouts, facts, notes, samples, judge=judge, rollouts=rollouts, chats=chats)


def _read(config: LanguageConfig, model: DecoderModel, rewards: Rewards, notes: list[str]) -> Records[Question]:
    most_tokens = (config.data.seq_len or 0) - config.reward.max_tokens

    def read(source: TextSource) -> list[Question]:
        questions = rewards.read(source, model.tokenizer, config.data, most_tokens, notes)
        model.check_reads(source.name, max(max(each.ids) for each in questions))
        return questions

    return Records(config.data, read, lambda each: repr(each.ids).encode(), _MOST_HELD_OUT, config.seed)


def _examples_in_an_epoch(config: LanguageConfig, num_prompts: int) -> int:
    return num_prompts * config.grpo.group_size * config.grpo.iterations


def _scheduled(config: LanguageConfig, num_prompts: int) -> LanguageConfig:
    assert config.batch_size
    count = _examples_in_an_epoch(config, num_prompts)
    lr = 1e-4 if config.lora.rank else 2e-6
    config = scheduled(config, count, 0, batch_size=config.batch_size, epochs=1, lr=lr, longest_validation_gap=100)
    assert config.validate_every
    return revised(config, {"validate_every": config.validate_every + -config.validate_every % config.grpo.iterations})
