import contextlib
import shutil
import threading

import openai
import pytest

from meshwright.registry import server_routes
from meshwright.serve.language import LanguageServer
from meshwright.serve.server import ServerSettings
from tests.support.agents import forecast, save_forecaster
from tests.support.engines import deployed, puppet, scripted
from tests.support.references import require

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    playwright, program = require("playwright.sync_api"), shutil.which("chromium")
    if program is None:
        pytest.skip("needs chromium on PATH")
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=program, args=_QUIET) as launched,
    ):
        yield launched


def serving(folder, api_key=None, origins=(), cache_tokens=160):
    settings = ServerSettings("tiny", "127.0.0.1", 0, api_key, 4, 4, cache_tokens, 10, origins)
    return running(LanguageServer(deployed(folder), settings, server_routes()))


@contextlib.contextmanager
def running(server):
    api_key = server.access.api_key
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
    with serving(llama) as server:
        yield server


@pytest.fixture
def own_server(llama):
    with serving(llama) as server:
        yield server


@pytest.fixture(scope="session")
def script():
    return "<img src=x>&灯🌊"


@pytest.fixture(scope="session")
def locked(tmp_path_factory, script):
    """Has the key `sesame`, and answers everything with the script."""
    with serving(
        scripted(tmp_path_factory.mktemp("scripted"), script), "sesame", ("https://friend.example",)
    ) as server:
        yield server


@pytest.fixture(scope="session")
def forecaster(tmp_path_factory):
    folder = save_forecaster(tmp_path_factory.mktemp("forecaster"))
    with serving(folder, cache_tokens=2048) as server, puppet(server.worker.engine, forecast):
        yield server
