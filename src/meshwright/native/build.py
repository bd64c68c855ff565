"""Compiles the CPU kernels once, for this processor and the installed jaxlib, into the cache."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import filelock

from meshwright.errors import InputError, first_line
from meshwright.io.cache import cache_key, cache_root, mark_used
from meshwright.io.terminal import working

SWITCH = "MESHWRIGHT_KERNELS"
_OWN_FLAGS = "MESHWRIGHT_CXXFLAGS"
SOURCES = Path(__file__).parent
FLAGS = (
    *("-std=c++17", "-O2", "-ftree-vectorize", "-ffp-contract=fast", "-fno-math-errno"),
    *("-fno-strict-aliasing", "-fvisibility=hidden", "-pthread"),
)
# The macros by which a compiler tells what it compiles for. The first match counts.
_INSTRUCTIONS = {
    "__AVX512VNNI__": "AVX-512 with VNNI",
    "__AVX512BW__": "AVX-512",
    "__AVXVNNI__": "AVX2 with VNNI",
    "__AVX2__": "AVX2",
    "__aarch64__": "NEON",
}
_INSTALL = "Install g++ or clang (on macOS: xcode-select --install), or name a compiler in CXX."
_TIME_LIMIT_S = 600


class NoKernels(Exception):
    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self.fix = fix


def wanted() -> bool:
    choice = os.environ.get(SWITCH, "").lower() or "native"
    if choice not in ("native", "plain"):
        raise InputError(f"{SWITCH} is {choice!r}.", "Set it to native or plain, or leave it unset.")
    return choice == "native"


@dataclass(frozen=True)
class Build:
    command: tuple[str, ...]
    macros: str  # They tell the compiler's version, and the processor's instructions.

    @classmethod
    def find(cls) -> "Build":
        """The usual `CXXFLAGS` is left alone, as conda sets it for the oldest processors."""
        compiler = _words("CXX") or list(filter(shutil.which, ("c++", "g++", "clang++")))[:1]
        if not compiler:
            raise NoKernels("there is no C++ compiler", _INSTALL)
        this_processor = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        usual = cls._asked((*compiler, *FLAGS, this_processor), _INSTALL)
        if not _words(_OWN_FLAGS):
            return usual
        own = cls._asked((*usual.command, *_words(_OWN_FLAGS)), f"Check {_OWN_FLAGS}.")
        if any(macro in own.macros and macro not in usual.macros for macro in _INSTRUCTIONS):
            raise NoKernels(f"this processor does not have {own.instructions}", f"Check {_OWN_FLAGS}.")
        return own

    @classmethod
    def _asked(cls, command: tuple[str, ...], fix: str) -> "Build":
        asked = _run([*command, "-x", "c++", "-dM", "-E", os.devnull])
        if asked.returncode or not asked.stdout:
            raise NoKernels(f"{command[0]} does not work ({first_line(asked.stderr) or 'it prints nothing'})", fix)
        if not any(macro in asked.stdout for macro in _INSTRUCTIONS):
            raise NoKernels(f"{command[0]} finds neither AVX2 nor NEON", f"Set {SWITCH}=plain to hide this note.")
        return cls(command, asked.stdout)

    @property
    def instructions(self) -> str:
        return next(name for macro, name in _INSTRUCTIONS.items() if macro in self.macros)

    @functools.cached_property
    def library(self) -> Path:
        sources = [file.read_text() for file in sorted(SOURCES.iterdir()) if file.suffix in (".h", ".cc")]
        key = cache_key(self.command, sorted(self.macros.splitlines()), importlib.metadata.version("jaxlib"), sources)
        return cache_root() / "kernels" / f"{key[:32]}.so"

    def is_compiled(self) -> bool:
        """Loading a damaged library would kill the process, so it has a checksum beside it."""
        with contextlib.suppress(OSError):
            return hashlib.sha256(self.library.read_bytes()).digest() == self.library.with_suffix(".sum").read_bytes()
        return False

    def check_has_not_failed(self) -> None:
        log = self.library.with_suffix(".log")
        if log.exists() and not self.is_compiled():
            fix = f"Its messages are in {log}. Delete that file to try again."
            raise NoKernels(f"{self.command[0]} could not compile the kernels", fix)

    def compile(self) -> Path:
        """Of processes that start together, one compiles and the others wait."""
        if self.is_compiled():
            mark_used(self.library)
            mark_used(self.library.with_suffix(".sum"))
            return self.library
        self.library.parent.mkdir(parents=True, exist_ok=True)
        self.check_has_not_failed()
        with (
            working("Compiling", f"the CPU kernels for {self.instructions}; this is done once"),
            filelock.FileLock(self.library.with_suffix(".lock")),
        ):
            if not self.is_compiled():
                headers = importlib.metadata.distribution("jaxlib").locate_file("jaxlib/include")
                partial = self.library.with_suffix(".partial")
                files = ["-isystem", str(headers), str(SOURCES / "handlers.cc"), "-o", str(partial)]
                compiled = _run([*self.command, "-shared", "-fPIC", *files])
                if compiled.returncode:
                    self.library.with_suffix(".log").write_text(compiled.stderr)
                    self.check_has_not_failed()
                self.library.with_suffix(".sum").write_bytes(hashlib.sha256(partial.read_bytes()).digest())
                partial.replace(self.library)
        return self.library


def describe() -> str:
    """Which path a model takes on this machine's CPU, and why. It compiles nothing."""
    if not wanted():
        return f"plain XLA, as {SWITCH} asks"
    try:
        build = Build.find()
        build.check_has_not_failed()
    except NoKernels as error:
        return f"plain XLA, which is slower, as {error.reason}. {error.fix}"
    if build.is_compiled():
        return f"native, for {build.instructions}"
    return f"native, for {build.instructions}; {build.command[0]} compiles them at first use"


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise InputError(f"{variable} cannot be read ({error}).", "Check its quotes.") from error


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIME_LIMIT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoKernels(f"{command[0]} does not run ({first_line(error)})", _INSTALL) from error
