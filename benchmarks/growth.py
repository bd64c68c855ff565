"""Time and peak memory for small inputs that unpack into large ones, and for clients that misbehave.

    python benchmarks/growth.py

Prints Markdown tables, and fails if a case takes 1 GB. Needs the `vision` and `serve` extras.
"""

import contextlib
import gzip
import json
import multiprocessing
import resource
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import servers
from measure import measure
from PIL import Image

MESHWRIGHT = [sys.executable, "-m", "meshwright"]
MOST_GIB = 1e9 / 2**30
NUM_IDLE, NUM_OVERSIZE, NUM_UNREAD = 1100, 32, 100


def write_files(folder: Path) -> None:
    for name, mode, side in (("plain", "1", 11_500), ("clear", "RGBA", 10_000), ("whole", "RGBA", 5_000)):
        for number in range(6):
            path = folder / name / f"class{number % 2}" / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new(mode, (side, side - number)).save(path)
    record = {"prompt": "Tell me of the sea.", "completion": " wave after wave" * 1_250_000}
    (folder / "long.jsonl").write_text(json.dumps(record))
    (folder / "empty.json.gz").write_bytes(gzip.compress(b"[" + b"{}," * 80_000_000 + b"{}]"))
    (folder / "nested.json.gz").write_bytes(gzip.compress(b'[{"text": "a", "b": [' + b"{}," * 80_000_000 + b"{}]}]"))


def measure_files(folder: Path) -> list[float]:
    # In another process, since a child's peak counts the memory that its parent had.
    writer = multiprocessing.Process(target=write_files, args=[folder])
    writer.start()
    writer.join()
    images, text = ["train", "coatnet-tiny"], ["finetune", "openai-community/gpt2"]
    cases = {
        "Six one-bit PNGs of 132 million pixels": [*images, f"data.path={folder / 'plain'}"],
        "Six transparent PNGs of 100 million pixels": [*images, f"data.path={folder / 'clear'}"],
        "Six of 25 million, the most that is not shrunk": [*images, f"data.path={folder / 'whole'}"],
        "One completion of 20 MB": [*text, folder / "long.jsonl"],
        "A `.json.gz` of 80 million empty records": [*text, folder / "empty.json.gz"],
        "The same, inside one record": [*text, folder / "nested.json.gz"],
    }
    print("| Input | Outcome | Seconds | Peak GiB |\n|---|---|---|---|")
    peaks = []
    for name, command in cases.items():
        found = measure([*MESHWRIGHT, *command, "--show-batch"], {"MESHWRIGHT_CACHE": str(folder / "cache")}, (0, 2))
        print(f"| {name} | {'Refused' if found.status else 'Read'} | {found.seconds:.0f} | {found.peak_gib:.2f} |")
        peaks.append(found.peak_gib)
    return peaks


def post(port: int, body: dict) -> socket.socket:
    """Sends a request, and reads nothing."""
    content = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", port))
    client.sendall(head.encode() + content)
    return client


def wait_for_closing(server: servers.Running) -> None:
    process = psutil.Process(server.pid)
    while sum(each.status == psutil.CONN_ESTABLISHED for each in process.net_connections()) > 1:
        time.sleep(0.5)


def stay_idle(server: servers.Running) -> None:
    with contextlib.ExitStack() as stack:
        for _ in range(NUM_IDLE):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        wait_for_closing(server)


def send_oversize(server: servers.Running) -> None:
    def send(_: int) -> bytes:
        with post(server.port, {"prompt": "a b " * 250_000}) as client:
            return client.recv(12)

    with ThreadPoolExecutor(NUM_OVERSIZE) as pool:
        if (answers := set(pool.map(send, range(NUM_OVERSIZE)))) != {b"HTTP/1.1 400"}:
            raise SystemExit(f"Oversize prompts got {answers}.")


def leave_unread(server: servers.Running) -> None:
    body = {"prompt": "a", "max_tokens": 120, "ignore_eos": True, "stream": True, "logprobs": 20, "n": 2}
    with contextlib.ExitStack() as stack:
        for _ in range(NUM_UNREAD):
            stack.enter_context(post(server.port, body))
        wait_for_closing(server)


def watch(server: servers.Running, clients: Callable[[servers.Running], None]) -> tuple[float, float, float]:
    """The seconds until the server is rid of the clients, its slowest answer to /health, and its peak GiB."""
    process, started, slowest, peak = psutil.Process(server.pid), time.perf_counter(), 0.0, 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(clients, server)
        while not running.done():
            asked = time.perf_counter()
            if servers.get(server.port, "/health")[0] != 200:
                raise SystemExit("/health failed.")
            slowest, peak = max(slowest, time.perf_counter() - asked), max(peak, process.memory_info().rss)
            time.sleep(0.05)
        running.result()
    return time.perf_counter() - started, slowest, peak / 2**30


def measure_server(folder: Path) -> list[float]:
    (folder / "text.txt").write_text("The keeper lit the lamp. " * 2000)
    training = ["train", "decoder-tiny", f"data.path={folder / 'text.txt'}", "steps=1", "--out", folder / "run"]
    measure([*MESHWRIGHT, *training], {})
    cases = {
        f"{NUM_IDLE:,} that send nothing": stay_idle,
        f"{NUM_OVERSIZE} prompts of 1 MB at once": send_oversize,
        f"{NUM_UNREAD} streams that nobody reads": leave_unread,
    }
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * NUM_IDLE, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    peaks = []
    with servers.running([*MESHWRIGHT, "serve", folder / "run"]) as server:
        print(f"\nThe server takes {psutil.Process(server.pid).memory_info().rss / 2**30:.2f} GiB at rest.\n")
        print("| Clients | All closed after, s | Slowest `/health`, s | Peak GiB |\n|---|---|---|---|")
        for name, clients in cases.items():
            seconds, slowest, peak = watch(server, clients)
            print(f"| {name} | {seconds:.0f} | {slowest:.2f} | {peak:.2f} |", flush=True)
            peaks.append(peak)
    return peaks


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        peaks = measure_files(Path(folder)) + measure_server(Path(folder))
    sys.exit(max(peaks) >= MOST_GIB)


if __name__ == "__main__":
    main()
