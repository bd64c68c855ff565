"""Bad requests, full queues, clients that leave, and stopping."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.serve.bodies import ChatBody, CompletionBody
from meshwright.serve.responses import ResponsesBody
from tests.support.requests import answer, eventually, metric, send

LONG = {"prompt": "a", "max_tokens": 100, "ignore_eos": True}
KEYS = [
    "role",
    "content",
    "text",
    "type",
    "name",
    "function",
    "parameters",
    "schema",
    "json",
    "regex",
    "format",
    "effort",
]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 3)
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from([10**400, "json_schema", "function_call", "reasoning", "allowed_tools", "required"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=5,
)


@contextlib.contextmanager
def paused(server):
    engine, go = server.worker.engine, threading.Event()
    engine.step = lambda: go.wait() and type(engine).step(engine)
    try:
        yield
    finally:
        del engine.step
        go.set()


@pytest.mark.parametrize(
    ("path", "good", "kind"),
    [
        ("/v1/completions", {"prompt": "a"}, CompletionBody),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, ChatBody),
        ("/v1/responses", {"input": "a"}, ResponsesBody),
    ],
)
@settings(max_examples=200)
@given(st.data())
def test_no_value_of_any_parameter_gives_a_500(server, path, good, kind, data):
    changes = data.draw(st.dictionaries(st.sampled_from([*kind.model_fields, kind.prompt_key]), VALUES, max_size=2))
    status, text = answer(send(server.url, good | {"max_tokens": 2} | changes, path))
    assert status in (200, 400), text
    assert ('{"error":' in text) == (status == 400)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"prompt": "a"', b"\xff{}", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"\\udc00": 1}'],
    ids=range(7),
)
def test_a_body_that_is_not_json_text_gets_400(server, body):
    status, text = answer(send(server.url, body))
    assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")


def test_an_oversized_body_gets_413_declared_or_not(server):
    assert answer(send(server.url, b"{", **{"Content-Length": str(2**20 + 1)}))[0] == 413
    assert answer(send(server.url, iter([b" " * 2**19] * 3)))[0] == 413


def test_a_full_queue_gets_429_and_clients_that_leave_free_it(server):
    cancelled, generated = metric(server, "texts_total", reason="cancelled"), metric(server, "generated_tokens_total")
    with paused(server):
        waiting = [send(server.url, LONG | {"n": 2, "stream": each % 2 == 0}) for each in range(4)]
        eventually(lambda: metric(server, "waiting_texts") == 8)
        assert answer(send(server.url, LONG))[0] == 429
        for connection in waiting:
            connection.close()
        eventually(lambda: metric(server, "texts_total", reason="cancelled") == cancelled + 8)
    assert answer(send(server.url, LONG | {"max_tokens": 3}))[0] == 200
    assert metric(server, "generated_tokens_total") == generated + 3
    eventually(lambda: metric(server, "running_texts") + metric(server, "cache_use_ratio") == 0)


def test_a_failed_step_is_reported_and_the_server_goes_on(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(server.worker.engine.runner, "start", lambda *_: 1 / 0)
        assert answer(send(server.url, LONG))[0] == 500
        assert "server_error" in answer(send(server.url, LONG | {"stream": True}))[1]
    assert answer(send(server.url, LONG))[0] == 200


def test_who_may_ask(server, locked):
    def status(running, path="/v1/models", **headers):
        return answer(send(running.url, path=path, **headers))[0]

    assert (status(server, Origin=server.url), status(server, Host="localhost:1"), status(server, "/v1/x")) == (
        200,
        200,
        404,
    )
    assert status(server, Origin="http://site.example") == status(server, Host="site.example") == 403
    assert status(server, Origin="null") == status(server, Host="[") == 403
    assert status(locked) == status(locked, "/metrics") == status(locked, Authorization="Bearer é") == 401
    assert status(locked, "/health") == status(locked, Host="site.example", Authorization="Bearer sesame") == 200


def test_a_second_request_to_stop_ends_replies_with_503(own_server):
    with paused(own_server):
        waiting = send(own_server.url, LONG)
        eventually(lambda: own_server.worker.engine.busy)
        own_server.stop()
        own_server.stop()
        assert answer(waiting)[0] == 503


@pytest.mark.slow
def test_the_command_drains_on_sigterm(llama):
    command = [
        sys.executable,
        "-m",
        "meshwright",
        "serve",
        llama,
        "--port=0",
        "--json",
        "--max-batch=4",
        "--cache-tokens=160",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            assert urlsplit(url).hostname == "127.0.0.1"
            response = send(url, LONG | {"n": 30, "stream": True}).getresponse()
            process.send_signal(signal.SIGTERM)
            text = response.read().decode()
            assert (text.count('"finish_reason": "length"'), text.endswith("[DONE]\n\n")) == (30, True)
            assert (process.wait(60), process.stdout.read()) == (0, "")
        finally:
            process.kill()
