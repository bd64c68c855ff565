"""Starts a server on loopback for a benchmark, and talks to it."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class Running(NamedTuple):
    port: int
    pid: int
    startup_s: float


class Timed(NamedTuple):
    text: str
    num_tokens: int
    first_token_s: float


def connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, timeout=600)


def get(port: int, path: str) -> tuple[int, str]:
    with contextlib.closing(connect(port)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


@contextlib.contextmanager
def running(command: Sequence[Any]) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    started = time.perf_counter()
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(arguments, stdout=log, stderr=log) as process:
        try:
            while not _ready(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{command} failed:\n{log.read()}")
                time.sleep(0.05)
            yield Running(port, process.pid, time.perf_counter() - started)
        finally:
            process.terminate()


def _ready(port: int) -> bool:
    with contextlib.suppress(ConnectionError):
        return get(port, "/health")[0] == 200
    return False


def post(port: int, path: str, body: dict) -> tuple[int, Any]:
    with contextlib.closing(connect(port)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def meshwright(*arguments: Any) -> contextlib.AbstractContextManager[Running]:
    return running([sys.executable, "-m", "meshwright", "serve", *arguments])


def stream(port: int, prompt: list[int], num_tokens: int) -> Timed:
    """A greedy reply of exactly this length."""
    body = {"prompt": prompt, "max_tokens": num_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    started, first, text, usage = time.perf_counter(), None, "", {}
    with contextlib.closing(connect(port)) as connection:
        sent = json.dumps(body | {"stream_options": {"include_usage": True}})
        connection.request("POST", "/v1/completions", sent, {"Content-Type": "application/json"})
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                event, first = json.loads(line[6:]), first or time.perf_counter() - started
                if "error" in event:
                    raise SystemExit(str(event)[:500])
                text += "".join(choice["text"] for choice in event["choices"])
                usage = event.get("usage") or usage
    if first is None or usage.get("completion_tokens") != num_tokens:
        raise SystemExit(f"Asked for {num_tokens} tokens, and got {usage}.")
    return Timed(text, num_tokens, first)
