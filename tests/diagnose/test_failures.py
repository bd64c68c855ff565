"""That an error is found and taken apart however it was printed, and answered by its family if nothing matches it."""

import dataclasses
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright.diagnose.catalogue import causes
from meshwright.diagnose.explain import explain_text
from meshwright.diagnose.families import family_rules
from tests.support.logs import HARMLESS, PACKAGES, inside, traceback

FRAME = f'File "{PACKAGES}/gadget/core.py", line 3, in run raise OddError(f"a novel {{kind}}")'
FORMS = {
    "unfiltered": "jax._src.traceback_util.UnfilteredStackTrace: OddError: a novel complaint",
    "after a progress bar": " 12%|##  | 3/25 [00:01<00:09, 2.4it/s]OddError: a novel complaint",
    "after dots": "Compiling...OddError: a novel complaint",
    "on one line": f"Traceback (most recent call last): {FRAME} OddError: a novel complaint",
    "quoted": "> **OddError: a novel complaint",
    "in JSON": '{"log": "Traceback (most recent call last):\\nOddError: a novel complaint',
    "wrapped": "OddError: a novel\ncomplaint",
    "below its class": "OddError:\na novel complaint",
    "pytest": "E       gadget.errors.OddError: a novel complaint",
}


@pytest.mark.parametrize("form", FORMS)
def test_an_exception_in_any_form(form):
    parsed = explain_text(f"{HARMLESS}{FORMS[form]}\n").parsed
    assert (parsed.line, parsed.error_class, parsed.message, parsed.raised) == (
        13,
        "OddError",
        "a novel complaint",
        True,
    )


@pytest.mark.parametrize(
    ("line", "raised"),
    [
        ("Check failed: a novel complaint", True),
        ("Exception in device=TPU:6: a novel complaint", True),
        ("F0102 10:00:00.1 7 gadget.cc:9] a novel complaint", True),
        ("E0102 10:00:00.1 7 gadget.cc:9] a novel complaint", False),
        ("2026-01-02 10:00:00.1: W external/gadget.cc:9] a novel complaint", False),
        ("  (1) Unimplemented: a novel complaint", False),
    ],
)
def test_an_error_without_a_class(line, raised):
    explanation = explain_text(f"{HARMLESS}{line}\nstep 2\n")
    assert (explanation.line, explanation.parsed.raised) == (13, raised)
    assert "a novel complaint" in explanation.error


def test_the_parts_of_an_error():
    error = "jaxlib._jax.XlaRuntimeError: UNKNOWN: Failed precondition: it gave CUDNN_STATUS_NOVEL"
    assert dataclasses.asdict(explain_text(inside("gadget", error)).parsed) == {
        "line": 6,
        "error_class": "XlaRuntimeError",
        "status": "FAILED_PRECONDITION",
        "vendor_code": "CUDNN_STATUS_NOVEL",
        "message": error.partition(": ")[2],
        "package": "gadget",
        "raised": True,
    }


def test_an_exception_outranks_logged_errors_and_one_that_was_handled():
    handled = traceback("KeyError: 'cache'") + "\nDuring handling of the above exception, another exception occurred:\n"
    explanation = explain_text(f"E0102 10:00:00.1 7 a.cc:9] noise\n{handled}{traceback('OddError: real')}")
    assert explanation.error == "OddError: real"


def test_one_wording_accounts_for_each_process_that_printed_it():
    log = "Status: Aborted: Session 1def is not found.\n\nException in device=TPU:6: Aborted: Session 9bc is not found."
    assert [each.id for each in explain_text(log).findings] == ["tpu-session-lost"]


def test_a_level_that_a_message_speaks_of_is_not_its_own():
    log = "E0102 10:00:00.1 7 a.cc:9] INTERNAL: NCCL gave up (run with NCCL_DEBUG=WARN or NCCL_DEBUG=INFO)"
    assert [each.id for each in explain_text(log).findings] == ["nccl-failed"]


@pytest.mark.parametrize(
    "line",
    ["No checkpoint found, starting from scratch", "Op(s) not lowered: aten::odd", "retried: Too many open files"],
)
def test_an_everyday_line_does_not_hide_the_error(line):
    assert explain_text(f"{line}\n{traceback('ZeroDivisionError: odd')}").error == "ZeroDivisionError: odd"
    memory = traceback("RuntimeError: Ran out of memory in memory space hbm")
    assert explain_text(f"{line}\n{memory}").findings[0].id == "tpu-out-of-memory-compiling"


def steps(first, last):
    return "".join(f"step {number} loss 2.5\n" for number in range(first, last))


def test_an_error_that_the_program_survived_yields_to_the_one_that_ended_it():
    memory = inside("jax", "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory")
    fatal = traceback("KeyError: 'labels'")
    assert explain_text(steps(0, 9) + memory + steps(9, 99) + fatal).error == "KeyError: 'labels'"
    assert explain_text(steps(0, 9) + memory + steps(9, 99)).findings[0].confidence == "likely"
    joined = explain_text(steps(0, 9) + memory + steps(0, 9) + fatal)
    assert (joined.findings[0].confidence, joined.last_error.error_class) == ("confident", "KeyError")


def test_the_users_own_check_is_not_put_down_to_a_library():
    message = "ValueError: scan got no values to scan over"
    assert explain_text(traceback(message).replace("work()", "raise ValueError(text)")).findings == []
    assert explain_text("ValueError: batch size 30 is not divisible by 8 workers").findings == []


def test_of_hosts_that_print_at_once_the_frame_is_that_hosts():
    first, second = traceback("OddError: a", "/me/model.py"), traceback("EOFError: b", "/me/ckpt.py")
    pairs = zip(first.splitlines(), second.splitlines(), strict=True)
    assert explain_text("".join(f"[rank0]: {a}\n[rank1]: {b}\n" for a, b in pairs)).frame == "/me/model.py, line 12"


def test_lines_that_only_look_like_errors_are_named_as_harmless():
    explanation = explain_text(HARMLESS)
    assert (explanation.findings, explanation.parsed) == ([], None)
    assert {causes()[each.id].level for each in explanation.noticed} == {"harmless"}


@given(st.data())
def test_where_a_message_was_wrapped_changes_nothing(data):
    message = "TypeError: Gradient only defined for scalar-output functions. Output had shape: (3,)."
    words = message.split()
    gaps = data.draw(st.sets(st.integers(0, len(words) - 1), max_size=4))
    log = "".join(word + ("\n" if index in gaps else " ") for index, word in enumerate(words))
    assert [each.id for each in explain_text(traceback(log)).findings] == ["grad-needs-scalar"]


@given(st.lists(st.sampled_from([*FORMS.values(), *HARMLESS.split(), "\n", "\n  ", ":", "'"]) | st.text(max_size=4)))
def test_any_text_is_answered_with_one_of_its_own_lines(pieces):
    log = " ".join(pieces)
    assert 1 <= (explain_text(log).line or 1) <= len(re.split(r"\r\n|[\r\n]", log))


FAMILIES = [
    ("gpu-library-failed", traceback("XlaRuntimeError: UNKNOWN: CUBLAS_STATUS_NOVEL")),
    ("gpu-driver-failed", "E0102 10:00:00.1 7 a.cc:9] it gave CUDA_ERROR_NOVEL"),
    ("resource-exhausted", "Exception in device=TPU:6: Resource exhausted: a novel pool"),
    ("peer-unavailable", traceback("tensorflow.python.framework.errors_impl.UnavailableError: a novel complaint")),
    ("torch-xla-refused", traceback("RuntimeError: torch_xla/csrc/helpers.cpp:9 : Check failed: novel")),
    ("versions-out-of-step", inside("gadget", "TypeError: a novel complaint").replace("in run", "in <module>")),
    ("nnx-misused", traceback("ValueError: a novel complaint", f"{PACKAGES}/flax/nnx/graph.py")),
    # No frames: the wording tells the module.
    ("control-flow-arguments", "ValueError: scan got no values to scan over and `length` not provided."),
    ("haiku-misused", "ValueError: hk.Embed must be supplied either with an initial `embedding_matrix` or with sizes."),
    ("array-argument", "The 'out' argument to jnp.mean is not supported."),
]


@pytest.mark.parametrize(("cause", "log"), FAMILIES, ids=[each[0] for each in FAMILIES])
def test_an_unknown_error_gets_its_family_as_likely(cause, log):
    explanation = explain_text(log)
    assert [(each.id, each.confidence) for each in explanation.findings] == [(cause, "likely")]
    assert explanation.error in log


def test_every_cause_can_be_given():
    by_family = {each.cause for each in family_rules()}
    by_versions = {"name-unknown", "name-not-loaded", "install-mixed", "log-outdated"}
    assert by_family <= causes().keys()
    assert {each.id for each in causes().values() if not each.match} <= by_family | by_versions


def test_a_known_error_after_an_unknown_one_is_not_certain():
    known = traceback("OSError: [Errno 28] No space left on device")
    assert explain_text(known).findings[0].confidence == "confident"
    assert explain_text(traceback("OddError: novel") + known).findings[0].confidence == "likely"


def test_a_flax_apply_error_is_not_blamed_on_a_checkpoint():
    for name in ("ApplyScopeInvalidVariablesTypeError", "ScopeParamNotFoundError", "ScopeParamShapeError"):
        (finding,) = explain_text(inside("flax", f"flax.errors.{name}: ...")).findings
        assert "checkpoint" not in (finding.title + finding.cause + finding.fix).lower()


# Only JAX prints these, or they are about JAX whoever prints them.
ONLY_OF_JAX = re.compile(r"jax|plugin|colab|extra|backend|config|fallback|too-old|warning|too-late|hosts-|addressable")


def test_a_torch_user_gets_no_advice_about_jax():
    shared = [each for each in causes().values() if each.area in ("gpu", "tpu", "memory", "hosts")]
    for cause in (each for each in shared if each.match and not ONLY_OF_JAX.search(each.id)):
        line = re.sub(r"\{\w+\*?\}|\*", "1", cause.match[0]).strip("^$")
        for finding in explain_text(inside("torch_xla", f"RuntimeError: {line}")).findings:
            assert not re.search(r"jax[\[._]|(?:upgrade|newest) jax", finding.fix, re.IGNORECASE), finding
    assert "jax[" in explain_text(inside("jax", "RuntimeError: libtpu not found")).findings[0].fix
