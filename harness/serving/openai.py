"""Any server with OpenAI's completions API. llama.cpp and vLLM add their own endpoints to it."""

import json
import math
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

from attrs import define

from harness.evaluation.reference import Prompt
from harness.serving.endpoint import Endpoint
from harness.serving.model import LISTED, Logprobs, NotGiven, Refused, ServedModel, Written

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
NO_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0}
# A server may give its probabilities after sampling's filters, so none is left on.
UNFILTERED = NO_PENALTIES | {"temperature": 1, "top_p": 1, "max_tokens": 1, "seed": 0}
_LISTED_BY_ALL = 5
_FORCED = 100


@define
class OpenAIServer(ServedModel):
    endpoint: Endpoint
    model: str
    listed: int = LISTED

    kind: ClassVar[str] = "OpenAI-compatible"
    shows_tokens: ClassVar[bool] = False
    extras: ClassVar[dict[str, Any]] = {"cache_prompt": False}
    """It may be llama.cpp, which aborts if a hybrid model is sent just what its cache holds."""

    def version(self) -> str | None:
        return None

    def next_tokens(self, tokens: Sequence[int]) -> Logprobs:
        return self._listing(COMPLETIONS, "logprobs", {"prompt": list(tokens)})[0]

    def first_tokens(self, prompt: Prompt, *, as_default: bool) -> tuple[Logprobs, int | None]:
        """Through its own template and tokenizer. With the number of tokens that those gave."""
        if prompt.messages is None:
            return self._listing(COMPLETIONS, "logprobs", {"prompt": prompt.text})
        request = chat_request(prompt, as_default=as_default) | {"logprobs": True}
        return self._listing(CHAT, "top_logprobs", request)

    def generate(self, prompts: Sequence[Sequence[int]], limit: int) -> Iterator[Written]:
        for prompt in prompts:
            body = {"prompt": list(prompt), "max_tokens": limit, "temperature": 0}
            with self.answer(COMPLETIONS, body | NO_PENALTIES) as answer:
                choice = answer["choices"][0]
                written = Written(str(choice["text"]), choice["finish_reason"] == "stop")
            yield written

    def stops_at(self, token: int, prompt: Prompt) -> bool:
        """Makes the model choose that token, and sees whether the answer ends there."""
        body = {"logit_bias": {str(token): _FORCED}, "max_tokens": 2, "temperature": 0}
        text = secrets.token_hex(4)  # it stays in the cache, so no client may send it again
        path, asked = COMPLETIONS, dict[str, Any](prompt=text)
        if prompt.messages:
            path, asked = CHAT, {"messages": [{"role": "user", "content": text}]}
        with self.answer(path, body | asked) as answer:
            is_first = answer["usage"]["completion_tokens"] <= 1
            return is_first and answer["choices"][0]["finish_reason"] == "stop"

    @contextmanager
    def answer(self, path: str, body: dict[str, Any] | None = None) -> Iterator[Any]:
        """Read the answer inside, so that one of another form is told as that."""
        answer = self._ask(path, body and {"model": self.model} | body)
        try:
            yield answer
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise NotGiven(f"the answer of {path} lacks what was asked for") from None

    def _ask(self, path: str, body: Any) -> Any:
        if self.extras and path in (COMPLETIONS, CHAT):
            with suppress(Refused):  # a strict server refuses a key that it does not know
                return self.endpoint.ask(path, self.extras | body)
        return self.endpoint.ask(path, body)

    def _listing(self, path: str, count: str, body: dict[str, Any]) -> tuple[Logprobs, int | None]:
        while True:
            try:
                with self.answer(path, UNFILTERED | body | {count: self.listed}) as answer:
                    used = (answer.get("usage") or {}).get("prompt_tokens")
                    return _by_text(answer["choices"][0].get("logprobs")), used and int(used)
            except Refused:
                if self.listed == _LISTED_BY_ALL:
                    raise
                self.listed = _LISTED_BY_ALL  # the most that OpenAI's own completions give


def _by_text(logprobs: Any) -> Logprobs:
    """The chat API has a list of objects, and the older one a mapping."""
    if not logprobs:
        return {}
    if "content" in logprobs:
        listed = logprobs["content"][0]["top_logprobs"] if logprobs["content"] else []
        return finite((str(one["token"]), one["logprob"]) for one in listed)
    return finite(logprobs["top_logprobs"][0].items())


def finite(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, float]:
    """A token with no chance is left out. Of two with one name, the likelier stays."""
    found = [(name, float(value)) for name, value in pairs if value not in (None, -math.inf)]
    if not all(math.isfinite(value) for _, value in found):
        raise ValueError("a log-probability is not a number")
    return dict(sorted(found, key=lambda pair: pair[1]))


def chat_request(prompt: Prompt, *, as_default: bool = False) -> dict[str, Any]:
    request: dict[str, Any] = {"messages": list(map(_as_sent, prompt.messages or ()))}
    request |= {"tools": prompt.tools} if prompt.tools else {}
    thinking = {"chat_template_kwargs": {"enable_thinking": prompt.thinking}}
    return request | ({} if as_default else thinking)


def _as_sent(message: dict[str, Any]) -> dict[str, Any]:
    """The API has a call's arguments as text, where a template has them as an object."""

    def sent(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        function = call["function"] | {"arguments": arguments}
        return {"id": "", "type": "function"} | call | {"function": function}

    calls = message.get("tool_calls")
    return message | ({"tool_calls": list(map(sent, calls))} if calls else {})
