import jax
import numpy as np
import pytest

from meshwright import InputError
from meshwright.config.run import OptimizerConfig
from meshwright.data.text.packing import STARTS, TRAINED, pack, unpack
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import Weight, fill
from meshwright.parallel.devices import Hardware
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Axis, Execution
from meshwright.training import planner as planning
from meshwright.training.optimizer import Optimizer, learning_rate
from tests.support import tiny
from tests.support.references import require
from tests.support.steps import cpus, one_step, planner, rows_with_targets

LONG = tiny.LLAMA | {"max_position_embeddings": 256}


def assert_same_step(one, other):
    for name, value in one[1].items():
        assert other[1][name] == pytest.approx(value, rel=1e-5), name
    for name, value in one[0]["optimizer"].items():
        np.testing.assert_allclose(
            other[0]["optimizer"][name], value, atol=1e-7, rtol=1e-3, equal_nan=False, err_msg=name
        )


def test_traps_1_and_2_accumulation_weighs_every_token_and_term_alike():
    rows, settings = rows_with_targets([0, 3, 200, 17], 200), {"z_loss": 0.01}
    whole = one_step(LONG, rows, settings | {"compute.micro_batch_size": 4})
    assert whole[1]["trained_tokens"] == 220
    assert whole[1]["z_loss"] > 0.1
    for size in (1, 3):  # Three needs two blank rows as well.
        assert_same_step(whole, one_step(LONG, rows, settings | {"compute.micro_batch_size": size}))


@pytest.mark.parametrize(
    "setting", [{"compute.remat": "mlp"}, {"compute.remat": "full"}, {"compute.attention": "plain"}]
)
def test_how_a_step_is_run_does_not_change_it(setting):
    rows, dropout = rows_with_targets([32, 9], 32), {"dropout": 0.2}
    assert_same_step(one_step(tiny.LLAMA, rows, dropout), one_step(tiny.LLAMA, rows, dropout | setting))


def test_packed_examples_have_the_losses_that_they_have_alone():
    blueprint = Decoder.blueprint(tiny.decoder_config(tiny.GPT2))
    execution = Execution(build_mesh(MeshShape(), jax.devices("cpu")[:1]))
    model = fill(blueprint, jax.device_put(tiny.random_weights(blueprint)))
    forward = jax.jit(
        lambda tokens, **more: jax.nn.log_softmax(model.head.logits(model(tokens, execution, **more)[0], execution))
    )

    def losses(pieces):
        batch = unpack(np.array(list(pack(pieces, 33))))
        logprobs = np.asarray(forward(batch["tokens"], positions=batch["positions"], segments=batch["segments"]))
        return np.take_along_axis(logprobs, batch["targets"][..., None], -1)[..., 0][batch["mask"] > 0]

    pieces = [
        np.r_[STARTS | np.uint32(size), TRAINED | np.arange(9, 9 + size, dtype=np.uint32)] for size in (11, 5, 12)
    ]
    assert len(list(pack(pieces, 33))) == 1
    np.testing.assert_allclose(losses(pieces), np.concatenate([losses([each]) for each in pieces]), atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "at_step_4", "last"), [("cosine", 0.868198, 0.1), ("linear", 0.775, 0.1), ("constant", 1, 1)]
)
def test_schedules(schedule, at_step_4, last):
    config = OptimizerConfig(lr=1, warmup_steps=2, schedule=schedule)
    rates = [learning_rate(config, done, 11) for done in (0, 1, 2, 4, 10)]
    assert rates == pytest.approx([0.5, 1, 1, at_step_4, last], abs=1e-5)


def test_adafactor_follows_transformers():
    torch, theirs = require("torch"), require("transformers.optimization").Adafactor
    specs = {
        "matrix": Weight((Axis("embed", 5), Axis("mlp", 7))),
        "vector": Weight((Axis("mlp", 7),)),
        "stack": Weight((Axis("layers", 2), Axis("embed", 9), Axis("mlp", 3)), layers=(0, 1)),
    }
    config = OptimizerConfig(name="adafactor", clip_norm=0)
    optimizer, generator = Optimizer(config, specs), np.random.default_rng(0)

    def draw():
        return {name: generator.standard_normal(spec.shape, np.float32) for name, spec in specs.items()}

    def apart(arrays):
        return [torch.tensor(np.array(each)) for each in (arrays["matrix"], arrays["vector"], *arrays["stack"])]

    weights, state = draw(), {name: np.zeros(spec.shape, np.float32) for name, spec in optimizer.state.items()}
    parameters = apart(weights)
    peer = theirs(parameters, lr=0.1, scale_parameter=False, relative_step=False)
    for step in range(5):
        gradients = draw()
        weights, state, _ = optimizer.update(weights, state, gradients, np.int32(step), np.float32(0.1))
        for parameter, gradient in zip(parameters, apart(gradients), strict=True):
            parameter.grad = gradient
        peer.step()
    for ours, parameter in zip(apart(weights), parameters, strict=True):
        np.testing.assert_allclose(ours, parameter, atol=1e-5)


def test_less_memory_brings_sharding_and_accumulation_before_rematerialisation():
    big = tiny.LLAMA | {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 24}
    chosen = [planner(big, 16, 1024, {}, cpus(8, int(size * 2**30))).candidates[0] for size in (30, 6, 2.2)]
    assert chosen[0] == planning.Layout(MeshShape(data=8), 16, 1, "none")
    assert (chosen[1].mesh.fsdp > 1, chosen[1].remat) == (True, "none")
    assert chosen[2].remat != "none"
    with pytest.raises(InputError, match=r"needs about .*\n.*--lora"):
        planner(big, 16, 1024, {}, cpus(8, 2**29)).check_may_fit()


def test_the_compiler_overrules_an_estimate_that_was_too_low(monkeypatch):
    plan = planner(tiny.LLAMA, 4, 32, {}, cpus(1))
    needs = iter([2**40, 2**20])
    monkeypatch.setattr(planning, "_bytes_needed", lambda executable: next(needs))
    assert plan.compile().layout in plan.candidates[1:]


@pytest.mark.parametrize(("attention", "seq_len"), [("blockwise", 32), ("splash", 128)])
def test_products_are_computed_again_only_as_asked(attention, seq_len):
    def count(remat):
        plan = planner(tiny.LLAMA, 2, seq_len, {"compute.remat": remat, "compute.scan": True}, cpus(1))
        plan.attention = attention
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            text = plan.program(plan.candidates[0]).lower().as_text()
        return sum(
            ("dot_general" in line or "meshwright_matmul" in line) and line.endswith(f"-> tensor<{2 * seq_len}x24xf32>")
            for line in text.splitlines()
        )

    assert (count("none"), count("full")) == (2, 4)  # The key and value projections.


def test_bfloat16_accumulation_stays_close_to_one_whole_batch():
    rows, settings = rows_with_targets([30, 3, 20, 17], 32), {"compute.dtype": "bfloat16"}
    whole, summed = (one_step(tiny.LLAMA, rows, settings | {"compute.micro_batch_size": size})[0] for size in (4, 1))
    for name, moment in whole["optimizer"].items():
        assert np.linalg.norm(summed["optimizer"][name] - moment) < 0.03 * np.linalg.norm(moment), name


def test_a_sharded_bfloat16_step_lowers_for_cuda():
    gpus = Hardware(tuple(jax.devices("cpu")), "gpu", "NVIDIA A100", 2**34)
    settings = {
        "mesh": "data=2,fsdp=2,model=2",
        "compute.scan": True,
        "compute.dtype": "bfloat16",
        "compute.micro_batch_size": 4,
    }
    plan = planner(tiny.LLAMA, 8, 128, settings, gpus)
    products = [
        line for line in plan.program(plan.candidates[0]).lower("cuda").as_text().splitlines() if "dot_general" in line
    ]
    assert products
    assert all("xbf16>, tensor" in line for line in products)
