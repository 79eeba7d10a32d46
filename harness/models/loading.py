"""Read a base's config, and load it exactly: in BF16, with any wider tensor kept as it is."""

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from attrs import frozen

from harness.errors import UsageError, one_line
from harness.identity.base import base_weight_files, named_code, read_config
from harness.identity.canonical import digest_value
from harness.identity.weights import locate_tensors
from harness.kernels.lazy import source_of
from harness.kernels.packages import silence_cpu_warning, without_fla_models
from harness.models.families import family_of
from harness.models.families.interface import ModelFamily
from harness.models.on_disk import lazy_state
from harness.models.placement import NF4_TYPE, Placement, describe_weights, place_weights
from harness.models.precision import bare, restore_stored_types, widen_where_needed
from harness.models.quantization import is_stored_in_nf4, model_tensors

_WIDER = (torch.float32, torch.float16)


@without_fla_models()
def load_config(folder: Path, *, remote_code: bool) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=remote_code)
    except Exception as error:  # its validators raise types of their own
        cause = one_line(error)[:200]
        raise UsageError(f"transformers cannot read the base's config.json: {cause}") from error


def read_text_config(folder: Path, *, remote_code: bool, generic: bool = False) -> Any:
    """transformers' config of the text model, if the pipeline can gate and train that."""
    from transformers import CONFIG_MAPPING

    stored: Mapping[str, Any] = read_config(folder)
    family = family_of(folder, generic=generic)
    remote_code = remote_code and not family.is_ported
    kind, own_code = stored.get("model_type"), stored.get("auto_map") or {}
    if own_code and not remote_code and kind not in CONFIG_MAPPING:
        raise UsageError(
            f"the base is a {kind}, which needs the Python code that comes with it: "
            "read that code, then set model.remote_code: true"
        )
    if remote_code and "--" in str(named_code(folder)):
        raise UsageError("the base takes its code from another repository, so no digest covers it")
    config = load_config(folder, remote_code=remote_code)
    if is_stored_in_nf4(folder):
        _forget_quantization(config)
    family.require_trainable(config)
    text = config.get_text_config()
    # config.json may name a kernel on the hub, which loading would fetch and run.
    for setting in ("_attn_implementation", "_experts_implementation"):
        if "/" in str(getattr(text, setting, None)):
            setattr(text, setting, None)
    # A wrapper ties by its own setting, whatever its text config has.
    text.tie_word_embeddings = stored.get(
        "tie_word_embeddings", getattr(text, "tie_word_embeddings", False)
    )
    return text


def _forget_quantization(config: Any) -> None:
    """Or transformers would put bitsandbytes' layers in the model."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def _declared_root(folder: Path, prefix: str) -> str:
    """The text model's path in the class that the checkpoint declares. `prefix` is a head's."""
    config: Mapping[str, Any] = read_config(folder)
    declared = str(next(iter(config.get("architectures") or ()), ""))
    has_head = not declared.endswith("Model") or declared.endswith("HeadModel")
    return f"{prefix}." * has_head + "language_model." * ("text_config" in config)


def longest_row(config: Any) -> int:
    text = config.get_text_config()
    limits = [getattr(text, name, None) for name in family_of(config).row_limits]
    return min((limit for limit in limits if limit), default=1 << 30)


@frozen
class Base:
    """A frozen text model. It runs only where kernels are bound."""

    model: Any
    """A causal language model, or its backbone alone."""
    root: str
    """Where the backbone lies in the architecture that the checkpoint declares."""
    left_out: dict[str, int]
    """Stored tensors that were not loaded, by the module that they belong to."""

    @property
    def backbone(self) -> Any:
        return self.model.base_model

    @property
    def vocabulary(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    @property
    def family(self) -> ModelFamily:
        return family_of(self.model)

    def place(self, device: str, precision: str) -> "Base":
        """For FP32 work the weights are upcast, which is exact."""
        self.model.to(device)
        if precision == "fp32":
            self.model.float()
        else:
            widen_where_needed(self.model)
        return self

    def identify(self, moving_to: str | None = None) -> dict[str, str]:
        """`loaded` is the weights digest; the others do not depend on the class that loads it.

        Hashing takes as long as moving the model to a GPU does, so the two run side by side.
        """
        if any(map(source_of, self.model.parameters())):  # it was placed as it was loaded
            entries = describe_weights(self.model.state_dict())
        else:
            with ThreadPoolExecutor(1) as beside:
                hashed = beside.submit(describe_weights, self.model.state_dict())
                self.model.to(device=moving_to)
            entries = hashed.result()
        parts = identify_parts(self.model, self.backbone, entries)
        return {"loaded": digest_value(entries)} | parts | identify_nf4(self.model, entries)


def identify_parts(model: Any, backbone: Any, entries: dict[str, Any]) -> dict[str, str]:
    """Digests of the backbone and of any output layer, cast to BF16 as most loaders leave them."""
    paths = {module: f"{name}." if name else "" for name, module in model.named_modules()}
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    digests = {}
    for part, module in {"backbone": backbone, "output": head}.items():
        if module is not None:
            tensors = module.state_dict()
            wide = {k: t.bfloat16() for k, t in tensors.items() if t.dtype in _WIDER}
            own = {name: entries[paths[module] + name] for name in tensors}
            digests[part] = digest_value(own | describe_weights(wide))
    return digests


def identify_nf4(model: Any, entries: Mapping[str, Any]) -> dict[str, str]:
    """The digest of the quantised weights alone, by their names in the backbone, if it has any."""
    own = (name for name, entry in entries.items() if entry["dtype"] == NF4_TYPE)
    quantized = {bare(name, model): entries[name] for name in own}
    return {"nf4": digest_value(quantized)} if quantized else {}


class NotBF16(UsageError):
    def __init__(self, stored_as: str) -> None:
        super().__init__(
            f"the base's matrices are stored as {stored_as}, not BF16; to use it rounded to BF16, "
            "and have the receipts say so, set model.round_to_bf16: true"
        )
        self.stored_as = stored_as


def load_base(
    folder: Path,
    *,
    head: bool = False,
    round_to_bf16: bool = False,
    remote_code: bool = False,
    generic: bool = False,
    placement: Placement | None = None,
) -> Base:
    """Of a multimodal wrapper, the text model alone; with `head`, its output layer too."""
    config = read_text_config(folder, remote_code=remote_code, generic=generic)
    family = family_of(folder, generic=generic)
    options = {"config": config, "trust_remote_code": remote_code and not family.is_ported}
    if mapping := family_of(folder).key_mapping:
        options["key_mapping"] = dict(mapping)
    options |= {"head": head, "round_to_bf16": round_to_bf16, "lazily": placement is not None}
    whole, unused = load_pretrained(folder, "AutoModelForCausalLM", **options)
    model = whole if head else whole.base_model
    parts = {name for name, _ in whole.base_model.named_children()}
    if surplus := sorted(name for name in unused if bare(name, whole).partition(".")[0] in parts):
        raise UsageError(f"{folder} has {surplus[0]}, for which its config.json leaves no place")
    family.prepare(model)
    if placement:
        place_weights(model, placement)
    used = parts | {name for name, _ in model.named_children()}
    stored = model_tensors(locate_tensors(base_weight_files(folder)))
    owners = (bare(name, whole).partition(".")[0] for name in stored)
    left_out = Counter(owner for owner in owners if owner not in used)
    root = _declared_root(folder, whole.base_model_prefix)
    return Base(model.requires_grad_(False), root, dict(left_out))


@without_fla_models()
def load_pretrained(
    folder: Path,
    auto_class: str,
    *,
    head: bool,
    round_to_bf16: bool,
    lazily: bool = False,
    **options: Any,
) -> tuple[Any, set[str]]:
    """Every base is loaded here, on the CPU. Gives the model, and the tensors that it did not use.

    transformers only warns of a tensor that it did not get, and fills it with noise. Unless `head`
    is set, the head may be such: the adapter may bring one, which `install_adapter` checks.
    `lazily` leaves the matrices on disk, for `place_weights`.
    """
    import transformers

    stored = locate_tensors(base_weight_files(folder))
    if is_stored_in_nf4(folder) and not lazily:
        raise UsageError("the base is stored in NF4, and here it is needed in BF16")
    kinds = {tensor.dtype for tensor in model_tensors(stored).values()} - {"U8"}
    if not round_to_bf16 and "BF16" not in kinds:
        raise NotBF16(", ".join(sorted(kinds)))
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    silence_cpu_warning()
    loader = getattr(transformers, auto_class)
    options = {"trust_remote_code": False, "dtype": torch.bfloat16, **options}
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        if lazily:
            state = lazy_state(stored, round_to_bf16=round_to_bf16)
            model, report = _from_state(loader, folder, state, **options)
        else:
            model, report = loader.from_pretrained(folder, use_safetensors=True, **options)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"{auto_class} cannot load {folder}: {cause}") from error
    unloaded = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    if lacking := sorted(name for name in unloaded if head or _is_in_backbone(model, name)):
        raise UsageError(f"{folder} lacks {len(lacking)} of the base's tensors, as {lacking[0]}")
    if not round_to_bf16:
        restore_stored_types(model, model_tensors(stored))
    return model, set(report["unexpected_keys"])


def _from_state(
    loader: Any, folder: Path, state: dict[str, Any], *, trust_remote_code: bool, **options: Any
) -> tuple[Any, Any]:
    """Given a state dict, transformers takes no folder, so what it would read there is added."""
    from transformers import GenerationConfig
    from transformers.pytorch_utils import Conv1D

    config = options.pop("config", None) or load_config(folder, remote_code=trust_remote_code)
    _forget_quantization(config)
    with torch.device("meta"):
        empty = loader.from_config(config, trust_remote_code=trust_remote_code)
    if is_stored_in_nf4(folder) and any(isinstance(part, Conv1D) for part in empty.modules()):
        raise ValueError("its Conv1D layers were transposed as they were quantised")
    model, report = type(empty).from_pretrained(
        None, config=empty.config, state_dict=state, **options
    )
    model.name_or_path = model.config.name_or_path = str(folder)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model, report


def _is_in_backbone(model: Any, name: str) -> bool:
    prefix = f"{model.base_model_prefix}."
    is_inside = name.startswith(prefix) and not name.startswith(f"{prefix}pooler.")
    return is_inside or model.base_model is model
