"""That each failure gets its own cause: users' reports, errors that JAX really raises, and public logs."""

import json
import re
import subprocess
import sys
import traceback as tracing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.diagnose.catalogue import AREAS, causes
from meshwright.diagnose.explain import explain_text
from meshwright.diagnose.templates import WORDS_ONLY, Template
from meshwright.parallel.mesh import MeshShape, build_mesh
from tests.support.logs import HARMLESS, inside, traceback
from tests.support.shared import shared

ROOT = Path(__file__).parents[2]
REPORTS = [
    ("removed-jax-api", inside("chex", "AttributeError: module 'jax.random' has no attribute 'KeyArray'"), "chex uses"),
    ("tpu-in-use", "I0000 00:00:1.5 9 tpu_initializer_helper.cc:66] libtpu.so already in use by another process.", ""),
    ("tpu-in-use", traceback("RuntimeError: ABORTED: The TPU is already in use by process with pid 4711."), "4711"),
    ("libtpu-mismatch", "F tpu_executor_init_fns.inc:110] TpuTransferManager_ReadDynamicShapes not available in this library.", ""),
    ("cpu-fallback", "WARNING:absl:No GPU/TPU found, falling back to CPU. (Set TF_CPP_MIN_LOG_LEVEL=0)", ""),
    ("cpu-lacks-instructions", "Illegal instruction (core dumped)", "AVX"),
    ("jax-signature-changed", "(pid=81, ip=10.0.0.2) TypeError: __new__() missing 1 required positional argument: 'loops'", "workers"),
    ("keras-tensorflow-mismatch", traceback("ImportError: cannot import name 'LayerNormalization' from 'tensorflow.python.keras.layers.normalization'"), "LayerNormalization"),
    ("xmap-other-jax", traceback("TypeError: One of xmap results has an out_axes specification of ['batch', ...], but is actually mapped along more axes"), "sudo"),
    ("no-matching-distribution", "ERROR: No matching distribution found for ray[default]==1.4.1", "ray[default]==1.4.1"),
    ("noise-scale-division", traceback("ZeroDivisionError: float division by zero", "device_train.py"), "gradient_accumulation_steps"),
    ("download-failed", "Connecting to the-eye.eu (the-eye.eu)|192.0.2.1|:443... failed: Connection timed out.", "mirror"),
    ("jaxlib-interface-mismatch", inside("jax", "TypeError: Execute(): incompatible function arguments. The following argument types are supported:"), "old Python"),
    ("tpu-device-denied", traceback("RuntimeError: PERMISSION_DENIED: open(/dev/accel0): Operation not permitted: Operation not permitted"), "/dev/accel0"),
    ("xla-device-before-spawn", "Exception in device=TPU:3: Cannot replicate if number of devices (1) is different from 8", "1 of 8"),
    ("peers-missing", traceback("RuntimeError: mesh_service.cc:329 : Check failed: impl_->channel->WaitForConnected( now() + seconds(wait))"), "never started"),
    ("peer-died", traceback("RuntimeError: UNAVAILABLE: Socket closed"), "never started"),
    ("text-embedding-width", inside("imagen_pytorch", "RuntimeError: mat1 and mat2 shapes cannot be multiplied (256x768 and 1024x512)"), "T5"),
    ("tf-summary-on-tpu", traceback("AttributeError: Tensor.graph is undefined when eager execution is enabled."), "writer"),
    ("tf-summary-on-tpu", traceback("InvalidArgumentError: Unable to find the relevant tensor remote_handle: Op ID: 31, Output num: 0"), "writer"),
    ("tf-op-wrong-device", traceback("InvalidArgumentError: No OpKernel was registered to support Op 'AllToAll' used by {{node a}}"), "AllToAll"),
    ("tf-gather-in-replica", traceback("RuntimeError: tf.distribute.Strategy.gather method requires cross-replica context, use get_replica_context().all_gather() instead."), ""),
    ("tf-slice-out-of-bounds", traceback("ValueError: slice index 1 of dimension 0 out of bounds. for '{{node strided_slice}}'"), "replica count"),
]  # fmt: skip


@pytest.mark.parametrize(("cause", "log", "said"), REPORTS, ids=[each[0] for each in REPORTS])
def test_what_users_of_other_projects_reported(cause, log, said):
    finding = explain_text(f"{HARMLESS}{log}\n").findings[0]
    assert (finding.id, said in finding.cause) == (cause, True), finding
    assert log.strip().splitlines()[-1] in finding.evidence


def leak():
    kept = []
    jax.jit(kept.append)(1.0)
    return kept[0] + 1


def donate():
    x = jnp.ones(3)
    jax.jit(lambda x: x + 1, donate_argnums=0)(x)
    return np.asarray(x)


def find_nan():
    with jax.debug_nans(True):
        return jnp.log(-jnp.ones(2))


def guarded():
    with jax.transfer_guard("disallow"):
        return jnp.sin(np.ones(2))


def sharded(array, *axes):
    return jax.device_put(array, NamedSharding(build_mesh(MeshShape(data=8), jax.devices("cpu")), P(*axes)))


X = np.ones(3, np.float32)
MISTAKES = {
    "tracer-bool": lambda: jax.jit(lambda x: 1 if x > 0 else 2)(1.0),
    "tracer-needs-static": lambda: jax.jit(jnp.zeros)(3),
    "numpy-on-tracer": lambda: jax.jit(np.asarray)(X),
    "boolean-mask": lambda: jax.jit(lambda x: x[x > 0])(X),
    "dynamic-slice": lambda: jax.jit(lambda x, n: x[:n])(X, 2),
    "leaked-tracer": leak,
    "immutable-array": lambda: jnp.ones(2).__setitem__(0, 1),
    "unhashable-static": lambda: jax.jit(len, static_argnums=0)([1]),
    "not-a-jax-type": lambda: jax.jit(len)("text"),
    "loop-carry-mismatch": lambda: jax.lax.scan(lambda c, x: (c + X, None), X[0], X),
    "branch-mismatch": lambda: jax.lax.cond(True, lambda: X, lambda: X[:2]),
    "grad-of-while": lambda: jax.grad(lambda x: jax.lax.while_loop(lambda y: y < 9, lambda y: y * y, x))(2.0),
    "grad-needs-scalar": lambda: jax.grad(jnp.sin)(X),
    "grad-of-integers": lambda: jax.grad(jnp.sum)(1),
    "no-derivative": lambda: jax.grad(lambda x: jax.pure_callback(np.sin, X[0], x))(1.0),
    "shape-mismatch": lambda: jnp.ones(2) + jnp.ones(3),
    "dtype-mismatch": lambda: jax.lax.add(X, X.astype(np.int32)),
    "vmap-sizes": lambda: jax.vmap(jnp.add)(X, X[:2]),
    "pytree-mismatch": lambda: jax.tree.map(jnp.add, {"a": 1}, {"b": 1}),
    "unbound-axis": lambda: jax.jit(lambda x: jax.lax.psum(x, "batch"))(X),
    "donated-buffer": donate,
    "nan": find_nan,
    "bad-random-key": lambda: jax.random.normal(jax.random.split(jax.random.key(0))),
    "bad-index": lambda: jnp.ones(3)[[0, 1]],
    "array-in-condition": lambda: bool(jnp.ones(2)),
    "integer-overflow": lambda: jax.jit(jnp.sin)(2**40),
    "transfer-disallowed": guarded,
    "mesh-device-count": lambda: jax.make_mesh((64,), ("x",)),
    "sharding-not-divisible": lambda: sharded(X, "data"),
    "spec-rank": lambda: sharded(np.ones(8), "data", "fsdp"),
    "incompatible-devices": lambda: jnp.add(*(jax.device_put(X, each) for each in jax.devices("cpu")[:2])),
    "no-mesh": lambda: jax.jit(lambda x: jax.lax.with_sharding_constraint(x, P("data")))(X),
    "distributed-init-too-late": lambda: jax.distributed.initialize("127.0.0.1:9", 1, 0),
    "device-out-of-memory": lambda: jnp.ones(2**50, jnp.int8).block_until_ready(),
    "removed-jax-api": lambda: jax.random.KeyArray,
    "removed-numpy-api": lambda: np.float,
    "backend-not-installed": lambda: jax.devices("rocm"),
    "static-arguments": lambda: jax.jit(lambda x: x, static_argnames="y"),
    "not-callable": lambda: jax.grad(X),
    "scalar-needed": lambda: jax.lax.cond(X > 0, lambda: 1, lambda: 2),
    "scalar-iterated": lambda: list(jnp.ones(())),
    "dtype-unsupported": lambda: jax.lax.sin(np.int32(1)),
    "tangent-mismatch": lambda: jax.jvp(jnp.sin, (X,), (X[:2],)),
    "compiled-for-other-inputs": lambda: jax.jit(jnp.sin).lower(X).compile()(X[:2]),
    "mesh-axis-names": lambda: jax.sharding.Mesh(jax.devices("cpu"), ("data", "model")),
    "array-argument": lambda: jnp.sort(X, order="name"),
    "control-flow-arguments": lambda: jax.lax.scan(jnp.add, 0),
    "schedule-steps": lambda: optax.warmup_cosine_decay_schedule(0, 1, warmup_steps=10, decay_steps=5),
    "optimizer-needs-params": lambda: optax.add_decayed_weights(0.1).update(X, optax.EmptyState()),
    "optimizer-state": lambda: optax.adamw(1).update(X, optax.sgd(1).init(X), X),
    "optimizer-labels": lambda: optax.multi_transform({"a": optax.sgd(1)}, "b").init(X),
    "checkpoint-leaf-type": lambda: ocp.StandardCheckpointer().save(Path("step").absolute(), {"f": len}),
    "checkpoint-missing": lambda: ocp.CheckpointManager(Path("empty").absolute()).restore(3),
    "checkpoint-arguments": lambda: ocp.CheckpointManager(Path("run").absolute()).save(1),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_errors_that_this_jax_raises(cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Exception) as raised:
        MISTAKES[cause]()
    log = "".join(tracing.format_exception(raised.value))
    assert [each.id for each in explain_text(HARMLESS + log).findings[:1]] == [cause], log


@pytest.mark.parametrize(
    ("python", "name", "cause", "said"),
    [
        ("3.11", "tree_map", "removed-jax-api", "jax.tree.map"),
        ("3.11", "linear_util", "removed-jax-api", "jax<=0.4.23"),
        ("3.11", "shard_map", "jax-too-old", "came with JAX 0.6.1"),
        (
            "3.7",
            "linear_util",
            "name-not-loaded",
            "Every JAX for this Python",
        ),  # Every JAX that dropped it needs a later Python.
    ],
)
def test_a_missing_name_is_dated(python, name, cause, said):
    log = inside("flax", f"AttributeError: module 'jax' has no attribute '{name}'").replace("3.11", python)
    (finding,) = explain_text(log).findings
    assert (finding.id, said in finding.cause + finding.fix) == (cause, True), finding


def test_every_cause_is_whole_and_each_template_can_match():
    for cause in causes().values():
        assert cause.area in AREAS and cause.sources and set(cause.yields_to) <= causes().keys(), cause.id
        readable = set(re.findall(r"\{(\w+)", " ".join([*cause.match, *cause.details])))
        assert set(re.findall(r"\{(\w+)", " ".join(cause.specifics))) <= readable, cause.id
        for text in (*cause.match, *cause.details, *cause.needs, *cause.cancelled_by):
            line, template = re.sub(r"\{\w+\*?\}|\*", "x1", text).strip("^$"), Template(text)
            assert template.read(line) is not None, text
            assert template.words <= set(line.encode().translate(WORDS_ONLY).split()), text
    assert sum(any(re.search("/(issues|pull)/", url) for url in each.sources) for each in causes().values()) >= 80


def test_the_page_of_causes_is_current():
    page = subprocess.run([sys.executable, ROOT / "scripts/errors-page"], capture_output=True, check=True).stdout
    assert page == (ROOT / "docs/errors.md").read_bytes(), "run: scripts/errors-page > docs/errors.md"


# Where that file's name for a kind is not our id.
OUR_IDS = {
    "boolean-mask-under-jit": "boolean-mask",
    "checkpoint-already-exists": "checkpoint-exists",
    "checkpoint-topology-changed": "checkpoint-topology",
    "collective-not-run-by-all": "collective-not-joined",
    "cpu-only-install": "cpu-fallback",
    "cuda-library-shadowed": "cuda-library-not-loaded",
    "distributed-heartbeat-lost": "heartbeat-lost",
    "distributed-peers-missing": "peers-missing",
    "donated-buffer-reused": "donated-buffer",
    "ecosystem-too-old-for-jax": "removed-jax-api",
    "gcs-permission-denied": "bucket-denied",
    "gpu-memory-taken-by-other-framework": "gpu-memory-taken",
    "gpu-oom": "device-out-of-memory",
    "harmless": None,
    "immutable-array-assignment": "immutable-array",
    "mesh-shape-device-count": "mesh-device-count",
    "nccl-missing-or-old": "nccl-missing",
    "param-shape-mismatch": "weight-shape",
    "scan-carry-mismatch": "loop-carry-mismatch",
    "tf-op-unsupported-by-xla": "tf-op-unsupported",
    "tf-tpu-local-filesystem": "tf-local-files",
    "tpu-hbm-oom-compile": "tpu-out-of-memory-compiling",
    "tpu-hbm-oom-runtime": "tpu-out-of-memory-running",
    "tpu-process-addresses-env": "tpu-process-settings",
    "traced-value-needs-static": "tracer-needs-static",
    "tracer-bool-conversion": "tracer-bool",
    "unhashable-static-arg": "unhashable-static",
}


def test_logs_from_public_reports():
    cases = [json.loads(line) for line in shared("error-logs.jsonl").read_text().splitlines()]
    found = [next((each.id for each in explain_text(case["log"]).findings), None) for case in cases]
    assert found == [OUR_IDS.get(case["kind"], case["kind"]) for case in cases]
