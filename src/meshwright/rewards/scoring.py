"""A run's rewards together, and the questions that they score."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from meshwright.config.language import DataConfig
from meshwright.config.post_training import RewardConfig
from meshwright.data.tables.fields import Fields
from meshwright.data.text.questions import Question, QuestionReader
from meshwright.data.text.records import read_all
from meshwright.data.text.sources import TextSource
from meshwright.engine.request import Delta
from meshwright.errors import InputError, MeshwrightError
from meshwright.io.account import Account
from meshwright.parallel import hosts
from meshwright.rewards.functions import SampledReply, UserReward, open_reward
from meshwright.text.tokenizer import Tokenizer


class Scores(NamedTuple):
    totals: np.ndarray  # Each reply's weighted sum. NaN where no reward applies.
    mean: float
    means: dict[str, float]  # Of each reward, and of what the functions logged.


def sampled_reply(question: Question, delta: Delta) -> SampledReply:
    ids = [token.id for token in delta.tokens] + ([] if delta.stop_token is None else [delta.stop_token])
    return SampledReply(question, delta.text, ids, delta.finish_reason == "length")


class Rewards:
    def __init__(self, config: RewardConfig) -> None:
        self._rewards = list(map(open_reward, config.functions))
        self._weights = np.array(config.weights or [1.0] * len(self._rewards))
        seen: Counter[str] = Counter()
        self.names = []
        for reward in self._rewards:
            seen[reward.name] += 1
            self.names.append(reward.name if seen[reward.name] == 1 else f"{reward.name}_{seen[reward.name]}")

    @property
    def figure_names(self) -> list[str]:
        return ["reward", *(f"reward/{name}" for name in self.names if len(self.names) > 1)]

    def figures(self, scores: Scores) -> dict[str, float]:
        """For a run's log, where a single reward needs no second name."""
        own = {name: each for name, each in scores.means.items() if self.names != [name]}
        return {"reward": scores.mean, **{f"reward/{name}": each for name, each in own.items()}}

    def reader(
        self,
        tokenizer: Tokenizer,
        data: DataConfig,
        account: Account,
        is_wanted: Callable[[Fields], bool] | None = None,
    ) -> QuestionReader:
        uses_all_columns = any(isinstance(each, UserReward) for each in self._rewards)
        return QuestionReader(tokenizer, data, account, uses_all_columns, is_wanted)

    def read(
        self, source: TextSource, tokenizer: Tokenizer, data: DataConfig, most_tokens: int, notes: list[str]
    ) -> list[Question]:
        """All of a source's questions that have at most so many tokens, checked."""
        questions = read_all(source, lambda account: self.reader(tokenizer, data, account), notes)
        account = Account()
        too_long = [each.place for each in questions if len(each.ids) > most_tokens]
        account.skip("prompt", f"of more than {most_tokens:,} tokens, to leave room for the reply", *too_long)
        notes += account.notes(source.name)
        if len(too_long) == len(questions):
            fix = "Lower reward.max_tokens, or in training raise --seq-len."
            raise InputError(f"Every prompt of {source.name} has more than {most_tokens:,} tokens.", fix)
        return self.checked(source.name, [each for each in questions if len(each.ids) <= most_tokens], notes)

    def checked(self, source: str, questions: Sequence[Question], notes: list[str]) -> list[Question]:
        """Those that can be scored. From here on, a question's place names its source too."""
        account = Account()
        placed: Sequence[Question] = [each._replace(place=f"{source}, {each.place}") for each in questions]
        for reward in self._rewards:
            placed = reward.scorable(placed, account)
        notes += account.notes(source)
        return list(placed)

    def score(self, replies: Sequence[SampledReply], step: int = 0, num_steps: int = 0) -> Scores:
        """The leading host scores for all, as a function may be slow, costly or not repeatable."""
        with hosts.together():
            own = self._score(replies, step, num_steps) if hosts.is_leader() else None
        totals, means = next(filter(None, hosts.gather(own)))
        return Scores(np.array(totals), float(np.nanmean(totals)), means)

    def _score(
        self, replies: Sequence[SampledReply], step: int, num_steps: int
    ) -> tuple[list[float], dict[str, float]]:
        logged: dict[str, list[float]] = defaultdict(list)
        context = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=num_steps),
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
        }
        table = np.array([reward(replies, context) for reward in self._rewards], float)
        applies = ~np.isnan(table)
        if not applies.any():
            raise MeshwrightError(
                f"No reward applies to any of {len(replies):,} replies, from {replies[0].question.place} on.",
                "Have a function give numbers for them, not None.",
            )
        totals = np.where(applies.any(0), np.nansum(table * self._weights[:, None], 0), np.nan)
        values = {**logged, **dict(zip(self.names, table, strict=True))}
        means = {name: float(np.nanmean(each)) for name, each in values.items() if np.isfinite(each).any()}
        return totals.tolist(), means
