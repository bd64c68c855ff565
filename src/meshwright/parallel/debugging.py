"""The `--debug-*` switches. They are set before JAX starts, and this module imports it only if one is."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from meshwright.errors import InputError
from meshwright.io.terminal import say

_PROFILED_STEPS = 10


@dataclass
class _Profile:
    folder: Path | None = None
    steps: int = 0

    def end(self) -> None:
        if self.folder and self.steps:
            sys.modules["jax"].profiler.stop_trace()
            say("Profile", f"is in {self.folder}. Open it with: xprof --logdir {self.folder}")
        self.folder = None
        self.steps = 0


_profile = _Profile()


def before_step() -> None:
    """Called by the training loop and the engine. A profile holds their first steps, as a whole run's is too large."""
    if _profile.folder is None:
        return
    if _profile.steps == _PROFILED_STEPS:
        _profile.end()
        return
    if not _profile.steps:
        sys.modules["jax"].profiler.start_trace(_profile.folder)
    _profile.steps += 1


def runs_stepwise() -> bool:
    """Whether JAX may run a step one operation at a time, which a compiled step that consumes its input cannot be."""
    config = sys.modules["jax"].config
    return bool(config.jax_debug_nans or config.jax_disable_jit)


@contextlib.contextmanager
def switched(nans: bool, no_jit: bool, hlo: Path | None, profile: Path | None) -> Iterator[None]:
    for folder in filter(None, (hlo, profile)):
        folder.mkdir(parents=True, exist_ok=True)
    settings = {"jax_debug_nans": True} if nans else {}
    settings |= {"jax_disable_jit": True} if no_jit else {}
    if hlo:
        if len(str(hlo).split()) > 1:
            raise InputError(f"XLA cannot take the folder {hlo}, which has a space.", "Give --debug-hlo another.")
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={hlo}".strip()
        settings["jax_enable_compilation_cache"] = False  # A cached program is not compiled, and so not dumped.
    with contextlib.ExitStack() as afterwards:
        for name, value in settings.items():
            import jax

            afterwards.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        _profile.folder = profile
        afterwards.callback(_profile.end)
        yield
