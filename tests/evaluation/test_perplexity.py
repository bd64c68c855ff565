import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshwright
from meshwright.evaluation.perplexity import Windows
from tests.support import tiny
from tests.support.engines import deployed, uncached_logprobs


def loss(folder, tokens, first=1):
    return -uncached_logprobs(folder, tokens)[np.arange(first - 1, len(tokens) - 1), tokens[first:]].sum()


@given(st.lists(st.integers(0, 40), max_size=3), st.integers(2, 9), st.integers(1, 9), st.sampled_from([[], [-1]]))
def test_windows_score_each_token_once_after_its_own_past(lengths, window, stride, prefix):
    marked = [each for length in lengths for each in [(-1, False), *((token, True) for token in range(length)), None]]
    scored = []
    for tokens, marks in Windows(prefix, window, min(stride, window)).cut(marked):
        assert len(tokens) <= window + 1 and not marks[0]
        assert tokens[: len(prefix)] == prefix and -1 not in tokens[1:]
        assert set(np.diff(tokens[1:])) <= {1}
        scored += [token for token, mark in zip(tokens, marks, strict=True) if mark]
    assert scored == [token for length in lengths for token in range(length)]


def test_traps_10_and_27_each_of_three_windows_starts_with_one_bos(llama, tmp_path):
    text = "<s>" + tiny.prose(30) + "灯"
    (tmp_path / "a.txt").write_text(text)
    bos, *ids = deployed(llama).encode(text)
    stride = (len(ids) - 1) // 4 + 1
    total = loss(llama, [bos, *ids[: 2 * stride]])
    total += sum(loss(llama, [bos, *ids[(k - 1) * stride : (k + 1) * stride]], stride + 1) for k in (2, 3))
    result = meshwright.evaluate(llama, tmp_path / "a.txt", window=2 * stride)
    assert (result.tokens, result.documents, bos in ids) == (len(ids), 1, False)
    assert result.perplexity == pytest.approx(math.exp(total / len(ids)), rel=1e-5)
    assert result.bits_per_byte == pytest.approx(total / math.log(2) / len(text.encode()), rel=1e-5)


def test_of_a_chat_or_a_completion_only_the_reply_is_scored(llama, tmp_path):
    records = [{"prompt": "who lit", "completion": " the keeper"}, {"messages": tiny.chat("what", "a lamp")}]
    result, model = meshwright.evaluate(llama, tiny.write_jsonl(tmp_path / "a.jsonl", records)), deployed(llama)
    total = 0
    for prompt, reply in (("who lit", " the keeper"), (tiny.chat("what"), "a lamp<done>")):
        total += loss(llama, model.encode(prompt) + model.encode(reply)[1:], len(model.encode(prompt)))
    assert (result.loss * result.tokens, result.bytes) == (pytest.approx(total, rel=1e-5), 23)


def test_a_model_without_a_prefix_scores_its_first_token_after_its_bos(gpt2, tmp_path):
    (tmp_path / "a.csv").write_text("Body;n\nthe keeper;1\n")
    result = meshwright.evaluate(gpt2, tmp_path / "a.csv", settings={"data.columns.text": "body"})
    tokens = [tiny.BOS, *deployed(gpt2).encode("the keeper")]
    assert result.loss == pytest.approx(loss(gpt2, tokens) / (len(tokens) - 1), rel=1e-5)
