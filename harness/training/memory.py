"""Estimate a training step's memory from a checkpoint's headers, and find settings that fit.

It needs no torch, for the probe asks. docs/benchmarks.md compares it with measured peaks.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from harness.config import Data, Model, Runtime
from harness.data.rows import PLACES_AT_ONCE
from harness.identity.base import base_weight_files, read_config
from harness.identity.weights import StoredTensor, locate_tensors
from harness.models.quantization import SENSITIVE, ends_in, layer_of, stored_shapes
from harness.training.config import ALL_LINEAR, Train, target_names

GIB = 1 << 30
_NOT_LOADED = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+|multi_modal_projector|mtp)\.")
_OUTPUT_LAYER = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embeddings|word_embeddings|embed_in|wte)\.weight$")
_ROUTED = re.compile(r"\.experts\.|_moe\.(in|out)put_linear\.")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.\d+")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token")
_NF4_BYTES = 1 / 2 + 2 / 64
_FILLED = 0.85
"""Of the room, by advice. The rest is for the estimate's error and the allocator's gaps."""
_TRAINED_COPIES = 6
"""The weights, AdamW's two moments, and three gradients: a micro-batch's twice, and a step's."""
# In values for each output of a layer's linear layers. They were fitted at Qwen3.5's shapes.
_SAVED = {"fused": 1.6, "peft": 3.1}
_WHILE_RECOMPUTED = {"fused": 2.0, "peft": 3.8}
_BYTES_A_LOGIT = {"fused": 6, "peft": 16}


def places_at_once(*, quantized: bool) -> int:
    """The tokens whose logits a loss holds at a time. Whoever quantises is short of memory."""
    return PLACES_AT_ONCE // 4 if quantized else PLACES_AT_ONCE


@frozen
class Setup:
    """All that a step's memory depends on."""

    train: Train
    max_tokens: int
    quantized: bool
    generates: bool
    on_gpu: bool = True

    @classmethod
    def of(cls, train: Train, data: Data, model: Model, runtime: Runtime) -> "Setup":
        quantized, on_gpu = bool(model.quantize), runtime.device == "cuda"
        return cls(train, data.max_tokens, quantized, data.has_completions, on_gpu)

    @property
    def rows(self) -> int:
        return min(self.train.micro_batch or self.train.batch, self.train.batch)

    @property
    def tokens(self) -> int:
        """Of the largest micro-batch, if every row is as long as a row may be."""
        most = self.rows * self.max_tokens
        return min(most, max(self.train.micro_batch_tokens or most, self.max_tokens))


@frozen
class Estimate:
    """In bytes, on each rank."""

    fixed: float
    """The base, the adapter and the optimizer: what a step takes whatever its rows are."""
    activations: float

    @property
    def total(self) -> float:
        return self.fixed + self.activations


@frozen
class _Matrix:
    name: str
    shape: list[int]
    stored_bytes: int | None
    """Only if it is stored in NF4."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def is_linear(self) -> bool:
        """Of a decoder layer."""
        return layer_of(self.name) != self.name and "conv1d" not in self.name

    @property
    def outputs(self) -> int:
        return self.count // self.shape[-1]


class Estimator:
    def __init__(self, folder: Path) -> None:
        stored = locate_tensors(base_weight_files(folder))
        # Experts that are stored one by one are stacked, as they are in the model.
        alike = Counter(
            (_EXPERT_NUMBER.sub("", name), tuple(shape), _nf4_bytes(stored[name], shape))
            for name, shape in stored_shapes(stored).items()
            if len(shape) > 1 and all(shape) and not _NOT_LOADED.search(name)
        )
        matrices = [
            _Matrix(name, [count, *shape], size and count * size)
            for (name, shape, size), count in alike.items()
        ]
        self._output = [each for each in matrices if _OUTPUT_LAYER.search(each.name)]
        self._backbone = [each for each in matrices if each not in self._output]
        embeddings = (each.shape for each in matrices if _EMBEDDING.search(each.name))
        self._vocabulary, self._width = next(embeddings, [0, 0])[-2:]
        self._is_quantized = any(each.stored_bytes for each in matrices)
        self._routed_share = _routed_share(read_config(folder))

    def estimate(self, setup: Setup) -> Estimate:
        train, size = setup.train, 2 if setup.train.precision == "bf16" else 4
        loaded = self._backbone + self._output * setup.generates
        layers, outputs = defaultdict[str, float](float), defaultdict[str, float](float)
        for each in loaded:
            layers[layer_of(each.name)] += self._held_bytes(each, setup)
        linear = [each for each in self._backbone if each.is_linear]
        for each in linear:
            share = self._routed_share if _ROUTED.search(each.name) else 1
            outputs[layer_of(each.name)] += share * each.outputs
        base = sum(layers.values())
        if train.shard_base:  # a layer is gathered into one buffer, and copied out of that
            base = base / train.ranks + min(train.ranks, 2) * max(layers.values(), default=0)
        trained = sum(_factors(each, train) for each in linear)
        dequantized = setup.quantized * size * max((each.count for each in linear), default=0)

        value = size * setup.tokens
        places = min(setup.tokens, places_at_once(quantized=setup.quantized)) * setup.generates
        loss = places * self._vocabulary * _BYTES_A_LOGIT[train.delta]
        if train.gradient_checkpointing or train.memory_gib:
            kept = value * self._width * (len(outputs) + 2.0)
            layer = value * _WHILE_RECOMPUTED[train.delta] * max(outputs.values(), default=0)
        else:
            kept, layer = value * _SAVED[train.delta] * sum(outputs.values()), 0.0
        activations = kept + max(loss, layer + dequantized)
        if train.graphs:  # they keep memory of their own, and each is checked by a pass without it
            activations += kept + layer + dequantized
        return Estimate(base + 4 * _TRAINED_COPIES * trained, activations)

    def advise(self, setup: Setup, room: float) -> str:
        """The fewest changes, of those that cost least, with which a step would fit."""
        room *= _FILLED
        for changes in _ever_more_changes(setup):
            if self.estimate(_changed(setup, changes)).total <= room:
                break
        else:
            least = in_gib(self.estimate(_changed(setup, changes)).total)
            return f"Even with {_named(changes)} it needs about {least}: it takes a larger device."
        for key in reversed(list(changes)):
            fewer = {other: value for other, value in changes.items() if other != key}
            is_needed = key in ("train.graphs", "train.shard_base")  # by the changes after them
            if not is_needed and self.estimate(_changed(setup, fewer)).total <= room:
                changes = fewer
        for rows in range(changes.get("train.micro_batch", setup.rows) + 1, setup.rows):
            more = changes | {"train.micro_batch": rows}  # a later change may have made room
            if self.estimate(_changed(setup, more)).total > room:
                break
            changes = more
        needed = in_gib(self.estimate(_changed(setup, changes)).total)
        return f"It would need about {needed} with {_named(changes)}."

    def _held_bytes(self, matrix: _Matrix, setup: Setup) -> float:
        is_sensitive = self._is_quantized or ends_in(matrix.module, SENSITIVE)
        if setup.quantized and matrix.is_linear and not is_sensitive:
            return _NF4_BYTES * matrix.count
        is_tied = setup.generates and not self._output
        is_looked_up = _EMBEDDING.search(matrix.name) and not (is_tied or setup.train.shard_base)
        if is_looked_up and setup.quantized and setup.on_gpu:
            return 0  # it stays in the host's memory
        is_widened = setup.train.precision == "fp32" and not setup.train.shard_base
        return matrix.stored_bytes or matrix.count * (4 if is_widened else 2)


def in_gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / (1 << 20):.1f} MiB"


def _nf4_bytes(stored: StoredTensor, shape: list[int]) -> int | None:
    """With a scale in FP32 for each 64 values."""
    return None if stored.shape == shape else stored.size + stored.size // 8


def _routed_share(config: Mapping[str, Any]) -> float:
    text = config.get("text_config") or config
    count, top_k = (next(filter(None, map(text.get, keys)), 1) for keys in (_EXPERTS, _TOP_K))
    return top_k / count if isinstance(count, int) and isinstance(top_k, int) else 1


def _factors(matrix: _Matrix, train: Train) -> int:
    targets = target_names(train.targets) or (ALL_LINEAR,)
    if _ROUTED.search(matrix.name):
        is_adapted = any("experts" in name.split(".") for name in targets)
    else:
        is_adapted = ALL_LINEAR in targets or ends_in(matrix.module, targets)
    *stacked, outputs, inputs = matrix.shape
    return is_adapted * math.prod(stacked) * train.rank * (outputs + inputs)


def _ever_more_changes(setup: Setup) -> Iterator[dict[str, Any]]:
    """First those that cost only time, and last those that take more devices."""
    train, changes = setup.train, dict[str, Any]()
    if train.graphs:
        yield (changes := {"train.graphs": False})
    if not (train.gradient_checkpointing or train.memory_gib):
        yield (changes := changes | {"train.gradient_checkpointing": True})
    rows = -(-setup.tokens // setup.max_tokens)
    while rows := rows // 2:
        yield (changes := changes | {"train.micro_batch": rows})
    if train.precision != "bf16":
        yield (changes := changes | {"train.precision": "bf16"})
    if not setup.quantized:
        yield (changes := changes | {"model.quantize": "nf4"})
    for length in (setup.max_tokens // 2, setup.max_tokens // 4):
        if length >= 512:
            yield changes | {"data.max_tokens": length}
    for ranks in (2, 4, 8, 16):
        yield changes | {"train.shard_base": True, "train.ranks": ranks * train.ranks}


def _changed(setup: Setup, changes: Mapping[str, Any]) -> Setup:
    own = {key[6:]: value for key, value in changes.items() if key.startswith("train.")}
    # A step needs a micro-batch for each rank. More of them take no more memory.
    rows = own.setdefault("micro_batch", setup.rows)
    own["batch"] = rows * own.get("ranks", setup.train.ranks)
    return evolve(
        setup,
        train=evolve(setup.train, **own),
        max_tokens=changes.get("data.max_tokens", setup.max_tokens),
        quantized=setup.quantized or "model.quantize" in changes,
    )


def _named(changes: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}: {str(value).lower()}" for key, value in changes.items())
