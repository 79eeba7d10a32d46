"""Any causal model, on transformers' own PyTorch code. None of its kernels is gated alone."""

import copy
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from itertools import product
from pathlib import Path
from typing import Any

import torch
from attrs import evolve
from torch import nn

from harness.config import GENERIC, TINY_VOCABULARY
from harness.errors import UsageError, one_line
from harness.identity.base import code_files
from harness.kernels.bound import Bound
from harness.kernels.packages import pytorch_alone
from harness.models.families import proxy
from harness.models.families.decoder import attention_shapes, require_causal
from harness.models.families.interface import ModelFamily
from harness.models.shapes import Shapes

logger = logging.getLogger(__name__)

_MARK = "harness_family"
"""In a loaded config and in a proxy's, so that whatever holds the model knows the user's choice."""
_MOST_PARAMETERS, _MOST_LAYERS = 500_000_000, 8
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_FEED_FORWARD = ("intermediate_size", "ffn_hidden_size", "ffn_dim")
_MAMBA_HEADS = ("num_heads", "mamba_n_heads")
_PEFT_REFUSES_OUT_PROJ = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")


class Generic(ModelFamily):
    name, is_bound = GENERIC, False
    shipped_attention = "eager"  # SDPA has no cap, and older transformers drops it in silence

    def accepts(self, config: Mapping[str, Any]) -> bool:
        return config.get(_MARK) == GENERIC

    def require_trainable(self, config: Any) -> None:
        require_causal(config)

    def prepare(self, model: Any) -> None:
        setattr(model.config, _MARK, GENERIC)
        model.config._attn_implementation = model.config._experts_implementation = "eager"

    def bind_layers(self, bound: Bound) -> AbstractContextManager[None]:
        return pytorch_alone()

    def lora_targets(self, backbone: nn.Module) -> list[str]:
        """Without those that a short pass never calls: a fused path reads their weight directly."""
        ran: set[str] = set()
        with ExitStack() as hooks, pytorch_alone(), torch.no_grad():
            for name, module in backbone.named_modules():
                hook = module.register_forward_hook(lambda *_, name=name: ran.add(f".{name}"))
                hooks.enter_context(hook)
            _short_pass(backbone)
        kind = getattr(backbone.config, "model_type", None)
        refused = ("out_proj",) if kind in _PEFT_REFUSES_OUT_PROJ else ()
        targets = (name for name in super().lora_targets(backbone) if name not in refused)
        return [name for name in targets if any(path.endswith(f".{name}") for path in ran)]

    def write_proxy(
        self, base: Path, config: Any, folder: Path, device: str, seed: int, *, remote_code: bool
    ) -> Shapes:
        has_heads = isinstance(getattr(config, "num_attention_heads", None), int)
        shapes = (attention_shapes(config) if has_heads else Shapes(1, 1)).for_device("cpu")
        causes = []
        for kept, settings in _ever_fewer_changes(config, shapes):
            try:
                model = _try_proxy(config, settings, seed, remote_code)
                break
            except Exception as error:  # an unknown model may fail in any way
                causes.append(f"\n  with {kept}: {one_line(error)[:200]}")
        else:
            raise UsageError(f"cannot make a tiny {config.model_type} to gate:{''.join(causes)}")
        if causes:
            logger.info(f"the proxy has {kept}, for a smaller one failed{''.join(causes)}")
        shapes = evolve(shapes, hidden_size=model.config.hidden_size)
        proxy.save_proxy(model, shapes, folder)
        for file in code_files(base) if remote_code else ():
            shutil.copyfile(file, folder / file.name)
        return shapes


def _ever_fewer_changes(config: Any, shapes: Shapes) -> Iterator[tuple[str, dict[str, Any]]]:
    """Nothing says which of an unknown model's sizes depend on each other."""
    stored = config.to_dict()
    common = proxy.common_settings(shapes, [])
    heads = {name: common.pop(name) for name in ("num_attention_heads", "num_key_value_heads")}
    del common["hidden_size"], common["layer_types"], common["num_hidden_layers"]
    heads["num_kv_heads"] = shapes.num_key_value_heads
    width = shapes.num_attention_heads * shapes.head_dim
    heads |= dict.fromkeys(("hidden_size", "word_embed_proj_dim"), width)
    for name in _MAMBA_HEADS:  # they fill a multiple of the width
        if isinstance(stored.get(name), int):
            heads[name] = max(1, stored[name] * width // config.hidden_size)
            heads |= dict.fromkeys(("n_groups", "mamba_n_groups"), 1)
    feed_forward = dict.fromkeys(_FEED_FORWARD, common.pop("intermediate_size"))
    feed_forward["moe_intermediate_size"] = proxy.EXPERT_WIDTH
    top_k, groups = (stored.get(name) or 1 for name in ("num_experts_per_tok", "n_group"))
    for name in _EXPERT_COUNTS:
        if isinstance(stored.get(name), int) and isinstance(top_k, int):
            feed_forward[name] = min(stored[name], 2 * top_k * groups)
    common |= dict.fromkeys(("chunk_size", "mamba_chunk_size"), 32)  # so that rows span several
    depths = {"a few layers": _few_layers(config, stored), "all layers": {}}
    widths = {
        "fewer heads": feed_forward | heads,
        "narrower feed-forward layers": feed_forward,
        "the base's widths": {},
    }
    for (depth, layers), (kept, sizes) in product(depths.items(), widths.items()):
        settings = (common | layers | sizes).items()
        yield (
            f"{depth} and {kept}",
            {name: value for name, value in settings if _is_set(config, name)},
        )


def _is_set(config: Any, name: str) -> bool:
    """Some configs derive a size from the others, and have no setter for it."""
    found = getattr(type(config), name, None)
    return hasattr(config, name) and not (isinstance(found, property) and found.fset is None)


def _few_layers(config: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Each kind of layer comes twice, so that a LoRA weight lies upstream of it."""
    depth = config.num_hidden_layers
    by_layer = {
        name: values
        for name, values in stored.items()
        # In a shallow model, a list may have that length by chance.
        if isinstance(values, list) and len(values) == depth and (depth > 8 or "layer" in name)
    }
    derived = getattr(config, "layer_types", None) or [None] * depth
    kinds = [repr(kind) for kind in zip(derived, *by_layer.values(), strict=False)]
    firsts = sorted({kinds.index(kind) for kind in kinds})
    if "layer_types" not in by_layer:  # a layer's kind may then follow from its number
        chosen = list(range(min(depth, max(4, firsts[-1] + 2), _MOST_LAYERS)))
    else:
        chosen = (2 * firsts)[:_MOST_LAYERS]
    lists = {name: [values[index] for index in chosen] for name, values in by_layer.items()}
    return lists | {"num_hidden_layers": len(chosen)}


def _try_proxy(real: Any, settings: Mapping[str, Any], seed: int, remote_code: bool) -> Any:
    from transformers import AutoModelForCausalLM

    config = proxy.changed(real, settings)
    with torch.device("meta"):
        whole, empty = (
            AutoModelForCausalLM.from_config(each, trust_remote_code=remote_code)
            for each in (copy.deepcopy(real), config)
        )
    wanted, found = ({type(x).__name__ for x in model.modules()} for model in (whole, empty))
    if lost := sorted(wanted - found):
        raise UsageError(f"it would have no {lost[0]}, which would then go unchecked")
    if (count := empty.num_parameters()) > _MOST_PARAMETERS:
        raise UsageError(f"it would have {count:,} parameters, of {_MOST_PARAMETERS:,} at most")
    config.validate()
    model = proxy.build_proxy(config, seed, remote_code=remote_code).eval()
    Generic().prepare(model)
    with pytorch_alone(), torch.no_grad():
        _short_pass(model)
    if len(model.get_input_embeddings().weight) != TINY_VOCABULARY:
        raise UsageError("its vocabulary does not follow its config's vocab_size")
    return model


def _short_pass(model: Any) -> None:
    model(input_ids=torch.arange(1, 9, device=model.device)[None], use_cache=False)
