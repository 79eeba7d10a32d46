"""A model back end for lm-evaluation-harness: the adapter applies whole, or there is no score."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM

from harness.adapters import install_adapter
from harness.adapters.folder import read_note, require_adapter_files
from harness.config import Arithmetic
from harness.data.tokens import identify_tokenizer, load_tokenizer
from harness.errors import AdapterRefused, HarnessError, UsageError
from harness.evaluation.loading import load_for_scoring
from harness.evaluation.texts import find_tokenizer
from harness.identity.base import identify_base_cached
from harness.kernels.qwen import as_shipped
from harness.models.architecture import is_hybrid


@register_model("harness")
class AdaptedLM(HFLM):
    """lm-eval's own prompting, batching and decoding, on a model from `install_adapter`."""

    def __init__(
        self,
        pretrained: str | Path,
        peft: str | Path,
        *,
        device: str = "cpu",
        batch_size: int = 1,
        max_length: int | None = None,
        arithmetic: Arithmetic = "native",
        base_name: str | None = None,
        round_base: bool = False,
    ) -> None:
        """`pretrained` and `peft` are the folders of the base and the adapter."""
        base, adapter = Path(pretrained), Path(peft)
        require_adapter_files(adapter)
        vocabulary = find_tokenizer(base, adapter, None)
        self._stored = identify_base_cached(base) | {"tokenizer": identify_tokenizer(vocabulary)}
        _require_same_base(read_note(adapter).base, self._stored)
        tokenizer = load_tokenizer(vocabulary)
        if tokenizer.eos_token is None:
            raise UsageError(f"the tokenizer in {vocabulary} has no eos_token, which lm-eval needs")
        self._is_hybrid = is_hybrid(base)
        model = load_for_scoring(base, "AutoModelForCausalLM", round_base=round_base)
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
        head = model.get_output_embeddings()
        self.installed = install_adapter(
            model,
            adapter,
            arithmetic=arithmetic,
            fused=False,  # no gate has run on that kernel here
            fp32_outputs=[name for name, module in model.named_modules() if module is head],
            base_name=base_name,
            device=device,
        )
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
        return {
            "adapter": installed.digest,
            "base": self._stored | {"loaded": installed.base_weights},
            "arithmetic": installed.arithmetic,
            "install": installed.details,
            "delta": {"layers": len(adapted), "calls": calls},
        }

    def get_model_info(self) -> dict[str, Any]:
        """`simple_evaluate` calls this last, so it returns no results that fail these checks."""
        return {"harness": self.observed()}

    def set_cache_hook(self, cache_hook: Any) -> None:
        raise UsageError(
            "lm-eval's cache knows a request by its text alone, and would hand back the answers "
            "of whichever model filled it: drop use_cache"
        )

    def apply_chat_template(self, *arguments: Any, **options: Any) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError("the tokenizer has no chat template to apply")
        trained = self.installed.note.format.get("chat_template")
        found = hashlib.sha256(self.tokenizer.get_chat_template().encode()).hexdigest()
        if trained not in (None, found):
            raise HarnessError(
                f"the adapter was trained with the chat template {trained[:12]}, "
                f"and the tokenizer has {found[:12]}"
            )
        return super().apply_chat_template(*arguments, **options)

    def _model_call(self, *arguments: Any, **options: Any) -> torch.Tensor:
        with self._known_kernels():
            return super()._model_call(*arguments, **options)

    def _model_generate(self, *arguments: Any, **options: Any) -> torch.Tensor:
        with self._known_kernels():
            return super()._model_generate(*arguments, **options)

    def _known_kernels(self) -> AbstractContextManager[None]:
        """Left alone on a GPU, Qwen3.5 would take fla's kernels, autotuned and ungated."""
        return as_shipped(self.model) if self._is_hybrid else nullcontext()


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


def _require_same_base(trained_on: dict[str, str], given: dict[str, str]) -> None:
    if other := [part for part, digest in given.items() if trained_on.get(part, digest) != digest]:
        raise AdapterRefused(f"adapter refused: its base had another {' and '.join(other)} digest")


def _require_finite(_: Any, arguments: Any, output: Any) -> None:
    """lm-eval would count a NaN as a vote for the first choice."""
    if not output.logits.max().isfinite():
        raise HarnessError("the model gave a logit that is not finite, so there is no score")
