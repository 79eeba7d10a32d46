"""Requests go to one URL, give up in time, and leave no secret in a message."""

import base64
import contextlib
import time

import pytest

from harness.errors import CannotTell, UsageError
from harness.serving import endpoint
from harness.serving.connecting import connect
from harness.serving.endpoint import Endpoint
from harness.serving.model import NotGiven
from harness.serving.openai import OpenAIServer
from tests.serving.relay import listening

SECRET = "s3cret-0123456789"


@pytest.fixture(autouse=True)
def _without_pauses(monkeypatch):
    monkeypatch.setattr(endpoint, "_PAUSES", (0, 0, 0))


def ask(url, key=None, timeout=10):
    with contextlib.closing(Endpoint(url, key, timeout)) as own:
        return own.ask("/v1/models")


def test_a_busy_server_is_asked_four_times_and_no_more():
    statuses = [503, 429, 502, 200, *[503] * 5]
    with listening(lambda *_: (statuses.pop(0), {"a": 1})) as url:
        assert ask(url) == {"a": 1}
        with pytest.raises(CannotTell, match=r"not ready \(HTTP 503\)"):
            ask(url)
    assert statuses == [503]
    with pytest.raises(CannotTell, match="cannot reach"):
        ask(url)


@pytest.mark.parametrize(("status", "sent"), [(400, [False, None] * 2), (500, [False])])
def test_a_prompt_that_may_be_in_the_cache_is_not_sent_again_without_cache_prompt(status, sent):
    bodies = []
    with (
        listening(lambda _, body, __: bodies.append(body) or (status, {})) as url,
        contextlib.closing(Endpoint(url, None, 10)) as own,
        pytest.raises(NotGiven),
    ):
        OpenAIServer(own, "a").next_tokens([1])
    assert [body.get("cache_prompt") for body in bodies] == sent


def test_a_slow_one_is_given_up():
    slow = listening(lambda *_: time.sleep(0.5) or (200, {}))
    with slow as url, pytest.raises(CannotTell, match=r"took over 0\.05 s"):
        ask(url, timeout=0.05)


def test_neither_a_redirect_nor_a_proxy_is_followed(monkeypatch):
    paths = []
    with (
        listening(lambda *_: paths.append("proxy") or (200, {})) as proxy,
        listening(lambda path, *_: paths.append(path) or (307, {})) as url,
    ):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(UsageError, match="redirects"):
            ask(f"{url}/team/v1/")
    assert paths == ["/team/v1/models"]


@pytest.mark.parametrize(
    ("form", "key", "sent"),
    [
        ("http://{}", SECRET, SECRET),
        (f"http://me:{SECRET}@{{}}", None, base64.b64encode(f"me:{SECRET}".encode()).decode()),
        (f"http://{{}}?key={SECRET}", None, SECRET),
        (f"http://{{}}?key={SECRET}%2Ba%2Fb%3D&key=other", None, SECRET),
        (f"http://{{}}?{SECRET}", None, SECRET),
        ("http://{}", f'{SECRET}"\\a', SECRET),
    ],
)
def test_a_secret_is_sent_and_never_shown_though_the_server_quotes_it(form, key, sent):
    heard = []

    def quote(path, _, headers):
        heard.append(f"{path} {headers['Authorization']}")
        return 500, heard

    with listening(quote) as url, pytest.raises(NotGiven, match="<redacted>") as said:
        ask(form.format(url.removeprefix("http://")), key)
    assert sent in heard[0]
    assert sent not in str(said.value)


@pytest.mark.parametrize(
    ("url", "key"),
    [
        (f"me:{SECRET}@127.0.0.1:1", None),
        (f"http://me:{SECRET}/x@127.0.0.1:1", None),
        (f"http://127.0.0.1:1/{SECRET}@127.0.0.1:1", None),
        (f"http://me:{SECRET}@127.0.0.1:1", "another"),
        ("http://127.0.0.1:1", f"{SECRET}\n"),
    ],
)
def test_a_bad_url_or_key_is_refused_without_being_quoted(url, key):
    with pytest.raises(UsageError) as said:
        Endpoint(url, key, 1)
    assert SECRET not in str(said.value)


@pytest.mark.parametrize(
    ("status", "answer", "model", "cause"),
    [
        (401, {}, "a", "put its key in HARNESS_API_KEY"),
        (200, b"<html>", None, "give --model: the answer of /v1/models is not JSON"),
        (200, {"data": [{"id": "a"}, {"id": "b"}]}, None, "--model must name .*: a, b"),
        (200, {"data": [{"id": "a"}]}, "b", "--model must name .*: a"),
    ],
)
def test_a_model_is_never_guessed(status, answer, model, cause):
    with (
        listening(lambda *_: (status, answer)) as url,
        contextlib.closing(Endpoint(url, None, 10)) as own,
        pytest.raises(UsageError, match=cause),
    ):
        connect(own, model)
