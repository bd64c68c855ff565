"""Validates by rewards on the model's likeliest replies to held-out prompts."""

from collections.abc import Sequence

from meshwright.data.text.questions import Question
from meshwright.engine.live import LiveModel
from meshwright.engine.request import GREEDY, Request
from meshwright.nn.weights import Arrays
from meshwright.parallel.sharding import Execution
from meshwright.rewards.scoring import Rewards, sampled_reply
from meshwright.tasks.next_token.samples import NUM_SAMPLES, Opening, sample_texts
from meshwright.tasks.next_token.task import NextToken
from meshwright.training.setup import Sample


def first_openings(questions: Sequence[Question]) -> list[Opening]:
    """The prompts that a run's samples answer, each with its first expected answer."""
    return [Opening(each.ids, next(iter(each.answers), None)) for each in questions[:NUM_SAMPLES]]


class RewardJudge:
    def __init__(self, task: NextToken, rewards: Rewards, questions: Sequence[Question], live: LiveModel) -> None:
        self.names: Sequence[str] = rewards.figure_names
        self._task = task
        self._rewards = rewards
        self._questions = questions
        self._live = live

    def __call__(self, weights: Arrays, execution: Execution, step: int) -> dict[str, float]:
        config = self._task.config
        requests = [Request(each.ids, config.reward.max_tokens) for each in self._questions]
        replies = list(map(sampled_reply, self._questions, self._live.complete(requests, weights, execution)))
        return self._rewards.figures(self._rewards.score(replies, step, config.steps or 0))

    def samples(self, weights: Arrays, execution: Execution) -> list[Sample]:
        task = self._task
        openings = first_openings(self._questions)
        has_chats = self._questions[0].is_chat
        if task.config.samples.prompts is not None or not task.config.samples.max_tokens:
            return sample_texts(task, openings, has_chats, weights, execution)
        requests = [Request(each.ids, task.config.reward.max_tokens, GREEDY) for each in openings]
        replies = self._live.complete(requests, weights, execution)
        return [
            each.with_reply(reply.text, task.model.tokenizer) for each, reply in zip(openings, replies, strict=True)
        ]
