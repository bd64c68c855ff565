"""The one training loop. A task supplies the model and the loss, and `Batches` the examples; this owns the rest."""

import collections
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from meshwright.errors import MeshwrightError
from meshwright.io.signals import on_stop_signals
from meshwright.io.terminal import counted, duration, per_second, progress, say, working
from meshwright.nn.weights import Arrays, Weights
from meshwright.parallel import debugging, hosts
from meshwright.parallel.feed import prefetched
from meshwright.parallel.host_memory import release_freed_memory
from meshwright.parallel.watchdog import watchdog
from meshwright.store.run_folder import RunFolder
from meshwright.training.metrics import MetricsLog
from meshwright.training.optimizer import learning_rate
from meshwright.training.planner import CompiledStep
from meshwright.training.report import write_report
from meshwright.training.setup import Record, RunSetup
from meshwright.training.step import State
from meshwright.training.stopping import SavePolicy

_REPORT_INTERVAL_S = 60  # The report reads the whole log, so not every checkpoint renews it.
_MOST_GALLERIES = 10
_sum = jax.jit(jnp.sum)


class Loop:
    def __init__(
        self, setup: RunSetup, compiled: CompiledStep, run: RunFolder, peak_flops: float, loaded: Arrays
    ) -> None:
        """It takes over the starting weights that are `loaded` already, and loads the others."""
        task = setup.task
        config = task.config
        assert config.steps and config.batch_size
        self._setup = setup
        self._task = task
        self._config = config
        self._num_steps = config.steps
        self._batch_size = config.batch_size
        self._program = compiled.program
        self._step = compiled.executable
        self._run = run

        self._peak_flops = peak_flops
        self._recent_s: collections.deque[float] = collections.deque(maxlen=20)
        self._clock = 0.0
        self._waited_s = 0.0  # For input, since a step was last read.
        self._report_due = 0.0
        self._reassure_watchdog: Callable[[], None] = lambda: None

        execution = self._program.execution

        def load(weights: Weights, dtype: DTypeLike) -> Arrays:
            ready = {name: loaded.pop(name) for name in weights if name in loaded}
            with working("Loading", "the weights"):
                return ready or task.load(weights, execution.mesh, dtype)

        self._frozen = load(task.frozen, execution.dtype)
        self._state: State
        self.done = config.first_step
        if run.checkpoints.latest():
            with working("Loading", "the newest checkpoint"):
                self.done, self._state = run.checkpoints.restore_newest(self._program.abstract_state())
            say("Resuming", f"from step {self.done:,}")
        else:
            weights = load({**task.trained, **task.buffers}, jnp.float32)
            moments = setup.first_moments(execution.mesh) if setup.first_moments else None
            self._state = self._program.first_state(weights, config.seed, moments, self.done)

    def train(self) -> None:
        hosts.barrier()  # Weights load at different speeds, and new links between hosts wait only so long.
        with watchdog(hosts.hang_limit_s() if hosts.count() > 1 else None) as self._reassure_watchdog:
            with MetricsLog(self._run, self._config, self.done) as log:
                if self.done == self._config.first_step:
                    self._measure_before_training(log)
                release_freed_memory()
                try:
                    self._take_steps(log)
                finally:
                    self._run.checkpoints.wait()
            if self.done < self._num_steps:
                raise MeshwrightError(
                    f"Stopped on request, and saved at step {self.done:,}.", "Run the same command to resume."
                )
            self._run.update_summary(after=self._samples_and_figures(trained=True))

    def _measure_before_training(self, log: MetricsLog) -> None:
        losses = self._validate()
        self._run.update_summary(before={"validation_loss": None} | losses | self._samples_and_figures(trained=False))
        if losses:
            say("Held out", f"{self._held_out_text(losses)} before training")
            log.plot({"step": self.done, **losses})

    def _take_steps(self, log: MetricsLog) -> None:
        policy = SavePolicy(self._config, self.done)
        meter = self._setup.meter(self._run.read_metrics()) if self._setup.meter else dict
        with (
            on_stop_signals(policy.request_stop, once=True),
            progress("Training", self._num_steps, announce=True) as bar,
        ):

            def record(metrics: Arrays, validate: bool = False) -> None:
                values = meter(self._read(metrics)) | (self._validate() if validate else {})
                log.write(values)
                bar(self.done, self._status(values))
                if "validation_loss" in values:
                    say("Held out", f"{self._held_out_text(values)} at step {self.done:,}")

            unread: Arrays | None = None
            self._clock = time.perf_counter()
            for step, (batch, rate) in enumerate(self._inputs(), self.done + 1):
                debugging.before_step()
                self._state, metrics = self._step(self._state, self._frozen, batch, rate)
                # A step's metrics are read once the next is queued, so the devices never wait for the host.
                if unread is not None:
                    record(unread)
                unread = metrics

                save, stop = policy.after(step)
                validate = self._validates_at(step)
                if save or validate:
                    record(unread, validate)
                    unread = None
                    if validate and step < self._num_steps:
                        self._add_progress_gallery()
                    if save:
                        self._save(log)
                        policy.saved(step)
                    self._clock = time.perf_counter()
                if stop:
                    break
            self._run.checkpoints.wait()  # While a signal still asks for no more than a clean stop.

    def _inputs(self) -> Iterator[tuple[Arrays, jax.Array]]:
        """Each step's batch and learning rate."""
        program = self._program
        usual_rate = functools.partial(learning_rate, self._config.optimizer, num_steps=self._num_steps)

        def inputs_after(done: int) -> tuple[Arrays, jax.Array]:
            batch = program.place(self._setup.batches.training, self._positions(done), program.num_micro_batches)
            rate = np.float32((self._setup.learning_rate or usual_rate)(done))
            return batch, hosts.everywhere(rate, program.execution.sharding())

        asked = time.perf_counter()
        for inputs in prefetched(inputs_after, range(self.done, self._num_steps)):
            self._waited_s += time.perf_counter() - asked
            yield inputs
            asked = time.perf_counter()

    def _positions(self, done: int) -> range:
        return range(done * self._batch_size, (done + 1) * self._batch_size)

    def _read(self, metrics: Arrays) -> Record:
        """Waits for the oldest step that is still unread."""
        values = {name: float(value) for name, value in jax.device_get(metrics).items()}
        now = time.perf_counter()
        seconds = now - self._clock
        self._clock = now
        self._recent_s.append(seconds)
        self.done += 1
        self._reassure_watchdog()
        self._require_finite(f"The loss is {values['loss']}", math.isfinite(values["loss"]))
        self._require_finite(f"The gradient norm is {values['grad_norm']}", math.isfinite(values["grad_norm"]))

        unit = self._task.unit
        speed, share_of_peak = self._speed(seconds)
        record = {
            "step": self.done,
            "loss": values.pop("loss"),
            **values,
            **({"micro_batch_size": self._program.micro_batch_size} if "micro_grad_norm" in values else {}),
            f"trained_{unit}": round(values[f"trained_{unit}"]),
            f"{unit}_per_second": round(speed, 2),
            "input_wait_seconds": round(self._waited_s, 4),
            "share_of_peak": round(share_of_peak, 4),
            "time": round(time.time(), 3),
        }
        self._waited_s = 0.0
        return record

    def _speed(self, step_s: float) -> tuple[float, float]:
        """In the task's unit a second, and as a share of the hardware's peak."""
        examples = self._batch_size / step_s
        speed = examples * self._task.tokens_per_example if self._task.unit == "tokens" else examples
        return speed, examples * self._task.flops_per_example / self._peak_flops

    def _status(self, values: Record) -> str:
        step_s = statistics.median(self._recent_s)
        speed, share_of_peak = self._speed(step_s)
        return (
            f"{self.done:,}/{self._num_steps:,}  loss {values['loss']:.4f}  "
            f"{per_second(speed)} {'tok' if self._task.unit == 'tokens' else 'examples'}/s  "
            f"{share_of_peak:.0%} of peak  {duration(step_s * (self._num_steps - self.done))} left"
        )

    def _require_finite(self, finding: str, finite: bool) -> None:
        if finite:
            return
        self._run.checkpoints.wait()
        kept = self._run.checkpoints.latest()
        batch = self._setup.batches.describe(self._positions(self.done - 1))
        raise MeshwrightError(
            f"{finding} at step {self.done}, whose batch is {batch}. "
            + (f"The checkpoint of step {kept} is kept." if kept else "No checkpoint had been written."),
            f"Start a new run with a lower learning rate (--lr, or optimizer.lr). "
            f"To see the batch, add --show-batch --show-step {self.done} to this command; "
            "to find the operation, --debug-nans.",
        )

    def _save(self, log: MetricsLog) -> None:
        sums = [jax.device_get(_sum(each)) for each in self._state["weights"].values()]
        self._require_finite("The weights are no longer finite", bool(np.isfinite(sums).all()))
        log.sync()
        if time.monotonic() >= self._report_due:
            write_report(self._run)
            self._report_due = time.monotonic() + _REPORT_INTERVAL_S
        self._run.publish()
        self._run.checkpoints.save(self.done, self._state, self._config.keep_checkpoints, self._config.keep_every)

    @property
    def _model_weights(self) -> Arrays:
        """Those that the run offers for use: the EMA, if it keeps one."""
        state = self._state
        return (state.get("average") or state["weights"] | state.get("buffers", {})) | self._frozen

    def _validates_at(self, step: int) -> bool:
        every = self._config.validate_every
        is_due = step == self._num_steps or bool(every and step % every == 0)
        return is_due and bool(self._setup.batches.validation_sets or self._setup.progress_gallery)

    def _validate(self) -> dict[str, float]:
        """Each set's loss, and as `validation_loss` that of all together, with their scores."""
        sums = {name: self._validation_sums(each) for name, each in self._setup.batches.validation_sets.items()}
        if not sums:
            return {}
        sums["validation_loss"] = np.sum(list(sums.values()), 0)
        losses = {name: float(total / count) for name, (total, count, *_) in sums.items()}
        _, count, *scores = sums["validation_loss"]
        for name, total in zip(self._task.scores, scores, strict=True):
            losses[f"validation_{name}"] = float(total / count)

        loss = losses["validation_loss"]
        if self.done > self._config.first_step:
            self._require_finite(f"The held-out loss is {loss}", math.isfinite(loss))
        elif not math.isfinite(loss):
            raise MeshwrightError(
                f"The held-out loss is {loss} before the first step.",
                "The model's weights are damaged; fetch them again.",
            )
        return losses

    def _validation_sums(self, positions: range) -> np.ndarray:
        """The loss, the number of targets, and the task's scores."""
        program = self._program
        size = min(self._batch_size, program.micro_batch_size * program.micro_batches_per_loss)

        def batch(start: int) -> Arrays:
            self._reassure_watchdog()
            wanted = range(start, min(start + size, positions.stop))
            return program.place(self._setup.batches.validation, wanted, program.micro_batches_per_loss)

        weights = self._model_weights
        with working("Validating", f"on {counted(len(positions), 'held-out example')}"):
            sums = [program.validate(weights, each) for each in prefetched(batch, positions[::size])]
            return np.array(jax.device_get(sums), np.float64).sum(0)

    def _held_out_text(self, values: Record) -> str:
        return ", ".join(f"{name} {values[f'validation_{name}']:.4f}" for name in ("loss", *self._task.scores))

    def _add_progress_gallery(self) -> None:
        """The report keeps a few from all through the run, and is written anew so that they can be watched."""
        if not self._setup.progress_gallery:
            return
        with working("Sampling", "for the report"):
            gallery = self._setup.progress_gallery(self._model_weights, self._program.execution, f"Step {self.done:,}")
        self._reassure_watchdog()
        if gallery:
            earlier = [each for each in self._run.read_summary().get("during", []) if each["step"] < self.done]
            first_of_each_part = {each["step"] * _MOST_GALLERIES // self.done: each for each in reversed(earlier)}
            latest = {"step": self.done, **dataclasses.asdict(gallery)}
            self._run.update_summary(during=[*reversed(first_of_each_part.values()), latest])
            write_report(self._run)

    def _samples_and_figures(self, trained: bool) -> dict[str, list[Record]]:
        setup = self._setup
        execution = self._program.execution
        with working("Sampling", "for the report"):
            samples = setup.samples(self._model_weights, execution) if setup.samples else []
            figures = setup.figures(self._model_weights, execution, trained) if setup.figures else []
        return {
            "samples": [{"prompt": prompt, "text": text} for prompt, text in samples],
            "exhibits": [dataclasses.asdict(figure) for figure in figures],
        }
