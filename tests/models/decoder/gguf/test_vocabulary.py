"""llama.cpp cuts text as our tokenizer does, spells tokens alike, and stops at the same ones."""

import functools
import json

import gguf
import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from meshwright.errors import InputError
from meshwright.store.location import tokenizer_folder
from meshwright.text.tokenizer import Tokenizer
from tests.support import llama_cpp, tiny
from tests.support.references import architecture

TEXTS = [
    "The keeper's lamp, I'M told, isn't lit; THEY'RE away.",
    " opens with a space,  has two,   and three   ",
    "In 1887 it cost $1234567.89, or 3.14159e-10 of 20%!",
    "def ringBell(HTTPServer):\n\tif x:\r\n        return a/b//\n\n\n  # done?!\n/",
    "naïve café, привет мир, 灯台守はベルを鳴らす123, مرحبا 🔔👩‍🚀 ½",
    "<s><turn>user\nthe <mine>bell<done>\n<turn> assistant</s>",
    "\n\n",
]
_SIZE = 700
_MODEL = tiny.LLAMA | {"vocab_size": _SIZE + 20, "num_hidden_layers": 1}
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LLAMA3 = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN3_5 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT_4O = _TEKKEN.replace("|[^", f"{_CONTRACTIONS}?|[^").replace(r"|\p{N}|", _CONTRACTIONS + r"?|\p{N}{1,3}|")
_DEEPSEEK = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
_WHOLE = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_MARK_SPACES = normalizers.Replace(" ", "▁")
_PREPEND = normalizers.Sequence([normalizers.Prepend("▁"), _MARK_SPACES])


def split_by(*patterns):
    return pre_tokenizers.Sequence([*(pre_tokenizers.Split(Regex(each), "isolated") for each in patterns), _WHOLE])


BYTE_LEVEL = {
    "gpt-2": (_BYTES, False),
    "smollm": (pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _BYTES]), False),
    "llama-bpe": (split_by(_LLAMA3), True),
    "dbrx": (pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_LLAMA3), "removed", invert=True), _WHOLE]), False),
    "qwen2": (split_by(_QWEN2), False),
    "qwen35": (split_by(_QWEN3_5), False),
    "tekken": (split_by(_TEKKEN), True),
    "gpt-4o": (split_by(_GPT_4O), False),
    "deepseek-v3": (split_by(r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", _DEEPSEEK), False),
}


@functools.cache
def _trained_across_words():
    """Its merges cross every boundary, so that a wrong pattern gives other tokens."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = _WHOLE
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_SIZE,
        special_tokens=tiny.SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=6,
        show_progress=False,
    )
    backend.train_from_iterator([*TEXTS[:5], "cafe\u0301 " * 2], trainer)
    return backend.to_str()


def byte_level(pre_tokenizer=_BYTES, ignore_merges=False, normalizer=None):
    backend = tokenizers.Tokenizer.from_str(_trained_across_words())
    backend.pre_tokenizer = pre_tokenizer
    backend.normalizer = normalizer
    backend.model.ignore_merges = ignore_merges
    return backend


def sentencepiece(normalizer=None, pre_tokenizer=None, special=tiny.SPECIAL):
    """As transformers converts one: with a merge for every way to cut a token in two."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.normalizer = _MARK_SPACES
    trained.pre_tokenizer = pre_tokenizers.Split("\n", "contiguous")
    trainer = trainers.BpeTrainer(vocab_size=_SIZE - 300, max_token_length=6, show_progress=False)
    trained.train_from_iterator([*TEXTS[:4], tiny.prose(200), "▁ user assistant"], trainer)
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    cuts = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [pair for pair in cuts if set(pair) <= set(pieces)]
    # The ids run against the merges' order, which therefore has to come from the merges.
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *reversed(pieces)]
    backend = tokenizers.Tokenizer(models.BPE({each: n for n, each in enumerate(tokens)}, merges, byte_fallback=True))
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizer
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(list(special))
    return backend


def model_with(backend, folder, values=_MODEL, bos=True, **options):
    tiny.save_model(folder, values, **options)
    backend.add_tokens([AddedToken("<mine>", normalized=False)])
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tiny.BOS)])
    backend.save(str(folder / "tokenizer.json"))
    return folder


def our_tokens(tokenizer, texts):
    return [tokenizer.prefix + ids for ids in tokenizer.encode_many(texts, opening=True)]


def assert_cut_alike(model, file, texts=TEXTS):
    assert llama_cpp.tokenize(file, texts) == our_tokens(Tokenizer(model), texts)


def assert_spelt_alike(model, file):
    tokenizer = Tokenizer(model)
    spellings, _ = llama_cpp.vocabulary(file)
    ours = [b"" if token < len(tiny.SPECIAL) else each for token, each in enumerate(tokenizer.spell_all())]
    assert spellings == ours + [b""] * (_MODEL["vocab_size"] - len(ours))


def notes(command, model):
    status, _, errors = command(f"export {model} out --format gguf")
    assert status == 0, errors
    return " ".join(errors.split())


@pytest.mark.parametrize("name", BYTE_LEVEL)
def test_a_byte_level_tokenizer_is_known_by_its_structure(name, tmp_path):
    model = model_with(byte_level(*BYTE_LEVEL[name]), tmp_path / "model", bos=name != "llama-bpe")
    file = llama_cpp.export(model, tmp_path / "out")
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == name
    assert_cut_alike(model, file, TEXTS if name in ("tekken", "gpt-4o") else [*TEXTS, "cafe\u0301"])


def test_the_texts_tell_the_patterns_apart():
    patterns = [each for name, (each, _) in BYTE_LEVEL.items() if name != "dbrx"]  # It has Llama 3's.
    cuts = {str([byte_level(each).encode(text).ids for text in [*TEXTS, "cafe\u0301"]]) for each in patterns}
    assert len(cuts) == len(patterns)


@pytest.mark.parametrize(
    ("normalizer", "pre_tokenizer", "values"),
    [
        (_PREPEND, None, _MODEL),
        (_MARK_SPACES, pre_tokenizers.Split(" ", "merged_with_previous"), _MODEL),
        (_MARK_SPACES, None, architecture("gemma4-experts", vocab_size=_MODEL["vocab_size"])),
    ],
    ids=["llama2", "gemma", "gemma4"],
)
def test_a_sentencepiece_tokenizer_with_byte_fallback(normalizer, pre_tokenizer, values, tmp_path):
    backend = sentencepiece(normalizer, pre_tokenizer)
    if normalizer is _MARK_SPACES:
        backend.add_tokens([AddedToken("▁▁", normalized=False)])  # Gemma lists its runs of spaces as added tokens.
    model = model_with(backend, tmp_path / "model", values)
    file = llama_cpp.export(model, tmp_path / "out")
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.model"].contents() == values["model_type"].removesuffix("_text")
    assert_cut_alike(model, file)
    assert_spelt_alike(model, file)


def test_a_space_before_only_the_first_word_is_given_up_so_that_chats_are_cut_alike(command, tmp_path):
    first = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    model = model_with(sentencepiece(pre_tokenizer=first), tmp_path / "model")
    assert "Begin a plain prompt with one" in notes(command, model)
    assert_cut_alike(model, tmp_path / "out/model.gguf", [TEXTS[1], TEXTS[5]])


def test_phi3s_tokens_swallow_the_white_space_after_them(command, tmp_path):
    backend = sentencepiece(_PREPEND, special=[*tiny.SPECIAL, "<unk>", "<|endoftext|>"])
    backend.add_special_tokens([AddedToken(each, rstrip=True, special=True) for each in tiny.SPECIAL[1:]])
    model = model_with(backend, tmp_path / "model")
    assert "beside these tokens differently: <mine>." in notes(command, model)
    assert_cut_alike(model, tmp_path / "out/model.gguf", ["<s> a<turn>\n user<done>\n</s> the<|endoftext|> bell"])


def test_added_tokens_padding_rows_and_stops(command, tmp_path):
    backend = byte_level()
    model = model_with(backend, tmp_path / "model")
    listed = {backend.get_vocab_size(): {"content": "<listed>", "special": False}}
    tiny.edit_json(model / "tokenizer_config.json", added_tokens_decoder=listed)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [tiny.EOS, tiny.TURN]}))
    assert "Note" not in notes(command, model)
    file = tmp_path / "out/model.gguf"
    assert_cut_alike(model, file, ["a<listed>b<mine>"])
    assert_spelt_alike(model, file)
    assert llama_cpp.vocabulary(file)[1] == {tiny.EOS, tiny.TURN, tiny.DONE} == set(Tokenizer(model).stop_ids)


def test_more_stops_than_the_file_has_room_for_are_named(command, tmp_path):
    model = tiny.save_model(tmp_path / "model", tiny.LLAMA | {"eos_token_id": [tiny.EOS, tiny.TURN, tiny.BOS]})
    assert "as stop words: <done>." in notes(command, model)


def test_llama_server_prompts_as_we_do_when_the_template_writes_no_bos(command, tmp_path):
    template = tiny.TEMPLATE.replace("{{ bos_token }}", "{{ pad_token }}")
    model = tiny.save_model(tmp_path / "model", tiny.LLAMA, template=template)
    assert "The chat template writes no <s> first" in notes(command, model)
    messages = tiny.chat("the bell", "it rang", "and the lamp")
    with llama_cpp.serving(tmp_path / "out/model.gguf") as post:
        prompt = post("/apply-template", messages=messages)["prompt"]
        assert post("/tokenize", content=prompt, add_special=True)["tokens"] == Tokenizer(model).encode_chat(messages)


@pytest.mark.parametrize(
    ("make", "note"),
    [
        (lambda: byte_level(normalizer=normalizers.NFC()), "does not normalise text to NFC"),
        (lambda: byte_level(split_by(_TEKKEN), True), "approximates this tokenizer's pattern"),
        (lambda: sentencepiece(pre_tokenizer=pre_tokenizers.Metaspace()), "merges across spaces"),
    ],
)
def test_a_tokenizer_that_llama_cpp_follows_only_for_most_text_is_noted(make, note, command, tmp_path):
    assert note in notes(command, model_with(make(), tmp_path / "model"))


@pytest.mark.parametrize(
    ("make", "note"),
    [
        (lambda: byte_level(ignore_merges=True), "that its merges do not lead to"),
        (lambda: sentencepiece(_PREPEND), "leaves 1 such pair apart"),
    ],
)
def test_a_missing_merge_is_noted(make, note, command, tmp_path):
    model = model_with(make(), tmp_path / "model")
    source = json.loads((model / "tokenizer.json").read_text())
    del source["model"]["merges"][0]
    (model / "tokenizer.json").write_text(json.dumps(source))
    assert note in notes(command, model)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: byte_level(split_by(r"\w+")), "by a pattern for which no counterpart is known"),
        (lambda: byte_level(normalizer=normalizers.Lowercase()), "the normaliser Lowercase"),
        (lambda: byte_level(pre_tokenizers.ByteLevel(add_prefix_space=True)), "a space before every text"),
        (lambda: byte_level(pre_tokenizers.Metaspace()), "with a token for every byte"),
        (lambda: tokenizers.Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1}, "<s>")), "it is a WordLevel tokenizer"),
    ],
)
def test_a_tokenizer_without_a_counterpart_is_refused(make, problem, tmp_path):
    with pytest.raises(InputError, match=problem):
        llama_cpp.export(model_with(make(), tmp_path / "model"), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_borrowed_tokenizer_that_outgrows_the_model_is_refused(llama, tmp_path):
    with pytest.raises(InputError, match="has embeddings for only 331"):
        llama_cpp.export(llama, tmp_path / "out", tokenizer=model_with(byte_level(), tmp_path / "other"))


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["ibm-granite/granite-4.0-350m", "microsoft/phi-1_5"])
def test_a_published_tokenizer(name, tmp_path):
    folder = tokenizer_folder(name)
    values = _MODEL | {"vocab_size": Tokenizer(folder).vocab_size, "hidden_size": 12}
    file = llama_cpp.export(tiny.save_model(tmp_path / "model", values), tmp_path / "out", tokenizer=name)
    assert_cut_alike(folder, file)
