"""A PEFT LoRA adapter with heads: make it, save it, load it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save

from harness.data.tokens import save_tokenizer
from harness.errors import UsageError, first_few, one_line
from harness.identity.adapter import ADAPTER_CONFIG, ADAPTER_NOTE, ADAPTER_WEIGHTS, Note
from harness.identity.files import write_atomically
from harness.kernels.experts import is_experts
from harness.kernels.nf4 import has_nf4
from harness.kernels.patching import replaced
from harness.models.heads import HEADS_FILE, PEFT_PREFIX, Head, Heads, ModelWithHead
from harness.models.loading import Base
from harness.tasks.interface import Format, ReadmeParts
from harness.training.experts import keep_unmerged, routed_layers, wrappers_of
from harness.training.memory import places_at_once
from harness.training.targets import Targets, adapted_names, lora_targets

_WRAPPED_ROOT = "model.language_model."
_WRAPPER = {"base_model_class": "AutoModelForImageTextToText", "parent_library": "transformers"}
# The README has the lines that load the adapter with transformers and PEFT alone.
_PAGE = """\
# A LoRA adapter, trained with harness

{summary}

Set these three. `harness.json` has the digests of the base, and the format of the rows.

```python
BASE = {base!a}
ADAPTER = 'path/to/this/folder'
TEXT = 'Your text'
```

These lines load it and run it. Its tensors are named for the class below, and with another class
PEFT may find none of them.

```python
{lines}```
"""
_OF_NF4 = """
It was trained on its base in NF4. Unless that base is stored so, these lines load it in BF16, where
the adapter has another score. `harness.load` quantises it as training did.
"""
_LOAD = """\
{imports}
tokenizer = transformers.AutoTokenizer.from_pretrained(ADAPTER)
model = transformers.{auto_class}.from_pretrained(BASE, dtype=torch.bfloat16{revision})
peft.PeftModel.from_pretrained({adapted}, ADAPTER)  # it adapts the model in place
"""


def add_lora(
    base: Base,
    head: Head,
    *,
    rank: int,
    alpha: int,
    dropout: float = 0.0,
    targets: Sequence[str] | None = None,
    rslora: bool = False,
) -> ModelWithHead:
    """FP32 factors, drawn from torch's seeded generator. By default, on the family's targets.

    Routed experts get no dropout.
    """
    import peft  # seconds of work, which a gate on a kernel alone has no use for
    from transformers.pytorch_utils import Conv1D

    backbone, chosen = base.backbone, lora_targets(base, targets)
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        lora_dropout=0.0 if chosen.parameters else dropout,  # or PEFT would not make it, or load it
        use_rslora=rslora,
        target_modules=chosen.modules,
        target_parameters=chosen.parameters or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in backbone.modules()),
    )
    with _without_bitsandbytes():
        if _has_experts(backbone):
            adapted = _adapt_mixture(backbone, config, chosen, adapted_names(base, targets))
        else:
            adapted = peft.get_peft_model(backbone, config)
    if chosen.parameters and dropout:
        for layer in adapted.modules():
            if isinstance(layer, peft.tuners.lora.Linear):
                layer.lora_dropout["default"] = torch.nn.Dropout(dropout)
    model = ModelWithHead(adapted, head, places_at_once(quantized=has_nf4(backbone))).eval()
    # The base's own dropout stays off, so that what trains is what is scored.
    _switch_dropout(model, on=True)
    return model


def _without_bitsandbytes() -> AbstractContextManager[None]:
    """No base of ours has its layers. PEFT would import it, which may fetch a kernel."""
    from peft.tuners.lora import model

    return replaced(model, is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False)


def _has_experts(model: torch.nn.Module) -> bool:
    return any(map(is_experts, model.modules()))


def _adapt_mixture(backbone: Any, config: Any, chosen: Targets, wanted: set[str]) -> Any:
    """PEFT rewrites the targets of some mixtures of experts, and does not say so."""
    import peft

    advice = (
        "PEFT before 0.22 takes every gate_proj, up_proj and down_proj of some models to mean the "
        "routed experts: upgrade it, or leave those layers out of train.targets"
    )
    try:
        adapted: Any = peft.get_peft_model(backbone, config)
    except ValueError as error:
        raise UsageError(f"PEFT refuses these targets ({one_line(error)}). {advice}") from error
    if differing := sorted(wanted ^ adapted_layers(backbone).keys()):
        raise UsageError(
            f"PEFT {peft.__version__} did not adapt just the targets, and differs at "
            f"{first_few(differing, 3)}. {advice}"
        )
    # PEFT shortens a long list to bare names, which it would convert as it loads them.
    adapted.peft_config["default"].target_modules = set(chosen.modules)
    keep_unmerged(backbone)
    return adapted


def adapted_layers(backbone: torch.nn.Module) -> dict[str, Any]:
    """PEFT's layers, under the names that `adapted_names` gives them."""
    layers = {
        name: module
        for name, module in backbone.named_modules()
        if hasattr(module, "lora_A") and not wrappers_of(module)
    }
    for name, outermost in routed_layers(backbone).items():
        layers |= {f"{name}.{stack}": own for stack, own in wrappers_of(outermost).items()}
    return layers


@contextmanager
def without_dropout(model: ModelWithHead) -> Iterator[None]:
    _switch_dropout(model, on=False)
    try:
        yield
    finally:
        _switch_dropout(model, on=True)


def _switch_dropout(model: ModelWithHead, *, on: bool) -> None:
    for name, module in model.named_modules():
        if name.endswith("lora_dropout"):
            module.train(on)


def trainable(model: ModelWithHead) -> dict[str, torch.nn.Parameter]:
    return {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}


def save_adapter(
    model: ModelWithHead,
    folder: Path,
    note: Note,
    hub: Mapping[str, str] | None = None,
    trained_on: tuple[Format, Path] | None = None,
) -> None:
    """A standard PEFT folder whose bytes depend on nothing but the adapter.

    The keys go under the note's `root`. `hub` has PEFT's fields for a base's name and revision.
    `trained_on` is the format, and the place that its tokenizer came from. With it the folder also
    gets the tokenizer, the chat template and a README, so that others can prompt as training did.
    """
    import peft

    folder.mkdir(parents=True, exist_ok=True)
    backbone: Any = model.backbone
    root, head_prefix = note.root or "", f"{backbone.get_base_model().base_model_prefix}."
    factors = peft.get_peft_model_state_dict(backbone, save_embedding_layers=False)
    factors = {root + key.removeprefix(PEFT_PREFIX): value for key, value in factors.items()}
    # PEFT would write the base's absolute path, and the targets in set order.
    config = backbone.peft_config["default"].to_dict()
    config |= {
        "base_model_name_or_path": None,
        "inference_mode": True,
        "target_modules": sorted(config["target_modules"]),
        "target_parameters": sorted(config["target_parameters"] or ()) or None,
        "task_type": model.heads.peft_task_type,
        **(hub or {}),
    }
    if root != head_prefix:
        # On the usual class these keys fit nothing, of which PEFT only warns. It does raise if no
        # target fits.
        if _has_experts(backbone):
            config |= _whole_names(backbone.get_base_model(), root)
        else:
            config["target_modules"] = _anchored_targets(list(factors))
        # CAUSAL_LM would name that class, and PEFT would not put it on a model with no head.
        config["task_type"] = None
    if root == _WRAPPED_ROOT and model.heads.peft_task_type:
        config["auto_mapping"] = _WRAPPER  # what PEFT's Auto classes load, given no task type
    if trained_on:
        form, tokenizer = trained_on
        save_tokenizer(form.tokenizer, tokenizer, folder, form.chat_template)
        readme = _make_readme(form.readme(note), root, hub or {}, head_prefix)
        readme += _OF_NF4 * (note.base_format == "nf4")
        (folder / "README.md").write_bytes(readme.encode())
    for name, values in ((ADAPTER_CONFIG, config), (ADAPTER_NOTE, note.as_json())):
        (folder / name).write_text(json.dumps(values, indent=2) + "\n")
    files = {ADAPTER_WEIGHTS: {PEFT_PREFIX + key: value for key, value in factors.items()}}
    if heads := model.heads.stored_tensors():
        files[HEADS_FILE] = heads
    for name, tensors in files.items():
        # Copied, for in training they are views of one vector.
        own = {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
        # `save_file` would leave a file that only its owner can read.
        write_atomically(folder / name, save(own, metadata={"format": "pt"}))


def _anchored_targets(keys: Sequence[str]) -> str:
    """A pattern for the whole names of the modules that have these factors, in any layer."""
    names = (re.escape(key.partition(".lora_")[0]) for key in keys)
    return "|".join(sorted({re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", name) for name in names}))


def _whole_names(backbone: torch.nn.Module, root: str) -> dict[str, list[str] | None]:
    """In some mixtures of experts PEFT cuts a pattern down to bare names, and converts those."""
    layers = sorted(adapted_layers(backbone).items())
    return {
        "target_modules": [root + name for name, layer in layers if not wrappers_of(layer)],
        "target_parameters": [root + name for name, layer in layers if wrappers_of(layer)] or None,
    }


def load_adapter(base: Base, folder: Path, classes: Mapping[str, int]) -> ModelWithHead:
    """With plain PEFT, onto the whole language model, as anyone else would load it.

    Routed experts then compute as they do in training.
    """
    import peft

    heads = Heads.on(base.model, classes)
    heads.restore(load_file(folder / HEADS_FILE))
    with _without_bitsandbytes():
        peft.PeftModel.from_pretrained(base.model, folder)
    keep_unmerged(base.model)
    return ModelWithHead(base.backbone, heads.to(base.model.device))


def _make_readme(parts: ReadmeParts, root: str, hub: Mapping[str, str], head_prefix: str) -> str:
    """`head_prefix` is where a model with a head keeps its backbone. A name is only ever quoted."""
    revision, is_wrapped = hub.get("revision"), root.endswith("language_model.")
    lines = _LOAD.format(
        imports=parts.imports,
        auto_class="AutoModelForImageTextToText" if is_wrapped else "AutoModelForCausalLM",
        revision=f", revision={revision!a}" if revision else "",
        adapted="model" if root.startswith(head_prefix) else "model.base_model",
    )
    base = hub.get("base_model_name_or_path") or "path/to/the/base"
    return _PAGE.format(summary=parts.summary, base=base, lines=lines + parts.lines)
