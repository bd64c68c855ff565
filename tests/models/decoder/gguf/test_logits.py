"""llama.cpp computes from an exported file what we do, or the export says why it would not."""

import gguf
import numpy as np
import pytest

import meshwright
from meshwright.errors import InputError
from meshwright.models.decoder.families import HUB_FAMILIES
from meshwright.models.decoder.gguf.file import write_file
from meshwright.models.decoder.gguf.tensor import GgufTensor
from tests.support import llama_cpp, tiny
from tests.support.engines import uncached_logprobs
from tests.support.references import CONFIGS, TOKENS, small_model

BOUND = 1e-4
GELU_BOUND = 3e-3  # On a CPU, llama.cpp looks GELU up in a table of float16.
BOUNDS = {
    **dict.fromkeys(("gpt2", "neox", "neox-sequential", "phi", "gemma", "gemma2", "gemma3"), GELU_BOUND),
    **dict.fromkeys(("gemma4", "gemma4-experts"), 4 * GELU_BOUND),  # Their unscaled scores magnify that rounding.
    # Its DeltaNet normalises keys with the epsilon in another place, which shows in keys as short as these.
    **dict.fromkeys(("qwen3-next", "qwen3.5", "qwen3.5-moe"), 1e-3),
}
_NO_BIAS = {"attention_bias": False}
_SQUARE_STATE = {"linear_value_head_dim": 8, "partial_rotary_factor": 0.5}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
# For each case: a config of `references`, and the changes that bring it within what llama.cpp can run.
CASES = {
    "gpt2": ("gpt2", {}),
    "neox": ("neox", {"hidden_act": "gelu_new", "tie_word_embeddings": True}),
    "neox-sequential": ("neox-sequential", {}),
    "llama3": ("llama3", {}),
    "mistral": ("mistral", {"sliding_window": None, "rope_scaling": _YARN | {"beta_fast": 4, "beta_slow": 0.5}}),
    "ministral3": ("ministral3", {}),
    "qwen2": ("qwen2-window-off", {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
    "qwen3": ("qwen3-yarn", {}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3", {}),
    "gemma4": ("gemma4", {}),
    "gemma4-experts": ("gemma4-experts", {}),
    "phi": ("phi", {"qk_layernorm": False}),
    "phi3": ("phi3", {"sliding_window": None}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_sliding_window": False}),
    "olmo2": ("olmo2", _NO_BIAS),
    "olmo3": ("olmo3", {}),
    "granite": ("granite", {}),
    "granite4": ("granite4", {"position_embedding_type": "nope"}),
    "mixtral": ("mixtral", {}),
    "qwen3-moe": ("qwen3-moe", {"mlp_only_layers": []}),
    "olmoe": ("olmoe", {"num_key_value_heads": 6}),
    "granite-moe": ("granite-moe", {}),
    "glm": ("glm", {}),
    "gpt-oss": ("gpt-oss", {"swiglu_limit": 7.0, "rope_parameters": _YARN}),
    "deepseek": ("deepseek", _NO_BIAS),
    "deepseek-whole-queries": ("deepseek-whole-queries", {}),
    "qwen3-next": ("qwen3-next", _SQUARE_STATE | _NO_BIAS),
    "qwen3.5": ("qwen3.5", _SQUARE_STATE),
    "qwen3.5-moe": ("qwen3.5-moe", _SQUARE_STATE),
    "lfm2": ("lfm2", {"conv_bias": False}),
}
_WIDE = tiny.LLAMA | {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}


def setting(file, key):
    reader = gguf.GGUFReader(file)
    return reader.fields[f"{reader.fields['general.architecture'].contents()}.{key}"].contents()


def stored_types(file):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


def test_every_family_but_gptj_has_a_case():
    assert {CONFIGS[base][0] for base, _ in CASES.values()} == HUB_FAMILIES.keys() - {"gptj"}


@pytest.mark.parametrize("name", CASES)
def test_a_small_random_model_gives_our_logits(name, tmp_path, record_property):
    base, changes = CASES[name]
    model = small_model(tmp_path / "model", base, **changes)
    file = llama_cpp.export(model, tmp_path / "out")
    tokens = TOKENS[: setting(file, "context_length")]
    error = np.abs(llama_cpp.logprobs(file, tokens) - uncached_logprobs(model, tokens)).max()
    record_property("largest_error", float(error))
    assert error < BOUNDS.get(name, BOUND)


@pytest.mark.parametrize(
    "fault", [{"sliding_window": 6}, {"rope_local_base_freq": 200.0}, {"query_pre_attn_scalar": 13}], ids=str
)
def test_even_the_looser_bound_tells_a_slightly_different_model(fault, tmp_path):
    right, wrong = (
        llama_cpp.export(small_model(tmp_path / name, "gemma3", **changes), tmp_path / f"{name}.out")
        for name, changes in (("right", {}), ("wrong", fault))
    )
    assert np.abs(llama_cpp.logprobs(right, TOKENS) - llama_cpp.logprobs(wrong, TOKENS)).max() > 4 * GELU_BOUND


def test_gemma_at_the_depth_of_the_27b_keeps_its_own_attention_scale(tmp_path):
    """llama.cpp scales the scores by another rule at 46 layers. Those that add nothing make it the model of 2."""

    def files(depth):
        def edit(weights):
            for name in weights:
                if name in shallow:
                    weights[name] = shallow[name]
                elif "output_norm" in name:
                    weights[name] = np.full_like(weights[name], -1)
            shallow.update(weights)

        values = {"model_type": "gemma2", **CONFIGS["gemma2"][1], "num_hidden_layers": depth}
        return llama_cpp.export(tiny.save_model(tmp_path / str(depth), values, edit=edit), tmp_path / f"{depth}.out")

    shallow = {}
    expected = llama_cpp.logprobs(files(2), TOKENS)
    assert np.abs(llama_cpp.logprobs(files(46), TOKENS) - expected).max() < GELU_BOUND


@pytest.mark.parametrize(
    ("name", "changes", "note"),
    [
        ("mistral", {}, "the file's context is this model's window of 4 tokens"),
        ("neox", {}, "GELU's tanh approximation"),
        ("gpt-oss", {"swiglu_limit": 7.0}, "rounds the ends of YaRN's blend"),
        ("deepseek-whole-queries", {"rms_norm_eps": 1e-5}, "with an epsilon of 1e-05"),
    ],
)
def test_a_difference_that_published_models_have_is_noted(name, changes, note, command, tmp_path):
    status, _, errors = command(f"export {small_model(tmp_path / 'model', name, **changes)} out --format gguf")
    assert status == 0
    assert note in " ".join(errors.split())


@pytest.mark.parametrize(
    ("name", "changes", "problem"),
    [
        ("gptj", {}, "cannot run the architecture 'gptj'"),
        ("llama3", {"hidden_act": "relu"}, "always has the activation silu, and this model has relu"),
        ("gemma", {"tie_word_embeddings": False}, "always ties the head"),
        ("gemma2", {"attn_logit_softcapping": None}, "always soft-caps"),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}, "at regular intervals"),
        ("gemma2", {"sliding_window": None}, "needs a layer with a sliding window"),
        ("gemma4", {"layer_types": ["full_attention", "sliding_attention"] * 2}, "shares the keys"),
        ("olmo2", {}, "no bias on the query, key and value"),
        ("olmo3", {"rope_scaling": None, "rope_theta": 100.0}, "one RoPE base"),
        ("qwen3-yarn", {"attention_bias": True}, "no bias on the attention output"),
        ("qwen3-yarn", {"rope_parameters": _YARN | {"beta_fast": 4}}, "lacks this model's RoPE scaling"),
        ("qwen2-window-off", {"head_dim": 16}, "add up to the model's width of 48"),
        ("neox", _NO_BIAS, "needs a bias"),
        ("phi", {}, "no QK normalisation"),
        ("smollm3", {}, "every fourth layer"),
        ("olmoe", {}, "no grouped queries"),
        ("qwen3-moe", {}, "has dense layers"),
        ("qwen3-moe", {"mlp_only_layers": [], "norm_topk_prob": False}, "always renormalises"),
        ("gpt-oss", {}, "swiglu_limit"),
        ("deepseek", _NO_BIAS | {"rope_parameters": _YARN}, "mscale equal to mscale_all_dim"),
        ("qwen3.5", {}, "this model has 8 and 12"),
        ("qwen3.5", _SQUARE_STATE | {"layer_types": ["full_attention", "linear_attention"]}, "regular intervals"),
        ("lfm2", {}, "no bias on the convolution"),
    ],
)
def test_a_model_that_llama_cpp_would_compute_differently_is_refused(name, changes, problem, tmp_path):
    with pytest.raises(InputError, match=problem):
        llama_cpp.export(small_model(tmp_path / "model", name, **changes), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows divide into blocks."""
    return tiny.save_model(tmp_path_factory.mktemp("wide"), _WIDE | {"tie_word_embeddings": False})


@pytest.mark.parametrize(
    ("dtype", "layers", "tables", "bound"),
    [
        (None, "F16", "F16", 1e-3),
        ("bfloat16", "BF16", "BF16", 8e-3),
        ("q8_0", "Q8_0", "Q8_0", 0.025),
        ("q4_0", "Q4_0", "Q8_0", 0.25),
    ],
)
def test_a_smaller_type_stays_close_to_the_floats(dtype, layers, tables, bound, wide, tmp_path, record_property):
    file = llama_cpp.export(wide, tmp_path / "out", dtype)
    for name, stored in stored_types(file).items():
        assert stored == ("F32" if "norm" in name else layers if name.startswith("blk.") else tables), name
    error = np.abs(llama_cpp.logprobs(file, TOKENS) - uncached_logprobs(wide, TOKENS)).mean()
    record_property("mean_error", float(error))
    assert error < bound


def test_quantised_experts_keep_their_router_and_ragged_rows_in_floats(command, tmp_path):
    model = small_model(tmp_path / "model", "mixtral", **_WIDE | {"model_type": "mixtral", "intermediate_size": 40})
    status, _, errors = command(f"export {model} out --format gguf --dtype q8_0")
    assert status == 0
    assert "Kept 2 tensors in float16" in errors
    file = tmp_path / "out/model.gguf"
    types = stored_types(file)
    assert [types[f"blk.1.ffn_{name}.weight"] for name in ("gate_inp", "up_exps", "down_exps")] == [
        "F32",
        "Q8_0",
        "F16",
    ]
    floats = llama_cpp.logprobs(llama_cpp.export(model, tmp_path / "floats"), TOKENS)
    assert np.abs(llama_cpp.logprobs(file, TOKENS) - floats).mean() < 0.025


@pytest.mark.parametrize(
    ("value", "dtype", "problem"),
    [(-7e4, "float16", "overflows float16"), (1e6, "q4_0", "float16 scales of Q4_0")],
)
def test_a_value_that_the_type_cannot_hold_is_refused(value, dtype, problem, tmp_path):
    def edit(weights):
        weights["blocks.1.mlp.up.weight"][3, 5] = value

    model = tiny.save_model(tmp_path / "model", _WIDE, edit=edit)
    with pytest.raises(InputError, match=f"blk.1.ffn_up.weight .*{problem}"):
        llama_cpp.export(model, tmp_path / "out", dtype)
    assert not (tmp_path / "out").exists()


def test_weights_that_diverged_are_refused_before_quantising_hides_it(tmp_path):
    diverged = GgufTensor((1, 32), lambda: np.full((1, 32), np.nan), "matrix")
    with pytest.raises(InputError, match="not finite"):
        write_file(tmp_path / "model.gguf", "llama", {}, {"output.weight": diverged}, "q8_0")


def test_a_model_without_a_tokenizer_runs_on_token_ids(wide, tmp_path):
    model = tiny.save_model(tmp_path / "model", _WIDE | {"tie_word_embeddings": False})
    (model / "tokenizer.json").unlink()
    file = llama_cpp.export(model, tmp_path / "out")
    assert not file.with_name("Modelfile").exists()
    assert np.abs(llama_cpp.logprobs(file, TOKENS) - uncached_logprobs(wide, TOKENS)).max() < BOUND


@pytest.mark.slow
def test_a_lora_run_arrives_merged(wide, story, tmp_path):
    tiny.finetune(wide, story, tmp_path / "run", lora=2, lr=1e-2)
    theirs = llama_cpp.logprobs(llama_cpp.export(tmp_path / "run", tmp_path / "out"), TOKENS)
    assert np.abs(theirs - meshwright.load(tmp_path / "run", dtype="float32").logprobs(TOKENS)).max() < BOUND
    assert np.abs(theirs - uncached_logprobs(wide, TOKENS)).max() > 100 * BOUND
