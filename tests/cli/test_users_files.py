"""A user's files, put in every folder that a command writes to, are all there afterwards."""

import random
from pathlib import Path

import pytest

from tests.support import captions, clips, images, tiny
from tests.support.folders import contents, write_files

# Each looks like something that Meshwright writes or tidies away.
NAMES = [
    *("notes.txt", ".hidden", "mine.safetensors", "model-final.safetensors", "results.json", "metrics.jsonl.bak"),
    *(
        "a.partial-1.txt",
        ".config.json.partial-0123abcd",
        ".out.partial-0123abcd/files/a",
        "events.out.tfevents.1.mine",
    ),
    *(
        "7/notes.txt",
        "1/notes.txt",
        "4.tmp",
        "best/d/a",
        "2.damaged-mine/a",
        "0.npz",
        "step_9/a",
        "a.png",
        "x_9.tfrecords",
    ),
]
TUNE = "finetune MODEL STORY --out run --batch-size 4 --seq-len 32 --cpu-devices 1 --checkpoint-every 1"
TUNE += " --set samples.max_tokens=0 --set data.validation_fraction=0"


def litter(seed):
    """Puts a few files in each folder that there is, and gives them by path."""
    chance, mine = random.Random(seed), {}
    for folder in sorted({Path(), *(each for each in Path().rglob("*") if each.is_dir())}):
        for name in chance.sample(NAMES, 3):
            if not (folder / name).exists():
                mine[str(folder / name)] = chance.randbytes(8)
    write_files(Path(), mine)
    return mine


def check_all_stay(command, lines, seed):
    mine = {}
    for number, line in enumerate(lines):
        status, _, errors = command(line)
        assert status == 0, errors
        assert mine.items() - contents(Path()).items() == set()
        mine |= litter(f"{seed} {number}") if number < 2 else {}
    assert len(mine) > 10


@pytest.mark.parametrize("seed", range(3))
def test_a_run(command, seed):
    lines = [f"{TUNE} --steps 4", f"{TUNE} --steps 4", f"{TUNE} --steps 4 --overwrite", "generate run a --max-tokens 1"]
    check_all_stay(command, lines, seed)
    assert tiny.metrics(Path("run"), "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("formats", [("hf", "hf", "hf"), ("mtj", "hf", "mtj")])
def test_an_export(command, tmp_path_factory, formats, seed):
    gptj = {"model_type": "gptj", "n_embd": 32, "n_head": 4, "n_layer": 1, "n_positions": 64, "rotary_dim": 4}
    model = tiny.save_model(tmp_path_factory.mktemp("gptj"), gptj)
    check_all_stay(command, [f"export {model} out/a --format {each} --overwrite" for each in formats], seed)


def test_an_adapter(command):
    export = "export run out --format peft --overwrite"
    assert command(f"{TUNE} --steps 1 --lora 2")[0] == 0
    check_all_stay(command, [export, export, "export run out --overwrite"], 0)


@pytest.mark.parametrize("seed", range(3))
def test_token_files(command, seed):
    line = "tokenize STORY x --output-dir out/tokens --tokenizer MODEL --seq-len 79"
    check_all_stay(command, [line, f"{line} --seed 1", f"{line} --seed 2"], seed)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["classify", "contrastive", "diffusion"])
def test_the_other_recipes_runs_and_results(command, tmp_path_factory, recipe):
    data = tmp_path_factory.mktemp("data")
    if recipe == "contrastive":
        for name in clips.COLOURS:
            clips.coloured(data / f"{name}.mp4", name)
        config, use = clips.config(data), f"predict run {data} --out out/a.npz --overwrite"
    elif recipe == "classify":
        images.class_folders(data, 4)
        config, use = images.config(data), f"predict run {data}"
    else:
        config = captions.config(captions.walls(data / "walls", 4), captions.save_t5(data / "t5"))
        config, use = config | {"samples": {"prompts": [], "steps": 1}}, "generate run wall --out out --seed 0"
    file = tiny.write_jsonl(tmp_path_factory.mktemp("config") / "a.json", [config | {"steps": 1}])
    train = f"train {file} --out run --overwrite --cpu-devices 1"
    use += " --cpu-devices 1"
    check_all_stay(command, [train, use, train, use], 0)


def test_a_link_in_a_run_is_not_followed_to_delete(command):
    assert command(f"{TUNE} --steps 2")[0] == 0
    Path("run/checkpoints/1").rename("kept")
    Path("run/checkpoints/1").symlink_to(Path("kept").resolve())
    before = contents(Path("kept"))
    assert command(f"{TUNE} --steps 2 --overwrite")[0] == 0
    assert contents(Path("kept")) == before
