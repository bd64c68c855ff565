"""Direct preference optimisation (Rafailov et al. 2023): a new task, in one file and one line of the registry.

    python examples/dpo.py finetune MODEL pairs.jsonl --out RUN --lora 16 --set method=dpo

Each record has a `prompt`, and a `chosen` and a `rejected` reply. Every other option of `meshwright` works as usual.
"""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright import registry
from meshwright.cli.main import run
from meshwright.config.language import LanguageConfig
from meshwright.config.load import revised
from meshwright.data.tables.fields import Fields, as_text
from meshwright.data.tables.records import read_records
from meshwright.data.text.packing import STARTS, TRAINED, unpack
from meshwright.data.text.shapes import as_fields
from meshwright.errors import InputError, at_place
from meshwright.io.account import Account
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.model import Decoder
from meshwright.models.loader import ModelLoader
from meshwright.nn.weights import Arrays, Weights, fill, named
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution
from meshwright.store.location import from_anywhere
from meshwright.store.run_folder import RunFolder
from meshwright.store.weight_source import digest
from meshwright.tasks.next_token.choices import open_decoder, with_model_choices
from meshwright.tasks.next_token.task import NextToken
from meshwright.text.tokenizer import Tokenizer
from meshwright.training.batches import ShuffledBatches, hold_out
from meshwright.training.setup import RunSetup, schedule_text, scheduled

BETA = 0.1
COLUMNS = ("prompt", "chosen", "rejected")


class Preference(NextToken):
    """An example is two sequences. The reference is the model as it started: under LoRA, the base alone."""

    unit = "examples"
    scores = ("preferred",)

    def __init__(self, model: DecoderModel, config: LanguageConfig) -> None:
        super().__init__(model, config)
        self._reference = Decoder.blueprint(
            model.config, scan=bool(config.compute.scan), quantize=config.model.quantize
        )
        self._prefix = "" if config.lora.rank else "reference."
        self.frozen = {self._prefix + name: spec for name, spec in named(self._reference).items()}
        self.tokens_per_example *= 2
        self.flops_per_example *= 8 / 3

    @classmethod
    def prepare(cls, config: LanguageConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
        data = config.data
        if config.dropout or config.z_loss or data.weights or data.validation_path or data.validation_limit:
            unused = "dropout, z_loss, data.weights, data.validation_path or data.validation_limit"
            raise InputError(f"DPO takes no {unused}.", "Leave them out.")
        model = open_decoder(config, loader)
        choices = {
            "model.path": model.weights.reference,
            "data.path": [from_anywhere(path) for path in config.data.path],
            "data.seq_len": config.data.seq_len or 128,
        }
        config = revised(config, choices)
        pairs = Pairs(config, model.tokenizer)
        config = with_model_choices(config, model.config, scan)
        config = scheduled(config, len(pairs.kept), len(pairs.held_out), batch_size=8, epochs=1, lr=5e-6)
        facts = {"Schedule": schedule_text(config, len(pairs.kept), "pair")}
        return RunSetup(cls(model, config), pairs, facts, pairs.notes)

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike) -> Arrays:
        plain = super().load({name.removeprefix("reference."): spec for name, spec in weights.items()}, mesh, dtype)
        return {name: plain[name.removeprefix("reference.")] for name in weights}

    def blank(self, num_examples: int) -> HostBatch:
        return unpack(np.zeros((num_examples, 2, self.seq_len + 1), np.uint32))

    def count(self, batch: Arrays) -> jax.Array:
        return batch["mask"].max((-2, -1)).sum()

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> Arrays:
        tokens, targets, mask = (batch[name].reshape(-1, self.seq_len) for name in ("tokens", "targets", "mask"))

        def log_likelihoods(model: Decoder) -> jax.Array:
            hidden, _ = model(tokens, execution)
            return (model.head.log_probabilities(hidden, targets, execution) * mask).sum(1).reshape(-1, 2)

        policy = fill(self.blueprint, weights)
        reference = fill(self._reference, {name: weights[self._prefix + name] for name in named(self._reference)})
        rewards = BETA * (log_likelihoods(policy) - log_likelihoods(reference))
        margins = rewards[:, 0] - rewards[:, 1]
        shares = batch["mask"].max((1, 2)) * scale
        return {"loss": jax.nn.softplus(-margins) @ shares, "preferred": (margins > 0).astype("float32") @ shares}


class Pairs(ShuffledBatches):
    def __init__(self, config: LanguageConfig, tokenizer: Tokenizer) -> None:
        self._listed = []
        pairs = []
        self.notes = []
        for path in config.data.path:
            account = Account()
            for place, record in read_records(Path(path), COLUMNS, account):
                with at_place(f"{path}, {place}: "):
                    texts = _texts(as_fields(record), account)
                    pairs.append(_encode(*texts, tokenizer, config.data.seq_len))
                self._listed.append((f"{path}, {place}", "{}⟦{}⟧, not ⟦{}⟧".format(*texts)))
            self.notes += account.notes(path)
        if not pairs:
            raise InputError("There are no pairs to train on.", "Give a file with a record for each.")
        self._pairs = np.stack(pairs)
        self.kept, self.held_out = hold_out(len(pairs), config.data.validation_fraction, self.notes)
        super().__init__(len(self.kept), len(self.held_out), digest(self._pairs.tolist()), config.seed)

    def training(self, positions: np.ndarray) -> HostBatch:
        return unpack(self._pairs[self.kept[self.indices(positions)]])

    def validation(self, positions: np.ndarray) -> HostBatch:
        return unpack(self._pairs[self.held_out[positions]])

    def listing(self, positions: np.ndarray) -> list[tuple[str, str]]:
        return [self._listed[index] for index in self.kept[self.indices(positions)]]


def _texts(fields: Fields, account: Account) -> list[str]:
    texts = [as_text(fields.take(name), name) for name in COLUMNS]
    for name, text in zip(COLUMNS, texts, strict=True):
        if not text:
            raise InputError(f"the record has no {name!r}.", "Give each a prompt, a chosen and a rejected reply.")
    fields.close(account)
    return texts


def _encode(prompt: str, chosen: str, rejected: str, tokenizer: Tokenizer, seq_len: int) -> np.ndarray:
    first, *others = tokenizer.encode(prompt)
    sequences = np.zeros((2, seq_len + 1), np.uint32)
    for sequence, reply in zip(sequences, tokenizer.encode_many([chosen, rejected], opening=False), strict=True):
        tokens = [first | STARTS, *others, *(each | TRAINED for each in (*reply, tokenizer.eos))]
        if len(tokens) > len(sequence):
            raise InputError(f"the pair has {len(tokens):,} tokens.", "Raise --seq-len.")
        sequence[: len(tokens)] = tokens
    return sequences


registry.TASKS["dpo"] = Preference

if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))
