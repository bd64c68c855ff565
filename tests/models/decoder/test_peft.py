"""Adapters that PEFT saved: merged as they load, and side by side in one batch."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import meshwright
from meshwright import InputError
from meshwright.engine.request import Request
from meshwright.registry import deploy
from tests.support import tiny
from tests.support.engines import uncached_logprobs
from tests.support.references import TOKENS, require, torch_logprobs, torch_model

PROMPT = TOKENS[:40]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def save_adapter(base, folder, seed=0, vocab_size=None, **options):
    """Gives PEFT's own log-probabilities."""
    peft, torch = require("peft"), require("torch")
    torch.manual_seed(seed)
    model = torch_model(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return torch_logprobs(model.eval(), PROMPT)


def on_host(reference):
    """From training's forward pass, so that no engine is compiled."""
    return uncached_logprobs(reference, PROMPT)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
        ("neox", {"target_modules": ["query_key_value"], "use_dora": True}),
        ("phi3", {"use_rslora": True, "rank_pattern": {"o_proj": 5}, "alpha_pattern": {"1.mlp.down_proj": 20}}),
        ("gemma3", {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["input_layernorm"]}),
        ("llama3", {"target_modules": ["v_proj", "embed_tokens"]}),
        ("gemma3", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]}),
        ("gemma3", {"target_modules": ["v_proj"], "vocab_size": 400}),
        ("mixtral", EXPERTS),
        ("gpt-oss", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
    ],
    ids=lambda each: each if isinstance(each, str) else "-".join(each),
)
def test_a_folder_of_pefts_is_a_model(peers, tmp_path, name, options):
    base, before = peers.model(name)
    expected = save_adapter(base, tmp_path, **options)
    np.testing.assert_allclose(on_host(tmp_path), expected[:, : tiny.VOCAB_SIZE], atol=1e-4)
    assert np.abs(expected[:, : tiny.VOCAB_SIZE] - before[: len(PROMPT)]).max() > 0.01


def test_it_generates_trains_further_and_exports(peers, story, tmp_path):
    base, _ = peers.model("llama3")
    expected = save_adapter(base, tmp_path / "peft")
    np.testing.assert_allclose(meshwright.load(tmp_path / "peft").logprobs(PROMPT), expected, atol=1e-4)
    merged = torch_model(meshwright.export(tmp_path / "peft", tmp_path / "hf"))
    np.testing.assert_allclose(torch_logprobs(merged, PROMPT), expected, atol=1e-4)
    tiny.finetune(tmp_path / "peft", story, tmp_path / "run", {"compute.scan": True}, lora=2, lr=1e-9, steps=1)
    np.testing.assert_allclose(
        on_host(meshwright.export(tmp_path / "run", tmp_path / "again", format="peft")), expected, atol=1e-4
    )


def scores(engine, adapters):
    requests = [
        Request(PROMPT, 3, score_from=1, adapter=each, distributions=True, ignore_stop_tokens=True) for each in adapters
    ]
    return list(engine.complete(requests))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "options", "mesh"),
    [
        ("phi3", {}, None),
        ("qwen3-next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]}, None),
        ("deepseek", {"target_modules": ["kv_b_proj", "o_proj"]}, None),
        ("mixtral", EXPERTS, None),
        ("mixtral", EXPERTS, "expert=2,model=2"),
    ],
    ids=["fused", "recurrent", "latent", "experts", "sharded"],
)
def test_each_adapter_in_a_batch_gives_pefts_scores(peers, tmp_path, name, options, mesh):
    base, before = peers.model(name)
    first = save_adapter(base, tmp_path / "a", **options)
    second = save_adapter(base, tmp_path / "b", 1, r=6, target_modules=["o_proj"], layers_to_transform=[1])
    deployment = deploy(base, adapters={each: tmp_path / each for each in "ab"}, mesh=mesh, cpu_devices=mesh and 4)
    for delta, expected in zip(scores(deployment.new_engine(4, 256), [2, 0, 1]), [second, before, first], strict=True):
        read = [each.distribution for each in [*delta.scores, delta.tokens[0]]]
        np.testing.assert_allclose(read, expected[: len(PROMPT)], atol=1e-4)


@pytest.fixture(scope="module")
def runs(llama, story, tmp_path_factory):
    """The second continues the first."""
    root = tmp_path_factory.mktemp("adapters")
    tiny.finetune(llama, story, root / "first", lora=2, lr=3e-2)
    tiny.finetune(root / "first", story, root / "second", lora=2, lr=3e-2, seed=1)
    return root


def test_runs_that_share_a_prompt_give_their_merged_models_text_and_share_no_cache(llama, runs):
    names = [None, "first", "second"]
    model = meshwright.load(llama, adapters={name: runs / name for name in names[1:]})
    options = {"max_tokens": 20, "seed": 0, "temperature": 0.3}
    expected = [meshwright.load(runs / name if name else llama).generate(PROMPT, **options).tokens for name in names]
    assert len(set(map(tuple, expected))) == 3
    streams = [model.stream(PROMPT, adapter=name, **options) for name in names * 2]
    firsts = [next(each) for each in streams]
    texts = [
        [token for piece in (first, *rest) for token in piece.tokens]
        for first, rest in zip(firsts, streams, strict=True)
    ]
    assert texts == expected * 2
    engine = model._deployment.new_engine(4, 256)
    reused = [next(engine.complete([Request(PROMPT, 1, adapter=each)])).num_reused for each in (1, 2, 0, 1)]
    assert reused == [0, 0, 0, 32]


def test_an_adapter_that_overflows_fails_only_its_own_requests(llama, runs, tmp_path):
    folder = meshwright.export(runs / "first", tmp_path / "peft", format="peft")
    file = folder / "adapter_model.safetensors"
    save_file({name: array * np.float32(1e25) for name, array in load_file(file).items()}, file)
    model = meshwright.load(llama, adapters={"good": runs / "second", "bad": folder})
    options = {"adapter": "good", "seed": 0, "max_tokens": 20, "temperature": 0.3}
    beside = model.stream(PROMPT, **options)
    first = next(beside)
    with pytest.raises(meshwright.MeshwrightError, match="not finite"):
        model.generate(PROMPT, adapter="bad")
    assert "".join(each.text for each in (first, *beside)) == model.generate(PROMPT, **options).text


def test_what_cannot_be_an_adapter_is_refused(llama, runs, tmp_path):
    other = tiny.save_model(tmp_path / "other", tiny.LLAMA, edit=lambda weights: weights["embedding"].fill(1))
    narrow = tiny.save_model(tmp_path / "narrow", tiny.LLAMA | {"intermediate_size": 32})
    peft = meshwright.export(runs / "first", tmp_path / "peft", format="peft")
    cases = [
        (other, runs / "first", "not on this model"),
        (llama, other, "not an adapter"),
        (narrow, peft, "has the shape"),
    ]
    for base, adapter, words in cases:
        with pytest.raises(InputError, match=words):
            deploy(base, adapters={"a": adapter})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "not LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "may change the base"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_dora": True}, "no magnitudes"),
        ({"base_model_name_or_path": "/gone/model"}, "adapter on /gone/model, which cannot be opened"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "SELF"}, "an adapter too"),
        ({"lora_alpha": "much"}, "lora_alpha"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(runs, tmp_path, changes, words):
    folder = meshwright.export(runs / "first", tmp_path / "peft", format="peft")
    tiny.edit_json(folder / "adapter_config.json", **json.loads(json.dumps(changes).replace("SELF", str(folder))))
    with pytest.raises(InputError, match=words):
        meshwright.load(folder)


def test_a_config_beside_an_adapter_does_not_make_it_a_whole_model(llama, runs, tmp_path):
    folder = meshwright.export(runs / "first", tmp_path / "peft", format="peft")
    shutil.copy(llama / "config.json", folder)
    np.testing.assert_allclose(on_host(folder), on_host(runs / "first"), atol=1e-5)
