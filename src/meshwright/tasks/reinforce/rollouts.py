"""Samples a group of replies to each of a step's prompts, scores them, and packs them as its batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshwright.data.text.packing import TRAINED
from meshwright.data.text.questions import Question
from meshwright.data.text.records import Records
from meshwright.data.text.replies import Group, pack_groups
from meshwright.engine.live import LiveModel
from meshwright.engine.request import Request, Sampling
from meshwright.io.terminal import listed, warn
from meshwright.nn.weights import Arrays
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution
from meshwright.rewards.functions import SampledReply
from meshwright.rewards.scoring import Rewards, sampled_reply
from meshwright.store.run_folder import TRAINING_SET
from meshwright.tasks.reinforce.advantages import advantages_of, token_shares
from meshwright.tasks.reinforce.task import Reinforcement
from meshwright.training.batches import Batches
from meshwright.training.setup import Record

_IDLE_BEFORE_A_WARNING = 5


class GroupRollouts(Batches):
    """The replies follow from the weights, the seed and the step, so a resumed run samples them again as they were."""

    def __init__(self, task: Reinforcement, records: Records[Question], rewards: Rewards, live: LiveModel) -> None:
        assert task.config.batch_size
        self.validation_sets: Mapping[str, range] = {}
        self.num_steps = task.config.grpo.iterations
        self._task = task
        self._config = task.config
        self._records = records
        self._rewards = rewards
        self._live = live
        self._batch_size = task.config.batch_size
        self._num_groups = self._batch_size // task.config.grpo.group_size
        self._rows: HostBatch = {}
        self._figures: Record = {}
        self._num_idle = 0

    def origin(self) -> dict[str, str]:
        data = self._records.fingerprint(lambda each: repr((each.ids, each.answers)).encode())
        return {"data": data, TRAINING_SET: str(len(self._records.training))}

    def _prompt_positions(self, done: int) -> range:
        first = done // self.num_steps * self._num_groups
        return range(first, first + self._num_groups)

    def sample(self, weights: Arrays, execution: Execution, done: int) -> Record:
        if done % self.num_steps and self._rows:
            self._rows = self._rows | {"is_fresh": np.zeros(self._batch_size, bool)}
            return self._figures
        replies = self._generate(weights, execution, done)
        scores = self._rewards.score(replies, done, self._config.steps or 0)
        advantages = advantages_of(scores.totals.reshape(self._num_groups, -1), self._config.grpo)
        self._rows = self.packed(replies, advantages)
        self._figures = self._rewards.figures(scores) | {
            "reply_tokens": float(np.mean([len(each.ids) for each in replies])),
            "replies_cut": float(np.mean([each.is_cut for each in replies])),
            "groups_without_signal": float(np.mean(~advantages.any(1))),
        }
        self._num_idle = 0 if advantages.any() else self._num_idle + 1
        if self._num_idle == _IDLE_BEFORE_A_WARNING:
            warn(
                f"In {self._num_idle} batches running, all the replies to a prompt had the same reward, so there was "
                "nothing to learn. The task is too hard or too easy, or reward.max_tokens cuts the replies short."
            )
        if num_unscored := int(np.isnan(scores.totals).sum()):
            self._figures["replies_unscored"] = num_unscored
        return self._figures

    def _generate(self, weights: Arrays, execution: Execution, done: int) -> list[SampledReply]:
        config = self._config
        sampling = Sampling(config.grpo.temperature)
        positions = self._prompt_positions(done)
        asked = [
            (question, Request(question.ids, config.reward.max_tokens, sampling, position << 32 | config.seed, variant))
            for position, question in zip(positions, self._records.at(positions), strict=True)
            for variant in range(1, config.grpo.group_size + 1)
        ]
        deltas = self._live.complete([request for _, request in asked], weights, execution)
        return [sampled_reply(question, delta) for (question, _), delta in zip(asked, deltas, strict=True)]

    def packed(self, replies: Sequence[SampledReply], advantages: np.ndarray) -> HostBatch:
        """`advantages` has a row for each group. Without a KL term, a reply that has none is left out."""
        settings = self._config.grpo
        lengths = np.array([len(each.ids) for each in replies]).reshape(advantages.shape)
        shares = token_shares(lengths, self._config.reward.max_tokens, settings)
        groups = []
        for number, (advantage, share) in enumerate(zip(advantages, shares, strict=True)):
            kept = np.flatnonzero((advantage != 0) | bool(settings.kl)).tolist()
            sequences = [_as_words(replies[number * len(advantage) + each]) for each in kept]
            if sequences:
                groups.append(Group(sequences, {"advantage": advantage[kept].tolist(), "share": share[kept].tolist()}))
        rows = pack_groups(groups, self._task.rows, self._task.values, together=False, num_rows=self._batch_size)
        return rows | {"row": np.arange(self._batch_size, dtype=np.int32), "is_fresh": np.ones(self._batch_size, bool)}

    def training(self, positions: np.ndarray) -> HostBatch:
        return {name: rows[positions % self._batch_size] for name, rows in self._rows.items()}

    def validation(self, positions: np.ndarray) -> HostBatch:
        raise AssertionError("A judge validates this task, which has no held-out loss.")

    def _questions(self, first_position: int) -> list[Question]:
        return self._records.at(self._prompt_positions(first_position // self._batch_size))

    def describe(self, positions: range) -> str:
        return f"of replies to {listed([each.place for each in self._questions(positions[0])])}"

    def preview(self, positions: np.ndarray) -> dict[str, Any]:
        shown = [
            {
                "place": each.place,
                "prompt": self._task.model.tokenizer.decode(each.ids),
                "replies": [{"label": "expected", "text": answer} for answer in each.answers],
            }
            for each in self._questions(int(positions[0]))
        ]
        return {"prompts": shown}


def _as_words(reply: SampledReply) -> np.ndarray:
    return np.concatenate([np.array(reply.question.ids, np.uint32), np.array(reply.ids, np.uint32) | TRAINED])
