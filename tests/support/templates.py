"""Published chat templates, from TRL's copies, each with a small tokenizer that has the model's marks as tokens."""

import functools
import json
import os
import re
from pathlib import Path

import pytest
import tokenizers

from tests.support import tiny

# For each: whether it writes calls itself, and whether it writes reasoning.
PUBLISHED = {
    "qwen2_5": (True, False),
    "qwen3": (True, True),
    "qwen3_thinking_2507": (True, True),
    "qwen3_coder": (True, False),
    "qwen3_5_think": (True, True),
    "qwen3_5_nothink": (True, True),
    "glm4moe": (True, True),
    "glm4_7": (True, True),
    "gemma4": (True, True),
    "gemma4_v10": (True, True),
    "gptoss": (True, True),
    "llama3_1": (True, False),
    "llama3_2": (True, False),
    "mistral_medium_3_5": (True, True),
    "deepseekv3_v2": (True, False),
    "deepseekv3_v5": (True, False),
    "lfm2_v2": (True, False),
    "lfm2_2_5_v2": (True, True),
    "lfm2_2_5_v4": (True, True),
    "olmo3_instruct": (True, False),
    **dict.fromkeys(["smollm2", "gemma3", "phi4", "phi4_mini", "mistral", "lfm2", "olmo3_think"], (False, False)),
}
_MARKS = r"<\|[\w/\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_key|arg_value|\w+_of_turn)>"


def source(name):
    path = Path(os.environ.get("MESHWRIGHT_TEST_TRL", "absent"), "trl/chat_templates", f"{name}.jinja")
    if not path.exists():
        pytest.skip("needs MESHWRIGHT_TEST_TRL")
    return path.read_text()


@functools.cache
def folder_for(root, name, marks_are_tokens=True):
    """Without `marks_are_tokens`, the model spells its marks out, as one that was tuned to call tools does."""
    template = source(name)
    folder = tiny.save_tokenizer(root / f"{name}-{marks_are_tokens}", bos=False, template=template)
    if marks_are_tokens:
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        marks = sorted({*re.findall(_MARKS, template), "<|constrain|>"})
        backend.add_tokens([tokenizers.AddedToken(each, special=each.startswith("<|")) for each in marks])
        backend.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({}))
    return folder
