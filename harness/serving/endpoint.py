"""JSON over HTTP to one server and no other, with its secrets kept out of every message."""

import json
import re
import ssl
import time
from typing import Any

import httpx

from harness.errors import CannotTell, UsageError, one_line
from harness.serving.model import NotGiven, Refused

KEY_VARIABLE = "HARNESS_API_KEY"
_PAUSES = (0.5, 1.0, 2.0)
_BUSY = (429, 502, 503, 504)
_MAX_ANSWER_BYTES = 128 << 20


class Endpoint:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        given = _parse(url)
        if key and not (key.isascii() and key.isprintable() and key == key.strip()):
            raise UsageError(f"{KEY_VARIABLE} has a space, line break or accent that no key has")
        if key and given.userinfo:
            raise UsageError(f"give either {KEY_VARIABLE} or a user in the URL")
        path = given.path.rstrip("/").removesuffix("/v1")
        self.url = str(given.copy_with(userinfo=b"", path=path, query=None, fragment=None))
        """Without credentials or a query, so that it can be shown."""
        self._timeout = timeout
        self._client = httpx.Client(
            auth=(given.username, given.password) if given.userinfo else None,
            params=given.params,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=timeout,
            trust_env=False,  # a proxy would be another host
            verify=ssl.create_default_context(),
        )
        self._secrets = [key, given.password or given.username, *_values(given)]

    def close(self) -> None:
        self._client.close()

    def ask(self, path: str, body: Any = None) -> Any:
        """A GET, or with a body a POST. A redirect is not followed."""
        for pause in (*_PAUSES, None):
            try:
                status, content = self._send(path, body)
            except httpx.TimeoutException:
                raise CannotTell(f"{self.url}{path} took over {self._timeout:g} s") from None
            except httpx.HTTPError as error:
                trouble = f"cannot reach {self.url}: {self.without_secrets(error)}"
            else:
                if status not in _BUSY:
                    return self._read(path, status, content)
                trouble = f"{self.url}{path} is not ready (HTTP {status})"
            time.sleep(pause or 0)
        raise CannotTell(trouble)

    def without_secrets(self, said: object) -> str:
        """A server may quote the request in what it says."""
        text = one_line(said)
        for secret in filter(None, self._secrets):
            # However it is quoted, only its punctuation is escaped.
            words = re.findall("[A-Za-z0-9]+", secret) or [re.escape(secret)]
            text = re.sub(".{1,24}?".join(words), "<redacted>", text)
        return text[:300]

    def _send(self, path: str, body: Any) -> tuple[int, bytes]:
        method, content = "GET" if body is None else "POST", bytearray()
        deadline = time.monotonic() + self._timeout  # httpx's own starts again with each byte
        with self._client.stream(method, self.url + path, json=body) as response:
            for block in response.iter_bytes():
                content += block
                if len(content) > _MAX_ANSWER_BYTES:
                    raise NotGiven(f"the answer of {path} is over {_MAX_ANSWER_BYTES >> 20} MiB")
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("")
            if sent := response.request.headers.get("Authorization"):
                self._secrets = list(dict.fromkeys([sent.split()[-1], *self._secrets]))
        return response.status_code, bytes(content)

    def _read(self, path: str, status: int, content: bytes) -> Any:
        if status in (401, 403):
            raise UsageError(
                f"{self.url} refuses us (HTTP {status}): put its key in {KEY_VARIABLE}"
            )
        if 300 <= status < 400:
            raise UsageError(f"{self.url} redirects, which is not followed: give the final URL")
        if status != 200:
            said = self.without_secrets(content.decode(errors="replace"))
            raise (Refused if status < 500 else NotGiven)(f"{path} gave HTTP {status}: {said}")
        try:
            # llama.cpp may end a token's text inside a character.
            return json.loads(content.decode(errors="replace"))
        except (ValueError, RecursionError):
            raise NotGiven(f"the answer of {path} is not JSON") from None


def _values(url: httpx.URL) -> list[str]:
    """Those of its query. One with no `=` is all name."""
    return [value or name for name, value in url.params.multi_items()]


def _parse(url: str) -> httpx.URL:
    """No message quotes it, for it may hold a password."""
    advice = "give the server's URL as http://HOST:PORT or https://HOST"
    try:
        given = httpx.URL(url)
    except httpx.InvalidURL:
        raise UsageError(f"{advice}, with any / or # in a password escaped") from None
    if given.scheme not in ("http", "https") or not given.host:
        raise UsageError(advice)
    if "@" in given.path + given.fragment + given.query.decode():
        raise UsageError("a password in the URL must have its /, ? and # escaped, as %2F")
    return given
