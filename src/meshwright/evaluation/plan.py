"""What an evaluation is to measure, checked before the model is opened, and what it found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.config.language import EXAMPLE_SETTINGS, LanguageConfig
from meshwright.config.load import finetune_config
from meshwright.data.text.sources import EVALUATION, find_source
from meshwright.engine.deployment import Deployment
from meshwright.errors import InputError, require_extra
from meshwright.evaluation.perplexity import measure_perplexity
from meshwright.evaluation.replies import ReplyEvaluation


@dataclass(frozen=True)
class Evaluation:
    """What was not asked for is None.

    `loss` is the mean in nats over the `tokens` that were scored, which spell `bytes` of UTF-8.
    `tasks` holds each task's metrics by name. `rewards` has each one's mean over the `replies`, and `reward` the sum.
    A classifier's `loss`, and its fractions `top1` and `top5`, are over the `examples` that were not `unreadable`.
    `classes` has each one's precision, recall and F1; `confusion[label][guess]` counts examples; and `mistakes` are the
    worst. Where an example may have several classes, `mean_average_precision` stands in for `confusion`.
    `retrieval` has, for each direction such as `text_to_video`, the recalls and the median rank among the `examples`.
    A cascade's `loss` is the first of its `stage_losses`. Its `frechet_distance` (FID), `kernel_distance` (KID) and
    `prompt_score` are over `drawn` images, and `comparable_with` says of each what it can be compared with.
    """

    perplexity: float | None = None
    bits_per_byte: float | None = None
    loss: float | None = None
    tokens: int | None = None
    bytes: int | None = None
    documents: int | None = None
    window: int | None = None
    stride: int | None = None
    tasks: dict[str, dict[str, float | None]] | None = None
    top1: float | None = None
    top5: float | None = None
    examples: int | None = None
    unreadable: int | None = None
    retrieval: dict[str, dict[str, float]] | None = None
    stage_losses: dict[str, float] | None = None
    frechet_distance: float | None = None
    drawn: int | None = None
    classes: dict[str, dict[str, float | None]] | None = None
    confusion: dict[str, dict[str, int]] | None = None
    mistakes: list[dict[str, Any]] | None = None
    mean_average_precision: float | None = None
    kernel_distance: float | None = None
    prompt_score: float | None = None
    real_prompt_score: float | None = None
    comparable_with: dict[str, str] | None = None
    reward: float | None = None
    rewards: dict[str, float] | None = None
    replies: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class LanguageEvaluation:
    data: Sequence[str]
    window: int | None
    stride: int | None
    settings: Mapping[str, Any]
    tasks: Sequence[str]
    include_path: str | Path | None
    num_fewshot: int | None
    limit: int | None
    chat: bool
    reward: Sequence[str] | None = None
    max_tokens: int | None = None

    @property
    def _task_names(self) -> list[str]:
        return list(dict.fromkeys(name.strip() for each in self.tasks for name in each.split(",") if name.strip()))

    def __post_init__(self) -> None:
        if not (self.data or self._task_names):
            raise InputError("There is nothing to evaluate on.", "Name data files, or --tasks.")
        if self.reward and (not self.data or self.stride is not None):
            raise InputError("--reward scores replies to the prompts of data files.", "Name some, and no --stride.")
        if self.max_tokens is not None and not self.reward:
            raise InputError("--max-tokens limits the replies that a reward scores.", "Add --reward, or leave it out.")
        for_tasks = self.include_path or self.num_fewshot is not None
        for_tasks = for_tasks or ((self.chat or self.limit is not None) and not self.reward)
        if for_tasks and not self._task_names:
            raise InputError("--include-path, --num-fewshot, --limit and --chat are for tasks.", "Add --tasks.")
        if (self.settings or self.stride is not None) and not self.data:
            raise InputError("--set and --stride are for data files.", "Name some, or leave that option out.")
        if (self.num_fewshot or 0) < 0 or (self.limit is not None and self.limit < 1):
            raise InputError("--num-fewshot is negative, or --limit is below 1.", "Give a count.")
        known = [f"data.{key}" for key in EXAMPLE_SETTINGS] + ["reward.weights"] * bool(self.reward)
        if others := [key for key in self.settings if ".".join(key.split(".")[:2]) not in known]:
            raise InputError(f"eval has no setting {others[0]!r}.", f"It takes: {', '.join(known)}.")
        if self._task_names:
            require_extra("eval", "lm_eval")

    def run(self, deployment: Deployment) -> Evaluation:
        """Reads all that it is given before it scores any."""
        found: dict[str, Any] = {}
        flags = {
            "reward": self.reward,
            "reward.max_tokens": self.max_tokens,
            "data.chat": (self.reward and self.chat) or None,
        }
        config = finetune_config(deployment.model.reference, self.data or ["none"], flags, self.settings)
        assert isinstance(config, LanguageConfig)
        sources = [find_source(name, EVALUATION, config.data.splits) for name in self.data]
        if self._task_names:
            from meshwright.evaluation.tasks import Tasks

            folder = Path(self.include_path).expanduser() if self.include_path else None
            tasks = Tasks(deployment, self._task_names, folder, self.window, self.chat)
        if self.reward:
            found = ReplyEvaluation(deployment, sources, config, self.limit).run()
        elif sources:
            found = measure_perplexity(deployment, sources, config.data, self.window, self.stride)
        if self._task_names:
            found["tasks"] = tasks.run(self.num_fewshot, self.limit)
        return Evaluation(**found)
