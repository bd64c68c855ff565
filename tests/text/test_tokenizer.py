import pytest

from meshwright.store.location import tokenizer_folder
from meshwright.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.references import require

FIXED = {
    "openai-community/gpt2": {
        "Hello world": [15496, 995],
        "1234567": [10163, 2231, 3134],
        "a   b\n\n": [64, 220, 220, 275, 628],
        "日本": [33768, 98, 17312, 105],
        "a<|endoftext|>b": [64, 50256, 65],
    },
    "HuggingFaceTB/SmolLM2-135M": {"2026": [34, 32, 34, 38], "<|im_start|>a<|im_end|>": [1, 81, 2]},
}


@pytest.mark.hub
@pytest.mark.parametrize("name", FIXED)
def test_fixed_ids(name):
    tokenizer = Tokenizer(tokenizer_folder(name))
    assert {text: tokenizer.encode(text) for text in FIXED[name]} == FIXED[name]


@pytest.mark.hub
@pytest.mark.parametrize("name", [*FIXED, "EleutherAI/pythia-70m"])
def test_ids_are_also_those_of_transformers(name):
    theirs, ours = require("transformers").AutoTokenizer.from_pretrained(name), Tokenizer(tokenizer_folder(name))
    texts = [text for each in FIXED.values() for text in each]
    assert [ours.encode(text) for text in texts] == theirs(texts)["input_ids"]


def test_folders_of_versions_4_and_5_agree(tmp_path):
    new = Tokenizer(tiny.save_tokenizer(tmp_path / "5"))
    folder = tiny.save_tokenizer(tmp_path / "4", bos=False, template=None)
    saved_by_4 = {
        "add_bos_token": True,
        "chat_template": tiny.TEMPLATE,
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
    }
    tiny.edit_json(folder / "tokenizer_config.json", **saved_by_4)
    old = Tokenizer(folder)
    assert old.encode_chat(tiny.chat("a")) == new.encode_chat(tiny.chat("a"))
    assert old.encode("a") == new.encode("a")
    assert old.encode("a")[0] == old.encode_chat(tiny.chat("a"))[0] == tiny.BOS
