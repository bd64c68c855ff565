"""Options whose value is JSON: typed out, or in a file."""

import json
from pathlib import Path
from typing import Any

from meshwright.errors import InputError
from meshwright.io.files import read_text


def read_option(flag: str, given: str | None, kinds: Any, example: str) -> Any:
    """None if it was not given. `kinds` are the types that it may have."""
    if given is None:
        return None
    fix = f"Write it as '{example}', or name a file that holds that."
    is_typed = given.lstrip().startswith(("{", "["))
    if not (is_typed or (len(given) < 256 and Path(given).is_file())):
        raise InputError(f"{flag} is {given[:200]!r}, which is neither JSON nor a file.", fix)
    try:
        value = json.loads(given if is_typed else read_text(Path(given)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{flag} is not JSON ({error}).", fix) from error
    if not isinstance(value, kinds):
        raise InputError(f"{flag} is not a JSON object.", fix)
    return value
