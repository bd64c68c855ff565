"""Plain HTTP, for what the openai client would not send."""

import contextlib
import http.client
import json
import time
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families


def send(url, body=None, path="/v1/completions", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request(
        "GET" if body is None else "POST", path, json.dumps(body) if isinstance(body, dict) else body, headers
    )
    return connection


def answer(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def metric(server, name, **labels):
    families = text_string_to_metric_families(answer(send(server.url, path="/metrics"))[1])
    samples = [each for family in families for each in family.samples]
    return sum(each.value for each in samples if (each.name, each.labels) == (f"meshwright_{name}", labels))
