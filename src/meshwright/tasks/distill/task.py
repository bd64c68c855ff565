"""Distillation (Hinton et al. 2015), on the same data and the same targets as supervised training."""

from typing import Any, Self

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.config.language import LanguageConfig
from meshwright.config.load import revised
from meshwright.config.run import LoraConfig
from meshwright.errors import InputError, at_place
from meshwright.io.terminal import abbreviated, listed
from meshwright.kernels.compiling import is_ours
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.model import Decoder
from meshwright.models.loader import ModelLoader
from meshwright.nn.divergence import summed_divergence
from meshwright.nn.head import Head
from meshwright.nn.weights import Arrays, Weights, fill, named
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Execution, Remat
from meshwright.store.run_folder import RunFolder
from meshwright.tasks.next_token.costs import DecoderCosts
from meshwright.tasks.next_token.task import NextToken
from meshwright.training.setup import RunSetup

_TEACHER = "teacher."


class Distillation(NextToken):
    method = "distill"
    unused_settings = ("preference.", "grpo.", "loss_function", "z_loss")
    scores = ("label_loss",)

    def __init__(self, model: DecoderModel, config: LanguageConfig, teacher: DecoderModel) -> None:
        super().__init__(model, config)
        self.teacher = teacher
        self._teacher = Decoder.blueprint(
            teacher.config, scan=bool(config.compute.scan), quantize=config.distill.quantize
        )
        self._teacher_costs = DecoderCosts(teacher.config, LoraConfig(), self.seq_len)
        self.frozen = {**self.frozen, **{_TEACHER + name: spec for name, spec in named(self._teacher).items()}}
        self.flops_per_example += self._teacher_costs.flops() / 3
        if not config.distill.quantize:
            self.memory_advice = f"quantise the teacher (--set distill.quantize=int8), {self.memory_advice}".strip(", ")

    @classmethod
    def with_implied_settings(cls, config: LanguageConfig, loader: ModelLoader) -> LanguageConfig:
        if not config.distill.teacher:
            raise InputError("Distillation needs a teacher.", "Add --teacher MODEL.")
        return super().with_implied_settings(config, loader)

    @classmethod
    def build(cls, model: DecoderModel, config: LanguageConfig, loader: ModelLoader) -> Self:
        with at_place("The teacher: "):
            teacher = loader.open(DecoderModel, str(config.distill.teacher))
        if (config.data.seq_len or 0) > teacher.config.max_positions:
            positions = teacher.config.max_positions
            raise InputError(f"The teacher has only {positions:,} positions.", f"Use --seq-len {positions} or less.")
        return cls(model, revised(config, {"distill.teacher": teacher.weights.reference}), teacher)

    @classmethod
    def prepare(cls, config: LanguageConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
        setup = super().prepare(config, loader, run, scan)
        assert isinstance(setup.task, Distillation)
        setup.notes.extend([*setup.task.teacher.notes, *setup.task._compare_vocabularies()])
        return setup

    def _compare_vocabularies(self) -> list[str]:
        """Gives a note of any added tokens that differ. A base model and its chat model often have some."""
        ours = self.model.tokenizer
        theirs = self.teacher.tokenizer
        is_moved = any(theirs.added_tokens.get(text, number) != number for text, number in ours.added_tokens.items())
        reads_all = self.teacher.config.vocab_size >= min(ours.vocab_size, self.model.config.vocab_size)
        if is_moved or not (reads_all and ours.spells_like(theirs)):
            raise InputError(
                f"The teacher {self.teacher.reference} has another vocabulary than the model.",
                "Name a teacher of the model's own family. Or have it write replies, and fine-tune on those.",
            )
        unshared = sorted(ours.added_tokens.keys() ^ theirs.added_tokens.keys())
        return [f"Only one of the model and its teacher has these tokens: {listed(unshared)}."] if unshared else []

    def facts(self, name: str | None) -> dict[str, str]:
        size = abbreviated(self._teacher_costs.num_parameters)
        divergence = {0.0: "forward KL", 1.0: "reverse KL"}.get(self.config.distill.beta, "Jensen-Shannon")
        return super().facts(name) | {
            "Teacher": f"{self.teacher.reference}, {size} parameters; {divergence} divergence"
        }

    def origin(self) -> dict[str, str]:
        return super().origin() | {"teacher": self.teacher.weights.fingerprint()}

    @property
    def decoders(self) -> list[DecoderConfig]:
        return [self.model.config, self.teacher.config]

    @property
    def identity(self) -> Any:
        own = super().identity if is_ours(*self.teacher.config.sublayers) else None
        return own and (own, jax.tree.structure(self._teacher))

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike) -> Arrays:
        theirs = {name.removeprefix(_TEACHER): spec for name, spec in weights.items() if name.startswith(_TEACHER)}
        ours = {name: spec for name, spec in weights.items() if not name.startswith(_TEACHER)}
        loaded = self.teacher.load(theirs, mesh, dtype) if theirs else {}
        return super().load(ours, mesh, dtype) | {_TEACHER + name: array for name, array in loaded.items()}

    def objective(
        self,
        weights: Arrays,
        head: Head,
        hidden: jax.Array,
        batch: Arrays,
        shares: jax.Array,
        training: bool,
        execution: Execution,
    ) -> Arrays:
        settings = self.config.distill
        teacher = fill(self._teacher, {name: weights[_TEACHER + name] for name in named(self._teacher)})
        taught, _ = teacher(batch["tokens"], execution, positions=batch["positions"], segments=batch["segments"])
        heads = head, teacher.head
        divergence = summed_divergence(heads, hidden, taught, shares, settings.beta, settings.temperature, execution)
        if training and not settings.label_weight:
            return {"loss": divergence}
        label_loss = super().objective(weights, head, hidden, batch, shares, training, execution)["loss"]
        loss = (1 - settings.label_weight) * divergence + settings.label_weight * label_loss
        return {"loss": loss, "label_loss": label_loss}

    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        """The teacher keeps nothing for a backward pass, but has its working memory and its chunk of logits."""
        tokens = num_examples * self.seq_len // mesh.context
        own = super().activation_bytes(num_examples, mesh, remat, dtype, platform)
        return own + self._teacher_costs.activation_bytes(tokens, mesh, "full", dtype, platform)
