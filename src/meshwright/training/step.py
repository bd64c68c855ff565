"""The compiled programs of a run: one training step, and one validation step."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from meshwright.kernels.compiling import compile_program
from meshwright.kernels.tuning import TUNING
from meshwright.nn.weights import Arrays, abstract, initialise
from meshwright.parallel.feed import HostBatch, place
from meshwright.parallel.hosts import everywhere
from meshwright.parallel.sharding import Axis, Execution
from meshwright.training.optimizer import Optimizer, update_ema
from meshwright.training.task import Task


class State(TypedDict):
    """All that a checkpoint holds. With the seed's key, `step` fixes the dropout and the data position."""

    weights: Arrays
    optimizer: Arrays
    step: jax.Array
    key: jax.Array
    buffers: NotRequired[Arrays]
    average: NotRequired[Arrays]  # The exponential moving average (EMA) of the weights and the buffers.


@dataclass(frozen=True)
class Program:
    """A batch is `num_micro_batches` of `micro_batch_size` examples, padded with blank ones."""

    task: Task
    optimizer: Optimizer
    execution: Execution
    micro_batch_size: int
    num_micro_batches: int
    accumulator: str  # The type in which the matrices' gradients are summed over micro-batches.

    def abstract_state(self) -> Any:
        whole = self.execution.sharding()
        task = self.task
        parts = {
            "weights": task.trained,
            "optimizer": self.optimizer.state,
            "buffers": task.buffers,
            "average": {**task.trained, **task.buffers} if self.optimizer.ema_decay else {},
        }
        return {
            **{part: abstract(specs, self.execution.mesh, jnp.float32) for part, specs in parts.items() if specs},
            "step": jax.ShapeDtypeStruct((), jnp.int32, sharding=whole),
            "key": jax.ShapeDtypeStruct((2,), jnp.uint32, sharding=whole),
        }

    def first_state(self, weights: Arrays, seed: int, moments: Arrays | None = None, done: int = 0) -> State:
        """`weights` holds the buffers too."""
        values = (np.int32(done), np.array([0, seed], np.uint32))
        step, key = (everywhere(each, self.execution.sharding()) for each in values)
        state = State(
            weights={name: weights[name] for name in self.task.trained},
            optimizer=moments or initialise(self.optimizer.state, self.execution.mesh, 0),
            step=step,
            key=key,
        )
        if self.task.buffers:
            state["buffers"] = {name: weights[name] for name in self.task.buffers}
        if self.optimizer.ema_decay:
            # Without the sharding, `device_put` refuses an array that lies on several hosts.
            state["average"] = {
                name: jax.device_put(each, each.sharding, may_alias=False) for name, each in weights.items()
            }
        return state

    @property
    def batch_sharding(self) -> NamedSharding:
        return self.execution.sharding(Axis("micro", self.num_micro_batches), Axis("batch", self.micro_batch_size))

    def place(self, read: Callable[[np.ndarray], HostBatch], positions: range, num_micro_batches: int) -> Arrays:
        """The examples at `positions`, then blank ones."""

        def read_padded(wanted: np.ndarray) -> HostBatch:
            real = wanted[wanted < positions.stop]
            batch = read(real)
            return {
                name: np.concatenate([batch[name], blanks]).reshape(*wanted.shape, *blanks.shape[1:])
                for name, blanks in self.task.blank(wanted.size - len(real)).items()
            }

        grid = positions.start + np.arange(num_micro_batches * self.micro_batch_size).reshape(num_micro_batches, -1)
        return place(read_padded, grid, self.batch_sharding)

    def _abstract_batch(self, num_micro_batches: int) -> dict[str, Any]:
        shape = (num_micro_batches, self.micro_batch_size)
        return {
            name: jax.ShapeDtypeStruct((*shape, *blank.shape[1:]), blank.dtype, sharding=self.batch_sharding)
            for name, blank in self.task.blank(0).items()
        }

    def _abstract_frozen(self) -> dict[str, Any]:
        return abstract(self.task.frozen, self.execution.mesh, self.execution.dtype)

    def _step_signature(self) -> tuple[tuple, dict[str, Any]]:
        """The step's arguments, and its options for `jax.jit`."""
        state = self.abstract_state()
        rate = jax.ShapeDtypeStruct((), jnp.float32, sharding=self.execution.sharding())
        placement = (jax.tree.map(lambda leaf: leaf.sharding, state), self.execution.sharding())
        arguments = state, self._abstract_frozen(), self._abstract_batch(self.num_micro_batches), rate
        return arguments, {"donate_argnums": 0, "out_shardings": placement}

    def _compiled(
        self,
        function: Callable[..., Any],
        arguments: tuple,
        options: Mapping[str, Any],
        *reads: Any,
        **jit_options: Any,
    ) -> Any:
        identity = self.task.identity and (function.__name__, self.task.identity, *options.items(), *reads)
        options = {**TUNING[self.execution.platform].training_options, **options}
        return compile_program(function, arguments, self.execution, identity=identity, options=options, **jit_options)

    def compile(self, options: Mapping[str, Any] | None = None) -> Any:
        """`step(state, frozen, batch, learning_rate) -> (state, metrics)`, which reuses the old state's memory.

        The rate is an argument so that runs which differ only in schedule or length share one cached program.
        """
        arguments, jit_options = self._step_signature()
        reads = self.optimizer.identity, self.accumulator
        return self._compiled(self._step, arguments, options or {}, *reads, **jit_options)

    def lower(self, platform: str | None = None) -> jax.stages.Lowered:
        """That step, for a platform that need not be here."""
        arguments, jit_options = self._step_signature()
        with self.execution.precision():
            traced = jax.jit(self._step, **jit_options).trace(*arguments)
        return traced.lower(lowering_platforms=(platform,) if platform else None)

    def stepwise(self, *inputs: Any) -> tuple[State, Arrays]:
        """The step as an ordinary jitted call that keeps its input, which JAX can run again to find a NaN."""
        with self.execution.precision():
            return self._jitted(*inputs)

    @functools.cached_property
    def _jitted(self) -> Any:
        return jax.jit(self._step)

    @property
    def micro_batches_per_loss(self) -> int:
        return self.num_micro_batches if self.task.gradient_cache else 1

    def _for_one_loss(self, batch: Arrays) -> Arrays:
        return batch if self.task.gradient_cache else {name: each[0] for name, each in batch.items()}

    def _terms(self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None) -> Arrays:
        if self.task.gradient_cache:
            encode = functools.partial(self.task.encode, training=key is not None, execution=self.execution)
            if self.num_micro_batches == 1:
                batch = encode(weights, {name: each[0] for name, each in batch.items()})
            else:
                # The backward pass encodes each micro-batch again, so only one's activations are ever held.
                parts = jax.lax.map(lambda micro_batch: jax.checkpoint(encode)(weights, micro_batch), batch)
                batch = {name: each.swapaxes(0, 1).reshape(-1, *each.shape[2:]) for name, each in parts.items()}
        return self.task.loss(weights, batch, scale, key, self.execution)

    def _summed_over_used(
        self, function: Callable[[Arrays, jax.Array], tuple[Arrays, Arrays]], batch: Arrays, zeros: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Of a packed batch's micro-batches, up to the last that holds anything. The first sums start from `zeros`."""
        of_one = jax.jit(lambda index: function({name: each[index] for name, each in batch.items()}, index))
        _, terms = jax.eval_shape(of_one, jnp.int32(0))
        numbers = jnp.arange(1, self.num_micro_batches + 1)
        num_used = jnp.where(self.task.used_rows(batch).any(1), numbers, 0).max()

        def add(index: jax.Array, sums: Any) -> Any:
            return jax.tree.map(lambda total, each: total + each.astype(total.dtype), sums, of_one(index))

        return jax.lax.fori_loop(jnp.int32(0), num_used, add, (zeros, jax.tree.map(jnp.zeros_like, terms)))

    def _survey(self, weights: Arrays, batch: Arrays) -> Arrays:
        def of_one(micro_batch: Arrays, _: jax.Array) -> tuple[Arrays, Arrays]:
            return {}, self.task.survey(weights, micro_batch, self.execution)

        return self._summed_over_used(of_one, batch, {})[1]

    def _step(self, state: State, frozen: Arrays, batch: Arrays, rate: jax.Array) -> tuple[State, Arrays]:
        # Every micro-batch is divided by the whole step's count, so each target has the same weight.
        count = self.task.count(batch)
        scale = 1 / jnp.maximum(count, 1)
        step_key = jax.random.fold_in(jax.random.wrap_key_data(state["key"], impl="threefry2x32"), state["step"])

        buffers = state.get("buffers", {})
        surveyed = self._survey(state["weights"] | frozen | buffers, batch) if self.task.surveys else {}

        def loss(weights: Arrays, micro_batch: Arrays, index: Any) -> tuple[jax.Array, Arrays]:
            key = jax.random.fold_in(step_key, index)
            terms = self._terms(weights | frozen | buffers, micro_batch | surveyed, scale, key)
            return terms["loss"], terms

        # A matrix is only ever multiplied in the compute type, so its gradient loses nothing in that type.
        specs = self.task.trained
        accumulating = self.num_micro_batches > self.micro_batches_per_loss
        narrow = {name for name, spec in specs.items() if spec.is_projection and accumulating}
        inputs = {
            name: each.astype(self.execution.dtype) if name in narrow else each
            for name, each in state["weights"].items()
        }

        def differentiate(micro_batch: Arrays, index: Any) -> tuple[Arrays, Arrays]:
            gradients, terms = jax.grad(loss, has_aux=True)(inputs, micro_batch, index)
            return {name: self.execution.constrain(each, *specs[name].axes) for name, each in gradients.items()}, terms

        def accumulate(sums: Arrays, micro: tuple[Arrays, jax.Array]) -> tuple[Arrays, Arrays]:
            gradients, terms = differentiate(*micro)
            if self.task.noise_batch_size:
                # Of the micro-batches that hold no padding, the mean norm of the gradient that each alone would give.
                counts = jax.vmap(self.task.count)(batch)
                full = (counts == counts.max()).astype(jnp.float32)
                share = full[micro[1]] / full.sum() * count / jnp.maximum(counts.max(), 1)
                terms["micro_grad_norm"] = share * self.optimizer.norm(gradients)
            return {name: each + gradients[name].astype(each.dtype) for name, each in sums.items()}, terms

        zeros = {
            name: jnp.zeros_like(each, self.accumulator if name in narrow else None) for name, each in inputs.items()
        }
        if not accumulating:
            gradients, terms = differentiate(self._for_one_loss(batch), 0)
        elif self.task.packs:
            gradients, terms = self._summed_over_used(differentiate, batch, zeros)
        else:
            gradients, terms = jax.lax.scan(accumulate, zeros, (batch, jnp.arange(self.num_micro_batches)))
            terms = {name: each.sum(0) for name, each in terms.items()}
        weights, moments, figures = self.optimizer.update(
            state["weights"], state["optimizer"], gradients, state["step"], rate, fused=self.execution.native_products
        )
        new_state = State(weights=weights, optimizer=moments, step=state["step"] + 1, key=state["key"])
        if buffers:
            buffers, terms = self.task.after_step(buffers, terms, new_state["step"])
            new_state["buffers"] = buffers
        if decay := self.optimizer.ema_decay:
            new_state["average"] = update_ema(state["average"], weights | buffers, decay, state["step"])
        if self.task.packs:
            figures["packed_rows"] = self.task.used_rows(batch).sum()
        return new_state, terms | figures | {f"trained_{self.task.unit}": count}

    @functools.cached_property
    def validate(self) -> Any:
        """`validate(weights, batch) -> (summed loss, count, *summed scores)`, for `micro_batches_per_loss`."""

        def validate(weights: Arrays, batch: Arrays) -> tuple[jax.Array, ...]:
            with self.execution.precision():
                terms = self._terms(weights, self._for_one_loss(batch), jnp.float32(1), None)
            return terms["loss"], self.task.count(batch), *(terms[name] for name in self.task.scores)

        state = self.abstract_state()
        weights = state["weights"] | state.get("buffers", {}) | self._abstract_frozen()
        return self._compiled(validate, (weights, self._abstract_batch(self.micro_batches_per_loss)), {})
