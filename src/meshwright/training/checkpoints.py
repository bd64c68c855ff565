"""Checkpoints, through Orbax: written in the background, renamed into place when whole, read onto any mesh.

Orbax takes seconds to import, so it is imported when the first checkpoint is read or written.
"""

import functools
import json
import shutil
import sys
import uuid
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.errors import MeshwrightError, first_line
from meshwright.runtime import hosts
from meshwright.terminal import warn


class Checkpoints:
    """`folder/STEP` is whole by the time that it has that name. Each host writes its shards, and the leader tidies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None
        self._keep, self._keep_every = 0, 0

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("[0-9]*") if path.name.isdigit())

    def latest(self) -> int | None:
        return max(self.steps(), default=None)

    def save(self, step: int, state: Any, keep: int, keep_every: int | None = None) -> None:
        """Returns once the state is copied out. Older checkpoints go only after this one is whole."""
        import orbax.checkpoint as ocp

        self.wait()
        with hosts.together():
            if hosts.is_leader():
                self._sweep()
        # Weights hardly compress, and trying costs a CPU seconds.
        handler = ocp.PyTreeCheckpointHandler(use_compression=False)
        self._writer, self._keep, self._keep_every = ocp.AsyncCheckpointer(handler), keep, keep_every or 0
        path, checked = str(self._folder.absolute() / str(step)), {"checksum": _checksum(state)}
        self._writer.save(path, args=ocp.args.PyTreeSave(state), custom_metadata=checked)

    def wait(self) -> None:
        writer, self._writer = self._writer, None
        if writer is None:
            return
        try:
            writer.wait_until_finished()
            writer.close()
        except (OSError, ValueError) as error:
            raise MeshwrightError(
                f"A checkpoint could not be written to {self._folder}: {first_line(error)}",
                "Free some disk space and run the same command again. Earlier checkpoints are whole.",
            ) from error
        for old in self.steps()[: -self._keep] if hosts.is_leader() else ():
            if not self._keep_every or old % self._keep_every:
                self._delete(old)

    def _sweep(self) -> None:
        """Deletes what a crash left half written or half deleted."""
        self._folder.mkdir(exist_ok=True)
        for path in self._folder.iterdir():
            if "orbax-checkpoint-tmp" in path.name or path.suffix == ".old":
                shutil.rmtree(path)

    def _delete(self, step: int) -> None:
        # Renamed first, so that a crash leaves no half of one under a step's name.
        shutil.rmtree((self._folder / str(step)).rename(self._folder / f"{step}.old"))

    def _set_aside(self, step: int, name: str) -> None:
        (self._folder / str(step)).rename(self._folder / name)

    def restore_newest(self, wanted: Any) -> tuple[int, Any]:
        """The whole state, and its step. Damaged ones are set aside, but only once an older one has been read."""
        damaged: dict[int, MeshwrightError] = {}
        for step in reversed(self.steps()):
            try:
                with hosts.together():
                    state = self.restore(step, wanted)
                self._verify(step, state)
            except MeshwrightError as error:
                damaged[step], state = error, None
                continue
            for each, cause in damaged.items():
                name = f"{each}.damaged-{uuid.uuid4().hex[:4]}"
                warn(f"DAMAGED CHECKPOINT. {cause.problem} It is now {name}, and the run goes back to step {step:,}.")
                if hosts.is_leader():
                    self._set_aside(each, name)
            return step, state
        raise MeshwrightError(
            damaged[max(damaged)].problem, "There is no sound one before it. Put back a copy, or pass --overwrite."
        )

    def _verify(self, step: int, state: Any) -> None:
        """The store notices a missing or shortened file, but not a changed byte."""
        path, found = self._folder / str(step), _checksum(state)
        with hosts.together():
            try:
                stored = json.loads((path / "_CHECKPOINT_METADATA").read_bytes()).get("custom_metadata") or {}
            except (OSError, ValueError) as error:
                raise MeshwrightError(f"The checkpoint {path} cannot be read: {first_line(error)}.") from error
            if stored.get("checksum", found) != found:
                raise MeshwrightError(f"The checkpoint {path} does not match its checksum.")

    def restore(self, step: int, wanted: Any) -> Any:
        """`wanted` is all or part of the state, as shapes with their shardings. No host waits for another."""
        import orbax.checkpoint as ocp
        from etils import epath

        path = str(self._folder.absolute() / str(step))
        placements = jax.tree.map(
            lambda leaf: ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype),
            wanted,
        )
        try:
            arguments = ocp.args.PyTreeRestore(wanted, restore_args=placements, partial_restore=True)
            return ocp.PyTreeCheckpointHandler().restore(epath.Path(path), args=arguments)
        except Exception as error:  # Orbax wraps the store's errors in a plain Exception.
            if isinstance(error, jax.errors.JaxRuntimeError):
                raise
            _hush_abandoned_reads()
            raise MeshwrightError(
                f"The checkpoint {path} cannot be read: {first_line(error.__cause__ or error)}",
                "If it is damaged, move it away, and the one before it is used.",
            ) from error


@functools.cache
def _hush_abandoned_reads() -> None:
    """When one of Orbax's reads fails, each of the others prints a page whenever it is collected."""
    usual = sys.unraisablehook

    def hook(event: Any) -> None:
        if not (event.exc_traceback and "orbax" in event.exc_traceback.tb_frame.f_code.co_filename):
            usual(event)

    sys.unraisablehook = hook


def _checksum(state: Any) -> int:
    return int(jax.device_get(_summer()(state)))


@functools.cache
def _summer() -> Any:
    """Sums a state's words modulo 2**32, which is the same on any mesh."""

    def total(state: Any) -> jax.Array:
        words = [jax.lax.bitcast_convert_type(jnp.atleast_1d(each), jnp.uint32) for each in jax.tree.leaves(state)]
        return jnp.stack([jax.lax.optimization_barrier(each.sum(-1)).sum() for each in words]).sum()

    # Row by row, and without the tree of partial sums that only floats need, a CPU takes a fifth of the time.
    on_cpu = jax.default_backend() == "cpu"
    return jax.jit(total, compiler_options={"xla_disable_hlo_passes": "tree_reduction_rewriter"} if on_cpu else None)
