"""How llama.cpp describes each architecture, and in which order it wants the rows of a tensor."""

from typing import Any, ClassVar

import gguf
import torch
from attrs import frozen
from torch import Tensor

from harness.export.source import refuse

Order = Tensor | slice
_UNCHANGED = slice(None)


@frozen
class Layout:
    """As it stands, that of Qwen2 and Qwen3, whose tensors go in as they are."""

    config: Any
    arch: Any

    rope_types: ClassVar[tuple[str, ...]] = ("default",)

    @property
    def head_dim(self) -> int:
        config = self.config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    @property
    def rope(self) -> dict[str, Any]:
        return self.config.rope_parameters

    def require_possible(self) -> None:
        config = self.config
        if (kind := self.rope.get("rope_type", "default")) not in self.rope_types:
            refuse("GGUF", f"harness does not write its rope_type, {kind}")
        if config.hidden_act not in ("silu", "swish"):
            refuse("GGUF", f"llama.cpp would use SiLU in place of its {config.hidden_act}")
        if getattr(config, "sliding_window", None):
            refuse("GGUF", "llama.cpp would ignore its sliding_window")

    def describe(self, writer: Any) -> None:
        config = self.config
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(self.rope["rope_theta"])
        rotated = self.head_dim * self.rope.get("partial_rotary_factor", 1)
        writer.add_rope_dimension_count(int(rotated))

    def rename(self, name: str) -> str:
        """From a tensor's name inside the backbone."""
        names = gguf.get_tensor_name_map(self.arch, self.config.num_hidden_layers)
        whole = name if name.startswith("lm_head.") else f"model.{name}"
        found = names.get_name(whole, try_suffixes=(".weight", ".bias"))
        return found or refuse("GGUF", f"llama.cpp has no place for its tensor {name}")

    def rows(self, name: str) -> Order:
        """Also that of the rows of a LoRA's B."""
        return _UNCHANGED

    def columns(self, name: str) -> Order:
        """Also that of the columns of a LoRA's A."""
        return _UNCHANGED

    def convert(self, name: str, tensor: Tensor) -> Tensor:
        tensor = tensor[self.rows(name)]
        return tensor[:, self.columns(name)] if tensor.ndim == 2 else tensor

    def derived(self) -> dict[str, Tensor]:
        """The tensors that it has in place of settings."""
        return {}


class Llama(Layout):
    """Its rotary embedding turns neighbours, where transformers' pairs a head's two halves."""

    rope_types = ("default", "linear", "llama3")

    def rows(self, name: str) -> Order:
        query, key = self.config.num_attention_heads, self.config.num_key_value_heads
        if heads := {"q_proj": query, "k_proj": key}.get(name.split(".")[-2]):
            return torch.arange(heads * self.head_dim).view(heads, 2, -1).mT.flatten()
        return _UNCHANGED

    def derived(self) -> dict[str, Tensor]:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        if (kind := self.rope.get("rope_type", "default")) == "default":
            return {}
        scaled, _ = ROPE_INIT_FUNCTIONS[kind](self.config)
        plain = self.rope["rope_theta"] ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        return {"rope_freqs.weight": plain / scaled}


class Qwen35(Layout):
    """transformers has the value heads of one key head together. llama.cpp deals them out."""

    @property
    def interval(self) -> int:
        return [*self.config.layer_types, "full_attention"].index("full_attention") + 1

    def require_possible(self) -> None:
        super().require_possible()
        config = self.config
        kinds = enumerate(config.layer_types, start=1)
        if any((kind == "full_attention") != (n % self.interval == 0) for n, kind in kinds):
            refuse("GGUF", "its layer_types do not have full attention at one fixed interval")
        if config.linear_key_head_dim != config.linear_value_head_dim:
            refuse("GGUF", "its linear_key_head_dim and linear_value_head_dim differ")

    def describe(self, writer: Any) -> None:
        super().describe(writer)
        config = self.config
        writer.add_full_attention_interval(self.interval)
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_rope_dimension_sections([*self.rope.get("mrope_section", (11, 11, 10)), 0])

    def rename(self, name: str) -> str:
        return super().rename(name.replace(".dt_bias", ".dt_proj.bias"))

    def rows(self, name: str) -> Order:
        config, part = self.config, _in_delta_net(name)
        if part in ("in_proj_a", "in_proj_b", "A_log", "dt_bias"):
            return self._value_heads(1)
        values = self._value_heads(config.linear_value_head_dim)
        if part in ("in_proj_qkv", "conv1d"):
            before = 2 * config.linear_num_key_heads * config.linear_key_head_dim
            return torch.cat([torch.arange(before), before + values])
        return values if part == "in_proj_z" else _UNCHANGED

    def columns(self, name: str) -> Order:
        is_output = _in_delta_net(name) == "out_proj"
        return self._value_heads(self.config.linear_value_head_dim) if is_output else _UNCHANGED

    def convert(self, name: str, tensor: Tensor) -> Tensor:
        part = _in_delta_net(name)
        if part == "A_log":
            tensor = -tensor.exp()
        elif part == "conv1d":
            tensor = tensor.squeeze(1)
        elif name.endswith("norm.weight") and not part:  # the gated norm alone adds no 1
            tensor = tensor + 1
        return super().convert(name, tensor)

    def _value_heads(self, width: int) -> Tensor:
        keys, values = self.config.linear_num_key_heads, self.config.linear_num_value_heads
        return torch.arange(values * width).view(keys, -1, width).transpose(0, 1).flatten()


def _in_delta_net(name: str) -> str:
    return name.partition(".linear_attn.")[2].partition(".")[0]


_LAYOUTS = {
    "llama": (Llama, gguf.MODEL_ARCH.LLAMA),
    "mistral": (Llama, gguf.MODEL_ARCH.LLAMA),
    "qwen2": (Layout, gguf.MODEL_ARCH.QWEN2),
    "qwen3": (Layout, gguf.MODEL_ARCH.QWEN3),
    "qwen3_5_text": (Qwen35, gguf.MODEL_ARCH.QWEN35),
}


def layout_of(config: Any) -> Layout:
    if config.model_type not in _LAYOUTS:
        refuse("GGUF", f"it is a {config.model_type}, and harness writes {', '.join(_LAYOUTS)}")
    kind, arch = _LAYOUTS[config.model_type]
    layout = kind(config, arch)
    layout.require_possible()
    return layout
