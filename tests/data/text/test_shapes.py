"""Each kind of record is read as its authors meant, in every format."""

import json

import pytest

from meshwright import InputError
from meshwright.data.text.packing import ID_BITS
from meshwright.data.text.prompt_files import read_prompts
from meshwright.text.tokenizer import Tokenizer
from tests.support import tables, tiny
from tests.support.reading import notes, pieces, read, texts, trained_spans

ALPACA = [
    {"instruction": "Count them.", "input": "gull, gull", "output": "two"},
    {"instruction": "Name a light.", "input": "", "output": "lamp"},
]


def turns(*pairs):
    return "<s>" + "\n".join(f"<turn>{role}\n{content}<done>" for role, content in pairs)


@pytest.mark.parametrize("suffix", tables.FORMATS)
def test_alpaca_is_a_chat_for_a_chat_model_and_has_its_headings_for_another(
    tokenizer, base_tokenizer, tmp_path, suffix
):
    path = tables.save(tmp_path / f"a.{suffix}", ALPACA)
    part = read(path, tokenizer)
    assert texts(part, tokenizer) == [
        turns(("user", "Count them.\n\ngull, gull"), ("assistant", "two")),
        turns(("user", "Name a light."), ("assistant", "lamp")),
    ]
    assert trained_spans(part, tokenizer) == ["two<done>", "lamp<done>"]
    assert "instruction, input, output are read as a chat" in notes(part)

    expected = [
        "<s>### Instruction:\nCount them.\n\n### Input:\ngull, gull\n\n### Response:\ntwo</s>",
        "<s>### Instruction:\nName a light.\n\n### Response:\nlamp</s>",
    ]
    assert texts(read(path, base_tokenizer), tokenizer) == expected
    assert texts(read(path, tokenizer, chat=False), tokenizer) == expected
    assert trained_spans(read(path, base_tokenizer), tokenizer) == ["two</s>", "lamp</s>"]


@pytest.mark.parametrize(
    ("record", "asked"),
    [
        ({"Question": "why?", "Answer": "fog"}, "why?"),
        ({"question": "why?", "response": "fog"}, "why?"),
        ({"query": "why?", "answer": "fog"}, "why?"),
        ({"problem": "why?", "solution": "fog"}, "why?"),
        ({"input": "why?", "output": "fog"}, "why?"),
        ({"instruction": "why?", "context": "a bell", "response": "fog"}, "why?\n\na bell"),  # Dolly.
        ({"question": "why?", "context": "a bell", "answer": "fog"}, "a bell\n\nwhy?"),
    ],
)
def test_questions_and_answers_under_their_usual_names(tokenizer, tmp_path, record, asked):
    part = read(tables.save(tmp_path / "a.jsonl", [record]), tokenizer)
    assert texts(part, tokenizer) == [turns(("user", asked), ("assistant", "fog"))]
    assert "did not use" not in notes(part)


def test_a_records_own_system_prompt_wins_over_the_setting_and_its_history_is_trained(tokenizer, tmp_path):
    records = [
        {"question": "why?", "answer": "fog"},
        {"question": "and?", "answer": "rain", "system": "Own.", "history": [["why?", "fog"]]},
    ]
    assert texts(read(tables.save(tmp_path / "a.json", records), tokenizer, system="Brief."), tokenizer) == [
        turns(("system", "Brief."), ("user", "why?"), ("assistant", "fog")),
        turns(("system", "Own."), ("user", "why?"), ("assistant", "fog"), ("user", "and?"), ("assistant", "rain")),
    ]


def test_alpacas_written_out_text_serves_only_a_model_without_a_template(tokenizer, base_tokenizer, tmp_path):
    path = tables.save(tmp_path / "a.jsonl", [ALPACA[1] | {"text": "Task: Name a light. Reply: lamp"}])
    assert trained_spans(read(path, tokenizer), tokenizer) == ["lamp<done>"]
    assert trained_spans(read(path, base_tokenizer), tokenizer) == ["Task: Name a light. Reply: lamp</s>"]


def test_a_prompt_and_its_completion_are_joined_unless_a_chat_is_asked_for(tokenizer, tmp_path):
    path = tables.save(tmp_path / "a.jsonl", [{"prompt": "why?", "completion": " fog"}])
    assert texts(read(path, tokenizer), tokenizer) == ["<s>why? fog</s>"]
    assert texts(read(path, tokenizer, chat=True), tokenizer) == [turns(("user", "why?"), ("assistant", " fog"))]


@pytest.mark.parametrize("name", ["input", "context", "instruction"])
def test_a_field_beside_a_prompt_is_never_lost_unasked(tokenizer, tmp_path, name):
    path = tables.save(tmp_path / "a.jsonl", [{"prompt": "Count.", name: "gull", "completion": " one"}])
    with pytest.raises(InputError, match=f"data.columns.input={name}.*data.ignore={name}"):
        read(path, tokenizer)
    assert texts(read(path, tokenizer, columns={"input": name}), tokenizer) == ["<s>Count.\n\ngull one</s>"]
    assert texts(read(path, tokenizer, ignore=name), tokenizer) == ["<s>Count. one</s>"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a tale", "question": "why?", "answer": "fog"}, "data.ignore=text or --set data.ignore=answer"),
        ({"prompt": "why?", "chosen": "fog", "rejected": "sun"}, "data.columns.completion=chosen"),
        ({"chosen": tiny.chat("a", "b"), "rejected": tiny.chat("a", "c")}, "data.columns.messages=chosen"),
        ({"system": "A.", "messages": [{"role": "system", "content": "B."}]}, "opens with another"),
        ({"messages": [{"role": "asistant", "content": "fog"}]}, "'asistant'.*\n.*'assistant'.*data.roles.asistant"),
        ({"conversations": [{"from": "narrator", "value": "fog"}]}, "'narrator', which is unknown"),
        ({"messages": [{"role": "assistant", "content": "fog", "weight": 0.5}]}, "weight 0.5"),
    ],
)
def test_a_record_with_two_readings_or_none_is_refused_with_the_setting_that_chooses(
    tokenizer, tmp_path, record, message
):
    with pytest.raises(InputError, match=message):
        read(tables.save(tmp_path / "a.jsonl", [record]), tokenizer)


def test_the_chosen_reply_of_a_preference_pair_can_be_named(tokenizer, tmp_path):
    record = {"prompt": "why?", "chosen": tiny.chat("why?", "fog"), "rejected": tiny.chat("why?", "sun")}
    part = read(tables.save(tmp_path / "a.jsonl", [record]), tokenizer, columns={"completion": "chosen"})
    assert texts(part, tokenizer) == [turns(("user", "why?"), ("assistant", "fog"))]
    assert "did not use the field 'rejected' of 1 record" in notes(part)


@pytest.mark.parametrize("suffix", tables.FORMATS)
def test_sharegpt_with_its_system_prompt_and_roles_of_the_users_own(tokenizer, tmp_path, suffix):
    said = [("Human", "why?"), ("GPT", "fog"), ("customer", "and?"), ("agent", "rain")]
    record = {"system": "Brief.", "conversations": [{"from": role, "value": text} for role, text in said]}
    part = read(
        tables.save(tmp_path / f"a.{suffix}", [record]), tokenizer, roles={"Customer": "user", "agent": "assistant"}
    )
    assert texts(part, tokenizer) == [
        turns(("system", "Brief."), ("user", "why?"), ("assistant", "fog"), ("user", "and?"), ("assistant", "rain"))
    ]


@pytest.mark.parametrize("suffix", tables.FORMATS)
def test_a_reply_of_weight_0_is_seen_and_not_trained(tokenizer, tmp_path, suffix):
    messages = tiny.chat("why?", "wrong", "no", "right")
    messages[1]["weight"], messages[3]["weight"] = 0, 1
    part = read(tables.save(tmp_path / f"a.{suffix}", [{"messages": messages}]), tokenizer)
    assert trained_spans(part, tokenizer) == ["right<done>"]
    assert "wrong" in texts(part, tokenizer)[0]


@pytest.mark.parametrize("suffix", tables.FORMATS)
def test_replies_labelled_false_are_not_trained(tokenizer, tmp_path, suffix):
    records = [{"prompt": "a", "completion": reply, "label": reply == "good"} for reply in ("good", "bad")]
    path = tables.save(tmp_path / f"a.{suffix}", records)
    assert trained_spans(read(path, tokenizer), tokenizer) == ["good</s>"]
    assert "skipped 1 record labelled false" in notes(read(path, tokenizer))
    assert trained_spans(read(path, tokenizer, ignore="label"), tokenizer) == ["good</s>", "bad</s>"]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
@pytest.mark.parametrize("missing", [float("nan"), float("inf"), None])
def test_a_missing_value_is_not_trained_as_a_word(tokenizer, tmp_path, suffix, missing):
    records = [{"prompt": "a", "completion": 2.5}, {"prompt": "b", "completion": missing}]
    part = read(tables.save(tmp_path / f"a.{suffix}", records), tokenizer)
    assert trained_spans(part, tokenizer) == ["2.5</s>"]
    assert "skipped 1 record with an empty or missing" in notes(part)


def test_numbers_and_switches_are_trained_as_they_are_written(tokenizer, tmp_path):
    values = ["1.50", "1e3", "-7", "true"]
    lines = [f'{{"prompt": "a", "completion": {each}}}' for each in values]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert trained_spans(read(tmp_path / "a.jsonl", tokenizer), tokenizer) == [f"{each}</s>" for each in values]


@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
@pytest.mark.parametrize("opening", ["<turn>", "<s>"])
def test_a_rendered_chat_stays_one_example_where_turns_end_with_the_end_of_text(tmp_path, suffix, opening):
    template = tiny.TEMPLATE.replace("<done>", "</s>").replace("<turn>", opening)
    tokenizer = Tokenizer(tiny.save_tokenizer(tmp_path / "model", template=template))
    text = f"{opening}user\nwhy?</s>\n{opening}assistant\nfog</s>"
    path = tmp_path / f"a.{suffix}"
    path.write_text(f"{text}\n" if suffix == "txt" else json.dumps({"text": text}))
    (piece,) = pieces(read(path, tokenizer))
    assert (piece & ID_BITS).tolist() == tokenizer.encode(text)


def test_a_split_column_keeps_held_out_rows_from_training(tokenizer, tmp_path):
    records = [{"text": split.lower(), "split": split} for split in ("Train", "TEST", "val")]
    path = tables.save(tmp_path / "a.csv", records)
    assert trained_spans(read(path, tokenizer), tokenizer) == ["train</s>"]
    assert "skipped 1 record of the test split" in notes(read(path, tokenizer))
    assert len(pieces(read(path, tokenizer, splits=False))) == 3


@pytest.mark.parametrize("suffix", tables.FORMATS)
def test_a_training_file_gives_generate_the_prompts_that_were_trained_on(base_tokenizer, tmp_path, suffix):
    path = tables.save(tmp_path / f"a.{suffix}", ALPACA)
    trained = texts(read(path, base_tokenizer), base_tokenizer)
    prompts = [prompt.as_prompt() for _, prompt in read_prompts(path)]
    assert [f"<s>{prompt}{each['output']}</s>" for prompt, each in zip(prompts, ALPACA, strict=True)] == trained


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": "Say hi", "context": "id-7"}, "Say hi"),
        ({"prompt": "Count.", "input": "gull"}, "Count.\n\ngull"),
        ({"text": "a tale", "question": "why?"}, "a tale"),
    ],
)
def test_a_prompt_or_a_text_is_sent_as_it_is_and_the_rest_is_named(tmp_path, caplog, record, prompt):
    assert read_prompts(tables.save(tmp_path / "a.jsonl", [record]))[0][1] == prompt
    assert list(record)[1] in caplog.text


@pytest.mark.parametrize(
    "record",
    [
        {"messages": tiny.chat("why?", "")},
        {"messages": tiny.chat("why?", None)},
        {"question": "why?", "answer": " "},
        {"context": "a bell", "question": "", "answer": "fog"},
    ],
)
def test_an_empty_reply_or_question_is_skipped_and_counted(tokenizer, tmp_path, record):
    part = read(tables.save(tmp_path / "a.jsonl", [record, {"text": "a"}]), tokenizer)
    assert trained_spans(part, tokenizer) == ["a</s>"]
    assert "skipped" in notes(part)


@pytest.mark.parametrize("repeated", [0, 1, 3])
def test_a_completion_that_repeats_its_prompts_last_turns_keeps_the_earlier_ones(tokenizer, tmp_path, repeated):
    messages = tiny.chat("why?", "fog", "and?", "rain")
    record = {"prompt": messages[:3], "completion": messages[3 - repeated :]}
    part = read(tables.save(tmp_path / "a.jsonl", [record]), tokenizer)
    assert texts(part, tokenizer) == [turns(*(each.values() for each in messages))]
    assert trained_spans(part, tokenizer) == ["rain<done>"]


def test_a_setting_that_is_misspelt_or_does_not_apply_is_told(tokenizer, tmp_path):
    path = tables.save(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}])
    told = notes(read(path, tokenizer, system="Brief.", columns={"input": "nope"}))
    assert "no field 'nope' in 1 record" in told and "no system prompt to 1 record" in told
    tables.save(path, [{"messages": [{"role": "agent", "content": "fog"}]}])
    with pytest.raises(InputError, match="'asistant', which is unknown"):
        read(path, tokenizer, roles={"agent": "asistant"})
