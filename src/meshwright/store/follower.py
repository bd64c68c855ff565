"""A run as the hosts other than the leader see it: the same checkpoints, and private copies of the other files."""

import contextlib
import uuid
from collections.abc import Iterator

from meshwright.errors import InputError
from meshwright.io.buckets import delete_files
from meshwright.parallel import hosts
from meshwright.store.bucket_run import CopiedRun
from meshwright.store.run_folder import RunFolder


class FollowedRun(CopiedRun):
    def __init__(self, run: RunFolder) -> None:
        super().__init__(run.location)
        self.checkpoints = run.checkpoints

    @contextlib.contextmanager
    def claimed(self, foreign_run_marker: str | None = None) -> Iterator[None]:
        self.fetch_logs()
        yield

    def clear(self) -> None:
        """The leader deletes the run's own files."""
        self._forget_copies()


def check_shared(run: RunFolder) -> None:
    """Each host writes its own shards, so a checkpoint is whole only in a folder that all share."""
    if hosts.count() == 1:
        return
    mark = run.location / hosts.gather(f".shared-{uuid.uuid4().hex}")[0]
    with hosts.together():
        if hosts.is_leader():
            mark.write_bytes(b"yes")
    try:
        with hosts.together():
            if not mark.exists():
                raise InputError(
                    f"{run.location} is not the folder that the leading host writes to.",
                    "Give every host the same --out, on a shared file system or in a bucket.",
                )
    finally:
        if hosts.is_leader():
            delete_files(run.location, [mark.name])
