"""The estimate of a step's memory, and what the probe says of it."""

import json
import math
import re
from unittest.mock import patch

import pytest
import torch
from attrs import evolve

from benchmarks.gpu_jobs import settings_of
from harness.config.structuring import structure
from harness.errors import HarnessError, UsageError
from harness.kernels.lazy import held_bytes
from harness.kernels.packages import qwen_module
from harness.models.families.qwen3_5 import QWEN_SHAPES, tiny_config
from harness.models.heads import NextToken
from harness.models.out_of_memory import if_memory_runs_out
from harness.probe import memory
from harness.probe.params import Params
from harness.training.config import Train
from harness.training.lora import add_lora, trainable
from harness.training.memory import GIB, Estimator, Setup
from tests.models.checkpoints import write_checkpoint
from tests.models.in_nf4 import ours, save_quantized
from tests.models.published import write_published

FUSED = {"precision": "bf16", "delta": "fused"}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Qwen3.5-9B's header, in a file that is otherwise a hole."""
    folder, qwen = tmp_path_factory.mktemp("large"), qwen_module()
    config = tiny_config(QWEN_SHAPES["qwen3.5-9b"], settings_of("qwen3.5-9b"))
    with torch.device("meta"):
        model = qwen.Qwen3_5ForCausalLM(qwen.Qwen3_5TextConfig(**config))
    header, end = {}, 0
    for name, tensor in model.state_dict().items():
        offsets = [end, end := end + 2 * tensor.numel()]
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def probe(folder, gib, device="cuda", **changes):
    sections = {"runtime": {"device": device}, "train": dict(FUSED), "model": {}}
    sections["data"] = {"task": "generate", "train": "a.jsonl", "test": 0.1, "max_tokens": 2048}
    for key, value in changes.items():
        section, name = key.split(".")
        sections[section][name] = value
    with patch.object(memory, "gpu_bytes", lambda: gib * GIB):
        memory.require_room(folder, structure(sections, Params))


def advised(message):
    return {
        key: {"true": True, "false": False}.get(value, int(value) if value.isdigit() else value)
        for key, value in re.findall(r"(\w+\.\w+): (\w+)", message.partition(" with ")[2])
    }


@pytest.mark.parametrize(
    ("gib", "first", "advice"),
    [
        (80, {}, "train.gradient_checkpointing"),
        (24, {"train.graphs": True}, "train.graphs train.gradient_checkpointing train.micro_batch"),
        (12, {}, "train.gradient_checkpointing train.micro_batch model.quantize"),
        (80, {"train.memory_gib": 12}, "train.micro_batch model.quantize"),
    ],
)
def test_the_advice_is_settings_with_which_the_probe_is_content(large, capsys, gib, first, advice):
    try:
        probe(large, gib, **first)
        message = capsys.readouterr().err
        assert "on rows of 2,048 tokens" in message
    except UsageError as error:
        message = str(error)
    # Shorter rows might fit, unless the weights alone do not.
    assert ("optimizer alone" in message) == ("quantize" in advice)
    assert list(advised(message)) == advice.split()
    probe(large, gib, **first | advised(message))
    assert "needs up to about" in capsys.readouterr().err


def test_on_a_cpu_it_only_warns_and_past_all_advice_it_says_so(large, capsys):
    probe(large, 0, "cpu", **{"train.memory_gib": 1, "train.delta": "peft"})
    assert re.search("Even with .*train.shard_base: true.* larger device", capsys.readouterr().err)


@pytest.mark.parametrize("micro_batch", [None, 16])
def test_more_ranks_keep_a_step_of_one_row_at_one_row_each(large, micro_batch):
    setup = Setup(Train(**FUSED, batch=1, micro_batch=micro_batch), 512, True, generates=False)
    advice = advised(Estimator(large).advise(setup, 4 * GIB))
    assert advice["train.shard_base"]
    assert "train.micro_batch" not in advice


def test_a_rank_has_its_share_of_the_base_and_the_largest_layer(large):
    setup = Setup(Train(**FUSED, micro_batch=1), 2048, quantized=False, generates=True)
    sharded = evolve(setup, train=evolve(setup.train, shard_base=True, ranks=8))
    base, table = (large / "model.safetensors").stat().st_size, 2 * 248_320 * 4096
    one, each = (Estimator(large).estimate(x).fixed for x in (setup, sharded))
    assert one - each == pytest.approx(base * 7 / 8 - 2 * table, rel=1e-3)


@pytest.mark.parametrize("name", ["qwen3.5-35b-a3b", "kimi-linear-48b-a3b", "gemma-3-4b", "saved"])
@pytest.mark.parametrize("targets", [None, ("q_proj",)])
def test_what_does_not_depend_on_the_rows_is_what_a_loaded_model_holds(name, targets, tmp_path):
    if name == "saved":
        write_checkpoint(tmp_path / "whole", "qwen")
        save_quantized(tmp_path / "whole", tmp_path, skip_modules=["mlp.up_proj"])
    else:
        write_published(tmp_path, name)
    base = ours(tmp_path, skip_modules=None) if name == "saved" else ours(tmp_path)
    held = sum(held_bytes(weight) for weight in base.model.parameters() if weight.ndim > 1)
    model = add_lora(base, NextToken.on(base.model), rank=1, alpha=1, targets=targets)
    trained = sum(tensor.nbytes for tensor in trainable(model).values())
    setup = Setup(Train(**FUSED, rank=1, targets=targets), 8, True, generates=True, on_gpu=False)
    assert math.isclose(Estimator(tmp_path).estimate(setup).fixed, held + 6 * trained, rel_tol=0.04)


@pytest.mark.parametrize(
    ("error", "is_memory"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"), True),
        (HarnessError("an exchange between the ranks failed: CUDA out of memory."), True),
        (MemoryError(), True),
        (RuntimeError("shapes cannot be multiplied"), False),
    ],
)
def test_only_a_lack_of_memory_gets_the_advice(error, is_memory):
    with pytest.raises(UsageError if is_memory else RuntimeError) as raised:  # noqa: SIM117
        with if_memory_runs_out(lambda: "Do less."):
            raise error
    assert (str(raised.value) == "out of memory. Do less.") == is_memory
