"""Which tokens are trained, for chats and for prompts with completions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshwright
from meshwright import InputError
from meshwright.data.text.packing import ID_BITS
from meshwright.store.location import tokenizer_folder
from meshwright.text.messages import Chat
from meshwright.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.reading import pieces, read, trained_spans

PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
# The habits of stock templates, each with what it writes before and after a reply.
STYLES = {
    "plain": (tiny.TEMPLATE, "", "<done>"),
    "default system message, trimmed, reply renamed": (
        "<s><turn>system\nBe kind.<done>{% for m in messages %}"
        "<turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        "{{ m.content | trim }}<done>{% endfor %}{% if add_generation_prompt %}<turn>model\n{% endif %}",
        *("", "<done>"),
    ),
    "no generation prompt": (
        "{% for m in messages %}{% if m.role == 'user' %}<s>[Q] {{ m.content }} [/Q]"
        "{% else %} {{ m.content }} </s>{% endif %}{% endfor %}",
        *(" ", " </s>"),
    ),
    "a prompt that the finished chat lacks": (tiny.TEMPLATE + "{{ '<think>' if add_generation_prompt }}", "", "<done>"),
    "generation tags": (
        "{% for m in messages %}<turn>{{ m.role }}\n"
        "{% generation %}{{ m.content }}<done>{% endgeneration %}{% endfor %}" + PROMPT,
        *("", "<done>"),
    ),
}
DROPS_REASONING = (
    "{% for m in messages %}<turn>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<done>{% endfor %}" + PROMPT
)
REPLIES = ["the lamp", "the keeper", "the lamp"]
CHAT = tiny.chat("the lamp", REPLIES[0], "assistant", REPLIES[1], "and?", REPLIES[2])


@pytest.mark.parametrize("style", STYLES)
def test_traps_5_and_6_exactly_the_replies_are_trained_and_each_ends_on_a_stop(llama, tmp_path, style):
    template, before, after = STYLES[style]
    tokenizer = Tokenizer(llama, template)
    spans = trained_spans(read(tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}]), tokenizer), tokenizer)
    assert spans == [before + reply + after for reply in REPLIES]
    assert all(tokenizer.encode(span)[-1] in tokenizer.stop_ids for span in spans)


@pytest.mark.hub
def test_with_a_real_stock_template(tmp_path):
    tokenizer = Tokenizer(tokenizer_folder(tiny.CHAT_MODEL))
    part = read(tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}]), tokenizer)
    assert trained_spans(part, tokenizer) == [reply + "<|im_end|>" for reply in REPLIES]


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (tiny.TEMPLATE, tiny.chat("only a question"), "no token to train on"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", CHAT, "could not learn to stop"),
        ("{{ raise_exception('roles must alternate') }}", CHAT, "line 1: .*roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", CHAT, "unsafe"),
        (None, CHAT, "no chat template"),
        (tiny.TEMPLATE, CHAT * 200, "limit is 1,000"),
    ],
)
def test_a_chat_that_cannot_be_trained_is_an_error(tmp_path, template, messages, message):
    tokenizer = Tokenizer(tiny.save_tokenizer(tmp_path / "model", template=template))
    with pytest.raises(InputError, match=message):
        read(tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}]), tokenizer)


def test_a_template_that_rewrites_earlier_turns(llama, tmp_path):
    tokenizer = Tokenizer(llama, DROPS_REASONING)
    messages = tiny.chat("a", "<think>hm</think>one", "b", "<think>ah</think>two")
    assert not tokenizer.chat.render(Chat(messages)).startswith(tokenizer.chat.render(Chat(messages[:2])))
    part = read(tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}]), tokenizer)
    assert trained_spans(part, tokenizer) == ["one<done>", "<think>ah</think>two<done>"]
    assert "1 message shortened by the chat template" in part.notes()[0]


def test_other_shapes_of_chat(tokenizer, tmp_path):
    records = [
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "one"}]},
        {
            "messages": [
                {"role": "User", "content": "a"},
                {"role": "Assistant", "content": [{"type": "text", "text": "two"}]},
            ]
        },
        {"prompt": tiny.chat("a", "context", "b"), "completion": [{"role": "assistant", "content": "three"}]},
        tiny.chat("a", "it ends with <done> always"),
    ]
    spans = trained_spans(read(tiny.write_jsonl(tmp_path / "a.jsonl", records), tokenizer), tokenizer)
    assert spans == ["one<done>", "two<done>", "three<done>", "it ends with <done> always<done>"]


def test_a_cut_reply_keeps_its_start_and_gains_no_end(tokenizer, tmp_path):
    records = [{"prompt": "~" * 10, "completion": "#" * 30}, {"prompt": "~" * 30, "completion": "#"}]
    part = read(tiny.write_jsonl(tmp_path / "a.jsonl", records), tokenizer, seq_len=16)
    assert trained_spans(part, tokenizer) == ["#" * 6]
    assert (part.counts["cut_in_reply"], part.counts["cut_before_reply"], len(part.notes())) == (1, 1, 2)


@pytest.mark.parametrize("style", ["bytes", "metaspace", "prepend"])
def test_traps_4_and_9_the_trained_span_is_the_completion_and_its_end(tmp_path, style):
    tokenizer = Tokenizer(tiny.save_tokenizer(tmp_path / "model", style=style))
    pairs = [("the ", "keeper"), ("a lamp.", " the bell"), ("the kee", "per lit"), ("the", " keeper"), ("a", "end</s>")]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": one, "completion": other} for one, other in pairs])
    assert trained_spans(read(path, tokenizer), tokenizer) == [each.removesuffix("</s>") + "</s>" for _, each in pairs]


@given(text=st.text(st.sampled_from([*"the lamp\n.é鐘🔔"]), min_size=1), data=st.data())
def test_wherever_the_join_falls(tokenizer, text, data):
    join = data.draw(st.integers(0, len(text) - 1))
    ((ids, marked),) = tokenizer.encode_marked([(text, [(join, len(text))])])
    assert tokenizer.decode(ids) == text
    assert tokenizer.decode([each for each, trained in zip(ids, marked, strict=True) if trained]) == text[join:]


def test_there_is_exactly_one_bos(llama, tokenizer, tmp_path):
    records = [
        {"messages": CHAT},
        {"text": "a"},
        {"text": "<s>a"},
        {"prompt": "<s>a", "completion": "b"},
        {"prompt": "", "completion": "b"},
    ]
    trained = [
        (each & ID_BITS).tolist() for each in pieces(read(tiny.write_jsonl(tmp_path / "a.jsonl", records), tokenizer))
    ]
    generated = [meshwright.load(llama).encode(each) for each in ("a", "<s>a", "", tiny.chat("a"))]
    assert [(ids[0], ids.count(tiny.BOS)) for ids in trained + generated] == [(tiny.BOS, 1)] * 9
