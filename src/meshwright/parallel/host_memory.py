"""Two adjustments to glibc's allocator that matter when the CPU is the device. Imports no JAX."""

import ctypes
import gc
import os
import platform
import sys

_HUGE_PAGES = "glibc.malloc.hugetlb"


def restart_with_huge_pages() -> None:
    """Replaces this process with one whose large allocations ask for transparent huge pages.

    XLA maps a step's scratch memory afresh each time, and faulting a gigabyte in 4 KiB pages takes
    about a second. glibc reads this setting only at start-up.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and _HUGE_PAGES not in tunables:
        setting = ":".join(filter(None, [tunables, f"{_HUGE_PAGES}=1"]))
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": setting})


def release_freed_memory() -> None:
    """Hands back to the system the hundreds of megabytes that the compiler has used and freed."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
