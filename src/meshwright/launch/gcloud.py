"""Commands of Google's `gcloud` for the TPUs of one zone, and what their failures mean."""

import re
import subprocess
from collections.abc import Sequence

from meshwright.errors import MeshwrightError
from meshwright.launch.process import StartFailed

ABSENT = r"NOT_FOUND"
NO_CAPACITY = r"(?i)no more capacity|insufficient capacity|not have enough resources|stockout"
OUTAGE = r"\b(UNAVAILABLE|INTERNAL|DEADLINE_EXCEEDED)\b|(?i:an internal error has occurred)"
_ALPHA_FLAGS = ("--autocheckpoint-enabled", "--network-config", "--provisioning-model", "--max-run-duration")


def command(zone: str, group: str, verb: str, *words: str) -> list[str]:
    track = ["alpha"] if any(word.startswith(_ALPHA_FLAGS) for word in words) else []
    return ["gcloud", *track, "compute", "tpus", group, verb, *words, f"--zone={zone}", "--quiet"]


def call(words: Sequence[str], unless: str | None = None) -> str | None:
    """What it printed, or None if it fails in the way that the pattern `unless` expects."""
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if not done.returncode:
        return done.stdout
    if unless and re.search(unless, done.stderr):
        return None
    verb = words[words.index("tpus") + 2]
    problem = f"gcloud could not {verb}: {done.stderr.strip()[-1500:]}"
    if verb == "scp" or re.search(OUTAGE, done.stderr):
        raise StartFailed(problem, "If it goes on, check that `gcloud compute tpus tpu-vm ssh` reaches the TPU.")
    raise MeshwrightError(
        problem, "Check the project, the zone, the quota and that the TPU API is on: gcloud config list"
    )
