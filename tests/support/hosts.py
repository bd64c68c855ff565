"""Real processes as hosts, on loopback."""

import contextlib
import random
import re
import signal
import subprocess
import sys
import time

import psutil

from meshwright.launch.process import free_port, host_flags
from meshwright.store.run_folder import RunFolder
from tests.support import tiny

MESHWRIGHT = [sys.executable, "-m", "meshwright"]
# The same run as `tiny.finetune` makes.
QUICK = (
    "--batch-size 4 --seq-len 32 --lr 1e-3 --platform cpu --set samples.max_tokens=0 --set data.validation_fraction=0"
)
_SEVERAL = "import sys; from meshwright.cli.main import run; sys.exit(max([run(x.split()) for x in sys.argv[1:]]))"


def on_hosts(*commands, folder=None):
    """Each host's lines, run in one process. Gives each host's status, output and log."""
    coordinator = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        processes = []
        for index, lines in enumerate(commands):
            flags = " ".join(host_flags(coordinator, len(commands), index))
            command = [sys.executable, "-c", _SEVERAL, *(f"{line} {flags} --join-timeout 200" for line in lines)]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            processes.append(subprocess.Popen(command, cwd=folder, text=True, **pipes))
            stack.callback(processes[-1].kill)
        streams = [each.communicate(timeout=600) for each in processes]
        return [(each.returncode, *both) for each, both in zip(processes, streams, strict=True)]


def wait_for(condition, process=None):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert (process is None or process.poll() is None) and time.monotonic() < deadline, "it ended or hung first"
        time.sleep(0.005)
    return result


def workers(run):
    """The live hosts that train into this folder, in their order."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if str(run) in words and words[1:4] == ["-m", "meshwright", "finetune"]:
            found.append((words[-1], process.pid, process))  # `launch` puts the host's number last.
    return [process for *_, process in sorted(found)]


def campaign(model, data, folder, num_faults, seed):
    """Kills, stops and terminates hosts under `launch`, and checks the run against an unbroken one.

    Gives what was done. Faults come while hosts start, while they save, and at any step.
    """
    chance, steps, log = random.Random(seed), 6 * num_faults + 6, folder / "log"

    def launch(name):
        line = f"launch --local 2 --max-restarts {num_faults} -- finetune {model} {data} --out {folder / name} {QUICK}"
        line += f" --steps {steps} --mesh fsdp=2 --checkpoint-every 2 --set dropout=0.1 --hang-timeout 20"
        with log.open("w") as file:
            return subprocess.Popen([*MESHWRIGHT, *line.split()], stdout=file, stderr=file)

    assert launch("unbroken").wait(60 + 2 * steps + 200) == 0, log.read_text()
    run, launcher, faults = RunFolder(folder / "broken"), launch("broken"), []
    try:
        for index in range(num_faults):
            number = (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP)[index % 3]
            moment = ("saving", "stepping", "starting", "saving", "stepping")[index % 5]
            whole = _strike(run, launcher, number, moment, chance)
            faults.append((number.name, moment, whole))
            wait_for(lambda count=index: log.read_text().count("Restarting") > count, launcher)
            assert (run.checkpoints.latest() or 0) >= whole
        assert launcher.wait(60 + 2 * steps + 200) == 0, log.read_text()
    finally:
        launcher.kill()
    assert workers(run.path) == [] and "DAMAGED" not in log.read_text()
    resumed = list(map(int, re.findall(r"Resuming +from step (\d+)", log.read_text())))
    assert resumed == sorted(resumed) and resumed[-1] >= faults[-1][2]
    assert tiny.metrics(run.path, "step") == list(range(1, steps + 1))
    for key in ("loss", "grad_norm", "trained_tokens"):
        assert tiny.metrics(run.path, key) == tiny.metrics(folder / "unbroken", key)
    return faults


def _strike(run, launcher, number, moment, chance):
    """Gives the newest checkpoint that was whole just before."""
    victim = chance.choice(wait_for(lambda: len(found := workers(run.path)) == 2 and found, launcher))
    if moment == "starting":
        time.sleep(chance.uniform(0, 4))
    else:
        before, saving = run.checkpoints.latest() or 0, run.path / "checkpoints"
        wait_for(lambda: (run.checkpoints.latest() or 0) > before, launcher)
        if moment == "saving":
            wait_for(lambda: any(saving.glob("*tmp*")), launcher)
        time.sleep(chance.uniform(0, 0.05 if moment == "saving" else 0.3))
    whole = run.checkpoints.latest() or 0
    victim.send_signal(number)
    return whole
