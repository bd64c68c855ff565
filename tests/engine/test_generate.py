import numpy as np
import pytest

import meshwright
from meshwright import InputError
from tests.support import tiny
from tests.support.engines import scripted, uncached_logprobs
from tests.support.references import require, torch_model


def test_each_step_s_alternatives_and_whole_distribution(llama):
    model, options = meshwright.load(llama), {"max_tokens": 9, "seed": 0, "top_logprobs": 3, "distributions": True}
    result, prompt = model.generate("a lamp", top_k=5, presence_penalty=2, **options), model.encode("a lamp")
    expected = uncached_logprobs(llama, prompt + result.tokens)[len(prompt) - 1 : -1]
    np.testing.assert_allclose(result.distributions, expected, atol=1e-5)
    assert [list(each) for each in result.top_logprobs] == np.argsort(-expected)[:, :3].tolist()
    deltas = list(model.stream("a lamp", top_k=5, presence_penalty=2, **options))
    assert "".join(each.text for each in deltas) == result.text == model.decode(result.tokens)
    assert model.generate("a", max_tokens=0, distributions=True).distributions.shape == (0, tiny.VOCAB_SIZE)


def test_a_seed_gives_the_tokens_that_it_always_has(llama):
    """One number of NumPy's generator a token, through the cumulative distribution."""
    model = meshwright.load(llama)
    result = model.generate("a lamp", max_tokens=8, temperature=1, seed=3, distributions=True)
    totals = np.exp(result.distributions[:, :-6].astype(float)).cumsum(1)
    sampled = np.random.default_rng(3).random(8)
    assert result.tokens == (totals <= sampled[:, None] * totals[:, -1:]).sum(1).tolist()


@pytest.mark.parametrize("last", [tiny.TURN, 77])
def test_each_listed_stop_token_ends_a_reply_after_export_too(tmp_path, last):
    folder = scripted(tmp_path / "model", "a lamp", then=last)
    assert meshwright.load(folder).generate("?", max_tokens=9).finish_reason == "length"
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [{tiny.TURN}, 77]}}')
    for each in (folder, meshwright.export(folder, tmp_path / "hf")):
        result = meshwright.load(each).generate("?")
        assert (result.text, result.finish_reason) == ("a lamp", "stop")


@pytest.mark.hub
@pytest.mark.slow
def test_greedy_chat_is_transformers_text(peers):
    """`benchmarks/greedy_text.py` does this at length."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chats = [
        tiny.chat(each) for each in ("Why is the sea salty?", "请写一首关于大海的诗。", "Repeat: 🌊🚢🐟 and explain")
    ]

    def expected():
        tokenizer = require("transformers").AutoTokenizer.from_pretrained(name, padding_side="left")
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = torch_model(name).generate(**inputs, max_new_tokens=16, do_sample=False)
        return np.array(tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True))

    texts = peers.kept("greedy-chat", expected).tolist()
    assert [each.text for each in meshwright.load(name).generate_many(chats, max_tokens=16, temperature=0)] == texts


def test_a_seed_repeats_and_the_context_ends_a_text(llama):
    model = meshwright.load(llama)
    one, again, other = (model.generate("a lamp", max_tokens=12, seed=seed) for seed in (1, 1, 2))
    assert one == again != other
    at_the_end = model.generate([9] * 125, max_tokens=10**9, temperature=0)
    assert (len(at_the_end.tokens), at_the_end.finish_reason) == (3, "length")


def test_generating_on_a_mesh_changes_nothing(gpt2):
    alone, spread = (
        meshwright.load(gpt2, mesh=mesh, cpu_devices=8).generate("a", max_tokens=6, seed=0)
        for mesh in (None, "fsdp=2,model=4")
    )
    assert alone.tokens == spread.tokens


def test_rows_without_text_are_never_drawn(tmp_path):
    gptj = tiny.GPT2 | {"model_type": "gptj", "rotary_dim": 4}
    model = meshwright.load(tiny.save_model(tmp_path, gptj, edit=lambda weights: weights["head_bias"][-58:].fill(30)))
    spelled = tiny.VOCAB_SIZE - 6
    assert model.logprobs("a")[-1].argmax() >= spelled
    for temperature in (0, 1):
        assert max(model.generate("a", max_tokens=20, temperature=temperature, seed=0).tokens) < spelled
    with pytest.raises(InputError, match=f"token id {tiny.VOCAB_SIZE}"):
        model.generate([5, tiny.VOCAB_SIZE])


def test_traps_4_and_6_an_overfitted_model_stops_by_itself(llama, tmp_path):
    records = [{"prompt": "who lit", "completion": " the keeper"}, {"messages": tiny.chat("what", "a lamp")}]
    tiny.finetune(
        llama,
        tiny.write_jsonl(tmp_path / "a.jsonl", records),
        tmp_path / "run",
        steps=60,
        lr=1e-2,
        seq_len=64,
        batch_size=1,
    )
    model = meshwright.load(tmp_path / "run")
    results = [model.generate(each, temperature=0) for each in ("who lit", tiny.chat("what"))]
    assert [(each.text, each.finish_reason) for each in results] == [(" the keeper", "stop"), ("a lamp", "stop")]
