"""A `peft` or `merged` export, loaded and run by transformers and PEFT alone."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from harness.data.progress import progress
from harness.data.tokens import decode_exactly, load_tokenizer
from harness.errors import HarnessError
from harness.evaluation.reference import Prompt
from harness.export.source import Source
from harness.identity.adapter import is_adapter
from harness.kernels.nf4 import bitsandbytes
from harness.kernels.packages import pytorch_alone, without_fla_models
from harness.models.loading import load_config, longest_row
from harness.serving.model import LISTED, ServedModel, Written


@frozen
class LoadedExport(ServedModel):
    model: Any
    tokenizer: Any
    batch: int

    def next_tokens(self, tokens: Sequence[int]) -> dict[int, float]:
        logprobs = self.logprobs([tokens])[0]
        logprobs = logprobs[-1] if logprobs.ndim > 1 else logprobs
        values, ids = logprobs.topk(min(LISTED, len(logprobs)))
        return dict(zip(ids.tolist(), values.tolist(), strict=True))

    def surprise(self, tokens: Sequence[int], start: int) -> float:
        logprobs = self.logprobs([tokens[:-1]])[0, start - 1 :]
        return -float(logprobs.gather(1, torch.tensor(tokens[start:])[:, None]).double().sum())

    def generate(self, prompts: Sequence[Sequence[int]], limit: int) -> Iterator[Written]:
        stops, longest = self.model.generation_config.eos_token_id, longest_row(self.model.config)
        # In one batch, a row near the model's length would cut the others short.
        size = self.batch if max(map(len, prompts), default=0) + limit <= longest else 1
        for first in progress("decoding", range(0, len(prompts), size)):
            some = prompts[first : first + size]
            width = max(map(len, some))
            padded = [[stops[0]] * (width - len(row)) + list(row) for row in some]
            mask = [[0] * (width - len(row)) + [1] * len(row) for row in some]
            rows = self.model.generate(
                input_ids=torch.tensor(padded, device=self.model.device),
                attention_mask=torch.tensor(mask, device=self.model.device),
                max_new_tokens=max(min(limit, longest - width), 1),
                pad_token_id=stops[0],
                use_cache=True,
            )
            for tokens in rows[:, width:].tolist():
                end = next((place for place, one in enumerate(tokens) if one in stops), None)
                yield Written(decode_exactly(self.tokenizer, tokens[:end]), end is not None)

    def tokenize(self, text: str, *, special: bool) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def chat_tokens(self, prompt: Prompt, *, as_default: bool = False) -> list[int]:
        options = {"tools": prompt.tools, "enable_thinking": prompt.thinking, "tokenize": False}
        text = self.tokenizer.apply_chat_template(
            prompt.messages, add_generation_prompt=True, **options
        )
        return self.tokenize(text, special=False)

    def logprobs(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Of rows of one length: by token or, for a classifier, by row."""
        tokens = torch.tensor(rows, device=self.model.device)
        logits = self.model(input_ids=tokens, use_cache=False).logits.float()
        if not logits.isfinite().all():
            raise HarnessError("the export's logits are not finite")
        return logits.log_softmax(-1).cpu()


@contextmanager
def load_export(
    source: Source, folder: Path, changes: Mapping[str, Any], device: str, batch: int
) -> Iterator[LoadedExport]:
    """`changes` are to the base's config, which a PEFT folder cannot hold."""
    import peft
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    trusted, is_peft = source.settings.remote_code, is_adapter(folder)
    if is_peft and find_spec("bitsandbytes"):
        bitsandbytes()  # before PEFT imports it, which may fetch a kernel
    place = source.base if is_peft else folder
    config = load_config(place, remote_code=trusted)
    for part in (config, config.get_text_config()) if is_peft else ():
        part.update(changes)
    with without_fla_models():
        model, report = getattr(transformers, source.auto_class).from_pretrained(
            place,
            config=config,
            dtype=torch.bfloat16,
            trust_remote_code=trusted,
            output_loading_info=True,
        )
    if report["missing_keys"] and not is_peft:
        raise HarnessError(f"transformers finds no {min(report['missing_keys'])} in the export")
    if is_peft:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")  # in place
        if lost := [str(one.message) for one in said if "missing adapter" in str(one.message)]:
            raise HarnessError(f"PEFT loads the export only in part: {lost[0]:.300}")
    if not source.labels:
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    with pytorch_alone(), torch.no_grad():
        tokenizer = load_tokenizer(folder, remote_code=trusted)
        yield LoadedExport(model.to(device).eval(), tokenizer, batch)
