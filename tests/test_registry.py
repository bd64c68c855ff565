"""What every family and task in the registry must do. A new one fails here until it has a small example."""

import ast
import collections
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import meshwright
from meshwright import InputError, api, registry
from meshwright.compat.mtj.task import MtjTask
from meshwright.config.load import load_config
from meshwright.nn.weights import named
from meshwright.store.location import Location
from meshwright.store.weight_source import one_device_mesh
from meshwright.training.planner import Planner
from tests.support import captions, clips, images, mtj, tiny
from tests.support.setups import abstract_task, prepared
from tests.support.steps import cpus

SOURCE = Path(meshwright.__file__).parent


def decoder_example(fixture, folder):
    model = {"architecture": tiny.LLAMA, "tokenizer": str(fixture("llama"))}
    return {"model": model, "data": {"path": str(fixture("story")), "seq_len": 32}, "samples": {"max_tokens": 0}}


def mtj_example(fixture, folder):
    mtj.write_index(folder, np.random.default_rng(0).integers(96, size=(16, 49)))
    return mtj.CONFIG | {"train_set": str(folder / "data/train.index"), "total_steps": 2}


def pretrained_example(fixture, name, data):
    return {
        "recipe": "classify",
        "model": {"path": str(fixture("vit_folder")(name))},
        "data": {"path": str(fixture(data))},
    }


EXAMPLES = {
    "DecoderModel": decoder_example,
    "MtjModel": mtj_example,
    "CoAtNetModel": lambda fixture, folder: images.config(fixture("colours")),
    "VitModel": lambda fixture, folder: pretrained_example(fixture, "dinov2", "colours"),
    "DualEncoderModel": lambda fixture, folder: pretrained_example(fixture, "clip", "painted") | {"recipe": "pairs"},
    "VattModel": lambda fixture, folder: clips.config(fixture("walls")),
    "ImagenModel": lambda fixture, folder: captions.config(fixture("painted"), fixture("t5"), 1),
}


@pytest.fixture(scope="module", params=registry.FAMILIES, ids=lambda family: family.__name__)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def config(family, request, tmp_path_factory):
    values = EXAMPLES[family.__name__](request.getfixturevalue, tmp_path_factory.mktemp("example"))
    return load_config(values, {"steps": 2, "batch_size": 4})


@pytest.fixture(scope="module")
def setup(config):
    return prepared(config)


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    return api.run_config(config, tmp_path_factory.mktemp("contract") / "run", False, None, 1).run


def test_every_task_trains_a_family_of_the_registry():
    for task in (*registry.TASKS.values(), MtjTask):
        assert any(issubclass(family, task.family) for family in registry.FAMILIES)
    assert {family.recipe for family in registry.FAMILIES} == {task.family.recipe for task in registry.TASKS.values()}


def test_an_architectures_name_is_not_looked_up_on_the_hub(monkeypatch):
    monkeypatch.setattr("meshwright.store.location.find_model", lambda name: pytest.fail(f"Asked for {name}."))
    owners = {name: family for family in registry.FAMILIES for name in family.architectures}
    assert len(set(owners.values())) == 3
    for name, family in owners.items():
        assert registry.family_of(name) is family
        with pytest.raises(InputError, match=r"trained|weights"):
            registry.LOADER.open(family, name)


def test_an_unknown_method_names_those_that_fit(config):
    with pytest.raises(InputError, match="There is no method 'nothing' for a"):
        registry.task_for(config.model_copy(update={"method": "nothing"}))


def test_a_batch_has_the_blanks_form_and_depends_on_its_positions_alone(setup):
    setup.origin()
    batch = setup.batches.training(np.arange(4))
    blank = setup.task.blank(4)
    later = setup.batches.training(np.array([3]))
    assert batch.keys() == blank.keys()
    for name, values in batch.items():
        assert (values.shape, values.dtype) == (blank[name].shape, blank[name].dtype), name
        np.testing.assert_array_equal(later[name], values[3:])
    assert setup.task.count(blank) == 0 < setup.task.count(batch)
    assert setup.batches.describe(range(4)) and setup.preview(1)["step"] == 1


def test_every_weight_is_trained_frozen_or_a_buffer(setup):
    task = setup.task
    assert sorted([*task.trained, *task.frozen, *task.buffers]) == sorted(named(task.model.blueprint()))


def test_it_is_planned_without_data(config):
    task = abstract_task(config.model_copy(update={"data": config.data.model_copy(update={"path": ["unread"]})}))
    planner = Planner(task, cpus(8))
    assert task.flops_per_example > task.num_parameters > 0
    assert all(planner.estimate(planner.surest())[part] > 0 for part in ("weights", "gradients", "activations"))


@pytest.mark.slow
def test_its_run_is_a_model_of_the_family_and_of_no_other(family, setup, run):
    assert registry.LOADER.family_of(Location(run)) is family
    model = registry.LOADER.open(family, run)
    weights = named(model.blueprint())
    assert weights == named(setup.task.model.blueprint())
    assert model.origin()["model"] != setup.origin()["model"]
    first, last = (jax.device_get(each.load(weights, one_device_mesh(), np.float32)) for each in (setup.task, model))
    moved = [np.abs(last[name] - first[name]).max() for name in setup.task.trained]
    assert 0 < max(moved) < 0.1
    for other in registry.FAMILIES:
        if other.recipe != family.recipe:
            with pytest.raises(InputError, match=f"is {family.what}, not {other.what}"):
                registry.LOADER.open(other, run)


@pytest.mark.slow
def test_its_finished_run_is_left_as_it_is(config, run):
    before = (run / "metrics.jsonl").read_text()
    assert api.run_config(config, run, False, None, 1).steps == 2
    assert (run / "metrics.jsonl").read_text() == before


def test_only_the_registry_the_command_line_and_configs_name_mesh_transformer_jax():
    pattern = re.compile("mtj|mesh.transformer.jax", re.IGNORECASE)
    naming = {path.relative_to(SOURCE).parts[0] for path in SOURCE.rglob("*.py") if pattern.search(path.read_text())}
    assert naming == {"compat", "registry.py", "cli", "config"}


def test_no_two_classes_have_one_name():
    nodes = [node for path in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    names = collections.Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
