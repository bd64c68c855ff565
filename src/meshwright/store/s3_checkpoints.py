"""Checkpoints in S3, which Orbax cannot reach. They pass through each host's own disk.

Each host saves its shards as plain Zarr, whose files do not collide, uploads them, and leaves a mark. When all the
marks are there, the leader commits the checkpoint as Orbax does in Google's buckets.
"""

import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from meshwright.errors import InputError, MeshwrightError
from meshwright.io.buckets import copy_file, files_in, mirror_folder, names_in, reaching
from meshwright.io.cache import cache_folder, cache_key
from meshwright.io.terminal import working
from meshwright.parallel import hosts
from meshwright.store.checkpoints import Checkpoints
from meshwright.store.step_folders import COMMITTED, UPLOADED

_UPLOADS_AT_ONCE = 8


class S3Checkpoints(Checkpoints):
    def _start_writing(self, step: int, state: Any, metadata: dict[str, int]) -> Future[None]:
        import orbax.checkpoint as ocp

        staging = cache_folder("uploads") / cache_key(str(self._folder), hosts.host_id())[:32]
        shutil.rmtree(staging, ignore_errors=True)  # What a crash of this run left.
        on_every_host = ocp.options.MultiprocessingOptions(primary_host=None)
        arrays = ocp.type_handlers.ArrayHandler(primary_host=None)
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False,
            use_compression=False,
            multiprocessing_options=on_every_host,
            type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, arrays)),
        )
        writer = ocp.AsyncCheckpointer(handler, multiprocessing_options=on_every_host)
        writer.save(staging / str(step), args=ocp.args.PyTreeSave(state), custom_metadata=metadata)

        def finish() -> None:
            try:
                writer.close()
                self._upload(staging / str(step), self._folder / str(step))
            finally:
                shutil.rmtree(staging)

        return self._in_background(finish)

    def _upload(self, source: Path, target: Path) -> None:
        names = [name for name in files_in(source) if name != COMMITTED]
        with reaching(target), ThreadPoolExecutor(_UPLOADS_AT_ONCE) as pool:
            list(pool.map(lambda name: copy_file(source / name, target / name), names))
            (target / UPLOADED / f"process_{hosts.host_id()}").write_bytes(b"")
        deadline = time.monotonic() + hosts.hang_limit_s()
        while len(names_in(target / UPLOADED)) < hosts.count():
            if time.monotonic() > deadline:
                raise MeshwrightError(f"Not every host has uploaded its part of {target}.", "See the others' logs.")
            time.sleep(1)
        if hosts.is_leader():
            with reaching(target):
                (target / COMMITTED).write_bytes(b"")

    def _readable(self, step: int) -> Path:
        with working("Fetching", f"the checkpoint of step {step:,}"):
            try:
                return mirror_folder(self._folder / str(step))
            except InputError as error:  # That class would have the checkpoint set aside as damaged.
                raise MeshwrightError(error.problem, error.fix) from error
