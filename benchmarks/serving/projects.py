"""The two projects of the study, and the wrong adapters that are served in their place."""

import json
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from attrs import evolve
from ruamel.yaml import YAML
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from harness.adapters.folder import read_adapter
from harness.data.tokens import load_tokenizer
from harness.export.gguf.writing import write_adapter
from harness.export.source import Source
from harness.models.families.proxy import draw_decay
from harness.probe.params import read_params
from harness.project.dvc_yaml import Project
from harness.receipts.external_inputs import BASE, base_folder
from harness.tasks import TASKS

ADAPTER = "artifacts/train/adapter"
_DATES = Path(__file__).parents[2] / "examples/dates"
# With a constant rate and no warm-up, a shorter run ends at a checkpoint of the longer one.
_SHARED = {"train": {"schedule": "constant", "warmup": 0.0}, "kernels": {"check": []}}
_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}{{ m.content }}</turn>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a{% endif %}"
)
_QWEN = {
    "vocab_size": 288,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    # With one key head, or as many as value heads, their order could not be wrong.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "max_position_embeddings": 512,
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def run(root: Path, *command: str) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [sys.executable, "-m", *command],
        cwd=root,
        env=os.environ | {"PATH": path, "DVC_NO_ANALYTICS": "1", "LOKY_MAX_CPU_COUNT": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")


def set_params(root: Path, sections: dict[str, dict[str, Any]]) -> None:
    params = YAML().load(root / "params.yaml")
    for name, values in sections.items():
        params[name].update(values)
    YAML().dump(params, root / "params.yaml")


def start_smollm2(root: Path) -> None:
    run(root.parent, "harness", "init", root.name)
    shutil.copyfile(_DATES / "params.yaml", root / "params.yaml")
    subprocess.run([sys.executable, _DATES / "prepare.py"], cwd=root, check=True)
    set_params(root, _SHARED)


def start_qwen(root: Path) -> None:
    """Random weights in Qwen3.5's published layout. It learns to write three digits backwards."""
    run(root.parent, "harness", "init", root.name)
    _write_qwen(base := root.with_name(f"{root.name}-base"))
    numbers = [f"{number:03}" for number in random.Random(0).sample(range(1000), 600)]
    lines = (json.dumps({"prompt": text, "completion": text[::-1]}) + "\n" for text in numbers)
    (root / "rows.jsonl").write_text("".join(lines))
    data = {"task": "generate", "train": "rows.jsonl", "validation": None, "test": 0.1}
    sections: dict[str, dict[str, Any]] = {
        "runtime": {"threads": 1},
        "kernels": {"backends": ["torch"]},
        "model": {"base": str(base)},
        "data": data | {"chat": True, "max_tokens": 24},
        "train": {"steps": 60, "batch": 16, "lr": 0.002},
    }
    set_params(root, sections)
    set_params(root, _SHARED)


def _write_qwen(folder: Path) -> None:
    config = transformers.Qwen3_5Config(
        text_config=_QWEN, vision_config=_VISION | {"out_hidden_size": _QWEN["hidden_size"]}
    )
    config.architectures = ["Qwen3_5ForConditionalGeneration"]
    with torch.device("meta"):
        model = transformers.Qwen3_5ForConditionalGeneration(config)
    draw, tensors = torch.Generator().manual_seed(0), {"mtp.fc.weight": torch.ones(2, 2).bfloat16()}
    for name, empty in sorted(model.named_parameters()):
        values = torch.randn(empty.shape, generator=draw)
        if name.endswith(("A_log", "dt_bias")):
            values = draw_decay(name, torch.rand(empty.shape, generator=draw))
        elif empty.ndim == 1:
            values = 0.1 * values + name.endswith("linear_attn.norm.weight")
        elif "embed_tokens" not in name:
            values *= (3 if "lm_head" in name else 1) / empty.shape[-1] ** 0.5
        is_wide = name.endswith(("A_log", "linear_attn.norm.weight"))
        tensors[name] = values if is_wide else values.bfloat16()
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    special = ["<end>", "<turn>", "</turn>"]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=_TEMPLATE
    ).save_pretrained(folder)


def source_of(root: Path) -> Source:
    params = read_params(Project(root))
    base, data = base_folder(params.model)[BASE], params.data
    form = TASKS[data.task].make_format(data, load_tokenizer(base), None)
    return Source(base, params.model, read_adapter(root / ADAPTER), form, base)


def write_wrong_adapters(root: Path, folder: Path) -> None:
    """As GGUF files: another seed's, the checkpoint at 90% of the steps, and half the layers."""
    source, steps = source_of(root), read_params(Project(root)).train.steps or 0
    folder.mkdir()
    write_half_the_layers(source, folder / "half.gguf")
    changes = {"seed": {"seed": 1}, "earlier": {"steps": steps * 9 // 10}}
    for name, adapter in _retrained(root, changes):
        write_adapter(evolve(source, adapter=adapter), folder / f"{name}.gguf")


def write_half_the_layers(source: Source, path: Path) -> None:
    kept = {
        key: tensor * (int(key.partition(".layers.")[2].partition(".")[0]) % 2)
        for key, tensor in source.adapter.tensors.items()
    }
    write_adapter(evolve(source, adapter=evolve(source.adapter, tensors=kept)), path)


def _retrained(root: Path, changes: dict[str, dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, train in changes.items():
        copy = Path(shutil.copytree(root, root.with_name(f"{root.name}-{name}")))
        set_params(copy, {"train": train})
        run(copy, "dvc", "repro", "train")
        yield name, read_adapter(copy / ADAPTER)
        shutil.rmtree(copy)
