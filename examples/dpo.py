"""Direct preference optimisation (Rafailov et al. 2023), as a recipe on Meshwright's loop.

    python examples/dpo.py MODEL pairs.jsonl RUN [KEY=VALUE]...

Each record has a `prompt`, and a `chosen` and a `rejected` reply.
"""

import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from meshwright.store.sources import open_model, open_tokenizer

from meshwright.config.load import finetune_config, revised
from meshwright.config.overrides import parse_overrides
from meshwright.data.order import shuffled
from meshwright.data.tables.records import read_records
from meshwright.data.text.packing import STARTS, TRAINED, unpack
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.models.decoder.weight_sources import blueprint_for
from meshwright.nn.weights import Arrays, fill
from meshwright.parallel.devices import find_hardware
from meshwright.parallel.sharding import Execution
from meshwright.store.run_folder import RunFolder
from meshwright.store.weight_source import digest
from meshwright.tasks.next_token.setup import DecoderRecipe
from meshwright.tasks.next_token.task import NextToken
from meshwright.training.batches import hold_out
from meshwright.training.run import TrainResult, run_recipe
from meshwright.training.setup import PlainRecipe, schedule, schedule_text

BETA = 0.1


class Preference(NextToken):
    """An example is two rows. The reference is the model as it started, frozen."""

    unit, scores = "examples", ("preferred",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.frozen = {f"reference.{name}": spec for name, spec in self.trained.items()}
        self.flops_per_example *= 8 / 3

    def blank(self, num_examples: int) -> dict[str, np.ndarray]:
        return unpack(np.zeros((num_examples, 2, self.tokens_per_example + 1), np.uint32))

    def count(self, batch: Arrays) -> jax.Array:
        return batch["weights"].max((-2, -1)).sum()

    def loss(self, weights: Arrays, batch: Arrays, scale: jax.Array, key: Any, execution: Execution) -> Arrays:
        rows = {name: each.reshape(-1, each.shape[-1]) for name, each in batch.items()}

        def log_likelihoods(prefix: str) -> jax.Array:
            model = fill(self.blueprint, {name: weights[prefix + name] for name in self.trained})
            odds = jax.nn.log_softmax(model.head.logits(model(rows["tokens"], execution), execution))
            own = jax.numpy.take_along_axis(odds, rows["targets"][:, :, None], 2)[:, :, 0]
            return (own * rows["weights"]).sum(1).reshape(-1, 2)

        rewards = BETA * (log_likelihoods("") - log_likelihoods("reference."))
        margins, counted = rewards[:, 0] - rewards[:, 1], batch["weights"].max((1, 2)) * scale
        return {"loss": jax.nn.softplus(-margins) @ counted, "preferred": (margins > 0).astype("float32") @ counted}


class PreferenceRecipe(PlainRecipe, DecoderRecipe):
    def __init__(self, config: Any) -> None:
        self._source, self.notes, length = open_model(config.model.path), [], config.data.seq_len or 128
        self.tokenizer = open_tokenizer(self._source, None, None)
        records = read_records(Path(config.data.path[0]), ("prompt", "chosen", "rejected"), Account())
        self.places, pairs = zip(*((place, self._pair(each, place, length)) for place, each in records), strict=True)
        self.pairs = np.stack(pairs)
        self.training, self.held_out = hold_out(len(pairs), config.data.validation_fraction, self.notes)
        choices = schedule(config, len(self.training), len(self.held_out), batch_size=8, epochs=1, lr=5e-6)
        self.config = revised(config, choices | {"compute.scan": False, "data.seq_len": length})
        self.objective = Preference(blueprint_for(self._source.config, self.config), length, self.config)
        self.validation_sets = {"validation_loss": range(len(self.held_out))} if len(self.held_out) else {}
        self.facts = {"Schedule": schedule_text(self.config, len(self.training), "pair")}

    def _pair(self, record: dict[str, str], place: str, length: int) -> np.ndarray:
        prompt, rows = self.tokenizer.encode(record["prompt"]), np.zeros((2, length + 1), np.uint32)
        for row, reply in zip(
            rows, self.tokenizer.encode_many([record["chosen"], record["rejected"]], opening=False), strict=True
        ):
            words = [prompt[0] | STARTS, *prompt[1:], *(each | TRAINED for each in (*reply, self.tokenizer.eos))]
            if len(words) > len(row):
                raise InputError(f"The pair on {place} has {len(words):,} tokens.", "Raise data.seq_len.")
            row[: len(words)] = words
        return rows

    def origin(self) -> dict[str, str]:
        return {"model": self._source.fingerprint(), "data": digest(self.pairs.tolist())}

    def load(self, weights: Any, mesh: Any, dtype: Any) -> Arrays:
        plain = super().load({name.removeprefix("reference."): spec for name, spec in weights.items()}, mesh, dtype)
        return {name: plain[name.removeprefix("reference.")] for name in weights}

    def _rows(self, positions: np.ndarray) -> np.ndarray:
        return self.training[shuffled(positions, len(self.training), self.config.seed)]

    def training_batch(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        return unpack(self.pairs[self._rows(positions)])

    def validation_batch(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        return unpack(self.pairs[self.held_out[positions]])

    def listing(self, positions: np.ndarray) -> list[dict[str, str]]:
        return [{"file": self.places[row], "label": ""} for row in self._rows(positions)]


def tune(model: str, data: str, out: str, *settings: str, cpu_devices: int | None = None) -> TrainResult:
    config, run = finetune_config(model, [data], {}, parse_overrides(settings)), RunFolder(out)
    if config.lora.rank:
        raise InputError("This example trains every weight.", "Leave lora.rank out.")
    with run.claimed():
        return run_recipe(PreferenceRecipe(config), find_hardware(None, cpu_devices), run, overwrite=False)


if __name__ == "__main__":
    print(f"Last loss {tune(*sys.argv[1:]).loss:.4f}")
