"""What is exported: a base, the adapter's deltas by layer, and the format of its rows."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, cast

import torch
from attrs import frozen
from torch import Tensor, nn

from harness.adapters.folder import AdapterFolder
from harness.adapters.install import plan_adapter
from harness.adapters.plan import Delta, Plan
from harness.config import Model
from harness.data.tokens import FIXED_DATE, save_tokenizer
from harness.errors import UsageError, one_line
from harness.kernels.packages import without_fla_models
from harness.models.loading import load_config, read_text_config
from harness.models.precision import bare
from harness.tasks.generate import GenerateFormat
from harness.tasks.interface import Format

CLASSIFIER = "AutoModelForSequenceClassification"


def refuse(form: str, problem: str) -> NoReturn:
    raise UsageError(f"{form} cannot hold this model: {problem}")


@frozen(slots=False)
class Source:
    base: Path
    settings: Model
    adapter: AdapterFolder
    format: Format
    tokenizer: Path

    @property
    def labels(self) -> list[str]:
        """Empty unless it is a classifier."""
        return next(iter(self.adapter.note.labels.values()), [])

    @property
    def template(self) -> str | None:
        """One that prints the date keeps the date that training saw."""
        template = self.format.chat_template
        return template and FIXED_DATE * ("strftime_now" in template) + template

    @property
    def stops(self) -> list[int]:
        """The one that ends an answer comes first."""
        form = cast(GenerateFormat, self.format)
        return [form.answer_stop, *sorted(form.stop_tokens() - {form.answer_stop})]

    @cached_property
    def text_config(self) -> Any:
        model = self.settings
        return read_text_config(self.base, remote_code=model.remote_code, generic=model.is_generic)

    @cached_property
    def auto_class(self) -> str:
        """The class that a consumer loads the base with."""
        if self.labels:
            return CLASSIFIER
        is_wrapped = str(self.adapter.note.root).endswith("language_model.")
        return "AutoModelForImageTextToText" if is_wrapped else "AutoModelForCausalLM"

    @cached_property
    def consumers_model(self) -> Any:
        """As that class builds it, with no weights."""
        config = load_config(self.base, remote_code=self.settings.remote_code)
        return self._empty(self.auto_class, config)

    @cached_property
    def text_model(self) -> Any:
        """With no weights."""
        return self._empty("AutoModelForCausalLM", self.text_config)

    @cached_property
    def plan(self) -> Plan:
        return plan_adapter(self.text_model, self.adapter)

    @cached_property
    def deltas(self) -> dict[str, Delta]:
        """By the name, inside the backbone, of the parameter that each is added to."""
        names = {module: bare(n, self.text_model) for n, module in self.text_model.named_modules()}
        linear = {f"{names[module]}.weight": delta for module, delta in self.plan.deltas.items()}
        return linear | {
            f"{names[module]}.{stack}": delta
            for module, stacks in self.plan.routed.items()
            for stack, delta in stacks.items()
        }

    def require_exportable(self, form: str) -> None:
        if len(heads := self.adapter.note.labels) > 1:
            refuse(form, f"it has the heads {', '.join(heads)}, and a classifier there has one")
        if self.plan.whole:
            refuse(form, "its adapter has whole tensors besides the LoRA factors")

    def head(self, form: str) -> dict[str, Tensor]:
        """A classifier's tensors, under the consumer's names. Most have no place for the bias."""
        (own,) = self.adapter.note.labels
        for name in ("score", "classifier"):
            if isinstance(layer := getattr(self.consumers_model, name, None), nn.Linear):
                parts = dict(layer.named_parameters())
                return {f"{name}.{x}": self.adapter.heads[f"heads.{own}.{x}"] for x in parts}
        refuse(form, "transformers' classifier for this base does not end in one linear layer")

    def save_tokenizer(self, folder: Path) -> None:
        """With the template, and the tokens that end an answer."""
        save_tokenizer(self.format.tokenizer, self.tokenizer, folder, self.template)
        if not self.labels:
            settings = {"do_sample": False, "eos_token_id": self.stops}
            write_json(folder / "generation_config.json", settings)

    @without_fla_models()
    def _empty(self, auto_class: str, config: Any) -> Any:
        import transformers

        try:
            with torch.device("meta"):
                return getattr(transformers, auto_class).from_config(
                    config, dtype=torch.bfloat16, trust_remote_code=self.settings.remote_code
                )
        except ValueError as error:
            cause = one_line(str(error).partition("\n")[0])
            raise UsageError(f"transformers has no {auto_class} for this base: {cause}") from error


def product(delta: Delta) -> Tensor:
    return (delta.b @ delta.a).mul_(delta.scale)


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_bytes((json.dumps(values, indent=2) + "\n").encode())
