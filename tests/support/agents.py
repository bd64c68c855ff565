"""A small model whose script is to reason, to call a tool, and to report its results."""

import json
import re

from meshwright.text.tokenizer import CHATML
from tests.support import tiny

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Gives the weather in a city, in degrees.",
        "parameters": _PARAMETERS | {"additionalProperties": False},
        "strict": True,
    },
}
_TEMPLATE = CHATML.read_text().replace("<|im_start|>", "<turn>").replace("<|im_end|>", "<done>")
_SWITCH = "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"


def save_forecaster(folder):
    return tiny.save_model(
        folder, tiny.LLAMA | {"max_position_embeddings": 1024}, template=_TEMPLATE.rstrip() + _SWITCH
    )


def _call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def forecast(prompt):
    question = prompt.rpartition("<turn>user\n")[2]
    if results := re.findall(r"<turn>tool\n(.*?)<done>", question):
        return '{"warm": true}' if "JSON that fits" in prompt else f"Degrees: {', '.join(results)}."
    if "JSON" in question:
        return _call("Verdict", {"warm": True}) if '"Verdict"' in prompt else '{"warm": true}'
    thought = "" if prompt.endswith("</think>") else "<think>\nI must ask.\n</think>\n\n"
    if "<tools>" not in prompt:
        return f"{thought}I cannot tell."
    return thought + "\n".join(_call("weather", {"city": city}) for city in re.findall("Oslo|Rome", question))
