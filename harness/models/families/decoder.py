"""Causal decoders that mix tokens by attention alone, such as Llama and GPT-2.

Most other families start from this one, and say how their proxy differs.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from attrs import evolve

from harness.errors import UsageError
from harness.identity.base import code_files
from harness.models.families import proxy
from harness.models.families.interface import ModelFamily
from harness.models.shapes import Shapes

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


class Decoder(ModelFamily):
    name = "decoder"
    paired_blocks: ClassVar[tuple[str, ...]] = ("Llama", "Mistral", "Qwen2", "Qwen3")
    # Some models put their window in a mask alone, which the bound attention never sees.
    row_limits: ClassVar[tuple[str, ...]] = (
        "max_position_embeddings",
        "sliding_window",
        "attention_chunk_size",
    )

    def accepts(self, config: Mapping[str, Any]) -> bool:
        """With no `types`, all: an adapter installs on any model, and only training asks more."""
        return not self.types or super().accepts(config)

    def require_trainable(self, config: Any) -> None:
        if config.model_type in self.types:
            return
        require_causal(config)
        if config.get_text_config() is not config:
            refuse(config, "is multimodal")
        if kinds := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
            refuse(config, f"has {', '.join(sorted(kinds))} layers, whose kernels have no gate")
        if not isinstance(getattr(config, "num_attention_heads", None), int):
            refuse(config, "has no attention heads to gate")

    def shapes(self, config: Any, device: str) -> Shapes:
        """Those at which its kernels are gated."""
        shapes = attention_shapes(config).for_device(device)
        return evolve(shapes, hidden_size=shapes.num_attention_heads * shapes.head_dim)

    def proxy_settings(self, config: Any, shapes: Shapes) -> dict[str, Any]:
        """What the proxy's config has in place of the base's."""
        # A LoRA weight must lie upstream of each kind of layer, so each comes twice.
        kinds = 2 * list(dict.fromkeys(getattr(config, "layer_types", None) or ()))
        settings = proxy.common_settings(shapes, kinds)
        settings["word_embed_proj_dim"] = shapes.hidden_size  # OPT's own name for a width
        return {name: value for name, value in settings.items() if hasattr(config, name)}

    def write_proxy(
        self, base: Path, config: Any, folder: Path, device: str, seed: int, *, remote_code: bool
    ) -> Shapes:
        shapes, remote_code = self.shapes(config, device), remote_code and not self.is_ported
        small = proxy.changed(config, self.proxy_settings(config, shapes))
        proxy.save_proxy(proxy.build_proxy(small, seed, remote_code=remote_code), shapes, folder)
        for file in code_files(base) if remote_code else ():
            shutil.copyfile(file, folder / file.name)
        return shapes


def attention_shapes(config: Any) -> Shapes:
    heads = config.num_attention_heads
    return Shapes(
        num_attention_heads=heads,
        num_key_value_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
    )


def is_causal(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED

    # GPT-NeoX and a few other decoders have `is_decoder: false` too, and never read it.
    is_encoder = config.model_type in MASKED and not getattr(config, "is_decoder", False)
    return not (config.is_encoder_decoder or is_encoder)


def require_causal(config: Any) -> None:
    if not is_causal(config):
        raise UsageError(
            f"the base, a {config.model_type}, is no causal decoder. For such a model, see "
            "harness.stage"
        )


def refuse(config: Any, problem: str) -> NoReturn:
    raise UsageError(
        f"the base, a {config.model_type}, {problem}. To run it on transformers' own PyTorch code, "
        "with no kernel gated alone, set model.family: generic (in a command, --family generic)"
    )
