"""Reduces an error, however it was printed, to its class, status code, vendor code, message and frames."""

import enum
import functools
import re
from dataclasses import dataclass

from meshwright.diagnose.log_lines import ERROR_LINE, FATAL_LINE, WARNING_LINE, Line
from meshwright.diagnose.tracebacks import Frame, frames_in
from meshwright.diagnose.wordings import module_raising

_CLASS_ENDINGS = "Error|Exception|NotFound|ProcessPool|Iteration|Interrupt|Timeout|Failure|Forbidden|Denied|Unavailable"
_EXCEPTION = re.compile(
    r"(?:(?<![\w./-])|(?<=\\n)|(?<=\.\.\.))"
    rf"((?:\w+\.){{0,12}}(?:(?:[A-Z]\w{{0,60}})(?:{_CLASS_ENDINGS})|Exception|(?<=errors\.)[A-Z]\w+|(?<=\.)Error))"
    r"(?:\(\w+\))?(?::(?:\s|$)|$)"
)
_ON_A_DEVICE = re.compile(r"Exception in device=\S+ ")  # torch_xla's launcher prints the message without its class.
_CHECK = re.compile(
    r"(?:[\w./-]{1,200}:\d+ ?[\]:] +)?(?:(?:Check|CHECK) failed|RET_CHECK fail|Non-OK-status)|LLVM ERROR"
)
_DEATH = re.compile(r"terminate called after throwing|Fatal Python error|Assertion `.{1,200}' failed")
_STATUS = re.compile(
    r"\b(RESOURCE.EXHAUSTED|INVALID.ARGUMENT|FAILED.PRECONDITION|DEADLINE.EXCEEDED|PERMISSION.DENIED|OUT.OF.RANGE"
    r"|ALREADY.EXISTS|NOT.FOUND|DATA.LOSS|INTERNAL|UNIMPLEMENTED|UNAVAILABLE|UNAUTHENTICATED|ABORTED|CANCELLED|UNKNOWN)"
    r"(?:: |$)",
    re.IGNORECASE,
)
_VENDOR_CODE = re.compile(
    r"\b(?:CUDA_ERROR|CU(?:DNN|BLAS|SOLVER|SPARSE)_STATUS|CUFFT|CUPTI_ERROR|HIP_ERROR)_[A-Z_]+"
    r"|\b(?:cudaError|hipError|miopenStatus)[A-Z_]\w+|\bnccl(?:[A-Z]\w+Error|InvalidUsage|InvalidArgument)"
    r"|\brocblas_status_\w+"
)
_COMPLAINT = re.compile(
    r"(?<!\b0 )\b(?:error|failed|failure|fatal|exception)\b(?!\W{1,3}\d)|\bunable to|\bcould not", re.I
)
_SOURCE_FILE = re.compile(r"[\w./-]{1,200}\.(?:cc|cpp|inc|h):\d+")
_NEXT_ENTRY = re.compile(
    r"^\s*$|^\W*File |Traceback \(|^\W*(?:[IWEF]\d{4} |\d{4}-\d\d-\d\d|INFO|WARN|ERROR)|stack trace|^[-=*]{5}|^\S+\$ "
)
_KILLED = re.compile(r"core dumped|^Aborted$|Segmentation fault|Killed|\bSIG[A-Z]{3}|exit(?:ed| ?code)")
_PROCESS_LABEL = re.compile(r"\[[a-z]* ?\d{1,5}\]|\(\w*\W?pid=\d+|\d{1,5}: ", re.IGNORECASE)
_STEP = re.compile(r"\b(?:step|iter(?:ation)?)\W{1,3}(\d{1,12})\b", re.IGNORECASE)
_STEPS_THAT_SHOW_LIFE = 5
_PYTHONS_OWN = {
    "AttributeError": r"has no attribute",
    "ImportError": r"cannot import name|No module named",
    "TypeError": r"unexpected keyword argument|positional argument|' object is not [a-z]+able|unsupported operand",
}
_MESSAGE_LINES = 6
_NOT_ON_JAX = ("torch", "tensorflow", "numpy.", "scipy.")  # JAX shares some of their wordings.
# These only pass on that something else failed.
_WRAPPER = re.compile(
    r"[\w.]*(ChildFailed|CalledProcess|ProcessExited|ProcessRaised|Signal|RayActor|ActorDied|RayTask|BrokenPipe|EOF)"
    r"|Exception: process \d"
)
_FROM_THE_RUNTIME = re.compile(
    r"XlaRuntime|JaxRuntime|Dist\w+Error|errors_impl|Check failed|\b(?:[A-Z_]{8,}:|(?i:cuda|gpu|tpu|xla|nccl|backend))"
)
# Every line that `parse` accepts has one of these, in lower case and with all but letters made spaces.
_ANCHOR_WORDS = (
    *("error", "exception", "fail", "fatal", "critical", "warn", "found", "processpool", "iteration", "interrupt"),
    *("timeout", "forbidden", "denied", "unavailable", "exhausted", "invalid argument", "exceeded", "internal"),
    *("unimplemented", "aborted", "non ok", "unable to", "could not", "terminate called", "data loss", "out of range"),
    *(f"{before}{level} " for level in "ewf" for before in " \n"),
)
ANCHORS = [each.encode() for each in _ANCHOR_WORDS]


class Gravity(enum.IntEnum):
    RAISED = 0  # An exception, or a check that ends the process.
    LOGGED = 1  # Logged as an error. The program may have gone on.
    MENTIONED = 2  # A warning, or a line that speaks of a failure.


@dataclass(frozen=True)
class Failure:
    line: Line
    gravity: Gravity
    start: int = 0  # Where it begins in its line, after any rank, time or progress bar.
    error_class: str | None = None

    @property
    def text(self) -> str:
        """Where line breaks were lost, up to the next entry of the log."""
        return re.split(r"(?<=.)[IWE]\d{4} \d\d:\d\d:\d\d\.\d+ ", self.line.text[self.start :], maxsplit=1)[0].strip()

    @functools.cached_property
    def continuation(self) -> list[str]:
        """The lines over which its message goes on."""
        lines: list[str] = []
        for each in self.line.after.split("\n")[1 : 1 + _MESSAGE_LINES]:
            if _NEXT_ENTRY.search(each) or (lines and _EXCEPTION.match(each)) or _starts_another(each):
                break
            lines.append(each)
        return lines

    @functools.cached_property
    def whole_text(self) -> str:
        """On one line, as a terminal or a web page may have broken it anywhere."""
        return " ".join(" ".join([self.text, *self.continuation]).replace("\\n", " ").split())

    @property
    def message(self) -> str:
        return _EXCEPTION.sub("", self.whole_text, count=1).strip() if self.error_class else self.whole_text

    @property
    def status(self) -> str | None:
        """Abseil's, which XLA spells in two ways and TensorFlow turns into a class. The innermost says most."""
        codes = [code for code in _STATUS.findall(self.whole_text) if code[0].isupper()]
        if self.error_class and self.error_class.endswith("Error"):
            words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.error_class.removesuffix("Error"))
            codes = codes or ([words] if _STATUS.fullmatch(words) else [])
        spelt = [code.upper().replace(" ", "_") for code in codes]
        return min(spelt, key=lambda code: code in ("UNKNOWN", "INTERNAL"), default=None)

    @property
    def vendor_code(self) -> str | None:
        found = _VENDOR_CODE.search(self.whole_text)
        return found and found[0]

    @functools.cached_property
    def frames(self) -> list[Frame]:
        return frames_in(self._traceback) if self.gravity is Gravity.RAISED else []

    @functools.cached_property
    def _traceback(self) -> str:
        """Where several processes print at once, only this one's lines."""
        label = _PROCESS_LABEL.match(self.line.text)
        above = self.line.before.splitlines(keepends=True)
        own = (each for each in above if not label or each.startswith(label[0]))
        return "".join(own) + self.line.text[: self.start]

    @property
    def is_the_users_own(self) -> bool:
        """Raised by a statement of theirs, and not by a call whose frames JAX has hidden."""
        last_statement = self._traceback.rpartition("File ")[2]
        return bool(self.frames and self.frames[-1].is_the_users and re.search(r"\b(raise|assert) ", last_statement))

    @functools.cached_property
    def module(self) -> str | None:
        """Where it was raised. JAX hides its own frames, so a known wording says more than the last frame."""
        if self.is_the_users_own:
            return None
        last = self.frames[-1].module if self.frames else None
        worded = module_raising(self.message)
        if not worded or (last and last.startswith(_NOT_ON_JAX)):
            return last
        packages = {"jax", *(each.package for each in self.frames)}
        may_be_hidden = not self.frames or "JAX" in self.line.after  # It says so when it has removed frames.
        return worded if may_be_hidden or worded.partition(".")[0] in packages else last

    @property
    def source_file(self) -> str | None:
        """Of compiled code."""
        found = _SOURCE_FILE.search(self.line.text)
        return found and found[0]

    @property
    def package(self) -> str | None:
        """The deepest installed package."""
        modules = [*(each.module for each in self.frames), self.module]
        return next((each.partition(".")[0] for each in reversed(modules) if each), None)

    @property
    def own_frame(self) -> Frame | None:
        return next((frame for frame in reversed(self.frames) if frame.is_the_users), None)

    @property
    def is_during_import(self) -> bool:
        return any(each.module and each.function == "<module>" for each in self.frames)

    @property
    def is_wrapper(self) -> bool:
        return bool(_WRAPPER.match(self.text))

    @property
    def is_relayed(self) -> bool:
        """Its traceback, with its class, usually follows."""
        return not self.error_class and bool(_ON_A_DEVICE.search(self.line.text))

    @property
    def is_from_the_runtime(self) -> bool:
        """As opposed to an ordinary mistake in Python."""
        return bool(_FROM_THE_RUNTIME.search(self.text))

    @property
    def was_handled(self) -> bool:
        """The program caught it, and failed in another way while it did, or went on to later steps."""
        return (
            self.was_survived or "During handling of the above exception" in self.line.after.partition("Traceback (")[0]
        )

    @functools.cached_property
    def was_survived(self) -> bool:
        """The next log of a joined file starts its steps again, and another host takes only one or two more."""
        reached = max(map(int, _STEP.findall(self.line.before)[-1:]), default=-1)
        after = sorted({int(each) for each in _STEP.findall(self.line.after)})
        return len(after) >= _STEPS_THAT_SHOW_LIFE and after[0] >= reached


def _starts_another(text: str) -> bool:
    return bool(_EXCEPTION.match(text) or _DEATH.search(text) or _KILLED.search(text))


def _exception(line: Line) -> Failure | None:
    # A traceback that was pasted on one line ends in its exception, after code that may raise others.
    frames = list(re.finditer(r'File "[^"]{1,300}", line \d+', line.text))
    found = _EXCEPTION.search(line.text, frames[-1].end() if frames else 0)
    if (
        not found
        or (line.is_source and not frames)
        or "Exception ignored" in line.before[-1500:].rpartition("Error")[2]
    ):
        return None
    prefix = Line(0, line.text[: found.start()])
    failure = Failure(line, Gravity.RAISED, found.start(), found[1].rpartition(".")[2])
    stands_alone = not prefix.text.strip("E ")
    if stands_alone or failure.frames or (":" in found[0] and not prefix.is_quiet):
        return failure
    return None


def parse(line: Line) -> Failure | None:
    """None for a line that tells of no failure."""
    if failure := _exception(line):
        return failure
    if line.is_source or line.is_information or frames_in(line.text):
        return None
    if found := _ON_A_DEVICE.search(line.text):
        return Failure(line, Gravity.RAISED, found.end())
    if WARNING_LINE.search(line.text):
        return Failure(line, Gravity.MENTIONED)
    if found := _CHECK.search(line.text) or _DEATH.search(line.text):
        return Failure(line, Gravity.RAISED, found.start())
    if FATAL_LINE.search(line.text):
        return Failure(line, Gravity.RAISED)
    coded = Failure(Line(line.number, line.text), Gravity.LOGGED)
    if ERROR_LINE.search(line.text) or coded.status or coded.vendor_code:
        return Failure(line, Gravity.LOGGED)
    is_code = line.text.startswith(("  ", "\t"))
    return Failure(line, Gravity.MENTIONED) if _COMPLAINT.search(line.text) and not is_code else None


def parse_bare(line: Line) -> Failure | None:
    """A message that was copied without its class is known only by its wording, or by the file that it names."""
    error_class = next((name for name, pattern in _PYTHONS_OWN.items() if re.search(pattern, line.text)), None)
    failure = Failure(line, Gravity.LOGGED, error_class=error_class)
    is_known = error_class or module_raising(line.text) or failure.source_file
    return failure if is_known and not line.is_quiet and not line.is_source else None
