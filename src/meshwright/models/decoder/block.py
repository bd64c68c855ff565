"""One layer of a decoder."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from meshwright.kernels.attention import with_kernel_outputs
from meshwright.kernels.attention.paged import Paging
from meshwright.kernels.ordering import computed_once, finish_gradients_first
from meshwright.kernels.relative import by_distance
from meshwright.models.decoder.config import LayerSpec
from meshwright.nn.experts import ExpertsBesideMlp
from meshwright.nn.layer_inputs import LayerInputGate
from meshwright.nn.linear import is_adapter
from meshwright.nn.norm import Norm
from meshwright.nn.sublayers import Auxiliary, Hidden, Positions, ResidualStream, Segments
from meshwright.nn.weights import exact_weight, fill, module, named
from meshwright.parallel.sharding import Axis, Execution

# What the forward pass keeps for the backward. Norms and activations are quicker to redo than to store.
_KEPT = {
    "none": ("choices", "attention", "adapter", "mlp"),
    "mlp": ("choices", "attention", "adapter"),
    "full": ("choices",),
}


@module
class Block:
    """The weights of one layer. `attention` and `mlp` are those of its mixer and its feed-forward."""

    attention_norm: Norm | None
    attention: dict[str, Any]
    attention_output_norm: Norm | None
    mlp_norm: Norm | None
    mlp: dict[str, Any]
    mlp_output_norm: Norm | None
    own_input: LayerInputGate | None = None
    output_scale: Float[Array, " 1"] | None = None

    @classmethod
    def blueprint(cls, spec: LayerSpec, stream: ResidualStream) -> Self:
        norm = stream.norm(stream.embed)
        input_norm = None if spec.arrangement == "output_norms" else norm
        output_norm = norm if spec.arrangement in ("sandwich", "output_norms") else None
        has_own_norms = isinstance(spec.feed_forward, ExpertsBesideMlp)
        return cls(
            attention_norm=input_norm,
            attention=spec.mixer.blueprint(stream),
            attention_output_norm=output_norm,
            mlp_norm=None if spec.arrangement == "parallel_shared_norm" or has_own_norms else input_norm,
            mlp=spec.feed_forward.blueprint(stream),
            mlp_output_norm=output_norm,
            own_input=LayerInputGate.blueprint(spec.own_input, stream) if spec.own_input else None,
            output_scale=exact_weight(Axis("scalar", 1), mean=1.0, trained=False) if spec.scaled_output else None,
        )

    def __call__(
        self,
        x: Hidden,
        cache: Any,
        key: PRNGKeyArray | None,
        own_input: Any,
        *,
        spec: LayerSpec,
        positions: Positions,
        dropout: float,
        execution: Execution,
    ) -> tuple[Hidden, Any, Auxiliary]:
        def finish(branch: jax.Array, norm: Norm | None, index: int) -> jax.Array:
            branch = norm(branch) if norm else branch
            if spec.branch_scale != 1:
                branch *= spec.branch_scale
            if key is None:
                return branch
            kept = jax.random.bernoulli(jax.random.fold_in(key, index), 1 - dropout, branch.shape)
            return jnp.where(kept, branch / (1 - dropout), 0)

        normed = self.attention_norm(x) if self.attention_norm else x
        mixed, cache, mixer_terms = spec.mixer(self.attention, normed, positions, cache, execution)
        after_mixer = x + finish(mixed, self.attention_output_norm, 0)
        if self.mlp_norm:
            normed = self.mlp_norm(x if spec.arrangement == "parallel" else after_mixer)
        elif spec.arrangement != "parallel_shared_norm":
            normed = after_mixer
        fed, terms = spec.feed_forward(self.mlp, normed, execution)
        x = after_mixer + finish(fed, self.mlp_output_norm, 1)
        if self.own_input:
            x += self.own_input(x, own_input, execution)
        if self.output_scale is not None:
            x *= self.output_scale.astype(x.dtype)[0]
        terms = joined([_by_row(each, positions.present) for each in (mixer_terms, terms)])
        return execution.constrain(x, "batch", "seq", "embed"), cache, terms


def block_calls(
    specs: Iterable[LayerSpec],
    position_ids: Int[Array, "batch seq"],
    sequences: Segments | Paging,
    relative_embedding: Float[Array, "buckets heads"] | None,
    execution: Execution,
    dropout: float = 0.0,
    present: Bool[Array, "batch seq"] | None = None,
) -> dict[LayerSpec, Callable[..., Any]]:
    """For each spec, `call(block, x, cache, key, own_input)` with rematerialisation. Its layers share one trace."""
    specs = dict.fromkeys(specs)
    rotaries = dict.fromkeys(spec.mixer.rotary for spec in specs if spec.mixer.rotary)
    angles = {rotary: computed_once(rotary.angles, position_ids, execution.platform) for rotary in rotaries}
    bias = None if relative_embedding is None else by_distance(relative_embedding)
    positions = Positions(position_ids, sequences, angles, bias, present)
    policy = with_kernel_outputs(jax.checkpoint_policies.save_only_these_names(*_KEPT[execution.remat]), execution)

    def call(spec: LayerSpec, block: Block, x: jax.Array, *inputs: Any) -> Any:
        if execution.mesh.size == 1 or execution.shards("context") > 1:
            weights = named(block)
            adapters = {name: array for name, array in weights.items() if is_adapter(name)}
            x, trained = finish_gradients_first(x, adapters or weights, execution.platform)
            block = fill(block, weights | trained)
        layer = functools.partial(Block.__call__, spec=spec, positions=positions, dropout=dropout, execution=execution)
        return jax.checkpoint(layer, policy=policy)(block, x, *inputs)

    return {spec: jax.jit(functools.partial(call, spec)) for spec in specs}


def _by_row(terms: Auxiliary, present: jax.Array | None) -> Auxiliary:
    def summed(values: jax.Array) -> jax.Array:
        return (values if present is None else jnp.where(present[:, :, None], values, 0)).sum(1)[None]

    return {name: summed(values) if values.ndim == 3 else values for name, values in terms.items()}


def joined(terms: Sequence[Auxiliary]) -> Auxiliary:
    """Those of consecutive layers as one: summed, or end to end where they are kept by layer."""
    parts: dict[str, list[jax.Array]] = {}
    for each in terms:
        for name, values in each.items():
            parts.setdefault(name, []).append(values)
    return {
        name: jnp.concatenate(each) if each[0].ndim == 3 else functools.reduce(jnp.add, each)
        for name, each in parts.items()
    }
