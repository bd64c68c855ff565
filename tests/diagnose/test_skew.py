"""Which package `explain` takes for too old or too new, and the pins that it gives."""

import importlib
import importlib.metadata
import pkgutil
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

from meshwright.diagnose.checkup import Environment
from meshwright.diagnose.explain import explain_text
from meshwright.diagnose.pins import matching_pins
from meshwright.diagnose.releases import LIBRARIES, dated_names, jax_for_python, numbers, releases
from tests.support.logs import inside, traceback


def first(log, python="3.11", **versions):
    installed = {name.replace("_", "-"): version for name, version in versions.items()}
    return explain_text(log, Environment.of_versions(installed, python) if versions else None).findings[0]


def lacks(module, name):
    return f"AttributeError: module '{module}' has no attribute '{name}'"


@pytest.mark.parametrize(
    ("error", "title", "pin"),
    [
        (lacks("flax.linen.initializers", "zeros_init"), "This flax is too old", "flax>=0.6.4"),
        ("ImportError: cannot import name 'optim' from 'flax'", "This flax is too new", "flax<=0.5.3"),
        (lacks("flax.nnx", "List"), "This flax is too old", "flax>=0.12.0"),  # An early NNX had one too.
        (lacks("chex", "warn_deprecated_function"), "This chex is too old", "chex>=0.1.86"),
        ("TypeError: Missing required argument `wrt`.", "nnx.Optimizer is called as", "flax<=0.10.7"),
        (lacks("optax", "tree_utils"), "This optax is too old", "optax>=0.1.8"),
        (lacks("orbax.checkpoint", "args"), "This orbax-checkpoint is too old", "orbax-checkpoint>=0.4.1"),
        (lacks("numpy", "float"), "This NumPy is too new", "numpy<1.24"),
        ("TypeError: clip() got an unexpected keyword argument 'a_min'", "This JAX is too new", "jax<=0.9.2"),
        ("TypeError: jit() got an unexpected keyword argument 'donate_argnames'", "This JAX is too old", "jax>=0.4.14"),
    ],
)
def test_a_name_tells_the_direction(error, title, pin):
    finding = first(traceback(error))
    assert finding.title.startswith(title) and pin in shlex.split(finding.command), finding


@pytest.mark.parametrize(
    ("jax", "cause", "confidence"),
    [
        ("0.2.12", "jax-too-old", "confident"),
        ("0.4.30", "removed-jax-api", "confident"),
        ("0.4.20", "name-not-loaded", "likely"),
    ],
)
def test_a_name_that_came_and_went_is_judged_by_the_version_in_the_log(jax, cause, confidence):
    log = f"Successfully installed jax-{jax} tqdm-4.66.1\n" + inside("chex", lacks("jax.random", "KeyArray"))
    assert (first(log).id, first(log).confidence) == (cause, confidence)


def test_without_a_version_it_claims_no_direction():
    finding = first(lacks("jax.random", "KeyArray"))
    assert (finding.confidence, "only JAX 0.2.21 to 0.4.23 had" in finding.cause) == ("likely", True)
    for spoken_of in ("flax 0.8.0 requires jax==0.4.20", "new in JAX 0.4.20", "use jax 0.4.25 or newer"):
        assert first(f"{spoken_of}\n{lacks('jax.random', 'KeyArray')}").cause == finding.cause


def test_a_pin_in_the_log_yields_to_what_was_installed():
    assert "JAX 0.6.2 is newer" in first(f"installed jax-0.6.2\ntry jax==0.4.20\n{lacks('jax', 'tree_map')}").cause


def test_a_submodule_that_was_not_imported_proves_no_old_release():
    finding = first(traceback(lacks("jax.experimental", "pallas")))
    assert (finding.confidence, "not imported" in finding.cause) == ("likely", True)
    assert first("ModuleNotFoundError: No module named 'flax.nnx'; 'flax' is not a package").id == "package-shadowed"


def test_no_pin_names_a_jax_that_cannot_be_installed():
    finding = first(traceback(lacks("jax.ops", "index_update")))
    assert (finding.command, "x.at[index].set(value)" in finding.fix, "<=" in finding.fix) == (None, True, False)


@pytest.mark.parametrize(("python", "error"), [("3.12", lacks("numpy", "float")), ("3.9", lacks("jax", "shard_map"))])
def test_no_pin_names_a_release_that_this_python_lacks(python, error):
    finding = first(traceback(error), python, tqdm="4.0.0")
    assert (finding.command, "Python" in finding.fix) == (None, True)


def test_a_log_from_before_the_repair_does_not_undo_it():
    finding = first(inside("flax", lacks("jax", "linear_util")), jax="0.6.2", jaxlib="0.6.2", flax="0.10.7")
    assert (finding.id, finding.command) == ("log-outdated", None)


def test_jax_that_is_not_installed_has_removed_nothing():
    finding = first(traceback("ModuleNotFoundError: No module named 'jax'"))
    assert (finding.id, finding.command) == ("package-missing", "pip install jax")


def test_a_module_that_is_there_is_not_blamed_for_its_later_removal():
    assert "had up to" not in first(inside("gadget", lacks("jax.lib.xla_bridge", "canonicalize_dtype"))).cause


def test_a_name_that_never_was_is_not_called_removed():
    assert first(traceback(lacks("jax.numpy", "zeroes"))).id == "name-unknown"


def test_the_older_of_two_packages_moves_forward_if_python_allows():
    old_flax = first(inside("flax", lacks("jax", "linear_util")), jax="0.4.30", jaxlib="0.4.30", flax="0.7.0")
    assert {"flax==0.8.5", "jax==0.4.30", "jaxlib==0.4.30"} <= set(shlex.split(old_flax.command))

    log = inside("flax", lacks("jax.sharding", "AbstractMesh"))
    installed = {"jax": "0.4.30", "jaxlib": "0.4.30", "jax_cuda12_plugin": "0.4.30", "flax": "0.10.6"}
    assert {"flax==0.10.6", "jax[cuda12]==0.6.0"} <= set(shlex.split(first(log, **installed).command))
    assert {"flax==0.8.5", "jax[cuda12]==0.4.30"} <= set(shlex.split(first(log, "3.9", **installed).command))


def test_a_plain_error_in_a_library_that_does_not_fit_this_jax():
    log = inside("haiku", "AttributeError: 'Gadget' object has no attribute 'level'")
    assert first(log, jax="0.6.2", jaxlib="0.6.2", dm_haiku="0.0.14").command is None
    finding = first(log, jax="0.6.2", jaxlib="0.6.2", dm_haiku="0.0.12")
    assert (finding.title, finding.confidence) == ("This dm-haiku is too old for this JAX", "likely")
    assert "dm-haiku==0.0.14" in finding.command


def test_only_a_known_package_is_named_in_a_command():
    assert first(traceback("ModuleNotFoundError: No module named 'haiku'")).command == "pip install dm-haiku"
    assert first(traceback("ModuleNotFoundError: No module named 'my_helpers'")).command is None


@pytest.mark.parametrize(
    "error",
    [lacks("jax", "tree_map"), lacks("jax", "shard_map"), "RuntimeError: TpuOdd_Call not available in this library."],
)
def test_mesh_transformer_jax_is_not_told_to_leave_its_jax(error):
    explanation = explain_text(traceback(error, "/home/me/mesh_transformer/layers.py"))
    (finding,) = explanation.findings
    assert "upgrade" not in finding.fix.lower().replace("do not upgrade", "")
    assert "jax==0.2.12" in finding.command and "meshwright train --config" in explanation.instead
    assert explain_text(traceback(error)).instead is None


@given(st.data(), st.sampled_from(["3.9", "3.10", "3.11", "3.12"]), st.sets(st.sampled_from(LIBRARIES), min_size=1))
def test_pins_fit_each_other_and_the_python(data, python, libraries):
    installed = {name: data.draw(st.sampled_from(list(releases(name)))) for name in ("jax", *sorted(libraries))}
    pins = [
        Requirement(each)
        for each in matching_pins(Environment.of_versions(installed, python), {})
        if each[0].islower() and "://" not in each
    ]
    after = installed | {each.name: next(iter(each.specifier)).version for each in pins}
    assert after["jax"] in jax_for_python(python)
    for release in (releases(name)[after[name]] for name in libraries):
        assert after["jax"] in release.jax and numbers(release.python) <= numbers(python)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("module", ["jax", "jax.numpy", "jax.random", "jax.core", "optax", "orbax.checkpoint", "numpy"])
def test_the_history_agrees_with_what_is_installed(module):
    imported = importlib.import_module(module)
    submodules = {each.name for each in pkgutil.iter_modules(getattr(imported, "__path__", []))}
    rows = [each for each in dated_names(module) if each.name.rpartition(".")[0] == module]
    version = importlib.metadata.version(rows[0].package)
    present = {each.name for each in rows if version in each.releases}
    names = {each.name.rpartition(".")[2]: each.name in present for each in rows}
    assert len(names) > 20
    assert names == {name: name in submodules or hasattr(imported, name) for name in names}
