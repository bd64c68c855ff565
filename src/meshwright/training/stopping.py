"""When to save and when to stop. On several hosts, both take effect on all at the same step."""

import os
import time

import jax
import numpy as np

from meshwright.config.run import RunConfig
from meshwright.parallel import hosts

_CHECKPOINT_INTERVAL_S = 600


class SavePolicy:
    """One host's clock or signal decides for all. It is heard a step later, so that the devices never wait for it."""

    def __init__(self, config: RunConfig, done: int, stride: int = 1) -> None:
        """The run can be saved only at every `stride` steps, and at its end."""
        self._config = config
        self._stride = stride
        self._flags: jax.Array | None = None
        self.stop_requested = False
        self.saved(done)

    def saved(self, step: int) -> None:
        self._saved_step = step
        self._saved_at = time.perf_counter()

    def request_stop(self) -> None:
        self.stop_requested = True
        # Not through the console, which the signal may have interrupted.
        os.write(2, b"\nSaving a checkpoint, then stopping. Ask again to stop at once.\n")

    def after(self, step: int) -> tuple[bool, bool]:
        """Whether to save, and whether to stop early. Every host must ask at every step."""
        config = self._config
        is_late = time.perf_counter() - self._saved_at > _CHECKPOINT_INTERVAL_S
        stop, is_late = self._on_any_host(self.stop_requested, is_late)
        if step % self._stride and step != config.steps:
            return False, False
        if config.checkpoint_every:
            is_due = step % config.checkpoint_every == 0
        else:
            is_due = is_late and step > self._saved_step + 1  # Just after a save, the flags are from before it.
        is_kept = bool(config.keep_every and step % config.keep_every == 0)
        return stop or is_due or is_kept or step == config.steps, stop

    def _on_any_host(self, *flags: bool) -> list[bool]:
        if hosts.count() == 1:
            return list(flags)
        earlier = self._flags
        self._flags = hosts.collect(np.array(flags, np.int32))
        return [False] * len(flags) if earlier is None else jax.device_get(earlier).any(0).tolist()
