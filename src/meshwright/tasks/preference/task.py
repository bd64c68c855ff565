"""DPO (Rafailov et al. 2023), IPO (Azar et al. 2023) and SimPO (Meng et al. 2024) on pairs of replies, and KTO
(Ethayarajh et al. 2024) on replies with a label. Each is computed as TRL computes it.
"""

from typing import Self

import jax
import jax.numpy as jnp

from meshwright.config.language import LanguageConfig
from meshwright.config.load import revised
from meshwright.data.text.replies import RowShape
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.loader import ModelLoader
from meshwright.nn.weights import Arrays
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution
from meshwright.store.run_folder import RunFolder
from meshwright.tasks.next_token.replies import ReplyTask, shares_prompts
from meshwright.training.setup import RunSetup

MISMATCHED = "mismatched_"  # Begins the names of a KTO batch's second rows, of prompts with other prompts' replies.
_NAMES = {"sigmoid": "DPO", "ipo": "IPO", "simpo": "SimPO", "kto": "KTO"}


def with_loss(config: LanguageConfig, loss: str) -> LanguageConfig:
    """SimPO's rewards are means over tokens, and so need a larger beta."""
    beta = config.preference.beta or (2.0 if loss == "simpo" else 0.1)
    return revised(config, {"preference.loss": loss, "preference.beta": beta})


def preference_task(model: DecoderModel, config: LanguageConfig, num_tokens: int) -> "Preference":
    """With rows that hold an example of so many tokens."""
    assert config.batch_size
    if config.preference.loss == "kto":
        return Kto(model, config, RowShape.holding(num_tokens, 1, config.batch_size))
    return Preference(model, config, RowShape.holding(num_tokens, 2 if shares_prompts(model) else 1, config.batch_size))


def _is_right(margins: jax.Array) -> jax.Array:
    """A tie counts as half, so a model that is still its reference has the accuracy of a guess."""
    return (jnp.sign(margins) + 1) / 2


class Preference(ReplyTask):
    """A pair lies in two slots of one row, the chosen reply first."""

    method = "dpo"
    unused_settings = ("grpo.", "distill.", "reward.", "loss_function", "z_loss")
    scores: tuple[str, ...] = ("accuracy", "margin")
    values = ("label",)

    def __init__(self, model: DecoderModel, config: LanguageConfig, rows: RowShape) -> None:
        super().__init__(model, config, rows, has_reference=config.preference.loss != "simpo")
        assert config.preference.beta
        self._beta = config.preference.beta

    @classmethod
    def abstract(cls, config: LanguageConfig, loader: ModelLoader) -> Self:
        from meshwright.tasks.preference.setup import abstract

        return abstract(config, loader)  # type: ignore[return-value]

    @classmethod
    def prepare(cls, config: LanguageConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
        from meshwright.tasks.preference.setup import prepare

        return prepare(config, loader, scan)

    def facts(self, name: str | None) -> dict[str, str]:
        loss = str(self.config.preference.loss)
        reference = "the base without its adapters" if self.config.lora.rank else "a frozen copy of the model"
        against = "with no reference" if loss == "simpo" else f"against {reference}"
        return super().facts(name) | {"Method": f"{_NAMES[loss]} at beta {self._beta:g}, {against}"}

    def count(self, batch: Arrays) -> jax.Array:
        return batch["filled"].sum() / 2

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> Arrays:
        settings = self.config.preference
        logprobs = self.policy_logprobs(weights, batch, key, execution)
        if settings.loss != "simpo":
            logprobs -= self.reference_logprobs(weights, batch, execution)
        ratios = self.by_reply(logprobs, batch)
        if settings.loss in ("ipo", "simpo"):
            ratios /= jnp.maximum(self.by_reply(batch["mask"], batch), 1)
        chosen, rejected = ratios[:, 0::2], ratios[:, 1::2]
        margins = self._beta * (chosen - rejected)
        if settings.loss == "ipo":
            losses = jnp.square(chosen - rejected - 1 / (2 * self._beta))
        else:
            losses = -jax.nn.log_sigmoid(margins - (settings.margin if settings.loss == "simpo" else 0))
        terms = {
            "loss": losses,
            "accuracy": _is_right(margins),
            "margin": margins,
            "implicit_reward/chosen": self._beta * chosen,
            "implicit_reward/rejected": self._beta * rejected,
        }
        return {name: (values * batch["filled"][:, 0::2]).sum() * scale for name, values in terms.items()}


class Kto(Preference):
    """A reply counts as a gain or a loss from a baseline: how far the model has moved on replies that do not fit their
    prompts. That is taken over the whole step. Validation takes it as zero, so that no batch size affects it.
    """

    surveys = True
    scores = ("accuracy",)

    def blank(self, num_examples: int) -> HostBatch:
        own = super().blank(num_examples)
        return own | {MISMATCHED + name: array.copy() for name, array in own.items()}

    def used_rows(self, batch: Arrays) -> jax.Array:
        return batch["filled"][..., 0] + batch[f"{MISMATCHED}filled"][..., 0] > 0

    def count(self, batch: Arrays) -> jax.Array:
        return batch["filled"].sum()

    def _ratios(self, weights: Arrays, batch: Arrays, key: jax.Array | None, execution: Execution) -> jax.Array:
        policy = self.policy_logprobs(weights, batch, key, execution)
        return self.by_reply(policy - self.reference_logprobs(weights, batch, execution), batch)

    def survey(self, weights: Arrays, batch: Arrays, execution: Execution) -> Arrays:
        rows = {name.removeprefix(MISMATCHED): each for name, each in batch.items() if name.startswith(MISMATCHED)}
        return {"drift": self._ratios(weights, rows, None, execution).sum()}

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> Arrays:
        settings = self.config.preference
        baseline = jnp.maximum(batch["drift"] * scale, 0) if "drift" in batch else jnp.float32(0)
        ratios = self._ratios(weights, batch, key, execution)
        is_wanted = batch["label"] > 0
        gains = self._beta * jnp.where(is_wanted, ratios - baseline, baseline - ratios)
        terms = {
            "loss": jnp.where(is_wanted, settings.desirable_weight, settings.undesirable_weight)
            * jax.nn.sigmoid(-gains),
            "accuracy": _is_right(jnp.where(is_wanted, ratios, -ratios)),
            "kl": baseline,
        }
        return {name: (values * batch["filled"]).sum() * scale for name, values in terms.items()}
