"""Answers for an error that no cause's templates match, from its codes, its class and where it was raised."""

import functools
import re
import tomllib
from dataclasses import dataclass

from meshwright.diagnose.catalogue import Cause, causes
from meshwright.diagnose.failures import Failure
from meshwright.diagnose.releases import FACTS


@dataclass(frozen=True)
class FamilyRule:
    """All that it gives must hold. The texts are regular expressions; only `message` ignores letter case."""

    cause: str
    error_class: str = ""  # These three must match whole.
    status: str = ""
    vendor_code: str = ""
    module: str = ""  # The start of the Python module that raised it.
    source_file: str = ""  # Any part of the compiled code's file that it names.
    message: str = ""
    during_import: bool = False
    outside_own_code: bool = False  # The last frame, if there is one, is not the user's.

    def fits(self, failure: Failure) -> bool:
        tests = (
            (self.error_class, re.fullmatch, failure.error_class),
            (self.status, re.fullmatch, failure.status),
            (self.vendor_code, re.fullmatch, failure.vendor_code),
            (self.module, re.match, failure.module),
            (self.source_file, re.search, failure.source_file),
            (self.message and f"(?i){self.message}", re.search, failure.message),
        )
        if self.outside_own_code and any(each.is_the_users for each in failure.frames[-1:]):
            return False
        if self.during_import and not failure.is_during_import:
            return False
        return all(text is not None and matches(pattern, text) for pattern, matches, text in tests if pattern)


@functools.cache
def family_rules() -> list[FamilyRule]:
    return [FamilyRule(**each) for each in tomllib.loads((FACTS / "families.toml").read_text(encoding="utf-8"))["rule"]]


def family_of(failure: Failure) -> Cause | None:
    return next((causes()[rule.cause] for rule in family_rules() if rule.fits(failure)), None)
