"""Checks the jaxtyping annotations of the models' functions at every call, for `jaxtyping.install_import_hook`."""

import functools
import inspect
import typing

import jax
import numpy as np
from jaxtyping import AbstractArray


def _arrays_in(annotation):
    """The array types of `Float[...]`, or of a union with one."""
    options = typing.get_args(annotation) if typing.get_origin(annotation) is typing.Union else (annotation,)
    return tuple(each for each in options if inspect.isclass(each) and issubclass(each, AbstractArray))


def _check(name, value, annotation):
    if typing.get_origin(annotation) is tuple and isinstance(value, tuple):
        for part, part_annotation in zip(value, typing.get_args(annotation), strict=False):
            _check(name, part, part_annotation)
    elif isinstance(value, jax.Array | np.ndarray) and (wanted := _arrays_in(annotation)):
        # JAX takes NumPy's arrays wherever it takes its own.
        array = jax.numpy.asarray(value) if isinstance(value, np.ndarray) else value
        if not isinstance(array, wanted):
            raise TypeError(f"{name} is {value.dtype}{list(value.shape)}, not {wanted[0].__name__}")


def checked(function):
    """A module's fields are left alone: in a blueprint they hold descriptions, and in a stack one more axis."""
    if function.__name__ == "__init__":
        return function
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments, **keywords):
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            _check(name, value, signature.parameters[name].annotation)
        result = function(*arguments, **keywords)
        _check("the result", result, signature.return_annotation)
        return result

    return call
