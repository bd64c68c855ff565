import jax.numpy as jnp
import jaxtyping
import pytest

from meshwright.nn.losses import classification_scores
from meshwright.nn.rotary import Rotary


def test_the_suite_checks_shape_annotations():
    with pytest.raises(jaxtyping.TypeCheckError, match="positions"):
        Rotary(4).angles(jnp.arange(3))
    with pytest.raises(jaxtyping.TypeCheckError, match="labels"):
        classification_scores(jnp.zeros((2, 5)), jnp.zeros(1, jnp.int32))
