"""Writes a JAX function as an ONNX graph, with a batch of any size. It knows the operations that our encoders use."""

import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from jax.extend import core
from onnx import helper, numpy_helper

from meshwright import __version__
from meshwright.errors import MeshwrightError

_OPSET = 20  # The first with Gelu.
_IR_VERSION = 9
# The function is traced with this many examples. It is a prime above any layer's size, so a size that it divides is
# one that grows with the batch.
_BATCH = 1_048_583
_LARGEST_FILE = 2**31 - 2**26  # A protocol buffer's limit, less room for the graph.
_ELEMENTWISE = {
    **{"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "max": "Max", "min": "Min", "neg": "Neg"},
    **{"exp": "Exp", "erf": "Erf", "tanh": "Tanh", "logistic": "Sigmoid", "sqrt": "Sqrt", "and": "And"},
    **{"eq": "Equal", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less"},
}
_UNCHANGED = ("name", "stop_gradient", "copy", "copy_p", "optimization_barrier")
_CALLS = ("jit", "pjit", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call")


class _Value(NamedTuple):
    """One that depends on the inputs. All others are worked out while writing, and are NumPy's arrays."""

    name: str


def write_onnx(
    path: Path,
    function: Callable[..., Mapping[str, jax.Array]],
    inputs: Mapping[str, tuple[tuple[int, ...], str]],
    metadata: Mapping[str, Any],
) -> None:
    """Each input has its shape after the batch's axis, and its type."""
    traced_types = {name: jax.dtypes.canonicalize_dtype(dtype) for name, (_, dtype) in inputs.items()}
    arguments = [jax.ShapeDtypeStruct((_BATCH, *shape), traced_types[name]) for name, (shape, _) in inputs.items()]
    traced, outputs = jax.make_jaxpr(function, return_shape=True)(*arguments)

    builder = _GraphBuilder(next(iter(inputs)))
    given = [
        builder.cast(_Value(name), traced_types[name]) if traced_types[name] != dtype else _Value(name)
        for name, (_, dtype) in inputs.items()
    ]
    for name, value in zip(sorted(outputs), builder.call(traced, given), strict=True):
        builder.nodes.append(helper.make_node("Identity", [builder.name_of(value)], [name]))
    graph = helper.make_graph(
        builder.nodes,
        path.stem,
        [_declared(name, shape, dtype) for name, (shape, dtype) in inputs.items()],
        [_declared(name, each.shape[1:], each.dtype) for name, each in outputs.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    model.producer_name = "Meshwright"
    model.producer_version = __version__
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    for name, array in builder.constants.items():
        model.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
    is_large = sum(array.nbytes for array in builder.constants.values()) > _LARGEST_FILE
    onnx.save_model(model, path, save_as_external_data=is_large, location=f"{path.name}.data")


def _type_code(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declared(name: str, shape: Sequence[int], dtype: Any) -> Any:
    return helper.make_tensor_value_info(name, _type_code(dtype), ["batch", *shape])


def _grows(size: int) -> bool:
    return size > 0 and size % _BATCH == 0


def _indices(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


class _GraphBuilder:
    def __init__(self, first_input: str) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self._numbers = itertools.count()
        self._first_input = _Value(first_input)

    def name_of(self, value: Any) -> str:
        if isinstance(value, _Value):
            return value.name
        name = f"constant_{next(self._numbers)}"
        self.constants[name] = np.asarray(value)
        return name

    def node(self, operation: str, *operands: Any, **attributes: Any) -> _Value:
        name = f"{operation}_{next(self._numbers)}"
        self.nodes.append(helper.make_node(operation, list(map(self.name_of, operands)), [name], name, **attributes))
        return _Value(name)

    def cast(self, x: Any, dtype: Any) -> _Value:
        return self.node("Cast", x, to=_type_code(dtype))

    def reshape(self, x: Any, old: Sequence[int], new: Sequence[int]) -> Any:
        if not isinstance(x, _Value):
            return x.reshape(new)
        return (
            x if tuple(old) == tuple(new) else self.node("Reshape", x, _indices([-1 if _grows(n) else n for n in new]))
        )

    def transpose(self, x: Any, order: Sequence[int]) -> Any:
        if not isinstance(x, _Value):
            return x.transpose(order)
        return x if list(order) == sorted(order) else self.node("Transpose", x, perm=list(order))

    def call(self, function: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(function, "jaxpr", function)
        constants = [np.asarray(each) for each in getattr(function, "consts", ())]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(variable: Any) -> Any:
            if isinstance(variable, core.Literal):
                return np.asarray(variable.val, variable.aval.dtype)  # type: ignore[attr-defined]
            return known[variable]

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        params = equation.params
        if name in _UNCHANGED:
            return operands
        if name in _CALLS:
            whole = isinstance(operands[0], _Value) and self._whole_call(params.get("name"), operands)
            return [whole] if whole else self.call(params.get("jaxpr") or params["call_jaxpr"], operands)

        shapes = [each.aval.shape for each in equation.invars]
        results = [each.aval for each in equation.outvars]
        if not any(isinstance(each, _Value) for each in operands) and not any(map(_grows, results[0].shape)):
            found = equation.primitive.bind(*operands, **params)
            return [np.asarray(each) for each in (found if equation.primitive.multiple_results else [found])]
        if name == "unstack":
            return [self.node("Gather", *operands, _indices(at), axis=params["axis"]) for at in range(len(results))]
        if name in _ELEMENTWISE:
            return [self.node(_ELEMENTWISE[name], *operands)]
        if not hasattr(self, f"_{name}"):
            raise MeshwrightError(
                f"The export to ONNX does not know JAX's operation {name}.",
                "Install the tested release of JAX, with: pip install -c requirements.lock .",
            )
        return [getattr(self, f"_{name}")(operands, shapes, results[0], params)]

    def _whole_call(self, name: str | None, operands: list[Any]) -> _Value | None:
        """Runtimes have a fast kernel for each of these."""
        if name == "layer_norm":
            return self.node("LayerNormalization", *operands[:3], axis=-1, epsilon=float(operands[3]))
        if name in ("gelu", "gelu_tanh"):
            return self.node("Gelu", *operands, approximate="tanh" if name == "gelu_tanh" else "none")
        return self.node("Softmax", *operands, axis=-1) if name == "softmax" else None

    # Each of the following takes an operation's operands, their shapes, its result's shape and type, and its settings.

    def _convert_element_type(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        return self.cast(operands[0], result.dtype)

    def _reshape(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        return self.reshape(operands[0], shapes[0], result.shape)

    _squeeze = _reshape

    def _transpose(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        return self.transpose(operands[0], params["permutation"])

    def _broadcast_in_dim(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        sizes = dict(zip(params["broadcast_dimensions"], shapes[0], strict=True))
        aligned = tuple(sizes.get(axis, 1) for axis in range(len(result.shape)))
        x = self.reshape(operands[0], shapes[0], aligned)
        if aligned == result.shape:
            return x
        batch = self.node("Shape", self._first_input, end=1)
        per_example = _indices([size // _BATCH if _grows(size) else 0 for size in result.shape])
        fixed = _indices([0 if _grows(size) else size for size in result.shape])
        return self.node("Expand", x, self.node("Add", self.node("Mul", batch, per_example), fixed))

    def _slice(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        axes = [axis for axis, size in enumerate(shapes[0]) if size != result.shape[axis]]
        steps = params["strides"] or [1] * len(result.shape)
        bounds = (
            _indices([each[axis] for axis in axes]) for each in (params["start_indices"], params["limit_indices"])
        )
        return self.node("Slice", operands[0], *bounds, _indices(axes), _indices([steps[axis] for axis in axes]))

    def _concatenate(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        return self.node("Concat", *operands, axis=params["dimension"])

    def _pad(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        before, after, between = zip(*params["padding_config"], strict=True)
        assert not any(between)
        if result.dtype != bool:
            return self.node("Pad", operands[0], _indices([*before, *after]), operands[1])
        numbers = [self.cast(each, np.int32) for each in operands]
        return self.cast(self.node("Pad", numbers[0], _indices([*before, *after]), numbers[1]), bool)

    def _select_n(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        condition, if_false, if_true = operands
        return self.node("Where", condition, if_true, if_false)

    def _reduce_sum(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        return self.node("ReduceSum", operands[0], _indices(params["axes"]), keepdims=0)

    def _argmax(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        return self.cast(self.node("ArgMax", operands[0], axis=params["axes"][0], keepdims=0), result.dtype)

    def _rsqrt(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        return self.node("Reciprocal", self.node("Sqrt", *operands))

    def _square(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        return self.node("Mul", *operands, *operands)

    def _integer_pow(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        return self.node("Pow", *operands, np.array(params["y"], result.dtype))

    def _gather(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        """Only of a table's rows."""
        assert params["dimension_numbers"].start_index_map == (0,) and params["slice_sizes"] == (1, *shapes[0][1:])
        return self.node("Gather", operands[0], self.reshape(operands[1], shapes[1], shapes[1][:-1]), axis=0)

    def _dot_general(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        """As a product of two stacks of matrices."""
        contracted, stacked = params["dimension_numbers"]
        matrices = []
        sizes = []
        for side, (x, shape) in enumerate(zip(operands, shapes, strict=True)):
            free = [axis for axis in range(len(shape)) if axis not in (*contracted[side], *stacked[side])]
            groups = [contracted[side], free] if side else [free, contracted[side]]
            order = [*stacked[side], *groups[0], *groups[1]]
            sizes.append(
                [*(shape[axis] for axis in stacked[side]), *(math.prod(shape[i] for i in each) for each in groups)]
            )
            matrices.append(self.reshape(self.transpose(x, order), [shape[axis] for axis in order], sizes[side]))
        return self.reshape(self.node("MatMul", *matrices), [*sizes[0][:-1], sizes[1][-1]], result.shape)

    def _conv_general_dilated(self, operands: list[Any], shapes: Any, result: Any, params: Any) -> Any:
        image_axes, kernel_axes, output_axes = params["dimension_numbers"]
        before, after = zip(*params["padding"], strict=True)
        convolved = self.node(
            "Conv",
            self.transpose(operands[0], image_axes),
            self.transpose(operands[1], kernel_axes),
            strides=list(params["window_strides"]),
            pads=[*before, *after],
            group=params["feature_group_count"],
        )
        return self.transpose(convolved, np.argsort(output_axes).tolist())
