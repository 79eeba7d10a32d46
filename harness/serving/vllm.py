"""vLLM's OpenAI-compatible server."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from harness.evaluation.reference import Prompt
from harness.serving.model import LISTED, Written
from harness.serving.openai import (
    COMPLETIONS,
    NO_PENALTIES,
    UNFILTERED,
    OpenAIServer,
    chat_request,
    finite,
)

# A model's generation_config.json may set these.
_AS_TRAINED = {"repetition_penalty": 1, "top_k": -1, "min_p": 0}


class VllmServer(OpenAIServer):
    kind, shows_tokens = "vLLM", True
    extras: ClassVar[dict[str, Any]] = {}

    def version(self) -> str:
        with self.answer("/version") as answer:
            return self.endpoint.without_secrets(answer["version"])

    def next_tokens(self, tokens: Sequence[int]) -> dict[int, float]:
        body = {"prompt": list(tokens), "logprobs": LISTED, "return_tokens_as_token_ids": True}
        with self.answer(COMPLETIONS, UNFILTERED | _AS_TRAINED | body) as answer:
            listed = answer["choices"][0]["logprobs"]["top_logprobs"][0]
            found = finite((int(name.removeprefix("token_id:")), x) for name, x in listed.items())
        # It adds the token that it drew, which may be less likely than some that it left out.
        return dict(list(found.items())[-LISTED:])

    def generate(self, prompts: Sequence[Sequence[int]], limit: int) -> Iterator[Written]:
        for prompt in prompts:
            body: dict[str, Any] = {"prompt": list(prompt), "max_tokens": limit, "temperature": 0}
            body |= NO_PENALTIES | _AS_TRAINED | {"return_token_ids": True}
            with self.answer(COMPLETIONS, body) as answer:
                choice = answer["choices"][0]
                tokens, stopped = choice["token_ids"], choice["finish_reason"] == "stop"
            with self.answer("/detokenize", {"tokens": tokens[: -1 if stopped else None]}) as text:
                written = Written(str(text["prompt"]), stopped)
            yield written

    def surprise(self, tokens: Sequence[int], start: int) -> float:
        body = {"prompt": list(tokens), "prompt_logprobs": 0}
        with self.answer(COMPLETIONS, UNFILTERED | body) as answer:
            listed = answer["choices"][0]["prompt_logprobs"]
            places = range(start, len(tokens))
            found = finite((i, listed[i][str(tokens[i])]["logprob"]) for i in places)
            return -sum(found[place] for place in places)

    def tokenize(self, text: str, *, special: bool) -> list[int]:
        return self._tokens({"prompt": text, "add_special_tokens": special})

    def chat_tokens(self, prompt: Prompt, *, as_default: bool = False) -> list[int]:
        return self._tokens(chat_request(prompt, as_default=as_default))

    def _tokens(self, body: dict[str, Any]) -> list[int]:
        with self.answer("/tokenize", body) as answer:
            return list(map(int, answer["tokens"]))
