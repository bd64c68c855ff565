"""The real llama.cpp, found by its `llama-server` on PATH: its logits, its tokens and its chat replies."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import jax
import numpy as np
import pytest

import meshwright

_TIMEOUT_S = 300


def export(model, folder, dtype="float32", **options):
    return meshwright.export(model, folder, format="gguf", dtype=dtype, **options) / "model.gguf"


def _server_program():
    if not (found := shutil.which("llama-server")):
        pytest.skip("needs llama.cpp on PATH: micromamba install -c conda-forge llama.cpp")
    return Path(found).resolve()


@functools.cache
def _probe():
    """Compiled against the installation's own header, whose structs change between releases."""
    prefix = _server_program().parents[1]
    if not ((prefix / "include/llama.h").exists() and shutil.which("cc")):
        pytest.skip("needs a C compiler, and llama.cpp's header and library beside its programs")
    program = Path(os.environ["MESHWRIGHT_CACHE"], "llama-probe")
    linking = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-Wl,--allow-shlib-undefined", "-lllama", "-lggml"]
    subprocess.run(["cc", Path(__file__).with_suffix(".c"), f"-I{prefix}/include", *linking, "-o", program], check=True)
    return program


def _ask(question, file, given=b""):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    ran = subprocess.run(
        [_probe(), question, file], input=given, capture_output=True, timeout=_TIMEOUT_S, env=environment
    )
    assert ran.returncode == 0, ran.stderr.decode(errors="replace")[-2000:]
    return ran.stdout


def logprobs(file, tokens):
    logits = np.frombuffer(_ask("logits", file, np.array(tokens, np.int32).tobytes()), np.float32)
    return np.asarray(jax.nn.log_softmax(logits.reshape(len(tokens), -1)))


def tokenize(file, texts):
    """With any BOS that the file asks for, and with control tokens read as such."""
    lines = _ask("tokens", file, "".join(f"{text}\0" for text in texts).encode()).splitlines()
    return [list(map(int, line.split())) for line in lines]


def vocabulary(file):
    """The bytes that each token adds to a reply, and the tokens that end one."""
    lines = _ask("vocab", file).decode().splitlines()
    stops = {token for token, line in enumerate(lines) if line[0] == "1"}
    return [bytes.fromhex(line[1:]) for line in lines], stops


@contextlib.contextmanager
def serving(file):
    """Yields `post(path, **body)` for a llama-server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode())
        with opener.open(request, timeout=_TIMEOUT_S) as response:
            return json.load(response)

    command = [_server_program(), "-m", file, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--jinja", "--ctx-size", "512", "--parallel", "1", "--threads", "1", "--no-warmup"]
    log = file.with_name("server.log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + _TIMEOUT_S
            while not _is_ready(post):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
                time.sleep(0.1)
            yield post
        finally:
            server.kill()


def _is_ready(post):
    try:
        return bool(post("/tokenize", content="a"))
    except OSError:
        return False
