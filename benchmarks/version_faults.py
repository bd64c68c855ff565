"""Installs random pairs of JAX and a library, and checks that the pins of `explain` repair those that fail.

Usage: python benchmarks/version_faults.py [PAIRS [SEED]]. It needs uv, and Python 3.11 to run it.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from meshwright.diagnose.releases import LIBRARIES, jax_for_python, numbers, releases

PYTHON = "3.11"
PROGRAMS = {
    "flax": """
import flax.linen as nn
model = nn.Sequential([nn.Dense(4), nn.LayerNorm()])
jax.grad(lambda weights: model.apply(weights, x).sum())(model.init(key, x))
""",
    "orbax-checkpoint": """
import tempfile, orbax.checkpoint as ocp
folder = tempfile.mkdtemp() + "/step"
ocp.PyTreeCheckpointer().save(folder, {"x": x})
ocp.PyTreeCheckpointer().restore(folder)
""",
    "optax": """
import optax
optimiser = optax.adamw(0.1)
optimiser.update(x, optimiser.init(x), x)
""",
    "chex": """
import chex
chex.assert_trees_all_close({"x": x}, {"x": x})
""",
    "dm-haiku": """
import haiku as hk
model = hk.transform(lambda x: hk.Linear(4)(x))
model.apply(model.init(key, x), key, x)
""",
}
OPENING = "import jax\nx, key = jax.numpy.ones((2, 3)), jax.random.PRNGKey(0)\n"


def run(*command: object, text: str | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, check=False)


def trial(jax: str, library: str, version: str, folder: Path) -> str:
    python = folder / "bin/python"
    run("uv", "venv", "--clear", "--python", sys.executable, folder)
    install = ("uv", "pip", "install", "--python", python)
    # As it happens to users: the library first, and then another JAX.
    if run(*install, f"{library}=={version}", "jax").returncode or run(*install, f"jax[cpu]=={jax}").returncode:
        return "not installable"
    program = OPENING + PROGRAMS[library]
    for attempt in range(3):
        result = run(python, "-c", program)
        if not result.returncode:
            return ("worked", "repaired at once", "repaired in two steps")[attempt]
        explained = run(sys.executable, "-m", "meshwright", "explain", "--json", "--python", python, text=result.stderr)
        command = next((each["command"] for each in json.loads(explained.stdout)["findings"]), None)
        print(f"  {result.stderr.strip().splitlines()[-1][:140]}\n  {command}")
        if not command:
            return "no pins"
        if subprocess.run(command, shell=True, capture_output=True, check=False).returncode:
            return "pins did not resolve"
    return "not repaired"


def main(num_pairs: int = 40, seed: int = 0) -> None:
    draw = random.Random(seed)
    jaxes = [each for each in releases("jax") if each in jax_for_python(PYTHON) and numbers(each) >= [0, 4, 18]]
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(num_pairs):
            library = draw.choice(LIBRARIES)
            known = releases(library).values()
            versions = [each.version for each in known if each.date > "2022" and numbers(each.python) <= [3, 11]]
            jax, version = draw.choice(jaxes), draw.choice(versions)
            outcomes.append(trial(jax, library, version, Path(folder)))
            print(f"jax {jax}, {library} {version}: {outcomes[-1]}", flush=True)
    print({each: outcomes.count(each) for each in sorted(set(outcomes))})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
