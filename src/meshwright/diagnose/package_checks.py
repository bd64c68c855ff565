"""Checks an environment's packages against each other, from their metadata alone."""

import shlex
import tomllib
from collections.abc import Iterator
from pathlib import Path

from meshwright.diagnose.catalogue import causes
from meshwright.diagnose.checkup import Environment, Fault, Severity, within
from meshwright.diagnose.releases import FACTS, table

# The modules that are imported as a test, with their distributions.
JAX_LIBRARIES = {"chex": "chex", "optax": "optax", "flax": "flax", "haiku": "dm-haiku"}
OTHER_FRAMEWORKS = {"tensorflow": "tensorflow", "keras": "keras", "torch": "torch", "torch_xla": "torch-xla"}
PLUGINS = tuple(f"jax-cuda{major}-{part}" for major in (11, 12, 13) for part in ("plugin", "pjrt"))
_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-gpu", "tf-nightly")
_LIBTPUS = ("libtpu", "libtpu-nightly")
WATCHED = (
    *("jax", "jaxlib", *_LIBTPUS, *PLUGINS, *JAX_LIBRARIES.values(), "orbax-checkpoint"),
    *("numpy", "scipy", "ml-dtypes", "protobuf", *_TENSORFLOWS, "keras", "tf-keras", "torch", "torch-xla"),
)
OLDEST_JAXLIB_ON_PYPI = "0.4.18"  # Older wheels have been deleted from it.
_OLD_WHEELS = ("-f", "https://storage.googleapis.com/jax-releases/jax_releases.html")


def known(cause: str, evidence: list[str], command: str | None, severity: Severity = "error") -> Fault:
    entry = causes()[cause]
    fix = "Run the command." if command else entry.fix
    return Fault(cause, severity, entry.title, entry.cause, fix, evidence, command)


def _release(version: str) -> str:
    return ".".join(version.partition("+")[0].split(".")[:2])


def _spelt(environment: Environment, *packages: str) -> list[str]:
    return [f"{name} {environment.versions[name]} is installed" for name in packages if name in environment.versions]


def jaxlib_range(environment: Environment) -> str:
    jax = environment.versions["jax"]
    row = table("jax_releases").get(jax, {})
    # Only from 0.3 on do the two share version numbers, and before it the newest to work is not recorded.
    listed = f">={row['oldest_jaxlib']},{f'<={jax}' if within(jax, '>=0.3') else '<0.3'}" if row else ""
    return environment.requirements("jax").get("jaxlib") or listed


def _accelerator_extra(environment: Environment) -> str | None:
    return next((name.split("-")[1] for name in reversed(PLUGINS) if name in environment.versions), None)


def pins_of_jax(environment: Environment, jax: str) -> list[str]:
    """That release, for the accelerator that this environment is set up for."""
    if jax == environment.versions.get("jax"):
        return jax_pins(environment)
    has_libtpu = any(name in environment.versions for name in _LIBTPUS)
    if extra := "tpu" if has_libtpu else _accelerator_extra(environment):
        return [f"jax[{extra}]=={jax}"]
    return [f"jax=={jax}", f"jaxlib<={jax}"]  # JAX's own metadata gives the lower bound.


def jax_pins(environment: Environment, extra: str | None = None) -> list[str]:
    """What keeps this JAX, with a jaxlib and any plugin that fit it."""
    versions = environment.versions
    if "jax" not in versions:
        return [f"jax[{extra}]" if extra else "jax"]
    jax = versions["jax"]
    wanted = jaxlib_range(environment)
    extra = extra or _accelerator_extra(environment)
    fits = "jaxlib" in versions and within(versions["jaxlib"].partition("+")[0], wanted)
    made_with = table("jax_releases").get(jax, {}).get("jaxlib") or jax
    if extra:
        return [f"jax[{extra}]=={jax}"]
    old = not fits and within(made_with, f"<{OLDEST_JAXLIB_ON_PYPI}")
    return [f"jax=={jax}", f"jaxlib=={versions['jaxlib'] if fits else made_with}", *_OLD_WHEELS * old]


def _jax_set(environment: Environment) -> Iterator[Fault]:
    versions = environment.versions
    if "jax" not in versions:
        return
    install = environment.pip("install", jax_pins(environment))
    wanted = jaxlib_range(environment)
    if "jaxlib" not in versions:
        if "jaxlib" not in environment.origins:
            yield known("jaxlib-missing", _spelt(environment, "jax"), install)
        return
    jaxlib = versions["jaxlib"].partition("+")[0]
    if not within(jaxlib, wanted):
        yield known(
            "jax-jaxlib-mismatch",
            [f"jax {versions['jax']} needs jaxlib {wanted}", *_spelt(environment, "jaxlib")],
            install,
        )
    if stale := [name for name in PLUGINS if versions.get(name, jaxlib) != jaxlib]:
        yield known("cuda-plugin-mismatch", _spelt(environment, "jaxlib", *stale), install)
    if len({name.split("-")[1] for name in PLUGINS if name in versions}) > 1:
        present = [name for name in PLUGINS if name in versions]
        older = [name for name in present if name.split("-")[1] == present[0].split("-")[1]]
        yield known("two-cuda-plugins", _spelt(environment, *present), environment.pip("uninstall", older), "warning")
    listed = table("jax_releases").get(versions["jax"], {}).get("libtpu")
    asked = environment.requirements("jax", "tpu")
    name = "libtpu" if "libtpu" in versions else "libtpu-nightly"
    wanted = asked.get(name) or asked.get("libtpu") or asked.get("libtpu-nightly") or (f"=={listed}" if listed else "")
    if name in versions and wanted and not within(versions[name], wanted):
        evidence = [f"jax {versions['jax']} was released with libtpu {wanted}", *_spelt(environment, name)]
        yield known("libtpu-mismatch", evidence, environment.pip("install", jax_pins(environment, "tpu")))


def _declared(environment: Environment) -> Iterator[Fault]:
    """What `pip check` would say of the packages that matter here, apart from JAX's own set."""
    versions = environment.versions
    for package in (name for name in WATCHED if name in versions):
        python = environment.copies[package][0]["python"]
        if not within(environment.python, python):
            cause = f"It needs Python {python}, so it was copied here or installed by another interpreter."
            command = environment.pip("install", ["--force-reinstall", "--upgrade", package])
            yield Fault(
                "python-mismatch",
                "error",
                f"{package} is not for this Python",
                cause,
                "Install it again.",
                [*_spelt(environment, package), f"Python is {environment.python}"],
                command,
            )
        for other, wanted in environment.requirements(package).items():
            if other not in WATCHED or other not in versions or within(versions[other], wanted):
                continue
            if (package, other) == ("jax", "jaxlib") or package in PLUGINS:
                continue
            evidence = [f"{package} {versions[package]} needs {other} {wanted}", *_spelt(environment, other)]
            keeps_jax = other in ("jax", "jaxlib")
            command = environment.pip("install", [package, *jax_pins(environment)] if keeps_jax else [other + wanted])
            if package in _TENSORFLOWS and other == "keras":
                yield known("keras-tensorflow-mismatch", evidence, command)
            else:
                cause = "One of the two was changed without the other."
                fix = (
                    f"Install a {package} that fits this JAX."
                    if keeps_jax
                    else f"Install the {other} that it asks for."
                )
                yield Fault(
                    "version-conflict", "warning", f"{package} and {other} do not fit", cause, fix, evidence, command
                )


def _undeclared(environment: Environment) -> Iterator[Fault]:
    tensorflow = next((environment.versions[name] for name in _TENSORFLOWS if name in environment.versions), None)
    versions = environment.versions | ({"tensorflow": tensorflow} if tensorflow else {})
    pairs = tomllib.loads((FACTS / "pairs.toml").read_text(encoding="utf-8"))["pair"]
    broken = [
        pair
        for pair in pairs
        if all(name in versions and within(versions[name], each) for name, each in pair["packages"].items())
    ]
    # One command for all, as mending one alone can bring back another.
    pins = list(dict.fromkeys(pin for pair in broken for pin in pair["install"]))
    held = [f"{name}=={versions[name]}" for name in ("jax", "jaxlib") if name in versions]
    for pair in broken:
        evidence = [*(f"{name} {versions[name]} is installed" for name in pair["packages"]), pair["why"]]
        yield known(pair["id"], evidence, environment.pip("install", [*pins, *held]))
    declared = any("keras" in environment.requirements(name) for name in _TENSORFLOWS)
    lockstep = tensorflow and "keras" in versions and not declared and within(tensorflow, ">=2.5,<2.16")
    if tensorflow and lockstep and _release(versions["keras"]) != _release(tensorflow):
        command = environment.pip(
            "install",
            [f"keras=={_release(tensorflow)}.*"] if within(tensorflow, ">=2.6") else ["--upgrade", "tensorflow"],
        )
        yield known("keras-tensorflow-mismatch", _spelt(environment, *_TENSORFLOWS, "keras"), command)
    if "torch-xla" in versions and _release(versions["torch-xla"]) != _release(versions.get("torch", "")):
        command = environment.pip("install", [f"torch=={_release(versions['torch-xla'])}.*"])
        yield known("torch-xla-torch-mismatch", _spelt(environment, "torch", "torch-xla"), command)


def _shadows(environment: Environment) -> Iterator[Fault]:
    for module, origin in environment.origins.items():
        copies = environment.copies.get({**JAX_LIBRARIES, **OTHER_FRAMEWORKS}.get(module, module), [])
        path = Path(origin).absolute()
        own = path.parent if path.name == "__init__.py" else path
        if copies and own.parent.resolve() == Path.cwd() and str(Path.cwd()) != copies[0]["folder"]:
            evidence = [f"import {module} finds {path}", f"{copies[0]['version']} is in {copies[0]['folder']}"]
            command = shlex.join(["mv", str(own), str(own.with_name(f"my_{own.name}"))])
            title = f"A file here hides {module}"
            cause = "Python looks in the script's folder before its packages."
            yield Fault("shadowed", "error", title, cause, "Rename it.", evidence, command)
    for name in ("jax", "jaxlib", *_LIBTPUS, *PLUGINS):
        copies = environment.copies.get(name, [])
        if len({each["version"] for each in copies}) > 1:
            evidence = [f"{each['version']} is in {each['folder']}" for each in copies]
            cause = "The first hides the others, and another user, sudo or a service may get another one."
            fix = "Uninstall until one is left, or use a virtual environment of its own."
            yield Fault(
                "shadowed",
                "warning",
                f"{name} is installed more than once",
                cause,
                fix,
                evidence,
                environment.pip("uninstall", [name]),
            )


def check_versions(environment: Environment) -> list[Fault]:
    return [*_jax_set(environment), *_undeclared(environment), *_declared(environment)]


def check_packages(environment: Environment) -> list[Fault]:
    return [*_shadows(environment), *check_versions(environment)]
