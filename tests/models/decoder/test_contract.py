"""What every family of language models must do, on small models that transformers saved with random weights."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import meshwright
from meshwright.engine.request import Request
from meshwright.kernels import delta
from meshwright.models.decoder.families import HUB_FAMILIES
from meshwright.models.decoder.hub_config import hub_family
from meshwright.models.decoder.model import Decoder
from meshwright.nn import recurrent, router
from meshwright.nn.weights import fill, named
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution
from tests.support import tiny
from tests.support.engines import deployed
from tests.support.references import CONFIGS, TOKENS, require, torch_greedy, torch_logprobs, torch_model

ROOT = Path(__file__).parents[3]
ONE_OF_EACH = list({family: name for name, (family, _) in CONFIGS.items()}.values())
TEXTS = [TOKENS[:41], TOKENS[41:]]  # The second crosses from one chunk of a recurrent layer into the next.
PROMPTS = [TOKENS[:70], TOKENS[30:65], TOKENS[50:67], TOKENS[90:96]]


def test_every_family_has_a_reference():
    assert {family for family, _ in CONFIGS.values()} == HUB_FAMILIES.keys()


def their_gradients(folder):
    """Of the two texts' summed log-likelihoods, by the names in the file, which `save_pretrained` restores."""
    torch = require("torch")
    model = torch_model(folder)
    for text in TEXTS:
        logprobs = model(torch.tensor([text])).logits[0].log_softmax(-1)
        logprobs[range(len(text) - 1), text[1:]].sum().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.grad)
        for buffer in model.buffers():
            buffer.zero_()
    return model


def gradient_error(peers, tmp_path, name):
    """The largest of any weight's, as a share of its size."""
    folder, _ = peers.model(name)
    their_gradients(folder).save_pretrained(tmp_path)
    execution = Execution(build_mesh(MeshShape(), jax.devices("cpu")[:1]))
    blueprint = Decoder.blueprint(deployed(folder).config)
    weights, expected = (deployed(each).model.load(named(blueprint), execution.mesh) for each in (folder, tmp_path))
    tokens = np.concatenate(TEXTS)[None]
    positions = np.concatenate([np.arange(len(text)) for text in TEXTS])[None]
    segments = np.cumsum(positions == 0, axis=1)

    def log_likelihood(weights):
        model = fill(blueprint, weights)
        hidden, _ = model(
            jnp.asarray(tokens), execution, positions=jnp.asarray(positions), segments=jnp.asarray(segments)
        )
        logprobs = jax.nn.log_softmax(model.head.logits(hidden, execution))[0]
        return jnp.where(positions[0, 1:] > 0, logprobs[np.arange(99), tokens[0, 1:]], 0).sum()

    found = jax.device_get(jax.jit(jax.grad(log_likelihood))(weights))
    largest = max(np.linalg.norm(each) for each in found.values())
    # A key's bias has no true gradient, so its own size is only rounding.
    return max(
        np.linalg.norm(found[key] - theirs) / max(np.linalg.norm(theirs), 1e-2 * largest)
        for key, theirs in jax.device_get(expected).items()
        if named(blueprint)[key].trained
    )


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "gemma4-experts"])
def test_packed_texts_give_the_gradients_that_transformers_gives_for_them_apart(peers, tmp_path, name, record_property):
    error = gradient_error(peers, tmp_path, name)
    record_property("largest_error", float(error))
    assert error < 1e-4


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_engines_greedy_text_is_that_of_transformers_alone_and_in_a_crowd(peers, name):
    folder, _ = peers.model(name)
    expected = peers.kept(f"{name}-greedy", lambda: [torch_greedy(torch_model(folder), each, 12) for each in PROMPTS])
    requests = [Request(prompt, 12, ignore_stop_tokens=True) for prompt in PROMPTS]

    def replies(requests):
        engine = deployed(folder).new_engine(16, 2048)
        return [[token.id for token in reply.tokens] for reply in engine.complete(requests)]

    assert replies(requests) == expected.tolist()
    assert replies(requests[:1]) == expected[:1].tolist()


def test_a_planted_fault_in_routing_is_seen(peers, tmp_path, monkeypatch):
    """Each token loses its third expert to its fourth."""
    best = router._best
    monkeypatch.setattr(router, "_best", lambda values, count, how: best(values, count + 1, how)[..., [0, 1, 3]])
    assert gradient_error(peers, tmp_path, "olmoe") > 1e-2


@pytest.mark.parametrize(
    ("name", "module", "function"), [("qwen3.5", delta, "over_sequences"), ("lfm2", recurrent, "convolve")]
)
def test_a_state_that_is_not_reset_between_texts_is_seen(peers, tmp_path, monkeypatch, name, module, function):
    real = getattr(module, function)

    def unreset(*arguments):
        return real(*(each * 0 if getattr(each, "dtype", None) == jnp.int32 else each for each in arguments))

    monkeypatch.setattr(module, function, unreset)
    assert gradient_error(peers, tmp_path, name) > 1e-2


def test_a_planted_fault_in_the_branches_scale_is_seen(peers, tmp_path):
    folder, expected = peers.model("granite")
    tiny.edit_json(shutil.copytree(folder, tmp_path / "model") / "config.json", residual_multiplier=0.401)
    assert np.abs(meshwright.load(tmp_path / "model").logprobs(TOKENS) - expected).max() > 1e-4


def test_longrope_is_held_to_the_length_for_which_it_is_exact(peers, tmp_path, caplog):
    folder = shutil.copytree(peers.model("phi3")[0], tmp_path / "model")
    with pytest.raises(meshwright.InputError, match="128"):
        meshwright.load(folder).logprobs(TOKENS * 2)
    assert "held to 128 tokens" in caplog.text
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    tiny.edit_json(folder / "config.json", rope_parameters=rope | {"short_factor": rope["long_factor"]})
    expected = torch_logprobs(torch_model(peers.model("phi3")[0]), TOKENS * 2)
    np.testing.assert_allclose(meshwright.load(folder).logprobs(TOKENS * 2), expected, atol=1e-4)


def test_of_a_mistral_that_reads_images_the_language_model_is_read(tmp_path, caplog):
    transformers = require("transformers")
    text = {"model_type": "ministral3", "vocab_size": tiny.VOCAB_SIZE, **CONFIGS["ministral3"][1]}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision, image_token_index=400)
    model = transformers.Mistral3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    np.testing.assert_allclose(meshwright.load(tmp_path).logprobs(TOKENS), torch_logprobs(model, TOKENS), atol=1e-4)
    assert "only its language model is read" in caplog.text


@pytest.mark.parametrize(
    ("asked", "nearest"),
    [
        ({"model_type": "qwen2_moe"}, "qwen3_moe"),
        ({"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}, "deepseek_v3"),
        ({"model_type": "lfm2_moe"}, "lfm2"),
        ({"model_type": "dbrx", "num_experts": 16}, "qwen3_moe"),
        ({"model_type": "cohere", "vocab_size": 256000}, "llama"),
    ],
)
def test_an_unknown_architecture_is_told_the_nearest(asked, nearest):
    with pytest.raises(meshwright.InputError) as raised:
        hub_family(asked)
    assert f"nearest that is supported is {nearest} (" in raised.value.fix


def test_the_table_of_models_is_current():
    table = subprocess.run([sys.executable, ROOT / "scripts/models-table"], capture_output=True, text=True, check=True)
    in_the_page = re.search(r"(?m)^\| `model_type`.*\n(\|.*\n)+", (ROOT / "docs/models.md").read_text())
    assert in_the_page[0] == table.stdout, "paste in the output of scripts/models-table"
