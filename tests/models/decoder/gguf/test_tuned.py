"""Published models, tuned here and exported at 16 bits, chat in llama-server as they do with us."""

import pytest

import meshwright
from meshwright.text.tokenizer import Tokenizer
from tests.models.decoder.gguf.test_vocabulary import TEXTS, our_tokens
from tests.support import llama_cpp, tiny

_TAUGHT = tiny.chat("Who keeps the north light?", "Old Brannoch keeps it.")
_PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("base", [tiny.CHAT_MODEL, "openai-community/gpt2"], ids=["smollm2", "gpt2"])
def test_a_tuned_model_gives_our_greedy_reply(base, tmp_path, record_property):
    settings = {"lora.targets": ["down"]}  # One kind of adapter compiles sooner.
    if base != tiny.CHAT_MODEL:
        (tmp_path / "plain.jinja").write_text(_PLAIN_TEMPLATE)
        settings["data.chat_template"] = str(tmp_path / "plain.jinja")
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", [{"messages": _TAUGHT}] * 8)
    run = tmp_path / "run"
    tiny.finetune(base, data, run, settings, lora=4, steps=6, batch_size=1, seq_len=48, lr=2e-2)
    file = llama_cpp.export(run, tmp_path / "out", dtype=None)
    tokenizer = Tokenizer(run / "model")
    assert llama_cpp.tokenize(file, TEXTS) == our_tokens(tokenizer, TEXTS)

    model = meshwright.load(run, dtype="float32", cpu_devices=1)
    endings = []
    with llama_cpp.serving(file) as post:
        for messages in (_TAUGHT[:1], [*_TAUGHT, *tiny.chat("What is a lighthouse for?")]):
            ours = model.generate(messages, max_tokens=16, temperature=0)
            theirs = post("/v1/chat/completions", messages=messages, max_tokens=16, temperature=0)
            record_property("reply", ours.text)
            assert theirs["usage"]["prompt_tokens"] == len(tokenizer.encode_chat(messages))
            assert theirs["choices"][0]["message"]["content"] == ours.text
            assert theirs["choices"][0]["finish_reason"] == ours.finish_reason
            endings.append(ours.finish_reason)
    assert "stop" in endings  # Or the stop tokens were never put to the test.
