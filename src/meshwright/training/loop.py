"""The training loop. A recipe supplies the model, the batches and the loss; this owns the rest."""

import collections
import dataclasses
import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.errors import MeshwrightError
from meshwright.io.terminal import duration, per_second, progress, say
from meshwright.nn.weights import Arrays
from meshwright.parallel import debugging, hosts
from meshwright.parallel.feed import place, prefetched
from meshwright.parallel.host_memory import release_freed_memory
from meshwright.parallel.watchdog import watchdog
from meshwright.store.run_folder import RunFolder
from meshwright.training.metrics import MetricsLog
from meshwright.training.planner import CompiledStep
from meshwright.training.report import write_report
from meshwright.training.step import State, model_of
from meshwright.training.stopping import Ballot, stop_requests
from meshwright.training.task import Glimpsing, Recipe, Record

_CHECKPOINT_INTERVAL_S = 600
_REPORT_INTERVAL_S = 60  # The report reads the whole log, so not every checkpoint renews it.
_MOST_GLIMPSES = 10


class Loop:
    def __init__(self, recipe: Recipe, compiled: CompiledStep, run: RunFolder, peak_flops: float) -> None:
        config = recipe.config
        assert config.steps and config.batch_size
        self._recipe, self._config, self._run, self._peak_flops = recipe, config, run, peak_flops
        self._program, self._step = compiled.program, compiled.executable
        self._num_steps, self._batch_size = config.steps, config.batch_size
        self._recent_s: collections.deque[float] = collections.deque(maxlen=20)
        self._clock, self.done = 0.0, config.first_step
        self._waited_s = 0.0  # For input, since a step was last read.
        self._report_due = 0.0
        self._progress: Callable[[], None] = lambda: None

        objective, execution = recipe.objective, self._program.execution
        self._units_per_example = objective.tokens_per_example if objective.unit == "tokens" else 1
        self._frozen = recipe.load(objective.frozen, execution.mesh, execution.dtype)
        self._state: State
        if run.checkpoints.latest():
            self.done, self._state = run.checkpoints.restore_newest(self._program.abstract_state())
            say("Resuming", f"from step {self.done:,}")
        else:
            weights = recipe.load({**objective.trained, **objective.buffers}, execution.mesh, jnp.float32)
            moments = recipe.load_moments(self._program.optimizer.state, execution.mesh)
            self._state = self._program.first_state(weights, config.seed, moments, self.done)

    def train(self) -> None:
        hosts.barrier()  # Weights load at different speeds, and new links between hosts wait only so long.
        with watchdog(hosts.hang_limit_s() if hosts.count() > 1 else None) as self._progress:
            self._train()

    def _train(self) -> None:
        with MetricsLog(self._run, self._config, self.done) as log:
            if self.done == self._config.first_step:
                losses = self._validate()
                self._run.update_summary(before={"validation_loss": None} | losses | self._showing(trained=False))
                if losses:
                    say("Held out", f"{self._held_out(losses)} before training")
                    log.plot({"step": self.done, **losses})
            release_freed_memory()
            try:
                with stop_requests() as stop, progress("Training", self._num_steps, announce=True) as update:
                    self._take_steps(log, stop, update)
                    self._run.checkpoints.wait()  # While a signal still asks for no more than a clean stop.
            finally:
                self._run.checkpoints.wait()
        if self.done < self._num_steps:
            raise MeshwrightError(
                f"Stopped on request, and saved at step {self.done:,}.", "Run the same command to resume."
            )
        self._run.update_summary(after=self._showing(trained=True))

    def _take_steps(self, log: MetricsLog, stop: threading.Event, update: Callable[[float, str], None]) -> None:
        config = self._config
        self._clock = saved_at = time.perf_counter()
        pending: Arrays | None = None
        ballot, saved_step = Ballot(), self.done
        meter = self._recipe.meter(self._run.read_metrics())

        def record(metrics: Arrays, validate: bool = False) -> None:
            figures = meter(self._read(metrics)) | (self._validate() if validate else {})
            log.write(figures)
            update(self.done, self._status(figures))
            if "validation_loss" in figures:
                say("Held out", f"{self._held_out(figures)} at step {self.done:,}")

        for step, inputs in enumerate(self._feed(), self.done + 1):
            debugging.before_step()
            self._state, metrics = self._step(self._state, self._frozen, *inputs)
            # A step's figures are read once the next is queued, so the devices never wait for the host.
            if pending is not None:
                record(pending)
            pending = metrics

            stopping, overdue = ballot.any(stop.is_set(), time.perf_counter() - saved_at > _CHECKPOINT_INTERVAL_S)
            last, overdue = step == self._num_steps, overdue and step > saved_step + 1
            validate = last or bool(config.validate_every and step % config.validate_every == 0)
            save = last or stopping or (step % config.checkpoint_every == 0 if config.checkpoint_every else overdue)
            save = save or bool(config.keep_every and step % config.keep_every == 0)
            if save or (validate and (self._recipe.validation_sets or isinstance(self._recipe, Glimpsing))):
                record(pending, validate)
                if validate and not last:
                    self._glimpse()
                if save:
                    self._save(log)
                    saved_at, saved_step = time.perf_counter(), step
                pending, self._clock = None, time.perf_counter()
            if stopping:
                return

    def _feed(self) -> Iterator[tuple[Arrays, jax.Array]]:
        asked = time.perf_counter()
        for inputs in prefetched(self._inputs, range(self.done, self._num_steps)):
            self._waited_s += time.perf_counter() - asked
            yield inputs
            asked = time.perf_counter()

    def _positions(self, index: int) -> range:
        return range(index * self._batch_size, (index + 1) * self._batch_size)

    def _inputs(self, index: int) -> tuple[Arrays, jax.Array]:
        program = self._program
        batch = place(self._recipe.training_batch, self._positions(index), program, program.num_micro_batches)
        rate = np.float32(self._recipe.learning_rate(index))
        return batch, hosts.everywhere(rate, program.execution.sharding())

    def _read(self, metrics: Arrays) -> Record:
        """Waits for the oldest step that is still unread."""
        figures = {name: float(value) for name, value in jax.device_get(metrics).items()}
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        self._recent_s.append(seconds)
        self.done += 1
        self._progress()
        for name in ("loss", "grad_norm"):
            self._require_finite(
                f"The {name.replace('grad_', 'gradient ')} is {figures[name]}", math.isfinite(figures[name])
            )
        objective, rate = self._recipe.objective, self._batch_size / seconds
        unit, waited_s, self._waited_s = objective.unit, self._waited_s, 0.0
        return {
            "step": self.done,
            "loss": figures.pop("loss"),
            **figures,
            **({"micro_batch_size": self._program.micro_batch_size} if "micro_grad_norm" in figures else {}),
            f"trained_{unit}": round(figures[f"trained_{unit}"]),
            f"{unit}_per_second": round(rate * self._units_per_example, 2),
            "input_wait_seconds": round(waited_s, 4),
            "share_of_peak": round(rate * objective.flops_per_example / self._peak_flops, 4),
            "time": round(time.time(), 3),
        }

    def _require_finite(self, finding: str, finite: bool) -> None:
        if finite:
            return
        self._run.checkpoints.wait()
        kept = self._run.checkpoints.latest()
        raise MeshwrightError(
            f"{finding} at step {self.done}, whose batch is {self._recipe.describe(self._positions(self.done - 1))}. "
            + (f"The checkpoint of step {kept} is kept." if kept else "No checkpoint had been written."),
            f"Start a new run with a lower learning rate (--lr, or optimizer.lr). "
            f"To see the batch, add --show-batch --show-step {self.done} to this command; "
            "to find the operation, --debug-nans.",
        )

    def _status(self, figures: Record) -> str:
        seconds = statistics.median(self._recent_s)
        objective, rate = self._recipe.objective, self._batch_size / seconds
        return (
            f"{self.done:,}/{self._num_steps:,}  loss {figures['loss']:.4f}  "
            f"{per_second(rate * self._units_per_example)} {'tok' if objective.unit == 'tokens' else 'examples'}/s  "
            f"{rate * objective.flops_per_example / self._peak_flops:.0%} of peak  "
            f"{duration(seconds * (self._num_steps - self.done))} left"
        )

    def _save(self, log: MetricsLog) -> None:
        self._require_finite(
            "The weights are no longer finite", bool(jax.device_get(_all_finite(self._state["weights"])))
        )
        log.sync()
        if time.monotonic() >= self._report_due:
            write_report(self._run)
            self._report_due = time.monotonic() + _REPORT_INTERVAL_S
        self._run.publish()
        self._run.checkpoints.save(self.done, self._state, self._config.keep_checkpoints, self._config.keep_every)

    def _validate(self) -> dict[str, float]:
        """Each set's loss, and as `validation_loss` that of all together, with their scores."""
        sums = {name: self._summed_loss(positions) for name, positions in self._recipe.validation_sets.items()}
        if not sums:
            return {}
        sums["validation_loss"] = np.sum(list(sums.values()), 0)
        losses = {name: float(total / count) for name, (total, count, *_) in sums.items()}
        _, count, *scores = sums["validation_loss"]
        losses |= {
            f"validation_{name}": float(total / count)
            for name, total in zip(self._recipe.objective.scores, scores, strict=True)
        }
        loss = losses["validation_loss"]
        if self.done > self._config.first_step:
            self._require_finite(f"The held-out loss is {loss}", math.isfinite(loss))
        elif not math.isfinite(loss):
            raise MeshwrightError(
                f"The held-out loss is {loss} before the first step.",
                "The model's weights are damaged; fetch them again.",
            )
        return losses

    def _held_out(self, figures: Record) -> str:
        return ", ".join(
            f"{name} {figures[f'validation_{name}']:.4f}" for name in ("loss", *self._recipe.objective.scores)
        )

    def _summed_loss(self, positions: range) -> np.ndarray:
        """With the number of targets, and the summed scores."""
        program, weights = self._program, model_of(self._state) | self._frozen
        size = min(self._batch_size, program.micro_batch_size * program.micro_batches_a_loss)

        def batch(start: int) -> Arrays:
            self._progress()
            wanted = range(start, min(start + size, positions.stop))
            return place(self._recipe.validation_batch, wanted, program, program.micro_batches_a_loss)

        sums = [self._program.validate(weights, each) for each in prefetched(batch, positions[::size])]
        return np.array(jax.device_get(sums), np.float64).sum(0)

    def _glimpse(self) -> None:
        """The report keeps a few from all through the run, and is written anew so that they can be watched."""
        if not isinstance(self._recipe, Glimpsing):
            return
        gallery = self._recipe.glimpse(
            model_of(self._state) | self._frozen, self._program.execution, f"Step {self.done:,}"
        )
        self._progress()
        if gallery:
            earlier = [each for each in self._run.read_summary().get("during", []) if each["step"] < self.done]
            by_part = {each["step"] * _MOST_GLIMPSES // self.done: each for each in reversed(earlier)}
            kept = [*reversed(by_part.values()), {"step": self.done, **dataclasses.asdict(gallery)}]
            self._run.update_summary(during=kept)
            write_report(self._run)

    def _showing(self, trained: bool) -> dict[str, list[Record]]:
        model = model_of(self._state) | self._frozen, self._program.execution
        shown: dict[str, list[Any]] = {
            "samples": self._recipe.samples(*model),
            "exhibits": self._recipe.exhibits(*model, trained),
        }
        return {kind: [dataclasses.asdict(each) for each in items] for kind, items in shown.items()}


@jax.jit
def _all_finite(weights: Arrays) -> jax.Array:
    return jnp.isfinite(sum(each.sum() for each in weights.values()))
