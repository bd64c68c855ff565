"""Keeps a model's experts evenly used, by a loss or by their selection biases, and records how evenly they are.

The loss (Fedus et al. 2021) multiplies each expert's load by its mean probability. We take the load from the whole of
the step before. The loss is then a plain sum over tokens, so neither accumulation nor the mesh can change it, and it
asks for balance over the batch, not within each piece of it. The biases (Wang et al. 2024) move once a step too.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.config.language import ExpertsConfig, LanguageConfig
from meshwright.errors import InputError
from meshwright.models.decoder.config import DecoderConfig
from meshwright.nn.sublayers import Auxiliary
from meshwright.nn.weights import Arrays, Weights, exact_weight, layer_names
from meshwright.parallel.sharding import Axis, Execution
from meshwright.training.figures import ExpertLoad, Figure

# Each expert's tokens over an even share of them, by layer: in the last step, and in the last ten or so.
_LAST = "expert_load.last"
_RECENT = "expert_load.recent"
_COUNTS = "expert_choices"
_RECENT_RATE = 0.1
_LOSS_WEIGHT = 0.001  # Where the model's config gives none.
_MOST_LOSS_WEIGHT = 0.01  # gpt-oss's config gives 0.9, with which this loss would outweigh the language's.
_BIAS_RATE = 0.001  # DeepSeek-V3's.


def balance_choices(config: LanguageConfig, decoder: DecoderConfig) -> dict[str, Any]:
    """By default a model is balanced as its config suggests; under LoRA, whose routers are frozen, it is not."""
    wanted = config.experts
    router = next(iter(decoder.routers.values()), None)
    if router is None:
        if wanted != ExpertsConfig():
            raise InputError("The config sets experts.*, and this model has no experts.", "Leave those settings out.")
        return {}
    has_bias = router.scoring == "sigmoid"
    implied = "loss" if wanted.loss_weight else "bias" if wanted.bias_rate else None
    usual = "none" if config.lora.rank else "bias" if has_bias else "loss" if router.loss_weight else "none"
    balance = wanted.balance or implied or usual
    if balance == "bias" and (config.lora.rank or not has_bias):
        reason = "LoRA leaves its selection biases as they are" if has_bias else "its routers have no selection bias"
        raise InputError(f"This model cannot be balanced by bias: {reason}.", "Use experts.balance=loss.")
    for key, method in (("loss_weight", "loss"), ("bias_rate", "bias")):
        if getattr(wanted, key) and balance != method:
            raise InputError(f"experts.{key} has no effect with experts.balance={balance}.", "Leave one of them out.")
    weight = wanted.loss_weight
    if balance == "loss" and weight is None:
        weight = min(router.loss_weight, _MOST_LOSS_WEIGHT) or _LOSS_WEIGHT
    rate = wanted.bias_rate or _BIAS_RATE if balance == "bias" else None
    return {"experts.balance": balance, "experts.loss_weight": weight, "experts.bias_rate": rate}


class Balance:
    def __init__(self, decoder: DecoderConfig, settings: ExpertsConfig, model_buffers: Weights) -> None:
        self._layers = list(decoder.routers)
        self._num_chosen = decoder.routers[self._layers[0]].num_chosen
        self._settings = settings
        self._biases = {name: spec for name, spec in model_buffers.items() if name.endswith("selection_bias")}
        axes = Axis("layers", len(self._layers)), Axis("routes", decoder.num_experts)
        self.buffers = dict.fromkeys((_LAST, _RECENT), exact_weight(*axes, mean=1.0, trained=False))

    def describe(self) -> str:
        settings = self._settings
        method = "not balanced"
        if settings.loss_weight:
            method = f"balanced by a loss of weight {settings.loss_weight:g}"
        elif settings.bias_rate:
            method = f"balanced by biases that move {settings.bias_rate:g} a step"
        return f"each token takes {self._num_chosen} of a layer's {self.buffers[_LAST].shape[1]}; {method}"

    def terms(self, auxiliary: Auxiliary, buffers: Arrays, row_shares: jax.Array) -> Arrays:
        """Takes the routers' terms out of `auxiliary`. A row counts for its share of the step's targets."""
        terms = {_COUNTS: auxiliary.pop(_COUNTS).sum(1)}
        sums = auxiliary.pop("expert_probabilities")
        if self._settings.loss_weight:
            means = sums / jnp.maximum(jax.lax.stop_gradient(sums.sum(-1, keepdims=True)), 1e-9)
            by_row = (means * buffers[_LAST][:, None]).sum(-1).mean(0)
            # An even load gives the number of chosen experts, as in transformers, so a weight means the same there.
            terms["balance_loss"] = self._settings.loss_weight * self._num_chosen * (by_row * row_shares).sum()
        return terms

    def after_step(self, buffers: Arrays, terms: Arrays, num_steps: jax.Array) -> tuple[Arrays, Arrays]:
        if _COUNTS not in terms:  # A task with a loss of its own may leave the routers' terms out.
            return buffers, terms
        terms = dict(terms)
        counts = terms.pop(_COUNTS)
        load = (counts + 1e-9) / (counts + 1e-9).mean(-1, keepdims=True)
        pace = jnp.maximum(_RECENT_RATE, 1 / num_steps.astype(jnp.float32))
        buffers = buffers | {_LAST: load, _RECENT: buffers[_RECENT] + pace * (load - buffers[_RECENT])}
        if rate := self._settings.bias_rate:
            lacking = jnp.sign(counts.sum(-1, keepdims=True) - counts * counts.shape[-1])
            for name, spec in self._biases.items():
                rows = [self._layers.index(int(each.split(".")[1])) for each in layer_names(name, spec)]
                buffers[name] += rate * lacking[np.array(rows)].reshape(spec.shape)
        return buffers, terms | {"busiest_expert": load.max(-1).mean()}

    def figures(self, weights: Arrays, execution: Execution, trained: bool) -> list[Figure]:
        if not trained:
            return []
        load = np.asarray(jax.device_get(weights[_RECENT]), float).round(2)
        return [ExpertLoad("Each expert's load in the last steps", self._layers, load.tolist())]
