"""llama.cpp's `llama-server`.

With a hybrid model, it aborts if a prompt is just what a slot's cache holds. No request here is
such a prompt, and none leaves a row's prompt in a slot for a client to send again.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from attrs import define

from harness.evaluation.reference import Prompt
from harness.serving.model import LISTED, NotGiven, Written
from harness.serving.openai import NO_PENALTIES, OpenAIServer, chat_request, finite

_GREEDY = NO_PENALTIES | {"temperature": 0, "repeat_penalty": 1, "dry_multiplier": 0}


@define(slots=False)
class LlamaServer(OpenAIServer):
    kind, shows_tokens = "llama.cpp", True

    def version(self) -> str:
        with self.answer("/props") as answer:
            return self.endpoint.without_secrets(answer["build_info"])

    def next_tokens(self, tokens: Sequence[int]) -> dict[int, float]:
        return self._likeliest(tokens, LISTED, n_predict=2, cache_prompt=False)

    def generate(self, prompts: Sequence[Sequence[int]], limit: int) -> Iterator[Written]:
        for prompt in prompts:
            body = {"prompt": list(prompt), "n_predict": limit, "return_tokens": True}
            with self.answer("/completion", _GREEDY | body | {"cache_prompt": False}) as answer:
                tokens, stopped = answer["tokens"], answer["stop_type"] in ("eos", "word")
            with self.answer("/detokenize", {"tokens": tokens[: -1 if stopped else None]}) as text:
                written = Written(str(text["content"]), stopped)
            yield written

    def surprise(self, tokens: Sequence[int], start: int) -> float:
        """It gives no probabilities for a prompt, so each token takes a request or more."""
        total = 0.0
        for place in range(start, len(tokens)):
            ask = partial(self._likeliest, tokens[:place], n_predict=1, id_slot=0)
            count, listed = LISTED, ask(LISTED, cache_prompt=place > start)
            while tokens[place] not in listed:
                if len(listed) < count:
                    raise NotGiven(f"the server gives the token {tokens[place]} no probability")
                count *= 16
                listed = ask(count, cache_prompt=False)
            total -= listed[tokens[place]]
        return total

    def tokenize(self, text: str, *, special: bool) -> list[int]:
        with self.answer("/tokenize", {"content": text, "add_special": special}) as answer:
            return list(map(int, answer["tokens"]))

    def chat_tokens(self, prompt: Prompt, *, as_default: bool = False) -> list[int]:
        with self.answer("/apply-template", chat_request(prompt, as_default=as_default)) as answer:
            text = answer["prompt"]
        # It takes the opening token off a template's text, and has the tokenizer add it again.
        return self.tokenize(text, special=True)

    @cached_property
    def _whole_character(self) -> int:
        return self.tokenize("~", special=False)[-1]

    def _likeliest(self, tokens: Sequence[int], count: int, **options: Any) -> dict[int, float]:
        body = {"prompt": list(tokens), "n_probs": count} | options
        # It withholds the list if the token that it chose ends inside a character. The list is of
        # the logits from before the bias.
        body |= {"logit_bias": [[self._whole_character, 1000]], "post_sampling_probs": False}
        with self.answer("/completion", _GREEDY | body) as answer:
            listed = answer["completion_probabilities"][0]["top_logprobs"]
            return finite((int(one["id"]), one["logprob"]) for one in listed)
