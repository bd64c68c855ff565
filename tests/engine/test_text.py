import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from meshwright.engine.detokenizer import TextStream
from meshwright.engine.request import Token
from meshwright.text.tokenizer import Tokenizer
from tests.support import tiny

TEXTS = st.lists(st.sampled_from(["the", " keeper", " ", "a", "\n", "🌊", "灯台", "é", "👩‍🚀"]), max_size=12).map(
    "".join
)


@pytest.fixture(scope="module", params=["bytes", "byte fallback"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "bytes":
        return Tokenizer(tiny.save_tokenizer(folder))
    path = tiny.save_tokenizer(folder, style="prepend") / "tokenizer.json"
    parts, steps = json.loads(path.read_text()), tokenizers.decoders
    vocab = parts["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    parts["model"]["byte_fallback"] = True
    backend = tokenizers.Tokenizer.from_str(json.dumps(parts))  # As Llama 2's.
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    backend.save(str(path))
    return Tokenizer(folder)


def ids_of(tokenizer, text):
    return tokenizer.encode_many([text], opening=False)[0]


def deltas(tokenizer, ids, prompt=(tiny.BOS,), stop=()):
    stream, released = TextStream(tokenizer, prompt, stop), []
    for each in ids:
        released.append(stream.add(Token(each, 0, {})))
        if stream.stopped:
            break
    else:
        released.append(stream.finish())
        assert [token.id for delta in released for token in delta] == list(ids)
    return ["".join(token.text for token in delta) for delta in released]


@given(TEXTS, st.lists(TEXTS.filter(bool).map(lambda text: text[:3]), max_size=1))
def test_pieces_join_to_the_text_up_to_a_stop(tokenizer, text, stop):
    expected = text.split(stop[0])[0] if stop else text
    assert "".join(deltas(tokenizer, ids_of(tokenizer, text), stop=stop)) == expected


@given(st.lists(st.integers(0, tiny.VOCAB_SIZE - 7), max_size=30))
def test_any_tokens_read_as_the_tokenizer_reads_them(llama, ids):
    backend = tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json"))
    assert "".join(deltas(Tokenizer(llama), ids)) == backend.decode(ids, skip_special_tokens=False)


def test_no_part_of_a_stop_string_is_streamed_and_a_near_miss_is(tokenizer):
    assert len(ids_of(tokenizer, "#$%")) == 3
    assert deltas(tokenizer, ids_of(tokenizer, "!#$%?"), stop=["#$%"]) == ["!", "", "", ""]
    assert deltas(tokenizer, ids_of(tokenizer, "!#$?#"), stop=["#$%"]) == ["!", "", "", "#$?", "", "#"]


def test_a_prompt_may_end_inside_a_character(tokenizer):
    ids = ids_of(tokenizer, "the keeper🌊")
    assert deltas(tokenizer, [*ids[-2:], *ids_of(tokenizer, "!")], prompt=ids[:-2]) == ["", "🌊", "!", ""]
    assert "".join(deltas(tokenizer, ids_of(tokenizer, "!"), prompt=ids[:-2])) == "!"
