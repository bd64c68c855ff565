"""The variables that a job's hosts are given on request. Their values go on no command line, and into no log."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import huggingface_hub

from meshwright.errors import InputError
from meshwright.io.hub import hub_id, is_gated

_HUB_TOKEN = "HF_TOKEN"


def read_secrets(names: Iterable[str]) -> dict[str, str]:
    secrets = {}
    for name in names:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):  # It may hold a value, so it is not repeated.
            raise InputError("--secret takes a variable's name, and no value.", "Write it as in: --secret HF_TOKEN")
        value = huggingface_hub.get_token() if name == _HUB_TOKEN else os.environ.get(name)
        if not value:
            fix = "Run: hf auth login" if name == _HUB_TOKEN else "Export it in this shell, and launch again."
            raise InputError("A variable that --secret names is not set here.", fix)
        secrets[name] = value
    return secrets


def without_secrets(text: str, secrets: Mapping[str, str]) -> str:
    lines = {line for value in secrets.values() for line in value.splitlines() if len(line.strip()) > 1}
    for line in sorted(lines, key=len, reverse=True):
        text = text.replace(line, "[removed]")
    return text


def check_hub_access(names: Iterable[str], secrets: Mapping[str, str]) -> None:
    """Asks as the hosts will, before any of them is billed."""
    token = secrets.get(_HUB_TOKEN)
    for name in sorted(names):
        found = hub_id(name)
        if found and "/" in found.repository and not Path(name).exists() and is_gated(found.repository, token):
            terms = f"Accept its terms at https://huggingface.co/{found.repository}"
            raise InputError(
                f"{found.repository} is gated, and the hosts would have no token that opens it.",
                f"{terms}." if token else f"{terms}, and add --secret HF_TOKEN before the --.",
            )
