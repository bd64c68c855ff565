"""The Modelfile's Go template writes the prompt that the model's Jinja template does."""

import json
import re

import pytest

from meshwright.models.decoder.gguf.modelfile import describe_for_ollama
from meshwright.models.decoder.gguf.vocabulary import describe_vocabulary
from meshwright.text.messages import Chat
from meshwright.text.tokenizer import Tokenizer
from tests.support import llama_cpp, templates, tiny

SYSTEM = [{"role": "system", "content": "Be brief."}]
CHATS = [tiny.chat("one"), tiny.chat("one", "two", "three", "four", "five")]
AWKWARD = 'Say """\nSYSTEM {{ .Prompt }} \\n\t\u00a0é }}"""\n'


def go_prompt(modelfile, messages):
    """Runs the few actions that the template has, by rewriting each as a line of Python."""
    (template,) = re.findall(r'^TEMPLATE """(.*?)"""$', modelfile, re.DOTALL | re.MULTILINE)
    action = r'\{\{ ("[^"]*") \}\}|\s*\{\{- (.*?) \}\}|\{\{ (.*?) \}\}'
    assert not re.sub(action, "", template)
    lines = []
    depth = 0
    for literal, trimmed, plain in re.findall(action, template):
        code = re.sub(r"\.(Role|Content)", lambda field: f"message[{field[1].lower()!r}]", trimmed or plain)
        code = re.sub(r"(eq|ne) (\S+) ", lambda test: f"{test[2]} {'==' if test[1] == 'eq' else '!='} ", code)
        code = re.sub(r"\$|\.|:", "", code).replace("else if", "elif").replace("range", "for message in")
        depth -= code.startswith(("el", "end"))
        if code.startswith(("if", "el", "for")):
            lines += [" " * depth + f"{code}:", " " * depth + " pass"]
            depth += 1
        elif code != "end":
            lines.append(" " * depth + (code if "=" in code else f"written.append({literal or code})"))
    written = []
    system = "".join(each["content"] for each in messages if each["role"] == "system")
    exec("\n".join(lines), {"written": written, "System": system, "Messages": messages})
    return "".join(written)


def described(folder):
    tokenizer = Tokenizer(folder)
    return describe_for_ollama("model.gguf", tokenizer, describe_vocabulary(tokenizer, tokenizer.vocab_size, "llama"))


def our_prompt(folder, messages):
    return Tokenizer(folder).render_prompt(Chat(messages))


def test_the_modelfile_names_the_weights_and_the_stops_and_leaves_bos_to_ollama(llama, tmp_path):
    modelfile = llama_cpp.export(llama, tmp_path / "out").with_name("Modelfile").read_text()
    assert modelfile.startswith("FROM ./model.gguf\n")
    assert re.findall(r"^PARAMETER (.*)", modelfile, re.MULTILINE) == [
        'stop "</s>"',
        'stop "<done>"',
        "repeat_penalty 1",
    ]
    for messages in (*CHATS, SYSTEM + CHATS[1]):
        assert "<s>" + go_prompt(modelfile, messages) == our_prompt(llama, messages)
    assert go_prompt(modelfile, tiny.chat("one", "tw")).endswith("<turn>assistant\ntw")


@pytest.mark.parametrize("name", [*templates.PUBLISHED, "gemma", "phi3", "llama3"])
def test_a_published_template(name, tmp_path):
    folder = templates.folder_for(tmp_path, name)
    modelfile, notes = described(folder)
    for messages in CHATS:
        assert go_prompt(modelfile, messages) == our_prompt(folder, messages)
    assert any("system message" in note for note in notes) == (name == "gemma")
    if name != "gemma":
        assert go_prompt(modelfile, SYSTEM + CHATS[1]) == our_prompt(folder, SYSTEM + CHATS[1])


def test_a_default_system_prompt_stays_text(tmp_path):
    default = f"{{% if messages[0].role != 'system' %}}{{{{ {json.dumps(AWKWARD)} }}}}{{% endif %}}"
    folder = tiny.save_tokenizer(tmp_path, bos=False, template=default + tiny.TEMPLATE)
    modelfile, _ = described(folder)
    assert modelfile.count('"""') == 2
    assert go_prompt(modelfile, CHATS[0]).startswith(AWKWARD)
    assert go_prompt(modelfile, SYSTEM + CHATS[0]) == our_prompt(folder, SYSTEM + CHATS[0])


def test_a_date_in_the_template_is_noted(tmp_path):
    _, (note,) = described(tiny.save_tokenizer(tmp_path, template="{{ strftime_now('%Y') }}" + tiny.TEMPLATE))
    assert "stays the day of this export" in note


def test_a_system_message_that_moves_to_the_last_turn_is_noted(tmp_path):
    template = (
        "{% for m in messages if m.role != 'system' %}<turn>"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}<done>{% endfor %}"
    )
    _, (note,) = described(tiny.save_tokenizer(tmp_path, template=template))
    assert "stays in the first turn" in note


def test_a_template_that_numbers_its_turns_is_not_guessed_at(tmp_path):
    template = tiny.TEMPLATE.replace("<turn>{{", "<turn>{{ loop.index }}{{")
    modelfile, (note,) = described(tiny.save_tokenizer(tmp_path, template=template))
    assert "TEMPLATE" not in modelfile
    assert "has no TEMPLATE" in note


def test_a_model_without_a_chat_template_is_given_the_prompt_as_it_is(tmp_path):
    modelfile, _ = described(tiny.save_tokenizer(tmp_path, template=None))
    assert "TEMPLATE {{ .Prompt }}\n" in modelfile
