"""FP32 tensors inside a BF16 model."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from harness.errors import UsageError
from harness.identity.weights import StoredTensor
from harness.models.families import family_of

_OTHER_FLOATS = ("F32", "F16")


def restore_stored_types(model: Any, stored: Mapping[str, StoredTensor]) -> None:
    """Loading casts them all, as it does Qwen3.5's FP32 `A_log` and gated norm."""
    wide = {bare(key, model): key for key, held in stored.items() if held.dtype in _OTHER_FLOATS}
    if not wide:
        return
    renamed, joined = _stored_names(model)
    if lost := sorted(wide[name] for name in joined & wide.keys()):
        raise UsageError(
            f"the base stores {lost[0]} as {stored[lost[0]].dtype}, and transformers rounds it "
            "as it loads: to accept that, and have the receipts say so, set "
            "model.round_to_bf16: true"
        )
    for name, parameter in model.named_parameters():
        key = wide.get(bare(name, model)) or wide.get(renamed.get(name, ""))
        if key is None or stored[key].shape != list(parameter.shape):
            continue
        with safe_open(stored[key].path, "pt") as file:
            parameter.data = file.get_tensor(key).clone()


def _stored_names(model: Any) -> tuple[dict[str, str], set[str]]:
    """The checkpoint's name for each parameter; and its tensors that were joined into one."""
    from transformers.core_model_loading import revert_weight_conversion

    empty = {name: torch.empty(p.shape, device="meta") for name, p in model.named_parameters()}
    names = {id(tensor): name for name, tensor in empty.items()}
    saved = {bare(key, model): x for key, x in revert_weight_conversion(model, empty).items()}
    renamed = {names[id(tensor)]: key for key, tensor in saved.items() if id(tensor) in names}
    return renamed, saved.keys() - renamed.values()


def bare(name: str, model: Any) -> str:
    """A tensor's name inside the text model, wherever that lies."""
    # The last two are as Gemma 3 and Nemotron-H are published.
    for prefix in (getattr(model, "base_model_prefix", ""), "language_model", "model", "backbone"):
        name = name.removeprefix(f"{prefix}.")
    return name


def widen_where_needed(model: nn.Module, keep: Collection[str] = ()) -> None:
    """The modules named in `keep` leave their output in FP32."""
    aware = family_of(model).fp32_aware
    for name, module in model.named_modules():
        if any(module.children()) or type(module).__name__.startswith(aware):
            continue
        if any(tensor.dtype in (torch.float32, torch.float16) for tensor in module.parameters()):
            compute_in_fp32(module, keep=name in keep)
            # A Mamba block casts its input to this weight's type, and its mixer is in BF16.
            if hasattr(model.get_submodule(name.rpartition(".")[0]), "mixer"):
                module.register_forward_hook(lambda _, __, output: output.bfloat16())


def own_tensors(module: nn.Module) -> dict[str, Any]:
    """The module's share of the state dict, without its children's."""
    tensors = module._parameters | module._buffers
    transient = module._non_persistent_buffers_set
    return {key: t for key, t in tensors.items() if t is not None and key not in transient}


def compute_in_fp32(module: nn.Module, *, keep: bool) -> None:
    """For a norm or an embedding with FP32 tensors inside a BF16 model: round once, after it."""
    # A norm wants its weight and its bias of one type, and only the bias may have been trained.
    for attribute, tensor in own_tensors(module).items():
        if attribute not in vars(module) and tensor.is_floating_point():
            vars(module)[attribute] = tensor.detach().float()
    vars(module)["forward"] = partial(_widened, module.forward, keep)


def _widened(forward: Callable[..., Any], keep: bool, *args: Any, **kwargs: Any) -> Any:
    was_wide = bool(args) and getattr(args[0], "dtype", None) == torch.float32
    args, kwargs = _recast((args, kwargs), torch.bfloat16, torch.float32)
    result = forward(*args, **kwargs)
    return result if keep or was_wide else _recast(result, torch.float32, torch.bfloat16)


def _recast(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda t: t.to(new) if t.dtype == old else t, tree)
