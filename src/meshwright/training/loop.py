"""The one training loop. A task supplies the model and the loss, and `Batches` the examples; this owns the rest."""

import collections
import contextlib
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
from meshwright.io.terminal import duration, per_second, progress, say, working
from meshwright.nn.weights import Arrays, Weights
from meshwright.parallel import debugging, hosts
from meshwright.parallel.feed import prefetched
from meshwright.parallel.host_memory import release_freed_memory
from meshwright.parallel.watchdog import watchdog
from meshwright.store.best import Standing
from meshwright.store.run_folder import RunFolder
from meshwright.training.metrics import MetricsLog
from meshwright.training.optimizer import learning_rate
from meshwright.training.planner import CompiledStep
from meshwright.training.report import write_report
from meshwright.training.setup import Record, RunSetup, Sample
from meshwright.training.step import State
from meshwright.training.stopping import SavePolicy
from meshwright.training.validation import PREFIX, held_out_figures, held_out_losses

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
        self._standing: Standing
        self._spared = run.earlier_endings()
        self._stride = setup.rollouts.num_steps if setup.rollouts else 1
        self._rollout_figures: Record = {}
        self._called_off = False  # By a callback.

    def train(self) -> None:
        hosts.barrier()  # Weights load at different speeds, and new links between hosts wait only so long.
        with watchdog(hosts.hang_limit_s() if hosts.count() > 1 else None) as self._reassure_watchdog:
            self._finish_validation()
            self._standing = Standing(self._config, self._run.read_metrics(), self.done)
            with MetricsLog(self._run, self._config, self.done) as log:
                if self.done == self._config.first_step:
                    self._measure_before_training(log)
                release_freed_memory()
                try:
                    if not self._early_ending():
                        self._take_steps(log)
                finally:
                    self._run.checkpoints.wait()
            stopped = self._early_ending()
            if stopped:
                say("Stopping", stopped)
            elif self.done < self._num_steps:
                raise MeshwrightError(
                    f"Stopped on request, and saved at step {self.done:,}.", "Run the same command to resume."
                )
            self._run.update_summary(after=self._samples_and_figures(trained=True), stopped=stopped)

    def _finish_validation(self) -> None:
        """A reward that failed in a validation left that step saved, and logged without its scores."""
        if not (self._setup.judge and self._validates_at(self.done)):
            return
        record = next((each for each in self._run.read_metrics() if each["step"] == self.done), None)
        if record and PREFIX + self._setup.judge.names[0] not in record:
            self._run.rewind_metrics(self.done - 1, then=record | self._judge())

    def _early_ending(self) -> str | None:
        """Why the run is over before its last step, if it is."""
        if self.done == self._num_steps or self.done % self._stride:
            return None
        if self._standing.is_out_of_patience:
            metric = self._standing.metric.removeprefix(PREFIX)
            since = f"since step {self._standing.step:,}"
            return f"The held-out {metric} has not improved {since}, so the run ended. Raise --patience to go on."
        return f"A callback ended the run at step {self.done:,}." if self._called_off else None

    def _measure_before_training(self, log: MetricsLog) -> None:
        figures = self._validate() | self._judge()
        self._run.update_summary(before={"validation_loss": None} | figures | self._samples_and_figures(trained=False))
        if figures:
            say("Held out", f"{_held_out_text(figures)} before training")
            log.plot({"step": self.done, **figures})

    def _take_steps(self, log: MetricsLog) -> None:
        setup = self._setup
        policy = SavePolicy(self._config, self.done, self._stride)
        meter = setup.meter(self._run.read_metrics()) if setup.meter else dict
        with (
            on_stop_signals(policy.request_stop, once=True),
            progress("Training", self._num_steps, announce=True) as bar,
        ):

            def record(metrics: Arrays, validate: bool = False) -> None:
                values = self._log(meter(self._read(metrics)), validate, log)
                bar(self.done, self._status(values))
                if held_out := _held_out_text(values):
                    say("Held out", f"{held_out} at step {self.done:,}")

            unread: Arrays | None = None
            self._clock = time.perf_counter()
            for step, (batch, rate) in enumerate(self._inputs(log), self.done + 1):
                debugging.before_step()
                self._state, metrics = self._step(self._state, self._frozen, batch, rate)
                # A step's metrics are read once the next is queued, so the devices never wait for the host.
                if unread is not None:
                    record(unread)
                unread = metrics

                save, stop = policy.after(step)
                validate = self._validates_at(step)
                if save or validate or setup.rollouts or setup.callbacks:
                    record(unread, validate)
                    unread = None
                    if validate and step < self._num_steps:
                        self._add_progress_gallery()
                    stop = stop or bool(self._early_ending())
                    if save or stop or (self._config.keep_best and self._standing.step == step):
                        self._save(log)
                        policy.saved(step)
                    self._clock = time.perf_counter()
                if stop:
                    break
            self._run.checkpoints.wait()  # While a signal still asks for no more than a clean stop.

    def _log(self, values: Record, validate: bool, log: MetricsLog) -> Record:
        """Tells the callbacks of a step, and logs it. It is validated if that is due, or if they end the run."""

        def add_validation() -> None:
            values.update(self._validate())
            with self._saved_on_failure(log, unlogged=values):
                values.update(self._judge())

        if validate:
            add_validation()
        if self._setup.callbacks:
            with self._saved_on_failure(log, unlogged=values), hosts.together():
                answers = [callback(dict(values)) for callback in self._setup.callbacks]
            self._called_off |= any(hosts.gather(any(each is True or each is np.True_ for each in answers)))
        if self._called_off and not validate and self.done % self._stride == 0:
            add_validation()
        log.write(values)
        self._standing.add(values)
        return values

    @contextlib.contextmanager
    def _saved_on_failure(self, log: MetricsLog, unlogged: Record | None = None) -> Iterator[None]:
        """A reward or a callback that fails does so on all hosts at once, and leaves the weights sound."""
        try:
            yield
        except Exception as error:
            is_saveable = self.done % self._stride == 0 or self.done == self._num_steps
            if self.done == self._config.first_step or not is_saveable or isinstance(error, jax.errors.JaxRuntimeError):
                raise
            if unlogged:
                log.write(unlogged)
            self._run.checkpoints.wait()
            if self._run.checkpoints.latest() != self.done:
                self._save(log)
            kept = f"The checkpoint of step {self.done:,} is kept, and the same command resumes from it."
            if isinstance(error, MeshwrightError):
                raise MeshwrightError(error.problem, f"{error.fix} {kept}") from error
            error.add_note(kept)
            raise

    def _inputs(self, log: MetricsLog) -> Iterator[tuple[Arrays, jax.Array]]:
        """Each step's batch and learning rate. One that the model itself makes cannot be prefetched."""
        program = self._program
        rollouts = self._setup.rollouts
        usual_rate = functools.partial(learning_rate, self._config.optimizer, num_steps=self._num_steps)

        def inputs_after(done: int) -> tuple[Arrays, jax.Array]:
            if rollouts:
                with self._saved_on_failure(log):
                    self._rollout_figures = rollouts.sample(self._live_weights, program.execution, done)
            batch = program.place(self._setup.batches.training, self._positions(done), program.num_micro_batches)
            rate = np.float32((self._setup.learning_rate or usual_rate)(done))
            return batch, hosts.everywhere(rate, program.execution.sharding())

        steps = range(self.done, self._num_steps)
        asked = time.perf_counter()
        for inputs in map(inputs_after, steps) if rollouts else prefetched(inputs_after, steps):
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
        speed, share_of_peak = self._speed(seconds, values)
        record = {
            "step": self.done,
            "loss": values.pop("loss"),
            **values,
            **self._rollout_figures,
            **({"micro_batch_size": self._program.micro_batch_size} if "micro_grad_norm" in values else {}),
            f"trained_{unit}": round(values[f"trained_{unit}"]),
            f"{unit}_per_second": round(speed, 2),
            "input_wait_seconds": round(self._waited_s, 4),
            "share_of_peak": round(share_of_peak, 4),
            "time": round(time.time(), 3),
        }
        self._waited_s = 0.0
        return record

    def _speed(self, step_s: float, values: Record) -> tuple[float, float]:
        """In the task's unit a second, and as a share of the hardware's peak."""
        examples = self._batch_size / step_s
        speed = examples * self._task.tokens_per_example if self._task.unit == "tokens" else examples
        flops = values.get("packed_rows", self._batch_size) * self._task.flops_per_example
        return speed, flops / step_s / self._peak_flops

    def _status(self, values: Record) -> str:
        step_s = statistics.median(self._recent_s)
        speed, share_of_peak = self._speed(step_s, values)
        figure = "reward" if "reward" in values else "loss"
        return (
            f"{self.done:,}/{self._num_steps:,}  {figure} {values[figure]:.4f}  "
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
        config = self._config
        best = [self._standing.step] if config.keep_best and self._standing.step else []
        checkpoints = self._run.checkpoints
        checkpoints.save(self.done, self._state, config.keep_checkpoints, config.keep_every, [*best, *self._spared])
        if best and best[0] in (self.done, *checkpoints.steps()):
            self._run.link_best(best[0])

    @property
    def _live_weights(self) -> Arrays:
        return self._state["weights"] | self._state.get("buffers", {}) | self._frozen

    @property
    def _model_weights(self) -> Arrays:
        """Those that the run offers for use: the EMA, if it keeps one."""
        return self._live_weights | self._state.get("average", {})

    def _validates_at(self, step: int) -> bool:
        every = self._config.validate_every
        is_due = step == self._num_steps or bool(every and step % every == 0)
        return is_due and bool(self._setup.validation_metrics or self._setup.progress_gallery)

    def _validate(self) -> dict[str, float]:
        losses = held_out_losses(self._setup, self._program, self._model_weights, self._reassure_watchdog)
        if not losses:
            return {}
        loss = losses["validation_loss"]
        if self.done > self._config.first_step:
            self._require_finite(f"The held-out loss is {loss}", math.isfinite(loss))
        elif not math.isfinite(loss):
            raise MeshwrightError(
                f"The held-out loss is {loss} before the first step.",
                "The model's weights are damaged; fetch them again.",
            )
        return losses

    def _judge(self) -> dict[str, float]:
        if not self._setup.judge:
            return {}
        with working("Validating", "on replies to the held-out prompts"):
            figures = self._setup.judge(self._model_weights, self._program.execution, self.done)
        self._reassure_watchdog()
        return {PREFIX + name: value for name, value in figures.items()}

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
            "samples": [_as_stored(Sample(*each)) for each in samples],
            "exhibits": [dataclasses.asdict(figure) for figure in figures],
        }


def _as_stored(sample: Sample) -> Record:
    return {name: text for name, text in sample._asdict().items() if text is not None}


def _held_out_text(values: Record) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in held_out_figures(values).items())
