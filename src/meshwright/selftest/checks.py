"""Runs the self-test's checks one after another. One that fails does not stop the rest."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from meshwright.errors import first_line
from meshwright.io.terminal import working
from meshwright.parallel.devices import Hardware
from meshwright.selftest import kernels, speeds, steps
from meshwright.selftest.comparing import Comparison


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    result: str
    difference: float | None = None  # From the plain float32 result, as a share of its size.
    bound: float | None = None


def run_checks(hardware: Hardware) -> Iterator[Check]:
    for dtype in dict.fromkeys(["float32", hardware.fastest_dtype]):
        for name, compare in kernels.KERNELS.items():
            yield _checked(f"{name}, {dtype}", functools.partial(compare, hardware, dtype))
    for family in steps.FAMILIES:
        dtype = hardware.fastest_dtype
        yield _checked(f"{family} step, {dtype}", functools.partial(steps.compare, family, hardware, dtype))
    for name, measure in speeds.SPEEDS.items():
        yield _checked(name, functools.partial(measure, hardware))


def _checked(name: str, check: Callable[[], Comparison | str]) -> Check:
    try:
        with working("Checking", name):
            found = check()
    except Exception as error:  # Whatever it is, the report is the place for it.
        return Check(name, False, f"{type(error).__name__}: {first_line(error)}")
    if isinstance(found, str):
        return Check(name, True, found)
    result = f"{found.method}: differs by {found.difference:.1e}, of {found.bound:.0e} allowed"
    return Check(name, found.difference <= found.bound, result, found.difference, found.bound)
