"""Checkpoints, through Orbax: written in the background, renamed into place when whole, read onto any mesh.

Orbax takes seconds to import, so it is imported when the first checkpoint is read or written.
"""

import contextlib
import datetime
import functools
import json
import logging
import math
import re
import sys
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.errors import InputError, MeshwrightError, first_line
from meshwright.io.outages import raise_if_unreachable
from meshwright.io.terminal import warn, working
from meshwright.kernels.tuning import TUNING
from meshwright.parallel import hosts
from meshwright.store.step_folders import StepFolders

_VERIFIED_AT_ONCE = 2**26  # Values, so a quarter of a gigabyte.


class Checkpoints:
    """Each host writes its shards, and the leader tidies."""

    def __init__(self, folders: StepFolders) -> None:
        self.folders = folders
        self._folder = folders.folder
        self._saving: Future[None] | None = None
        self._retention: Any = None
        self._verified: set[int] = set()

    def steps(self) -> list[int]:
        return self.folders.steps()

    def latest(self) -> int | None:
        return max(self.steps(), default=None)

    def save(self, step: int, state: Any, keep: int, keep_every: int | None = None, spare: Iterable[int] = ()) -> None:
        """Returns once the state is copied out. Once it is whole, older checkpoints go, but for those to `spare`."""
        import orbax.checkpoint as ocp

        self.wait()
        with hosts.together():
            if hosts.is_leader():
                self.folders.make_room(step)
        _hush_orbax()
        checked = {"checksum": _checksum(state), "step": step}
        with self._writing(), working("Saving", "the checkpoint"):
            self._saving = self._start_writing(step, state, checked)
        policies = [ocp.checkpoint_managers.LatestN(keep), ocp.checkpoint_managers.CustomSteps(list(spare))]
        if keep_every:
            policies.append(ocp.checkpoint_managers.EveryNSteps(keep_every))
        self._retention = ocp.checkpoint_managers.AnyPreservationPolicy(policies)

    def _start_writing(self, step: int, state: Any, metadata: dict[str, int]) -> Future[None]:
        import orbax.checkpoint as ocp

        # Weights hardly compress, and trying costs a CPU seconds.
        writer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
        writer.save(str(self._folder.absolute() / str(step)), args=ocp.args.PyTreeSave(state), custom_metadata=metadata)
        return self._in_background(writer.close)  # This waits until all is written.

    @staticmethod
    def _in_background(finish: Callable[[], None]) -> Future[None]:
        thread = ThreadPoolExecutor(1, "checkpoint")
        finishing = thread.submit(finish)
        thread.shutdown(wait=False)
        return finishing

    def wait(self) -> None:
        saving = self._saving
        self._saving = None
        if saving is None:
            return
        with self._writing(), working("Saving", "the checkpoint"):
            saving.result()
        if not hosts.is_leader():
            return
        self.folders.tidy()
        self._delete_unwanted()

    def _delete_unwanted(self) -> None:
        """Orbax's policy chooses. Its manager would delete a step's whole folder, with the user's files in it."""
        import orbax.checkpoint as ocp

        steps = self.steps()
        now = datetime.datetime.now(datetime.UTC)
        checkpoints = [ocp.checkpoint_manager.CheckpointInfo(step, now, None) for step in steps]
        wanted = self._retention.should_preserve(checkpoints, context=ocp.checkpoint_managers.PreservationContext())
        for step, is_wanted in zip(steps, wanted, strict=True):
            if not is_wanted:
                self.folders.delete(step)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise_if_unreachable(error, f"A checkpoint could not be written to {self._folder}")
            is_full = "No space left" in str(error)
            if hosts.count() == 1:  # The half that was written may be what leaves no room for the report.
                with contextlib.suppress(OSError):
                    self.folders.sweep()
            reason = "the disk is full." if is_full else first_line(error)
            raise MeshwrightError(
                f"A checkpoint could not be written to {self._folder}: {reason}",
                "Free some disk space and run the same command again. Earlier checkpoints are whole.",
            ) from error

    def restore_newest(self, wanted: Any) -> tuple[int, Any]:
        """The whole state, and its step. Damaged ones are set aside, but only once an older one has been read."""
        damaged: dict[int, MeshwrightError] = {}
        for step in reversed(self.steps()):
            try:
                with hosts.together():
                    state = self._restore(step, wanted)
                found = _checksum(state)
                with hosts.together():
                    self._compare(step, found)
            except InputError as error:  # A bucket's outage is no damage.
                damaged[step] = error
                state = None
                continue
            for each, cause in damaged.items():
                name = f"{each}.damaged-{uuid.uuid4().hex[:4]}"
                warn(f"DAMAGED CHECKPOINT. {cause.problem} It is now {name}, and the run goes back to step {step:,}.")
                if hosts.is_leader():
                    self.folders.mark_damaged(each, name)
            return step, state
        raise MeshwrightError(
            damaged[max(damaged)].problem, "There is no sound one before it. Put back a copy, or pass --overwrite."
        )

    def restore(self, step: int, wanted: Any) -> Any:
        """`wanted` is all or part of the state, as shapes with their shardings. No host waits for another."""
        self.verify(step)
        return self._restore(step, wanted)

    def verify(self, step: int) -> None:
        """The checksum is of the whole state, so the leader reads all of it once, a few arrays at a time."""
        if step in self._verified or not hosts.is_leader():
            return
        import orbax.checkpoint as ocp

        total = 0
        with self._reading(step) as path, working("Checking", f"the checkpoint of step {step:,}"):
            handler = ocp.PyTreeCheckpointHandler()
            for part in _in_parts(handler.metadata(path).tree):
                on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), part)
                arrays = handler.restore(path, args=ocp.args.PyTreeRestore(part, on_host, partial_restore=True))
                total += sum(
                    int(np.ravel(each).view(_word_type(each)).sum(dtype=np.uint32)) for each in jax.tree.leaves(arrays)
                )
        self._compare(step, total % 2**32)
        self._verified.add(step)

    def _compare(self, step: int, checksum: int) -> None:
        """The store notices a missing or shortened file, but not a changed byte."""
        with self._reading(step) as path:
            stored = json.loads((path / "_CHECKPOINT_METADATA").read_bytes()).get("custom_metadata") or {}
        if stored.get("checksum", checksum) != checksum:
            raise self._damage(step, "is damaged: it does not match its checksum.")

    def _restore(self, step: int, wanted: Any) -> Any:
        import orbax.checkpoint as ocp

        placements = jax.tree.map(
            lambda leaf: ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype),
            wanted,
        )
        with self._reading(step) as path:
            arguments = ocp.args.PyTreeRestore(wanted, restore_args=placements, partial_restore=True)
            return ocp.PyTreeCheckpointHandler().restore(path, args=arguments)

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[Any]:
        from etils import epath

        _hush_orbax()
        path = self._readable(step)
        try:
            yield epath.Path(str(path))
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax wraps the store's errors in a plain Exception.
            raise_if_unreachable(error, f"The checkpoint {self._folder / str(step)} could not be read")
            raise self._damage(step, f"cannot be read: {first_line(error.__cause__ or error)}") from error

    def _readable(self, step: int) -> Path:
        """Where Orbax can read this step."""
        return self._folder.absolute() / str(step)

    def _damage(self, step: int, finding: str) -> InputError:
        earlier = [each for each in self.steps() if each < step]
        fix = "Put back a copy of it, or train again with --overwrite."
        if earlier:
            fix = (
                f"Name the one before it, {self._folder / str(earlier[-1])}, "
                "or run the training command again, which takes the last steps anew."
            )
        return InputError(f"The checkpoint {self._folder / str(step)} {finding}", fix)


def _in_parts(described: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A state's tree, as several that are each small enough to hold."""
    part: dict[str, Any] = {}
    size = 0
    for path, array in jax.tree.leaves_with_path(described):
        if part and size + math.prod(array.shape) > _VERIFIED_AT_ONCE:
            yield part
            part = {}
            size = 0
        branch = part
        for key in path[:-1]:
            branch = branch.setdefault(key.key, {})
        branch[path[-1].key] = jax.ShapeDtypeStruct(array.shape, array.dtype)
        size += math.prod(array.shape)
    yield part


@functools.cache
def _hush_orbax() -> None:
    """When one of Orbax's reads or writes fails, each of the others prints a page. The failure itself is raised."""
    usual_hook = sys.unraisablehook

    def on_unraisable(event: Any) -> None:
        code = event.exc_traceback and event.exc_traceback.tb_frame.f_code
        # The second is the store's threads, reporting back to an event loop that has ended with the failure.
        if not (code and ("orbax" in code.co_filename or code.co_name == "call_soon_threadsafe")):
            usual_hook(event)

    sys.unraisablehook = on_unraisable
    warnings.filterwarnings("ignore", "coroutine 'async_serialize.* was never awaited")
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: not _tells_of_orbax_failing(record))


def _tells_of_orbax_failing(record: logging.LogRecord) -> bool:
    """Orbax logs a failure itself, and asyncio logs each task of Orbax's whose failure nobody collected."""
    return bool(record.exc_info) and re.search("orbax|OCDBT", record.pathname + record.getMessage()) is not None


def _word_type(array: Any) -> np.dtype:
    return np.dtype(f"uint{8 * array.dtype.itemsize}")


def _checksum(state: Any) -> int:
    """The sum of a state's words modulo 2**32, which is the same on any mesh."""
    return sum(int(_summer()(array)) for array in jax.tree.leaves(state)) % 2**32


@functools.cache
def _summer() -> Any:
    def total(array: jax.Array) -> jax.Array:
        words = jax.lax.bitcast_convert_type(jnp.atleast_1d(array), _word_type(array)).astype(jnp.uint32)
        return jax.lax.optimization_barrier(words.sum(-1)).sum()  # Row by row is fastest on a CPU.

    return jax.jit(total, compiler_options=dict(TUNING[jax.default_backend()].checksum_options) or None)
