import gc
import os
import shlex
import tempfile
from pathlib import Path

import pytest

# Before anything imports JAX or a cloud client. Commands that tests start inherit these.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Most of the suite's time is spent compiling tiny programs, which gain nothing from LLVM's optimiser.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" * (os.environ["JAX_PLATFORMS"] == "cpu"))
_CACHE = tempfile.TemporaryDirectory(prefix="meshwright-tests-")
os.environ.update(MESHWRIGHT_CACHE=_CACHE.name, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_CACHE.name}/compiled")  # The first process's serves them all.
_KERNELS = Path(os.environ.setdefault("MESHWRIGHT_TEST_KERNELS", f"{_CACHE.name}/shared-kernels"))  # And so do these.
_KERNELS.mkdir(exist_ok=True)
Path(_CACHE.name, "kernels").symlink_to(_KERNELS)
os.environ.update(JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1")
os.environ.update(TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(STORAGE_EMULATOR_HOST="http://127.0.0.1:9", TENSORSTORE_GCS_HTTP_URL="http://127.0.0.1:9")
os.environ.update(FSSPEC_GS='{"token": "anon"}', GOOGLE_AUTH_TOKEN_FOR_TESTING="none")
os.environ.update(GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")  # Or it asks Google, over gRPC, what kind a bucket is.
os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0")  # Or `datasets` reports each load of a local file.

import hypothesis  # noqa: E402
import jax  # noqa: E402
import jaxtyping  # noqa: E402

import tests.support.shapes  # noqa: E402, F401

_ANNOTATED = [f"meshwright.{name}" for name in ("kernels", "nn", "models", "tasks", "engine.sampling")]
jaxtyping.install_import_hook(_ANNOTATED, "tests.support.shapes.checked")

from meshwright import MeshwrightError  # noqa: E402
from meshwright.cli.main import run  # noqa: E402
from meshwright.parallel.devices import simulate_devices  # noqa: E402
from tests.support import references, tiny  # noqa: E402
from tests.support.buckets import bucket, s3  # noqa: E402, F401

pytest_plugins = ["tests.support.fixtures", "tests.support.selection"]

gc.set_threshold(50_000)  # As the command does.
simulate_devices(8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.devices()  # Fixes the count, whichever test comes first.
del os.environ["PJRT_NPROC"]  # Commands that tests start choose their own.
hypothesis.settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_unconfigure():
    _CACHE.cleanup()


@pytest.fixture(autouse=True)
def tidy_memory():
    """Each compiled program holds memory maps, and XLA crashes when a process reaches the system's limit.

    What outlives a test is mostly JAX's caches. Frozen, they are not walked again whenever a run collects its garbage.
    """
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU, and JAX_PLATFORMS=cuda,cpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except MeshwrightError as error:
        if item.get_closest_marker("hub") and "hub did not serve it" in error.problem:
            pytest.skip(error.problem)
        raise


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A folder with a tiny random Llama, whose tokenizer adds BOS and has a chat template."""
    return tiny.save_model(tmp_path_factory.mktemp("llama"), tiny.LLAMA)


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("gpt2"), tiny.GPT2, bos=False)


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text(tiny.prose(600))
    return path


@pytest.fixture(scope="session")
def peers(tmp_path_factory):
    return references.Peers(tmp_path_factory.mktemp("references"))


@pytest.fixture
def command(capsys, llama, story, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(line):
        status = run([{"MODEL": str(llama), "STORY": str(story)}.get(word, word) for word in shlex.split(line)])
        return status, *capsys.readouterr()

    return call
