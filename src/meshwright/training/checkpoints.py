"""Checkpoints, through Orbax: written in the background, renamed into place when whole, read onto any mesh.

Orbax takes seconds to import, so it is imported when the first checkpoint is read or written.
"""

import shutil
from pathlib import Path
from typing import Any

import jax

from meshwright.errors import MeshwrightError, first_line


class Checkpoints:
    """`folder/STEP` is whole by the time that it has that name."""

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
        self._sweep()
        # Weights hardly compress, and trying costs a CPU seconds.
        handler = ocp.PyTreeCheckpointHandler(use_compression=False)
        self._writer, self._keep, self._keep_every = ocp.AsyncCheckpointer(handler), keep, keep_every or 0
        self._writer.save(str(self._folder.absolute() / str(step)), args=ocp.args.PyTreeSave(state))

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
        for old in self.steps()[: -self._keep]:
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

    def restore(self, step: int, wanted: Any) -> Any:
        """`wanted` is all or part of the state, as shapes with their shardings."""
        import orbax.checkpoint as ocp

        path = str(self._folder.absolute() / str(step))
        placements = jax.tree.map(
            lambda leaf: ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype),
            wanted,
        )
        try:
            with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
                return reader.restore(
                    path, args=ocp.args.PyTreeRestore(wanted, restore_args=placements, partial_restore=True)
                )
        except Exception as error:  # Orbax wraps the store's errors in a plain Exception.
            if isinstance(error, jax.errors.JaxRuntimeError):
                raise
            raise MeshwrightError(
                f"The checkpoint {path} cannot be read: {first_line(error)}",
                "If it is damaged, move it away, and the one before it is used.",
            ) from error
