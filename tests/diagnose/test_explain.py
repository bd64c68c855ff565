"""Which line of a log is taken for the root, whatever state the log is in."""

import gzip
import io
import json
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright.diagnose import log_lines
from meshwright.diagnose.explain import explain, explain_text
from tests.support.logs import HARMLESS, inside, traceback

OOM = inside("jax", "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2147483648 bytes.")
ECHO = inside("jax", "XlaRuntimeError: UNAVAILABLE: Socket closed")
UNKNOWN = traceback("KeyError: 'labels'", "/home/me/data.py", "/usr/lib/python3.11/json/decoder.py")


def ids(log):
    return [each.id for each in (explain_text(log) if isinstance(log, str) else explain(io.BytesIO(log))).findings]


def test_the_failure_comes_before_its_echoes_and_before_warnings():
    fallback = "WARNING:absl:No GPU/TPU found, falling back to CPU.\n"
    explanation = explain_text(HARMLESS + fallback + ECHO + OOM + ECHO)
    assert [each.id for each in explanation.findings] == ["device-out-of-memory", "peer-died", "cpu-fallback"]
    assert explanation.findings[0].cause.startswith("It asked for 2.0 GiB")
    assert (explanation.line, explanation.frame) == (25, "/home/me/train.py, line 12")


def test_of_joined_logs_the_earliest_by_the_clock_is_first():
    late = "E0102 10:00:09.000 7 a.cc:1] CUDA_ERROR_ILLEGAL_ADDRESS\n"
    early = "2026-01-02 10:00:01.5: E b.cc:2] No space left on device\n"
    assert ids(late + early) == ["disk-full", "cuda-illegal-address"]


@pytest.mark.parametrize("log", [UNKNOWN, ECHO + UNKNOWN, UNKNOWN + ECHO, HARMLESS + UNKNOWN + UNKNOWN])
def test_an_unknown_error_is_shown_with_the_users_frame(log):
    explanation = explain_text(log)
    assert (explanation.findings, explanation.error) == ([], "KeyError: 'labels'")
    assert explanation.frame == "/home/me/data.py, line 12"


def test_an_unknown_fatal_check_is_not_blamed_on_the_abort_that_follows():
    explanation = explain_text("F0102 10:00:00.1 7 novel.cc:9] Check failed: a == b\nAborted (core dumped)\n")
    assert (explanation.error, explanation.line) == ("novel.cc:9] Check failed: a == b", 1)
    assert [(each.id, each.confidence) for each in explanation.findings] == [("xla-internal-error", "likely")]
    assert [each.id for each in explanation.noticed] == ["crash"]


def test_quoted_source_is_not_a_failure():
    quoted = '---> 12     raise RuntimeError("jax requires jaxlib to be installed")\n     13 # CUDA out of memory\n'
    assert ids(quoted + UNKNOWN) == []


def test_healthy_logs_give_nothing(command):
    _, out, err = command("finetune MODEL STORY --out run --steps 2 --cpu-devices 1 --set samples.max_tokens=0")
    assert "Trained 2 steps" in out
    for log in (HARMLESS, err + out, ""):
        assert (ids(log), explain_text(log).error) == ([], None)


def each_line(form):
    return lambda log: "".join(form.format(line) for line in log.splitlines()).encode()


DAMAGE = {
    "colour": lambda log: log.replace("Out of", "\x1b[0;31mOut\x1b[0m of").encode(),
    "crlf": each_line("{}\r\n"),
    "progress bars": each_line(" 12%|##  | 3/25\r{}\n"),
    "ranks": each_line("[rank3]: {}\n"),
    "ray": each_line("\x1b[36m(Worker pid=7, ip=10.0.0.2)\x1b[0m {}\n"),
    "kubernetes": each_line("2026-01-02T10:00:00.123456789Z stderr F {}\n"),
    "notebook": lambda log: json.dumps({"traceback": [f"\x1b[0;31m{x}" for x in log.splitlines()]}, indent=1).encode(),
    "json lines": lambda log: json.dumps({"log": log}).encode(),
    "from a web page": lambda log: log.replace(" ", "\xa0").encode(),
    "utf-16": lambda log: log.encode("utf-16"),
    "junk": lambda log: bytes(range(256)) * 9000 + b"\n" + log.encode() + b"\xff\xfe\x00" * 9,
    "one enormous line": lambda log: b"ab 1" * 2**20 + log.splitlines()[-1].encode() + b" x" * 2**20,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_state_of_the_log_changes_nothing(damage):
    (finding,) = explain(io.BytesIO(DAMAGE[damage](OOM))).findings
    assert (finding.id, "2.0 GiB" in finding.cause) == ("device-out-of-memory", True)
    assert all(len(line) < 700 and "Out of memory" in line for line in finding.evidence)
    assert ids(DAMAGE[damage](HARMLESS)) == []


@given(st.integers(0, 700), st.sampled_from(["\n", "\r\n"]))
def test_where_blocks_are_cut_changes_nothing(padding, ending):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_lines, "_BLOCK_BYTES", 256)
        explanation = explain_text(f"{'.' * padding}\n{OOM}{ECHO}".replace("\n", ending))
    assert (explanation.findings[0].id, explanation.line) == ("device-out-of-memory", 7)
    assert explanation.frame == "/home/me/train.py, line 12"


def test_memory_does_not_grow_with_the_log(tmp_path):
    peaks = []
    for megabytes in (3, 7):
        (tmp_path / "log").write_text((HARMLESS + ECHO + UNKNOWN) * (megabytes * 2**20 // 1700) + OOM)
        tracemalloc.start()
        with (tmp_path / "log").open("rb") as file:
            assert explain(file).findings[0].id == "device-out-of-memory"
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**21


def test_the_command(command, tmp_path):
    (tmp_path / "a.log.gz").write_bytes(gzip.compress(OOM.replace("bytes.", "[red]\x1b]0;title\x07").encode()))
    status, out, _ = command("explain a.log.gz")
    assert status == 0
    assert all(part in out for part in ("ran out of memory", "[red]\\x1b]0;", "Fix: ", "Source: https://", "train.py"))
    (finding,) = json.loads(command("explain a.log.gz --json")[1])["findings"]
    assert finding.keys() >= {"id", "title", "cause", "fix", "evidence"} and finding["confidence"] == "confident"
    (tmp_path / "b.log").write_text(UNKNOWN)
    assert json.loads(command("explain b.log --json")[1])["findings"] == []
    assert all(part in command("explain b.log")[1] for part in ("not known", "KeyError", "data.py"))
    assert "libtpu_lockfile" in command("explain TPU-lock-file")[1]
    assert "tpu-lock-file" in command("explain --list")[1]
    (tmp_path / "cut.gz").write_bytes((tmp_path / "a.log.gz").read_bytes()[:-20])
    for argument, said in (
        ("tpu-inuse", "tpu-in-use"),
        (".", "is a folder"),
        ("cut.gz", "Cannot read cut.gz"),
        ("b.log --python none", "not a Python"),
        ("b.log --python /bin/false", "could not list"),
    ):
        status, _, err = command(f"explain {argument}")
        assert (status, said in err) == (2, True), err


@pytest.mark.parametrize("line", ["explain - --json", "doctor --json --python /bin/false"])
def test_diagnosing_imports_no_jax(line):
    script = "import sys; from meshwright.cli.main import run; run(sys.argv[1:]); sys.exit('jax' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script, *line.split()], input=OOM, capture_output=True, text=True)
    assert (result.returncode, len(json.loads(result.stdout)["findings"])) == (0, 1)


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (RuntimeError(OOM.splitlines()[-1]), "compute.micro_batch_size=1"),
        (OSError(28, "No space left on device"), "keep_checkpoints"),
        (RuntimeError("The TPU is already in use by process with pid 9"), "It is process 9"),
        (TypeError("JAX arrays are immutable"), "This is unexpected"),
        (AttributeError("'NoneType' object has no attribute 'shape'"), "This is unexpected"),
        (RuntimeError("INTERNAL: a novel complaint"), "This is unexpected"),
    ],
)
def test_our_own_failures_pass_through_the_catalogue(command, monkeypatch, error, said):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr("meshwright.api.load_language_model", fail)
    status, _, err = command("generate MODEL a")
    assert (status, said in " ".join(err.split())) == (1, True), err


def test_a_message_in_quoted_code_is_no_finding():
    log = """Traceback (most recent call last):
  File "sync.py", line 9, in wait
    check_same(code, f"sync_global_devices name mismatch at {name}")
JaxRuntimeError: UNKNOWN: Gloo AllGather failed: Read error [127.0.0.1]:5000: Connection reset by peer"""
    assert [each.id for each in explain_text(log).findings] == ["peer-died"]
