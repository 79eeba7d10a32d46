"""Which layers are held in NF4, and how a checkpoint stores them. The probe asks, with no torch."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from harness.errors import UsageError
from harness.identity.base import read_config
from harness.identity.strict_json import load_object
from harness.identity.weights import StoredTensor

SENSITIVE = (
    # The write gates and the decays of Gated DeltaNet and KDA, and KDA's low-rank output gate.
    *("in_proj_a", "in_proj_b", "in_proj_ba", "a_proj", "b_proj"),
    *("f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj"),
    # What makes Mamba's step sizes. In Mamba-2 they are rows of the input projection.
    *("dt_proj", "x_proj", "mamba.in_proj", "mixer.in_proj"),
    # Routers, and what weighs or picks as they do.
    *("gate", "router", "router.layer", "shared_expert_gate", "index_qk_proj"),
    *("block_inject_weight", "input_mix_weight_down", "input_mix_weight_up"),
)
"""The endings of the names of the layers that stay as they are stored."""
AS_IN_TRANSFORMERS = ("experts",)
"""It quantises every linear layer, and no stack of routed experts."""
QUANT_STATE = ".quant_state.bitsandbytes__"
BESIDE_A_WEIGHT = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_LAYER = re.compile(r".*?\.\d+(?=\.)|.*")


def ends_in(name: str, endings: Iterable[str]) -> bool:
    """As PEFT matches a module's name: by whole parts, from its end."""
    return f".{name}".endswith(tuple(f".{ending}" for ending in endings))


def layer_of(name: str) -> str:
    """Up to its first number, as in `model.layers.3`. With none, the whole name."""
    return next(_LAYER.finditer(name))[0]


def quant_states(stored: Iterable[str]) -> dict[str, str]:
    """For each quantised weight of a checkpoint, the tensor that holds its settings as JSON."""
    return {key.partition(QUANT_STATE)[0]: key for key in stored if QUANT_STATE in key}


def model_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Without those that bitsandbytes stores beside a weight, to say how it is quantised."""
    beside = {f"{weight}.{part}" for weight in quant_states(stored) for part in BESIDE_A_WEIGHT}
    return {k: held for k, held in stored.items() if k not in beside and QUANT_STATE not in k}


def stored_shapes(stored: Mapping[str, StoredTensor]) -> dict[str, list[int]]:
    """A quantised weight has the shape that it stands for."""
    shapes = {key: held.shape for key, held in model_tensors(stored).items()}
    for key, settings in quant_states(stored).items():
        shape = load_object(b"".join(map(bytes, stored[settings].blocks())), settings).get("shape")
        if key not in shapes or not (isinstance(shape, list) and {*map(type, shape)} == {int}):
            raise UsageError(f"the base's {settings} describes no weight of it")
        shapes[key] = shape
    return shapes


def is_stored_in_nf4(folder: Path) -> bool:
    """A checkpoint that is quantised in any other way is refused."""
    settings = read_config(folder).get("quantization_config")
    if not settings:
        return False
    given = settings if isinstance(settings, dict) else {}
    is_4bit = given.get("load_in_4bit", given.get("_load_in_4bit"))
    if not (is_4bit and given.get("bnb_4bit_quant_type") == "nf4"):
        raise UsageError(
            "the base is quantized, and not in bitsandbytes' NF4: give its BF16 checkpoint"
        )
    return True


def require_declared(folder: Path, quantize: str | None) -> None:
    """The gates go by `model.quantize` alone."""
    if is_stored_in_nf4(folder) and not quantize:
        raise UsageError("the base is stored in NF4: set model.quantize: nf4, or give it in BF16")
