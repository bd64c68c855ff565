"""Finds the records behind a supervised run's held-out examples, so that replies to them can be scored."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from meshwright.data.tables.fields import Fields
from meshwright.data.text.corpus import Corpus
from meshwright.data.text.examples import ExampleReader
from meshwright.data.text.exchanges import Exchange
from meshwright.data.text.packing import STARTS, to_pieces
from meshwright.data.text.questions import Question
from meshwright.data.text.sources import TextSource
from meshwright.engine.live import LiveModel, Workload
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.file_types import has_named_fields
from meshwright.rewards.scoring import Rewards
from meshwright.tasks.next_token.judge import RewardJudge
from meshwright.tasks.next_token.task import NextToken


def judge_of(
    task: NextToken, corpus: Corpus, sources: Sequence[TextSource], notes: list[str]
) -> tuple[RewardJudge, str]:
    """Also says what it will do. `sources` are those that the held-out examples came from."""
    config = task.config
    rewards = Rewards(config.reward)
    found = _held_out_questions(task, corpus, sources, rewards, notes)
    context = task.model.config.max_positions
    questions = [each for each in found if len(each.ids) < context]
    account = Account()
    account.skip(
        "prompt", "that fills the model's context", *(each.place for each in found if len(each.ids) >= context)
    )
    notes += account.notes("Validation")
    if not questions:
        raise InputError(
            "--reward scores replies to held-out prompts, and this run holds out none.",
            "Give it more prompts with replies, or a data.validation_path. To train on the reward, add --method grpo.",
        )
    task.workload = Workload(len(questions), max(len(each.ids) for each in questions) + config.reward.max_tokens)
    live = LiveModel(task.blueprint, task.model.tokenizer, task.workload)
    fact = f"{', '.join(rewards.names)}, on replies to {len(questions):,} held-out prompts (--method grpo trains on it)"
    return RewardJudge(task, rewards, questions, live), fact


def _held_out_questions(
    task: NextToken, corpus: Corpus, sources: Sequence[TextSource], rewards: Rewards, notes: list[str]
) -> list[Question]:
    data = task.config.data
    tokenizer = task.model.tokenizer
    examples = ExampleReader(tokenizer, data, Account())
    held_out = set()
    for sequence in corpus.validation_sequences(np.arange(corpus.num_validation_sequences)):
        words = np.trim_zeros(sequence, "b")
        held_out |= {each.tobytes() for each in np.split(words, np.flatnonzero(words & STARTS)[1:])}

    def is_held_out(fields: Fields) -> bool:
        exchanges = [each for each in examples.from_record(fields) if isinstance(each, Exchange)]
        return any(
            each.tobytes() in held_out for each in to_pieces(exchanges, tokenizer, corpus.seq_len + 1, Counter())
        )

    limit = min(task.config.reward.validation_limit, len(held_out))
    questions: list[Question] = []
    for source in sources:
        tables = tuple(each for each in source.files if has_named_fields(each))
        found = rewards.reader(tokenizer, data, Account(), is_held_out).read(dataclasses.replace(source, files=tables))
        questions += rewards.checked(source.name, list(itertools.islice(found, limit - len(questions))), notes)
    return questions
