"""Prepares a run from a mesh-transformer-jax config: from scratch, from a checkpoint, or where its run broke off."""

import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from meshwright.compat.mtj.config import MtjConfig
from meshwright.compat.mtj.files import last_listed
from meshwright.compat.mtj.layout import MOMENTS, decoder_config
from meshwright.compat.mtj.model import MtjModel, as_mtj
from meshwright.compat.mtj.record_corpus import RecordCorpus, loader_position, training_files
from meshwright.compat.mtj.task import Meter, MtjObjective, scheduled_rate
from meshwright.config import Config, revised
from meshwright.errors import InputError
from meshwright.io.buckets import locate
from meshwright.io.terminal import counted
from meshwright.models.decoder.family import FreshModel, ModelSource, digest
from meshwright.nn.weights import Arrays, Weight
from meshwright.store.run_folder import RunFolder
from meshwright.store.sources import blueprint_for, open_model, open_tokenizer, original_tokenizer, tokenizer_folder
from meshwright.tasks.next_token.setup import DecoderRecipe, from_anywhere, lora_targets
from meshwright.text.tokenizer import Tokenizer
from meshwright.training.metrics import wandb_is_ready
from meshwright.training.task import Record


class MtjRecipe(DecoderRecipe):
    corpus: RecordCorpus
    # As in the original, whose schedule does not depend on the length of the run.
    adjustable: tuple[str, ...] = (
        *("steps", "optimizer.lr", "optimizer.warmup_steps", "optimizer.weight_decay"),
        *("mtj.total_steps", "mtj.lr", "mtj.end_lr", "mtj.warmup_steps", "mtj.anneal_steps", "mtj.weight_decay"),
    )

    def __init__(self, config: Config, mtj: MtjConfig, scan: bool, run: RunFolder | None) -> None:
        """`run` is where it will train, unless what that holds is to be overwritten."""
        self._mtj, self._path, self._seed, self.notes = mtj, config.model.path, config.seed, []
        self._known_origin: str | None = None
        if config.data.seq_len != mtj.seq or config.data.weights or config.steps is None:
            raise InputError(
                "A mesh-transformer-jax config takes no data.seq_len, data.weights or epochs.",
                "Set seq or total_steps, or use: meshwright finetune CHECKPOINT DATA --config CONFIG",
            )
        files = training_files(config)
        start = self._inherited_start(config, run) or self._new_start(config, run, files)
        done = max(start["step"], (run and run.checkpoints.latest()) or 0)
        if config.steps < done or config.steps == start["step"]:
            raise InputError(
                f"The run has taken {counted(done, 'step')} already, and total_steps is {config.steps:,}.",
                "Raise total_steps, or start a new run from it with --tune-model-path and another --out.",
            )
        if config.lora.rank and self._path is None:
            raise InputError("LoRA adapts trained weights, and this run has none.", "Add --tune-model-path.")
        self.tokenizer = self._open_tokenizer(config, run)
        settled = {
            "model.path": self._path,
            "model.architecture": None if self._path else mtj.described,
            "model.tokenizer": from_anywhere(config.model.tokenizer),
            "start": start,
            "data.path": [str(locate(name)) for name in config.data.path],
            "data.validation_path": [str(locate(name)) for name in config.data.validation_path],
            "lora.targets": lora_targets(config.lora, gated_mlp=False),
            "lora.alpha": config.lora.alpha or 2 * config.lora.rank or None,
            "compute.scan": scan if config.compute.scan is None else config.compute.scan,
            "samples.max_tokens": config.samples.max_tokens if self.tokenizer.folder else 0,
            "wandb_project": config.wandb_project if wandb_is_ready() else None,
        }
        self.config = revised(config, settled)
        self.corpus = RecordCorpus(self.config, mtj, files)
        self.validation_sets = {f"val/loss_{name}": rows for name, rows in self.corpus.validation_sets.items()}
        self.objective = MtjObjective(blueprint_for(decoder_config(mtj), self.config), self.config, mtj)
        self.facts = self._facts()
        self.notes += self._differences(config)

    @functools.cached_property
    def _source(self) -> ModelSource:  # type: ignore[override]
        """Opened only if needed: a run that has its own checkpoint outlives the one that it started from."""
        if self._path is None:
            return FreshModel(self._mtj.described, self.tokenizer, self._seed)
        return as_mtj(open_model(self._path, self._mtj.model_dump()), self._mtj)

    def _inherited_start(self, config: Config, run: RunFolder | None) -> dict[str, Any] | None:
        """The original continues a run when --tune-model-path is left out. Here it may also be repeated."""
        if not (run and run.exists()):
            return None
        stored, origin = run.read()
        if not isinstance(stored, Config):
            return None
        same = self._path is None or str(locate(self._path)) == stored.model.path
        has_steps = run.checkpoints.latest() is not None
        if stored.mtj is None or not same or (self._path and config.start.fresh_opt != stored.start.fresh_opt):
            return None
        if not has_steps and stored.mtj.described != self._mtj.described:
            return None
        self._path, self._known_origin = stored.model.path, origin["model"] if has_steps else None
        return stored.start.model_dump()

    def _new_start(self, config: Config, run: RunFolder | None, files: list[Path]) -> dict[str, Any]:
        start = config.start.model_dump()
        if self._path is None and run and (interrupted := last_listed(run.location)):
            self._path = str(interrupted.folder)
            state, place = interrupted.aux.get("train_loader"), str(run.location / "meta.json")
            start["file"], start["record"] = loader_position(state, files, config.batch_size or 0, place)
            start["step"] = interrupted.step
            if state is None:
                self.notes.append(f"{place} does not say how far the data was read, so it starts at its first record.")
        if self._path is None:
            return start
        source = self._source
        self._path = source.reference
        keeps_moments = not (config.start.fresh_opt or config.lora.rank) and config.optimizer.name == "adamw"
        start["adam_count"] = (source.adam_count or 0) if keeps_moments else 0
        if keeps_moments and source.adam_count is None:
            self.notes.append("The checkpoint has no optimiser state, so Adam starts afresh.")
        if isinstance(source, MtjModel) and source.num_shards != self._mtj.cores_per_replica:
            self.notes.append(
                f"The checkpoint has {counted(source.num_shards, 'shard')}. "
                f"It trains as on the config's cores_per_replica of {self._mtj.cores_per_replica}."
            )
        return start

    def _open_tokenizer(self, config: Config, run: RunFolder | None) -> Tokenizer:
        if config.model.tokenizer:
            return Tokenizer(tokenizer_folder(config.model.tokenizer))
        if self._known_origin and run and (run.model_folder / "tokenizer.json").exists():
            return Tokenizer(run.model_folder)
        if self._path and not self._known_origin:
            return open_tokenizer(self._source)
        return original_tokenizer(self._mtj.n_vocab, "The model")

    def _facts(self) -> dict[str, str]:
        config, mtj, rows = self.config, self._mtj, self.corpus.training
        assert config.steps and config.batch_size
        first, num_files = config.start.step, len(self.corpus.files)
        files = counted(num_files, "file")
        files = files if rows.num_files_read == num_files else f"the {rows.num_files_read} of {files} that are needed"
        moments = f"; Adam's moments after {counted(config.start.adam_count, 'step')}" * bool(config.start.adam_count)
        return {
            "Model": f"{self._path or 'from scratch'}: {mtj.pe} positions, {mtj.norm}, "
            f"{self._describe_weights()}{moments}",
            "Data": f"{counted(rows.num_rows, 'record')} of {mtj.seq:,} tokens in {files}, read in order; "
            f"{self.corpus.num_validation_rows:,} to validate on",
            "Schedule": f"steps {first + 1:,} to {config.steps:,}, of {counted(config.batch_size, 'record')} each "
            f"({(config.steps - first) * config.batch_size / rows.num_rows:,.2f} passes); "
            f"{config.optimizer.name} at {config.optimizer.lr or 0:g}",
        }

    def _differences(self, given: Config) -> list[str]:
        mtj = self._mtj
        notes = {
            "early_cast is ignored: trained weights stay in float32, as bfloat16 rounds small updates away.": (
                mtj.early_cast
            ),
            "layernorm-desync trains as layernorm: no unsharded model can follow shards that drift apart.": (
                mtj.norm == "layernorm-desync" and mtj.cores_per_replica > 1
            ),
            "As in device_train.py, eval_harness_tasks are not run. For those, use: meshwright eval --config": (
                mtj.eval_harness_tasks
            ),
            "val_batches is 0, so val_set is not used.": mtj.val_set and not mtj.val_batches,
            'Nothing is logged to Weights & Biases. For that, install ".[wandb]" and run: wandb login': (
                given.wandb_project and not self.config.wandb_project
            ),
        }
        return [text for text, applies in notes.items() if applies]

    def origin(self) -> dict[str, str]:
        return {
            "model": self._known_origin or self._source.fingerprint(),
            "architecture": digest(self._mtj.described),
            "data": self.corpus.fingerprint,
        }

    def load_moments(self, moments: Mapping[str, Weight], mesh: Mesh) -> Arrays | None:
        if not self.config.start.adam_count:
            return None
        loaded = {moment: self._source.load_moment(moment, self.objective.trained, mesh) for moment in MOMENTS}
        return {f"{moment}.{name}": array for moment, arrays in loaded.items() for name, array in arrays.items()}

    def learning_rate(self, done: int) -> float:
        return scheduled_rate(self.config, self._mtj, done)

    def meter(self, history: Iterable[Record]) -> Callable[[Record], Record]:
        return Meter(self._mtj, self.config.batch_size or 0, history)
