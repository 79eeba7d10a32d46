"""A whole checkpoint. Each shard is copied, and then its adapted tensors are written over."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from harness.adapters.kinds import kind_of
from harness.export.source import Source, product, refuse, write_json
from harness.identity.base import CONFIG, SHARD_INDEX, base_weight_files, code_files, read_config
from harness.identity.weights import StoredTensor, locate_tensors, tensor_bytes
from harness.models.precision import bare

_BLOCK = 1 << 20
"""The values that are summed at once."""


def write_merged(source: Source, folder: Path, changes: Mapping[str, Any]) -> None:
    """`changes` are to its config."""
    shards, head = base_weight_files(source.base), source.head("merged") if source.labels else {}
    count = len(shards) + bool(head)
    files = [folder / f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for shard, file in zip(shards, files, strict=False):
        shutil.copyfile(shard, file)
    if head:
        files[-1].write_bytes(save(head, metadata={"format": "pt"}))
    stored = locate_tensors(files)
    keys = {bare(key, source.text_model): key for key in stored}
    for name in source.deltas:
        _add(stored, _as_stored(source, name, stored, keys), rounded=source.settings.round_to_bf16)
    places = {key: stored[key].path.name for key in sorted(stored)}
    total = sum(tensor.size for tensor in stored.values())
    write_json(folder / SHARD_INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    write_json(folder / CONFIG, _config(source, changes))
    for file in (*code_files(source.base), *source.base.glob("*processor_config.json")):
        shutil.copyfile(file, folder / file.name)
    source.save_tokenizer(folder)


def _as_stored(
    source: Source, name: str, stored: Mapping[str, StoredTensor], keys: Mapping[str, str]
) -> dict[str, Tensor]:
    """A layer's delta, named and split as in the checkpoint, which may not be as in the model."""
    from transformers.core_model_loading import revert_weight_conversion

    model, change = source.text_model, product(source.deltas[name])
    if kind_of(model.base_model.get_submodule(name.rpartition(".")[0])) == "transposed":
        change = change.T
    whole = f"{model.base_model_prefix}.{name}"
    # transformers also loads a tensor that is stored just as the model holds it.
    for layout in (revert_weight_conversion(model, {whole: change}), {whole: change}):
        parts = {keys.get(bare(key, model), ""): part for key, part in layout.items()}
        if all(key and stored[key].shape == list(part.shape) for key, part in parts.items()):
            return parts
    return refuse("merged", f"the checkpoint has no tensor of its own for {name}: export peft")


def _add(
    stored: Mapping[str, StoredTensor], deltas: Mapping[str, Tensor], *, rounded: bool
) -> None:
    for key, delta in deltas.items():
        place = stored[key]
        with safe_open(place.path, "pt") as file, place.path.open("r+b") as stream:
            stream.seek(place.offset)
            rows = max(_BLOCK // delta[0].numel(), 1)
            for weight, part in zip(
                file.get_tensor(key).split(rows), delta.split(rows), strict=True
            ):
                merged = ((weight.bfloat16() if rounded else weight) + part).to(weight.dtype)
                if not merged.isfinite().all():
                    refuse("merged", f"with its delta, {key} overflows {place.dtype}")
                stream.write(tensor_bytes(merged.contiguous()))


def _config(source: Source, changes: Mapping[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = dict(read_config(source.base))
    for outdated in ("transformers_weights", "torch_dtype", "num_labels"):
        config.pop(outdated, None)
    if "text_config" in config:  # a wrapper's head may read either
        config["text_config"] = config["text_config"] | changes
    named = {"architectures": [type(source.consumers_model).__name__], "dtype": "bfloat16"}
    return config | named | dict(changes)
