import contextlib
import threading

import openai
import pytest

from meshwright.registry import server_routes
from meshwright.serve.server import Server, ServerSettings
from tests.support.engines import deployed, scripted


@contextlib.contextmanager
def serving(folder, api_key=None, origins=()):
    settings = ServerSettings("tiny", "127.0.0.1", 0, api_key, 4, 4, 160, 10, origins)
    server = Server(deployed(folder), settings, server_routes())
    ready = threading.Event()
    thread = threading.Thread(target=server.run, args=(ready.set,))
    thread.start()
    try:
        assert ready.wait(60)
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key=api_key or "none", max_retries=0, timeout=60) as client:
            server.client = client
            yield server
    finally:
        server.stop()
        thread.join()


@pytest.fixture(scope="session")
def server(llama):
    with serving(llama) as running:
        yield running


@pytest.fixture
def own_server(llama):
    with serving(llama) as running:
        yield running


@pytest.fixture(scope="session")
def script():
    return "<img src=x>&灯🌊"


@pytest.fixture(scope="session")
def locked(tmp_path_factory, script):
    """Has the key `sesame`, and answers everything with the script."""
    with serving(
        scripted(tmp_path_factory.mktemp("scripted"), script), "sesame", ("https://friend.example",)
    ) as running:
        yield running
