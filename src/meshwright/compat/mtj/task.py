"""mesh-transformer-jax's loss, schedule and metrics."""

import collections
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import jax

from meshwright.compat.mtj.config import MtjConfig
from meshwright.compat.mtj.layout import with_copies
from meshwright.compat.mtj.model import MtjModel
from meshwright.config.language import LanguageConfig
from meshwright.config.run import FREE_KEYS
from meshwright.errors import InputError
from meshwright.io.buckets import locate, names_in
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.loader import ModelLoader
from meshwright.nn.head import Head, ZLoss
from meshwright.nn.weights import Arrays
from meshwright.parallel.sharding import Execution
from meshwright.store.bucket_run import open_run
from meshwright.store.run_folder import RunFolder
from meshwright.tasks.next_token.choices import with_model_choices
from meshwright.tasks.next_token.task import NextToken
from meshwright.training.setup import Record, RunSetup

_AVERAGED = ("noise/G_noise", "noise/S_noise")
_CALM_SQUARED_NORM = 2  # The original keeps the large gradients of the first steps out of its averages.


class MtjTask(NextToken):
    free_keys = (
        *FREE_KEYS,
        *("mtj.bucket", "mtj.model_dir", "mtj.train_set", "mtj.val_", "mtj.ckpt_every", "mtj.keep_every", "mtj.name"),
        *("mtj.wandb_project", "mtj.comment", "mtj.eval_harness_tasks", "mtj.noise_scale_alpha", "mtj.early_cast"),
    )
    # As in the original, whose schedule does not depend on the length of the run.
    adjustable_keys = (
        *("steps", "optimizer.lr", "optimizer.warmup_steps", "optimizer.weight_decay"),
        *("mtj.total_steps", "mtj.lr", "mtj.end_lr", "mtj.warmup_steps", "mtj.anneal_steps", "mtj.weight_decay"),
    )
    foreign_run_marker = "meta.json"
    wandb_is_optional = True  # The original's configs name a project whether or not their owner uses one.

    def __init__(self, model: DecoderModel, config: LanguageConfig) -> None:
        super().__init__(model, config)
        mtj = config.mtj
        assert mtj
        self.z_loss = ZLoss(config.z_loss, below_top=True)
        self.trained = with_copies(self.trained, mtj, mtj.cores_per_replica)
        self.noise_batch_size = mtj.micro_batch_size if mtj.gradient_accumulation_steps > 1 else None

    @classmethod
    def abstract(cls, config: LanguageConfig, loader: ModelLoader) -> Self:
        assert config.mtj
        model = MtjModel.from_architecture(config.mtj.described, config.seed)
        return cls(model, with_model_choices(config, model.config, scan=True))

    @classmethod
    def prepare(cls, config: LanguageConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
        from meshwright.compat.mtj.setup import prepare

        return prepare(config, loader, run, scan)

    @classmethod
    def find_run(cls, config: LanguageConfig, out: str | Path | None) -> RunFolder:
        """`out` stands for the config's `model_dir`, or for a bucket that holds that folder."""
        assert config.mtj
        if out is None:
            try:
                return open_run(config.mtj.location)
            except InputError as error:
                raise InputError(error.problem, f"Train into a local folder with --out. Or: {error.fix}") from error
        run = open_run(out)
        inner = locate(out) / (config.mtj.model_dir or "").strip("/")
        return open_run(inner) if not run.exists() and "meta.json" in names_in(inner) else run

    @property
    def identity(self) -> None:
        """Its step reads more of the config than `NextToken` accounts for."""

    def head_terms(
        self, head: Head, hidden: jax.Array, targets: jax.Array, shares: jax.Array, z_loss: ZLoss, execution: Execution
    ) -> Arrays:
        terms = super().head_terms(head, hidden, targets, shares, z_loss, execution)
        head, hidden = jax.lax.stop_gradient((head, hidden[:, -1:]))
        last, _ = head.loss(hidden, targets[:, -1:], shares[:, -1:] * targets.shape[1], ZLoss(), execution)
        # The original adds a sequence's mean z-loss to each of its positions.
        return terms | {"last_loss": last + terms.get("z_loss", 0.0)}


def scheduled_rate(config: LanguageConfig, mtj: MtjConfig, done: int) -> float:
    """Unlike our own, this warm-up starts at zero."""
    peak = config.optimizer.lr or 0.0
    warmup = config.optimizer.warmup_steps or 0
    anneal = mtj.anneal_steps or 0
    warm = min(done / warmup, 1) if warmup else 1
    annealed = min(max(done - warmup, 0) / (anneal or 1), 1)
    return peak * warm - (peak - (mtj.end_lr or 0.0)) * (1 - math.cos(math.pi * annealed)) / 2


class Meter:
    """Adds the original's metrics to a step's. The noise scale is McCandlish et al. 2018, appendix A.1."""

    def __init__(self, mtj: MtjConfig, batch_size: int, history: Iterable[Record]) -> None:
        self._mtj = mtj
        self._batch_size = batch_size
        last = collections.deque((each for each in history if f"{_AVERAGED[0]}_avg" in each), maxlen=1)
        self._averages = {name: each[f"{name}_avg"] for each in last for name in _AVERAGED}

    def __call__(self, record: Record) -> Record:
        record = dict(record)
        noise = self._noise(record) if "micro_grad_norm" in record else {}
        sequences = record["step"] * self._batch_size
        speed = record["tokens_per_second"]
        return record | {
            **{f"train/{name}": record[name] for name in ("loss", "last_loss", "grad_norm", "learning_rate")},
            "train/tokens_per_sec": speed,
            "train/steps_per_sec": speed / (self._batch_size * self._mtj.seq),
            "sequences_processed": sequences,
            "tokens_processed": sequences * self._mtj.seq,
            **noise,
        }

    def _noise(self, record: Record) -> Record:
        # Batches are counted in the config's micro-batches, whichever size the devices took at once.
        small, big = (size / self._mtj.micro_batch_size for size in (record.pop("micro_batch_size"), self._batch_size))
        of_small = record.pop("micro_grad_norm") ** 2
        of_big = record["grad_norm"] ** 2
        signal = (big * of_big - small * of_small) / (big - small)
        spread = (of_small - of_big) / (1 / small - 1 / big)
        found = dict(zip(_AVERAGED, (signal, spread), strict=True))
        if of_big >= _CALM_SQUARED_NORM:
            return found
        alpha = self._mtj.noise_scale_alpha
        self._averages = {
            name: (1 - alpha) * self._averages.get(name, new) + alpha * new for name, new in found.items()
        }
        signal, spread = self._averages.values()
        found |= {f"{name}_avg": value for name, value in self._averages.items()}
        return found | ({"noise/B_simple": spread / signal} if signal else {})
