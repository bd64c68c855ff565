import pytest

from meshwright import InputError
from meshwright.config.load import flattened, load_config, preset_names
from meshwright.config.overrides import parse_overrides
from meshwright.models.decoder.hub_config import read_config
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import named

BASE = {"model": {"path": "m"}, "data": {"path": "d"}}
FILES = {
    "a.toml": '[model]\npath = "m"\n[data]\npath = "d"\n[optimizer]\nlr = 1e-4\nname = "AdamW"',
    "a.YAML": "\ufeffmodel: {path: m}\r\ndata:\r\n  path: [d]\r\noptimizer:\r\n  lr: 1e-4\r\n",
    "a.json": '{"model": {"path": "m"}, "data": {"path": "d"}, "optimizer": {"lr": 0.0001}}',
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_equals_the_overrides(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert load_config(tmp_path / name, {}) == load_config(BASE, parse_overrides(["optimizer.lr = 1e-4"]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["optimiser.lr=1"], "Did you mean 'optimizer'"),
        (["lr=1"], "Did you mean 'optimizer.lr'"),
        (["steps=0"], "steps should be greater than 0"),
        (["steps=true"], "steps should be a number"),
        (["optimizer.lr=NaN"], "finite"),
        (["steps=1", "epochs=1"], "keep one"),
        (["data.weights=1,2"], "1 paths but 2 weights"),
        (["lora=8"], "lora.rank"),
        (["steps"], "key=value"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        load_config(BASE, parse_overrides(settings))


def test_yaml_cannot_run_code_or_grow_without_end(tmp_path):
    for text, message in (("a: !!python/name:os.getcwd", "cannot be read"), ("a: &a [*a, *a]", "more than 100,000")):
        (tmp_path / "a.yaml").write_text(text)
        with pytest.raises(InputError, match=message):
            load_config(tmp_path / "a.yaml", {})


def test_presets_have_their_sizes():
    def millions(name):
        architecture = {"vocab_size": 50257} | load_config(name, {"data.path": "d"}).model.architecture
        return sum(each.size for each in named(Decoder.blueprint(read_config(architecture, name))).values()) // 10**6

    others = ("coatnet", "vatt", "imagen")
    assert {name: millions(name) for name in preset_names() if not name.startswith(others)} == {
        "decoder-tiny": 7,
        "gpt2-124m": 124,
        "gptj-6b": 6051,
        "llama-1b": 1076,
    }


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("samples.prompts=[INST] Hi, you [/INST]", ["[INST] Hi, you [/INST]"]),
        ("samples.prompts=Hi, you", ["Hi, you"]),
        ('samples.prompts=["Hi, you", "[INST]"]', ["Hi, you", "[INST]"]),
        ("samples.prompts=['Hi, you', 'ho']", ["Hi, you", "ho"]),
        ('samples.prompts={"ask": 1}', ['{"ask": 1}']),
        ("samples.prompts=[]", []),
        ("data.path=2024", ["2024"]),
        ("data.path=1.50", ["1.50"]),
        ("data.path=true", ["true"]),
        ("data.path=[2024, 1e3]", ["2024", "1e3"]),
        ("data.path=[a.txt, b.txt]", ["a.txt", "b.txt"]),
        ("data.path=[shard[0-3].txt, b.txt]", ["shard[0-3].txt", "b.txt"]),
        ("data.system=[Be brief, and kind]", "[Be brief, and kind]"),
        ("data.system=a=b", "a=b"),
        ("wandb_name=007", "007"),
        ("wandb_name=null", None),
    ],
)
def test_a_setting_that_takes_text_gets_it_as_it_was_typed(setting, expected):
    key = setting.partition("=")[0]
    assert flattened(load_config(BASE, parse_overrides([setting])).model_dump())[key] == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "optimizer:\n  lr: 0.1\nsteps: 1\noptimizer:\n  beta1: 0.5\n"),
        ("b.yaml", "data:\n  columns: {optimizer: a, optimizer: b}\n"),
        ("a.json", '{"optimizer": {"lr": 0.1}, "optimizer": {"beta1": 0.5}}'),
        ("a.toml", "[optimizer]\nlr = 0.1\n[optimizer]\nbeta1 = 0.5\n"),
    ],
)
def test_a_repeated_key_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"optimizer.*(more than once|second time|twice)"):
        load_config(tmp_path / name, {})


def test_a_yaml_merge_may_set_a_key_again(tmp_path):
    (tmp_path / "a.yaml").write_text("model: {path: m}\ndata: {<<: {path: d, seq_len: 8}, seq_len: 16}")
    assert load_config(tmp_path / "a.yaml", {}).data.seq_len == 16
