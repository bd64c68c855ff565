"""Clients that hold a connection or a reply and do nothing with it, and prompts that are far too long."""

import contextlib
import json
import socket
from urllib.parse import urlsplit

import pytest

from meshwright.serve import connections
from meshwright.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.requests import answer, eventually, send


def connect(server):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.settimeout(60)
    client.connect(("127.0.0.1", urlsplit(server.url).port))
    return client


@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HTTP/1.1\r\nHost: loc"])
def test_a_connection_that_sends_no_whole_request_is_closed(server, monkeypatch, sent):
    monkeypatch.setattr(connections, "HEAD_TIMEOUT_S", 0.1)
    with connect(server) as client:
        client.sendall(sent)
        with contextlib.suppress(ConnectionResetError):
            assert client.recv(1) == b""


def test_idle_connections_give_way_to_one_that_asks(server, monkeypatch):
    table = server._uvicorn.connections
    monkeypatch.setattr(table, "limit", 20)
    monkeypatch.setattr(connections, "HEAD_TIMEOUT_S", 600)
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(connect(server))
        assert answer(send(server.url, path="/health"))[0] == 200
        assert answer(send(server.url, {"prompt": "a", "max_tokens": 2}))[0] == 200
        assert len(table._open) <= 20


@pytest.mark.parametrize(("limit", "value"), [("UNREAD_TIMEOUT_S", 0.1), ("MAX_UNREAD", 0)])
def test_a_stream_that_nobody_reads_is_dropped(own_server, monkeypatch, limit, value):
    monkeypatch.setattr(connections, "UNREAD_TIMEOUT_S", 600)
    monkeypatch.setattr(connections, limit, value)
    own_server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
    table = own_server._uvicorn.connections._open
    body = json.dumps({"prompt": "a", "n": 8, "max_tokens": 100, "ignore_eos": True, "logprobs": 5, "stream": True})
    with connect(own_server) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert client.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: not table and not own_server.worker.handles)


@pytest.mark.parametrize("text", [tiny.prose(150_000), "a" * 900_000], ids=["words", "one word"])
@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_an_oversize_prompt_is_refused_after_its_opening(server, monkeypatch, route, text):
    sizes, encode = [], Tokenizer._with_offsets

    def counting(self, texts, opening):
        sizes.extend(map(len, texts))
        return encode(self, texts, opening)

    monkeypatch.setattr(Tokenizer, "_with_offsets", counting)
    monkeypatch.setattr(Tokenizer, "encode", lambda *_: pytest.fail("the whole prompt was tokenised"))
    body = {"prompt": text} if route == "completions" else {"messages": tiny.chat(text)}
    status, reply = answer(send(server.url, body, f"/v1/{route}"))
    assert (status, json.loads(reply)["error"]["code"]) == (400, "context_length_exceeded")
    assert 0 < sum(sizes) < len(text) / 8
