"""Compiles programs ahead of their use, and keeps them, so that the next process need not even trace them.

JAX's own cache is keyed by the traced program. Ours is keyed by what goes into tracing: Meshwright's source, the
arguments' shapes, and an identity that the caller gives. It serves the CPU's native path, where tracing takes longer
than loading.
"""

import collections
import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import psutil
from jax.experimental import serialize_executable

from meshwright.io.cache import cache_folder, cache_key, cache_root, mark_used
from meshwright.io.files import replacing
from meshwright.kernels import native
from meshwright.parallel import debugging
from meshwright.parallel.sharding import Execution

T = TypeVar("T")
_PACKAGE = Path(__file__).parents[1]
_MOST_REMEMBERED = 21  # A CPU program holds many memory maps, and Linux limits those of a process.
_remembered: collections.OrderedDict[Any, Any] = collections.OrderedDict()
_threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1), "compiler")


def in_background(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Hosts must compile in the same order, and may wait for each other in it, so there it is done at once."""
    if jax.process_count() == 1:
        return _threads.submit(function, *arguments)
    done: Future[T] = Future()
    done.set_result(function(*arguments))
    return done


def is_ours(*objects: Any) -> bool:
    """Whether their code is all in Meshwright's source. A program with anyone else's has no identity."""
    return all(type(each).__module__.startswith("meshwright.") for each in objects)


def compile_program(
    function: Callable[..., Any],
    arguments: tuple,
    execution: Execution,
    *,
    identity: Any,
    options: Mapping[str, Any],
    **jit_options: Any,
) -> Any:
    """`arguments` are shapes with shardings. `identity` is None, or is hashable and prints all else that is read."""
    if debugging.runs_stepwise():
        return jax.jit(function)

    def build(name: str | None = None) -> Any:
        named = functools.partial(function)
        named.__name__ = name or getattr(function, "func", function).__name__  # type: ignore[attr-defined]
        with execution.precision():
            return jax.jit(named, **jit_options).lower(*arguments).compile(dict(options))

    if identity is None or not jax.config.values["jax_enable_compilation_cache"]:
        return build()
    leaves, structure = jax.tree.flatten(arguments)
    facts = identity, execution, structure, tuple(leaves)
    program = _remembered.pop(facts, None) or (_stored(facts, build, execution) if _stores(execution) else build())
    _remembered[facts] = program
    if len(_remembered) > _MOST_REMEMBERED:
        _remembered.popitem(last=False)
    return program


def _stores(execution: Execution) -> bool:
    """Whoever names a folder for JAX's cache wants the programs there."""
    is_default = jax.config.values["jax_compilation_cache_dir"] == str(cache_root() / "compiled")
    return execution.native_products and jax.process_count() == 1 and is_default and _source_digest() is not None


@functools.cache
def _source_digest() -> str | None:
    """None if the files may not be the code that runs, as when the package was upgraded under this process."""
    files = sorted(_PACKAGE.rglob("*.py"))
    digest = hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
    started = psutil.Process().create_time()
    return digest if files and all(file.stat().st_ctime < started for file in files) else None


def _stored(facts: Any, build: Callable[[str], Any], execution: Execution) -> Any:
    """The file is as much code as the compiled kernels beside it are. Its checksum only guards against damage."""
    versions = [importlib.metadata.version(name) for name in ("jax", "optax", "numpy")]
    settings = [os.environ.get("XLA_FLAGS"), sorted(jax.config.values.items()), sys.version]
    processor = np.show_config(mode="dicts")["SIMD Extensions"]
    devices = list(execution.mesh.devices.flat)
    key = cache_key(repr((facts, devices)), _source_digest(), native.library_name(), processor, versions, settings)
    file = cache_root() / "programs" / key[:32]
    with contextlib.suppress(Exception):  # Whatever keeps it from loading, it can be made again.
        content = file.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            mark_used(file)
            program, inputs, outputs = pickle.loads(content[32:])
            return serialize_executable.deserialize_and_load(program, inputs, outputs, "cpu", devices)

    # A program that came from JAX's cache loses its machine code when it is saved again. A new name rules that out.
    program = build(f"program_{uuid.uuid4().hex}")
    content = pickle.dumps(serialize_executable.serialize(program))
    with contextlib.suppress(OSError), replacing(cache_folder("programs") / file.name) as stream:
        stream.write(hashlib.sha256(content).digest() + content)
    return program
