"""Write GGUF files, one tensor at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from harness.adapters.plan import Delta
from harness.export.gguf import programs
from harness.export.gguf.layouts import Layout, layout_of
from harness.export.gguf.vocabulary import describe_vocabulary
from harness.export.source import Source, product, refuse
from harness.identity.base import base_weight_files
from harness.identity.weights import StoredTensor, locate_tensors
from harness.models.precision import bare

MODEL, BASE, ADAPTER = "model.gguf", "base.gguf", "adapter.gguf"


def write_gguf(source: Source, folder: Path, quantize: str | None, *, merged: bool) -> None:
    if source.labels:
        refuse("GGUF", "it is a classifier: export peft or merged")
    layout, path = layout_of(source.text_config), folder / (MODEL if merged else BASE)
    unquantized = path.with_suffix(".f16") if quantize else path
    _write_model(source, layout, source.deltas if merged else {}, unquantized)
    if quantize:
        programs.quantize(unquantized, path, quantize)
        unquantized.unlink()
    if not merged:
        write_adapter(source, folder / ADAPTER)


def _write_model(source: Source, layout: Layout, deltas: Mapping[str, Delta], path: Path) -> None:
    stored = locate_tensors(base_weight_files(source.base))
    keys = {bare(key, source.text_model): key for key in stored}
    loaders: dict[str, Callable[[], Tensor]] = {}
    shapes: dict[str, torch.Size] = {}
    # A tied output layer is not among these, and llama.cpp then uses the embedding.
    for whole, empty in source.text_model.named_parameters():
        name = bare(whole, source.text_model)
        own, key = layout.rename(name), keys[name]
        loaders[own] = partial(_load, source, layout, stored[key], key, deltas.get(name))
        shapes[own] = layout.convert(name, empty).shape
    for own, tensor in layout.derived().items():
        loaders[own], shapes[own] = tensor.float, tensor.shape
    with _writing(path, layout) as writer:
        writer.add_type(gguf.GGUFType.MODEL)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        if deltas:
            writer.add_string("harness.adapter", source.adapter.digest)
        layout.describe(writer)
        describe_vocabulary(source, writer)
        # llama.cpp's norms, biases and conv take FP32 alone.
        types = {
            name: np.dtype(np.float16 if len(shape) == 2 and "conv1d" not in name else np.float32)
            for name, shape in shapes.items()
        }
        for name, shape in shapes.items():
            writer.add_tensor_info(name, shape, types[name], shape.numel() * types[name].itemsize)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, load in loaders.items():
            with np.errstate(over="ignore"):
                values = load().numpy().astype(types[name], order="C")
            if not np.isfinite(values).all():
                refuse("GGUF", f"its tensor {name} overflows F16")
            writer.write_tensor_data(values)


def _load(
    source: Source, layout: Layout, place: StoredTensor, key: str, delta: Delta | None
) -> Tensor:
    with safe_open(place.path, "pt") as file:
        tensor = file.get_tensor(key)
        tensor = (tensor.bfloat16() if source.settings.round_to_bf16 else tensor).float()
    return layout.convert(
        bare(key, source.text_model), tensor + product(delta) if delta else tensor
    )


def write_adapter(source: Source, path: Path) -> None:
    layout = layout_of(source.text_config)
    alphas = {delta.scale * len(delta.a) for delta in source.deltas.values()}
    if len(alphas) != 1:
        refuse("gguf-lora", "its layers have different alphas: export gguf")
    with _writing(path, layout) as writer:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        # llama.cpp divides this by the rank, and knows no rsLoRA.
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alphas.pop())
        writer.add_string("harness.adapter", source.adapter.digest)
        for name, delta in source.deltas.items():
            factors = {"a": delta.a[:, layout.columns(name)], "b": delta.b[layout.rows(name)]}
            for letter, factor in factors.items():
                writer.add_tensor(
                    f"{layout.rename(name)}.lora_{letter}", factor.contiguous().numpy()
                )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


@contextlib.contextmanager
def _writing(path: Path, layout: Layout) -> Iterator[Any]:
    with contextlib.closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[layout.arch])) as writer:
        yield writer
