"""A stand-in for gcloud's TPU commands, after Google's reference and gcloud's own `tpu_vm/ssh.py`.

A host is a folder, in which `ssh` really runs its command. The folder that `FAKE_CLOUD` names holds all the state, and
files there say what is to go wrong: each line of `faults.VERB` is the error of one call of that verb.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ.get("FAKE_CLOUD", ""))
NODE, REQUEST = CLOUD / "node.json", CLOUD / "request.json"


def take_line(file):
    first, *rest = (file.read_text().splitlines() if file.exists() else None) or [None]
    file.write_text("\n".join(rest))
    return first


def new_node(flags):
    node = {
        "state": "CREATING",
        "acceleratorType": flags["accelerator-type"],
        "runtimeVersion": flags.get("version") or flags["runtime-version"],
        "networkEndpoints": [{"ipAddress": "127.0.0.1"}] * 2,
    }
    NODE.write_text(json.dumps(node))
    for host in range(2):
        shutil.rmtree(CLOUD / f"host-{host}", ignore_errors=True)


def describe(file):
    if not file.exists():
        sys.exit("ERROR: (gcloud.compute.tpus.describe) NOT_FOUND: Resource was not found")
    print(text := file.read_text())
    file.write_text(text.replace("CREATING", "READY"))
    return json.loads(text)


def on_request(verb, name, flags):
    if verb == "create":
        REQUEST.write_text(json.dumps({"state": {"state": "WAITING_FOR_RESOURCES"}, "flags": flags}))
    elif verb == "delete":
        REQUEST.unlink()
        NODE.unlink(missing_ok=True)
    elif (request := describe(REQUEST))["state"]["state"] == "WAITING_FOR_RESOURCES":
        new_node(request["flags"])
        REQUEST.write_text(json.dumps({"state": {"state": "ACTIVE"}}))


def home(flags):
    if flags["worker"] == "all":
        sys.exit("ERROR: SSH Key is not present in the SSH agent.")
    if not NODE.exists() or json.loads(NODE.read_text())["state"] != "READY":
        sys.exit("ERROR: The TPU is not ready.")
    folder = CLOUD / f"host-{flags['worker']}"
    folder.mkdir(exist_ok=True)
    return folder


def ssh(flags):
    """A connection drops, in the middle of a line, at the first that holds the text in `drop.HOST`."""
    drop = CLOUD / f"drop.{flags['worker']}"
    variables = {name: value for name, value in os.environ.items() if not name.startswith("MY_")}
    for _ in range(10):
        with subprocess.Popen(
            flags["command"], shell=True, cwd=home(flags), env=variables, stdout=subprocess.PIPE
        ) as sh:
            for line in sh.stdout:
                if drop.exists() and drop.read_bytes() in line:
                    drop.unlink()
                    os.write(1, line[: len(line) // 2])
                    print("Retrying: SSH command error: [/usr/bin/ssh] exited with return code [255].", file=sys.stderr)
                    sh.kill()
                    break
                os.write(1, line)
            else:
                sys.exit(sh.wait())


def main(words):
    group, verb, *rest = words[words.index("tpus") + 1 :]
    names = [each for each in rest if not each.startswith("--")]
    flags = dict(each[2:].partition("=")[::2] for each in rest if each.startswith("--"))
    with (CLOUD / "calls").open("a") as calls:
        print(json.dumps(words), file=calls)
    if fault := take_line(CLOUD / f"faults.{verb}"):
        sys.exit(f"ERROR: (gcloud.compute.tpus.{group}.{verb}) {fault}")
    if group == "queued-resources":
        on_request(verb, names[0], flags)
    elif verb == "create":
        new_node(flags)
    elif verb == "describe":
        describe(NODE)
    elif verb == "delete":
        NODE.unlink()
    elif verb == "scp":
        for name in names[:-1]:
            shutil.copy(name, home(flags))
    else:
        ssh(flags)


if __name__ == "__main__":
    main(sys.argv[1:])
