"""A model back end for lm-evaluation-harness: the adapter applies whole, or there is no score."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from transformers import GenerationConfig

from harness.adapters import install_adapter
from harness.adapters.folder import read_adapter, require_adapter_files
from harness.config import Arithmetic, BaseFormat
from harness.data.tokens import decode_exactly, identify_tokenizer, load_tokenizer
from harness.errors import HarnessError, UsageError
from harness.evaluation.loading import (
    choose_placement,
    fit_vocabulary,
    load_for_scoring,
    output_layer_names,
    refusing_wide_bases,
    require_same_base,
)
from harness.evaluation.source import BaseSource, find_base, find_tokenizer
from harness.gates.ungated_base import gate_nf4
from harness.identity.adapter import read_note
from harness.identity.base import identify_base_cached
from harness.integrations.prompting import Prompter
from harness.kernels.packages import pytorch_alone
from harness.models.families import family_of, name_family
from harness.receipts.results import LmEvalResults
from harness.tasks.generate import wrote_note

_NO_BEARING = re.compile(r"_.*|transformers_version|use_cache|output_.*|.*_token_id")


@register_model("harness")
class AdaptedLM(HFLM):
    """lm-eval's batching and decoding, on a model from `install_adapter`, prompted as trained."""

    def __init__(
        self,
        pretrained: str | Path | BaseSource,
        peft: str | Path,
        *,
        device: str = "cpu",
        batch_size: int = 1,
        max_length: int | None = None,
        arithmetic: Arithmetic = "native",
        base_name: str | None = None,
        round_base: bool = False,
        revision: str | None = None,
        chat_template: str | Path | None = None,
        thinking: bool | None = None,
        base_format: BaseFormat | None = None,
    ) -> None:
        """`pretrained` is the base's folder or hub name, and `peft` the adapter's folder."""
        adapter = Path(peft)
        require_adapter_files(adapter)
        if not isinstance(pretrained, BaseSource):
            pretrained = find_base(pretrained, revision, adapter)
        self._source, base, note = pretrained, pretrained.folder, read_note(adapter)
        vocabulary = find_tokenizer(base, adapter, None)
        self._stored = identify_base_cached(base) | {"tokenizer": identify_tokenizer(vocabulary)}
        require_same_base(self._stored, note)
        tokenizer = load_tokenizer(vocabulary)
        if tokenizer.eos_token is None:
            raise UsageError(f"the tokenizer in {vocabulary} has no eos_token, which lm-eval needs")
        template = Path(chat_template) if chat_template else None
        self._prompter = Prompter(tokenizer, note, adapter, template, thinking)
        family = family_of(base)
        placement = choose_placement(base, note, base_format, device)
        if placement:
            gate_nf4(device)
        with refusing_wide_bases():
            model = load_for_scoring(
                base, "AutoModelForCausalLM", round_base=round_base, placement=placement
            )
        # Left alone on a GPU, a hybrid would take fla's kernels, autotuned and ungated.
        has_own = bool(family.own_kernels("torch"))
        self._known_kernels = family.as_shipped if has_own else lambda _: pytorch_alone()
        self._source.label(model)
        resized = fit_vocabulary(model, read_adapter(adapter))
        if wrote_note(note):  # the base's may hold a repetition penalty, even for greedy
            model.generation_config = GenerationConfig()
        # First, for it ties the weights again, which the guard would take for a change.
        with _no_advice_on_loading():
            super().__init__(
                model,
                backend="causal",
                tokenizer=tokenizer,
                batch_size=batch_size,
                max_length=max_length,
                softmax_dtype=torch.float32,
            )
        self.installed = install_adapter(
            model,
            adapter,
            arithmetic=arithmetic,
            fused=False,  # no gate has run on that kernel here
            fp32_outputs=output_layer_names(model),
            base_name=base_name,
            device=device,
            base_format=base_format,
        )
        self.installed.details |= resized
        self._prompter.note = self.installed.note
        self._device = model.device
        model.register_forward_hook(_require_finite)

    def observed(self) -> dict[str, Any]:
        """What computed the answers so far, for `run.report`. Raises if that cannot be said."""
        installed = self.installed
        adapted = [layer for layer in installed.layers.values() if layer.b is not None]
        calls = sum(layer.calls for layer in adapted)
        if adapted and not calls:
            raise HarnessError("no adapted layer ran, so this would not be the adapter's score")
        # It digests every tensor again, and refuses if any adapted layer was idle.
        installed.identities({"backbone": []}, base={}, config={}, runtime={}, sources={})
        return LmEvalResults(
            adapter=installed.digest,
            base=self._stored | installed.base_digests,
            family=name_family(self.model),
            base_source=self._source.describe(),
            prompting=self._prompter.describe() | self._decoding(),
            arithmetic=installed.arithmetic,
            install=installed.details,
            delta={"layers": len(adapted), "calls": calls},
        ).as_json()

    def _decoding(self) -> dict[str, Any]:
        """No digest of the base covers its generation_config.json, so its settings are listed."""
        settings = self.model.generation_config.to_diff_dict()
        defaults = {k: v for k, v in settings.items() if not _NO_BEARING.fullmatch(k)}
        stops = self.tokenizer.convert_ids_to_tokens(self._stop_tokens())
        return {"stops_at": stops, "generation_defaults": defaults}

    def get_model_info(self) -> dict[str, Any]:
        """`simple_evaluate` calls this last, so it returns no results that fail these checks."""
        for remark in sorted(self._prompter.remarks):
            logging.getLogger(__name__).warning("warning: %s", remark)
        return {"harness": self.observed()}

    def set_cache_hook(self, cache_hook: Any) -> None:
        raise UsageError(
            "lm-eval's cache knows a request by its text alone, and would hand back the answers "
            "of whichever model filled it: drop use_cache"
        )

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        self.chat_template_args = self._prompter.chat_options()
        prompt = super().apply_chat_template(chat_history, add_generation_prompt)
        system = (turn["content"].strip() for turn in chat_history if turn["role"] == "system")
        if any(text not in prompt for text in system):  # lm-eval drops what the template refuses
            self._prompter.remarks.add("the chat template takes no system message: it was left out")
        self._prompter.chats[prompt] = add_generation_prompt
        return prompt

    def tok_encode(
        self,
        string: str,
        add_special_tokens: bool | None = None,
        left_truncate_len: int | None = None,
        **options: Any,
    ) -> list[int]:
        if add_special_tokens is not None:
            return super().tok_encode(string, add_special_tokens, left_truncate_len, **options)
        return self._prompter.free_tokens(string)[-(left_truncate_len or 0) :]

    def tok_batch_encode(
        self,
        strings: list[str],
        padding_side: str = "left",
        left_truncate_len: int | None = None,
        truncation: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows = [self._prompter.tokens(string) for string in strings]
        if left_truncate_len and max(map(len, rows)) > left_truncate_len:
            self._prompter.remarks.add(f"prompts were cut to their last {left_truncate_len} tokens")
            rows = [row[-left_truncate_len:] for row in rows]
        padded = self.tokenizer.pad(
            {"input_ids": rows},
            padding_side=padding_side,
            return_attention_mask=True,
            return_tensors="pt",
        )
        return padded["input_ids"], padded["attention_mask"]

    def tok_decode(self, tokens: Any, skip_special_tokens: bool = True) -> str:
        """An answer ends at its first stop token; what follows is the padding of its batch."""
        if not skip_special_tokens or isinstance(tokens, int):
            return super().tok_decode(tokens, skip_special_tokens)
        stops = self._stop_tokens()
        written = list(takewhile(lambda token: token not in stops, tokens))
        if not wrote_note(self._prompter.note):
            return super().tok_decode(written)
        return decode_exactly(self.tokenizer, written)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        texts = super().generate_until(requests, disable_tqdm)
        pairs = zip(requests, texts, strict=True)
        return [self._prompter.answer(request.args[0], text) for request, text in pairs]

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        as_trained = self._prompter.pair(context, continuation)
        return as_trained or super()._encode_pair(context, continuation)

    def _stop_tokens(self) -> list[int]:
        own = self.model.generation_config.eos_token_id
        return sorted({*self._prompter.stop_tokens(), *([own] if type(own) is int else own or ())})

    def _model_call(self, *arguments: Any, **options: Any) -> torch.Tensor:
        with self._known_kernels(self.model):
            return super()._model_call(*arguments, **options)

    def _model_generate(self, *arguments: Any, **options: Any) -> torch.Tensor:
        with self._known_kernels(self.model):
            stops = {"eos_token_id": self._stop_tokens()}
            return super()._model_generate(*arguments, **stops | options)


@contextmanager
def _no_advice_on_loading() -> Iterator[None]:
    """lm-eval warns that it was handed a loaded model, which is the whole point here."""

    def is_news(entry: logging.LogRecord) -> bool:
        return "`pretrained`" not in entry.getMessage()

    logger = logging.getLogger(HFLM.__module__)
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def _require_finite(_: Any, arguments: Any, output: Any) -> None:
    """lm-eval would count a NaN as a vote for the first choice."""
    if not output.logits.max().isfinite():
        raise HarnessError("the model gave a logit that is not finite, so there is no score")
