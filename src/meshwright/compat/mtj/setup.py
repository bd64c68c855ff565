"""Prepares a run from a mesh-transformer-jax config: from scratch, from a checkpoint, or where its run broke off."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.compat.mtj.config import MtjConfig, MtjStart
from meshwright.compat.mtj.files import last_listed
from meshwright.compat.mtj.layout import MOMENTS
from meshwright.compat.mtj.model import MtjModel, as_mtj
from meshwright.compat.mtj.record_corpus import RecordCorpus, loader_position, training_files
from meshwright.compat.mtj.task import Meter, MtjTask, scheduled_rate
from meshwright.compat.mtj.weight_sources import CheckpointWeights, adam_count, load_moment
from meshwright.config.language import LanguageConfig
from meshwright.config.load import revised
from meshwright.errors import InputError
from meshwright.io.buckets import locate
from meshwright.io.terminal import counted
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.loader import ModelLoader
from meshwright.nn.weights import Arrays, Weights
from meshwright.store.run_folder import RunFolder
from meshwright.store.weight_source import WeightSource
from meshwright.tasks.next_token.batches import TokenBatches
from meshwright.tasks.next_token.choices import with_model_choices
from meshwright.tasks.next_token.samples import generate_samples
from meshwright.training.metrics import wandb_is_ready
from meshwright.training.setup import RunSetup


class _InheritedWeights(WeightSource):
    """Opened only if needed: a run that has its own checkpoint outlives the one that it started from."""

    def __init__(self, reference: str | None, fingerprint: str, open_model: Callable[[], MtjModel]) -> None:
        self.reference = reference
        self._fingerprint = fingerprint
        self._open_model = functools.cache(open_model)

    def fingerprint(self) -> str:
        return self._fingerprint

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        return self._open_model().load(weights, mesh, dtype)


def prepare(given: LanguageConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
    mtj = given.mtj
    assert mtj
    if given.data.seq_len != mtj.seq or given.data.weights or given.steps is None:
        raise InputError(
            "A mesh-transformer-jax config takes no data.seq_len, data.weights or epochs.",
            "Set seq or total_steps, or use: meshwright finetune CHECKPOINT DATA --config CONFIG",
        )
    files = training_files(given)
    notes: list[str] = []
    model, start = _continued(given, mtj, loader, run) or _begun(given, mtj, loader, run, files, notes)
    done = max(start.step, (run and run.checkpoints.latest()) or 0)
    if given.steps < done or given.steps == start.step:
        raise InputError(
            f"The run has taken {counted(done, 'step')} already, and total_steps is {given.steps:,}.",
            "Raise total_steps, or start a new run from it with --tune-model-path and another --out.",
        )
    path = model.weights.reference
    if given.lora.rank and path is None:
        raise InputError("LoRA adapts trained weights, and this run has none.", "Add --tune-model-path.")
    model.tokenizer = model.open_tokenizer(given.model.tokenizer)

    choices = {
        "model.path": path,
        "model.architecture": None if path else mtj.described,
        "start": start.model_dump(),
        "data.path": [str(locate(name)) for name in given.data.path],
        "data.validation_path": [str(locate(name)) for name in given.data.validation_path],
        "samples.max_tokens": given.samples.max_tokens if model.tokenizer.folder else 0,
        "wandb_project": given.wandb_project if wandb_is_ready() else None,
    }
    config = with_model_choices(revised(given, choices), model.config, scan)
    task = MtjTask(model, config)
    corpus = RecordCorpus(config, mtj, files)
    validation_sets = {f"val/loss_{name}": positions for name, positions in corpus.validation_sets.items()}

    def first_moments(mesh: Mesh) -> Arrays:
        loaded = {moment: load_moment(model.weights, moment, task.trained, mesh) for moment in MOMENTS}
        return {f"{moment}.{name}": array for moment, arrays in loaded.items() for name, array in arrays.items()}

    return RunSetup(
        task,
        TokenBatches(corpus, model.tokenizer, {"data": corpus.fingerprint}, validation_sets),
        _facts(task, mtj, corpus),
        notes + _differences(mtj, lost_wandb=bool(given.wandb_project and not config.wandb_project)),
        samples=functools.partial(generate_samples, task, corpus),
        learning_rate=functools.partial(scheduled_rate, config, mtj),
        first_moments=first_moments if start.adam_count else None,
        meter=functools.partial(Meter, mtj, config.batch_size or 0),
    )


def _open(path: str | None, mtj: MtjConfig, seed: int, loader: ModelLoader) -> MtjModel:
    if path is None:
        return MtjModel.from_architecture(mtj.described, seed)
    return as_mtj(loader.open(DecoderModel, path, mtj.model_dump()), mtj)


def _continued(
    config: LanguageConfig, mtj: MtjConfig, loader: ModelLoader, run: RunFolder | None
) -> tuple[MtjModel, MtjStart] | None:
    """If the folder holds this very run. The original continues one when --tune-model-path is left out.

    Here that option may also be repeated.
    """
    if not (run and run.exists()):
        return None
    stored, origin = run.read()
    if not isinstance(stored, LanguageConfig) or stored.mtj is None:
        return None
    path = config.model.path
    if path and (str(locate(path)) != stored.model.path or config.start.fresh_opt != stored.start.fresh_opt):
        return None
    open_model = functools.partial(_open, stored.model.path, mtj, config.seed, loader)
    if run.checkpoints.latest() is None:
        return (open_model(), stored.start) if stored.mtj.described == mtj.described else None
    model = MtjModel(mtj.described, "The config", run.model_folder)
    model.weights = _InheritedWeights(stored.model.path, origin["model"], open_model)
    return model, stored.start


def _begun(
    config: LanguageConfig,
    mtj: MtjConfig,
    loader: ModelLoader,
    run: RunFolder | None,
    files: list[Path],
    notes: list[str],
) -> tuple[MtjModel, MtjStart]:
    path = config.model.path
    start = config.start.model_dump()
    if path is None and run and (interrupted := last_listed(run.location)):
        path = str(interrupted.folder)
        state = interrupted.aux.get("train_loader")
        place = str(run.location / "meta.json")
        start["file"], start["record"] = loader_position(state, files, config.batch_size or 0, place)
        start["step"] = interrupted.step
        if state is None:
            notes.append(f"{place} does not say how far the data was read, so it starts at its first record.")

    model = _open(path, mtj, config.seed, loader)
    if path is not None:
        count = adam_count(model.weights)
        keeps_moments = not (config.start.fresh_opt or config.lora.rank) and config.optimizer.name == "adamw"
        start["adam_count"] = (count or 0) if keeps_moments else 0
        if keeps_moments and count is None:
            notes.append("The checkpoint has no optimiser state, so Adam starts afresh.")
    if isinstance(model.weights, CheckpointWeights) and model.weights.state.num_shards != mtj.cores_per_replica:
        notes.append(
            f"The checkpoint has {counted(model.weights.state.num_shards, 'shard')}. "
            f"It trains as on the config's cores_per_replica of {mtj.cores_per_replica}."
        )
    return model, MtjStart(**start)


def _facts(task: MtjTask, mtj: MtjConfig, corpus: RecordCorpus) -> dict[str, str]:
    config = task.config
    assert config.steps and config.batch_size
    records = corpus.training
    files = counted(len(corpus.files), "file")
    if records.num_files_read < len(corpus.files):
        files = f"the {records.num_files_read} of {files} that are needed"
    moments = f"; Adam's moments after {counted(config.start.adam_count, 'step')}" if config.start.adam_count else ""
    passes = (config.steps - config.first_step) * config.batch_size / records.num_rows
    return {
        "Model": f"{config.model.path or 'from scratch'}: {mtj.pe} positions, {mtj.norm}, "
        f"{task.describe_weights()}{moments}",
        "Data": f"{counted(records.num_rows, 'record')} of {mtj.seq:,} tokens in {files}, read in order; "
        f"{corpus.num_validation_sequences:,} to validate on",
        "Schedule": f"steps {config.first_step + 1:,} to {config.steps:,}, of {counted(config.batch_size, 'record')} "
        f"each ({passes:,.2f} passes); {config.optimizer.name} at {config.optimizer.lr or 0:g}",
    }


def _differences(mtj: MtjConfig, lost_wandb: bool) -> list[str]:
    notes = []
    if mtj.early_cast:
        notes.append("early_cast is ignored: trained weights stay in float32, as bfloat16 rounds small updates away.")
    if mtj.norm == "layernorm-desync" and mtj.cores_per_replica > 1:
        notes.append("layernorm-desync trains as layernorm: no unsharded model can follow shards that drift apart.")
    if mtj.eval_harness_tasks:
        notes.append("As in device_train.py, eval_harness_tasks are not run. For those, use: meshwright eval --config")
    if mtj.val_set and not mtj.val_batches:
        notes.append("val_batches is 0, so val_set is not used.")
    if lost_wandb:
        notes.append('Nothing is logged to Weights & Biases. For that, install ".[wandb]" and run: wandb login')
    return notes
