"""What a machine has, read from its /proc, /sys and /dev without starting any runtime."""

import contextlib
import functools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

_GOOGLE = 0x1AE0
_NVIDIA = 0x10DE
_TPU_PRODUCTS = (0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83)
_DISPLAY_CLASS = 3
_FIRST_TURING = 0x1E00  # NVIDIA's product numbers rise with the generation.
OLDEST_DRIVERS = {"cuda11": 450, "cuda12": 525, "cuda13": 580}


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""


@dataclass(frozen=True)
class Machine:
    root: Path = Path("/")
    user: int = field(default_factory=lambda: getattr(os, "geteuid", int)())
    groups: tuple[int, ...] = field(
        default_factory=lambda: (os.getegid(), *os.getgroups()) if os.name == "posix" else ()
    )

    @functools.cached_property
    def _pci(self) -> list[tuple[int, ...]]:
        """Each device's vendor, product and class."""
        devices = self.root.glob("sys/bus/pci/devices/*")
        return [tuple(int(_read(each / name) or "0", 16) for name in ("vendor", "device", "class")) for each in devices]

    @property
    def num_tpu_chips(self) -> int:
        return sum(vendor == _GOOGLE and product in _TPU_PRODUCTS for vendor, product, _ in self._pci)

    @property
    def has_tpu(self) -> bool:
        return bool(self.num_tpu_chips or self.tpu_files)

    @property
    def tpu_files(self) -> list[Path]:
        """From v5 on, a TPU is a VFIO device, as other hardware may be."""
        return sorted(
            [*self.root.glob("dev/accel[0-9]*"), *(self.root.glob("dev/vfio/[0-9]*") if self.num_tpu_chips else ())]
        )

    @property
    def gpu_files(self) -> list[Path]:
        return sorted(self.root.glob("dev/nvidia[0-9]*"))

    @property
    def _gpu_products(self) -> list[int]:
        return [product for vendor, product, kind in self._pci if vendor == _NVIDIA and kind >> 16 == _DISPLAY_CLASS]

    @property
    def num_gpu_cards(self) -> int:
        return len(self._gpu_products)

    @property
    def gpus_predate_turing(self) -> bool:
        """As the V100, the P100 and the GTX 1080 do. CUDA 13 has no code for them."""
        return bool(self._gpu_products) and max(self._gpu_products) < _FIRST_TURING

    @property
    def runs_cuda_13(self) -> bool:
        """True unless something is known to stand in the way."""
        has_old_driver = self.driver and int(self.driver.partition(".")[0]) < OLDEST_DRIVERS["cuda13"]
        return not (has_old_driver or self.gpus_predate_turing)

    @property
    def accelerator(self) -> str | None:
        return "gpu" if self.gpu_files else "tpu" if self.has_tpu else None

    @property
    def driver(self) -> str | None:
        match = re.search(
            r"Kernel Module\D*?(?:x86_64|aarch64)?\s+(\d+\.\d+[.\d]*)", _read(self.root / "proc/driver/nvidia/version")
        )
        return match and match[1]

    @property
    def cpu_flags(self) -> set[str]:
        """Empty if unknown, as off x86 Linux."""
        match = re.search(r"^flags\s*:(.*)", _read(self.root / "proc/cpuinfo"), re.MULTILINE)
        return set(match[1].split()) if match else set()

    def may_use(self, path: Path) -> bool:
        status = path.stat()
        shift = 6 if status.st_uid == self.user else 3 if status.st_gid in self.groups else 0
        return self.user == 0 or status.st_mode >> shift & 6 == 6

    def holders(self, files: list[Path]) -> dict[int, str]:
        """The processes that have any of these open, with their commands. Other users' are hidden but from root."""
        wanted = {str(each) for each in files} | {f"/{each.relative_to(self.root)}" for each in files}
        found = {}
        for process in self.root.glob("proc/[0-9]*") if files else ():
            with contextlib.suppress(OSError):
                if any(str(link.readlink()) in wanted for link in (process / "fd").iterdir() if link.is_symlink()):
                    found[int(process.name)] = _read(process / "cmdline").replace("\0", " ").strip()[:200]
        return found
