"""The settings of the methods that follow a first fine-tune: preferences, rewards and distillation."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from meshwright.config.fields import ANY_CASE, NUMBER, Count, NonNegative, Positive, Section, split_commas

PATTERN = "pattern:"  # The reward whose name goes on with a regular expression.
Fraction = Annotated[float, Field(ge=0, le=1), NUMBER]


class PreferenceConfig(Section):
    loss: Annotated[Literal["sigmoid", "ipo", "simpo", "kto"] | None, ANY_CASE] = None
    beta: Positive | None = None
    margin: NonNegative = 0.5  # SimPO's gamma.
    desirable_weight: Positive = 1.0
    undesirable_weight: Positive = 1.0


class GrpoConfig(Section):
    group_size: Annotated[int, Field(ge=2, le=1024), NUMBER] = 8
    temperature: Positive = 1.0
    loss: Annotated[Literal["dapo", "grpo", "dr_grpo", "gspo"], ANY_CASE] = "dapo"
    clip: Annotated[float, Field(gt=0, le=1), NUMBER] = 0.2
    clip_high: Positive | None = None
    kl: NonNegative = 0.0
    iterations: Annotated[int, Field(ge=1, le=64), NUMBER] = 1  # The steps that are taken on one batch of replies.
    scale_rewards: Annotated[Literal["group", "batch", "none"], ANY_CASE] = "group"


def _reward_names(value: Any) -> Any:
    """Several may stand in one text, but a pattern takes the rest of its text, with any commas."""
    names = []
    for text in value if isinstance(value, list | tuple) else [value]:
        names += re.findall(rf"\s*({PATTERN}.*|[^,]*[^,\s])", str(text), re.DOTALL)
    return names


class RewardConfig(Section):
    functions: Annotated[list[str], BeforeValidator(_reward_names)] = []
    weights: Annotated[list[float] | None, BeforeValidator(split_commas)] = None
    max_tokens: Count = 128  # Of a reply.
    validation_limit: Count = 64  # The held-out prompts that are answered.


class DistillConfig(Section):
    teacher: str | None = None
    quantize: Annotated[Literal["int8", "int4"] | None, ANY_CASE] = None
    temperature: Positive = 1.0
    beta: Fraction = 0.0
    label_weight: Fraction = 0.0
