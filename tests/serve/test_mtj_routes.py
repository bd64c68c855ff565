import json
import time
import urllib.error
import urllib.request

import pytest

from meshwright.compat.mtj import routes
from meshwright.serve.guard import Guard
from tests.support import tiny
from tests.support.engines import deployed, uncached_logprobs


def send(server, path, body, method="POST", **headers):
    request = urllib.request.Request(server.url + path, json.dumps(body).encode(), headers, method=method)
    try:
        reply = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        data = reply.read()
        return reply.status, json.loads(data) if data.startswith(b"{") else None, reply.headers


def predicted(server, headers=None, **body):
    qid = send(server, "/model/predict", body, **headers or {})[1]["qid"]
    return send(server, "/model/get_prediction", {"qid": qid}, **headers or {})[1]


def test_predictions_are_greedy_text_and_are_collected_once(server, llama):
    tokenizer = deployed(llama).tokenizer
    tokens = tokenizer.encode("the keeper")
    for _ in range(6):
        tokens.append(int(uncached_logprobs(llama, tokens)[-1, : tokenizer.vocab_size].argmax()))
    for greedy in ({"top_k": 1}, {"top_p": 0, "temp": 50}, {"temp": "0", "top_k": None}):
        qid = send(server, "/model/predict", {"context": "the keeper", "length": 6, **greedy})[1]["qid"]
        status, result, _ = send(server, "/model/get_prediction", {"qid": qid})
        assert (status, result["context"], result["completion"]) == (200, "the keeper", tokenizer.decode(tokens[-6:]))
        assert type(qid) is int and 0 < result["time"] < 60
        assert send(server, "/model/get_prediction", {"qid": qid})[0] == 404


def test_complete_gives_256_tokens_past_the_context_from_the_end_of_a_long_prompt(server):
    counter, text = server.worker.metrics.generated_tokens._value, tiny.prose(400)
    before = counter.get()
    replies = [
        send(server, "/complete", {"context": opening + text, "top_p": "0.9", "temp": "0"})[1]
        for opening in ("one ", "quite another ")
    ]
    assert replies[0] == replies[1] and list(replies[0]) == ["completion"] and counter.get() - before == 512
    assert replies[0] != send(server, "/complete", {"context": text + "gulls", "top_p": 1, "temp": 0})[1]
    assert not server.worker.handles


def test_the_end_of_text_does_not_stop_it(locked, script):
    completion = predicted(locked, {"Authorization": "Bearer sesame"}, context="", length=40)["completion"]
    assert completion.startswith(f"{script}</s>{script[:4]}")
    assert send(locked, "/complete", {"context": "a"})[0] == 401


def test_uncollected_results_expire(server, monkeypatch):
    monkeypatch.setattr(routes, "RESULT_LIFETIME_S", 0.01)
    qid = send(server, "/model/predict", {"context": "a", "length": 0})[1]["qid"]
    predicted(server, context="a", length=2)
    time.sleep(0.3)
    assert send(server, "/model/get_prediction", {"qid": qid})[0] == 404


def test_a_full_queue(server):
    with server.worker.engine._stepping:
        qids = [send(server, "/model/predict", {"context": "a", "length": 1})[1]["qid"] for _ in range(8)]
        full = {"error": "queue full, try again later"}
        assert send(server, "/complete", {"context": "a", "top_p": 1, "temp": 1})[:2] == (200, full)
        assert send(server, "/model/predict", {"context": "a"})[:2] == (429, full)
    assert [send(server, "/model/get_prediction", {"qid": qid})[0] for qid in qids] == [200] * 8


@pytest.mark.parametrize(
    ("path", "body", "status", "word"),
    [
        ("/complete", {"top_p": 1}, 400, "context"),
        ("/complete", {"context": "a", "temp": "nan"}, 400, "temp"),
        ("/complete", ["a"], 400, "object"),
        ("/model/predict", {"context": "a", "length": 10**9}, 422, "length"),
        ("/model/get_prediction", {"qid": "mine"}, 422, "qid"),
    ],
)
def test_bad_bodies(server, path, body, status, word):
    found, reply, _ = send(server, path, body)
    assert found == status and word in reply["error"]


def test_other_sites_need_the_flag(server, locked, monkeypatch):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "content-type"}
    friend, allowed = "https://friend.example", "Access-Control-Allow-Origin"
    assert send(server, "/complete", None, "OPTIONS", Origin=friend, **asking)[0] == 403
    assert send(locked, "/complete", None, "OPTIONS", Origin=friend, **asking)[2][allowed] == friend
    assert allowed not in send(locked, "/complete", None, "OPTIONS", Origin="https://foe.example", **asking)[2]
    guard = locked._uvicorn.connections._app.middleware_stack
    while not isinstance(guard, Guard):
        guard = guard.app
    monkeypatch.setattr(guard, "_api_key", None)
    body = {"context": "a", "length": 1}
    status, _, headers = send(locked, "/model/predict", body, Origin=friend)
    assert (status, headers[allowed]) == (200, friend)
    assert send(locked, "/model/predict", body, Origin="https://foe.example")[0] == 403
