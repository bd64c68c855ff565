"""GRPO (Shao et al. 2024), with the losses of DAPO, Dr. GRPO and GSPO. Each is computed as TRL computes it."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.config.language import LanguageConfig
from meshwright.data.text.replies import RowShape
from meshwright.engine.live import Workload
from meshwright.errors import InputError
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.loader import ModelLoader
from meshwright.nn.weights import Arrays, exact_weight
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Axis, Execution
from meshwright.store.run_folder import RunFolder
from meshwright.tasks.next_token.replies import ReplyTask, shares_prompts
from meshwright.training.setup import RunSetup

_SAMPLED = "sampled_logprobs"  # Under the weights that sampled the replies, for the later steps on them.
_SPREAD = 3


class Reinforcement(ReplyTask):
    """An example is one reply. Each of its tokens counts for the reply's `share` of the step's loss."""

    method = "grpo"
    unused_settings = ("preference.", "distill.", "loss_function", "z_loss", "data.validation_limit")
    values = ("advantage", "share")

    def __init__(self, model: DecoderModel, config: LanguageConfig, longest_prompt: int) -> None:
        assert config.batch_size
        longest = longest_prompt + config.reward.max_tokens
        spread = _SPREAD if shares_prompts(model) else 1
        rows = RowShape.holding(longest, spread, config.batch_size)
        super().__init__(model, config, rows, has_reference=bool(config.grpo.kl))
        self.workload = Workload(config.batch_size, longest)
        self.fill = config.reward.max_tokens / 2 / rows.width
        if config.grpo.iterations > 1:
            sampled = exact_weight(Axis("replies", config.batch_size), Axis("tokens", rows.width), trained=False)
            self.buffers = {**self.buffers, _SAMPLED: sampled}
            self.own_buffers = {**self.own_buffers, _SAMPLED: sampled}

    @classmethod
    def abstract(cls, config: LanguageConfig, loader: ModelLoader) -> Self:
        from meshwright.tasks.reinforce.setup import abstract

        return abstract(config, loader)  # type: ignore[return-value]

    @classmethod
    def prepare(cls, config: LanguageConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
        from meshwright.tasks.reinforce.setup import prepare

        if not config.reward.functions:
            fix = "Add --reward with exact_match, number, f1, json, pattern:REGEX or FILE.py:FUNCTION."
            raise InputError("GRPO needs a reward.", fix)
        return prepare(config, loader, scan)

    def blank(self, num_examples: int) -> HostBatch:
        """A row also has its number in the step, and says whether the weights are still those that sampled it."""
        own = {"row": np.full(num_examples, -1, np.int32), "is_fresh": np.ones(num_examples, bool)}
        return super().blank(num_examples) | own

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> Arrays:
        settings = self.config.grpo
        logprobs = self.policy_logprobs(weights, batch, key, execution, settings.temperature)
        sampled = jax.lax.stop_gradient(logprobs)
        if _SAMPLED in weights:
            sampled = jnp.where(batch["is_fresh"][:, None], sampled, weights[_SAMPLED][batch["row"]])
        log_ratios = logprobs - sampled
        ratios = jnp.exp(self._reply_means(log_ratios, batch) if settings.loss == "gspo" else log_ratios)

        advantages = self.by_token(batch["advantage"], batch)
        unclipped = ratios * advantages
        clipped = ratios.clip(1 - settings.clip, 1 + (settings.clip_high or settings.clip)) * advantages
        by_token = {"loss": -jnp.where(clipped < unclipped, clipped, unclipped)}
        if settings.kl:
            gaps = self.reference_logprobs(weights, batch, execution, settings.temperature) - logprobs
            # Schulman's estimate, weighed by the ratio so that its gradient is that of the KL divergence too.
            by_token["kl"] = (jnp.expm1(gaps) - gaps) * jnp.exp(log_ratios)
            by_token["loss"] += settings.kl * by_token["kl"]
        if _SAMPLED in weights:
            by_token["clipped"] = (clipped < unclipped).astype(jnp.float32)

        shares = self.by_token(batch["share"], batch)
        terms = {name: (values * shares).sum() for name, values in by_token.items()}
        if _SAMPLED in weights:
            in_place = jnp.zeros_like(weights[_SAMPLED]).at[batch["row"]].add(sampled * batch["mask"])
            terms[_SAMPLED] = execution.constrain(in_place, "replies", "tokens")
        return terms

    def _reply_means(self, values: jax.Array, batch: Arrays) -> jax.Array:
        lengths = jnp.maximum(self.by_reply(batch["mask"], batch), 1)
        return self.by_token(self.by_reply(values, batch) / lengths, batch)

    def after_step(self, buffers: Arrays, terms: Arrays, num_steps: jax.Array) -> tuple[Arrays, Arrays]:
        kept = {name: each for name, each in terms.items() if name == _SAMPLED}
        return super().after_step(buffers | kept, {name: terms[name] for name in terms if name not in kept}, num_steps)
