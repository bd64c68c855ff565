"""Scores a model's likeliest replies to the prompts of some data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from meshwright.config.language import LanguageConfig
from meshwright.data.text.sources import TextSource
from meshwright.engine.deployment import Deployment
from meshwright.engine.request import Request
from meshwright.io.terminal import counted, progress, warn
from meshwright.rewards.scoring import Rewards, sampled_reply


class ReplyEvaluation:
    def __init__(
        self, deployment: Deployment, sources: Sequence[TextSource], config: LanguageConfig, limit: int | None
    ) -> None:
        self._deployment = deployment
        self._rewards = Rewards(config.reward)
        self._max_tokens = config.reward.max_tokens
        notes: list[str] = []
        most_tokens = deployment.config.max_positions - 1
        self._questions = []
        for source in sources:
            questions = self._rewards.read(source, deployment.tokenizer, config.data, most_tokens, notes)
            deployment.model.check_reads(source.name, max(max(each.ids) for each in questions))
            self._questions += questions
        if limit and limit < len(self._questions):
            notes.append(f"--limit takes the first {limit:,} of {len(self._questions):,} prompts.")
            self._questions = self._questions[:limit]
        for note in notes:
            warn(note)

    def run(self) -> dict[str, Any]:
        requests = [Request(each.ids, self._max_tokens) for each in self._questions]
        replies = []
        with progress("Generating", len(requests)) as update:
            deltas = self._deployment.engine_for(requests).complete(requests)
            for question, delta in zip(self._questions, deltas, strict=True):
                replies.append(sampled_reply(question, delta))
                update(len(replies), f"{len(replies):,} of {len(requests):,} replies")
        if num_cut := sum(each.is_cut for each in replies):
            warn(f"The limit of {counted(self._max_tokens, 'token')} cut {num_cut:,} of the replies; see --max-tokens.")
        scores = self._rewards.score(replies)
        return {
            "examples": len(replies),
            "reward": scores.mean,
            "rewards": scores.means,
            "replies": [
                {
                    "place": reply.question.place,
                    "prompt": reply.question.prompt,
                    "reply": reply.text,
                    "expected": next(iter(reply.question.answers), None),
                    "reward": None if np.isnan(total) else float(total),
                }
                for reply, total in zip(replies, scores.totals, strict=True)
            ],
        }
